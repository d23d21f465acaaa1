"""Expand an input source into files and frames, each with its owner."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from skerry.config.reader_options import GridReaderOptions, ReaderOptions, parse_data_url
from skerry.data import directories, files, names
from skerry.data.table import RawTable, SourceEntry
from skerry.errors import SkerryError, format_list


def list_source_entries(
    source: Any, options: ReaderOptions, known_owners: Collection[str], notes: list[str]
) -> list[SourceEntry]:
    """List the files and frames in `source`, and append skipped files to `notes`."""
    fields = GridReaderOptions.model_fields
    grid_settings = [name for name in fields if getattr(options, name) not in (None, ())]
    if grid_settings:
        flags = format_list("--" + name.replace("_", "-") for name in grid_settings)
        raise SkerryError(f"Leave out {flags}: the data is not a grid.")
    if isinstance(source, Mapping) and not files.is_xarray(source) and source:
        return [
            replace(entry, owner=str(owner), has_explicit_owner=True)
            for owner, owner_source in source.items()
            for entry in _collect_entries(owner_source, str(owner), options, (), notes)
        ]
    entries = _collect_entries(source, "data", options, known_owners, notes)
    # north/data.csv and south/data.csv are two owners.
    unowned_paths = {(entry.stem, entry.parent) for entry in entries if not entry.owner}
    stem_counts = Counter(stem for stem, _ in unowned_paths)
    return [
        entry if entry.owner or stem_counts[entry.stem] == 1 else replace(entry, owner=entry.parent)
        for entry in entries
    ]


def _collect_entries(
    source: Any, name: str, options: ReaderOptions, known_owners: Collection[str], notes: list[str]
) -> list[SourceEntry]:
    is_collection = isinstance(source, list | tuple | Mapping) and not files.is_xarray(source)
    items = list(source) if is_collection else [source]
    if not items:
        raise SkerryError("There is no data to read. Specify files or directories.")
    entries: dict[Path | int, SourceEntry] = {}
    for position, item in enumerate(items, 1):
        if isinstance(item, SourceEntry):
            entries[position] = item
        elif isinstance(item, str | os.PathLike):
            if url := parse_data_url(os.fspath(item)):
                raise SkerryError(f"{url}: Only grids are read by URL. Download it first.")
            root = directories.require_existing_path(item)
            path_entries = _collect_path_entries(root, options, known_owners, len(items) > 1, notes)
            entries |= {Path(entry.name).absolute(): entry for entry in path_entries}
        elif type(item).__name__.endswith(("DataFrame", "LazyFrame")) or files.is_xarray(item):
            label = f"{name} {position}" if len(items) > 1 else name
            opener = partial(_read_in_memory_source, item, label, options)
            entries[position] = SourceEntry(label, label, opener, label)
        else:
            type_name = type(item).__name__
            raise SkerryError(f"Data must be paths, or pandas or Polars frames, not {type_name}.")
    return list(entries.values())


def _read_in_memory_source(frame: Any, name: str, options: ReaderOptions) -> dict[str, RawTable]:
    if files.is_xarray(frame):
        from skerry.data.grids import stations
        from skerry.data.grids.files import to_dataset

        return {"": stations.convert_stations_to_raw_table(to_dataset(frame), name, options)}
    return {"": files.convert_frame_to_raw_table(frame, name, options)}


def _collect_path_entries(
    root: Path,
    options: ReaderOptions,
    known_owners: Collection[str],
    has_multiple_roots: bool,
    notes: list[str],
) -> list[SourceEntry]:
    skipped_names: list[str] = []
    entries = []  # (entry, directories between root and the entry)
    if root.is_dir() and (paths := sorted(directories.walk_directory(root))) != [root]:
        for path in _filter_table_paths(paths, root, skipped_names, files.ARRAY_SUFFIXES):
            parts = path.relative_to(root).parts[:-1]
            entries += [(x, parts) for x in _collect_file_entries(path, options, skipped_names)]
    else:
        has_multiple_roots = False
        entries = [
            (entry, Path(entry.name).relative_to(root).parts[:-1])
            for entry in _collect_file_entries(root, options, skipped_names)
        ]
        if len({parts[:1] for _, parts in entries}) == 1:  # Strip a single top-level directory.
            entries = [(entry, parts[1:]) for entry, parts in entries]
    if skipped_names:
        notes.append(
            f"Passed over files in {root} that are no tables: {format_list(skipped_names, 5)}."
        )
    if not entries:
        raise SkerryError(f"{root} holds no CSV, text, JSON, xlsx, Parquet, NetCDF or zip file.")

    if has_multiple_roots:
        entries = [(entry, (root.resolve().name, *parts)) for entry, parts in entries]
    assigned_entries = []
    for entry, directory_parts in entries:
        ancestor_names = map(names.normalize_name, reversed(Path(entry.name).absolute().parts[:-1]))
        owner = next((name for name in ancestor_names if name in known_owners), None)
        if directory_parts and owner in (None, directory_parts[0]):
            owner, directory_parts = names.normalize_name(directory_parts[0]), directory_parts[1:]

        assigned_entries.append(replace(entry, owner=owner, subdirectory="/".join(directory_parts)))
    return assigned_entries


def _filter_table_paths(
    paths: Iterable[Path],
    root: Path,
    skipped_names: list[str],
    extra_suffixes: Collection[str] = (),
) -> list[Path]:
    table_paths = []
    for path in sorted(paths):
        if directories.is_hidden_path(path.relative_to(root)) or path.suffix == ".toml":
            continue
        if files.is_table_file(path) or path.suffix.lower() in extra_suffixes or path.is_dir():
            table_paths.append(path)
        else:
            skipped_names.append(path.name)
    return table_paths


def _collect_file_entries(
    path: Path, options: ReaderOptions, skipped_names: list[str]
) -> list[SourceEntry]:
    file_options = files.apply_sidecar_settings(path, options)

    def create_entry(file: Path, opener: Callable[[], dict[str, RawTable]]) -> SourceEntry:
        parent = files.get_file_stem(file.resolve().parent)
        return SourceEntry(str(file), files.get_file_stem(file), opener, parent)

    if path.suffix.lower() != ".zip":
        return [create_entry(path, partial(read_file_tables, path, file_options))]
    with files.prefix_errors(str(path)), files.open_archive(path, file_options) as archive:
        members = {
            path / member.filename.lstrip("/"): member
            for member in archive.infolist()
            if not member.is_dir()
        }
        table_paths = _filter_table_paths(members, path, skipped_names)
        if nested_archives := [x.name for x in table_paths if x.suffix.lower() == ".zip"]:
            raise SkerryError(
                f"The archive contains nested zip files ({format_list(nested_archives, 3)}). "
                "Unpack it first."
            )
    read_member = partial(files.read_archive_member, path, options=file_options)
    return [create_entry(x, partial(read_member, members[x], str(x))) for x in table_paths]


def read_file_tables(path: Path, options: ReaderOptions) -> dict[str, RawTable]:
    """Return the tables in `path`, which may be a station file in NetCDF or Zarr format."""
    if files.detect_array_format(path) not in ("netcdf", "zarr"):
        return files.read_raw_tables(path, str(path), options)
    from skerry.data.grids import stations

    return {"": stations.read_station_file(path, str(path), options)}
