"""Examples from event logs, and the tabular jobs in examples/."""

import runpy
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from tables.farms import get_score, get_statistics

import skerry
from skerry.data.table import TIME_COLUMN
from skerry.pipeline import job_resolution
from skerry.tasks.tables import splits
from skerry.tasks.tables.columns import DAYS_SINCE_EVENT_COLUMN, END_TIME_COLUMN
from skerry.tasks.tables.records import TabularSplit

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def make_log(cage, treatment_days, days=40, offset=0):
    """Return a daily log in which each measurement is its day's index plus `offset`."""
    values = np.arange(days, dtype=float) + offset
    return pl.DataFrame(
        {
            "cage": cage,
            "date": [date(2024, 1, 1) + timedelta(day) for day in range(days)],
            "temp": values,
            "dead": values,
            "treatment": ["bath" if day in treatment_days else "none" for day in range(days)],
            "dose": [day / 10 if day in treatment_days else None for day in range(days)],
        }
    )


def create_dataset(frame, **settings):
    job = {"task": "regress", "target": "dead", "event": "treatment", "outcome": "sum"}
    job = skerry.Job.of(**job | {"lookback": "4d", "horizon": "5d"} | settings)
    table = job_resolution.read_job_dataset(job, {"a": frame}).tables["a"]
    return job_resolution.create_owner_dataset(
        job_resolution.resolve_job(job, {"a": table.get_schema()}), table
    )


def test_lookback_and_horizon_exclude_the_event_and_other_sites():
    logs = pl.concat([make_log("c1", [10, 22]), make_log("c2", [1], offset=1000)])
    first, second, other_site = create_dataset(
        logs.sample(fraction=1, shuffle=True, seed=0)
    ).frame.to_dicts()
    aggregates = [first[f"temp: {name} before"] for name in ("mean", "min", "max", "last")]
    assert aggregates == [7.5, 6, 9, 9]
    assert (first["dead: mean before"], first["dead"]) == (7.5, 11 + 12 + 13 + 14 + 15)
    assert (first["dose"], first["temp"]) == (1, None)
    assert [row[DAYS_SINCE_EVENT_COLUMN] for row in (first, second, other_site)] == [None, 12, None]
    assert other_site["temp: min before"] == 1000


def test_windows_are_defined_by_time_when_rows_are_missing():
    day = pl.col("temp")
    (example,) = create_dataset(
        make_log("c1", [10]).filter(~day.is_in([7.0, 8.0, 12.0])), outcome="mean"
    ).frame.to_dicts()
    assert (example["temp: mean before"], example["dead"]) == (7.5, (11 + 13 + 14 + 15) / 4)


def test_event_with_insufficient_horizon_coverage_is_dropped():
    logs = make_log("c1", [10, 20, 34, 35]).filter(~pl.col("temp").is_in([22.0, 23.0]))
    assert create_dataset(logs).frame["dose"].to_list() == [1, 3.4]


def test_where_filters_events_but_keeps_their_history():
    (example,) = create_dataset(make_log("c1", [10, 22]), where="dose>2").frame.to_dicts()
    assert (example[DAYS_SINCE_EVENT_COLUMN], example["temp: mean before"]) == (12, 19.5)


def test_no_horizon_crosses_a_split_boundary():
    dataset = create_dataset(make_log("c1", range(1, 34)))
    start = dataset.frame[TIME_COLUMN][0]
    boundaries = tuple(start + days * 86_400 for days in (15, 25, 99))
    codes = dataset.get_split_codes(TabularSplit(method="time", boundaries=(boundaries,)), 0)
    assert (
        dataset.frame[END_TIME_COLUMN].filter(codes == splits.TRAIN).max() == boundaries[0] - 86_400
    )
    assert (
        dataset.frame[END_TIME_COLUMN].filter(codes == splits.VALID).max() == boundaries[1] - 86_400
    )


def test_the_lice_treatment_example_runs_and_predicts_todays_treatment(tmp_path):
    runpy.run_path(EXAMPLES_DIRECTORY / "lice-treatment" / "generate.py")["write_logs"](tmp_path)
    run = skerry.run([EXAMPLES_DIRECTORY / "lice-treatment" / "job.toml", tmp_path], trees=40)
    assert (
        get_score(run, "rmse") < get_score(run, "rmse", "alone") < get_score(run, "rmse", "naive")
    )

    rows = pl.read_csv(tmp_path / "synthetic-small.csv", infer_schema_length=None)
    event_rows = rows["treatment"].is_not_null().arg_true()[:3]
    predicted = run.predict(rows[: event_rows[2] + 1])
    assert predicted["row"].to_list() == event_rows.to_list()
    assert predicted["predicted"].is_between(0, 5).all()
    assert run.predict(rows[: event_rows[0]]).is_empty()


@pytest.mark.parametrize(
    ("job", "path"),
    [
        ("scotland-mortality", "salmon-scotland-weekly/pub_dataset.csv"),
        ("bc-lice", "salmon-bc-lice/lice_counts.csv"),
        ("norway-deaths", "salmon-norway-biomass/biomasse_2005-2023.csv"),
    ],
)
def test_the_salmon_examples_run_split_by_time(job, path, real_data):
    run = skerry.run([EXAMPLES_DIRECTORY / "salmon" / f"{job}.toml", real_data / path], trees=10)
    statistics = get_statistics(run)
    assert statistics.split.method == "time"
    assert not any("away" in note for note in statistics.notes)
    assert run.verdicts["gain"].count() >= 3
