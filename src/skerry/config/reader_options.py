"""Settings for reading owners' files."""

import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
)

from skerry.config.calendars import CALENDAR_SEPARATOR, parse_calendar_days
from skerry.config.problem import UtcDatetime, parse_duration
from skerry.config.settings import CommaSeparated, Names, Settings


def _coerce_strings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple(f"{key}={item}" for key, item in value.items())
    return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)


def _split_pairs(texts: tuple[str, ...]) -> tuple[str, ...]:
    # A comma starts a new pair only if there are several, as a column name may contain one.
    split = [p for text in texts for p in (text.split(",") if text.count("=") > 1 else [text])]
    if not all(side.strip() for pair in split for side in pair.rpartition("=")):
        raise ValueError("write each as COLUMN=VALUE")
    return tuple(split)


def parse_column_pairs(texts: tuple[str, ...]) -> dict[str, str]:
    """Parse COLUMN=VALUE strings into a mapping from column to value."""
    return {key.strip(): item.strip() for key, _, item in (t.rpartition("=") for t in texts)}


def _validate_aggregations(texts: tuple[str, ...]) -> tuple[str, ...]:
    aggregations = ("mean", "sum", "increase", "min", "max", "first", "last", "direction")
    if set(parse_column_pairs(texts).values()) - {*aggregations}:
        raise ValueError(f"choose from {', '.join(aggregations)}")
    return texts


def _validate_frequency(text: str) -> str:
    step, has_calendar, days = text.partition(CALENDAR_SEPARATOR)
    parse_duration(step)
    if has_calendar:
        parse_calendar_days(step, days)
    return text


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("write a zone's name, such as UTC or Europe/Oslo") from None
    return name


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("write an encoding's name, such as cp1250 or gb18030") from None
    return name


def _parse_separator(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise ValueError("write one character, tab or space")
    return text


def parse_data_url(path: Path | str) -> str | None:
    """Return the URL in `path`, or None if it is local. Path collapses the scheme's two slashes."""
    match = re.fullmatch(r"(https?|gs|s3):/+(.+?)/*", Path(path).as_posix())
    return f"{match[1]}://{match[2]}" if match else None


def resolve_data_path(path: Path, base_directory: Path | None = None) -> Path:
    """Resolve `path` against `base_directory` or the working directory. A URL is unchanged."""
    return (
        path
        if parse_data_url(path)
        else base_directory / path
        if base_directory
        else path.absolute()
    )


DataPaths = Annotated[
    tuple[Path, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str | Path) else v),
    PlainSerializer(lambda v: [parse_data_url(item) or str(item) for item in v], when_used="json"),
]
StringTuple = Annotated[tuple[str, ...], BeforeValidator(_coerce_strings)]
ColumnPairs = Annotated[StringTuple, AfterValidator(_split_pairs)]


class TimeCutoff(NamedTuple):
    """The last time to read, as a naive time on each clock that a source may use."""

    model_time: datetime
    """On the clock of the model's training data and predictions."""
    local_time: datetime
    """For rows that name no UTC offset."""
    utc_time: datetime | None
    """For rows that name one. None if the offset of the model's clock is not known."""


class ExpectedColumn(NamedTuple):
    """The type and typical values of a saved model's column."""

    kind: Literal["number", "direction", "text"]
    usual: tuple[float, ...] = ()
    """Typical training values, used to decide whether a value such as 999 is a sentinel."""
    unit: str | None = None
    """The training data's unit: '' if it stated none, and None if the model did not record it."""
    missing_codes: tuple[float, ...] | None = None
    """The numbers that training read as missing, or None if the model did not record them."""
    is_running_total: bool | None = False
    """Whether training resampled it as a running total, or None if its values decide."""


class GridReaderOptions(Settings):
    """The subset of gridded data to read."""

    levels: Annotated[tuple[float, ...], CommaSeparated] = ()
    """On grids, the levels to read, such as 500,850 (hPa). By default all."""

    data_from: UtcDatetime | None = None
    """On grids, the first time to read."""

    data_until: UtcDatetime | None = None
    """On grids, the end of the time range to read (exclusive)."""

    coarsen: Annotated[float, Field(ge=0.01, le=90)] | None = None
    """On grids, regrid by area-weighted mean to cells of this many degrees, such as 1.5."""

    member: NonNegativeInt | None = None
    """On grids, the number of the ensemble member to read. By default the first."""


class ReaderOptions(GridReaderOptions):
    time: Names = ()
    """The timestamp column, or columns. Detected by default."""

    owner: str | None = None
    """The column that names each row's owner. By default each subdirectory, or file, is an owner.
    """

    site: str | None = None
    """The column that names each row's site, or several joined by commas."""

    ignore: Names = ()
    """Columns to exclude."""

    every: Annotated[str, AfterValidator(_validate_frequency)] | None = None
    """The sampling interval, such as 1h, 1d or 1mo. Finer data is resampled to it. A forecast's
    may name the days that have values, as in '1d on mon-fri' or '1d on 1+15'.
    """

    aggregate: Annotated[ColumnPairs, AfterValidator(_validate_aggregations)] = ()
    """How a column is resampled, as COLUMN=mean, sum, increase (of a running total), min, max,
    first, last or direction.
    """

    coverage: Annotated[float, Field(ge=0, le=1)] | None = None
    """The minimum observed fraction of a resampled step. By default 0.5, and 0.8 for sums."""

    standard: Literal["us", "india", "china", "china-2012"] | None = None
    """Compute the daily AQI from the pollutants, by this standard."""

    rename: ColumnPairs = ()
    """Rename a file's column, as OLD=NEW."""

    units: ColumnPairs = ()
    """The job's unit for a column, as COLUMN=UNIT. Files in another unit are converted."""

    file_units: ColumnPairs = ()
    """The unit that a file's column is in, as COLUMN=UNIT, such as 'T=0.1 degC'."""

    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    """The files' encoding, if it is not UTF-8, UTF-16 or Windows-1252."""

    separator: Annotated[str, AfterValidator(_parse_separator)] | None = None
    """The column delimiter: one character, tab, or space for fixed-width columns."""

    header: NonNegativeInt | None = None
    """The row with the column names, counted from 1; 0 if there is none."""

    sheet: str | None = None
    """The sheet to read from a workbook. By default, each that contains a table."""

    decimal: Literal["point", "comma"] | None = None
    """The decimal mark."""

    missing: StringTuple = ()
    """Additional strings or numbers that denote a missing value."""

    sentinels: bool = True
    """Treat sentinel values such as -999 and 9999 as missing where they are outliers in a column.
    In forecast and impute, also any isolated value far beyond the rest of its site's values.
    """

    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year in dates such as 01/02/2024."""

    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None
    """The time zone, such as Europe/Oslo, of timestamps with no offset. They are converted to UTC.
    """

    stamps: Literal["start", "end"] | None = None
    """Whether a timestamp marks the start or the end of its period. The end, if hours run to 24."""

    stray_times: Literal["refuse", "drop", "keep"] = "refuse"
    """How to handle a few rows whose timestamps are years from all the others."""

    repeats: Literal["mean", "sum", "first", "last"] | None = None
    """How to merge rows with the same site and time. By default the mean, if few of them differ."""

    long_form: Names | None = None
    """In long-format files, the variable-name column and the value column; or no."""

    max_unpacked_gb: PositiveFloat = 2.0
    """The decompressed size limit of one zip, gzip or xlsx file, in GB."""

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Columns that are read as text, without type inference. Overridden by Job."""
        return ()

    @property
    def expected_columns(self) -> Mapping[str, ExpectedColumn]:
        """A saved model's columns, whose types must not be inferred from a few new rows."""
        return {}

    @property
    def time_cutoff(self) -> TimeCutoff | None:
        """The as-of time of a prediction, after which no row is read."""
        return None

    @property
    def expected_utc_offset(self) -> int | None:
        """The UTC offset in seconds at which a saved model's days start."""
        return None

    @property
    def expects_local_times(self) -> bool:
        """Whether a saved model was trained on times with no offset, so zone columns are unused."""
        return False

    @property
    def required_columns(self) -> tuple[str, ...]:
        """Columns that stay in the table even if they are ignored, or name the owner or site."""
        return ()
