"""Examples from event logs: inputs aggregated before each event, and the target after it."""

from collections.abc import Callable

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.problem import parse_duration
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN
from skerry.datasets.calendar_cycles import CYCLE_PERIOD_SECONDS
from skerry.errors import SkerryError
from skerry.tasks.tables.columns import (
    DAYS_SINCE_EVENT_COLUMN,
    END_TIME_COLUMN,
    get_input_columns,
)

_EVENT_COLUMN, _SELECTED_COLUMN = "__event__", "__selected__"
_SECONDS_PER_DAY = 86_400
_AGGREGATION_FUNCTIONS: dict[str, Callable[[np.ndarray], float]] = {
    "mean": np.mean,
    "sum": np.sum,
    "min": np.min,
    "max": np.max,
    "last": lambda values: values[-1],
}


def parse_duration_seconds(duration: str | None, setting: str) -> int:
    try:
        months, seconds = parse_duration(duration or "")
    except ValueError:
        raise SkerryError(f"With --event, give --{setting} as a duration, such as 14d.") from None
    return seconds + months * CYCLE_PERIOD_SECONDS["season"] // 12


def build_event_examples(
    log: pl.DataFrame, is_event: pl.Series, is_selected: pl.Series, job: Job
) -> pl.DataFrame:
    """Return an example for each row of `log` that both masks flag. Windows stay within a site."""
    log = log.with_columns(is_event.alias(_EVENT_COLUMN), is_selected.alias(_SELECTED_COLUMN))
    log = log.drop_nulls(TIME_COLUMN)
    # A measurement in the event's own row may have been taken after the event. A column that has
    # values only in event rows, such as a dose, describes the event.
    other_rows = log.filter(~pl.col(_EVENT_COLUMN))
    measured_columns = {
        name for name in job.inputs or () if name not in job.categories and other_rows[name].count()
    }
    site_logs = log.sort(SITE_COLUMN, TIME_COLUMN, ROW_COLUMN).partition_by(SITE_COLUMN) or [log]
    return pl.concat([_build_site_examples(rows, measured_columns, job) for rows in site_logs])


def _build_site_examples(log: pl.DataFrame, measured_columns: set[str], job: Job) -> pl.DataFrame:
    lookback = parse_duration_seconds(job.lookback, "lookback")
    horizon = parse_duration_seconds(job.horizon, "horizon")
    times, events = log[TIME_COLUMN].to_numpy(), log.filter(_EVENT_COLUMN, _SELECTED_COLUMN)
    starts, all_event_times = events[TIME_COLUMN].to_numpy(), times[log[_EVENT_COLUMN].to_numpy()]
    ends = starts + horizon
    previous_event_times = np.append(np.nan, all_event_times)[all_event_times.searchsorted(starts)]
    columns = {
        END_TIME_COLUMN: ends,
        DAYS_SINCE_EVENT_COLUMN: (starts - previous_event_times) / _SECONDS_PER_DAY,
    }

    def get_observations(name: str) -> tuple[np.ndarray, np.ndarray]:
        values = log[name].to_numpy()
        return times[~np.isnan(values)], values[~np.isnan(values)]

    for column in get_input_columns(job):
        if column.aggregation:
            observed_times, values = get_observations(column.source)
            windows = observed_times.searchsorted([starts - lookback, starts])
            columns[column.name] = _aggregate_windows(values, windows, column.aggregation)
        elif column.source in measured_columns:
            columns[column.name] = np.full(len(starts), np.nan)
    # A sum over part of the horizon is biased low, so it needs more coverage.
    default_coverage = 0.8 if job.outcome == "sum" else 0.5
    min_coverage = default_coverage if job.coverage is None else job.coverage
    for name in job.target:
        observed_times, values = get_observations(name)
        distinct_times = np.unique(observed_times)
        intervals = np.diff(distinct_times)
        step = np.median(intervals) if len(intervals) else np.inf
        step_counts = np.diff(distinct_times.searchsorted([starts, ends], "right"), axis=0)[0]
        is_covered = (step_counts >= min_coverage * (horizon // step)) & (ends < times[-1:] + step)
        windows = observed_times.searchsorted([starts, ends], "right")
        outcomes = _aggregate_windows(values, windows, job.outcome)
        columns[name] = np.where(is_covered, outcomes, np.nan)
    return events.drop(_EVENT_COLUMN, _SELECTED_COLUMN).with_columns(
        pl.Series(name, values, nan_to_null=True) for name, values in columns.items()
    )


def _aggregate_windows(values: np.ndarray, windows: np.ndarray, aggregation: str) -> np.ndarray:
    """Aggregate `values[start:stop]` for each column of `windows`. An empty window gives NaN."""
    aggregate = _AGGREGATION_FUNCTIONS[aggregation]
    results = [
        aggregate(values[start:stop]) if stop > start else np.nan for start, stop in windows.T
    ]
    return np.array(results, float)
