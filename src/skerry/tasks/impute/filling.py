"""Selecting the real gaps to fill, and building the filled table."""

from collections.abc import Sequence
from math import floor, log10

import numpy as np
import polars as pl

from skerry.data.resampling import SiteSeries
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, Table, format_count
from skerry.storage.serialization import Arrays
from skerry.tasks.impute.cells import MaskedSeries
from skerry.tasks.impute.examples import ImputationExamples
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.interpolation import GapEndpoints, find_recurring_gaps
from skerry.tasks.impute.records import ImputationPreprocessor

_RESERVED_COLUMNS = ("owner", "site", "time", "model")
_PUBLIC_COLUMN_NAMES = {SITE_COLUMN: "site", TIME_COLUMN: "time"}


def find_fillable_gaps(
    spec: ImputationSpec, preprocessor: ImputationPreprocessor, site_index: int, site: SiteSeries
) -> MaskedSeries:
    """Return `site` with its gaps as queries, except recurring gaps and those that are too long."""
    targets = site.values[:, : spec.target_count]
    query_mask = np.isnan(targets) & ~np.isnan(targets).all(0)
    if (recurring := preprocessor.has_recurring_gaps).any():
        query_mask[:, recurring] &= ~find_recurring_gaps(targets[:, recurring], spec.season_length)
    for target in np.flatnonzero(query_mask.any(0)):
        steps = np.flatnonzero(query_mask[:, target])
        endpoints = GapEndpoints.from_column(targets[:, target], steps)
        # Extrapolating a quarter of a gap's length is as uncertain as interpolating its middle.
        max_lengths = np.where(
            endpoints.before < endpoints.after, spec.max_gap_length, -(-spec.max_gap_length // 4)
        )
        query_mask[steps, target] = endpoints.length <= max_lengths
    return MaskedSeries(site_index, site, query_mask, targets)


def build_imputed_frame(
    table: Table, sites: Sequence[SiteSeries], examples: ImputationExamples, predicted: Arrays
) -> pl.DataFrame:
    """Return `table` filled, with a row for every step and each target's annotation columns."""
    frame, steps = _insert_missing_steps(table, sites)
    cells, annotations = examples.cells, []
    site_offsets = np.cumsum([0, *(len(site.values) for site in sites)])[:-1]
    tick_offsets = site_offsets - [site.first for site in sites]
    cell_rows = np.full(steps.max() + 1, len(cells))
    cell_rows[tick_offsets[cells.site_indices] + cells.ticks] = np.arange(len(cells))
    for index, target in enumerate(examples.spec.job.target):
        original = frame[target] if target in frame else pl.Series([None] * len(frame))
        original = original.cast(pl.Float64)
        is_queried = np.append(cells.query_mask[:, index], False)[cell_rows[steps]]
        is_filled = is_queried & original.is_null().to_numpy()
        decimals = 3 - floor(log10(examples.preprocessor.variable_units[index]))
        columns = {}
        for name, values in predicted.items():
            column = np.full(len(frame), np.nan)
            column[is_filled] = values[cell_rows[steps[is_filled]], index]
            columns[name] = pl.Series(column.round(decimals) + 0.0, nan_to_null=True)
        frame = frame.with_columns(original.fill_null(columns.pop("predicted")).alias(target))
        annotations.append(pl.Series(f"{target}_filled", is_filled))
        annotations += [column.alias(f"{target}_{name}") for name, column in columns.items()]
    annotation_names = [column.name for column in annotations]
    frame = frame.rename(_resolve_name_collisions(frame.columns, annotation_names))
    time = pl.col(TIME_COLUMN).dt.replace_time_zone("UTC") if table.utc else pl.col(TIME_COLUMN)
    return frame.with_columns(time, *annotations).rename(_PUBLIC_COLUMN_NAMES)


def join_unsent_columns(response: pl.DataFrame, table: Table, first_target: str) -> pl.DataFrame:
    """Add to a server's `response` the columns of `table` that were not sent to it."""
    annotations = _get_annotation_columns(response, first_target)
    local = (
        table.frame.drop(ROW_COLUMN)
        .rename(_resolve_name_collisions(list(table.column_types), annotations))
        .rename(_PUBLIC_COLUMN_NAMES)
        .cast({"time": response.schema["time"]})
    )
    unsent = local[["site", "time", *(name for name in local.columns if name not in response)]]
    joined = response.join(unsent, ["site", "time"], "left", maintain_order="left")
    return joined[list(dict.fromkeys([*_RESERVED_COLUMNS[:3], *local.columns, *response.columns]))]


def concatenate_imputed_frames(frames: Sequence[pl.DataFrame], first_target: str) -> pl.DataFrame:
    """Concatenate several owners' filled tables, with the annotation columns last."""
    annotations = _get_annotation_columns(frames[0], first_target)
    joined = pl.concat(frames, how="diagonal_relaxed")
    return joined[[*(name for name in joined.columns if name not in annotations), *annotations]]


def summarize_imputation(frame: pl.DataFrame) -> list[str]:
    """Return a sentence for each target of a filled `frame`, counting filled and empty values."""
    lines = []
    for flag in frame.select(pl.col(pl.Boolean)).columns:
        if (target := flag.removesuffix("_filled")) != flag and target in frame:
            line = f"{target}: filled {format_count(int(frame[flag].sum()), 'value')}."
            if empty_count := frame[target].null_count():
                line += f" {empty_count:,} stay empty: their gaps are too long, or come every day."
            lines.append(line)
    return lines


def _get_annotation_columns(frame: pl.DataFrame, first_target: str) -> list[str]:
    return frame.columns[frame.columns.index(f"{first_target}_filled") :]


def _insert_missing_steps(
    table: Table, sites: Sequence[SiteSeries]
) -> tuple[pl.DataFrame, np.ndarray]:
    """Add a row for each step without one. Also return each row's step index over all `sites`."""
    frame = table.frame.drop(ROW_COLUMN).select(
        SITE_COLUMN, TIME_COLUMN, pl.exclude(SITE_COLUMN, TIME_COLUMN)
    )
    site_ends = frame[SITE_COLUMN].rle().struct["len"].to_numpy().cumsum()
    row_times_by_site = np.split(frame[TIME_COLUMN].to_numpy(), site_ends[:-1])
    row_steps, is_missing, step_times, offset = [], [], [], 0
    for site, row_times in zip(sites, row_times_by_site, strict=True):
        step_times.append(times := site.to_timestamps(site.first + np.arange(len(site.values))))
        nearest = (times[:-1] + np.diff(times) // 2).searchsorted(row_times, "right")
        row_steps.append(offset + nearest)
        is_missing.append(np.bincount(nearest, minlength=len(times)) == 0)
        offset += len(times)
    missing_steps = np.flatnonzero(np.concatenate(is_missing))
    site_indices = np.cumsum(list(map(len, step_times))).searchsorted(missing_steps, "right")
    site_names = pl.Series([site.site for site in sites], dtype=pl.String)
    new_rows = pl.DataFrame(
        {
            SITE_COLUMN: site_names.gather(site_indices),
            TIME_COLUMN: np.concatenate(step_times)[missing_steps],
        }
    )
    steps = np.concatenate([*row_steps, missing_steps])
    order = steps.argsort(kind="stable")
    return pl.concat([frame, new_rows], how="diagonal")[order], steps[order]


def _resolve_name_collisions(columns: Sequence[str], annotations: Sequence[str]) -> dict[str, str]:
    """Return new names for the `columns` that collide with reserved names or `annotations`."""
    new_names = {}
    for column in set(columns) & {*_RESERVED_COLUMNS, *annotations}:
        new_names[column] = f"{column}_given"
        while new_names[column] in columns:
            new_names[column] += "_"
    return new_names
