"""Assigning an owner's rows to training, validation and test. Related rows share a split."""

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.datasets.time_splits import compute_owner_valid_start
from skerry.federation import create_rng
from skerry.tasks.tables import labels
from skerry.tasks.tables.columns import END_TIME_COLUMN
from skerry.tasks.tables.records import TabularSplit

TRAIN, VALID, TEST, UNUSED = range(4)
_DEFAULT_FOLD_COUNT = 5
"""Without `folds`, the test set is one of this many folds."""
_VALIDATION_DIVISOR = 8
"""Of the groups outside the test set, one in this many is for validation."""
_MIN_VALIDATION_ROWS = 5


def assign_splits(
    frame: pl.DataFrame, group_ids: np.ndarray, job: Job, split: TabularSplit, fold: int
) -> np.ndarray:
    """Return the split code (TRAIN, VALID, TEST or UNUSED) of each row of an owner's `frame`."""
    if split.method == "time":
        valid_start, test_start, end = split.boundaries[fold]
        if split.start is not None:
            times = frame[TIME_COLUMN].drop_nulls().unique().sort().to_numpy()
            valid_start = compute_owner_valid_start(times, split.start, valid_start, test_start)
        start_codes, end_codes = (
            np.searchsorted(
                [valid_start, test_start, end], frame[name].cast(pl.Float64).to_numpy(), "right"
            )
            for name in (TIME_COLUMN, END_TIME_COLUMN)
        )
        # A training or validation target must not extend into the next period.
        return np.where((start_codes == end_codes) | (start_codes == TEST), start_codes, UNUSED)
    fold_count = job.folds or _DEFAULT_FOLD_COUNT
    groups, group_indices = np.unique(group_ids, return_inverse=True)
    if job.privacy or len(groups) == 1:
        # Only the group id is used, so that no row affects the split of another.
        fold_offsets = (groups - fold) % fold_count
        is_validation = groups // fold_count % _VALIDATION_DIVISOR == 0
    else:
        # Groups are assigned to folds round-robin, from a different first fold at each owner.
        first_fold = groups[:1] if job.folds else 0
        fold_offsets = (np.arange(len(groups)) + first_fold - fold) % fold_count
        remaining = np.argsort(fold_offsets, kind="stable")[np.count_nonzero(fold_offsets == 0) :]
        validation_count = max(round(len(remaining) / _VALIDATION_DIVISOR), int(len(remaining) > 1))
        is_validation = np.zeros(len(groups), bool)
        is_validation[remaining[:validation_count]] = True
    return np.where(fold_offsets == 0, TEST, np.where(is_validation, VALID, TRAIN))[group_indices]


def ensure_validation_rows(split_codes: np.ndarray, frame: pl.DataFrame, job: Job) -> np.ndarray:
    """Reassign the latest training rows to validation if `split_codes` has too few of those.

    Otherwise the owner's local model would be untuned, which would overstate the gain of joining.
    """
    train = np.flatnonzero(split_codes == TRAIN)
    if (
        job.privacy
        or np.count_nonzero(split_codes == VALID) >= _MIN_VALIDATION_ROWS
        or len(train) < 3 * _MIN_VALIDATION_ROWS
    ):
        return split_codes
    train = create_rng(job.seed, "validation").permutation(train)
    latest_first = train[np.argsort(-frame[TIME_COLUMN].gather(train).to_numpy(), kind="stable")]
    reassigned = latest_first[: max(len(train) // _VALIDATION_DIVISOR, _MIN_VALIDATION_ROWS)]
    return np.where(np.isin(np.arange(len(split_codes)), reassigned), VALID, split_codes)


def compute_group_ids(frame: pl.DataFrame, job: Job, *, by_row: bool) -> np.ndarray:
    """Return a pseudorandom id per row, shared by a site's rows or, `by_row`, by duplicates."""
    if not by_row:
        return labels.hash_labels(f"{job.seed} " + frame[SITE_COLUMN]).to_numpy().astype(np.int64)
    inputs = pl.DataFrame([frame[name] for name in job.inputs or ()] or [frame[SITE_COLUMN]])
    row_hashes = (inputs.hash_rows(job.seed % 2**32).to_numpy() >> 1).astype(np.int64)
    if job.privacy:
        return row_hashes
    random_ids = create_rng(job.seed, "split").integers(2**62, size=frame.height)
    _, first_indices, inverse = np.unique(row_hashes, return_index=True, return_inverse=True)
    distinct_count = len(first_indices)
    # Equal rows are duplicates only if a column has high cardinality; else they match by chance.
    has_high_cardinality = any(2 * column.n_unique() > distinct_count >= 20 for column in inputs)
    if has_high_cardinality and distinct_count < frame.height:
        return random_ids[first_indices][inverse]
    return random_ids
