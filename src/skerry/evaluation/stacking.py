"""Convex weights for several models' predictions, from their errors on validation rows.

Least squares on a few correlated rows fits noise, so the weights have a Gaussian prior, and the
errors count by their effective sample size. Every quadratic is kept as a Gram matrix, whose value
at weights `w` that sum to 1 is `w @ gram @ w`.
"""

from itertools import combinations

import numpy as np

_PRIOR_PRECISION = 20.0
"""The inverse variance of each weight around its prior."""
_SELECTION_SHARE = 0.35
"""The share of the loss that is the models' own mean loss, as in Q-aggregation. Without it, a much
worse model gets weight for offsetting a bias that only the validation period has."""
_MAX_SAMPLES_PER_BLOCK = 10
_MIN_WEIGHT = 0.05
"""A smaller weight is not worth storing and running its model."""


def compute_stacking_evidence(errors: np.ndarray, block_ids: np.ndarray) -> np.ndarray:
    """Return, by target, the Gram matrix of `errors` in units of twice the log likelihood.

    `errors` is by model, row, target and cell, with NaN where nothing was observed. Rows in
    different blocks are taken to be independent.
    """
    model_count, _, target_count, _ = errors.shape
    evidence = np.zeros((target_count, model_count, model_count))
    for target, gram in enumerate(evidence):
        target_errors = errors[:, :, target].astype(np.float64)
        cell_counts = (~np.isnan(target_errors[0])).sum(1)
        is_scored = cell_counts > 0
        target_errors = np.nan_to_num(target_errors[:, is_scored])
        products = np.einsum("mrc,nrc->mn", target_errors, target_errors)
        if not products.any():
            continue
        residuals = np.tensordot(solve_convex_weights(products), target_errors, 1)
        sample_size = _estimate_sample_size(
            target_errors - residuals, residuals, cell_counts[is_scored], block_ids[is_scored]
        )
        gram += sample_size * products / max((residuals**2).sum(), 1e-12 * products.max())
    return evidence


def fit_stacking_weights(evidence: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the most probable weights by target and model. `prior` has the same shape."""
    losses, offsets = evidence.diagonal(0, 1, 2), np.eye(prior.shape[1]) - prior[:, None]
    grams = (
        (1 - _SELECTION_SHARE) * evidence
        + _SELECTION_SHARE * (losses[:, None] + losses[..., None]) / 2
        + _PRIOR_PRECISION * offsets @ offsets.swapaxes(1, 2)
    )
    return np.stack(list(map(solve_convex_weights, grams)))


def get_sample_sizes(evidence: np.ndarray) -> np.ndarray:
    """Return the effective sample size behind each target's `evidence`, which is its least loss."""
    weights = np.stack(list(map(solve_convex_weights, evidence)))
    return np.einsum("tm,tmn,tn->t", weights, evidence, weights)


def prune_weights(weights: np.ndarray) -> np.ndarray:
    pruned = np.where(weights < _MIN_WEIGHT, 0, weights)
    return pruned / pruned.sum(-1, keepdims=True)


def solve_convex_weights(gram: np.ndarray) -> np.ndarray:
    """Return the non-negative weights that sum to 1 and minimize `weights @ gram @ weights`."""
    count = len(gram)
    gram = gram / max(gram.max(), 1e-300) + 1e-12 * np.eye(count)
    candidates = []
    for size in range(1, count + 1):
        for subset in map(list, combinations(range(count), size)):
            weights = np.zeros(count)
            weights[subset] = np.linalg.solve(gram[np.ix_(subset, subset)], np.ones(size))
            if (weights >= 0).all():
                candidates.append(weights / weights.sum())
    return min(candidates, key=lambda weights: weights @ gram @ weights)


def _estimate_sample_size(
    differences: np.ndarray, residuals: np.ndarray, cell_counts: np.ndarray, block_ids: np.ndarray
) -> float:
    """Return how many independent cells would determine the weights as precisely as these do.

    It compares the variance of the loss gradient across blocks with that of independent cells.
    """
    blocks = np.unique(block_ids, return_inverse=True)[1]
    block_count, block_fractions = blocks.max() + 1, np.bincount(blocks, cell_counts)
    block_fractions /= cell_counts.sum()
    max_size = min(_MAX_SAMPLES_PER_BLOCK * block_count, cell_counts.sum())
    gradients = np.stack([np.bincount(blocks, row) for row in (differences * residuals).sum(2)])
    deviations = gradients - gradients.sum(1, keepdims=True) * block_fractions
    scales = (differences**2).sum((1, 2)) * (residuals**2).sum()
    # A model that is the best mix by itself differs from it only by rounding.
    is_distinct = scales > 1e-6 * (residuals**2).sum() ** 2
    if block_count < 3 or not is_distinct.any():
        return float(block_count)
    variances = (deviations**2).sum(1)[is_distinct] / scales[is_distinct]
    # A variance from few blocks is often far too small, so two blocks are discounted.
    return float(min((block_count - 2) / block_count / max(variances.mean(), 1e-12), max_size))
