"""Normalizing each window by its own size, so that sites of any size can share a model.

A size comes from the lookback alone, so an unseen site needs nothing but its history. Outputs are
only divided by a factor that is known at the origin. A least-squares fit therefore still estimates
the mean in the data's units, with no back-transformation bias.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skerry.datasets.examples import CALENDAR_SOURCE, RowIndex
from skerry.tasks.forecast.feature_spec import ZERO_CHANNEL, FeatureSpec
from skerry.tasks.forecast.records import Normalization
from skerry.tasks.forecast.windows import ForecastWindows

# After a dry spell, one event would otherwise dominate the loss.
_MAX_DELTA_IN_SIZES = 30
_MIN_RELATIVE_SIZE = 1e-9
# A larger site also varies more. A warmer season or a higher datum does not.
_MIN_SPREAD_ELASTICITY = 0.7


class _TargetScale(NamedTuple):
    """Arrays by origin."""

    size: np.ndarray
    """In the data's units. NaN for a window that has no size, such as one of zeros."""
    factor: np.ndarray
    """What the outputs are divided by."""


@dataclass(frozen=True, eq=False)
class NormalizedWindows:
    windows: ForecastWindows
    normalization: Normalization | None
    """None leaves the values in the data's units."""

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return values by input and origin, with NaN where missing."""
        inputs = self.windows.get_inputs(index)
        self.normalize_inputs(inputs, self.windows.input_indices, index)
        return inputs

    def normalize_inputs(self, inputs: np.ndarray, indices: np.ndarray, index: RowIndex) -> None:
        """Normalize `inputs` in place. Its rows are the `indices` of `FeatureSpec.inputs`."""
        if not self._input_divisors:
            return
        assert self.normalization
        features, transforms = self.windows.panel.spec.inputs, self.normalization.transforms
        rows_by_variable: dict[int, list[tuple[np.ndarray, int]]] = {}
        for row, input_index in zip(inputs, indices.tolist(), strict=True):
            source, _, value = features[input_index]
            if source != CALENDAR_SOURCE and value.channel.variable in self._input_divisors:
                rows_by_variable.setdefault(value.channel.variable, []).append((row, input_index))
        for variable, rows in rows_by_variable.items():
            multiplier = 1 / self._input_divisors[variable][index]
            transform = transforms[variable] if variable < len(transforms) else "none"
            if transform == "none":
                for row, _ in rows:
                    row *= multiplier
                continue
            size = self._scales[variable].size[index]
            latest = self.windows.get_channel("latest", variable)[index]
            # With the 2, a small difference of square roots equals the output that it implies.
            latest_root, root_multiplier = np.sqrt(abs(latest)), 2 * multiplier * np.sqrt(size)
            for row, input_index in rows:
                value = features[input_index].value
                if value.is_level and transform != "sqrt":
                    row[:] = np.log(size / self.site_ratios[index, variable])
                elif value.baseline is ZERO_CHANNEL or transform == "spread":
                    row *= multiplier
                else:  # A difference from the latest value becomes a difference of square roots.
                    row += latest
                    np.sqrt(np.abs(row, out=row), out=row)
                    row -= latest_root
                    row *= root_multiplier

    def compute_outputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return the normalized changes from the latest value, by origin, target and lead."""
        targets = self.windows.target_slice
        return self.normalize_deltas(self.windows.compute_target_deltas(index), targets, index)

    def normalize_deltas(self, deltas: np.ndarray, targets: slice, index: RowIndex) -> np.ndarray:
        """Return `deltas`, which are by origin, one of `targets` and lead, as outputs."""
        if not self._scales:
            return deltas
        limits = self._max_deltas[index, targets, None]
        return deltas.clip(-limits, limits) / self.factors[index, targets, None]

    @cached_property
    def factors(self) -> np.ndarray:
        """By origin and target, the change in the data's units per unit of normalized output."""
        factors = np.ones_like(self.site_ratios)
        for target, scale in self._scales.items():
            factors[:, target] = scale.factor
        return factors

    @cached_property
    def site_ratios(self) -> np.ndarray:
        """By origin and target, the size over training's typical size, or 1 within its range.

        It is 1 in the training and validation splits, which define that range.
        """
        windows, normalization = self.windows, self.normalization
        ratios = np.ones((len(windows), windows.panel.spec.target_count), np.float32)
        if normalization is None or windows.stop_ticks is not None:
            return ratios
        for target, max_log_ratio in enumerate(normalization.max_log_ratios):
            typical = normalization.typical_log_sizes[:, target, None]
            magnitude, spread = compute_log_sizes(windows, target) - typical
            is_resized = abs(magnitude) > max_log_ratio
            is_resized &= spread * magnitude > _MIN_SPREAD_ELASTICITY * magnitude**2
            if is_resized.any():  # The first values after a gap do not show a site's size.
                is_resized &= windows.panel.missing_fractions[target, windows.origins] < 0.75
            ratios[is_resized, target] = np.exp(magnitude[is_resized])
        return ratios

    @cached_property
    def _scales(self) -> dict[int, _TargetScale]:
        """By target, for those that are not left in the data's units."""
        scales, windows, normalization = {}, self.windows, self.normalization
        if normalization is None:
            return {}
        lookback = windows.panel.spec.lookback
        for target, transform in enumerate(normalization.transforms):
            ratio = self.site_ratios[:, target]
            if transform == "none":
                if (ratio != 1).any():
                    size = np.exp(compute_log_sizes(windows, target)[0])
                    scales[target] = _TargetScale(np.where(ratio == 1, np.inf, size), ratio)
                continue
            mean = abs(windows.get_channel("mean", target, lookback))
            if transform == "spread":  # The second term exceeds the rounding error of the first.
                size = windows.get_channel("std", target, lookback) + 1e-6 * mean
            else:
                size = (mean + abs(windows.get_channel("latest", target))) / 2
            min_size = _MIN_RELATIVE_SIZE * np.exp(normalization.typical_log_sizes[0, target])
            factor = np.fmax(size, min_size)
            factor = np.sqrt(factor * ratio) if transform == "sqrt" else factor
            scales[target] = _TargetScale(np.where(size > min_size, size, np.nan), factor)
        return scales

    @cached_property
    def _max_deltas(self) -> np.ndarray:
        limits = np.full_like(self.factors, np.inf)
        for target, scale in self._scales.items():
            limits[:, target] = _MAX_DELTA_IN_SIZES * np.fmax(scale.size, 0)
        return limits

    @cached_property
    def _input_divisors(self) -> dict[int, np.ndarray]:
        """By variable, for those whose inputs change, the divisor at each origin."""
        divisors = {
            target: np.where(np.isnan(scale.size), np.nan, scale.factor)
            for target, scale in self._scales.items()
        }
        if not divisors:
            return {}
        assert self.normalization
        spec, ratios = self.windows.panel.spec, self.site_ratios
        log_ratios = np.log(ratios[np.arange(len(ratios)), abs(np.log(ratios)).argmax(1)])
        for variable in range(spec.target_count, len(spec.variables)):
            if (target := int(self.normalization.scale_sources[variable])) in divisors:
                divisors[variable] = divisors[target]
            elif log_ratios.any() and not spec.variables[variable].component:
                # A covariate such as the upstream flow changes size with the site.
                own = compute_log_sizes(self.windows, variable)[0]
                own -= self.normalization.typical_log_sizes[0, variable]
                if (is_resized := 2 * abs(own - log_ratios) < abs(log_ratios)).any():
                    divisors[variable] = np.exp(is_resized * log_ratios)
        return divisors


def compute_log_sizes(windows: ForecastWindows, variable: int) -> np.ndarray:
    """Return the logarithms of each lookback's root mean square and standard deviation.

    A covariate has no standard deviation, so its mean stands for the first. A size of 0 gives NaN.
    """
    spec = windows.panel.spec
    mean = windows.get_channel("mean", variable, spec.lookback)
    is_target = variable < spec.target_count
    std = windows.get_channel("std", variable, spec.lookback) if is_target else 0 * mean
    sizes = np.stack([np.hypot(mean, std), std])
    return np.log(sizes, out=np.full_like(sizes, np.nan), where=sizes > 0)


def compute_typical_factors(normalization: Normalization) -> np.ndarray:
    """Return, by target, about the median of `NormalizedWindows.factors` in training."""
    exponents = {"none": (0, 0), "sqrt": (0.5, 0), "ratio": (1, 0), "spread": (0, 1)}
    weights = np.array([exponents[name] for name in normalization.transforms]).T
    log_sizes = np.nan_to_num(normalization.typical_log_sizes[:, : weights.shape[1]])
    return np.exp((weights * log_sizes).sum(0))


def find_transformed_variables(normalization: Normalization) -> np.ndarray:
    """Return, by variable, whether its inputs are no longer in the data's units."""
    is_transformed = np.array([*(name != "none" for name in normalization.transforms), False])
    return is_transformed[normalization.scale_sources]


def get_input_variables(spec: FeatureSpec) -> np.ndarray:
    """Return the variable of each of `spec.inputs`, or -1 for a calendar input."""
    return np.array(
        [
            -1 if source == CALENDAR_SOURCE else value.channel.variable
            for source, _, value in spec.inputs
        ]
    )
