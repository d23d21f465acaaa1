"""Parse unit strings such as 'hPa', 'µg/m³' and 'kJ m-2'."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple


class Unit(NamedTuple):
    quantity: str
    scale: float
    zero: float = 0.0


# The first spelling of each unit is its canonical name.
_SCALES_BY_QUANTITY: dict[str, dict[str, float]] = {
    "temperature": {"c degc celsius oc degcelsius": 1},
    "pressure": {"pa pascal pascals": 1, "hpa mb mbar millibar millibars": 100, "kpa": 1e3}
    | {"bar": 1e5, "inhg": 3386.389, "mmhg": 133.322387},
    "speed": {"m/s ms mps": 1, "cm/s": 0.01, "km/h kmh kph km/hr": 1 / 3.6, "mph": 0.44704}
    | {"kt kts kn knot knots": 1852 / 3600},
    "length": {"mm millimeters millimetres": 1e-3, "cm": 1e-2, "m meters metres": 1, "km": 1e3}
    | {"in inch inches": 0.0254, "ft feet": 0.3048, "mi": 1609.344},
    "concentration": {
        "ng/m3": 1e-3,
        "ug/m3 ugm3 microg/m3 microgramspercubicmeter micrograms/cubicmeter": 1,
        "mg/m3 mgm3 ug/l": 1e3,
        "g/m3 mg/l": 1e6,
        "kg/m3": 1e9,
    },
    "mixing ratio": {"ppb ppbv partsperbillion": 1, "pphm": 10, "ppm ppmv partspermillion": 1e3},
    "share": {"% pct percent %rh": 0.01, "fraction": 1},
    "power": {"w/m2": 1, "kw/m2": 1e3},
    "energy": {"j/m2": 1, "kj/m2": 1e3, "j/cm2": 1e4, "mj/m2": 1e6, "wh/m2": 3600, "kwh/m2": 3.6e6},
    "angle": {"deg degree degrees degt degtrue": 1, "rad": 57.29577951308232},
    "mass": {"g": 1e-3, "kg": 1, "tonne tonnes": 1e3, "lb": 0.45359237},
    "discharge": {"m3/s cumec cumecs": 1, "l/s": 1e-3, "ft3/s cfs": 0.028316846592},
}
_UNITS_BY_SPELLING = {
    spelling: Unit(quantity, scale)
    for quantity, scales in _SCALES_BY_QUANTITY.items()
    for spellings, scale in scales.items()
    for spelling in spellings.split()
}
_UNITS_BY_SPELLING |= dict.fromkeys(["k", "degk", "kelvin"], Unit("temperature", 1, -273.15))
_UNITS_BY_SPELLING |= dict.fromkeys(
    ["f", "degf", "fahrenheit", "degfahrenheit"], Unit("temperature", 5 / 9, -160 / 9)
)
_NAMES_BY_UNIT = {unit: name for name, unit in reversed(_UNITS_BY_SPELLING.items())}
_PLACEHOLDERS = {"", "-", "--", "na", "n/a", "none", "unknown", "unitless", "dimensionless"}

BRACKETS_PATTERN = re.compile(r"(?:(?<!\s)\s++)?[(\[]([^()\[\]]*)[)\]]")


def _normalize_unit_text(text: str) -> str:
    """Return `text` in lowercase ASCII, with CF's negative exponents as divisions."""
    text = (BRACKETS_PATTERN.sub("", text) or text).replace("º", "°")
    text = unicodedata.normalize("NFKC", text).casefold().replace("μ", "u").replace("\u2212", "-")
    text = re.sub(r"°|\bdegrees?[ _]?(?=\w)", "deg", text)
    text = re.sub(r"[\s^*_.·()\[\]]| lc$", "", text)
    return re.sub(r"(kg|mol|cm|[a-z])-(?:1|(\d))", r"/\1\2", text)


@lru_cache(1 << 12)
def parse_unit(text: str) -> Unit | None:
    """Parse a unit with an optional factor, such as '0.1 degC'. Return None if it is unknown."""
    factor, spelling = _split_factor(text)
    unit = _UNITS_BY_SPELLING.get(spelling)
    return unit and unit._replace(scale=unit.scale * factor)


def _split_factor(text: str) -> tuple[float, str]:
    factor = re.match(r"\s*\d*\.?\d+ ", text)
    spelling = _normalize_unit_text(text[factor.end() :] if factor else text)
    return float(factor[0]) if factor else 1, spelling


@lru_cache(1 << 12)
def get_canonical_unit_name(text: str) -> str | None:
    """Return one spelling for all ways to write the unit `text`, or None if it states no unit.

    Unknown units get one too, so that two of them can be compared.
    """
    if (unit := parse_unit(text)) in _NAMES_BY_UNIT:
        return _NAMES_BY_UNIT[unit]
    factor, spelling = _split_factor(text)
    if spelling in _PLACEHOLDERS:
        return None
    name = "fraction" if spelling in ("1", "0-1") else spelling
    return name if factor == 1 else f"{factor:g} {get_canonical_unit_name(name)}"


@lru_cache(1 << 14)
def split_unit_suffix(column: str) -> tuple[str, str | None]:
    """Split a name such as 'Temp (°C)' or 'pressure_hpa' into the rest and its known unit."""
    for match in (
        *BRACKETS_PATTERN.finditer(column),
        *re.finditer(r"[_ ](?!in$)([^_ ]+)$", column),
    ):
        is_height = re.search(r"(?<![\d.])\d+[ _]c?m[)\]]?$", column[: match.end()])
        if parse_unit(match[1]) and not is_height:
            return column[: match.start()] + column[match.end() :] or column, match[1]
    return column, None
