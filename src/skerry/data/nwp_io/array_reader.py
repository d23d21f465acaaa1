"""Sample the forecasts in an xarray dataset, from NetCDF or Zarr, at the sites."""

from collections.abc import Iterator
from datetime import datetime
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from skerry.data import names
from skerry.data.grids import stations, times
from skerry.data.grids.dimensions import detect_dimension_role
from skerry.data.grids.fields import read_valid_values
from skerry.data.nwp_io import interpolation
from skerry.data.nwp_io.interpolation import Stencil
from skerry.data.nwp_io.rows import (
    ISSUE_COLUMN,
    ISSUE_TIME_PATTERN,
    LEAD_PATTERN,
    MEMBER_COLUMN,
    MEMBER_PATTERN,
    MODEL_COLUMN,
    MODEL_PATTERN,
    ForecastRows,
    is_direction_variable,
)
from skerry.data.nwp_io.site_sampler import SiteSampler
from skerry.data.site_detection import is_site_identifier_name, normalize_labels
from skerry.data.site_matching import compute_site_key
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, NoTableError
from skerry.errors import SkerryError

_MAX_BLOCK_VALUE_COUNT, _MAX_LEVEL_COUNT = 20_000_000, 200


class ArrayForecasts:
    """The coordinates of one dataset, and its variables at the sites."""

    def __init__(self, dataset: Any, file_time: datetime | None, notes: list[str]) -> None:
        """`file_time` is the issue time in the file's name, if any."""
        self._dataset, self._notes = times.standardize_times(dataset), notes
        self._variables = {str(name): item for name, item in self._dataset.variables.items()}
        self._roles = {name: detect_dimension_role(self._dataset, name) for name in self._variables}
        self._keys = self._find_times(file_time)
        """By key column, an xarray variable along some of the data's dimensions."""
        for column, pattern in ((MEMBER_COLUMN, MEMBER_PATTERN), (MODEL_COLUMN, MODEL_PATTERN)):
            for name in (*self._dataset.dims, *self._dataset.coords):
                if names.matches_pattern(str(name), pattern):
                    self._keys.setdefault(column, self._dataset[name].variable)

    def _find_times(self, file_time: datetime | None) -> dict[str, Any]:
        import xarray

        variables = self._variables
        stamps = [name for name, item in variables.items() if item.dtype.kind == "M"]
        stamps.sort(key=lambda name: (name != "valid_time", "bnds" in name or "bound" in name))
        issue_names = [
            name
            for name in stamps
            if names.matches_pattern(name, ISSUE_TIME_PATTERN)
            or variables[name].attrs.get("standard_name") == "forecast_reference_time"
        ]
        stamps = [name for name in stamps if name not in issue_names]
        lead = next(
            (
                xarray.Variable(
                    variables[name].dims, times.read_leads(self._dataset[name], self._notes)
                )
                for name in self._dataset.coords
                if name not in stamps
                and (self._roles[name] == "lead" or names.matches_pattern(name, LEAD_PATTERN))
            ),
            None,
        )
        issue = variables[issue_names[0]] if issue_names else None
        if issue is None and "time" in stamps and "valid_time" in stamps:
            issue = variables["time"]
        valid = variables[stamps[0]] if stamps else None
        if issue is None and valid is not None and lead is not None:
            # Beside a dimension of leads, the dimension of times is that of the runs.
            is_issue = stamps[0] != "valid_time" and not {*lead.dims} <= {*valid.dims}
            issue, valid = (valid, None) if is_issue else (valid.to_base_variable() - lead, valid)
        if issue is None and file_time:
            issue = xarray.Variable((), np.datetime64(file_time, "ns"))
        if issue is None:
            raise NoTableError(
                "It has no issue time, so nothing says when each forecast became known. It needs "
                "a coordinate such as forecast_reference_time, or a dimension of leads."
            )
        if valid is None and lead is None:
            raise SkerryError("It has an issue time but no coordinate of valid times or leads.")
        issue = issue.to_base_variable()
        return {ISSUE_COLUMN: issue, TIME_COLUMN: issue + lead if valid is None else valid}

    def iterate_rows(
        self, source_name: str, sampler: SiteSampler, site_keys: set[str], is_named: bool
    ) -> Iterator[ForecastRows]:
        """Yield each variable's rows. `is_named` means that the file's name matches a site."""
        space_dims, labels, stencil = self._locate_sites(sampler, site_keys, is_named)
        key_dims = {dim for key in self._keys.values() for dim in key.dims}
        for name, array in self._dataset.data_vars.items():
            required_dims = {*space_dims, *self._keys[TIME_COLUMN].dims}
            if array.dtype.kind not in "fiu" or not required_dims <= {*array.dims}:
                continue
            if self._roles[name] in ("latitude", "longitude") or not array.size:
                continue
            unit = str(array.attrs.get("units", ""))
            for label, variable in _split_levels(array, {*key_dims, *space_dims}):
                is_direction = is_direction_variable(label, unit)
                dims = [dim for dim in variable.dims if dim not in space_dims]
                variable = variable.transpose(*dims, *space_dims)
                if stencil is None:
                    values = read_valid_values(variable)
                else:
                    values = _sample_variable(variable, len(space_dims), stencil, is_direction)
                frame = self._build_key_frame({dim: variable.sizes[dim] for dim in dims})
                if labels is not None:
                    frame = frame.join(labels.to_frame(), how="cross", maintain_order="left_right")
                column = pl.Series(label, np.ravel(values), pl.Float32, nan_to_null=True)
                yield ForecastRows(
                    source_name,
                    frame.with_columns(column).drop_nulls([ISSUE_COLUMN, TIME_COLUMN]),
                    None,
                    {label: unit} if unit else {},
                    {label} if is_direction else set(),
                )

    def _build_key_frame(self, sizes: dict[str, int]) -> pl.DataFrame:
        columns = []
        for name, key in self._keys.items():
            if {*key.dims} <= sizes.keys():
                values = key.to_base_variable().set_dims(sizes).to_numpy().ravel()
                if values.dtype.kind == "M":  # Fractions of days have rounding errors.
                    values = (values + np.timedelta64(500, "ms")).astype("M8[s]")
                series = stations.convert_to_series(values)
                is_label = name in (MEMBER_COLUMN, MODEL_COLUMN)
                columns.append((normalize_labels(series) if is_label else series).alias(name))
        return pl.DataFrame(columns)

    def _locate_sites(
        self, sampler: SiteSampler, site_keys: set[str], is_named: bool
    ) -> tuple[tuple[str, ...], pl.Series | None, Stencil | None]:
        """Return the spatial dimensions, the sites' labels, and a stencil unless they are named."""
        key_dims = {dim for key in self._keys.values() for dim in key.dims}
        latitude, longitude = (
            next((self._variables[name] for name in self._roles if self._roles[name] == role), None)
            for role in ("latitude", "longitude")
        )
        for name, variable in self._variables.items():
            is_id = "cf_role" in variable.attrs or is_site_identifier_name(name)
            is_label = is_id or variable.dtype.kind in "USOT"
            if is_label and variable.ndim < 2 and not key_dims & {*variable.dims}:
                series = stations.convert_to_series(np.ravel(variable.values))
                labels = normalize_labels(series).fill_null("").alias(SITE_COLUMN)
                is_matched = site_keys.intersection(map(compute_site_key, labels))
                if is_matched or (is_id and (latitude is None or not sampler.has_any_position)):
                    return variable.dims, labels, None
        if latitude is None or longitude is None:
            if {"x", "y"} <= {*self._dataset.dims}:
                raise SkerryError(
                    "Its grid has no latitude and longitude. Add them as coordinates."
                )
            return (), None, None
        if latitude.size == longitude.size == 1 and (is_named or not sampler.has_any_position):
            return (), None, None
        latitude, longitude = (
            axis.isel({dim: 0 for dim in axis.dims if dim in key_dims})
            for axis in (latitude.to_base_variable(), longitude.to_base_variable())
        )
        dims = tuple(dict.fromkeys([*latitude.dims, *longitude.dims]))
        is_regular = latitude.ndim == 1 < len(dims) and latitude.size * longitude.size > 1
        compute = (
            interpolation.compute_bilinear_stencil
            if is_regular
            else interpolation.compute_point_stencil
        )
        axes = latitude.values.astype(float), longitude.values.astype(float)
        key = (is_regular, axes[0].tobytes(), axes[1].tobytes())
        stencil = sampler.get_stencil(key, lambda positions: compute(*axes, positions))
        return dims, sampler.get_labels(stencil), stencil


def _split_levels(array: Any, known_dims: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield a variable for each point along the other dimensions of `array`, such as t_850."""
    dims = [dim for dim in array.dims if dim not in known_dims]
    if np.prod([array.sizes[dim] for dim in dims]) > _MAX_LEVEL_COUNT:
        raise SkerryError(f"{array.name} varies along {dims[0]}, which is no site, time or level.")
    labels = [normalize_labels(stations.convert_to_series(array[dim].values)) for dim in dims]
    for position in product(*map(enumerate, labels)):
        # A lone height, as in air_temperature_2m(height0), is already in the name.
        suffixes = [
            label
            for dim, (_, label) in zip(dims, position, strict=True)
            if array.sizes[dim] > 1 or str(array[dim].attrs.get("units")).lower() == "hpa"
        ]
        indexer = {dim: index for dim, (index, _) in zip(dims, position, strict=True)}
        yield "_".join([str(array.name), *suffixes]), array.variable.isel(indexer)


def _sample_variable(
    variable: Any, space_ndim: int, stencil: Stencil, is_direction: bool
) -> np.ndarray:
    """Return `variable` with sites for its last `space_ndim` dimensions, reading few cells."""
    other_shape = variable.shape[: variable.ndim - space_ndim]
    sampled = np.empty((*other_shape, len(stencil.site_indices)), np.float32)
    if not sampled.size:
        return sampled
    cells = np.unravel_index(stencil.point_indices, variable.shape[len(other_shape) :] or (1,))
    box = tuple(slice(axis.min(), axis.max() + 1) for axis in cells)
    box_shape = [axis.max() + 1 - axis.min() for axis in cells]
    offsets = np.ravel_multi_index([axis - axis.min() for axis in cells], box_shape)
    # The leading dimensions are read one index at a time, until the rest fits in a block.
    split = 0
    while (
        split < len(other_shape)
        and np.prod([*other_shape[split + 1 :], *box_shape]) > _MAX_BLOCK_VALUE_COUNT
    ):
        split += 1
    split = min(split, len(other_shape) - 1)
    length = max(1, _MAX_BLOCK_VALUE_COUNT // int(np.prod([*other_shape[split + 1 :], *box_shape])))
    blocks = [
        (*indices, slice(start, start + length))
        for indices in np.ndindex(other_shape[: max(split, 0)])
        for start in range(0, other_shape[split] if other_shape else 0, length)
    ]
    for block in blocks or [()]:
        values = read_valid_values(variable[(*block, ..., *box[:space_ndim])])
        values = values.reshape(*sampled[block].shape[:-1], -1)
        sampled[block] = stencil.interpolate_values(values[..., offsets], is_direction)
    return sampled
