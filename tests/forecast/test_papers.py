"""Many targets, little data, and the options for comparing with papers, on synthetic stations."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from stations import START_TIME, make_station, make_stations

import skerry
from skerry.tasks.forecast import feature_spec

JOB = {"target": "temp", "horizon": 6, "lookback": 48, "model": "linear", "predictions": True}


def run_forecast(data, **changes):
    return skerry.run(data, **{**JOB, "refit": False, **changes})


def test_split_by_owner_uses_each_owners_span_and_std(tmp_path):
    data = {"long": make_station(0, 1001, gaps=0), "late": make_station(1, 501, 600, gaps=0)}
    run = run_forecast(data, split_by_owner=True, standardised=True, out=tmp_path)
    for owner, first, hours in (("long", 0, 1000), ("late", 600, 500)):
        scored = run.predictions.filter(owner=owner)
        assert scored["origin"].min() == START_TIME + timedelta(hours=first + 0.8 * hours)
        errors = (scored["federated"] - scored["observed"]).to_numpy()
        errors = errors / data[owner]["temp"][: 7 * hours // 10].std(ddof=0)
        scores = run.scores.filter(pl.col("lead").is_null(), owner=owner, setting="federated")
        scores = dict(scores.select("metric", "value").rows())
        assert scores["z_mae"] == pytest.approx(abs(errors).mean(), 1e-4)
        assert scores["z_rmse"] == pytest.approx(np.sqrt((errors**2).mean()), 1e-4)
    shared = run.predictions["shared" if "shared" in run.predictions else "federated"]
    np.testing.assert_allclose(shared, run.predictions["pooled"], atol=1e-3)
    assert "can leak" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_by_owner": True, "test_from": "2024-02-01"}, "Leave out --split-by-owner"),
        ({"split_by_owner": True, "horizon": 70}, "No owner's own history"),
        ({"train_fraction": 0.001}, "raise --train-fraction"),
    ],
)
def test_invalid_splits_are_rejected(settings, message):
    with pytest.raises(skerry.SkerryError, match=message):
        run_forecast({"early": make_station(0, 300), "late": make_station(1, 300, 900)}, **settings)


def test_small_train_fraction_is_extended_to_one_window_with_a_note():
    statistics = run_forecast(
        make_stations(2, hours=1000), train_fraction=0.05
    ).findings.run_result.statistics
    assert statistics.split.train_end - statistics.split.start == 48 + 6
    assert "first 54 steps" in statistics.notes[0]


@pytest.mark.parametrize("model", [{}, {"model": "linear,trees", "trees": 3}])
def test_per_target_models_match_single_target_runs(monkeypatch, tmp_path, model):
    data = make_stations(2, hours=600)
    single = run_forecast(data, **model).predictions
    monkeypatch.setattr(feature_spec, "_MAX_WEIGHT_COUNT", 0)
    multi_target_run = run_forecast(data, target=["cloud", "temp"], **model)
    assert multi_target_run.predictor.pipeline.preprocessor.is_per_target
    predictions = multi_target_run.predictions.filter(target="temp")
    assert predictions["time"].equals(single["time"])
    assert (predictions["pooled"] - single["pooled"]).abs().mean() < 0.05

    origin, saved = predictions["origin"][-1], skerry.load(multi_target_run.save(tmp_path))
    forecasts = saved.predict({"owner-1": data["owner-1"].filter(pl.col("time") <= origin)})
    forecasts = forecasts.join(
        multi_target_run.predictions, on=["owner", "origin", "time", "target"]
    )
    assert set(forecasts["target"]) == {"cloud", "temp"}
    np.testing.assert_allclose(forecasts["predicted"], forecasts["federated"], atol=1e-3)
