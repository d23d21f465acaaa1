"""Marking the forecasts that lack an input that is known ahead, and telling the user of them."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table, format_count
from skerry.errors import format_list, warn_user
from skerry.tasks.forecast.lead_features import LeadWindows

NO_NWP, LATE_NWP = "fallback: no NWP", "fallback: late NWP"
NO_COVARIATE = "fallback: missing covariate"
"""Values of the `model` column."""

_NO_SKILL_AGE_HOURS = 240
_MIN_LATE_SHARE = 0.05


def compute_fallback_shares(windows: LeadWindows) -> np.ndarray:
    """Return by origin and lead the share of the inputs' gain in squared error that is lost."""
    if not windows.panel.spec.job.nwp_variables:
        return 1.0 - windows.has_covariates
    excess_ages = _compute_excess_ages(windows)
    late_shares = (excess_ages / _NO_SKILL_AGE_HOURS).clip(_MIN_LATE_SHARE, 1)
    return np.where(windows.has_nwp, np.where(excess_ages > 0, late_shares, 0), 1)


def build_fallback_labels(windows: LeadWindows) -> pl.Series:
    """Return a label or null by origin, target and lead."""
    codes = np.where(windows.lacks_some_covariate, 1, 0)
    if windows.panel.spec.job.nwp_variables:
        codes[_compute_excess_ages(windows) > 0] = 2
        codes[~windows.has_nwp] = 3
    labels = pl.Series([None, NO_COVARIATE, LATE_NWP, NO_NWP], dtype=pl.String)
    return labels.gather(codes.repeat(windows.panel.spec.target_count, 0).ravel())


def note_fallbacks(forecasts: pl.DataFrame, job: Job) -> None:
    descriptions = {
        NO_NWP: "No NWP run that was delivered by the origin covers {}. They are fallbacks without "
        "NWP, with wider intervals. Give the newest runs with --nwp.",
        LATE_NWP: "The newest NWP run is older than usual for {}, so they have wider intervals.",
        NO_COVARIATE: "A value of {covariates} is missing for {}, so they are fallbacks. Append a "
        "row with its value for each step of the horizon, and leave the target empty.",
    }
    for label, description in descriptions.items():
        if (rows := forecasts.filter(model=label)).height:
            sites = format_list(rows["site"].unique(maintain_order=True), 5)
            subject = f"{format_count(rows.height, 'forecast value')} at {sites}"
            warn_user(description.format(subject, covariates=" or ".join(job.future_covariates)))


def note_unused_future_rows(tables: Mapping[str, Table], job: Job) -> None:
    """Warn of input values after a site's last target, other than those of future covariates."""
    unused: dict[str, None] = {}
    for table in tables.values():
        frame = table.frame
        targets = [name for name in job.target if name in frame]
        inputs = [n for n in job.inputs or () if n in frame and n not in job.future_covariates]
        if not (targets and inputs) or not all(frame[name].has_nulls() for name in targets):
            continue
        time = pl.col(TIME_COLUMN)
        is_observed = pl.any_horizontal(pl.col(name).is_not_null() for name in targets)
        last_time = pl.when(is_observed).then(time).max().over(SITE_COLUMN)
        rows = frame.filter(time > last_time)
        unused |= dict.fromkeys(name for name in inputs if rows[name].count())
    if unused:
        warn_user(
            f"The values of {format_list(unused, 5)} after the last value of "
            f"{format_list(job.target, 3)} are not used. If they are known ahead, train with "
            "--future-covariates."
        )


def _compute_excess_ages(windows: LeadWindows) -> np.ndarray:
    assert windows.availability
    return np.nan_to_num(windows.run_ages - windows.availability.max_run_age)
