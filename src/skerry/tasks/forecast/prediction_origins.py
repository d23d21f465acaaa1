"""Choosing the origin of each site's forecast from new data."""

import numpy as np

from skerry.data.resampling import SiteSeries
from skerry.errors import InsufficientHistoryError
from skerry.tasks.forecast.feature_spec import COVARIATE_RADIUS, FeatureSpec
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.series.spec import SECONDS_PER_DAY


def find_last_origins(panel: ForecastPanel, target: int, min_length: int) -> np.ndarray:
    """Return each site's last origin with a value of `target` and `min_length` steps of history."""
    observed = np.flatnonzero(~np.isnan(panel.observed_targets[target]))
    origins = []
    for positions in np.split(observed, observed.searchsorted(panel.site_offsets)):
        candidates = panel.select_origin_times(positions)
        if len(candidates) and candidates[-1] - positions[0] + 1 >= min_length:
            origins.append(candidates[-1])
    return np.array(origins, np.int64)


def locate_origins_without_history(panel: ForecastPanel) -> tuple[ForecastPanel, np.ndarray]:
    """Return a panel around each site's origin, and the origins, for a job with no lookback.

    An origin is the first after the delivery of the newest run, or the last with an observation if
    that is later. A site with neither is forecast for its own rows.
    """
    spec, sites = panel.spec, []
    for site, inputs in zip(panel.sites, panel.site_inputs, strict=True):
        ticks = []
        if len(steps := np.flatnonzero(~np.isnan(site.values[:, : spec.target_count]).all(1))):
            ticks.append(_find_origin_tick(spec, site, site.first + steps[-1], -1))
        if inputs.runs and len(inputs.runs.issue_times):
            delivery = inputs.runs.issue_times[-1:] + np.timedelta64(spec.job.nwp_delay)
            nearby = spec.frequency.to_ticks(delivery) + np.arange(-1, 3)
            first = nearby[(site.to_timestamps(nearby) >= delivery).argmax()]
            ticks.append(_find_origin_tick(spec, site, first, 1))
        origin = max(ticks) if ticks else _find_origin_tick(spec, site, site.first - 1, -1)
        steps = origin - site.first + np.arange(-COVARIATE_RADIUS, spec.horizon + 1)
        is_inside = (steps >= 0) & (steps < len(site.values))
        values = np.where(is_inside[:, None], site.values.take(steps, 0, mode="clip"), np.nan)
        sites.append(
            SiteSeries(site.site, origin - COVARIATE_RADIUS, values, site.step, site.phase)
        )
    panel = panel.replace_sites(sites)
    return panel, panel.site_offsets[:-1] + COVARIATE_RADIUS


def _find_origin_tick(spec: FeatureSpec, site: SiteSeries, start: int, direction: int) -> int:
    """Return the nearest tick at one of `origin_times`, from `start` in the sign of `direction`."""
    ticks = start + direction * np.arange(SECONDS_PER_DAY // spec.frequency.seconds + 1)
    if not (matches := spec.match_origin_times(site.to_timestamps(ticks))).any():
        raise InsufficientHistoryError(
            f"no step of {site.site} is at {' or '.join(spec.job.origin_times)}, from which the "
            "model forecasts. Stamp its rows as in training."
        )
    return int(ticks[matches.argmax()])
