"""Time and peak memory of every feature, through the command line, Python, a hub and REST.

    python benchmarks/everything.py [--sizes small usual large] [--features forecast grid]

The data is synthetic, and no default was chosen on it. `small` has a tenth of the usual rows and
`large` ten times them. Each training figure comes from new processes.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from metering import measure_command
from scipy.signal import lfilter

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from deployment.processes import CLI_COMMAND, ProcessDeployment
from deployment.rig import wait_until
from grid import fields

import skerry
from skerry.node.approvals import ApprovalRequest

SIZES = {"small": 0.1, "usual": 1, "large": 10}
OWNERS = ("north", "tropics", "south")
POLLUTANTS = {"PM2.5": 30, "PM10": 55, "NO2": 25, "SO2": 8, "O3": 60}


def write_stations(directory, scale):
    """Write a year of hourly rows at nine sites at `scale` 1, with gaps and outages.

    Return a function that writes a prediction input, as `write_tables` and `write_grids` do.
    """
    sites, hours = (9, int(8760 * scale)) if scale <= 1 else (int(4.5 * scale), 2 * 8760)
    rng, hour = np.random.default_rng(0), np.arange(hours)

    def generate_ar1_series():
        return lfilter([0.3], [1, -0.95], rng.normal(size=hours))

    weather, frames = generate_ar1_series(), []
    for site in range(sites):
        day, site_noise = np.sin(2 * np.pi * hour / 24 + site), generate_ar1_series()
        columns = {
            name: mean * np.exp(0.4 * (weather + site_noise + generate_ar1_series()) + 0.2 * day)
            for name, mean in POLLUTANTS.items()
        } | {"temp": 12 + 5 * day + 3 * weather, "pressure": 1010 - 6 * np.roll(weather, -4)}
        is_outage = np.repeat(rng.random(hours // 12 + 1) < 0.02, 12)[:hours]
        for values in columns.values():
            values[is_outage | (rng.random(hours) < 0.02)] = np.nan
        times = np.datetime64("2020-01-01T00", "ms") + hour.astype("m8[h]")
        frame = pl.DataFrame({"station": f"s{site}", "time": times, **columns}, nan_to_null=True)
        frames.append(frame.with_columns(pl.col(pl.Float64).round(1)))
    for i, owner in enumerate(OWNERS):
        pl.concat(frames[i::3]).write_csv(directory / f"{owner}.csv")
    return frames[0][-720:].write_csv


def write_tables(directory, scale):
    """Write 30,000 rows of twenty numeric columns and a categorical one at `scale` 1."""
    rng, row_count = np.random.default_rng(0), int(10_000 * scale)
    for owner in OWNERS:
        x, method = rng.normal(size=(20, row_count)), rng.integers(6, size=row_count)
        loss = (
            x[0] * x[1] + np.abs(x[2]) + x[3:8].sum(0) / 3 + method % 3 + rng.normal(size=row_count)
        )
        columns = {f"x{i}": values.round(3) for i, values in enumerate(x)}
        frame = pl.DataFrame({**columns, "method": np.array(list("abcdef"))[method], "loss": loss})
        frame.write_csv(directory / f"{owner}.csv")
    return frame[:1000].write_csv


def write_grids(directory, scale):
    """Write a year of 6-hourly fields at 10 degrees at `scale` 1."""
    weather = fields.make_weather_dataset(("msl", "t2m"), steps=int(1460 * scale), degrees=10)
    for owner, band in fields.split_latitude_bands(weather).items():
        band.to_netcdf(directory / f"{owner}.nc")
    return weather.isel(time=slice(-8, None)).to_netcdf


SERIES = {"site": "station", "target": "PM2.5"}
FORECAST, TABLE = {**SERIES, "horizon": "24h"}, {"task": "regress", "target": "loss"}
FEATURES = {
    "forecast": (write_stations, FORECAST),
    "forecast-linear": (write_stations, {**FORECAST, "model": "linear"}),
    "forecast-mlp": (write_stations, {**FORECAST, "model": "mlp", "rounds": 20}),
    "forecast-patchtst": (write_stations, {**FORECAST, "model": "patchtst", "rounds": 5}),
    "impute": (write_stations, {**SERIES, "task": "impute"}),
    "regress": (write_tables, TABLE),
    "classify": (write_tables, {**TABLE, "task": "classify", "threshold": "median"}),
    "grid": (
        write_grids,
        {"task": "grid", "target": "msl", "horizon": "2d", "size": "tiny", "rounds": 5},
    ),
}


def format_measurement(seconds, megabytes=None, *_):
    text = f"{seconds:.1f} s" if seconds >= 0.5 else f"{1000 * seconds:.0f} ms"
    return text + (f", {megabytes:,.0f} MB" if megabytes else "")


def measure_warm_seconds(function):
    def measure_once():
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    return statistics.median([measure_once() for _ in range(6)][1:])


def read_peak_megabytes(child):
    status = Path(f"/proc/{child.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def time_python_run(data, settings):
    """Print the seconds of `skerry.run` alone, with CSV files already read into frames."""
    files = {path.stem: path for path in Path(data).iterdir()}
    sources = {k: pl.read_csv(v) if v.suffix == ".csv" else v for k, v in files.items()}
    start_time = time.perf_counter()
    skerry.run(sources, **json.loads(settings))
    print(time.perf_counter() - start_time)


def measure_feature(directory, data, input_path, settings):
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    run, output_path = directory / "run", directory / f"predictions{input_path.suffix}"
    yield measure_command(*CLI_COMMAND, "run", data, *flags, "--out", run)
    _, megabytes, seconds = measure_command(
        sys.executable, __file__, "--run", data, json.dumps(settings)
    )
    yield float(seconds), megabytes
    with ProcessDeployment(directory) as deployment:
        deployment.add_nodes({path.stem: path for path in data.iterdir()}, "--accept", "builtin")
        start_time, job = time.perf_counter(), skerry.Job.of(name="timed", **settings)
        submitted = deployment.client.submit(job)
        for owner in OWNERS if job.task == "grid" else ():  # no standing approval covers it
            wait_until(
                partial(ApprovalRequest.find_by_run, directory / owner, submitted)
            ).record_decision(directory / owner, True)
        deployment.client.result(submitted)
        yield (
            time.perf_counter() - start_time,
            max(map(read_peak_megabytes, deployment.running.values())),
        )
        yield measure_command(*CLI_COMMAND, "predict", run, input_path, "--out", output_path)
        for model in skerry.load(run), deployment.client.model("timed"):
            yield [measure_warm_seconds(lambda model=model: model.predict(input_path))]


def measure_tools(directory, data):
    yield "`inspect`", measure_command(*CLI_COMMAND, "inspect", data, "--site", "station")
    script = "import sys, polars; polars.read_csv(sys.argv[1] + '/*', try_parse_dates=True)"
    yield "Polars alone reading them", measure_command(sys.executable, "-c", script, data)
    output_flags = ["--site", "station", "--out"]
    yield (
        "`aqi`",
        measure_command(
            *CLI_COMMAND, "aqi", data, "--standard", "india", *output_flags, directory / "aqi.csv"
        ),
    )
    job = ["--target", "PM2.5", "--horizon", "24h", "--model", "linear", "--vary", "lookback=2d,7d"]
    yield (
        "`compare`, two jobs",
        measure_command(*CLI_COMMAND, "compare", data, *job, *output_flags, directory / "compare"),
    )


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main(options, temporary_directory):
    datasets = {}

    def get_dataset(write_dataset, size):
        if (write_dataset, size) not in datasets:
            (data := temporary_directory / f"{write_dataset.__name__}-{size}").mkdir()
            write_input = write_dataset(data, SIZES[size])
            write_input(input_path := data.with_suffix(next(data.iterdir()).suffix))
            datasets[write_dataset, size] = data, input_path
        return datasets[write_dataset, size]

    print_row(
        "Feature", "Size", "`run`", "`skerry.run`", "Hub", "`predict`", "`Run.predict`", "REST"
    )
    print_row(*["---"] * 8)
    for name in (name for name in options.features if name in FEATURES):
        for size in options.sizes:
            write_dataset, settings = FEATURES[name]
            (directory := temporary_directory / f"{name}-{size}").mkdir()
            measurements = measure_feature(directory, *get_dataset(write_dataset, size), settings)
            print_row(
                name, size, *(format_measurement(*measurement) for measurement in measurements)
            )
    for size in options.sizes if "tools" in options.features else ():
        (directory := temporary_directory / f"tools-{size}").mkdir()
        for name, measurements in measure_tools(directory, get_dataset(write_stations, size)[0]):
            print_row(name, size, format_measurement(*measurements), *[""] * 5)


if __name__ == "__main__":
    parser, names = argparse.ArgumentParser(description=__doc__), [*FEATURES, "tools"]
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    parser.add_argument("--features", nargs="+", choices=names, default=names)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        time_python_run(*options.run)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            main(options, Path(temporary_directory))
