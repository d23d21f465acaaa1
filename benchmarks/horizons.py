"""The default forecaster beside `dlinear` and `naive`, at long horizons on real stations.

    python benchmarks/horizons.py [--sets brazil] [--models default dlinear] [--data DIRECTORY]

Errors are the test RMSE of `skerry compare`, in the data's units.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import polars as pl

import skerry

# As in examples/series-models/study.py. Origins 25 hours apart cover every time of day.
SETTINGS = {"lookback": 192, "stride": 25}
PERIOD_ROW_COUNT = 60 * 24


class Benchmark(NamedTuple):
    directory: str
    target: str
    station_count: int = 4
    period_count: int = 0
    """If set, errors are the mean over this many separate runs, on the last periods of 60 days."""

    @property
    def horizons(self):
        return (96,) if self.period_count else (96, 336)  # 60 days leave 144 hours to validate.


BENCHMARKS = {
    "brazil": Benchmark("inmet-brazil-2026", "temp_c", station_count=31),
    "brazil-4": Benchmark("inmet-brazil-2026", "temp_c"),
    "pernambuco": Benchmark("inmet-pernambuco", "temp_c"),
    "beijing-temp": Benchmark("beijing-air", "TEMP"),
    "beijing-pm2.5": Benchmark("beijing-air", "PM2.5"),
    "brazil-60d": Benchmark("inmet-brazil-2026", "temp_c", station_count=10, period_count=2),
    "beijing-temp-60d": Benchmark("beijing-air", "TEMP", period_count=6),
    "beijing-pm2.5-60d": Benchmark("beijing-air", "PM2.5", period_count=6),
}


def read_periods(data_directory, benchmark):
    """Return each period's frames by station."""
    paths = sorted((data_directory / benchmark.directory).glob("*.csv*"))
    paths = [path for path in paths if path.stem != "stations"]
    frames = {
        path.name: pl.read_csv(path, null_values="NA", infer_schema_length=None)
        for path in paths[:: len(paths) // benchmark.station_count][: benchmark.station_count]
    }
    if not benchmark.period_count:
        return [frames]
    return [
        {
            name: frame.slice(-count * PERIOD_ROW_COUNT, PERIOD_ROW_COUNT)
            for name, frame in frames.items()
            if len(frame) >= count * PERIOD_ROW_COUNT
        }
        for count in range(1, benchmark.period_count + 1)
    ]


def compute_test_errors(periods, models, **settings):
    table = pl.concat(
        skerry.compare(frames, vary={"model": models}, baselines=False, **settings).table.select(
            "variant", "setting", "test_rmse"
        )
        for frames in periods
    )
    name = pl.when(setting="naive").then("setting").otherwise("variant").str.strip_prefix("model=")
    return dict(table.group_by(name=name).agg(pl.mean("test_rmse").round(3)).sort("name").rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--sets", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--models", nargs="+", default=["default", "dlinear"])
    args = parser.parse_args()
    for name in args.sets:
        benchmark = BENCHMARKS[name]
        periods = read_periods(args.data, benchmark)
        for horizon in benchmark.horizons:
            settings = {"target": benchmark.target, "horizon": horizon, **SETTINGS}
            errors = compute_test_errors(periods, args.models, **settings)
            print(name, f"{horizon} h", errors, flush=True)


if __name__ == "__main__":
    main()
