"""Accuracy, time and memory of forecasts with inputs that are known ahead.

    python benchmarks/nwp_forecasts.py [--cases wind lice] [--data DIRECTORY] [FLAGS FOR skerry run]

`competition` is GEFCom2014's protocol: NWP alone, each month of 2013, 99 quantiles.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import polars as pl
from metering import measure_command

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
PERCENTILES = ",".join(str(index / 100) for index in range(1, 100))


def list_cases(data_directory):
    wind_directory = data_directory / "gefcom2014-wind"
    wind = [wind_directory / "observations", "--nwp", wind_directory / "nwp", "--target", "power"]
    wind += ["--horizon", "24h", "--origin-times", "00:00"]
    backtest = ["--lookback", "0", "--test-from", "2013-01-01", "--folds", "12"]
    return {
        "wind": wind,
        "competition": [*wind, *backtest, "--quantiles", PERCENTILES],
        "lice": [
            EXAMPLES_DIRECTORY / "salmon" / "norway-lice.toml",
            data_directory / "salmon-norway-lice" / "lusetal.parquet",
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    names = list(list_cases(Path()))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args, flags = parser.parse_known_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory() as out:
            command = ["run", *list_cases(args.data)[name], *flags, "--out", out]
            seconds, megabytes, _ = measure_command(sys.executable, "-m", "skerry", *command)
            scores = pl.read_csv(Path(out) / "scores.csv").filter(
                pl.col("lead").is_null(),
                pl.col("metric").str.contains("^rmse|pinball|brier|coverage_80"),
                owner="all",
            )
        print(f"{name}: {seconds:.0f} s, {megabytes:.0f} MB")
        for setting, metric, value in scores.select("setting", "metric", "value").rows():
            print(f"  {setting} {metric} {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
