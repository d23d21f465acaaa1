"""A table's input columns in the data's units, for a user's own estimator."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import Table
from skerry.guest.exchange import UnscaledColumn
from skerry.tasks.tables import labels
from skerry.tasks.tables.columns import get_input_columns
from skerry.tasks.tables.encodings import CategoryEncoding, NumericEncoding
from skerry.tasks.tables.records import TabularPreprocessor

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def extract_unscaled_inputs(
    job: Job, preprocessor: TabularPreprocessor, frame: pl.DataFrame, indices: np.ndarray
) -> np.ndarray:
    """Return every input of `job` for the rows at `indices`, with categories as codes.

    It includes the columns that `preprocessor` omits, such as one that is constant at an owner
    that trains alone, because an estimator may select them by name.
    """
    encodings = {encoding.name: encoding for encoding in preprocessor.columns}
    columns = get_input_columns(job)
    inputs = np.full((len(indices), len(columns)), np.nan, np.float32)
    for index, column in enumerate(columns):
        encoding, values = encodings.get(column.name), frame[column.name].gather(indices).to_numpy()
        is_withheld = column.cycle or column.name in preprocessor.statistics.id_columns
        if isinstance(encoding, CategoryEncoding):
            inputs[:, index] = encoding.find_codes(values)
        elif encoding or not (is_withheld or column.input_type == "category"):
            inputs[:, index] = values.clip(-_MAX_FLOAT32, _MAX_FLOAT32)
    return inputs


def describe_unscaled_columns(
    job: Job, preprocessor: TabularPreprocessor, tables: Sequence[Table]
) -> list[UnscaledColumn]:
    """Describe the columns of `extract_unscaled_inputs`, with labels as `tables` spell them."""
    encodings = {encoding.name: encoding for encoding in preprocessor.columns}
    descriptions = []
    for column in get_input_columns(job):
        encoding = encodings.get(column.name)
        description = UnscaledColumn(
            name=column.name,
            source=column.source,
            type=column.input_type,
            is_used=encoding is not None,
            scaling=None,
            has_missing_indicator=False,
            labels=[],
        )
        if isinstance(encoding, NumericEncoding):
            description["scaling"] = encoding.center, encoding.scale
            description["has_missing_indicator"] = encoding.has_missing_indicator
        elif isinstance(encoding, CategoryEncoding):
            description["labels"] = _find_category_labels(encoding, tables)
        descriptions.append(description)
    return descriptions


def _find_category_labels(encoding: CategoryEncoding, tables: Sequence[Table]) -> list[str | None]:
    """Return the most frequent spelling of each category, or None if `tables` lack it."""
    by_code: dict[float, str] = {}
    for table in tables:
        if encoding.source in table.column_types:
            column = labels.format_labels(table.frame[encoding.source]).drop_nulls().alias("label")
            spellings = column.value_counts().sort("count", "label")["label"]
            codes = encoding.find_codes(labels.hash_categories(spellings).to_numpy())
            by_code.update(zip(codes.tolist(), spellings, strict=True))
    return [by_code.get(code) for code in range(len(encoding.hashes))]
