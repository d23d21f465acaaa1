"""The regress and classify tasks, which validate and resolve a tabular job's settings."""

from collections.abc import Mapping

import polars as pl

from skerry.config.tables import RowCondition
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data import names
from skerry.data.table import Table, TableSchema
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation
from skerry.tasks.base import OwnerPredictFunction, TablesPredictFunction, Task, TaskCapabilities
from skerry.tasks.tables import events, labels, row_order
from skerry.tasks.tables.classes import MAX_CLASS_COUNT, has_rare_class
from skerry.tasks.tables.columns import has_label_target
from skerry.tasks.tables.dataset import PooledTabularDataset, TabularDataset
from skerry.tasks.tables.featurizer import ClassificationFeaturizer, RegressionFeaturizer
from skerry.tasks.tables.records import TabularPreprocessor, TabularSplit, TabularStatistics
from skerry.tasks.tables.splitter import TabularSplitter

_FORECAST_ONLY_SETTINGS = (
    "stride",
    "fill",
    "outliers",
    "scaling",
    "rolling",
    "train_fraction",
    "every",
)


class TabularTask(Task[TabularSplit, TabularStatistics, TabularPreprocessor]):
    @property
    def splitter(self) -> TabularSplitter:
        return TabularSplitter(self.job)

    def validate_job(self) -> None:
        job = self.job
        reject_unused_settings(job, _FORECAST_ONLY_SETTINGS, "only a forecast has a use for that")
        if job.event:
            events.parse_duration_seconds(job.horizon, "horizon")
            events.parse_duration_seconds(job.lookback or job.horizon, "lookback")
        else:
            reason = f"task {self.name} looks at one row at a time, unless --event is given"
            reject_unused_settings(job, ("horizon", "lookback", "outcome"), reason)
        if job.split in ("site", "row"):
            reject_unused_settings(job, ("valid_from", "test_from"), f"the split is by {job.split}")
        if job.folds:
            reject_unused_settings(job, ["valid_from"], "each fold has its own validation rows")
        if job.privacy:
            reject_unused_settings(job, ("folds", "categories"), "a private job cannot afford that")
            if job.split in (None, "time") and not (job.valid_from and job.test_from):
                raise SkerryError(
                    "A private job does not learn how the owners' rows are laid out. Give "
                    "--valid-from and --test-from, or --split site or --split row."
                )

    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        job = self.job
        types_by_column: dict[str, set[str]] = {}
        for schema in schemas.values():
            for column, column_type in schema.column_types.items():
                types_by_column.setdefault(column, set()).add(column_type)
        columns = list(types_by_column)
        self._validate_columns(schemas, columns)
        structural = [*job.ignore, *job.time, job.owner or "", job.site or ""]
        excluded = {*job.target, *names.find_existing_columns(structural, columns)}
        candidates = [name for name in columns if name not in excluded]
        inputs = candidates if job.inputs is None else list(job.inputs)

        def select_inputs(setting: str, column_type: str) -> list[str]:
            declared = set(names.resolve_columns(getattr(job, setting), columns, setting))
            return [
                name for name in inputs if name in declared or column_type in types_by_column[name]
            ]

        categories = select_inputs("categories", "text")
        directions = select_inputs("directions", "direction")
        declared_directions = names.resolve_columns(job.directions, columns, "directions")
        direction_targets = [
            name
            for name in (job.target if self.name == "regress" else ())
            if name in declared_directions or "direction" in types_by_column[name]
        ]
        default_calendar = ("hour", "season") if job.inputs is None and not job.privacy else ()
        if job.privacy:
            inputs, categories = self._select_bounded_inputs(inputs, categories, directions), []
        if not inputs and not job.event:
            raise SkerryError(
                f"There is no other column to predict {format_list(job.target)} from."
            )
        return {
            "inputs": inputs,
            "has_default_inputs": job.inputs is None,
            "categories": categories,
            "directions": [name for name in directions if name in inputs and name not in categories]
            + direction_targets,
            "calendar": default_calendar if job.calendar is None else job.calendar,
            "lookback": job.lookback or job.horizon,
        }

    def create_dataset(self, table: Table) -> TabularDataset:
        return TabularDataset(self.job, table)

    def pool_datasets(self, datasets: Mapping[str, TabularDataset]) -> TabularDataset:
        return PooledTabularDataset(self.job, list(datasets.values()))

    def gather_predictions(
        self, tables: Mapping[str, Table], predict: OwnerPredictFunction
    ) -> pl.DataFrame:
        frames = [predict(owner, table) for owner, table in tables.items()]
        if len(frames) == 1:
            return frames[0]
        # An owner's rows may have no time.
        return pl.concat(frames, how="diagonal").select(max(frames, key=lambda f: f.width).columns)

    def predict_input(
        self, tables: Mapping[str, Table], predict: TablesPredictFunction
    ) -> pl.DataFrame:
        return row_order.predict_in_input_order(tables, self.job.target, predict)

    def _validate_columns(self, schemas: Mapping[str, TableSchema], columns: list[str]) -> None:
        job = self.job
        numeric_targets = () if has_label_target(job) and not job.event else job.target
        for target in numeric_targets:
            if owners := [
                owner
                for owner, schema in schemas.items()
                if schema.column_types.get(target) == "text"
            ]:
                raise SkerryError(
                    f"Column {target!r} holds text at {format_list(owners)}, but this job needs "
                    "numbers there. To predict a label, use --task classify with no --threshold "
                    "or --event."
                )
        for setting in ("where", "event"):
            for condition in map(RowCondition.from_text, getattr(job, setting)):
                if not condition.timestamp:
                    names.resolve_columns([condition.column], columns, setting)

    def _select_bounded_inputs(
        self, inputs: list[str], categories: list[str], directions: list[str]
    ) -> list[str]:
        """Return the `inputs` that a private job can use, as it fits no scales or categories."""
        job, bounds = self.job, self.job.column_bounds
        usable = [
            name
            for name in inputs
            if name not in categories and (name in bounds or name in directions)
        ]
        required = [*(job.inputs or ()), *(job.target if self.name == "regress" else ())]
        if unbounded := [
            name
            for name in required
            if name not in usable and (name in categories or name not in bounds)
        ]:
            raise SkerryError(
                "A private job takes only numbers with declared ranges, and "
                f"{format_list(unbounded)} has none. Give --bounds COLUMN=LOW:HIGH for each."
            )
        return usable


class RegressionTask(TabularTask):
    name = "regress"
    capabilities = TaskCapabilities(
        metric="rmse", is_timed=False, supports_personal_inputs=True, has_distribution=True
    )

    @property
    def featurizer(self) -> RegressionFeaturizer:
        return RegressionFeaturizer(self.job)

    def validate_job(self) -> None:
        super().validate_job()
        reject_unused_settings(self.job, ("threshold", "classes"), "that is for --task classify")


class ClassificationTask(TabularTask):
    name = "classify"
    capabilities = TaskCapabilities(
        metric="auc", loss_metric="brier", is_timed=False, supports_personal_inputs=True
    )

    @property
    def featurizer(self) -> ClassificationFeaturizer:
        return ClassificationFeaturizer(self.job)

    def validate_job(self) -> None:
        super().validate_job()
        job = self.job
        if job.threshold is not None:
            reject_unused_settings(job, ["classes"], "the classes come from --threshold")
        elif job.event:
            raise SkerryError("To classify what follows an event, give a --threshold.")
        distinct = labels.normalize_labels(pl.Series(job.classes, dtype=pl.String)).unique()
        if job.classes and not 2 <= len(distinct) == len(job.classes) <= MAX_CLASS_COUNT:
            raise SkerryError(f"Give --classes from 2 to {MAX_CLASS_COUNT} different labels.")
        if job.privacy and not job.classes and job.threshold in (None, "median"):
            raise SkerryError(
                "A private job does not learn the owners' classes or median. Give --classes, or "
                "a number as --threshold."
            )

    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        if len(self.job.target) > 1:
            raise SkerryError("Task classify takes one --target. Run it once for each.")
        return super().resolve_settings(schemas)

    def find_disclosure_risks(self, federation: Federation, split: TabularSplit) -> list[str]:
        if not has_rare_class(self.job, federation, split):
            return []
        threshold = self.job.get_owner_threshold(len(federation.owners))
        return [
            f"Fewer than {threshold} owners have one of the classes of {self.job.target[0]}, so "
            "its name and its sums describe only those owners."
        ]
