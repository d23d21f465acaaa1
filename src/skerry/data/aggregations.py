"""Choose how each column is aggregated over time, and difference running totals."""

import numpy as np
import polars as pl

from skerry.config.problem import parse_duration
from skerry.config.reader_options import ReaderOptions, parse_column_pairs
from skerry.data import names
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table

_NON_ADDITIVE_PATTERN = r"\w*(rate|intensity|prob|type|cover|water)\w*|form|flag|code"
_RUNNING_TOTAL_PATTERN = r"a?c?cum\w*|acc|kumul\w*|running|ytd|since|totali[sz]er"


def resolve_aggregations(table: Table, options: ReaderOptions) -> dict[str, str]:
    """Return each column's aggregation: from `options`, or from its type, name and values."""
    index, pairs = names.NameIndex(table.column_types), parse_column_pairs(options.aggregate)
    overrides = {index.find_column(name): aggregation for name, aggregation in pairs.items()}
    aggregations = {}
    for name, column_type in table.column_types.items():
        default = (
            _infer_aggregation(table, name, options) if column_type == "number" else "direction"
        )
        aggregations[name] = "first" if column_type == "text" else overrides.get(name, default)
    return aggregations


def _infer_aggregation(table: Table, name: str, options: ReaderOptions) -> str:
    if names.contains_pattern(name, r"max(im\w+)?|gust|rajada"):
        return "max"
    if names.contains_pattern(name, r"min(im\w+)?"):
        return "min"
    if names.contains_pattern(name, _NON_ADDITIVE_PATTERN):
        return "mean"
    is_amount = names.is_precipitation_name(name)
    has_total_name = names.contains_pattern(name, _RUNNING_TOTAL_PATTERN)
    expected = options.expected_columns.get(name)
    is_running_total = expected.is_running_total if expected else None
    if is_running_total is None and (is_amount or has_total_name):
        is_running_total = _is_running_total(table.frame, name, has_total_name)
    if is_running_total:
        return "increase"
    # A name such as rain_24h in every hourly row is a moving sum.
    period = 3600 * (names.parse_period_hours(name) or 0)
    is_moving = period > parse_duration(table.step or "1d")[1] > 0
    is_moving = is_moving and table.frame[name].count() > table.frame.height / 2
    return "sum" if is_amount and not is_moving else "mean"


def _compare_consecutive_values(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return each non-null value of `name` with its site's previous one, and any daily reset."""
    rows = frame.select(SITE_COLUMN, TIME_COLUMN, value=name).drop_nulls("value")
    value, previous, hour = pl.col("value"), pl.col("previous"), pl.col(TIME_COLUMN).dt.hour()
    gap = pl.col(TIME_COLUMN).diff().dt.total_seconds()
    rows = rows.with_columns(previous=value.shift().over(SITE_COLUMN), gap=gap.over(SITE_COLUMN))
    # A total that restarts every day does so in one hour, even if the new value is higher.
    starts_hour = (hour != hour.shift()) & (previous > 0) & (pl.col("gap") < 86_400)
    rows = rows.with_columns(hour=hour, is_fall=pl.when(starts_hour).then(value < previous))
    fall_count, is_fall = pl.col("is_fall").sum().over(SITE_COLUMN, "hour"), pl.col("is_fall")
    rows = rows.with_columns(count=fall_count, share=is_fall.mean().over(SITE_COLUMN, "hour"))
    is_reset_hour = (2 * pl.col("count") > is_fall.sum().over(SITE_COLUMN)) & (
        pl.col("share") > 0.5
    )
    return rows.with_columns(is_reset=(is_reset_hour & is_fall.is_not_null()).fill_null(False))


def _is_running_total(frame: pl.DataFrame, name: str, has_total_name: bool) -> bool:
    """Return whether `name` hardly ever falls. Amounts per step fall as often as they rise."""
    pairs = _compare_consecutive_values(frame, name).filter(
        pl.col("previous") > 0, ~pl.col("is_reset")
    )
    changes = (pairs["value"] / pairs["previous"]).to_numpy() - 1
    # A weighing gauge's total is noisy, so a name allows small falls.
    fall_count, rise_count = (changes < -0.02 * has_total_name).sum(), (changes > 0).sum()
    has_evidence = has_total_name or (len(changes) >= 12 and rise_count >= 3 + 2 * fall_count)
    return bool(has_evidence and fall_count <= len(changes) / 20)


def compute_increments(frame: pl.DataFrame, name: str, step_seconds: int) -> pl.Series:
    """Return the increase of the running total `name` at each row of `frame`.

    It is null after an outage of over a fifth of `step_seconds`, as it may belong to other steps.
    """
    value, previous, gap = pl.col("value"), pl.col("previous"), pl.col("gap")
    is_reset = pl.col("is_reset") | (value < 0.9 * previous)
    increment = pl.when(is_reset).then(value).otherwise(value - previous)
    is_attributable = (gap <= step_seconds / 5) | (gap <= 1.5 * gap.median().over(SITE_COLUMN))
    # A site's first value has no predecessor, so it takes the next increment.
    increments = _compare_consecutive_values(frame, name).select(
        pl.when(previous.is_null())
        .then(increment.shift(-1).over(SITE_COLUMN))
        .when(is_attributable)
        .then(increment)
    )
    column = frame[name].to_numpy().copy()
    column[~np.isnan(column)] = increments.to_series().to_numpy()
    return pl.Series(name, column, nan_to_null=True)


def build_aggregation_expression(name: str, aggregation: str) -> pl.Expr:
    """Build an expression that aggregates column `name`, yielding null for an all-null group.

    For `increase`, the column must hold the result of `compute_increments`.
    """
    column = pl.col(name)
    if aggregation == "direction":
        east, north = column.radians().sin().mean(), column.radians().cos().mean()
        angle = pl.arctan2(east, north).degrees().round(9) % 360
        return pl.when(east**2 + north**2 > 1e-18).then(angle).alias(name)
    if aggregation in ("sum", "increase"):
        total = column.sum().clip(0) if aggregation == "increase" else column.sum()
        return pl.when(column.count() > 0).then(total).alias(name)
    values = column.drop_nulls() if aggregation in ("first", "last") else column
    return getattr(values, aggregation)()
