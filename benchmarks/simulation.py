"""Seconds per round of `skerry.train` beside other simulators, on the same synthetic work.

    python benchmarks/simulation.py --pfl VENV/bin/python [--flower VENV/bin/python]
    python benchmarks/simulation.py variants --pfl VENV/bin/python     other modules, losses, Adam
    python benchmarks/simulation.py methods                            cost relative to fedavg
    python benchmarks/simulation.py owners                             1,000 to 10,000 owners

The workloads and the peers' runners are read from --peers. Each measurement runs in a new process,
and peers run in a network namespace that has only loopback.
"""

import argparse
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

VARIANTS = ["conv", "gru", "lstm", "residual", "batch-norm", "dropout", "huber", "own-loss", "adam"]
METHODS = ["fedavg", "fedprox", "scaffold", "fedadam"]


def get_module_builder(variant):
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self, layer_type):
            super().__init__()
            self.cells, self.head = layer_type(15, 32, batch_first=True), nn.Linear(32, 1)

        def forward(self, x):
            return self.head(self.cells(x.view(-1, 12, 15))[0][:, -1])

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def build_mlp(*middle):
        return nn.Sequential(nn.Linear(180, 64), *middle, nn.Linear(64, 1))

    def build_convolutional():
        first, second = nn.Conv1d(6, 8, 3, padding=1), nn.Conv1d(8, 8, 3, stride=2)
        layers = [first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(112, 1)]
        return nn.Sequential(nn.Unflatten(1, (6, 30)), *layers)

    return {
        "conv": build_convolutional,
        "gru": lambda: Recurrent(nn.GRU),
        "lstm": lambda: Recurrent(nn.LSTM),
        "residual": lambda: build_mlp(Residual(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())),
        "batch-norm": lambda: build_mlp(nn.Tanh(), nn.BatchNorm1d(64)),
        "dropout": lambda: build_mlp(nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.SiLU()),
    }.get(variant)


def measure_workload(args):
    """Time one configuration in this process. A variant patches the peer runner's workload."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(args.peers))
    workloads = __import__("workloads")  # first: it starts the clock
    import torch
    from torch.nn import functional

    runner, name, variant, method = args.one
    loss = {
        "huber": functional.huber_loss,
        "own-loss": lambda output, y: (output - y).cosh().log().mean(),
    }.get(variant, functional.mse_loss)
    if variant != "plain":
        workloads.WORKLOADS[name] = workloads.WORKLOADS[name]._replace(rounds=8)
    if variant == "batch-norm":  # PyTorch refuses a last batch of one row
        load_client_data = workloads.client_data
        workloads.client_data = lambda *a: tuple(v[: len(v) // 2 * 2] for v in load_client_data(*a))
    if build := get_module_builder(variant):
        workloads.model = cache(lambda _: (torch.manual_seed(0), build())[1])
    if variant == "adam":
        workloads.LR = 0.001

    if runner != "skerry":
        sgd, functional.mse_loss = torch.optim.SGD, loss
        if variant == "adam":  # the coordinator's own optimiser has a rate of 1
            torch.optim.SGD = lambda p, lr: (sgd if lr == 1 else torch.optim.Adam)(p, lr=lr)
        thread_options = ["--threads", "2", *["--workers", "1"] * (runner != "loop")] * (
            name == "S3"
        )
        sys.argv = [runner, name, *thread_options]
        runpy.run_path(str(args.peers / f"run_{runner}.py"), run_name="__main__")
        return

    import skerry

    spec, round_end_times = workloads.WORKLOADS[name], []
    fit = skerry.train(
        dict(enumerate(workloads.all_data(name))),
        workloads.model(name),
        loss=loss,
        method=method,
        rounds=spec.rounds,
        batch_size=spec.batch,
        lr=workloads.LR,
        optimizer="adam" if variant == "adam" else "sgd",
        shuffle=False,
        on_round=lambda _: round_end_times.append(time.perf_counter()),
    )
    workloads.report("skerry", "", name, round_end_times, fit.model.state_dict())


def measure_owner_scaling(owner_count):
    """Print round time and peak memory for `owner_count` owners on the MLP of S1.

    A tenth of the owners take part in each round, each with 32 to 95 rows.
    """
    import torch
    from torch import nn

    import skerry

    torch.manual_seed(0)
    data = {i: (x := torch.randn(32 + i % 64, 180), x[:, :1].tanh()) for i in range(owner_count)}
    hidden = [nn.Linear(180, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()]
    peaks = []
    fit = skerry.train(
        data,
        nn.Sequential(*hidden, nn.Linear(32, 1)),
        rounds=60,
        participation=0.1,
        optimizer="sgd",
        on_round=lambda _: peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10),
    )
    seconds = statistics.median(entry["seconds"] for entry in fit.history)
    print(
        f"{owner_count:6} owners  {seconds:.3f} s a round  "
        f"{peaks[9]} MB at round 10, {peaks[-1]} at 60"
    )


def run_measurement(args, runner, name, variant="plain", method="fedavg"):
    python = getattr(args, runner, None) or sys.executable
    command = [python, __file__, "--peers", args.peers, "--one", runner, name, variant, method]
    if runner != "skerry":
        unshare = ["unshare", "-rn" if os.geteuid() else "-n"]
        command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(
        next(line for line in process.stdout.splitlines() if line.startswith('{"peer"'))
    )


def print_result(label, result, baseline):
    ratio = result["round_s"] / baseline["round_s"]
    print(
        f"{label:24} {result['round_s']:8.4f} s a round  {ratio:5.2f}x  "
        f"{result['wall_s']:6.1f} s in all  loss {result['final_loss']:.6f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", nargs="?", choices=["variants", "methods", "owners"])
    parser.add_argument(
        "--peers", type=Path, default=Path(__file__).parents[2] / "shared" / "peers"
    )
    parser.add_argument("--only", nargs="+", help="workloads or variants")
    for peer in ("pfl", "flower", "nvflare"):
        parser.add_argument(f"--{peer}", help=f"a Python that has {peer}")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()

    def filter_names(names):
        return [name for name in names if name in (args.only or ())] or names

    if args.one:
        return (
            measure_owner_scaling(int(args.one[0]))
            if args.suite == "owners"
            else measure_workload(args)
        )
    peers = [peer for peer in ("pfl", "flower", "nvflare") if getattr(args, peer)]
    if args.suite == "owners":
        for count in ("1000", "3000", "10000"):
            subprocess.run([sys.executable, __file__, "owners", "--one", count], check=True)
    elif args.suite == "methods":
        for name in filter_names(["S1", "S2"]):
            results = {
                method: run_measurement(args, "skerry", name, method=method) for method in METHODS
            }
            for method in METHODS:
                print_result(f"{name} {method}", results[method], results["fedavg"])
    else:
        variants = filter_names(VARIANTS) if args.suite else ["plain"]
        runners = (peers[:1] or ["loop"]) if args.suite else ["loop", *peers]
        for name in filter_names(["S1", "S2"] if args.suite else ["S1", "S2", "S3"]):
            for variant in variants:
                label = f"{name} {variant}" if args.suite else name
                print_result(
                    f"{label} skerry",
                    baseline := run_measurement(args, "skerry", name, variant),
                    baseline,
                )
                for runner in (r for r in runners if (r, name) != ("nvflare", "S2")):
                    print_result(
                        f"{label} {runner}", run_measurement(args, runner, name, variant), baseline
                    )


if __name__ == "__main__":
    main()
