"""Computing the causal transforms from which a forecast's inputs are gathered."""

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.tasks.forecast.feature_spec import Channel, FeatureSpec
from skerry.tasks.series.panel import compute_site_variables, to_epoch_seconds


def write_site_channels(
    spec: FeatureSpec, site: SiteSeries, outlier_limits: np.ndarray | None, output: np.ndarray
) -> None:
    """Write the channels of `site` to `output`, by channel and step."""
    variables = compute_site_variables(spec, site, outlier_limits)
    if not spec.lookback:  # No channel may depend on an observation.
        variables = [np.zeros(len(site.values))] * len(variables)
    seconds = to_epoch_seconds(site.to_timestamps(site.first + np.arange(len(site.values))))
    for channel, row in spec.channel_indices.items():
        output[row] = _compute_channel(spec, channel, variables[channel.variable], seconds)


def forward_fill_gaps(values: np.ndarray, max_steps: int) -> np.ndarray:
    """Fill up to `max_steps` of each gap along the last axis with the preceding value."""
    steps = np.arange(values.shape[-1])
    last_observed = np.maximum.accumulate(np.where(np.isnan(values), 0, steps), -1)
    filled = np.take_along_axis(values, last_observed, -1)
    return np.where(steps - last_observed <= max_steps, filled, np.nan)


def compute_trailing_fraction(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the fraction of each trailing `width` steps that is in `mask`, by row and step."""
    return _compute_rolling_sum(mask.astype(np.int32), width, 1).astype(np.float32) / width


def compute_trailing_mean(series: np.ndarray, count: int, stride: int) -> np.ndarray:
    """Return trailing means that ignore NaN, each of `count` values that are `stride` apart."""
    is_observed = ~np.isnan(series)
    stacked = np.array([np.where(is_observed, series, 0), is_observed], np.float64)
    total, observed_count = _compute_rolling_sum(stacked, count, stride)
    return (total / np.where(observed_count > 0, observed_count, np.nan)).astype(np.float32)


def _compute_channel(
    spec: FeatureSpec, channel: Channel, values: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    def compute_rolling_mean(series: np.ndarray) -> np.ndarray:
        is_observed = ~np.isnan(series)
        stacked = np.array([np.where(is_observed, series, 0), is_observed])
        sums = _compute_rolling_sum(stacked, channel.width, 1)
        total, count = _compute_rolling_sum(sums, channel.season_count, spec.season_length)
        return total / np.where(count > 0, count, np.nan)

    match channel.transform:
        case "latest":
            return forward_fill_gaps(values, spec.job.fill or 0)
        case "mean":
            return compute_rolling_mean(values)
        case "std":
            variance = compute_rolling_mean(values**2) - compute_rolling_mean(values) ** 2
            return np.sqrt(np.maximum(variance, 0))
        case "volatility":
            lagged = np.pad(values, (spec.season_length, 0), constant_values=np.nan)[: len(values)]
            return np.sqrt(np.maximum(compute_rolling_mean((values - lagged) ** 2), 0))
        case "negative":
            return compute_rolling_mean(values < 0)
        case "zero":
            return np.zeros(len(values))
    angle = 2 * np.pi * (seconds % channel.width) / channel.width
    return np.sin(angle) if channel.transform == "sin" else np.cos(angle)


def _compute_rolling_sum(values: np.ndarray, count: int, stride: int) -> np.ndarray:
    """Return trailing sums along the last axis, each of `count` values that are `stride` apart."""
    if count <= 1:
        return values
    row_count, step_count = values.shape
    if stride > 1:
        values = np.concatenate([values, np.zeros((row_count, -step_count % stride))], 1)
    sums = values.reshape(row_count, -1, stride).cumsum(1)
    sums[:, count:] -= sums[:, :-count].copy()
    return sums.reshape(row_count, -1)[:, :step_count]
