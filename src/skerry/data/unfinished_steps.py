"""Masking the rows of a site's last resampled step, if that step has not ended yet."""

from dataclasses import replace

import numpy as np
import polars as pl

from skerry.data.table import SITE_COLUMN, Table

_TYPICAL_GAP_QUANTILE, _RECENT_ROW_COUNT = 0.8, 6


def mask_unfinished_steps(table: Table, times: np.ndarray, step_ends: np.ndarray) -> Table | None:
    """Return `table` with nulls in the unfinished last steps, or None if there are none.

    The arrays have each row's time and the end of its step. A step also counts as finished if
    earlier steps typically stop as early, as a week of weekdays does.
    """
    has_value = pl.any_horizontal(
        False, *(pl.col(name).is_not_null() for name in table.column_types)
    )
    rows = table.frame.select(
        SITE_COLUMN, has_value=has_value, time=times.view(np.int64), end=step_ends.view(np.int64)
    )
    time, end = pl.col("time"), pl.col("end")
    row_duration = time.tail(_RECENT_ROW_COUNT).diff().median()
    typical_gap = (end - time).filter(end != end.shift(-1)).quantile(_TYPICAL_GAP_QUANTILE, "lower")
    finished_gap = pl.max_horizontal(typical_gap, row_duration * (not table.is_period_end))
    last_steps = (
        rows.filter("has_value")
        .group_by(SITE_COLUMN)
        .agg(end.last(), is_unfinished=(end - time).last() > finished_gap + row_duration / 2)
        .filter("is_unfinished")
    )
    if last_steps.is_empty():
        return None
    joined = rows.join(last_steps, [SITE_COLUMN, "end"], "left", maintain_order="left")
    is_kept = joined["is_unfinished"].is_null()
    columns = (pl.when(is_kept).then(pl.col(name)).alias(name) for name in table.column_types)
    return replace(table, frame=table.frame.with_columns(columns))
