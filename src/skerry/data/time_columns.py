"""Enumerate the sets of columns that could hold a table's time, and select the consistent one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import starmap

import polars as pl

from skerry.data import dates, names
from skerry.data.dates import MICROSECONDS_PER_DAY
from skerry.data.table import sample_rows
from skerry.errors import SkerryError

ColumnsByRole = dict[str, str]
"""The column for each role: `stamp` (a whole date), or `year`, `month`..., `hour`, `minute`."""

_TIMESTAMP_COLUMN_PATTERN = (
    r"date\w*|time(stamps?)?|datum\w*|data|fecha\w*|dato|tid|zeit\w*|day|dt|ts|epoch|unix\w*|utc"
    r"|(tm?)?stamp|m?jd|period|month|week|yy(yy)?mm\w*|aaaamm\w*|\w*(日期|时间|時間|日時|年月日|일시)"
)
# A timestamp with such a name is an attribute of the row, if another column holds a time.
_SECONDARY_TIME_PATTERN = (
    r"\w*(max|min)(imum|ima)?|tm[xn]|peak|gust|sun(rise|set)|modified|updated?"
    r"|change|lab|analysis|analy[sz]ed|issued?|published|received|inserted|uploaded|reported"
)
_COMPONENT_PATTERNS = {
    "year": r"year|yr|yyyy|yy|ano|anno|annee|an|jahr|jaar|ar|aar|rok|vuosi|aasta|yil|год|年份?|년",
    "month": r"month|mon|mo|mm|mes|mese|mois|monat|maand|maned|manad|月",
    "day": r"day|dy|dd|da|dia|jour|giorno|tag|dag|day of month|日",
    "doy": r"doy|day ?of ?(the )?year|yday|jday|julian ?day",
    "week": r"week|wk|iso week|uke|uge|woche|kw|semana|semaine|settimana|vecka|viikko|vika",
    "hour": r"hour|hr|hh|hh24|hhmm|hrmn|hora|heure|ora|stunde|uur|time|tid|zeit|uhrzeit|小?[时時]",
    "minute": r"minutes?|min|mn|mi|mm|minuto|分",
    "second": r"seconds?|sec|ss",
}
_QUALIFIED_NAME_TEMPLATE = (
    r"(?:(?:local|utc|gmt|lst|obs|start) )?(?:{})(?: (?:utc|gmt|local|lst|code|kode|ending))?"
)
_COMPONENT_RANGES = {"year": (1600, 2200), "month": (1, 12), "day": (1, 31), "doy": (1, 367)}
_DATE_ROLES = ("year", "month", "day", "doy", "week")
# The orders in which adjacent columns hold a date, regardless of their names.
_DATE_TEMPLATES = [
    ("year", "doy", "month", "day"),
    ("year", "month", "day"),
    ("day", "month", "year"),
    ("month", "day", "year"),
    ("year", "month"),
    ("year", "doy"),
    ("year",),
]
_CYCLE_DAYS = {"hour": 1, "minute": 1 / 24, "second": 1 / 1440}
_CONTIGUOUS_ROW_COUNT = 1000
IDENTIFIER_PATTERN = r"\w*id|code|no|nr|num|number|station|site"


@dataclass
class TimeColumnRoles:
    columns_by_role: ColumnsByRole = field(default_factory=dict)
    redundant_columns: list[str] = field(default_factory=list)
    """Other columns that duplicate the time information."""
    ambiguous_column: str | None = None
    """The adjacent column, if it could be a finer part of the time but gives no regular step."""


def detect_time_columns(
    frame: pl.DataFrame, is_configured: bool, timed: bool, labels: list[pl.Series]
) -> TimeColumnRoles:
    """Return the time roles of `frame`'s columns. If `is_configured`, any names are accepted.

    `labels` has the site columns that are known by name, for the same rows.
    """
    search = _TimeSearch(frame, is_configured, labels)
    candidates = [search.add_time_of_day(roles) for roles in search.iterate_dates(timed)]
    if not candidates:
        return TimeColumnRoles()
    roles = search.select_candidate(candidates) if candidates[1:] else candidates[0]
    redundant_columns = search.list_time_columns(roles)
    return TimeColumnRoles(roles, redundant_columns, search.find_ambiguous_column(roles))


def list_time_like_columns(frame: pl.DataFrame, roles: TimeColumnRoles) -> list[str]:
    return _TimeSearch(frame, False, []).list_time_columns(roles.columns_by_role)


@lru_cache(1 << 14)
def is_time_column_name(name: str) -> bool:
    """Return whether `name` suggests a timestamp, a date component or an hour."""
    roles = {*list_named_roles(name)} - {"minute", "second"}
    return bool(roles) or names.contains_pattern(name, _TIMESTAMP_COLUMN_PATTERN)


@lru_cache(1 << 14)
def list_named_roles(name: str) -> list[str]:
    return [
        role
        for role, pattern in _COMPONENT_PATTERNS.items()
        if names.matches_pattern(name, _QUALIFIED_NAME_TEMPLATE.format(pattern))
    ]


class _TimeSearch:
    """The candidate times of a sample of rows, and the consistency checks on them."""

    def __init__(self, frame: pl.DataFrame, is_configured: bool, labels: list[pl.Series]) -> None:
        self.is_configured, self.labels = is_configured, labels
        self.sample, self.columns = sample_rows(frame, _CONTIGUOUS_ROW_COUNT), frame.columns
        self.timestamps: dict[str, pl.Series] = {}
        self.clock_columns, self.other_columns = list[str](), list[str]()
        for column in self.sample:
            if column.count() < (1 if is_configured else len(column) / 2) or column.dtype == bool:
                continue
            if (timestamps := _try_parse_timestamps(column, is_configured)) is not None:
                self.timestamps[column.name] = timestamps
            elif dates.is_time_of_day(column.drop_nulls()):
                self.clock_columns.append(column.name)
            else:
                self.other_columns.append(column.name)
        self.named_columns: ColumnsByRole = {}
        for name in self.other_columns:
            roles = (role for role in list_named_roles(name) if role not in self.named_columns)
            if role := next((role for role in roles if self.is_valid(role, name)), None):
                self.named_columns[role] = name

    def is_valid(self, role: str, name: str | None) -> bool:
        """Return whether the name and the values of column `name` allow `role`."""
        if name not in self.other_columns or self.sample[name].dtype.is_temporal():
            return False
        named_roles = list_named_roles(name)
        if not self.is_configured and role not in named_roles:
            is_doy = role == "doy" and named_roles == ["day"]
            if (named_roles and not is_doy) or names.contains_pattern(name, IDENTIFIER_PATTERN):
                return False
        numbers = dates.parse_date_component(role, self.sample[name].drop_nulls())
        low, high = _COMPONENT_RANGES.get(role, (0, 60))
        is_valid = numbers.is_between(low, high) & (
            (numbers % 1 == 0) | (named_roles == [role] and role in ("doy", "second"))
        )
        if role == "year" and named_roles:
            is_valid |= numbers.is_between(*dates.BUDDHIST_YEAR_RANGE) & (numbers % 1 == 0)
        if role == "year" and (self.is_configured or names.matches_pattern(name, "yy|yr")):
            is_valid |= numbers.is_between(0, 99) & bool(named_roles)
        elif role == "hour":  # HR is also relative humidity.
            # Under another name, 1 to 48 are half-hours or sites rather than 00:01 to 00:48.
            is_named = bool(named_roles or self.is_configured)
            is_hhmm = (numbers >= 100).any() or (is_named and not names.matches_pattern(name, "hr"))
            is_valid = numbers.is_between(0, 240_000 if is_hhmm else 24) & (numbers % 100 < 60)
            is_valid &= (numbers % 0.25 == 0) | is_named
        return is_valid.sum() > max(0.9 * len(numbers) - 2, 0)

    def list_time_columns(self, roles: ColumnsByRole) -> list[str]:
        clocks = [name for name in self.clock_columns if "hour" in roles or list_named_roles(name)]
        # Short names such as DD and MM are variables, unless the time is made of them.
        return [*self.timestamps, *clocks] + [
            name
            for name in self.other_columns
            if (len(names.compute_name_key(name)) > 3 or names.matches_pattern(name, "day"))
            and any(self.is_valid(role, name) for role in list_named_roles(name))
        ]

    def iterate_dates(self, timed: bool) -> Iterator[ColumnsByRole]:
        """Yield timestamp columns, then named date components, then components found by value."""
        yield from ({"stamp": name} for name in self.timestamps)
        roles = {
            role: self.named_columns[role] for role in _DATE_ROLES if role in self.named_columns
        }
        is_required = (timed or self.is_configured) and all(
            map(self._is_decimal_year, self.timestamps)
        )
        is_complete = "year" in roles and ("day" not in roles or "month" in roles)
        if is_complete and len(roles) >= (1 if is_required else 2):
            yield roles
        if is_required and not (is_complete and roles.keys() - {"year", "month"}):
            for name in filter(partial(self.is_valid, "year"), self.other_columns):
                yield from self._match_templates(self.columns.index(name))

    def _match_templates(self, year_index: int) -> list[ColumnsByRole]:
        """Return the consistent dates around a year column, the most continuous first."""
        matches = []
        for template in _DATE_TEMPLATES:
            start = year_index - template.index("year")
            roles = dict(zip(template, self.columns[start:] if start >= 0 else (), strict=False))
            if len(roles) < len(template) or not all(starmap(self.is_valid, roles.items())):
                continue
            time = self.assemble_times(roles)
            if "doy" in roles:
                doy = dates.to_numeric(self.sample[roles["doy"]])
                is_week = len(roles) == 2 and not (doy > 53).any() and doy.is_unique().all()
                if (time.dt.ordinal_day() != doy).any() or (is_week and not self.is_configured):
                    continue
            elif len(roles) == 1 and time.n_unique() < 3 and not self.is_configured:
                continue
            spacing = dates.measure_spacing(time[:_CONTIGUOUS_ROW_COUNT], 366)
            passed_count = sum([spacing.is_ordered, spacing.density > 0.5, len(roles) > 2])
            if time.count() > 0.9 * len(time) - 2 and (passed_count > 1 or self.is_configured):
                matches.append((roles, spacing.density))
        # A match that only omits the last column of a longer one is not an alternative to it.
        matches = [match for match in matches if len(match[0]) == len(matches[0][0])]
        if self.is_configured:
            return [roles for roles, _ in matches[:1]]
        matches.sort(key=lambda match: -round(match[1], 1))
        if matches[1:] and len(matches[0][0]) == 3 and matches[1][1] > matches[0][1] / 2:
            flags = (f"--time '{r['year']},{r['month']},{r['day']}'" for r, _ in matches[:2])
            raise SkerryError(
                "Two columns could each be the month or the day. Name the year, month and day "
                f"in that order, with {' or '.join(flags)}."
            )
        return [roles for roles, _ in matches[:1]]

    def add_time_of_day(self, roles: ColumnsByRole) -> ColumnsByRole:
        """Extend the date `roles` by the columns that are named as a time of day, or refine it."""
        if self.columns == [*roles.values()] or not self._is_daily(roles):
            return roles
        next_column = self._get_next_column(roles)
        position = self.columns.index(next_column) if next_column else len(self.columns)
        for name in sorted(self.clock_columns, key=lambda n: self.columns.index(n) < position):
            # A time of day with another name, such as that of the day's peak, is a value.
            is_named = "hour" in list_named_roles(name)
            is_time = is_named or (name == next_column and not _is_secondary(name))
            if is_time and self.sample[name].n_unique() > 1 and self._is_unique_and_regular(roles):
                is_time = is_named or names.is_unnamed_column(name)
                is_time &= self.columns.index(name) <= position
            if (
                self.is_configured
                or is_time
                or self._is_refinement(roles, roles | {"hour": name}, 0.3)
            ):
                return roles | {"hour": name}
        extended_roles = roles
        for role in _CYCLE_DAYS:
            next_column = self._get_next_column(extended_roles)
            column = self.named_columns.get(role, next_column)
            if not (
                self.is_configured or role in self.named_columns or self._has_duplicates(roles)
            ):
                break
            if column is None or column in roles.values() or not self.is_valid(role, column):
                break
            extended_roles = extended_roles | {role: column}
            # "Min" means minute only if it follows the hour column.
            is_named = role in self.named_columns and (role == "hour" or column == next_column)
            if self.is_configured or is_named or self._is_refinement(roles, extended_roles, 0.7):
                roles = extended_roles
        return roles

    def find_ambiguous_column(self, roles: ColumnsByRole) -> str | None:
        name = self._get_next_column(roles)
        if self.clock_columns and "hour" not in roles and self._is_daily(roles):
            return self.clock_columns[0]
        if name is None or name not in self.other_columns or not self._has_duplicates(roles):
            return None
        finer_roles = {"year": "doy", "month": "day", "hour": "minute", "minute": "second"}
        role = "hour" if self._is_daily(roles) and "hour" not in roles else None
        role = role or finer_roles.get([*roles][-1])
        numbers = dates.to_numeric(self.sample[name])
        is_clock = role != "hour" or (numbers <= 24).all() or (numbers % 5 == 0).all()
        return name if role and is_clock and self.is_valid(role, name) else None

    def select_candidate(self, candidates: list[ColumnsByRole]) -> ColumnsByRole:
        """Return the candidate that identifies the most rows and has the most regular step."""
        if self.is_configured:
            candidates = [r for r in candidates if len(r) == max(map(len, candidates))]
        entries = [(roles, self.assemble_times(roles)) for roles in candidates]
        max_count = max(time.count() for _, time in entries)
        max_unique_count = max(time.n_unique() for _, time in entries)
        criteria = (
            lambda roles, time: time.n_unique() > 1 and time.count() >= 0.98 * max_count,
            lambda roles, time: (
                not _is_secondary(next(iter(roles.values())))
                and time.n_unique() > max_unique_count / 20
            ),
            lambda roles, time: self._count_keys(time),
            lambda roles, time: "stamp" in roles and not self._is_decimal_year(roles["stamp"]),
            lambda roles, time: "stamp" not in roles,
            lambda roles, time: names.contains_pattern(" ".join(roles.values()), "utc|gmt"),
            lambda roles, time: dates.measure_spacing(time[:_CONTIGUOUS_ROW_COUNT]).is_regular,
        )
        for compute_score in criteria:
            scores = [compute_score(*entry) for entry in entries]
            entries = [e for e, s in zip(entries, scores, strict=True) if s >= 0.8 * max(scores)]
        # The earliest is the start of the period.
        return min(entries, key=lambda entry: entry[1].to_physical().median() or 0)[0]

    def assemble_times(self, roles: ColumnsByRole) -> pl.Series:
        stamp = roles.get("stamp")
        time = self.timestamps[stamp] if stamp else dates.assemble_dates(self.sample, roles)
        if "hour" not in roles:
            return time
        return time + dates.assemble_time_of_day(self.sample, roles)[0].cast(pl.Duration("us"))

    def _is_decimal_year(self, name: str) -> bool:
        return bool(re.fullmatch(r"\s*\d{4}[.,]\d+\s*", str(self.sample[name][0])))

    def _has_duplicates(self, roles: ColumnsByRole) -> bool:
        return self.assemble_times(roles).n_unique() < self.sample.height

    def _is_unique_and_regular(self, roles: ColumnsByRole) -> bool:
        time = self.assemble_times(roles)
        is_unique = time.n_unique() > 2 and self._count_keys(time) == len(time)
        return is_unique and dates.measure_spacing(time[:_CONTIGUOUS_ROW_COUNT]).is_regular

    def _count_keys(self, time: pl.Series) -> int:
        labels = (sample_rows(label.to_frame(), _CONTIGUOUS_ROW_COUNT) for label in self.labels)
        return pl.concat([time.to_frame(""), *labels], how="horizontal").n_unique()

    def _is_daily(self, roles: ColumnsByRole) -> bool:
        if "stamp" not in roles:
            return bool(roles.keys() & {"day", "doy"})
        return not (self.timestamps[roles["stamp"]].to_physical() % MICROSECONDS_PER_DAY > 0).any()

    def _get_next_column(self, roles: ColumnsByRole) -> str | None:
        start = 0 if self.is_configured else max(map(self.columns.index, roles.values()))
        return next((name for name in self.columns[start:] if name not in roles.values()), None)

    def _is_refinement(self, coarse: ColumnsByRole, fine: ColumnsByRole, density: float) -> bool:
        """Return whether `fine` separates rows that `coarse` does not, with a regular step."""
        time = self.assemble_times(fine)
        spacing = dates.measure_spacing(time[:_CONTIGUOUS_ROW_COUNT], _CYCLE_DAYS[[*fine][-1]])
        return (
            self._count_keys(time) > 1.4 * self._count_keys(self.assemble_times(coarse))
            and spacing.is_ordered
            and spacing.is_regular
            and spacing.density > density
        )


def _is_secondary(name: str) -> bool:
    return names.contains_pattern(name, _SECONDARY_TIME_PATTERN)


def _try_parse_timestamps(cells: pl.Series, is_configured: bool) -> pl.Series | None:
    """Parse sample `cells` as timestamps in any date order, or return None if that fails."""
    if cells.dtype.is_temporal():
        return cells.cast(pl.Datetime("us")) if cells.dtype in (pl.Date, pl.Datetime) else None
    if cells.dtype == pl.String and (cells[0] or "").startswith("1899-12-3"):
        return None  # A spreadsheet's time of day.
    if cells.dtype == pl.String and (iso_result := dates.parse_iso_timestamps(cells)):
        return iso_result[0]
    half_count = cells.count() / 2
    if "hour" not in list_named_roles(cells.name) and (
        is_configured or is_time_column_name(cells.name)
    ):
        cells = dates.separate_compact_dates(cells)
    if (numbers := dates.to_numeric(cells)).count() > half_count:
        has_time_name = is_configured or names.contains_pattern(
            cells.name, _TIMESTAMP_COLUMN_PATTERN + "|year"
        )
        is_constant = numbers.n_unique() == 1 and not names.is_unnamed_column(cells.name)
        if not has_time_name and (
            is_constant or names.contains_pattern(cells.name, IDENTIFIER_PATTERN)
        ):
            return None
        numeric_format = dates.infer_numeric_time_format(numbers, has_time_name)
        return numeric_format and numbers.to_frame().select(numeric_format[0]).to_series()
    cells = cells.cast(pl.String)
    if cells.str.contains(r"\d\d").sum() <= half_count:
        return None
    candidates = dates.parse_unique_values(cells, dates.parse_date_candidates)
    time_of_day = pl.duration(microseconds=pl.col("time_of_day").fill_null(0))
    # 13.30.00 is a time of day, and 21.04.08 a date.
    count = max(candidates[order].count() for order in dates.DATE_ORDERS)
    if count < half_count or (count < cells.count() and dates.is_time_of_day(cells.drop_nulls())):
        return None
    order = max(dates.DATE_ORDERS, key=lambda order: candidates[order].count())
    return candidates.select(pl.coalesce(order, *dates.DATE_ORDERS) + time_of_day).to_series()
