"""Finding frequent categories and classes from counts in hashed buckets.

Only totals are disclosed, so nobody learns which owner has which label. A bucket is a hash prefix.
Buckets with enough rows are subdivided level by level, until each is a complete hash.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b

import numpy as np
import polars as pl

_HASH_BITS = 48
"""A hash is exact as a float64, so a categorical column is stored like a numeric one."""
_BITS_PER_LEVEL = 6
_BRANCHING_FACTOR = 2**_BITS_PER_LEVEL
_MAX_BUCKET_COUNT = 1024
MAX_LABEL_BYTES = 200
"""The maximum length of a class name in UTF-8."""

type BucketCounter = Callable[[list[np.ndarray], int], np.ndarray]
"""Takes `buckets` and `shift`, and returns the sum of the owners' `count_buckets`."""


def format_labels(column: pl.Series) -> pl.Series:
    """Return `column` as strings, with 3.0 as '3'."""
    if column.dtype == pl.String:
        return column
    return (column + 0.0).cast(pl.String).str.strip_suffix(".0")


def normalize_labels(column: pl.Series) -> pl.Series:
    """Return the labels in NFKC and lower case, without extra whitespace or a trailing period."""
    distinct = format_labels(column).drop_nulls().unique()
    normalized = distinct.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
    normalized = normalized.str.strip_chars().str.strip_suffix(".")
    return format_labels(column).replace_strict(
        distinct, normalized, default=None, return_dtype=pl.String
    )


def hash_labels(labels: pl.Series) -> pl.Series:
    distinct = labels.drop_nulls().unique()
    digests = (blake2b(label.encode(), digest_size=_HASH_BITS // 8).digest() for label in distinct)
    hashes = pl.Series([int.from_bytes(digest) for digest in digests], dtype=pl.Int64)
    return labels.replace_strict(distinct, hashes, default=None).cast(pl.Float64)


def hash_categories(column: pl.Series) -> pl.Series:
    """Return the hash of each normalized label. Short columns, as in serving, use a cache."""
    if column.dtype == pl.String and len(column) <= 8:
        return pl.Series([_hash_category(label) for label in column.to_list()], dtype=pl.Float64)
    return hash_labels(normalize_labels(column))


@lru_cache(1 << 12)
def _hash_category(label: str | None) -> float | None:
    return hash_labels(normalize_labels(pl.Series([label], dtype=pl.String)))[0]


def find_frequent_hashes(
    count_rows: BucketCounter, column_count: int, min_row_count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each column's hashes with at least `min_row_count` rows, and their counts.

    Both are in descending order of count.
    """
    frequent = [(np.zeros(1, np.int64), np.zeros(1, np.int64))] * column_count
    for shift in range(_HASH_BITS - _BITS_PER_LEVEL, -1, -_BITS_PER_LEVEL):
        buckets = [np.sort(prefixes) for prefixes, _ in frequent]
        if not any(map(len, buckets)):
            break
        offsets = np.cumsum([len(prefixes) * _BRANCHING_FACTOR for prefixes in buckets])
        counts_by_column = np.split(count_rows(buckets, shift), offsets[:-1])
        frequent = []
        for prefixes, counts in zip(buckets, counts_by_column, strict=True):
            selected = np.argsort(-counts, kind="stable")[:_MAX_BUCKET_COUNT]
            selected = selected[counts[selected] >= min_row_count]
            parents, children = np.divmod(selected, _BRANCHING_FACTOR)
            frequent.append((prefixes[parents] * _BRANCHING_FACTOR + children, counts[selected]))
    return frequent


def count_buckets(columns: list[np.ndarray], buckets: list[np.ndarray], shift: int) -> np.ndarray:
    """Return the row count of each child of each of `buckets`, concatenated over `columns`.

    `columns` holds hashes, whose lowest `shift` bits are ignored.
    """
    counts = []
    for hashes, parent_prefixes in zip(columns, buckets, strict=True):
        prefixes = hashes[~np.isnan(hashes)].astype(np.int64) >> shift
        parents = find_key_indices(prefixes // _BRANCHING_FACTOR, parent_prefixes)
        children = (parents * _BRANCHING_FACTOR + prefixes % _BRANCHING_FACTOR)[parents >= 0]
        counts.append(np.bincount(children, minlength=len(parent_prefixes) * _BRANCHING_FACTOR))
    return np.concatenate(counts)


def find_key_indices(hashes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index in `keys` of each of `hashes`, or -1 if it is absent."""
    if not len(keys):
        return np.full(len(hashes), -1)
    order = np.argsort(keys)
    indices = order[keys[order].searchsorted(hashes).clip(max=len(keys) - 1)]
    return np.where(keys[indices] == hashes, indices, -1)


def encode_labels(labels: pl.Series, hashes: np.ndarray) -> np.ndarray:
    """Return, for each of `hashes`, its label's zero-padded bytes times its count in `labels`."""
    counts = labels.drop_nulls().alias("label").value_counts()
    weighted_bytes = np.zeros((len(hashes), MAX_LABEL_BYTES), np.int64)
    indices = find_key_indices(hash_labels(counts["label"]).to_numpy(), hashes)
    for index, (label, count) in zip(indices, counts.rows(), strict=True):
        if index >= 0:
            weighted_bytes[index] = list(label.encode().ljust(MAX_LABEL_BYTES, b"\0"))
            weighted_bytes[index] *= count
    return weighted_bytes


def decode_labels(weighted_bytes: np.ndarray, counts: np.ndarray) -> list[str]:
    """Return the labels from the sum of the owners' `encode_labels`, and their total `counts`."""
    label_bytes = (weighted_bytes // counts[:, None]).astype(np.uint8)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in label_bytes]
