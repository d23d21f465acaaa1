"""The readers' types: source entries, raw tables and each owner's validated table."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import time, timedelta
from typing import Literal

import polars as pl

from skerry.config.problem import parse_duration
from skerry.config.reader_options import ReaderOptions
from skerry.data.calendars import detect_column_calendars
from skerry.data.names import compute_unitless_key
from skerry.data.nwp.archive import NwpArchive
from skerry.data.units import get_canonical_unit_name, parse_unit
from skerry.errors import SkerryError, format_list
from skerry.storage.records import Record

SITE_COLUMN, TIME_COLUMN, ROW_COLUMN, OWNER_COLUMN = "__site__", "__time__", "__row__", "__owner__"
POSITION_COLUMN = "__position__"
"""A row's index over all files of a model's input. Only untimed tables of several files have it."""

ColumnType = Literal["number", "direction", "text"]


class TableSchema(Record, id="data.table_schema"):
    """An owner's columns, with none of its values."""

    column_types: dict[str, str]
    units: dict[str, str]
    empty_columns: tuple[str, ...] = ()
    frequency: str | None
    is_utc: bool = False
    has_time_of_day: bool = False
    has_mixed_clocks: bool = False
    utc_offset: int | None = None
    calendars: dict[str, str] = field(default_factory=dict)
    """The result of `detect_column_calendars`."""
    missing_codes: tuple[tuple[str, float], ...] = ()
    running_totals: tuple[str, ...] = ()
    nwp_units: dict[str, str] = field(default_factory=dict)
    """By NWP variable, its unit or ''."""
    nwp_directions: tuple[str, ...] = ()
    site_attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    """One owner's rows."""

    frame: pl.DataFrame
    """SITE_COLUMN (text), ROW_COLUMN (the 0-based source row), TIME_COLUMN (naive microseconds;
    absent if the rows have no time), then the data columns, with null for a missing value."""
    column_types: dict[str, ColumnType]
    """Numbers and directions (in degrees) are Float64; text is String."""
    step: str | None = None
    """The modal interval between a site's rows, such as 1h or 1mo."""
    utc: bool = False
    """Whether the source's times had offsets, and were converted to UTC."""
    offset: int = 0
    """The source's standard UTC offset in seconds, which defines day boundaries."""
    is_period_end: bool = False
    """Whether a timestamp labels the end of its period, so midnight is in the previous day."""
    units: dict[str, str] = field(default_factory=dict)
    """The unit of each column whose unit is known."""
    has_mixed_clocks: bool = False
    """Whether only some of the source's files had offsets."""
    source_offset: int | None = None
    """The `offset` of sub-daily rows, which resampling them to local days does not reset."""
    missing_codes: Sequence[tuple[str, float]] = ()
    """The numbers that were read as missing, each with its column's unitless key."""
    running_totals: Sequence[str] = ()
    """The unitless keys of the columns that were resampled as running totals."""
    nwp: NwpArchive | None = None
    """The forecasts issued for its sites. In a dataset, it has exactly the job's nwp_variables."""
    site_attributes: pl.DataFrame | None = None
    """SITE_COLUMN and Float64 columns. In a dataset, those are the job's site_attributes."""

    def get_schema(self) -> TableSchema:
        keys = set(map(compute_unitless_key, self.column_types))  # A node may withhold columns.
        nwp = self.nwp or NwpArchive((), (), {})
        attributes = () if self.site_attributes is None else self.site_attributes.drop(SITE_COLUMN)
        return TableSchema(
            nwp_units={
                name: describe_unit(nwp.units.get(name, "")) or "" for name in nwp.variables
            },
            nwp_directions=nwp.directions,
            site_attributes=tuple(column.name for column in attributes if column.count()),
            column_types=dict(self.column_types),
            units={
                name: unit
                for name, text in self.units.items()
                if (unit := get_canonical_unit_name(text))
            },
            empty_columns=tuple(self.list_empty_columns()),
            frequency=self.step,
            is_utc=self.utc,
            has_time_of_day=self.has_time_of_day(),
            has_mixed_clocks=self.has_mixed_clocks,
            utc_offset=self.offset if self.utc else self.source_offset,
            calendars=self.detect_calendars(),
            missing_codes=tuple((key, code) for key, code in self.missing_codes if key in keys),
            running_totals=tuple(key for key in self.running_totals if key in keys),
        )

    def compute_local_times(self) -> pl.Series:
        """Return the times at the source's standard offset, with its dates kept at midnight."""
        times = self.frame[TIME_COLUMN] + timedelta(seconds=self.offset)
        # Midnight in daylight saving time is 23:00 in standard time.
        if self.utc and len(times) > 2 and {*times.dt.time().unique()[:3]} == {time(0), time(23)}:
            return times.dt.round("1d")
        return times

    def has_time_of_day(self) -> bool:
        if TIME_COLUMN not in self.frame:
            return False
        return (self.compute_local_times().dt.time() != time(0)).any()

    def detect_calendars(self) -> dict[str, str]:
        months, seconds = parse_duration(self.step or "1mo")
        if months:
            return {}
        columns = (self.frame[name] for name, type_ in self.column_types.items() if type_ != "text")
        return detect_column_calendars(self.frame[TIME_COLUMN], columns, seconds / 86_400)

    def list_empty_columns(self) -> list[str]:
        return [name for name in self.column_types if not self.frame[name].count()]

    def rename_columns(self, new_names: dict[str, str]) -> Table:
        types = {new_names.get(name, name): type_ for name, type_ in self.column_types.items()}
        units = {new_names.get(name, name): unit for name, unit in self.units.items()}
        return replace(self, frame=self.frame.rename(new_names), column_types=types, units=units)

    def compute_digest(self, owner: str) -> bytes:
        """Return bytes that identify `owner`, the column names and every row."""
        columns = repr((owner, self.frame.columns)).encode()
        return columns + self.frame.hash_rows().to_numpy().tobytes() + self.compute_inputs_digest()

    def compute_inputs_digest(self) -> bytes:
        """Return bytes that identify `nwp` and `site_attributes`."""
        attributes = "" if self.site_attributes is None else self.site_attributes.write_csv()
        return (self.nwp.compute_digest() if self.nwp else b"") + attributes.encode()


@dataclass(frozen=True)
class Dataset[T]:
    tables: dict[str, T]
    """By owner, a `Table` or, for a grid, a `Region`."""
    notes: tuple[str, ...] = ()
    """Messages for the user about inferred settings and skipped data."""


class NoTableError(SkerryError):
    """A file contains no table. If the source has other files, it is skipped with a note."""


@dataclass
class RawTable:
    """One file, worksheet or frame while it is being read. Each reader stage mutates it."""

    name: str
    options: ReaderOptions
    frame: pl.DataFrame = field(default_factory=pl.DataFrame)
    cells: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The unparsed cells, if the caller requested them."""
    row_count: int = 0
    """Data rows in the source, before any are merged."""
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    missing_codes: list[tuple[str, float]] = field(default_factory=list)
    owner: str = ""
    """The owner of all the rows, unless the frame has an OWNER_COLUMN."""
    owner_column: str | None = None
    sites: list[str] = field(default_factory=list)
    """The columns that name sites."""
    leading_lines: list[str] = field(default_factory=list)
    """The lines of a delimited file before its first data row."""
    ambiguous_column: str | None = None
    """A column that could be a part of the time, so it is not assumed to name sites."""
    offsets: tuple[int, int] | None = None
    """The UTC offsets in seconds of the earliest and latest timestamp, if the file has offsets."""
    is_period_end: bool = False
    inferred_settings: dict[str, str] = field(default_factory=dict)
    """The inferred value of each reader option, by option name."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about skipped or converted data."""

    def list_data_columns(self) -> list[str]:
        return [name for name in self.frame.columns if name not in (ROW_COLUMN, TIME_COLUMN)]

    def drop_columns(self, columns: Collection[str]) -> None:
        if columns:  # Indexing builds no query plan, whose cost would dominate a served window.
            self.frame = self.frame[[name for name in self.frame.columns if name not in columns]]

    def note_dropped_rows(self, row_count: int, reason: str) -> None:
        self.notes.append(f"Left out {format_count(row_count, 'row')} {reason}.")


@dataclass(frozen=True)
class SourceEntry:
    """A file, a member of an archive or a frame, not yet opened."""

    name: str
    stem: str
    """The name without directories or extensions."""
    open: Callable[[], dict[str, RawTable]]
    parent: str = ""
    """The name of the parent directory."""
    owner: str | None = None
    """The owner, if a directory or the caller names one."""
    has_explicit_owner: bool = False
    """Whether the caller named the owner, which overrides an owner column."""
    subdirectory: str = ""
    """The relative path from the owner's directory to the parent directory."""


def describe_unit(text: str) -> str | None:
    """Return the canonical spelling of a known unit, or None."""
    return get_canonical_unit_name(text) if parse_unit(text) else None


def sample_column(column: pl.Series, size: int = 200) -> pl.Series:
    """Return the first `size` cells and about `size` evenly spaced ones, without nulls."""
    if column.null_count() > len(column) / 2:
        column = column.drop_nulls()
    strided = column[size:].gather_every(len(column) // size | 1)
    return pl.concat([column[:size], strided]).drop_nulls()


def sample_rows(frame: pl.DataFrame, size: int) -> pl.DataFrame:
    """Return the first `size` rows and about `size` evenly spaced ones."""
    if frame.height <= size:
        return frame
    return pl.concat([frame[:size], frame[size:].gather_every(frame.height // size | 1)])


def group_notes(notes_by_source: Sequence[tuple[str, list[str]]]) -> list[str]:
    """Return each distinct note once, prefixed with the names of its sources."""
    sources_by_note: dict[str, dict[str, None]] = {}
    for name, notes in notes_by_source:
        for note in notes:
            sources_by_note.setdefault(note, {})[name] = None
    return [f"{format_list(sources, 3)}: {note}" for note, sources in sources_by_note.items()]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
