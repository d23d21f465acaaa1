"""Parse a table of issued forecasts: its issue times, valid times or leads, and variables."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from skerry.config.reader_options import parse_column_pairs
from skerry.data import (
    long_to_wide,
    names,
    raw_tables,
    site_detection,
    time_columns,
    times,
    type_inference,
)
from skerry.data.nwp_io.rows import (
    ISSUE_COLUMN,
    ISSUE_TIME_PATTERN,
    LEAD_PATTERN,
    MEMBER_COLUMN,
    MEMBER_PATTERN,
    MODEL_COLUMN,
    MODEL_PATTERN,
    ForecastRows,
)
from skerry.data.site_matching import POSITION_PATTERN, find_site_column
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, NoTableError, RawTable
from skerry.errors import SkerryError, format_list

_ISSUE_HOUR_PATTERN = r"(?:issue|init|run|base|cycle|ref) ?(?:hour|hr)(?: utc)?|cycle|run"
_VALID_TIME_PATTERN = r"valid\w*|target ?(?:date)?(?:time)?|verif\w*"
_VALID_HOUR_PATTERN = r"(?:(?:valid|target) ?)?(?:hour|hr)(?: utc)?"
_LEVEL_PATTERN = r"(?:pressure )?level|height|isobaric ?in ?h ?pa|height above ground"
_LEAD_TEXT_PATTERN = (
    r"(?i)^\+?(?:f|t\+|p)?(?:(?<d>\d+) ?d(?:ays?)?,? ?)?t?"
    r"(?:(?<h>[\d.]+)(?::(?<m>\d\d)(?::\d\d)?| ?h(?:ours?|rs?)?)|(?<n>-?[\d.]+))?"
    r"(?:(?<min>\d+) ?m(?:in(?:ute)?s?)?)?$"
)
_FILE_TIME_PATTERN = (
    r"(?<!\d)((?:19|20)\d\d)-?(\d\d)-?(\d\d)[-_T .]?t?(\d\d)(?:[-:]?00){0,2}z?(?!\d)"
)
_LEAD_COLUMN = "__lead__"
_MAX_LEAD_FROM_FILE_NAME = timedelta(days=47)


class _ParsedTimes(NamedTuple):
    table: RawTable
    used_columns: list[str]


def parse_forecast_table(raw_table: RawTable, stem: str, site_names: set[str]) -> ForecastRows:
    """Return the forecasts in `raw_table`. `site_names` are the keys of the observations' sites."""
    raw_tables.prepare_raw_table(raw_table)
    options = raw_table.options
    raw_table.drop_columns(names.find_existing_columns(options.ignore, raw_table.frame.columns))
    columns = raw_table.list_data_columns()
    labels = {
        SITE_COLUMN: find_site_column(raw_table, site_names),
        MEMBER_COLUMN: _find_column(columns, MEMBER_PATTERN),
        MODEL_COLUMN: _find_column(columns, MODEL_PATTERN),
    }
    keys = {
        key: site_detection.normalize_labels(raw_table.frame[column]).fill_null("").alias(key)
        for key, column in labels.items()
        if column and column in raw_table.frame
    }
    if SITE_COLUMN in raw_table.frame:
        keys[SITE_COLUMN] = raw_table.frame[SITE_COLUMN].fill_null("")
    positions = [name for name in columns if names.matches_pattern(name, POSITION_PATTERN)]
    raw_table.drop_columns(
        {*columns}.intersection([*labels.values(), *positions, *raw_table.sites])
    )
    raw_table.frame = raw_table.frame.with_columns(*keys.values())
    is_utc = _parse_forecast_times(raw_table, stem, list(keys))
    _parse_variables(raw_table, [*keys, ISSUE_COLUMN])
    types = raw_table.column_types
    if not (variables := [name for name in types if types[name] != "text"]):
        raise NoTableError("It has no numeric column of forecasts.")
    frame = raw_table.frame.select(*keys, ISSUE_COLUMN, TIME_COLUMN, *variables)
    directions = {name for name in variables if types[name] == "direction"}
    return ForecastRows(raw_table.name, frame, is_utc, raw_table.units, directions)


def _find_column(columns: Sequence[str], pattern: str) -> str | None:
    return next((name for name in columns if names.matches_pattern(name, pattern)), None)


def _parse_forecast_times(raw_table: RawTable, stem: str, keys: list[str]) -> bool:
    """Replace the time columns with ISSUE_COLUMN and TIME_COLUMN. Return whether they are UTC."""
    all_columns = [name for name in raw_table.list_data_columns() if name not in keys]
    lead_column = _find_column(all_columns, LEAD_PATTERN)
    columns = [name for name in all_columns if name != lead_column]
    issue_columns = _find_issue_columns(raw_table, columns)
    issue = _parse_times(raw_table, issue_columns, True) if issue_columns else None
    columns = [name for name in columns if name not in issue_columns]
    named = [name for name in columns if names.contains_pattern(name, _VALID_TIME_PATTERN)]
    hour = issue and named and _find_column(columns, _VALID_HOUR_PATTERN)
    if hour and hour != named[0]:
        valid = _parse_times(raw_table, [named[0], hour], True)
    else:
        valid = _parse_times(raw_table, named, False) if named else None
    if valid is None:
        if not (issue and lead_column) or any(map(time_columns.is_time_column_name, columns)):
            valid = _parse_times(raw_table, columns, False)
    elif issue is None:  # As in cfgrib's tables, `time` beside `valid_time` is the issue time.
        issue = _parse_times(raw_table, [name for name in columns if name == "time"], False)
    parsed_times = {
        key: item for key, item in ((ISSUE_COLUMN, issue), (TIME_COLUMN, valid)) if item
    }
    offsets = [parsed.table.offsets for parsed in parsed_times.values()]
    if not all(offsets) and any(any(pair or ()) for pair in offsets):
        raise SkerryError(
            "Only one of its issue time and valid time names a UTC offset. Give --timezone ZONE "
            "for the other."
        )
    frame = raw_table.frame
    if lead_column:
        frame = frame.with_columns(_parse_leads(frame[lead_column]).alias(_LEAD_COLUMN))
        frame = frame.drop(lead_column)
    for key, (table, used_columns) in parsed_times.items():
        stamps = table.frame.select(ROW_COLUMN, pl.col(TIME_COLUMN).alias(key))
        frame = frame.drop(used_columns).join(stamps, ROW_COLUMN, maintain_order="left")
        raw_table.notes += table.notes
    raw_table.frame = _complete_times(frame, stem, bool(named), format_list(all_columns, 10))
    raw_table.drop_columns([_LEAD_COLUMN])
    return any(offsets)


def _find_issue_columns(raw_table: RawTable, columns: list[str]) -> list[str]:
    """Return the issue time's column, followed by that of its hour if it has one."""
    candidates = [name for name in columns if names.matches_pattern(name, ISSUE_TIME_PATTERN)]
    hours = [name for name in columns if names.matches_pattern(name, _ISSUE_HOUR_PATTERN)]
    first_cells = {
        name: str(raw_table.frame[name].drop_nulls().first()) for name in [*candidates, *hours]
    }
    is_hour = {
        name: bool(re.fullmatch(r"(?i)\s*\d{1,4}(\.0|(:\d\d)+)? ?(z|utc)?\s*", cell))
        for name, cell in first_cells.items()
    }
    stamps = [name for name in candidates if not is_hour[name]]
    return stamps and [stamps[0], *[name for name in is_hour if is_hour[name]][:1]]


def _parse_times(raw_table: RawTable, columns: list[str], is_required: bool) -> _ParsedTimes | None:
    frame, options = raw_table.frame[[ROW_COLUMN, *columns]], raw_table.options
    if is_required and columns[1:]:  # An hour such as 12Z
        frame = frame.with_columns(frame[columns[1]].cast(pl.String).str.strip_chars("zZ "))
    configured = tuple(columns) if is_required else options.time
    parsed = RawTable(raw_table.name, options.model_copy(update={"time": configured}), frame)
    if not times.parse_time_columns(parsed, True, set(), []):
        return None
    return _ParsedTimes(parsed, [name for name in columns if name not in parsed.frame])


def _parse_leads(column: pl.Series) -> pl.Series:
    """Return `column` as durations. Plain numbers are hours, unless its name has another unit."""
    if isinstance(column.dtype, pl.Duration):
        return column.cast(pl.Duration("us"))
    name = " ".join(names.tokenize_name(column.name))
    unit_seconds = {r"\bd\b|days?\b": 86_400, r"min(ute)?s?\b": 60, r"\bs\b|seconds?\b": 1}
    scale = next((size for text, size in unit_seconds.items() if re.search(text, name)), 3600)
    if column.dtype.is_numeric():
        seconds = column.cast(pl.Float64).fill_nan(None) * scale
    else:
        cells = column.cast(pl.String).str.strip_chars().str.replace(r"^(\d+),(\d+)$", "$1.$2")
        parts = cells.str.extract_groups(_LEAD_TEXT_PATTERN).struct.unnest()
        sizes = {"d": 86_400, "h": 3600, "m": 60, "min": 60, "n": scale}
        terms = [pl.col(key).cast(pl.Float64, strict=False) * size for key, size in sizes.items()]
        total = pl.when(pl.coalesce(terms).is_not_null()).then(pl.sum_horizontal(terms))
        seconds = parts.select(total).to_series()
    is_invalid = column.is_not_null() & ~(seconds.abs() < 1e9).fill_null(False)
    if is_invalid.any():
        raise SkerryError(
            f"Cannot read the lead {column.filter(is_invalid)[0]!r} in {column.name}. Write a "
            "number of hours, or a duration such as 6h."
        )
    return (seconds * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))


def _complete_times(
    frame: pl.DataFrame, stem: str, is_named_valid: bool, listing: str
) -> pl.DataFrame:
    """Derive whichever of ISSUE_COLUMN and TIME_COLUMN `frame` lacks. `listing` is for errors."""
    issue, time, lead = pl.col(ISSUE_COLUMN), pl.col(TIME_COLUMN), pl.col(_LEAD_COLUMN)
    has_lead = _LEAD_COLUMN in frame
    if ISSUE_COLUMN not in frame and TIME_COLUMN in frame and has_lead:
        # A run has many leads, so the right reading has the fewer distinct issue times.
        as_valid, as_issue = frame.select(a=(time - lead).n_unique(), b=time.n_unique()).row(0)
        if is_named_valid or as_valid < as_issue:
            frame = frame.with_columns((time - lead).alias(ISSUE_COLUMN))
        elif as_issue < as_valid:
            frame = frame.rename({TIME_COLUMN: ISSUE_COLUMN})
    if ISSUE_COLUMN not in frame and (file_time := parse_file_name_time(stem)):
        first, last = frame.get_column(TIME_COLUMN, default=pl.Series([file_time])).sort()[[0, -1]]
        if file_time <= first and last - file_time <= _MAX_LEAD_FROM_FILE_NAME:
            frame = frame.with_columns(pl.lit(file_time).alias(ISSUE_COLUMN))
    if ISSUE_COLUMN not in frame:
        raise NoTableError(
            "It has no issue time, so nothing says when each forecast became known. Add a column "
            f"issue_time, or give --rename COLUMN=issue_time. Its columns are: {listing}."
        )
    if TIME_COLUMN not in frame and not has_lead:
        raise SkerryError(
            "It has an issue time but no valid time or lead. Add a column valid_time or "
            f"lead_hours, or name one with --rename. Its columns are: {listing}."
        )
    if TIME_COLUMN not in frame:
        frame = frame.with_columns((issue + lead).alias(TIME_COLUMN))
    return frame.drop_nulls([ISSUE_COLUMN, TIME_COLUMN])


def parse_file_name_time(stem: str) -> datetime | None:
    """Return the run in a name such as gfs_2024030112, if it has exactly one date and hour."""
    matches = re.findall(_FILE_TIME_PATTERN, stem, re.IGNORECASE)
    with suppress(ValueError):
        if len(matches) == 1:
            year, month, day, hour = map(int, matches[0])
            return datetime(year, month, day, hour)
    return None


def _parse_variables(raw_table: RawTable, keys: list[str]) -> None:
    """Parse the values, and pivot a column of variable names or of levels."""
    columns = [name for name in raw_table.list_data_columns() if name not in keys]
    counters = [name for name in columns if names.is_unnamed_column(name) or name == "index"]
    raw_table.drop_columns(counters)
    columns = [name for name in columns if name not in counters]
    long_form = long_to_wide.detect_long_form_columns(raw_table, ())
    raw_table.column_types = dict.fromkeys(columns, "text")
    if value_columns := [name for name in columns if name not in long_form[:1]]:
        type_inference.parse_value_columns(raw_table, value_columns)
    level = _find_column(columns, _LEVEL_PATTERN)
    if level and raw_table.frame[level].n_unique() > 200:  # A forecast water level, say.
        level = None
    if level:
        is_key = raw_table.frame.n_unique([*keys, TIME_COLUMN, *long_form[:1], level]) > (
            raw_table.frame.n_unique([*keys, TIME_COLUMN, *long_form[:1]])
        )
        level = level if is_key else None
    if long_form:
        index = [*keys, *filter(None, [level])]
        long_to_wide.pivot_to_wide(raw_table, long_form[0], long_form[1], index)
    if level:
        raw_table.column_types.pop(level, None)
    type_inference.clean_numeric_columns(raw_table)
    for name, unit in parse_column_pairs(raw_table.options.file_units).items():
        if column := names.match_column(name, raw_table.column_types):
            raw_table.units[column] = unit
    if level:
        _split_levels(raw_table, level)


def _split_levels(raw_table: RawTable, level_column: str) -> None:
    """Replace each variable by one for each level, such as t_850."""
    labels = site_detection.normalize_labels(raw_table.frame[level_column])
    types, raw_table.column_types = raw_table.column_types, {}
    columns = {}
    for name, column_type in types.items():
        for label in labels.drop_nulls().unique(maintain_order=True):
            new_name = f"{names.strip_bracketed_text(name)}_{label}"
            columns[new_name] = pl.when(labels == label).then(pl.col(name))
            raw_table.column_types[new_name] = column_type
            if name in raw_table.units:
                raw_table.units[new_name] = raw_table.units[name]
    raw_table.frame = raw_table.frame.with_columns(**columns)
