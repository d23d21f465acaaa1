"""Detection of gridded data sources."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from skerry.config.reader_options import ReaderOptions, parse_data_url
from skerry.config.settings import split_comma_separated
from skerry.data import directories, files
from skerry.data.grids import channels, dimensions
from skerry.data.grids.files import is_array_archive, iter_source_items, open_datasets, to_dataset
from skerry.errors import SkerryError


def is_gridded_source(source: Any, targets: Sequence[str] = ()) -> bool:
    """Return whether `source` is gridded, importing xarray only if it has array files.

    If it also has tables, a grid must contain one of `targets` or, with no targets, be at least 100
    times their size.
    """
    tables, arrays = list[Path](), list[Path]()
    for _, item in iter_source_items(source):
        if files.is_xarray(item):
            return dimensions.is_grid(to_dataset(item))
        if not isinstance(item, str | Path):
            return False
        if parse_data_url(item):
            return True
        root = directories.require_existing_path(item)
        for path in sorted(directories.walk_directory(root)) if root.is_dir() else [root]:
            if directories.is_hidden_path(path.relative_to(root)):
                continue
            if _is_array_file(path):
                arrays.append(path)
            elif files.is_table_file(path):
                tables.append(path)
    if tables and not targets and 100 * _compute_total_bytes(tables) > _compute_total_bytes(arrays):
        return False
    for path in arrays:
        try:
            if _is_grid_file(path, targets if tables else ()):
                return True
        except SkerryError:
            if not tables:
                raise
    return False


def _is_grid_file(path: Path, targets: Sequence[str]) -> bool:
    if not targets and files.detect_array_format(path) in ("grib", "zip"):
        return True
    requested_names = split_comma_separated(targets)
    return any(
        not targets
        or any(channels.match_channels(text, field.channels) for text in requested_names)
        for name, _, dataset, options in open_datasets(path, ReaderOptions(), [])
        for field in dimensions.extract_fields(dataset, name, "", options, [])
    )


def _is_array_file(path: Path) -> bool:
    if path.suffix.lower() in files.TABLE_SUFFIXES - {".zip"}:
        return False
    try:
        file_format = files.detect_array_format(path)
        return is_array_archive(path) if file_format == "zip" else file_format is not None
    except OSError, BadZipFile:
        # The reader that is selected reports the error.
        return path.suffix.lower() in files.ARRAY_SUFFIXES


def _compute_total_bytes(paths: list[Path]) -> float:
    return sum(float("inf") if path.is_dir() else path.stat().st_size for path in paths)
