"""Numerical routines that ridge and logistic regression share."""

from collections.abc import Callable

import numpy as np

from skerry.datasets.examples import Examples

_DEFAULT_TOLERANCE, _MAX_ITERATIONS = 1e-4, 40


def append_intercept_column(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.ones((len(x), 1), np.float32)])


def apply_linear_weights(weights: np.ndarray, examples: Examples) -> np.ndarray:
    """Return the float32 outputs for `examples`. The last row of `weights` is the intercept."""
    outputs = np.empty((len(examples), weights.shape[1]), np.float32)
    for batch in examples.iterate_batches():
        outputs[batch] = examples.get_inputs(batch) @ weights[:-1] + weights[-1]
    return outputs


def solve_conjugate_gradient(
    multiply: Callable[[np.ndarray], np.ndarray],
    precondition: Callable[[np.ndarray], np.ndarray],
    right_side: np.ndarray,
    solution: np.ndarray,
    tolerance: float = _DEFAULT_TOLERANCE,
) -> np.ndarray:
    """Solve `multiply(x) = right_side`, starting at `solution`. Each column has its own matrix."""
    threshold = tolerance**2 * (right_side * precondition(right_side)).sum(0)
    residual, direction = right_side - multiply(solution), 0 * solution
    previous_squared_norm = np.full(right_side.shape[1], np.inf)
    for _ in range(_MAX_ITERATIONS):
        descent = precondition(residual)
        squared_norm = (residual * descent).sum(0)
        if not (is_active := squared_norm > threshold).any():
            break
        direction = is_active * (descent + squared_norm / previous_squared_norm * direction)
        product = multiply(direction)
        curvature = (direction * product).sum(0)
        step_size = squared_norm / np.where(curvature > 0, curvature, np.inf)
        solution, residual = solution + step_size * direction, residual - step_size * product
        previous_squared_norm = np.where(is_active, squared_norm, np.inf)
    return solution
