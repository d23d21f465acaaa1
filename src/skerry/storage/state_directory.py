"""Locking and recovery of a hub's or node's state directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from skerry.errors import SkerryError
from skerry.storage.serialization import write_file_atomically
from skerry.storage.staging import remove_stale_partials, remove_stale_path

FORMAT_VERSION = 1
"""Applies to the directory, and to every file in it that has no format version of its own."""
MAX_START_ATTEMPTS = 10


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Two processes that shared it could reply to a call twice."""
    lock = FileLock(directory / "lock", timeout=2)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        format_path = directory / "format"
        if format_path.exists() and format_path.read_bytes().strip() != b"%d" % FORMAT_VERSION:
            raise SkerryError(f"{directory} was written by a newer Skerry. Upgrade to use it.")
        (directory / "runs").mkdir(mode=0o700, exist_ok=True)
        lock.acquire()
        if not format_path.exists():
            write_file_atomically(format_path, b"%d\n" % FORMAT_VERSION)
    except Timeout:
        raise SkerryError(f"Another Skerry process is using {directory}. Stop it first.") from None
    except OSError as error:
        raise SkerryError(f"Cannot use the directory {directory}: {error.strerror}.") from None
    try:
        remove_crash_leftovers(directory)
        yield
    finally:
        lock.release()


def remove_crash_leftovers(directory: Path) -> None:
    """Remove stale temporary paths. Subdirectories other than runs/ may be the owner's data."""
    remove_stale_partials(directory)
    for parent, _, _ in (directory / "runs").walk():
        remove_stale_partials(parent)
    for path in directory.glob("runs/*/.partial"):  # as 0.1.0 named a run's staging directory
        remove_stale_path(path)


def detect_crash_loop(attempts_path: Path, work_id: str) -> bool:
    """Log an attempt at `work_id` in `attempts_path`, and return whether there were too many.

    Work that kills its process is limited to `MAX_START_ATTEMPTS` consecutive attempts.
    """
    previous_attempts = attempts_path.read_text().splitlines() if attempts_path.exists() else []
    attempts = [line for line in previous_attempts if line == work_id] + [work_id]
    attempts_path.write_text("\n".join(attempts))
    return len(attempts) > MAX_START_ATTEMPTS
