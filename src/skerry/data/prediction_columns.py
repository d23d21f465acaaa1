"""Recognizing the columns of a table of forecasts by their names."""

import re

KEY_COLUMNS = ("owner", "site", "origin", "time", "target")
_NUMBER_PATTERN = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"


def parse_quantile(column: str) -> float | None:
    """Return the level of a column such as q0.1, or None for any other column."""
    return float(match[1]) if (match := re.fullmatch(f"q{_NUMBER_PATTERN}", column)) else None


def parse_threshold(column: str) -> float | None:
    """Return the threshold of a column such as p_above_75, or None for any other column."""
    match = re.fullmatch(f"p_above_{_NUMBER_PATTERN}", column)
    return float(match[1]) if match else None
