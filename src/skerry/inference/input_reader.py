"""Reading new data for a trained model, whose column types are already known."""

import re
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from skerry import data
from skerry.config import Job
from skerry.config.conventions import DataConventions
from skerry.config.reader_options import ExpectedColumn, TimeCutoff
from skerry.data.auxiliary_inputs import InputSources
from skerry.data.clocks import align_clock
from skerry.data.reader import DatasetReader
from skerry.data.site_metadata import AttributesByOwner
from skerry.data.table import (
    POSITION_COLUMN,
    ROW_COLUMN,
    SITE_COLUMN,
    ColumnType,
    Dataset,
    SourceEntry,
    Table,
)
from skerry.data.time_cutoff import NO_EARLIER_ROWS_MESSAGE, AsOf, parse_time_cutoff
from skerry.datasets.base import TypicalValues
from skerry.errors import SkerryError, warn_user
from skerry.inference.as_of import TrainingEnd, restrict_tables
from skerry.inference.auxiliary_inputs import attach_model_inputs
from skerry.tasks import get_task_capabilities

DEFAULT_OWNER_NAME = "data"
"""The owner of rows that name none."""

# New data need not have the columns that only the training job's settings name.
_TRAINING_NOTE_PATTERN = re.compile(
    r", which (ignore|units|aggregate) names\.$|, so the file is an owner\.$"
)


class _InferenceJob(Job):
    typical_values: TypicalValues
    cutoff: TimeCutoff | None = None

    @property
    def time_cutoff(self) -> TimeCutoff | None:
        return self.cutoff

    @cached_property
    def expected_columns(self) -> Mapping[str, ExpectedColumn]:
        conventions = self.conventions or DataConventions()
        codes = conventions.missing_codes
        return {
            name: ExpectedColumn(
                column_type,
                self.typical_values.get(name, ()),
                conventions.units.get(name),
                None if codes is None else codes.get(name, ()),
                conventions.running_totals.get(name) if self.conventions else False,
            )
            for name, column_type in get_expected_column_types(self).items()
        }

    @property
    def expected_utc_offset(self) -> int | None:
        return self.conventions.utc_offset if self.conventions else None

    @property
    def expects_local_times(self) -> bool:
        return not (self.conventions and self.conventions.is_utc)


def get_expected_column_types(job: Job) -> dict[str, ColumnType]:
    """Return the type of each column that a resolved job's model takes."""
    reads_past_targets = get_task_capabilities(job).is_series or job.event
    numbers = [*(job.target if reads_past_targets else ()), *(job.inputs or ())]
    column_types: dict[str, ColumnType] = dict.fromkeys(numbers, "number")
    column_types.update(dict.fromkeys(job.directions, "direction"))
    column_types.update(dict.fromkeys(job.categories, "text"))
    return column_types


class InputReader:
    def __init__(
        self,
        job: Job,
        typical_values: TypicalValues,
        is_timed: bool,
        owners: Collection[str],
        site_attributes: AttributesByOwner | None = None,
    ) -> None:
        """`owners` are those whose files are recognized by name."""
        self._job = _InferenceJob.model_construct(**dict(job), typical_values=typical_values)
        self._is_timed, self._owners = is_timed, owners
        self._site_attributes = site_attributes or {}
        self._fills_input = get_task_capabilities(job).fills_input

    def read_tables_as_of(
        self, source: Any, as_of: AsOf, training_end: TrainingEnd
    ) -> dict[str, Table]:
        """As `read_tables`, but with only what was known at `as_of`, if that is given."""
        if as_of is None:
            return self.read_tables(source)
        cutoff, reader = parse_time_cutoff(as_of, self._job), copy(self)
        reader._job = self._job.model_copy(update={"cutoff": cutoff})
        tables = restrict_tables(reader.read_tables(source), self._job, cutoff)
        training_end.note_later_training(cutoff.model_time)
        return tables

    def read_tables(self, source: Any) -> dict[str, Table]:
        """Return each owner's rows in the model's units and clock, and warn of any reader notes."""
        sources = source if isinstance(source, InputSources) else InputSources(source)
        tables = self._parse_source(source := sources.observations)
        if len(tables) == 1 and not isinstance(source, Mapping):
            tables = {self._resolve_owner(owner, table): table for owner, table in tables.items()}
        tables = align_clocks(tables, self._job)
        return attach_model_inputs(
            tables, self._job, sources, self._site_attributes, [*self._owners]
        )

    def _resolve_owner(self, owner: str, table: Table) -> str:
        """Name the rows of one site after it, so that a file and a request body have one owner."""
        if owner in self._owners or self._job.owner or not self._job.conventions:
            return owner
        sites = table.frame[SITE_COLUMN]
        if (site := sites[0]) == owner or site in self._owners or sites.n_unique() > 1:
            return owner
        return site

    def _parse_source(self, source: Any) -> dict[str, Table]:
        job = self._job
        is_named = isinstance(source, Mapping) and len(source) == 1
        owner, rows = next(iter(source.items())) if is_named else (None, source)
        if isinstance(rows, SourceEntry):
            raw_tables = {title: replace(raw, options=job) for title, raw in rows.open().items()}
            source = replace(rows, open=lambda: raw_tables)
            source = {owner: source} if is_named else source
        # An imputer of several columns fills whichever of them are present.
        are_targets_optional = self._fills_input and len(job.target) > 1 and not job.standard
        are_targets_optional |= job.lookback == "0"
        targets = job.target if self._is_timed and not are_targets_optional else ()
        dataset = (
            data.read_dataset(source, job, targets=targets, known=self._owners)
            if self._is_timed
            else self._read_untimed_dataset(source)
        )
        for note in dataset.notes:
            if not _TRAINING_NOTE_PATTERN.search(note) and NO_EARLIER_ROWS_MESSAGE not in note:
                warn_user(note)
        return dataset.tables

    def _read_untimed_dataset(self, source: Any) -> Dataset[Table]:
        """Read `source`, adding POSITION_COLUMN if it has several files, sheets or frames."""
        reader = DatasetReader(self._job, (), False, self._owners).open_source(source)
        if len(reader.raw_tables) == 1:
            return reader.build_dataset()
        starts = [0]
        for raw_table in reader.raw_tables:
            raw_table.frame = raw_table.frame.with_columns(pl.col(ROW_COLUMN) + starts[-1])
            starts.append(int(raw_table.frame[ROW_COLUMN].to_numpy().max(initial=starts[-1])) + 1)
        dataset, tables = reader.build_dataset(), {}
        for owner, table in dataset.tables.items():
            positions = table.frame[ROW_COLUMN]
            offsets = np.take(starts, np.searchsorted(starts, positions.to_numpy(), "right") - 1)
            rows = positions - pl.Series(offsets, dtype=positions.dtype)
            frame = table.frame.with_columns(rows, positions.alias(POSITION_COLUMN))
            tables[owner] = replace(table, frame=frame)
        return replace(dataset, tables=tables)


def align_clocks(tables: dict[str, Table], job: Job) -> dict[str, Table]:
    """Return all owners' `tables` on one clock: the model's, if it recorded one."""
    aligned = {}
    for owner, table in tables.items():
        try:
            aligned[owner] = align_clock(table, job)
        except SkerryError as error:
            raise SkerryError(f"Cannot predict for {owner}: {error}") from None
    if job.conventions or len({table.utc for table in tables.values()}) == 1:
        return aligned
    return {owner: replace(table, utc=False) for owner, table in tables.items()}
