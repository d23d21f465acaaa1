"""Evaluating the row conditions of the `where` and `event` settings."""

import operator
from collections.abc import Iterable

import polars as pl

from skerry.config.tables import RowCondition
from skerry.data import names
from skerry.data.table import TIME_COLUMN, Table
from skerry.errors import SkerryError
from skerry.tasks.tables import labels

_COMPARISON_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FALSY_VALUES = ["0", "no", "none", "false", "-"]


def compute_filter_mask(conditions: Iterable[str], table: Table) -> pl.Series:
    """Return which rows satisfy all `conditions`. A null or an absent column satisfies none."""
    mask = pl.repeat(True, table.frame.height, eager=True)
    for text in conditions:
        condition = RowCondition.from_text(text)
        name = names.match_column(condition.column, table.column_types)
        # The reader replaced the time columns by TIME_COLUMN, so only the value identifies them.
        if not name and condition.timestamp and TIME_COLUMN in table.frame:
            name = TIME_COLUMN
        mask &= (
            _evaluate_condition(table.frame[name], condition).fill_null(False) if name else False
        )
    return mask


def _evaluate_condition(column: pl.Series, condition: RowCondition) -> pl.Series:
    name, symbol, value = condition
    if not symbol:
        return ~labels.normalize_labels(column).is_in(_FALSY_VALUES)
    if compare := _COMPARISON_OPERATORS.get(symbol):
        if timestamp := condition.timestamp:
            if column.name != TIME_COLUMN:
                column = labels.format_labels(column).str.to_datetime(strict=False)
            return compare(column, timestamp)
        if (operand := pl.Series([value]).cast(pl.Float64, strict=False)[0]) is None:
            raise SkerryError(
                f"Cannot test whether {name} is {symbol} {value!r}. Compare it with a number or a "
                "date such as 2024-03-01, and give each condition its own --where."
            )
        return compare(column.cast(pl.Float64, strict=False), operand)
    operands = pl.Series([value, *value.split(",")]).str.strip_chars()
    numbers = operands.str.to_lowercase().replace({"true": "1", "false": "0"})
    operands = pl.concat([operands, labels.format_labels(numbers.cast(pl.Float64, strict=False))])
    is_match = labels.normalize_labels(column).is_in(
        labels.normalize_labels(operands).drop_nulls().implode()
    )
    return is_match if symbol == "=" else ~is_match
