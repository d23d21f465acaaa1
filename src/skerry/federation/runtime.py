"""Running steps for the owners whose data is in this process.

The in-process federation is defined here too, because the definitions are mutually recursive: it
runs on an `OwnerRuntime`, and each owner of a runtime can create one with `OwnerContext.alone`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from skerry.federation.aggregation import ReplyAccumulator, validate_finite_replies
from skerry.federation.base import Federation
from skerry.federation.progress import ProgressCallback, ProgressReporter
from skerry.federation.transport import ReplySum, StepCall
from skerry.storage.checkpoints import CheckpointStore
from skerry.storage.serialization import Arrays


@dataclass(eq=False)
class OwnerContext[D = Any]:
    """The data and private state of one owner, as passed to a step."""

    name: str
    data: D
    alone: Callable[..., InProcessFederation]
    """`alone(key, data=None)` creates a federation of only this owner, checkpointed under `key`."""
    memory: dict[str, Any] = field(default_factory=dict)
    """Checkpointed private state. Changes are detected by identity, so never mutate a value."""
    cache: dict[str, Any] = field(default_factory=dict)
    """Values derived from `data` and `memory`. It may be cleared between any two steps."""

    def get_or_compute[T](self, key: str, compute: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]


class OwnerRuntime:
    """Runs steps for the owners in `data`, and tracks changes to their memory.

    Memory is restored from `checkpoints` under `key`. The caller decides when to store changes.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        checkpoints: CheckpointStore,
        progress: ProgressReporter | None = None,
        key: str = "",
    ) -> None:
        self._checkpoints, self._progress = checkpoints, progress or ProgressReporter()
        self._key, self._memory_prefix = key, f"memory:{json.dumps(key)}"
        self.owners: dict[str, OwnerContext] = {
            name: OwnerContext(
                name, data[name], partial(self._create_single_owner_federation, name)
            )
            for name in sorted(data)
        }
        for suffix, value in checkpoints.get_by_prefix(self._memory_prefix).items():
            name, memory_key = json.loads(suffix)
            self.owners[name].memory[memory_key] = value
        self._memory_snapshots = {name: dict(owner.memory) for name, owner in self.owners.items()}
        self._dirty_owners: set[str] = set()

    def execute_call(self, call: StepCall) -> Iterator[tuple[list[str], Arrays]]:
        """Yield groups of owner names, each with its unvalidated replies stacked on axis 0."""
        self._dirty_owners.update(call.owners)
        contexts = [self.owners[name] for name in call.owners]
        for group, stacked_replies in call.step.run(contexts, **call.args):
            yield [owner.name for owner in group], stacked_replies

    def accumulate_replies(self, call: StepCall) -> ReplyAccumulator:
        """Run `call`, and return the validated, unrounded sum of its replies."""
        accumulator = ReplyAccumulator(call.step.discloses, call.owners)
        for names, stacked_replies in self.execute_call(call):
            accumulator.add_replies(names, stacked_replies)
        return accumulator

    def gather_replies(self, call: StepCall) -> dict[str, Arrays]:
        """Run `call`, and return a validated copy of each owner's reply."""
        replies = {}
        for names, stacked_replies in self.execute_call(call):
            validate_finite_replies(call.step, names, stacked_replies)
            for i, name in enumerate(names):
                replies[name] = {
                    key: array[i, ...].copy() for key, array in stacked_replies.items()
                }
        return replies

    def collect_memory_changes(self) -> dict[str, object]:
        """Return the changes since the last collection by checkpoint key. None is a deletion."""
        changes = {}
        for name in self._dirty_owners:
            memory = self.owners[name].memory
            for key in self._list_changed_keys(name):
                changes[self._memory_prefix + json.dumps([name, key])] = memory.get(key)
            self._memory_snapshots[name] = dict(memory)
        self._dirty_owners.clear()
        return changes

    def roll_back_memory(self) -> None:
        """Undo the changes since the last collection, and clear the affected owners' caches."""
        for name, owner in self.owners.items():
            if self._list_changed_keys(name):
                owner.memory, owner.cache = dict(self._memory_snapshots[name]), {}

    def _list_changed_keys(self, name: str) -> list[str]:
        memory, snapshot = self.owners[name].memory, self._memory_snapshots[name]
        return [key for key in memory | snapshot if memory.get(key) is not snapshot.get(key)]

    def _create_single_owner_federation(
        self, name: str, key: str, data: Any = None
    ) -> InProcessFederation:
        federation = InProcessFederation(
            {name: self.owners[name].data if data is None else data},
            self._checkpoints,
            self._progress.callback,
            f"{self._key}/{key}/{name!r}",
        )
        federation.progress.phase, federation.progress.owner = self._progress.phase, name
        return federation


class InProcessTransport:
    def __init__(self, runtime: OwnerRuntime) -> None:
        self._runtime = runtime

    def sum_replies(self, call: StepCall) -> ReplySum:
        return self._runtime.accumulate_replies(call).compute_sum(call.owners)

    def gather_replies(self, call: StepCall) -> dict[str, Arrays]:
        return self._runtime.gather_replies(call)

    def collect_memory_changes(self) -> dict[str, object]:
        return self._runtime.collect_memory_changes()


class InProcessFederation(Federation):
    """A federation of the owners in `data`, whose contexts are accessible as `members`."""

    def __init__(
        self,
        data: Mapping[str, Any],
        checkpoints: CheckpointStore | None = None,
        callback: ProgressCallback | None = None,
        key: str = "",
    ) -> None:
        checkpoints, progress = checkpoints or CheckpointStore(), ProgressReporter(callback)
        runtime = OwnerRuntime(data, checkpoints, progress, key)
        super().__init__(list(data), InProcessTransport(runtime), checkpoints, progress, key)
        self.members = runtime.owners
