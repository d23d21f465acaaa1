"""Read files and data frames into one validated table per owner."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from skerry.config.reader_options import ReaderOptions, parse_column_pairs
from skerry.data import (
    aqi,
    clocks,
    files,
    long_to_wide,
    names,
    owners,
    raw_tables,
    resampling,
    site_detection,
    sources,
)
from skerry.data.owners import OwnerPartition
from skerry.data.table import (
    SITE_COLUMN,
    TIME_COLUMN,
    Dataset,
    NoTableError,
    RawTable,
    SourceEntry,
    Table,
    group_notes,
)
from skerry.errors import SkerryError, format_list


def read_dataset(
    source: Any,
    options: ReaderOptions,
    *,
    targets: Sequence[str] = (),
    timed: bool = True,
    known: Collection[str] = (),
) -> Dataset[Table]:
    """Read `source` into one table per owner.

    `source` is a path, a pandas or Polars frame, a list of those, or a mapping from owner names to
    any of them. Files with none of `targets` are skipped. If `timed`, rows require a time, and are
    returned sorted and unique by site and time. `known` lists the owners of a saved model: a file
    whose directory or station has such a name is assigned to that owner.
    """
    reader = DatasetReader(options, targets, timed, known).open_source(source)
    if timed:
        reader.require_times()
    return reader.build_dataset()


class DatasetReader:
    """A reader that parses raw tables one at a time and then combines them by owner."""

    def __init__(
        self,
        options: ReaderOptions,
        targets: Sequence[str] = (),
        timed: bool = True,
        known_owners: Collection[str] = (),
        keep_cells: bool = False,
    ) -> None:
        self.options, self.known_owners, self.keep_cells = options, known_owners, keep_cells
        self.timed = timed or bool(options.standard)
        self.derived_targets = (
            names.find_existing_columns(targets, aqi.AQI_COLUMNS) if options.standard else []
        )
        """Targets computed from other columns (AQI). All others must be in the files."""
        self.targets = [] if self.derived_targets else targets
        self.raw_tables: list[RawTable] = []
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}
        """Every column that was seen, in order."""
        self._first_files: dict[str, str] = {}

    def open_source(self, source: Any) -> DatasetReader:
        skip_messages: list[str] = []
        for entry in sources.list_source_entries(
            source, self.options, self.known_owners, self.notes
        ):
            tables_by_title = {}
            with files.prefix_errors(entry.name, skip_messages):
                tables_by_title = entry.open()
            for title, raw_table in tables_by_title.items():
                with files.prefix_errors(raw_table.name, skip_messages):
                    self._add_raw_table(raw_table, entry, title if len(tables_by_title) > 1 else "")
        if self.columns:
            self._validate_column_names()
        if not self.raw_tables:
            raise SkerryError(" ".join(skip_messages[:3]))
        self.notes += [f"Left out {message}" for message in skip_messages]
        if self.timed and not self.targets:
            self._drop_auxiliary_tables(_is_site_list, "It is a list of sites.")
            self._drop_auxiliary_tables(_is_text_sheet, "It has no numbers.")
        if self.options.standard:
            self.filter_raw_tables(
                lambda raw_table: aqi.has_pollutants(raw_table.column_types),
                aqi.NO_POLLUTANT_MESSAGE,
            )
        owners.unify_schemas(self.raw_tables)
        if self.targets:
            columns = dict.fromkeys(
                name for raw_table in self.raw_tables for name in raw_table.column_types
            )
            target_columns = names.resolve_columns(self.targets, columns, "target")
            self.filter_raw_tables(
                lambda raw_table: bool(raw_table.column_types.keys() & target_columns),
                f"It has no {' or '.join(target_columns)}.",
            )
        return self

    def filter_raw_tables(self, predicate: Callable[[RawTable], bool], reason: str) -> None:
        """Drop the raw tables that fail `predicate`, noting `reason`.

        Raise if none would remain.
        """
        failed_names = [raw_table.name for raw_table in self.raw_tables if not predicate(raw_table)]
        if len(failed_names) == len(self.raw_tables):
            raise SkerryError(f"{format_list(failed_names, 3)}: {reason}")
        self.notes += [f"Left out {name}: {reason}" for name in failed_names]
        self.raw_tables = [raw_table for raw_table in self.raw_tables if predicate(raw_table)]

    def require_times(self) -> None:
        message = "No time was found. Name it with --time."
        self.filter_raw_tables(lambda raw_table: TIME_COLUMN in raw_table.frame, message)

    def partition_by_owner(self) -> dict[str, list[OwnerPartition]]:
        """Return each owner's partitions, and clear the frames of the raw tables."""
        partitions: dict[str, list[OwnerPartition]] = {}
        for raw_table in self.raw_tables:
            for owner, partition in owners.partition_by_owner(raw_table).items():
                partitions.setdefault(owner, []).append(partition)
        return dict(sorted(partitions.items()))

    def build_dataset(self) -> Dataset[Table]:
        tables, notes_by_owner = {}, {}
        for owner, partitions in self.partition_by_owner().items():
            notes = notes_by_owner[owner] = list[str]()
            with files.prefix_errors(owner):
                tables[owner] = self._finalize_table(
                    owners.build_owner_table(partitions, self.timed, notes), notes
                )
        naive_owners = [owner for owner, table in tables.items() if not table.utc]
        if self.timed and 0 < len(naive_owners) < len(tables):
            self.notes.append(
                f"The times of {format_list(naive_owners, 5)} name no offset, while the others' "
                "are in UTC."
            )
        return Dataset(tables, self.collect_notes(notes_by_owner))

    def collect_notes(self, notes_by_owner: dict[str, list[str]]) -> tuple[str, ...]:
        """Return the deduplicated notes, each prefixed with its files or owners."""
        notes_by_file = ((Path(table.name).name, table.notes) for table in self.raw_tables)
        return *self.notes, *group_notes([*notes_by_file, *notes_by_owner.items()])

    def _drop_auxiliary_tables(self, predicate: Callable[[RawTable], bool], reason: str) -> None:
        if not all(map(predicate, self.raw_tables)):
            self.filter_raw_tables(lambda raw_table: not predicate(raw_table), reason)

    def _add_raw_table(self, raw_table: RawTable, entry: SourceEntry, title: str) -> None:
        raw_tables.prepare_raw_table(raw_table)
        self.columns |= dict.fromkeys(raw_table.frame.columns[1:])  # The first is ROW_COLUMN.
        if self.keep_cells:
            raw_table.cells = raw_table.frame
        no_target_error = NoTableError(f"It has no {' or '.join(self.targets)}.")
        may_lack_target = self.targets and not names.find_existing_columns(
            self.targets, raw_table.frame.columns
        )
        try:
            raw_tables.parse_raw_table(raw_table, self.targets, self.timed)
        except SkerryError:
            # A file without a target is skipped, so its parse errors are irrelevant.
            if may_lack_target and not long_to_wide.detect_long_form_columns(
                raw_table, self.targets
            ):
                raise no_target_error from None
            raise
        self.columns |= dict.fromkeys(raw_table.column_types)
        target_columns = names.find_existing_columns(self.targets, raw_table.column_types)
        if self.targets and not target_columns:
            raise no_target_error
        key_columns = {raw_table.owner_column, *raw_table.sites} - {
            *target_columns,
            *names.find_existing_columns(self.options.required_columns, raw_table.column_types),
        }
        site_detection.assign_sites_and_owners(raw_table, entry, title, self.known_owners)
        for name in raw_table.column_types.keys() & key_columns:
            del raw_table.column_types[name]
        if not entry.owner and not raw_table.owner_column:
            first_file = self._first_files.setdefault(raw_table.owner, entry.name)
            if first_file != entry.name:
                raw_table.notes.append(
                    f"Joined to {Path(first_file).name}, as the owner {raw_table.owner}."
                )
        self.raw_tables.append(raw_table)

    def _validate_column_names(self) -> None:
        """Raise if a target, time, owner or site column is in no file.

        Note other unmatched names.
        """
        options = self.options
        columns = list({names.compute_name_key(name): name for name in self.columns}.values())
        if names.find_existing_columns(self.targets, [aqi.AQI_COLUMN]) and not names.match_column(
            aqi.AQI_COLUMN, columns
        ):
            raise SkerryError(
                "There is no column 'AQI' for target. To compute it from the pollutants, give "
                "--standard us, india, china or china-2012."
            )
        names.resolve_columns(self.targets, columns, "target")
        names.resolve_columns(options.time, columns, "time")
        for setting in ("owner", "site"):
            names.resolve_columns(list(filter(None, [getattr(options, setting)])), columns, setting)
        # One job serves owners with different columns, so an unmatched name is not an error.
        index, renames = names.NameIndex(columns), parse_column_pairs(options.rename)
        columns_by_setting = {"ignore": index.split_names(options.ignore)}
        for setting in ("units", "file_units", "aggregate", "rename"):
            columns_by_setting[setting] = [
                renames.get(name, name) for name in parse_column_pairs(getattr(options, setting))
            ]
        for setting, column_names in columns_by_setting.items():
            if missing_columns := [name for name in column_names if not index.find_column(name)]:
                self.notes.append(
                    f"No file has {format_list(missing_columns)}, which {setting} names."
                )

    def _finalize_table(self, table: Table, notes: list[str]) -> Table:
        """Add AQI columns to `table` and resample it, if the options request them."""
        table = clocks.set_day_boundary(table, self.options)
        if self.options.standard:
            table = aqi.add_aqi_columns(table, self.options, notes)
            # The category and pollutant columns would leak the AQI target.
            leaking_columns = {*aqi.AQI_COLUMNS[1:]} - {*self.derived_targets}
            types = {k: v for k, v in table.column_types.items() if k not in leaking_columns}
            table = replace(table, frame=table.frame.drop(leaking_columns), column_types=types)
        if not self.options.every or not table.step:
            return table
        frequency = resampling.Frequency.parse(self.options.every)
        source_frequency = resampling.Frequency.parse(table.step)
        if source_frequency.seconds > frequency.seconds and not frequency.calendar:
            notes.append(
                f"Rows are {source_frequency} apart, so most steps of {frequency} are empty."
            )
        if source_frequency.seconds >= frequency.base.seconds:
            return table
        return resampling.resample_table(table, frequency.base, self.options, notes)


def _is_text_sheet(raw_table: RawTable) -> bool:
    return "sheet" in raw_table.inferred_settings and {*raw_table.column_types.values()} <= {"text"}


def _is_site_list(raw_table: RawTable) -> bool:
    return raw_table.row_count > 1 and raw_table.frame[SITE_COLUMN][:10_000].is_unique().all()
