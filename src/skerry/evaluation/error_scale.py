"""How the size of a model's errors depends on its prediction and on missing inputs."""

from collections.abc import Callable

import numpy as np

from skerry.datasets.directions import wrap_errors
from skerry.datasets.examples import Examples
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays

_MASKED_SAMPLE_SIZE = 64
_MIN_RELATIVE_SCALE = 0.05
_PRIOR_ROW_COUNT = 20
"""The fit starts from this many rows' worth of a constant scale."""
_MEAN_ABSOLUTE_NORMAL = np.sqrt(2 / np.pi)


class ErrorScaleModel(Record, id="evaluation.error_scale_model"):
    coefficients: np.ndarray
    """By output, non-negative weights of `Examples.get_error_scale_features`."""
    missing_input_variances: np.ndarray
    """By input column and output, the squared error that the column's absence adds."""

    def predict(self, examples: Examples, predicted: np.ndarray) -> np.ndarray:
        """Return the standard deviation of each prediction's error, in the data's units."""
        features = examples.get_error_scale_features(predicted)
        assert features is not None
        stds = np.einsum("rok,ok->ro", features, self.coefficients) / _MEAN_ABSOLUTE_NORMAL
        return np.sqrt(stds**2 + examples.get_missing_input_mask() @ self.missing_input_variances)


def compute_error_scale_moments(examples: Examples, predicted: np.ndarray) -> Arrays:
    """Return the normal equations of the absolute errors, or nothing if the task has its own."""
    if (features := examples.get_error_scale_features(predicted)) is None:
        return {}
    errors = abs(examples.compute_errors(predicted))
    features = features * ~np.isnan(errors)[..., None]
    return {
        "gram": np.einsum("roj,rok->ojk", features, features),
        "moments": np.einsum("roj,ro->oj", features, np.nan_to_num(errors)),
    }


def compute_masking_moments(
    examples: Examples, predict: Callable[[Examples], np.ndarray]
) -> Arrays:
    """Return the summed squared change in a sample's predictions when each input is removed."""
    indices = np.arange(len(examples))[:: len(examples) // _MASKED_SAMPLE_SIZE + 1]
    column_count = examples.get_missing_input_mask().shape[1]
    predicted = predict(examples.mask_each_input(indices))
    by_column = predicted.reshape(1 + column_count, len(indices), predicted.shape[1])
    changes = wrap_errors(by_column[1:] - by_column[0], examples.get_direction_mask())
    return {"changes": (changes**2).sum(1), "rows": np.array(len(indices))}


def fit_scale_coefficients(totals: Arrays) -> np.ndarray:
    """Return `ErrorScaleModel.coefficients` from summed `compute_error_scale_moments`."""
    from scipy.optimize import nnls

    coefficients = np.zeros(totals["moments"].shape)
    for output, gram, moments in zip(coefficients, totals["gram"], totals["moments"], strict=True):
        # The first feature is 1.
        row_count = max(gram[0, 0], 1)
        mean_error = moments[0] / row_count
        moments = moments + _PRIOR_ROW_COUNT / row_count * mean_error * gram[0]
        gram = gram * (1 + _PRIOR_ROW_COUNT / row_count) + 1e-6 * row_count * np.eye(len(gram))
        factor = np.linalg.cholesky(gram)
        output[:] = nnls(factor.T, np.linalg.solve(factor, moments))[0]
        output[0] = max(output[0], _MIN_RELATIVE_SCALE * mean_error)
    return coefficients
