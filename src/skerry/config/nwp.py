"""Settings for the inputs beside the observations: NWP archives and site attributes."""

import re
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer

from skerry.config.problem import parse_duration
from skerry.config.reader_options import DataPaths
from skerry.config.settings import Names, Settings

NAME_SETTINGS_BY_PATH = {"nwp": "nwp_variables", "site_metadata": "site_attributes"}
AUXILIARY_PATH_SETTINGS = tuple(NAME_SETTINGS_BY_PATH)
ALL_NAMES, NO_NAMES = "*", "none"
_MAX_DELAY = timedelta(days=366)


def _parse_delay(value: Any) -> timedelta:
    text = f"{value.total_seconds():.0f}s" if isinstance(value, timedelta) else str(value).strip()
    if re.fullmatch(r"0+ ?[a-z]*", text):
        return timedelta(0)
    months, seconds = parse_duration(text)
    if months or seconds > _MAX_DELAY.total_seconds():
        raise ValueError("write at most a year in minutes, hours or days, such as 6h")
    return timedelta(seconds=seconds)


def _format_delay(delay: timedelta) -> str:
    seconds = int(delay.total_seconds())
    units = (("h", 3600), ("min", 60), ("s", 1))
    return next(f"{seconds // size}{unit}" for unit, size in units if not seconds % size)


class NwpSettings(Settings):
    nwp: DataPaths = ()
    """Files or directories of issued numerical weather predictions (NWP), as inputs of a forecast.
    """

    nwp_variables: Names = ()
    """The NWP variables to use, or none. By default all that min_owners owners have."""

    nwp_delay: Annotated[
        timedelta, BeforeValidator(_parse_delay), PlainSerializer(_format_delay)
    ] = Field(default="0h", validate_default=True)
    """The time from an NWP run's issue time to its delivery, such as 6h."""

    nwp_directions: Names = Field(default=(), repr=False)
    """Those of nwp_variables that are directions in degrees, derived from the data."""

    nwp_units: dict[str, str] = Field(default={}, repr=False)
    """The unit of each of nwp_variables whose files state one, derived from the data."""

    site_metadata: DataPaths = ()
    """A table with a row for each site: its position, elevation and other attributes."""

    site_attributes: Names = ()
    """The columns of the site metadata to use as inputs: * for all numeric ones, or none. By
    default all if site_metadata is set.
    """

    @property
    def uses_site_attributes(self) -> bool:
        return self.site_attributes not in ((), (NO_NAMES,))

    def request_inputs_of_paths(self) -> Self:
        """Set the names to * where only a path is set, so the request outlives the path."""
        changes = {
            setting: ALL_NAMES
            for path, setting in NAME_SETTINGS_BY_PATH.items()
            if getattr(self, path) and setting not in self.model_fields_set
        }
        return self.replace(**changes) if changes else self
