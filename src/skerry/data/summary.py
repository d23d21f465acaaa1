"""Compute the summary statistics that `skerry inspect` prints."""

from datetime import timedelta
from typing import Any, cast

import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import names
from skerry.data.grids import is_gridded_source
from skerry.data.grids.summary import summarize_grid_source
from skerry.data.reader import DatasetReader
from skerry.data.summary_schema import ColumnSummary, FileSummary, SourceSummary, TimeRange
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, RawTable, Table
from skerry.errors import SkerryError


def summarize_source(source: Any, options: ReaderOptions) -> SourceSummary:
    """Return the row counts, time ranges and column statistics of `source`.

    They describe the rows as read, or as resampled if `options` sets `every` or `standard`.
    """
    if is_gridded_source(source):
        return cast(SourceSummary, summarize_grid_source(source, options))
    reader = DatasetReader(options).open_source(source)
    if any(TIME_COLUMN in raw_table.frame for raw_table in reader.raw_tables):
        reader.filter_raw_tables(lambda table: TIME_COLUMN in table.frame, "It has no time.")
    else:
        _reject_unreadable_times(reader.raw_tables[0])
    raw_tables = reader.raw_tables
    time_ranges = [_summarize_time_range(table.frame, table.offsets) for table in raw_tables]
    files: list[FileSummary] = [
        {"name": table.name, "rows": table.row_count, **bounds, "assumed": table.inferred_settings}
        for table, bounds in zip(raw_tables, time_ranges, strict=True)
    ]
    row_count = sum(table.row_count for table in raw_tables)
    columns = _summarize_columns(raw_tables)
    dataset = reader.build_dataset()
    tables = list(dataset.tables.values())
    if options.every or options.standard:
        row_count, columns = sum(table.frame.height for table in tables), _summarize_columns(tables)
        time_ranges = [_summarize_time_range(table.frame, None) for table in tables]
    return {
        "rows": row_count,
        "start": min(filter(None, (bounds["start"] for bounds in time_ranges)), default=None),
        "end": max(filter(None, (bounds["end"] for bounds in time_ranges)), default=None),
        "owners": list(dataset.tables),
        "columns": columns,
        "by_owner": {
            owner: {
                "sites": table.frame[SITE_COLUMN].unique().sort().to_list(),
                "rows": table.frame.height,
                "step": table.step,
                **_summarize_time_range(table.frame, (0, 0) if table.utc else None),
            }
            for owner, table in dataset.tables.items()
        },
        "files": files,
        "notes": list(dataset.notes),
    }


def _reject_unreadable_times(raw_table: RawTable) -> None:
    """Raise if `raw_table`, which has no time, has a column that is named as one."""
    for name in raw_table.column_types:
        cells = raw_table.frame[name].drop_nulls()
        if len(cells) and names.matches_pattern(name, r"(date ?)?time(stamp)?|date|datum|fecha"):
            raise SkerryError(
                f"{raw_table.name}: Cannot read a date from {name}, which holds {cells[0]!r}. "
                f"Name the time's columns with --time or, if it has none, give --ignore '{name}'."
            )


def _summarize_time_range(frame: pl.DataFrame, offsets: tuple[int, int] | None) -> TimeRange:
    if TIME_COLUMN not in frame:
        return {"start": None, "end": None, "clock": None}
    bounds = frame.select(start=pl.col(TIME_COLUMN).min(), end=pl.col(TIME_COLUMN).max()).row(0)
    start, end = (
        (time + timedelta(seconds=offset)).isoformat()
        for time, offset in zip(bounds, offsets or (0, 0), strict=True)
    )
    offset_labels = dict.fromkeys(_format_utc_offset(offset) for offset in offsets or ())
    return {"start": start, "end": end, "clock": " to ".join(offset_labels) or None}


def _format_utc_offset(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // 60, 60)
    return f"UTC{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}" if offset else "UTC"


def _summarize_columns(tables: list[RawTable] | list[Table]) -> dict[str, ColumnSummary]:
    columns: dict[str, ColumnSummary] = {}
    column_types = dict(item for table in tables for item in table.column_types.items())
    for name, column_type in column_types.items():
        tables_with_column = [table for table in tables if name in table.column_types]
        column = pl.concat([table.frame[name] for table in tables_with_column], rechunk=False)
        is_numeric = column_type != "text"
        columns[name] = {
            "kind": column_type,
            "count": column.count(),
            "mean": cast(float | None, column.mean()) if is_numeric else None,
            "min": cast(float | None, column.min()) if is_numeric else None,
            "max": cast(float | None, column.max()) if is_numeric else None,
            "unit": next((t.units[name] for t in tables_with_column if name in t.units), None),
        }
    return columns
