"""Converting a table's times to the clock of a job's training data."""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data.resampling import has_subdaily_step
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.errors import SkerryError

MIXED_FILES_HINT = "Give --timezone ZONE for the times that have no offset."


def set_day_boundary(table: Table, options: ReaderOptions) -> Table:
    """Record the offset at which sub-daily rows are cut into days: a saved model's, if known."""
    if not (table.utc and has_subdaily_step(table)):
        return table
    offset = table.offset if options.expected_utc_offset is None else options.expected_utc_offset
    return replace(table, offset=offset, source_offset=offset)


def align_clock(table: Table, job: Job) -> Table:
    """Return `table` on the clock of the resolved `job`. Raise SkerryError if that is ambiguous."""
    if not (conventions := job.conventions) or TIME_COLUMN not in table.frame:
        return table
    if table.utc == conventions.is_utc and not table.has_mixed_clocks:
        return table
    is_ambiguous = conventions.has_time_of_day and table.has_time_of_day()
    if table.has_mixed_clocks and is_ambiguous:
        raise SkerryError(f"only some of its files name a UTC offset. {MIXED_FILES_HINT}")
    if table.utc == conventions.is_utc:
        return table
    if conventions.is_utc:
        if is_ambiguous:
            raise SkerryError(
                "its times name no UTC offset, but the model was trained on times that do. Add "
                "the offset, as in 2024-03-01T12:00+08:00 or 2024-03-01T04:00Z, or give "
                "`skerry predict --timezone ZONE`."
            )
        offset = conventions.utc_offset or 0
        frame = table.frame.with_columns(pl.col(TIME_COLUMN) - timedelta(seconds=offset))
        return replace(table, frame=frame, utc=True, offset=offset)
    if job.timezone:
        zoned = pl.col(TIME_COLUMN).dt.replace_time_zone("UTC").dt.convert_time_zone(job.timezone)
        frame = table.frame.with_columns(zoned.dt.replace_time_zone(None))
        if table.step:  # The end of daylight saving time repeats an hour.
            frame = frame.sort(SITE_COLUMN, TIME_COLUMN, maintain_order=True)
    elif is_ambiguous:
        raise SkerryError(
            "its times name a UTC offset, but the model was trained on times that name none, so "
            "its time zone is unknown. Write the times as the training data did, with no offset, "
            "or name that data's zone with `skerry predict --timezone ZONE`."
        )
    else:
        frame = table.frame.with_columns(table.compute_local_times())
    return replace(table, frame=frame, utc=False, offset=0)
