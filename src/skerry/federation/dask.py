"""The transport to owners on the workers of a Dask cluster.

Owners are partitioned into shards, and each shard has an `OwnerRuntime` on one worker. The shards
and the reduction tree do not depend on the workers, so neither does the result. Memory changes are
returned with each reply, so the shard of a lost worker is restored elsewhere from the last call.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil
from typing import Any, NamedTuple

from distributed import Client, Future, LocalCluster, wait

from skerry.errors import SkerryError, format_list
from skerry.federation.aggregation import ReplyAccumulator
from skerry.federation.base import Federation
from skerry.federation.dask_worker import (
    ResidentShard,
    ShardLostError,
    ShardResult,
    ShardTask,
    map_shard_owners,
    merge_results,
    run_shard_call,
    run_task_in_sequence,
)
from skerry.federation.progress import ProgressCallback, ProgressReporter
from skerry.federation.runtime import OwnerContext
from skerry.federation.transport import ReplySum, StepCall
from skerry.storage.checkpoints import CheckpointStore
from skerry.storage.registry import NAMESPACE_MODULES
from skerry.storage.serialization import Arrays

FAN_IN = 8
MAX_WORKER_FAILURES = 3
"""The number of workers that one shard may lose during one call."""
_POLL_INTERVAL_SECONDS = 0.5


class ClusterError(SkerryError):
    """The cluster failed. The job is valid, and can resume once the cluster is repaired."""


@dataclass(frozen=True)
class OwnerShard:
    owners: tuple[str, ...]
    data: Future[Any]
    """Each owner's data by name, computed by tasks that Dask can repeat."""


class _ShardAssignment(NamedTuple):
    worker: str
    resident_shard: Future[ResidentShard]
    sequence_numbers: Iterator[int]


class DaskFederation(Federation):
    def __init__(
        self,
        client: Client,
        shards: Sequence[OwnerShard],
        checkpoints: CheckpointStore | None = None,
        callback: ProgressCallback | None = None,
        key: str = "",
    ) -> None:
        checkpoints = checkpoints or CheckpointStore()
        self._cluster = DaskTransport(client, shards, checkpoints, key)
        owners = [owner for shard in shards for owner in shard.owners]
        super().__init__(owners, self._cluster, checkpoints, ProgressReporter(callback), key)

    def map_owners[T](self, function: Callable[[OwnerContext], T]) -> dict[str, T]:
        """Return `function(owner)` by owner name. It bypasses steps, so it is for simulations."""
        return self._cluster.map_owners(function)


class DaskTransport:
    def __init__(
        self, client: Client, shards: Sequence[OwnerShard], checkpoints: CheckpointStore, key: str
    ) -> None:
        self._client, self._shards, self._key = client, shards, key
        self._shard_indices = {owner: i for i, shard in enumerate(shards) for owner in shard.owners}
        self._shard_checkpoints = [
            checkpoints.get_by_prefix(self._get_shard_prefix(i)) for i in range(len(shards))
        ]
        self._pending_changes: dict[str, object] = {}
        self._assignments: dict[int, _ShardAssignment] = {}

    def sum_replies(self, call: StepCall) -> ReplySum:
        accumulator = self._dispatch_call(call, is_sum=True).accumulator
        return (accumulator or ReplyAccumulator(call.step.discloses)).compute_sum(call.owners)

    def gather_replies(self, call: StepCall) -> dict[str, Arrays]:
        return self._dispatch_call(call, is_sum=False).replies

    def collect_memory_changes(self) -> dict[str, object]:
        changes, self._pending_changes = self._pending_changes, {}
        return changes

    def map_owners[T](self, function: Callable[[OwnerContext], T]) -> dict[str, T]:
        tasks = dict.fromkeys(range(len(self._shards)), partial(map_shard_owners, function))
        return dict(sorted(self._run_shard_tasks(tasks).replies.items()))

    def _get_shard_prefix(self, index: int) -> str:
        return f"share:{self._key}:{index}:"

    def _dispatch_call(self, call: StepCall, is_sum: bool) -> ShardResult:
        owners_by_shard: dict[int, list[str]] = {}
        for owner in call.owners:
            owners_by_shard.setdefault(self._shard_indices[owner], []).append(owner)
        # Built-in steps are sent by id, because pickling would copy their modules' state.
        step = call.step.id if call.step.id.partition(".")[0] in NAMESPACE_MODULES else call.step
        return self._run_shard_tasks(
            {
                index: partial(run_shard_call, call.id, step, call.args, tuple(owners), is_sum)
                for index, owners in sorted(owners_by_shard.items())
            }
        )

    def _run_shard_tasks(self, tasks: Mapping[int, ShardTask]) -> ShardResult:
        try:
            result = self._run_with_retries(tasks) if tasks else ShardResult()
        except BaseException:
            # Only some shards may have advanced, so all are restored from `_shard_checkpoints`.
            self._assignments.clear()
            raise
        for index, changes in result.changes.items():
            for key, value in changes.items():
                self._pending_changes[self._get_shard_prefix(index) + key] = value
                self._shard_checkpoints[index][key] = value
                if value is None:
                    del self._shard_checkpoints[index][key]
        return result

    def _run_with_retries(self, tasks: Mapping[int, ShardTask]) -> ShardResult:
        self._rebalance_shards()
        futures: dict[int, Future[ShardResult]] = {}
        failure_counts: Counter[int] = Counter()
        while True:
            self._assign_shards([index for index in tasks if index not in self._assignments])
            for index in tasks.keys() - futures.keys():
                worker, resident_shard, sequence_numbers = self._assignments[index]
                task = partial(run_task_in_sequence, tasks[index], next(sequence_numbers))
                futures[index] = self._submit_task(task, resident_shard, worker=worker)
            root = self._reduce_results([futures[index] for index in tasks])
            try:
                return self._wait_for_result(root)
            except ShardLostError as error:
                for index in error.args:
                    del self._assignments[index]
                    failure_counts[index] += futures.pop(index, None) is not None
                if failure_counts.most_common(1)[0][1] == MAX_WORKER_FAILURES:
                    # Shards that shared the dead workers are equally suspect, and the last loss
                    # of one may not have been detected yet.
                    owners = [
                        owner
                        for index, failure_count in sorted(failure_counts.items())
                        if failure_count >= MAX_WORKER_FAILURES - 1
                        for owner in self._shards[index].owners
                    ]
                    description = f"that held {format_list(owners, 5)}"
                    raise create_worker_failure_error(description) from None

    def _wait_for_result(self, root: Future[ShardResult]) -> ShardResult:
        while True:
            with suppress(TimeoutError), self._client.as_current():
                wait([root], _POLL_INTERVAL_SECONDS)
                # The worker can still die before it transfers the result.
                return root.result(timeout=60)
            live_workers = self._client.nthreads()
            if lost_shards := [
                index
                for index, assignment in self._assignments.items()
                if assignment.worker not in live_workers
            ]:
                raise ShardLostError(*lost_shards)

    def _rebalance_shards(self) -> None:
        """Unassign shards from workers that left or hold over ceil(shard_count / worker_count)."""
        workers = set(wait_for_workers(self._client))
        max_load = ceil(len(self._shards) / len(workers))
        load: Counter[str] = Counter()
        for index, assignment in list(self._assignments.items()):
            load[assignment.worker] += 1
            if assignment.worker not in workers or load[assignment.worker] > max_load:
                del self._assignments[index]

    def _assign_shards(self, indices: Sequence[int]) -> None:
        """Assign each shard in `indices` to the least loaded worker; data locality breaks ties."""
        if not indices:
            return
        workers = wait_for_workers(self._client)
        load = Counter(assignment.worker for assignment in self._assignments.values())
        data_locations = self._client.who_has([self._shards[index].data for index in indices])
        for index in indices:
            data = self._shards[index].data
            local_workers = data_locations.get(data.key, ())
            worker = min(workers, key=lambda address: (load[address], address not in local_workers))
            load[worker] += 1
            checkpoints = dict(self._shard_checkpoints[index])
            create_shard = partial(ResidentShard, index, self._key, checkpoints)
            self._assignments[index] = _ShardAssignment(
                worker, self._submit_task(create_shard, data, worker=worker), count()
            )

    def _reduce_results(self, level: list[Future[ShardResult]]) -> Future[ShardResult]:
        while len(level) > 1:
            groups = [level[start : start + FAN_IN] for start in range(0, len(level), FAN_IN)]
            level = [self._submit_task(merge_results, *group) for group in groups]
        return level[0]

    def _submit_task[T](
        self, function: Callable[..., T], *args: Any, worker: str | None = None
    ) -> Future[T]:
        return self._client.submit(function, *args, pure=False, workers=worker)


def wait_for_workers(client: Client) -> list[str]:
    """Return the workers' addresses once there is one. A batch system may be slow to start it."""
    timeout_minutes = 2 if isinstance(client.cluster, LocalCluster) else 60
    try:
        while not (workers := sorted(client.nthreads())):
            client.wait_for_workers(1, 60 * timeout_minutes)
    except TimeoutError:
        raise ClusterError(
            f"The cluster has had no worker for {timeout_minutes} minutes."
        ) from None
    return workers


def create_worker_failure_error(worker_description: str) -> ClusterError:
    return ClusterError(
        f"Workers {worker_description} died repeatedly, possibly from running out of memory. "
        "Raise the workers' memory limit, or add workers and raise --shares."
    )
