"""How much larger a forecast's errors are without its NWP or its future covariates."""

from collections.abc import Callable

import numpy as np

from skerry.datasets.examples import Examples
from skerry.storage.serialization import Arrays

_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 1.1, 1e4


def compute_fallback_squares(
    examples: Examples, predicted: np.ndarray, predict: Callable[[Examples], np.ndarray]
) -> Arrays:
    """Return by output the squared errors with and without lead inputs, on cells that have them."""
    if (shares := examples.get_fallback_shares()) is None:
        return {}
    errors = np.stack(
        [
            examples.compute_errors(examples.clip_predictions(values))
            for values in (predicted, predict(examples.drop_lead_inputs()))
        ]
    )
    # The scale keeps the largest site from deciding the ratio.
    errors = errors / examples.get_error_scale()
    return {"fallback squares": np.nansum(errors**2 * (shares == 0), 1, np.float64)}


def fit_variance_ratios(totals: Arrays) -> np.ndarray | None:
    """Return `Calibration.fallback_variance_ratios` for the summed `compute_fallback_squares`."""
    if (squares := totals.get("fallback squares")) is None:
        return None
    ratios = (squares[1] / squares[0].clip(1e-30)).clip(_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)
    return np.where(squares[1] > 0, ratios, 1).astype(np.float32)
