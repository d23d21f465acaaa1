"""An imputation job's gap lengths, in steps. They depend only on the job."""

from functools import cached_property
from math import ceil, log

import numpy as np

from skerry.config.model_registry import get_model_spec
from skerry.tasks.series.spec import SeriesSpec

DEPTH_LEVEL_COUNT = 4
"""The number of levels for a cell's distance from the endpoints of its gap."""


class ImputationSpec(SeriesSpec):
    @cached_property
    def is_windowed(self) -> bool:
        """Whether an example is a window of the series rather than one step."""
        return get_model_spec(self.job.model_names[0]).input_format == "windows"

    @cached_property
    def max_outage_length(self) -> int:
        """The length of the longest outage that is scored, or 0."""
        return self.frequency.count_steps(self.job.outages, "outages") if self.job.outages else 0

    @cached_property
    def max_gap_length(self) -> int:
        """The length of the longest gap that is filled."""
        return self.frequency.count_steps(self.job.longest_gap or "", "longest_gap")

    @cached_property
    def max_random_gap_length(self) -> int:
        """The length that gaps from independently masked cells exceed with probability 0.001."""
        return ceil(log(1e-3, self.job.hide)) if self.job.hide else 0

    @cached_property
    def has_outages(self) -> bool:
        return bool(self.max_outage_length) or self.max_gap_length > self.max_random_gap_length

    def compute_gap_depth(self, distance: np.ndarray) -> np.ndarray:
        """Map `distance` to a depth: 0 in a one-step gap, the top level amid the longest gap."""
        knots = np.geomspace(0.5, max(self.max_gap_length / 4, 2), DEPTH_LEVEL_COUNT)
        depth = np.interp(np.log(distance), np.log(knots), range(DEPTH_LEVEL_COUNT))
        return depth.astype(np.float32)
