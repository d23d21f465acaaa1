"""Write SYNTHETIC daily logs of salmon cages, a file for each made-up company.

No real farm is described. The causes of death below are invented, so a model's skill on these
logs says nothing about real treatments.

    python examples/lice-treatment/generate.py [DIRECTORY]
"""

import sys
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

# Each company's cage count, and its probability of choosing each method.
COMPANIES = {
    "synthetic-east": (30, [0.6, 0.3, 0.1]),
    "synthetic-north": (24, [0.2, 0.6, 0.2]),
    "synthetic-south": (16, [0.4, 0.2, 0.4]),
    "synthetic-west": (8, [0.8, 0.1, 0.1]),
    "synthetic-small": (3, [0.3, 0.4, 0.3]),
}
METHODS = ["thermal", "mechanical", "freshwater"]
START_DATE, DAY_COUNT, CYCLE_DAYS = date(2020, 1, 1), 1461, 560
LICE_LIMIT = 0.5


def compute_treatment_mortality(method, temperature, weight, frailty, days_since_treatment):
    """Return the expected percentage of the fish that a treatment by `method` kills."""
    by_method = {
        "thermal": 0.3 + 0.12 * max(11 - temperature, 0),  # a greater shock in cold water
        "mechanical": 0.2 + 0.14 * weight,
        "freshwater": 0.15 + 0.1 * max(temperature - 11, 0),
    }
    return by_method[method] * frailty * (1 + 1.5 * np.exp(-days_since_treatment / 20))


def simulate_cage(rng, method_probabilities):
    days = np.arange(DAY_COUNT)
    season = -np.cos(2 * np.pi * (days - 50) / 365.25)
    temperature = rng.normal(9.5, 1) + 4 * season + rng.normal(0, 0.4, DAY_COUNT)
    age = (days + rng.integers(CYCLE_DAYS)) % CYCLE_DAYS
    weight = 0.2 + 5.3 * (age / CYCLE_DAYS) ** 1.5
    lice, health, excess_mortality, last_treatment_day, rows = 0.05, 0.0, 0.0, -1000, []
    for day in days:
        health = 0.98 * health + rng.normal(0, 0.09)
        frailty, method = np.exp(health), None
        lice = 0.02 if age[day] == 0 else lice * np.exp(0.003 * temperature[day]) + 0.001
        counted = lice * rng.lognormal(0, 0.2) if day % 7 == 0 else None
        deaths = 0.02 * frailty * rng.lognormal(0, 0.3) + 0.3 * excess_mortality
        excess_mortality *= 0.7
        if counted and counted > LICE_LIMIT:
            method = METHODS[rng.choice(len(METHODS), p=method_probabilities)]
            expected = compute_treatment_mortality(
                method, temperature[day], weight[day], frailty, day - last_treatment_day
            )
            excess_mortality += expected * rng.lognormal(0, 0.25)
            lice, last_treatment_day = lice * rng.uniform(0.1, 0.6), day
        feed = 0.08 * temperature[day] / np.sqrt(frailty) * rng.lognormal(0, 0.1)
        rows.append((counted, feed, deaths, method))
    columns = {"lice": float, "feed": float, "mortality": float, "treatment": str}
    return pl.DataFrame(rows, columns, orient="row").select(
        pl.Series("date", np.datetime64(START_DATE) + days),
        pl.Series("temperature", temperature),
        pl.Series("weight", weight),
        pl.all(),
    )


def write_logs(directory, seed=0):
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    for company, (cage_count, method_probabilities) in COMPANIES.items():
        logs = [
            simulate_cage(rng, method_probabilities).insert_column(
                0, pl.lit(f"cage {n + 1}").alias("cage")
            )
            for n in range(cage_count)
        ]
        pl.concat(logs).write_csv(directory / f"{company}.csv", float_precision=4)


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "synthetic-logs"
    write_logs(directory)
    print(f"Wrote synthetic logs to {directory}")
