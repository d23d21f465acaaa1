"""Dropping the rows after an as-of time, before any value is parsed, cleaned or resampled."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from skerry.config import Job
from skerry.config.conventions import DataConventions
from skerry.config.reader_options import TimeCutoff
from skerry.data.table import TIME_COLUMN, NoTableError, RawTable
from skerry.errors import SkerryError

type AsOf = str | date | None
NO_EARLIER_ROWS_MESSAGE = "It has no rows up to --as-of"
_MIN_YEAR, _MAX_YEAR = 100, 9000


def parse_time_cutoff(as_of: str | date, job: Job) -> TimeCutoff:
    """A time with no UTC offset is on the clock of the resolved `job`."""
    parsed, conventions = _parse_time(as_of), job.conventions or DataConventions(is_utc=True)
    offset = timedelta(seconds=conventions.utc_offset or 0)
    utc_time = parsed.astimezone(UTC).replace(tzinfo=None) if parsed.tzinfo else None
    if conventions.is_utc:
        utc_time = utc_time or parsed
        return TimeCutoff(utc_time, utc_time + offset, utc_time)
    if conventions.utc_offset is not None:
        local_time = utc_time + offset if utc_time else parsed
        return TimeCutoff(local_time, local_time, local_time - offset)
    if job.timezone:
        zone = ZoneInfo(job.timezone)
        zoned = parsed.astimezone(zone) if utc_time else parsed.replace(tzinfo=zone)
        local_time = zoned.replace(tzinfo=None)
        return TimeCutoff(local_time, local_time, zoned.astimezone(UTC).replace(tzinfo=None))
    if utc_time:
        raise SkerryError(
            f"--as-of {as_of} names a UTC offset, but the model was trained on times that name "
            "none. Write it as the data does, with no offset."
        )
    return TimeCutoff(parsed, parsed, None)


def drop_later_rows(raw_table: RawTable) -> None:
    """Drop the rows after the reader's cutoff, if it has one. Raise NoTableError if all are."""
    if not (cutoff := raw_table.options.time_cutoff):
        return
    limit = cutoff.local_time
    if raw_table.offsets:
        limit = cutoff.utc_time or limit - timedelta(seconds=min(raw_table.offsets))
    frame = raw_table.frame.remove(pl.col(TIME_COLUMN) > limit)
    if frame.is_empty():
        raise NoTableError(f"{NO_EARLIER_ROWS_MESSAGE} {cutoff.model_time:%F %R}.")
    raw_table.frame = frame


def _parse_time(as_of: str | date) -> datetime:
    try:
        parsed = as_of if isinstance(as_of, date) else datetime.fromisoformat(str(as_of))
    except ValueError:
        parsed = None
    if parsed is None or not _MIN_YEAR <= parsed.year <= _MAX_YEAR:
        raise SkerryError(
            f"Bad --as-of {as_of!r}: write a date or time as 2024-03-01 or 2024-03-01T12:00."
        )
    return parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
