"""Masked site series, and the cells in them that are to be filled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.tasks.impute.feature_spec import DEPTH_LEVEL_COUNT, ImputationSpec
from skerry.tasks.impute.interpolation import GapEndpoints, compute_centered_mean, interpolate_gaps
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.series.panel import compute_site_variables

COVARIATE_LEVEL_COUNT = 3
"""At a cell's step, none, some or nearly all of the site's other variables are observed."""


@dataclass(frozen=True)
class MaskedSeries:
    """A site as a model sees it. Masked values are NaN in `visible`, so they cannot leak."""

    site_index: int
    visible: SiteSeries
    query_mask: np.ndarray
    """The cells to fill, by step and target."""
    ground_truth: np.ndarray
    """The masked values, by step and target."""

    @classmethod
    def from_mask(
        cls, site_index: int, series: SiteSeries, mask: np.ndarray, target_count: int
    ) -> Self:
        visible = np.where(mask, np.nan, series.values)
        ground_truth = np.where(mask[:, :target_count], series.values[:, :target_count], np.nan)
        query_mask = ~np.isnan(ground_truth) & ~np.isnan(visible[:, :target_count]).all(0)
        return cls(site_index, replace(series, values=visible), query_mask, ground_truth)

    def select_steps(self, step_mask: np.ndarray) -> Self:
        return replace(self, query_mask=self.query_mask & step_mask[:, None])

    @cached_property
    def query_steps(self) -> np.ndarray:
        """The steps that have a cell to fill."""
        return np.flatnonzero(self.query_mask.any(1))

    def compute_variables(self, spec: ImputationSpec, steps: slice = slice(None)) -> np.ndarray:
        """Return the visible values by step and variable, with directions as vectors."""
        series = replace(self.visible, values=self.visible.values[steps])
        return np.stack(compute_site_variables(spec, series), 1)


class GapCells:
    """Arrays with a row for each query step of some sites, and a column for each target.

    Everything except `ground_truth` is computed from visible values.
    """

    def __init__(self, spec: ImputationSpec, sites: Sequence[MaskedSeries]) -> None:
        self.site_offsets = np.cumsum([0, *(len(series.query_steps) for series in sites)])
        """Each site's first row, followed by the row count."""
        row_count = self.site_offsets[-1]
        shape = row_count, spec.target_count
        self.site_indices, self.ticks = np.zeros((2, row_count), np.int64)
        self.ground_truth = np.full(shape, np.nan, np.float32)
        self.query_mask = np.zeros(shape, bool)
        self.has_negative_values, self.has_values_above_100 = np.zeros((2, *shape), bool)
        """Both describe all of the site's visible values."""
        self.interpolated, self.gap_depths, self.volatility = np.zeros((3, *shape), np.float32)
        """`volatility` is the local mean of the absolute change per step."""
        self.gap_lengths = np.zeros(shape, np.int32)
        self.covariate_levels = np.zeros(row_count, np.int8)
        offsets = self.site_offsets
        for series, start, stop in zip(sites, offsets, offsets[1:], strict=False):
            self._populate_site_rows(spec, series, slice(start, stop))

    def __len__(self) -> int:
        return len(self.ticks)

    def compute_error_group_codes(self) -> list[np.ndarray]:
        """Return group codes by target, depth and covariate level, then by target and depth."""
        targets = np.arange(self.gap_depths.shape[1])
        coarse_codes = targets * DEPTH_LEVEL_COUNT + self.gap_depths.round().astype(np.int32)
        return [
            coarse_codes * (COVARIATE_LEVEL_COUNT + 1) + level
            for level in (self.covariate_levels[:, None], COVARIATE_LEVEL_COUNT)
        ]

    def apply_corrections(
        self, corrections: np.ndarray, preprocessor: ImputationPreprocessor
    ) -> np.ndarray:
        """Add scaled `corrections` to the interpolation."""
        units = preprocessor.variable_units[: len(preprocessor.is_nonnegative)]
        # A locally constant series, such as rain in a dry spell, gets no correction.
        return self.interpolated + corrections * units * (self.volatility != 0)

    def clip_values(self, values: np.ndarray, preprocessor: ImputationPreprocessor) -> np.ndarray:
        """Clip `values` to each target's valid range, and zero the cells that are not queried."""
        minimum = np.where(preprocessor.is_nonnegative & ~self.has_negative_values, 0, -np.inf)
        maximum = np.where(preprocessor.is_percentage & ~self.has_values_above_100, 100, np.inf)
        return np.where(self.query_mask, values.clip(minimum, maximum), 0).astype(np.float32)

    def _populate_site_rows(self, spec: ImputationSpec, series: MaskedSeries, rows: slice) -> None:
        steps, values = series.query_steps, series.visible.values
        targets, is_observed = values[:, : spec.target_count], ~np.isnan(values)
        self.site_indices[rows], self.ticks[rows] = series.site_index, series.visible.first + steps
        self.query_mask[rows] = query_mask = series.query_mask[steps]
        self.ground_truth[rows] = np.where(query_mask, series.ground_truth[steps], np.nan)
        self.has_negative_values[rows] = (targets < 0).any(0)
        self.has_values_above_100[rows] = (targets > 100).any(0)
        observed_fraction = is_observed[steps].sum(1) / max(is_observed.any(0).sum() - 1, 1)
        self.covariate_levels[rows] = np.digitize(observed_fraction, [1e-9, 0.7])
        changes = abs(np.diff(interpolate_gaps(targets), axis=0, prepend=np.float32(np.nan)))
        changes[np.isnan(targets)] = np.nan
        radius = max(2 * spec.season_length, spec.max_gap_length)
        self.volatility[rows] = compute_centered_mean(changes, radius)[steps]
        for target in np.flatnonzero(query_mask.any(0)):
            indices, column = np.flatnonzero(query_mask[:, target]), targets[:, target]
            endpoints = GapEndpoints.from_column(column, steps[indices])
            self.interpolated[rows][indices, target] = endpoints.interpolate_column(column)
            self.gap_depths[rows][indices, target] = spec.compute_gap_depth(endpoints.distance)
            self.gap_lengths[rows][indices, target] = endpoints.length
