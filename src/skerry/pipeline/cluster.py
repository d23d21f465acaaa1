"""Connecting to a Dask cluster, and the back end whose workers read the owners' files."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from math import isqrt
from operator import itemgetter
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import dask
import numpy as np
import polars as pl
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError
from scipy.cluster.hierarchy import DisjointSet

from skerry.config import Job
from skerry.config.reader_options import parse_data_url
from skerry.data import auxiliary_inputs, files, owners, sources
from skerry.data.auxiliary_inputs import InputCoverage, InputSources
from skerry.data.grids.files import iter_source_items
from skerry.data.site_matching import SiteIndex
from skerry.data.sources import SourceEntry
from skerry.data.table import ColumnType, Dataset, RawTable, Table
from skerry.errors import SkerryError, format_list
from skerry.federation import CheckpointStore, ProgressCallback
from skerry.federation.dask import (
    ClusterError,
    DaskFederation,
    OwnerShard,
    create_worker_failure_error,
    wait_for_workers,
)
from skerry.pipeline import job_resolution, site_partitioning
from skerry.pipeline.simulation_backends import SimulationBackend
from skerry.pipeline.site_partitioning import SiteGroup
from skerry.pipeline.table_summary import TableSummary
from skerry.tasks import create_task
from skerry.tasks.base import AnyOwnerDataset

MIN_SHARD_COUNT = 4
_CLUSTER_ADDRESS_HINT = "Give --cluster local, or a scheduler's address such as tls://HOST:8786."
_MISSING_COLUMN_MESSAGE = "No file has the column"

TablesByOwner = dict[str, Table]
_ColumnTypesByOwner = dict[str, dict[str, ColumnType]]
_Partition = tuple[int, ...]
"""The indices of source entries that are read together."""
_ReadResult = Dataset[Table] | SkerryError


@contextmanager
def connect_cluster(address: str, workers: int | None = None) -> Iterator[Client]:
    """Yield a client of the scheduler at `address`, or for "local" of a private cluster."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # A network's weights are a task's argument, which Dask warns about.
        warnings.filterwarnings("ignore", "Sending large graph")
        if address == "local":
            client = stack.enter_context(_start_local_cluster(workers or CPU_COUNT))
        else:
            client = _find_current_client(address) or stack.enter_context(
                _connect_scheduler(address)
            )
        _validate_worker_versions(client)
        try:
            yield client
        except KilledWorker:
            raise create_worker_failure_error("that read or added up owners' data") from None
        except CommClosedError, FutureCancelledError:
            raise ClusterError(
                "The scheduler was lost. Start it again, and repeat the command."
            ) from None


def _find_current_client(address: str) -> Client | None:
    """Return the caller's open client for `address`, if any, since it holds the certificates."""
    with suppress(ValueError):
        if (client := Client.current()).scheduler.address == address:
            return client
    return None


def _connect_scheduler(address: str) -> Client:
    if ":" not in address:
        raise SkerryError(f"Bad cluster {address!r}. {_CLUSTER_ADDRESS_HINT}")
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SkerryError(
            f"Cannot reach a Dask scheduler at {address} ({error}). {_CLUSTER_ADDRESS_HINT}"
        ) from None


def _validate_worker_versions(client: Client) -> None:
    """Raise SkerryError unless all workers have this version of Skerry.

    A worker that cannot deserialize a task crashes without reporting the error to the client.
    """
    wait_for_workers(client)
    expected, versions = version("skerry"), client.run(version, "skerry", on_error="return")
    if mismatched := [worker for worker, actual in versions.items() if actual != expected]:
        raise SkerryError(
            f"Install Skerry {expected}, as here, on the workers {format_list(mismatched, 3)}."
        )


@contextmanager
def _start_local_cluster(worker_count: int) -> Iterator[Client]:
    settings = {
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
    }
    # Dask limits its workers' threads through this process's environment, which is restored.
    with dask.config.set(settings), patch.dict(os.environ):
        try:
            cluster = LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                # Without certificates, any user of this machine could run code through it.
                security=True,
                # Shards cannot be spilled, so a limit would only kill workers that still fit.
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            raise SkerryError(
                f"The local cluster did not start ({error}). In a script, call Skerry under "
                "`if __name__ == '__main__':`, since each worker imports the script."
            ) from None
        with cluster, Client(cluster, set_as_default=False) as client:
            yield client


class ClusterBackend(SimulationBackend):
    """Workers hold the rows. This process lists the files and gets a summary of each site."""

    def __init__(
        self,
        client: Client,
        partition_futures: dict[str, Future[Any]],
        dataset: Dataset[Any],
        shard_count: int | None,
    ) -> None:
        self.dataset = dataset
        self._client, self._shard_count = client, shard_count
        self._partition_futures = partition_futures
        """By owner, the dataset on a worker that contains its table."""
        self._shards: list[OwnerShard] = []

    @classmethod
    def from_source(cls, client: Client, job: Job, source: Any) -> Self:
        notes: list[str] = []
        inputs = InputSources.from_job(job, source)
        inputs = InputSources(
            *map(_make_paths_absolute, (inputs.observations, inputs.nwp, inputs.site_metadata))
        )
        entries = sources.list_source_entries(inputs.observations, job, (), notes)
        partitions = _read_partitions(client, job, entries)
        summaries = [summary for _, summary in partitions]
        counts = Counter(note for summary in summaries for note in dict.fromkeys(summary.notes))
        notes += [
            note
            for note, count in counts.items()
            if count == len(partitions) or _MISSING_COLUMN_MESSAGE not in note
        ]
        if auxiliary_inputs.has_auxiliary_inputs(job, inputs):
            partitions = _attach_inputs(client, job, inputs, partitions, notes)
        tables = {
            owner: table for _, summary in partitions for owner, table in summary.tables.items()
        }
        tables = _reconcile_schemas(job, tables, notes)
        futures = {owner: future for future, summary in partitions for owner in summary.tables}
        return cls(client, futures, Dataset(tables, tuple(notes)), job.shares)

    def regroup_sites(self, owner_count: int | None) -> Self:
        groups, tables, notes = None, self.dataset.tables, self.dataset.notes
        if owner_count:
            groups = site_partitioning.partition_sites(tables, owner_count)
            tables = _merge_tables(groups, tables)
            notes = (*notes, site_partitioning.describe_site_groups(groups))
        backend = type(self)(
            self._client, self._partition_futures, Dataset(tables, notes), self._shard_count
        )
        backend._shards = [
            self._create_shard(names, groups)
            for names in partition_owners(sorted(tables), self._shard_count)
        ]
        return backend

    def create_federation(
        self,
        job: Job,
        checkpoints: CheckpointStore,
        callback: ProgressCallback | None,
        key: str = "",
    ) -> DaskFederation:
        submit = partial(self._client.submit, partial(_create_owner_datasets, job), pure=False)
        shards = [OwnerShard(shard.owners, submit(shard.data)) for shard in self._shards]
        return DaskFederation(self._client, shards, checkpoints, callback, key)

    def _create_shard(
        self, names: tuple[str, ...], groups: dict[str, SiteGroup] | None
    ) -> OwnerShard:
        """Collect the tables of the owners or groups in `names` from the workers that read them."""
        members = {name: groups[name] for name in names} if groups else None
        source_owners = chain.from_iterable(members.values()) if members else names
        selections: dict[Future[Any], _ColumnTypesByOwner] = {}
        for owner in source_owners:
            selection = selections.setdefault(self._partition_futures[owner], {})
            selection[owner] = self.dataset.tables[owner].column_types
        submit = partial(self._client.submit, pure=False)
        parts = [
            submit(partial(_select_tables, selection), future)
            for future, selection in selections.items()
        ]
        return OwnerShard(names, submit(partial(_merge_tables, members), *parts))


class GridClusterBackend(ClusterBackend):
    """Grids stay on disk, so this process reads their coordinates and workers their values."""

    @classmethod
    def from_source(cls, client: Client, job: Job, source: Any) -> Self:
        dataset = job_resolution.read_job_dataset(job, _make_paths_absolute(source))
        return cls(client, {}, dataset, job.shares)

    def _create_shard(
        self, names: tuple[str, ...], groups: dict[str, SiteGroup] | None
    ) -> OwnerShard:
        regions = {owner: self.dataset.tables[owner] for owner in names}
        return OwnerShard(names, self._client.submit(partial(dict, regions), pure=False))


def partition_owners(owners: Sequence[str], shard_count: int | None) -> list[tuple[str, ...]]:
    """Split `owners` into `shard_count` contiguous shards.

    The default, the square root of the owner count, trades load balancing against batch size.
    """
    count = min(len(owners), shard_count or max(MIN_SHARD_COUNT, isqrt(len(owners))))
    shards = np.array_split(range(len(owners)), count)
    return [tuple(owners[i] for i in indices) for indices in shards]


def _make_paths_absolute(source: Any) -> Any:
    """Return `source` with absolute paths, since workers may have another working directory."""
    if isinstance(source, Mapping) and not files.is_xarray(source):
        return {owner: _make_paths_absolute(item) for owner, item in source.items()}
    if isinstance(source, list | tuple):
        return [_make_paths_absolute(item) for item in source]
    if isinstance(source, str | Path) and not parse_data_url(source):
        return Path(source).expanduser().absolute()
    return source


def _read_partitions(
    client: Client, job: Job, entries: list[SourceEntry]
) -> list[tuple[Future[Any], Dataset[Table]]]:
    """Read `entries` on workers in independent partitions. Return each one's future and summary.

    A file's owner is known only after reading it, so partitions that share an owner are merged
    and read again. A partition that fails is merged with the first successful one, where the
    reader either skips it, as it would a list of stations, or raises the error.
    """
    partitions = _merge_partitions(
        {(i,): [entry.owner] if entry.owner else [] for i, entry in enumerate(entries)}
    )
    futures: dict[_Partition, Future[Any]] = {}
    summaries: dict[_Partition, Dataset[Table]] = {}
    errors: dict[_Partition, SkerryError] = {}
    while unread := [partition for partition in partitions if partition not in futures]:
        for partition in unread:
            task = partial(_read_partition, job, [entries[i] for i in partition])
            futures[partition] = client.submit(task, pure=False)
        pending = client.map(_summarize_dataset, [futures[key] for key in unread], pure=False)
        for partition, result in zip(unread, client.gather(pending), strict=True):
            if isinstance(result, SkerryError):
                errors[partition] = result
            else:
                summaries[partition] = result
        failed = [partition for partition in partitions if partition in errors]
        for partition in failed:
            if len(partitions) == 1 or any(set(subset) < set(partition) for subset in futures):
                raise errors[partition]
        keys: dict[_Partition, list[str | None]] = {
            partition: list(summaries[partition].tables)
            for partition in partitions
            if partition in summaries
        }
        for partition in [*failed, *list(keys)[:1]]:
            keys[partition] = [*keys.get(partition, ()), None]
        partitions = _merge_partitions(keys)
    return [(futures[partition], summaries[partition]) for partition in partitions]


def _attach_inputs(
    client: Client,
    job: Job,
    inputs: InputSources,
    partitions: list[tuple[Future[Any], Dataset[Table]]],
    notes: list[str],
) -> list[tuple[Future[Any], Dataset[Table]]]:
    """Return `partitions` with their NWP and site attributes, in one batch for each worker.

    A file that serves all sites is thus read once by each worker, and not once for each owner.
    """
    tables = {owner: table for _, summary in partitions for owner, table in summary.tables.items()}
    index = SiteIndex(auxiliary_inputs.list_sites(dict(sorted(tables.items()))))
    # Workers need the observations' paths to find a station list, but not their frames.
    paths = [x for _, x in iter_source_items(inputs.observations) if isinstance(x, Path)]
    task = partial(_read_inputs, job, replace(inputs, observations=paths), index)
    batch_count = min(len(partitions), max(1, len(client.nthreads())))
    results = [
        client.submit(task, *(partitions[i][0] for i in indices), pure=False)
        for indices in np.array_split(range(len(partitions)), batch_count)
    ]
    futures = client.map(itemgetter(0), results, pure=False)
    summaries = client.gather(client.map(_summarize_dataset, futures, pure=False))
    for summary in summaries:
        if isinstance(summary, SkerryError):
            raise summary
    coverages = client.gather(client.map(itemgetter(1), results, pure=False))
    notes += auxiliary_inputs.validate_coverage(coverages, index)
    return list(zip(futures, summaries, strict=True))


def _merge_partitions(keys: Mapping[_Partition, Sequence[str | None]]) -> list[_Partition]:
    """Return the partitions in `keys`, after merging those that share a key."""
    components = DisjointSet(keys)
    first_by_key: dict[str | None, _Partition] = {}
    for partition, partition_keys in keys.items():
        for key in partition_keys:
            components.merge(partition, first_by_key.setdefault(key, partition))
    return sorted(tuple(sorted(chain.from_iterable(subset))) for subset in components.subsets())


def _reconcile_schemas(job: Job, summaries: TablesByOwner, notes: list[str]) -> TablesByOwner:
    """Return `summaries` with the column names, types and units that one reader would give all."""
    raw_tables = {}
    for owner, table in sorted(summaries.items()):
        row = pl.DataFrame({name: [table.frame[name].sum() or None] for name in table.column_types})
        raw_tables[owner] = RawTable(
            owner, job, row, column_types=dict(table.column_types), units=dict(table.units)
        )
    owners.unify_schemas(list(raw_tables.values()))
    reconciled = {}
    for owner, raw in raw_tables.items():
        summary = summaries[owner]
        for original_type, name in zip(
            summary.column_types.values(), raw.column_types, strict=True
        ):
            if original_type == "text" != raw.column_types[name] and raw.frame[name].count():
                notes.append(f"{owner}: In {name}, cells that are text count as missing.")
        renamed = summary.rename_columns(
            dict(zip(summary.column_types, raw.column_types, strict=True))
        )
        reconciled[owner] = replace(renamed, column_types=raw.column_types, units=raw.units)
    return reconciled


# The functions below run on workers.


def _read_partition(job: Job, entries: list[SourceEntry]) -> _ReadResult:
    try:
        return create_task(job).read_dataset(entries)
    except SkerryError as error:
        return error


def _read_inputs(
    job: Job, inputs: InputSources, index: SiteIndex, *datasets: Dataset[Table]
) -> tuple[_ReadResult, InputCoverage]:
    tables = {owner: table for dataset in datasets for owner, table in dataset.tables.items()}
    try:
        tables, coverage = auxiliary_inputs.read_inputs(tables, job, inputs, index)
    except SkerryError as error:
        return error, InputCoverage()
    return Dataset(tables), coverage


def _summarize_dataset(result: _ReadResult) -> _ReadResult:
    if isinstance(result, SkerryError):
        return result
    tables: TablesByOwner = {
        owner: TableSummary.from_table(table) for owner, table in result.tables.items()
    }
    return Dataset(tables, result.notes)


def _select_tables(selection: _ColumnTypesByOwner, dataset: Dataset[Table]) -> TablesByOwner:
    """Return the tables of the owners in `selection`, with its column names and types."""
    tables = {}
    for owner, types in selection.items():
        table = dataset.tables[owner]
        table = table.rename_columns(dict(zip(table.column_types, types, strict=True)))
        dtypes = pl.Schema(
            {name: pl.String if types[name] == "text" else pl.Float64 for name in types}
        )
        tables[owner] = replace(
            table, frame=table.frame.cast(dtypes, strict=False), column_types=types
        )
    return tables


def _merge_tables(groups: dict[str, SiteGroup] | None, *parts: TablesByOwner) -> TablesByOwner:
    tables = {owner: table for part in parts for owner, table in part.items()}
    if not groups:
        return tables
    return {
        name: site_partitioning.merge_group_tables(tables, members)
        for name, members in groups.items()
    }


def _create_owner_datasets(job: Job, tables: TablesByOwner) -> dict[str, AnyOwnerDataset]:
    return {
        owner: job_resolution.create_owner_dataset(job, table) for owner, table in tables.items()
    }
