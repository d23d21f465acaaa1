"""The inputs of a model that fills one cell at a time: predictors of the interpolation error."""

import numpy as np

from skerry.tasks.impute.cells import MaskedSeries
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.interpolation import (
    GapEndpoints,
    compute_centered_mean,
    compute_seasonal_profile,
    interpolate_gaps,
    interpolate_short_gaps,
)
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.impute.smoothing import MAX_Z_SCORE, compute_conditional_means, split_into_chunks

_LOCAL_SOURCE = "values around the gap"
_SEASONAL_SOURCE = "neighbouring cycles"
_COVARIATE_SOURCE = "other columns"
GAP_FEATURE_SOURCES = {
    "the usual cycle": _SEASONAL_SOURCE,
    "its bend": _SEASONAL_SOURCE,
    "its strength nearby": _SEASONAL_SOURCE,
    "the cycles before and after": _SEASONAL_SOURCE,
    "anchors above the lookback's mean": _LOCAL_SOURCE,
    "anchors above their cycle's mean": _LOCAL_SOURCE,
    "the same, fading": _LOCAL_SOURCE,
    "anchors above their neighbours": _LOCAL_SOURCE,
    "slopes into the gap": _LOCAL_SOURCE,
    "the anchors' difference": _LOCAL_SOURCE,
    "smoothed in an outage": _LOCAL_SOURCE,
    "smoothed with other columns": _COVARIATE_SOURCE,
}
"""The source of each feature, by the name that custom models see."""
CHUNK_SIZE = 2048
"""The number of steps that are processed at once."""


class SeasonalDecomposition:
    """A site's scaled variables, decomposed into a seasonal profile, a level and anomalies."""

    def __init__(self, spec: ImputationSpec, variables: np.ndarray, units: np.ndarray) -> None:
        is_observed = ~np.isnan(variables)
        mean = np.where(is_observed, variables, 0).sum(0) / is_observed.sum(0).clip(1)
        values = ((variables - mean) / units).astype(np.float32)
        season_radius = max(1, spec.lookback // (2 * spec.season_length))
        self.profile = compute_seasonal_profile(values, spec.season_length, season_radius)
        self.deseasonalized = values - self.profile
        self.level = compute_centered_mean(
            interpolate_short_gaps(self.deseasonalized, 4), max(1, spec.lookback // 2)
        )
        self.anomalies = (self.deseasonalized - self.level).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def compute_gap_features(
    spec: ImputationSpec, series: MaskedSeries, preprocessor: ImputationPreprocessor
) -> np.ndarray:
    """Return values by query step, target and feature. They are 0 outside the query mask."""
    query_steps, query_mask = series.query_steps, series.query_mask
    features = np.zeros((len(query_steps), spec.target_count, len(GAP_FEATURE_SOURCES)), np.float32)
    # A chunk must include its cells' endpoints, which a real outage can make distant.
    first_steps, last_steps = np.tile(query_steps, (2, 1))
    for target in np.flatnonzero(query_mask.any(0)):
        indices = np.flatnonzero(query_mask[query_steps, target])
        endpoints = GapEndpoints.from_column(series.visible.values[:, target], query_steps[indices])
        first_steps[indices] = np.minimum(first_steps[indices], endpoints.before)
        last_steps[indices] = np.maximum(last_steps[indices], endpoints.after)
    margin, offset = spec.lookback // 2 + spec.season_length, 0
    for steps in split_into_chunks(query_steps, max(CHUNK_SIZE, 4 * margin)):
        rows = slice(offset, offset := offset + len(steps))
        start, stop = max(0, first_steps[rows].min() - margin), last_steps[rows].max() + margin + 1
        variables = series.compute_variables(spec, slice(start, stop))
        _write_chunk_features(
            spec,
            SeasonalDecomposition(spec, variables, preprocessor.variable_units),
            preprocessor.precision_blocks,
            steps - start,
            query_mask[steps],
            features[rows],
        )
    return features


def _write_chunk_features(
    spec: ImputationSpec,
    chunk: SeasonalDecomposition,
    precision_blocks: np.ndarray,
    query_steps: np.ndarray,
    query_mask: np.ndarray,
    output: np.ndarray,
) -> None:
    season, half_season = spec.season_length, max(2, spec.season_length // 2)
    observed = chunk.deseasonalized[:, : spec.target_count]
    profiles, interpolated = chunk.profile[:, : spec.target_count], interpolate_gaps(observed)
    season_residuals = observed - compute_centered_mean(observed, half_season)
    local_residuals = observed - compute_centered_mean(observed, 3)
    amplitudes = compute_centered_mean(season_residuals * profiles, half_season) / (
        compute_centered_mean(profiles**2, half_season) + 0.05
    )
    conditional_means = compute_conditional_means(chunk.anomalies, precision_blocks, query_steps)
    has_covariates = ~np.isnan(chunk.anomalies[query_steps]).all(1)

    for target in np.flatnonzero(query_mask.any(0)):
        rows = np.flatnonzero(query_mask[:, target])
        steps, values, profile = query_steps[rows], interpolated[:, target], profiles[:, target]
        endpoints = GapEndpoints.from_column(observed[:, target], steps)
        before, after, fraction = endpoints[:3]
        interpolate = endpoints.interpolate_column
        profile_error = _compute_interpolation_error(profile, steps, endpoints, 0)
        smoother_error = conditional_means[rows, target] - interpolate(chunk.anomalies[:, target])
        features = [
            profile_error,
            _compute_interpolation_error(profile, steps, endpoints, 1)
            + _compute_interpolation_error(profile, steps, endpoints, -1)
            - 2 * profile_error,
            profile_error * interpolate(amplitudes[:, target]),
            _compute_interpolation_error(values, steps, endpoints, season)
            + _compute_interpolation_error(values, steps, endpoints, -season),
            interpolate(values - chunk.level[:, target]),
            interpolate(season_residuals[:, target]),
            sum(
                np.exp(-3 * abs(steps - end) / half_season) * season_residuals[end, target]
                for end in (before, after)
            ),
            interpolate(local_residuals[:, target]),
            (1 - fraction) * (values[before] - values.take(before - 1, mode="clip"))
            + fraction * (values[after] - values.take(after + 1, mode="clip")),
            (values[after] - values[before]) * 4 * fraction * (1 - fraction) * (1 - 2 * fraction),
            smoother_error * ~has_covariates[rows],
            smoother_error * has_covariates[rows],
        ]
        output[rows, target] = np.stack(features, 1)


def _compute_interpolation_error(
    column: np.ndarray, steps: np.ndarray, endpoints: GapEndpoints, shift: int
) -> np.ndarray:
    """Return the error of linear interpolation in `column` if the gaps were `shift` steps later."""
    actual, before, after = (
        column.take(indices + shift, mode="clip") for indices in (steps, *endpoints[:2])
    )
    return actual - before - endpoints.fraction * (after - before)
