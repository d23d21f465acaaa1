"""Scores of a predictive distribution: pinball loss, CRPS, Brier score and reliability."""

from collections.abc import Sequence

import numpy as np

from skerry.config.distribution import format_decimal
from skerry.evaluation.distribution import PredictiveDistribution
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays

RELIABILITY_BIN_COUNT = 10
_DECILES = tuple((np.arange(1, 10) / 10).tolist())
# The CRPS is twice the integral of the pinball loss. The upper tail matters most for rain.
_CRPS_PROBABILITIES = (0.01, 0.04, *_DECILES, 0.95, 0.975, 0.99, 0.997)
_CRPS_NODES = np.array([0, *_CRPS_PROBABILITIES, 1])
_CRPS_WEIGHTS = dict(
    zip(_CRPS_PROBABILITIES, (_CRPS_NODES[2:] - _CRPS_NODES[:-2]).tolist(), strict=True)
)


class ReliabilityCounts(Record, id="evaluation.reliability_counts"):
    """Sums by target, exceedance threshold and equal-width bin of the predicted probability."""

    case_counts: np.ndarray
    probability_sums: np.ndarray
    event_counts: np.ndarray


def compute_quantile_losses(
    distribution: PredictiveDistribution, observed: np.ndarray, quantiles: Sequence[float]
) -> Arrays:
    """Return each cell's CRPS, and its mean pinball loss over `quantiles` or else the deciles."""
    observed = distribution.unwrap_directions(observed).astype(distribution.centers.dtype)
    pinball, crps = np.zeros_like(observed), np.zeros_like(observed)
    quantiles = quantiles or _DECILES
    for probability in sorted({*quantiles, *_CRPS_WEIGHTS}):
        errors = observed - distribution.compute_quantile(probability)
        losses = np.maximum(probability * errors, (probability - 1) * errors)
        if probability in quantiles:
            pinball += losses
        if probability in _CRPS_WEIGHTS:
            crps += _CRPS_WEIGHTS[probability] * losses
    return {"pinball": pinball / len(quantiles), "crps": crps}


def compute_events(observed: np.ndarray, threshold: float) -> np.ndarray:
    """Return 1 where `observed` is above `threshold`, 0 where it is not, and NaN where missing."""
    # Rounding the threshold like the values keeps a float32 0.1 from exceeding 0.1.
    with np.errstate(over="ignore"):
        is_above = observed > observed.dtype.type(threshold)
    return np.where(np.isnan(observed), observed, is_above)


def count_reliability(probabilities: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the fields of `ReliabilityCounts` by bin, stacked along the first axis."""
    is_scored = ~np.isnan(probabilities + events)
    probabilities, events = probabilities[is_scored], events[is_scored]
    bins = np.minimum(probabilities * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(int)
    return np.stack(
        [
            np.bincount(bins, weights, RELIABILITY_BIN_COUNT)
            for weights in (None, probabilities, events)
        ]
    )


def format_brier_metric(threshold: float, *, is_climatology: bool = False) -> str:
    return f"{'climatology_' * is_climatology}brier_above_{format_decimal(threshold)}"
