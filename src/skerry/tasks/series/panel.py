"""An owner's sites, concatenated along time at the job's frequency."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from skerry.data.resampling import SiteSeries, build_site_series
from skerry.data.table import Table
from skerry.datasets.example_schema import CALENDAR_CARDINALITIES
from skerry.datasets.examples import SplitName
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.time_splits import TimeSplit, get_split_boundaries
from skerry.tasks.series.spec import SeriesSpec
from skerry.tasks.series.spikes import remove_spikes

CYCLE_BY_CALENDAR_FIELD = dict(
    zip(CALENDAR_CARDINALITIES, ("hour", "hour", "weekday", "season", "season"), strict=True)
)


class SiteBoundaries(NamedTuple):
    """The fields of `SplitBoundaries`, each as an array of ticks by site."""

    start: np.ndarray
    train_end: np.ndarray
    valid_start: np.ndarray
    test_start: np.ndarray
    end: np.ndarray

    def get_period(self, split_name: SplitName) -> tuple[np.ndarray, np.ndarray]:
        """Return each site's first tick in a split, and the tick after its last."""
        return {
            "train": (self.start, self.train_end),
            "valid": (self.valid_start, self.test_start),
            "test": (self.test_start, self.end),
            "all": (self.start, self.end),
            "past": (self.start, self.test_start),
        }[split_name]


class Panel[S: SeriesSpec]:
    """A position is one site at one step. Empty positions pad the sites apart."""

    def __init__(self, spec: S, sites: Sequence[SiteSeries], members: Sequence[Self] = ()) -> None:
        """`members` are the owners' panels whose sites a pooled panel holds."""
        self.spec, self.sites, self._members = spec, sites, members
        self.tick_range = (
            min(site.first for site in sites),
            max(site.first + len(site.values) - 1 for site in sites),
        )
        self.site_lengths = np.array([len(site.values) for site in sites], np.int64)
        padding = spec.site_padding
        self.site_offsets = padding + np.append(0, (self.site_lengths + padding).cumsum())
        """Each site's first position, followed by the position count."""

    @classmethod
    def from_table(cls, spec: S, table: Table) -> Self:
        sites = build_site_series(table, spec.frequency, spec.columns, spec.job)
        return cls(spec, [remove_spikes(spec, site) for site in sites])

    @classmethod
    def from_panels(cls, panels: Sequence[Self]) -> Self:
        sites = [site for panel in panels for site in panel.sites]
        return cls(panels[0].spec, sites, panels)

    def get_site_boundaries(self, split: TimeSplit, *, validating: bool = False) -> SiteBoundaries:
        """Return each site's boundaries, which are those of its owner."""
        if self._members:
            by_owner = [
                member.get_site_boundaries(split, validating=validating) for member in self._members
            ]
            return SiteBoundaries(*np.hstack(by_owner))
        boundaries = get_split_boundaries(
            self.spec.job, split, self.tick_range, self._observed_ticks, validating=validating
        )
        return SiteBoundaries(*np.tile(boundaries, (len(self.sites), 1)).T)

    @cached_property
    def _observed_ticks(self) -> np.ndarray:
        """The sorted, distinct ticks at which some site has a target."""
        by_site = [
            site.first + np.flatnonzero(~np.isnan(site.values[:, : self.spec.target_count]).all(1))
            for site in self.sites
        ]
        return np.unique(np.concatenate(by_site))

    @cached_property
    def observed_targets(self) -> np.ndarray:
        """By target and position, without gap filling or outlier removal."""
        count = self.spec.target_count
        return self.concatenate_sites([site.values[:, :count].T for site in self.sites], count)

    def get_site_indices(self, positions: np.ndarray) -> np.ndarray:
        return self.site_offsets.searchsorted(positions, "right") - 1

    def get_ticks(self, positions: np.ndarray) -> np.ndarray:
        site_indices = self.get_site_indices(positions)
        first_ticks = np.array([site.first for site in self.sites], np.int64)
        return positions - self.site_offsets[site_indices] + first_ticks[site_indices]

    def slice_sites(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """Return each site's values, by step and column, from its start tick to its stop tick."""
        return [
            site.values[max(0, start - site.first) : max(0, stop - site.first)]
            for site, start, stop in zip(self.sites, starts, stops, strict=True)
        ]

    def get_period_values(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the results of `slice_sites`, concatenated."""
        return np.concatenate(self.slice_sites(starts, stops))

    def get_training_values(self, split: TimeSplit) -> np.ndarray:
        """Return all sites' values in the training period, by step and column."""
        return self.get_period_values(*self.get_site_boundaries(split).get_period("train"))

    def compute_target_stds(self, boundaries: SiteBoundaries) -> np.ndarray:
        """Return the standard deviation before validation by site and target, with NaN for 0."""
        stds = np.array(
            [
                compute_mean_and_std(compute_moments(values[:, : self.spec.target_count].T))[1]
                for values in self.slice_sites(boundaries.start, boundaries.valid_start)
            ]
        )
        return np.where(stds > 0, stds, np.nan)

    def concatenate_sites(self, site_arrays: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        """Join one array per site, by row and step, into a NaN-padded array by row and position."""
        joined = np.full((row_count, self.site_offsets[-1]), np.nan, np.float32)
        for values, offset in zip(site_arrays, self.site_offsets, strict=False):
            joined[:, offset : offset + values.shape[1]] = values
        return joined


def compute_calendar_features(times: np.ndarray) -> np.ndarray:
    """Return the fields of `CALENDAR_CARDINALITIES` for each of `times`."""
    dates, month_starts = times.astype("datetime64[D]"), times.astype("datetime64[M]")
    minutes = times.astype("datetime64[m]").view(np.int64)
    weekday = (dates.view(np.int64) + 3) % 7  # 1970-01-01 was a Thursday.
    day, month = (dates - month_starts).view(np.int64), month_starts.view(np.int64) % 12
    return np.stack([minutes % 60, minutes // 60 % 24, weekday, day, month], 1)


def compute_site_variables(
    spec: SeriesSpec, site: SiteSeries, outlier_limits: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return a series for each of `spec.variables`, with NaN outside `outlier_limits`."""
    values = site.values
    if outlier_limits is not None:
        lower, upper = outlier_limits
        values = np.where((values < lower) | (values > upper), np.nan, values)
    columns = dict(zip(spec.columns, values.T.astype(np.float64, order="C"), strict=True))
    variables = [columns[column] for column, _ in spec.variables]
    speed = columns.get(spec.wind_speed_column or "", 1)
    for index, (column, component) in enumerate(spec.variables):
        if component:
            project = np.sin if component == "east" else np.cos
            length = 1 if column in spec.job.target else speed
            variables[index] = project(np.radians(variables[index])) * length
    return variables


def to_epoch_seconds(times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[s]").view(np.int64)
