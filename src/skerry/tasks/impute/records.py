"""The impute task's preprocessor and report data."""

import numpy as np

from skerry.storage.serialization import Arrays
from skerry.tasks.series.records import SeriesPreprocessor, SeriesReportData

GAP_LENGTH_BIN_EDGES = 2 ** np.arange(18)
"""A gap belongs to the first bin whose edge its length does not exceed."""


class ImputationPreprocessor(SeriesPreprocessor, id="impute.preprocessor"):
    variable_units: np.ndarray
    """By variable, the value in the data's units that is scaled to 1."""
    precision_blocks: np.ndarray
    """See `smoothing.compute_precision_blocks`."""
    is_nonnegative: np.ndarray
    """By target."""
    is_percentage: np.ndarray
    """By target."""
    has_recurring_gaps: np.ndarray
    """By target, whether it is unmeasured for part of each day, as radiation is at night."""
    calendar_mask: np.ndarray
    """Which fields of `CALENDAR_CARDINALITIES` are used."""


class ImputationReportData(SeriesReportData, id="impute.report_data"):
    cell_counts: np.ndarray
    """The number of scored cells, by target and bin of `GAP_LENGTH_BIN_EDGES`."""
    squared_errors: Arrays
    """For each setting, the sum over the cells in `cell_counts`."""
