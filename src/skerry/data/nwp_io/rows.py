"""The form in which every NWP format is read, before it becomes an owner's archive."""

from dataclasses import dataclass, field

import polars as pl

from skerry.data import names
from skerry.data.table import SITE_COLUMN, TIME_COLUMN

ISSUE_COLUMN, MODEL_COLUMN, MEMBER_COLUMN = "__issue__", "__model__", "__member__"
KEY_COLUMNS = (SITE_COLUMN, MODEL_COLUMN, MEMBER_COLUMN, ISSUE_COLUMN, TIME_COLUMN)

ISSUE_TIME_PATTERN = (
    r"(?:(?:forecast|fcst|fc|model|nwp) ?)?"
    r"(?:(?:issued?|issuance|init|initial|initiali[sz](?:ed|ation)|run|base|analysis|cycle"
    r"|origin|created|creation|published|generated|model ?run)(?: ?(?:{0}|at|on))?"
    r"|(?:ref|reference|data) ?(?:{0})|(?:{0}) (?:of )?(?:issued?|run))(?: (?:utc|gmt|local))?"
).format("date ?time|time ?stamp|time|date")
LEAD_PATTERN = (
    r"(?:(?:forecast|fcst|fc) ?)?(?:lead(?: ?time)?|step|horizon|tau|fhr|fxx|fh"
    r"|prediction timedelta)(?: ?(?:in )?(?:h|hrs?|hours?|d|days?|mins?|minutes?|s|seconds?))?"
    r"|(?:forecast|fcst|fc|f) ?(?:hours?|hr|days?|period)|(?:hours?|days?) ahead"
)
MEMBER_PATTERN = (
    r"(?:(?:ens|ensemble) ?)?(?:member|reali[sz]ation|perturbation)(?: ?(?:id|no|number))?"
    r"|ens|ensemble|number"
)
MODEL_PATTERN = r"(?:(?:nwp|weather|forecast) ?)?(?:model|provider|source|cent(?:re|er))(?: name)?"


@dataclass
class ForecastRows:
    """One file's forecasts."""

    name: str
    frame: pl.DataFrame
    """ISSUE_COLUMN, TIME_COLUMN (the valid time), any other of KEY_COLUMNS as text, and a numeric
    column for each variable."""
    is_utc: bool | None
    """Whether the times had offsets. None for a format that is in UTC by convention."""
    units: dict[str, str] = field(default_factory=dict)
    directions: set[str] = field(default_factory=set)
    accumulations: set[str] = field(default_factory=set)
    """The variables that the file declares as totals since the issue time."""
    source_label: str = ""
    """Words of the file's path, or a GRIB centre, which may name a model."""

    def list_variables(self) -> list[str]:
        return [name for name in self.frame.columns if name not in KEY_COLUMNS]


def is_direction_variable(name: str, unit: str) -> bool:
    """Return whether an array's variable is a compass direction."""
    has_name = names.contains_pattern(name, r"\w*dir(ection)?\d*m?|mwd|wd\d*m?|dd")
    return has_name and (not unit or "deg" in unit.lower())
