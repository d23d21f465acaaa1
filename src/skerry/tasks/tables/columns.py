"""The columns of tabular examples. They depend only on the job, so all owners have the same."""

from typing import Literal, NamedTuple

import polars as pl

from skerry.config import Job
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, Table
from skerry.datasets.calendar_cycles import CYCLE_PERIOD_SECONDS
from skerry.errors import SkerryError
from skerry.tasks.tables import labels

CALENDAR_SOURCE, DAYS_SINCE_EVENT_COLUMN = "calendar", "days since the last event"
LOOKBACK_AGGREGATIONS = ("mean", "min", "max", "last")
END_TIME_COLUMN = "__end__"
"""The time at which an example's target is known, in seconds like TIME_COLUMN."""

type InputType = Literal["number", "direction", "category"]


class InputColumn(NamedTuple):
    name: str
    source: str
    input_type: InputType
    """A direction is in degrees, as is the phase of a calendar cycle."""
    aggregation: str = ""
    """How `source` is aggregated over the lookback before an event, if it is."""
    cycle: str = ""
    """The calendar cycle whose phase it holds, if any."""


def get_input_columns(job: Job) -> list[InputColumn]:
    """Return the input columns of a resolved `job`, including event and calendar features."""
    columns = [InputColumn(name, name, _get_input_type(job, name)) for name in job.inputs or ()]
    if job.event:
        sources = [*columns, *(InputColumn(name, name, "number") for name in job.target)]
        columns += [
            InputColumn(f"{name}: {aggregation} before", name, input_type, aggregation)
            for name, _, input_type, *_ in sources
            for aggregation in (LOOKBACK_AGGREGATIONS if input_type == "number" else ["last"])
        ]
        columns.append(InputColumn(DAYS_SINCE_EVENT_COLUMN, DAYS_SINCE_EVENT_COLUMN, "number"))
    return columns + _get_calendar_columns(job)


def get_numeric_columns(job: Job) -> list[str]:
    """Return the names of the inputs and targets that have units."""
    inputs = [column.name for column in get_input_columns(job) if column.input_type == "number"]
    return inputs if has_label_target(job) else [*inputs, *job.target]


def has_label_target(job: Job) -> bool:
    return job.task == "classify" and job.threshold is None


def build_typed_frame(table: Table, job: Job) -> pl.DataFrame:
    """Return the site, row, time in seconds, inputs and targets; null where `table` lacks them.

    Inputs and targets are Float64, with categories as hashes, except for a target of labels.
    """
    frame = table.frame
    nulls = pl.repeat(None, frame.height, dtype=pl.Float64, eager=True)
    times = (
        frame[TIME_COLUMN].dt.epoch("s")
        if TIME_COLUMN in frame
        else nulls.cast(pl.Int64).alias(TIME_COLUMN)
    )
    columns = [frame[SITE_COLUMN], frame[ROW_COLUMN], times]
    for name in (*(job.inputs or ()), *job.target):
        column = frame[name] if name in table.column_types else nulls
        if name in job.categories:
            column = labels.hash_categories(column)
        elif name in job.target and has_label_target(job):
            column = labels.format_labels(column)
        elif column.dtype == pl.String and column.count():
            raise SkerryError(
                f"Column {name!r} holds text such as {column.drop_nulls()[0][:40]!r}, but the "
                "model needs numbers there."
            )
        else:
            column = column.cast(pl.Float64)
        columns.append(column.alias(name))
    return pl.DataFrame(columns)


def add_calendar_columns(frame: pl.DataFrame, job: Job) -> pl.DataFrame:
    return frame.with_columns(
        (pl.col(TIME_COLUMN) % period * 360 / period).alias(column.name)
        for column in _get_calendar_columns(job)
        if (period := CYCLE_PERIOD_SECONDS.get(column.cycle))
    )


def _get_calendar_columns(job: Job) -> list[InputColumn]:
    return [
        InputColumn(f"{cycle}: {CALENDAR_SOURCE}", CALENDAR_SOURCE, "direction", cycle=cycle)
        for cycle in job.calendar or ()
    ]


def _get_input_type(job: Job, name: str) -> InputType:
    if name in job.categories:
        return "category"
    return "direction" if name in job.directions else "number"
