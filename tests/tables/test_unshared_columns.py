"""Columns, categories and scores that fewer than `min_owners` owners have, in simulation."""

import numpy as np
import polars as pl
import pytest
from deployment.calendars import WEEKDAYS, add_private_columns, make_farm
from polars.testing import assert_frame_equal
from tables.farms import get_column_encodings, get_statistics

import skerry
from skerry.tasks.tables import labels

REGRESSION_SETTINGS = {"task": "regress", "target": "growth", "model": "linear"}


def make_farms():
    farms = {name: make_farm(weekday, 300) for name, weekday in WEEKDAYS.items()}
    return farms | {"north": add_private_columns(farms["north"])}


def get_rmse_by_setting(run, owner):
    scores = run.scores.filter(pl.col("lead").is_null(), owner=owner, metric="rmse")
    return dict(scores["setting", "value"].rows())


@pytest.mark.parametrize("inputs", [None, ["feed", "temperature", "secret_dose"]])
def test_only_its_owners_model_reads_an_unshared_column(inputs, tmp_path):
    farms = make_farms()
    run = skerry.run(farms, **REGRESSION_SETTINGS, inputs=inputs, out=tmp_path)
    assert run.job.inputs == ("feed", "temperature")
    assert b"secret_" not in (tmp_path / "model/shared/model.safetensors").read_bytes() or inputs
    assert (
        get_rmse_by_setting(run, "north")["federated"]
        < 7
        < 40
        < get_rmse_by_setting(run, "north")["shared"]
    )

    predicted = skerry.load(tmp_path).predict({"north": farms["north"].drop("growth")})
    assert set(predicted["model"]) == {"personal"}
    assert (predicted["predicted"] - farms["north"]["growth"]).std() < 7
    assert farms["north"]["growth"].is_between(*predicted["lower_95", "upper_95"]).mean() > 0.85
    assert_frame_equal(skerry.run(farms, skerry.Job.read(tmp_path / "job.toml")).scores, run.scores)


def test_min_owners_of_one_shares_every_column():
    run = skerry.run(make_farms(), **REGRESSION_SETTINGS, min_owners=1)
    assert "secret_dose" in run.job.inputs


def test_a_forecast_reads_an_unshared_column_at_its_owner_only():
    stations = {}
    times = pl.datetime_range(pl.datetime(2024, 1, 1), pl.datetime(2024, 3, 1), "1h", eager=True)
    for seed, name in enumerate("abc"):
        upstream, wind = np.random.default_rng(seed).normal(size=(2, len(times)))
        stations[name] = pl.DataFrame({"time": times, "level": np.roll(upstream, 1), "wind": wind})
        if name == "a":
            stations[name] = stations[name].with_columns(upstream=upstream)
    run = skerry.run(stations, target="level", horizon="1h", lookback="6h", model="linear")
    assert run.job.inputs == ("wind",)
    assert (
        get_rmse_by_setting(run, "a")["federated"]
        < 0.1
        < 0.9
        < get_rmse_by_setting(run, "a")["shared"]
    )
    (predicted,) = run.predict({"a": stations["a"]})["predicted"]
    assert predicted == pytest.approx(stations["a"]["upstream"][-1], abs=0.1)


def test_a_category_that_one_owner_has_is_not_in_the_shared_model():
    farms = {}
    for name, weekday in WEEKDAYS.items():
        methods = ["bath", "feed", "laser", "mesh"] if name == "north" else ["bath", "feed"] * 2
        method = pl.Series(methods * 75)
        effect = method.replace_strict({"laser": 80, "mesh": -80}, default=0)
        farms[name] = make_farm(weekday, 300).with_columns(pl.col("growth") + effect, method=method)
    run = skerry.run(farms, **REGRESSION_SETTINGS)
    hashes = get_column_encodings(run)["method"].hashes
    assert set(hashes) == set(labels.hash_categories(pl.Series(["bath", "feed"])))
    errors = get_rmse_by_setting(run, "north")
    assert errors["federated"] < 7
    assert errors["pooled"] == pytest.approx(errors["shared"], rel=1e-4)


def test_a_mean_score_over_too_few_owners_is_withheld():
    farms = {
        name: make_farm(day, 300 if name == "north" else 220) for name, day in WEEKDAYS.items()
    }
    run = skerry.run(farms, **REGRESSION_SETTINGS)
    assert set(run.scores["owner"]) == {"north"}
    assert "mean RMSE of growth is withheld" in get_statistics(run).notes[-1]


def test_contributions_are_measured_on_the_shared_columns():
    run = skerry.run(make_farms(), **REGRESSION_SETTINGS, contribution=True)
    gains = run.findings.run_result.contributions
    assert gains.keys() == WEEKDAYS.keys()
    assert gains["north"] < 0 < gains["south"]
