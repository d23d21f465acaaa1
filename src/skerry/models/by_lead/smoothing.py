"""Smoothing a forecast over its leads, which hedges against an NWP's errors in timing."""

import numpy as np

_MAX_WEIGHT = 0.7


def compute_neighbor_differences(outputs: np.ndarray, lead_count: int) -> np.ndarray:
    """Return by origin, target and lead the mean of the two adjacent leads minus the output.

    It is 0 at the first lead, which follows the latest observation, and at the last.
    """
    by_lead = outputs.reshape(len(outputs), outputs.shape[1] // lead_count, lead_count)
    differences = np.zeros_like(by_lead)
    differences[..., 1:-1] = np.diff(by_lead, 2) / 2
    return differences


def compute_smoothing_sums(outputs: np.ndarray, targets: np.ndarray, lead_count: int) -> np.ndarray:
    """Return by target the normal equation of the errors on the neighbor differences."""
    differences = compute_neighbor_differences(outputs, lead_count).astype(np.float64)
    errors = (targets - outputs).reshape(differences.shape)
    return np.nansum([differences * errors, differences**2 + 0 * errors], (1, 3))


def solve_smoothing_weights(sums: np.ndarray) -> np.ndarray:
    return (sums[0] / sums[1].clip(1e-12)).clip(0, _MAX_WEIGHT).astype(np.float32)


def smooth_outputs(outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`weights` is by target."""
    differences = compute_neighbor_differences(outputs, outputs.shape[1] // len(weights))
    return outputs + (weights[:, None] * differences).reshape(outputs.shape)
