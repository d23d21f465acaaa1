"""Sample a GRIB file's forecasts at the sites, one message at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cfgrib
import numpy as np
import polars as pl

from skerry.data.nwp_io.interpolation import Stencil, compute_point_stencil
from skerry.data.nwp_io.rows import ISSUE_COLUMN, MEMBER_COLUMN, ForecastRows, is_direction_variable
from skerry.data.nwp_io.site_sampler import SiteSampler
from skerry.data.table import TIME_COLUMN

_MISSING_VALUE = float(np.finfo(np.float32).max)
_UNNAMED_LEVEL_TYPES = {"surface", "meanSea", "entireAtmosphere", "atmosphere", "nominalTop"}


class _Variable(NamedTuple):
    name: str
    unit: str
    is_accumulated: bool
    grid_key: str
    centre: str


class _Field(NamedTuple):
    member: str
    issue_seconds: int
    start_seconds: int
    """The start of an accumulation's period."""
    valid_seconds: int


class GribReader:
    """Collects the messages of many files, as a run is often delivered as a file for each lead."""

    def __init__(self, sampler: SiteSampler) -> None:
        self._sampler, self._stencils = sampler, dict[str, Stencil]()
        self._fields: dict[_Variable, dict[_Field, np.ndarray]] = defaultdict(dict)

    def add_file(self, path: Path) -> None:
        for _, raw in cfgrib.FileStream(str(path), errors="raise").items():
            message = cfgrib.messages.ComputedKeysAdapter(raw, cfgrib.cfmessage.COMPUTED_KEYS)
            is_accumulated, key = message["stepType"] == "accum", message["md5GridSection"]
            name, centre = _build_variable_name(raw), str(raw.get("centre:str", ""))
            variable = _Variable(name, message["units"], is_accumulated, key, centre)
            stencil = self._stencils[key] = self._sampler.get_stencil(
                key, partial(_compute_stencil, raw)
            )
            issue, valid = int(message["time"]), int(message["valid_time"])
            start, end = (raw.get(f"{edge}Step:int", 0) for edge in ("start", "end"))
            period_start = issue + (valid - issue) * start // max(end, 1)
            period_start = period_start if is_accumulated else issue
            field = _Field(str(message.get("number", 0)), issue, period_start, valid)
            raw["missingValue"] = _MISSING_VALUE
            neighbours = np.atleast_1d(raw["values"])[stencil.point_indices]
            self._fields[variable][field] = stencil.interpolate_values(
                np.where(neighbours == _MISSING_VALUE, np.nan, neighbours),
                is_direction_variable(variable.name, variable.unit),
            )

    def iterate_rows(self, source_name: str) -> Iterator[ForecastRows]:
        for variable, values in self._fields.items():
            labels = self._sampler.get_labels(self._stencils[variable.grid_key])
            totals = _accumulate_periods(values) if variable.is_accumulated else values
            yield _build_rows(source_name, variable, totals, labels)


def _compute_stencil(message: Any, positions: np.ndarray) -> Stencil:
    return compute_point_stencil(message["latitudes"], message["longitudes"], positions)


def _build_variable_name(message: Any) -> str:
    """Return the name in cfgrib, with whatever else tells two messages apart: t_850, prate_avg."""
    names = (message.get(key, "unknown") for key in ("cfVarName", "shortName"))
    parts = [next((name for name in names if name != "unknown"), f"param{message['paramId']}")]
    if parts[0] == "param0":
        keys = ("discipline", "parameterCategory", "parameterNumber")
        parts += [str(message.get(f"{key}:int", 0)) for key in keys]
    level_type, level = message.get("typeOfLevel", "surface"), message.get("level:float", 0)
    if level_type == "isobaricInhPa":
        parts.append(f"{level:g}")
    elif level_type == "heightAboveGround":
        parts += [] if f"{level:g}" in parts[0] else [f"{level:g}m"]
    elif level_type not in _UNNAMED_LEVEL_TYPES:
        parts += [level_type, f"{level:g}"]
    if message["stepType"] not in ("instant", "accum"):
        parts.append(message["stepType"])
    return "_".join(parts)


def _accumulate_periods(fields: dict[_Field, np.ndarray]) -> dict[_Field, np.ndarray]:
    """Return totals since the issue time, given totals that may restart, as GFS's do every 6 h."""
    totals: dict[_Field, np.ndarray] = {}
    last_totals: dict[tuple[str, int], np.ndarray] = {}
    for field in sorted(fields, key=lambda field: (field.valid_seconds, field.start_seconds)):
        since_issue = field._replace(start_seconds=field.issue_seconds)
        earlier = totals.get(since_issue._replace(valid_seconds=field.start_seconds))
        if field == since_issue or earlier is not None:
            totals.setdefault(since_issue, fields[field] + (0 if earlier is None else earlier))
        else:  # An earlier period is missing, so the total resumes from the last known one.
            start = since_issue._replace(valid_seconds=field.start_seconds)
            totals[start] = last_totals.get(field[:2], 0 * fields[field])
            totals.setdefault(since_issue, totals[start] + fields[field])
        last_totals[field[:2]] = totals[since_issue]
    return totals


def _build_rows(
    source: str, variable: _Variable, fields: dict[_Field, np.ndarray], labels: pl.Series
) -> ForecastRows:
    name = variable.name
    members, *seconds = zip(*fields, strict=True)
    issues, _, valid_times = (np.array(column, "M8[s]").astype("M8[us]") for column in seconds)
    keys = pl.DataFrame({MEMBER_COLUMN: members, ISSUE_COLUMN: issues, TIME_COLUMN: valid_times})
    frame = keys.join(labels.to_frame(), how="cross", maintain_order="left_right")
    frame = frame.with_columns(pl.Series(name, np.ravel([*fields.values()])))
    directions = {name} if is_direction_variable(name, variable.unit) else set()
    accumulations = {name} if variable.is_accumulated else set()
    return ForecastRows(
        source, frame, None, {name: variable.unit}, directions, accumulations, variable.centre
    )
