"""Filling real gaps, locally and through a server, and training an imputer on a hub."""

import io
from copy import replace
from datetime import timedelta
from functools import partial

import polars as pl
import pytest
from deployment.rig import ThreadedDeployment
from hypothesis import given
from hypothesis import strategies as st
from impute.weather_stations import make_weather_station, make_weather_stations, run_imputation
from polars.testing import assert_frame_equal
from serving.hubs import start_model_server
from stations import write_csv_files

from skerry.cli.predict import write_predictions
from skerry.client.served_model import ServedModel
from skerry.errors import SkerryError
from skerry.pipeline.experiment import run_experiment

NEW_STATION = make_weather_station(9, 400).with_columns(
    pl.col("temp") + 1e-9, observer=pl.lit("Ana")
)
ROW = pl.int_range(pl.len())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("impute")
    paths = sorted(write_csv_files(make_weather_stations(), directory / "data").iterdir())
    run = run_imputation(paths, target="temp,humid,sun", outages="24h", hide=0.25)
    return run, run.save(directory / "run"), paths


def mask_ranges(frame, column, *ranges):
    is_masked = pl.any_horizontal(
        False, *(ROW.is_between(start, stop, "left") for start, stop in ranges)
    )
    return frame.with_columns(pl.when(~is_masked).then(column).alias(column))


@given(st.sets(st.integers(1, 58), max_size=30), st.sets(st.integers(1, 58), max_size=20))
def test_gaps_and_missing_rows_are_filled_and_flagged_and_other_cells_unchanged(
    trained, cells, rows
):
    original = mask_ranges(NEW_STATION[:60], "temp", *((i, i + 1) for i in cells)).remove(
        ROW.is_in([*rows, -1])
    )
    filled = trained[0].predict(original)
    assert filled["time"].to_list() == NEW_STATION["time"][:60].to_list()
    assert set(filled["temp_filled"].arg_true()) == cells | rows
    assert set(filled["humid_filled"].arg_true()) == rows
    assert filled["temp"].is_finite().all(ignore_nulls=False)
    assert filled["humid"].is_between(0, 100).all()
    assert (filled["temp_lower_95"].is_not_null() == filled["temp_filled"]).all()
    unfilled = filled.remove(ROW.is_in([*rows, -1])).with_columns(
        pl.when(~pl.col("temp_filled")).then("temp")
    )
    assert_frame_equal(unfilled[original.columns], original, check_exact=True)


def test_outage_fill_beats_interpolation_and_has_wider_intervals(trained):
    filled = trained[0].predict(NEW_STATION.remove(ROW.is_between(100, 120) | (ROW == 300)))
    interpolated = mask_ranges(NEW_STATION, "temp", (100, 121))["temp"].interpolate()
    model_error, interpolation_error = (
        (values - NEW_STATION["temp"]).abs().sum() for values in (filled["temp"], interpolated)
    )
    assert model_error < 0.7 * interpolation_error
    width = filled["temp_upper_80"] - filled["temp_lower_80"]
    assert width[110] > 2 * width[300] > 0


def test_long_gaps_long_edge_gaps_and_recurring_gaps_are_not_filled(trained):
    masked = mask_ranges(
        mask_ranges(NEW_STATION, "temp", (0, 7), (50, 74), (100, 125), (394, 400)), "sun", (60, 61)
    )
    filled = trained[0].predict(masked)
    assert filled["temp_filled"].arg_true().to_list() == [*range(50, 74), *range(394, 400)]
    assert filled["temp"].null_count() == 7 + 25
    assert filled["sun_filled"].arg_true().to_list() == [60]


def test_constant_series_is_filled_with_its_constant():
    rain = pl.col("cloud").clip(2) - 2
    run = run_imputation(
        {name: frame.with_columns(rain=rain) for name, frame in make_weather_stations(2).items()},
        target="rain",
    )
    filled = run.predict(mask_ranges(NEW_STATION.with_columns(rain=0.0), "rain", (100, 130)))
    assert filled.filter("rain_filled")["rain"].to_list() == [0] * 30


def test_owners_keep_their_own_columns_and_times(trained):
    jittered_time = pl.col("time") + pl.duration(minutes=2 * (ROW % 5 == 1).cast(int))
    own = NEW_STATION[:30].with_columns(jittered_time, model=pl.lit("HMP")).remove(ROW == 9)
    filled = trained[0].predict(
        {"a": own, "new": NEW_STATION[:9].select("time", "temp").remove(ROW == 4)}
    )
    assert filled.filter(owner="a", temp_filled=False)["time"].to_list() == own["time"].to_list()
    assert filled.filter("temp_filled")["time"].to_list() == [NEW_STATION[9, 0], NEW_STATION[4, 0]]
    assert filled.filter(owner="new")["humid"].null_count() == 9
    assert (filled["model_given"][0], filled.columns[-1]) == ("HMP", "model")
    with pytest.raises(SkerryError, match="fills temp, humid"):
        trained[0].predict(NEW_STATION.select("time", "cloud"))


def test_cli_and_server_return_equal_frames(trained, tmp_path, capsys):
    masked = mask_ranges(NEW_STATION, "temp", (30, 33), (200, 250)).remove(ROW.is_between(10, 14))
    masked = masked.with_columns(pl.col("time").dt.replace_time_zone("UTC") + timedelta(minutes=30))
    masked.write_csv(path := tmp_path / "a.csv")
    job = trained[0].job
    utc_job = job.replace(conventions=job.conventions.replace(is_utc=True))
    replace(trained[0].predictor, job=utc_job).save(model_directory := tmp_path / "model")
    write_predictions(model_directory, path, out=tmp_path / "out.parquet")
    assert "temp: filled 8 values. 50 stay empty" in capsys.readouterr().err
    expected = pl.read_parquet(tmp_path / "out.parquet")
    with start_model_server(model_directory) as http:
        assert_frame_equal(ServedModel.at(http.origin, "m", key=http.key).predict(path), expected)
        headers = {"Content-Type": "text/csv", "Accept": "text/csv"}
        text = http.post("/predict?owner=a", content=path.read_bytes(), headers=headers).content
    assert_frame_equal(pl.read_csv(io.BytesIO(text), schema=expected.schema), expected)


def test_a_hub_and_nodes_match_the_simulation(trained, tmp_path):
    simulated, _, paths = trained
    with ThreadedDeployment(tmp_path, owners="") as deployment:
        for path in paths:
            deployment.add_node(path.stem, path)
        deployment.program = partial(run_experiment, simulated.job)
        result = deployment.wait_for_result(
            deployment.client.submit(simulated.job.replace(data=()))
        )
    for metric in ("rmse", "coverage_80"):
        actual, expected = (
            result.run_result.scores[metric],
            simulated.findings.run_result.scores[metric],
        )
        assert actual == pytest.approx(expected[: len(actual)], rel=2e-3, nan_ok=True)
