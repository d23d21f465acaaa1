"""A panel with the cached arrays from which forecast examples are gathered."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from skerry.data.nwp.archive import SiteRuns
from skerry.data.resampling import SiteSeries
from skerry.data.table import SITE_COLUMN, Table
from skerry.datasets.example_schema import CALENDAR_CARDINALITIES
from skerry.tasks.forecast.channels import (
    compute_trailing_fraction,
    forward_fill_gaps,
    write_site_channels,
)
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.lead_spec import LeadSpec
from skerry.tasks.forecast.records import ForecastPreprocessor
from skerry.tasks.series.panel import (
    CYCLE_BY_CALENDAR_FIELD,
    Panel,
    compute_calendar_features,
    compute_site_variables,
)
from skerry.tasks.series.spikes import get_raw_values

_MAX_COVARIATE_Z_SCORE = 10


class SiteInputs(NamedTuple):
    runs: SiteRuns | None
    attributes: tuple[float, ...]
    """The job's `site_attributes`, with NaN where unknown."""


class ForecastPanel(Panel[FeatureSpec]):
    site_inputs: Sequence[SiteInputs] = ()
    """By site."""
    _channel_cache: tuple[bytes, np.ndarray] | None = None
    _window_cache: tuple[ForecastPreprocessor, np.ndarray] | None = None

    @classmethod
    def from_table(cls, spec: FeatureSpec, table: Table) -> Self:
        panel, names = super().from_table(spec, table), spec.job.site_attributes
        runs, attributes = table.nwp.sites if table.nwp else {}, {}
        if names and table.site_attributes is not None:
            rows = table.site_attributes[[SITE_COLUMN, *names]].fill_null(np.nan).rows()
            attributes = {row[0]: row[1:] for row in rows}
        panel.site_inputs = [
            SiteInputs(runs.get(site.site), attributes.get(site.site, (np.nan,) * len(names)))
            for site in panel.sites
        ]
        return panel

    @classmethod
    def from_panels(cls, panels: Sequence[Self]) -> Self:
        pooled = super().from_panels(panels)
        pooled.site_inputs = [inputs for panel in panels for inputs in panel.site_inputs]
        return pooled

    def replace_sites(self, sites: Sequence[SiteSeries]) -> ForecastPanel:
        """Return a panel with other values for the same sites."""
        panel = ForecastPanel(self.spec, sites)
        panel.site_inputs = self.site_inputs
        return panel

    @cached_property
    def lead_spec(self) -> LeadSpec:
        return LeadSpec(self.spec)

    @cached_property
    def nwp_error_cache(self) -> dict[str, list[np.ndarray]]:
        return {}

    @cached_property
    def future_covariates(self) -> np.ndarray:
        """By covariate and position. A rare planned event is no spike, so these are raw values."""
        columns = [self.spec.columns.index(name) for name in self.spec.job.future_covariates]
        by_site = [get_raw_values(site)[:, columns].T for site in self.sites]
        return self.concatenate_sites(by_site, len(columns))

    @cached_property
    def forward_filled_targets(self) -> np.ndarray:
        """`observed_targets`, with the last observed value in each gap."""
        by_site = [
            forward_fill_gaps(self.observed_targets[:, offset : offset + length], length)
            for offset, length in zip(self.site_offsets, self.site_lengths, strict=False)
        ]
        return self.concatenate_sites(by_site, self.spec.target_count)

    @cached_property
    def origin_positions(self) -> np.ndarray:
        """The positions from which a forecast can be trained or scored."""
        is_origin = ~np.isnan(self.observed_targets).all(0)
        if not self.spec.lookback:  # It needs no value at the origin, but one in the horizon.
            ahead = compute_trailing_fraction(is_origin[None, ::-1], self.spec.horizon)[0, ::-1]
            steps = [np.ones((1, length)) for length in self.site_lengths]
            is_origin = (np.roll(ahead, -1) > 0) & (self.concatenate_sites(steps, 1)[0] == 1)
        return self.select_origin_times(np.flatnonzero(is_origin))

    def select_origin_times(self, positions: np.ndarray) -> np.ndarray:
        """Return those of the sorted `positions` that are at one of the job's `origin_times`."""
        if not self.spec.job.origin_times:
            return positions
        times = self.get_timestamps(positions, np.zeros(1, int))[:, 0]
        return positions[self.spec.match_origin_times(times)]

    @cached_property
    def missing_fractions(self) -> np.ndarray:
        """By column and position: 1 if the value is missing, else the last season's fraction."""
        by_site = [site.values.T for site in self.sites]
        is_missing = np.isnan(self.concatenate_sites(by_site, len(self.spec.columns)))
        width = min(self.spec.season_length, self.spec.lookback)
        return np.maximum(is_missing, compute_trailing_fraction(is_missing, width)).astype(
            np.float16
        )

    def get_future_targets(
        self, origins: np.ndarray, targets: slice = slice(None), leads: np.ndarray | None = None
    ) -> np.ndarray:
        """Return observations by origin, target and lead. A target missing at an origin is NaN."""
        observed = self.observed_targets[targets]
        if leads is None:
            windows = sliding_window_view(observed, self.spec.horizon + 1, 1).swapaxes(0, 1)[
                origins
            ]
        else:
            windows = observed[:, origins[:, None] + np.append(0, leads + 1)].swapaxes(0, 1)
        return windows[:, :, 1:] + (0 * windows[:, :, :1] if self.spec.lookback else 0)

    def get_timestamps(self, positions: np.ndarray, leads: np.ndarray) -> np.ndarray:
        """Return the sites' own timestamps by position and lead. `positions` must be sorted."""
        ticks = self.get_ticks(positions)[:, None] + leads
        times = np.empty(ticks.shape, "datetime64[us]")
        offsets = positions.searchsorted(self.site_offsets)
        for site, start, stop in zip(self.sites, offsets, offsets[1:], strict=False):
            site_times = site.to_timestamps(ticks[start:stop].ravel())
            times[start:stop] = site_times.reshape(-1, len(leads))
        return times

    def get_channels(self, outlier_limits: np.ndarray | None) -> np.ndarray:
        """Return values by channel and position, ignoring observations outside `outlier_limits`."""
        key = b"" if outlier_limits is None else outlier_limits.tobytes()
        if self._channel_cache is None or self._channel_cache[0] != key:
            channels = self.concatenate_sites([], len(self.spec.channel_indices))
            self._channel_cache = key, channels
            for site, offset in zip(self.sites, self.site_offsets, strict=False):
                output = channels[:, offset : offset + len(site.values)]
                write_site_channels(self.spec, site, outlier_limits, output)
        return self._channel_cache[1]

    def get_window_features(self, preprocessor: ForecastPreprocessor) -> np.ndarray:
        """Return the columns of `Examples.get_windows` by position, with NaN in unfilled gaps."""
        if self._window_cache is None or self._window_cache[0] is not preprocessor:
            self._window_cache = preprocessor, self._compute_window_features(preprocessor)
        return self._window_cache[1]

    def _compute_window_features(self, preprocessor: ForecastPreprocessor) -> np.ndarray:
        spec, (centers, scales) = self.spec, preprocessor.window_scaling[:, :, None]
        values = (self._compute_variables(preprocessor.outlier_limits) - centers) * scales
        is_observed, covariates = ~np.isnan(values), values[spec.target_count :]
        covariates.clip(-_MAX_COVARIATE_Z_SCORE, _MAX_COVARIATE_Z_SCORE, out=covariates)
        for offset, length in zip(self.site_offsets, self.site_lengths, strict=False):
            site_values = values[:, offset : offset + length]
            site_values[:] = forward_fill_gaps(site_values, spec.job.fill or 0)
        used_cycles = {
            feature.cycle
            for feature, scale in zip(spec.inputs, preprocessor.input_scales, strict=True)
            if scale
        }
        calendar_mask = [cycle in used_cycles for cycle in CYCLE_BY_CALENDAR_FIELD.values()]
        calendar = self._calendar_features * calendar_mask
        return np.concatenate([values.T, is_observed.T, calendar], 1, dtype=np.float32)

    def _compute_variables(self, outlier_limits: np.ndarray | None) -> np.ndarray:
        """Return values by variable and position, with NaN in gaps and outside `outlier_limits`."""
        by_site = [
            np.array(compute_site_variables(self.spec, site, outlier_limits)) for site in self.sites
        ]
        return self.concatenate_sites(by_site, len(self.spec.variables))

    @cached_property
    def _calendar_features(self) -> np.ndarray:
        """By position and calendar field. The padding before a site continues its timestamps."""
        features = np.zeros((self.site_offsets[-1], len(CALENDAR_CARDINALITIES)), np.int8)
        padding = self.site_offsets[0]
        for site, offset in zip(self.sites, self.site_offsets, strict=False):
            length = len(site.values)
            times = site.to_timestamps(site.first + np.arange(-padding, length))
            features[offset - padding : offset + length] = compute_calendar_features(times)
        return features
