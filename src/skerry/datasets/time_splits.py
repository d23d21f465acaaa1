"""Splitting series and grids by time, at boundaries that all owners share."""

from copy import replace
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from skerry.config import Job
from skerry.config.unused_settings import reject_unused_settings
from skerry.data.resampling import Frequency
from skerry.datasets.backtest_windows import compute_window_starts
from skerry.datasets.base import Split, Splitter
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, quantiles, step

TickRange = tuple[int, int]
"""The ticks of an owner's first and last rows."""

_MAX_TICK = 2**37
_LATE_TRAINING_RATIO, _LATE_TRAINING_SHARE = 2 / 3, 3 / 4
_LEAKAGE_WARNING = (
    "Each owner's rows were cut at 70% and 80% of its own span. One owner's training period can "
    "then cover another's test period, and as neighbours share weather, that can leak and flatter "
    "the federated scores. Leave out --split-by-owner for scores that can be trusted."
)


class SplitBoundaries(NamedTuple):
    """One owner's boundaries, as ticks. Each period excludes its end."""

    start: int
    train_end: int
    valid_start: int
    test_start: int
    end: int


class TimeSplit(Split, id="datasets.time_split"):
    """The boundaries of the overall span, as ticks of `frequency`."""

    frequency: str
    start: int
    train_end: int
    valid_start: int
    test_start: int
    end: int | None
    """None where the span is not known: in a private job, or after `redact_span`."""
    folds: tuple[tuple[int, int, int, int], ...] = ()
    """In a backtest, each window's `train_end`, `valid_start`, `test_start` and `end`.

    A window's `end` is a horizon after the next one's `test_start`, so each origin is in one.
    """

    @property
    def fold_count(self) -> int:
        return len(self.folds) or 1

    def select_fold(self, fold: int) -> TimeSplit:
        """Return the split of one window of a backtest. Any other split has only itself."""
        if not self.folds:
            return self
        train_end, valid_start, test_start, end = self.folds[fold]
        return replace(
            self,
            train_end=train_end,
            valid_start=valid_start,
            test_start=test_start,
            end=end,
            folds=(),
        )

    def redact_span(self) -> TimeSplit:
        """Return a copy without the first and last time, each of which is one owner's."""
        folds = tuple((*fold[:3], _MAX_TICK) for fold in self.folds)
        return replace(self, start=-_MAX_TICK, end=None, folds=folds)

    def format_span(self) -> str:
        assert self.end is not None
        ticks = np.array([self.start, self.end - 1])
        times = np.datetime_as_string(Frequency.parse(self.frequency).to_timestamps(ticks), "m")
        first, last = (text.replace("T", " ") for text in times)
        step_count = self.end - self.start
        return f"the data has {step_count} steps of {self.frequency}, from {first} to {last}"


@dataclass(frozen=True)
class TimeSplitter(Splitter[TimeSplit]):
    """Owners' datasets must have `tick_range`."""

    job: Job

    @property
    def fold_count(self) -> int:
        return self.job.folds or 1

    def validate_settings(self) -> None:
        job = self.job
        if job.privacy:
            reject_unused_settings(job, ["folds"], "a private job's budget pays for one fit")
        if job.folds:
            reason = "the windows of --folds start at the same dates for all owners"
            reject_unused_settings(job, ["split_by_owner"], reason)
        if job.split_by_owner and (job.valid_from or job.test_from or job.privacy):
            raise SkerryError(
                "Leave out --split-by-owner: it gives each owner cuts of its own, but "
                "--valid-from, --test-from and private jobs cut all owners at the same dates."
            )
        if job.privacy and not (job.valid_from and job.test_from):
            raise SkerryError(
                "A private job does not learn the owners' time spans. Give --valid-from and "
                "--test-from."
            )

    def compute_split(self, federation: Federation) -> TimeSplit:
        job, frequency = self.job, self.job.every or ""
        if job.privacy:
            valid_start, test_start = _get_configured_boundaries(job)
            assert valid_start is not None and test_start is not None
            return TimeSplit(
                frequency=frequency,
                start=-_MAX_TICK,
                train_end=valid_start,
                valid_start=valid_start,
                test_start=test_start,
                end=None,
            )
        first, last = quantiles.select_order_statistics(
            lambda edges: federation.sum(count_endpoints, {"edges": edges})["owners"],
            np.array([1, len(federation.owners)]),
            -_MAX_TICK,
            _MAX_TICK,
            256,
        ).tolist()
        boundaries = _compute_split_boundaries(job, first, last)
        notes = [_LEAKAGE_WARNING] * job.split_by_owner
        used, period = boundaries.train_end - first, boundaries.valid_start - first
        if used > ceil(job.train_fraction * period):
            notes.append(
                f"--train-fraction {job.train_fraction} leaves less than one whole window, so "
                f"training used the first {used} steps, which are {used / period:.0%} of the "
                "training period."
            )
        split = TimeSplit(frequency=frequency, notes=tuple(notes), **boundaries._asdict())
        return replace(split, folds=_compute_folds(job, split)) if job.folds else split

    def get_split_dates(self, split: TimeSplit) -> tuple[datetime, datetime] | None:
        if self.job.split_by_owner:
            return None
        ticks = np.array([split.valid_start, split.test_start])
        valid_from, test_from = Frequency.parse(split.frequency).to_timestamps(ticks).tolist()
        return valid_from, test_from

    def validate_owner_test_periods(
        self, federation: Federation, split: TimeSplit, step_count: int
    ) -> None:
        """With `split_by_owner`, require one owner whose test period exceeds `step_count`."""
        args = {"split": split, "step_count": step_count}
        if self.job.split_by_owner and not federation.sum(count_testable_owners, args)["owners"]:
            raise SkerryError(
                f"No owner's own history is long enough for its last fifth to test {step_count} "
                "steps. Bring more data, or leave out --split-by-owner."
            )


def get_split_boundaries(
    job: Job,
    split: TimeSplit,
    tick_range: TickRange,
    observed_ticks: np.ndarray | None = None,
    *,
    validating: bool = False,
) -> SplitBoundaries:
    """Return one owner's boundaries. If `validating`, the validation period is the test period.

    `observed_ticks` are the sorted, distinct ticks at which the owner has a target. With them, an
    owner that starts late gets its own `train_end` and `valid_start`.
    """
    if job.split_by_owner:
        boundaries = _compute_split_boundaries(job, *tick_range)
    else:
        end = tick_range[1] + 1 if split.end is None else split.end
        boundaries = SplitBoundaries(
            split.start, split.train_end, split.valid_start, split.test_start, end
        )
        # In a private job, no row may affect the split of another.
        if observed_ticks is not None and not job.privacy:
            valid_start = compute_owner_valid_start(
                observed_ticks, split.start, split.valid_start, split.test_start
            )
            if valid_start != split.valid_start:
                first = int(observed_ticks[0])
                train_end = first + _count_training_steps(job, valid_start - first)
                boundaries = boundaries._replace(train_end=train_end, valid_start=valid_start)
    if validating:
        return boundaries._replace(test_start=boundaries.valid_start, end=boundaries.test_start)
    return boundaries


def compute_owner_valid_start(
    times: np.ndarray, start: int, valid_start: int, test_start: int
) -> int:
    """Return the validation start of an owner that has targets at the sorted, distinct `times`.

    It is `valid_start`, unless that leaves the owner a much smaller share of training rows than
    the overall span from `start` has. The result is at most `test_start`, so no test row leaks.
    """
    training_count, count = times.searchsorted([valid_start, test_start])
    overall_share = (valid_start - start) / max(test_start - start, 1)
    if training_count >= _LATE_TRAINING_RATIO * overall_share * count:
        return valid_start
    index = ceil(min(overall_share, _LATE_TRAINING_SHARE) * count)
    return int(times[index]) if index < count else test_start


@step(id="datasets.count_endpoints", discloses="counts of start and end times", structural=True)
def count_endpoints(owner: OwnerContext, edges: np.ndarray) -> dict[str, np.ndarray]:
    return {"owners": np.array(owner.data.tick_range)[:, None] <= edges}


@step(id="datasets.count_testable_owners", discloses="counts of start and end times")
def count_testable_owners(owner: OwnerContext, split: TimeSplit, step_count: int) -> dict[str, int]:
    boundaries = get_split_boundaries(owner.data.job, split, owner.data.tick_range)
    return {"owners": int(boundaries.end - boundaries.test_start > step_count)}


def _get_configured_boundaries(job: Job) -> list[int | None]:
    frequency = Frequency.parse(job.every or "")
    return [
        None if date is None else int(frequency.to_ticks(np.array([date], "datetime64[us]"))[0])
        for date in (job.valid_from, job.test_from)
    ]


def _compute_split_boundaries(job: Job, first: int, last: int) -> SplitBoundaries:
    valid, test = _get_configured_boundaries(job)
    if test is None:
        test = first + ceil(0.8 * (last - first))
        if valid is not None and valid >= test:
            test = valid + ceil((last - valid) / 3)
    if valid is None:
        valid = first + ceil(7 / 8 * (test - first) if job.test_from else 0.7 * (last - first))
    train_end = first + _count_training_steps(job, valid - first)
    return SplitBoundaries(first, train_end, valid, test, last + 1)


def _compute_folds(job: Job, split: TimeSplit) -> tuple[tuple[int, int, int, int], ...]:
    """Return `TimeSplit.folds`. The first fold trains and validates as `split` does."""
    assert job.folds and split.end is not None
    frequency = Frequency.parse(split.frequency)
    horizon = frequency.count_steps(job.horizon or "", "horizon")
    origin_stop = split.end - horizon
    if origin_stop - split.test_start < job.folds:
        raise SkerryError(
            f"The history is too short for --folds {job.folds}: {split.format_span()}, which "
            f"leaves {max(0, origin_stop - split.test_start)} origins to test a horizon of "
            f"{horizon} steps. Bring more data, lower --folds or give an earlier --test-from."
        )
    starts = compute_window_starts(frequency, split.test_start, origin_stop, job.folds)
    folds = []
    for test_start, stop in pairwise([*starts, origin_stop]):
        # Validation keeps the length that `valid_from` gives it, or else its share of the past.
        valid_start = split.valid_start + test_start - split.test_start
        if not job.valid_from:
            valid_start -= (test_start - split.test_start) // 8
        train_end = split.start + _count_training_steps(job, valid_start - split.start)
        folds.append((train_end, valid_start, test_start, stop + horizon))
    return tuple(folds)


def _count_training_steps(job: Job, period: int) -> int:
    """Apply `train_fraction`, but keep one whole window wherever papers' protocol would.

    Papers keep one lookback plus that fraction of the remaining steps.
    """
    if not job.horizon:  # An imputer's windows may extend past the data.
        return ceil(job.train_fraction * period)
    frequency = Frequency.parse(job.every or "")
    lookback = frequency.count_steps(job.lookback or "", "lookback")
    window = lookback + frequency.count_steps(job.horizon, "horizon")
    fits_window = window <= min(period, lookback + job.train_fraction * (period - lookback))
    return max(ceil(job.train_fraction * period), window if fits_window else -_MAX_TICK)
