"""How a task's rows are split and turned into examples: the records, and what computes them.

Splitters and featurizers run at the coordinator, through sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import replace
from datetime import datetime

from skerry.datasets.example_schema import ExampleSchema
from skerry.federation import Federation
from skerry.storage.records import Record

TypicalValues = Mapping[str, tuple[float, float]]
"""By input column, a central and a high value, by which a reader tells 999 from a sentinel."""


class Split(Record):
    """Which rows are for training, validation and the test, in each fold."""

    notes: tuple[str, ...] = ()
    """Sentences for the report."""


class DatasetStatistics(Record):
    """What all compared settings must share, such as the split and a classifier's classes."""

    split: Split
    notes: tuple[str, ...] = ()
    """Sentences for the report, including the split's."""

    def strip_training_sums(self) -> DatasetStatistics:
        """Return a copy without the counts and means that only fitting and scoring need."""
        return self

    @abstractmethod
    def redact(self) -> DatasetStatistics:
        """Return only what a report needs, for an author that gets no model."""


class Preprocessor(Record):
    """The scales and encodings that turn rows into examples, fitted on one fold's training rows."""

    statistics: DatasetStatistics
    fold: int = 0
    required_columns: tuple[str, ...] | None = None
    """The columns that new data must have. None means all of the model's columns."""

    @property
    def classes(self) -> Sequence[str]:
        return ()

    def get_typical_values(self) -> TypicalValues:
        """Return rounded values, as callers of a served model see them."""
        return {}

    def strip_training_sums(self) -> Preprocessor:
        return replace(self, statistics=self.statistics.strip_training_sums())


class Splitter[S: Split](ABC):
    @property
    def fold_count(self) -> int:
        return 1

    @abstractmethod
    def compute_split(self, federation: Federation) -> S:
        """Compute the split with structural steps only, so that it can be checked first."""

    def get_split_dates(self, split: S) -> tuple[datetime, datetime] | None:
        """Return the `valid_from` and `test_from` that give `split`, if any do."""
        return None


class Featurizer[S: Split, D: DatasetStatistics, P: Preprocessor](ABC):
    @abstractmethod
    def compute_statistics(self, federation: Federation, split: S) -> D:
        """Validate the owners' data under `split`, and compute what all settings share."""

    @abstractmethod
    def fit(self, federation: Federation, statistics: D, fold: int) -> P | None:
        """Fit on this federation's training rows, or return None if it has too few."""

    @abstractmethod
    def get_example_schema(self, preprocessor: P) -> ExampleSchema: ...

    @abstractmethod
    def format_insufficient_data_error(self, statistics: D) -> str:
        """Return the message for when `fit` gives None for the whole federation."""

    def extend_statistics(
        self, federation: Federation, statistics: D, personal_inputs: Sequence[str]
    ) -> tuple[D, tuple[str, ...]]:
        """Return the statistics for one owner with `personal_inputs`, and notes for that owner."""
        return statistics, ()

    def restrict_to_own_inputs(self, preprocessor: P) -> P:
        """Return a preprocessor that gives a model only the inputs that an owner has alone."""
        return preprocessor
