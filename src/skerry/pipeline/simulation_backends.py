"""Where a simulation keeps its owners' data, and the back end that keeps it in this process."""

from abc import ABC, abstractmethod
from copy import copy
from typing import TYPE_CHECKING, Any, Self

from skerry.config import Job
from skerry.config.boosting import BoostingSettings
from skerry.config.fingerprint import compute_job_fingerprint
from skerry.config.training import TrainingSettings
from skerry.data.table import Dataset
from skerry.federation import CheckpointStore, InProcessFederation, ProgressCallback
from skerry.pipeline import job_resolution, site_partitioning
from skerry.tasks import get_task_capabilities
from skerry.tasks.base import AnyOwnerDataset

if TYPE_CHECKING:
    from skerry.federation.dask import DaskFederation


class SimulationBackend(ABC):
    dataset: Dataset[Any]
    """The owners' tables or, if their rows are elsewhere, summaries with a row for each site."""

    @abstractmethod
    def regroup_sites(self, owner_count: int | None) -> Self:
        """Return the same sites partitioned into `owner_count` owners, if that is set."""

    @abstractmethod
    def create_federation(
        self,
        job: Job,
        checkpoints: CheckpointStore,
        callback: ProgressCallback | None,
        key: str = "",
    ) -> InProcessFederation | DaskFederation:
        """Return a federation of the owners, for a resolved `job`."""

    def resolve_job(self, job: Job) -> Job:
        """Return the job to run and to save, without the settings that choose the back end."""
        schemas = {name: table.get_schema() for name, table in self.dataset.tables.items()}
        return job_resolution.resolve_job(job.replace(cluster=None, workers=None), schemas)


class InProcessBackend(SimulationBackend):
    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset
        self._cache_key = ""
        self._cached_datasets: dict[str, AnyOwnerDataset] = {}

    def regroup_sites(self, owner_count: int | None) -> Self:
        if owner_count is None:
            return self
        groups = site_partitioning.partition_sites(self.dataset.tables, owner_count)
        tables = {
            name: site_partitioning.merge_group_tables(self.dataset.tables, members)
            for name, members in groups.items()
        }
        notes = (*self.dataset.notes, site_partitioning.describe_site_groups(groups))
        return type(self)(Dataset(tables, notes))

    def get_owner_datasets(self, job: Job) -> dict[str, AnyOwnerDataset]:
        """Return each owner's dataset, reusing the last job's if its preprocessing is the same."""
        key = compute_preprocessing_key(job)
        if key == self._cache_key:
            datasets = {name: copy(dataset) for name, dataset in self._cached_datasets.items()}
            for dataset in datasets.values():
                dataset.job = job
        else:
            datasets = {
                name: job_resolution.create_owner_dataset(job, table)
                for name, table in sorted(self.dataset.tables.items())
            }
        self._cache_key, self._cached_datasets = key, datasets
        return datasets

    def create_federation(
        self,
        job: Job,
        checkpoints: CheckpointStore,
        callback: ProgressCallback | None,
        key: str = "",
    ) -> InProcessFederation:
        return InProcessFederation(self.get_owner_datasets(job), checkpoints, callback, key)


def compute_preprocessing_key(job: Job) -> str:
    """Return a key that is equal for jobs with the same examples and scales."""
    ignored = {*TrainingSettings.model_fields, *BoostingSettings.model_fields, "model"}
    ignored -= {"privacy", "bounds"}
    capabilities = get_task_capabilities(job)
    if capabilities.fills_input:  # Its examples are steps or windows, depending on the model.
        ignored -= {"model"}
    if job.pretrain:  # The pretrained model is part of the shared setup.
        ignored = {"method"}
    if not capabilities.is_timed:  # A table may be split at random.
        ignored -= {"seed"}
    return compute_job_fingerprint(job, ignored)
