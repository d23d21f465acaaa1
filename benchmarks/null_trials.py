"""How often the headline claims a gain when the owners have nothing to learn from each other.

    python benchmarks/null_trials.py [--trials 200] [--first-seed 0] [--scenarios random-walks]

The data is synthetic. Trials cycle through the scenarios, with 3 to 8 owners each.
"""

import argparse
import re
import time
from collections import Counter

import numpy as np
import polars as pl

import skerry
from skerry.report.headline import format_headline
from skerry.report.view import ReportView


def make_dates(count):
    return np.datetime64("2020-01-01") + np.arange(count)


def make_random_walk(rng, row_count):
    """No model can beat persistence."""
    return pl.DataFrame({"date": make_dates(row_count), "y": rng.normal(size=row_count).cumsum()})


def make_unrelated_table(rng, row_count):
    """Each owner has its own coefficients, drawn around 0."""
    inputs = rng.normal(size=(row_count, 4))
    target = inputs @ rng.normal(0, 0.5, 4) + rng.normal(size=row_count)
    return pl.DataFrame(inputs).with_columns(date=make_dates(row_count), y=target)


def make_rare_events(rng, row_count):
    """The class is independent of the inputs, and each owner has its own rate."""
    is_event = rng.random(row_count) < rng.uniform(0.02, 0.2)
    frame = pl.DataFrame(rng.normal(size=(row_count, 4)))
    return frame.with_columns(date=make_dates(row_count), y=is_event.astype(int))


SCENARIOS = {
    "random-walks": (make_random_walk, {"horizon": 3, "lookback": 14, "same_units": True}),
    "unrelated-tables": (make_unrelated_table, {"task": "regress"}),
    "rare-events": (make_rare_events, {"task": "classify"}),
}


def run_trial(scenario, seed):
    """Return the report's headline for one trial."""
    make_frame, settings = SCENARIOS[scenario]
    rng = np.random.default_rng(seed)
    row_count = rng.integers(150, 600)
    frames = {f"owner-{index}": make_frame(rng, row_count) for index in range(rng.integers(3, 9))}
    run = skerry.run(frames, target="y", model="linear", refit=False, seed=seed, **settings)
    return format_headline(ReportView(run.findings), run.job.target)


def count_claims(headline, verdict):
    match = re.search(rf"{verdict} for (\d+)", headline)
    return int(match[1]) if match else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    args = parser.parse_args()
    counts = {name: Counter() for name in (*args.scenarios, "all")}
    for seed in range(args.first_seed, args.first_seed + args.trials):
        scenario = args.scenarios[seed % len(args.scenarios)]
        headline = run_trial(scenario, seed)
        claims = [verdict for verdict in ("better", "worse") if count_claims(headline, verdict)]
        for name in (scenario, "all"):
            counts[name].update(["trials", *claims])
    for name, count in counts.items():
        print(
            f"{name:17} {count['trials']:4} trials: a gain claimed in {count['better']} "
            f"({count['better'] / count['trials']:.1%}), a loss in {count['worse']}"
        )
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
