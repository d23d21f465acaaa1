"""Isolated execution of untrusted model code on private data."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock

from skerry.errors import SkerryError


class UserCodeError(SkerryError):
    """A job's code failed or exceeded a limit. The message has no output of that code, so it is
    safe to share.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(f"The job's code {cause}.")


def get_cache_directory(category: str) -> Path:
    """Return this user's cache directory for `category`, creating it if needed."""
    cache_root = (
        Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "skerry"
    )
    try:
        cache_root.mkdir(0o700, parents=True, exist_ok=True)
        (cache_root / category).mkdir(exist_ok=True)
    except OSError as error:
        raise SkerryError(
            f"Cannot write to {cache_root}: {error.strerror}. Set XDG_DATA_HOME."
        ) from None
    return cache_root / category


def ensure_cache_entry(category: str, key: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache directory for `key`, created atomically by `populate` if absent."""
    directory = get_cache_directory(category) / key
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            staging_directory = Path(mkdtemp(dir=directory.parent))
            try:
                populate(staging_directory)
                _normalize_permissions(staging_directory)
                staging_directory.rename(directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    return directory


def _normalize_permissions(directory: Path) -> None:
    """Make `directory` recursively readable by the sandbox's user, and clear setuid bits."""
    directory.chmod(0o755)
    for path in directory.iterdir():
        if path.is_symlink():
            continue
        if path.is_dir():
            _normalize_permissions(path)
        else:
            path.chmod(0o755 if path.stat().st_mode & 0o111 else 0o644)
