"""Fitting a table's column encodings and target scales, on training rows only."""

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.data.table import TIME_COLUMN
from skerry.datasets import calendar_cycles
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.target_bounds import (
    count_values_at_bounds,
    infer_target_bounds,
    is_right_skewed,
)
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks.tables import labels
from skerry.tasks.tables.columns import InputColumn, get_input_columns
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.encodings import (
    MAX_CATEGORY_COUNT,
    CategoryEncoding,
    ColumnEncoding,
    DirectionEncoding,
    NumericEncoding,
)
from skerry.tasks.tables.examples import extract_targets
from skerry.tasks.tables.records import TabularPreprocessor, TabularSplit, TabularStatistics
from skerry.tasks.tables.splits import TRAIN

MIN_EXAMPLE_COUNT = 10
MIN_CATEGORY_ROW_COUNT = 5
"""Rarer categories, and those that fewer than `min_owners` owners have, count as missing. Their
buckets are not subdivided, so their hashes are not disclosed."""
_MAX_CUBED_VALUE = 1e6
"""Keeps the sum of cubes within the range of a secure sum."""
_TWO_MONTHS_SECONDS = calendar_cycles.CYCLE_PERIOD_SECONDS["season"] // 6


def fit_tabular_preprocessor(
    job: Job, federation: Federation, statistics: TabularStatistics, fold: int
) -> TabularPreprocessor | None:
    """Return the preprocessor of `fold`, or None if there are too few rows or no usable input."""
    if job.privacy:
        return _build_declared_preprocessor(job, statistics, fold)
    totals = federation.sum(compute_column_moments, {"statistics": statistics, "fold": fold})
    row_count = int(totals["rows"])
    if row_count < MIN_EXAMPLE_COUNT:
        return None
    categories = iter(_find_frequent_categories(job, federation, statistics.split, fold))
    means, stds = compute_mean_and_std(totals["input moments"])
    cycle_counts = calendar_cycles.count_complete_cycles(totals)
    encodings, required_columns = [], []
    for index, column in enumerate(get_input_columns(job)):
        encoding: ColumnEncoding
        if column.input_type == "category":
            hashes, counts = next(categories)
            encoding = CategoryEncoding(
                name=column.name, source=column.source, hashes=hashes[:MAX_CATEGORY_COUNT]
            )
            varies = len(hashes) > 0 and counts[0] < row_count
        else:
            value_count = totals["input moments"][0, index]
            center, scale = float(means[index]), float(stds[index] or 1)
            encoding = _build_numeric_encoding(column, center, scale, bool(value_count < row_count))
            varies = stds[index] > 0 or 0 < value_count < row_count
        # A model would extrapolate a calendar cycle that the rows cover less than twice.
        is_extrapolated = cycle_counts.get(column.cycle, 2) < 2
        if varies and not is_extrapolated and column.name not in statistics.id_columns:
            encodings.append(encoding)
            if totals["owners by column"][index] == totals["owners"]:
                required_columns.append(column.source)
    if not encodings:
        return None
    centers, scales = np.zeros(1), np.ones(1)
    bounds = None
    if not statistics.classes:
        moments = totals["target moments"]
        centers, scales = compute_mean_and_std(moments)
        bounds = _infer_bounds(job, totals)
        centers = np.where(moments[0] > 0, centers, statistics.target_means[fold])
    return TabularPreprocessor(
        statistics=statistics,
        fold=fold,
        required_columns=tuple(dict.fromkeys(required_columns)),
        columns=tuple(encodings),
        target_centers=tuple(centers.tolist()),
        target_scales=tuple(np.where(scales, scales, 1).tolist()),
        target_bounds=bounds,
    )


def _infer_bounds(job: Job, totals: Arrays) -> np.ndarray:
    counts = totals["target moments"][0]
    means, stds = compute_mean_and_std(totals["target moments"])
    third_moments = totals["target cubes"] / counts.clip(1) - 3 * means * stds**2 - means**3
    is_skewed = is_right_skewed(means, stds, third_moments / np.where(stds, stds, np.inf) ** 3)
    bounds = infer_target_bounds(job.target, totals, counts, is_skewed)
    upper = np.where(np.isin(job.target, job.directions), np.inf, bounds.upper)
    return np.stack([np.where(bounds.is_nonnegative, 0, -np.inf), upper])


@step(id="tables.compute_column_moments", discloses="column statistics")
def compute_column_moments(
    owner: OwnerContext[TabularDataset], statistics: TabularStatistics, fold: int
) -> dict[str, ArrayLike]:
    job, frame, columns = owner.data.job, owner.data.frame, get_input_columns(owner.data.job)
    indices = owner.data.get_split_indices(statistics.split, fold, TRAIN)
    input_moments = np.zeros((3, len(columns)))
    for index, column in enumerate(columns):
        values = frame[column.name].gather(indices).to_numpy()
        if column.input_type == "category":
            values = 0 * values  # Only the count is disclosed, not sums of hashes.
        input_moments[:, index] = compute_moments(values[None])[:, 0]
    times = frame[TIME_COLUMN].gather(indices).drop_nulls().to_numpy()
    targets = extract_targets(job, statistics, fold, frame, indices).T
    return {
        "rows": len(indices),
        "owners": len(indices) > 0,
        "owners by column": input_moments[0] > 0,
        "input moments": input_moments,
        "target moments": compute_moments(targets),
        "target cubes": np.nansum(targets.clip(-_MAX_CUBED_VALUE, _MAX_CUBED_VALUE) ** 3, 1),
        # No history shows when a new row has outgrown a bound, so values must lie exactly on it.
        **count_values_at_bounds(targets, near_fraction=1),
        **calendar_cycles.compute_phase_coverage(times, _TWO_MONTHS_SECONDS),
    }


@step(id="tables.count_categories", discloses="counts of categories in hashed buckets")
def count_categories(
    owner: OwnerContext[TabularDataset],
    split: TabularSplit,
    fold: int,
    buckets: list[np.ndarray],
    shift: int,
) -> dict[str, ArrayLike]:
    """Count rows and owners by bucket.

    A pooled dataset counts each of its members, so that it gets the federation's categories.
    """
    row_counts, contributor_count = [], 0
    for member in owner.data.member_datasets:
        indices = member.get_split_indices(split, fold, TRAIN)
        hashes = [
            member.frame[name].gather(indices).to_numpy()
            for name in _get_categorical_columns(member.job)
        ]
        row_counts.append(labels.count_buckets(hashes, buckets, shift))
        contributor_count += len(indices) > 0
    return {
        "rows": np.sum(row_counts, 0),
        "owners": np.count_nonzero(row_counts, 0),
        "contributors": contributor_count,
    }


def _find_frequent_categories(
    job: Job, federation: Federation, split: TabularSplit, fold: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the hashes and row counts of each categorical column's frequent categories."""

    def count_bucket_rows(buckets: list[np.ndarray], shift: int) -> np.ndarray:
        args = {"split": split, "fold": fold, "buckets": buckets, "shift": shift}
        totals = federation.sum(count_categories, args)
        min_owner_count = job.get_owner_threshold(int(totals["contributors"]))
        return np.where(totals["owners"] >= min_owner_count, totals["rows"], 0)

    column_count = len(_get_categorical_columns(job))
    return labels.find_frequent_hashes(count_bucket_rows, column_count, MIN_CATEGORY_ROW_COUNT)


def _get_categorical_columns(job: Job) -> list[str]:
    return [column.name for column in get_input_columns(job) if column.input_type == "category"]


def _build_numeric_encoding(
    column: InputColumn, center: float, scale: float, has_missing_values: bool
) -> ColumnEncoding:
    if column.input_type == "direction":
        return DirectionEncoding(name=column.name, source=column.source)
    return NumericEncoding(
        name=column.name,
        source=column.source,
        center=center,
        scale=scale,
        has_missing_indicator=has_missing_values,
    )


def _build_declared_preprocessor(
    job: Job, statistics: TabularStatistics, fold: int
) -> TabularPreprocessor:
    """Return a private job's preprocessor, which scales each declared range to [-2, 2]."""

    def compute_center_and_scale(name: str) -> tuple[float, float]:
        low, high = job.column_bounds.get(name, (0, 4))
        return (low + high) / 2, (high - low) / 4

    encodings = tuple(
        _build_numeric_encoding(
            column, *compute_center_and_scale(column.source), has_missing_values=True
        )
        for column in get_input_columns(job)
        if column.input_type == "direction" or column.source in job.column_bounds
    )
    scalings = map(compute_center_and_scale, job.target) if job.task == "regress" else [(0, 1)]
    centers, scales = zip(*scalings, strict=True)
    return TabularPreprocessor(
        statistics=statistics,
        fold=fold,
        required_columns=(),
        columns=encodings,
        target_centers=centers,
        target_scales=scales,
        has_declared_scales=True,
    )
