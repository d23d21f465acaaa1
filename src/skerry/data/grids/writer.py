"""Building CF datasets, and writing them as NetCDF or Zarr."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skerry.data.grids import cells
from skerry.data.grids.channels import Channel
from skerry.data.grids.fields import FieldMetadata
from skerry.data.grids.grid import Grid

GRID_OUTPUT_SUFFIXES = (".nc", ".zarr")
NETCDF_MEDIA_TYPE = "application/x-netcdf"
_AXIS_ATTRIBUTES = {
    "time": {"standard_name": "time", "axis": "T"},
    "latitude": {"standard_name": "latitude", "units": "degrees_north", "axis": "Y"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east", "axis": "X"},
}
_TIME_ENCODING = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}


def build_cf_dataset(grid: Grid, values: np.ndarray, static: np.ndarray | None = None) -> Any:
    """Build a CF dataset of `values` on `grid`, with its files' names and longitude range."""
    import xarray

    timed_fields = (field for field in grid.fields if field.times is not None)
    shift = 180 * any((field.longitudes < 0).any() for field in timed_fields)
    longitudes = (cells.normalize_longitudes(grid.longitudes + shift) - shift).round(6) + 0.0
    axes = {"time": grid.times, "latitude": grid.latitudes, "longitude": longitudes}
    dataset = xarray.Dataset(coords={k: (k, axis, _AXIS_ATTRIBUTES[k]) for k, axis in axes.items()})
    _add_variables(dataset, grid, grid.channels, values, ("time",))
    if static is not None:
        _add_variables(dataset, grid, grid.statics, static, ())
    return dataset.sortby("longitude").assign_attrs(Conventions="CF-1.8")


def _add_variables(
    dataset: Any, grid: Grid, channels: Sequence[Channel], values: np.ndarray, dims: tuple[str, ...]
) -> None:
    groups: dict[tuple[str, bool], list[int]] = {}
    for index, channel in sorted(enumerate(channels), key=lambda pair: pair[1].level or 0):
        groups.setdefault((channel.variable, channel.level is not None), []).append(index)
    for (variable, has_levels), indices in groups.items():
        first = channels[indices[0]]
        field = grid.get_field(first)
        attrs = field.metadata["names"] | ({"units": first.units} if first.units else {})
        levels = [channels[index].level for index in indices]
        level = [_ensure_level_dimension(dataset, levels, field.metadata)] if has_levels else []
        name = next(n for n in (field.stored_name, variable, f"{variable}_2") if n not in dataset)
        variable_values = values[..., indices if has_levels else indices[0], :, :]
        dataset[name] = ((*dims, *level, "latitude", "longitude"), variable_values, attrs)


def _ensure_level_dimension(dataset: Any, levels: list[Any], metadata: FieldMetadata) -> str:
    """Return the name of the dimension with exactly `levels`, adding it to `dataset` if needed."""
    name = "level"
    while name in dataset.coords and dataset[name].values.tolist() != levels:
        name += "_"
    dataset.coords[name] = (name, levels, {"axis": "Z", **metadata["level"]})
    return name


def _build_coordinate_encoding(dataset: Any) -> dict[str, dict[str, Any]]:
    """Encode coordinates as float64 with no fill value, which every NetCDF format supports."""
    base_encoding = {"_FillValue": None, "dtype": "float64"}
    return {
        k: base_encoding | (_TIME_ENCODING if coordinate.dtype.kind == "M" else {})
        for k, coordinate in dataset.coords.items()
    }


def to_netcdf_bytes(dataset: Any) -> bytes:
    """Serialize `dataset` as classic NetCDF, which needs no HDF5 and is therefore thread-safe."""
    encoding = _build_coordinate_encoding(dataset)
    return bytes(dataset.to_netcdf(engine="scipy", format="NETCDF3_64BIT", encoding=encoding))


def write_dataset(dataset: Any, output_path: Path, suffix: str) -> None:
    """Create a Zarr store or a NetCDF file, by `suffix`, at `output_path`, which must not exist."""
    encoding = _build_coordinate_encoding(dataset)
    if suffix == ".zarr":
        with warnings.catch_warnings(action="ignore"):
            dataset.to_zarr(output_path, mode="w-", zarr_format=2, encoding=encoding)
    else:
        compression = {name: {"zlib": True, "complevel": 1} for name in dataset.data_vars}
        dataset.to_netcdf(output_path, engine="netcdf4", encoding=encoding | compression)
