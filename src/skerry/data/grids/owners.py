"""Splitting a grid by owner or extent, and reopening a stored grid."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import cast

import numpy as np

from skerry.config.reader_options import ReaderOptions
from skerry.data import files
from skerry.data.grids import cells
from skerry.data.grids.fields import GridField
from skerry.data.grids.grid import Grid, GridProvenance, GridState
from skerry.data.grids.reader import read_grid
from skerry.errors import SkerryError
from skerry.storage.serialization import JsonObject


def split_grid_by_owner(grid: Grid, force: bool = False) -> dict[str, Grid]:
    """Return each owner's subgrid, or {} if the files of `grid` do not identify owners.

    They do if their extents differ or if the caller named the owners. A subdirectory is an owner;
    other files with the same extent are one owner, named by their common prefix. With `force`, each
    subdirectory or file is an owner even if all have the same extent.
    """
    groups, source = _group_fields_by_extent(grid), grid.provenance["source"]
    has_owner_names = isinstance(source, Mapping) and not files.is_xarray(source)
    if len(groups) == 1 and not has_owner_names and not force:
        return {}
    fields_by_owner: dict[str, list[GridField]] = {}
    for group in groups:
        stems = [files.get_file_stem(Path(field.source)) for field in group]
        common = takewhile(lambda chars: len(set(chars)) == 1, zip(*stems, strict=False))
        common_prefix = "".join(chars[0] for chars in common).rstrip("_-. 0123456789")
        for field, stem in zip(group, stems, strict=True):
            uses_file_stem = len(groups) == 1 or len(set(stems)) == 1
            name = stem if uses_file_stem else common_prefix or stems[0]
            fields_by_owner.setdefault(field.owner or name, []).append(field)
    return {
        owner: _build_subgrid(grid, fields, {"owner": owner})
        for owner, fields in sorted(fields_by_owner.items())
    }


def split_grid_by_extent(grid: Grid) -> list[Grid]:
    """Return a subgrid for each distinct extent of the files, the largest first."""
    groups = enumerate(_group_fields_by_extent(grid))
    return [_build_subgrid(grid, fields, {"box": index}) for index, fields in groups]


def _group_fields_by_extent(grid: Grid) -> list[list[GridField]]:
    fields_by_extent: dict[bytes, list[GridField]] = {}
    for field in grid.fields:
        if field.times is not None:
            fields_by_extent.setdefault(field.extent_key, []).append(field)
    return sorted(fields_by_extent.values(), key=lambda fields: -len(fields[0].extent_key))


def _build_subgrid(grid: Grid, fields: list[GridField], selection: GridProvenance) -> Grid:
    extents = {field.extent_key: (field.latitudes, field.longitudes) for field in fields}
    subgrid = grid.reindex_axes(*cells.compute_enclosing_axes(extents.values()))
    statics = [field for field in grid.fields if field.times is None]
    statics.sort(key=lambda field: field.extent_key != fields[0].extent_key)
    return replace(subgrid, fields=(*fields, *statics), provenance=grid.provenance | selection)


def reopen_grid(stored: JsonObject) -> Grid:
    """Reopen a grid from `Grid.to_state`. Its paths are opened, so `stored` must be trusted."""
    state = cast(GridState, stored)
    options = ReaderOptions.of(**state["reading"])
    grid = read_grid(state["source"], options, targets=state["targets"], inputs=state["inputs"])
    grid = split_grid_by_owner(grid, True)[state["owner"]] if "owner" in state else grid
    grid = split_grid_by_extent(grid)[state["box"]] if "box" in state else grid
    first, last, count = state["times"]
    times = grid.times[(grid.times >= np.datetime64(first)) & (grid.times <= np.datetime64(last))]
    if len(times) != count:
        raise SkerryError(f"The data from {first} to {last} has changed since the run began.")
    grid = grid.reindex_axes(np.array(state["latitudes"]), np.array(state["longitudes"]))
    if state["mask"]:
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(state["mask"]), np.uint8))
        grid = replace(grid, mask=bits[: np.prod(grid.shape)].reshape(grid.shape).astype(bool))
    return replace(grid.require_channels(state["channels"], state["statics"]), times=times)
