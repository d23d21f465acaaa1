"""A grid's examples: short rollouts for training, and full-horizon rollouts for scoring."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from math import ceil

import numpy as np

from skerry.data.grids import Grid
from skerry.data.grids.times import format_timestamp
from skerry.datasets.examples import Examples, RowIndex
from skerry.datasets.grid.feature_spec import SECONDS_PER_DAY, GridSpec
from skerry.datasets.grid.input_perturbation import perturb_frames
from skerry.datasets.grid.normalization import ScaledGridView, StepFunction
from skerry.datasets.grid.records import ForecastMaps, GridPreprocessor
from skerry.datasets.grid.regions import Region
from skerry.datasets.grid.scoring import AREA_COUNT, STATISTIC_COUNT, RegionScorer
from skerry.storage.serialization import Arrays, pack_state

RolloutFunction = Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]
"""Yields each lead's fields over a view, given the history frames and their origins."""

NON_TARGET_LOSS_WEIGHT = 0.25
"""The loss weight of a channel that is not a target, relative to a target's."""
_MAX_BATCH_CELLS, _MAX_CACHED_ROLLOUTS, _MAX_MAP_COLUMNS, _MAP_LEAD_COUNT = 50_000, 4, 180, 3


def create_scaled_view(
    spec: GridSpec, grid: Grid, preprocessor: GridPreprocessor
) -> ScaledGridView:
    return ScaledGridView(
        spec, grid, preprocessor.normalization, preprocessor.statistics.has_seasons
    )


def compute_loss_scale(tendency_scales: np.ndarray, target_count: int) -> np.ndarray:
    """Return, by channel and row, the factor from a normalized field to the units of the loss."""
    weights = np.where(np.arange(len(tendency_scales)) < target_count, 1, NON_TARGET_LOSS_WEIGHT)
    scale = np.sqrt(weights / weights.mean())[:, None] / tendency_scales
    return scale.astype(np.float32)[..., None]


class RolloutTrainingExamples(Examples):
    """Rollouts of `rollout_steps` from each origin.

    The input channels are the history frames, each step's auxiliary inputs, the square root of
    each cell's area, and the row and column of the view's offset. The targets are each step's
    frame, multiplied by that square root and by `compute_loss_scale`.
    """

    def __init__(
        self,
        input_view: ScaledGridView,
        target_view: ScaledGridView,
        tendency_scales: np.ndarray,
        domain_mask: np.ndarray,
        origins: np.ndarray,
    ) -> None:
        """`domain_mask` marks the cells in which the owner has values."""
        self._input_view, self._target_view, self._origins = input_view, target_view, origins
        self._spec, self._tendency_scales = input_view.spec, tendency_scales
        areas = self._spec.cell_areas
        self.box = (*input_view.offset, *input_view.grid.shape)
        self.weight = max(1, round(1e5 * float((areas * domain_mask).mean())))
        self._sqrt_areas = np.sqrt(areas / areas[domain_mask > 0].mean()).astype(np.float32)

    def __len__(self) -> int:
        return len(self._origins)

    def sample_indices(self, rng: np.random.Generator, count: int) -> np.ndarray:
        steps = self._origins - self._input_view.start
        return self._input_view.grid.shuffle_steps(steps, rng)[:count] - steps[0]

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        view, origins = self._input_view, self._origins[index]
        ticks = view.get_history_ticks(origins)
        frames = view.scale_frames(view.read_frames(ticks), ticks)
        frames = frames.reshape(len(origins), -1, *view.grid.shape)
        auxiliary_inputs = [
            view.build_auxiliary_inputs(origins + step) for step in range(self._spec.rollout_steps)
        ]
        geometry = np.broadcast_arrays(self._sqrt_areas[view.index], *view.offset)
        tiled_geometry = np.tile(np.array(geometry, np.float32), (len(origins), 1, 1, 1))
        return np.concatenate([frames, *auxiliary_inputs, tiled_geometry], 1)

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        view, spec = self._target_view, self._spec
        ticks = self._origins[index][:, None] + np.arange(1, spec.rollout_steps + 1)
        scale = compute_loss_scale(self._tendency_scales, spec.target_count)[:, view.rows]
        frames = view.scale_frames(view.read_frames(ticks), ticks)
        return frames * (scale * self._sqrt_areas[view.index])


class RolloutInferenceExamples(Examples):
    """Origins of autoregressive forecasts, which are too large for `get_inputs` to return."""

    def __init__(self, view: ScaledGridView, origins: np.ndarray, lead_count: int) -> None:
        self.view, self.origins, self.lead_count = view, origins, lead_count

    def __len__(self) -> int:
        return len(self.origins)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        raise NotImplementedError

    get_targets = get_inputs

    def run_rollouts(self, step_function: StepFunction, weights: Arrays) -> np.ndarray:
        """Return the predictions of `step_function`, whose `weights` may serve as a cache key."""
        history = self.view.read_frames(self.view.get_history_ticks(self.origins))
        rollout = self.view.iterate_rollout(step_function, history, self.origins, self.lead_count)
        return np.where(np.isnan(history[:, -1:]), np.nan, np.stack(list(rollout), 1))


class RolloutEvaluationExamples(RolloutInferenceExamples):
    """Origins whose forecasts are reduced to score sums, one lead at a time."""

    def __init__(
        self,
        view: ScaledGridView,
        origins: np.ndarray,
        lead_count: int,
        region: Region,
        preprocessor: GridPreprocessor,
        *,
        swap_fraction: float = 0,
        is_view_shared: bool = False,
    ) -> None:
        """If `is_view_shared`, all simulated owners have this view and reuse one rollout."""
        super().__init__(view, origins, lead_count)
        self.region, self.preprocessor, self._swap_fraction = region, preprocessor, swap_fraction
        self._shared_domain = region.simulated_domain if is_view_shared else None

    @property
    def scorer(self) -> RegionScorer:
        return self._get_scorer(self.region)

    def run_rollouts(self, step_function: StepFunction, weights: Arrays) -> np.ndarray:
        def iterate_forecasts(history: np.ndarray, origins: np.ndarray) -> Iterator[np.ndarray]:
            return self.view.iterate_rollout(step_function, history, origins, self.lead_count)

        regions = self._shared_domain.regions if self._shared_domain else [self.region]
        lru_cache = (self._shared_domain or self.region).cache.setdefault("rollouts", {})
        key = self._compute_cache_key(weights)
        sums = lru_cache.pop(key, None) or self._compute_region_sums(iterate_forecasts, regions)
        lru_cache[key] = sums
        if len(lru_cache) > _MAX_CACHED_ROLLOUTS:
            del lru_cache[next(iter(lru_cache))]
        return sums[regions.index(self.region)]

    def compute_score_sums(self, iterate_forecasts: RolloutFunction) -> np.ndarray:
        """Return the owner's score sums for a forecast that needs no model."""
        return self._compute_region_sums(iterate_forecasts, [self.region])[0]

    def build_report_maps(self, step_function: StepFunction) -> ForecastMaps | None:
        """Return the first observed origin's forecast at a few leads, if there is one."""
        view, own_view, spec = self.view, self.scorer.view, self.view.spec
        origin = self.origins[(self.origins >= own_view.start) & (self.origins < own_view.end)][:1]
        if not len(origin):
            return None
        first_lead = min(self.lead_count, max(1, SECONDS_PER_DAY // spec.frequency.seconds))
        leads = np.linspace(first_lead, self.lead_count, _MAP_LEAD_COUNT)
        leads = np.unique(leads.round().astype(int))
        history = view.read_frames(view.get_history_ticks(origin))
        rollout = view.iterate_rollout(step_function, history, origin, self.lead_count)
        frames = [
            fields[0, : spec.target_count]
            for lead, fields in enumerate(rollout, 1)
            if lead in leads
        ]
        observed = own_view.read_frames(origin + leads)
        predicted = spec.pad_to_domain(view.grid, np.stack(frames))[..., *own_view.index]
        rows, columns = own_view.rows, own_view.index[1]
        stride = ceil(spec.shape[1] / _MAX_MAP_COLUMNS)
        sampled_cells = np.ix_(rows % stride == 0, columns % stride == 0)
        return ForecastMaps(
            origin=format_timestamp(own_view.get_timestamps(origin)[0]),
            leads=tuple(int(lead) for lead in leads),
            rows=rows[rows % stride == 0],
            columns=columns[columns % stride == 0],
            predicted=np.where(np.isnan(observed), np.nan, predicted)[..., *sampled_cells],
            observed=observed[..., *sampled_cells],
        )

    def _get_scorer(self, region: Region) -> RegionScorer:
        return RegionScorer.from_region(self.view.spec, region, self.preprocessor.statistics)

    def _compute_cache_key(self, weights: Arrays) -> str:
        arguments = {
            "job": self.view.spec.job.model_dump_json(),
            "origins": self.origins,
            "lead_count": self.lead_count,
            "swap_fraction": self._swap_fraction,
            # This flag only selects the view, and each view has its own cache.
            "preprocessor": replace(self.preprocessor, uses_own_cells_only=False),
            "weights": weights,
        }
        return hashlib.sha256(pack_state(arguments)).hexdigest()

    def _compute_region_sums(
        self, iterate_forecasts: RolloutFunction, regions: Sequence[Region]
    ) -> list[np.ndarray]:
        """Return the score sums of each of `regions`, from one pass over the forecasts."""
        view, spec = self.view, self.view.spec
        condition_count = 1 + bool(self._swap_fraction)
        shape = (condition_count, self.lead_count, spec.target_count, AREA_COUNT, STATISTIC_COUNT)
        region_sums = [np.zeros((len(self), *shape)) for _ in regions]
        for batch in self.iterate_batches(ceil(_MAX_BATCH_CELLS / np.prod(view.grid.shape))):
            origins, scorers = self.origins[batch], list(map(self._get_scorer, regions))
            origin_frames = [scorer.view.read_frames(origins) for scorer in scorers]
            ticks = view.get_history_ticks(origins)
            histories = [view.read_frames(ticks)]
            if self._swap_fraction:
                histories.append(perturb_frames(view, ticks, self._swap_fraction, regions))
            for condition, history in enumerate(histories):
                for lead, fields in enumerate(iterate_forecasts(history, origins)):
                    padded = spec.pad_to_domain(view.grid, fields[:, : spec.target_count])
                    for sums, scorer, frames in zip(
                        region_sums, scorers, origin_frames, strict=True
                    ):
                        sums[batch, condition, lead] = scorer.compute_sums(
                            padded[..., *scorer.view.index], frames, origins + lead + 1
                        )
        return region_sums
