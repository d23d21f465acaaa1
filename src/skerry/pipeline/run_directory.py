"""Choosing and locking a run's output directory, and finding an interrupted run's checkpoints."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skerry.config import Job
from skerry.config.fingerprint import compute_job_fingerprint
from skerry.data.table import Dataset
from skerry.errors import SkerryError
from skerry.federation import CheckpointStore
from skerry.pipeline.run import validate_run_directory
from skerry.storage.checkpoints import CorruptCheckpointsError
from skerry.storage.migrations.checkpoints import has_obsolete_format
from skerry.storage.serialization import CorruptFileError

_CHECKPOINT_FILE_PATTERN = "progress-*.sqlite"
_RESTART_HINT = "Add --overwrite to discard it and train from the first round."


def compute_run_id(job: Job, dataset: Dataset[Any]) -> str:
    """Return an id that two runs share only if one can resume from the other's checkpoints."""
    digest = hashlib.sha256(compute_job_fingerprint(job).encode())
    for owner, table in sorted(dataset.tables.items()):
        digest.update(table.compute_digest(owner))
    return digest.hexdigest()[:16]


def choose_default_directory(job: Job, run_id: str) -> Path:
    """Return the directory under runs/ in which `run_id` was interrupted, or else a new one."""
    source = job.data[0].resolve().name.partition(".")[0] if job.data else "run"
    name = re.sub(r"[^\w.]+", "-", f"{source}-{job.target[0]}".lower()).strip("-.")[:80]
    for interrupted in sorted(
        Path("runs").glob(f"{name}*/{_CHECKPOINT_FILE_PATTERN.replace('*', run_id)}")
    ):
        return interrupted.parent
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(directory for directory in candidates if not directory.exists())


@contextmanager
def open_resumable_checkpoints(
    directory: Path, run_id: str, overwrite: bool
) -> Iterator[CheckpointStore]:
    """Lock `directory` and yield its checkpoints, which are deleted when the block succeeds."""
    validate_run_directory(directory, overwrite)
    path = directory / _CHECKPOINT_FILE_PATTERN.replace("*", run_id)
    lock = FileLock(directory / ".lock")
    other_paths = set(directory.glob(_CHECKPOINT_FILE_PATTERN)) - {path}
    # Checkpoints in an obsolete format cannot be resumed, so they reserve no directory.
    if not overwrite and not all(map(has_obsolete_format, other_paths)):
        raise SkerryError(
            f"{directory} holds an interrupted run of other settings or data. Repeat that command "
            "to finish it, choose another --out, or add --overwrite."
        )
    new_directories = [parent for parent in (directory, *directory.parents) if not parent.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise SkerryError(f"Another run is using {directory}. Choose another --out.") from None
    except OSError as error:
        raise SkerryError(f"Cannot write to {directory}: {error.strerror}.") from None
    try:
        checkpoints = _open_checkpoints(path, overwrite)
        try:
            yield checkpoints
        except CorruptCheckpointsError as error:
            raise CorruptFileError(path, error.reason, _RESTART_HINT) from None
        except BaseException as error:
            # A run that was refused before its first round has nothing worth resuming.
            if not isinstance(error, SkerryError) or _has_completed_rounds(checkpoints):
                checkpoints.flush()
                error.add_note(
                    f"Progress is kept in {directory}. The same command resumes from it."
                )
            else:
                CheckpointStore.delete_files(path)
            raise
        for checkpoint_path in directory.glob(_CHECKPOINT_FILE_PATTERN):
            CheckpointStore.delete_files(checkpoint_path)
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        for new_directory in new_directories:
            if not any(new_directory.iterdir()):
                new_directory.rmdir()


def _open_checkpoints(path: Path, overwrite: bool) -> CheckpointStore:
    """Open `path`, or with `overwrite` replace it if it is corrupt.

    A simulation sends nothing, so unlike a hub or a node it can safely restart.
    """
    try:
        return CheckpointStore(path)
    except CorruptCheckpointsError as error:
        if path.exists() and not overwrite:
            raise CorruptFileError(path, error.reason, _RESTART_HINT) from None
    CheckpointStore.delete_files(path)
    return CheckpointStore(path)


def _has_completed_rounds(checkpoints: CheckpointStore) -> bool:
    return any(traffic["rounds"] for traffic in checkpoints.get_by_prefix("traffic:").values())
