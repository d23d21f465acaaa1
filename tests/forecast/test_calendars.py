"""Forecasts are for the dates that the data has, and never of the past."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from stations import make_station

import skerry
from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data import calendars, read_dataset
from skerry.data.resampling import Frequency
from skerry.errors import collect_notes
from skerry.pipeline import job_resolution
from skerry.pipeline.table_summary import TableSummary

TIME = pl.col("time")
IS_WEEKDAY, IS_MONTH_END = TIME.dt.weekday() <= 5, TIME.dt.month_end() == TIME
FRIDAY = datetime(2023, 6, 30)


def make_series(condition=True, step="1d", day_count=200, end=FRIDAY, seed=0):
    """Return `level`, which is 30 plus twice the weekday's number, at the times in `condition`."""
    times = pl.datetime_range(end - timedelta(day_count), end, step, eager=True)
    noise = np.random.default_rng(seed).normal(0, 0.2, len(times))
    frame = pl.DataFrame({"time": times, "level": 30.0 + 2 * times.dt.weekday() + noise})
    return frame.filter(condition)


def train_model(frames, target="level", **settings):
    return skerry.run(frames, target=target, model="linear", refit=False, **settings)


def resolve_step(frames, summarize=lambda table: table, **settings):
    job = Job.of(target="level", horizon=1, **settings)
    tables = job_resolution.read_job_dataset(job, frames).tables
    schemas = {owner: summarize(table).get_schema() for owner, table in tables.items()}
    return job_resolution.resolve_job(job, schemas).every


def test_weekday_data_is_forecast_for_weekdays(tmp_path):
    frame = make_series(IS_WEEKDAY)
    run = skerry.load(train_model({"a": frame}, horizon=3).save(tmp_path))
    forecast = run.predict(frame)
    assert forecast["time"].dt.date().to_list() == [date(2023, 7, day) for day in (3, 4, 5)]
    assert forecast["predicted"].to_list() == pytest.approx([32, 34, 36], abs=0.5)
    assert resolve_step({"a": frame}, every=run.job.every) == run.job.every == "1d on mon-fri"
    with pytest.warns(skerry.SkerryWarning, match=r"Left out \d+ rows on other days"):
        assert run.predict(make_series()).equals(forecast)


def test_fixed_days_of_the_month_are_forecast_for_those_days():
    frame = make_series(TIME.dt.day().is_in([10, 20]) | IS_MONTH_END, day_count=2000)
    forecast = train_model({"a": frame}, horizon="1mo", lookback=6).predict(frame[:-15])
    assert forecast["time"].dt.date().to_list() == [date(2023, 2, day) for day in (10, 20, 28)]


@pytest.mark.parametrize("summarize", [lambda table: table, TableSummary.from_table])
@pytest.mark.parametrize(
    ("conditions", "step", "every", "expected"),
    [
        ([TIME.dt.day().is_in([1, 15])], "1d", None, "1d on 1+15"),
        ([TIME.dt.weekday().is_in([1, 4])], "1d", None, "1d on mon+thu"),
        ([IS_WEEKDAY & (TIME.dt.day() != 9), IS_WEEKDAY], "1d", None, "1d on mon-fri"),
        ([IS_WEEKDAY], "6h", None, "6h on mon-fri"),
        ([IS_WEEKDAY], "6h", "1d", "1d on mon-fri"),
        ([IS_WEEKDAY], "1d", "1w", "1w"),
        ([IS_WEEKDAY, True], "1d", None, "1d"),
        ([True], "2d", None, "2d"),
        ([True], "14d", None, "2w"),
    ],
)
def test_the_step_names_the_days_that_all_owners_keep_to(
    conditions, step, every, expected, summarize
):
    frames = {f"o{i}": make_series(condition, step) for i, condition in enumerate(conditions)}
    assert resolve_step(frames, summarize, every=every) == expected


def test_random_gaps_are_not_a_calendar():
    rng = np.random.default_rng(0)
    for fraction in (0.05, 0.3, 0.7, 0.9):
        samples = (np.flatnonzero(rng.random(120) < fraction) for _ in range(50))
        assert not any(map(calendars.detect_calendar, samples))


@pytest.mark.parametrize("text", ["1d on mon-fri", "6h on tue+sat", "1d on 15+30", "1d on 1+last"])
def test_calendar_ticks_count_consecutive_steps(text):
    frequency = Frequency.parse(text)
    ticks = frequency.to_ticks(np.array(["2023-12-01"], "datetime64[us]")) + np.arange(60)
    times = frequency.to_timestamps(ticks)
    assert str(frequency) == text
    assert (frequency.to_ticks(times) == ticks).all()
    assert (frequency.to_ticks(times - np.timedelta64(1, "s")) == ticks - 1).all()


def test_a_duration_counts_the_most_steps_that_it_can_hold():
    count_steps = Frequency.parse("1d on mon-fri").count_steps
    assert [count_steps(text, "horizon") for text in ("3d", "6d", "1w", "10d")] == [3, 5, 5, 8]


def test_a_weekday_site_among_daily_ones_gets_no_weekend_forecast():
    frames = {"daily": make_series(), "weekday": make_series(IS_WEEKDAY)}
    run = train_model(frames, horizon=3)
    with pytest.warns(skerry.SkerryWarning, match="at weekday has values only on mon-fri"):
        forecast = run.predict(frames)
    assert forecast["time"].dt.weekday().to_list() == [6, 7, 1, 1]


@pytest.mark.parametrize(
    ("frame", "every", "stamps", "is_finished"),
    [
        (make_series(step="3h", day_count=9, end=FRIDAY - timedelta(hours=3)), "1d", None, True),
        (make_series(step="3h", day_count=9, end=FRIDAY - timedelta(hours=6)), "1d", None, False),
        (make_series(step="3h", day_count=9), "1d", "end", True),
        (make_series(step="3h", day_count=9, end=FRIDAY - timedelta(hours=3)), "1d", "end", False),
        (make_series(IS_WEEKDAY), "1w", None, True),
        (make_series(IS_WEEKDAY)[:-1], "1w", None, False),
        (make_series(), "1mo", None, True),
        (make_series()[:-2], "1mo", None, False),
    ],
)
def test_an_unfinished_last_step_has_no_value(frame, every, stamps, is_finished):
    dataset = read_dataset(frame, ReaderOptions(every=every, stamps=stamps))
    *_, previous, last = dataset.tables["data"].frame["level"]
    assert (previous is not None, last is not None) == (True, is_finished)
    assert any("unfinished" in note for note in dataset.notes) != is_finished


def test_a_site_that_stopped_gets_no_forecast_of_the_past():
    frame = make_station(0, 400, gaps=0)
    run = train_model({"a": frame}, "temp", horizon="3h", lookback="24h")
    with collect_notes() as notes:
        forecast = run.predict({"live": frame, "late": frame[:-5], "stopped": frame[:-72]})
    assert forecast["owner"].to_list() == [*["late"] * 3, *["live"] * 3, "stopped"]
    assert forecast.select("time", "predicted", "model").row(-1) == (None, None, "no recent data")
    assert ["late ends on" in notes[0], "stopped ends on 2024-01-14 15:00" in notes[1]] == [
        True
    ] * 2
    without_target = frame.with_columns(pl.when(pl.int_range(pl.len()) < 300).then("temp"))
    with pytest.raises(skerry.SkerryError, match="would be of the past"):
        run.predict(without_target)
    padded = without_target.with_columns(
        pl.when(pl.col("temp").is_not_null()).then(pl.exclude("time")).name.keep()
    )
    assert run.predict(padded).equals(run.predict(frame[:300]))
