"""An owner's policy, which a node enforces on every job and task."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field

from skerry.config import Job
from skerry.config.documents import read_toml
from skerry.config.language import validate_backbone_allowed
from skerry.config.nwp import AUXILIARY_PATH_SETTINGS
from skerry.config.reader_options import resolve_data_path
from skerry.config.settings import Names, Settings
from skerry.errors import SkerryError, format_list
from skerry.storage.serialization import write_file_atomically

PATH_SETTINGS = ("data", *AUXILIARY_PATH_SETTINGS)


class PolicyViolationError(SkerryError):
    """A rejection whose message contains none of the owner's data, so it is sent to the hub."""


class Policy(Settings):
    data: tuple[Path, ...] = ()
    """The files or folders with this owner's data."""

    nwp: tuple[Path, ...] = ()
    """The files or directories with the NWP runs for this owner's sites."""

    site_metadata: tuple[Path, ...] = ()
    """A table with the position and other attributes of each of this owner's sites."""

    accept: Literal["nothing", "builtin"] = "nothing"
    """With builtin, jobs that raise no concern run without `skerry approve`."""

    reference: bool = True
    """Let a reference job that you approved repeat without asking again."""

    columns: Names = ()
    """The only columns that jobs may know of. By default, all."""

    targets: Names = ()
    """The only columns that jobs may predict. By default, any."""

    tasks: Names = ()
    """The only tasks allowed. By default, any."""

    models: Names = ()
    """The only models allowed. By default, any."""

    min_owners: Annotated[int, Field(ge=2)] = 3
    """The fewest owners in a job, and in any sum."""

    max_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The largest part of all owners' rows that this owner's may be."""

    @classmethod
    def load(cls, node_directory: Path) -> Self:
        path = node_directory / "policy.toml"
        try:
            values = read_toml(path) if path.exists() else {}
            if values.pop("format", 1) != 1:
                raise SkerryError("It is from a newer Skerry.")
            policy = cls.of(**values)
        except (OSError, ValueError, SkerryError) as error:
            raise SkerryError(f"{path} is not a valid policy: {error}") from None
        return policy.resolve_paths(node_directory.absolute())

    def resolve_paths(self, base_directory: Path | None = None) -> Self:
        paths = {
            name: [resolve_data_path(path, base_directory) for path in getattr(self, name)]
            for name in PATH_SETTINGS
        }
        return self.replace(**paths)

    def save(self, node_directory: Path) -> None:
        text = tomli_w.dumps({"format": 1, **self.model_dump(mode="json")})
        write_file_atomically(node_directory / "policy.toml", text.encode())

    def is_column_allowed(self, column: str) -> bool:
        return not self.columns or column in _expand_names(self.columns)

    def validate_job(self, job: Job, owner_count: int) -> None:
        """Raise PolicyViolationError if this policy forbids the resolved `job`."""
        self.validate_columns([*job.target, *(job.inputs or ())])
        _enforce_allowlist("targets", job.target, self.targets)
        _enforce_allowlist("tasks", [str(job.task)], self.tasks)
        _enforce_allowlist("models", job.model_names, self.models)
        try:
            validate_backbone_allowed(job)
        except SkerryError as error:
            raise PolicyViolationError(str(error)) from None
        self.validate_owner_count(min(owner_count, job.quorum or owner_count))

    def validate_columns(self, columns: Iterable[str]) -> None:
        _enforce_allowlist("columns", columns, self.columns)

    def validate_owner_count(self, owner_count: int) -> None:
        if owner_count < self.min_owners:
            raise PolicyViolationError(
                f"Its policy asks for {self.min_owners} owners in every sum, and this job has "
                f"{owner_count}. Add owners, or ask its owner to lower --min-owners."
            )

    def validate_row_share(self, row_count: int, total_row_count: int) -> None:
        if row_count > self.max_share * total_row_count:
            raise PolicyViolationError(
                f"It holds over {self.max_share:.0%} of all rows, so a sum would be nearly its "
                "own reply. Add owners, or ask its owner to raise --max-share."
            )


@lru_cache(8)
def _expand_names(allowed: Names) -> frozenset[str]:
    """Return each entry whole and split at its commas, as a column's name may hold one."""
    return frozenset(allowed).union(name.strip() for entry in allowed for name in entry.split(","))


def _enforce_allowlist(setting: str, requested: Iterable[str], allowed: Names) -> None:
    names = _expand_names(allowed)
    if forbidden := [name for name in requested if names and name not in names]:
        raise PolicyViolationError(
            f"Its policy's {setting} do not include {format_list(forbidden)}."
        )
