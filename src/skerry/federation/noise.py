"""Randomness for privacy. It comes from the operating system, so no seed can reproduce it."""

import os

import numpy as np
from scipy.special import ndtri


def sample_uniform(count: int) -> np.ndarray:
    """Return `count` uniform samples from the open interval (0, 1)."""
    random_bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> 12
    return (random_bits + 0.5) / 2**52


def sample_gaussian(count: int, standard_deviation: float) -> np.ndarray:
    return standard_deviation * ndtri(sample_uniform(count))
