"""Checks on a path that the user names for output, shared by everything that writes one."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from skerry.errors import SkerryError


def resolve_path(path: Path) -> Path:
    return path.expanduser().resolve()


def validate_writable_directory(directory: Path, output: Path) -> None:
    """Refuse `output` unless files can be created in the existing `directory`."""
    if not directory.is_dir():
        problem = "is not a directory" if os.path.lexists(directory) else "does not exist"
    elif not os.access(directory, os.W_OK | os.X_OK):
        problem = "is read-only"
    else:
        return
    raise SkerryError(f"Cannot write {output}: {directory} {problem}. Choose another --out.")


def validate_output_directory(
    directory: Path, names: Sequence[str], inputs: Iterable[Path] = ()
) -> list[str]:
    """Return the `names` that exist in `directory`, which is created later if it is missing.

    Refuse a directory that cannot be written, or where one of `names` holds input data.
    """
    if directory.exists() and not directory.is_dir():
        raise SkerryError(f"{directory} is a file. Choose a folder with --out.")
    ancestors = (directory, *directory.absolute().parents)
    validate_writable_directory(next(filter(os.path.lexists, ancestors)), directory)
    existing_names = [name for name in names if os.path.lexists(directory / name)]
    for path in map(resolve_path, inputs if existing_names else ()):
        for name in existing_names:
            if path.is_relative_to(directory.resolve() / name):
                raise SkerryError(f"{directory / name} is part of the data. Choose another --out.")
    return existing_names
