"""Treating a site's isolated impossible values as missing, while keeping its real extremes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.data.table import format_count
from skerry.errors import format_list
from skerry.tasks.series.spec import SeriesSpec

MAX_DEVIATION_IN_BOUND_WIDTHS = 2.5
"""In a private job, how far a value can be from the center of its declared `column_bounds`."""
_MAX_SPIKE_FRACTION, _MIN_SPIKE_ALLOWANCE = 0.01, 5
_MIN_TAIL_LENGTH, _MAX_TAIL_LENGTH = 10, 30
_MIN_GAP_RATIO, _CERTAIN_GAP_RATIO = 3, 50
# In a Pareto tail, the largest log spacing exceeds 6 tail indices with a probability of 0.002.
_MIN_GAP_IN_TAIL_INDICES = 6
_MAX_SPIKE_LENGTH, _MAX_SPIKE_VARIATION = 3, 1.2


@dataclass(frozen=True)
class DespikedSeries(SiteSeries):
    """A site with at least one spike, which is NaN in `values`."""

    raw_values: np.ndarray | None = None


def remove_spikes(spec: SeriesSpec, site: SiteSeries) -> SiteSeries:
    """Return `site` with NaN for each spike. This uses no other site's values and sends nothing."""
    # A forecast's `outliers` is the user's own rule, under which every observed value is scored.
    if not spec.job.sentinels or (spec.job.outliers and spec.job.horizon):
        return site
    is_spike = np.zeros(site.values.shape, bool)
    # One row must not affect distant rows in a private job, so it uses no statistic of the site.
    find_spikes = _find_values_beyond_bounds if spec.job.privacy else _find_values_beyond_tails
    find_spikes(spec, site.values, is_spike)
    if not is_spike.any():
        return site
    values = np.where(is_spike, np.nan, site.values)
    return DespikedSeries(site.site, site.first, values, site.step, site.phase, site.values)


def get_raw_values(site: SiteSeries) -> np.ndarray:
    """Return the values of `site` from before `remove_spikes`."""
    raw_values = site.raw_values if isinstance(site, DespikedSeries) else None
    return site.values if raw_values is None else raw_values


def get_spike_mask(site: SiteSeries) -> np.ndarray:
    return np.isnan(site.values) & ~np.isnan(get_raw_values(site))


def find_isolated_values(distances: np.ndarray, threshold: float, max_normal: float) -> np.ndarray:
    """Return which `distances` exceed `threshold` between neighbors of at most `max_normal`.

    A flood or a smog episode rises or recedes through intermediate values. A fault is one value,
    a few nearly equal ones or a repeated code. NaN is skipped.
    """
    steps = np.flatnonzero(distances > max_normal)
    ranks = np.cumsum(~np.isnan(distances))[steps]
    is_isolated = np.zeros(len(distances), bool)
    for run in np.split(steps, np.flatnonzero(np.diff(ranks) > 1) + 1):
        if len(extremes := distances[run]) and extremes.min() > threshold:
            variation = _MAX_SPIKE_VARIATION if len(run) <= _MAX_SPIKE_LENGTH else 1
            is_isolated[run] = extremes.max() <= variation * extremes.min()
    return is_isolated


def describe_spikes(spec: SeriesSpec, sites: Sequence[SiteSeries]) -> tuple[str, ...]:
    """Return a note that quotes the spikes of `sites`, for their owner only, if there are any."""
    cells = [
        cell
        for site in sites
        if isinstance(site, DespikedSeries)
        for cell in format_cells(spec, site, get_spike_mask(site))
    ]
    count = format_count(len(cells), "isolated extreme value")
    return (f"Took {count} as missing: {format_list(cells, 5)}.",) if cells else ()


def format_cells(spec: SeriesSpec, site: SiteSeries, mask: np.ndarray) -> list[str]:
    """Return the column, raw value, site and time of each cell in `mask`, the latest first."""
    steps, columns = np.argwhere(mask)[::-1].T
    times = np.datetime_as_string(site.to_timestamps(site.first + steps), "m")
    values = get_raw_values(site)[steps, columns]
    return [
        f"{spec.columns[column]} = {value:.6g} at {site.site} on {time.replace('T', ' ')}"
        for column, value, time in zip(columns, values, times, strict=True)
    ]


def _find_values_beyond_bounds(spec: SeriesSpec, values: np.ndarray, output: np.ndarray) -> None:
    for index, column in enumerate(spec.columns):
        if bounds := spec.job.column_bounds.get(column):
            lower, upper = bounds
            distances = abs(values[:, index] - (lower + upper) / 2) / (upper - lower)
            output[:, index] = find_isolated_values(distances, MAX_DEVIATION_IN_BOUND_WIDTHS, 0.5)


def _find_values_beyond_tails(spec: SeriesSpec, values: np.ndarray, output: np.ndarray) -> None:
    columns = np.array(values.T, order="C")
    columns.sort()
    counts = np.count_nonzero(~np.isnan(columns), 1).tolist()
    for index, (column, count) in enumerate(zip(spec.columns, counts, strict=True)):
        if count <= 2 * _MIN_TAIL_LENGTH or column in spec.job.directions:
            continue
        allowance = max(_MIN_SPIKE_ALLOWANCE, int(_MAX_SPIKE_FRACTION * count))
        median = float(columns[index, count // 2])
        for sign in (1, -1):
            ordered = columns[index, :count][::-sign]
            largest, inner = (sign * (float(ordered[rank]) - median) for rank in (0, allowance))
            if largest <= _MIN_GAP_RATIO * inner:
                continue
            if gap := _find_tail_gap(sign * (ordered.astype(float) - median), allowance):
                output[:, index] |= find_isolated_values(sign * (values[:, index] - median), *gap)


def _find_tail_gap(distances: np.ndarray, allowance: int) -> tuple[float, float] | None:
    """Return the `threshold` and `max_normal` of the innermost gap that the tail cannot explain.

    `distances` are from the median, in descending order. At most `allowance` lie beyond the gap.
    """
    # Distinct values, since the ties of a coarse sensor would make any tail look short.
    is_last_of_ties = (np.diff(distances, append=0) < 0) & (distances > 0)
    ranks = np.flatnonzero(is_last_of_ties)[: allowance + _MAX_TAIL_LENGTH + 1]
    logs = np.log(distances[ranks])
    gaps = -np.diff(logs)
    for index in np.flatnonzero((gaps > np.log(_MIN_GAP_RATIO)) & (ranks[:-1] < allowance))[::-1]:
        tail = logs[index + 1 :][:_MAX_TAIL_LENGTH]
        if len(tail) < _MIN_TAIL_LENGTH:
            continue
        # The Hill estimator, on the outer half: distances near the median are not in the tail.
        tail = tail[: max(len(tail) // 2, min(len(tail), len(logs) // 4))]
        tail_index = (tail[:-1] - tail[-1]).mean()
        if gaps[index] > min(_MIN_GAP_IN_TAIL_INDICES * tail_index, np.log(_CERTAIN_GAP_RATIO)):
            return 2 * np.exp(tail[0]), min(2 * np.exp(tail[-1]), 1.5 * np.exp(tail[0]))
    return None
