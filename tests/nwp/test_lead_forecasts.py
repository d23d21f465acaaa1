"""Forecasts from inputs that are known ahead."""

from datetime import date, timedelta

import holidays
import numpy as np
import polars as pl
import pytest
from nwp.forecasts import HOUR, SETTINGS, START, make_observations, make_runs, make_wind
from polars.testing import assert_frame_equal

import skerry
from skerry.errors import SkerryError, collect_notes

HOURS = 400
OBSERVATIONS = {name: make_observations(seed, HOURS) for seed, name in enumerate("ab")}
NOISE = np.random.default_rng(0).normal(0, 0.3, make_runs(0, HOURS).height)
RUNS = {
    name: make_runs(seed, HOURS).with_columns(pl.col("wind") + NOISE)
    for seed, name in enumerate("ab")
}
ORIGIN = START + 360 * HOUR
HISTORY = OBSERVATIONS["a"].filter(pl.col("time") <= ORIGIN)
DAYS = pl.datetime_range(date(2021, 1, 1), date(2023, 12, 20), "1d", eager=True)


def run_job(source=OBSERVATIONS, **settings):
    return skerry.run(source, **SETTINGS | {"refit": False, "predictions": True} | settings)


def get_rmse(run, setting="federated"):
    scores = run.scores.filter(pl.col("lead").is_null(), owner="all", metric="rmse")
    return scores.filter(setting=setting)["value"][0]


def predict_with_notes(run, rows, owner="a", **options):
    with collect_notes() as notes:
        return run.predict({owner: rows}, **options), " ".join(notes)


def get_interval_widths(forecast):
    return (forecast["upper_80"] - forecast["lower_80"]).to_numpy()


@pytest.fixture(scope="module")
def run():
    return run_job(nwp=RUNS)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "linear,trees", "trees": 15, "tree_lr": 0.3, "tree_depth": 3, "refit": True},
        {"model": "mlp", "rounds": 4, "finetune": 1},
        {"loss": "absolute", "site_metadata": pl.DataFrame({"site": [*"ab"], "height": [1, 2]})},
    ],
)
def test_models_learn_from_nwp_and_predict_after_loading(settings, tmp_path):
    run = run_job(nwp=RUNS, origin_times="0,06:00,12:00,18:00", out=tmp_path / "run", **settings)
    assert get_rmse(run) < 0.5 * get_rmse(run, "naive")
    assert set(run.predictions["origin"].dt.hour()) == {0, 6, 12, 18}
    rows = OBSERVATIONS["a"].filter(pl.col("time") <= ORIGIN + 2 * HOUR)
    forecast, _ = predict_with_notes(skerry.load(tmp_path / "run"), rows, nwp=RUNS["a"])
    assert forecast["origin"].unique().to_list() == [ORIGIN]
    assert abs(forecast["predicted"] - 2 * make_wind(0, HOURS)[361:367]).mean() < 3


@pytest.mark.parametrize("lookback", ["6h", 0])
def test_later_runs_and_observations_cannot_change_an_origin(lookback):
    # With the delay, the run issued at the origin is also in its future.
    def compute_forecasts(change):
        runs = {
            name: frame.rename({"wind": "power"}).with_columns(
                pl.col("power") + change * (pl.col("issue_time") >= ORIGIN)
            )
            for name, frame in RUNS.items()
        }
        power = pl.col("power") + change * (pl.col("time") > ORIGIN)
        rows = {name: frame.with_columns(power) for name, frame in OBSERVATIONS.items()}
        predictions = run_job(rows, nwp=runs, nwp_delay="1h", lookback=lookback).predictions
        is_earlier = pl.col("origin") <= ORIGIN
        return predictions.drop("observed").filter(is_earlier), predictions.filter(~is_earlier)

    (earlier, later), (changed_earlier, changed_later) = compute_forecasts(0), compute_forecasts(3)
    assert earlier["origin"].max() == ORIGIN
    assert_frame_equal(changed_earlier, earlier, check_exact=True)
    assert not np.allclose(changed_later["federated"], later["federated"], atol=0.5)


def test_a_prediction_ignores_runs_issued_after_its_origin(run):
    issued = RUNS["a"].filter(pl.col("issue_time") <= ORIGIN)
    forecast, notes = predict_with_notes(run, HISTORY, nwp=issued)
    assert_frame_equal(run.predict({"a": HISTORY}, nwp=RUNS["a"]), forecast)
    assert not notes and not forecast["model"].str.contains("fallback").any()


def test_a_late_or_missing_run_gives_a_labelled_fallback_with_wider_intervals(run):
    def predict_with_runs_before(hours):
        runs = RUNS["a"].filter(pl.col("issue_time") <= ORIGIN - hours * HOUR)
        return predict_with_notes(run, HISTORY, nwp=runs)

    (usual, _), (late, late_notes), (missing, notes) = map(predict_with_runs_before, (0, 12, 24))
    assert set(late["model"]) == {"fallback: late NWP"} and "older than usual" in late_notes
    assert set(missing["model"]) == {"fallback: no NWP"} and "No NWP run" in notes
    assert get_interval_widths(late).mean() > get_interval_widths(usual).mean()
    assert (get_interval_widths(missing) > 3 * get_interval_widths(usual)).all()
    assert missing["predicted"].is_between(6, 14).all()


def test_the_raw_nwp_is_a_baseline_and_its_recent_error_is_corrected():
    biased = {
        name: frame.select("issue_time", "time", power=2 * pl.col("wind") + bias)
        for (name, frame), bias in zip(RUNS.items(), (3, -3), strict=True)
    }
    run = run_job(nwp=biased)
    assert get_rmse(run, "nwp") == pytest.approx(3, abs=0.2)
    assert get_rmse(run, "shared") < 1


def test_no_lookback_reads_no_observation_and_serves_a_new_site():
    run = run_job(nwp=RUNS, lookback=0, origin_times="00:00,12:00")
    runs = RUNS["a"].filter(pl.col("issue_time") <= ORIGIN)
    forecast = run.predict({"a": HISTORY}, nwp=runs)
    shifted = HISTORY.with_columns(pl.col("power") - 50)
    assert_frame_equal(run.predict({"a": shifted}, nwp=runs), forecast)
    times = pl.DataFrame({"time": [START]})
    for rows in times, times.with_columns(power=pl.lit(None, float)):
        new, _ = predict_with_notes(run, rows, "new", nwp=runs)
        assert set(new["model"]) == {"shared"} and set(new["origin"]) == {ORIGIN}
        assert abs(new["predicted"] - 2 * make_wind(0, HOURS)[361:367]).mean() < 1.5


def test_future_covariates_give_what_if_forecasts():
    rng = np.random.default_rng(0)
    dose = rng.integers(0, 2, len(DAYS))
    lice = 5 - 3 * dose + rng.normal(0, 0.1, len(DAYS))
    rows = pl.DataFrame({"time": DAYS, "lice": lice, "dose": dose})
    settings = {"target": "lice", "horizon": 3, "lookback": 7}
    run = run_job({"a": rows}, future_covariates="DOSE", **settings)

    def append_plan(doses):
        times = [DAYS[-1] + timedelta(days=count) for count in (1, 2, 3)]
        return pl.concat([rows, pl.DataFrame({"time": times, "dose": doses})], how="diagonal")

    planned, notes = predict_with_notes(run, append_plan([0, 1, 0]))
    assert planned["predicted"].to_list() == pytest.approx([5, 2, 5], abs=0.3) and not notes
    unplanned, notes = predict_with_notes(run, rows)
    assert set(unplanned["model"]) == {"fallback: missing covariate"} and "Append a row" in notes
    assert (get_interval_widths(unplanned) > 3 * get_interval_widths(planned)).all()
    _, notes = predict_with_notes(run_job({"a": rows}, **settings), append_plan([0, 1, 0]))
    assert "values of dose after the last value of lice are not used" in notes


def test_holidays_are_inputs():
    calendar = holidays.country_holidays("DE")
    no2 = np.array([10 if day in calendar else 40 for day in DAYS.dt.date()])
    rows = pl.DataFrame({"time": DAYS, "no2": no2 + np.random.default_rng(0).normal(size=len(no2))})
    run = run_job({"a": rows}, target="no2", horizon=7, lookback=7, holidays="de")
    expected = [40, 40, 40, 40, 10, 10, 40]
    assert run.predict({"a": rows})["predicted"].to_list() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nwp": RUNS, "model": "dlinear"}, "Model dlinear cannot use NWP"),
        ({"nwp": RUNS, "nwp_delay": "2d"}, "No NWP run covers a forecast in the training period"),
        ({"lookback": 0}, "leaves nothing to forecast from"),
        ({"holidays": "XX"}, "names no known country"),
        ({"holidays": "DE-XX"}, "Choose from DE, DE-BB"),
        ({"future_covariates": "power"}, "it is a target"),
        ({"origin_times": "25:00"}, "write times of day"),
        ({"origin_times": "00:30"}, "stamped at --origin-times"),
        ({"origin_times": "00:00", "stride": 2}, "Leave out --stride"),
        ({"task": "impute", "horizon": None, "holidays": "DE"}, "for --task forecast"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SkerryError, match=message):
        run_job(**settings)


@pytest.mark.parametrize("lookback", ["6h", 0])
def test_a_backtest_combines_several_targets_and_kinds_of_input(lookback):
    def add_direction(frame, speed):
        return frame.with_columns(wind_direction=(speed * 10 - 50) % 360)

    rows = add_direction(OBSERVATIONS["a"], pl.col("power") / 2).with_columns(
        planned=pl.int_range(HOURS) % 5, temperature=pl.int_range(HOURS) % 7
    )
    runs = add_direction(RUNS["a"], pl.col("wind"))
    targets = ["power", "wind_direction"]
    run = run_job(
        {"a": rows},
        nwp=runs,
        target=targets,
        future_covariates="planned",
        lookback=lookback,
        folds=2,
    )
    scores = run.scores.filter(pl.col("lead").is_null(), owner="all", metric="rmse")
    naive, federated = (scores.filter(setting=name)["value"] for name in ("naive", "federated"))
    assert len(naive) == 2 and (federated < 0.5 * naive).all()
