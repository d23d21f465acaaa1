"""Estimating a gap from whichever of a site's other columns are observed.

The columns' anomalies from their seasonal profiles are modeled as one Gaussian vector
autoregression. Its covariance is a sum over owners, and a gap's conditional means are the
solution of one banded system.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import solveh_banded

AUTOREGRESSION_ORDER = 2
MAX_Z_SCORE = 8
"""Anomalies are clipped to this, so that a fault in one column does not spread to the others."""
_MAX_PATTERN_COUNT = 400
_PADDING_STEPS = 24
_MAX_BAND_ENTRIES = 500_000

type MissingPatternGroups = list[tuple[np.ndarray, np.ndarray]]
"""For each pattern, the indices of its missing entries, and its rows with 0 at those."""


def group_by_missing_pattern(anomalies: list[np.ndarray]) -> MissingPatternGroups:
    """Flatten each window of `AUTOREGRESSION_ORDER + 1` steps to a row, and group the rows."""
    windows = [
        sliding_window_view(values, AUTOREGRESSION_ORDER + 1, 0).swapaxes(1, 2)
        for values in anomalies
        if len(values) > AUTOREGRESSION_ORDER
    ]
    if not windows:
        return []
    rows = np.concatenate([chunk.reshape(len(chunk), -1) for chunk in windows])
    rows = rows[~np.isnan(rows).all(1)]
    packed = np.packbits(np.isnan(rows), 1)
    _, pattern_indices, counts = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True, return_counts=True
    )
    groups = np.split(rows[pattern_indices.argsort(kind="stable")], counts.cumsum()[:-1])
    largest = (groups[index] for index in np.argsort(-counts, kind="stable")[:_MAX_PATTERN_COUNT])
    return [(np.flatnonzero(np.isnan(group[0])), np.nan_to_num(group)) for group in largest]


def compute_expected_products(groups: MissingPatternGroups, precision: np.ndarray) -> np.ndarray:
    """Return the expected sum of the rows' outer products under `precision`: the E-step of EM."""
    total, completed = np.zeros(precision.shape), [np.empty((0, len(precision)))]
    for missing, rows in groups:
        covariance = np.linalg.inv(precision[missing[:, None], missing])
        completed.append(rows.astype(np.float64))
        completed[-1][:, missing] = -completed[-1] @ precision[:, missing] @ covariance
        total[missing[:, None], missing] += len(rows) * covariance
    rows = np.concatenate(completed)
    return total + rows.T @ rows


def estimate_precision_matrix(products: np.ndarray, row_count: int) -> np.ndarray:
    """Return a window's inverse covariance, with a ridge that grows as `row_count` shrinks."""
    covariance = products / row_count
    ridge = (5e-4 + 0.05 * len(products) / row_count) * covariance.diagonal() + 1e-6
    return np.linalg.inv(covariance + np.diag(ridge))


def compute_precision_blocks(precision: np.ndarray) -> np.ndarray:
    """Return, by lag, the precision blocks of an infinite series whose windows have `precision`."""
    window_length = AUTOREGRESSION_ORDER + 1
    variable_count = len(precision) // window_length
    last_step = precision[-variable_count:]
    conditional = last_step.T @ np.linalg.solve(last_step[:, -variable_count:], last_step)
    blocks = conditional.reshape(2 * (window_length, variable_count))
    return np.stack([np.trace(blocks, lag, 0, 2) for lag in range(window_length)])


def compute_conditional_means(
    anomalies: np.ndarray, precision_blocks: np.ndarray, query_steps: np.ndarray
) -> np.ndarray:
    """Return each variable's mean at `query_steps`, conditional on all observed `anomalies`."""
    # The solver assumes 0 beyond a chunk's ends, so each chunk is padded with missing steps.
    padded = np.pad(anomalies, ((_PADDING_STEPS, _PADDING_STEPS), (0, 0)), constant_values=np.nan)
    chunk_size = max(4 * _PADDING_STEPS, _MAX_BAND_ENTRIES // anomalies.shape[1] ** 2)
    means = [np.empty((0, anomalies.shape[1]))]
    for steps in split_into_chunks(query_steps, chunk_size):
        chunk = padded[steps[0] : steps[-1] + 2 * _PADDING_STEPS + 1]
        solved = _solve_missing_values(chunk, precision_blocks)
        means.append(solved[steps - steps[0] + _PADDING_STEPS])
    return np.concatenate(means, dtype=np.float32)


def split_into_chunks(steps: np.ndarray, size: int) -> list[np.ndarray]:
    """Split ascending `steps` into chunks that each span at most `size` steps."""
    if not len(steps):
        return []
    return np.split(steps, np.flatnonzero(np.diff((steps - steps[0]) // size)) + 1)


def _solve_missing_values(anomalies: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    variable_count, missing = anomalies.shape[1], np.flatnonzero(np.isnan(anomalies))
    values = np.ascontiguousarray(np.nan_to_num(anomalies), np.float64)
    gradient = values @ blocks[0]
    for lag in range(1, AUTOREGRESSION_ORDER + 1):
        gradient[:-lag] += values[lag:] @ blocks[lag].T
        gradient[lag:] += values[:-lag] @ blocks[lag]
    window_size = (AUTOREGRESSION_ORDER + 1) * variable_count
    coefficients = np.hstack([*blocks, np.zeros((variable_count, 1))])
    variables = missing % variable_count
    step_starts = missing - variables
    bandwidth = (missing.searchsorted(step_starts + window_size) - np.arange(len(missing))).max()
    padding = np.full(bandwidth - 1, values.size + window_size)
    neighbors = sliding_window_view(np.append(missing, padding), bandwidth)
    offsets = np.minimum(neighbors - step_starts[:, None], window_size)
    band = coefficients.take(offsets + (variables * (window_size + 1))[:, None])
    values.flat[missing] = solveh_banded(
        band.T, -gradient.flat[missing], overwrite_ab=True, lower=True, check_finite=False
    )
    return values
