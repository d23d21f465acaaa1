"""A resolved grid job's dimensions, in steps and cells."""

from functools import cached_property

import numpy as np

from skerry.config import Job
from skerry.data.grids import Channel, Grid, cells
from skerry.data.resampling import Frequency
from skerry.errors import SkerryError

type Axes = tuple[np.ndarray, np.ndarray]
"""Latitudes and longitudes."""

SECONDS_PER_DAY = 86_400
MAX_EXAMPLE_VALUES = 500_000_000
"""In one training example. ERA5 at 0.25° with 70 channels has 363 million over five frames."""


class GridSpec:
    def __init__(self, job: Job) -> None:
        assert job.domain and job.every and job.lookback and job.horizon and job.rollout
        self.job, self.frequency = job, Frequency.parse(job.every)
        self.history_steps = self.frequency.count_steps(job.lookback, "lookback")
        self.horizon_steps = self.frequency.count_steps(job.horizon, "horizon")
        self.rollout_steps, self.target_count = job.rollout, len(job.target)
        self.latitudes = np.array(job.domain.latitudes)
        self.longitudes = np.array(job.domain.longitudes)
        self.shape = len(self.latitudes), len(self.longitudes)
        self.is_periodic = cells.is_periodic(self.longitudes)
        self.boxes = job.domain.boxes
        self.channels, self.statics = (
            tuple(Channel(**variable.model_dump()) for variable in variables)
            for variables in (job.domain.channels, job.domain.statics)
        )

    @cached_property
    def cell_areas(self) -> np.ndarray:
        """By row and column, normalized to a mean of 1."""
        return np.broadcast_to(cells.compute_area_weights(self.latitudes)[:, None], self.shape)

    @property
    def daily_slot_count(self) -> int:
        """The number of times of day that get separate means."""
        step_count, remainder = divmod(SECONDS_PER_DAY, self.frequency.seconds)
        return step_count if not remainder and step_count <= 24 else 1

    @property
    def example_value_count(self) -> int:
        """The number of field values in one training example over the whole domain."""
        frame_count = self.history_steps + self.rollout_steps
        return frame_count * len(self.channels) * self.cell_areas.size

    def validate_example_size(self) -> None:
        if self.example_value_count > MAX_EXAMPLE_VALUES:
            raise SkerryError(
                f"One example would hold {self.example_value_count:,} values; the most is "
                f"{MAX_EXAMPLE_VALUES:,}. Use --coarsen, fewer --inputs or --levels, or a shorter "
                "--lookback or --rollout."
            )

    def align_grid(self, grid: Grid) -> Grid:
        """Return the part of `grid` that lies in the domain, with only the job's variables."""
        spacing, data_spacing = map(cells.compute_spacing, (self.longitudes, grid.longitudes))
        aligned = grid.require_channels(self.channels, self.statics).reindex_axes(
            self.latitudes, self.longitudes
        )
        is_disjoint = aligned.mask is not None and not aligned.mask.any()
        if data_spacing > 1.02 * spacing > 0 or is_disjoint:
            raise SkerryError(
                f"The model has cells {spacing:g}° apart on {aligned.extent_description}, which "
                f"are not among the data's, {data_spacing:g}° apart on {grid.extent_description}."
            )
        return aligned.crop_to_mask(np.array(True))

    def get_box_offset(self, grid: Grid) -> tuple[int, int]:
        """Return the domain's row and column at which `grid` starts."""
        return compute_box_offset(
            (grid.latitudes, grid.longitudes), (self.latitudes, self.longitudes)
        )

    def get_box_index(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of `grid`'s cells in the last two axes of an array over the domain."""
        return _compute_box_index((*self.get_box_offset(grid), *grid.shape), self.shape[1])

    def pad_to_domain(self, grid: Grid, values: np.ndarray) -> np.ndarray:
        """Pad `values`, which cover `grid`, with zeros to cover the whole domain."""
        padded = np.zeros((*values.shape[:-2], *self.shape), values.dtype)
        padded[..., *self.get_box_index(grid)] = values
        return padded

    def count_boxes_per_cell(self) -> np.ndarray:
        """Return, by row and column, the number of owners whose bounding box has the cell."""
        counts = np.zeros(self.shape, int)
        for box in self.boxes.values():
            counts[_compute_box_index(box, self.shape[1])] += 1
        return counts


def compute_box_offset(box_axes: Axes, domain_axes: Axes) -> tuple[int, int]:
    """Return the row and column of a box's south-western cell in the domain."""
    row = cells.find_axis_indices(box_axes[0][:1], domain_axes[0])[0]
    column = cells.find_axis_indices(box_axes[1][:1], domain_axes[1], circle=True)[0]
    return int(row), int(column)


def _compute_box_index(box: tuple[int, ...], column_count: int) -> tuple[np.ndarray, np.ndarray]:
    top, left, height, width = box
    return top + np.arange(height)[:, None], (left + np.arange(width)) % column_count
