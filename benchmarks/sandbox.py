"""What the sandbox adds to a round and to a job, against the same model run directly.

    python benchmarks/sandbox.py [--rounds 200] [--repeats 3]

A round is workload D1: 15,000 float32 parameters and no training. The figure is one owner's, as
nodes run in parallel. A job is examples/own-models on synthetic stations, in a new process,
with a requirements file that is already installed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests" / "sandbox")]

import stations  # noqa: E402
from common import EXAMPLES_DIRECTORY, render_model_source  # noqa: E402

from skerry.config import Job  # noqa: E402
from skerry.datasets.examples import ArrayExamples  # noqa: E402
from skerry.models.custom import packaging  # noqa: E402
from skerry.models.custom.runner import ModelRunner  # noqa: E402


def measure_round_milliseconds(directory, sandbox, round_count):
    (directory / "d1.py").write_text(render_model_source("model.weights += 1"))
    runner = ModelRunner(
        packaging.embed_model_code(Job.of(model=f"{directory}/d1.py:Model", sandbox=sandbox))
    )
    header = {"inputs": 150, "outputs": 100, "loss": "squared", "seed": 0, "settings": {}}
    examples = ArrayExamples(np.ones((8, 150), np.float32), np.ones((8, 100), np.float32))
    weights, durations = runner.call_model("start", header, {}, None)[1], []
    for _ in range(round_count):
        started = time.perf_counter()
        _, weights = runner.call_model(
            "train", header, weights, {"weights": ("float32", (150, 100))}, examples
        )
        durations.append(1000 * (time.perf_counter() - started))
    runner.close()
    assert (weights["weights"] == round_count).all()
    return statistics.median(durations)


def measure_job_seconds(directory, model, flag):
    command = [
        sys.executable,
        "-m",
        "skerry",
        "run",
        directory / "data",
        "--model",
        directory / model,
    ]
    command += ["--target", "temp", "--horizon", "2h", "--lookback", "6h", "--rounds", "5", flag]
    started = time.perf_counter()
    command += ["--out", directory / "run", "--overwrite"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        direct, sandboxed = (
            measure_round_milliseconds(directory, sandbox, args.rounds) for sandbox in (False, True)
        )
        print(json.dumps({"workload": "D1", "added_ms_a_round": round(sandboxed - direct, 2)}))

        stations.write_csv_files(stations.make_stations(hours=500), directory / "data")
        (directory / "requirements.txt").write_text("numpy>=2\n")
        for file, model in ("by_hand.py", "Linear"), ("net.py", "Net"):
            text = (EXAMPLES_DIRECTORY / file).read_text().replace("federated\n", "federated()\n")
            text = text.replace("federated(", "federated(requirements='requirements.txt',")
            (directory / file).write_text(text)
            measure_job_seconds(directory, f"{file}:{model}", "--sandbox")
            direct, sandboxed = (
                statistics.median(
                    measure_job_seconds(directory, f"{file}:{model}", flag)
                    for _ in range(args.repeats)
                )
                for flag in ("--no-sandbox", "--sandbox")
            )
            timings = {"direct_s": round(direct, 2), "added_s": round(sandboxed - direct, 2)}
            print(json.dumps({"job": file, **timings}), flush=True)


if __name__ == "__main__":
    main()
