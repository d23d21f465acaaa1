"""Detection of the time, level, latitude and longitude dimensions of an xarray dataset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.config.reader_options import ReaderOptions, parse_column_pairs
from skerry.data.grids import cells, channels, times
from skerry.data.grids.fields import FieldMetadata, GridField
from skerry.errors import SkerryError, format_list

_DIMENSION_NAMES_BY_ROLE = {
    "latitude": "latitude lat lats",
    "longitude": "longitude lon lons long",
    "level": "level pressure_level isobaricinhpa isobaricinpa plev lev isobaric pressure depth",
    "member": "number member realization ensemble ens member_id",
    "lead": "step prediction_timedelta lead_time leadtime forecast_period lead timestep",
    "time": "valid_time time date",
    "expver": "expver",
}
_ROLES_BY_NAME = {
    name: role for role, names in _DIMENSION_NAMES_BY_ROLE.items() for name in names.split()
}
_ROLES_BY_NAME |= {"degrees_north": "latitude", "degrees_east": "longitude"}
_ROLES_BY_NAME |= dict.fromkeys(["air_pressure", "hpa", "millibars", "millibar", "mbar"], "level")
NO_GRID_MESSAGE = (
    "It has no dimensions of latitude and longitude. Regrid projected, rotated or reduced grids "
    "first; for stations, use --task forecast."
)


def detect_dimension_role(dataset: Any, name: str) -> str | None:
    """Return the role of the dimension or coordinate `name`, such as 'time', or None if unknown."""
    variable = dataset.variables.get(name)
    attrs = {} if variable is None else variable.attrs
    kind = "" if variable is None else variable.dtype.kind
    for label in (name, attrs.get("standard_name"), attrs.get("units")):
        if kind != "M" and str(label).lower() in _ROLES_BY_NAME:
            return _ROLES_BY_NAME[str(label).lower()]
    is_level = attrs.get("axis") == "Z" or "positive" in attrs
    return {"M": "time", "m": "lead"}.get(kind, "level" if is_level else None)


def is_grid(dataset: Any) -> bool:
    """Return whether one variable has both a latitude and a longitude dimension."""
    shapes = {array.dims for array in dataset.data_vars.values()} or {tuple(dataset.dims)}
    roles = ({detect_dimension_role(dataset, dim) for dim in shape} for shape in shapes)
    return any({"latitude", "longitude"} <= shape_roles for shape_roles in roles)


def extract_fields(
    dataset: Any, source: str, owner: str, options: ReaderOptions, notes: list[str]
) -> Iterator[GridField]:
    """Yield each gridded variable of `dataset`. Append a note to `notes` for each one skipped."""
    dataset = times.standardize_times(dataset)
    for name, array in dataset.data_vars.items():
        roles = {dim: detect_dimension_role(dataset, dim) for dim in array.dims}
        if not {"latitude", "longitude"} <= set(roles.values()) or array.dtype.kind not in "fiub":
            continue
        if unknown := [dim for dim, role in roles.items() if not role and array.sizes[dim] > 1]:
            notes.append(f"Left out {name}: its dimension {format_list(unknown)} is no level.")
        elif not array.size:
            notes.append(f"Left out {name}: it is empty.")
        if unknown or not array.size:
            continue
        dims = {role: dim for dim, role in roles.items() if role}
        array = array.isel({dim: 0 for dim in roles if dim not in dims.values()})
        metadata = _extract_metadata(array, array.sizes.get(dims.get("member"), 1))
        metadata["has_overlapping_periods"] = dataset.attrs.get("has_overlapping_periods", False)
        array = _select_member(array, dims.pop("member", None), options, notes)
        variable_name = parse_column_pairs(options.rename).get(str(name), str(name))
        for part in _split_versions_and_leads(array, dims):
            field = _build_field(part, dataset, dims, variable_name, metadata)
            yield _attach_times(replace(field, source=source, owner=owner), part, dataset, notes)


def _extract_metadata(array: Any, member_count: int) -> FieldMetadata:
    attrs = array.attrs
    names = {key: str(attrs.get(key, "unknown")) for key in ("long_name", "standard_name")}
    codes = np.ravel(attrs.get("flag_values", [])).tolist()
    return {
        "names": {key: text for key, text in names.items() if text != "unknown"},
        "flags": dict(zip(codes, str(attrs.get("flag_meanings", "")).split(), strict=False)),
        "members": member_count,
        "variant": (channels.read_statistic(attrs), str(attrs.get("GRIB_typeOfLevel", ""))),
        "has_model_calendar": any("model_calendar" in c.attrs for c in array.coords.values()),
    }


def _select_member(array: Any, dim: str | None, options: ReaderOptions, notes: list[str]) -> Any:
    if not dim:
        return array
    numbers = array[dim].values.tolist()
    numbers = numbers if array[dim].dtype.kind in "iuf" else list(range(len(numbers)))
    if options.member is not None and options.member not in numbers:
        available = format_list(map(str, numbers), 10)
        raise SkerryError(f"It has no member {options.member}, only {available}.")
    if options.member is None and len(numbers) > 1:
        notes.append(f"Read the first of {len(numbers)} ensemble members (see --member).")
    return array.isel({dim: 0 if options.member is None else numbers.index(options.member)})


def _split_versions_and_leads(array: Any, dims: dict[str, str]) -> list[Any]:
    """Split `array` so that each part has one time axis, and update `dims` to those of a part.

    The CDS's final values (expver 1) come before preliminary ones (5).
    """
    if "lead" in dims and array.sizes.get(dims.get("time"), 1) == 1:  # One run is a series.
        array = array.isel({dims["time"]: 0}) if "time" in dims else array
        dims["time"] = dims.pop("lead")
    parts = [array]
    for dim in filter(None, [dims.pop("expver", None), dims.pop("lead", None)]):
        parts = [part.isel({dim: index}) for part in parts for index in array[dim].values.argsort()]
    return parts


def _find_coordinate(array: Any, dataset: Any, role: str, dims: set[str | None]) -> Any:
    """Return the coordinate with `role` that varies only along `dims`, or None."""
    matches = [c for key, c in array.coords.items() if detect_dimension_role(dataset, key) == role]
    matches.sort(key=lambda c: (c.name != "valid_time", -c.ndim, c.name != "time"))
    return next((coordinate for coordinate in matches if {*coordinate.dims} <= dims), None)


def _build_field(
    array: Any, dataset: Any, dims: dict[str, str], name: str, metadata: FieldMetadata
) -> GridField:
    lats, lons = _read_degrees(array, dims["latitude"]), _read_degrees(array, dims["longitude"])
    if abs(lats).max() > 90 + cells.COORDINATE_TOLERANCE:
        raise SkerryError(f"Its {dims['latitude']} runs beyond 90, so it is not in degrees north.")
    _validate_regular_spacing(*cells.compute_enclosing_axes([(lats, lons)]))
    levels: list[float | None] = [None]
    scalar_level = _find_coordinate(array, dataset, "level", set())
    level = array[dims["level"]] if "level" in dims else scalar_level
    if level is not None:
        level_units = str(level.attrs.get("units")).lower()
        metadata = metadata | {"level": _build_level_attributes(level.attrs, str(level.name))}
        # The 2 m of a surface temperature is part of its name, not a level.
        if level.size > 1 or level_units not in ("m", "meters"):
            scale = 100 if level_units == "pa" else 1
            levels = (np.atleast_1d(level.values).astype(float) / scale).round(4).tolist()
    units = str(array.attrs.get("units", ""))
    aggregation = channels.infer_aggregation(name, array.attrs)
    by_level = tuple(channels.Channel.from_variable(name, z, units, aggregation) for z in levels)
    chunks = dataset[array.name].encoding.get("preferred_chunks", {})
    chunk_length, values = int(chunks.get(dims.get("time"), 1)), array.variable
    return GridField("", "", name, by_level, None, lats, lons, values, dims, chunk_length, metadata)


def _attach_times(field: GridField, array: Any, dataset: Any, notes: list[str]) -> GridField:
    """Return `field` with the valid times and forecast leads of `array`, if it has any."""
    dim = field.dims.get("time")
    time, lead = (_find_coordinate(array, dataset, role, {dim}) for role in ("time", "lead"))
    if time is None and dim is None:
        return field
    if time is None or time.dtype.kind != "M":
        hint = "It needs units such as 'hours since 1900-01-01'."
        raise SkerryError(f"Its {dim or time.name} holds no dates. {hint}")
    values, leads = np.atleast_1d(time.values), np.zeros(1, "m8[s]")
    if lead is not None:
        leads = times.read_leads(lead, notes)
        # Unless a file says otherwise, times are those of runs if leads vary apart from them.
        is_valid_time = time.name == "valid_time" or (dim in time.dims and dim in lead.dims)
        is_valid_time |= lead.name not in dataset.dims and time.attrs.get("standard_name") == "time"
        values = values if is_valid_time else values + leads
    is_absent = np.isnat(values)
    if is_absent.all() or (is_absent.any() and not field.metadata["has_model_calendar"]):
        raise SkerryError(f"Some of its {time.name} are missing.")
    # Times that were stored as fractions of days have rounding errors.
    values = (values + np.timedelta64(500, "ms")).astype("datetime64[s]")
    return replace(field, times=values, leads=leads.astype(int)).select_steps(~is_absent) or field


def _build_level_attributes(attrs: dict[str, Any], name: str) -> dict[str, str]:
    units = str(attrs.get("units", "hPa" if name != "depth" else "m"))
    if units.lower() in ("pa", "hpa", "mb", "mbar", "millibar", "millibars"):
        return {"standard_name": "air_pressure", "units": "hPa", "positive": "down"}
    return {"units": units, "positive": str(attrs.get("positive", "down"))}


def _read_degrees(array: Any, dim: str) -> np.ndarray:
    if dim not in array.coords:
        raise SkerryError(f"It does not give the degrees of its dimension {dim}.")
    # Through text, a float32 0.1 stays 0.1.
    degrees = array[dim].values.astype(str).astype(float)
    if not np.isfinite(degrees).all():
        raise SkerryError(f"Some of its {dim} are missing.")
    return degrees


def _validate_regular_spacing(latitudes: np.ndarray, longitudes: np.ndarray) -> None:
    for name, axis in (("latitudes", latitudes), ("longitudes", longitudes)):
        steps = np.diff(axis)
        if len(steps) and steps.max() > 1.6 * steps.min():
            raise SkerryError(
                f"Its {name} are from {steps.min():.4g}° to {steps.max():.4g}° apart. Skerry needs "
                "a regular grid: regrid it first, as with `cdo remapcon`."
            )
