"""Spelling a unit for UDUNITS, which CF requires, and for display."""

from skerry.data.unit_parser import get_canonical_unit_name, parse_unit

# Canonical names are in lowercase, which UDUNITS may read as another unit: "c" is a speed.
_UDUNITS_BY_NAME = {
    **{name.lower(): name for name in ("K", "Pa", "hPa", "kPa", "inHg", "mmHg", "W/m2", "kW/m2")},
    **{name.lower(): name for name in ("J/m2", "kJ/m2", "J/cm2", "MJ/m2")},
    "c": "degC",
    "f": "degF",
    "wh/m2": "W h/m2",
    "kwh/m2": "kW h/m2",
    "mph": "mi/h",
    "kt": "knot",
    "pphm": "1e-8",
    "fraction": "1",
    "deg": "degree",
}
_DISPLAY_NAMES = {"c": "°C", "f": "°F", "deg": "°", "ug/m3": "µg/m3"} | {
    name: name for name in ("mph", "kt", "pphm", "fraction")
}


def format_udunits(text: str) -> str | None:
    """Return the UDUNITS spelling of the unit `text`, or None if the unit is not known."""
    if not parse_unit(text):
        return None
    *factor, name = (get_canonical_unit_name(text) or "").split(" ", 1)
    return " ".join([*factor, _UDUNITS_BY_NAME.get(name, name)])


def format_display_unit(text: str) -> str:
    """Return the conventional spelling of the unit `text`, or `text` if it is not known."""
    if not (udunits := format_udunits(text)):
        return text
    name = _DISPLAY_NAMES.get(get_canonical_unit_name(text) or "", udunits)
    return name.replace("m2", "m²").replace("m3", "m³").replace("ft3", "ft³")
