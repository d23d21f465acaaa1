"""Traverse input directories."""

import os
from collections.abc import Iterator
from pathlib import Path

from skerry.errors import SkerryError, format_suggestion

ZARR_MARKER_FILENAMES = {".zgroup", ".zmetadata", "zarr.json"}
"""A directory that contains one of these files is a Zarr store."""


def require_existing_path(input_path: str | os.PathLike[str]) -> Path:
    root = Path(input_path).expanduser()
    if not root.exists():
        sibling_names = [path.name for path in root.parent.glob("*")]
        raise SkerryError(
            f"There is no file or folder {root}.{format_suggestion(root.name, sibling_names)}"
        )
    return root


def walk_directory(root: Path) -> Iterator[Path]:
    """Yield every file under `root`. A Zarr store is yielded as a single path."""
    visited_paths = set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        resolved_path = Path(directory).resolve()
        # Skip symlink cycles and run directories.
        if resolved_path in visited_paths or {"job.toml", "scores.csv"} <= set(filenames):
            subdirectories.clear()
            continue
        visited_paths.add(resolved_path)
        if ZARR_MARKER_FILENAMES.intersection(filenames):
            subdirectories.clear()
            yield Path(directory)
        else:
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            yield from (Path(directory, name) for name in filenames)


def is_hidden_path(relative_path: Path) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in relative_path.parts)
