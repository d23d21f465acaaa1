"""Scores of fields, from sums over cells that can be summed over owners.

A setting's predictions are too large to keep, so they are represented by these score sums: an
array by origin, condition (original, then swapped inputs), lead, target, area and statistic.
"""

from collections.abc import Iterable

import numpy as np

from skerry.datasets.grid.climatology import Climatology
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.normalization import GridView
from skerry.datasets.grid.records import GridStatistics
from skerry.datasets.grid.regions import SCORECARD_REGIONS, Region
from skerry.storage.serialization import Arrays

OWN_AREA_INDEX, SHARED_AREA_INDEX, FIRST_SCORECARD_INDEX = range(3)
"""The area axis: the owner's cells; the same cells, each weighted by 1 / its number of owners;
then the part of those in each scorecard region."""
AREA_COUNT = FIRST_SCORECARD_INDEX + len(SCORECARD_REGIONS)
SQUARED_ERROR_INDEX, WEIGHT_INDEX = 0, 1
STATISTIC_COUNT = 5
"""The statistic axis: squared error, weight, the product of the predicted and observed anomalies
from climatology, and the square of each."""


class RegionScorer:
    """One owner's observed targets, climatology and area weights."""

    def __init__(self, spec: GridSpec, region: Region, statistics: GridStatistics) -> None:
        grid = region.grid.select_channels(spec.job.target)
        self.view = GridView(spec, grid)
        self.climatology = Climatology(self.view, statistics)
        own_areas = spec.cell_areas[self.view.index]
        shared_areas = own_areas / statistics.owner_counts[self.view.index].clip(1)
        areas = [
            own_areas,
            shared_areas,
            *(shared_areas * grid.build_box_mask(*box) for box in SCORECARD_REGIONS.values()),
        ]
        self._area_weights = np.stack(areas, -1).reshape(own_areas.size, -1)

    @staticmethod
    def from_region(spec: GridSpec, region: Region, statistics: GridStatistics) -> RegionScorer:
        """Return the scorer that `region` has cached for this training period, or a new one."""
        key = "scorer", spec.job.target, statistics.split.start, statistics.split.train_end
        if key not in region.cache:
            region.cache[key] = RegionScorer(spec, region, statistics)
        return region.cache[key]

    def compute_sums(
        self, predicted: np.ndarray, origin_frames: np.ndarray, ticks: np.ndarray
    ) -> np.ndarray:
        """Return the score sums of `predicted` for `ticks`, by origin, target, area and statistic.

        A cell is scored if it was observed both at its tick and in `origin_frames`.
        """
        observed, means = self.view.read_frames(ticks), self.climatology.get_means(ticks)
        is_scored = ~np.isnan(observed + origin_frames)
        has_anomaly = is_scored & ~np.isnan(means)
        error = np.where(is_scored, predicted - observed, 0).astype(np.float64)
        predicted_anomaly, observed_anomaly = (
            np.where(has_anomaly, values - means, 0).astype(np.float64)
            for values in (predicted, observed)
        )
        terms = (
            error * error,
            is_scored,
            predicted_anomaly * observed_anomaly,
            predicted_anomaly * predicted_anomaly,
            observed_anomaly * observed_anomaly,
        )
        sums = [term.reshape(-1, len(self._area_weights)) @ self._area_weights for term in terms]
        return np.stack(sums, -1).reshape(*is_scored.shape[:2], -1, STATISTIC_COUNT)


def compute_grid_scores(sums: np.ndarray) -> Arrays:
    """Return, by metric, a row for each target from one area's `sums`: all leads, then each lead.

    RMSE is the root of the overall mean. ACC is computed per origin and lead, and then averaged.
    """
    scores = {}
    for suffix, condition_sums in zip(("", "_swapped"), sums.swapaxes(0, 1), strict=False):
        # Each is by target, lead and origin.
        squared_error, weight, product, predicted_square, observed_square = condition_sums.T
        variance = predicted_square * observed_square
        has_variance = variance > 0
        acc = np.where(has_variance, product, 0) / np.sqrt(np.where(has_variance, variance, 1))
        scores[f"rmse{suffix}"] = np.sqrt(_compute_ratio_by_lead(squared_error, weight))
        scores[f"acc{suffix}"] = _compute_ratio_by_lead(acc, has_variance)
    return scores


def stack_scores(scores_by_setting: Iterable[Arrays]) -> Arrays:
    """Stack several settings' scores along a new first axis."""
    rows = list(scores_by_setting)
    return {metric: np.stack([row[metric] for row in rows]) for metric in rows[0]}


def _compute_ratio_by_lead(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    numerator, denominator = (
        np.c_[terms.sum((1, 2)), terms.sum(2)] for terms in (numerator, denominator)
    )
    return numerator / np.where(denominator > 0, denominator, np.nan)
