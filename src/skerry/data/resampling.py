"""Infer time frequencies and resample tables to a regular time index."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from skerry.config.calendars import CALENDAR_SEPARATOR
from skerry.config.problem import parse_duration
from skerry.config.reader_options import ReaderOptions
from skerry.data import names
from skerry.data.aggregations import (
    build_aggregation_expression,
    compute_increments,
    resolve_aggregations,
)
from skerry.data.calendars import EPOCH, DayCalendar
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, Table
from skerry.data.unfinished_steps import mask_unfinished_steps
from skerry.errors import SkerryError, format_list

_MICROSECONDS_PER_SECOND, _SECONDS_PER_DAY, _SECONDS_PER_MONTH = 1_000_000, 86_400, 2_629_746
_GAP_SECONDS = pl.col(TIME_COLUMN).diff().dt.total_seconds().backward_fill().cast(float)
_MONTHS_BY_UNIT = {"y": 12, "mo": 1}
_SECONDS_BY_UNIT = {"w": 604_800, "d": 86_400, "h": 3600, "min": 60, "s": 1}
MAX_EMPTY_STEPS = 5_000_000


@dataclass(frozen=True)
class Frequency:
    """A time step of a fixed number of seconds or of whole months."""

    months: int = 0
    fixed: int = 0
    calendar: DayCalendar | None = None
    """If set, only its days have steps, and `fixed` divides a day."""

    @classmethod
    def parse(cls, text: str) -> Self:
        step, has_calendar, days = text.partition(CALENDAR_SEPARATOR)
        try:
            calendar = DayCalendar.parse(days, step) if has_calendar else None
            return cls(*parse_duration(step), calendar)
        except ValueError as error:
            raise SkerryError(f"Bad step {text!r}: {error}.") from None

    def __str__(self) -> str:
        if self.calendar:
            return f"{self.base}{CALENDAR_SEPARATOR}{self.calendar}"
        count = self.months or self.fixed
        sizes = (_MONTHS_BY_UNIT if self.months else _SECONDS_BY_UNIT).items()
        return next(f"{count // size}{unit}" for unit, size in sizes if count % size == 0)

    @property
    def base(self) -> Frequency:
        """The same step on every day."""
        return Frequency(self.months, self.fixed)

    @property
    def seconds(self) -> int:
        """The step length in seconds: the mean, for months and for the days of a calendar."""
        if self.calendar and self.fixed == _SECONDS_PER_DAY:
            period = _SECONDS_PER_MONTH if self.calendar.is_monthly else 7 * _SECONDS_PER_DAY
            return period // len(self.calendar.days)
        return self.fixed or self.months * _SECONDS_PER_MONTH

    def to_ticks(self, times: np.ndarray) -> np.ndarray:
        """Return the number of whole steps from a fixed epoch to each of `times`."""
        if self.calendar:
            return self.calendar.to_ticks(self.base.to_ticks(times), self.fixed)
        unit, size = self._get_numpy_step()
        dtype = f"datetime64[{unit}]"
        return (np.asarray(times).astype(dtype) - EPOCH.astype(dtype)).astype(np.int64) // size

    def to_timestamps(self, ticks: np.ndarray) -> np.ndarray:
        """Return the start time of each of `ticks`."""
        if self.calendar:
            return self.base.to_timestamps(self.calendar.to_base_ticks(ticks, self.fixed))
        unit, size = self._get_numpy_step()
        elapsed = (np.asarray(ticks, np.int64) * size).astype(f"timedelta64[{unit}]")
        return (EPOCH.astype(f"datetime64[{unit}]") + elapsed).astype("datetime64[us]")

    def _get_numpy_step(self) -> tuple[str, int]:
        return ("M", self.months) if self.months else ("us", self.fixed * _MICROSECONDS_PER_SECOND)

    def count_steps(self, length: str, setting: str) -> int:
        """Convert `length`, a duration or a step count, to a step count. Errors name `setting`."""
        if length.strip().isdigit():
            return int(length)
        duration = self.parse(length)
        if self.calendar:
            day_count = round(duration.seconds / _SECONDS_PER_DAY)
            base_count = (
                day_count * _SECONDS_PER_DAY // self.fixed
                if duration.months
                else self.base.count_steps(length, setting)
            )
            return self.calendar.count_steps(base_count, self.fixed)
        count, remainder = divmod(duration.seconds, self.seconds)
        if remainder or bool(duration.months) != bool(self.months):
            raise SkerryError(
                f"{setting} {length} is not a whole number of the data's steps of {self}. "
                f"Give a multiple of {self} or a count of steps, or change the step with --every."
            )
        return count


HOURLY, DAILY = Frequency(fixed=3600), Frequency(fixed=_SECONDS_PER_DAY)
_COMMON_FREQUENCIES = [
    Frequency.parse(text)
    for text in "1s 2s 5s 10s 15s 30s 1min 2min 3min 5min 6min 10min 15min 20min 30min 1h 2h 3h "  # noqa: SIM905
    "4h 6h 8h 12h 1d 2d 3d 1w 2w 1mo 2mo 3mo 6mo 1y".split()
]


def infer_frequency(frame: pl.DataFrame) -> Frequency | None:
    """Return the most frequent interval between a site's rows, tolerating jitter.

    `frame` must be sorted by site and time.
    """
    if frame.height > 200_000:
        starts = range(0, frame.height, frame.height // 100)
        frame = pl.concat(
            frame.select(SITE_COLUMN, TIME_COLUMN)[start : start + 1000] for start in starts
        )
    gaps = np.diff(frame[TIME_COLUMN].to_physical().to_numpy()) // _MICROSECONDS_PER_SECOND
    if len(gaps) and (sites := frame[SITE_COLUMN])[0] != sites[-1]:
        gaps = gaps[(sites[1:] == sites[:-1]).to_numpy()]
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return None
    sizes = np.array([frequency.seconds for frequency in _COMMON_FREQUENCIES])
    lengths, counts = np.unique(gaps, return_counts=True)
    votes: Counter[Frequency] = Counter()
    nearest = np.abs(np.log(lengths[:, None] / sizes)).argmin(axis=1)
    for length, count, nearest_index in zip(lengths, counts, nearest, strict=True):
        is_close = abs(length / sizes[nearest_index] - 1) < 0.085
        is_exact = count > max(0.9 * len(gaps), 12) and length != sizes[nearest_index]
        nearest_frequency, own = _COMMON_FREQUENCIES[nearest_index], Frequency(fixed=int(length))
        votes[nearest_frequency if is_close and not is_exact else own] += count
    frequency, count = votes.most_common(1)[0]
    if count < len(gaps) / 4:
        return _COMMON_FREQUENCIES[int(np.abs(np.log(np.median(gaps) / sizes)).argmin())]
    return frequency


def has_subdaily_step(table: Table) -> bool:
    return Frequency.parse(table.step or "1d").seconds < _SECONDS_PER_DAY


def build_local_time_expression(table: Table) -> pl.Expr:
    """Build an expression for a time inside each row's period, in the files' standard time."""
    is_end_stamped = table.is_period_end and has_subdaily_step(table)
    shift = table.offset * _MICROSECONDS_PER_SECOND - is_end_stamped
    return pl.col(TIME_COLUMN) + pl.duration(microseconds=shift)


def resample_table(
    table: Table, frequency: Frequency, options: ReaderOptions, notes: list[str]
) -> Table:
    """Aggregate `table` to one row per site and `frequency` step, labelled by its start."""
    is_daily = frequency.seconds >= _SECONDS_PER_DAY
    local_time = build_local_time_expression(table if is_daily else replace(table, offset=0))
    times = table.frame.select(local_time).to_series().to_numpy()
    ticks = frequency.to_ticks(times)
    step_ends = frequency.to_timestamps(ticks + 1)
    if options.coverage != 0 and (masked := mask_unfinished_steps(table, times, step_ends)):
        table = masked
        notes.append(f"The last step of {frequency} is unfinished, so it counts as missing.")
    frame, aggregations = table.frame, resolve_aggregations(table, options)
    running_totals = [name for name, rule in aggregations.items() if rule == "increase"]
    summed_columns = [name for name, rule in aggregations.items() if rule in ("sum", "increase")]
    notes.append(
        f"Resampled from {table.step} to {frequency}"
        f"{f', with sums of {format_list(summed_columns, 5)}' if summed_columns else ''}. "
        "A step is stamped with its start, and is known only once it has ended."
    )
    if running_totals and not options.expected_columns:
        notes.append(f"Took {format_list(running_totals, 5)} as running totals (see --aggregate).")
    row_seconds = _estimate_row_seconds(frame, Frequency.parse(table.step or "1s").seconds)
    columns, expressions = [pl.Series(TIME_COLUMN, frequency.to_timestamps(ticks))], []
    for index, (name, aggregation) in enumerate(aggregations.items()):
        seconds, seconds_column = row_seconds, f"__seconds_{index}__"
        if frame[name].null_count() > frame.height / 10:
            is_observed, seconds = frame[name].is_not_null(), row_seconds.copy()
            own_seconds = _estimate_value_seconds(
                frame[[SITE_COLUMN, TIME_COLUMN]].filter(is_observed)
            )
            seconds[is_observed] = np.maximum(seconds[is_observed], own_seconds)
        columns.append(pl.Series(seconds_column, seconds))
        if name in running_totals:
            columns.append(compute_increments(frame, name, frequency.seconds))
        min_coverage = 0.8 if name in summed_columns else 0.5
        min_coverage = min_coverage if options.coverage is None else options.coverage
        tolerance = 0.92 if frequency.months else 1 - 1e-9  # February is short
        observed_seconds = pl.col(seconds_column).filter(pl.col(name).is_not_null()).sum()
        is_covered = observed_seconds >= min_coverage * tolerance * frequency.seconds
        expressions.append(
            pl.when(is_covered).then(build_aggregation_expression(name, aggregation))
        )
    groups = frame.with_columns(columns).group_by(SITE_COLUMN, TIME_COLUMN, maintain_order=True)
    frame = groups.agg(pl.col(ROW_COLUMN).first(), *expressions)
    return replace(
        table,
        frame=frame.select(table.frame.columns),
        step=str(frequency),
        utc=table.utc and not (is_daily and table.offset),
        offset=0 if is_daily else table.offset,
        is_period_end=False,
        running_totals=list(map(names.compute_unitless_key, running_totals)),
    )


def _estimate_row_seconds(frame: pl.DataFrame, default: int) -> np.ndarray:
    """Estimate each row's duration from its neighbours, because a site's frequency may change."""
    seconds = _GAP_SECONDS.rolling_median(9, min_samples=1, center=True).over(SITE_COLUMN)
    return frame.select(seconds.fill_null(default)).to_series().to_numpy()


def _estimate_value_seconds(observed_rows: pl.DataFrame) -> np.ndarray:
    """Estimate the step of a variable that may be sparser than the rows, or 0 if it is unknown."""
    low, high = (
        _GAP_SECONDS.rolling_quantile(q, window_size=25, min_samples=2, center=True)
        for q in (0.25, 0.75)
    )
    # Random outages leave the lower quartile alone. Only even gaps show a local change of step.
    seconds = pl.when(low == high).then(low).otherwise(_GAP_SECONDS.quantile(0.25))
    return (
        observed_rows.select(pl.when(pl.len() > 2).then(seconds).otherwise(0).over(SITE_COLUMN))
        .to_series()
        .to_numpy()
    )


@dataclass(frozen=True)
class SiteSeries:
    """One site's values on a regular time index from its first row to its last."""

    site: str
    first: int
    """The tick of the first row of `values`."""
    values: np.ndarray
    """float32 [steps, columns], NaN where nothing was observed."""
    step: Frequency
    phase: tuple[int, int] = (0, 0)
    """Months and microseconds from a tick's start to the site's own timestamp."""

    def to_timestamps(self, ticks: np.ndarray) -> np.ndarray:
        """Return the timestamps of `ticks` with the site's phase, such as month end."""
        months, microseconds = self.phase
        starts = self.step.to_timestamps(ticks)
        if not self.step.months:
            return starts + np.timedelta64(microseconds, "us")
        month = starts.astype("datetime64[M]") + np.timedelta64(months, "M")
        days, time_of_day = divmod(microseconds, _SECONDS_PER_DAY * _MICROSECONDS_PER_SECOND)
        last_day = (month + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
        day = np.minimum(month + np.timedelta64(days, "D"), last_day)
        return day + np.timedelta64(time_of_day, "us")


def build_site_series(
    table: Table, frequency: Frequency, columns: Sequence[str], options: ReaderOptions | None = None
) -> list[SiteSeries]:
    """Return each site's `columns` on a regular time index, downsampling finer rows."""
    if frequency.calendar:
        all_days = build_site_series(table, frequency.base, columns, options)
        return [_select_calendar_steps(series, frequency) for series in all_days]
    options = options or ReaderOptions()
    types = table.column_types
    column_types = {name: types[name] for name in columns if types.get(name, "text") != "text"}
    frame = table.frame[[SITE_COLUMN, ROW_COLUMN, TIME_COLUMN, *column_types]]
    table, sites = replace(table, frame=frame, column_types=column_types), frame[SITE_COLUMN]
    has_single_site = len(sites) and sites[0] == sites[-1]
    runs = [(len(sites), sites[0])] if has_single_site else sites.rle().struct.unnest().rows()
    site_series, start = [], 0
    for count, site in runs:
        site_table = replace(table, frame=table.frame[start : start + count])
        start += count
        site_frequency = infer_frequency(site_table.frame)
        if site_frequency and site_frequency.seconds < frequency.seconds:
            site_table = replace(site_table, step=str(site_frequency))
            site_table = resample_table(site_table, frequency, options, [])
        frame = site_table.frame
        ticks, phase = _compute_ticks_and_phase(frame[TIME_COLUMN].to_numpy(), frequency)
        if (np.diff(ticks) == 0).any():
            # A running total that was not resampled stays one.
            groups = frame.with_columns(pl.Series(TIME_COLUMN, ticks))
            frame = groups.group_by(TIME_COLUMN, maintain_order=True).agg(
                build_aggregation_expression(name, "last" if rule == "increase" else rule)
                for name, rule in resolve_aggregations(site_table, options).items()
            )
            ticks = frame[TIME_COLUMN].to_numpy()
        length = int(ticks[-1] - ticks[0]) + 1
        if length > MAX_EMPTY_STEPS + 10 * len(ticks):
            raise SkerryError(
                f"Site {site} has {len(ticks):,} rows over {length:,} steps of {frequency}. "
                "Look for a mistyped date, or choose a longer step with --every."
            )
        values = np.full((length, len(columns)), np.nan, np.float32)
        for column_index, name in enumerate(columns):
            if name in column_types:
                values[ticks - ticks[0], column_index] = frame[name].to_numpy()
        site_series.append(SiteSeries(site, int(ticks[0]), values, frequency, phase))
    return site_series


def _select_calendar_steps(series: SiteSeries, frequency: Frequency) -> SiteSeries:
    """Return the steps of `series` that `frequency` has, or one empty step if there are none."""
    starts = series.step.to_timestamps(series.first + np.arange(len(series.values)))
    ticks = frequency.to_ticks(starts)
    is_selected = frequency.to_timestamps(ticks) == starts
    values = series.values[is_selected] if is_selected.any() else series.values[:1] * np.nan
    return replace(series, first=int(ticks[is_selected.argmax()]), values=values, step=frequency)


def _compute_mode(numbers: np.ndarray) -> int:
    distinct, counts = np.unique(numbers, return_counts=True)
    return int(distinct[counts.argmax()])


def _compute_ticks_and_phase(
    times: np.ndarray, frequency: Frequency
) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the tick of each of `times`, and their modal phase in months and microseconds."""
    ticks = frequency.to_ticks(times)
    starts = frequency.to_timestamps(ticks)
    if frequency.months:
        month, day = times.astype("datetime64[M]"), _SECONDS_PER_DAY * _MICROSECONDS_PER_SECOND
        months = _compute_mode((month - starts.astype("datetime64[M]")).astype(np.int64))
        microseconds = (times - month).astype(np.int64)
        is_month_end = (times + np.timedelta64(1, "D")).astype("datetime64[M]") != month
        microseconds = np.where(is_month_end, 30 * day + microseconds % day, microseconds)
        return ticks, (months, _compute_mode(microseconds))
    # Round to the nearest tick, so that jitter and DST cause neither gaps nor duplicates.
    phase = _compute_mode((times - starts).astype(np.int64))
    shift = np.timedelta64(frequency.fixed * _MICROSECONDS_PER_SECOND // 2 - phase, "us")
    return frequency.to_ticks(times + shift), (0, phase)
