"""A real hub with three nodes, an analyst and an outsider, and synthetic data for every task."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import numpy as np
import polars as pl
from deployment.rig import ThreadedDeployment, wait_until
from stations import make_station

from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Profile
from skerry.config import Job
from skerry.inference.predictor import Predictor
from skerry.pipeline import experiment
from skerry.serving import local, web
from skerry.serving.limits import ServingLimits

SCRIPT_COLUMN, FORMULA_COLUMN = "<script>document.title='owned'</script>", "=1+1"
REGRESSION_SETTINGS = {
    "task": "regress",
    "target": FORMULA_COLUMN,
    "inputs": ["temp", SCRIPT_COLUMN],
    "model": "linear",
}
_ORIGINAL_RUN_EXPERIMENT = experiment.run_experiment


def make_mixed_type_frame(seed, hours=400):
    """Return a frame with numeric, compass-point, categorical and label columns."""
    frame = make_station(seed, hours)
    compass_points = pl.Series(["N", "NE", "E", "SE", "S", "SW", "W", "NW", "N"])
    return frame.select(
        "time",
        "temp",
        "cloud",
        vane=compass_points.gather((frame["wind_dir"] / 45).round().cast(int)),
        sky=pl.when(pl.col("cloud") > 0).then(pl.lit("grey")).otherwise(pl.lit("clear")),
        feel=(pl.col("temp") > 8)
        .cast(int)
        .add(pl.col("temp") > 12)
        .replace_strict({0: "cold", 1: "mild", 2: "warm"}, default=None),
        dust=(300 + 100 * pl.col("cloud")).abs().round(1),
    )


def make_unsafe_name_frame(seed):
    frame, noise = make_mixed_type_frame(seed), np.random.default_rng(seed).normal(0, 0.3, 400)
    columns = {
        SCRIPT_COLUMN: pl.col("cloud"),
        FORMULA_COLUMN: pl.col("temp") + 2 * pl.col("cloud") + noise,
    }
    return frame.select("time", "temp", **columns)


class ServingDeployment(ThreadedDeployment):
    def get_client(self, name):
        return self.client if name == "admin" else Client(self.directory / name)

    def get_token(self, name):
        return Profile.load(self.directory / ("hub" if name == "admin" else name)).token

    def train_model(self, author="admin", approve=False, **settings):
        run = self.get_client(author).submit(Job.of(**REGRESSION_SETTINGS | settings))
        self.wait_for_result(self.approve_run(run) if approve else run)
        return run

    def wait_for_result(self, run):
        wait_until(lambda: self.get_status(run) in ("done", "failed", "paused"), 240)
        return super().wait_for_result(run)

    def load_predictor(self, run):
        pipeline = self.read_experiment_result(run).pipeline
        return Predictor(Job.of(**self.hub.database.find_run(run).job), pipeline, {})

    def post_prediction(
        self, token, name="level", rows=({"temp": 9.5, SCRIPT_COLUMN: 1},), **params
    ):
        headers = {"Authorization": f"Bearer {token}"}
        path = f"/v1/models/{name}/predict"
        return self.http.post(path, json=list(rows), headers=headers, params=params)


@contextmanager
def start_hub_with_owners(directory):
    with (
        ServingDeployment(directory, owners="") as rig,
        patch.object(experiment, "run_experiment", _ORIGINAL_RUN_EXPERIMENT),
    ):
        for seed, name in enumerate("abc"):
            make_unsafe_name_frame(seed).write_csv(directory / f"{name}.csv")
            rig.add_node(name, directory / f"{name}.csv")
        for role in "analyst", "outsider":
            join_hub(directory / role, rig.client.invite(role, role))
        rig.tls_context = Profile.load(directory / "hub").create_tls_context()
        with httpx.Client(base_url=rig.hub.url, verify=rig.tls_context, timeout=120) as rig.http:
            yield rig


@contextmanager
def start_model_server(run, **limits):
    """Run `skerry serve` in a thread, and yield an HTTP client for its model."""
    service = local.LocalModelService(run, "m", ServingLimits(**limits))
    with web.create_listener("127.0.0.1", 0) as listener:
        server = local.create_local_server(service, listener, None, None)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        wait_until(lambda: server.started)
        headers = {"Authorization": f"Bearer {service.key}"}
        with httpx.Client(base_url=f"{url}/v1/models/m", headers=headers, timeout=120) as http:
            http.origin, http.key = url, service.key
            yield http
        server.should_exit = True
        thread.join()
