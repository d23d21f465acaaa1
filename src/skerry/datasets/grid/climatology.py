"""Climatology, computed from an owner's own training steps."""

from math import ceil

import numpy as np
from scipy.ndimage import convolve1d

from skerry.datasets.grid.normalization import GridView
from skerry.datasets.grid.records import GridStatistics

_DAYS_PER_LEAP_YEAR, _SMOOTHING_RADIUS_DAYS = 366, 30
_MAX_VALUE_COUNT, _BATCH_SIZE = 32_000_000, 16


class Climatology:
    """Each cell's mean. With seasons it is WeatherBench 2's: by hour and day, over 61 days."""

    def __init__(self, view: GridView, statistics: GridStatistics) -> None:
        self._view, self._slot_count, self._days_per_bin = view, 1, _DAYS_PER_LEAP_YEAR
        frame_shape = (len(view.grid.channels), *view.grid.shape)
        if statistics.has_seasons:
            self._slot_count = view.spec.daily_slot_count
            # On a large domain adjacent days share a bin, whatever the size of the owner's region.
            frame_size = frame_shape[0] * view.spec.cell_areas.size
            value_count = _DAYS_PER_LEAP_YEAR * self._slot_count * frame_size
            self._days_per_bin = min(_DAYS_PER_LEAP_YEAR, ceil(value_count / _MAX_VALUE_COUNT))
        shape = (ceil(_DAYS_PER_LEAP_YEAR / self._days_per_bin), self._slot_count, *frame_shape)
        totals, counts = np.zeros(shape), np.zeros(shape, np.float32)
        start, end = view.get_training_range(statistics.split)
        for batch_start in range(start, end, _BATCH_SIZE):
            ticks = np.arange(batch_start, min(batch_start + _BATCH_SIZE, end))
            for day_bin, slot, frame in zip(
                *self._compute_bin_indices(ticks), view.read_frames(ticks), strict=True
            ):
                totals[day_bin, slot] += np.nan_to_num(frame)
                counts[day_bin, slot] += ~np.isnan(frame)
        radius = _SMOOTHING_RADIUS_DAYS // self._days_per_bin
        distances = abs(np.arange(-radius, radius + 1)) * self._days_per_bin
        kernel = 1 - distances / (_SMOOTHING_RADIUS_DAYS + 1)
        for sums in (totals, counts):
            convolve1d(sums, kernel, 0, sums, "wrap")
        with np.errstate(invalid="ignore"):
            overall_means = totals.sum((0, 1)) / counts.sum((0, 1))
            self._means = np.where(counts > 0, totals / counts, overall_means).astype(np.float32)

    def get_means(self, ticks: np.ndarray) -> np.ndarray:
        """Return a frame for each of `ticks`, with NaN in cells that have no training value."""
        return self._means[self._compute_bin_indices(ticks)]

    def _compute_bin_indices(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        days = self._view.get_timestamps(ticks).astype("datetime64[D]")
        day_of_year = (days - days.astype("datetime64[Y]")).astype(int)
        return day_of_year // self._days_per_bin, ticks % self._slot_count


def describe_climatology(statistics: GridStatistics) -> str:
    if statistics.has_seasons:
        return "Climatology is the training years' mean for that hour and day, over 61 days."
    return "With under two years to train on, climatology is each cell's training mean."
