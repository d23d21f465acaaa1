"""Time rounds with no training on a real hub and nodes, with TLS, secure sums and checkpoints.

    python benchmarks/deployed.py [D1 D2] [--nodes 3] [--flower VENV]

D1 has 15,000 float32 parameters and D2 25 million. Each node adds its own shift to the weights,
as in the peers' deployed benchmark. With --flower, that benchmark runs too, from an environment
that has flwr and psutil. Past 8 nodes, nodes are threads of 4 processes, to save memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from deployment.processes import ProcessDeployment  # noqa: E402
from deployment.rig import DEFAULT_JOB, patch_experiment, wait_until, write_station  # noqa: E402

from skerry.federation import RoundState, step  # noqa: E402

WORKLOADS = {"D1": (15_000, 100), "D2": (25_000_000, 4)}


@step(id="benchmark.shift_weights", discloses="test values")
def shift_weights(owner, weights, nodes):
    shifted = weights + np.float32(1 + (int(owner.name) - (nodes - 1) / 2) / 64)
    shifted /= nodes
    return {"weights": shifted}


class AveragingState(RoundState, id="benchmark.averaging_state"):
    weights: np.ndarray


@dataclass
class AveragingMethod:
    parameters: int
    rounds: int
    timestamps: list[float]

    def initialize_state(self, federation):
        return AveragingState(weights=np.random.default_rng(0).random(self.parameters, np.float32))

    def run_round(self, federation, state):
        self.timestamps.append(time.monotonic())
        args = {"weights": state.weights, "nodes": len(federation.owners)}
        return AveragingState(weights=federation.sum(shift_weights, args)["weights"])


def run_benchmark_rounds(job, federation):
    method = AveragingMethod(job.batch_size, job.rounds, [])
    weights = federation.run_rounds("noop", method).weights
    timestamps = [*method.timestamps, time.monotonic()]
    displacement = weights[:1000] - np.random.default_rng(0).random(1000, np.float32)
    assert np.allclose(displacement, job.rounds, rtol=1e-4), (
        "not every node was averaged in every round"
    )
    return {"round_s": statistics.median(b - a for a, b in pairwise(timestamps[1:]))}


def run_server_process():
    """Run the CLI with `run_benchmark_rounds` as its experiment, or with --many, several nodes."""
    from skerry.cli import main
    from skerry.node import agent

    with patch_experiment(run_benchmark_rounds):
        if sys.argv[1] == "hub" or "--many" not in sys.argv:
            return main()
        for directory, invite, data in json.loads(sys.argv[-1]):
            policy = {"data": [data], "accept": "builtin"}
            threading.Thread(
                target=agent.run_node_agent, args=[Path(directory), invite], kwargs=policy
            ).start()
        threading.Event().wait()


def measure_workload(workload, nodes, directory):
    from skerry.storage.serialization import unpack_state

    parameters, rounds = WORKLOADS[workload]
    data = {str(i): write_station(directory / f"{i}.csv", i) for i in range(nodes)}
    with ProcessDeployment(directory, [sys.executable, __file__]) as cluster:
        if nodes <= 8:
            cluster.add_nodes(data, "--accept", "builtin")
        else:
            rounds = min(rounds, 10)
            node_arguments = [
                (str(directory / name), cluster.client.invite(name), str(data[name]))
                for name in data
            ]
            for i in range(4):
                cluster.start_process(f"many{i}", "--many", json.dumps(node_arguments[i::4]))
            wait_until(lambda: len(cluster.get_online_members()) == nodes, 300)
        run = cluster.client.submit(DEFAULT_JOB.replace(batch_size=parameters, rounds=rounds))
        progress = cluster.client.watch(run)
        assert progress.status == "done", progress.reason
        status = Path(f"/proc/{cluster.running['hub'].pid}/status").read_text()
    state = unpack_state((directory / "hub/runs" / run / "outcome.safetensors").read_bytes())
    result = state["experiment"].value
    peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return {"round_s": round(result["round_s"], 4), "server_peak_mb": round(peak_bytes / 1e6)}


def measure_flower(workload, args):
    script = [args.flower / "bin/python", args.peers / "deployed/bench.py", workload]
    namespace_prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*namespace_prefix, *script, "--nodes", str(args.nodes)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--flower", type=Path)
    parser.add_argument("--peers", type=Path, default=ROOT.parent / "shared/peers")
    args = parser.parse_args()
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as directory:
            skerry_result = measure_workload(workload, args.nodes, Path(directory))
        record = {"workload": workload, "nodes": args.nodes, **skerry_result}
        if args.flower:
            record["flower"] = flower_result = measure_flower(workload, args)
            record["speed_ratio"] = round(flower_result["round_s"] / skerry_result["round_s"], 1)
            record["memory_ratio"] = round(
                skerry_result["server_peak_mb"] / flower_result["server_peak_mb"], 2
            )
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    run_server_process() if sys.argv[1:2] in (["hub"], ["node"]) else main()
