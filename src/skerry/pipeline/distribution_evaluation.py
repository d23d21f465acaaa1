"""Evaluating the federated model's predictive distribution on an owner's test rows."""

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import get_examples
from skerry.evaluation import probabilistic_scores
from skerry.evaluation.calibration import Calibration
from skerry.evaluation.distribution import INTERVAL_LEVELS
from skerry.evaluation.probabilistic_scores import ReliabilityCounts, format_brier_metric
from skerry.pipeline.owner_models import Owner
from skerry.storage.serialization import Arrays
from skerry.tasks import get_task_capabilities
from skerry.tasks.base import TestSet

_LOSS_PREFIX = "loss "


def evaluate_distribution(
    owner: Owner, calibration: Calibration, predicted: np.ndarray, test_set: TestSet
) -> Arrays:
    """Return arrays shaped like `predicted`: the columns of a prediction, and each cell's losses.

    `test_set` holds the current fold.
    """
    job = owner.data.job
    distribution = calibration.predict_distribution(get_examples(owner, "test"), predicted)
    if not distribution:
        return {}
    arrays = distribution.compute_intervals()
    if not get_task_capabilities(job).has_distribution:
        return arrays
    # Many quantiles take much memory, and only predictions.parquet needs them.
    settings = job if job.predictions else job.override_distribution((), None)
    arrays |= distribution.compute_requested_columns(settings)
    observed = test_set.get_observed_values()
    losses = probabilistic_scores.compute_quantile_losses(distribution, observed, job.quantiles)
    if calibration.table and calibration.table.knots is not None:
        masses = distribution.compute_interval_mass(80)
        losses["expected_coverage_80"] = np.where(np.isnan(observed), observed, masses)
    past_values = _get_past_values(owner) if job.exceedance else []
    for column, threshold in job.exceedance_columns.items():
        events = probabilistic_scores.compute_events(observed, threshold)
        losses[format_brier_metric(threshold)] = brier = (arrays[column] - events) ** 2
        frequencies = _compute_event_frequencies(past_values, threshold, observed.dtype)
        losses[format_brier_metric(threshold, is_climatology=True)] = np.where(
            np.isnan(brier), brier, (frequencies - events) ** 2
        )
    return arrays | {_LOSS_PREFIX + metric: values for metric, values in losses.items()}


def compute_distribution_scores(test_set: TestSet, arrays: Arrays) -> Arrays:
    """Return each metric by target and lead, for what `evaluate_distribution` put in `arrays`."""
    return {
        f"coverage_{level}": test_set.compute_interval_coverage(
            arrays[f"lower_{level}"], arrays[f"upper_{level}"]
        )
        for level in INTERVAL_LEVELS
        if f"lower_{level}" in arrays
    } | {
        name.removeprefix(_LOSS_PREFIX): test_set.compute_mean_score(values)
        for name, values in arrays.items()
        if name.startswith(_LOSS_PREFIX)
    }


def select_requested_columns(job: Job, arrays: Arrays) -> Arrays:
    """Return the job's quantile and exceedance columns, with NaN if there is no distribution."""
    missing = np.full_like(arrays["federated"], np.nan)
    names = (*job.quantile_columns, *job.exceedance_columns)
    return {name: arrays.get(name, missing) for name in names}


def select_report_arrays(job: Job, arrays: Arrays) -> Arrays:
    """Return `arrays` without the losses and the quantiles."""
    excluded = job.quantile_columns
    return {
        name: values
        for name, values in arrays.items()
        if name not in excluded and not name.startswith(_LOSS_PREFIX)
    }


def count_reliability(job: Job, test_set: TestSet, arrays: Arrays) -> ReliabilityCounts | None:
    if not job.exceedance or not job.exceedance_columns.keys() <= arrays.keys():
        return None
    observed, target_count = test_set.get_observed_values(), len(job.target)
    counts = [
        [
            probabilistic_scores.count_reliability(
                probabilities, probabilistic_scores.compute_events(values, threshold)
            )
            for probabilities, values in zip(
                np.hsplit(arrays[column], target_count),
                np.hsplit(observed, target_count),
                strict=True,
            )
        ]
        for column, threshold in job.exceedance_columns.items()
    ]
    cases, probability_sums, events = np.array(counts).transpose(2, 1, 0, 3).copy()
    return ReliabilityCounts(
        case_counts=cases, probability_sums=probability_sums, event_counts=events
    )


def _get_past_values(owner: Owner) -> list[np.ndarray]:
    return [get_examples(owner, split).get_observed_values() for split in ("train", "valid")]


def _compute_event_frequencies(
    past_values: list[np.ndarray], threshold: float, dtype: np.dtype
) -> np.ndarray:
    """Return, by output, the fraction of values above `threshold`, or NaN without values."""
    # A forecast's observed values are sums, so one at the threshold can have a rounding error.
    limit = np.float64(threshold + 1e-5 * abs(threshold) + 1e-12)
    event_counts = sum((values > limit).sum(0) for values in past_values)
    counts = sum((~np.isnan(values)).sum(0) for values in past_values)
    return (event_counts / np.where(counts, counts, np.nan)).astype(dtype)
