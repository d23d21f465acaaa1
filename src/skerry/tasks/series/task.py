"""The base class of the series tasks, which resolves their columns and frequency."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypedDict

from skerry.config.tables import TabularSettings
from skerry.config.unused_settings import reject_unused_settings
from skerry.data.names import resolve_columns
from skerry.data.resampling import Frequency
from skerry.data.table import TableSchema
from skerry.datasets.time_splits import TimeSplit, TimeSplitter
from skerry.errors import SkerryError, format_list
from skerry.tasks.base import Task
from skerry.tasks.series.records import SeriesPreprocessor, SeriesStatistics
from skerry.tasks.series.spec import SECONDS_PER_DAY


class ColumnSettings(TypedDict):
    every: str
    inputs: Sequence[str]
    directions: Sequence[str]


class SeriesTask[P: SeriesPreprocessor](Task[TimeSplit, SeriesStatistics, P]):
    @property
    def splitter(self) -> TimeSplitter:
        return TimeSplitter(self.job)

    def validate_job(self) -> None:
        reject_unused_settings(
            self.job, TabularSettings.model_fields, "that is for --task regress or classify"
        )
        self.splitter.validate_settings()

    def resolve_column_settings(self, schemas: Mapping[str, TableSchema]) -> ColumnSettings:
        job, frequency = self.job, self._resolve_frequency(schemas)
        self._validate_column_types(schemas)
        types_by_column: dict[str, set[str]] = {}
        for schema in schemas.values():
            for column, column_type in schema.column_types.items():
                types_by_column.setdefault(column, set()).add(column_type)
        candidates = [
            column
            for column, types in types_by_column.items()
            if types != {"text"} and column not in job.target
        ]
        if job.privacy:
            candidates = [column for column in candidates if column in job.column_bounds]
        inputs = candidates if job.inputs is None else job.inputs
        declared = resolve_columns(job.directions, types_by_column, "directions")
        directions = [
            column
            for column in (*inputs, *(job.target if self.name == "forecast" else ()))
            if column in declared or "direction" in types_by_column[column]
        ]
        return ColumnSettings(every=str(frequency), inputs=inputs, directions=directions)

    def _validate_column_types(self, schemas: Mapping[str, TableSchema]) -> None:
        for column in (*self.job.target, *(self.job.inputs or ())):
            is_imputed = column in self.job.target and self.name != "forecast"
            allowed = {"number"} if is_imputed else {"number", "direction"}
            invalid_types = {
                owner: schema.column_types[column]
                for owner, schema in schemas.items()
                if schema.column_types.get(column, "number") not in allowed
            }
            if invalid_types:
                content = "text" if "text" in invalid_types.values() else "directions"
                raise SkerryError(
                    f"Column {column!r} holds {content} at {format_list(invalid_types)}, but this "
                    "task needs plain numbers there."
                )

    def _resolve_frequency(self, schemas: Mapping[str, TableSchema]) -> Frequency:
        by_owner = {
            owner: Frequency.parse(schema.frequency)
            for owner, schema in schemas.items()
            if schema.frequency
        }
        if not by_owner:
            raise SkerryError("The history is too short: no site has two rows. Bring more data.")
        most_common = Counter(map(str, by_owner.values())).most_common(1)[0][0]
        frequency = Frequency.parse(self.job.every or most_common)
        if coarser := {
            owner: own for owner, own in by_owner.items() if own.seconds > frequency.seconds
        }:
            coarsest = max(coarser.values(), key=lambda own: own.seconds)
            # Coarser owners are treated as having gaps, unless all are coarser or some are daily.
            mixes_daily = coarsest.seconds >= SECONDS_PER_DAY > frequency.seconds
            if len(coarser) == len(by_owner) or mixes_daily:
                raise SkerryError(
                    f"Rows are up to {coarsest} apart at {format_list(coarser)}, but the job's "
                    f"step is {frequency}. Give --every {coarsest} to resample all owners to that."
                )
        return frequency
