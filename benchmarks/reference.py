"""The detection rate and the false alarm rate of the reference job's drift check.

    python benchmarks/reference.py [--trials 20] [--seed 1] [--data ../shared/data]

A trial truncates real data at a random date and checks it unchanged. It then injects each of three
faults into the last 14 days of one owner's target, and checks again.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import TIME_COLUMN
from skerry.federation import InProcessFederation
from skerry.pipeline import drift, job_resolution

DATASETS = [
    ("beijing-air", "PM2.5"),
    ("beijing-air", "TEMP"),
    ("inmet-pernambuco", "temp_c"),
    ("inmet-brazil-2026", "temp_c"),
]


def detect_flags(job, tables):
    """Return whether each owner was flagged, omitting owners with too little data."""
    federation = InProcessFederation(dict.fromkeys(tables, SimpleNamespace(job=job)))
    for name, owner in federation.members.items():
        owner.cache["table"] = tables[name]
    statuses = drift.detect_drift(federation).items()
    return {
        name: status != "steady"
        for name, status in statuses
        if status in (*drift.DRIFT_FLAGS, "steady")
    }


def inject_faults(table, target, start_time, other_column):
    value = pl.col(target)
    faults = {
        "offset": {target: value + value.std()},
        "doubled": {target: 2 * value},
        "swapped": {target: pl.col(other_column), other_column: value},
    }
    for fault, changes in faults.items():
        when_recent = pl.when(pl.col(TIME_COLUMN) >= start_time)
        columns = {
            name: when_recent.then(expression).otherwise(name)
            for name, expression in changes.items()
        }
        yield fault, replace(table, frame=table.frame.with_columns(**columns))


def measure_detection_rates(directory, target, trial_count, rng):
    job = Job.of(target=target, horizon="24h", model="linear", reference="1d")
    full_tables = job_resolution.read_job_dataset(job, directory).tables
    job = job_resolution.resolve_job(
        job, {name: table.get_schema() for name, table in full_tables.items()}
    )
    days = next(iter(full_tables.values())).frame[TIME_COLUMN].dt.truncate("1d").unique().sort()
    flag_counts, counts = Counter(), Counter()

    def record_outcomes(category, outcomes):
        flag_counts[category] += sum(outcomes)
        counts[category] += len(outcomes)

    while counts["offset"] < trial_count:
        end = days[int(rng.integers(100, len(days)))]
        start_time = end - timedelta(days=drift.RECENT_DAY_COUNT)
        tables = {
            n: replace(t, frame=t.frame.filter(pl.col(TIME_COLUMN) < end))
            for n, t in full_tables.items()
        }
        if not (baseline_flags := detect_flags(job, tables)):
            continue
        record_outcomes("false alarms", baseline_flags.values())
        name = str(rng.choice(list(baseline_flags)))
        recent_rows = tables[name].frame.filter(pl.col(TIME_COLUMN) >= start_time)
        numeric_columns = [
            column for column in job.inputs if tables[name].column_types.get(column) == "number"
        ]
        other_column = str(
            rng.choice([column for column in numeric_columns if recent_rows[column].count()])
        )
        for fault, table in inject_faults(tables[name], target, start_time, other_column):
            flags = detect_flags(job, {**tables, name: table})
            record_outcomes(fault, [flags.pop(name, False)])
            record_outcomes("bystanders", flags.values())
    return {category: f"{flag_counts[category]}/{count}" for category, count in counts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    args = parser.parse_args()
    for name, target in DATASETS:
        rates = measure_detection_rates(
            args.data / name, target, args.trials, np.random.default_rng(args.seed)
        )
        print(json.dumps({"data": name, "target": target, **rates}), flush=True)


if __name__ == "__main__":
    main()
