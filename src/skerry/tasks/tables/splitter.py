"""Choosing the split method and its time boundaries, from counts summed over owners."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.datasets.base import Splitter
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, quantiles, step
from skerry.storage.serialization import Arrays
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.records import SplitMethod, TabularSplit

_SECONDS_PER_DAY, _MAX_TIMESTAMP = 86_400, 2**37
_SPLIT_NOTES = {
    "site": "Split by site: all of a site's rows are on one side.",
    "row": "Split by row, which flatters the scores if rows are related, as repeated visits to a "
    "place are. In that case name the column with --site or --time, and split by it.",
}


@dataclass(frozen=True)
class TabularSplitter(Splitter[TabularSplit]):
    job: Job

    @property
    def fold_count(self) -> int:
        return self.job.folds or 1

    def compute_split(self, federation: Federation) -> TabularSplit:
        job = self.job
        if job.privacy:
            return _get_configured_split(job)
        totals = federation.sum(count_rows_and_sites)
        row_count, timed_row_count = int(totals["rows"]), int(totals["timed rows"])
        if not row_count:
            raise SkerryError(_format_no_rows_error(job, int(totals["selected rows"])))
        first, last = (
            _select_timestamps_by_rank(federation, [1, timed_row_count])
            if timed_row_count
            else (0, 0)
        )
        method = _choose_split_method(job, totals, has_time_span=first < last)
        if method != "time":
            return TabularSplit(method=method, notes=(_SPLIT_NOTES[method],))
        boundaries = _compute_split_boundaries(job, federation, first, last, timed_row_count)
        valid, test = map(_format_timestamp, boundaries[0][:2])
        notes = [
            f"Split by time: each fold trains on the past, and the first tests from {test}."
            if job.folds
            else f"Split by time: validation from {valid}, and the test from {test}."
        ]
        if untimed_row_count := row_count - timed_row_count:
            notes.append(f"{untimed_row_count:,} rows have no time, so they are left out.")
        return TabularSplit(method=method, boundaries=boundaries, start=first, notes=tuple(notes))

    def get_split_dates(self, split: TabularSplit) -> tuple[datetime, datetime] | None:
        if split.method != "time" or self.job.folds:
            return None
        valid_from, test_from = np.array(split.boundaries[0][:2], "datetime64[s]").tolist()
        return valid_from, test_from


@step(id="tables.count_rows_and_sites", discloses="counts of rows and sites", structural=True)
def count_rows_and_sites(owner: OwnerContext[TabularDataset]) -> dict[str, int]:
    frame = owner.data.frame
    return {
        "rows": frame.height,
        "selected rows": owner.data.selected_row_count,
        "timed rows": frame[TIME_COLUMN].count(),
        "owners": frame.height > 0,
        "multi-site owners": frame[SITE_COLUMN].n_unique() > 1,
    }


@step(id="tables.count_timestamps", discloses="counts of rows up to given times", structural=True)
def count_timestamps(owner: OwnerContext[TabularDataset], edges: np.ndarray) -> Arrays:
    times = owner.data.frame[TIME_COLUMN].drop_nulls().sort().to_numpy()
    return {"rows": times.searchsorted(edges, "right")}


def _get_configured_split(job: Job) -> TabularSplit:
    """Return a private job's split, which may not depend on the data."""
    if job.split in ("site", "row"):
        return TabularSplit(method=job.split)
    assert job.valid_from and job.test_from
    boundaries = _to_timestamp(job.valid_from), _to_timestamp(job.test_from), _MAX_TIMESTAMP
    return TabularSplit(method="time", boundaries=(boundaries,))


def _choose_split_method(job: Job, totals: Arrays, *, has_time_span: bool) -> SplitMethod:
    """Return the job's method, or the first that suits the `totals` of `count_rows_and_sites`."""
    method = job.split or ("time" if job.valid_from or job.test_from else None)
    if method == "time" and not has_time_span:
        raise SkerryError(
            "The rows cannot be split by time, as they have no times or all the same. Name the "
            "column with --time, or use --split site."
        )
    if method:
        return method
    if has_time_span and totals["timed rows"] >= 0.9 * totals["rows"]:
        return "time"
    return "site" if 2 * totals["multi-site owners"] >= totals["owners"] else "row"


def _compute_split_boundaries(
    job: Job, federation: Federation, first: int, last: int, row_count: int
) -> tuple[tuple[int, ...], ...]:
    """Return `TabularSplit.boundaries` for `row_count` timestamps from `first` to `last`."""
    test_fractions = np.linspace(0.5, 1, job.folds + 1)[:-1] if job.folds else np.array([0.8])
    fractions = np.stack([test_fractions * 7 / 8, test_fractions], 1)
    resolution = _SECONDS_PER_DAY if last - first > 100 * _SECONDS_PER_DAY else 1
    starts = (
        np.ceil((first + fractions * (last - first)) / resolution).astype(np.int64) * resolution
    )
    row_fractions = federation.sum(count_timestamps, {"edges": starts - 1})["rows"] / row_count
    # An outlying date or a sparse start would leave a period nearly empty: use row quantiles.
    if (
        row_fractions[0, 0] < fractions[0, 0] / 3
        or row_fractions[-1, 1] > 1 - (1 - fractions[-1, 1]) / 4
    ):
        ranks = np.ceil(fractions * row_count)
        starts = np.array(_select_timestamps_by_rank(federation, ranks)).clip(first + 1)
    if job.test_from:
        test_starts = np.linspace(_to_timestamp(job.test_from), last, len(starts) + 1)[:-1]
        starts = np.ceil([first + 7 / 8 * (test_starts - first), test_starts]).T.astype(np.int64)
    if job.valid_from:
        starts[0, 0] = valid_start = _to_timestamp(job.valid_from)
        if not job.test_from and valid_start >= starts[0, 1]:
            starts[0, 1] = valid_start + ceil((last - valid_start) / 3)
    if not first < starts[0, 0] <= starts[0, 1] <= last:
        raise SkerryError(
            f"The rows run from {_format_timestamp(first)} to {_format_timestamp(last)}. Give a "
            "--valid-from and a --test-from between those dates."
        )
    folds = pairwise([*starts.tolist(), [0, _MAX_TIMESTAMP]])
    return tuple((*fold, next_fold[1]) for fold, next_fold in folds)


def _select_timestamps_by_rank(federation: Federation, ranks: ArrayLike) -> list[Any]:
    def count_rows_up_to(edges: np.ndarray) -> np.ndarray:
        return federation.sum(count_timestamps, {"edges": edges})["rows"]

    return quantiles.select_order_statistics(
        count_rows_up_to, np.array(ranks, np.int64), -_MAX_TIMESTAMP, _MAX_TIMESTAMP, 256
    ).tolist()


def _to_timestamp(time: datetime) -> int:
    return int(np.datetime64(time, "s").astype(np.int64))


def _format_timestamp(timestamp: int) -> str:
    minute = np.datetime64(timestamp, "s").astype("M8[m]")
    return str(minute).replace("T", " ").removesuffix(" 00:00")


def _format_no_rows_error(job: Job, selected_row_count: int) -> str:
    conditions = " and ".join((*job.where, *job.event))
    if conditions and not selected_row_count:
        suffix = " and has a time" if job.event else ""
        return f"No row passes {conditions}{suffix}. Check the spelling with `skerry inspect`."
    if job.event:
        return (
            f"No event is followed by {job.horizon} of {job.target[0]}. Bring longer logs, shorten "
            "--horizon or lower --coverage."
        )
    return f"No row has a value of {job.target[0]}{conditions and f' where {conditions}'}."
