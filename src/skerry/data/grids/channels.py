"""Channels (a variable at a level) and the aliases of their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from skerry.config.settings import split_comma_separated
from skerry.data.names import is_precipitation_name
from skerry.data.unit_parser import get_canonical_unit_name
from skerry.errors import UnknownColumnError, format_list, format_suggestion

# The short name in ERA5's NetCDF, then the long names of the CDS and WeatherBench 2, and GRIB's.
_VARIABLE_ALIASES = """
t2m 2m_temperature 2t var_2t
d2m 2m_dewpoint_temperature 2d var_2d
u10 10m_u_component_of_wind 10u var_10u
v10 10m_v_component_of_wind 10v var_10v
u100 100m_u_component_of_wind 100u var_100u
v100 100m_v_component_of_wind 100v var_100v
si10 10m_wind_speed 10si
msl mean_sea_level_pressure
sp surface_pressure
sst sea_surface_temperature
skt skin_temperature
siconc sea_ice_cover ci
sd snow_depth
tp total_precipitation
tcc total_cloud_cover
tcw total_column_water
tcwv total_column_water_vapour
tisr toa_incident_solar_radiation
blh boundary_layer_height
z geopotential
t temperature
u u_component_of_wind
v v_component_of_wind
w vertical_velocity
q specific_humidity
r relative_humidity
vo vorticity
d divergence
pv potential_vorticity
lsm land_sea_mask
slt soil_type
"""
_SHORT_NAMES_BY_ALIAS = {
    name: row.split()[0] for row in _VARIABLE_ALIASES.strip().split("\n") for name in row.split()
}
_STATISTICS_BY_PREFIX = {"ins": "instant", "poi": "instant", "max": "max", "min": "min"}
_STATISTICS_BY_PREFIX |= {"avg": "mean", "mea": "mean"}
_STATISTICS_BY_PREFIX |= {"acc": "accumulation", "sum": "accumulation"}
# Older files of the CDS state no statistic.
_ERA5_ACCUMULATION_PATTERN = r"tp|cp|lsp|sf|e|pev|s{0,2}ro|ssrd?|strd?|t[st]r|tisr|s[sl]hf"


class Channel(NamedTuple):
    """One variable at one level."""

    name: str
    """Such as msl or z500, whatever the files call it. A target keeps the job's spelling."""
    variable: str
    level: float | None = None
    """In hPa, if it is a pressure."""
    units: str = ""
    aggregation: str = "last"
    """How it is resampled: as in --aggregate, or `accumulation` for either sum or increase."""

    @classmethod
    def from_variable(
        cls, variable: str, level: float | None, units: str, aggregation: str = "last"
    ) -> Channel:
        variable = name = get_short_name(variable)
        if level is not None:
            # The wind at 10 hPa is not the wind at 10 m.
            is_ambiguous = (
                f"{variable}{level:g}" in _SHORT_NAMES_BY_ALIAS or variable[-1:].isdigit()
            )
            name = f"{variable}{'_' * is_ambiguous}{level:g}"
        return cls(name, variable, level, units, aggregation)

    @property
    def key(self) -> tuple[str, float | None]:
        return self.variable, self.level


def get_short_name(variable: str) -> str:
    return _SHORT_NAMES_BY_ALIAS.get(variable.lower(), variable)


def read_statistic(attrs: Mapping[str, Any]) -> str:
    """Return the statistic over time that GRIB or CF `attrs` state, or ''."""
    method = re.search(r"time: (\w+)", str(attrs.get("cell_methods")))
    statistic = str(attrs.get("GRIB_stepType") or (method and method[1]))
    return _STATISTICS_BY_PREFIX.get(statistic[:3], "")


def infer_aggregation(variable: str, attrs: Mapping[str, Any]) -> str:
    if (statistic := read_statistic(attrs)) not in ("", "instant"):
        return statistic
    units = get_canonical_unit_name(str(attrs.get("units", "")))
    is_amount = units in ("m", "mm", "kg/m2", "j/m2", "mofwaterequivalent", None)
    # A name such as total_precipitation_24hr may be a moving sum.
    is_rain = is_precipitation_name(variable) and not re.search(
        r"(?i)24_?h|water|rate|type", variable
    )
    is_total = is_rain or re.fullmatch(_ERA5_ACCUMULATION_PATTERN, get_short_name(variable))
    return "accumulation" if is_amount and is_total else "last"


def are_units_equivalent(first: str, second: str) -> bool:
    """Return whether two units differ only in spelling. An empty unit matches any."""
    return len({get_canonical_unit_name(first), get_canonical_unit_name(second)} - {None}) < 2


def match_channels(name: str, channels: Sequence[Channel]) -> list[Channel]:
    """Return the `channels` matching `name`: z500, geopotential_500, or z for all levels."""
    short_name = get_short_name(name.strip()).casefold()
    matches = [c for c in channels if c.name == name]
    matches = matches or [c for c in channels if c.variable.casefold() == short_name]
    parts = re.fullmatch(r"(.{1,200}?)[_@ -]?(\d+(?:\.\d+)?)(?: ?hpa)?", short_name)
    if matches or not parts or short_name in _SHORT_NAMES_BY_ALIAS:
        return matches
    key = get_short_name(parts[1]), float(parts[2])
    return [c for c in channels if (c.variable.casefold(), c.level) == key]


def resolve_channels(
    requested_names: Iterable[str], channels: Sequence[Channel], setting: str
) -> list[Channel]:
    """Return the `channels` that match `requested_names`, in order. Errors name `setting`."""
    resolved: dict[Channel, None] = {}
    for name in split_comma_separated(requested_names):
        if not (matches := match_channels(name, channels)):
            names = [channel.name for channel in channels]
            raise UnknownColumnError(
                f"There is no variable {name!r} for {setting}.{format_suggestion(name, names)} "
                f"There are: {format_list(names)}.",
                f"There is no variable {name!r} for {setting}.",
            )
        resolved |= dict.fromkeys(matches)
    return list(resolved)
