"""Computing the features of `LeadSpec` at a set of origins."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.data.nwp.archive import HOUR
from skerry.datasets.examples import LeadInputs
from skerry.tasks.forecast import holiday_calendar
from skerry.tasks.forecast.channels import compute_trailing_mean
from skerry.tasks.forecast.feature_spec import COVARIATE_RADIUS
from skerry.tasks.forecast.lead_spec import SeriesFeature
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import LeadAvailability
from skerry.tasks.series.panel import to_epoch_seconds
from skerry.tasks.series.spec import SECONDS_PER_DAY


@dataclass(frozen=True, eq=False)
class LeadWindows:
    """The NWP and the future covariates over each origin's horizon."""

    panel: ForecastPanel
    origins: np.ndarray
    availability: LeadAvailability | None = None
    """None while it is being fitted."""
    drops_inputs: bool = False
    """Whether the NWP or, in a job without it, the future covariates count as missing."""

    @cached_property
    def has_nwp(self) -> np.ndarray:
        """By origin and lead, like the next three."""
        if self.drops_inputs or not self.panel.spec.job.nwp_variables:
            return np.zeros((len(self.origins), self.panel.spec.horizon), bool)
        is_present = ~np.isnan(self.nwp_values)
        required = self.availability.required_nwp_mask if self.availability else slice(0)
        return is_present.any(0) & is_present[required].all(0)

    @cached_property
    def run_ages(self) -> np.ndarray:
        """The hours from the delivery of the run to the origin. NaN where there is none."""
        hours = (self.times[:, 1:] - self.times[:, :1]) / HOUR
        delay = np.timedelta64(self.panel.spec.job.nwp_delay) / HOUR
        return (self._nwp_window[1] - hours - delay).round(2)

    @cached_property
    def has_covariates(self) -> np.ndarray:
        if self.drops_inputs and not self.panel.spec.job.nwp_variables:
            return np.zeros_like(self.has_nwp)
        is_missing = self._missing_covariates
        return ~is_missing.all(0) if len(is_missing) else np.ones_like(self.has_nwp)

    @property
    def lacks_some_covariate(self) -> np.ndarray:
        return np.asarray(self._missing_covariates.any(0))

    @property
    def nwp_values(self) -> np.ndarray:
        """By variable, origin and lead."""
        start = self.panel.lead_spec.nwp_radius + 1
        return self._nwp_window[0][..., start : start + self.panel.spec.horizon]

    @property
    def covariate_values(self) -> np.ndarray:
        """By covariate, origin and lead."""
        return self._covariate_window[..., COVARIATE_RADIUS + 1 :]

    @cached_property
    def times(self) -> np.ndarray:
        """By origin, its time and then each lead's."""
        return self._get_times(np.arange(self.panel.spec.horizon + 1))

    def compute_lead_inputs(self, latest: np.ndarray, units: np.ndarray) -> LeadInputs:
        """`latest` and `units` are by origin and target. They scale the NWP of a target."""
        panel = self.panel
        shape = len(panel.lead_spec.schema.features), len(self.origins), panel.spec.horizon
        values = np.empty(shape, np.float32)
        for output, feature in zip(values, self._iterate_features(latest, units), strict=True):
            output[:] = feature
        codes = np.array([zlib.crc32(site.site.encode()) for site in panel.sites])
        return LeadInputs(
            values.transpose(1, 2, 0), self.has_nwp, self.has_covariates, codes[self._site_indices]
        )

    def _iterate_features(self, latest: np.ndarray, units: np.ndarray) -> Iterator[np.ndarray]:
        """Yield arrays that broadcast by origin and lead."""
        panel, job, lead_spec = self.panel, self.panel.spec.job, self.panel.lead_spec
        assert self.availability
        if job.nwp_variables:
            yield from self._iterate_nwp_features(latest, units)
        if job.future_covariates:
            series = dict(zip(job.future_covariates, self._covariate_window, strict=True))
            yield from _iterate_statistics(
                lead_spec.covariate_features, series, COVARIATE_RADIUS, panel.spec.horizon
            )
        if job.holidays:
            yield from self._iterate_holiday_features(job.holidays)
        seconds = to_epoch_seconds(self.times[:, 1:])
        for index in lead_spec.calendar_indices:
            channel = panel.spec.inputs[index].value.channel
            if self.availability.calendar_mask[index]:
                angles = (seconds % channel.width * (2 * np.pi / channel.width)).astype(np.float32)
                yield np.sin(angles) if channel.transform == "sin" else np.cos(angles)
            else:
                yield np.zeros(1)
        if job.site_attributes:
            attributes = np.array([inputs.attributes for inputs in panel.site_inputs])
            yield from attributes[self._site_indices].T[..., None]

    def _iterate_nwp_features(self, latest: np.ndarray, units: np.ndarray) -> Iterator[np.ndarray]:
        spec, lead_spec = self.panel.spec, self.panel.lead_spec
        series = dict(zip(spec.job.nwp_variables, self._nwp_window[0], strict=True))
        for name, target in lead_spec.targets_by_variable.items():
            series[name] = (series[name] - latest[:, [target]]) / units[:, [target]]
        yield from _iterate_statistics(
            lead_spec.nwp_features, series, lead_spec.nwp_radius, spec.horizon
        )
        origins = self.origins[:, None]
        same_phase = origins - (-np.arange(1, spec.horizon + 1) % spec.season_length)
        for name in lead_spec.error_variables:
            unit = units[:, [lead_spec.targets_by_variable[name]]]
            *recent_means, phase_means = _get_error_means(self.panel, name)
            yield from (means[origins] / unit for means in recent_means)
            yield phase_means[same_phase] / unit
        yield self._nwp_window[1]
        yield self.run_ages

    def _iterate_holiday_features(self, code: str) -> Iterator[np.ndarray]:
        spec = self.panel.spec
        conventions = spec.job.conventions
        offset = conventions.utc_offset if conventions and conventions.is_utc else 0
        days = (self.times + np.timedelta64(offset or 0, "s")).astype("M8[D]")
        span = np.timedelta64(max(1, spec.frequency.base.seconds // SECONDS_PER_DAY), "D")
        valid_days = days[:, 1:]
        for starts in (valid_days, valid_days - span, valid_days + span, days[:, :1]):
            yield from holiday_calendar.compute_day_fractions(code, starts, span)

    @cached_property
    def _site_indices(self) -> np.ndarray:
        return self.panel.get_site_indices(self.origins)

    def _get_times(self, offsets: np.ndarray) -> np.ndarray:
        order = self.origins.argsort(kind="stable")
        return self.panel.get_timestamps(self.origins[order], offsets)[order.argsort()]

    @cached_property
    def _nwp_window(self) -> tuple[np.ndarray, np.ndarray]:
        """Values by variable, origin and step from `-nwp_radius`, and the runs' leads in hours."""
        panel, job = self.panel, self.panel.spec.job
        radius, horizon = panel.lead_spec.nwp_radius, panel.spec.horizon
        times = self._get_times(np.arange(-radius, horizon + radius + 1))
        values = np.full((len(job.nwp_variables), *times.shape), np.nan, np.float32)
        lead_hours = np.full(times.shape, np.nan, np.float32)
        for site_index in () if self.drops_inputs else np.unique(self._site_indices):
            if runs := panel.site_inputs[site_index].runs:
                rows = np.flatnonzero(self._site_indices == site_index)
                selected, lead_hours[rows] = runs.select_values(
                    times[rows, radius], times[rows], job.nwp_delay
                )
                values[:, rows] = selected.transpose(2, 0, 1)
        return values, lead_hours[:, radius + 1 : radius + 1 + horizon]

    @cached_property
    def _covariate_window(self) -> np.ndarray:
        """By covariate, origin and step from `-COVARIATE_RADIUS`."""
        offsets = np.arange(-COVARIATE_RADIUS, self.panel.spec.horizon + 1)
        values = self.panel.future_covariates[:, self.origins[:, None] + offsets]
        if self.availability:
            is_sparse = self.availability.sparse_covariate_mask[:, None, None]
            np.copyto(values, 0, where=is_sparse & np.isnan(values))
        return values

    @cached_property
    def _missing_covariates(self) -> np.ndarray:
        """By covariate that is not sparse, origin and lead."""
        assert self.availability
        return np.isnan(self.covariate_values[~self.availability.sparse_covariate_mask])


def _iterate_statistics(
    features: Sequence[SeriesFeature], series: dict[str, np.ndarray], radius: int, horizon: int
) -> Iterator[np.ndarray]:
    """Each of `series` is by origin and step, and starts `radius` steps before the origin."""
    totals: dict[str, np.ndarray] = {}

    def shift_steps(values: np.ndarray, offset: int) -> np.ndarray:
        return values[..., radius + 1 + offset : radius + 1 + offset + horizon]

    for name, component, statistic, start, stop in features:
        values, current = series[name], shift_steps(series[name], 0)
        if component:
            yield (np.sin if component == "sin" else np.cos)(np.radians(current))
        elif statistic == "value":  # Beyond the end of a run, the nearest value stands in.
            shifted = shift_steps(values, start)
            for offset in range(start, 0, -1 if start > 0 else 1):
                nearer = shift_steps(values, offset - np.sign(offset))
                shifted = np.where(np.isnan(shifted), nearer, shifted)
            yield shifted
        elif statistic == "change since origin":
            yield current - values[:, [radius]]
        else:
            if name not in totals:
                filled = np.where(np.isnan(values), 0, values).astype(np.float64)
                powers = np.stack([~np.isnan(values), filled, filled**2])
                totals[name] = np.pad(powers.cumsum(2), [(0, 0), (0, 0), (1, 0)])
            cumulative = totals[name][: 3 if statistic == "std" else 2]
            is_window = statistic != "mean since origin"
            earlier = shift_steps(cumulative, start) if is_window else cumulative[..., [radius + 1]]
            count, *sums = shift_steps(cumulative, stop + 1) - earlier
            mean, *squares = sums / np.where(count > 0, count, np.nan)
            yield np.sqrt((squares[0] - mean**2).clip(0)) if squares else mean


def _get_error_means(panel: ForecastPanel, variable: str) -> list[np.ndarray]:
    """Return by position the error of `variable`, and its means over a season, lookback and phase.

    Each step's error is that of the newest run that had been delivered by that step.
    """
    if variable not in panel.nwp_error_cache:
        spec, job, by_site = panel.spec, panel.spec.job, []
        for site, inputs in zip(panel.sites, panel.site_inputs, strict=True):
            errors = np.full((1, len(site.values)), np.nan)
            if inputs.runs:
                times = site.to_timestamps(site.first + np.arange(len(site.values)))
                values = inputs.runs.select_values(times, times[:, None], job.nwp_delay)[0]
                observed = site.values[:, panel.lead_spec.targets_by_variable[variable]]
                errors[0] = values[:, 0, job.nwp_variables.index(variable)] - observed
            by_site.append(errors)
        errors, season = panel.concatenate_sites(by_site, 1)[0], spec.season_length
        windows = (
            (min(season, spec.lookback), 1),
            (spec.lookback, 1),
            (max(spec.lookback // season, 1), season),
        )
        means = [compute_trailing_mean(errors, count, stride) for count, stride in windows]
        panel.nwp_error_cache[variable] = [errors, *means]
    return panel.nwp_error_cache[variable]
