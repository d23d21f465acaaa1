"""Means and standard deviations, from moments that can be summed over owners."""

import numpy as np


def compute_moments(values: np.ndarray) -> np.ndarray:
    """Return the count, sum and sum of squares of each row of `values`, ignoring NaN."""
    is_missing = np.isnan(values)
    filled = values.astype(np.float64)
    np.copyto(filled, 0, where=is_missing)
    count = values.shape[1] - np.count_nonzero(is_missing, 1)
    return np.stack([count, filled.sum(1), np.einsum("ij,ij->i", filled, filled)])


def compute_mean_and_std(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, mean_square = sums[1:] / np.maximum(sums[0], 1)
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    # A smaller standard deviation is float32 rounding error.
    return mean, np.where(std > 1e-6 * abs(mean), std, 0)
