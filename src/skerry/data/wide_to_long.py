"""Unpivot tables that have one column per hour, day or month."""

import re

import polars as pl

from skerry.data import dates, names
from skerry.data.table import ROW_COLUMN, TIME_COLUMN, RawTable
from skerry.data.time_cutoff import drop_later_rows

VALUE_COLUMN = "value"
_NUMBERED_COLUMN_PATTERN = re.compile(r"(\D*?)[ _]?(\d\d?)(?::00|:00:00|h|時|时|月|日)?")
_TIME_PREFIX_PATTERN = re.compile(r"(?i)|h|hr|hour|hora|heure|d|day|m|month|mes")


def unpivot_time_columns(raw_table: RawTable, roles: list[str]) -> None:
    """Unpivot hour, day or month columns into VALUE_COLUMN.

    `roles` are the time roles already parsed from `raw_table`.
    """
    frame, columns = raw_table.frame, raw_table.list_data_columns()
    if "hour" in roles or not roles or VALUE_COLUMN in columns or len(columns) < 12:
        return
    groups: dict[str, dict[str, int]] = {}  # the number of each column, by prefix
    for match in filter(None, map(_NUMBERED_COLUMN_PATTERN.fullmatch, columns)):
        groups.setdefault(match[1], {})[match[0]] = int(match[2])
    if roles == ["year"]:
        unit, valid_ranges = "mo", [range(1, 13)]
        months = pl.select(dates.parse_month_name(pl.lit(pl.Series(columns)))).to_series()
        pairs = zip(columns, months, strict=True)
        groups["month"] = {name: month for name, month in pairs if month and name.isalpha()}
        if len(columns) <= 13 and all(map(names.is_unnamed_column, columns)):
            groups["month"] = dict(zip(columns, range(1, 13), strict=False))
    elif not groups or (frame[TIME_COLUMN].to_physical() % dates.MICROSECONDS_PER_DAY > 0).any():
        return
    elif (frame[TIME_COLUMN].dt.day() == 1).all() and max(map(len, groups.values())) == 31:
        unit, valid_ranges = "d", [range(1, 32)]
    else:
        unit, valid_ranges = "h", [range(24), range(1, 25)]
    groups = {k: v for k, v in groups.items() if sorted(v.values()) in map(list, valid_ranges)}
    # 31 columns in monthly rows are days under any name, but 24 columns may be sensors.
    prefix = next((k for k in groups if unit == "d" or _TIME_PREFIX_PATTERN.fullmatch(k)), None)
    if prefix is None:
        return
    numbers_by_column, frames = groups.pop(prefix), []
    # Other groups, such as V01 beside H01, are flags.
    flag_groups = {k: {number: name for name, number in v.items()} for k, v in groups.items()}
    id_frame = frame.drop(*numbers_by_column, *(name for v in groups.values() for name in v))
    for name, number in numbers_by_column.items():
        time = pl.col(TIME_COLUMN).dt.offset_by(f"{number - (unit != 'h')}{unit}")
        sources = {VALUE_COLUMN: name} | {k: v.get(number, name) for k, v in flag_groups.items()}
        period_frame = id_frame.with_columns(
            frame[source].cast(pl.String).alias(new_name) for new_name, source in sources.items()
        )
        if unit == "d":  # Not every month has a 31st.
            period_frame = period_frame.filter(time.dt.month() == pl.col(TIME_COLUMN).dt.month())
        frames.append(period_frame.with_columns(time))
    raw_table.frame = pl.concat(frames).sort(ROW_COLUMN, TIME_COLUMN)
    drop_later_rows(raw_table)
    raw_table.is_period_end = unit == "h" and 24 in numbers_by_column.values()
    first_column, *_, last_column = numbers_by_column
    raw_table.notes.append(
        f"The columns {first_column} to {last_column} are times, and became rows of "
        f"{VALUE_COLUMN!r}."
    )
