"""Synthetic farms that each record once a week, on different weekdays."""

from datetime import date, timedelta

import numpy as np
import polars as pl

START_DATE = date(2022, 1, 3)
WEEKDAYS = {"north": 0, "south": 2, "west": 4}


def make_farm(weekday, week_count, first_week=0):
    """Return one row a week. A larger `week_count` only appends rows."""
    weeks = np.arange(first_week, first_week + week_count)
    noise = np.array([np.random.default_rng([weekday, week]).normal(size=3) for week in weeks])
    feed, temperature = 50 + 10 * noise[:, 0], 10 + 3 * noise[:, 1]
    return pl.DataFrame(
        {
            "date": [START_DATE + timedelta(days=int(7 * week + weekday)) for week in weeks],
            "feed": feed.round(3),
            "temperature": temperature.round(3),
            "growth": (200 + 4 * feed + 3 * temperature + 5 * noise[:, 2]).round(3),
        }
    )


def add_private_columns(farm):
    """Add a number that explains much of `growth`, and a category."""
    dose = np.random.default_rng(7).normal(7777, 20, farm.height).round(3)
    return farm.with_columns(
        growth=pl.col("growth") + 3 * (pl.Series(dose) - 7777),
        secret_dose=dose,
        secret_supplier=pl.Series(["acme", "zenith"] * farm.height)[: farm.height],
    )
