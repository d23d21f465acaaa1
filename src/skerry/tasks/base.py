"""The interface between the experiment pipeline and every task.

A `Task` and its splitter and featurizer run at the coordinator. An `OwnerDataset` and a `TestSet`
run at one owner, on its rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl

from skerry import data
from skerry.config import Job
from skerry.config.values import SettingValues
from skerry.data import names
from skerry.data.table import Dataset, Table, TableSchema
from skerry.datasets.base import DatasetStatistics, Featurizer, Preprocessor, Split, Splitter
from skerry.datasets.examples import Examples, ExampleSplits
from skerry.evaluation.verdict import Verdict
from skerry.federation import Federation
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays

PredictFunction = Callable[[Examples], Arrays]
"""Returns `predicted` in the data's units, and the bounds of its intervals if it has them."""
OwnerPredictFunction = Callable[[str, Table], pl.DataFrame]
"""Returns one owner's predictions, from a local or a served model."""
TablesPredictFunction = Callable[[Mapping[str, Table]], pl.DataFrame]
"""Returns the predictions for tables by owner."""

NWP_SETTING = "nwp"
"""The baseline of a forecast whose NWP has a target among its variables."""
FALLBACK_COLUMN = "__fallback__"
"""In the result of `OwnerDataset.predict`, what replaces `model` in the rows where it is set."""


class ReportData(Record):
    """The samples and summaries of an owner's test set that the report draws."""

    notes: tuple[str, ...] = ()
    """Sentences on what is special about this owner."""


class NaiveModel(Record):
    """What an owner can predict without learning from inputs."""

    min_weight: float = 0
    """Its least weight in an owner's mix, where validation cannot show that a model is better."""

    @abstractmethod
    def predict(self, examples: Any) -> np.ndarray:
        """Return predictions for the task's `examples`, in the data's units."""


class TestSet(ABC):
    """An owner's test rows, fold after fold. Predictions for them are in the data's units."""

    __test__ = False  # for pytest

    @property
    @abstractmethod
    def naive(self) -> np.ndarray:
        """The predictions that the owner can make without a model."""

    @abstractmethod
    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        """Return, by metric, a row for each target: all leads together, then each lead if any.

        Every owner returns the same metrics and shapes, with NaN where nothing was scored.
        """

    @abstractmethod
    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        """Compare `predicted` with `baseline` for each target; see `compute_verdict`."""

    @abstractmethod
    def build_report_data(self, predicted: Arrays) -> ReportData:
        """Summarize `predicted`, which holds each setting's predictions and the interval bounds."""

    def compute_interval_coverage(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the fraction of observed values within the bounds, shaped like a score."""
        raise NotImplementedError

    def get_observed_values(self) -> np.ndarray:
        """Return the scored values, shaped like a prediction, if the task `has_distribution`."""
        raise NotImplementedError

    def compute_mean_score(self, losses: np.ndarray) -> np.ndarray:
        """Return the mean of the `losses` by cell that are not NaN, shaped like a score."""
        raise NotImplementedError

    def to_frame(self, predicted: Arrays) -> pl.DataFrame:
        """Return the owner's rows of predictions.parquet, without the `owner` column."""
        raise NotImplementedError

    def iterate_periods(self) -> Iterator[tuple[np.ndarray, TestSet]]:
        """Yield the row indices of each window of a backtest, and then of each season.

        Each comes with a test set of those rows, which is only for computing scores.
        """
        yield from ()

    def predict_baselines(self) -> Arrays:
        """Return the predictions of the task's `baselines`."""
        return {}

    def compute_totals(self, predicted: Sequence[np.ndarray]) -> Arrays:
        """Return sums for `Task.compute_overall_scores`, if that is no mean over owners."""
        return {}

    def compute_comparison_scores(self, predicted: np.ndarray) -> Arrays:
        """Return the scores that `skerry compare` shows."""
        return self.compute_scores(predicted)

    def compute_scored_cell_checksums(self, targets: Sequence[str]) -> np.ndarray:
        """Return, by target, the number of scored cells and a checksum of which cells they are."""
        frame = self.to_frame({})
        hashes = (frame.drop("site").hash_rows() // 2**40).cast(pl.Int64)
        by_target = [hashes.filter(frame["target"] == target) for target in targets]
        return np.array([list(map(len, by_target)), [part.sum() for part in by_target]], np.int64)


class OwnerDataset[S: Split, D: DatasetStatistics, P: Preprocessor](ABC):
    """One owner's data, prepared for a task. It is `owner.data` in every step of a run."""

    job: Job
    table: Table | None = None
    """The rows that it was made from, for a single owner's series or table."""

    @abstractmethod
    def build_examples(
        self, preprocessor: P, *, target: int | None = None, validating: bool = False
    ) -> ExampleSplits:
        """Return the examples by split, which depends only on the preprocessor's split and fold.

        With `target`, return only that target's inputs and outputs; see `ExampleSchema.apart`.
        If `validating`, "test" holds the validation rows, and no test value is read.
        """

    @abstractmethod
    def build_test_set(self, preprocessors: Sequence[P], *, validating: bool = False) -> TestSet:
        """Return the test rows, or the validation rows, given a preprocessor for each fold."""

    @abstractmethod
    def predict(self, preprocessor: P, predict: PredictFunction) -> Any:
        """Return what `skerry predict` writes for this data, without the `owner` column."""

    def fit_naive_model(self, preprocessor: P, scored: NaiveModel | None = None) -> NaiveModel:
        """Return what predicts `TestSet.naive`. A gridded task needs none.

        Given the model that was `scored`, keep its choices and fit it on all rows.
        """
        raise NotImplementedError

    def get_unit_check_values(self, split: S, include_test: bool) -> Arrays:
        """Return, by column, the values whose units are compared across owners."""
        return {}

    def iterate_row_sets(self, split: S) -> Iterator[Arrays]:
        """Yield the targets' and inputs' values in each set of rows that a run sums over.

        Every other set that is summed over must be a difference of two of these.
        """
        raise NotImplementedError

    def with_inputs(self, job: Job) -> OwnerDataset[S, D, P]:
        """Return the same rows in the same splits, for a job that differs only in its inputs."""
        raise NotImplementedError


type AnyOwnerDataset = OwnerDataset[Any, Any, Any]


@dataclass(frozen=True)
class TaskCapabilities:
    metric: str
    """The score that the terminal and the report lead with."""
    loss_metric: str = "rmse"
    """The score that verdicts and rankings use. It is additive over cells, unlike AUC."""
    is_timed: bool = True
    """Whether rows must have times, with at most one row for each site and time."""
    is_gridded: bool = False
    """Whether owners hold regions of fields instead of tables."""
    baselines: tuple[str, ...] = ()
    """The settings besides `naive` that need no model."""
    verdict_setting: str = "federated"
    """The setting that verdicts compare with `alone`; see `Featurizer.restrict_to_own_inputs`."""
    supports_personal_inputs: bool = False
    """Whether test rows stay the same when an owner adds input columns of its own."""
    has_distribution: bool = False
    """Whether it predicts any quantile and exceedance probability, and scores them."""
    fills_input: bool = False
    """Whether a prediction is the input table with its gaps filled."""

    @property
    def is_series(self) -> bool:
        """Whether rows are time series at sites, whose past targets are inputs."""
        return self.is_timed and not self.is_gridded


class Task[S: Split, D: DatasetStatistics, P: Preprocessor](ABC):
    name: ClassVar[str]
    capabilities: ClassVar[TaskCapabilities]
    default_settings: ClassVar[SettingValues] = {}
    """Its values for settings that a job leaves unset, such as the model."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    @abstractmethod
    def splitter(self) -> Splitter[S]: ...

    @property
    @abstractmethod
    def featurizer(self) -> Featurizer[S, D, P]: ...

    def validate_job(self) -> None:  # noqa: B027
        """Raise SkerryError, before any data is read, for settings that this task cannot use."""

    def read_dataset(self, source: Any) -> Dataset[Any]:
        # An event log may come in several files, such as treatments and daily counts.
        targets = () if self.job.event else self.job.target
        timed = self.capabilities.is_timed
        return data.read_dataset(source, self.job, targets=targets, timed=timed)

    def resolve_column_names(
        self, typed_names: Sequence[str], schemas: Mapping[str, TableSchema], setting: str
    ) -> list[str]:
        """Return the owners' names of the columns that a user typed for `setting`."""
        columns = dict.fromkeys(name for schema in schemas.values() for name in schema.column_types)
        return names.resolve_columns(typed_names, columns, setting)

    @abstractmethod
    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        """Return values for the settings that depend on the owners' `schemas`.

        The job's `target` already holds resolved column names, and so does `inputs` if it is set.
        """

    @abstractmethod
    def create_dataset(self, table: Any) -> OwnerDataset[S, D, P]:
        """Prepare one owner's part of what `read_dataset` returned. It may lack columns."""

    @abstractmethod
    def pool_datasets(self, datasets: Mapping[str, Any]) -> OwnerDataset[S, D, P]:
        """Return one dataset with all owners' rows, each in the split that it was in."""

    def create_pretraining_dataset(self, statistics: D) -> tuple[OwnerDataset[S, D, P], D]:
        """Return the job's public `pretrain` data as one owner, and statistics for it."""
        raise NotImplementedError

    def find_disclosure_risks(self, federation: Federation, split: S) -> list[str]:
        """Describe groups of rows, other than the splits, that too few owners contribute to."""
        return []

    def compute_overall_scores(self, totals: Arrays) -> Arrays:
        """Return the scores of owner `all`, by metric, from the sum of the owners' replies."""
        with np.errstate(invalid="ignore"):
            return {
                name.removeprefix("total "): total / totals[name.replace("total ", "owners ", 1)]
                for name, total in totals.items()
                if name.startswith("total ")
            }

    def gather_predictions(
        self, tables: Mapping[str, Table], predict: OwnerPredictFunction
    ) -> pl.DataFrame:
        """Return all owners' predictions as one table."""
        return pl.concat(predict(owner, table) for owner, table in tables.items())

    def predict_input(
        self, tables: Mapping[str, Table], predict: TablesPredictFunction
    ) -> pl.DataFrame:
        """Return `predict(tables)`, with whatever depends on a user's input as a whole."""
        return predict(tables)

    def select_request_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `frame` that a server needs to predict for it."""
        return frame

    def merge_response(self, response: pl.DataFrame, table: Table) -> pl.DataFrame:
        """Return a server's `response` as it would be if all of `table` had been sent."""
        return response


type AnyTask = Task[Any, Any, Any]
