"""Read an NWP source in any format into an archive for each owner."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from skerry.config import Job
from skerry.config.reader_options import ReaderOptions, parse_column_pairs
from skerry.data import files, names
from skerry.data.nwp.archive import NwpArchive
from skerry.data.nwp_io import assembly
from skerry.data.nwp_io.clocks import OwnerClock
from skerry.data.nwp_io.entries import NwpEntry, list_nwp_entries
from skerry.data.nwp_io.rows import ForecastRows
from skerry.data.nwp_io.site_sampler import SITE_KEY_SEPARATOR, Positions, SiteSampler
from skerry.data.nwp_io.table_reader import parse_file_name_time, parse_forecast_table
from skerry.data.site_matching import SiteIndex, SiteKey
from skerry.data.site_metadata import is_station_list_name
from skerry.data.table import SITE_COLUMN, NoTableError, SourceEntry, Table
from skerry.errors import SkerryError, require_dependency

if TYPE_CHECKING:
    from skerry.data.nwp_io.grib_reader import GribReader

# The other reader options describe the layout of the observations' files.
_SHARED_OPTIONS = {"site", "owner", "ignore", "rename", "missing", "timezone", "date_order"}
_SHARED_OPTIONS |= {"encoding", "stray_times", "max_unpacked_gb"}
_DATE_WORD_PATTERN = re.compile(r"[tfq]?\d[\dt]*[zh]?")
_NON_MODEL_WORDS = {"nwp", "forecast", "forecasts", "data", "archive", "to"}


@dataclass
class NwpReading:
    archives: dict[str, NwpArchive] = field(default_factory=dict)
    unmatched_labels: list[str] = field(default_factory=list)
    """The file names and labels that name no site."""
    notes: list[str] = field(default_factory=list)


@dataclass
class _LabelledRows:
    """Like rows with a site column, which are split by site once and not once for each file."""

    owner: str | None
    file_sites: list[SiteKey]
    parts: list[ForecastRows] = field(default_factory=list)


def get_auxiliary_reader_options(job: Job) -> ReaderOptions:
    return ReaderOptions.model_construct(**{name: getattr(job, name) for name in _SHARED_OPTIONS})


class NwpReader:
    def __init__(
        self,
        job: Job,
        tables: Mapping[str, Table],
        index: SiteIndex,
        positions: Positions,
        budget: assembly.ValueBudget,
    ) -> None:
        """Only the archives of `tables` are read. `index` may have other owners' sites too."""
        self._job, self._tables, self._index, self._budget = job, tables, index, budget
        self._positions = {site: point for site, point in positions.items() if site[0] in tables}
        self._sampler = SiteSampler(self._positions, bool(positions))
        self._options, self._site_keys = get_auxiliary_reader_options(job), index.keys
        self._parts: dict[str, list[ForecastRows]] = defaultdict(list)
        self._labelled: dict[Hashable, _LabelledRows] = {}
        self._grib_readers: dict[str, tuple[SourceEntry, GribReader]] = {}
        self._unmatched: list[ForecastRows] = []
        self._has_forecasts = self._has_named_file = False
        self._reading = NwpReading()

    def read(self, source: Any) -> NwpReading:
        reading, skip_messages = self._reading, list[str]()
        entries = list(list_nwp_entries(source, self._options))
        # A station list comes last, so that an error names a file of forecasts.
        for item in sorted(entries, key=lambda item: is_station_list_name(item.entry.stem)):
            with files.prefix_errors(item.entry.name, skip_messages):
                self._read_entry(item)
        if not self._has_forecasts:
            raise SkerryError(skip_messages[0] if skip_messages else "The NWP has no forecasts.")
        reading.notes += [f"Left out the NWP file {message}" for message in skip_messages[:5]]
        for entry, grib_reader in self._grib_readers.values():
            for rows in grib_reader.iterate_rows(entry.name):
                label = " ".join([self._extract_label(entry.subdirectory), rows.source_label])
                self._add_labelled_rows(self._rename_variables(rows, label.strip()), entry, [])
        while self._labelled:
            self._assign_labelled_rows(self._labelled.pop(next(iter(self._labelled))))
        self._assign_unmatched_files()
        for owner in sorted(self._parts):
            self._build_archive(owner, self._parts.pop(owner))
        reading.notes = [*dict.fromkeys(reading.notes), *self._sampler.describe_outside_sites()]
        return reading

    def _read_entry(self, item: NwpEntry) -> None:
        entry = item.entry
        sites, remainder = self._index.match_file(entry)
        self._has_named_file |= bool(sites) or self._index.is_other_owner(entry.stem)
        is_of_other_owners = sites and not any(site[0] in self._tables for site in sites)
        if is_of_other_owners and not item.array_format and not sites[0][1].isdigit():
            self._has_forecasts = True
            return
        if item.array_format == "grib":
            self._add_grib_file(item)
            return
        label = self._extract_label(remainder, self._index.find_owner(entry))
        parts = (
            self._open_array(item, bool(sites)) if item.array_format else self._open_table(entry)
        )
        for title, rows in parts:
            self._has_forecasts, rows.source_label, rows.name = True, label, entry.name
            if SITE_COLUMN in rows.frame:
                self._add_labelled_rows(rows, entry, sites)
            elif own_sites := (title and self._index.match_label(title)) or sites:
                self._assign_rows(rows, own_sites)
            else:
                self._unmatched.append(rows)

    def _open_table(self, entry: SourceEntry) -> Iterator[tuple[str, ForecastRows]]:
        raw_tables, errors = entry.open(), []
        for title, raw_table in raw_tables.items():
            try:
                rows = parse_forecast_table(raw_table, entry.stem, self._site_keys)
            except NoTableError as error:
                errors.append(error)
                continue
            self._reading.notes += [f"{Path(entry.name).name}: {note}" for note in raw_table.notes]
            yield title * (len(raw_tables) > 1), rows
        if len(errors) == len(raw_tables):
            raise errors[0]

    def _open_array(self, item: NwpEntry, is_named: bool) -> Iterator[tuple[str, ForecastRows]]:
        from skerry.data.grids.fields import wrap_read_errors
        from skerry.data.grids.files import open_array_source
        from skerry.data.nwp_io.array_reader import ArrayForecasts

        file_time, notes = parse_file_name_time(item.entry.stem), self._reading.notes
        with wrap_read_errors(""), open_array_source(item.array_source) as dataset:
            forecasts = ArrayForecasts(dataset, file_time, notes)
            parts = [
                *forecasts.iterate_rows(item.entry.name, self._sampler, self._site_keys, is_named)
            ]
        if not parts:
            raise NoTableError("It has no variable that varies with the valid time.")
        yield from (("", self._rename_variables(rows)) for rows in parts)

    def _add_grib_file(self, item: NwpEntry) -> None:
        require_dependency("cfgrib", "grid", "Reading GRIB")
        from skerry.data.grids.fields import wrap_read_errors
        from skerry.data.nwp_io.grib_reader import GribReader

        key = f"{item.entry.owner}/{self._extract_label(item.entry.subdirectory)}"
        _, reader = self._grib_readers.setdefault(key, (item.entry, GribReader(self._sampler)))
        with wrap_read_errors(""):
            reader.add_file(item.array_source)
        self._has_forecasts = True

    def _rename_variables(self, rows: ForecastRows, source_label: str = "") -> ForecastRows:
        """Apply `rename` to an array's variable, as the table reader does to columns."""
        renames = parse_column_pairs(self._options.rename)
        return replace(
            rows,
            frame=rows.frame.rename(renames, strict=False),
            units={renames.get(name, name): unit for name, unit in rows.units.items()},
            directions={renames.get(name, name) for name in rows.directions},
            accumulations={renames.get(name, name) for name in rows.accumulations},
            source_label=source_label,
        )

    def _add_labelled_rows(
        self, rows: ForecastRows, entry: SourceEntry, file_sites: list[SiteKey]
    ) -> None:
        file_owners = {site[0] for site in file_sites}
        is_owned = len(file_owners) == 1 and not file_sites[0][1].isdigit()
        owner = file_owners.pop() if is_owned else self._index.find_owner(entry)
        properties = replace(rows, name="", frame=rows.frame.schema)  # type: ignore[arg-type]
        key = (repr(properties), owner, *file_sites)
        self._labelled.setdefault(key, _LabelledRows(owner, file_sites)).parts.append(rows)

    def _assign_labelled_rows(self, labelled: _LabelledRows) -> None:
        first = labelled.parts[0]
        groups = pl.concat(part.frame for part in labelled.parts).partition_by(
            SITE_COLUMN, as_dict=True
        )
        for (label,), frame in groups.items():
            owner, is_interpolated, site = label.partition(SITE_KEY_SEPARATOR)
            if is_interpolated and (owner, site) in self._positions:
                sites = [(owner, site)] if labelled.owner in (None, owner) else []
            else:
                sites = self._index.match_label(label, labelled.owner)
                sites = sites or labelled.file_sites * (len(groups) == 1)
            if sites:
                self._assign_rows(replace(first, frame=frame), sites)
            elif not is_interpolated:
                self._reading.unmatched_labels.append(label)

    def _assign_rows(self, rows: ForecastRows, sites: list[SiteKey]) -> None:
        columns = [column for column in rows.frame if column.name != SITE_COLUMN]
        for owner, site in sites:
            if owner in self._tables:
                self._budget.reserve_values(rows.frame.height * rows.frame.width)
                labels = pl.Series(SITE_COLUMN, [site]).new_from_index(0, rows.frame.height)
                self._parts[owner].append(replace(rows, frame=pl.DataFrame([labels, *columns])))

    def _assign_unmatched_files(self) -> None:
        """Give the only site the files that name none, unless they are of several locations."""
        sites, unmatched = self._index.sites, self._unmatched
        labels = list(dict.fromkeys(Path(rows.name).name for rows in unmatched))
        stems = {re.sub(r"\d{4}[-_\dT]*", "", label) for label in labels}
        if len(sites) == len(stems) == 1 and not (self._parts or self._has_named_file):
            for rows in unmatched:
                self._assign_rows(rows, sites)
        else:
            self._reading.unmatched_labels += labels

    def _build_archive(self, owner: str, parts: list[ForecastRows]) -> None:
        clock = OwnerClock(owner, self._tables[owner], self._job.timezone, self._reading.notes)
        parts = [clock.convert_rows(rows) for rows in parts if rows.frame.height]
        archive = parts and assembly.build_archive(parts, self._job.nwp_variables, self._budget)
        if archive:
            if not any(runs.leads.any() for runs in archive.sites.values()):
                raise SkerryError(
                    f"{parts[0].name}: Every lead is 0, so it holds analyses and no forecasts. "
                    "Give --nwp runs whose valid times are later than their issue times."
                )
            for site, runs in archive.sites.items():
                archive.sites[site] = replace(runs, position=self._positions.get((owner, site)))
            self._reading.archives[owner] = archive

    @staticmethod
    def _extract_label(path_remainder: str, owner: str | None = None) -> str:
        """Return what is left of a file's path without its site, owner and dates, such as 'gfs'."""
        excluded = {*_NON_MODEL_WORDS, *names.tokenize_name(owner or "")}
        words = (word for word in names.tokenize_name(path_remainder) if word not in excluded)
        return " ".join(word for word in words if not _DATE_WORD_PATTERN.fullmatch(word))
