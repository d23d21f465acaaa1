"""Predicting as of a past time: what is left out of the input, and what the user is told."""

from copy import replace
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from skerry.config import Job
from skerry.config.reader_options import TimeCutoff
from skerry.data.resampling import Frequency
from skerry.data.table import TIME_COLUMN, Table
from skerry.data.time_cutoff import AsOf, parse_time_cutoff
from skerry.datasets.base import Split
from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError, warn_user

_MAX_REPORTING_DELAY = timedelta(days=1)


class TrainingEnd(NamedTuple):
    """The bounds on the last time that a model was trained or validated on."""

    earliest: datetime = datetime.min
    latest: datetime = datetime.max

    @classmethod
    def from_split(cls, job: Job, split: Split) -> TrainingEnd:
        if not isinstance(split, TimeSplit):
            return cls()
        is_refitted = job.refit and not job.privacy
        end = split.end if is_refitted or job.split_by_owner else split.test_start
        if end is None:
            return cls()
        last = Frequency.parse(split.frequency).to_timestamps(np.array([end - 1]))[0].item()
        return cls(datetime.min if job.split_by_owner and not is_refitted else last, last)

    def round_to_month(self) -> TrainingEnd:
        """Return wider bounds for a server's callers, as the exact time is one owner's."""
        if self.latest == datetime.max:
            return self
        next_month = (np.datetime64(self.latest, "M") + np.timedelta64(1, "M")).astype("M8[us]")
        return TrainingEnd(
            np.datetime64(self.earliest, "M").astype("M8[us]").item(), next_month.item()
        )

    def note_later_training(self, as_of: datetime) -> None:
        if as_of < self.latest:
            verb = "was" if as_of < self.earliest else "may have been"
            warn_user(
                f"The model {verb} trained on data after {as_of:%F %R}, so this can be better than "
                "what could have been issued then."
            )


def get_grid_end_time(job: Job, as_of: AsOf, training_end: TrainingEnd) -> datetime | None:
    """Return the exclusive end of the times that a grid forecast may read."""
    if as_of is None:
        return None
    time = parse_time_cutoff(as_of, job).model_time
    training_end.note_later_training(time)
    return time + timedelta(microseconds=1)


def restrict_tables(tables: dict[str, Table], job: Job, cutoff: TimeCutoff) -> dict[str, Table]:
    """Return `tables`, which were read with `cutoff`, without the NWP runs delivered after it."""
    last_time = datetime.min
    for owner, table in tables.items():
        if TIME_COLUMN not in table.frame or table.frame[TIME_COLUMN].has_nulls():
            raise SkerryError(
                f"--as-of needs the time of each row, and {owner} has rows with none. Name the "
                "column with --time, or leave out --as-of."
            )
        last_time = max(last_time, table.frame[TIME_COLUMN].to_numpy().max().item())
    step = timedelta(seconds=Frequency.parse(job.every or "1s").seconds)
    if (
        job.horizon
        and job.every
        and cutoff.model_time - last_time > max(2 * step, _MAX_REPORTING_DELAY)
    ):
        warn_user(f"The last row up to --as-of {cutoff.model_time:%F %R} is of {last_time:%F %R}.")
    last_issue_time = np.datetime64(cutoff.model_time - job.nwp_delay)
    return {owner: _drop_later_runs(table, last_issue_time) for owner, table in tables.items()}


def _drop_later_runs(table: Table, last_issue_time: np.datetime64) -> Table:
    if not table.nwp:
        return table
    sites = {
        site: replace(runs, issue_times=runs.issue_times[:count], values=runs.values[:count])
        for site, runs in table.nwp.sites.items()
        if (count := runs.issue_times.searchsorted(last_issue_time, "right"))
    }
    return replace(table, nwp=replace(table.nwp, sites=sites) if sites else None)
