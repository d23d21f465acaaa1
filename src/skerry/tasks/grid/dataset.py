"""One owner's region, prepared for the grid task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skerry.data.grids import Grid
from skerry.data.grids.times import shift_times
from skerry.datasets.examples import ExampleSplits
from skerry.datasets.grid.examples import (
    RolloutEvaluationExamples,
    RolloutInferenceExamples,
    RolloutTrainingExamples,
    create_scaled_view,
)
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.normalization import GridView
from skerry.datasets.grid.records import GridPreprocessor, GridStatistics
from skerry.datasets.grid.regions import Region
from skerry.datasets.time_splits import SplitBoundaries, TickRange, TimeSplit, get_split_boundaries
from skerry.errors import SkerryError
from skerry.tasks.base import OwnerDataset, PredictFunction
from skerry.tasks.grid.scoring import GridTestSet

_MAX_VALIDATION_ORIGINS, _MAX_VALIDATION_VALUES = 16, 50_000_000
"""Limits on the examples for each round's validation loss."""
_MAX_MONITORED_ORIGINS = 4
"""The limit on the origins for each round's ACC."""


@dataclass(frozen=True)
class FieldForecast:
    origin: np.datetime64
    times: np.ndarray
    values: np.ndarray
    """By time, channel, row and column. NaN in cells that had no value at the origin."""


class GridDataset(OwnerDataset[TimeSplit, GridStatistics, GridPreprocessor]):
    def __init__(self, spec: GridSpec, region: Region) -> None:
        self.job, self.spec, self.region = spec.job, spec, region

    @cached_property
    def input_view(self) -> GridView:
        """All the fields that training reads, besides the owner's own targets."""
        grid = self._select_job_variables(self.region.public or self.region.grid)
        return GridView(self.spec, grid)

    @cached_property
    def tick_range(self) -> TickRange:
        own_view = GridView(self.spec, self.region.grid)
        return own_view.start, own_view.end - 1

    def get_domain_mask(self) -> np.ndarray:
        """Return, over the whole domain, 1 in the cells where the owner has values and else 0."""
        valid_mask = self.region.get_valid_mask().astype(np.int16)
        return self.spec.pad_to_domain(self.region.grid, valid_mask)

    def get_origins(self, start: int, stop: int) -> np.ndarray:
        """Return the origins whose training targets lie in [start, stop). Inputs may be earlier."""
        first_tick, last_tick = self.tick_range
        first = max(start - 1, first_tick - 1, self.input_view.start + self.spec.history_steps - 1)
        return np.arange(first, min(stop, last_tick + 1) - self.spec.rollout_steps)

    def build_examples(
        self, preprocessor: GridPreprocessor, *, target: int | None = None, validating: bool = False
    ) -> ExampleSplits:
        spec, input_grid, domain_mask = self.spec, self.input_view.grid, self.get_domain_mask()
        target_grid = replace(self.region.grid, channels=spec.channels).reindex_axes(
            input_grid.latitudes, input_grid.longitudes
        )
        input_view = create_scaled_view(spec, input_grid, preprocessor)
        target_view = create_scaled_view(spec, target_grid, preprocessor)

        def build_rollouts(
            start: int, stop: int, max_count: int | None = None
        ) -> RolloutTrainingExamples:
            origins = self.get_origins(start, stop)
            if max_count is not None:
                origins = _subsample_origins(origins, max_count)
            return RolloutTrainingExamples(
                input_view, target_view, preprocessor.tendency_scales, domain_mask, origins
            )

        boundaries = self._get_boundaries(preprocessor, validating)
        validation_count = _MAX_VALIDATION_VALUES // spec.example_value_count
        validation_count = min(max(validation_count, 2), _MAX_VALIDATION_ORIGINS)
        return {
            "train": build_rollouts(boundaries.start, boundaries.train_end),
            "valid": build_rollouts(
                boundaries.valid_start, boundaries.test_start, validation_count
            ),
            "all": build_rollouts(boundaries.start, boundaries.end),
            "test": self._build_test_examples(
                preprocessor, boundaries, preprocessor.uses_own_cells_only
            ),
        }

    def build_monitoring_examples(
        self, preprocessor: GridPreprocessor
    ) -> RolloutEvaluationExamples:
        """Return a few validation origins, the same for all owners, for each round's ACC."""
        split, lead = preprocessor.statistics.split, preprocessor.statistics.monitored_lead
        origins = np.arange(split.valid_start - 1, split.test_start - lead)
        origins = _subsample_origins(origins, _MAX_MONITORED_ORIGINS if lead else 0)
        view = create_scaled_view(self.spec, self.input_view.grid, preprocessor)
        return RolloutEvaluationExamples(view, origins, lead, self.region, preprocessor)

    def build_test_set(
        self, preprocessors: Sequence[GridPreprocessor], *, validating: bool = False
    ) -> GridTestSet:
        preprocessor = preprocessors[0]
        boundaries = self._get_boundaries(preprocessor, validating)
        return GridTestSet(self._build_test_examples(preprocessor, boundaries, own_cells_only=True))

    def predict(self, preprocessor: GridPreprocessor, predict: PredictFunction) -> FieldForecast:
        """Forecast every channel from the region's newest fields."""
        spec, grid = self.spec, self.spec.align_grid(self.region.grid)
        if len(grid.times) < spec.history_steps:
            raise SkerryError(
                f"a forecast starts from the last {spec.history_steps} steps of {self.job.every}, "
                f"and the data has {len(grid.times)}. Bring more of the past."
            )
        grid = replace(grid, times=grid.times[-spec.history_steps :])
        if (shift_times(grid.times[:-1], spec.frequency, 1) != grid.times[1:]).any():
            raise SkerryError(
                f"the model needs a field every {self.job.every}, and the data's last steps are "
                "not so far apart."
            )
        view = create_scaled_view(spec, grid, preprocessor)
        origin, leads = np.array([view.end - 1]), np.arange(1, spec.horizon_steps + 1)
        (values,) = predict(RolloutInferenceExamples(view, origin, spec.horizon_steps))["predicted"]
        return FieldForecast(grid.times[-1], view.get_timestamps(origin + leads), values)

    def _get_boundaries(self, preprocessor: GridPreprocessor, validating: bool) -> SplitBoundaries:
        split = preprocessor.statistics.split
        return get_split_boundaries(self.job, split, self.tick_range, validating=validating)

    def _build_test_examples(
        self, preprocessor: GridPreprocessor, boundaries: SplitBoundaries, own_cells_only: bool
    ) -> RolloutEvaluationExamples:
        """Return rollouts over all the cells that the model was trained on, where available."""
        spec, region, statistics = self.spec, self.region, preprocessor.statistics
        grid = self.input_view.grid
        uses_other_cells = bool((preprocessor.training_mask > self.get_domain_mask()).any())
        if not region.public:
            uses_other_cells = uses_other_cells and not own_cells_only
            if uses_other_cells and region.simulated_domain:
                grid = self._select_job_variables(region.simulated_domain.grid)
                grid = grid.reindex_axes(spec.latitudes, spec.longitudes)
                grid = grid.crop_to_mask(preprocessor.training_mask)
        origin_end = boundaries.end - spec.horizon_steps
        return RolloutEvaluationExamples(
            create_scaled_view(spec, grid, preprocessor),
            np.arange(boundaries.test_start, origin_end, statistics.origin_stride),
            spec.horizon_steps,
            region,
            preprocessor,
            swap_fraction=statistics.swap_fraction,
            is_view_shared=uses_other_cells,
        )

    def _select_job_variables(self, grid: Grid) -> Grid:
        return grid.require_channels(self.spec.channels, self.spec.statics)


def _subsample_origins(origins: np.ndarray, max_count: int) -> np.ndarray:
    indices = np.linspace(0, len(origins) - 1, min(max_count, len(origins)))
    return origins[indices.round().astype(int)]
