"""The units and clock of a job's training data, to which a model's input is converted."""

from typing import Annotated

from pydantic import Field

from skerry.config.settings import Settings


class DataConventions(Settings):
    units: dict[str, str] = Field(default={})
    """By numeric column, the unit that the owners' files state, or '' if they state none."""
    is_utc: bool = False
    """Whether times are in UTC. Otherwise they are naive, on the files' own clock."""
    has_time_of_day: bool = False
    """Whether the model depends on the time of day, so that an unknown offset is an error."""
    utc_offset: Annotated[int, Field(gt=-86_400, lt=86_400)] | None = None
    """The standard offset in seconds that defines day boundaries, if all owners have the same."""


class ConventionSettings(Settings):
    conventions: DataConventions | None = Field(default=None, repr=False)
    """The units and clock of the training data, derived from the data."""
