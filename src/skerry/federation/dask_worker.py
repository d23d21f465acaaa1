"""The part of the Dask transport that runs on workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NoReturn

from skerry.federation.aggregation import ReplyAccumulator
from skerry.federation.runtime import OwnerContext, OwnerRuntime
from skerry.federation.steps import Step, get_step
from skerry.federation.transport import StepCall
from skerry.storage.checkpoints import CheckpointStore
from skerry.storage.serialization import State

# The shards of a process share one network module, so even a threaded worker runs them serially.
_SHARD_LOCK = Lock()


class ShardLostError(Exception):
    """Its arguments are the indices of the shards whose memory was lost."""


@dataclass
class ShardResult:
    accumulator: ReplyAccumulator | None = None
    replies: dict[str, Any] = field(default_factory=dict)
    changes: dict[int, State] = field(default_factory=dict)
    """Checkpoint changes by shard index."""


class _JournalingCheckpointStore(CheckpointStore):
    def __init__(self, initial_values: State) -> None:
        super().__init__()
        super().put(initial_values)
        self._journal: State = {}

    def put(self, changes: Mapping[str, Any]) -> None:
        changes = {
            key: value
            for key, value in changes.items()
            if value is not None or self.get(key) is not None
        }
        super().put(changes)
        self._journal |= changes

    def drain_journal(self) -> State:
        changes, self._journal = self._journal, {}
        return changes


class ResidentShard:
    """A shard's runtime and checkpoints, held in its worker's memory."""

    def __init__(self, index: int, key: str, checkpoints: State, data: Mapping[str, Any]) -> None:
        self.index, self.sequence_number = index, 0
        self._checkpoints = _JournalingCheckpointStore(checkpoints)
        self.runtime = OwnerRuntime(data, self._checkpoints, key=key)

    def handle_call(self, call: StepCall, is_sum: bool) -> ShardResult:
        result = ShardResult()
        if is_sum:
            result.accumulator = self.runtime.accumulate_replies(call)
        else:
            result.replies = self.runtime.gather_replies(call)
        self._checkpoints.put(self.runtime.collect_memory_changes())
        result.changes[self.index] = self._checkpoints.drain_journal()
        return result

    def __reduce__(self) -> NoReturn:
        # A copy that Dask spilled to disk or moved could be restored after it became stale.
        raise TypeError("a shard of owners cannot be serialized; it stays in its worker's memory")


ShardTask = Callable[[ResidentShard], ShardResult]


def run_task_in_sequence(
    task: ShardTask, sequence_number: int, shard: ResidentShard
) -> ShardResult:
    """Run `task` on `shard`, or raise ShardLostError if it does not expect `sequence_number`."""
    with _SHARD_LOCK:
        # If a worker restarts at the same address, Dask recreates the shard in its initial state.
        if shard.sequence_number != sequence_number:
            raise ShardLostError(shard.index)
        shard.sequence_number += 1
        return task(shard)


def run_shard_call(
    call_id: str,
    step: Step | str,
    args: Mapping[str, Any],
    owners: tuple[str, ...],
    is_sum: bool,
    shard: ResidentShard,
) -> ShardResult:
    step = get_step(step) if isinstance(step, str) else step
    return shard.handle_call(StepCall(call_id, step, args, owners), is_sum)


def map_shard_owners(function: Callable[[OwnerContext], Any], shard: ResidentShard) -> ShardResult:
    owners = shard.runtime.owners
    return ShardResult(replies={name: function(owner) for name, owner in owners.items()})


def merge_results(*results: ShardResult) -> ShardResult:
    """Combine `results` without mutating them, because Dask may repeat the task."""
    merged = ShardResult()
    for result in results:
        if subtotal := result.accumulator:
            if merged.accumulator is None:
                merged.accumulator = ReplyAccumulator(subtotal.disclosure, subtotal.owners)
            merged.accumulator.merge_sum(subtotal)
        merged.replies |= result.replies
        merged.changes |= result.changes
    return merged
