"""The model that each owner takes home, and the intervals of shared and personal models."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import skerry
from skerry.evaluation import stacking

FORECAST = {"target": "x", "horizon": 6, "model": "linear", "refit": False, "predictions": True}
TABLE = {"task": "regress", "target": "y", "model": "linear", "refit": False, "split": "time"}
TABLE |= {"inputs": "strong,weak"}


def make_series(values, step="h"):
    times = np.datetime64("2024-01-01T00", "ms") + np.arange(len(values)).astype(f"m8[{step}]")
    return pl.DataFrame({"time": times, "x": values})


def make_autoregression(seed, coefficient, length):
    return lfilter([1], [1, -coefficient], np.random.default_rng(seed).normal(size=length))


def make_table(seed, offset=0.0, row_count=3000, noise=lambda mean: 1):
    rng = np.random.default_rng(seed)
    strong, weak = rng.uniform(0, 10, (2, row_count))
    mean = offset + 3 * strong + 0.1 * weak
    y = mean + noise(mean) * rng.normal(size=row_count)
    return make_series(strong, "D").rename({"x": "strong"}).with_columns(weak=weak, y=y)


def get_rmse(run, setting):
    scores = run.scores.filter(pl.col("lead").is_null(), metric="rmse", setting=setting)
    return dict(scores.select("owner", "value").iter_rows())


def compute_coverage(predicted, observed, level):
    return observed.is_between(predicted[f"lower_{level}"], predicted[f"upper_{level}"]).mean()


def test_an_owner_that_differs_is_no_worse_than_alone_and_predicts_what_was_scored(tmp_path):
    # Trees have no personal version, so only the model that it trained alone can fit `odd`.
    coefficients = {"a": 0.9, "b": 0.9, "c": 0.9, "odd": -0.9}
    data = {
        name: make_series(make_autoregression(seed, coefficient, 1500))
        for seed, (name, coefficient) in enumerate(coefficients.items())
    }
    settings = FORECAST | {"model": "trees", "horizon": 1, "lookback": 3, "trees": 30}
    run = skerry.run(data, **settings)
    alone, federated, shared = (get_rmse(run, name) for name in ("alone", "federated", "shared"))
    assert shared["odd"] > 1.1 * alone["odd"]
    assert all(federated[name] <= 1.02 * alone[name] for name in data)

    scored = run.predictions.filter(owner="odd").row(-1, named=True)
    history = data["odd"].filter(pl.col("time") <= scored["origin"])
    predicted = skerry.load(run.save(tmp_path)).predict({"odd": history}).row(0, named=True)
    assert predicted["model"] == "personal"
    assert predicted["predicted"] == pytest.approx(scored["federated"], abs=1e-4)


def test_identical_owners_with_a_short_history_lose_nothing_to_the_shared_model():
    daily_cycle, ratios = 4 * np.sin(np.arange(720) / 24 * 2 * np.pi), []
    for seed in range(3):
        data = {
            f"o{index}": make_series(daily_cycle + make_autoregression([seed, index], 0.97, 720))
            for index in range(6)
        }
        run = skerry.run(data, **FORECAST | {"horizon": 24})
        scores = run.scores.filter(pl.col("lead").is_null(), metric="rmse", owner="all")
        rmse = dict(scores.select("setting", "value").iter_rows())
        ratios.append(rmse["federated"] / rmse.get("shared", rmse["federated"]))
    assert np.mean(ratios) < 1.01


def test_naive_is_no_worse_than_always_predicting_no_rain():
    rng = np.random.default_rng(0)
    data = {
        name: make_series(rng.exponential(3, 4000) * (rng.random(4000) < 0.05)) for name in "abc"
    }
    predictions = skerry.run(data, **FORECAST, lookback=24).predictions
    naive_mse = ((predictions["naive"] - predictions["observed"]) ** 2).mean()
    assert naive_mse < (predictions["observed"] ** 2).mean()


def test_shared_and_personal_models_each_have_their_own_intervals():
    offsets = {"a": 0, "b": 20, "c": 40}
    run = skerry.run(
        {name: make_table(i, offsets[name]) for i, name in enumerate(offsets)}, **TABLE
    )
    for name, offset in offsets.items():
        rows = make_table(9, offset)
        personal, shared = (run.predict({owner: rows.drop("y")}) for owner in (name, "stranger"))
        assert 0.72 < compute_coverage(personal, rows["y"], 80) < 0.88
        assert compute_coverage(shared, rows["y"], 95) > 0.85
        assert (personal["upper_95"] - personal["lower_95"]).max() < 6


def test_table_intervals_follow_the_prediction_and_widen_when_an_input_is_missing():
    def make_rows(seed):
        return make_table(seed, 5, noise=lambda mean: 0.1 * mean)

    run = skerry.run({name: make_rows(seed) for seed, name in enumerate("abc")}, **TABLE)
    rows = make_rows(9)
    for owner in ("a", "stranger"):
        for part in (rows.filter(pl.col("strong") < 2), rows.filter(pl.col("strong") > 8)):
            assert (
                0.72 < compute_coverage(run.predict({owner: part.drop("y")}), part["y"], 80) < 0.88
            )
        incomplete = rows.drop("y").with_columns(strong=pl.lit(None, pl.Float64))
        assert compute_coverage(run.predict({owner: incomplete}), rows["y"], 95) > 0.9


def test_weights_follow_the_prior_with_few_blocks_and_the_errors_with_many():
    rng, prior = np.random.default_rng(0), np.array([[1.0, 0]])
    noise, excess = rng.normal(size=(2, 2000, 1, 1))
    errors = np.stack([noise + excess, noise])
    few, many = (
        stacking.fit_stacking_weights(stacking.compute_stacking_evidence(errors, blocks), prior)[0]
        for blocks in (np.arange(2000) // 1000, np.arange(2000))
    )
    assert few[0] > 0.9 and many[1] > 0.9


@pytest.mark.parametrize(
    ("name", "lowest", "highest"),
    [("deaths", 0, np.inf), ("humidity", 0, 100), ("temp", -np.inf, np.inf)],
)
def test_table_predictions_and_intervals_stay_within_the_targets_bounds(name, lowest, highest):
    def make_rows(seed):
        return make_table(seed, 40, 500).rename({"y": name})

    run = skerry.run(
        {owner: make_rows(seed) for seed, owner in enumerate("abc")}, **TABLE | {"target": name}
    )
    extreme = make_rows(9)[:2].drop(name).with_columns(strong=pl.Series([-15.0, 25.0]))
    for owner in ("a", "stranger"):
        predicted = run.predict({owner: extreme})
        assert (predicted["lower_95"].min() == lowest) == np.isfinite(lowest)
        assert (predicted["upper_95"].max() == highest) == np.isfinite(highest)
        assert predicted["lower_95"].min() <= 0 and predicted["upper_95"].max() >= 100
