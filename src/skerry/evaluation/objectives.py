"""The regression losses other than squared error, with their link functions and derivatives.

A model's raw output is a margin, on the scale of `Examples.get_targets`. A level is the distance on
that scale from the data's zero to a target of 0: a table's mean, or a forecast's latest value.
"""

from typing import Literal

import numpy as np

from skerry.config import Job
from skerry.datasets.examples import Examples, RowIndex
from skerry.storage.records import Record

TWEEDIE_POWER = 1.5
MAX_LOG_MARGIN = 15.0
MIN_LEVEL = 1e-6
SQUAREPLUS_WIDTH = 0.15
"""The squareplus link's value at 0, in units of a forecast's root mean square change."""
_HUBER_FRACTION = 0.03
"""The absolute loss is quadratic within this fraction of the MAE."""
_MIN_HESSIAN_ERROR_FRACTION = 0.3
_MIN_ERROR_SCALE = 1e-6


class Objective(Record, id="evaluation.objective"):
    """Results are by row and output, with NaN where a target is unobserved."""

    loss: Literal["absolute", "poisson", "tweedie"]
    link: Literal["identity", "log", "squareplus"]
    """Squareplus is positive like log, but linear for large values, so that a forecast can still
    add a change to the latest value."""

    def get_levels(self, examples: Examples, index: RowIndex = slice(None)) -> np.ndarray:
        offsets, units = examples.get_output_scaling(index)
        return (offsets / units).astype(np.float32)

    def apply_inverse_link(self, margins: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return predictions on the scale of `Examples.get_targets`."""
        if self.link == "identity":
            return margins
        return self._compute_means(margins, levels)[0] - levels

    def compute_losses(
        self, margins: np.ndarray, targets: np.ndarray, levels: np.ndarray, error_scale: float = 0
    ) -> np.ndarray:
        """Return half the deviance, or the absolute error, smoothed if `error_scale` is an MAE."""
        if self.loss == "absolute":
            errors = abs(margins - targets)
            if not error_scale:
                return errors
            floored = np.maximum(errors, _HUBER_FRACTION * max(error_scale, _MIN_ERROR_SCALE))
            return (errors**2 / floored + floored) / 2
        means, observed = self._compute_means(margins, levels)[0], np.maximum(targets + levels, 0)
        if self.loss == "poisson":
            return means - observed + observed * np.log(np.maximum(observed / means, 1e-20))
        roots = np.sqrt(means)
        return 2 * (np.sqrt(observed) - roots) ** 2 / roots

    def compute_derivatives(
        self, margins: np.ndarray, targets: np.ndarray, levels: np.ndarray, error_scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of `compute_losses`, and positive substitutes for its hessians.

        Those are the weights of iteratively reweighted least squares, and 0 where unobserved.
        """
        if self.loss == "absolute":
            errors, scale = margins - targets, max(error_scale, _MIN_ERROR_SCALE)
            gradients = (errors / (_HUBER_FRACTION * scale)).clip(-1, 1)
            hessians = 1 / np.maximum(abs(errors), _MIN_HESSIAN_ERROR_FRACTION * scale)
        else:
            means, log_slopes = self._compute_means(margins, levels)
            factors = log_slopes if self.loss == "poisson" else log_slopes / np.sqrt(means)
            gradients = (means - np.maximum(targets + levels, 0)) * factors
            hessians = means * log_slopes * factors
        np.copyto(hessians, 0, where=np.isnan(gradients))
        return gradients, hessians

    def compute_error_weights(self, predicted: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return cell weights under which squared `errors` approximate the loss.

        Both arrays are in the data's units, by model, row and output.
        """
        sizes = abs(errors if self.loss == "absolute" else predicted).mean(0)
        mean_sizes = np.nansum(sizes, 0) / (~np.isnan(sizes)).sum(0).clip(1)
        floored = np.maximum(sizes, _HUBER_FRACTION * mean_sizes + 1e-12)
        return floored ** -(TWEEDIE_POWER if self.loss == "tweedie" else 1)

    def _compute_means(
        self, margins: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the means measured from the data's zero, and the slopes of their logarithms."""
        if self.link == "log":
            factors = np.exp(margins.clip(-MAX_LOG_MARGIN, MAX_LOG_MARGIN))
            return np.maximum(levels, MIN_LEVEL) * factors, 1.0
        values = margins + levels
        roots = np.sqrt(values**2 + 4 * SQUAREPLUS_WIDTH**2)
        # Equal to (values + roots) / 2, without its cancellation at negative values.
        return np.maximum(values, 0) + 2 * SQUAREPLUS_WIDTH**2 / (roots + abs(values)), 1 / roots


def create_objective(job: Job) -> Objective | None:
    """Return the job's objective, or None for squared error."""
    if job.loss == "squared":
        return None
    if job.loss == "absolute":
        return Objective(loss=job.loss, link="identity")
    return Objective(loss=job.loss, link="squareplus" if job.task == "forecast" else "log")
