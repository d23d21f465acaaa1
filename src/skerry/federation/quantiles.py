"""Order statistics and quantiles, computed from cumulative counts summed over owners."""

from collections.abc import Callable, Sequence

import numpy as np

CumulativeCounter = Callable[[np.ndarray], np.ndarray]
"""Maps integer edges to the number of all owners' values that are at most each edge."""


def select_order_statistics(
    count_at_most: CumulativeCounter, ranks: np.ndarray, low: int, high: int, ways: int = 64
) -> np.ndarray:
    """Return the values at the 1-based `ranks` among integers known to lie in [low, high].

    Each iteration calls `count_at_most` once, with `ways` edges per rank on a new last axis, and
    narrows the search interval by that factor.
    """
    starts, width = np.full(ranks.shape, low, np.int64), high - low + 1
    while width > 1:
        width = -(-width // ways)
        edges = starts[..., None] + width * np.arange(1, ways + 1) - 1
        starts += width * (count_at_most(edges) < ranks[..., None]).sum(-1)
    return starts


def compute_federated_quantiles(
    count_at_most: CumulativeCounter, fractions: Sequence[float], value_count: int
) -> np.ndarray:
    """Return `np.quantile` at `fractions` of `value_count` finite values.

    `count_at_most` is called eight times, with float64 edges. This discloses the one or two
    values adjacent to each quantile.
    """
    positions = np.asarray(fractions, float) * (value_count - 1)
    ranks = np.stack([np.floor(positions), np.ceil(positions)]).astype(np.int64) + 1
    max_key = int(np.finfo(np.float64).max.view(np.int64))
    keys = select_order_statistics(
        lambda edges: count_at_most(decode_float_keys(edges, np.float64)),
        ranks,
        -max_key,
        max_key,
        ways=256,
    )
    lower, upper = decode_float_keys(keys, np.float64)
    return lower + (upper - lower) * (positions % 1)


def decode_float_keys(keys: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    """Return the floats whose signed ordinals are `keys`: 0 is 0.0, and the ends are infinite."""
    infinity = np.array(np.inf, dtype)
    integer_dtype = np.dtype(f"i{infinity.itemsize}")
    magnitudes = (
        np.minimum(np.abs(keys), infinity.view(integer_dtype)).astype(integer_dtype).view(dtype)
    )
    return np.where(keys < 0, -magnitudes, magnitudes)
