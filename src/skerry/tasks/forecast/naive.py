"""The naive forecast: the best of persistence, seasonal repeat and climatology before the test."""

from collections.abc import Mapping
from copy import replace

import numpy as np

from skerry.datasets.directions import wrap_errors
from skerry.datasets.examples import SplitName
from skerry.tasks.base import NaiveModel
from skerry.tasks.forecast.climatology import Climatology, fit_climatology
from skerry.tasks.forecast.examples import ForecastExamples, flatten_leads
from skerry.tasks.forecast.feature_spec import FeatureSpec, find_coprime_stride
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import CLIMATOLOGY, PERSISTENCE, SEASONAL_NAIVE

_METHODS = (PERSISTENCE, SEASONAL_NAIVE, CLIMATOLOGY)
_HALF_WEIGHT_HORIZON_COUNT = 5


class NaiveForecaster(NaiveModel, id="forecast.naive_forecaster"):
    methods: tuple[str, ...]
    """By target."""
    climatology: Climatology | None
    """None if no target uses it."""

    def predict(self, examples: ForecastExamples) -> np.ndarray:
        windows = examples.windows
        forecasts = _compute_naive_forecasts(windows.panel, windows.origins, self.climatology)
        choices = np.array([_METHODS.index(method) for method in self.methods])
        return flatten_leads(np.nan_to_num(np.choose(choices[:, None], forecasts)))

    def refit_climatology(self, panel: ForecastPanel) -> NaiveForecaster:
        """Return the same methods, with the climatology of all of `panel`."""
        return replace(self, climatology=self.climatology and fit_climatology(panel))


def fit_naive_forecaster(
    examples: Mapping[SplitName, ForecastExamples], train_ends: np.ndarray
) -> NaiveForecaster:
    """Choose each target's method on validation rows, or on training rows if it has none.

    `train_ends` has each site's tick after its training period.
    """
    panel = examples["train"].windows.panel
    climatology = fit_climatology(panel, train_ends)
    job = panel.spec.job
    mask = np.isin(job.target, job.directions)[:, None] if job.direction_targets else None
    compute_losses = np.abs if job.loss == "absolute" else np.square
    choices = np.zeros(panel.spec.target_count, int)
    for candidates in (examples["train"], examples["valid"]):
        index = slice(None, None, _compute_subsample_stride(len(candidates), panel.spec))
        origins = candidates.windows.origins[index]
        observed = panel.get_future_targets(origins)
        observed[np.isnan(candidates.get_targets(index)).reshape(observed.shape)] = np.nan
        errors = np.stack(
            [
                np.nansum(
                    compute_losses(wrap_errors(forecast - observed, mask)), (0, 2), np.float64
                )
                for forecast in _compute_naive_forecasts(panel, origins, climatology)
            ]
        )
        choices = np.where(errors.any(0), errors.argmin(0), choices)
    if not panel.spec.lookback:  # The other methods read recent observations.
        choices[:] = _METHODS.index(CLIMATOLOGY)
    methods = tuple(_METHODS[choice] for choice in choices)
    # A model that saw only a few disjoint horizons has learned their weather, not the process.
    split = examples["train"].preprocessor.split
    horizon_count = (split.train_end - split.start) / panel.spec.horizon
    return NaiveForecaster(
        methods=methods,
        climatology=climatology if CLIMATOLOGY in methods else None,
        min_weight=1 / (1 + (max(horizon_count, 0) / _HALF_WEIGHT_HORIZON_COUNT) ** 3),
    )


def _compute_naive_forecasts(
    panel: ForecastPanel, origins: np.ndarray, climatology: Climatology | None
) -> list[np.ndarray]:
    """Return each method's forecast by origin, target and lead. Gaps take the previous one's."""
    season, leads = panel.spec.season_length, np.arange(1, panel.spec.horizon + 1)
    offsets = leads - season * np.ceil(leads / season).astype(int)
    seasonal = panel.forward_filled_targets[:, origins[:, None] + offsets].swapaxes(0, 1)
    persistence = np.broadcast_to(panel.forward_filled_targets.T[origins, :, None], seasonal.shape)
    seasonal = np.where(np.isnan(seasonal), persistence, seasonal)
    means = climatology.predict(panel, origins) if climatology else seasonal
    if climatology and not panel.spec.lookback:
        seasonal = np.broadcast_to(climatology.overall_means[:, None], seasonal.shape)
    return [persistence, seasonal, np.where(np.isnan(means), seasonal, means)]


def _compute_subsample_stride(origin_count: int, spec: FeatureSpec) -> int:
    """Return an origin stride that keeps about a million cells and visits every seasonal phase."""
    cell_count = origin_count * spec.target_count * spec.horizon
    return find_coprime_stride(cell_count // 2**20, spec.season_length)
