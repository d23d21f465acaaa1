"""Forecast scores have no leakage and use the same cells, checked through the public API."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from stations import START_TIME, make_station, make_stations

import skerry
from skerry.storage.serialization import pack_state

SETTINGS = {"target": "temp", "horizon": "6h", "lookback": "2d", "model": "linear"}
TEST_FROM = START_TIME + timedelta(hours=1200)
MODELS = {
    "linear": {},
    "linear,trees": {"trees": 5},
    "mlp": {"rounds": 2, "local_steps": 5, "finetune": 1},
}


def run_forecast(data, **changes):
    return skerry.run(data, **{**SETTINGS, "refit": False, "predictions": True, **changes})


def get_score(run, owner, setting, metric="rmse"):
    scores = run.scores.filter(pl.col("lead").is_null(), owner=owner, setting=setting)
    return scores.filter(metric=metric)["value"].item()


def serialize_models(run):
    return pack_state({"shared": run.predictor.pipeline, "personal": run.predictor.personal_models})


@pytest.fixture(scope="module")
def baseline_run():
    return run_forecast(make_stations())


def test_the_shared_linear_model_equals_pooled_training(baseline_run):
    predicted = baseline_run.predictions
    shared = predicted["shared" if "shared" in predicted.columns else "federated"]
    np.testing.assert_allclose(shared, predicted["pooled"], atol=1e-4)


def test_covariates_reduce_the_error(baseline_run):
    univariate_run = run_forecast(make_stations(), inputs=[])
    assert get_score(baseline_run, "all", "federated") < 0.85 * get_score(
        univariate_run, "all", "federated"
    )
    assert get_score(univariate_run, "all", "federated") < get_score(univariate_run, "all", "naive")
    importance = baseline_run.findings.owner_results["owner-0"].feature_importance
    assert importance["cloud"] > 10 * abs(importance["wind_dir"])


@pytest.mark.parametrize(
    ("model", "settings"),
    [*MODELS.items(), ("linear", {"outliers": 2, "scaling": "minmax", "rolling": "5"})],
)
def test_changing_test_values_leaves_the_scored_model_unchanged(model, settings):
    late = pl.col("time") >= TEST_FROM
    changes = [
        pl.when(late).then(-3 * pl.col(column)).otherwise(column).alias(column)
        for column in ("temp", "cloud")
    ]
    changed = {name: frame.with_columns(changes) for name, frame in make_stations().items()}
    first, second = (
        run_forecast(data, model=model, **settings) for data in (make_stations(), changed)
    )
    assert serialize_models(first) == serialize_models(second)
    assert get_score(first, "all", "federated") != get_score(second, "all", "federated")


@pytest.mark.parametrize("model", MODELS)
def test_saved_model_reproduces_scored_predictions_from_history_only(tmp_path, model):
    run = run_forecast(make_stations(), model=model, **MODELS[model])
    loaded = skerry.load(run.save(tmp_path / "run"))
    assert_frame_equal(loaded.scores, run.scores)
    for owner, frame in make_stations().items():
        scored = loaded.predictions.filter(owner=owner)
        origin = scored["origin"][500]
        past = frame.filter(pl.col("time").is_between(origin - timedelta(days=4), origin))
        repeated = loaded.predict({owner: past}).join(scored, ["origin", "time"])
        assert len(repeated) >= 4
        np.testing.assert_allclose(repeated["predicted"], repeated["federated"], atol=1e-3)


def test_a_personal_blend_does_not_store_the_shared_trees_again(tmp_path):
    data = {**make_stations(), "odd": make_station(5).with_columns(-pl.col("cloud"))}
    run = run_forecast(data, model="linear,trees", trees=20, tree_patience=0, refit=True)
    predictor = skerry.load(run.save(tmp_path)).predictor
    own, shared = (
        len(pack_state({"model": holder.model}))
        for holder in (predictor.personal_models["odd"], predictor.pipeline)
    )
    assert predictor.personal_models["odd"].model and own < shared / 2
    assert_frame_equal(skerry.load(tmp_path).predict(data), run.predict(data))


def test_results_depend_on_the_seed_but_not_on_owner_order():
    settings = {"model": "mlp", **MODELS["mlp"]}
    first = run_forecast(make_stations(), seed=1, **settings)
    reversed_run = run_forecast(dict(reversed(make_stations().items())), seed=1, **settings)
    assert serialize_models(first) == serialize_models(reversed_run)
    assert_frame_equal(first.scores, reversed_run.scores, check_exact=True)
    assert serialize_models(first) != serialize_models(
        run_forecast(make_stations(), seed=2, **settings)
    )


def test_scores_use_the_same_observed_cells(baseline_run):
    predicted = baseline_run.predictions
    assert predicted["origin"].min() == TEST_FROM
    assert predicted.null_count().sum_horizontal().item() == 0
    for owner, frame in make_stations().items():
        own = predicted.filter(owner=owner).join(frame, "time")
        np.testing.assert_allclose(own["observed"], own["temp"], atol=1e-5)
        for setting in baseline_run.findings.settings:
            rmse = ((own[setting] - own["temp"]) ** 2).mean() ** 0.5
            assert get_score(baseline_run, owner, setting) == pytest.approx(rmse, rel=1e-5)
    mean = np.mean([get_score(baseline_run, owner, "alone") for owner in make_stations()])
    assert get_score(baseline_run, "all", "alone") == pytest.approx(mean)


def test_naive_method_is_selected_on_validation():
    hours = pl.int_range(pl.len())
    daily = make_station(0).with_columns(temp=(hours % 24).cast(float))
    rising = make_station(1).with_columns(temp=hours / 100)
    run = run_forecast({"daily": daily, "rising": rising}, same_units=True)
    assert get_score(run, "daily", "naive") == 0
    assert get_score(run, "rising", "naive", "mae") == pytest.approx(0.035, rel=1e-3)


def test_lags_follow_timestamps(baseline_run):
    """Omitted rows are equivalent to rows of nulls."""
    is_in_gap = pl.col("time").is_between(
        START_TIME + timedelta(hours=1250), START_TIME + timedelta(hours=1280)
    )
    nullified = [pl.when(~is_in_gap).then(pl.exclude("time")).name.keep()]
    omitted_run = run_forecast(
        {name: frame.filter(~is_in_gap) for name, frame in make_stations().items()}
    )
    null_run = run_forecast(
        {name: frame.with_columns(nullified) for name, frame in make_stations().items()}
    )
    assert_frame_equal(omitted_run.predictions, null_run.predictions)
    assert len(omitted_run.predictions) < len(baseline_run.predictions)


def test_lags_never_cross_sites(baseline_run):
    sites = pl.concat(
        frame.with_columns(place=pl.lit(name)) for name, frame in make_stations().items()
    )
    multi_site = run_forecast({"one": sites}, site="place").predictions
    np.testing.assert_allclose(multi_site["pooled"], baseline_run.predictions["pooled"], atol=1e-4)


def test_owners_with_an_empty_split_are_kept():
    late, early = make_station(7, hours=280, start=1220), make_station(8, hours=900)
    run = run_forecast({**make_stations(), "late": late, "gone": early.drop("cloud")})
    own = run.predictions.filter(owner="late")
    assert (
        own["alone"].is_null().all() and run.scores.filter(owner="late", setting="alone").is_empty()
    )
    np.testing.assert_allclose(own["federated"], own["pooled"], atol=1e-4)
    verdicts = dict(run.verdicts.select("owner", "verdict").rows())
    assert (verdicts["late"], verdicts["gone"]) == ("not compared", "not tested")
    assert "training" in run.findings.owner_results["late"].report_data.notes[0]
    for setting in ("naive", "alone", "federated"):
        mean = np.mean([get_score(run, owner, setting) for owner in make_stations()])
        assert get_score(run, "all", setting) == pytest.approx(mean)


def test_a_late_owner_splits_its_own_rows_from_before_the_test():
    late = make_station(7, hours=400, start=1100)
    run = run_forecast({**make_stations(), "late": late})
    result = run.findings.owner_results["late"]
    assert (
        result.is_trained_alone and 2 < result.row_counts["train"] / result.row_counts["valid"] < 4
    )
    assert get_score(run, "late", "alone") < 0.8 * get_score(run, "late", "naive")
    assert run.predictions.filter(owner="late")["origin"].min() == TEST_FROM
    shared = run.predictions["shared" if "shared" in run.predictions.columns else "federated"]
    np.testing.assert_allclose(shared, run.predictions["pooled"], atol=1e-4)


def test_alone_setting_equals_a_single_owner_run(baseline_run):
    single_owner_run = run_forecast({"owner-1": make_stations()["owner-1"]})
    assert get_score(baseline_run, "owner-1", "alone") == get_score(
        single_owner_run, "owner-1", "alone"
    )


def test_single_owner_has_zero_gain_with_fine_tuning():
    run = run_forecast(make_stations(1), model="mlp", rounds=1, local_steps=2, finetune=5)
    assert run.findings.owner_results["owner-0"].has_personal_model
    assert run.verdicts["gain"].item() == 0


def test_intervals_have_nominal_coverage():
    run = run_forecast(make_stations(6, hours=4000))
    assert get_score(run, "all", "federated", "coverage_80") == pytest.approx(0.8, abs=0.03)
    assert get_score(run, "all", "federated", "coverage_95") == pytest.approx(0.95, abs=0.02)


def test_refitting_changes_the_saved_model_but_not_the_scores(baseline_run):
    refitted = run_forecast(make_stations(), refit=True)
    assert_frame_equal(refitted.scores, baseline_run.scores)
    before, after = (result.predictor.pipeline.model.weights for result in (baseline_run, refitted))
    assert 0 < abs(before - after).max() < 0.2
