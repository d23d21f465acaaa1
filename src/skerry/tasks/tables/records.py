"""The split, statistics, preprocessor and report data of the tabular tasks."""

from copy import replace
from math import floor, log10
from typing import Literal

import numpy as np

from skerry.datasets.base import DatasetStatistics, Preprocessor, Split, TypicalValues
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks.base import ReportData
from skerry.tasks.tables.encodings import ColumnEncoding, NumericEncoding

type SplitMethod = Literal["time", "site", "row"]


class TabularSplit(Split, id="tables.split"):
    method: SplitMethod | None
    """None only in redacted statistics."""
    boundaries: tuple[tuple[int, ...], ...] = ()
    """For a split by time, each fold's validation start, test start and test end, in seconds."""
    start: int | None = None
    """For a split by time, the first row's time. If None, late owners keep the shared cuts."""


class TabularStatistics(DatasetStatistics, id="tables.statistics"):
    split: TabularSplit
    classes: tuple[str, ...] = ()
    """The class names, lowest first. Empty for regression."""
    thresholds: tuple[float, ...] = ()
    """By fold, the value above which a numeric target is in the higher class."""
    id_columns: tuple[str, ...] = ()
    """Inputs that no model gets: row ids, and unnamed personal inputs that leak the target."""
    target_means: tuple[tuple[float, ...], ...] = ()
    """By fold and output, over all training rows. The fallback for an owner that has none."""
    row_counts: tuple[tuple[int, ...], ...] = ()
    """By fold, the numbers of training, validation and test rows. Empty in a private job."""

    def strip_training_sums(self) -> TabularStatistics:
        return replace(self, target_means=(), row_counts=())

    def redact(self) -> TabularStatistics:
        split = TabularSplit(method=None)
        return TabularStatistics(split=split, notes=self.notes, classes=self.classes)


class TabularPreprocessor(Preprocessor, id="tables.preprocessor"):
    statistics: TabularStatistics
    columns: tuple[ColumnEncoding, ...]
    target_centers: tuple[float, ...]
    target_scales: tuple[float, ...]
    target_bounds: np.ndarray | None = None
    """The lower and upper bound of each target, if they were inferred."""
    has_declared_scales: bool = False
    """Whether scales come from a private job's declared bounds, to which targets are clipped."""
    class_weights: tuple[float, ...] = ()
    """The predicted class maximizes weight times probability. Empty means equal weights."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.statistics.classes

    def get_typical_values(self) -> TypicalValues:
        """Return each numeric input's center and a high value, rounded to its scale's magnitude."""
        values = {}
        for column in self.columns:
            if isinstance(column, NumericEncoding):
                digits, high = -floor(log10(column.scale)), column.center + 4 * column.scale
                values[column.name] = round(column.center, digits), round(high, digits)
        return values


class PredictionSample(Record, id="tables.prediction_sample"):
    """One target's observations and predictions in a random sample of the test rows."""

    observed: np.ndarray
    predicted: Arrays
    """By setting or interval bound. With more than two classes, the predicted class's index."""


class TabularReportData(ReportData, id="tables.report_data"):
    samples: tuple[PredictionSample, ...]
    """By target."""
    confusion_matrix: np.ndarray | None = None
    """For classification, the federated model's row counts by observed and predicted class."""
    class_weights: tuple[float, ...] = ()
    """Those of the last fold's preprocessor."""
