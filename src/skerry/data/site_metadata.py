"""Read station lists: each site's position, elevation and other attributes."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import directories, files, names, raw_tables, sources, type_inference, units
from skerry.data.site_detection import normalize_labels
from skerry.data.site_matching import (
    LATITUDE_PATTERN,
    LONGITUDE_PATTERN,
    SiteIndex,
    SiteKey,
    find_site_column,
)
from skerry.data.table import SITE_COLUMN, RawTable, Table
from skerry.errors import SkerryError, format_list

LATITUDE, LONGITUDE, ELEVATION = "latitude", "longitude", "elevation"
_STANDARD_NAME_PATTERNS = {
    LATITUDE: LATITUDE_PATTERN,
    LONGITUDE: LONGITUDE_PATTERN,
    ELEVATION: r"(?:\w+ )?(?:elev|elevation|alt|altitude|altitud|\w*ho?e?he)(?: m| ft| masl)?",
}
_STATION_LIST_PATTERN = re.compile(
    r"(?i)station|site|location|gauge|farm|meta|coord|position|estac|stasjon|standort"
)
_MAX_STATION_LIST_BYTES = 20_000_000

type AttributesByOwner = dict[str, dict[str, dict[str, float]]]
"""By owner, site and attribute."""


@dataclass
class SiteMetadata:
    attributes: AttributesByOwner = field(default_factory=dict)

    def add_defaults(self, known: AttributesByOwner, index: SiteIndex) -> None:
        """Take from `known` the attributes that a site of `index` lacks."""
        owners_by_site = Counter(site for sites in known.values() for site in sites)
        unique = {
            s: row for sites in known.values() for s, row in sites.items() if owners_by_site[s] == 1
        }
        for owner, site in index.sites:
            own = known.get(owner, {})
            # An owner's only site has another name in a frame than in a file.
            is_only_site = len(own) == len(index.sites_by_owner[owner]) == 1 and site == owner
            if row := next(iter(own.values())) if is_only_site else own.get(site, unique.get(site)):
                sites = self.attributes.setdefault(owner, {})
                sites[site] = row | sites.get(site, {})

    def get_attributes(self, owner: str) -> pl.DataFrame | None:
        """Return the owner's `Table.site_attributes`."""
        rows = [{SITE_COLUMN: site, **row} for site, row in self.attributes.get(owner, {}).items()]
        return pl.from_dicts(rows, infer_schema_length=None) if rows else None

    def get_positions(self) -> dict[SiteKey, tuple[float, float]]:
        return {
            (owner, site): (row[LATITUDE], row[LONGITUDE])
            for owner, sites in self.attributes.items()
            for site, row in sites.items()
            if LATITUDE in row and LONGITUDE in row
        }

    def describe_missing_sites(self, index: SiteIndex) -> list[str]:
        missing = [
            site for owner, site in index.sites if site not in self.attributes.get(owner, ())
        ]
        if not missing or not self.attributes:
            return []
        return [f"The site metadata has no row for {format_list(missing, 5)}."]


def collect_site_attributes(table: Table) -> dict[str, dict[str, float]]:
    """Return, by site, what a model keeps to predict without the site metadata."""
    sites: dict[str, dict[str, float]] = {}
    for site, runs in (table.nwp.sites if table.nwp else {}).items():
        if runs.position:
            sites[site] = dict(zip((LATITUDE, LONGITUDE), runs.position, strict=True))
    for row in () if table.site_attributes is None else table.site_attributes.to_dicts():
        site = row.pop(SITE_COLUMN)
        known = {name: value for name, value in row.items() if value is not None}
        sites[site] = sites.get(site, {}) | known
    return sites


def read_site_metadata(
    source: Any, neighbours: list[Any], options: ReaderOptions, index: SiteIndex
) -> SiteMetadata:
    """Read `source` or, if it is None, the station lists beside the files of `neighbours`."""
    metadata = SiteMetadata()
    if source is not None:
        _read_source(source, options, index, metadata)
        return metadata
    for path in dict.fromkeys(_find_station_lists(neighbours)):
        with suppress(SkerryError):  # Only its name suggested that it is a station list.
            _read_source(path, options, index, metadata)
    return metadata


def is_station_list_name(stem: str) -> bool:
    return bool(_STATION_LIST_PATTERN.search(stem))


def _find_station_lists(source: Any) -> Iterator[Path]:
    if isinstance(source, list | tuple | Mapping) and not files.is_xarray(source):
        for item in source.values() if isinstance(source, Mapping) else source:
            yield from _find_station_lists(item)
    elif isinstance(source, str | os.PathLike) and (root := Path(source).expanduser()).exists():
        root, inner_paths = root.absolute(), list[Path]()
        if root.is_dir():
            inner_paths = sorted(directories.walk_directory(root))
        for path in [*inner_paths, *sorted(root.parent.glob("*"))]:
            is_table = path.suffix.lower() in files.TABLE_SUFFIXES and not path.name.startswith(".")
            # A numbered file, such as station_12.csv, holds a site's observations.
            has_name = is_station_list_name(path.name) and not re.search(r"\d", path.stem)
            is_file = is_table and has_name and path.is_file()
            if is_file and path.stat().st_size < _MAX_STATION_LIST_BYTES:
                yield path


def _read_source(
    source: Any, options: ReaderOptions, index: SiteIndex, metadata: SiteMetadata
) -> None:
    if isinstance(source, Mapping):
        raise SkerryError("site_metadata must be a path or a frame with a row for each site.")
    for entry in sources.list_source_entries(source, options, (), []):
        with files.prefix_errors(entry.name):
            raw_table = next(iter(entry.open().values()))
            owners = (index.match_label(label) for label in (entry.owner, entry.parent) if label)
            owner = next((sites[0][0] for sites in owners if sites), None)
            for site, row in _parse_station_list(raw_table, index, owner).items():
                known = metadata.attributes.setdefault(site[0], {}).setdefault(site[1], {})
                known |= row | known


def _parse_station_list(
    raw_table: RawTable, index: SiteIndex, owner: str | None
) -> dict[SiteKey, dict[str, float]]:
    raw_tables.prepare_raw_table(raw_table)
    site_column, options = find_site_column(raw_table, index.keys), raw_table.options
    if site_column:
        labels = normalize_labels(raw_table.frame[site_column]).fill_null("").to_list()
    elif raw_table.frame.height == len(index.sites) == 1:
        labels = index.describe_sites()
    else:
        raise SkerryError(
            f"No column names the sites {format_list(index.describe_sites(), 5)}. "
            "Add a column site."
        )
    columns = raw_table.list_data_columns()
    owner_column = options.owner and names.match_column(options.owner, columns)
    owners = (
        normalize_labels(raw_table.frame[owner_column]) if owner_column else [owner] * len(labels)
    )
    excluded = {
        site_column,
        *raw_table.sites,
        *names.find_existing_columns(options.ignore, columns),
    }
    values = _parse_attributes(raw_table, [name for name in columns if name not in excluded])
    rows: dict[SiteKey, dict[str, float]] = {}
    for label, row_owner, cells in zip(labels, owners, values.iter_rows(named=True), strict=True):
        row = {name: value for name, value in cells.items() if value is not None}
        for site in index.match_label(
            label, row_owner if row_owner in index.sites_by_owner else None
        ):
            if abs(row.get(LATITUDE, 0)) > 90 or abs(row.get(LONGITUDE, 0)) > 360:
                raise SkerryError(f"The position of {label} is not in decimal degrees.")
            if rows.setdefault(site, row) != row:
                raise SkerryError(f"It has different rows for {label}. Keep one for each site.")
    if not rows:
        raise SkerryError(
            f"It matches no site. It names {format_list(labels, 5)}, and the sites are "
            f"{format_list(index.describe_sites(), 5)}."
        )
    return rows


def _parse_attributes(raw_table: RawTable, columns: list[str]) -> pl.DataFrame:
    """Return the numeric ones of `columns`, with standard names for position and elevation."""
    if columns:
        type_inference.parse_value_columns(raw_table, columns)
    attributes: dict[str, pl.Expr] = {}
    for name in columns:
        if raw_table.column_types[name] == "text" or names.is_unnamed_column(name):
            continue
        patterns = _STANDARD_NAME_PATTERNS.items()
        matches = (key for key, pattern in patterns if names.matches_pattern(name, pattern))
        new_name = next((key for key in matches if key not in attributes), name)
        value = pl.col(name).replace([-999.0, -9999.0, -999.9], None)
        if new_name == ELEVATION and (unit := units.extract_unit_from_name(name)):
            value = units.convert_units(value, name, unit, "m")
        attributes[new_name] = pl.when(value.is_finite()).then(value)
    if not attributes:
        raise SkerryError("It has no numeric column, such as latitude, longitude or elevation.")
    return raw_table.frame.select(**attributes)
