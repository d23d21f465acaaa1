"""Synthetic station series for tests."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

START_TIME = datetime(2024, 1, 1)


def make_station(seed, hours=1500, start=0, gaps=0.03):
    """Return hourly `temp` with a daily cycle and a dependence on `cloud` three hours earlier."""
    rng = np.random.default_rng(seed)
    hour = np.arange(start, start + hours)
    cloud, drift = (
        np.convolve(rng.normal(size=hours + 50), 0.9 ** np.arange(50), "same")[:hours]
        for _ in range(2)
    )
    temp = 10 + 4 * np.sin(2 * np.pi * hour / 24) + 0.3 * drift - np.roll(cloud, 3)
    temp[rng.random(hours) < gaps] = np.nan
    return pl.DataFrame(
        {
            "time": [START_TIME + timedelta(hours=int(offset)) for offset in hour],
            "temp": pl.Series(temp.round(2), nan_to_null=True),
            "cloud": cloud.round(2),
            "wind_dir": rng.uniform(0, 360, hours).round(),
        }
    )


def make_stations(owners=3, **options):
    return {f"owner-{index}": make_station(index, **options) for index in range(owners)}


def write_csv_files(frames, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.write_csv(directory / f"{name}.csv")
    return directory
