"""The statistics and report data that both series tasks store."""

from copy import replace

import numpy as np

from skerry.datasets.base import DatasetStatistics, Preprocessor
from skerry.datasets.time_splits import TimeSplit
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks.base import ReportData


class SeriesStatistics(DatasetStatistics, id="forecast.series_statistics"):
    split: TimeSplit

    def select_fold(self, fold: int) -> SeriesStatistics:
        return replace(self, split=self.split.select_fold(fold))

    def redact(self) -> SeriesStatistics:
        return replace(self, split=self.split.redact_span())


class SeriesPreprocessor(Preprocessor):
    statistics: SeriesStatistics

    @property
    def split(self) -> TimeSplit:
        return self.statistics.split


class Excerpt(Record, id="forecast.excerpt"):
    """One target's observations and predictions over consecutive test steps at one site."""

    site: str
    times: np.ndarray
    """In seconds since the epoch."""
    observed: np.ndarray
    predicted: Arrays
    """By setting or interval bound."""


class DataCoverage(Record, id="forecast.data_coverage"):
    """The fraction of an owner's steps that have a value."""

    bin_edges: np.ndarray
    """In seconds since the epoch."""
    by_target: np.ndarray
    """By target and bin."""
    by_column: dict[str, float]
    split_times: np.ndarray | None = None
    """The owner's `train_end`, `valid_start` and `test_start` in seconds, if they are its own."""


class SiteErrors(Record, id="forecast.site_errors"):
    """The test RMSE by site and target, with NaN where nothing was scored."""

    sites: tuple[str, ...]
    federated: np.ndarray
    naive: np.ndarray


class SeriesReportData(ReportData):
    excerpts: tuple[Excerpt | None, ...]
    """By target. None if the target has no scored cell."""
    coverage: DataCoverage
    site_errors: SiteErrors | None = None
