"""Each site's mean by month of the year and hour of the day."""

from functools import partial

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.datasets.directions import compute_angles, compute_components
from skerry.storage.records import Record
from skerry.tasks.forecast.panel import ForecastPanel

_MONTH_COUNT, _HOUR_COUNT = 12, 24
_CELL_COUNT = _MONTH_COUNT * _HOUR_COUNT
_MIN_DAYS_FOR_MONTHS = 365


class Climatology(Record, id="forecast.climatology"):
    sites: tuple[str, ...]
    means: np.ndarray
    """By site, target, and month and hour. NaN for a target that the site has no value of."""

    @property
    def overall_means(self) -> np.ndarray:
        """By target, the mean over all sites and cells, or 0."""
        return np.nansum(self.means, (0, 2)) / (~np.isnan(self.means)).sum((0, 2)).clip(1)

    def predict(self, panel: ForecastPanel, origins: np.ndarray) -> np.ndarray:
        """Return means by origin, target and lead, with NaN at a site that is not in `sites`."""
        spec, indices_by_name = panel.spec, {name: i for i, name in enumerate(self.sites)}
        predicted = np.full((len(origins), spec.target_count, spec.horizon), np.nan, np.float32)
        ticks, offsets = panel.get_ticks(origins), origins.searchsorted(panel.site_offsets)
        for site, start, stop in zip(panel.sites, offsets, offsets[1:], strict=False):
            # Without a site column, a site has its file's name, which may change.
            is_only_site = len(self.sites) == len(panel.sites) == 1 and not spec.job.site
            if (
                start < stop
                and (index := 0 if is_only_site else indices_by_name.get(site.site)) is not None
            ):
                first = ticks[start] + 1
                cells = _compute_cells(site, np.arange(first, ticks[stop - 1] + spec.horizon + 1))
                steps = ticks[start:stop, None] + 1 - first + np.arange(spec.horizon)
                predicted[start:stop] = self.means[index][:, cells[steps]].swapaxes(0, 1)
        return predicted


def fit_climatology(panel: ForecastPanel, stops: np.ndarray | None = None) -> Climatology:
    """Fit on each site's steps before its tick in `stops`, or on all of them."""
    means = np.full((len(panel.sites), panel.spec.target_count, _CELL_COUNT), np.nan, np.float32)
    for index, site in enumerate(panel.sites):
        values = site.values[: None if stops is None else max(0, stops[index] - site.first)]
        cells = _compute_cells(site, site.first + np.arange(len(values)))
        for target, column in enumerate(values.T[: panel.spec.target_count]):
            if len(steps := np.flatnonzero(~np.isnan(column))):
                span_days = np.ptp(steps) * panel.spec.frequency.seconds / 86_400
                has_months = bool(span_days >= _MIN_DAYS_FOR_MONTHS)
                fit = partial(_fit_cell_means, cells[steps], has_months=has_months)
                if panel.spec.columns[target] in panel.spec.job.directions:
                    components = compute_components(column[steps])
                    means[index, target] = compute_angles(*map(fit, components))
                else:
                    means[index, target] = fit(column[steps])
    return Climatology(sites=tuple(site.site for site in panel.sites), means=means)


def _fit_cell_means(cells: np.ndarray, values: np.ndarray, has_months: bool) -> np.ndarray:
    """Add the effects of the hour, then of the month and of both, to the mean of `values`."""
    all_cells, means = np.arange(_CELL_COUNT), np.full(_CELL_COUNT, values.mean(dtype=np.float64))
    groupings = [all_cells % _HOUR_COUNT, *[all_cells // _HOUR_COUNT, all_cells] * has_months]
    for group_by_cell in groupings:
        groups, residuals = group_by_cell[cells], values - means[cells]
        counts = np.bincount(groups, minlength=_CELL_COUNT)
        effects = np.bincount(groups, residuals, _CELL_COUNT) / counts.clip(1)
        # James-Stein shrinkage removes effects that are no larger than their noise, as for rain.
        noise = np.count_nonzero(counts) * residuals.var()
        means += effects[group_by_cell] * max(0, 1 - noise / max(counts @ effects**2, 1e-300))
    return means


def _compute_cells(site: SiteSeries, ticks: np.ndarray) -> np.ndarray:
    times = site.to_timestamps(ticks)
    months, hours = (times.astype(f"datetime64[{unit}]").view(np.int64) for unit in "Mh")
    return months % _MONTH_COUNT * _HOUR_COUNT + hours % _HOUR_COUNT
