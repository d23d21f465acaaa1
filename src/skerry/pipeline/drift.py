"""The reference job's drift detection, which compares each owner's recent days with its history.

Weather affects every series, so a day's target is compared with a ridge regression's prediction
from the other owners' mean on that day and from the site's other columns.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks.base import AnyOwnerDataset

RECENT_DAY_COUNT = 14
_MIN_HISTORY_DAYS, _MAX_HISTORY_DAYS = 56, 730
DRIFT_FLAGS = ("level changed", "variation changed", "pattern changed")
DRIFT_STATUSES = (*DRIFT_FLAGS, "steady", "no recent data", "too little history")
"""An owner's status is the first of these that applies to any of its sites."""
_FIRST_EPOCH_DAY, _CALENDAR_DAY_COUNT = -25_567, 73_000  # from 1900 to 2099, counted from 1970
_MIN_OWNER_COUNT = 3
_MIN_DRIFT_ERRORS = np.array([0.4, 0.35, 0.25])
"""By flag, the lowest threshold: in standard deviations, a log ratio, and standard deviations."""
_THRESHOLD_MULTIPLIERS = np.array([3, 3, 2.4])
"""By flag, the threshold as a multiple of the site's historical RMS error."""
_MIN_PEER_ERROR_RATIO = 1.25  # times the other owners' mean error
_RIDGE_PENALTY = 0.02


class DriftMeasurement(Record, id="drift.measurement"):
    """An owner's private errors by flag, over its series (one for each site and target)."""

    max_errors: np.ndarray
    """The largest error that exceeds its threshold, or 0."""
    mean_errors: np.ndarray
    unflagged_statuses: tuple[str, ...]
    """Each series' status if no flag is raised."""


def detect_drift(federation: Federation) -> dict[str, str]:
    """Return each owner's status, which is one of `DRIFT_STATUSES`."""
    owner_counts = federation.sum(count_days)["days"]
    # On a day with fewer owners, the sum would nearly disclose one owner's value.
    min_owner_count = max(_MIN_OWNER_COUNT, len(federation.owners) / 2)
    days = np.flatnonzero(owner_counts >= min_owner_count) + _FIRST_EPOCH_DAY
    days = days[-RECENT_DAY_COUNT - _MAX_HISTORY_DAYS :]
    totals = federation.sum(sum_daily_statistics, {"days": days})
    errors = federation.sum(measure_drift, {"days": days, **totals})
    reply = federation.sum(classify_drift, {"owners": list(federation.owners), **errors})
    codes = reply["findings"].clip(0, len(DRIFT_STATUSES) - 1)
    return {name: DRIFT_STATUSES[code] for name, code in zip(federation.owners, codes, strict=True)}


@step(id="drift.count_days", discloses="the days on which it has data")
def count_days(owner: OwnerContext[AnyOwnerDataset]) -> Arrays:
    job, table = _get_reference_data(owner)
    is_observed = [pl.col(name).is_not_null() for name in job.target if name in table.column_types]
    times = table.frame.filter(pl.any_horizontal(False, *is_observed))[TIME_COLUMN]
    calendar = np.arange(_CALENDAR_DAY_COUNT) + _FIRST_EPOCH_DAY
    return {"days": np.isin(calendar, times.dt.epoch("d").to_numpy()).astype(np.int32)}


@step(
    id="drift.sum_daily_statistics",
    discloses="each day's level and variation of the target, on its own scale",
)
def sum_daily_statistics(owner: OwnerContext[AnyOwnerDataset], days: np.ndarray) -> Arrays:
    sites = list(_compute_site_statistics(owner, days))
    return _aggregate_site_statistics(sites, len(owner.data.job.target), len(days))


@step(id="drift.measure_drift", discloses="how far its latest days are from what was expected")
def measure_drift(
    owner: OwnerContext[AnyOwnerDataset], days: np.ndarray, total: np.ndarray, count: np.ndarray
) -> Arrays:
    sites, target_count = list(_compute_site_statistics(owner, days)), len(owner.data.job.target)
    local = _aggregate_site_statistics(sites, target_count, len(days))
    peer_mean = (total - local["total"]) / np.maximum(count - local["count"], 1)
    results = [
        _compute_drift_errors(site[:, :, i], peer_mean[:, :, i], site[:, :, target_count:])
        for site in sites
        for i in range(target_count)
    ]
    measured = np.array([result for result in results if not isinstance(result, str)])
    errors, thresholds = measured.reshape(-1, 2, len(DRIFT_FLAGS)).swapaxes(0, 1)
    mean_errors = (errors.sum(0) / max(len(errors), 1)).clip(max=1e9)
    owner.memory["drift"] = DriftMeasurement(
        max_errors=(errors * (errors > thresholds)).max(0, initial=0),
        mean_errors=mean_errors,
        unflagged_statuses=tuple(
            result if isinstance(result, str) else "steady" for result in results
        ),
    )
    return {"errors": mean_errors, "owner_count": np.array(len(errors) > 0)}


@step(
    id="drift.classify_drift",
    discloses="whether its own data has changed, which all owners will see",
)
def classify_drift(
    owner: OwnerContext[AnyOwnerDataset],
    owners: list[str],
    errors: np.ndarray,
    owner_count: np.ndarray,
) -> Arrays:
    local: DriftMeasurement = owner.memory["drift"]
    # One owner's fault also shifts the mean that its peers are compared with, but by less.
    peer_total, peer_count = (errors - local.mean_errors).clip(0), max(owner_count - 1, 1)
    is_flagged = local.max_errors > _MIN_PEER_ERROR_RATIO * peer_total / peer_count
    flags = [flag for flag, is_set in zip(DRIFT_FLAGS, is_flagged, strict=True) if is_set]
    code = min(map(DRIFT_STATUSES.index, [*flags, *local.unflagged_statuses] or ["no recent data"]))
    return {"findings": code * (np.array(owners) == owner.name).astype(np.int64)}


def _get_reference_data(owner: OwnerContext[AnyOwnerDataset]) -> tuple[Job, Table]:
    if not owner.data.job.reference:
        raise SkerryError("Daily values were requested, but the job does not set reference.")
    return owner.data.job, owner.cache["table"]


def _compute_site_statistics(
    owner: OwnerContext[AnyOwnerDataset], days: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield each site's level and variation, with shape (2, days, columns) and targets first."""
    job, table = _get_reference_data(owner)
    names = [
        *job.target,
        *(name for name in job.inputs or () if table.column_types.get(name) == "number"),
    ]
    columns = [
        (pl.col(name) if name in table.column_types else pl.lit(None, pl.Float64)).alias(str(i))
        for i, name in enumerate(names)
    ]
    frame = table.frame.sort(TIME_COLUMN).select(
        SITE_COLUMN, *columns, day=pl.col(TIME_COLUMN).dt.epoch("d")
    )
    calendar, values = pl.DataFrame({"day": days.astype(np.int32)}), pl.exclude("day")
    for site in frame.partition_by(SITE_COLUMN, include_key=False):
        scaled = site.with_columns(values / values.std())
        differences = scaled.with_columns(values.diff().abs())
        level, variation = (
            calendar.join(series.group_by("day").mean(), "day", "left", maintain_order="left")
            .drop("day")
            .to_numpy()
            .reshape(len(days), len(names))
            for series in (scaled, differences)
        )
        yield np.stack([level, np.log(variation + 0.02)])


def _aggregate_site_statistics(
    sites: list[np.ndarray], target_count: int, day_count: int
) -> Arrays:
    centered = np.array([_center_on_history(site[:, :, :target_count]) for site in sites])
    centered = centered.reshape(len(sites), 2, day_count, target_count)
    site_counts = np.isfinite(centered).sum(0)
    return {
        "total": np.nansum(centered, 0) / np.maximum(site_counts, 1),
        "count": (site_counts > 0).astype(int),
    }


def _center_on_history(values: np.ndarray) -> np.ndarray:
    """Subtract from `values` their mean over the days before the recent ones."""
    values = np.where(np.isfinite(values), values, np.nan)
    past = values[:, :-RECENT_DAY_COUNT]
    return values - np.nansum(past, 1, keepdims=True) / np.isfinite(past).sum(1)[:, None].clip(1)


def _compute_drift_errors(
    target: np.ndarray, peer_mean: np.ndarray, inputs: np.ndarray
) -> np.ndarray | str:
    """Return the recent errors and their thresholds by flag, or a status if data is too sparse."""
    is_observed = np.isfinite(target).all(0)
    day_count = len(is_observed)
    is_recent = is_observed & (np.arange(day_count) >= day_count - RECENT_DAY_COUNT)
    history = np.flatnonzero(is_observed & ~is_recent)
    if len(history) < _MIN_HISTORY_DAYS:
        return "too little history"
    if is_recent.sum() < RECENT_DAY_COUNT / 3:
        return "no recent data"
    inputs = _center_on_history(inputs)
    # An input that is missing on recent days would otherwise appear as drift in the target.
    inputs = np.nan_to_num(inputs[:, :, np.isfinite(inputs[0, is_recent]).mean(0) > 0.7])
    level_features, variation_features = (
        np.c_[np.ones(day_count), peer_mean.T, statistic] for statistic in inputs
    )

    def compute_error_magnitudes(test_days: np.ndarray) -> np.ndarray:
        train_days = np.setdiff1d(history, test_days)
        level = _compute_ridge_residuals(level_features, target[0], train_days, test_days)
        variation = _compute_ridge_residuals(variation_features, target[1], train_days, test_days)
        return np.abs([level.mean(), variation.mean(), np.abs(level).mean()])

    blocks = np.array_split(history, len(history) // is_recent.sum())
    rms_errors = np.sqrt(np.mean(np.square(list(map(compute_error_magnitudes, blocks))), 0))
    thresholds = np.maximum(_MIN_DRIFT_ERRORS, _THRESHOLD_MULTIPLIERS * rms_errors)
    return np.stack([compute_error_magnitudes(np.flatnonzero(is_recent)), thresholds])


def _compute_ridge_residuals(
    x: np.ndarray, y: np.ndarray, train_days: np.ndarray, test_days: np.ndarray
) -> np.ndarray:
    """Return the residuals on `test_days` of a ridge regression fitted on `train_days`."""
    penalty = np.diag([0, *[_RIDGE_PENALTY * len(train_days)] * (x.shape[1] - 1)])
    weights = np.linalg.solve(
        x[train_days].T @ x[train_days] + penalty, x[train_days].T @ y[train_days]
    )
    return y[test_days] - x[test_days] @ weights
