"""Parse dates and times of day in many formats into numeric columns."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from skerry.data import names
from skerry.data.table import sample_column
from skerry.errors import SkerryError

# English, German, Dutch, Nordic, French, Spanish, Portuguese and Italian, without accents.
_MONTH_PATTERNS = ["jan|ene|gen", "feb|fev", "mar|maa|mrt|mrz|mae", "apr|avr|abr", "ma[yijg]|mei"]
_MONTH_PATTERNS += ["jun|juin|giu", "jul|juil|lug", "aug|aou|ago", "sep|set", "o[ck]t|out|ott"]
_MONTH_PATTERNS += ["nov", "de[czs]|dic"]
TIMEZONE_OFFSET_HOURS = dict.fromkeys(["z", "utc", "gmt", "wet"], 0) | {"bst": 1, "mez": 1}
TIMEZONE_OFFSET_HOURS |= {"cet": 1, "eet": 2, "cest": 2, "mesz": 2, "eest": 3, "est": -5}
TIMEZONE_OFFSET_HOURS |= {"edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_TIME_OF_DAY_PATTERN = (
    r"(?:^|[ t_,]+)(?<hour>\d{1,2})(?:[:h] ?(?<minute>\d\d?)?(?::(?<second>\d\d?(?:[.,]\d+)?))?"
    r"(?: ?(?<half>[ap])(?:\.? ?m\.?|\b))?| ?(?<only>[ap])\.?m\.?) ?(?:uhr|hrs?|h)?"
    r"(?: ?\(?(?<zone>[a-z]{1,4})\)?)?(?: ?(?<sign>[-+])(?<hours>\d\d?):?(?<minutes>\d\d)?)?"
    r"(?: [a-z]{3,4}|\[.*\]| ?- ?\d\d?:\d\d)?$"
)
DATE_ORDERS = {"dmy": ("c", "b", "a"), "mdy": ("c", "a", "b"), "ymd": ("a", "b", "c")}
_ISO_PATTERN = r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d(:\d\d)?(\.\d+)?(Z|[-+]\d\d:?\d\d)?)?"
BUDDHIST_YEAR_RANGE = (2484, 2600)  # 1941 to 2057
MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND


def _normalize_text(cells: pl.Expr) -> pl.Expr:
    unaccented = cells.str.normalize("NFKD").str.to_lowercase().str.replace_all(r"\p{M}", "")
    return unaccented.str.replace_all(r"\s+", " ").str.strip_chars(" '")


def parse_unique_values(
    column: pl.Series, parse: Callable[[pl.Series], pl.DataFrame]
) -> pl.DataFrame:
    """Apply `parse` once per distinct string in `column` and broadcast the results to its rows."""
    column = column.cast(pl.String)
    cells = column.unique(maintain_order=True).drop_nulls()
    return parse(cells).select(pl.all().gather(column.cast(pl.Enum(cells)).to_physical()))


def to_numeric(column: pl.Series) -> pl.Series:
    if not column.dtype.is_numeric():
        column = column.cast(pl.String).str.strip_chars().str.replace(",", ".", literal=True)
    return column.cast(pl.Float64, strict=False).fill_nan(None)


def parse_date_component(role: str, column: pl.Series) -> pl.Series:
    """Convert a year, month, day or hour `column` to numbers. Month names are accepted."""
    numbers = to_numeric(column)
    if role == "month" and numbers.null_count() > column.null_count():
        month_numbers = parse_unique_values(
            column, lambda cells: cells.to_frame().select(parse_month_name(pl.first()))
        )
        return numbers.fill_null(month_numbers.to_series())
    return numbers


def parse_month_name(cells: pl.Expr) -> pl.Expr:
    """Return the number (1-12) of the month named in each of `cells`, or null."""
    normalized = _normalize_text(cells)
    branches = (
        pl.when(normalized.str.contains(rf"(?:^|[^a-z])(?:{pattern})")).then(number)
        for number, pattern in enumerate(_MONTH_PATTERNS, 1)
    )
    return pl.coalesce(branches)


def extract_time_of_day(cells: pl.Series) -> pl.DataFrame:
    """Split `cells` into `time_of_day` (microseconds), `offset` (seconds) and `rest` (text)."""
    cell = _normalize_text(pl.first())
    for pattern, replacement in {
        r"[時时点分]": ":",
        r"[日秒]": " ",
        r"(?:上午|午前) ?(.*\d)\W*$": "$1 am",
        r"(?:下午|午後) ?(.*\d)\W*$": "$1 pm",
        r"^(\d\d?:[\d:]+),? (\d+[-/.]\d+[-/.]\d+)$": "$2 $1",
        r"^(\d\d):(\d\d):(\d{4})\b": "$1.$2.$3",
        r"^(\d{4}-.{5,})/(?:\d{4}-|p).*": "$1",  # an ISO interval: its start
        r"^[a-z-]{2,14}\.?,? (\d\d?\D+[a-z]{3})": "$1",  # without the day of the week
        r"^(.*) (\d\d:\d\d:\d\d(?: [a-z]+)?) (\d{4})$": "$1 $3 $2",  # Jan 31 13:00:00 2024
        r"^(\d\d[a-z]{3}\d{4}):": "$1 ",  # 31JAN2024:13:00
        r"^(\d\d)(\d\d)( [a-z]+|[hz]|[a-z]{2,})?$": "$1:$2$3",  # 0100 UTC, but not the id 0016A
        r"(^|\d{4} |-\d\d )(\d\d?)\.(\d\d)$": "$1$2:$3",  # 13.30
        r"(\d{4} |[-./]\d\d )(\d\d?)\.(\d\d)\.(\d\d)$": "$1$2:$3:$4",
        r"(\d{8})[t _/](\d\d)(\d\d)(\d\d)?": "$1 $2:$3:$4",  # 20240131T0100
        r"^(\d{8}):(\d\d)(\d\d)?$": "$1 $2:$3",
        r"^(\d+[-/. ]\d+[-/. ]\d+)[t :-](\d\d?)(\d\d)?(z| utc)?$": "$1 $2:$3$4",  # 2024-01-31 13
        r"(:\d\d):( |z|$)": "$1$2",
        r" (-|to) \d+[-/.]\d+[-/.]\d+.*": "",  # a period: its start
    }.items():
        cell = cell.str.replace_all(pattern, replacement)
    fields = cells.to_frame().select(cell.str.strip_chars().alias("cell"))
    fields = fields.select(
        pl.col("cell").str.extract_groups(_TIME_OF_DAY_PATTERN).struct.unnest(),
        rest=pl.col("cell").str.replace(_TIME_OF_DAY_PATTERN, ""),
    )

    minute, second, offset_hours, offset_minutes = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)
        for name in ("minute", "second", "hours", "minutes")
    )
    meridiem, hour = pl.coalesce("half", "only"), pl.col("hour").cast(pl.Int64)
    is_24_hour = meridiem.is_null() | (hour > 12)
    hour = pl.when(is_24_hour).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    microseconds = (hour * 3600 + minute * 60 + second) * MICROSECONDS_PER_SECOND
    is_valid = (hour <= 24) & (minute < 60) & (second < 61)
    sign = pl.col("sign").replace_strict({"+": 1, "-": -1}, default=None)
    zone = pl.col("zone").replace_strict(TIMEZONE_OFFSET_HOURS, default=None) * 3600
    return fields.select(
        time_of_day=pl.when(is_valid).then(microseconds).round().cast(pl.Int64),
        offset=pl.coalesce(sign * (offset_hours * 3600 + offset_minutes * 60), zone).cast(int),
        rest=pl.when(is_valid | pl.col("hour").is_null()).then("rest"),
    )


def parse_time_of_day(cells: pl.Series) -> pl.DataFrame:
    """Return `time_of_day` and `offset` for the `cells` that contain only a time of day."""
    # Spreadsheets keep a time of day as a time on their first day.
    cells = cells.str.replace(r"^1899-12-3[01] ", "").str.replace(r"^1900-01-01 00", "24")
    fields = extract_time_of_day(cells.str.replace(r"^(\d\d?)\.(\d\d)\.(\d\d)$", "$1:$2:$3"))
    return fields.select(pl.when(pl.col("rest") == "").then("time_of_day"), "offset")


def is_time_of_day(cells: pl.Series) -> bool:
    if cells.dtype != pl.String:
        return cells.dtype in (pl.Time, pl.Duration)
    half_count = len(cells) / 2
    if cells.str.contains(r"^\W*\d").sum() <= half_count or to_numeric(cells).count() > half_count:
        return False
    return parse_time_of_day(cells)["time_of_day"].count() > half_count


def build_date_expression(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    """Build an expression for midnight of each date, null where the date is invalid."""
    year = pl.when(year >= 0).then(year)
    # Records from the 1950s are common, and projections with two-digit years are not.
    year = pl.when(year < 45).then(year + 2000).when(year < 100).then(year + 1900).otherwise(year)
    is_buddhist = year.is_between(*BUDDHIST_YEAR_RANGE).mean() > 0.9
    year = pl.when(is_buddhist).then(year - 543).otherwise(year)
    is_valid = (year < 10_000) & month.is_between(1, 12) & day.is_between(1, 31)
    year, month, day = (pl.when(is_valid).then(component) for component in (year, month, day))
    date = pl.datetime(year, month, 1, time_unit="us") + pl.duration(days=day - 1)
    return pl.when(date.dt.month() == month).then(date)


def parse_date_candidates(cells: pl.Series) -> pl.DataFrame:
    """Parse `cells` under every date order.

    The result has the columns `time_of_day`, `offset`, one per order, and `unambiguous` for dates
    whose format fixes the order.
    """
    rest = pl.col("rest").str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3").str.strip_chars(" .,")
    patterns = (
        r"^(?:[a-z]{2,9}\.?,? )?(?<a>\d{1,4}) ?[-/.年 ] ?(?<b>\d\d?|\d{4})"
        r"(?: ?[-/.月 ] ?(?<c>\d{1,4}))?月?$",
        r"^\D{0,22}(?<p>\d{1,4})(?:\D{1,18}(?<q>\d{1,4}))?\D{0,10}$",  # with a month's name
        r"^(?<year>\d{4})[- ]?(?:w(?<week>\d\d?)|q(?<quarter>[1-4])|m(?<month>\d\d))$",
    )
    fields = extract_time_of_day(cells).with_columns(
        *(rest.str.extract_groups(pattern).struct.unnest() for pattern in patterns),
        name=parse_month_name(rest),
        dotted=rest.str.contains(r"\d\.\d"),
    )
    groups = [*"abcpq", "year", "week", "month", "quarter"]
    numbers = {group: pl.col(group).cast(pl.Int64, strict=False) for group in groups}
    lengths = {group: pl.col(group).str.len_chars() for group in groups}
    a, b, c, p, q, year, week, month, quarter = numbers.values()
    one, name, build_date = pl.lit(1), pl.col("name"), build_date_expression
    is_monthly = c.is_null() & ~pl.col("dotted") & name.is_null()  # July 08 2036 is not 08/2036
    unambiguous = pl.coalesce(
        pl.when(lengths["a"] == 4).then(build_date(a, b, pl.when(is_monthly).then(1).otherwise(c))),
        pl.when(is_monthly, lengths["b"] == 4).then(build_date(b, a, one)),
        pl.when(lengths["p"] == 4).then(build_date(p, name, q.fill_null(1))),
        pl.when(lengths["p"] < 4).then(build_date(q, name, p)),
        pl.when(rest.str.contains(r"^[a-z]{3}-\d\d$")).then(build_date(p, name, one)),  # Jan-24
        _build_week_expression(year, week),
        build_date(year, pl.coalesce(month, quarter * 3 - 2), one),
    )
    dates = {
        order: pl.col("unambiguous").fill_null(
            pl.when(lengths[y].is_in([2, 4])).then(build_date(numbers[y], numbers[m], numbers[d]))
        )
        for order, (y, m, d) in DATE_ORDERS.items()
    }
    fields = fields.with_columns(unambiguous=unambiguous)
    return fields.select("time_of_day", "offset", "unambiguous", **dates)


def _build_week_expression(year: pl.Expr, week: pl.Expr) -> pl.Expr:
    """Build an expression for each Monday. An ISO year's first week is the one with 4 January."""
    first_monday = build_date_expression(year, pl.lit(1), pl.lit(4)).dt.truncate("1w")
    return first_monday + pl.duration(weeks=week - 1)


def parse_iso_timestamps(column: pl.Series) -> tuple[pl.Series, int | None] | None:
    """Return the timestamps and UTC offset of `column` if all share one ISO format, else None."""
    match = re.fullmatch(_ISO_PATTERN, column[0] or "")
    if not match or int(match[0][:4]) >= BUDDHIST_YEAR_RANGE[0]:
        return None
    separator, seconds, fraction, zone = (text or "" for text in match.groups())
    clock_format = f"{separator and separator + '%H:%M'}{seconds and ':%S'}{fraction and '%.f'}"
    time_format = f"%Y-%m-%d{clock_format}{zone}"
    parse = pl.first().str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    if len(column) > 1000 and column[:1000].n_unique() < 250:  # many sites at each time
        counts, runs = column.rle().struct.unnest()
        parsed = runs.to_frame().select(parse).to_series()
        time = parsed.gather(np.repeat(np.arange(len(runs), dtype=np.uint32), counts.to_numpy()))
    elif len(column) > 1000:
        time = column.to_frame().lazy().select(parse).collect().to_series()
    else:
        time = column.to_frame().select(parse).to_series()
    # Polars would parse 24-01-31 as the year 24.
    if time.null_count() > column.null_count() or str(time.min()) < "0100":
        return None
    offset = datetime.fromisoformat(match[0]).utcoffset()
    return time, None if offset is None else int(offset.total_seconds())


class Spacing(NamedTuple):
    is_ordered: bool
    """Whether the times mostly increase, or mostly decrease, from row to row."""
    is_regular: bool
    """Whether most gaps between distinct times are near the median gap."""
    density: float
    """The fraction of the steps in the time range that have a row."""


def measure_spacing(time: pl.Series, max_gap_days: float = np.inf) -> Spacing:
    """Measure how consistent `time` is. Gaps are capped, so an outage has a limited effect."""
    microseconds = time.drop_nulls().to_physical().to_numpy()
    gaps, changes = np.diff(np.unique(microseconds)), np.diff(microseconds)
    if not len(gaps):
        return Spacing(True, True, 1)
    step = np.quantile(gaps, 0.5, method="lower")
    return Spacing(
        abs(np.sign(changes).sum()) >= 0.5 * np.count_nonzero(changes),
        np.mean(abs(gaps / step - 1) < 0.12) > 0.5,
        min(1, step / np.minimum(gaps, max(step, max_gap_days * MICROSECONDS_PER_DAY)).mean()),
    )


def infer_date_order(cells: pl.Series, times: pl.DataFrame) -> str:
    """Return the order under which `cells` are continuous. `times` has a column for each order."""
    hint_pattern = r"(?<![a-z])(?:(?:d+\W?m+|m+\W?d+)\W?[yja]{2}|yy\W?mm\W?dd)"
    if hint := re.search(hint_pattern, cells.name.lower()):
        return next(order for order in DATE_ORDERS if order[0] == hint[0][0])
    orders = [order for order in DATE_ORDERS if times[order].count() == max(times.count().row(0))]
    if "ymd" in orders and orders[1:]:
        # With two-digit years, the wrong order spreads a month over thirty years.
        year_counts = {order: times[order].dt.year().n_unique() for order in orders}
        orders = [order for order in orders if year_counts[order] == min(year_counts.values())]
    if orders[1:] and times[orders[0]].n_unique() > 12:
        spacings = {order: measure_spacing(times[order]) for order in orders}
        best = max(spacings.values(), key=lambda spacing: spacing.density)
        if best.is_regular and best.density > 0.5:
            orders = [order for order in orders if spacings[order].density > best.density / 2]
    conflict_indices = (times[orders[0]] != times[orders[-1]]).arg_true()
    if conflict_indices.is_empty():
        return orders[0]
    example = str(cells[conflict_indices[0]])
    if "dmy" in orders and re.match(r"\D*\d+[.:]", example):
        return "dmy"
    labels = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
    raise SkerryError(
        f"The dates in {cells.name} are ambiguous: all of them, such as {example!r}, could be "
        f"{' or '.join(labels[order] for order in orders)}. Say which with "
        f"{' or '.join(f'--date-order {order}' for order in orders)}."
    )


def separate_compact_dates(column: pl.Series) -> pl.Series:
    """Rewrite 310124 as 31/01/24, unless `column` holds other numbers or months such as 202401."""
    cells, pattern = sample_column(column).cast(pl.String), r"^\s*(\d\d)(\d\d)(\d\d)(?:\.0)?\s*$"
    long_pattern = r"^\s*(\d\d?)(\d\d)((?:19|20)\d\d)(?:\.0)?\s*$"
    if len(cells) > 2 and cells.str.contains(long_pattern).all():  # There is no month 19 or 20.
        return column.cast(pl.String).str.replace(long_pattern, "$1/$2/$3")
    month_count = cells.str.contains(r"^\s*(1[6-9]|2[01])\d\d(0[1-9]|1[0-2])").sum()
    is_monthly = month_count > 0.9 * len(cells) and not re.search("(?i)mmdd|ddmm", column.name)
    if is_monthly or cells.str.contains(pattern).sum() < 0.9 * len(cells):
        return column
    return column.cast(pl.String).str.replace(pattern, "$1/$2/$3")


def infer_numeric_time_format(
    values: pl.Series, has_time_name: bool
) -> tuple[pl.Expr, int | None] | None:
    """Return an expression that converts `values` to timestamps, and its UTC offset.

    Formats such as 20240131 and 2024013113 are always recognized. If `has_time_name`, so are
    202401, 24013113, 2024031, 2024.01, decimal years, spreadsheet serial dates, Julian days and
    Unix time. Unix time with a regular step needs no name.
    """
    median, number = values.median(), pl.first()
    if not isinstance(median, float) or not 1600 < median < 1e19:
        return None
    if names.is_unnamed_column(values.name) and not 2200 < median < 1e9:
        has_time_name |= bool((values[:100].diff() > 0).all())
    if median < 10_000:
        years = number.floor().clip(0, 9000).cast(pl.Int32)
        start, end = (build_date_expression(years + i, pl.lit(1), pl.lit(1)) for i in (0, 1))
        is_year = has_time_name and median < 2200 and (values % 1 > 0).any()
        if is_year and {*(values.drop_nulls() % 1 * 100).round(4)} <= {*range(1, 13)}:
            month = (number % 1 * 100).round().cast(pl.Int32)
            return build_date_expression(years, month, pl.lit(1)), None
        if is_year and _is_monthly_decimal_year(values):
            month = (number * 12 + 0.25).floor().cast(pl.Int32, strict=False)
            return build_date_expression(month // 12, month % 12 + 1, pl.lit(1)), None
        return ((start + (end - start) * (number % 1)).dt.round("1m"), None) if is_year else None
    digit_count = len(f"{median:.0f}")
    year = median / 10 ** (digit_count - 4)
    candidates = []
    if digit_count in range(6 if has_time_name else 8, 15, 2) and (
        1750 <= year < 2200 or (has_time_name and 2513 <= year < BUDDHIST_YEAR_RANGE[1])
    ):
        candidates.append(_build_digit_timestamps(number, digit_count, 4))
    if has_time_name and digit_count in (8, 10, 12) and values.n_unique() > 12:
        candidates.append(_build_digit_timestamps(number, digit_count, 2))
    if has_time_name and digit_count == 7 and 1750 <= year < 2200:
        digits = number.cast(pl.Int64, strict=False).cast(pl.String)
        candidates.append(digits.str.to_datetime("%Y%j", time_unit="us", strict=False))
    # 21030100 is an hour of 2021 only if more values are valid that way than as days of 2103.
    counts = [values.to_frame().select(time).to_series().count() for time in candidates]
    if max(counts, default=0) > 0.9 * values.count():
        return candidates[counts.index(max(counts))], None
    if has_time_name and (median < 80_000 or 2.4e6 < median < 2.48e6):
        is_modified_julian = names.contains_pattern(values.name, "mjd|julian")
        epoch_day = 2_440_587.5 if median > 80_000 else 40_587 if is_modified_julian else 25_569
        # A whole Julian day number names the date of its noon.
        epoch_day += 0.5 * (median > 80_000 and (values % 1 == 0).all())
        seconds = ((number - epoch_day) * 86_400).round()
        microseconds, offset = seconds * MICROSECONDS_PER_SECOND, None
    elif digit_count in (9, 10, 12, 13, 16, 19) and (has_time_name or _is_unix_time(values)):
        microseconds, offset = number * 10.0 ** (6 - 3 * ((digit_count - 9) // 3)), 0
    else:
        return None
    in_range = pl.when(microseconds.is_between(-1e16, 1e17)).then(microseconds)
    return in_range.round().cast(pl.Int64).cast(pl.Datetime("us")), offset


def _is_monthly_decimal_year(years: pl.Series) -> bool:
    """Return whether the distinct `years` are all at the start, or the middle, of a month."""
    months = years.drop_nulls().unique().sort() * 12
    is_aligned = any(((months + phase + 0.15) % 1 < 0.3).all() for phase in (0, 0.5))
    return is_aligned and not (months.diff() < 0.5).any()


def _is_unix_time(values: pl.Series) -> bool:
    """Return whether `values` are Unix times of 2001 to 2039 with a step of whole minutes."""
    numbers = np.unique(values.drop_nulls().to_numpy())
    seconds = numbers / 1000 ** ((len(f"{numbers[-1]:.0f}") - 10) // 3)
    if len(seconds) < 10 or not 1e9 < seconds[0] < seconds[-1] < 2.2e9:
        return False
    steps = np.diff(seconds).round()
    step = np.median(steps)
    return bool(step and step % 60 == 0 and (steps == step).mean() > 0.5)


def _build_digit_timestamps(number: pl.Expr, digit_count: int, year_length: int) -> pl.Expr:
    """Build an expression for numbers whose digits are a year, month, day, hour and so on."""
    is_valid = (number % 1 == 0) & number.is_between(10 ** (digit_count - 1), 10**digit_count)
    padded = pl.when(is_valid).then(number).cast(pl.Int64) * 10 ** (10 + year_length - digit_count)
    month, day, hour, minute, second = (padded // 10**power % 100 for power in (8, 6, 4, 2, 0))
    time = build_date_expression(padded // 10**10, month, day + (digit_count == 6))
    time += pl.duration(hours=hour, minutes=minute, seconds=second)
    return pl.when(hour <= 24, minute < 60, second < 60).then(time)


def assemble_dates(frame: pl.DataFrame, roles: dict[str, str]) -> pl.Series:
    numbers = {
        role: parse_date_component(role, frame[name])
        for role, name in roles.items()
        if role != "hour"
    }
    one = pl.lit(1)
    year, month, day, week = (
        pl.col(role).cast(pl.Int32, strict=False) if role in roles else one
        for role in ("year", "month", "day", "week")
    )
    if "day" in roles or not roles.keys() & {"doy", "week"}:
        date = build_date_expression(year, month, day)
    elif "doy" in roles:  # Its fraction is the time of day, unless another column has that.
        days = (pl.col("doy").floor() if "hour" in roles else pl.col("doy")) - 1
        date = build_date_expression(year, one, one) + pl.duration(seconds=(days * 86_400).round())
    else:
        date = _build_week_expression(year, week)
    return pl.LazyFrame(numbers).select(date).collect().to_series()


def assemble_time_of_day(
    frame: pl.DataFrame, roles: dict[str, str]
) -> tuple[pl.Series, pl.Series | None]:
    """Return each row's time of day in microseconds since midnight, and its UTC offset."""
    column = frame[roles["hour"]]
    if column.dtype == pl.Time:
        return column.cast(pl.Int64) // 1000, None
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds(), None
    if is_time_of_day(sample_column(column)):
        time_of_day, offset = parse_unique_values(column, parse_time_of_day)
        return time_of_day, offset if offset.count() else None
    hours = to_numeric(column)
    fractions = set((hours.unique().drop_nulls() % 1).round(2))
    if (hours > 2400).sum() > len(hours) / 4:  # 133000
        hours = hours // 10_000 + hours // 100 % 100 / 60 + hours % 100 / 3600
    elif (hours > 24).sum() > len(hours) / 4:  # 1330
        hours = hours // 100 + hours % 100 / 60
    elif (hours <= 1).all() and fractions != {0}:  # a spreadsheet's fraction of a day
        hours = hours * 24
    elif fractions in ({0, 0.3}, {0, 0.15, 0.3, 0.45}, {0, 0.1, 0.2, 0.3, 0.4, 0.5}):  # 13.30
        hours = hours // 1 + hours % 1 / 0.6
    seconds = hours.set(~hours.is_between(0, 24).fill_null(True), None) * 3600
    for role, size in (("minute", 60), ("second", 1)):
        if role in roles:
            seconds += to_numeric(frame[roles[role]]) * size
    return seconds.round().cast(pl.Int64, strict=False) * MICROSECONDS_PER_SECOND, None
