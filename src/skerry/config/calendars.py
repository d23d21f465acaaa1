"""The syntax of a step that applies only on some days, such as `1d on mon-fri`."""

import re

from skerry.config.problem import parse_duration

CALENDAR_SEPARATOR = " on "
WEEKDAY_NAMES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
LAST_DAY, LAST_DAY_NAME = 31, "last"
SHORTEST_MONTH_DAYS, MAX_DAYS_PER_MONTH = 28, 6
_SECONDS_PER_DAY = 86_400
_WEEKDAY_RANGE_PATTERN = re.compile("({0})(?:-({0}))?".format("|".join(WEEKDAY_NAMES)))


def parse_calendar_days(step: str, text: str) -> tuple[tuple[int, ...], bool]:
    """Return the days in `text`, and whether they are days of the month. Monday is 0."""
    _, seconds = parse_duration(step)
    parts = text.strip().lower().split("+")
    matches = [match for part in parts if (match := _WEEKDAY_RANGE_PATTERN.fullmatch(part))]
    if len(matches) == len(parts) and seconds and _SECONDS_PER_DAY % seconds == 0:
        ranges = [[WEEKDAY_NAMES.index(name) for name in m.groups(m[1])] for m in matches]
        weekdays = {(low + i) % 7 for low, high in ranges for i in range((high - low) % 7 + 1)}
        if len(weekdays) > 1:
            return tuple(sorted(weekdays)), False
    elif seconds == _SECONDS_PER_DAY and all(re.fullmatch(r"[1-9]\d?|last", p) for p in parts):
        days = sorted({LAST_DAY if part == LAST_DAY_NAME else int(part) for part in parts})
        if are_valid_month_days(days):
            return tuple(days), True
    raise ValueError(
        "write a step of at most 1d on two or more weekdays, as in '1h on mon-fri' or "
        f"'1d on mon+thu', or 1d on 2 to {MAX_DAYS_PER_MONTH} days of the month, as in "
        "'1d on 10+20+last'"
    )


def are_valid_month_days(days: list[int]) -> bool:
    """Return whether the sorted `days` are distinct dates in every month, including February."""
    return (
        2 <= len(days) <= MAX_DAYS_PER_MONTH
        and days[-2] < SHORTEST_MONTH_DAYS
        and days[-1] <= LAST_DAY
    )
