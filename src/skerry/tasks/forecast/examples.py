"""Forecast windows, scaled by a preprocessor into a model's examples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skerry.datasets.directions import normalize_directions
from skerry.datasets.examples import (
    CALENDAR_SOURCE,
    Examples,
    LeadInputs,
    PredictionLevels,
    RowIndex,
    UnscaledExamples,
    assign_time_blocks,
)
from skerry.tasks.forecast.channels import compute_trailing_fraction
from skerry.tasks.forecast.fallbacks import compute_fallback_shares
from skerry.tasks.forecast.lead_features import LeadWindows
from skerry.tasks.forecast.normalization import NormalizedWindows, compute_typical_factors
from skerry.tasks.forecast.records import ForecastPreprocessor
from skerry.tasks.forecast.unscaled import build_unscaled_examples
from skerry.tasks.forecast.windows import ForecastWindows

_BATCH_SIZE = 8192
_MIN_BLOCK_STEPS = 24
_VOLATILITY_EXPONENT = 0.75
"""For a bounded target, whose errors also grow with the level of the prediction."""


@dataclass(frozen=True, eq=False)
class ForecastExamples(Examples):
    """The outputs are normalized changes from each target's latest value, by target, then lead."""

    windows: ForecastWindows
    preprocessor: ForecastPreprocessor
    drops_lead_inputs: bool = False

    @cached_property
    def normalized(self) -> NormalizedWindows:
        return NormalizedWindows(self.windows, self.preprocessor.normalization)

    @cached_property
    def unscaled(self) -> UnscaledExamples:
        return build_unscaled_examples(self.windows, self.preprocessor, self.unscale_outputs)

    def __len__(self) -> int:
        return len(self.windows)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        preprocessor, columns = self.preprocessor, self.windows.input_indices
        indices = np.arange(len(self))[index] if isinstance(index, slice) else index
        inputs = np.empty((len(indices), len(columns)), np.float32)
        for start in range(0, len(inputs), _BATCH_SIZE):
            batch = self.normalized.get_inputs(indices[start : start + _BATCH_SIZE])
            batch -= preprocessor.input_centers[columns, None]
            batch *= preprocessor.input_scales[columns, None]
            np.copyto(batch, 0, where=np.isnan(batch))
            batch.clip(*preprocessor.input_limits[:, columns, None], out=batch)
            inputs[start : start + _BATCH_SIZE] = batch.T
        return inputs

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Mask only unused calendar inputs. Trees do not extrapolate, so they keep the levels."""
        inputs, features = self.normalized.get_inputs(index), self.windows.panel.spec.inputs
        is_calendar = [feature.source == CALENDAR_SOURCE for feature in features]
        is_masked = (self.preprocessor.input_scales == 0) & is_calendar
        inputs[is_masked[self.windows.input_indices]] = 0
        return inputs.T

    def get_windows(self, index: RowIndex = slice(None)) -> np.ndarray:
        panel = self.windows.panel
        positions = self.windows.origins[index, None] + np.arange(1 - panel.spec.lookback, 1)
        features = panel.get_window_features(self.preprocessor)[positions]
        count = len(panel.spec.variables)
        values, observed_mask = features[..., :count], features[..., count : 2 * count]
        if ((factors := self.normalized.factors[index, None]) != 1).any():
            centers, scales = self.preprocessor.window_scaling[:, : panel.spec.target_count]
            targets = values[..., : panel.spec.target_count]
            targets[:] = (targets + centers * scales) / factors - centers * scales
        if (is_gap := np.isnan(values)).any():
            sums = np.nansum(values * observed_mask, 1, keepdims=True)
            np.copyto(values, sums / observed_mask.sum(1, keepdims=True).clip(1), where=is_gap)
        return features

    def get_lead_windows(self, index: RowIndex = slice(None)) -> LeadWindows:
        windows, availability = self.windows, self.preprocessor.lead_availability
        origins = windows.origins[index]
        return LeadWindows(windows.panel, origins, availability, self.drops_lead_inputs)

    def get_lead_inputs(self, index: RowIndex = slice(None)) -> LeadInputs:
        latest, units = self._get_latest_values(index)[..., 0], self._output_units[index]
        return self.get_lead_windows(index).compute_lead_inputs(latest, units)

    def count_sites(self) -> int:
        return len(np.unique(self.windows.panel.get_site_indices(self.windows.origins)))

    def get_fallback_shares(self) -> np.ndarray | None:
        job = self.windows.panel.spec.job
        return self._fallback_shares if job.nwp_variables or job.future_covariates else None

    def drop_lead_inputs(self) -> ForecastExamples:
        return replace(self, drops_lead_inputs=True)

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        units = self.preprocessor.target_units[self.windows.target_slice, None]
        return flatten_leads(self.normalized.compute_outputs(index) / units)

    def get_observed_values(self) -> np.ndarray:
        """Return the targets in the data's units, without the clipping of `get_targets`."""
        return flatten_leads(self.windows.compute_target_deltas() + self._get_latest_values())

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        deltas = self._split_leads(outputs) * self._output_units[..., None]
        return flatten_leads(deltas + self._get_latest_values())

    def clip_predictions(self, predicted: np.ndarray) -> np.ndarray:
        clipped = flatten_leads(self._split_leads(predicted).clip(*self._bounds).astype(np.float32))
        if (mask := self.get_direction_mask()) is None:
            return clipped
        return np.where(mask, normalize_directions(predicted.astype(np.float32), mask), clipped)

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        windows, horizon = self.windows, self.windows.panel.spec.horizon
        latest = self._get_latest_values(index)[..., 0]
        units = self._output_units[index, windows.target_slice]
        return latest.repeat(horizon, 1), units.repeat(horizon, 1)

    def get_direction_mask(self) -> np.ndarray | None:
        spec = self.windows.panel.spec
        if not spec.job.direction_targets:
            return None
        return np.isin(spec.job.target, spec.job.directions).repeat(spec.horizon)

    def get_block_ids(self) -> np.ndarray:
        panel = self.windows.panel
        # Errors follow the weather, so even a long forecast's are correlated for a few days only.
        min_length = 2 * min(panel.spec.horizon, max(panel.spec.season_length, _MIN_BLOCK_STEPS))
        return assign_time_blocks(panel.get_ticks(self.windows.origins), min_length)

    def get_error_scale(self) -> np.ndarray:
        """Return each prediction's typical error, up to a factor by output. It is positive."""
        scales = self._relative_volatility * self._output_units[..., None]
        return flatten_leads(scales * np.sqrt(1 + self._compute_missing_input_variance()))

    def get_prediction_levels(self, predicted: np.ndarray) -> PredictionLevels | None:
        preprocessor, spec = self.preprocessor, self.windows.panel.spec
        is_bounded = preprocessor.is_nonnegative & ~np.isin(spec.job.target, spec.job.directions)
        if not is_bounded.any():
            return None
        upper = preprocessor.upper_bounds
        has_upper = (is_bounded & (upper is not None and np.isfinite(upper)))[:, None]
        # A dry week says little about a site's size, so the more zeros, the more typical the unit.
        zero_fractions = np.where(has_upper, 1, self._compute_zero_fractions())
        window_units = self._output_units[..., None]
        units = window_units * (self._typical_units[:, None] / window_units) ** zero_fractions
        ratios = window_units / units
        volatility = 0.1 + (self._relative_volatility - 0.1).clip(0) * ratios
        # Between two bounds, the prediction alone says how large the errors can be.
        exponents = np.where(has_upper, 0, _VOLATILITY_EXPONENT)
        factors = volatility**exponents / (self._relative_volatility * ratios)
        factors = np.where(is_bounded[:, None], factors, 1).astype(np.float32)
        level_factors = is_bounded[:, None] / (units * volatility ** ((1 - zero_fractions) / 2))
        levels = np.sqrt(self._split_leads(predicted).clip(0) * level_factors.astype(np.float32))
        return PredictionLevels(
            flatten_leads(levels.astype(np.float32)), flatten_leads(factors.repeat(spec.horizon, 2))
        )

    def _compute_zero_fractions(self) -> np.ndarray:
        """Return, by origin and target, the fraction of zeros in the lookback's observed values."""
        values, origins = self.windows.panel.observed_targets, self.windows.origins
        starts = np.maximum(origins + 1 - self.windows.panel.spec.lookback, 0)
        totals = np.zeros((2, len(values), values.shape[1] + 1), np.int32)
        np.cumsum([values == 0, ~np.isnan(values)], 2, out=totals[..., 1:])
        zero_counts, counts = totals[..., origins + 1] - totals[..., starts]
        return (zero_counts / np.maximum(counts, 1)).T[..., None]

    @cached_property
    def _typical_units(self) -> np.ndarray:
        """By target, `_output_units` for a window of the training data's typical size."""
        units, normalization = self.preprocessor.target_units, self.preprocessor.normalization
        return units * compute_typical_factors(normalization) if normalization else units

    @cached_property
    def _relative_volatility(self) -> np.ndarray:
        """By origin and target, the typical change over the lookback in `_output_units`."""
        windows, spec, units = self.windows, self.windows.panel.spec, self._output_units[..., None]
        volatility = windows.get_target_channels("volatility", windows.origins, spec.lookback)
        if spec.job.direction_targets:  # The volatility of degrees depends on where north is.
            volatility[:, np.isin(spec.job.target, spec.job.directions)] = np.nan
        return 0.1 + np.where(np.isnan(volatility), 1, volatility / units)

    @cached_property
    def _fallback_shares(self) -> np.ndarray:
        spec = self.windows.panel.spec
        shares = np.empty((len(self), spec.horizon), np.float32)
        for batch in self.iterate_batches(max(1, 8 * _BATCH_SIZE // spec.horizon)):
            shares[batch] = compute_fallback_shares(self.get_lead_windows(batch))
        return np.tile(shares, spec.target_count)

    @cached_property
    def _output_units(self) -> np.ndarray:
        """By origin and target, the change in the data's units that an output of 1 stands for."""
        return self.normalized.factors * self.preprocessor.target_units

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds by origin and target, unless the lookback violates them."""
        windows, preprocessor, spec = self.windows, self.preprocessor, self.windows.panel.spec
        tolerances = preprocessor.bound_tolerances
        lower_tolerance, upper_tolerance = (0, 0) if tolerances is None else tolerances
        below = windows.get_target_channels("negative", windows.origins, spec.lookback)[..., 0]
        lower = np.where(preprocessor.is_nonnegative & ~(below > lower_tolerance), 0, -np.inf)
        upper, bounds = np.full(lower.shape, np.inf), preprocessor.upper_bounds
        if bounds is not None and np.isfinite(bounds).any():
            is_above = (windows.panel.observed_targets > bounds[:, None]) & bool(spec.lookback)
            above = compute_trailing_fraction(is_above, spec.lookback or 1).T[windows.origins]
            upper = np.where(above > upper_tolerance, np.inf, bounds)
        return lower[..., None].astype(np.float32), upper[..., None].astype(np.float32)

    def _compute_missing_input_variance(self) -> np.ndarray:
        """Return the relative error variance that missing inputs add, by origin, target, lead."""
        panel, spec = self.windows.panel, self.windows.panel.spec
        added = np.zeros((len(self), spec.target_count, spec.horizon), np.float32)
        for target, variance in enumerate(self.preprocessor.missing_input_variances):
            columns = [spec.columns.index(spec.variables[i].column) for i in variance.variables]
            fractions = panel.missing_fractions[np.ix_(columns, self.windows.origins)].T
            rows = np.flatnonzero(fractions.any(1))
            fractions = fractions[rows].astype(np.float32)
            by_lead = ((fractions @ variance.covariances) * fractions).sum(2).clip(0)
            weights = [
                np.interp(np.arange(spec.horizon), variance.leads, unit_vector)
                for unit_vector in np.eye(len(variance.leads))
            ]
            added[rows, target] = by_lead.T @ np.array(weights, np.float32)
        return added

    def _get_latest_values(self, index: RowIndex = slice(None)) -> np.ndarray:
        panel, origins = self.windows.panel, self.windows.origins[index]
        latest = self.windows.get_target_channels("latest", origins)
        # If the value at the origin is an outlier and `fill` is 0, there is no cleaned value.
        observed = panel.forward_filled_targets.T[origins, self.windows.target_slice, None]
        return np.nan_to_num(np.where(np.isnan(latest), observed, latest))

    def _split_leads(self, values: np.ndarray) -> np.ndarray:
        spec = self.windows.panel.spec
        return values.reshape(len(self), spec.target_count, spec.horizon)


def flatten_leads(values: np.ndarray) -> np.ndarray:
    """Reshape an array by origin, target and lead to one by origin and output."""
    origin_count, target_count, lead_count = values.shape
    return values.reshape(origin_count, target_count * lead_count)
