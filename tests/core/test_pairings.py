"""Each pairing of task, model and method trains a model, or is rejected for a stated reason.

By default every pairing is validated, and only some are trained: each task with each model under
fedavg, and each task with one model on a hub and a cluster. SKERRY_ALL_PAIRINGS=1 trains them all.
"""

import os
from itertools import product

import numpy as np
import pytest
from deployment.rig import ThreadedDeployment
from grid import fields
from language.backbones import write_tiny_backbone
from namespaces import isolate_network
from stations import make_stations, write_csv_files
from tables.farms import make_farms

import skerry
from skerry.config.language import BACKBONES_ENV_VAR
from skerry.config.model_registry import MODELS, get_model_spec
from skerry.pipeline import job_resolution
from skerry.pipeline.experiment import run_experiment
from skerry.protocol.jobs import parse_remote_job
from skerry.training import METHODS

TASK_SETTINGS = {
    "forecast": {"target": "temp", "horizon": 6, "lookback": 24, "stride": 7},
    "impute": {"target": "temp", "hide": 0.3, "lookback": 24},
    "regress": {"target": "loss"},
    "classify": {"target": "loss", "threshold": "median"},
    "grid": {
        "target": "msl",
        "horizon": 2,
        "regions": "a=-90:-45,b=-30:-10,c=0:10,d=30:40,e=60:90",
    },
}
ALL_MODELS = [*MODELS, "linear,trees"]
ALL_METHODS = [*METHODS, "ensemble"]
NON_NETWORK_MODELS = ("linear", "trees", "linear,trees")
TABULAR_MODELS = (*NON_NETWORK_MODELS, "mlp", "tabnet")
GRID_MODELS = ("fourcastnet", "pangu")
BACKBONE = "acme/tiny"
TRAIN_ALL_PAIRINGS = bool(os.environ.get("SKERRY_ALL_PAIRINGS"))
BACK_END_SAMPLE = {
    "forecast": ["linear,trees"],
    "impute": ["dlinear"],
    "regress": ["linear"],
    "classify": ["mlp"],
    "grid": ["fourcastnet"],
}


def get_expected_rejection(task, model, method="fedavg"):
    """Return a pattern for the pairing's error message, or None if the pairing is supported."""
    if task == "grid":
        if model not in GRID_MODELS:
            return "Task grid takes one of the models fourcastnet"
        return "it has no ensemble" if method == "ensemble" else None
    if model == "lm-weather" and method == "ensemble":
        return "nothing can be private"
    if model in GRID_MODELS:
        return f"Model {model} forecasts gridded fields"
    if task in ("regress", "classify") and model not in TABULAR_MODELS:
        return f"Model {model} reads series"
    if model == "linear" and method not in ("fedavg", "ensemble"):
        return f"Model linear is solved exactly, so it has no use for method {method}"
    if model in NON_NETWORK_MODELS and method not in ("fedavg", "ensemble", "round-robin"):
        return f"Model {model} has no method {method}"
    return None


def list_supported_models(task, method="fedavg"):
    return [model for model in ALL_MODELS if not get_expected_rejection(task, model, method)]


def make_task_data(task):
    """Return data for five owners, the minimum for Krum."""
    if task == "grid":
        return fields.make_weather_dataset(steps=40, degrees=15)
    if task in ("forecast", "impute"):
        return make_stations(5, hours=250)
    farms = make_farms(cages=4, weeks=20)
    return farms | {f"other {name}": farms[name].reverse() for name in "ab"}


def build_small_job(task, model, method="fedavg"):
    settings = {"task": task, "model": model, "method": method, "refit": False}
    if "trees" in model and task != "grid":
        settings |= {"trees": 2}
    if model not in NON_NETWORK_MODELS:
        settings |= {"rounds": 1, "local_steps": 1, "batch_size": 4, "finetune": 0}
    supported_settings = get_model_spec(model.split(",")[0]).settings
    sizes = {"size": "tiny", "backbone": BACKBONE, "layers": 1}
    settings |= {name: value for name, value in sizes.items() if name in supported_settings}
    return skerry.Job.of(**settings, **TASK_SETTINGS[task])


@pytest.fixture(scope="module", autouse=True)
def install_backbone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    write_tiny_backbone(directory / BACKBONE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BACKBONES_ENV_VAR, str(directory))
        yield


@pytest.fixture(scope="module")
def cluster_client():
    pytest.importorskip("distributed")
    from skerry.pipeline.cluster import connect_cluster

    with isolate_network(), connect_cluster("local", workers=1) as client:
        yield client


@pytest.mark.parametrize(("task", "model"), list(product(TASK_SETTINGS, ALL_MODELS)))
def test_exactly_the_unsupported_pairings_are_rejected_before_data_is_read(task, model):
    for method in ALL_METHODS:
        job = build_small_job(task, model, method)
        if message := get_expected_rejection(task, model, method):
            with pytest.raises(skerry.SkerryError, match=message):
                job_resolution.validate_job(job)
        else:
            job_resolution.validate_job(job)


@pytest.mark.parametrize(
    ("task", "model", "method"),
    [
        (task, model, method)
        for task, method in product(
            TASK_SETTINGS, ALL_METHODS if TRAIN_ALL_PAIRINGS else ["fedavg"]
        )
        for model in list_supported_models(task, method)
    ],
)
def test_a_supported_pairing_trains_and_predicts(task, model, method):
    run = skerry.run(data := make_task_data(task), build_small_job(task, model, method))
    assert np.isfinite(run.scores.filter(owner="all", setting="federated")["value"][0])
    assert len(run.predict(data))


def write_task_data(task, directory):
    if task != "grid":
        return write_csv_files(make_task_data(task), directory)
    for name, band in fields.split_latitude_bands(make_task_data(task)).items():
        fields.write_weather_dataset(directory / f"{name}.nc", band)
    return directory


def compute_hub_scores(deployment, job):
    def compute_scores(federation):
        resolved_job = parse_remote_job(deployment.client.runs()[0].job)
        return run_experiment(resolved_job, federation).run_result.scores

    deployment.program = compute_scores
    return deployment.wait_for_result(deployment.approve_run(deployment.client.submit(job)))


def compute_simulated_scores(directory, job, **settings):
    return skerry.run(directory, job, **settings).findings.run_result.scores


@pytest.mark.parametrize("task", TASK_SETTINGS)
def test_every_back_end_gives_the_same_scores(task, cluster_client, tmp_path):
    directory, address = write_task_data(task, tmp_path / "data"), cluster_client.scheduler.address
    with ThreadedDeployment(tmp_path, owners="") as deployment, cluster_client.as_current():
        for path in directory.iterdir():
            deployment.add_node(path.stem, path)
        for model in list_supported_models(task) if TRAIN_ALL_PAIRINGS else BACK_END_SAMPLE[task]:
            job = build_small_job(task, model).replace(regions=())
            expected = compute_simulated_scores(directory, job)
            for back_end, actual in {
                "hub": compute_hub_scores(deployment, job),
                "cluster": compute_simulated_scores(directory, job, cluster=address),
            }.items():
                assert actual.keys() == expected.keys(), (model, back_end)
                # The later settings, such as pooled, need all owners in one process.
                for metric, scores in actual.items():
                    np.testing.assert_allclose(
                        scores[:4], expected[metric][:4], 1e-3, 1e-4, err_msg=f"{model}, {back_end}"
                    )
