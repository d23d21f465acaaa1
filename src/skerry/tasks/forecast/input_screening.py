"""Checking the history of a prediction request against the values that training had."""

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.data.table import format_count
from skerry.datasets.column_names import is_temperature
from skerry.errors import SkerryError, format_list, warn_user
from skerry.tasks.forecast.examples import ForecastExamples
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import ForecastPreprocessor, PlausibleRanges
from skerry.tasks.series import spikes

_KELVIN_OFFSET, _MAX_TEMPERATURE_SHIFT = 273.15, 45
_MIN_SHIFT_IN_STDS, _MIN_MAGNITUDE_RATIO = 10, 3


def screen_inputs(panel: ForecastPanel, preprocessor: ForecastPreprocessor) -> ForecastPanel:
    """Return `panel` with NaN for impossible values, and note them.

    A request's history is too short to show how far a flood can rise, so the ranges of training
    replace `remove_spikes`. Raise SkerryError if a target has no possible recent value.
    """
    spec, ranges, sites, cells = panel.spec, preprocessor.plausible_ranges, [], []
    for site in panel.sites:
        values = raw_values = spikes.get_raw_values(site)
        if ranges and (mask := _find_impossible_values(spec, raw_values, ranges)).any():
            _validate_targets(spec, site, mask)
            cells += spikes.format_cells(spec, site, mask)
            values = np.where(mask, np.nan, raw_values)
        sites.append(SiteSeries(site.site, site.first, values, site.step, site.phase))
    if cells:
        warn_user(
            f"Took {format_count(len(cells), 'value')} far outside the model's training range as "
            f"missing: {format_list(cells, 3)}. Check the values and their units."
        )
    is_unchanged = all(
        new.values is old.values for new, old in zip(sites, panel.sites, strict=True)
    )
    return panel if is_unchanged else panel.replace_sites(sites)


def note_resized_sites(examples: ForecastExamples, target: str) -> None:
    """Note the sites at which `target` has a size that training did not have."""
    panel = examples.windows.panel
    ratios = examples.normalized.site_ratios[:, panel.spec.job.target.index(target)]
    if len(indices := panel.get_site_indices(examples.windows.origins[ratios != 1])):
        warn_user(
            f"{target} at {format_list((panel.sites[index].site for index in indices), 5)} is much "
            "smaller or larger than in training, so the forecast was scaled to its recent values. "
            "Check that the unit is the model's."
        )


def _find_impossible_values(
    spec: FeatureSpec, values: np.ndarray, ranges: PlausibleRanges
) -> np.ndarray:
    """Return a mask by step and column."""
    mask = abs(values - ranges.means) > ranges.max_deviations
    mask[:, : spec.target_count] &= bool(spec.lookback)  # Otherwise no target value is read.
    for index in np.flatnonzero(mask.any(0)).tolist():
        column, is_extreme = values[:, index].astype(float), mask[:, index]
        if spec.columns[index] in spec.job.directions:
            is_extreme[:] = False
        elif not _is_unit_mismatch(spec, values, is_extreme, ranges, index):
            # A larger site has proportionally larger peaks.
            median = np.nanmedian(column)
            size = max(1, np.nanmedian(abs(column)) / (abs(ranges.means) + ranges.stds)[index])
            limit = size * ranges.max_deviations[index]
            is_extreme &= spikes.find_isolated_values(abs(column - median), limit, limit / 2)
    return mask


def _is_unit_mismatch(
    spec: FeatureSpec,
    values: np.ndarray,
    is_extreme: np.ndarray,
    ranges: PlausibleRanges,
    index: int,
) -> bool:
    """Return whether the extremes of column `index` are neither an event nor a larger site."""
    column, mean, std = values[:, index].astype(float), ranges.means[index], ranges.stds[index]
    extremes, others = column[is_extreme], column[~is_extreme & ~np.isnan(column)]
    level = np.median(extremes)
    if is_temperature(spec.columns[index]) and abs(level - mean) > _MAX_TEMPERATURE_SHIFT:
        return True
    if index >= spec.target_count and len(extremes) > len(others):
        targets = values[:, : spec.target_count]
        is_larger = targets > _MIN_MAGNITUDE_RATIO * abs(ranges.means[: spec.target_count])
        if ranges.is_magnitude[index] and 2 * is_larger.sum() < np.isfinite(targets).sum():
            return True
    own_std = max(extremes.std(), others.std() if len(others) else 0)
    if abs(level - mean) < _MIN_SHIFT_IN_STDS * own_std:
        return False
    if abs(abs(level - mean) - _KELVIN_OFFSET) < min(5 * std, 50):
        return True
    smaller, larger = sorted([abs(level), abs(mean)])
    return not ranges.is_magnitude[index] and larger > _MIN_MAGNITUDE_RATIO * smaller


def _validate_targets(spec: FeatureSpec, site: SiteSeries, mask: np.ndarray) -> None:
    for index, target in enumerate(spec.job.target):
        column = spikes.get_raw_values(site)[:, index]
        recent = np.flatnonzero(~np.isnan(column))[-max(spec.season_length, 4) :]
        if len(recent) and mask[recent, index].all():
            raise SkerryError(
                f"{target} at {site.site} is around {np.median(column[recent]):.4g}, far outside "
                "the model's training range, so its unit seems to differ. Convert it to the unit "
                "of the training data."
            )
