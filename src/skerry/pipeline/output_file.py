"""Writing one output file or Zarr store atomically, without replacing anything of the user's."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skerry.data.directories import ZARR_MARKER_FILENAMES
from skerry.errors import SkerryError
from skerry.pipeline import provenance
from skerry.pipeline.destinations import resolve_path, validate_writable_directory
from skerry.storage import staging
from skerry.storage.migrations import outputs as legacy_outputs


@dataclass(frozen=True)
class OutputFile:
    path: Path
    command: str
    """Its writer, as "aqi" or "predict (forecast)". A command replaces only its own output."""
    overwrite: bool = False
    inputs: Sequence[Path] = ()

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def validate_path(self) -> None:
        """Refuse a path that cannot or must not be written. Call it before computing the output."""
        target = self.path.resolve()
        validate_writable_directory(target.parent, self.path)
        if target.is_symlink():
            raise SkerryError(f"{self.path} is a symbolic link loop. Choose another --out.")
        if not target.exists():
            return
        for path in map(resolve_path, self.inputs):
            if target.is_relative_to(path) or path.is_relative_to(target):
                raise SkerryError(f"{self.path} is part of the data. Choose another --out.")
        is_store = self.suffix == ".zarr" and any(
            (target / name).exists() for name in ZARR_MARKER_FILENAMES
        )
        if not target.is_file() and not is_store:
            problem = (
                "a folder, and no Zarr store" if self.suffix == ".zarr" else "not a regular file"
            )
            raise SkerryError(f"{self.path} is {problem}. Choose another --out.")
        if not os.access(target, os.W_OK):
            raise SkerryError(f"{self.path} is read-only. Choose another --out.")
        self._validate_provenance(target)

    def write_atomically(self, write_content: Callable[[Path], None]) -> None:
        """Call `write_content` with a temporary path, and rename that path to the destination."""
        # Resolved, so that a symbolic link stays and its target is replaced.
        target = self.path.resolve()
        staging.remove_stale_path(target.with_name(f".{target.name}.partial"))  # as 0.1.0 named it
        with staging.stage_directory(target) as staging_directory:
            staged = staging_directory / target.name
            write_content(staged)
            digests = [provenance.compute_digest(staged)]
            # The path may have been created or modified while the output was computed.
            self.validate_path()
            if target.exists():
                if not self.overwrite:
                    self._validate_superseded(target, staged)
                    # Both are recorded, so that a crash before the rename blocks no later call.
                    digests.append(provenance.compute_digest(target))
                _copy_permissions(target, staged)
            provenance.write_record(target, self.command, digests)
            if staged.is_dir():
                staging.replace_entries(staging_directory, target.parent, [target.name])
            else:
                staging.sync_tree(staged)
                staged.replace(target)
                staging.sync_directory(target.parent)

    def _validate_provenance(self, target: Path) -> None:
        if self.overwrite or _is_empty_file(target):
            return
        if provenance.has_record(target):
            digest = provenance.compute_digest(target)
            if conflict := provenance.find_conflict(target, self.command, digest):
                raise self._build_overwrite_error(conflict)
        elif not legacy_outputs.matches_layout(target, self.suffix, self.command):
            raise self._build_overwrite_error(
                f"exists and was not written by skerry {self.command}"
            )

    def _validate_superseded(self, target: Path, staged: Path) -> None:
        if provenance.has_record(target) or _is_empty_file(target):
            return
        if not legacy_outputs.is_superseded(target, staged, self.suffix, self.command):
            raise self._build_overwrite_error("exists and holds data that the new output lacks")

    def _build_overwrite_error(self, reason: str) -> SkerryError:
        return SkerryError(
            f"{self.path} {reason}. Choose another --out, or add --overwrite to replace it."
        )


def _is_empty_file(path: Path) -> bool:
    """Return whether `path` is a file with no content to lose, as `mktemp` creates."""
    return path.is_file() and path.stat().st_size == 0


def _copy_permissions(source: Path, destination: Path) -> None:
    """Keep the owner, group and mode that writing in place would keep, where permitted."""
    if source.is_dir() != destination.is_dir():
        return
    if sys.platform != "win32":
        status = source.stat()
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, destination)
