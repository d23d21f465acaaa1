"""Interpolation and local means. Arrays are by step and column, with NaN in the gaps."""

from typing import NamedTuple, Self

import numpy as np


class GapEndpoints(NamedTuple):
    """The observed steps on either side of some cells. At a series' end, both are the nearest."""

    before: np.ndarray
    after: np.ndarray
    fraction: np.ndarray
    """A cell's relative position, from 0 at `before` to 1 at `after`."""
    distance: np.ndarray
    """The variance at the cell of a Brownian bridge between the endpoints."""
    length: np.ndarray
    """The length of the gap, in steps."""

    @classmethod
    def from_column(cls, column: np.ndarray, steps: np.ndarray) -> Self:
        """Find the endpoints for the missing `steps` of a `column` that has at least one value."""
        observed = np.flatnonzero(~np.isnan(column))
        indices = observed.searchsorted(steps)
        before = observed[(indices - 1).clip(0)]
        after = observed[indices.clip(max=len(observed) - 1)]
        is_interior = before < after
        fraction = np.where(
            is_interior, (steps - before) / (after - before).clip(1), steps < before
        )
        distance = np.where(is_interior, fraction * (after - steps), abs(steps - before))
        length = np.diff(observed, prepend=-1, append=len(column))[indices] - 1
        return cls(before, after, fraction.astype(np.float32), distance, length)

    def interpolate_column(self, column: np.ndarray) -> np.ndarray:
        """Interpolate linearly between the values of `column` at the endpoints."""
        return column[self.before] + self.fraction * (column[self.after] - column[self.before])


def interpolate_gaps(values: np.ndarray) -> np.ndarray:
    """Interpolate linearly, extend the first and last values, and fill empty columns with 0."""
    filled = np.array(values, np.float32, order="F")
    for column in filled.T:
        if (is_gap := np.isnan(column)).any():
            observed = np.flatnonzero(~is_gap)
            column[is_gap] = (
                np.interp(np.flatnonzero(is_gap), observed, column[observed])
                if len(observed)
                else 0
            )
    return filled


def compute_centered_mean(values: np.ndarray, radius: int, stride: int = 1) -> np.ndarray:
    """Average each value with the `radius` values on either side that are `stride` steps apart."""
    step_count, is_observed = len(values), ~np.isnan(values)
    stride = min(stride, step_count)
    period_count = -(-step_count // stride)
    radius = min(radius, period_count)
    padded = np.zeros((2, values.shape[1], (period_count + 2 * radius + 1) * stride))
    center = padded[..., (radius + 1) * stride :][..., :step_count]
    np.copyto(center[0], values.T, where=is_observed.T)
    center[1] = is_observed.T
    cumulative = padded.reshape(*padded.shape[:2], -1, stride).cumsum(2).reshape(padded.shape)
    window_ends = cumulative[..., (2 * radius + 1) * stride :][..., :step_count]
    total, count = (window_ends - cumulative[..., :step_count]).swapaxes(1, 2)
    return (total / np.where(count > 0, count, np.nan)).astype(np.float32)


def interpolate_short_gaps(values: np.ndarray, radius: int) -> np.ndarray:
    """Interpolate only the cells within `radius` steps of an observed value."""
    is_distant = np.isnan(compute_centered_mean(values, radius))
    return np.where(is_distant, np.nan, interpolate_gaps(values))


def compute_seasonal_profile(
    values: np.ndarray, season_length: int, season_radius: int
) -> np.ndarray:
    """Return the seasonal component, averaged over `season_radius` seasons on either side.

    Noise that differs between columns would mask their correlation, so short gaps are
    interpolated first and the result is smoothed.
    """
    if season_length < 2:
        return np.zeros_like(values)
    radius, half_season = season_length // 20, season_length // 2
    values = interpolate_short_gaps(values, radius)
    phase_means = compute_centered_mean(values, season_radius, season_length)
    # A plain mean over a season with a gap would be biased towards the observed phases.
    level = compute_centered_mean(values - phase_means, half_season)
    level += compute_centered_mean(phase_means, half_season)
    profile = compute_centered_mean(values - level, season_radius, season_length)
    return compute_centered_mean(interpolate_gaps(profile), radius)


def find_recurring_gaps(values: np.ndarray, season_length: int) -> np.ndarray:
    """Return a mask of the gaps at phases that are rarely observed within seven seasons."""
    coverage = compute_centered_mean(~np.isnan(values) * 1.0, 7, season_length)
    return np.isnan(values) & (coverage < compute_centered_mean(coverage, season_length // 2) / 2)
