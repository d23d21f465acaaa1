"""Error metrics as statistics that add up over rows, folds and owners, and a final function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Axis = int | tuple[int, ...] | None


class Metric(Protocol):
    def compute_statistics(
        self, errors: np.ndarray, weights: np.ndarray, axis: Axis = None
    ) -> np.ndarray:
        """Return sums over `axis`, stacked along a new first axis. Unscored cells weigh 0."""

    def compute_value(self, totals: np.ndarray) -> np.ndarray:
        """Return the metric from summed statistics, with NaN where nothing was scored."""


@dataclass(frozen=True)
class WeightedMean:
    """The weighted mean of `transform(errors)`, or its square root."""

    transform: Callable[[np.ndarray], np.ndarray]
    takes_root: bool = False

    def compute_statistics(
        self, errors: np.ndarray, weights: np.ndarray, axis: Axis = None
    ) -> np.ndarray:
        values = np.where(weights, self.transform(errors), 0)
        if weights.dtype != bool:
            values = values * weights
        return np.stack([values.sum(axis, np.float64), weights.sum(axis, np.float64)])

    def compute_value(self, totals: np.ndarray) -> np.ndarray:
        mean = totals[0] / np.where(totals[1] > 0, totals[1], np.nan)
        return np.sqrt(mean) if self.takes_root else mean


RMSE = WeightedMean(np.square, takes_root=True)
MSE = WeightedMean(np.square)
MAE = WeightedMean(np.abs)
MEAN = WeightedMean(np.asarray)
"""For values that are no errors, such as whether an interval covered each observation."""


def compute_metric(
    metric: Metric, errors: np.ndarray, weights: np.ndarray, axis: Axis = None
) -> np.ndarray:
    return metric.compute_value(metric.compute_statistics(errors, weights, axis))


def compute_metric_by_lead(metric: Metric, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each target's value overall and by lead. Arrays are (example, target, lead)."""
    by_lead = metric.compute_statistics(errors, weights, 0)
    return metric.compute_value(np.concatenate([by_lead.sum(-1, keepdims=True), by_lead], -1))
