"""Fitting which of the inputs that are known ahead a forecast usually has."""

import numpy as np

from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.lead_features import LeadWindows
from skerry.tasks.forecast.origin_sampling import sample_windows
from skerry.tasks.forecast.records import LeadAvailability

_MAX_AGE_HOURS = 24 * 32
_USUAL_AGE_QUANTILE = 0.9
_MAX_BATCH_CELL_COUNT = 2**16


def validate_nwp_coverage(federation: Federation, spec: FeatureSpec, split: TimeSplit) -> None:
    if federation.sum(count_lead_inputs, {"split": split.select_fold(0)})["ages"].any():
        return
    remedy = "shorten --nwp-delay, or give" if spec.job.nwp_delay else "give"
    raise SkerryError(
        "No NWP run covers a forecast in the training period: a run must be delivered by the "
        f"origin, and be valid after it. Check --origin-times, {remedy} --nwp earlier runs or a "
        "later --valid-from."
    )


def fit_lead_availability(
    federation: Federation, split: TimeSplit, calendar_mask: np.ndarray
) -> LeadAvailability:
    counts = federation.sum(count_lead_inputs, {"split": split})
    covered_count = counts["ages"].sum()
    usual_age = counts["ages"].cumsum().searchsorted(_USUAL_AGE_QUANTILE * covered_count)
    return LeadAvailability(
        required_nwp_mask=counts["variables"] == covered_count,
        # Ages are uniform between two runs, so this extrapolates to the interval between them.
        max_run_age=float(usual_age / _USUAL_AGE_QUANTILE),
        sparse_covariate_mask=2 * counts["covariates"] < counts["cells"],
        calendar_mask=calendar_mask,
    )


@step(id="forecast.count_lead_inputs", discloses="counts of values in bins")
def count_lead_inputs(owner: OwnerContext[ForecastDataset], split: TimeSplit) -> Arrays:
    """Count the observed training cells that have each input, and those with NWP by run age."""
    panel, job = owner.data.panel, owner.data.job
    sample = sample_windows(owner, split, None, "train")
    counts = {
        "cells": np.zeros((), np.int64),
        "covariates": np.zeros(len(job.future_covariates), np.int64),
        "variables": np.zeros(len(job.nwp_variables), np.int64),
        "ages": np.zeros(_MAX_AGE_HOURS + 1, np.int64),
    }
    size = max(1, _MAX_BATCH_CELL_COUNT // panel.spec.horizon)
    for start in range(0, len(sample), size):
        batch = slice(start, start + size)
        windows = LeadWindows(panel, sample.origins[batch])
        mask = ~np.isnan(sample.compute_target_deltas(batch)).all(1)
        counts["cells"] += mask.sum()
        counts["covariates"] += (~np.isnan(windows.covariate_values) & mask).sum((1, 2))
        if job.nwp_variables:
            counts["variables"] += (~np.isnan(windows.nwp_values) & mask).sum((1, 2))
            ages = np.ceil(windows.run_ages[mask & windows.has_nwp]).clip(0, _MAX_AGE_HOURS)
            counts["ages"] += np.bincount(ages.astype(int), minlength=_MAX_AGE_HOURS + 1)
    return counts
