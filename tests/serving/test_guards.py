"""The determinism check detects nondeterministic custom models, and passes deterministic ones."""

from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
from serving.hubs import REGRESSION_SETTINGS, SCRIPT_COLUMN, make_unsafe_name_frame
from sklearn import ensemble, linear_model, neighbors, neural_network, svm, tree
from xgboost import XGBRegressor

import skerry
from skerry.errors import SkerryError
from skerry.inference.predictor import Predictor
from skerry.models.custom.runner import ModelRunner
from skerry.sandbox import runtimes
from skerry.serving import determinism_check
from skerry.serving.limits import ServingLimits
from skerry.serving.model_cache import LoadedModel

MODEL_TEMPLATE = """
import numpy as np
import skerry

def train(model, x, y, settings):
    model.w = np.linalg.lstsq(x, y, rcond=None)[0].astype("f4")
    STORE_EXAMPLES

@skerry.federated(
    get_state=lambda model: dict(vars(model)),
    set_state=lambda model, state: vars(model).update(state),
    train=train,
    method="METHOD",
)
class Model:
    calls, seen = 0, {}

    def __init__(self, inputs, outputs):
        self.w = np.zeros((inputs, outputs), "f4")
        self.x, self.y = np.zeros((1500, inputs), "f4"), np.zeros((1500, outputs), "f4")

    def predict(self, x):
        Model.calls += 1
        linear = x @ self.w
        return PREDICTION
"""
_STORE_EXAMPLES = """start = int(model.x.any(1).sum())
    model.x[start : start + len(x)], model.y[start : start + len(x)] = x, y"""
_LOOKUP_PREDICTION = """np.array([
            self.y[matches.argmax()] if (matches := (self.x == row).all(1)).any() else fallback
            for row, fallback in zip(x, linear)
        ])"""
NONDETERMINISTIC_PREDICTIONS = {
    "counter": "linear + 0.01 * Model.calls",
    "random": "linear + np.random.default_rng().normal(0, 0.01, linear.shape)",
    "position": "linear + 0.01 * np.arange(len(x))[:, None]",
    "batch_mean": "linear + 0.1 * x.mean()",
    "memoized": "np.array([Model.seen.setdefault(r.tobytes(), np.random.random(1)) for r in x])",
}
ROW_BODY = b'{"temp": 9.5, "%s": 0.3}' % SCRIPT_COLUMN.encode()


def _has_sandbox():
    try:
        runtimes.require_sandbox_support()
    except SkerryError:
        return False
    return True


needs_sandbox = pytest.mark.skipif(not _has_sandbox(), reason="needs bubblewrap")


def build_custom_settings(prediction_code, storage_code="pass", method="parallel"):
    source = (
        MODEL_TEMPLATE.replace("PREDICTION", prediction_code)
        .replace("STORE_EXAMPLES", storage_code)
        .replace("METHOD", method)
    )
    return {"model": "m.py:Model", "code": {"m.py": source}, "rounds": 1, "refit": False}


@pytest.fixture(scope="module")
def owners():
    return {name: make_unsafe_name_frame(seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def deterministic_predictor(owners):
    return skerry.run(owners, **REGRESSION_SETTINGS | build_custom_settings("linear")).predictor


def load_custom_model(predictor, prediction_code):
    return LoadedModel(
        "m",
        1,
        Predictor(
            predictor.job.replace(**build_custom_settings(prediction_code)), predictor.pipeline, {}
        ),
    )


def predict_rows(model, body=ROW_BODY):
    return model.predict_from_body(body, "application/json", None, ServingLimits())[0]


@needs_sandbox
@pytest.mark.parametrize("case", NONDETERMINISTIC_PREDICTIONS)
def test_a_nondeterministic_model_is_detected(deterministic_predictor, case, monkeypatch):
    monkeypatch.setattr(determinism_check, "MEAN_CALLS_PER_SANDBOX", 1)
    model = load_custom_model(deterministic_predictor, NONDETERMINISTIC_PREDICTIONS[case])
    if case == "memoized":
        predict_rows(model)  # It is consistent until its sandbox is replaced.
    for _ in range(2):
        with pytest.raises(determinism_check.NondeterministicModelError, match="taken offline"):
            predict_rows(model)


@needs_sandbox
def test_a_row_is_shuffled_with_synthetic_rows_that_do_not_affect_its_prediction(
    deterministic_predictor,
):
    model, batches = load_custom_model(deterministic_predictor, "linear"), []
    predict = model.predictor.estimator.predict

    def record_batch(fitted, rows):
        batches.append(rows.get_inputs())
        return predict(fitted, rows)

    with patch.object(model.predictor.estimator, "predict", record_batch):
        predictions = [predict_rows(model)["predicted"].to_list() for _ in range(12)]
    expected = predict_rows(load_custom_model(deterministic_predictor, "linear"))[
        "predicted"
    ].to_list()
    assert predictions == [pytest.approx(expected, abs=1e-4)] * 12
    table = deterministic_predictor.read_tables(
        make_unsafe_name_frame(0)[0].with_columns(temp=9.5, **{SCRIPT_COLUMN: 0.3})
    )["data"]
    (row,) = (
        deterministic_predictor.task.create_dataset(table)
        .build_inference_examples(deterministic_predictor.pipeline.preprocessor)
        .get_inputs()
    )
    indices = [np.flatnonzero((batch == row).all(1)).item() for batch in batches[::2]]
    assert len(set(indices)) > 1
    assert all((abs(batch - row).max(1) < 0.5).sum() >= 8 for batch in batches[::2])
    assert deterministic_predictor.predict_tables({"data": table})[
        "predicted"
    ].to_list() == pytest.approx(expected, abs=1e-4)


@needs_sandbox
def test_a_hub_quarantines_a_stateful_model_and_holds_a_lookup_table(rig):
    token = rig.get_token("a")
    rig.train_model(
        approve=True,
        name="counter",
        **build_custom_settings(NONDETERMINISTIC_PREDICTIONS["counter"]),
    )
    assert "taken offline" in rig.post_prediction(token, "counter").json()["detail"]
    rig.train_model(
        approve=True,
        name="table",
        **build_custom_settings(_LOOKUP_PREDICTION, _STORE_EXAMPLES, "round-robin"),
    )
    conditions = {version.name: version.condition for version in rig.client.models.versions()}
    assert (conditions["counter"], conditions["table"]) == ("offline", "held")
    assert [rig.post_prediction(token, name).status_code for name in ("counter", "table")] == [
        409,
        409,
    ]
    assert [rig.get_client(owner).models.release("table", 1) for owner in "abc"] == [
        ["b", "c"],
        ["c"],
        [],
    ]
    assert rig.post_prediction(token, "table").status_code == 200


def _create_networks():
    from torch import nn

    hidden_layers = [nn.ReLU(), nn.Dropout(0.3), nn.BatchNorm1d(16), nn.LayerNorm(16), nn.GELU()]
    return [
        nn.Sequential(nn.Linear(2, 16), layer, nn.Tanh(), nn.Linear(16, 1))
        for layer in hidden_layers
    ]


def _create_estimators():
    return [
        linear_model.LinearRegression(),
        linear_model.Ridge(),
        linear_model.Lasso(0.01),
        linear_model.ElasticNet(0.01),
        linear_model.BayesianRidge(),
        linear_model.SGDRegressor(),
        svm.SVR(),
        svm.LinearSVR(),
        neighbors.KNeighborsRegressor(),
        neural_network.MLPRegressor(hidden_layer_sizes=(8,)),
        tree.DecisionTreeRegressor(max_depth=5),
        ensemble.RandomForestRegressor(5),
        ensemble.ExtraTreesRegressor(5, min_samples_leaf=3),
        ensemble.GradientBoostingRegressor(n_estimators=20),
        XGBRegressor(n_estimators=20, n_jobs=1),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(20))
def test_a_deterministic_model_is_neither_held_nor_taken_offline(owners, index, monkeypatch):
    """Runs without the sandbox, which adds seconds per case and does not affect predictions."""
    if index >= 15 and not find_spec("torch"):
        pytest.skip("needs torch")
    monkeypatch.setattr(
        determinism_check, "ModelRunner", lambda job: ModelRunner(job.replace(sandbox=False))
    )
    model = _create_estimators()[index] if index < 15 else _create_networks()[index - 15]
    run = skerry.run(owners, **REGRESSION_SETTINGS | {"model": model, "rounds": 2, "refit": False})
    assert run.findings.run_result.memorizing_owner_count == 0
    model, new_data = LoadedModel("m", 1, run.predictor), make_unsafe_name_frame(5)
    for rows in [*(new_data[i] for i in range(8)), new_data, new_data.with_columns(temp=1e30)]:
        actual, expected = predict_rows(model, rows.write_json().encode()), run.predict(rows)
        assert actual["predicted"].to_list() == pytest.approx(
            expected["predicted"].to_list(), abs=1e-3
        )
