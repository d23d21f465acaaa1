"""Truncated SVD of each matrix in a vector of weights, for fedkd."""

from collections.abc import Iterator

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.training.parameter_layout import TensorLayout


def compute_energy_threshold(settings: TrainingSettings, completed_rounds: int) -> float:
    """Return the fraction of a matrix's squared norm to keep, by default from 95% to 98%."""
    discarded = 1 - (settings.energy or 0.95)
    return 1 - discarded * (1 - 0.6 * completed_rounds / (settings.rounds or 1))


def select_ranks(layout: TensorLayout, values: np.ndarray, energy: float) -> np.ndarray:
    """Return each tensor's least rank that retains the fraction `energy` of its squared norm."""
    ranks = []
    for matrix in _iter_matrices(layout, values):
        squares = np.append(0, np.linalg.svdvals(matrix.astype(np.float64)) ** 2).cumsum()
        ranks.append(squares.searchsorted(energy * squares[-1]))
    return np.array(ranks, np.int32)


def factorize_weights(layout: TensorLayout, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Concatenate each tensor's two factors at `ranks`, or the tensor itself if it is smaller."""
    segments = [values[:0]]
    for matrix, rank in zip(_iter_matrices(layout, values), ranks.tolist(), strict=True):
        if _is_factorization_smaller(matrix, rank):
            left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
            segments += [(left[:, :rank] * singular_values[:rank]).ravel(), right[:rank].ravel()]
        else:
            segments.append(matrix.ravel())
    return np.concatenate(segments)


def reconstruct_weights(layout: TensorLayout, factors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    values = np.zeros(layout.shared, layout.initial.dtype)
    factors = factors.astype(values.dtype)
    for matrix, rank in zip(_iter_matrices(layout, values), ranks.tolist(), strict=True):
        height, width = matrix.shape
        if _is_factorization_smaller(matrix, rank):
            left, right, factors = np.split(factors, [height * rank, (height + width) * rank])
            matrix[...] = left.reshape(height, rank) @ right.reshape(rank, width)
        else:
            dense, factors = np.split(factors, [matrix.size])
            matrix[...] = dense.reshape(height, width)
    return values


def _iter_matrices(layout: TensorLayout, values: np.ndarray) -> Iterator[np.ndarray]:
    for tensor in layout.unflatten_vector(values).values():
        yield tensor.reshape(next((size for size in tensor.shape if size > 1), 1), -1)


def _is_factorization_smaller(matrix: np.ndarray, rank: int) -> bool:
    return rank * sum(matrix.shape) < matrix.size
