"""Convert values between units, including a pollutant's mixing ratio and concentration."""

import numpy as np
import polars as pl

from skerry.data import names
from skerry.data.unit_parser import get_canonical_unit_name, parse_unit, split_unit_suffix
from skerry.errors import SkerryError, format_list

_GRAMS_PER_MOLE = {"O3": 48.0, "NO2": 46.0055, "SO2": 64.066, "CO": 28.01, "NH3": 17.031}
_LITERS_PER_MOLE = 24.465  # at 25 °C and 1013.25 hPa, the reference state of all three standards

_POLLUTANT_PATTERNS = {
    # First, as in 'Lead PM10'. Alone, lead is as likely to be a forecast's.
    "Pb": r"pb|^((daily|mean|total) )*lead(?= (conc\w*|pm ?\d+|tsp|in|mean|avg|ug\w*|24 ?h\w*)|$)",
    "PM2.5": r"(pm|mp) ?2 ?5|pm2p5|fine particulate\w*",
    "PM10": r"(pm|mp) ?10",
    "O3": r"o3|ozon[eo]?|ozonio",
    "NO2": r"no2|nitrogen dioxide|stickstoffdioxid",
    "SO2": r"so2|sul(ph|f)ur dioxide|schwefeldioxid",
    "CO": r"co(?! (2|loc\w*|ord\w*))|carbon monoxide|kohlenmonoxid",
    "NH3": r"nh3|ammonia",
}
_NON_CONCENTRATION_PATTERN = (
    r"i?aqi|(sub)?index|flag|status|units?|volatile|oxides|nox|count|qc|id|code|time|ratio|std|sd"
    r"|stdev|uncertainty|error|coverage|capture"
)


def detect_pollutant(column: str) -> str | None:
    """Return the pollutant whose concentration the name `column` refers to, or None."""
    if names.contains_pattern(column, f"(?<!mixing )(?:{_NON_CONCENTRATION_PATTERN})"):
        return None
    patterns = _POLLUTANT_PATTERNS.items()
    return next((name for name, text in patterns if names.contains_pattern(column, text)), None)


def create_mixed_units_error(column: str, sources_by_unit: dict[str, str]) -> SkerryError:
    """Return the error for a `column` whose unit differs between files or owners."""
    known_units = list(filter(parse_unit, sources_by_unit))
    unit = next(iter(known_units or sources_by_unit))
    advice = (
        f"Choose one with --units '{column}={unit}'."
        if len(known_units) == len(sources_by_unit)
        else "Skerry does not know them all. Convert the files or, if they are one unit, give "
        f"--file-units '{column}={unit}'."
    )
    descriptions = format_list(f"{unit} in {source}" for unit, source in sources_by_unit.items())
    return SkerryError(f"{column} is in different units: {descriptions}. {advice}")


def extract_unit_from_name(column: str) -> str | None:
    return split_unit_suffix(column)[1]


def convert_units(values: pl.Expr, column: str, source_unit: str, target_unit: str) -> pl.Expr:
    """Convert `values` from `source_unit` to `target_unit`.

    The name `column` selects the molar mass for conversions between mixing ratio and concentration.
    """
    if get_canonical_unit_name(source_unit) == get_canonical_unit_name(target_unit):
        return values
    source, target = parse_unit(source_unit), parse_unit(target_unit)
    if source is None or target is None:
        raise SkerryError(
            f"The unit {target_unit if source else source_unit!r} of {column!r} is not known. "
            "Write it as degC, K, hPa, mm, m/s, ug/m3, ppb or the like, with a factor if need be: "
            "'0.1 mm'."
        )
    scale, quantities = source.scale, {source.quantity, target.quantity}
    if len(quantities) > 1:
        molar_mass = _GRAMS_PER_MOLE.get(detect_pollutant(column) or "")
        if not molar_mass or quantities != {"mixing ratio", "concentration"}:
            raise SkerryError(f"Cannot convert {column!r} from {source_unit} to {target_unit}.")
        scale *= (molar_mass / _LITERS_PER_MOLE) ** (1 if source.quantity == "mixing ratio" else -1)
    return (values * scale + (source.zero - target.zero)) / target.scale


def convert_array_units(
    values: np.ndarray, column: str, source_unit: str | None, target_unit: str | None
) -> np.ndarray:
    """Convert `values` as `convert_units` does. They are unchanged if either unit is None."""
    if not source_unit or not target_unit or source_unit == target_unit:
        return values
    converted = convert_units(pl.col("x"), column, source_unit, target_unit)
    zero, one = pl.DataFrame({"x": [0.0, 1.0]}).select(converted).to_series()
    return np.asarray(values * np.float64(one - zero) + zero)
