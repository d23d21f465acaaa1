import tomllib
from fnmatch import fnmatch

import numpy as np
import polars as pl
import pytest
import torch
from stations import make_station, make_stations

import skerry
from skerry.config import Job
from skerry.datasets.example_schema import CALENDAR_CARDINALITIES, ExampleSchema, WindowSchema
from skerry.federation import OwnerRuntime
from skerry.models import create_estimator
from skerry.models.language.lm_weather import decompose_series
from skerry.models.language.pretrained import load_pretrained_weights
from skerry.pipeline import job_resolution

HOURS = 700


def get_rmse(run, setting, owner="all"):
    row_filter = {"owner": owner, "setting": setting, "metric": "rmse"}
    return run.scores.filter(pl.col("lead").is_null(), **row_filter)["value"].to_list()


def create_learner(small_job_settings, variables=1, **changes):
    shape = ExampleSchema(0, 12, (), leads=12, window=WindowSchema(48, variables, 1))
    return create_estimator(
        job_resolution.apply_defaults(Job.of(**small_job_settings | changes, every="1h")), shape
    ).engine.learner


@pytest.fixture(scope="module")
def finished_run(small_job_settings, tmp_path_factory):
    """Return a run with a missing input and a late station, its directory, replies and data."""
    data = make_stations(hours=HOURS) | {"late": make_station(9, hours=135, start=HOURS - 135)}
    data["owner-1"] = data["owner-1"].drop("cloud")
    directory, replies = tmp_path_factory.mktemp("run"), []
    execute_call = OwnerRuntime.execute_call

    def record_replies(runtime, call):
        for names, stacked in execute_call(runtime, call):
            if len(runtime.owners) > 1:
                replies.extend((call.step.id, key, rows[0]) for key, rows in stacked.items())
            yield names, stacked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OwnerRuntime, "execute_call", record_replies)
        patch.setattr("skerry.training.owner_memory.MIN_SPILL_LENGTH", 1)
        patch.setattr("skerry.models.networks.base.MIN_SPILL_LENGTH", 1)
        patch.setattr("skerry.storage.spill.MIN_SPILL_BYTES", 1000)
        return (
            skerry.run(data, **small_job_settings, inputs="cloud", out=directory),
            directory,
            replies,
            data,
        )


def test_lm_weather_beats_naive_and_sends_only_lora_weights(finished_run):
    run, _, replies, _ = finished_run
    assert get_rmse(run, "federated") < get_rmse(run, "naive")
    lora_count = 2 * 2 * 2 * 32 * 8
    assert run.summary["shared_parameters"] == lora_count < run.summary["trained_parameters"]
    assert all("lora" in name for name in run.predictor.pipeline.model.weights)
    sent = {
        (key, reply.size)
        for step_id, key, reply in replies
        if step_id.startswith("training.") and reply.size > 1
    }
    assert sent == {("weights", lora_count)}
    first, second = (run.predictor.personal_models[f"owner-{i}"].model.weights for i in (0, 2))
    assert not np.array_equal(first["net.head.linear.weight"], second["net.head.linear.weight"])


def test_backbone_is_neither_trained_nor_saved(finished_run, backbone):
    run, directory, *_ = finished_run
    source, personal = (
        load_pretrained_weights(backbone),
        run.predictor.personal_models["owner-0"].model,
    )
    assert np.any(personal.weights["net.backbone.layers.0.lora.value_b"])
    with run.predictor.estimator.use_fitted_module(personal) as module:
        trained = module.net.backbone
    assert trained.positions.equal(source.read_vector("wpe.weight")[:6])
    saved = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    names = {"attend": "attn.c_attn", "merge": "attn.c_proj", "expand": "mlp.c_fc"}
    names |= {"shrink": "mlp.c_proj", "norm1": "ln_1", "norm2": "ln_2"}
    for i, layer in enumerate(trained.layers):
        for layer_name, source_name in names.items():
            submodule = layer.get_submodule(layer_name)
            weight = submodule.weight if "norm" in layer_name else submodule.matrix
            assert weight.equal(source.read_vector(f"h.{i}.{source_name}.weight"))
            assert submodule.bias.equal(source.read_vector(f"h.{i}.{source_name}.bias"))
            assert weight.numpy().tobytes()[:64] not in saved


def test_owner_without_personal_head_gets_labelled_naive_predictions(finished_run):
    run, directory, _, data = finished_run
    assert get_rmse(run, "federated", "late") == get_rmse(run, "naive", "late") != []
    assert get_rmse(run, "shared") == get_rmse(run, "naive")
    daily = data["owner-0"].with_columns(temp=pl.int_range(pl.len()) % 24 * 1.0)
    new = {"owner-0": data["owner-0"], "stranger": daily}
    outputs = skerry.load(directory).predict(new)
    assert outputs.equals(run.predict(new))
    known, unknown = outputs.partition_by("owner")
    assert set(known["model"]) == {"personal"} and set(unknown["model"]) == {"naive"}
    assert unknown["predicted"].to_numpy() == pytest.approx(daily["temp"][-24:-12], abs=1e-4)
    assert unknown["lower_80"].is_null().all() and known["lower_80"][0] is not None


def test_the_job_file_pins_the_backbone(finished_run, backbone):
    job = tomllib.loads((finished_run[1] / "job.toml").read_text())
    assert (job["backbone"], job["backbone_hash"]) == (
        str(backbone),
        load_pretrained_weights(backbone).hash,
    )


def test_the_decomposition_finds_trend_and_cycle():
    steps = torch.arange(192.0)
    trend, cycle, residual = 0.02 * steps, torch.sin(steps * torch.pi / 12), 0.2 * (-1) ** steps
    series = torch.stack([trend + cycle + residual, torch.zeros(192)], 1)[None]
    components_by_name = decompose_series(series)
    assert torch.allclose(sum(components_by_name.values()), series, atol=1e-5)
    for actual, expected in zip(components_by_name.values(), (trend, cycle, residual), strict=True):
        assert (actual[0, 12:-12, 0] - expected[12:-12]).abs().max() < 0.1


@pytest.mark.parametrize(
    ("changes", "shared", "absent"),
    [
        ({}, ["*lora*"], ""),
        ({"private": "none"}, ["*"], ""),
        ({"private": "*,!*generator*"}, ["*generator*"], ""),
        ({"private": "*,!*bias", "frozen": "!*backbone*bias"}, ["*bias"], ""),
        ({"private": "*", "components": "trend,residual"}, [], "seasonal"),
        ({"components": "none", "frozen": "*head*"}, ["*lora*"], "trend head"),
        ({"generators": "none", "shortcut": False}, ["*lora*"], "generator shortcut"),
        ({"model": "gpt4ts"}, ["*"], "lora prompts attend expand"),
    ],
)
def test_settings_select_trained_and_shared_tensors(changes, shared, absent, small_job_settings):
    weights = create_learner(small_job_settings, **changes).weights
    names = list(weights.tensors)
    expected = [name for name in names if any(fnmatch(name, pattern) for pattern in shared)]
    assert list(weights.unflatten_vector(weights.initial[: weights.shared])) == expected
    assert not [name for name in names for word in absent.split() if word in name]
    backbone_names = {
        name.rpartition(".")[2] for name in names if "backbone" in name and "lora" not in name
    }
    unfrozen = {"bias"} if "bias" in changes.get("frozen", "") else set()
    assert backbone_names == ({"weight", "bias", "positions"} if "model" in changes else unfrozen)


def test_all_parameters_get_gradients_and_forecast_is_scale_equivariant(small_job_settings):
    learner, generator = (
        create_learner(small_job_settings, variables=2),
        torch.Generator().manual_seed(0),
    )
    weights = learner.weights.initial + np.random.default_rng(0).normal(0, 0.1, len(learner.flat))
    module = learner.load_vectors(weights.astype(np.float32), learner.buffers.initial)
    values = torch.randn(4, 48, 2, generator=generator)
    mask_and_calendar = torch.ones(4, 48, 2 + len(CALENDAR_CARDINALITIES))
    outputs = module(torch.cat([values, mask_and_calendar], 2))
    gradients = torch.autograd.grad(outputs.square().sum(), learner.parameters)
    assert all(gradient.any() for gradient in gradients)
    assert torch.allclose(
        module(torch.cat([3 * values + 7, mask_and_calendar], 2)), 3 * outputs, atol=1e-3
    )


@pytest.mark.parametrize("changes", [{}, {"model": "gpt4ts", "method": "fedkd", "bits": 16}])
def test_model_learns_periodic_signal_without_shortcut(changes, small_job_settings):
    """The period is 17 hours, which neither naive baseline captures, and there is no shortcut."""
    wave = (pl.int_range(pl.len()) * 2 * np.pi / 17).sin()
    data = {
        name: frame.with_columns(temp=wave) for name, frame in make_stations(2, hours=HOURS).items()
    }
    training = {"layers": 1, "rounds": 3, "local_steps": 15, "lr": 0.02, "shortcut": False}
    run = skerry.run(data, **small_job_settings | training | changes, refit=False)
    assert get_rmse(run, "federated")[0] < 0.25 * get_rmse(run, "naive")[0]


def test_imputation_does_not_read_hidden_cells(small_job_settings):
    job = {k: v for k, v in small_job_settings.items() if k not in ("horizon", "stride")}
    job |= {"task": "impute", "target": ["temp", "cloud"], "hide": 0.5}
    job |= {"predictions": True, "refit": False, "rounds": 1}
    data = make_stations(2, hours=400)
    first = skerry.run(data, **job)
    assert get_rmse(first, "federated")[0] < get_rmse(first, "naive")[0]

    def corrupt_hidden_cells(owner, frame):
        hidden = first.predictions.filter(owner=owner).partition_by("target", as_dict=True)
        return frame.with_columns(
            pl.col(name) + 5 * pl.col("time").is_in(cells["time"].to_list())
            for (name,), cells in hidden.items()
        )

    second = skerry.run(
        {owner: corrupt_hidden_cells(owner, frame) for owner, frame in data.items()}, **job
    )
    assert second.predictions["federated"].equals(first.predictions["federated"])
    assert (second.predictions["observed"] > first.predictions["observed"] + 4).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 7}, "has 6 layers"),
        ({"lookback": 300}, "takes 32 patches"),
        ({"method": "ensemble"}, "nothing can be private"),
        ({"beside": "fedprox"}, "score shared models"),
        ({"model": "linear,lm-weather"}, "blend"),
        ({"model": "gpt4ts", "rank": 4}, "--rank"),
        ({"inputs": "cloud", "generators": "position"}, "only the token generator"),
    ],
)
def test_invalid_settings_are_rejected(changes, message, small_job_settings):
    with pytest.raises(skerry.SkerryError, match=message):
        skerry.run(make_stations(2, hours=HOURS), **small_job_settings | changes)
