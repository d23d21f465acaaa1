"""Reading fields by tick, and normalizing them to anomalies from each cell's time-of-day mean."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from skerry.data.grids import Grid
from skerry.data.grids.times import shift_times
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.forcing import compute_forcing
from skerry.datasets.grid.records import FieldNormalization
from skerry.datasets.time_splits import TimeSplit

StepFunction = Callable[[np.ndarray, np.ndarray, int, int], np.ndarray]
"""Predicts the next normalized frame. Its arguments are the history (by origin, frame, channel,
row and column), the auxiliary inputs, and the row and column of the view's offset."""


class GridView:
    """A bounding box in the domain, indexed by ticks of the job's frequency."""

    def __init__(self, spec: GridSpec, grid: Grid) -> None:
        self.spec, self.grid = spec, grid
        self.offset, self.index = spec.get_box_offset(grid), spec.get_box_index(grid)
        self.start = int(spec.frequency.to_ticks(grid.times[:1])[0])
        self.end = self.start + len(grid.times)

    @property
    def rows(self) -> np.ndarray:
        """The indices of the view's rows in the domain."""
        return self.index[0][:, 0]

    def get_timestamps(self, ticks: np.ndarray) -> np.ndarray:
        return shift_times(self.grid.times[0], self.spec.frequency, ticks - self.start)

    def get_training_range(self, split: TimeSplit) -> tuple[int, int]:
        """Return the start and exclusive end of the view's ticks in the training period."""
        return max(self.start, split.start), min(self.end, split.train_end)

    def get_history_ticks(self, origins: np.ndarray) -> np.ndarray:
        """Return, for each of `origins`, the ticks of a forecast's input frames."""
        return origins[:, None] + np.arange(1 - self.spec.history_steps, 1)

    def read_frames(self, ticks: np.ndarray) -> np.ndarray:
        """Return a frame in the data's units for each of `ticks`, with NaN for missing values."""
        steps = ticks.ravel() - self.start
        frames = self.grid.read_frames(steps.clip(0, len(self.grid.times) - 1))
        frames[(steps < 0) | (steps >= len(self.grid.times))] = np.nan
        frames[np.isinf(frames)] = np.nan
        return frames.reshape(*ticks.shape, *frames.shape[1:])


class ScaledGridView(GridView):
    def __init__(
        self,
        spec: GridSpec,
        grid: Grid,
        normalization: FieldNormalization,
        has_seasons: bool = False,
    ) -> None:
        """`has_seasons` adds the time of year to the auxiliary inputs."""
        super().__init__(spec, grid)
        self._normalization, self._has_seasons = normalization, has_seasons
        self._stds = normalization.channel_stds[:, None, None]

    def scale_frames(self, frames: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        return (frames - self._get_mean_frames(ticks)) / self._stds

    def build_auxiliary_inputs(self, ticks: np.ndarray) -> np.ndarray:
        """Return the forcing channels and the static fields for each of `ticks`."""
        grid, times = self.grid, self.get_timestamps(ticks)
        forcing = compute_forcing(
            times, grid.latitudes, grid.longitudes, self.spec.frequency.seconds, self._has_seasons
        )
        statics = np.broadcast_to(self._static_fields, (len(ticks), *self._static_fields.shape))
        return np.concatenate([forcing, statics], 1)

    def iterate_rollout(
        self, step_function: StepFunction, history: np.ndarray, origins: np.ndarray, lead_count: int
    ) -> Iterator[np.ndarray]:
        """Yield each lead's forecast from the `history` of `origins`, both in the data's units.

        A cell with no value at the origin is forecast as its mean.
        """
        frames = self.scale_frames(history, self.get_history_ticks(origins))
        for lead in range(lead_count):
            auxiliary_inputs = self.build_auxiliary_inputs(origins + lead)
            next_frame = step_function(frames, auxiliary_inputs, *self.offset)
            is_missing = np.isnan(frames[:, -1])
            means = self._get_mean_frames(origins + lead + 1)
            yield np.where(is_missing, means, means + self._stds * next_frame)
            next_frame[is_missing] = np.nan
            frames = np.concatenate([frames[:, 1:], next_frame[:, None]], 1)

    def _get_mean_frames(self, ticks: np.ndarray) -> np.ndarray:
        return self._mean_fields[ticks % len(self._mean_fields)]

    @cached_property
    def _mean_fields(self) -> np.ndarray:
        cell_means = np.ascontiguousarray(self._normalization.cell_means[..., *self.index])
        return self._normalization.channel_means[:, None, None] + self._stds * cell_means

    @cached_property
    def _static_fields(self) -> np.ndarray:
        means = self._normalization.static_means[:, None, None]
        stds = self._normalization.static_stds[:, None, None]
        return np.nan_to_num((self.grid.read_static_fields() - means) / stds, posinf=0, neginf=0)
