"""Call scopes, checkpoints, traffic counts and progress events on top of a transport."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import replace
from typing import Any, Protocol

from skerry.federation.progress import ProgressCallback, ProgressReporter
from skerry.federation.round_state import LoggedRoundState, RoundState
from skerry.federation.steps import Step
from skerry.federation.traffic import TrafficSummary
from skerry.federation.transport import StepCall, Transport
from skerry.storage.checkpoints import CheckpointStore
from skerry.storage.serialization import Arrays, State, count_state_bytes


class Method[S: RoundState](Protocol):
    """An iterative algorithm over a `RoundState`. It stops after `rounds` or once `done` is set."""

    @property
    def rounds(self) -> int: ...

    def initialize_state(self, federation: Federation) -> S: ...

    def run_round(self, federation: Federation, state: S) -> S:
        """Return the next state. `state` is the checkpoint, so it must not be mutated."""


class Federation:
    """A fixed set of owners, reached through `transport`. `key` prefixes its checkpoint keys."""

    def __init__(
        self,
        owners: Sequence[str],
        transport: Transport,
        checkpoints: CheckpointStore,
        progress: ProgressReporter,
        key: str = "",
    ) -> None:
        self.owners = tuple(sorted(owners))
        self.transport, self.checkpoints, self.progress = transport, checkpoints, progress
        self._scope, self._call_count = key, 0
        self._traffic_key = f"traffic:{key}"
        traffic = checkpoints.get(self._traffic_key) or {"up": {}, "down": 0, "rounds": 0}
        self.bytes_up = _copy_byte_counts(traffic["up"])
        """Reply bytes by the step's `discloses` text, then by owner."""
        self.bytes_down: int = traffic["down"]
        self.rounds: int = traffic["rounds"]

    @property
    def watcher(self) -> ProgressCallback | None:
        return self.progress.callback

    @watcher.setter
    def watcher(self, callback: ProgressCallback | None) -> None:
        self.progress.callback = callback

    def sum(
        self, step: Step, args: Mapping[str, Any] | None = None, among: Sequence[str] | None = None
    ) -> Arrays:
        """Run `step(**args)` on the owners in `among` (default: all), and sum their replies."""
        call = self._create_call(step, args, among)
        total, bytes_by_owner = self.transport.sum_replies(call)
        self._record_traffic(call, bytes_by_owner)
        return total

    def gather(
        self, step: Step, args: Mapping[str, Any] | None = None, among: Sequence[str] | None = None
    ) -> dict[str, Arrays]:
        """As `sum`, but return replies by owner. A job must declare this; owners may reject it."""
        call = self._create_call(step, args, among)
        replies = self.transport.gather_replies(call)
        self._record_traffic(
            call, {owner: count_state_bytes(reply) for owner, reply in replies.items()}
        )
        return {owner: replies[owner] for owner in call.owners}

    def run_rounds[S: RoundState](self, key: str, method: Method[S]) -> S:
        """Run `method`, resuming from the last round saved under `key`. Return its final state."""
        stage = f"{self._scope}/{key}"
        checkpoint = self.checkpoints.get(stage)
        if checkpoint is None:
            with self._enter_scope(f"{stage}/start"):
                checkpoint = {"round": 0, "state": method.initialize_state(self)}
            self._save_checkpoints({stage: checkpoint})
        while True:
            index, loss = checkpoint["round"], checkpoint.get("validation_loss")
            state = checkpoint["state"]
            if index >= method.rounds or state.done:
                break
            self.progress.send_event(index, method.rounds, key, loss)
            checkpoint = self._run_round(stage, index, method, state)
        self.progress.send_event(index, index, key, loss)
        if isinstance(state, LoggedRoundState):
            entries = (self.checkpoints.get(f"{stage}/entry {i}") for i in range(index))
            state = replace(state, entries=tuple(entry for entry in entries if entry is not None))
        return state

    def run_once[T](self, key: str, work: Callable[[], T]) -> T:
        """Return the result of `work`, which is saved under `key` and not recomputed on resume.

        The result must be serializable: a record, a dict or None. If `work` is interrupted, its
        calls outside a nested `run_rounds` or `run_once` are repeated, so they must be idempotent.
        """
        stage = f"{self._scope}/{key}"
        checkpoint = self.checkpoints.get(stage)
        if checkpoint is None:
            self.progress.send_event(0, 1)
            with self._enter_scope(stage):
                checkpoint = {"state": work()}
            deletions = {
                f"{stage}/{suffix}": None for suffix in self.checkpoints.get_by_prefix(f"{stage}/")
            }
            self._save_checkpoints({**deletions, stage: checkpoint})
        self.progress.send_event(1, 1)
        return checkpoint["state"]

    @contextmanager
    def enter_phase(self, name: str) -> Iterator[None]:
        """Send an event, and label the block's events with `name`. Checkpoints are unaffected."""
        outer_phase, self.progress.phase = self.progress.phase, name
        try:
            self.progress.send_event(0, 1)
            yield
        finally:
            self.progress.phase = outer_phase

    def get_traffic(self) -> TrafficSummary:
        """Return a snapshot of the traffic so far, including that before a resume."""
        return TrafficSummary(
            bytes_up=_copy_byte_counts(self.bytes_up),
            bytes_down=self.bytes_down,
            round_count=self.rounds,
        )

    def _run_round[S: RoundState](
        self, stage: str, index: int, method: Method[S], previous: S
    ) -> State:
        """Run round `index` from the state `previous`, and save and return its checkpoint."""
        with self._enter_scope(f"{stage}/{index}"):
            state: RoundState = method.run_round(self, previous)
        self.rounds += 1
        loss, entry = state.get_validation_loss(), None
        if isinstance(state, LoggedRoundState):
            entry, state = state.entry, replace(state, entry=None)
        checkpoint = {"round": index + 1, "state": state, "validation_loss": loss}
        self._save_checkpoints({f"{stage}/entry {index}": entry, stage: checkpoint})
        return checkpoint

    def _create_call(
        self, step: Step, args: Mapping[str, Any] | None, among: Sequence[str] | None
    ) -> StepCall:
        self._call_count += 1
        owners = self.owners if among is None else tuple(sorted(among))
        return StepCall(f"{self._scope}#{self._call_count}", step, dict(args or {}), owners)

    def _record_traffic(self, call: StepCall, bytes_by_owner: Mapping[str, int]) -> None:
        self.bytes_down += count_state_bytes(call.args) * len(call.owners)
        totals = self.bytes_up.setdefault(call.step.discloses, {})
        for owner, byte_count in bytes_by_owner.items():
            totals[owner] = totals.get(owner, 0) + byte_count

    def _save_checkpoints(self, changes: Mapping[str, object]) -> None:
        """Commit `changes` atomically with the traffic counts and the owners' memory."""
        bytes_up = _copy_byte_counts(self.bytes_up)
        traffic = {"up": bytes_up, "down": self.bytes_down, "rounds": self.rounds}
        self.checkpoints.put(
            {**changes, self._traffic_key: traffic, **self.transport.collect_memory_changes()}
        )

    @contextmanager
    def _enter_scope(self, scope: str) -> Iterator[None]:
        outer = self._scope, self._call_count
        self._scope, self._call_count = scope, 0
        try:
            yield
        finally:
            self._scope, self._call_count = outer


def _copy_byte_counts(counts: Mapping[str, Mapping[str, int]]) -> dict[str, dict[str, int]]:
    return {disclosure: dict(by_owner) for disclosure, by_owner in counts.items()}
