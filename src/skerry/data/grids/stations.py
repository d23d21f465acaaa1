"""Conversion of station time series in NetCDF or Zarr to a table."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import files, names, site_detection
from skerry.data.grids.dimensions import NO_GRID_MESSAGE, detect_dimension_role, is_grid
from skerry.data.grids.fields import read_valid_values, wrap_read_errors
from skerry.data.grids.files import open_array_file
from skerry.data.grids.times import standardize_times
from skerry.data.table import NoTableError, RawTable
from skerry.errors import SkerryError, format_list

_LEVEL_PATTERN = r"\w*(depth|height|level|layer)s?|lev|z|alt|altitude|pres\w*|bins?|freq\w*"
_ID_PATTERN = r"(station|site|stn|gauge)?ids?|identifier|code"
_POSITION_ROLES = ("latitude", "longitude")
_MAX_COLUMN_COUNT = 2000


def read_station_file(path: Path, name: str, options: ReaderOptions) -> RawTable:
    """Read the stations in `path`. Raise NoTableError if unusable, so that it is skipped."""
    try:
        with wrap_read_errors(""):
            (dataset,) = open_array_file(path, files.detect_array_format(path) or "")
    except SkerryError as error:
        raise NoTableError(f"It is not a table, but NetCDF or Zarr. {error}") from None
    with wrap_read_errors(""), dataset:
        return convert_stations_to_raw_table(dataset, name, options)


def convert_stations_to_raw_table(dataset: Any, name: str, options: ReaderOptions) -> RawTable:
    """Convert `dataset`, in any of CF's four time series layouts, to a row per station and time."""
    position_dims = [
        dim for dim in dataset.dims if detect_dimension_role(dataset, dim) in _POSITION_ROLES
    ]
    if is_grid(dataset) and all(dataset.sizes[dim] == 1 for dim in position_dims):
        dataset = dataset.squeeze(position_dims)
    if is_grid(dataset):
        raise NoTableError("It is a grid, not a table. Use --task grid.")
    dataset = _expand_ragged_arrays(standardize_times(dataset))
    times = [key for key, v in dataset.variables.items() if v.dtype.kind == "M" and v.ndim]
    # The shortest such name is not that of the bounds.
    time = min(times, key=lambda key: ("time" not in key.lower(), len(key)), default=None)
    time_dims = set(dataset[time].dims if time else ())
    dataset = _split_extra_dimensions(dataset, time_dims) if time else dataset
    series = (variable for key, variable in dataset.data_vars.items() if key not in times)
    shapes = [variable.dims for variable in series if time_dims <= set(variable.dims)]
    if not shapes:
        raise NoTableError("It holds no series.")
    dims = max(shapes, key=lambda shape: (shapes.count(shape), len(shape)))
    if sum(dataset.sizes[dim] > 1 for dim in dims) > 2:
        raise NoTableError(f"It varies along {format_list(dims)}. {NO_GRID_MESSAGE}")
    sizes = {dim: dataset.sizes[dim] for dim in sorted(dims, key=lambda dim: dim in time_dims)}
    variables = {k: v for k, v in dataset.variables.items() if set(v.dims) <= sizes.keys()}
    if np.prod([*sizes.values(), len(variables)], dtype=float) > 10 * files.MAX_CELL_COUNT:
        raise SkerryError(f"It has over {10 * files.MAX_CELL_COUNT:,} values. Split it.")
    site_dim = max({*dims} - time_dims, key=lambda dim: (sizes[dim], dim), default=None)
    site = _find_site_variable(variables, site_dim) or site_dim
    columns = {}
    for key, variable in variables.items():
        # Per-station constants, such as latitude, are not measurements.
        if key in (time, site) or (time_dims <= set(variable.dims) and key not in {*times, *dims}):
            values = variable.to_base_variable().copy(data=read_valid_values(variable))
            columns[str(key)] = convert_to_series(values.set_dims(sizes).to_numpy().ravel())
    if site and site not in variables:
        columns[site] = pl.Series(np.indices([*sizes.values()])[[*sizes].index(site)].ravel())
    frame = pl.DataFrame(columns).drop_nulls(time or [])
    if site and not site_detection.is_label_column(site, options) and "station" not in columns:
        frame = frame.rename({site: "station"})
    table = files.convert_frame_to_raw_table(frame, name, options)
    units = {key: v.attrs.get("units") for key, v in dataset.data_vars.items() if key in frame}
    table.units = {key: str(unit) for key, unit in units.items() if unit}
    if skipped := [str(key) for key in dataset.data_vars if key not in {*variables, *times}]:
        table.notes.append(f"Left out {format_list(skipped)}, which vary along other dimensions.")
    return table


def _expand_ragged_arrays(dataset: Any) -> Any:
    """Expand a CF ragged array, repeating each station's identifier for its observations."""
    for key, variable in dataset.variables.items():
        if observation_dim := variable.attrs.get("sample_dimension"):
            station_dim = variable.dims[0]
            station_indices = np.repeat(np.arange(variable.size), variable.values.astype(int))
        elif station_dim := variable.attrs.get("instance_dimension"):
            observation_dim, station_indices = variable.dims[0], variable.values.astype(int)
        else:
            continue
        numbered = dataset.assign_coords({station_dim: dataset[station_dim]}).drop_vars(key)
        indexer = {station_dim: type(variable)(observation_dim, station_indices)}
        station_variables = {k for k, v in numbered.variables.items() if station_dim in v.dims}
        site = _find_site_variable(numbered.variables, station_dim)
        expanded = numbered.drop_indexes(station_dim).isel(indexer)
        expanded = expanded.drop_vars(station_variables - {site})
        return expanded.assign({site: expanded[site].assign_attrs(cf_role="timeseries_id")})
    return dataset


def _split_extra_dimensions(dataset: Any, time_dims: set[str]) -> Any:
    """Replace each series along a dimension such as depth by one for each depth: temp_10."""
    station_dims = {
        variable.dims[0]
        for key, variable in dataset.variables.items()
        if variable.ndim == 1 and variable.dims[0] not in time_dims
        if "cf_role" in variable.attrs or detect_dimension_role(dataset, key) in _POSITION_ROLES
    }
    for dim in [d for d in dataset.dims if d not in time_dims | station_dims]:
        # Beside a dimension that has the stations' ids or positions, every other one is extra.
        is_extra = station_dims or detect_dimension_role(dataset, dim) in ("level", "member")
        if dataset.sizes[dim] < 2 or not (is_extra or names.contains_pattern(dim, _LEVEL_PATTERN)):
            continue
        labels = convert_to_series(dataset[dim].values).cast(pl.String).str.strip_suffix(".0")
        for key, array in list(dataset.data_vars.items()):
            is_series = {dim, *time_dims} <= {*array.dims} and array.dtype.kind in "fiu"
            if is_series and len(dataset) + len(labels) <= _MAX_COLUMN_COUNT:
                parts = {f"{key}_{z}": array.variable[{dim: i}] for i, z in enumerate(labels)}
                dataset = dataset.drop_vars(key).assign(parts)
    return dataset


def _find_site_variable(variables: Any, dim: str | None) -> str | None:
    """Return the variable that best identifies the stations along `dim`: an id before a name."""
    ranks = {}
    for key, variable in variables.items():
        if variable.attrs.get("cf_role") == "timeseries_id":
            return key
        if variable.dims != (dim,) or len(set(values := variable.values.tolist())) < variable.size:
            continue
        is_text = variable.dtype.kind in "USOT"
        is_index = key == dim and values in ([*range(len(values))], [*range(1, len(values) + 1)])
        is_id = not is_index and (key == dim or names.contains_pattern(key, _ID_PATTERN))
        if is_id or is_text or is_index:
            ranks[key] = is_index, not is_id, key != dim, "name" not in key.lower()
    return min(ranks, key=ranks.__getitem__, default=None)


def convert_to_series(values: np.ndarray) -> pl.Series:
    if values.dtype.kind == "M":
        return pl.Series(values.astype("datetime64[us]"))
    if values.dtype.kind in "fiub":
        return pl.Series(values, nan_to_null=True)
    cells = (c.decode(errors="replace") if isinstance(c, bytes) else c for c in values.tolist())
    return pl.Series(list(map(str, cells)), dtype=pl.String)
