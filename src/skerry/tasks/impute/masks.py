"""Which cells are masked for training and scoring.

A mask depends only on a cell's site, column and time, so that every model, seed, setting and
back end gets the same gaps.
"""

import hashlib

import numpy as np

from skerry.tasks.impute.feature_spec import ImputationSpec


def generate_mask(
    spec: ImputationSpec, site: str, ticks: np.ndarray, mask_index: int | None
) -> np.ndarray:
    """Return a mask by step and column: the test's if `mask_index` is None, else a training mask.

    Even indices give the test's distribution of gaps, and odd ones that of real stations.
    """
    key = f"{'test' if mask_index is None else mask_index}\0{site}"
    if mask_index and mask_index % 2 and spec.has_outages:
        return _generate_realistic_mask(key, spec.columns, ticks, spec.max_gap_length)
    mask = _generate_point_mask(key, spec.columns, ticks, spec.job.hide or 0)
    if spec.max_outage_length:
        mask |= _generate_outage_mask(key, ticks, spec.max_outage_length, 2)[:, None]
    return mask


def _generate_realistic_mask(
    key: str, columns: list[str], ticks: np.ndarray, max_length: int
) -> np.ndarray:
    mask = _generate_point_mask(key, columns, ticks, 0.04)
    for length, spacing in ((max_length, 4), (max(1, max_length // 8), 8), (1, 30)):
        mask |= _generate_outage_mask(f"{key}\0{spacing}", ticks, length, spacing)[:, None]
    # Add outages that affect only some of the columns.
    periods, _ = _assign_periods(key, ticks, 2 * max_length)
    is_affected = _generate_point_mask(f"{key}\0failed", columns, periods, 0.3)
    return mask | is_affected & _generate_outage_mask(key, ticks, max_length, 2)[:, None]


def _generate_point_mask(
    key: str, columns: list[str], ticks: np.ndarray, probability: float
) -> np.ndarray:
    masks = [_hash_to_uniform(f"{key}\0{column}", ticks) < probability for column in columns]
    return np.stack(masks, 1)


def _generate_outage_mask(key: str, ticks: np.ndarray, max_length: int, spacing: int) -> np.ndarray:
    """Mask one outage per `spacing * max_length` steps, with a uniformly distributed length."""
    period_length = spacing * max_length
    periods, offsets = _assign_periods(key, ticks, period_length)
    length = 1 + (_hash_to_uniform(f"{key}\0\0length", periods) * max_length).astype(int)
    start = (_hash_to_uniform(f"{key}\0\0start", periods) * (period_length - length)).astype(int)
    return (offsets >= start) & (offsets < start + length)


def _assign_periods(
    key: str, ticks: np.ndarray, period_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each tick's period and its offset in it. The periods' phase depends on `key`."""
    return np.divmod(ticks + _hash_key(key) % period_length, period_length)


def _hash_key(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8])


def _hash_to_uniform(key: str, counters: np.ndarray) -> np.ndarray:
    """Hash `counters` to [0, 1) with SplitMix64, independently of where a series starts."""
    z = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(_hash_key(key))
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((z ^ z >> np.uint64(31)) >> np.uint64(11)) / 2.0**53
