"""Calendars of the weekdays, or the days of the month, on which a series has values.

A day is an integer count from `EPOCH`. An index counts only the calendar's days.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import lgamma, log

import numpy as np
import polars as pl

from skerry.config import calendars
from skerry.config.calendars import LAST_DAY, LAST_DAY_NAME, WEEKDAY_NAMES

EPOCH = np.datetime64("1900-01-01")  # a Monday, so that weeks start on Mondays
UNDETERMINED = ""
"""The calendar of a column that has too few values to show one."""

_MIN_SPAN_DAYS, _MIN_MONTHLY_SPAN_DAYS, _MIN_CONCLUSIVE_DAY_COUNT = 18, 70, 25
_MIN_RELATIVE_COUNT, _MIN_COVERAGE, _MIN_MATCHING_FRACTION = 0.25, 0.7, 0.98
_MAX_P_VALUE = 1e-3
_BUSINESS_DAY_COUNT, _DAYS_PER_MONTH, _SECONDS_PER_DAY = 5, 30.436875, 86_400


@dataclass(frozen=True)
class DayCalendar:
    days: tuple[int, ...]
    """Sorted weekdays from 0, or days of the month from 1, which are clipped to its length."""
    is_monthly: bool = False

    @classmethod
    def parse(cls, text: str, step: str = "1d") -> DayCalendar:
        return cls(*calendars.parse_calendar_days(step, text))

    def __str__(self) -> str:
        if self.is_monthly:
            return "+".join(LAST_DAY_NAME if day == LAST_DAY else str(day) for day in self.days)
        names = [WEEKDAY_NAMES[day] for day in self.days]
        is_range = 2 < len(names) == self.days[-1] - self.days[0] + 1
        return f"{names[0]}-{names[-1]}" if is_range else "+".join(names)

    def to_indices(self, days: np.ndarray) -> np.ndarray:
        """Return the index of the calendar's last day on or before each of `days`."""
        if self.is_monthly:
            periods, day_numbers, is_month_end = _split_months(days)
            offsets = np.where(is_month_end, LAST_DAY, day_numbers)
        else:
            periods, offsets = np.divmod(days, 7)
        return periods * len(self.days) + np.searchsorted(self.days, offsets, "right") - 1

    def to_days(self, indices: np.ndarray) -> np.ndarray:
        periods, ordinals = np.divmod(indices, len(self.days))
        offsets = np.array(self.days)[ordinals]
        if not self.is_monthly:
            return 7 * periods + offsets
        starts, stops = _get_month_starts(periods), _get_month_starts(periods + 1)
        return np.minimum(starts + offsets, stops) - 1

    def contains_days(self, days: np.ndarray) -> np.ndarray:
        return self.to_days(self.to_indices(days)) == days

    def to_ticks(self, base_ticks: np.ndarray, step_seconds: int) -> np.ndarray:
        """Convert step counts over all days to counts over the calendar's days, rounding down."""
        steps_per_day = _SECONDS_PER_DAY // step_seconds
        days, steps = np.divmod(base_ticks, steps_per_day)
        steps = np.where(self.contains_days(days), steps, steps_per_day - 1)
        return self.to_indices(days) * steps_per_day + steps

    def to_base_ticks(self, ticks: np.ndarray, step_seconds: int) -> np.ndarray:
        steps_per_day = _SECONDS_PER_DAY // step_seconds
        indices, steps = np.divmod(np.asarray(ticks, np.int64), steps_per_day)
        return self.to_days(indices) * steps_per_day + steps

    def count_steps(self, base_count: int, step_seconds: int) -> int:
        """Convert a duration of `base_count` steps over all days to the calendar's steps.

        That is the most that the duration can hold or, as months vary in length, the mean.
        """
        if self.is_monthly:
            return max(1, round(base_count * len(self.days) / _DAYS_PER_MONTH))
        origins = np.arange(7) * (_SECONDS_PER_DAY // step_seconds) - 1
        first, last = (self.to_ticks(t, step_seconds) for t in (origins, origins + base_count))
        return int((last - first).max())


def to_day_numbers(times: np.ndarray) -> np.ndarray:
    return (times.astype("datetime64[D]") - EPOCH).astype(np.int64)


def detect_calendar(days: np.ndarray) -> DayCalendar | None:
    """Return the calendar that the sorted, distinct `days` follow, or None."""
    span = days[-1] - days[0] + 1 if len(days) else 0
    if span < _MIN_SPAN_DAYS or span == len(days):
        return None
    candidates = [DayCalendar(tuple(_select_frequent_values(days % 7)))]
    if span >= _MIN_MONTHLY_SPAN_DAYS:
        _, day_numbers, is_month_end = _split_months(days)
        for numbers in (day_numbers, np.where(is_month_end, LAST_DAY, day_numbers)):
            if calendars.are_valid_month_days(frequent := _select_frequent_values(numbers)):
                candidates.append(DayCalendar(tuple(frequent), is_monthly=True))
    return next((calendar for calendar in candidates if _fits_days(calendar, days)), None)


def detect_column_calendars(
    times: pl.Series, columns: Iterable[pl.Series], step_days: float
) -> dict[str, str]:
    """Return the calendar of each of `columns` that has values only on some days.

    `step_days` is the modal interval between one site's rows.
    """
    all_days, row_indices = np.unique(to_day_numbers(times.to_numpy()), return_inverse=True)
    masks = {
        column.name: np.bincount(row_indices, column.is_not_null().to_numpy(), len(all_days)) > 0
        for column in columns
    }
    observed_day_count = np.any([*masks.values()], 0).sum()
    detected = {}
    for name, mask in masks.items():
        days = all_days[mask]
        if calendar := detect_calendar(days):
            # Weekly sites that differ in their weekday are not one site with several weekdays.
            period_days = calendars.SHORTEST_MONTH_DAYS if calendar.is_monthly else 7
            # A sparse column's calendar would discard most of the other columns' values.
            is_dense = not calendar.is_monthly and len(calendar.days) >= _BUSINESS_DAY_COUNT
            keeps_inputs = is_dense or len(days) > observed_day_count / 2
            if len(calendar.days) > 1 and step_days < period_days and keeps_inputs:
                detected[name] = str(calendar)
        elif len(days) < _MIN_CONCLUSIVE_DAY_COUNT and len(set(days % 7)) < 7:
            detected[name] = UNDETERMINED
    return detected


def merge_calendars(members: list[DayCalendar]) -> DayCalendar | None:
    """Return the calendar with the days of all `members`, or None if there is no such calendar."""
    if len({member.is_monthly for member in members}) != 1:
        return None
    days, is_monthly = sorted({day for m in members for day in m.days}), members[0].is_monthly
    is_valid = calendars.are_valid_month_days(days) if is_monthly else len(days) < 7
    return DayCalendar(tuple(days), is_monthly) if is_valid else None


def _fits_days(calendar: DayCalendar, days: np.ndarray) -> bool:
    """Return whether `days` fill `calendar`, and would be unlikely to do so by chance."""
    matching = days[calendar.contains_days(days)]
    if len(matching) < _MIN_MATCHING_FRACTION * len(days):
        return False
    indices = calendar.to_indices(matching)
    period_count = len(np.unique(indices // len(calendar.days)))
    if period_count < 3 or len(matching) < _MIN_COVERAGE * period_count * len(calendar.days):
        return False
    # The hypergeometric probability that days drawn from the span are all in the calendar.
    in_calendar, in_span = (
        lgamma(count + 1) - lgamma(count - len(matching) + 1)
        for count in (np.ptp(indices) + 1, np.ptp(matching) + 1)
    )
    return in_calendar - in_span < log(_MAX_P_VALUE)


def _select_frequent_values(values: np.ndarray) -> list[int]:
    counts = np.bincount(values)
    return np.flatnonzero(counts >= _MIN_RELATIVE_COUNT * counts.max()).tolist()


def _get_month_starts(months: np.ndarray) -> np.ndarray:
    return to_day_numbers(np.asarray(months).astype("datetime64[M]"))


def _split_months(days: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each day's month, its day of the month from 1, and whether it ends the month."""
    dates = EPOCH + np.asarray(days).astype("timedelta64[D]")
    months = dates.astype("datetime64[M]").astype(np.int64)
    return months, days - _get_month_starts(months) + 1, days + 1 == _get_month_starts(months + 1)
