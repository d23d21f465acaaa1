"""An owner's tabular dataset: its examples by split, and predictions for new rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, Table
from skerry.datasets.examples import SplitName
from skerry.errors import SkerryError, format_list
from skerry.storage.serialization import Arrays
from skerry.tasks.base import NaiveModel, OwnerDataset, PredictFunction
from skerry.tasks.tables import columns, events, labels, row_filters, splits
from skerry.tasks.tables.examples import TabularExamples
from skerry.tasks.tables.naive import ConstantModel, fit_constant_model, fit_training_mean
from skerry.tasks.tables.records import TabularPreprocessor, TabularSplit, TabularStatistics
from skerry.tasks.tables.scoring import (
    ClassificationTestSet,
    RegressionTestSet,
    TabularTestSet,
    build_class_columns,
)
from skerry.tasks.tables.splits import TEST, TRAIN, UNUSED, VALID
from skerry.tasks.unit_checks import is_linear_in_time

_MAX_UNIT_CHECK_ROWS = 20_000


class TabularDataset(OwnerDataset[TabularSplit, TabularStatistics, TabularPreprocessor]):
    table: Table

    def __init__(self, job: Job, table: Table, group_source: TabularDataset | None = None) -> None:
        """`group_source` is a dataset of the same rows whose group ids this one reuses."""
        self.job, self.table, self._group_source = job, table, group_source
        self._group_ids: dict[bool, np.ndarray] = {}
        self._split_codes: dict[tuple[object, ...], np.ndarray] = {}
        self.selected_row_count = 0
        """The rows that satisfy the job's conditions. It is set when `frame` is built."""

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The examples that have a target."""
        frame = self._build_example_frame(self.job.where)
        self.selected_row_count = frame.height
        has_target = np.any([frame[name].is_not_null().to_numpy() for name in self.job.target], 0)
        return frame if has_target.all() else frame.filter(has_target)

    @property
    def member_datasets(self) -> Sequence[TabularDataset]:
        """The datasets of the individual owners whose rows this one holds."""
        return [self]

    def get_group_ids(self, split: TabularSplit) -> np.ndarray:
        if self._group_source:
            return self._group_source.get_group_ids(split)
        by_row = split.method == "row"
        if by_row not in self._group_ids:
            self._group_ids[by_row] = splits.compute_group_ids(self.frame, self.job, by_row=by_row)
        return self._group_ids[by_row]

    def get_split_codes(self, split: TabularSplit, fold: int) -> np.ndarray:
        key = split.method, fold, split.boundaries, split.start
        if key not in self._split_codes:
            frame, job = self.frame, self.job
            codes = splits.assign_splits(frame, self.get_group_ids(split), job, split, fold)
            self._split_codes[key] = splits.ensure_validation_rows(codes, frame, job).astype(
                np.int8
            )
        return self._split_codes[key]

    def get_split_indices(self, split: TabularSplit, fold: int, *codes: int) -> np.ndarray:
        """Return the indices of the rows of `frame` whose split code is among `codes`."""
        return np.flatnonzero(np.isin(self.get_split_codes(split, fold), codes))

    def with_inputs(self, job: Job) -> TabularDataset:
        # A split by row depends on the inputs, and must remain that of the shared inputs.
        return TabularDataset(job, self.table, group_source=self)

    def iterate_row_sets(self, split: TabularSplit) -> Iterator[Arrays]:
        job, frame = self.job, self.frame
        values = {
            name: (labels.hash_labels(column) if column.dtype == pl.String else column).to_numpy()
            for name in (*job.target, *(job.inputs or ()))
            for column in [frame[name]]
        }
        for fold in range(job.folds or 1):
            for codes in ([TRAIN], [TRAIN, VALID]):
                indices = self.get_split_indices(split, fold, *codes)
                yield {name: column[indices] for name, column in values.items()}
        yield values

    def build_examples(
        self,
        preprocessor: TabularPreprocessor,
        *,
        target: int | None = None,
        validating: bool = False,
    ) -> dict[SplitName, TabularExamples]:
        def select_examples(*codes: int) -> TabularExamples:
            split, fold = preprocessor.statistics.split, preprocessor.fold
            indices = self.get_split_indices(split, fold, *codes)
            tables = [member.table for member in self.member_datasets]
            return TabularExamples(self.job, preprocessor, self.frame, indices, tables)

        all_examples = select_examples(TRAIN, VALID, TEST, UNUSED)
        if columns.has_label_target(self.job):
            # A class that occurs only in the test set is scored as an error, but is not learned.
            all_examples = all_examples.drop_missing_targets()
        return {
            "train": select_examples(TRAIN),
            "valid": select_examples(VALID),
            "test": select_examples(VALID if validating else TEST),
            "all": all_examples,
        }

    def build_test_set(
        self, preprocessors: Sequence[TabularPreprocessor], *, validating: bool = False
    ) -> TabularTestSet:
        test_set_type = ClassificationTestSet if self.job.task == "classify" else RegressionTestSet
        folds = [
            self.build_examples(preprocessor, validating=validating)
            for preprocessor in preprocessors
        ]
        return test_set_type(folds, self.get_group_ids(preprocessors[0].statistics.split))

    def predict(self, preprocessor: TabularPreprocessor, predict: PredictFunction) -> pl.DataFrame:
        """Return a prediction for every row or event. The job's `where` does not apply."""
        examples = self.build_inference_examples(preprocessor)
        outputs = predict(examples)
        if self.job.task == "classify":
            outputs = build_class_columns(outputs["predicted"], preprocessor)
        frames = [
            pl.DataFrame(
                [
                    examples.frame[SITE_COLUMN].alias("site"),
                    examples.frame[ROW_COLUMN].alias("row"),
                    *self._build_time_columns(examples.frame),
                    pl.Series("target", [target]).new_from_index(0, len(examples)),
                    *(
                        pl.Series(name, values[:, index], nan_to_null=True)
                        for name, values in outputs.items()
                    ),
                ]
            )
            for index, target in enumerate(self.job.target)
        ]
        return pl.concat(frames)

    def build_inference_examples(self, preprocessor: TabularPreprocessor) -> TabularExamples:
        available = {*self.table.column_types, columns.DAYS_SINCE_EVENT_COLUMN}
        if TIME_COLUMN in self.table.frame:
            available.add(columns.CALENDAR_SOURCE)
        if missing := [
            "the time" if name == columns.CALENDAR_SOURCE else name
            for name in preprocessor.required_columns or ()
            if name not in available
        ]:
            raise SkerryError(
                f"the model needs {format_list(missing)}. Add each such column, leaving it empty "
                "if it is not measured."
            )
        frame = self._build_example_frame(())
        return TabularExamples(self.job, preprocessor, frame, np.arange(frame.height))

    def fit_naive_model(
        self, preprocessor: TabularPreprocessor, scored: NaiveModel | None = None
    ) -> ConstantModel:
        examples = self.build_examples(preprocessor)
        if isinstance(scored, ConstantModel):
            return fit_constant_model(examples["all"], scored.means)
        return fit_training_mean(examples["train"])

    def get_unit_check_values(self, split: TabularSplit, include_test: bool) -> Arrays:
        """Return a sample of each numeric column, empty if it is constant per site or a clock."""
        # Under a split by time, an earlier fold may hold only one season of an owner's rows.
        last_fold = (self.job.folds or 1) - 1
        indices = self.get_split_indices(split, last_fold, TRAIN, VALID, *[TEST] * include_test)
        indices = indices[:: len(indices) // _MAX_UNIT_CHECK_ROWS + 1]
        sites, times = (self.frame[name].gather(indices) for name in (SITE_COLUMN, TIME_COLUMN))
        samples = {}
        for name in columns.get_numeric_columns(self.job):
            values = self.frame[name].gather(indices)
            varies = pl.DataFrame([sites, values]).drop_nulls().n_unique() > 2 * sites.n_unique()
            is_checked = varies and not is_linear_in_time(sites, times, values)
            samples[name] = values.to_numpy() if is_checked else np.empty(0)
        return samples

    def _build_time_columns(self, frame: pl.DataFrame) -> list[pl.Series]:
        """Return the `time` column for the examples in `frame`, if the table has times."""
        if TIME_COLUMN not in self.table.frame:
            return []
        dtype = pl.Datetime("us", "UTC" if self.table.utc else None)
        return [pl.Series("time", frame[TIME_COLUMN] * 1_000_000).cast(dtype)]

    def _build_example_frame(self, conditions: Sequence[str]) -> pl.DataFrame:
        job, table = self.job, self.table
        frame = columns.build_typed_frame(table, job)
        is_selected = row_filters.compute_filter_mask(conditions, table)
        if job.event:
            is_event = row_filters.compute_filter_mask(job.event, table)
            frame = events.build_event_examples(frame, is_event, is_selected, job)
        else:
            frame = frame.filter(is_selected) if conditions else frame
            frame = frame.with_columns(pl.col(TIME_COLUMN).alias(columns.END_TIME_COLUMN))
        return columns.add_calendar_columns(frame, job)


class PooledTabularDataset(TabularDataset):
    """All owners' examples, each in the split that it is in at its owner."""

    def __init__(self, job: Job, members: Sequence[TabularDataset]) -> None:
        super().__init__(job, members[0].table)
        self._members = members
        self.frame = pl.concat([member.frame for member in members], rechunk=False)

    @property
    def member_datasets(self) -> Sequence[TabularDataset]:
        return self._members

    def with_inputs(self, job: Job) -> TabularDataset:
        return PooledTabularDataset(job, [member.with_inputs(job) for member in self._members])

    def get_split_codes(self, split: TabularSplit, fold: int) -> np.ndarray:
        return np.concatenate([member.get_split_codes(split, fold) for member in self._members])
