"""Detecting, before any value is summed, whether a run's sums could single out an owner.

Two sums over row sets that differ at only one or two owners reveal those owners' values.
"""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from skerry.config import Job
from skerry.data.input_alignment import list_input_labels
from skerry.datasets.base import Split
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation
from skerry.pipeline.fitting import SPLIT_STAGE
from skerry.protocol.exposure import EarlierRun, ExposureHistory, compare_exposure, record_exposure
from skerry.protocol.messages import compute_digest
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks import create_task

_REUSED_DATES_NOTE = (
    "The previous run's validation and test dates were kept: moving them would have changed too "
    "few owners' rows to hide those rows in a sum."
)


class _CheckedSplit(Record, id="hub.checked_split"):
    split: Split
    risks: tuple[str, ...] = ()


@dataclass(frozen=True)
class _ExposureComparison:
    job: Job
    federation: Federation
    earlier_runs: list[EarlierRun]

    def choose_split(self, histories: Sequence[ExposureHistory]) -> _CheckedSplit:
        """Return the job's split, or the previous run's if only that one has no risks."""
        job, splitter = self.job, create_task(self.job).splitter
        split = splitter.compute_split(self.federation)
        checked = _CheckedSplit(split=split, risks=self._find_risks(split))
        dates = next((history.split_dates for history in histories if history.split_dates), None)
        is_movable = splitter.get_split_dates(split) and not (job.valid_from and job.test_from)
        if not (checked.risks and dates and is_movable):
            return checked
        try:
            dated_job = job.replace(
                valid_from=job.valid_from or dates[0], test_from=job.test_from or dates[1]
            )
            previous = create_task(dated_job).splitter.compute_split(self.federation)
        except SkerryError:  # The data no longer spans those dates.
            return checked
        if self._find_risks(previous):
            return checked
        return _CheckedSplit(split=replace(previous, notes=(*previous.notes, _REUSED_DATES_NOTE)))

    def _find_risks(self, split: Split) -> tuple[str, ...]:
        job, federation = self.job, self.federation
        threshold = job.get_owner_threshold(len(federation.owners))
        totals = federation.sum(compare_exposure, {"split": split, "runs": self.earlier_runs})
        within, across = find_conflicts(totals, self.earlier_runs, threshold)
        columns, risks = np.array([*job.target, *(job.inputs or ()), *list_input_labels(job)]), []
        if within.any():
            risks.append(
                f"In the training, validation or test rows, fewer than {threshold} owners have "
                f"values for {format_list(columns[within], 5)}, so those sums hide too little."
            )
        if across.any():
            run_ids = [earlier.run for earlier in compress(self.earlier_runs, across.any(0))]
            risks.append(
                f"The cells of {format_list(columns[across.any(1)], 5)} differ from those of run "
                f"{format_list(run_ids, 3)} at fewer than {threshold} owners, so subtracting the "
                "two runs' sums can reveal those cells."
            )
        return (*risks, *create_task(job).find_disclosure_risks(federation, split))


def find_conflicts(
    totals: Arrays, runs: Sequence[EarlierRun], threshold: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return flags by column, and by column and earlier run, from summed `compare_exposure`."""
    run_index = np.repeat(np.arange(len(runs)), [run.row_set_count for run in runs])
    absent_counts = np.array([run.absent_owner_count for run in runs], np.int64)[run_index]
    across = totals["across"] + absent_counts
    is_compared = (totals["compared"] > 0)[:, None, run_index]
    # A row set that was summed before adds no new difference.
    is_new = ~(is_compared & (across == 0)).any(-1, keepdims=True)
    within = is_new & (totals["within"] > 0) & (totals["within"] < threshold)
    column, row_set = np.nonzero((is_new & is_compared & (across < threshold)).any(1))
    by_run = np.zeros(totals["compared"].shape, bool)
    by_run[column, run_index[row_set]] = True
    return within.any((1, 2)), by_run


def has_committed_split(federation: Federation) -> bool:
    """Return whether `commit_split_if_safe` has already checkpointed this run's split."""
    return federation.checkpoints.get(f"/{SPLIT_STAGE}") is not None


def commit_split_if_safe(
    job: Job, federation: Federation, histories: Sequence[ExposureHistory]
) -> list[str]:
    """Fix the split and have the nodes record it, or return the risks that owners must accept."""
    runs = sorted({run.run: run for history in histories for run in history.runs}.values())
    # Another run may finish while this one waits, and then the comparison is repeated.
    stage = f"comparison/{compute_digest(runs)[:12]}"
    choose_split = partial(_ExposureComparison(job, federation, runs).choose_split, histories)
    with federation.enter_phase("comparison"):
        checked = federation.run_once(stage, choose_split)
        if checked.risks and not all(history.differencing_accepted for history in histories):
            return list(checked.risks)
        record = partial(federation.sum, record_exposure, {"split": checked.split})
        federation.run_once(f"{stage} recorded", record)
        federation.run_once(SPLIT_STAGE, lambda: checked.split)
    return []
