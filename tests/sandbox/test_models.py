"""Custom models in simulation."""

import numpy as np
import pytest
import stations
from sandbox.common import (
    EXAMPLES_DIRECTORY,
    get_score,
    make_custom_model_settings,
    make_owner_tables,
    render_model_source,
)
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC
from torch import nn
from xgboost import XGBClassifier, XGBRegressor

import skerry
from skerry.errors import SkerryError
from skerry.models.custom import runner

REGRESSION_SETTINGS = {"task": "regress", "target": "amount", "inputs": ["u", "v"], "refit": False}
MULTICLASS_SETTINGS = {**REGRESSION_SETTINGS, "task": "classify", "target": "kind"}
BINARY_SETTINGS = {**MULTICLASS_SETTINGS, "target": "up"}


@skerry.federated
class Net(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))


@pytest.mark.parametrize(
    ("model", "job_settings", "method"),
    [
        (Net, {**REGRESSION_SETTINGS, "lr": 0.05, "batch_size": 13}, "fedavg"),
        (Net, {**MULTICLASS_SETTINGS, "lr": 0.05, "method": "round-robin"}, "round-robin"),
        (Net, {**BINARY_SETTINGS, "lr": 0.05}, "fedavg"),
        (Ridge(), REGRESSION_SETTINGS, "fedavg"),
        (SGDRegressor(), REGRESSION_SETTINGS, "fedavg"),
        (
            MLPRegressor(hidden_layer_sizes=(8,), learning_rate_init=0.05, batch_size=2),
            REGRESSION_SETTINGS,
            "fedavg",
        ),
        (LogisticRegression(), MULTICLASS_SETTINGS, "fedavg"),
        (SGDClassifier(), BINARY_SETTINGS, "fedavg"),
        (RandomForestClassifier(5), MULTICLASS_SETTINGS, "ensemble"),
        (KNeighborsClassifier(), MULTICLASS_SETTINGS, "ensemble"),
        (SVC(), BINARY_SETTINGS, "ensemble"),
        (make_pipeline(PolynomialFeatures(), Ridge()), REGRESSION_SETTINGS, "ensemble"),
        (XGBRegressor(n_estimators=20, n_jobs=1), REGRESSION_SETTINGS, "ensemble"),
        (XGBClassifier(n_jobs=1), {**MULTICLASS_SETTINGS, "method": "round-robin"}, "round-robin"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_model_object_passed_to_run_beats_the_naive_baseline(model, job_settings, method):
    run = skerry.run(make_owner_tables(), model=model, rounds=5, **job_settings)
    assert run.job.method == method
    if job_settings["task"] == "regress":
        assert get_score(run) < 0.4 * get_score(run, setting="naive")
    else:
        assert get_score(run, "accuracy") > 0.8 > get_score(run, "accuracy", "naive")


def test_an_estimator_of_one_output_forecasts_several_leads_with_gaps():
    job_settings = {"target": "temp", "horizon": 3, "lookback": 6, "rounds": 3}
    run = skerry.run(
        stations.make_stations(hours=500), model=SGDRegressor(eta0=0.002), **job_settings
    )
    assert get_score(run) < get_score(run, setting="naive")


def test_the_decorator_leaves_an_ordinary_class():
    assert Net.__mro__[1] is nn.Sequential
    assert len(Net(3, 2)) == 3
    with pytest.raises(SkerryError, match="'agregate'"):
        skerry.federated(agregate=max)


def test_hooks_choose_the_settings_and_the_last_round():
    run = skerry.run(
        make_owner_tables(),
        model=f"{EXAMPLES_DIRECTORY}/by_hand.py:Linear",
        rounds=200,
        **REGRESSION_SETTINGS,
    )
    model = run.predictor.shared_pipeline.model
    assert (run.job.method, model.revision) == ("custom", "2")
    loss_ratios = np.divide(model.loss_curve[1:], model.loss_curve[:-1])
    assert (loss_ratios[:-1] <= 0.99).all() and loss_ratios[-1] > 0.99
    assert model.settings["lr"] == pytest.approx(0.01 * 0.9 ** (model.best_round - 1))


def test_a_saved_run_predicts_only_in_the_sandbox_unless_given_the_code(tmp_path):
    marker_path, model_path = tmp_path / "imported", tmp_path / "m.py"
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "step.py").write_text("SIZE = 0.5")
    marker_code = f"if os.path.isdir({str(tmp_path)!r}): open({str(marker_path)!r}, 'w').close()\n"
    model_path.write_text(
        render_model_source("from helpers.step import SIZE; model.weights += SIZE") + marker_code
    )
    run = skerry.run(
        make_owner_tables(),
        model=f"{model_path}:Model",
        rounds=1,
        out=tmp_path / "run",
        **REGRESSION_SETTINGS,
    )
    assert set(run.job.code) == {"m.py", "helpers/step.py"}
    expected = run.predict(make_owner_tables())

    marker_path.unlink()
    runner.TRUSTED_MODELS.clear()  # as in a new process
    assert skerry.load(tmp_path / "run").predict(make_owner_tables()).equals(expected)
    repeated_run = skerry.run(make_owner_tables(), skerry.Job.read(tmp_path / "run" / "job.toml"))
    assert repeated_run.scores.equals(run.scores)
    assert not marker_path.exists()
    assert (
        skerry.load(tmp_path / "run", f"{model_path}:Model")
        .predict(make_owner_tables())
        .equals(expected)
    )
    assert marker_path.exists()


def test_a_saved_run_of_a_model_object_requires_the_object(tmp_path):
    run = skerry.run(make_owner_tables(), model=Net, rounds=1, out=tmp_path, **REGRESSION_SETTINGS)
    expected = run.predict(make_owner_tables())
    runner.TRUSTED_MODELS.clear()
    with pytest.raises(SkerryError, match="Give it again as model"):
        skerry.load(tmp_path).predict(make_owner_tables())
    assert skerry.load(tmp_path, Net).predict(make_owner_tables()).equals(expected)


def test_clipping_and_noise_happen_outside_the_model_code():
    privacy_settings = {
        "privacy": "owner",
        "epsilon": 100,
        "rounds": 1,
        "clip": 0.5,
        "split": "row",
    }
    privacy_settings["bounds"] = {"u": (-4, 4), "v": (-4, 4), "amount": (-9, 9)}
    runs = [
        skerry.run(
            make_owner_tables(),
            **make_custom_model_settings("model.weights += 1e6"),
            **privacy_settings,
            **REGRESSION_SETTINGS,
        )
        for _ in "12"
    ]
    first, second = (run.predictor.shared_pipeline.model.weights["weights"] for run in runs)
    assert np.linalg.norm(first) == pytest.approx(0.5, abs=0.2)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "absent.py:Net"}, "Cannot read absent.py"),
        ({"model": "net:Net"}, "FILE.py:CLASS"),
        ({"model": f"{EXAMPLES_DIRECTORY}/by_hand.py:Absent"}, "defines nothing named Absent"),
        ({"model": f"linear,{EXAMPLES_DIRECTORY}/net.py:Net"}, "cannot be blended"),
        ({"model": Net, "method": "scaffold"}, "takes the methods"),
        ({"model": Net, "frozen": "0.*"}, "Only built-in models take frozen"),
        ({"model": Net, "privacy": "example", "epsilon": 1, "rounds": 1}, "only for owners"),
        ({"model": nn.Linear(2, 7)}, "1 outputs|failed"),
        ({"model": RandomForestClassifier()}, "needs a regressor"),
        ({"model": XGBRegressor(), "method": "fedavg"}, "only the methods ensemble"),
        ({"model": object()}, "your own get_state"),
        ({**make_custom_model_settings(), "code": {"../m.py": ""}}, "plain names"),
    ],
)
def test_a_model_that_cannot_run_is_rejected_with_the_reason(settings, message):
    with pytest.raises(SkerryError, match=message):
        skerry.run(make_owner_tables(), **settings, **REGRESSION_SETTINGS)


def test_an_exception_in_local_code_names_its_line(tmp_path):
    (tmp_path / "m.py").write_text(render_model_source("1 / 0"))
    with pytest.raises(SkerryError, match=r"line 7 of m\.py: ZeroDivisionError"):
        skerry.run(make_owner_tables(), model=f"{tmp_path}/m.py:Model", **REGRESSION_SETTINGS)
