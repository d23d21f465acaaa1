"""Put NWP times on the clock of an owner's observations."""

from dataclasses import replace
from datetime import timedelta
from functools import cached_property

import polars as pl

from skerry.data.nwp_io.rows import ISSUE_COLUMN, ForecastRows
from skerry.data.table import TIME_COLUMN, Table
from skerry.errors import SkerryError


class OwnerClock:
    def __init__(self, owner: str, table: Table, timezone: str | None, notes: list[str]) -> None:
        self._owner, self._table, self._timezone, self._notes = owner, table, timezone, notes

    @cached_property
    def _has_time_of_day(self) -> bool:
        return self._table.has_time_of_day()

    def convert_rows(self, rows: ForecastRows) -> ForecastRows:
        """Return `rows` on this clock. Raise SkerryError if that is ambiguous."""
        table, times = self._table, pl.col(ISSUE_COLUMN, TIME_COLUMN)
        if rows.is_utc is False and table.utc and table.offset and self._has_time_of_day:
            raise SkerryError(
                f"The times of {self._owner} name a UTC offset and those of the NWP in {rows.name} "
                "do not. Give the NWP's time zone, as in --timezone UTC."
            )
        if rows.is_utc is False or table.utc:
            return rows
        if table.source_offset is not None:  # Resampled to local days
            times += timedelta(seconds=table.source_offset)
        elif self._timezone:
            times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(self._timezone)
            times = times.dt.replace_time_zone(None)
        elif self._has_time_of_day and rows.is_utc:
            raise SkerryError(
                f"The times of the NWP in {rows.name} name a UTC offset and those of {self._owner} "
                "do not. Give the observations' time zone, as in --timezone Europe/Oslo or "
                "--timezone UTC."
            )
        elif self._has_time_of_day:
            self._notes.append(
                "The observations' times name no offset, so they were taken to be in UTC like the "
                "NWP's. If they are local, give --timezone ZONE."
            )
        return replace(rows, frame=rows.frame.with_columns(times))
