"""Fitting each column's bins from summed counts, and assigning values to them."""

import numpy as np

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import Feature
from skerry.federation import Federation, OwnerContext, step
from skerry.federation.quantiles import decode_float_keys
from skerry.models.trees import kernels
from skerry.models.trees.records import Bins
from skerry.storage.serialization import Arrays

MAX_BIN_COUNT = 255
"""Per column, excluding bin 0 for missing values."""
_BRANCHING_FACTOR = 16
_MAX_UNDIVIDED_VALUE_COUNT = 4
"""An interval with this few values is not subdivided, so no single value is disclosed."""
_MAX_FLOAT32 = np.finfo(np.float32).max


def fit_bins(
    federation: Federation,
    examples: ExamplesRef,
    features: tuple[Feature, ...],
    row_count: int,
    max_bin_count: int,
) -> Bins:
    """Return quantile bins for numeric `features`, and a bin for each most frequent category."""
    numeric_limit = max(row_count / (2 * max_bin_count), _MAX_UNDIVIDED_VALUE_COUNT)
    count_limits = np.array([1 if feature.categories else numeric_limit for feature in features])
    columns, lows, highs, counts = _build_adaptive_histogram(
        federation, examples, count_limits, features
    )
    edges = np.full((len(features), 1 << (max_bin_count - 1).bit_length()), np.nan, np.float32)
    bin_counts, categories = np.empty(len(features), np.int64), {}
    for column, feature in enumerate(features):
        in_column = columns == column
        if feature.categories:
            most_frequent = np.argsort(-counts[in_column], kind="stable")[:MAX_BIN_COUNT]
            codes = np.ceil(lows[in_column][most_frequent])
            categories[str(column)] = np.sort(codes).astype(np.int64)
            bin_counts[column] = len(most_frequent) + 1
        else:
            boundaries = _find_quantile_boundaries(counts[in_column], max_bin_count)
            below, above = highs[in_column][boundaries], lows[in_column][boundaries + 1]
            edges[column, : len(boundaries)] = (below.astype(np.float64) + above) / 2
            bin_counts[column] = len(boundaries) + 2
    return Bins(bin_counts=bin_counts, edges=edges, categories=categories)


def encode_bins(raw_inputs: np.ndarray, bins: Bins) -> np.ndarray:
    """Return the bin of each value of `raw_inputs`. A category without a bin counts as missing."""
    raw_inputs = np.require(raw_inputs, np.float32, ["C", "W"])
    if raw_inputs.shape[1] != len(bins.edges):
        raise ValueError(f"these trees take {len(bins.edges)} columns, not {raw_inputs.shape[1]}")
    codes = np.empty(raw_inputs.shape, np.uint8)
    kernels.assign_bins(raw_inputs, bins.edges, codes)
    for column, categories in bins.categories.items():
        values = raw_inputs[:, int(column)]
        codes[:, int(column)] = np.where(
            np.isin(values, categories), np.searchsorted(categories, values) + 1, 0
        )
    return codes


def _build_adaptive_histogram(
    federation: Federation,
    examples: ExamplesRef,
    count_limits: np.ndarray,
    features: tuple[Feature, ...],
) -> tuple[np.ndarray, ...]:
    """Return the column, edges and count of each non-empty interval [low, high), in order.

    The range of all floats is subdivided recursively wherever a count exceeds its column's limit.
    """
    is_categorical = np.array([feature.categories > 0 for feature in features])
    columns, start_keys = np.arange(len(features)), np.full(len(features), -(2**31))
    width, intervals = 2**32, []
    while len(columns):
        width //= _BRANCHING_FACTOR
        keys = start_keys[:, None] + width * np.arange(_BRANCHING_FACTOR + 1)
        edges = decode_float_keys(keys, np.float32)
        column_offsets = np.searchsorted(columns, np.arange(len(features) + 1))
        args = {"examples": examples, "edges": edges, "column_offsets": column_offsets}
        counts = federation.sum(count_values_per_interval, args)["counts"]
        columns = np.repeat(columns, _BRANCHING_FACTOR)
        lows, highs = edges[:, :-1].ravel(), edges[:, 1:].ravel()
        spans_categories = np.ceil(highs) > np.ceil(lows) + 1
        is_coarse = np.where(
            is_categorical[columns], spans_categories, counts > count_limits[columns]
        )
        subdivide = is_coarse & (counts > 0) & (width > 1)
        is_final = ~subdivide & (counts > 0)
        intervals.append([values[is_final] for values in (columns, lows, highs, counts)])
        columns, start_keys = columns[subdivide], keys[:, :-1].ravel()[subdivide]
    columns, lows, highs, counts = map(np.concatenate, zip(*intervals, strict=True))
    order = np.lexsort([lows, columns])
    return columns[order], lows[order], highs[order], counts[order]


def _find_quantile_boundaries(counts: np.ndarray, max_bin_count: int) -> np.ndarray:
    """Return the last interval of each bin but the last. A frequent value takes only one bin."""
    if len(counts) <= max_bin_count:
        return np.arange(len(counts) - 1)
    weights = counts.astype(float)
    for _ in range(20):
        weights = np.minimum(weights, weights.sum() / max_bin_count)
    quantiles = (np.cumsum(weights) - weights / 2) / weights.sum()
    if max_bin_count > 64:  # Give more bins to the tails, where values are furthest apart.
        quantiles = (quantiles + np.arccos(1 - 2 * quantiles) / np.pi) / 2
    return np.flatnonzero(np.diff((quantiles * max_bin_count).astype(int)))


@step(id="trees.count_values_per_interval", discloses="counts of each column's values on a grid")
def count_values_per_interval(
    owner: OwnerContext, examples: ExamplesRef, edges: np.ndarray, column_offsets: np.ndarray
) -> Arrays:
    """Count values between `edges`, whose rows are grouped by column at `column_offsets`."""

    def sort_columns() -> np.ndarray:
        selected = get_examples(owner, examples)
        columns = np.empty((len(column_offsets) - 1, len(selected)), np.float32)
        for batch in selected.iterate_batches():
            raw_inputs = selected.get_raw_inputs(batch)
            columns[:, batch] = np.clip(raw_inputs, -_MAX_FLOAT32, _MAX_FLOAT32).T
        columns.sort()
        return columns

    # `clear_boosting_state` evicts this entry by its prefix.
    columns = owner.get_or_compute(f"trees/sorted/{examples.split}/{examples.target}", sort_columns)
    ranks = [
        values.searchsorted(edges[column_offsets[i] : column_offsets[i + 1]])
        for i, values in enumerate(columns)
    ]
    return {"counts": np.diff(np.concatenate(ranks)).ravel()}
