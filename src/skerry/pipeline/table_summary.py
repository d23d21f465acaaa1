"""What a cluster's coordinator knows of a table that stays on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

from skerry.data.table import SITE_COLUMN, Table


@dataclass(frozen=True)
class TableSummary(Table):
    """A row for each site, with its value counts and a digest for the run id. It has no times."""

    is_sub_daily: bool = False
    calendars: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_table(cls, table: Table) -> TableSummary:
        counts = (table.frame[name].is_not_null() for name in table.column_types)
        rows = table.frame.select(SITE_COLUMN, *counts, __digest__=table.frame.hash_rows() // 2**32)
        # With null for a count of 0, a column is empty here if and only if it is in the table.
        by_site = rows.group_by(SITE_COLUMN).sum().sort(SITE_COLUMN)
        by_site = by_site.with_columns(
            by_site[name].replace(0, None) for name in table.column_types
        )
        if inputs_digest := table.compute_inputs_digest():
            by_site = by_site.with_columns(__inputs__=pl.lit(sha256(inputs_digest).hexdigest()))
        nwp = table.nwp and replace(table.nwp, sites={})
        return cls(
            **vars(replace(table, frame=by_site, nwp=nwp)),
            is_sub_daily=table.has_time_of_day(),
            calendars=table.detect_calendars(),
        )

    def has_time_of_day(self) -> bool:
        return self.is_sub_daily

    def detect_calendars(self) -> dict[str, str]:
        return self.calendars

    def rename_columns(self, new_names: dict[str, str]) -> Table:
        calendars = {new_names.get(name, name): text for name, text in self.calendars.items()}
        return Table.rename_columns(replace(self, calendars=calendars), new_names)

    def merge_time_properties(self, members: Sequence[Table]) -> TableSummary:
        """Return this summary of all `members`' sites, with the calendars that they share."""
        calendars = [member.detect_calendars().items() for member in members]
        return replace(
            self,
            is_sub_daily=any(member.has_time_of_day() for member in members),
            calendars=dict(item for item in calendars[0] if all(item in c for c in calendars)),
        )
