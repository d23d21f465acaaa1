"""Measure how the time to read an NWP archive grows with its size, on synthetic forecasts.

python benchmarks/nwp_reading.py [--days 100]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import xarray

from skerry.config import Job
from skerry.pipeline.job_resolution import read_job_dataset

START, HOUR = np.datetime64("2020-01-01", "us"), np.timedelta64(1, "h")
LEADS, VARIABLES = np.arange(1, 49) * HOUR, ("u10", "v10", "t2m", "msl")
RANDOM = np.random.default_rng(0)


def write_inputs(directory: Path, layout: str, day_count: int, site_count: int) -> Job:
    """Write two runs a day in `layout`, and a day of observations, which takes little time."""
    sites = [f"site{index}" for index in range(site_count)]
    issue_times = START + np.arange(2 * day_count) * 12 * HOUR
    stations = pl.DataFrame({"site": sites, "lat": 50.5, "lon": np.linspace(1, 9, site_count)})
    stations.write_csv(directory / "stations.csv")
    hours = pl.DataFrame({"time": START + np.arange(24) * HOUR, "power": RANDOM.random(24)})
    stations[["site"]].join(hours, how="cross").write_csv(directory / "observations.csv")
    (directory / "nwp").mkdir()
    if layout == "a NetCDF file for each run":
        axes = {"step": LEADS, "lat": np.arange(45.0, 56), "lon": np.arange(11.0)}
        for index, issue_time in enumerate(issue_times):
            fields = {name: (list(axes), RANDOM.random((48, 11, 11), "f4")) for name in VARIABLES}
            run = xarray.Dataset(fields, axes | {"time": issue_time})
            run.to_netcdf(directory / "nwp" / f"{index}.nc")
    else:
        valid_times = (issue_times[:, None] + LEADS).ravel()
        columns = {name: RANDOM.random(len(valid_times)).round(3) for name in VARIABLES}
        runs = pl.DataFrame({"issue_time": issue_times.repeat(48), "time": valid_times, **columns})
        if layout == "one CSV file":
            stations[["site"]].join(runs, how="cross").write_csv(directory / "nwp" / "runs.csv")
        else:
            for site in sites:
                runs.write_csv(directory / "nwp" / f"{site}.csv")
    paths = {"data": directory / "observations.csv", "nwp": directory / "nwp"}
    return Job.of(target="power", horizon="24h", owner="site", **paths)


def measure_cpu_seconds(layout: str, day_count: int, site_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        job = write_inputs(Path(directory), layout, day_count, site_count)
        start = time.process_time()
        tables = read_job_dataset(job, job.data).tables
        seconds = time.process_time() - start
    assert sum(bool(table.nwp) for table in tables.values()) == site_count
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=100)
    days = parser.parse_args().days
    print("| Layout | Days | 10 sites | 10 times the days | 10 times the sites |")
    for layout in "a CSV file for each site", "one CSV file", "a NetCDF file for each run":
        day_count = days if "CSV" in layout else max(days // 10, 1)
        measure_cpu_seconds(layout, 1, 3)  # Imports
        sizes = (day_count, 10), (10 * day_count, 10), (day_count, 100)
        cells = (f"{measure_cpu_seconds(layout, *size):.2f} s" for size in sizes)
        print(f"| {layout} | {day_count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
