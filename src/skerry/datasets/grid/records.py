"""The statistics, preprocessor and forecast maps that a grid run stores."""

from dataclasses import field

import numpy as np

from skerry.datasets.base import DatasetStatistics, Preprocessor
from skerry.datasets.time_splits import TimeSplit
from skerry.storage.records import Record


class GridStatistics(DatasetStatistics, id="grid.statistics"):
    split: TimeSplit
    swap_fraction: float
    """The fraction of input cells that the robustness test swaps. 0 disables that test."""
    monitored_lead: int
    """The lead, in steps, whose ACC is logged after each round. 0 disables the log."""
    owner_counts: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """By row and column of the domain, the number of owners that have values."""
    has_seasons: bool = False
    """Whether the training period is long enough to model the annual cycle."""
    origin_stride: int = 1
    """The number of steps between test origins."""

    def redact(self) -> GridStatistics:
        return GridStatistics(
            split=self.split.redact_span(),
            notes=self.notes,
            swap_fraction=self.swap_fraction,
            monitored_lead=self.monitored_lead,
        )


class FieldNormalization(Record, id="grid.normalization"):
    channel_means: np.ndarray
    channel_stds: np.ndarray
    static_means: np.ndarray
    static_stds: np.ndarray
    cell_means: np.ndarray
    """Standardized means, by time-of-day slot, channel, row and column."""


class GridPreprocessor(Preprocessor, id="grid.preprocessor"):
    statistics: GridStatistics
    normalization: FieldNormalization
    training_mask: np.ndarray
    """By row and column, whether any owner that trained the model has values."""
    tendency_scales: np.ndarray
    """By channel and row, the RMS change of a normalized field over one step."""
    uses_own_cells_only: bool = False
    """Whether test rollouts ignore other owners' cells, which only a simulation has."""


class ForecastMaps(Record, id="grid.forecast_maps"):
    """One forecast and its observations in an owner's region, subsampled for the report."""

    origin: str
    leads: tuple[int, ...]
    rows: np.ndarray
    """With `columns`, the cells' indices in the domain."""
    columns: np.ndarray
    predicted: np.ndarray
    """Like `observed`, by lead, target, row and column."""
    observed: np.ndarray
