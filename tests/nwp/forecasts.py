"""Synthetic observations and NWP runs, and a shortcut from sources to resolved tables."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from skerry.pipeline import job_resolution
from skerry.pipeline.simulation import build_job_and_source

START, HOUR = datetime(2024, 1, 1), timedelta(hours=1)
SETTINGS = {"target": "power", "horizon": "6h", "lookback": "6h", "model": "linear"}


def make_wind(seed, hours):
    return np.random.default_rng(seed).uniform(0, 10, hours).round(2)


def make_observations(seed=0, hours=48):
    """Return power that only the wind of the same hour explains."""
    times = [START + index * HOUR for index in range(hours)]
    return pl.DataFrame({"time": times, "power": 2 * make_wind(seed, hours)})


def make_runs(seed=0, hours=48, interval=12, max_lead=18):
    """Return exact forecasts of the wind of `make_observations`."""
    wind = make_wind(seed, hours + max_lead + 1)
    rows = [
        (START + issue * HOUR, START + (issue + lead) * HOUR, wind[issue + lead])
        for issue in range(0, hours, interval)
        for lead in range(1, max_lead + 1)
    ]
    return pl.DataFrame(rows, ["issue_time", "time", "wind"], orient="row")


def read_tables(source, **settings):
    """Return the resolved job, each owner's table as its dataset has it, and the notes."""
    job, source = build_job_and_source(source, None, SETTINGS | settings)
    job_resolution.validate_job(job)
    dataset = job_resolution.read_job_dataset(job, source)
    schemas = {owner: table.get_schema() for owner, table in dataset.tables.items()}
    job = job_resolution.resolve_job(job, schemas)
    tables = {
        owner: job_resolution.create_owner_dataset(job, table).table
        for owner, table in dataset.tables.items()
    }
    return job, tables, dataset.notes


def select_values(table, origin_hour, valid_hours, site=None, delay=timedelta(0)):
    """Return, by variable, the values that an origin reads for `valid_hours`."""
    runs = table.nwp.sites[site] if site else next(iter(table.nwp.sites.values()))
    origin = np.array([START + origin_hour * HOUR], "M8[us]")
    times = np.array([[START + hour * HOUR for hour in valid_hours]], "M8[us]")
    values = runs.select_values(origin, times, delay)[0][0]
    return dict(zip(table.nwp.variables, values.T.tolist(), strict=True))
