"""End-to-end jobs on hub and node processes, through the command line."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from deployment.processes import ProcessDeployment, run_cli
from deployment.rig import DEFAULT_JOB, write_station
from polars.testing import assert_frame_equal

import skerry
from skerry.config import Job

JOBS = {"linear": {}, "trees": {"trees": 8, "tree_depth": 4}, "mlp": {"rounds": 5}}
OWNERS = ("north", "south", "west")


def assert_matches_simulation(cluster, job, data, profile):
    """Run `job` on `cluster`, and assert that all scores match a simulation on `data`."""
    directory = cluster.directory / job.model
    skerry.run(data, job).save(directory / "simulated")
    run_cli(
        "submit",
        directory / "simulated/job.toml",
        "--hub",
        profile,
        "--out",
        directory / "deployed",
    )
    run = cluster.client.runs()[0].id
    simulated = pl.read_csv(directory / "simulated/scores.csv")
    run_directories = {"all": directory / "deployed"} | {
        name: cluster.directory / name / "runs" / run for name in OWNERS
    }
    for owner, run_directory in run_directories.items():
        scores = pl.read_csv(run_directory / "scores.csv")
        assert set(scores["owner"]) == {"all", owner}
        assert_frame_equal(
            scores.filter(owner=owner),
            simulated.filter(pl.col("setting") != "pooled", owner=owner),
            check_row_order=False,
            rel_tol=1e-4,
            abs_tol=1e-4,
        )
        assert (run_directory / "report.html").exists()
        assert owner == "all" or skerry.load(run_directory).predict(data).height
    # An author that is no owner reaches the model through the hub.
    client = skerry.Client(profile)
    (version,) = [item for item in client.models.versions() if item.run == run]
    served = client.model(version.name, version.version).predict({"new": data})
    shared = replace(skerry.load(run_directories["north"]).predictor, node_owner=None)
    assert_frame_equal(served, shared.predict({"new": data}))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    for seed in range(6):
        write_station(directory / "data" / OWNERS[seed % 3] / f"site{seed}.csv", seed, 900)
    with ProcessDeployment(directory) as cluster:
        cluster.add_nodes(
            {owner: directory / "data" / owner for owner in OWNERS}, "--accept", "builtin"
        )
        invite = run_cli("invite", "ann", "--hub", directory / "hub", "--role", "analyst").stdout
        run_cli("login", directory / "ann", "--invite", invite)
        yield cluster


@pytest.mark.parametrize("model", JOBS)
def test_a_simulated_job_runs_unchanged(cluster, model):
    job = DEFAULT_JOB.replace(model=model, **JOBS[model])
    assert_matches_simulation(cluster, job, cluster.directory / "data", cluster.directory / "ann")
    maps = Path(f"/proc/{cluster.running['north'].pid}/maps")
    if maps.exists():
        assert ("libtorch" in maps.read_text()) == (model == "mlp")


def test_beijing_on_three_nodes_matches_the_simulation(real_data, tmp_path):
    for owner, path in zip(OWNERS, sorted((real_data / "beijing-air").glob("PRSA*")), strict=False):
        (tmp_path / "data" / owner).mkdir(parents=True)
        first_year = gzip.decompress(path.read_bytes()).splitlines(keepends=True)[: 1 + 365 * 24]
        (tmp_path / "data" / owner / path.stem).write_bytes(b"".join(first_year))
    with ProcessDeployment(tmp_path) as cluster:
        cluster.add_nodes(
            {owner: tmp_path / "data" / owner for owner in OWNERS}, "--accept", "builtin"
        )
        for model, settings in JOBS.items():
            job = Job.of(target="PM2.5", horizon="24h", model=model, **settings)
            assert_matches_simulation(cluster, job, tmp_path / "data", tmp_path / "hub")


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_kills_and_full_disks_do_not_change_the_results():
    script = Path(__file__).parents[2] / "benchmarks" / "faults.py"
    command = [sys.executable, script, "--kills", "5", "--models", "trees"]
    faults = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert faults.keys() >= {"hub killed", "node killed", "hub disk full", "node disk full"}
