"""Normalize column names and match user-supplied names against them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache

from skerry.data.unit_parser import BRACKETS_PATTERN, parse_unit, split_unit_suffix
from skerry.errors import UnknownColumnError, format_list, format_suggestion

_PRECIPITATION_PATTERN = (
    r"rain|\w*(rainfall|precip|snowfall|niederschlag)\w*|(daily|hourly|total|cum)rain\w*|prcp|prec"
    r"|prectot\w*|chuva|lluvia|pluie|pioggia|neerslag|nedb[oø]r\w*|nederbord\w*|rsk|rr1?"
    r"|\w*(降水|雨量)\w*"
)


def normalize_name(name: str) -> str:
    """Collapse the whitespace in `name` and apply Unicode NFC normalization."""
    return " ".join(unicodedata.normalize("NFC", name).split())


@lru_cache(1 << 14)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Split `name` into lowercase words without accents."""
    name = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name))
    return tuple(re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", name).casefold()))


@lru_cache(1 << 14)
def compute_name_key(name: str) -> str:
    """Return a key that is equal for all spellings of `name`, such as PM2.5, pm25 and 'PM2_5 '."""
    return "".join(tokenize_name(name)) or name


def strip_bracketed_text(name: str) -> str:
    """Remove bracketed units and remarks from `name`, unless nothing would remain."""
    return BRACKETS_PATTERN.sub("", name) or name


def compute_unitless_key(name: str) -> str:
    """Return a key that is also equal for TEMP, 'TEMP (°C)' and temp_degC."""
    return compute_name_key(split_unit_suffix(name)[0])


def _join_words(name: str) -> str:
    return " ".join(tokenize_name(strip_bracketed_text(name)))


def contains_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches whole words of `name`, ignoring bracketed text."""
    return bool(re.search(rf"\b(?:{pattern})\b", _join_words(name)))


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches all of the tokenized `name`, ignoring bracketed text."""
    return bool(re.fullmatch(pattern, _join_words(name)))


class NameIndex:
    """An index of columns by normalized spelling, for constant-time lookups."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = list(columns)
        self._exact = set(self.columns)
        self._groups: dict[Callable[[str], str], dict[str, list[str]]] = {}

    def find_column(self, name: str) -> str | None:
        """Return the column that uniquely matches `name`, or None."""
        if name in self._exact:
            return name
        matches = self._get_groups(_fold_case).get(_fold_case(name), [])
        if len(matches) != 1:
            matches = self._get_groups(compute_name_key).get(compute_name_key(name), [])
        if len(matches) != 1:
            matches = self.find_ignoring_units(name)
        # Files may spell one unit in several ways.
        spellings, stems = (
            {*map(key, matches)} for key in (compute_name_key, compute_unitless_key)
        )
        is_unique = len(spellings) == len(matches) and len(stems) == 1 and _have_same_unit(*matches)
        return matches[0] if is_unique else None

    def find_ignoring_units(self, name: str) -> list[str]:
        """Return the columns that equal `name` once they, or it, lose a unit or a remark."""
        for normalize in (_compute_unbracketed_key, compute_unitless_key):
            if matches := self._get_groups(normalize).get(compute_name_key(name)):
                return matches
        # Not for temp_f, which is as likely to be a second column beside temp.
        has_brackets = BRACKETS_PATTERN.search(name)
        matches = self._get_groups(compute_unitless_key).get(compute_unitless_key(name), [])
        return [column for column in matches if has_brackets and _have_same_unit(name, column)]

    def split_names(self, texts: Iterable[str]) -> list[str]:
        """Split `texts` at commas, except for those that already match a column."""
        parts = (
            [text] if "," not in text or self.find_column(text) else text.split(",")
            for text in texts
        )
        return [
            name if name in self._exact else name.strip() for part in parts for name in part if name
        ]

    def _get_groups(self, normalize: Callable[[str], str]) -> dict[str, list[str]]:
        if normalize not in self._groups:
            groups = self._groups[normalize] = defaultdict(list)
            for column in self.columns:
                groups[normalize(column)].append(column)
        return self._groups[normalize]


def _fold_case(name: str) -> str:
    return normalize_name(name).casefold()


def _have_same_unit(*names: str) -> bool:
    """Return whether the `names` that state a unit all state the same."""
    return len({parse_unit(unit) for _, unit in map(split_unit_suffix, names) if unit}) < 2


def _compute_unbracketed_key(name: str) -> str:
    return compute_name_key(strip_bracketed_text(name))


def match_column(name: str, available: Iterable[str]) -> str | None:
    """Return the column in `available` that uniquely matches `name`.

    Use NameIndex for many names.
    """
    return NameIndex(available).find_column(name)


def build_spelling_renames(
    columns: Collection[str], expected_names: Collection[str]
) -> dict[str, str]:
    """Map `columns` to the `expected_names` that they match unambiguously in another spelling."""
    renames: dict[str, str] = {}
    for compute_key in (compute_name_key, compute_unitless_key):
        absent_names = {*expected_names} - {*columns, *renames.values()}
        spellings = {compute_key(name): name for name in sorted(absent_names)}
        key_counts = Counter(map(compute_key, columns))
        for name in {*columns} - {*expected_names, *renames}:
            if (key := compute_key(name)) in spellings and key_counts[key] == 1:
                renames |= {name: spellings[key]} if _have_same_unit(name, spellings[key]) else {}
    return renames


def find_canonical_spellings(column_lists: Iterable[Collection[str]]) -> set[str]:
    """Return each column's most frequent spelling, with no unit if `column_lists` differ in it."""
    counts: Counter[str] = Counter()
    coexisting_keys: set[str] = set()  # Columns of one list, such as count_m and count_f.
    for columns in column_lists:
        counts.update(iter(columns))
        key_counts = Counter(map(compute_unitless_key, columns))
        coexisting_keys.update(key for key, count in key_counts.items() if count > 1)
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name, _ in counts.most_common():
        groups[compute_unitless_key(name)].setdefault(compute_name_key(name), name)
    spellings: set[str] = set()
    for key, group in groups.items():
        variants = list(group.values())
        is_merged = len(variants) > 1 and key not in coexisting_keys
        spellings.update(
            [group.get(key, split_unit_suffix(variants[0])[0])] if is_merged else variants
        )
    return spellings


def find_existing_columns(requested_names: Iterable[str], available: Iterable[str]) -> list[str]:
    """Return the columns in `available` that match `requested_names`, skipping unmatched names."""
    index = NameIndex(available)
    matches = map(index.find_column, index.split_names(requested_names))
    return list(dict.fromkeys(name for name in matches if name is not None))


def resolve_columns(
    requested_names: Sequence[str], available: Iterable[str], setting: str
) -> list[str]:
    """Return the columns in `available` that match `requested_names`.

    Raise UnknownColumnError, naming `setting`, if a name is missing or ambiguous.
    """
    index = NameIndex(available)
    available = index.columns
    for name in index.split_names(requested_names):
        if index.find_column(name) is None:
            summary = f"No single column matches {name!r} for {setting}."
            if candidates := index.find_ignoring_units(name):
                raise UnknownColumnError(
                    f"For {setting}, {name!r} could be {' or '.join(map(repr, candidates))}. "
                    f"Name one or, if owners' units differ, choose with --units '{name}=UNIT'.",
                    summary,
                )
            raise UnknownColumnError(
                f"There is no column {name!r} for {setting}.{format_suggestion(name, available)} "
                f"The columns are: {format_list(available, 30)}.",
                summary,
            )
    return find_existing_columns(requested_names, available)


def split_column_names(requested_names: Iterable[str], available: list[str]) -> list[str]:
    """Split `requested_names` at commas, except for those that match a column in `available`."""
    return NameIndex(available).split_names(requested_names)


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Normalize `names` and make them non-empty and unique: Status, Status_2, column_3."""
    name_counts: dict[str, int] = {}
    for position, raw_name in enumerate(names, 1):
        name = base_name = normalize_name(raw_name) or f"column_{position}"
        if re.fullmatch(r"\*|\^.*\$", name):  # Polars would treat it as a column selector.
            name = base_name = f"{name}_"
        while name in name_counts:
            name_counts[base_name] += 1
            name = f"{base_name}_{name_counts[base_name]}"
        name_counts[name] = 1
    return list(name_counts)


def parse_period_hours(name: str) -> int | None:
    """Return the averaging period that a `name` such as 'O3 (8h)' or MDA8 states."""
    pattern = r"(?<!\d)(1|3|6|8|12|24) ?(?:h|hr|hour)s?(?:max|avg|mean|\b)|mda ?(1|8)\b"
    match = re.search(pattern, " ".join(tokenize_name(name)))
    return int(match[1] or match[2]) if match else None


def is_precipitation_name(name: str) -> bool:
    return contains_pattern(name, _PRECIPITATION_PATTERN)


def is_unnamed_column(name: str) -> bool:
    return bool(re.fullmatch(r"column_\d+|Unnamed: \d+|__index_level_\d+__", name))
