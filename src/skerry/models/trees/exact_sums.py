"""Sums of float32 values as integers, which do not depend on the order of addition."""

import numpy as np

from skerry.models.trees import kernels

EXPONENT_COUNT = 256


def encode_exact_sum(values: np.ndarray) -> np.ndarray:
    """Return the sum of the mantissas of `values` for each float32 exponent."""
    mantissas = np.zeros(EXPONENT_COUNT, np.int64)
    bits = np.require(values, np.float32, ["C", "W"]).view(np.int32)
    kernels.accumulate_mantissas(bits, mantissas)
    return mantissas


def decode_exact_sum(mantissas: np.ndarray) -> np.ndarray:
    """Return the float64 sum, or infinity if any value was not finite."""
    return np.where(mantissas[..., -1], np.inf, np.ldexp(mantissas, np.arange(-150, 106)).sum(-1))
