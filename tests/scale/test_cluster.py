"""Whole jobs on Dask clusters of real processes, with synthetic stations."""

import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
from namespaces import isolate_network
from stations import make_station, make_stations, write_csv_files

import skerry
from skerry import SkerryError
from skerry.data import sources
from skerry.federation import step
from skerry.pipeline import simulation

distributed = pytest.importorskip("distributed")

from skerry.federation.dask import FAN_IN, DaskFederation, OwnerShard  # noqa: E402
from skerry.pipeline import cluster  # noqa: E402

JOB = {"target": "temp", "horizon": "3h", "lookback": "1d", "model": "linear"}
MLP = JOB | {"model": "mlp", "method": "scaffold", "rounds": 4, "finetune": 1, "local_steps": 4}


@pytest.fixture(scope="module", autouse=True)
def use_isolated_network():
    with isolate_network():
        yield


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])  # for workers to import this module
        with cluster.connect_cluster("local", workers=2) as client:
            yield client


@pytest.fixture
def run_on_cluster(client, monkeypatch):
    """Return a function that runs a job on the module's cluster, with no file read locally."""

    def run_job(*args, entry_point=skerry.run, **settings):
        with monkeypatch.context() as patch, client.as_current():
            patch.setattr(sources, "read_file_tables", WorkerOnlyReader(os.getpid()))
            return entry_point(*args, cluster=client.scheduler.address, **settings)

    return run_job


class WorkerOnlyReader:
    def __init__(self, client_pid):
        self.client_pid = client_pid

    def __call__(self, *args):
        assert os.getpid() != self.client_pid, "the client read a file"
        return sources.read_file_tables(*args)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_csv_files(make_stations(6, hours=600), tmp_path_factory.mktemp("data"))


def assert_scores_close(actual, expected, rtol):
    actual, expected = (
        run.scores.filter(pl.col("setting") != "pooled") for run in (actual, expected)
    )
    assert actual.drop("value").equals(expected.drop("value"))
    errors = pl.col("metric").is_in(["rmse", "mae"])
    np.testing.assert_allclose(
        actual.filter(errors)["value"], expected.filter(errors)["value"], rtol
    )


def test_a_local_cluster_listens_only_on_loopback_with_tls(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [entry for process in processes for entry in process.net_connections()]
    assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}
    assert all(url.startswith("tls://") for url in [client.scheduler.address, *client.nthreads()])


@pytest.mark.parametrize(
    "job",
    [
        JOB | {"owners": 4, "folds": 2},
        JOB | {"model": "trees", "trees": 2, "tree_depth": 2, "refit": False},
        {"task": "regress", "target": "temp", "model": "linear"},
    ],
    ids=["linear", "trees", "table"],
)
def test_cluster_scores_match_in_process_scores(run_on_cluster, data, job):
    run = run_on_cluster(data, **job)
    expected = skerry.run(data, **job)
    assert_scores_close(run, expected, 1e-4)
    by_period = (
        result.backtest_scores.filter(setting="federated", metric="rmse")
        for result in (run, expected)
    )
    np.testing.assert_allclose(*(scores["value"] for scores in by_period), 1e-4)
    assert run.job.cluster is None


def test_inconsistent_files_are_read_as_in_one_process(run_on_cluster, tmp_path):
    first, second = (make_station(i, 600).with_columns(city=pl.lit(n)) for i, n in enumerate("AB"))
    third = make_station(2, 600).with_columns(city=pl.lit("C")).rename({"cloud": "Cloud"})
    frames = {
        "early": pl.concat([first[:300], second[:300]]),
        "late": pl.concat([first[300:], second[300:]]),
        "other": third,
        "spare": make_station(3, 600).with_columns(city=pl.lit("D")),
        "stations": pl.DataFrame({"city": ["A", "B"], "height": [3, 5]}),
    }
    run = run_on_cluster(write_csv_files(frames, tmp_path), owner="city", **JOB)
    expected = skerry.run(tmp_path, owner="city", **JOB)
    assert_scores_close(run, expected, 1e-4)
    assert run.job == expected.job
    assert any("stations.csv" in note for note in run.findings.notes)
    with pytest.raises(SkerryError, match="Did you mean 'temp'"):
        run_on_cluster(tmp_path, owner="city", **JOB | {"target": "tmp"})


def test_a_network_survives_lost_workers_and_an_interruption(
    run_on_cluster, client, data, monkeypatch, tmp_path
):
    uninterrupted = run_on_cluster(data, **MLP)
    assert_scores_close(uninterrupted, skerry.run(data, **MLP), 1e-3)
    started_rounds = []

    def inject_failures(event):
        is_federated_fit = (event.phase, event.method) == ("federated", "mlp")
        if is_federated_fit and event.completed_rounds < event.max_rounds:
            started_rounds.append(event.completed_rounds)
            if started_rounds == [0, 1]:
                os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            if started_rounds == [0, 1, 2]:
                raise KeyboardInterrupt

    monkeypatch.setattr(
        simulation, "show_progress", contextmanager(lambda: (yield inject_failures))
    )
    with pytest.raises(KeyboardInterrupt):
        run_on_cluster(data, out=tmp_path, **MLP)
    assert run_on_cluster(data, out=tmp_path, **MLP).scores.equals(uninterrupted.scores)
    assert started_rounds == [0, 1, 2, 2, 3]


def test_a_comparison_runs_on_a_cluster(run_on_cluster, data):
    arguments = {"vary": {"owners": [2, 6]}, **JOB}
    actual = run_on_cluster(data, entry_point=skerry.compare, **arguments).table
    expected = skerry.compare(data, **arguments).table.filter(pl.col("setting") != "pooled")
    np.testing.assert_allclose(actual["valid_rmse"], expected["valid_rmse"], 1e-4)


@step(id="test_cluster.generate_values", discloses="test values")
def generate_values(owner):
    rng = np.random.default_rng(int(owner.name))
    return {"x": rng.normal(size=50) * 10.0 ** rng.integers(-8, 8)}


def test_sums_do_not_depend_on_the_workers(client, data):
    owners = [f"{i:03}" for i in range(100)]

    def compute_sum(client):
        partitions = cluster.partition_owners(owners, FAN_IN + 3)
        shards = [OwnerShard(names, client.submit(dict.fromkeys, names)) for names in partitions]
        return DaskFederation(client, shards).sum(generate_values)["x"]

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=3, protocol="tcp", **options) as other_cluster:
        with cluster.connect_cluster(other_cluster.scheduler_address) as second:
            np.testing.assert_array_equal(compute_sum(second), compute_sum(client))
        by_address = skerry.run(data, cluster=other_cluster.scheduler_address, **JOB)
    assert_scores_close(by_address, skerry.run(data, **JOB), 1e-4)


@step(id="test_cluster.count_calls", discloses="test values")
def count_calls(owner):
    owner.memory["calls"] = owner.memory.get("calls", 0) + 1
    return {"calls": owner.memory["calls"]}


def test_owner_memory_is_restored_on_a_worker_restarted_at_the_same_address(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_port": port}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as other_cluster,
        distributed.Client(other_cluster, set_as_default=False) as second,
    ):
        federation = DaskFederation(second, [OwnerShard(("a",), second.submit(dict.fromkeys, "a"))])
        assert [federation.sum(count_calls)["calls"] for _ in range(2)] == [1, 2]
        before = list(second.nthreads())
        second.restart_workers(before)
        second.wait_for_workers(1)
        assert list(second.nthreads()) == before
        assert federation.sum(count_calls)["calls"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 2}, "workers needs cluster"),
        ({"cluster": "local", "contribution": True}, "Leave out --cluster"),
        ({"cluster": "lokal"}, "Give --cluster local"),
    ],
)
def test_invalid_cluster_settings_are_rejected(data, settings, message):
    with pytest.raises(SkerryError, match=message):
        skerry.run(data, **JOB, **settings)
