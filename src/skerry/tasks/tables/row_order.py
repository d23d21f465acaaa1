"""Returning predictions in the order of the input's rows, which the reader groups by owner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from skerry.data.table import POSITION_COLUMN, ROW_COLUMN, Table
from skerry.tasks.base import TablesPredictFunction


def index_rows_by_position(table: Table) -> Table:
    """Return `table` with row numbers that are unique over all files of its input."""
    if POSITION_COLUMN not in table.frame:
        return table
    return replace(
        table, frame=table.frame.with_columns(table.frame[POSITION_COLUMN].alias(ROW_COLUMN))
    )


def predict_in_input_order(
    tables: Mapping[str, Table], targets: Sequence[str], predict: TablesPredictFunction
) -> pl.DataFrame:
    """Return the predictions by target, and then in the order of the input's files and rows."""
    frame = predict({owner: index_rows_by_position(table) for owner, table in tables.items()})
    if not frame["row"].is_sorted() or len(targets) > 1:
        frame = frame.sort(pl.col("target").cast(pl.Enum(targets)), "row", maintain_order=True)
    if POSITION_COLUMN not in next(iter(tables.values())).frame:
        return frame
    rows = pl.concat(table.frame[[POSITION_COLUMN, ROW_COLUMN]] for table in tables.values())
    return frame.with_columns(pl.col("row").replace_strict(*rows.unique(POSITION_COLUMN)))
