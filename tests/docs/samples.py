"""Small synthetic files for the documentation's examples."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
from grid import fields
from stations import make_station, write_csv_files
from tables.farms import make_farm

OWNERS = ("north", "south", "coast")


def make_air_quality_frame(seed, hours=45 * 24):
    base = make_station(seed, hours)
    noise = pl.Series(np.random.default_rng(seed).normal(size=hours))
    smog = (40 + 6 * base["cloud"] + 2 * base["temp"]).abs()
    return pl.DataFrame(
        {
            "time": base["time"],
            "PM2.5": smog.round(1),
            "PM10": (1.6 * smog + 3 * noise).abs().round(1),
            "temp": base["temp"],
            "pressure": (1010 - 2 * base["cloud"]).round(1),
            "humidity": (70 + 5 * noise).round(),
            "wind_speed": (base["wind_dir"] / 40).round(1),
        }
    )


def make_city_frame():
    days = [datetime(2023, 1, 1).date() + timedelta(n) for n in range(300)]
    return pl.concat(
        make_air_quality_frame(seed, 300).select(
            City=pl.lit(city), Date=pl.Series(days), AQI="PM2.5", PM10="PM10"
        )
        for seed, city in enumerate(OWNERS)
    )


def make_cage_frame(seed):
    rows = make_farm(seed, cages=5, weeks=40).rename({"loss": "mortality", "method": "treatment"})
    is_superior = pl.col("lice") + pl.col("temp") / 2 < 6.7
    return rows.with_columns(
        company=pl.lit(OWNERS[seed]),
        growth=pl.col("temp") - pl.col("lice"),
        grade=pl.when(is_superior).then(pl.lit("superior")).otherwise(pl.lit("ordinary")),
    )


def make_treatment_log(seed):
    days = make_farm(seed, cages=3, weeks=300).rename({"loss": "mortality"})
    number = pl.int_range(pl.len()).over("cage")
    treated = pl.when(number % 11 == 0).then("method")
    return days.with_columns(date=pl.date(2023, 1, 1) + pl.duration(days=number), treatment=treated)


def make_nwp_frame(seed):
    """Return a daily run of 36 hours, whose `smog` is a noisy forecast of the station's PM2.5."""
    hours = pl.DataFrame({"lead": range(1, 37)})
    observed = make_air_quality_frame(seed).select("time", smog="PM2.5")
    issues = observed.filter(pl.col("time").dt.hour() == 0).select(issue_time="time")
    runs = issues.join(hours, how="cross")
    runs = runs.select("issue_time", time=pl.col("issue_time") + pl.duration(hours="lead"))
    noise = np.random.default_rng(seed).normal(0, 3, runs.height)
    smog = (pl.col("smog").fill_null(40) + noise).round(1)
    return runs.join(observed, "time", "left", maintain_order="left").with_columns(smog)


def write_sample_files(directory):
    for name in ("nwp", "newest-runs"):
        write_csv_files(
            {owner: make_nwp_frame(i) for i, owner in enumerate(OWNERS)}, directory / name
        )
    write_csv_files(
        {name: make_air_quality_frame(seed) for seed, name in enumerate(OWNERS)},
        directory / "stations",
    )
    write_csv_files(
        {name: make_cage_frame(i).drop("company") for i, name in enumerate(OWNERS)},
        directory / "farms",
    )
    write_csv_files(
        {name: make_treatment_log(i).drop("method") for i, name in enumerate(OWNERS)},
        directory / "logs",
    )
    files = {
        "recent": make_air_quality_frame(9, 8 * 24),
        "cities": make_city_frame(),
        "farms": pl.concat(map(make_cage_frame, range(3))),
        "new": make_cage_frame(0).tail(5),
    }
    write_csv_files(files, directory)
    fields.write_weather_dataset(directory / "era5" / "surface.nc", variables=("msl", "t2m"))
    fields.write_weather_dataset(directory / "era5" / "levels.nc", variables=("z", "t"), seed=1)


def make_sample_frames():
    """Return the data frames that the Python examples assume, by variable name."""
    return {name: make_air_quality_frame(seed) for seed, name in enumerate(OWNERS)} | {
        "frame": make_air_quality_frame(9, 8 * 24)
    }
