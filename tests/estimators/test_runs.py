"""Runs of estimators that need named columns or the target in the data's units."""

from copy import replace
from typing import ClassVar

import numpy as np
import polars as pl
import pytest
import stations
from sandbox.common import get_score
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import skerry
from skerry.models.custom import packaging
from skerry.models.custom.runner import ModelRunner
from skerry.serving import determinism_check
from skerry.serving.limits import ServingLimits
from skerry.serving.model_cache import LoadedModel

TABLE_SETTINGS = {
    "task": "regress",
    "target": "load",
    "inputs": ["flow", "depth", "soil"],
    "split": "row",
    "refit": False,
}


class TrendRegressor(RegressorMixin, BaseEstimator):
    """Continues the latest step's change, and records what it was trained on."""

    received: ClassVar[list] = []

    def fit(self, x, y):
        self.received.append((x, y))
        self.is_fitted_ = True
        return self

    def predict(self, x):
        return 2 * x["temp: latest"] - x["temp: lag 1"]


def make_table(seed, row_count=120):
    """Return rows of a power law. `depth` is constant at each owner."""
    rng = np.random.default_rng(seed)
    flow, soil = rng.lognormal(0, 1, row_count), rng.choice(["Clay", "Sand"], row_count)
    load = 100 * flow**0.5 * np.where(soil == "Clay", 3, 1) * rng.lognormal(0, 0.01, row_count)
    return pl.DataFrame({"flow": flow, "depth": 2.0 + seed, "soil": soil, "load": load})


def predict_through_guard(run, rows, monkeypatch):
    monkeypatch.setattr(
        determinism_check, "ModelRunner", lambda job: ModelRunner(job.replace(sandbox=False))
    )
    model, body = LoadedModel("m", 1, run.predictor), rows.write_json().encode()
    for _ in range(2):  # The second call compares the probes with the first call's.
        frame, _ = model.predict_from_body(body, "application/json", None, ServingLimits())
    return frame["predicted"].to_list()


@pytest.fixture(scope="module")
def tables():
    return {"a": make_table(0), "b": make_table(1)}


@pytest.fixture(scope="module")
def power_law_run(tables):
    columns = make_column_transformer(
        (FunctionTransformer(np.log), ["flow", "depth"]),
        (OneHotEncoder(categories=[["Sand", "Clay"]]), ["soil"]),
    )
    pipeline = make_pipeline(columns, LinearRegression())
    model = TransformedTargetRegressor(pipeline, func=np.log, inverse_func=np.exp)
    return skerry.run(tables, model=model, **TABLE_SETTINGS)


def test_a_pipeline_recovers_a_power_law_from_named_columns(power_law_run):
    rows = pl.DataFrame({"flow": [4.0, 400.0], "depth": 2.0, "soil": ["CLAY", "Sand"]})
    assert power_law_run.predict(rows)["predicted"].to_list() == pytest.approx([600, 2000], 0.02)
    naive_rmse = get_score(power_law_run, setting="naive")
    assert get_score(power_law_run, setting="alone") < 0.05 * naive_rmse
    assert "numpy.log" in power_law_run.job.code["model.py"]


def test_the_guards_keep_rows_in_the_domain_of_a_logarithm(power_law_run, monkeypatch):
    assert power_law_run.findings.run_result.memorizing_owner_count == 0
    rows = pl.DataFrame({"flow": [0.0001, None], "depth": 2.0, "soil": ["Clay", "Peat"]})
    expected = power_law_run.predict(rows)["predicted"].to_list()
    assert predict_through_guard(power_law_run, rows, monkeypatch) == pytest.approx(expected, 1e-4)


def test_memorization_is_detected_on_unscaled_rows(tables):
    run = skerry.run({"a": tables["a"]}, model=DecisionTreeRegressor(), **TABLE_SETTINGS)
    assert run.findings.run_result.memorizing_owner_count == 1


def test_poisson_regression_fits_a_positive_target(tables):
    run = skerry.run(tables, model=PoissonRegressor(), **TABLE_SETTINGS)
    assert get_score(run) < 0.6 * get_score(run, setting="naive")


def test_a_model_stored_without_the_unscaled_flag_gets_scaled_arrays(tables):
    estimator = make_pipeline(make_column_transformer(("passthrough", [0])), LinearRegression())
    model = skerry.federated(estimator, scaled=True)
    run = skerry.run({"a": tables["a"]}, model=model, **TABLE_SETTINGS)
    expected = run.predict(tables["b"])
    del estimator.__skerry__
    predictor = replace(run.predictor, job=packaging.replace_model_code(run.job, estimator))
    assert predictor.predict(tables["b"]).equals(expected)


def test_unscaled_forecast_targets_scale_back_to_the_scaled_targets():
    frames = stations.make_stations(1, hours=200)
    settings = {"target": ["temp", "cloud"], "horizon": 3, "lookback": 4, "refit": False}
    predictor = skerry.run(frames, model="linear", **settings).predictor
    dataset = predictor.task.create_dataset(predictor.read_tables(frames)["owner-0"])
    examples = predictor.pipeline.build_examples(dataset)["train"]
    indices = np.arange(len(examples))[::-2]
    scaled = examples.unscaled.scale_predictions(examples.unscaled.get_targets(indices), indices)
    np.testing.assert_allclose(scaled, examples.get_targets(indices), atol=1e-4)
    assert np.isnan(scaled).any()


def test_a_forecast_has_levels_as_lags_and_as_the_target(monkeypatch):
    frames = stations.make_stations(2, hours=200, gaps=0)
    frames["owner-1"] = frames["owner-1"].with_columns(temp=pl.col("temp") * 3 + 20)
    settings = {"target": "temp", "horizon": 1, "lookback": 4, "refit": False}
    run = skerry.run(frames, model=TrendRegressor(), **settings)

    series = frames["owner-0"]["temp"].to_numpy()
    x, y = TrendRegressor.received[0]
    observed = np.column_stack([x["temp: lag 1"], x["temp: latest"], y])[-1]
    windows = np.lib.stride_tricks.sliding_window_view(series, 3)
    assert abs(windows - observed).max(1).min() < 1e-4

    expected = pytest.approx([2 * series[-1] - series[-2]], abs=1e-3)
    rows = frames["owner-0"].tail(48)
    assert run.predict(rows)["predicted"].to_list() == expected
    assert predict_through_guard(run, rows, monkeypatch) == expected
