"""Choosing between the in-process back end and a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from skerry.config import Job
from skerry.errors import SkerryError, require_dependency
from skerry.pipeline.job_resolution import read_job_dataset
from skerry.pipeline.simulation_backends import InProcessBackend, SimulationBackend
from skerry.tasks import get_task_capabilities

BackendFactory = Callable[[Job, Any], SimulationBackend]
"""Reads a source for a job."""


@contextmanager
def open_backend_factory(job: Job) -> Iterator[BackendFactory]:
    """Yield a factory for the back end that `job.cluster` asks for, connected while it is open."""
    if not job.cluster:
        yield lambda job, source: InProcessBackend(read_job_dataset(job, source))
        return
    if job.contribution:
        raise SkerryError("Contributions need all owners in one process. Leave out --cluster.")
    require_dependency("distributed", "dask", "A cluster")
    from skerry.pipeline.cluster import ClusterBackend, GridClusterBackend, connect_cluster

    with connect_cluster(job.cluster, job.workers) as client:
        is_gridded = get_task_capabilities(job).is_gridded
        backend_type = GridClusterBackend if is_gridded else ClusterBackend
        yield lambda job, source: backend_type.from_source(client, job, source)
