"""Kill the hub or a node at random moments, and check that every run ends with the same model.

    python benchmarks/faults.py [--kills 100] [--models linear trees mlp] [--seed 0]

Three nodes hold synthetic series. Each job first runs without faults. Then it runs repeatedly
while processes get SIGKILL and are restarted. One fault in ten is a full disk instead: for two
seconds the process can write nothing to any file (RLIMIT_FSIZE). The seed fixes the targets and
the delays; the point at which each fault occurs also depends on the machine. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from multiprocessing.context import ForkServerProcess
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from deployment.processes import SINGLE_THREAD_ENVIRONMENT, ProcessDeployment
from deployment.rig import DEFAULT_JOB, wait_until, write_station

from skerry import cli
from skerry.client.connection import HubUnavailableError
from skerry.protocol.messages import TERMINAL_STATUSES

NODES = ("north", "south", "west")
JOBS = {
    "linear": {},
    "trees": {"trees": 10, "tree_depth": 4},
    "mlp": {"rounds": 40, "method": "scaffold"},
}
LIBRARIES = {"linear": "linear", "trees": "trees", "mlp": "networks.mlp"}


class ForkedCommand(ForkServerProcess):
    """A CLI process that is forked with its libraries preloaded, so that it restarts quickly."""

    def __init__(self, args, log):
        super().__init__()
        self.args, self.log = args, log
        self.start()

    def run(self):
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        sys.argv[1:] = self.args
        cli.main()

    wait = ForkServerProcess.join


class ForkedDeployment(ProcessDeployment):
    spawn_process = ForkedCommand


def read_result_files(cluster, run):
    """Return the bytes of the hub's and each node's model and score files, by (name, path)."""
    progress = cluster.client.watch(run)
    assert progress.status == "done", progress.reason
    cluster.client.result(run).save(cluster.directory / "out" / "runs" / run)
    files = {}
    for name in "out", *NODES:
        run_directory = cluster.directory / name / "runs" / run
        wait_until((run_directory / "summary.json").exists, 120)
        for path in run_directory / "scores.csv", *run_directory.glob("model/**/*.safetensors"):
            files[name, str(path.relative_to(run_directory))] = path.read_bytes()
    return files


def fetch_progress(cluster, run):
    while True:
        assert all(process.is_alive() for process in cluster.running.values()), "a process exited"
        with suppress(HubUnavailableError):
            return cluster.client.progress(run)


def fill_disk(process):
    limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    time.sleep(2)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)


def inject_faults(cluster, run, rng, seconds, faults, max_kills):
    """Inject faults, up to `seconds` / 2.5 apart, until the run ends or `max_kills` is reached."""
    while faults["hub killed"] + faults["node killed"] < max_kills:
        time.sleep(random.uniform(0, seconds / 2.5))
        if fetch_progress(cluster, run).status in TERMINAL_STATUSES:
            return
        is_disk_fault = faults.total() % 20 < 2
        name = rng.choice(["hub", rng.choice(NODES)])
        if is_disk_fault:
            name = rng.choice(NODES) if faults.total() % 2 else "hub"
        role = "hub" if name == "hub" else "node"
        if is_disk_fault:
            fill_disk(cluster.running[name])
            faults[f"{role} disk full"] += 1
        else:
            cluster.kill_process(name)
            cluster.start_process(name)
            faults[f"{role} killed"] += 1
        # Otherwise most faults would only hit processes that are still starting.
        position = fetch_progress(cluster, run).model_dump(include={"status", "stage", "round"})
        wait_until(
            lambda p=position: p["status"] in TERMINAL_STATUSES or has_progressed(cluster, run, p),
            180,
        )


def has_progressed(cluster, run, position):
    return fetch_progress(cluster, run).model_dump(include=set(position)) != position


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--models", nargs="+", default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed + 1)  # Separate from `rng`: the number of delays varies.
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    preloaded_modules = [
        "hub.server",
        "cli.node",
        "report.page",
        *(f"models.{LIBRARIES[m]}" for m in args.models),
    ]
    multiprocessing.set_forkserver_preload([f"skerry.{module}" for module in preloaded_modules])
    rng, faults, expected = random.Random(args.seed), Counter(), {}
    with tempfile.TemporaryDirectory() as name, ForkedDeployment(Path(name)) as cluster:
        data = {n: write_station(Path(name, f"{n}.csv"), i, 1500) for i, n in enumerate(NODES)}
        cluster.add_nodes(data, "--accept", "builtin")
        for run_count, model in zip(count(1), cycle(args.models)):
            job = DEFAULT_JOB.replace(model=model, **JOBS[model])
            if model not in expected:
                started = time.monotonic()
                baseline = read_result_files(cluster, cluster.client.submit(job))
                expected[model] = baseline, min(3, time.monotonic() - started)
            baseline, seconds = expected[model]
            run = cluster.client.submit(job)
            inject_faults(cluster, run, rng, seconds, faults, args.kills)
            files = read_result_files(cluster, run)
            mismatches = [key for key in baseline if files.get(key) != baseline[key]]
            assert not mismatches, f"run {run_count} ({model}) differs in {mismatches}"
            print(f"run {run_count} ({model}) is the same after {dict(faults)}", file=sys.stderr)
            if faults["hub killed"] + faults["node killed"] >= args.kills:
                break
    print(json.dumps({"runs": run_count, "identical": run_count, **faults}))


if __name__ == "__main__":
    main()
