"""What lm-weather costs on the real GPT-2, with a lookback of 192 and a horizon of 96.

    python benchmarks/language.py bytes     # on a hub and three nodes, as their sockets count them
    python benchmarks/language.py memory    # peak memory of whole runs, by the number of stations
    python benchmarks/language.py step      # a training step, against transformers with PEFT
    python benchmarks/language.py rivals DIRECTORY    # test errors of simpler forecasts of temp_c

All commands but the last use synthetic stations.
"""

import ssl
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from stations import make_stations, write_csv_files

import skerry
from skerry.config import Job
from skerry.config.language import DEFAULT_BACKBONE
from skerry.datasets.example_refs import (
    TRAINING_EXAMPLES,
    get_examples,
    get_preprocessor,
    set_preprocessor,
)
from skerry.federation import CheckpointStore
from skerry.inference.fitted_pipeline import build_estimator
from skerry.pipeline.backend_selection import open_backend_factory
from skerry.tasks import create_task

JOB = Job.of(target="temp", horizon=96, lookback=192, model="lm-weather")
ONE_STEP_JOB = JOB.replace(local_steps=1, batch_size=2)


def create_resolved_federation(job, data):
    with open_backend_factory(job) as create_backend:
        backend = create_backend(job, data)
        job = backend.resolve_job(job)
        return job, backend.create_federation(job, CheckpointStore(), None)


def prepare_estimator(job, federation):
    """Fit the preprocessor, install it at the owners, and return the job's estimator."""
    task = create_task(job)
    split = task.splitter.compute_split(federation)
    statistics = task.featurizer.compute_statistics(federation, split)
    preprocessor = task.featurizer.fit(federation, statistics, 0)
    federation.sum(set_preprocessor, {"preprocessor": preprocessor})
    return build_estimator(job, preprocessor)


def measure_traffic():
    from deployment.rig import ThreadedDeployment

    counts = Counter()

    def patch_socket_counter(name, direction, size):
        original = getattr(ssl.SSLSocket, name)

        def count_call(*args):
            result = original(*args)
            counts[direction] += size(result) * (
                threading.current_thread() is not threading.main_thread()
            )
            return result

        return patch.object(ssl.SSLSocket, name, count_call)

    def fit_and_record_traffic(job, byte_totals, federation):
        def record_totals(event):
            if event.method == job.model:
                byte_totals.append((counts["up"], counts["down"]))

        model = prepare_estimator(job, federation)
        federation.progress.callback = record_totals
        return {"shared": model.fit(federation, TRAINING_EXAMPLES).shared_parameter_count}

    variants = {
        "lm-weather": {},
        "lm-weather, 16 bits": {"bits": 16},
        "LM-Weather-AVE": {"private": "none"},
        "LM-Weather-AVE, fedkd": {"private": "none", "method": "fedkd", "local_steps": None},
    }
    print("Bytes for one station in one round, with HTTP and masks")
    with tempfile.TemporaryDirectory() as home, patch_socket_counter("send", "up", int):
        directory = write_csv_files(make_stations(3, hours=600), Path(home) / "data")
        with (
            patch_socket_counter("recv", "down", len),
            ThreadedDeployment(Path(home), owners="") as rig,
        ):
            for path in directory.iterdir():
                rig.add_node(path.stem, path, accept="nothing")
            for name, changes in variants.items():
                size = JOB if "method" in changes else ONE_STEP_JOB  # ranks depend on the training
                job, byte_totals = (
                    create_resolved_federation(size.replace(rounds=3, **changes), [directory])[0],
                    [],
                )
                rig.program = lambda federation, j=job, m=byte_totals: fit_and_record_traffic(
                    j, m, federation
                )
                run = rig.approve_run(rig.client.submit(job))
                while rig.get_status(run) not in ("done", "failed"):
                    threading.Event().wait(0.5)
                shared = rig.wait_for_result(run)["shared"]
                up, down = np.diff(byte_totals, axis=0).mean(0) / 3
                print(
                    f"{name:22} {shared:9,} shared  up {up:9,.0f}  down {down:9,.0f}  "
                    f"({up / 4 / shared:.3f} and {down / 4 / shared:.3f} of their size in float32)",
                    flush=True,
                )


def measure_memory(low_count=3, high_count=23):
    def measure_peak_bytes(count):
        process = subprocess.run([sys.executable, __file__, "run", str(count)], capture_output=True)
        assert not process.returncode, process.stderr.decode()
        return map(int, process.stdout.split())

    (low, private), (high, _) = measure_peak_bytes(low_count), measure_peak_bytes(high_count)
    per_station = (high - low) / (high_count - low_count)
    print(
        f"Peak memory: {low / 1e6:.0f} MB with {low_count} stations, "
        f"{high / 1e6:.0f} MB with {high_count}\n"
        f"A station adds {per_station / 1e6:.2f} MB, "
        f"{per_station / private:.2f} of its {private / 1e6:.2f} MB"
    )


def run_memory_probe(count):
    """Print a run's peak and private bytes. Private state does not depend on the layer count."""
    with tempfile.TemporaryDirectory() as out:
        data = make_stations(int(count), hours=3600)
        summary = skerry.run(data, ONE_STEP_JOB, layers=1, rounds=2, out=out).summary
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(1024 * int(peak), 4 * (summary["trained_parameters"] - summary["shared_parameters"]))


def measure_step_time(batch=16, steps=4, repeats=3):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Model

    from skerry.models.language.base import has_bfloat16
    from skerry.training.requests import RoundRequest
    from skerry.training.steps import compute_weighted_updates

    def prepare_skerry_round(bits):
        """Return a function that runs a whole round: windows, prompts, head, optimizer, reply."""
        job = JOB.replace(backbone_bits=bits, batch_size=batch, local_steps=steps)
        job, federation = create_resolved_federation(job, make_stations(1, hours=1500))
        model = prepare_estimator(job, federation)
        vectors = model.engine.learner.slice_shared_vectors(model.engine.learner.flatten_state({}))
        request = RoundRequest(
            engine_spec=model.network_spec,
            method="fedavg",
            examples=TRAINING_EXAMPLES,
            round_index=0,
            learning_rate=0.001,
            total_example_count=1000,
            **vectors,
        )
        return lambda: federation.sum(compute_weighted_updates, {"request": request})

    def prepare_peft_steps(bits):
        """Return a function that trains the same layers with PEFT on one batch, without dropout."""
        dtype = torch.bfloat16 if bits == 16 else torch.float32
        no_dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
        layers = GPT2Model.from_pretrained(
            DEFAULT_BACKBONE, n_layer=5, dtype=dtype, use_cache=False, **no_dropout
        )
        adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        layers = get_peft_model(layers, adapters).train()
        project, head = torch.nn.Linear(64, 768), torch.nn.Linear(24 * 768, 96)
        trained = [p for m in (project, layers, head) for p in m.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        x, y = torch.randn(batch, 24, 64), torch.randn(batch, 96)

        def run_steps():
            for _ in range(steps):
                hidden = layers(inputs_embeds=project(x).to(dtype)).last_hidden_state
                (head(hidden.flatten(1).float()) - y).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        return run_steps

    print(f"Seconds a step of {batch} windows, on {torch.get_num_threads()} threads (wall, CPU)")
    for bits in (16, 32) if has_bfloat16(torch.device("cpu")) else (32,):
        implementations = {"Skerry": prepare_skerry_round(bits), "PEFT": prepare_peft_steps(bits)}
        times = {name: [] for name in implementations}
        for _ in range(1 + repeats):
            for name, run_steps in implementations.items():
                wall, cpu = perf_counter(), process_time()
                run_steps()
                times[name].append((perf_counter() - wall, process_time() - cpu))
        for name, (_, *samples) in times.items():
            wall, cpu = (median(column) / steps for column in zip(*samples, strict=True))
            print(f"{bits} bits  {name:7} {wall:.3f}  {cpu:.3f}", flush=True)


def compare_baselines(directory):
    """Print the mean over stations of the test RMSE and MAE, as in a run's scores.csv."""

    def print_errors(name, federation, predict):
        errors = []
        for owner in federation.members.values():
            test = owner.data.build_test_set([get_preprocessor(owner)])
            predicted = predict(owner, get_examples(owner, "test"))
            scores = test.compute_scores(test.naive if predicted is None else predicted)
            errors.append([scores["rmse"][0, 0], scores["mae"][0, 0]])
        print("{:26} {:.3f}  {:.3f}".format(name, *np.nanmean(errors, 0)), flush=True)

    def predict_daily_profile(_, test):
        """Predict the mean of each hour of the day over the lookback."""
        past = test.get_windows()[..., 0]
        day = past.reshape(len(past), 8, 24).mean(1)
        return test.unscale_predictions(np.tile(day, 4) - past[:, -1:])

    variants = {
        "linear": {"model": "linear"},
        "linear, target only": {"model": "linear", "inputs": ()},
        "the shortcut by itself": {"frozen": "*,!*shortcut*", "layers": 1},
        "lm-weather, no shortcut": {"shortcut": False},
    }
    for name, changes in variants.items():
        job, federation = create_resolved_federation(
            JOB.replace(target="temp_c", stride=24, **changes), [directory]
        )
        model = prepare_estimator(job, federation)
        shared = model.fit(federation, TRAINING_EXAMPLES)

        def predict_personal(owner, test, model=model, shared=shared):
            personal = model.personalize(owner, TRAINING_EXAMPLES, shared) or shared
            return (
                None
                if personal.is_naive
                else test.unscale_predictions(model.predict(personal, test))
            )

        if name == "linear":
            print_errors("naive", federation, lambda *_: None)
            print_errors("mean daily profile", federation, predict_daily_profile)
        print_errors(name, federation, predict_personal)


if __name__ == "__main__":
    commands = {
        "bytes": measure_traffic,
        "memory": measure_memory,
        "run": run_memory_probe,
        "step": measure_step_time,
        "rivals": compare_baselines,
    }
    commands[sys.argv[1]](*sys.argv[2:])
