"""Combine raw tables into one table per owner."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import polars as pl

from skerry.data import names, raw_tables, resampling, units
from skerry.data.site_detection import MAX_DUPLICATE_FRACTION
from skerry.data.table import (
    OWNER_COLUMN,
    ROW_COLUMN,
    SITE_COLUMN,
    TIME_COLUMN,
    ColumnType,
    RawTable,
    Table,
    format_count,
)
from skerry.errors import SkerryError


@dataclass(frozen=True)
class OwnerPartition:
    """The rows of one raw table that belong to one owner."""

    raw_table: RawTable
    frame: pl.DataFrame


def unify_schemas(source_tables: list[RawTable]) -> None:
    """Unify each column's name and type across `source_tables`, and reject conflicting units."""
    if len(source_tables) == 1:
        return
    canonical_names = names.find_canonical_spellings(table.column_types for table in source_tables)
    tables_by_column: dict[str, list[RawTable]] = {}
    for raw_table in source_tables:
        renames = names.build_spelling_renames(raw_table.column_types, canonical_names)
        raw_tables.rename_columns(raw_table, renames)
        for name in raw_table.column_types:
            tables_by_column.setdefault(name, []).append(raw_table)
    for name, tables_with_column in tables_by_column.items():
        counts: Counter[ColumnType] = Counter()
        for raw_table in tables_with_column:
            counts[raw_table.column_types[name]] += raw_table.frame[name].count()
        column_type = counts.most_common(1)[0][0]
        for raw_table in tables_with_column:
            if raw_table.column_types[name] != column_type:
                column = raw_table.frame[name].cast(
                    pl.String if column_type == "text" else float, strict=False
                )
                if lost_cell_count := column.null_count() - raw_table.frame[name].null_count():
                    raw_table.notes.append(
                        f"In {name}, {lost_cell_count:,} cells are text and count as missing."
                    )
                raw_table.frame = raw_table.frame.with_columns(column)
                raw_table.column_types[name] = column_type
        sources_by_unit = {
            units.get_canonical_unit_name(text): (text, raw_table.name)
            for raw_table in tables_with_column
            if (text := raw_table.units.get(name))
        }
        sources_by_unit.pop(None, None)
        if len(sources_by_unit) > 1:
            raise units.create_mixed_units_error(name, dict(sources_by_unit.values()))


def partition_by_owner(raw_table: RawTable) -> dict[str, OwnerPartition]:
    """Split `raw_table` by owner.

    Its frame is cleared, so that the rows are in memory only once.
    """
    frame, raw_table.frame = raw_table.frame, raw_table.frame.clear()
    if OWNER_COLUMN not in frame:
        return {raw_table.owner: OwnerPartition(raw_table, frame)}
    runs = frame[OWNER_COLUMN].rle()
    if len(runs) > runs.struct["value"].n_unique():
        frame = _reorder_rows(frame, np.argsort(_encode_labels(frame[OWNER_COLUMN]), kind="stable"))
        runs = frame[OWNER_COLUMN].rle()
    counts, owner_names = runs.struct.unnest()
    spans = zip(owner_names, counts, counts.cum_sum(), strict=True)
    return {
        owner: OwnerPartition(raw_table, frame[end - count : end]) for owner, count, end in spans
    }


def build_owner_table(partitions: list[OwnerPartition], timed: bool, notes: list[str]) -> Table:
    """Concatenate one owner's `partitions` into a Table.

    Clear `partitions` to free memory, and append any changes to the data to `notes`.
    """
    source_tables = [partition.raw_table for partition in partitions]
    column_types = dict(item for table in source_tables for item in table.column_types.items())
    column_units = dict(item for table in source_tables for item in table.units.items())
    frames = [
        partition.frame[_list_output_columns(partition.frame, partition.raw_table.column_types)]
        for partition in partitions
    ]
    frame = pl.concat(frames, how="diagonal") if len(frames) > 1 else frames[0]
    frame, frequency = frame[_list_output_columns(frame, column_types)], None
    partitions.clear()
    frames.clear()
    offsets = [min(raw_table.offsets) for raw_table in source_tables if raw_table.offsets]
    if timed and TIME_COLUMN in frame:
        if 0 < len(offsets) < len(source_tables):
            notes.append("Only some files name their offset from UTC. Give the others --timezone.")
        frame, duplicate_mask = _sort_by_site_and_time(frame)
        if duplicate_mask.any():
            frame = _merge_duplicate_rows(
                frame, duplicate_mask, column_types, source_tables[0].options.repeats, notes
            )
        frequency = resampling.infer_frequency(frame[[SITE_COLUMN, TIME_COLUMN]])
    else:
        frame = _align_chunks(frame)
    return Table(
        frame,
        column_types,
        step=str(frequency) if frequency else None,
        utc=bool(offsets),
        has_mixed_clocks=timed and 0 < len(offsets) < len(source_tables),
        offset=min(offsets, default=0),
        missing_codes=sorted({pair for source in source_tables for pair in source.missing_codes}),
        is_period_end=any(raw_table.is_period_end for raw_table in source_tables),
        units={name: unit for name, unit in column_units.items() if name in column_types},
    )


def _list_output_columns(frame: pl.DataFrame, column_types: dict[str, ColumnType]) -> list[str]:
    return [name for name in (SITE_COLUMN, ROW_COLUMN, TIME_COLUMN, *column_types) if name in frame]


def _encode_labels(labels: pl.Series) -> np.ndarray:
    """Encode `labels` as order-preserving integers, which sort much faster than strings."""
    if len(labels) < 1000:
        return np.unique(labels.to_list(), return_inverse=True)[1]
    column = labels.to_frame("label").lazy()
    if (labels[:100] == labels[0]).all():  # Run-length encoding ranks each run once.
        counts, runs = labels.rle().struct.unnest()
        return np.repeat(runs.rank("dense").shrink_dtype().to_numpy(), counts.to_numpy())
    enum_dtype = pl.Enum(column.unique().sort("label").collect()["label"])
    return column.select(pl.first().cast(enum_dtype).to_physical()).collect().to_series().to_numpy()


def _reorder_rows(frame: pl.DataFrame, order: np.ndarray) -> pl.DataFrame:
    """Return the rows of `frame` in `order`, emptying it column by column to limit peak memory."""
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    columns = {name: frame.drop_in_place(name) for name in frame.columns}

    def reorder_column(name: str) -> pl.Series:
        column = columns.pop(name)
        if column.dtype != pl.Float64:
            return column.rechunk().gather(order)
        # A scatter reads sequentially, which is twice as fast as a gather on interleaved sites.
        values, start = np.empty(len(order)), 0
        for chunk in column.get_chunks():
            values[destinations[start : (start := start + len(chunk))]] = chunk.to_numpy()
        return pl.Series(name, values, nan_to_null=column.has_nulls())

    with ThreadPoolExecutor(2) as pool:
        return pl.DataFrame(list(pool.map(reorder_column, list(columns))))


def _align_chunks(frame: pl.DataFrame) -> pl.DataFrame:
    """Give all columns of `frame` the same chunks. Otherwise Polars copies them on each use."""
    if max(frame.n_chunks("all")) == 1:
        return frame
    lengths = Counter(tuple(column.chunk_lengths()) for column in frame).most_common(1)[0][0]
    chunk_spans = list(zip(accumulate(lengths, initial=0), lengths, strict=False))

    def rechunk_column(column: pl.Series) -> pl.Series:
        if tuple(column.chunk_lengths()) == lengths:
            return column
        contiguous = column.rechunk()
        return pl.concat([contiguous.slice(*span) for span in chunk_spans], rechunk=False)

    return pl.DataFrame([rechunk_column(column) for column in frame])


def _sort_by_site_and_time(frame: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
    """Return `frame` sorted by site and time, and a mask of rows that repeat the previous key."""
    site, time = _encode_labels(frame[SITE_COLUMN]), frame[TIME_COLUMN].to_physical().to_numpy()
    is_same_site = site[1:] == site[:-1]
    if (site[1:] < site[:-1]).any() or (is_same_site & (time[1:] < time[:-1])).any():
        order = np.argsort(site, kind="stable")
        is_same_site = np.diff(np.sort(site, kind="stable")) == 0
        # Rows already in time order only need the stable sort by site.
        if (time[1:] < time[:-1]).any() and (is_same_site & (np.diff(time[order]) < 0)).any():
            order = np.lexsort((time, site))
        frame = _reorder_rows(frame, order)
        time = frame[TIME_COLUMN].to_physical().to_numpy()
    return _align_chunks(frame), np.concatenate([[False], is_same_site & (time[1:] == time[:-1])])


def _merge_duplicate_rows(
    frame: pl.DataFrame,
    duplicate_mask: np.ndarray,
    column_types: dict[str, ColumnType],
    configured_aggregation: str | None,
    notes: list[str],
) -> pl.DataFrame:
    aggregation = configured_aggregation or "mean"
    group_mask = duplicate_mask | np.append(duplicate_mask[1:], False)
    numeric_columns = [name for name, column_type in column_types.items() if column_type != "text"]
    has_conflict = pl.any_horizontal(
        False, *(pl.col(name).min() < pl.col(name).max() for name in numeric_columns)
    )
    aggregations = {"text": "first", "number": aggregation, "direction": aggregation}
    aggregations |= {"direction": "direction"} if aggregation in ("mean", "sum") else {}
    groups = frame.filter(group_mask).group_by(SITE_COLUMN, TIME_COLUMN, maintain_order=True)
    merged = groups.agg(
        pl.col(ROW_COLUMN).first(),
        *(
            resampling.build_aggregation_expression(name, aggregations[column_type])
            for name, column_type in column_types.items()
        ),
        __differ__=has_conflict,
        __count__=pl.len() - 1,
    )
    conflict_times, conflict_counts = merged.filter("__differ__")[TIME_COLUMN, "__count__"]
    conflict_count = int(conflict_counts.sum())
    if not configured_aggregation and conflict_count > MAX_DUPLICATE_FRACTION * frame.height + 1:
        raise SkerryError(
            f"{conflict_count:,} of {frame.height:,} rows have the site and time of another row "
            f"but other values, first at {conflict_times[0]}. Name all the columns that identify a "
            "site with --site, or all those of the time with --time. If the rows are repeated "
            "measurements, merge them with --repeats mean."
        )
    note = f"Merged {format_count(duplicate_mask.sum(), 'row')} with the site and time of another"
    if conflict_times.is_empty():
        notes.append(f"{note}. Their values agree.")
    else:
        notes.append(
            f"{note}. Values differ at {format_count(len(conflict_times), 'time')}, first at "
            f"{conflict_times[0]}, and the {aggregation} was taken (see --repeats and --site)."
        )
        if (
            conflict_times.dt.hour().is_in([1, 2, 3, 23]) & (conflict_times.dt.weekday() > 5)
        ).all():
            notes.append("Those times look like the end of daylight saving: give --timezone.")
    return _sort_by_site_and_time(
        pl.concat([frame.filter(~group_mask), merged.select(frame.columns)])
    )[0]
