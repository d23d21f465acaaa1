"""Detect site columns, and assign each row to a site and an owner."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import cast

import polars as pl

from skerry.config.reader_options import ReaderOptions
from skerry.data import names, time_columns
from skerry.data.table import (
    OWNER_COLUMN,
    SITE_COLUMN,
    TIME_COLUMN,
    NoTableError,
    RawTable,
    SourceEntry,
)
from skerry.errors import SkerryError

_SITE_COLUMN_PATTERN = (
    r"(weather ?)?stations?(id|name|code|nummer|nr)?|stn|sta|site(id|name|code|no)?|locations?(id)?"
    r"|farm|buoy|gauge|stasjon|estacao|estacion|stazione|stacja|messstelle|standort|lokalitet\w*"
    r"|num poste|sampling ?point|站点|地点"
)
_SUBSITE_COLUMN_PATTERN = r"cage|pen|pond|tank|merd|sensor|device|monitor|well|plot"
_AREA_COLUMN_PATTERN = (
    r"city|town|county|region|district|state|province|country|municipality|fylke|cidade|ciudad"
    r"|ville|stadt|airport|origin|name|navn|nome|nombre|id|code|城市"
)
_NAME_QUALIFIER_PATTERN = (
    r"(?:(?:id|name|code|no|nr|num|number|common|local|ref|aqs|wmo|de|da|codigo|nome) ?)*"
)
_IDENTIFIER_PATTERN = r"\w*(id|code|kode|nummer)|codigo|no|nr|num|number"
_COORDINATE_PATTERN = r"depth|dybde|tiefe|profondeur|profundidade?|lat(itude)?|lon(gitude)?"
_FLAG_PATTERN = r"\w*(flag|status|qual|type|source|method|comment|remark|note)\w*|qc|tz|zone"
MAX_DUPLICATE_FRACTION = 0.15
"""If more rows than this repeat a site and time, they are not measurements that were repeated."""

_ASCII_PUNCTUATION_TABLE = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


@lru_cache(1 << 14)
def _matches_column_pattern(column: str, pattern: str) -> bool:
    qualifier = _NAME_QUALIFIER_PATTERN
    return names.matches_pattern(column, rf"{qualifier}(?:{pattern}) ?{qualifier}")


def _is_site_column_name(column: str) -> bool:
    return _matches_column_pattern(column, _SITE_COLUMN_PATTERN)


def is_site_identifier_name(column: str) -> bool:
    """Return whether `column` may identify sites, as `zone_id`, `cage` and `city` may."""
    patterns = (
        _SITE_COLUMN_PATTERN,
        _SUBSITE_COLUMN_PATTERN,
        _AREA_COLUMN_PATTERN,
        r"\w+ ?id|zone",
    )
    return _matches_column_pattern(column, "|".join(patterns))


def is_label_column(column: str, options: ReaderOptions) -> bool:
    """Return whether `column` holds site or owner labels, which stay strings (007 is not 7)."""
    configured_columns = [name for name in (options.owner, options.site) if name]
    return _is_site_column_name(column) or bool(
        configured_columns and names.find_existing_columns(configured_columns, [column])
    )


def is_measurement(column: pl.Series) -> bool:
    """Return whether `column` holds many distinct decimals, although it is named like `gauge`."""
    cells = [str(cell) for cell in column[:50].to_list()]
    is_decimal = (re.fullmatch(r"\s*-?\d{1,4}[.,]\d*[1-9]0*\s*", cell) for cell in cells)
    return len(set(cells)) > 0.4 * len(cells) > 4 and sum(map(bool, is_decimal)) > len(cells) / 2


def normalize_labels(column: pl.Series) -> pl.Series:
    """Convert `column` to labels, merging variants such as Leeds, 'leeds ' and 'Leeds.'."""
    if column.dtype.is_float():
        column = column.fill_nan(None)
    if len(column) < 1000:
        counts = Counter(cell for cell in column.to_list() if cell is not None)
    else:
        groups = column.to_frame("raw").lazy().drop_nulls().group_by("raw").len()
        counts = Counter(dict(groups.collect().rows()))
    cells = sorted(counts, key=lambda cell: (counts[cell], cell), reverse=True)
    spellings: dict[str, str] = {}
    normalized_labels = []
    for cell in cells:
        label = names.normalize_name(re.sub(r"^(\d+)\.0$", r"\1", str(cell)))
        ascii_label = unicodedata.normalize("NFKC", label).translate(_ASCII_PUNCTUATION_TABLE)
        label_key = ascii_label.casefold().rstrip(".")
        normalized_labels.append(spellings.setdefault(label_key, label) or None)
    if normalized_labels == cells:
        return column if column.dtype == pl.String else column.cast(pl.String)
    return column.replace_strict(cells, normalized_labels, default=None, return_dtype=pl.String)


def _get_label_column(raw_table: RawTable, name: str) -> pl.Series:
    """Return column `name` as labels. Those matching `is_label_column` are already normalized."""
    column = raw_table.frame[name]
    is_normalized = column.dtype == pl.String and is_label_column(name, raw_table.options)
    return column if is_normalized else normalize_labels(column)


def detect_site_columns(
    raw_table: RawTable, candidate_columns: list[str], key_columns: list[str], timed: bool
) -> list[str]:
    """Return the `candidate_columns` that, with `key_columns` and the time, identify each row."""
    frame = raw_table.frame
    if TIME_COLUMN in frame and frame.height > 100_000:
        sampled_times = frame[TIME_COLUMN].gather_every(frame.height // 200 | 1)
        frame = frame.lazy().filter(pl.col(TIME_COLUMN).is_in(sampled_times.implode())).collect()
    candidates = [name for name in candidate_columns if frame[name].count() > frame.height / 2]
    # Two sites may share a name, but not an id.
    candidates.sort(key=lambda name: not names.contains_pattern(name, _IDENTIFIER_PATTERN))

    def filter_by_name(pattern: str) -> list[str]:
        return [name for name in candidates if _matches_column_pattern(name, pattern)]

    @cache
    def count_unique(*columns: str) -> int:
        unique_columns = list(dict.fromkeys([*key_columns, *columns]))
        return frame[unique_columns].n_unique() if unique_columns else 1

    def count_duplicates(columns: list[str]) -> int:
        return frame.height - count_unique(*columns, TIME_COLUMN)

    def extend_columns(columns: list[str], options: list[str]) -> list[str]:
        """Add up to three of `options`, each removing at least a tenth of the duplicates."""
        for _ in range(3):
            if not options or not (duplicate_count := count_duplicates(columns)):
                break
            best_column = min(options, key=lambda name: count_duplicates([*columns, name]))
            if count_duplicates([*columns, best_column]) <= 0.9 * duplicate_count:
                columns = [*columns, best_column]
        return columns

    @cache
    def measure_density(*columns: str) -> float:
        time, keys = pl.col(TIME_COLUMN), dict.fromkeys([*key_columns, *columns])
        series = frame.with_columns(time.rank("dense")).group_by(pl.lit(0), *keys)
        counts = series.agg(__used__=time.n_unique(), __span__=time.max() - time.min() + 1)
        return float(counts["__used__"].sum()) / float(counts["__span__"].sum())

    def is_persistent(name: str) -> bool:
        """Return whether each value of `name` has consecutive times, unlike a measurement's."""
        return measure_density(*sites, name) > 0.5 * measure_density(*sites)

    text_columns = [name for name in candidates if raw_table.column_types[name] == "text"]
    sites = [name for name in text_columns if _is_site_column_name(name)][:1]
    if not timed or TIME_COLUMN not in frame:
        return sites or filter_by_name(_SUBSITE_COLUMN_PATTERN)[:1]
    if frame[TIME_COLUMN].n_unique() == frame.height or not count_duplicates(sites):
        return sites
    candidates = [name for name in candidates if frame[name].n_unique() <= frame.height / 2]
    candidates = [name for name in candidates if not time_columns.list_named_roles(name)]
    site_patterns = (_SITE_COLUMN_PATTERN, _SUBSITE_COLUMN_PATTERN, _AREA_COLUMN_PATTERN)
    sites = extend_columns(sites, filter_by_name("|".join(site_patterns)))
    duplicate_fraction = count_duplicates(sites) / frame.height
    if duplicate_fraction < 0.05:
        return sites
    text_columns = [name for name in text_columns if name in candidates]
    coordinates = [name for name in candidates if names.contains_pattern(name, _COORDINATE_PATTERN)]
    if duplicate_fraction > MAX_DUPLICATE_FRACTION:
        ids = [name for name in candidates if names.contains_pattern(name, _IDENTIFIER_PATTERN)]
        tiers = [text_columns, [*ids, *coordinates, *filter(is_persistent, candidates)]]
    else:  # The duplicates may be true repeats, which a flag also tells apart.
        labels = (name for name in text_columns if not names.contains_pattern(name, _FLAG_PATTERN))
        tiers = [[*filter(is_persistent, [*([] if sites else labels), *coordinates])]]
    extended_sites = sites
    for tier in tiers:
        extended_sites = extend_columns(extended_sites, tier)
        is_unique = count_duplicates(extended_sites) <= frame.height * duplicate_fraction / 10
        if is_unique and count_unique(*extended_sites) <= frame.height / 3:
            if (name := raw_table.ambiguous_column) in extended_sites and name not in coordinates:
                raise SkerryError(
                    f"{name} tells apart the rows of one date, and could be a part of the time or "
                    f"a site. Say which with --time '{raw_table.inferred_settings['time']},{name}' "
                    f"or --site '{','.join(extended_sites)}'."
                )
            return extended_sites
    return sites


def assign_sites_and_owners(
    raw_table: RawTable, entry: SourceEntry, title: str, known_owners: Collection[str]
) -> None:
    """Add site and owner columns to `raw_table`.

    `title` is the worksheet title, or '' unless the workbook has several.
    """
    frame, owner_column, site_columns = raw_table.frame, raw_table.owner_column, raw_table.sites
    label = _derive_file_label(raw_table, entry.stem, known_owners) or entry.parent
    raw_table.owner = entry.owner or label
    if owner_column and (null_count := frame[owner_column].null_count()):
        if entry.has_explicit_owner or raw_table.options.expected_columns:
            frame = frame.with_columns(pl.col(owner_column).fill_null(raw_table.owner))
        elif null_count == frame.height:
            raise NoTableError(f"{owner_column} is empty in every row.")
        else:
            frame = frame.drop_nulls(owner_column)
            raw_table.note_dropped_rows(null_count, f"with no {owner_column}")
        raw_table.frame = frame
    if raw_table.options.owner and not owner_column and not entry.owner:
        raw_table.notes.append(
            f"There is no column {raw_table.options.owner}, so the file is an owner."
        )
    if owner_column and not entry.has_explicit_owner:
        frame = frame.hstack([_get_label_column(raw_table, owner_column).alias(OWNER_COLUMN)])
    elif owner_column and owner_column not in site_columns and frame[owner_column].n_unique() > 1:
        site_columns = [owner_column, *site_columns]

    label_names = site_columns or filter(None, [owner_column])
    if label_columns := [_get_label_column(raw_table, name) for name in label_names]:
        site = pl.lit(label_columns[0])
        if label_columns[1:]:
            site = pl.concat_str(label_columns, separator=" / ", ignore_nulls=True)
        site = site.fill_null(label) if label_columns[0].null_count() else site
    else:
        path = [_strip_dates(raw_table, entry.subdirectory), label, _strip_dates(raw_table, title)]
        site = pl.lit("/".join(dict.fromkeys(filter(None, path))))
    raw_table.frame = frame.with_columns(site.alias(SITE_COLUMN))


def _derive_file_label(raw_table: RawTable, stem: str, known_owners: Collection[str]) -> str:
    """Derive a short site label from the file's `stem` and contents, independent of other files."""
    if stem in known_owners:
        return stem
    for name in filter(_is_site_column_name, raw_table.frame.columns):
        if (column := raw_table.frame[name])[0] and (column == column[0]).all():
            label = _get_label_column(raw_table, name)[0]
            # A suffix after the station name may distinguish files, unless it is only dates.
            words = re.escape(" ".join(names.tokenize_name(label)))
            suffix_pattern = rf"(^| ){words}( \d{{4,}}( \d+| to)*)?$"
            stem_match = re.search(suffix_pattern, " ".join(names.tokenize_name(stem)))
            if label in known_owners or (stem_match and len(label) > 2):
                return label
    return _strip_dates(raw_table, stem)


def _strip_dates(raw_table: RawTable, name: str) -> str:
    """Remove the dates of `raw_table`'s time range from `name`, so a site's files share a label."""
    time = raw_table.frame.get_column(TIME_COLUMN, default=pl.Series())
    if not time.count() or not re.search(r"\d", name):
        return name
    first_time, last_time = cast(tuple[datetime, datetime], (time.min(), time.max()))
    years = f"{first_time.year}|{last_time.year}|{(last_time - timedelta(days=1)).year}"
    month = rf"[-_.]?(?:(?:0[1-9]|1[0-2])[-_.]?[0-3]\d|{first_time.month:02}|{last_time.month:02})"
    date = rf"(?:\d\d-\d\d-)?(?:{years})(?:{month})?"
    date_range_pattern = rf"(?<![^\W_]){date}(?:[-_ ](?:(?:to|a)[-_ ])?{date})?(?![^\W_])"
    name = re.sub(date_range_pattern, "", name, flags=re.I)
    return re.sub(r"([-_ .])[-_ .]+", r"\1", name).strip("-_ ./")
