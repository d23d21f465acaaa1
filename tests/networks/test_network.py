"""`mlp` as a job's model."""

import shutil

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_equal
from stations import make_stations

import skerry
from skerry.config import Job
from skerry.datasets.example_refs import REFIT_EXAMPLES, TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import ArrayExamples, encode_targets
from skerry.federation import CheckpointStore, InProcessFederation
from skerry.models import create_estimator
from skerry.storage.records import get_field_values
from skerry.storage.serialization import pack_state, unpack_state

SCHEMAS = {
    "squared": ExampleSchema(4, 2, ()),
    "logistic": ExampleSchema(4, 1, (), "logistic"),
    "softmax": ExampleSchema(4, 3, (), "softmax"),
}


def make_examples(count, loss, seed, sign=1):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    y = {"squared": sign * abs(x[:, :2]), "logistic": x[:, :1] > 0, "softmax": x[:, :3].argmax(1)}
    y = y[loss].astype(np.float32).reshape(count, 2 if loss == "squared" else 1)
    y[::7, 0] = np.nan
    return ArrayExamples(x, y)


def make_owner_data(loss="squared", valid=60):
    return {
        name: {
            "train": make_examples(count, loss, seed),
            "valid": make_examples(valid, loss, seed + 10),
            "all": make_examples(count + 60, loss, seed),
        }
        for seed, (name, count) in enumerate({"a": 400, "b": 300, "c": 20, "empty": 0}.items())
    }


def create_mlp(loss="squared", **settings):
    return create_estimator(Job(model="mlp", **{"rounds": 15} | settings), SCHEMAS[loss])


def compute_mse(model, fitted, examples):
    return np.nanmean(
        (model.predict(fitted, examples) - encode_targets(examples.get_targets(), model.shape)) ** 2
    )


@pytest.mark.parametrize("loss", SCHEMAS)
@pytest.mark.parametrize("valid", [60, 0])
def test_mlp_learns_each_loss_with_missing_targets_and_empty_owners(loss, valid):
    model, federation, test_examples = (
        create_mlp(loss),
        InProcessFederation(make_owner_data(loss, valid)),
        make_examples(200, loss, 99),
    )
    fitted = unpack_state(pack_state({"model": model.fit(federation, TRAINING_EXAMPLES)}))["model"]
    assert compute_mse(model, fitted, test_examples) < 0.06
    assert len(fitted.loss_curve) == (15 if valid else 0)
    refitted = federation.run_once("refit", lambda: model.fit(federation, REFIT_EXAMPLES, fitted))
    assert (
        compute_mse(model, fitted, test_examples)
        != compute_mse(model, refitted, test_examples)
        < 0.06
    )
    assert model.personalize(federation.members["empty"], TRAINING_EXAMPLES, fitted) is None
    assert model.predict(fitted, make_examples(0, loss, 0)).shape == (0, model.shape.outputs)


@pytest.mark.parametrize("settings", [{}, {"method": "ditto"}, {"private": "*.bias"}])
def test_outlier_owner_gets_personal_model(settings):
    outlier = {
        split: make_examples(200, "squared", i, -1)
        for i, split in enumerate(["train", "valid", "all"])
    }
    model, federation = (
        create_mlp(**settings),
        InProcessFederation(make_owner_data() | {"odd": outlier}),
    )
    shared, test_examples = (
        model.fit(federation, TRAINING_EXAMPLES),
        make_examples(200, "squared", 99, -1),
    )
    personal = model.personalize(federation.members["odd"], TRAINING_EXAMPLES, shared)
    assert compute_mse(model, personal, test_examples) < 0.5 * compute_mse(
        model, shared, test_examples
    )
    refitted = federation.run_once("refit", lambda: model.fit(federation, REFIT_EXAMPLES, shared))
    personal = model.personalize(federation.members["odd"], REFIT_EXAMPLES, refitted, personal)
    assert compute_mse(model, personal, test_examples) < 0.5 * compute_mse(
        model, shared, test_examples
    )


@pytest.mark.parametrize("method", ["scaffold+fedadam", "ditto"])
def test_a_resumed_fit_equals_an_uninterrupted_one(method, tmp_path):
    def interrupt_at_round_3(event):
        if event.completed_rounds == 3:
            raise KeyboardInterrupt

    model, path = (
        create_mlp(method=method, private="*.bias", participation=0.7, rounds=6),
        tmp_path / "c",
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(
            InProcessFederation(
                make_owner_data(), CheckpointStore(path, durable=True), interrupt_at_round_3
            ),
            TRAINING_EXAMPLES,
        )
    resumed = model.fit(
        InProcessFederation(make_owner_data(), CheckpointStore(path)), TRAINING_EXAMPLES
    )
    uninterrupted = model.fit(InProcessFederation(make_owner_data()), TRAINING_EXAMPLES)
    assert_equal(get_field_values(resumed), get_field_values(uninterrupted))


def test_network_spec_rebuilds_identical_network():
    model = create_mlp(seed=4, frozen="0")
    spec = unpack_state(pack_state({"spec": model.network_spec}))["spec"]
    rebuilt = spec.create_engine().learner
    assert rebuilt.settings == model.engine.learner.settings
    assert_equal(rebuilt.weights.initial, model.engine.learner.weights.initial)


def make_noisy_stations(seed, columns=("wind",)):
    rng, hours = np.random.default_rng(seed), np.arange(400)
    time = np.datetime64("2024-01-01T00:00", "ms") + hours * np.timedelta64(1, "h")
    return {
        name: pl.DataFrame(
            {"time": time, "temp": 10 + 5 * np.sin(hours / 3.82) + rng.normal(size=400)}
            | {column: rng.uniform(0, 9, 400) for column in columns}
        )
        for name in "abc"
    }


def test_start_from_improves_fit_and_source_run_can_be_deleted(tmp_path):
    job = {"target": "temp", "horizon": 3, "lookback": 24, "model": "mlp", "refit": False}
    skerry.run(make_noisy_stations(0), rounds=12, out=tmp_path / "public", **job)
    finetuning = {"rounds": 1, "frozen": "0", "finetune": 0, **job}
    warm = skerry.run(
        make_noisy_stations(1), start_from=tmp_path / "public", out=tmp_path / "warm", **finetuning
    )
    cold = skerry.run(make_noisy_stations(1), **finetuning)
    row_filter = {"owner": "all", "setting": "shared", "metric": "rmse"}
    errors = [
        run.scores.filter(pl.col("lead").is_null(), **row_filter)["value"][0]
        for run in (warm, cold)
    ]
    assert errors[0] < 0.8 * errors[1]
    with pytest.raises(skerry.SkerryError, match="other layers, inputs or outputs"):
        skerry.run(
            make_noisy_stations(1, ("wind", "rain")), start_from=tmp_path / "public", **finetuning
        )
    before = warm.predict(make_noisy_stations(2))["predicted"]
    shutil.rmtree(tmp_path / "public")
    assert_allclose(
        skerry.load(tmp_path / "warm").predict(make_noisy_stations(2))["predicted"], before
    )


@pytest.mark.parametrize("finetune", [0, 2])
def test_private_patterns_do_not_affect_alone_scores(finetune):
    job = {"target": "temp", "horizon": 3, "model": "mlp", "rounds": 3, "finetune": finetune}
    all_shared, partly_private = (
        skerry.run(make_stations(2, hours=600), **job, private=private, refit=False)
        .scores.filter(setting="alone", metric="rmse")
        .get_column("value")
        for private in (None, "4")
    )
    assert_allclose(partly_private, all_shared, rtol=1e-4)
