"""The schema of the JSON that `skerry inspect --json` prints."""

from typing import NotRequired, TypedDict

from skerry.data.table import ColumnType


class TimeRange(TypedDict):
    """The first and last timestamps in ISO 8601 format, or None if the data has no time."""

    start: str | None
    end: str | None
    clock: str | None
    """The UTC offset of `start` and `end`, such as UTC+01:00, or None if it is unknown."""


class FileSummary(TimeRange):
    name: str
    rows: int
    assumed: dict[str, str]
    """The detected reader settings, by setting name."""


class AxisSummary(TypedDict):
    """A grid's latitude or longitude axis, in degrees."""

    count: int
    first: float
    last: float
    step: float


class OwnerSummary(TimeRange):
    """One owner's data. Only grids have the optional keys."""

    sites: list[str]
    rows: int
    step: str | None
    latitude: NotRequired[AxisSummary]
    longitude: NotRequired[AxisSummary]
    wraps: NotRequired[bool]
    """Whether the longitude axis is periodic."""


class ColumnSummary(TypedDict):
    """Statistics of a table column or a grid variable. Only grids have the optional keys."""

    kind: ColumnType
    count: int
    """The number of non-missing values."""
    mean: float | None
    min: float | None
    max: float | None
    unit: str | None
    levels: NotRequired[list[float]]
    channels: NotRequired[list[str]]
    static: NotRequired[bool]
    members: NotRequired[int]


class SourceSummary(TypedDict):
    rows: int
    """The number of table rows or grid time steps."""
    start: str | None
    end: str | None
    owners: list[str]
    columns: dict[str, ColumnSummary]
    by_owner: dict[str, OwnerSummary]
    files: list[FileSummary]
    notes: list[str]
