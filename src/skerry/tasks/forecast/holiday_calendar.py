"""Public holidays and working days, from the `holidays` library."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from skerry.errors import SkerryError, format_list

if TYPE_CHECKING:
    from holidays import HolidayBase


def create_calendar(code: str, year: int | None = None) -> HolidayBase:
    """Return the calendar of an ISO 3166 `code`. Raise SkerryError for an unknown one."""
    import holidays

    country, _, subdivision = code.partition("-")
    try:
        calendar = holidays.country_holidays(country, years=year)
    except NotImplementedError, TypeError:
        raise SkerryError(
            f"--holidays {code} names no known country. Give an ISO 3166 code, such as CN or DE-BY."
        ) from None
    if not subdivision:
        return calendar
    if subdivision not in calendar.subdivisions:
        choices = [country, *(f"{country}-{name}" for name in calendar.subdivisions)]
        raise SkerryError(
            f"--holidays {code} names no known subdivision. Choose from {format_list(choices, 60)}."
        )
    return holidays.country_holidays(country, subdivision, years=year)


def compute_day_fractions(code: str, days: np.ndarray, span: np.timedelta64) -> np.ndarray:
    """Return the fractions of holidays and of days off in the `span` from each of `days`.

    Both are in days. The result has the shape of `days` after an axis of length 2.
    """
    first_year, last_year = np.array([days.min(), days.max() + span], "M8[Y]")
    years = np.arange(first_year, last_year + np.timedelta64(1, "Y"))
    flags = np.hstack([_compute_year_flags(code, int(year)) for year in years.view(int) + 1970])
    totals = np.pad(flags.cumsum(1, np.float32), [(0, 0), (1, 0)])
    starts, day_count = (days - first_year).astype(int), int(span.astype(int))
    return (totals[:, starts + day_count] - totals[:, starts]) / day_count


@cache
def _compute_year_flags(code: str, year: int) -> np.ndarray:
    """Return, by day, whether it is a holiday and whether it is a day off."""
    calendar = create_calendar(code, year)
    days = np.arange(f"{year:04}", f"{year + 1:04}", dtype="M8[D]").tolist()
    return np.array([(day in calendar, not calendar.is_working_day(day)) for day in days]).T
