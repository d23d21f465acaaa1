"""Read each row's UTC offset from a column of time zones, such as USGS's tz_cd."""

import re

import polars as pl

from skerry.data import names
from skerry.data.dates import TIMEZONE_OFFSET_HOURS
from skerry.data.table import RawTable
from skerry.errors import SkerryError, format_list

_ZONE_COLUMN_PATTERN = r"(.* )?(tz|time ?zone|zeitzone|(utc|gmt) offset)( cd| code)?"
_OFFSET_HOURS: dict[str, float] = {**TIMEZONE_OFFSET_HOURS, "cst": -6, "cdt": -5, "west": 1}
_OFFSET_HOURS |= {"akst": -9, "akdt": -8, "hst": -10, "aest": 10, "aedt": 11, "acst": 9.5}
_OFFSET_HOURS |= {"acdt": 10.5, "awst": 8, "nzst": 12, "nzdt": 13}


def parse_utc_offset(text: str) -> int | None:
    """Return the seconds of the first offset such as +1 or -03:30 in `text`, or None."""
    match = re.search(r"(?i)(?:^(?=.\d\d:?\d\d$)|utc|gmt) ?([-+])(\d\d?)(?::?(\d\d))?", text)
    return int(match[1] + "60") * (int(match[2]) * 60 + int(match[3] or 0)) if match else None


def find_zone_column(columns: list[str]) -> str | None:
    return next((x for x in columns if names.matches_pattern(x, _ZONE_COLUMN_PATTERN)), None)


def read_zone_offsets(raw_table: RawTable, name: str) -> pl.Series | None:
    """Return the offsets in seconds that column `name` states, or None if it states none.

    A name such as Europe/Oslo states none: it describes the site, whose times may be in UTC.
    """
    column = raw_table.frame[name].cast(pl.String).str.strip_chars().str.to_lowercase()
    zones = sorted(filter(None, column.unique()))
    offsets = {
        zone: int(3600 * _OFFSET_HOURS[zone]) if zone in _OFFSET_HOURS else parse_utc_offset(zone)
        for zone in zones
    }
    # CST is also China's, but not in the code columns of US agencies.
    if not zones or (zones == ["cst"] and not names.contains_pattern(name, "cd|code")):
        return None
    if None not in offsets.values():
        return column.replace_strict(offsets, default=None, return_dtype=pl.Int64)
    if zones[1:] and all(map(str.isalpha, zones)) and not raw_table.options.timezone:
        raise SkerryError(
            f"{name} changes between time zones that are not all known "
            f"({format_list(map(str.upper, zones))}). Name the zone with --timezone, or keep the "
            f"times as they are with --ignore '{name}'."
        )
    return None
