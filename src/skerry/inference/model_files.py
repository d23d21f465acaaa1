"""The files of a run's `model/` directory, and the manifest that holds their checksums."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from skerry.config import Job
from skerry.config.fingerprint import LOCAL_PATH_SETTINGS
from skerry.data.site_metadata import AttributesByOwner
from skerry.errors import SkerryError
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.inference.personal_model import PersonalModel
from skerry.storage.checksums import compute_checksum, compute_json_checksum, verify_checksum
from skerry.storage.migrations.models import migrate_model_files
from skerry.storage.serialization import (
    CorruptFileError,
    State,
    has_checksum,
    pack_state_with_checksum,
    unpack_state,
)

FORMAT_VERSION = 2
MANIFEST_FILE, STATE_FILE = "model.json", "model.safetensors"
SITES_FILE = "sites.json"
SHARED_STATE_FILE = f"shared/{STATE_FILE}"
_OPTIONAL_FILE_HINT = "Restore it from a backup, or delete it: nothing else depends on it."


class StoredModel(NamedTuple):
    job: Job
    shared_pipeline: FittedPipeline | None
    personal_models: Mapping[str, PersonalModel]
    node_owner: str | None
    owners: tuple[str, ...] = ()
    site_attributes: AttributesByOwner = {}


def write_model_files(directory: Path, model: StoredModel, exports: Mapping[str, bytes]) -> None:
    """Write `model` and its `exports`, and a manifest with their checksums and its own."""
    files = {f"shared/{name}": content for name, content in exports.items()}
    files[SHARED_STATE_FILE] = pack_state_with_checksum({"pipeline": model.shared_pipeline})
    for owner, name in _build_directory_names(model.personal_models).items():
        state = {"owner": owner, "model": model.personal_models[owner]}
        files[f"owners/{name}/{STATE_FILE}"] = pack_state_with_checksum(state)
    if model.site_attributes:
        files[SITES_FILE] = json.dumps(model.site_attributes, indent=2).encode()
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    manifest = {
        "format": FORMAT_VERSION,
        "node_owner": model.node_owner,
        "owners": model.owners,
        "job": model.job.model_dump(mode="json", exclude=set(LOCAL_PATH_SETTINGS)),
        "files": {name: compute_checksum(content) for name, content in files.items()},
    }
    manifest["checksum"] = compute_json_checksum(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2))


def read_model_files(directory: Path) -> StoredModel:
    """Read and verify the model in `directory`, migrating it if its format is an earlier one."""
    with translate_read_errors(directory / MANIFEST_FILE):
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        if manifest["format"] > FORMAT_VERSION:
            raise SkerryError(f"{directory} was written by a newer Skerry. Upgrade to open it.")
    with translate_read_errors(directory / SHARED_STATE_FILE):
        content = (directory / SHARED_STATE_FILE).read_bytes()
        shared = unpack_state(content)
    owner_paths = sorted(directory.glob(f"owners/*/{STATE_FILE}"))
    # Damage to the format number alone must not turn verification off.
    if manifest["format"] == FORMAT_VERSION or has_checksum(content):
        checksums = _verify_shared_files(directory, manifest, content)
        owners = _read_owner_states(directory, owner_paths, checksums)
    else:
        manifest, shared, owners = migrate_model_files(
            directory, manifest, shared, map(_read_unverified_state, owner_paths)
        )
    personal_models = {state["owner"]: state["model"] for state in owners}
    job = Job.of(**manifest["job"])
    owner_names = tuple(manifest.get("owners", ()))
    attributes = _read_site_attributes(directory / SITES_FILE, manifest.get("files", {}))
    return StoredModel(
        job, shared["pipeline"], personal_models, manifest["node_owner"], owner_names, attributes
    )


def _read_site_attributes(path: Path, checksums: Mapping[str, str]) -> AttributesByOwner:
    """Read the training sites' attributes. Users may delete them before they pass a model on."""
    if SITES_FILE not in checksums or not path.exists():
        return {}
    verify_optional_file(path, checksums[SITES_FILE])
    with translate_read_errors(path):
        return dict(json.loads(path.read_bytes()))


def _verify_shared_files(directory: Path, manifest: State, shared_content: bytes) -> dict[str, str]:
    """Verify the manifest and the files under shared/, and return all files' checksums."""
    with translate_read_errors(directory / MANIFEST_FILE):
        expected = manifest.pop("checksum", None)
        verify_checksum(compute_json_checksum(manifest), expected)
    checksums = manifest["files"]
    with translate_read_errors(directory / SHARED_STATE_FILE):
        verify_checksum(compute_checksum(shared_content), checksums[SHARED_STATE_FILE])
    for name in checksums.keys() - {SHARED_STATE_FILE}:
        if name.startswith("shared/"):
            verify_optional_file(directory / name, checksums[name])
    return checksums


def _read_owner_states(
    directory: Path, paths: list[Path], checksums: Mapping[str, str]
) -> list[State]:
    # Matched by checksum, as a copy to another file system may normalise Unicode in names.
    expected = {value: name for name, value in checksums.items() if name.startswith("owners/")}
    states = []
    for path in paths:
        with translate_read_errors(path):
            content = path.read_bytes()
            states.append(unpack_state(content))
            if not expected.pop(compute_checksum(content), None):
                raise ValueError(f"{MANIFEST_FILE} does not list its checksum")
    for name in expected.values():
        raise CorruptFileError(directory / name, "it is missing")
    return states


def _read_unverified_state(path: Path) -> State:
    with translate_read_errors(path):
        return unpack_state(path.read_bytes())


def _build_directory_names(owners: Iterable[str]) -> dict[str, str]:
    """Return, by owner, a directory name that is valid and unique on any file system."""
    names: dict[str, str] = {}
    used_names: set[str] = set()
    for owner in sorted(owners):
        name = re.sub(r"^[. ]|[^\w. -]|[. ]$", "_", owner[:48])
        if name != owner or not name or name.casefold() in used_names:
            name += "-" + hashlib.sha256(owner.encode()).hexdigest()[:8]
        names[owner] = name
        used_names.add(name.casefold())
    return names


def verify_optional_file(path: Path, expected_checksum: str) -> None:
    """Verify a file that users may move away, such as an export."""
    if path.exists() and compute_checksum(path.read_bytes()) != expected_checksum:
        reason = "its content does not match its checksum"
        raise CorruptFileError(path, reason, _OPTIONAL_FILE_HINT)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to find, parse or verify `path` into an error that names it."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptFileError(path, "it is missing") from None
    except OSError as error:
        raise SkerryError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path, str(error)) from None
