"""Station forecasts as CF NetCDF: a discrete sampling geometry of featureType timeSeries."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl

from skerry.data.prediction_columns import KEY_COLUMNS, parse_quantile, parse_threshold
from skerry.data.site_matching import SiteKey
from skerry.data.unit_names import format_udunits

_TIME_ENCODING = {"units": "seconds since 1970-01-01", "calendar": "standard", "dtype": "float64"}
_REFERENCE_TIME = "forecast_reference_time"
_POSITION_ATTRIBUTES = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
}


def encode_station_forecasts(
    forecasts: pl.DataFrame,
    units: Mapping[str, str],
    positions: Mapping[SiteKey, tuple[float, float]],
) -> bytes:
    """Return classic NetCDF with a variable for each target and column of `forecasts`.

    The layout is CF's orthogonal multidimensional array, by station and time.
    """
    import xarray

    is_utc = bool(getattr(forecasts.schema["time"], "time_zone", None))
    stations = forecasts.select("owner", "site").unique(maintain_order=True)
    frame = forecasts.with_columns(pl.col("origin", "time").dt.replace_time_zone(None)).join(
        stations.with_row_index("station"), ["owner", "site"], maintain_order="left"
    )
    times = frame["time"].drop_nulls().unique().sort().to_numpy()
    clock = {} if is_utc else {"comment": "On the clock of the input, which names no UTC offset"}
    dataset = xarray.Dataset(
        coords={
            "time": ("time", times, {"standard_name": "time", "axis": "T", **clock}),
            **_build_station_coordinates(stations, positions),
        },
        attrs={
            "Conventions": "CF-1.8",
            "featureType": "timeSeries",
            "title": f"Forecast of {', '.join(frame['target'].unique(maintain_order=True))}",
            "source": "Skerry",
            "history": f"{datetime.now(UTC):%FT%TZ} skerry predict",
        },
    )
    for (target,), rows in frame.group_by("target", maintain_order=True):
        _add_target_variables(dataset, str(target), rows, units.get(str(target), ""))
    origins = _build_origin_array(frame.drop_nulls("origin"), stations.height)
    attributes = {"standard_name": _REFERENCE_TIME, "long_name": "latest origin", **clock}
    dataset.coords[_REFERENCE_TIME] = ("station", origins, attributes)
    encoding: dict[str, dict[str, object]] = {
        name: dict(_TIME_ENCODING)
        for name, variable in dataset.variables.items()
        if variable.dtype.kind == "M"
    }
    encoding["time"]["_FillValue"] = None
    return bytes(dataset.to_netcdf(engine="scipy", format="NETCDF3_64BIT", encoding=encoding))


def _build_station_coordinates(
    stations: pl.DataFrame, positions: Mapping[SiteKey, tuple[float, float]]
) -> dict[str, object]:
    keys = stations.rows()
    has_unique_sites = stations["site"].is_unique().all()
    ids = [site if has_unique_sites else f"{owner}/{site}" for owner, site in keys]
    points = np.array([positions.get(key, (np.nan, np.nan)) for key in keys], np.float64)
    return {
        "station_id": ("station", ids, {"cf_role": "timeseries_id", "long_name": "site"}),
        "owner": ("station", stations["owner"].to_list(), {"long_name": "owner"}),
        **{
            name: ("station", values, attributes)
            for (name, attributes), values in zip(
                _POSITION_ATTRIBUTES.items(), points.T, strict=True
            )
        },
    }


def _add_target_variables(dataset: Any, target: str, rows: pl.DataFrame, unit: str) -> None:
    station_count, times = dataset.sizes["station"], dataset["time"].to_numpy()
    timed_rows = rows.drop_nulls("time")
    cells = timed_rows["station"].to_numpy(), times.searchsorted(timed_rows["time"].to_numpy())
    prefix, names = _choose_variable_name(dataset, target), []
    for column in rows.drop("station", *KEY_COLUMNS):
        name = (
            prefix
            if column.name == "predicted"
            else _choose_variable_name(dataset, f"{prefix}_{column.name}")
        )
        if column.dtype == pl.String:
            labels = np.full(station_count, "", object)
            labels[rows["station"].to_numpy()] = column.fill_null("").to_numpy()
            dataset[name] = (
                "station",
                labels.astype(str),
                {"long_name": f"{column.name} of {target}"},
            )
            continue
        values = np.full((station_count, len(times)), np.nan, np.float32)
        values[cells] = timed_rows[column.name].cast(pl.Float32).to_numpy()
        dataset[name] = (("station", "time"), values, _describe_column(column.name, target, unit))
        names.append(name)
    origins = _build_origin_array(timed_rows, station_count)
    name = _choose_variable_name(dataset, f"{prefix}_origin")
    dataset[name] = ("station", origins, {"long_name": f"origin of the forecast of {target}"})
    if others := [name for name in names if name != prefix]:
        dataset[prefix].attrs["ancillary_variables"] = " ".join(others)


def _build_origin_array(rows: pl.DataFrame, station_count: int) -> np.ndarray:
    """Return each station's latest origin, or NaT if it has no forecast."""
    latest = rows.group_by("station").agg(pl.col("origin").max())
    origins = np.full(station_count, "NaT", "datetime64[us]")
    origins[latest["station"].to_numpy()] = latest["origin"].to_numpy()
    return origins


def _choose_variable_name(dataset: Any, text: str) -> str:
    """Return an unused name of letters, digits and underscores that starts with a letter."""
    text = re.sub(r"-(?=\d)", "minus_", text)
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    name = name if name[:1].isalpha() else f"target_{name}".rstrip("_")
    used = {other.lower() for other in (*dataset.variables, *dataset.dims, _REFERENCE_TIME)}
    candidates = (name, *(f"{name}_{number}" for number in range(2, len(used) + 3)))
    return next(candidate for candidate in candidates if candidate.lower() not in used)


def _describe_column(column: str, target: str, unit: str) -> dict[str, object]:
    """Return the attributes of the variable that holds `column` for `target`."""
    if (threshold := parse_threshold(column)) is not None:
        long_name = f"probability that {target} is above {threshold:g} {unit}".strip()
        return {"long_name": long_name, "units": "1", "threshold": threshold}
    # CF allows only units that UDUNITS knows.
    units = {"units": name} if (name := format_udunits(unit)) else {"comment": f"In {unit}"}
    units = units if unit else {}
    if column == "predicted":
        return {"long_name": target, **units}
    if (quantile := parse_quantile(column)) is not None:
        return {"long_name": f"{quantile:g} quantile of {target}", "quantile": quantile, **units}
    if match := re.fullmatch(r"(lower|upper)_(\d+)", column):
        return {"long_name": f"{match[1]} bound of the {match[2]}% interval of {target}", **units}
    return {"long_name": f"{column} of {target}"}
