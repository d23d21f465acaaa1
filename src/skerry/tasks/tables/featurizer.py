"""The tabular featurizers, which validate the owners' data and compute its statistics."""

import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import replace
from itertools import compress

import numpy as np

from skerry.config import Job
from skerry.data import names
from skerry.datasets.base import Featurizer
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks import unit_checks
from skerry.tasks.tables import examples
from skerry.tasks.tables.classes import resolve_classes
from skerry.tasks.tables.columns import get_numeric_columns
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.encodings import describe_category_limits
from skerry.tasks.tables.leakage_checks import describe_leakage, detect_leakage
from skerry.tasks.tables.preprocessor import MIN_EXAMPLE_COUNT, fit_tabular_preprocessor
from skerry.tasks.tables.records import TabularPreprocessor, TabularSplit, TabularStatistics
from skerry.tasks.tables.splits import TEST, TRAIN, UNUSED

MAX_INPUT_COUNT = 5_000


class TabularFeaturizer(Featurizer[TabularSplit, TabularStatistics, TabularPreprocessor]):
    def __init__(self, job: Job) -> None:
        self.job = job

    def compute_statistics(self, federation: Federation, split: TabularSplit) -> TabularStatistics:
        job, statistics = self.job, self._initialize_statistics(federation, split)
        if job.privacy:
            means = self._compute_declared_means(statistics)
            return replace(statistics, target_means=(means,), notes=split.notes)
        totals = federation.sum(summarize_splits, {"statistics": statistics})
        moments = totals["target moments"]
        statistics = replace(
            statistics,
            target_means=tuple(tuple(compute_mean_and_std(fold)[0].tolist()) for fold in moments),
            row_counts=tuple(map(tuple, totals["rows"].tolist())),
        )
        if not _has_enough_rows(statistics):
            raise SkerryError(self.format_insufficient_data_error(statistics))
        notes = [*split.notes, *self._validate_targets(statistics, moments)]
        if not job.same_units and len(federation.owners) > 1:
            notes += self._validate_units(federation, split)
        leakage = detect_leakage(job, federation, split)
        if leakage.leaking_inputs and job.has_default_inputs:
            raise SkerryError(_format_leakage_error(job, leakage.leaking_inputs))
        notes[:0] = *_describe_named_leakage(leakage.leaking_inputs), *leakage.split_notes
        statistics = replace(statistics, id_columns=leakage.id_columns)
        if preprocessor := self.fit(federation, statistics, 0):
            notes += self._describe_dropped_columns(preprocessor)
            notes += describe_category_limits(preprocessor.columns)
        return replace(statistics, notes=tuple(notes))

    def extend_statistics(
        self, federation: Federation, statistics: TabularStatistics, personal_inputs: Sequence[str]
    ) -> tuple[TabularStatistics, tuple[str, ...]]:
        leakage = detect_leakage(self.job, federation, statistics.split)
        leaks = {
            name: target
            for name, target in leakage.leaking_inputs.items()
            if name in personal_inputs
        }
        # A refusal would end the run for all owners, over a column that the author cannot see.
        named = names.find_existing_columns(self.job.personal_inputs, personal_inputs)
        unnamed_leaks = {name: target for name, target in leaks.items() if name not in named}
        notes = _describe_named_leakage({name: leaks[name] for name in named if name in leaks})
        if unnamed_leaks:
            notes.append(
                f"{describe_leakage(unnamed_leaks)} It is left out. If it is known when you need "
                "the prediction, name it in --inputs."
            )
        personal_ids = [name for name in leakage.id_columns if name in personal_inputs]
        excluded = (*statistics.id_columns, *personal_ids, *unnamed_leaks)
        return replace(statistics, id_columns=excluded), tuple(notes)

    def fit(
        self, federation: Federation, statistics: TabularStatistics, fold: int
    ) -> TabularPreprocessor | None:
        preprocessor = fit_tabular_preprocessor(self.job, federation, statistics, fold)
        columns = preprocessor.columns if preprocessor else ()
        if (input_count := sum(column.width for column in columns)) > MAX_INPUT_COUNT:
            raise SkerryError(
                f"{len(columns):,} columns make {input_count:,} inputs; the most is "
                f"{MAX_INPUT_COUNT:,}. Name the useful columns with --inputs."
            )
        return preprocessor

    def get_example_schema(self, preprocessor: TabularPreprocessor) -> ExampleSchema:
        return examples.build_example_schema(self.job, preprocessor)

    def format_insufficient_data_error(self, statistics: TabularStatistics) -> str:
        if _has_enough_rows(statistics):
            return (
                f"No column can help to predict {format_list(self.job.target)}: in the training "
                "rows, each is empty, never changes, or is text that hardly repeats."
            )
        train_count, _, test_count = min(statistics.row_counts)
        return (
            f"There is too little data: split by {statistics.split.method}, {train_count:,} rows "
            f"are for training and {test_count:,} for the test, but {MIN_EXAMPLE_COUNT} and 1 are "
            "needed. Bring more rows, or choose another --split."
        )

    @abstractmethod
    def _initialize_statistics(
        self, federation: Federation, split: TabularSplit
    ) -> TabularStatistics:
        """Return statistics with only the fields that `extract_targets` reads."""

    @abstractmethod
    def _compute_declared_means(self, statistics: TabularStatistics) -> tuple[float, ...]:
        """Return a private job's stand-in for each output's mean, which uses no data."""

    @abstractmethod
    def _validate_targets(self, statistics: TabularStatistics, moments: np.ndarray) -> list[str]:
        """Validate the training targets' `moments`, by fold, and return notes for the report."""

    def _validate_units(self, federation: Federation, split: TabularSplit) -> list[str]:
        owner_counts = unit_checks.validate_units(federation, split, sizes=True)
        if not (mismatched := list(compress(get_numeric_columns(self.job), owner_counts))):
            return []
        return [
            f"At some owners, {format_list(mismatched)} is hundreds of times larger than at "
            "others. Unless they differ so in size, check the units."
        ]

    def _describe_dropped_columns(self, preprocessor: TabularPreprocessor) -> list[str]:
        sources = {column.source for column in preprocessor.columns}
        dropped = [name for name in self.job.inputs or () if name not in sources]
        reason = "empty, unchanging, an id, or text that too few rows or owners share in training"
        return [f"Left out {format_list(dropped)}: {reason}."] if dropped else []


class RegressionFeaturizer(TabularFeaturizer):
    def _initialize_statistics(
        self, federation: Federation, split: TabularSplit
    ) -> TabularStatistics:
        return TabularStatistics(split=split)

    def _compute_declared_means(self, statistics: TabularStatistics) -> tuple[float, ...]:
        return tuple(sum(self.job.column_bounds[target]) / 2 for target in self.job.target)

    def _validate_targets(self, statistics: TabularStatistics, moments: np.ndarray) -> list[str]:
        for target, count in zip(self.job.target, moments[:, 0].min(0), strict=True):
            if not count:
                raise SkerryError(f"No training row has {target}. Leave it out of --target.")
        return []


class ClassificationFeaturizer(TabularFeaturizer):
    def _initialize_statistics(
        self, federation: Federation, split: TabularSplit
    ) -> TabularStatistics:
        classes, thresholds = resolve_classes(self.job, federation, split)
        return TabularStatistics(split=split, classes=classes, thresholds=thresholds)

    def _compute_declared_means(self, statistics: TabularStatistics) -> tuple[float, ...]:
        class_count = len(statistics.classes)
        return (1 / class_count,) * (class_count if class_count > 2 else 1)

    def _validate_targets(self, statistics: TabularStatistics, moments: np.ndarray) -> list[str]:
        (target,), classes, thresholds = self.job.target, statistics.classes, statistics.thresholds
        if len(classes) > 2:
            return [f"The classes are {format_list(classes)}."]
        for fold, (positive_rate,) in enumerate(statistics.target_means):
            if thresholds and positive_rate in (0, 1):
                raise SkerryError(
                    f"{'Every' if positive_rate else 'No'} training row has {target} above "
                    f"{thresholds[fold]:.6g}, so there is only one class. Give another --threshold."
                )
        suffix = " (in the last fold; each has its own median)" if len(set(thresholds)) > 1 else ""
        return [f"Predictions are the probability that {target} is {classes[1]}{suffix}."]


@step(id="tables.summarize_splits", discloses="counts of rows, and statistics of the target")
def summarize_splits(owner: OwnerContext[TabularDataset], statistics: TabularStatistics) -> Arrays:
    dataset, split, row_counts, moments = owner.data, statistics.split, [], []
    for fold in range(dataset.job.folds or 1):
        codes = dataset.get_split_codes(split, fold)
        row_counts.append(np.bincount(codes, minlength=UNUSED)[:UNUSED])
        indices = dataset.get_split_indices(split, fold, TRAIN)
        targets = examples.extract_targets(dataset.job, statistics, fold, dataset.frame, indices)
        encoded = examples.encode_class_targets(targets, len(statistics.classes))
        moments.append(compute_moments(encoded.T))
    return {"rows": np.array(row_counts), "target moments": np.array(moments)}


def _format_leakage_error(job: Job, leaking_inputs: Mapping[str, str]) -> str:
    ignored = shlex.quote(",".join([*job.ignore, *leaking_inputs]))
    return (
        f"{describe_leakage(leaking_inputs)} If it is not known when you need the prediction, "
        f"leave it out with --ignore {ignored}. If it is, name it and the others in --inputs."
    )


def _describe_named_leakage(leaking_inputs: Mapping[str, str]) -> list[str]:
    if not leaking_inputs:
        return []
    return [
        f"{describe_leakage(leaking_inputs)} If it is not known when you need the prediction, the "
        "scores mean nothing: remove it from --inputs."
    ]


def _has_enough_rows(statistics: TabularStatistics) -> bool:
    """Return whether every fold has enough training rows, and some fold has a test row."""
    row_counts = np.array(statistics.row_counts)
    return bool(row_counts[:, TRAIN].min() >= MIN_EXAMPLE_COUNT and row_counts[:, TEST].any())
