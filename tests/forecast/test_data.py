"""Forecasts at several frequencies, outlier removal, unit checks and inference."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from stations import make_station, make_stations

import skerry
from skerry import SkerryError

SETTINGS = {"target": "temp", "horizon": "6h", "lookback": "2d", "model": "linear"}


def run_forecast(data, **overrides):
    return skerry.run(data, **{**SETTINGS, **overrides})


def get_overall_rmse(run, setting="federated", **filters):
    scores = run.scores.filter(pl.col("lead").is_null(), setting=setting, metric="rmse")
    return scores.filter(**{"owner": "all", **filters})["value"].item()


def test_several_targets_when_an_owner_lacks_one():
    data = make_stations()
    data["owner-2"] = data["owner-2"].drop("cloud")
    run = run_forecast(data, target="TEMP,cloud", min_owners=2)
    assert run.job.target == ("temp", "cloud")
    for target in run.job.target:
        assert get_overall_rmse(run, target=target) < get_overall_rmse(run, "naive", target=target)
    assert run.verdicts.filter(verdict="not tested").rows()[0][:2] == ("owner-2", "cloud")
    forecasts = run.predict(data).drop_nulls("predicted")
    assert forecasts.group_by("owner").len().sort("owner")["len"].to_list() == [12, 12, 6]


@pytest.mark.parametrize(
    ("interval", "horizon", "count"), [("1d", "3d", 500), ("1w", 2, 400), ("1mo", "6mo", 300)]
)
def test_daily_weekly_and_monthly_frequencies(interval, horizon, count):
    days = pl.date_range(date(1990, 1, 31), date(2030, 1, 1), interval, eager=True)[:count]
    data = {
        name: frame.with_columns(time=days) for name, frame in make_stations(hours=count).items()
    }
    run = run_forecast(data, horizon=horizon, lookback=None)
    assert get_overall_rmse(run) < get_overall_rmse(run, "naive")
    next_date = pl.date_range(date(1990, 1, 31), date(2030, 1, 1), interval, eager=True)[count]
    assert run.predict(data["owner-0"].drop_nulls())["time"].dt.date().is_in([next_date]).any()


def test_a_horizon_longer_than_the_lookback_and_the_validation_period():
    run = run_forecast(make_stations(), horizon=200, lookback=24)
    assert run.scores["lead"].max() == 200
    assert run.job.stride > 1
    # The stations are stationary, so this far ahead nothing beats their climatology.
    assert get_overall_rmse(run) < 1.02 * get_overall_rmse(run, "naive")


def test_outliers_are_excluded_from_training_but_scored():
    spikes = pl.when(pl.int_range(pl.len()) % 211 == 100).then(400).otherwise("temp")
    data = {name: frame.with_columns(temp=spikes) for name, frame in make_stations().items()}
    raw, cleaned = (
        run_forecast(data, predictions=True, **settings).predictions
        for settings in ({"sentinels": False}, {"outliers": 4})
    )
    assert cleaned["observed"].equals(raw["observed"])
    assert cleaned["observed"].max() == 400
    median_errors = [
        (table["federated"] - table["observed"]).abs().median() for table in (raw, cleaned)
    ]
    assert median_errors[1] < 0.7 * median_errors[0]


@pytest.mark.parametrize(
    ("column", "converted"),
    [("temp", pl.col("temp") + 273.15), ("pressure", pl.col("pressure") * 100)],
)
def test_unit_mismatch_is_rejected(column, converted):
    data = {
        name: frame.with_columns(pressure=1000 + pl.col("cloud"))
        for name, frame in make_stations().items()
    }
    data["owner-1"] = data["owner-1"].with_columns(converted)
    with pytest.raises(SkerryError, match=f"owner-1 has {column} around"):
        run_forecast(data)
    assert get_overall_rmse(run_forecast(data, same_units=True)) > 0


def test_high_elevation_is_not_a_unit_mismatch():
    data = {
        name: frame.with_columns(pressure=1000 + pl.col("cloud"))
        for name, frame in make_stations().items()
    }
    data["peak"] = make_station(9).with_columns(pl.col("temp") - 20, pressure=650 + pl.col("cloud"))
    assert len(run_forecast(data).verdicts) == 4


def test_a_concentration_is_never_forecast_below_zero():
    data = {
        name: frame.with_columns((pl.col("temp") - 11).clip(0))
        for name, frame in make_stations().items()
    }
    assert run_forecast(data, predictions=True).predictions["federated"].min() == 0


def test_personalization_matches_pooled_rmse_for_iid_owners():
    run = run_forecast(make_stations(6), horizon="24h", lookback="7d")
    assert get_overall_rmse(run) < 1.01 * get_overall_rmse(run, "pooled")


def test_owner_with_an_inverted_covariate_has_negative_contribution():
    data = make_stations()
    data["flipped"] = make_station(5).with_columns(-pl.col("cloud"))
    contributions = run_forecast(data, contribution=True).findings.run_result.contributions
    assert contributions.pop("flipped") < 0 < min(contributions.values())


@pytest.fixture(scope="module")
def run():
    return run_forecast({**make_stations(), "odd": make_station(5).with_columns(-pl.col("cloud"))})


class TestPredicting:
    def test_known_owner_gets_personal_model_and_unknown_owner_shared_model(self, run):
        personal, shared = (run.predict({name: make_station(5)}) for name in ("odd", "stranger"))
        assert (personal["model"][0], shared["model"][0]) == ("personal", "shared")
        assert not np.allclose(personal["predicted"], shared["predicted"], atol=0.01)
        assert (personal["lower_95"] < personal["lower_80"]).all()
        assert (personal["lower_80"] < personal["upper_80"]).all()

    @pytest.mark.parametrize(
        ("frame", "message"),
        [
            (make_station(0).drop("cloud"), "needs numbers in cloud"),
            (make_station(0).head(5), "at least 24 steps of temp"),
            (make_station(0).with_columns(temp=pl.lit(None, float)), "temp"),
            (make_station(0).gather_every(24), "rows are 1d apart"),
        ],
    )
    def test_invalid_inference_data_is_rejected(self, run, frame, message):
        with pytest.raises(SkerryError, match=message):
            run.predict(frame)
