"""Recognizing by name the quantities whose bounds the training values alone do not show."""

from skerry.data import names, units

_TEMPERATURE_PATTERN = (
    r"\w*temp(eratur\w*)?|^t( \w+)?$|t2m?|t(a|air|avg|d|g|max|mean|min|mk|n|x)|sst|dew(p|point)?"
)
_PERCENTAGE_PATTERN = r"\w*humid\w*|hum|rh|relh|umidade|\w*feuchte\w*|cloud cover"
_NONNEGATIVE_PATTERN = (
    r"aqi|conc|concentration|rain\w*|precip\w*|prcp|wind speed|radiation|deaths?|mortality|count"
    f"|{_PERCENTAGE_PATTERN}"
)


def is_temperature(column: str) -> bool:
    if unit := units.parse_unit(units.extract_unit_from_name(column) or ""):
        return unit.quantity == "temperature"
    has_name = names.contains_pattern(column, _TEMPERATURE_PATTERN)
    return has_name and not is_nonnegative_quantity(column)


def is_percentage(column: str) -> bool:
    return names.contains_pattern(column, _PERCENTAGE_PATTERN)


def is_nonnegative_quantity(column: str) -> bool:
    is_pollutant = units.detect_pollutant(column) is not None
    return is_pollutant or names.contains_pattern(column, _NONNEGATIVE_PATTERN)
