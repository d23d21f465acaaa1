"""Accuracy, time and memory of `skerry run` on real stations.

    python benchmarks/forecasts.py [--sets india brazil] [--data DIRECTORY] [FLAGS FOR skerry run]

Errors are the mean over owners of the RMSE, divided by the same for persistence. They are
computed from predictions.parquet and the data, not taken from the run's own scores.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import polars as pl
from metering import measure_command

import skerry
import skerry.data

HOURLY_FLAGS = ["--horizon", "24h", "--stride", "7"]
DATASETS = {
    "beijing-pm2.5": ("beijing-air", ["--target", "PM2.5", *HOURLY_FLAGS]),
    "beijing-temp": ("beijing-air", ["--target", "TEMP", *HOURLY_FLAGS]),
    "pernambuco": ("inmet-pernambuco", ["--target", "temp_c", *HOURLY_FLAGS]),
    "brazil": ("inmet-brazil-2026", ["--target", "temp_c", *HOURLY_FLAGS]),
    "india": ("india-city-day", ["--owner", "City", "--target", "AQI", "--horizon", "7d"]),
}


def compute_accuracy(run):
    tables = skerry.data.read_dataset(run.job.data, run.job, targets=run.job.target).tables
    latest = pl.concat(
        table.frame.select(owner=pl.lit(owner), origin="__time__", persistence=run.job.target[0])
        for owner, table in tables.items()
    )
    origin = pl.col("origin").dt.replace_time_zone(None)
    scored = run.predictions.with_columns(origin).join(latest, ["owner", "origin"])
    settings = ["naive", "alone", "federated", "pooled"]
    errors = ((pl.col(*settings, "persistence") - pl.col("observed")) ** 2).mean().sqrt()
    by_owner = scored.group_by("owner").agg(errors)
    ratios = {
        name: by_owner[name].sum() / by_owner["persistence"].sum()
        for name in ("naive", "federated", "pooled")
    }
    # An owner that could not train alone has no error for that setting.
    compared = by_owner.drop_nulls("alone")
    ratios["gain"] = 1 - compared["federated"].sum() / compared["alone"].sum()
    coverages = run.scores.filter(pl.col("lead").is_null(), metric="coverage_80")
    coverage = coverages.filter(owner="all")
    verdicts = run.verdicts["verdict"].to_list()
    return {
        **{name: round(ratio, 4) for name, ratio in ratios.items()},
        "worst_over_alone": round((by_owner["federated"] / by_owner["alone"]).max(), 4),
        "covered_80": round(coverage["value"].item(), 3),
        "covered_80_range": [round(coverages["value"].quantile(q), 3) for q in (0, 1)],
        "better/unclear/worse": "/".join(
            str(verdicts.count(verdict)) for verdict in ("better", "no clear difference", "worse")
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    args, flags = parser.parse_known_args()
    for name in args.sets:
        directory, job = DATASETS[name]
        with tempfile.TemporaryDirectory() as out:
            command = ["run", args.data / directory, *job, *flags, "--predictions", "--out", out]
            seconds, megabytes, _ = measure_command(sys.executable, "-m", "skerry", *command)
            costs = {"s": round(seconds, 1), "MB": round(megabytes)}
            print(name, costs | compute_accuracy(skerry.load(out)), flush=True)


if __name__ == "__main__":
    main()
