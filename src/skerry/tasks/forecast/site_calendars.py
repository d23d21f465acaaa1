"""Restricting a forecast job, and each site's forecast, to the days on which there are values."""

from collections.abc import Mapping
from copy import replace

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data import calendars
from skerry.data.calendars import DayCalendar
from skerry.data.resampling import DAILY, Frequency
from skerry.data.table import TIME_COLUMN, Table, TableSchema, format_count
from skerry.errors import warn_user
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.panel import ForecastPanel


def resolve_calendar(job: Job, schemas: Mapping[str, TableSchema]) -> DayCalendar | None:
    """Return the calendar in `job.every` or else, if there is one, that of the owners' targets."""
    frequency = Frequency.parse(job.every) if job.every else DAILY
    if frequency.calendar or frequency.seconds > DAILY.seconds:
        return frequency.calendar
    if job.standard and frequency != DAILY:  # An hourly AQI has a row for every hour.
        return None
    descriptions = {
        schema.calendars.get(target)
        for schema in schemas.values()
        for target in job.target
        if target in schema.column_types and schema.frequency
    }
    if None in descriptions:
        return None
    return calendars.merge_calendars([DayCalendar.parse(text) for text in descriptions if text])


def cap_frequency_at_daily(schema: TableSchema) -> TableSchema:
    """Return `schema` as daily if it is coarser, since a calendar accounts for the gaps."""
    is_coarser = Frequency.parse(schema.frequency or "1d").seconds > DAILY.seconds
    return replace(schema, frequency=str(DAILY)) if is_coarser else schema


def note_off_calendar_rows(table: Table, spec: FeatureSpec) -> None:
    """Warn if `table` has target values on days that the model's calendar lacks."""
    if not (calendar := spec.frequency.calendar):
        return
    targets = [pl.col(name).is_not_null() for name in spec.job.target if name in table.frame]
    times = table.frame.filter(pl.any_horizontal(False, *targets))[TIME_COLUMN].to_numpy()
    if count := int((~calendar.contains_days(calendars.to_day_numbers(times))).sum()):
        warn_user(
            f"The model's step is {spec.frequency}. Left out {format_count(count, 'row')} on "
            "other days."
        )


def drop_unobserved_days(forecasts: pl.DataFrame, panel: ForecastPanel) -> pl.DataFrame:
    """Drop the forecasts for weekdays on which a site has no values, although others have.

    A site and target that would have no row left keep one, with no time or prediction.
    """
    spec = panel.spec
    if not spec.job.conventions or spec.frequency.base != DAILY:
        return forecasts
    history = np.timedelta64(spec.required_history)
    for site in panel.sites:
        for index, target in enumerate(spec.job.target):
            steps = np.flatnonzero(~np.isnan(site.values[:, index]))
            times = site.to_timestamps(site.first + steps)
            if not len(times):
                continue
            recent_days = calendars.to_day_numbers(times[times >= times[-1] - history])
            calendar = calendars.detect_calendar(recent_days)
            if calendar and calendar != spec.frequency.calendar:
                forecasts = _filter_series(forecasts, site.site, target, calendar)
    return forecasts


def _filter_series(
    forecasts: pl.DataFrame, site: str, target: str, calendar: DayCalendar
) -> pl.DataFrame:
    rows = np.flatnonzero((forecasts["site"] == site) & (forecasts["target"] == target))
    days = calendars.to_day_numbers(forecasts["time"].gather(rows).to_numpy())
    dropped, row = rows[~calendar.contains_days(days)], pl.int_range(pl.len())
    if not len(dropped):
        return forecasts
    warn_user(
        f"{target} at {site} has values only on {calendar}, so its forecasts for "
        "other days are left out."
    )
    if len(dropped) == len(rows):
        values = pl.exclude("site", "origin", "target")
        forecasts = forecasts.with_columns(pl.when(row != int(rows[0])).then(values).name.keep())
        dropped = dropped[1:]
    return forecasts.filter(~row.is_in(dropped.tolist()))
