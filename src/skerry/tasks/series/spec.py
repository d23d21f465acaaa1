"""A series job's columns and lengths. They depend only on the job, so all owners agree on them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from skerry.config import Job
from skerry.data.resampling import Frequency
from skerry.datasets.calendar_cycles import CYCLE_PERIOD_SECONDS, compute_season_length

SECONDS_PER_DAY = CYCLE_PERIOD_SECONDS["hour"]
_WIND_SPEED_PATTERN = re.compile(r"wspm|^(ws|ff|fh)\b|wspd|wind.?(spe?e?d|velo|gesch)|veloc", re.I)


class Variable(NamedTuple):
    column: str
    component: Literal["", "east", "north"] = ""
    """A direction column becomes two variables, so that 359 degrees is close to 1."""


@dataclass(frozen=True)
class SeriesSpec:
    """All lengths are in steps of `frequency`."""

    job: Job

    @cached_property
    def frequency(self) -> Frequency:
        return Frequency.parse(self.job.every or "")

    @cached_property
    def lookback(self) -> int:
        return self.frequency.count_steps(self.job.lookback or "", "lookback")

    @cached_property
    def season_length(self) -> int:
        return compute_season_length(self.frequency.seconds)

    @property
    def site_padding(self) -> int:
        """The number of empty steps between a panel's sites, so that no window spans two."""
        return max(self.lookback, self.season_length)

    @cached_property
    def target_count(self) -> int:
        return len(self.job.target)

    @cached_property
    def columns(self) -> list[str]:
        return [*self.job.target, *(self.job.inputs or ())]

    @cached_property
    def variables(self) -> list[Variable]:
        """The targets, followed by the components of direction targets and the covariates."""
        return [Variable(column) for column in self.job.target] + [
            Variable(column, component)
            for column in (*self.job.direction_targets, *(self.job.inputs or ()))
            for component in (("east", "north") if column in self.job.directions else ("",))
        ]

    @cached_property
    def wind_speed_column(self) -> str | None:
        """The column that scales a direction into a wind vector."""
        scalars = (column for column in self.columns if column not in self.job.directions)
        return next((column for column in scalars if _WIND_SPEED_PATTERN.search(column)), None)
