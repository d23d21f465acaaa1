"""Append AQI columns to the rows of the source files."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import aqi, files, names, owners, resampling
from skerry.data.owners import OwnerPartition
from skerry.data.reader import DatasetReader
from skerry.data.resampling import DAILY
from skerry.data.standards import STANDARDS
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, RawTable, Table


def annotate_with_aqi(source: Any, options: ReaderOptions) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return the rows of `source` with their daily AQI, and the reader's notes.

    If `options.every` is set, return one row per time step instead.
    """
    reader = DatasetReader(options, aqi.AQI_COLUMNS, keep_cells=True).open_source(source)
    if options.every:
        reader.require_times()
        dataset = reader.build_dataset()
        frames = [
            _select_output_columns(table.frame, list(table.column_types), table.utc, owner=owner)
            for owner, table in dataset.tables.items()
        ]
        return _concat_output_frames(frames), dataset.notes

    aqi_frames: dict[int, list[pl.DataFrame]] = defaultdict(list)
    notes_by_owner: dict[str, list[str]] = defaultdict(list)
    for owner, partitions in reader.partition_by_owner().items():
        with files.prefix_errors(owner):
            frames = _compute_partition_aqi(partitions, options, notes_by_owner[owner])
        for partition, rows in zip(partitions, frames, strict=True):
            aqi_frames[id(partition.raw_table)].append(rows)
    frames = []
    for raw_table in reader.raw_tables:
        rows = pl.concat(aqi_frames[id(raw_table)]).sort(ROW_COLUMN, maintain_order=True)
        frame = _join_source_cells(raw_table, rows)
        file_name = pl.lit(Path(raw_table.name).name).alias("file")
        has_several_files = len(reader.raw_tables) > 1
        frames.append(frame.select(file_name, pl.exclude("file")) if has_several_files else frame)
    return _concat_output_frames(frames), reader.collect_notes(notes_by_owner)


def _join_source_cells(raw_table: RawTable, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the numbers and AQI in `rows` with the raw cells of time, site and text columns."""
    types = raw_table.column_types
    if "long_form" in raw_table.inferred_settings or rows[ROW_COLUMN].is_duplicated().any():
        return _select_output_columns(rows, [*types, *aqi.AQI_COLUMNS], bool(raw_table.offsets))
    cells = raw_table.cells.rename(aqi.build_reported_aqi_renames(raw_table.cells.columns))
    numeric_columns = [name for name in cells.columns if types.get(name) == "number"]
    rows = rows.select(ROW_COLUMN, *numeric_columns, *aqi.AQI_COLUMNS)
    frame = cells.drop(numeric_columns).join(rows, ROW_COLUMN, "left", maintain_order="left")
    frame = frame.select(*cells.columns, *aqi.AQI_COLUMNS).drop(ROW_COLUMN)
    return frame.drop(c.name for c in frame if names.is_unnamed_column(c.name) and not c.count())


def _compute_partition_aqi(
    partitions: list[OwnerPartition], options: ReaderOptions, notes: list[str]
) -> list[pl.DataFrame]:
    """Return each partition's rows with the AQI of their day, without merging duplicates."""
    standard = STANDARDS[str(options.standard)]
    table = owners.build_owner_table(list(partitions), True, [])
    frames = [p.frame.rename(aqi.build_reported_aqi_renames(p.frame.columns)) for p in partitions]
    if not resampling.has_subdaily_step(table):
        tables = (
            Table(p.frame, p.raw_table.column_types, units=p.raw_table.units) for p in partitions
        )
        aqi_frames = (aqi.compute_aqi_from_daily(table, standard, notes) for table in tables)
        return list(map(pl.DataFrame.hstack, frames, aqi_frames, strict=True))
    daily_aqi = aqi.compute_aqi_from_hourly(table, options, DAILY, notes)
    notes.append("Each row has its whole day's AQI. For a running index, give --every 1h.")
    day = resampling.build_local_time_expression(table).dt.truncate("1d")
    daily_aqi, keys = daily_aqi.rename({TIME_COLUMN: "__day__"}), [SITE_COLUMN, "__day__"]
    return [frame.with_columns(__day__=day).join(daily_aqi, keys, "left") for frame in frames]


def _select_output_columns(
    frame: pl.DataFrame, columns: list[str], utc: bool, **labels: str
) -> pl.DataFrame:
    """Select `labels`, the site, the time and `columns`, under their output names."""
    leading = {name: pl.lit(label) for name, label in labels.items()}
    leading["site"] = pl.col(SITE_COLUMN)
    if TIME_COLUMN in frame:
        leading["time"] = pl.col(TIME_COLUMN).dt.replace_time_zone("UTC" if utc else None)
    other_columns = [name for name in dict.fromkeys(columns) if name not in leading]
    return frame.select(**leading).hstack(frame.select(other_columns))


def _concat_output_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames`, move the AQI columns last and cast integral floats to Int64."""
    frame = pl.concat(frames, how="diagonal_relaxed")
    integer_columns = [
        column.name
        for column in frame
        if column.dtype.is_float() and ((column % 1 == 0) & (column.abs() < 1e15)).all()
    ]
    frame = frame.with_columns(pl.col(integer_columns).cast(pl.Int64))
    return frame.select(pl.exclude(aqi.AQI_COLUMNS), *aqi.AQI_COLUMNS)
