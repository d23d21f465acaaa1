"""The predictive distribution of every cell of a prediction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.config.distribution import DistributionSettings
from skerry.datasets.directions import normalize_directions, wrap_errors
from skerry.storage.serialization import Arrays

INTERVAL_LEVELS = (80, 95)
INTERVAL_PROBABILITIES = {"lower_80": 0.1, "upper_80": 0.9, "lower_95": 0.025, "upper_95": 0.975}
_MIN_PROBABILITY = 1e-12
_MAX_LOGIT = 50


@dataclass(frozen=True, eq=False)
class PredictiveDistribution:
    """A cell's value is one of its bounds, or `center + scale * error` clipped to them.

    The first five arrays are shaped like a prediction. Cells share the rows of the two tables.
    """

    centers: np.ndarray
    scales: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    row_indices: np.ndarray
    error_quantiles: np.ndarray
    """By row and each of `probabilities`. A row of NaN is unknown."""
    bound_probabilities: np.ndarray
    """By row, the point masses at the lower and at the upper bound."""
    probabilities: np.ndarray
    """Quantiles are linear in the logit between these, and beyond the first and the last."""
    direction_mask: np.ndarray | None = None

    def compute_intervals(self) -> Arrays:
        return self._compute_quantile_columns(INTERVAL_PROBABILITIES)

    def compute_requested_columns(self, settings: DistributionSettings) -> Arrays:
        return self._compute_quantile_columns(settings.quantile_columns) | {
            name: self.compute_exceedance(threshold)
            for name, threshold in settings.exceedance_columns.items()
        }

    def compute_quantile(self, probability: float) -> np.ndarray:
        """Return each cell's quantile. A direction's is within 180 of its center, so may be < 0."""
        return self._scale_errors(self._compute_error_quantiles([probability])[0])

    def compute_exceedance(self, threshold: float) -> np.ndarray:
        """Return the probability of a value above `threshold`. It is NaN for a direction."""
        rows, logits = self.row_indices, self._logits
        with np.errstate(all="ignore"):
            errors = (threshold - self.centers.astype(np.float64)) / self.scales
            segments = np.zeros(rows.shape, np.intp)
            for quantiles in self.error_quantiles.T[1:-1]:
                segments += quantiles.take(rows) <= errors
            start, stop = (self.error_quantiles[rows, segments + offset] for offset in (0, 1))
            # A quantile function that is constant at `threshold` gives 0 / 0: no value is above.
            fractions = np.nan_to_num((errors - start) / (stop - start), nan=np.inf)
            logit = logits[segments] + fractions * np.diff(logits)[segments]
        interior_survival = 1 / (1 + np.exp(logit.clip(-_MAX_LOGIT, _MAX_LOGIT)))
        at_lower, at_upper = (values.take(rows) for values in self.bound_probabilities.T)
        exceedance = at_upper + (1 - at_lower - at_upper) * interior_survival
        exceedance[np.float64(threshold) < self.lower] = 1
        exceedance[np.float64(threshold) >= self.upper] = 0
        exceedance[np.isnan(start + self.centers)] = np.nan
        if self.direction_mask is not None:
            exceedance[:, self.direction_mask] = np.nan
        return exceedance.clip(0, 1).astype(self.centers.dtype)

    def compute_interval_mass(self, level: int) -> np.ndarray:
        """Return the probability inside an interval, which a point mass at its end increases."""
        tail, (at_lower, at_upper) = 0.5 - level / 200, self.bound_probabilities.T
        below = np.where(at_lower >= tail, 0, tail)
        above = np.where(at_upper >= tail, 0, tail)
        masses = 1 - np.minimum(below, 1 - at_upper) - np.minimum(above, 1 - at_lower)
        masses[np.isnan(self.error_quantiles[:, 0])] = np.nan
        return masses.astype(self.centers.dtype).take(self.row_indices)

    def unwrap_directions(self, observed: np.ndarray) -> np.ndarray:
        """Return `observed` with each direction on the same turn as `compute_quantile`."""
        if self.direction_mask is None:
            return observed
        return self.centers + wrap_errors(observed - self.centers, self.direction_mask)

    @cached_property
    def _logits(self) -> np.ndarray:
        return _compute_logits(self.probabilities)

    def _compute_quantile_columns(self, probabilities: dict[str, float]) -> Arrays:
        if not probabilities:
            return {}
        by_column = self._compute_error_quantiles(list(probabilities.values()))
        return {
            name: normalize_directions(self._scale_errors(errors), self.direction_mask)
            for name, errors in zip(probabilities, by_column, strict=True)
        }

    def _compute_error_quantiles(self, probabilities: list[float]) -> np.ndarray:
        """Return errors by probability and row, which are infinite within a point mass."""
        at_lower, at_upper = self.bound_probabilities.T
        interior_mass = np.maximum(1 - at_lower - at_upper, _MIN_PROBABILITY)
        interior = (np.array(probabilities)[:, None] - at_lower) / interior_mass
        logits, knots = _compute_logits(interior), self._logits
        segments, rows = knots[1:-1].searchsorted(logits, "right"), np.arange(len(at_lower))
        start, stop = self.error_quantiles[rows, segments], self.error_quantiles[rows, segments + 1]
        fractions = (logits - knots[segments]) / (knots[segments + 1] - knots[segments])
        errors = start + fractions * (stop - start)
        errors[interior <= 0] = -np.inf
        errors[interior > 1] = np.inf
        return errors.astype(self.centers.dtype)

    def _scale_errors(self, errors: np.ndarray) -> np.ndarray:
        values = errors.take(self.row_indices)
        values *= self.scales
        values += self.centers
        np.maximum(values, self.lower, out=values)
        return np.minimum(values, self.upper, out=values)


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))
