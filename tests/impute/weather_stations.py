"""Synthetic stations with correlated columns, and helpers for imputation jobs on them."""

import numpy as np
import polars as pl
from stations import make_station

import skerry
from skerry.federation import InProcessFederation
from skerry.pipeline import job_resolution
from skerry.pipeline.simulation_backends import InProcessBackend
from skerry.tasks import create_task


def make_weather_station(seed, hours=700, **options):
    """Return a station with `humid`, which is anticorrelated with `temp`, and daytime `sun`."""
    frame = make_station(seed, hours, **{"gaps": 0} | options)
    noise = np.random.default_rng(seed).normal(0, 0.3, hours)
    hour = pl.col("time").dt.hour()
    return frame.with_columns(
        humid=(110 - 3 * pl.col("temp") + noise).clip(0, 100).round(1),
        sun=pl.when(hour.is_between(7, 17)).then(600 - 20 * (hour - 12.0) ** 2 + pl.col("cloud")),
    )


def make_weather_stations(count=3, **options):
    return {name: make_weather_station(seed, **options) for seed, name in enumerate("abcd"[:count])}


def run_imputation(source, **settings):
    return skerry.run(source, **{"task": "impute", "target": "temp", **settings})


def prepare_owner_dataset(frames, **settings):
    """Return the first owner's dataset and the federation's preprocessor."""
    job = skerry.Job.of(**{"task": "impute", "target": "temp", **settings})
    backend = InProcessBackend(job_resolution.read_job_dataset(job, frames))
    job = backend.resolve_job(job)
    datasets, task = backend.get_owner_datasets(job), create_task(job)
    federation = InProcessFederation(datasets)
    statistics = task.featurizer.compute_statistics(
        federation, task.splitter.compute_split(federation)
    )
    return next(iter(datasets.values())), task.featurizer.fit(federation, statistics, 0)


def get_score(run, setting, target="temp", owner="all", metric="rmse"):
    filters = {"owner": owner, "setting": setting, "target": target, "metric": metric}
    return run.scores.filter(**filters)["value"].item()
