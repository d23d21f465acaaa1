"""Imputation accuracy under several models and settings, and validation of the settings."""

from datetime import datetime

import polars as pl
import pytest
from impute.weather_stations import (
    get_score,
    make_weather_station,
    make_weather_stations,
    run_imputation,
)
from report.pages import ParsedReport

import skerry
from skerry.errors import SkerryError


@pytest.fixture(scope="module")
def heterogeneous_run():
    """Return a run in which `b` lacks an input, `c` a target, and `late` has only test rows."""
    a, b, c = make_weather_stations(hours=1500, gaps=0.02).values()
    late = make_weather_station(3, 290, start=1210)
    frames = {"a": a, "b": b.drop("cloud"), "c": c.drop("humid"), "late": late}
    return run_imputation(frames, target="temp,humid")


def test_the_default_beats_interpolation_at_owners_with_different_columns_and_spans(
    heterogeneous_run,
):
    assert (
        heterogeneous_run.job.model,
        heterogeneous_run.job.hide,
        heterogeneous_run.job.outages,
    ) == ("linear", 0.25, "48")
    for owner in ("a", "b", "c", "late"):
        assert get_score(heterogeneous_run, "federated", owner=owner) < 0.75 * get_score(
            heterogeneous_run, "naive", owner=owner
        )
    assert heterogeneous_run.scores.filter(owner="late", setting="alone").is_empty()
    assert get_score(heterogeneous_run, "shared") == pytest.approx(
        get_score(heterogeneous_run, "pooled"), 1e-3
    )
    assert (
        heterogeneous_run.verdicts.filter(owner="c", target="humid")["verdict"].item()
        == "not tested"
    )
    assert get_score(heterogeneous_run, "federated", metric="coverage_80") == pytest.approx(
        0.8, abs=0.1
    )


def test_the_report_gives_errors_by_length_of_gap(heterogeneous_run):
    page = ParsedReport(heterogeneous_run.findings)
    assert "25% of cells and outages of up to 2 days hidden" in page.text["verdict"]
    short, long = (page.find_row("gaps", steps) for steps in ("1", "33 or more"))
    assert float(short[1]) < float(long[1]) / 3
    assert "Filled and observed humid at a" in page.list_chart_labels()
    assert "orecast" not in " ".join(page.text.values())


def test_covariates_reduce_the_error():
    multivariate, univariate = (
        run_imputation(make_weather_stations(2), hide=0.25, inputs=columns)
        for columns in (["humid"], [])
    )
    assert get_score(multivariate, "federated") < 0.7 * get_score(univariate, "federated")


def test_a_series_network_learns_to_fill():
    cycle = 10 * (pl.col("time").dt.hour() * 15.0).radians().sin()
    frames = {
        name: frame.with_columns(pl.col("temp") + cycle)
        for name, frame in make_weather_stations(2).items()
    }
    run = run_imputation(frames, outages=24, model="dlinear", rounds=12, finetune=0)
    assert get_score(run, "federated") < 0.7 * get_score(run, "naive")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "linear,trees", "trees": 3, "target": "temp,humid"},
        {"method": "ensemble", "target": "temp,humid"},
        {"model": "mlp", "rounds": 8, "finetune": 0, "split_by_owner": True},
    ],
)
def test_other_models_and_methods_beat_interpolation(settings):
    run = run_imputation(make_weather_stations(2, hours=500), outages="24h", **settings)
    assert get_score(run, "federated") < get_score(run, "naive")


def test_monthly_values_are_filled_from_other_years():
    months = pl.datetime_range(datetime(1990, 1, 1), datetime(2019, 12, 1), "1mo", eager=True)
    frame = make_weather_station(0, 720)[::2].with_columns(time=months).drop("sun")
    run = run_imputation({"a": frame}, outages=4)
    assert get_score(run, "federated") < get_score(run, "naive")
    filled = run.predict(frame.filter(pl.col("time").dt.year() != 2000).remove(temp=frame[5, 1]))
    assert filled["time"].to_list() == months.to_list()
    assert (filled["temp_filled"][5], filled["temp"].null_count()) == (True, 12)


def test_models_of_steps_and_of_windows_are_compared_on_the_same_cells():
    ranking = skerry.compare(
        make_weather_stations(2, hours=400),
        vary={"model": ["linear", "dlinear"]},
        seeds=1,
        task="impute",
        target="temp",
        outages=8,
        lookback=48,
        inputs=[],
        rounds=1,
    )
    assert [len(group) for group in ranking.ranking.groups] == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": "6h"}, "Leave out --horizon"),
        ({"rolling": "3h"}, "Leave out --rolling"),
        ({"task": "forecast", "horizon": 3, "hide": 0.5}, "that is for --task impute"),
        ({"hide": 1}, "a share of up to 90%"),
        ({"hide": "half"}, "a share of up to 90%"),
        ({"hide": 0}, "nothing to score"),
        ({"outages": "90min"}, "not a whole number of the data's steps"),
        ({"outages": "30d"}, "shorten --outages"),
        ({"longest_gap": 10**8}, "at most 100,000 steps"),
        ({"target": "wind_dir"}, "holds directions"),
        ({"model": "linear,dlinear"}, "cannot be blended"),
        ({"model": "dlinear", "lookback": 24}, "cannot span a gap of 48"),
        ({"train_fraction": 0.01}, "raise --train-fraction"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SkerryError, match=message):
        run_imputation(make_weather_stations(1, hours=300), **settings)


def test_half_masked_real_stations_beat_interpolation(real_data):
    files = sorted((real_data / "inmet-brazil-2026").glob("A*.csv"))[:3]
    run = run_imputation(files, target="temp_c", hide=0.5, refit=False)
    assert get_score(run, "federated", "temp_c") < 0.6 * get_score(run, "naive", "temp_c")
