"""The records of a finished run: what the coordinator learned, and what stays with each owner."""

from dataclasses import field
from typing import NotRequired, TypedDict

import numpy as np

from skerry.datasets.base import DatasetStatistics
from skerry.evaluation.probabilistic_scores import ReliabilityCounts
from skerry.evaluation.verdict import Verdict
from skerry.federation import TrafficSummary
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks.base import ReportData
from skerry.training.accounting import PrivacySpent


class CrossOwnerScores(Record, id="report.cross_owner_scores"):
    """The task's main metric for each owner's own model on the other owners' test rows."""

    owners: tuple[str, ...]
    by_owner: np.ndarray
    """By target, training owner and test owner."""
    pooled: np.ndarray
    """By target and training owner, on all test rows together."""


class RunResult(Record, id="report.run_result"):
    """What the coordinator learned, without the model."""

    owners: tuple[str, ...]
    statistics: DatasetStatistics
    settings: tuple[str, ...]
    """The compared settings, in the order of the first axis of scores."""
    scores: Arrays
    """Of owner `all`, by metric: setting, target, lead. Empty in a private job."""
    period_scores: Arrays = field(default_factory=dict)
    """Of owner `all`; see `OwnerResult.period_scores`."""
    verdict_counts: Arrays = field(default_factory=dict)
    """By key of `compute_verdict_flags` and target, the number of owners. 0 where withheld."""
    personal_model_count: int
    loss_curves: dict[str, list[float]]
    """By setting."""
    skill_curves: dict[str, list[list[float]]]
    traffic: TrafficSummary
    memorizing_owner_count: int = 0
    """Owners at which a custom model seems to have memorized its training rows."""
    absences: dict[str, int] | None = None
    """On a hub, how many sums a quorum made without each owner. None in a simulation."""
    contributions: dict[str, float | None] | None = None
    cross_owner_scores: CrossOwnerScores | None = None


class OwnerResult(Record, id="report.owner_result"):
    """What a run leaves with one owner, and with nobody else."""

    scores: Arrays
    """By metric: setting, target, lead."""
    period_scores: Arrays = field(default_factory=dict)
    """In a backtest, by metric: setting, target, and the windows followed by the seasons."""
    reliability: ReliabilityCounts | None = None
    """Of the federated model, if the job has `exceedance` thresholds."""
    verdicts: tuple[Verdict, ...]
    """By target."""
    naive_verdicts: tuple[Verdict, ...] = ()
    """By target, `federated` against `naive`."""
    row_counts: dict[str, int]
    """By split, in the last fold."""
    is_trained_alone: bool
    has_personal_model: bool
    local_loss_curve: tuple[float, ...]
    """Of the model that it trained alone."""
    feature_importance: dict[str, float]
    explanation: Record | None
    report_data: ReportData


class RunSummary(TypedDict):
    """The content of summary.json."""

    format: int
    seconds: float
    rounds: int
    bytes_up: int
    bytes_down: int
    trained_parameters: int
    shared_parameters: int
    versions: dict[str, str]
    seed: int
    privacy: NotRequired[PrivacySpent]
