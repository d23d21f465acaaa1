"""Compute the air quality index (AQI) of a table of pollutant concentrations."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import names, resampling, standards, units
from skerry.data.resampling import DAILY, HOURLY, Frequency
from skerry.data.standards import STANDARDS, AqiStandard, BreakpointTable
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, ColumnType, Table
from skerry.errors import SkerryError, format_list

AQI_COLUMN, CATEGORY_COLUMN, POLLUTANT_COLUMN = "AQI", "AQI_category", "AQI_pollutant"
AQI_COLUMNS = [AQI_COLUMN, CATEGORY_COLUMN, POLLUTANT_COLUMN]
_AQI_COLUMN_TYPES: dict[str, ColumnType] = {AQI_COLUMN: "number"}
_AQI_COLUMN_TYPES |= {CATEGORY_COLUMN: "text", POLLUTANT_COLUMN: "text"}
_KEYS = [SITE_COLUMN, TIME_COLUMN]
NO_POLLUTANT_MESSAGE = "No column is named as a pollutant. Name them, as in --rename OLD=PM2.5."
_POLLUTANT_REQUIREMENTS = {
    "us": "one pollutant",
    "india": "three pollutants, with PM2.5 or PM10 among them",
    "china": "all six pollutants, unless it is above 100",
    "china-2012": "one pollutant",
}


def has_pollutants(columns: Iterable[str]) -> bool:
    return any(map(units.detect_pollutant, columns))


def build_reported_aqi_renames(columns: Iterable[str]) -> dict[str, str]:
    """Map source columns that collide with the computed AQI columns to `<name>_reported`."""
    reserved_keys = set(map(names.compute_name_key, AQI_COLUMNS))
    collisions = (name for name in columns if names.compute_name_key(name) in reserved_keys)
    return {name: f"{name}_reported" for name in collisions}


def add_aqi_columns(table: Table, options: ReaderOptions, notes: list[str]) -> Table:
    """Return `table` with AQI columns: daily, or hourly if `options.every` is 1h."""
    source, requested = Frequency.parse(table.step or "1d"), Frequency.parse(options.every or "1d")
    frequency = HOURLY if requested.seconds < DAILY.seconds else DAILY
    if frequency == HOURLY and (requested != HOURLY or source.seconds > HOURLY.seconds):
        raise SkerryError("An AQI is daily, or hourly if the data is: give --every 1d or 1h.")
    if source.seconds >= DAILY.seconds:
        aqi_frame = compute_aqi_from_daily(table, STANDARDS[str(options.standard)], notes)
    else:
        aqi_frame = compute_aqi_from_hourly(table, options, frequency, notes)
        if source != frequency:
            table = resampling.resample_table(table, frequency, options, notes)
        aqi_frame = table.frame[_KEYS].join(aqi_frame, _KEYS, "left", maintain_order="left")
    renames = build_reported_aqi_renames(table.column_types)
    notes += [f"The file's own {old} is kept as {new}." for old, new in renames.items()]
    table = table.rename_columns(renames)
    frame = table.frame.with_columns(aqi_frame.select(AQI_COLUMNS))
    return replace(table, frame=frame, column_types=table.column_types | _AQI_COLUMN_TYPES)


def compute_aqi_from_daily(table: Table, standard: AqiStandard, notes: list[str]) -> pl.DataFrame:
    """Return the AQI columns for a `table` whose rows hold daily values."""
    columns = _select_columns(table, standard.daily, is_hourly=False)
    concentrations = _convert_concentrations(table, standard, columns, notes)
    peak_hours = {
        name: scale.hours for scale, name in reversed(columns.items()) if scale.hours < 24
    }
    if peaks := [f"{name} as its highest {hours}-hour mean" for name, hours in peak_hours.items()]:
        notes.append(f"A row stands for a day, with {format_list(peaks)}.")
    frame = table.frame.select(concentrations)
    return _build_aqi_frame(standard, dict(zip(columns, frame, strict=True)), notes)


def compute_aqi_from_hourly(
    table: Table, options: ReaderOptions, frequency: Frequency, notes: list[str]
) -> pl.DataFrame:
    """Return the site, time and AQI of each day, or of each hour's trailing window."""
    standard, source = STANDARDS[str(options.standard)], Frequency.parse(table.step or "1h")
    if source.seconds > HOURLY.seconds:
        raise SkerryError(f"An AQI needs hourly or daily data, and these rows are {source} apart.")
    if source != HOURLY:
        table = resampling.resample_table(table, HOURLY, options, [])
    is_daily, time = frequency == DAILY, pl.col(TIME_COLUMN)
    columns = _select_columns(
        table, standard.daily if is_daily else standard.hourly, is_hourly=True
    )
    local_time = resampling.build_local_time_expression(table).dt.truncate("1h")
    concentrations = _convert_concentrations(table, standard, columns, notes)
    rows = table.frame.select(SITE_COLUMN, local_time if is_daily else time, *concentrations)
    if is_daily:
        # Add a row for every hour, because an 8-hour window may end on a missing hour.
        days = rows.select(SITE_COLUMN, time.dt.truncate("1d")).unique()
        grid = days.join(pl.DataFrame({"hour": range(24)}), how="cross")
        grid = grid.select(SITE_COLUMN, time + pl.duration(hours="hour"))
        rows = grid.join(rows.group_by(_KEYS).mean(), _KEYS, "left").sort(_KEYS)
    means, daily_values = [], []
    for index, (scale, name) in enumerate(columns.items()):
        values, window = pl.col(str(index)), f"{scale.hours}h"
        total = values.fill_null(0).rolling_sum_by(time, window).over(SITE_COLUMN)
        count = values.is_not_null().cast(int).rolling_sum_by(time, window).over(SITE_COLUMN)
        is_averaged = scale.hours == (names.parse_period_hours(name) or 1)
        min_count = 6 if scale.hours == 8 else standard.hours
        mean = values if is_averaged else pl.when(count >= min_count).then(total / count)
        # Windows of a daily value must not reach into the previous day.
        is_within_day = (time.dt.hour() >= scale.hours - 1) | (not is_daily)
        means.append(pl.when(is_within_day).then(mean).alias(f"mean {index}"))
        peak, is_valid = pl.col(f"mean {index}").max(), values.count() >= standard.hours
        if scale.hours == 8 and standard.window_count:
            has_enough_windows = pl.col(f"mean {index}").count() >= standard.window_count
            is_valid = has_enough_windows | (peak.round(9) >= scale.edges[1] + scale.precision)
        daily_values.append(pl.when(is_valid).then(peak))
    rows = rows.with_columns(means)
    if is_daily:
        groups = rows.group_by(SITE_COLUMN, time.dt.truncate("1d"), maintain_order=True)
        rows = groups.agg(daily_values)
    means_by_scale = dict(zip(columns, rows[:, -len(columns) :], strict=True))
    return rows[_KEYS].hstack(_build_aqi_frame(standard, means_by_scale, notes))


def _build_aqi_frame(
    standard: AqiStandard, means: dict[BreakpointTable, pl.Series], notes: list[str]
) -> pl.DataFrame:
    arrays = {scale: column.to_numpy() for scale, column in means.items()}
    indices = standards.compute_sub_indices(standard, arrays)
    aqi, dominant_pollutants = standards.compute_overall_aqi(standard, indices)
    if (missing_mask := np.isnan(aqi)).any():
        notes.append(
            f"The AQI is empty {'throughout' if missing_mask.all() else 'in places'}. It needs "
            f"{_POLLUTANT_REQUIREMENTS[standard.name]}, and a day's figure needs {standard.hours} "
            "hours."
        )
    schema = {AQI_COLUMN: pl.Float64, CATEGORY_COLUMN: pl.String, POLLUTANT_COLUMN: pl.String}
    columns = aqi, standard.get_category_names(aqi), dominant_pollutants
    return pl.DataFrame(dict(zip(schema, columns, strict=True)), schema, nan_to_null=True)


def _rank_column(name: str, hours: int, is_hourly: bool) -> int | None:
    """Rank the column `name` for a scale of `hours`, best first, or return None if it is unfit."""
    period, words = names.parse_period_hours(name), set(names.tokenize_name(name))
    is_maximum = bool(words & {"max", "maximum", "peak", "highest"})
    if words & {"min", "minimum"} and not re.search(r"\d.?min", name):
        return None
    if is_hourly:  # Means of any period can be computed from hourly means.
        return is_maximum if period in (None, 1) else 2 if period == hours else None
    is_mean = bool(words & {"mean", "avg", "average", "median"}) and not is_maximum
    if period not in (None, hours) or (hours == 24 and is_maximum and not period):
        return None
    # A scale of under 24 hours takes the day's maximum, which a daily mean understates.
    return (0 if hours == 24 or is_maximum else 4 if is_mean else 1) + 2 * (period is None)


def _select_columns(
    table: Table, scales: tuple[BreakpointTable, ...], is_hourly: bool
) -> dict[BreakpointTable, str]:
    """Return the best column of `table` for each of `scales` that has one."""
    numeric_columns = [name for name, type_ in table.column_types.items() if type_ == "number"]
    columns: dict[BreakpointTable, str] = {}
    for scale in scales:
        ranks = {
            name: (not table.frame[name].count(), rank, len(names.strip_bracketed_text(name)))
            for name in numeric_columns
            if units.detect_pollutant(name) == scale.pollutant
            and (rank := _rank_column(name, scale.hours, is_hourly)) is not None
        }
        columns |= {scale: min(ranks, key=ranks.__getitem__)} if ranks else {}
    if not columns:
        pollutants = format_list((f"{scale.pollutant} {scale.hours}h" for scale in scales), 10)
        raise SkerryError(
            f"No column holds a pollutant of this standard ({pollutants}). The numbers are in "
            f"{format_list(numeric_columns)}. Name one with --rename OLD=PM2.5."
        )
    return columns


def _convert_concentrations(
    table: Table, standard: AqiStandard, columns: dict[BreakpointTable, str], notes: list[str]
) -> list[pl.Expr]:
    """Return an expression for each of `columns` in its scale's unit, named by its index."""
    assumed_units = {name: scale.unit for scale, name in columns.items() if name not in table.units}
    gases = [name for name, unit in assumed_units.items() if unit != "ug/m3"]
    for name in gases:
        limit = {"CO": 100, "O3": 1}.get(units.detect_pollutant(name) or "", np.inf)
        if (table.frame[name] > limit).sum() > table.frame[name].count() / 2:
            assumed_units[name] = "ug/m3"
            if standard.name == "us":
                flags = ",".join(f"{gas}=ug/m3" for gas in gases)
                raise SkerryError(
                    f"{name} cannot be in ppm, so the gases could be in ppb or in ug/m3. "
                    f"State their units, as in --file-units '{flags}'."
                )
    notes.append(f"The AQI is from {format_list(dict.fromkeys(columns.values()))}.")
    for unit in dict.fromkeys(assumed_units.values()):
        listing = format_list(name for name in assumed_units if assumed_units[name] == unit)
        notes.append(f"Took {listing} to be in {unit} (see --file-units).")
    column_units = table.units | assumed_units
    return [
        units.convert_units(pl.col(name), name, column_units[name], scale.unit).alias(str(index))
        for index, (scale, name) in enumerate(columns.items())
    ]
