"""Peak memory by years of data, and the fraction of training spent reading, at ERA5's 1.5° shape.

    python benchmarks/grids.py [--years 1 10] [--model fourcastnet] [--size small]

The store is synthetic, in WeatherBench 2's layout: 121 x 240, 6-hourly, five variables on 13
levels and four at the surface, in compressed chunks of 8 steps. Its chunks are hard links to a
few, so that any number of years takes 300 MB of disk. Reading thus pays for decompression and
copying, but never waits for a disk. Each figure is from a whole run in a new process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from grid import fields

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)
CHUNK_STEPS, DISTINCT_CHUNK_COUNT = 8, 4


def write_store(path, years):
    import zarr

    weather = fields.make_weather_dataset(
        (*fields.SURFACE_VARIABLES, *fields.UPPER_AIR_VARIABLES),
        CHUNK_STEPS * DISTINCT_CHUNK_COUNT,
        1.5,
        LEVELS,
    )
    weather = weather.sortby("latitude").transpose(..., "longitude", "latitude")
    encoding = {
        name: {"chunks": (CHUNK_STEPS, *variable.shape[1:])} for name, variable in weather.items()
    }
    encoding["time"] = {"units": "hours since 1979-01-01", "chunks": (100_000,)}
    weather.to_zarr(path, zarr_format=2, encoding=encoding)
    group, chunk_count = (
        zarr.open_group(path, use_consolidated=False),
        int(years * 1461) // CHUNK_STEPS,
    )
    for name in ("time", *weather):
        group[name].resize((chunk_count * CHUNK_STEPS, *group[name].shape[1:]))
    group["time"][:] = 6 * np.arange(chunk_count * CHUNK_STEPS)
    for name, variable in weather.items():
        suffix = ".0" * (variable.ndim - 1)
        for index in range(DISTINCT_CHUNK_COUNT, chunk_count):
            os.link(
                path / name / f"{index % DISTINCT_CHUNK_COUNT}{suffix}",
                path / name / f"{index}{suffix}",
            )
    zarr.consolidate_metadata(path)


def measure_run(path, settings):
    """Run a job, and print its peak memory and its CPU seconds in training and in reading."""
    import skerry
    from skerry.data.grids import Grid
    from skerry.training.engine import TrainingEngine

    seconds, timer_stack = Counter(), []

    def wrap_with_timer(name, function):
        def call_function(*args, **kwargs):
            timer_stack.append(name)
            started = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[" ".join(timer_stack)] += time.process_time() - started
                timer_stack.pop()

        return call_function

    Grid.read_frames = wrap_with_timer("loading", Grid.read_frames)
    TrainingEngine.run_local_steps = wrap_with_timer("training", TrainingEngine.run_local_steps)
    skerry.run(path, task="grid", target="t2m,u10,v10", horizon="1d", refit=False, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({**seconds, "all": time.process_time(), "peak": peak}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--model", default="fourcastnet")
    parser.add_argument("--size", default="small")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "size": arguments.size, "rounds": arguments.rounds}
    if arguments.measure:
        # About eight test origins, however many years there are.
        return measure_run(
            arguments.measure, settings | {"stride": int(37 * arguments.years[0]) | 1}
        )
    print("| Years | Fields, GB | Peak, MB | Training, CPU s | Of that, loading | Run, CPU s |")
    print("| --- | --- | --- | --- | --- | --- |")
    for years in arguments.years:
        with tempfile.TemporaryDirectory() as directory:
            write_store(path := Path(directory, "era5.zarr"), years)
            flags = [f"--{name}={value}" for name, value in settings.items()]
            command = [sys.executable, __file__, f"--measure={path}", f"--years={years}", *flags]
            result = json.loads(subprocess.check_output(command).splitlines()[-1])
        print(
            f"| {years:g} | {years * 1461 * 69 * 121 * 240 * 4 / 1e9:.0f} | {result['peak']:,.0f} "
            f"| {result['training']:.0f} | {result['training loading'] / result['training']:.1%} "
            f"| {result['all']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
