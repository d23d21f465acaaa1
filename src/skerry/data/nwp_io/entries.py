"""List the files and frames of an NWP source."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from skerry.config.reader_options import ReaderOptions, parse_data_url
from skerry.data import directories, files, sources
from skerry.data.table import SourceEntry
from skerry.errors import SkerryError


class NwpEntry(NamedTuple):
    entry: SourceEntry
    """Its `subdirectory` is relative to the source, and its `owner` is the caller's key."""
    array_format: str | None = None
    array_source: Any = None
    """A path, a URL or an xarray object."""


def list_nwp_entries(
    source: Any, options: ReaderOptions, owner: str | None = None
) -> Iterator[NwpEntry]:
    is_path = isinstance(source, str | os.PathLike)
    if files.is_xarray(source):
        yield NwpEntry(SourceEntry("nwp", "nwp", dict, owner=owner), "xarray", source)
    elif isinstance(source, Mapping):
        for name, item in source.items():
            yield from list_nwp_entries(item, options, str(name))
    elif isinstance(source, list | tuple):
        for item in source:
            yield from list_nwp_entries(item, options, owner)
    elif not is_path:
        (entry,) = sources.list_source_entries([source], options, (), [])
        yield NwpEntry(replace(entry, name="nwp", stem="nwp", owner=owner))
    elif url := parse_data_url(os.fspath(source)):
        yield NwpEntry(SourceEntry(url, "nwp", dict, owner=owner), "zarr", url)
    else:
        root = directories.require_existing_path(source)
        if not (entries := list(_list_path_entries(root, options, owner))):
            raise SkerryError(f"{root} holds no table, GRIB, NetCDF or Zarr file of forecasts.")
        yield from entries


def _list_path_entries(root: Path, options: ReaderOptions, owner: str | None) -> Iterator[NwpEntry]:
    for path in sorted(directories.walk_directory(root)) if root.is_dir() else [root]:
        relative_path = path.relative_to(root)
        if directories.is_hidden_path(relative_path) or path.suffix in (".toml", ".idx"):
            continue
        with files.prefix_errors(str(path)):
            array_format = files.detect_array_format(path)
            if array_format == "zip":
                from skerry.data.grids.files import extract_array_archive

                if directory := extract_array_archive(path, options):
                    yield from _list_path_entries(directory, options, owner)
                    continue
        subdirectory = "/".join(relative_path.parts[:-1])
        if array_format not in (None, "zip"):
            entry = SourceEntry(str(path), files.get_file_stem(path), dict, "", owner)
            yield NwpEntry(replace(entry, subdirectory=subdirectory), array_format, path)
        elif path == root or files.is_table_file(path):
            for entry in sources.list_source_entries(path, options, (), []):
                parts = filter(None, [subdirectory, entry.owner, entry.subdirectory])
                yield NwpEntry(replace(entry, owner=owner, subdirectory="/".join(parts)))
