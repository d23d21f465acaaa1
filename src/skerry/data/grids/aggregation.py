"""Aggregating a channel's totals, means and extremes to a grid's longer time step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.data.grids.times import shift_times
from skerry.data.resampling import Frequency

_SAMPLED_PAIR_COUNT = 48


@dataclass(frozen=True)
class ChannelAggregator:
    """A value at a time covers the source steps of the `step` that ends then, as in ERA5."""

    aggregation: str
    step: Frequency
    source_step: Frequency
    source_times: np.ndarray
    read_source: Callable[[slice], np.ndarray]
    """Returns source steps as [step, 1, latitude, longitude]."""
    has_overlapping_periods: bool

    def read_frame(self, time: np.datetime64) -> np.ndarray | float:
        """Return the aggregate for `time`, or NaN if a source step is missing."""
        bounds = shift_times(time, self.step, np.array([-1, 0]))
        start, stop = self.source_times.searchsorted(bounds, "right")
        if stop - start < round(self.step.seconds / self.source_step.seconds):
            return np.nan
        if not self._is_running_total:
            reduction = "sum" if self.aggregation == "accumulation" else self.aggregation
            return getattr(np, reduction)(self.read_source(slice(start, stop)), 0)
        if not start or self.source_times[start - 1] != bounds[0]:
            return np.nan
        frames = self.read_source(slice(start - 1, stop))
        is_continued = ~_detect_falls(frames)[:, None, None, None]
        return (frames[1:] - np.where(is_continued, frames[:-1], 0)).sum(0)

    @cached_property
    def _is_running_total(self) -> bool:
        """Whether totals run from a forecast's start or from midnight, as in ERA5-Land."""
        if self.aggregation != "accumulation" or self.has_overlapping_periods:
            return self.aggregation in ("accumulation", "increase")
        # Random, because an even stride could sample only the hour of the reset.
        starts = np.random.default_rng(0).permutation(len(self.source_times) - 1)
        pairs = (self.read_source(slice(i, i + 2)) for i in np.sort(starts[:_SAMPLED_PAIR_COUNT]))
        changing_pairs = (p for p in pairs if np.nansum(abs(p[0])) and np.nansum(abs(p[1] - p[0])))
        falls = [_detect_falls(pair)[0] for pair in changing_pairs]
        return len(falls) >= 6 and np.mean(falls) < 0.3


def _detect_falls(frames: np.ndarray) -> np.ndarray:
    """Return whether any cell shrinks after each of `frames`, by more than a packing error."""
    magnitudes = np.nan_to_num(abs(frames))
    tolerance = 2e-3 * magnitudes[:-1].max((1, 2, 3), keepdims=True)
    return (abs(frames[1:]) < magnitudes[:-1] - tolerance).any((1, 2, 3))
