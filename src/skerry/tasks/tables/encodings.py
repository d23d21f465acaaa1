"""The fitted encoding of each type of input column."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from skerry.storage.records import Record
from skerry.tasks.tables import labels

MAX_CATEGORY_COUNT, MAX_ONE_HOT_CATEGORIES = 255, 64
"""Only a column's most frequent categories are one-hot encoded. Trees use all of its codes."""
_MAX_SCALED_INPUT = 10
"""Scaled inputs are clipped to this magnitude, so that an outlier cannot dominate a prediction."""


class ColumnEncoding(Record, ABC):
    name: str
    source: str
    """The owner's column that this one is derived from, or `calendar`."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of inputs that `encode_values` returns."""

    @abstractmethod
    def encode_values(self, values: np.ndarray) -> list[np.ndarray]:
        """Return `width` input columns for the raw `values`. They may contain NaN."""


class NumericEncoding(ColumnEncoding, id="tables.numeric_encoding"):
    center: float
    scale: float
    has_missing_indicator: bool

    @property
    def width(self) -> int:
        return 1 + self.has_missing_indicator

    def encode_values(self, values: np.ndarray) -> list[np.ndarray]:
        scaled = (values.astype(np.float64) - self.center) / self.scale
        clipped = scaled.clip(-_MAX_SCALED_INPUT, _MAX_SCALED_INPUT)
        return [clipped, np.isnan(values)] if self.has_missing_indicator else [clipped]


class DirectionEncoding(ColumnEncoding, id="tables.direction_encoding"):
    """The sine and cosine of an angle in degrees."""

    @property
    def width(self) -> int:
        return 2

    def encode_values(self, values: np.ndarray) -> list[np.ndarray]:
        return [np.sin(np.radians(values)), np.cos(np.radians(values))]


class CategoryEncoding(ColumnEncoding, id="tables.category_encoding"):
    hashes: np.ndarray
    """The hashes of the known categories, most frequent first. A category's code is its index."""

    @property
    def width(self) -> int:
        return min(len(self.hashes), MAX_ONE_HOT_CATEGORIES)

    def find_codes(self, hashes: np.ndarray) -> np.ndarray:
        """Return the code of each of `hashes`, or NaN for a missing or unknown category."""
        codes = labels.find_key_indices(hashes, self.hashes)
        return np.where(codes < 0, np.nan, codes)

    def encode_values(self, values: np.ndarray) -> list[np.ndarray]:
        return list(np.arange(self.width)[:, None] == values)


def describe_category_limits(columns: Iterable[ColumnEncoding]) -> list[str]:
    """Return a note for each column with more categories than some model keeps."""
    return [
        f"{column.name} has {count}{' or more' * (count == MAX_CATEGORY_COUNT)} categories. Trees "
        f"keep the {count} most frequent and other models {MAX_ONE_HOT_CATEGORIES}; the rest are "
        "not told apart. Group them in the data to use them all."
        for column in columns
        if isinstance(column, CategoryEncoding)
        and (count := len(column.hashes)) > MAX_ONE_HOT_CATEGORIES
    ]
