"""The scores and report data that both series tasks compute from a test set."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skerry.datasets.examples import ExampleSplits, SplitName
from skerry.datasets.time_splits import TimeSplit
from skerry.evaluation.metrics import MAE, MSE, RMSE, Metric
from skerry.storage.serialization import Arrays
from skerry.tasks.series.panel import Panel, SiteBoundaries, to_epoch_seconds
from skerry.tasks.series.records import DataCoverage, SiteErrors

BOOTSTRAP_BLOCK_COUNT = 50
_COVERAGE_BIN_COUNT = 120
_SPLIT_LABELS: dict[SplitName, str] = {"train": "training", "valid": "validation", "test": "test"}

type MetricReducer = Callable[[Metric, np.ndarray, np.ndarray], np.ndarray]
"""Computes a metric, shaped like a score, from errors and the mask of the scored cells."""


def compute_error_scores(
    reduce: MetricReducer, errors: np.ndarray, mask: np.ndarray, stds: np.ndarray | None
) -> Arrays:
    """Return the RMSE, MAE and MSE, and with `stds` also those of the standardized errors."""

    def compute_metrics(prefix: str, errors: np.ndarray, mask: np.ndarray) -> Arrays:
        mse, mae = reduce(MSE, errors, mask), reduce(MAE, errors, mask)
        return {f"{prefix}rmse": np.sqrt(mse), f"{prefix}mae": mae, f"{prefix}mse": mse}

    scores = compute_metrics("", errors, mask)
    if stds is not None:
        standardized = errors / stds
        scores |= compute_metrics("z_", standardized, mask & ~np.isnan(standardized))
    return scores


def compute_site_errors(
    panel: Panel[Any], site_indices: np.ndarray, federated: np.ndarray, naive: np.ndarray
) -> SiteErrors:
    """`federated` and `naive` are errors by example, target and lead, with NaN where unscored."""

    def compute_rmse_by_site(errors: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(panel.sites), 2, errors.shape[1]))
        statistics = RMSE.compute_statistics(errors, ~np.isnan(errors), 2)
        np.add.at(totals, site_indices, statistics.swapaxes(0, 1))
        return RMSE.compute_value(totals.swapaxes(0, 1))

    return SiteErrors(
        sites=tuple(site.site for site in panel.sites),
        federated=compute_rmse_by_site(federated),
        naive=compute_rmse_by_site(naive),
    )


def list_setting_names(predicted: Arrays) -> list[str]:
    """Return the keys of `predicted` that are not interval bounds or probabilities."""
    return [name for name in predicted if not name.startswith(("lower_", "upper_", "p_above_"))]


def describe_empty_splits(examples: ExampleSplits) -> tuple[str, ...]:
    return tuple(
        f"It has no rows in the {label} period."
        for name, label in _SPLIT_LABELS.items()
        if not len(examples[name])
    )


def compute_data_coverage(
    panel: Panel[Any], split: TimeSplit, boundaries: SiteBoundaries
) -> DataCoverage:
    """Bin the overall span of `split`, or the owner's own span if that is not known."""
    spec, start, end = panel.spec, split.start, split.end
    if end is None:
        start, end = panel.tick_range[0], panel.tick_range[1] + 1
    edges = np.unique(np.linspace(start, end, _COVERAGE_BIN_COUNT + 1).round().astype(np.int64))
    counts = [
        np.histogram(panel.get_ticks(np.flatnonzero(~np.isnan(values))), edges)[0]
        for values in panel.observed_targets
    ]
    fractions = (~np.isnan(panel.get_period_values(boundaries.start, boundaries.end))).mean(0)
    split_times = None
    if spec.job.split_by_owner or boundaries.valid_start[0] != split.valid_start:
        ticks = [boundaries.train_end[0], boundaries.valid_start[0], boundaries.test_start[0]]
        split_times = to_epoch_seconds(spec.frequency.to_timestamps(np.array(ticks)))
    return DataCoverage(
        bin_edges=to_epoch_seconds(spec.frequency.to_timestamps(edges)),
        by_target=np.array(counts) / np.diff(edges) / len(panel.sites),
        by_column=dict(zip(spec.columns, fractions.tolist(), strict=True)),
        split_times=split_times,
    )
