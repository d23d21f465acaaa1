from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.resampling import Frequency, build_site_series
from skerry.data.table import TIME_COLUMN
from skerry.errors import SkerryError
from skerry.tasks.series.panel import Panel
from skerry.tasks.series.spec import SeriesSpec


def build_table(times, options=None, **columns):
    frame = pl.DataFrame({"time": list(times), **(columns or {"x": np.arange(len(times)) / 2})})
    return read_dataset(frame, options or ReaderOptions()).tables["data"]


def make_time_range(start, count, **step):
    return [datetime.fromisoformat(start) + i * timedelta(**step) for i in range(count)]


@given(
    st.datetimes(datetime(1800, 1, 1), datetime(2200, 1, 1)),
    st.sampled_from(["7s", "1h", "1w", "3mo", "1y"]),
)
def test_tick_interval_contains_timestamp(time, text):
    step, time = Frequency.parse(text), np.datetime64(time, "us")
    start, end = step.to_timestamps(step.to_ticks(time) + np.arange(2))
    assert start <= time < end
    assert str(step) == text


def test_count_steps_converts_durations():
    assert [Frequency.parse("1h").count_steps(length, "horizon") for length in ("2d", "5")] == [
        48,
        5,
    ]
    assert Frequency.parse("3mo").count_steps("1y", "horizon") == 4
    for step, length in (("1d", "36h"), ("1mo", "30d"), ("1d", "1mo")):
        with pytest.raises(SkerryError, match=f"horizon {length} is not a whole number"):
            Frequency.parse(step).count_steps(length, "horizon")


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (make_time_range("2024-01-01 00:30", 30, hours=1), "1h"),
        (make_time_range("2024-01-04", 30, weeks=1), "1w"),
        (make_time_range("2024-01-04", 30, weeks=4), "4w"),
        (pd.date_range("2023-01-31", periods=30, freq="ME").to_pydatetime().tolist(), "1mo"),
        (pd.date_range("2023-03-31", periods=30, freq="QE").to_pydatetime().tolist(), "3mo"),
        ([datetime(1990 + year, 7, 1) for year in range(30)], "1y"),
    ],
)
def test_series_preserves_gaps_and_timestamps(times, step):
    table = build_table(times[:5] + times[8:])
    assert table.step == step
    (series,) = build_site_series(table, Frequency.parse(step), ["x", "absent"])
    assert series.to_timestamps(series.first + np.arange(30)).tolist() == times
    assert np.isnan(series.values[:, 0]).nonzero()[0].tolist() == [5, 6, 7]
    assert np.isnan(series.values[:, 1]).all()


def test_jitter_does_not_create_gaps():
    jitter = np.random.default_rng(0).integers(-90, 90, 200).tolist()
    times = [
        time + timedelta(seconds=seconds)
        for time, seconds in zip(make_time_range("2024-01-01", 200, hours=1), jitter, strict=True)
    ]
    table = build_table(times)
    assert table.step == "1h"
    assert build_site_series(table, Frequency.parse("1h"), ["x"])[0].values[:, 0].tolist() == [
        i / 2 for i in range(200)
    ]


def test_aggregation_is_inferred_per_column():
    hours = np.arange(48.0)
    columns = {"temp": hours, "rain": hours * 7 % 24, "temp_max": hours, "wind_dir": [350, 30] * 24}
    times = make_time_range("2024-01-01", 48, hours=1)
    table = build_table(times, ReaderOptions.of(every="1d"), **columns)
    assert table.frame.select(*table.column_types).row(0) == pytest.approx((11.5, 276, 23, 10))
    (series,) = build_site_series(
        build_table(times, **columns), Frequency.parse("1d"), list(columns)
    )
    assert series.values == pytest.approx(table.frame.select(*table.column_types).to_numpy())
    overridden = build_table(
        times, ReaderOptions.of(every="1d", aggregate="temp=last,rain=mean"), **columns
    )
    assert overridden.frame.select("temp", "rain").row(0) == (23, 11.5)


def test_step_below_minimum_coverage_is_null():
    values = [1.0] * 24 + [1.0] * 14 + [None] * 10 + [1.0] * 3
    times = make_time_range("2024-01-01", len(values), hours=1)
    table = build_table(times, ReaderOptions.of(every="1d"), temp=values, rain=values)
    assert table.frame.select("temp", "rain").rows() == [(1, 24), (1, None), (None, None)]
    table = build_table(times, ReaderOptions.of(every="1d", coverage=0), rain=values)
    assert table.frame["rain"].to_list() == [24, 14, 3]


def test_resampling_handles_frequency_change():
    times = make_time_range("2024-01-01", 288, minutes=10) + make_time_range(
        "2024-01-03", 48, hours=1
    )
    assert build_table(times, ReaderOptions.of(every="1d")).frame["x"].count() == 4


def test_daily_resampling_uses_local_time(read_table):
    rows = "".join(f"2024-01-20,{hour}:00,1\n" for hour in range(1, 25))
    zoned = "".join(f"2024-01-20T{hour:02}:00+08:00,1\n" for hour in range(24))
    for text in (f"date,time,rain\n{rows}", f"time,rain\n{zoned}"):
        table, _ = read_table(text, every="1d")
        assert table.frame.select(TIME_COLUMN, "rain").rows() == [(datetime(2024, 1, 20), 24)]


def test_excessively_sparse_series_is_rejected():
    times = make_time_range("2020-01-01", 20, seconds=1) + make_time_range(
        "2024-01-01", 20, seconds=1
    )
    with pytest.raises(SkerryError, match="40 rows over 126,"):
        build_site_series(build_table(times), Frequency.parse("1s"), ["x"])


def test_coverage_follows_each_variables_own_step():
    times = make_time_range("2024-01-01", 288, minutes=10)
    hourly = [1.5 if index % 6 == 1 else None for index in range(288)]
    random_gaps = np.where(np.random.default_rng(0).random(288) < 0.5, np.nan, 1)
    columns = {"wind": np.ones(288), "wave": hourly[:160] + [None] * 128, "rain": hourly}
    table = build_table(times, ReaderOptions.of(every="1d"), **columns, precip=random_gaps)
    assert table.frame["wave", "rain", "precip"].rows() == [(1.5, 36, None), (None, 36, None)]


AMOUNTS = np.tile([0.5, 0, 0, 2, 1, 0, 0, 0, 0.5, 3, 1, 0], 8)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("DAILYPrecip", AMOUNTS, 16),
        ("rain", AMOUNTS.cumsum() + 300, 16),
        ("rain", AMOUNTS.reshape(4, 24).cumsum(1).ravel(), 16),
        ("precip_accum", AMOUNTS.cumsum() - 0.004 * (np.arange(96) % 2) + 50, 16),
        ("precip_accum", AMOUNTS, 16),
        ("rain_24h", np.full(96, 16.0), 16),
    ],
)
def test_precipitation_gives_daily_totals_however_it_is_accumulated(name, values, expected):
    times = make_time_range("2024-01-01", 96, hours=1)
    table = build_table(times, ReaderOptions.of(every="1d"), **{name: values})
    assert table.frame[name].to_list()[1:] == pytest.approx([expected] * 3)


def test_aggregate_applies_to_an_owner_that_is_finer_than_the_job():
    table = build_table(make_time_range("2024-01-01", 48, hours=1), x=np.ones(48))
    job = Job.of(target="x", every="1d", lookback="1", inputs=[], aggregate="x=sum")
    assert Panel.from_table(SeriesSpec(job), table).sites[0].values.tolist() == [[24], [24]]


def test_sporadic_values_in_an_outage_do_not_cover_a_day():
    hours = np.arange(24 * 50)
    is_observed = (hours < 24 * 10) | (np.random.default_rng(0).random(len(hours)) < 0.05)
    times = make_time_range("2024-01-01", len(hours), hours=1)
    columns = {"x": np.where(is_observed, 1, np.nan), "y": np.ones(len(hours))}
    assert build_table(times, ReaderOptions.of(every="1d"), **columns).frame["x"].count() == 10
