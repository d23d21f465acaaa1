"""Assemble each row's timestamp from its time columns."""

import re
from datetime import timedelta
from itertools import pairwise

import numpy as np
import polars as pl

from skerry.data import dates, names, row_cleaning, time_columns
from skerry.data.dates import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND
from skerry.data.site_detection import is_label_column
from skerry.data.table import TIME_COLUMN, RawTable, sample_column
from skerry.data.time_cutoff import drop_later_rows
from skerry.data.zone_columns import find_zone_column, parse_utc_offset, read_zone_offsets
from skerry.errors import SkerryError, format_list

UtcOffset = pl.Series | int | None
"""A file's UTC offset in seconds: per row, constant, or unknown."""


def parse_time_columns(
    raw_table: RawTable, timed: bool, excluded_columns: set[str], required_columns: list[str]
) -> list[str]:
    """Replace the time columns of `raw_table` with TIME_COLUMN, and return their roles.

    `excluded_columns` are never treated as time columns. `required_columns` are never dropped.
    """
    configured_columns = raw_table.options.time
    _complete_time_cells(raw_table, excluded_columns)
    columns = [name for name in raw_table.list_data_columns() if name not in excluded_columns]
    matched_columns = names.find_existing_columns(configured_columns, columns)
    if len(matched_columns) < len(names.split_column_names(configured_columns, columns)):
        matched_columns = []  # This owner uses other column names, so detect them.
    frame, options = raw_table.frame, raw_table.options
    labels = {name: frame[name] for name in frame.columns if is_label_column(name, options)}
    columns = [name for name in columns if name not in labels]
    if not (matched_columns or columns):
        return []
    candidates = frame[matched_columns or columns]
    roles = time_columns.detect_time_columns(
        candidates, bool(matched_columns), timed, [*labels.values()]
    )
    if not roles.columns_by_role:
        if matched_columns:
            example = sample_column(raw_table.frame[matched_columns[0]])[:1].to_list()
            raise SkerryError(
                f"Cannot read a time from {format_list(matched_columns)}, which holds {example}."
            )
        return []
    if matched_columns:
        roles.redundant_columns += time_columns.list_time_like_columns(frame[columns], roles)
    elif stamp := roles.columns_by_role.get("stamp"):
        _validate_single_time_axis(frame, stamp, roles.redundant_columns)
    raw_table.ambiguous_column = roles.ambiguous_column
    source_columns = list(roles.columns_by_role.values())
    raw_table.inferred_settings["time"] = ",".join(source_columns)

    optional_columns = [name for name in columns if name not in required_columns]
    zone_column = None if options.expects_local_times else find_zone_column(optional_columns)
    time, offset = _assemble_timestamps(raw_table, roles.columns_by_role, zone_column)
    if isinstance(offset, pl.Series) and time.count():
        offset = offset.fill_null(strategy="forward").fill_null(strategy="backward")
        time -= (offset * MICROSECONDS_PER_SECOND).cast(pl.Duration("us"))
        raw_table.offsets = (offset[time.arg_min() or 0], offset[time.arg_max() or 0])
    elif isinstance(offset, int):
        time, raw_table.offsets = time - timedelta(seconds=offset), (offset, offset)
    raw_table.frame = raw_table.frame.hstack([time.alias(TIME_COLUMN)])
    row_cleaning.drop_rows_without_time(raw_table, source_columns, timed)
    drop_later_rows(raw_table)
    if timed:
        row_cleaning.drop_time_outliers(raw_table, source_columns)
    if raw_table.options.stamps:
        raw_table.is_period_end = raw_table.options.stamps == "end"
    raw_table.inferred_settings["stamps"] = "end" if raw_table.is_period_end else "start"
    raw_table.drop_columns({*source_columns, *roles.redundant_columns} - {*required_columns})
    return list(roles.columns_by_role)


def _validate_single_time_axis(frame: pl.DataFrame, stamp: str, time_names: list[str]) -> None:
    """Reject tables side by side, each with its own times under the same name as `stamp`."""
    first = stamp.removesuffix("_2")
    if {first, second := f"{first}_2"} <= {*time_names}:
        between = frame.columns[frame.columns.index(first) : frame.columns.index(second)]
        are_different = (frame[first].cast(pl.String) != frame[second].cast(pl.String)).any()
        if {*between} - {*time_names} and are_different:
            raise SkerryError(
                f"{first} and {second} hold different times, so the columns after each may be a "
                f"table of their own. Give each table its own file or, if all the values have one "
                f"time, name it with --time '{first}'."
            )


def _complete_time_cells(raw_table: RawTable, excluded_columns: set[str]) -> None:
    """Join a column of AM and PM to the time, and fill in dates that are written once a day."""
    for name, next_name in pairwise(raw_table.list_data_columns()):
        if name not in raw_table.frame or {name, next_name} & excluded_columns:
            continue
        column, next_column = raw_table.frame[name], raw_table.frame[next_name]
        if re.fullmatch(r"(?i)[\d /.-]*\d:[\d:]+ [ap]m", f"{column[0]} {next_column[0]}"):
            raw_table.frame = raw_table.frame.with_columns(column + " " + next_column).drop(
                next_name
            )
        elif (
            column.null_count() > len(column) / 3 + next_column.null_count()
            and column[0] is not None
            and time_columns.is_time_column_name(name)
            and time_columns.list_named_roles(next_name)
        ):
            raw_table.frame = raw_table.frame.with_columns(column.forward_fill())


def _assemble_timestamps(
    raw_table: RawTable, roles: dict[str, str], zone_column: str | None
) -> tuple[pl.Series, UtcOffset]:
    """Return each row's local timestamp and its UTC offset."""
    frame = raw_table.frame
    if "stamp" in roles:
        times, offset = _parse_timestamp_column(raw_table, frame[roles["stamp"]])
    else:
        times, offset = dates.assemble_dates(frame, roles).to_frame(), None
    if "hour" in roles:
        time_of_day, explicit_offset = dates.assemble_time_of_day(frame, roles)
        times = _add_time_of_day(raw_table, times, time_of_day)
        offset = offset if explicit_offset is None else explicit_offset
    time = times.to_series()
    if times.width > 1:
        order = raw_table.options.date_order or dates.infer_date_order(frame[roles["stamp"]], times)
        time, raw_table.inferred_settings["date_order"] = times[order], order
    if offset is not None:
        return time, offset
    joined_names = " ".join(roles.values())
    if {"utc", "gmt"} & set(names.tokenize_name(joined_names)):
        return time, parse_utc_offset(joined_names) or 0
    if zone_column and (offsets := read_zone_offsets(raw_table, zone_column)) is not None:
        raw_table.notes.append(f"Took the times' offsets from UTC from {zone_column}.")
        raw_table.drop_columns([zone_column])
        return time, offsets
    return time, _resolve_timezone_offsets(time, raw_table) if raw_table.options.timezone else None


def _add_time_of_day(raw_table: RawTable, days: pl.DataFrame, offsets: pl.Series) -> pl.DataFrame:
    raw_table.is_period_end |= bool((offsets == MICROSECONDS_PER_DAY).any())
    return pl.DataFrame([column + offsets.cast(pl.Duration("us")) for column in days])


def _parse_timestamp_column(
    raw_table: RawTable, column: pl.Series
) -> tuple[pl.DataFrame, UtcOffset]:
    """Return the times in `column`, with a column for each date order if the order matters."""
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        time = column.dt.replace_time_zone(None).dt.cast_time_unit("us")
        return time.to_frame(), _get_utc_offsets(column)
    if column.dtype.is_temporal():
        return column.cast(pl.Datetime("us")).to_frame(), None
    if column.dtype == pl.String and (iso_result := dates.parse_iso_timestamps(column)):
        return iso_result[0].to_frame(), iso_result[1]
    column = dates.separate_compact_dates(column)
    cells = dates.to_numeric(sample_column(column))
    if cells.count() > len(cells) / 2 and (
        numeric_format := dates.infer_numeric_time_format(cells, has_time_name=True)
    ):
        return dates.to_numeric(column).to_frame().select(numeric_format[0]), numeric_format[1]

    def parse_cells(cells: pl.Series) -> pl.DataFrame:
        fields = dates.parse_date_candidates(cells)
        counts = [fields[order].count() for order in dates.DATE_ORDERS]
        is_ambiguous = max(counts) > fields["unambiguous"].count()
        return fields.drop("unambiguous" if is_ambiguous else dates.DATE_ORDERS)

    # Dates and times of day each have far fewer distinct cells than both together.
    column = column.cast(pl.String).str.strip_chars()
    separator = "T" if sample_column(column).str.contains(r"\dT\d").any() else " "
    date, time_text = column.str.splitn(separator, 2).struct.unnest()
    is_split = time_text.count() and dates.is_time_of_day(sample_column(time_text))
    fields = dates.parse_unique_values(date if is_split else column, parse_cells)
    time_of_day, offset = fields["time_of_day"].fill_null(0), fields["offset"]
    if is_split:
        time_text = time_text.fill_null("0:00")
        time_of_day, offset = dates.parse_unique_values(time_text, dates.parse_time_of_day)
    times = _add_time_of_day(raw_table, fields.drop("time_of_day", "offset"), time_of_day)
    return times, offset if offset.count() else None


def _get_utc_offsets(zoned_times: pl.Series) -> pl.Series:
    return (zoned_times.dt.base_utc_offset() + zoned_times.dt.dst_offset()).dt.total_seconds()


def _resolve_timezone_offsets(time: pl.Series, raw_table: RawTable) -> pl.Series:
    zone = raw_table.inferred_settings["timezone"] = str(raw_table.options.timezone)
    earliest_offsets, latest_offsets = (
        _get_utc_offsets(time.dt.replace_time_zone(zone, ambiguous=choice, non_existent="null"))
        for choice in ("earliest", "latest")
    )
    if (nonexistent_times := time.filter(earliest_offsets.is_null()).drop_nulls()).len():
        raise SkerryError(
            f"There is no {nonexistent_times[0]} in {zone}, because daylight saving time skips it. "
            "If the file keeps standard time all year, name a fixed zone, such as Etc/GMT-1 for "
            "UTC+1."
        )
    indices = (earliest_offsets != latest_offsets).arg_true().to_numpy()
    if not len(indices):
        return earliest_offsets
    # The ambiguous hour is daylight time on its first occurrence and standard time on its second.
    steps = time.diff().dt.total_seconds()
    is_newest_first = (steps < 0).sum() > (steps > 0).sum()
    rows = pl.DataFrame({"time": time.gather(indices), "run": indices - np.arange(len(indices))})
    is_second_occurrence = (pl.int_range(pl.len()) >= pl.len() / 2).over("run", "time")
    indices = indices[rows.select(is_second_occurrence != is_newest_first).to_series().to_numpy()]
    return earliest_offsets.scatter(indices, latest_offsets.gather(indices))
