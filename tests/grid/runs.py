"""Small runs on synthetic weather."""

import polars as pl

import skerry
from skerry.config import Job
from skerry.datasets.example_refs import set_preprocessor
from skerry.federation import InProcessFederation
from skerry.pipeline import fitting, job_resolution
from skerry.pipeline.simulation_backends import InProcessBackend
from skerry.tasks import create_task

SMALL_GRID_SETTINGS = {
    "task": "grid",
    "target": "msl",
    "horizon": "1d",
    "size": "tiny",
    "layers": 1,
    "rounds": 1,
    "local_steps": 2,
    "refit": False,
}


def run_grid_job(source, **settings):
    return skerry.run(source, **SMALL_GRID_SETTINGS | settings)


def get_scores_by_lead(run, setting, metric="rmse", owner="all"):
    rows = run.scores.filter(setting=setting, metric=metric, owner=owner, target=run.job.target[0])
    return rows.filter(pl.col("lead").is_not_null()).sort("lead")["value"].to_numpy()


def resolve_grid_job(source, **settings):
    """Return the resolved job, and a federation of its owners."""
    job_resolution.validate_job(job := Job.of(**SMALL_GRID_SETTINGS | settings))
    backend = InProcessBackend(job_resolution.read_job_dataset(job, source))
    job = backend.resolve_job(job)
    return job, InProcessFederation(backend.get_owner_datasets(job))


def create_grid_federation(source, preprocessor=None, **settings):
    """Return the resolved job, its federation, and `preprocessor` or a new one, installed."""
    job, federation = resolve_grid_job(source, **settings)
    if preprocessor is None:
        statistics = fitting.prepare_experiment(job, federation).statistics
        preprocessor = create_task(job).featurizer.fit(federation, statistics, 0)
    federation.sum(set_preprocessor, {"preprocessor": preprocessor})
    return job, federation, preprocessor
