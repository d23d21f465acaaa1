"""The queue between run threads, which post tasks, and nodes, which poll on the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import MaskedAccumulator, ReplyLayout
from skerry.protocol.messages import NodeTask
from skerry.storage.serialization import State

_REDELIVERY_INTERVAL_SECONDS = 1
_ONLINE_TIMEOUT_SECONDS = 45


class RunInterruptedError(BaseException):
    """A run's status changed while it waited. Like KeyboardInterrupt, models must not catch it."""


@dataclass(eq=False)
class PendingTask:
    """A posted task and the replies received so far."""

    task: NodeTask
    args: bytes
    waiting: set[str]
    posted_at: float = field(default_factory=monotonic)
    failure: SkerryError | None = None
    leased_at: dict[str, float] = field(default_factory=dict)
    replies: dict[str, State] = field(default_factory=dict)
    layouts: dict[str, ReplyLayout] = field(default_factory=dict)
    chunk_counts: dict[str, int] = field(default_factory=dict)
    """The number of chunks of each owner's reply that are already in `total`."""
    total: MaskedAccumulator | None = None


class TaskQueue:
    def __init__(self) -> None:
        self.closed = False
        self.last_poll_times: dict[str, float] = {}
        """The monotonic time of each owner's last poll."""
        self._pending_tasks: dict[str, PendingTask] = {}
        self._condition = threading.Condition()
        self._interrupted_runs: set[str] = set()
        self._pollers: dict[str, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}

    @contextmanager
    def post_task(
        self, task: NodeTask, owners: Iterable[str], args: bytes = b""
    ) -> Iterator[PendingTask]:
        pending = PendingTask(task, args, set(owners))
        with self._condition:
            self._pending_tasks[task.id] = pending
            self._wake_waiters(pending.waiting)
        try:
            yield pending
        finally:
            with self._condition:
                del self._pending_tasks[task.id]
            pending.args = b""  # Free the arguments: the caller keeps the task for its replies.

    def wait_until(
        self, run_id: str, condition: Callable[[], object], timeout: float | None = None
    ) -> bool:
        """Return whether `condition` became true within `timeout` seconds.

        Raise RunInterruptedError if the run is interrupted or the queue is closed.
        """
        with self._condition:
            timeout = timeout and min(timeout, threading.TIMEOUT_MAX)
            self._condition.wait_for(
                lambda: self.closed or run_id in self._interrupted_runs or condition(), timeout
            )
            if self.closed or run_id in self._interrupted_runs:
                self._interrupted_runs.discard(run_id)
                raise RunInterruptedError
            return bool(condition())

    def wait_for_replies(
        self,
        pending: PendingTask,
        timeout: float | None = None,
        optional_owners: Iterable[str] = (),
    ) -> bool:
        """Return whether all but `optional_owners` replied within `timeout`. Raise any failure."""
        is_complete = self.wait_until(
            pending.task.run,
            lambda: pending.failure or pending.waiting.issubset(optional_owners),
            timeout,
        )
        if pending.failure:
            raise pending.failure
        return is_complete

    @contextmanager
    def lock_and_notify(self) -> Iterator[None]:
        """Hold the queue's lock, then wake the waiting runs to re-evaluate their conditions."""
        with self._condition:
            yield
            self._condition.notify_all()

    def interrupt_run(self, run_id: str) -> None:
        with self.lock_and_notify():
            self._interrupted_runs.add(run_id)

    def close(self) -> None:
        with self.lock_and_notify():
            self.closed = True
            self._wake_waiters(self._pollers)

    def complete_task(self, pending: PendingTask, owner: str, failure: str = "") -> None:
        with self.lock_and_notify():
            pending.waiting.discard(owner)
            if failure and not pending.failure:
                pending.failure = SkerryError(failure)

    def remove_owner(self, owner: str) -> None:
        """End the poll of a revoked `owner`, and complete its pending close tasks."""
        with self._condition:
            self._wake_waiters([owner])
            self._pollers.pop(owner, None)
            self.last_poll_times.pop(owner, None)
            for pending in self._pending_tasks.values():
                if pending.task.kind == "close":
                    self.complete_task(pending, owner)

    def find_pending_task(self, task_id: str, owner: str) -> PendingTask | None:
        pending = self._pending_tasks.get(task_id)
        return pending if pending and owner in pending.waiting else None

    def get_pending_owners(self, run_id: str) -> tuple[list[str], float]:
        """Return the owners that the run waits for, and the age of its task in seconds."""
        with self._condition:
            pending = next(
                (pending for pending in self._pending_tasks.values() if pending.task.run == run_id),
                None,
            )
            return (
                (sorted(pending.waiting), monotonic() - pending.posted_at) if pending else ([], 0)
            )

    def is_online(self, owner: str) -> bool:
        return monotonic() - self.last_poll_times.get(owner, -inf) < _ONLINE_TIMEOUT_SECONDS

    async def poll_task(self, owner: str, timeout: float) -> tuple[NodeTask, bytes] | None:
        """Return the next task of `owner` and its arguments, or None after `timeout` seconds."""
        self.last_poll_times[owner] = start_time = monotonic()
        wake_event = asyncio.Event()
        poller = self._pollers[owner] = asyncio.get_running_loop(), wake_event
        while not (lease := self._lease_task(owner)) and not self.closed:
            if (remaining := start_time + timeout - monotonic()) <= 0:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    wake_event.wait(), min(remaining, _REDELIVERY_INTERVAL_SECONDS / 2)
                )
            wake_event.clear()
            # A newer poll supersedes this one, whose connection may be dead.
            if self._pollers.get(owner) is not poller:
                break
        return lease

    def _lease_task(self, owner: str) -> tuple[NodeTask, bytes] | None:
        with self._condition:
            candidates = (
                pending for pending in self._pending_tasks.values() if owner in pending.waiting
            )
            pending = min(
                candidates, key=lambda pending: pending.leased_at.get(owner, -inf), default=None
            )
            if (
                not pending
                or monotonic() - pending.leased_at.get(owner, -inf) < _REDELIVERY_INTERVAL_SECONDS
            ):
                return None
            pending.leased_at[owner] = monotonic()
            return pending.task, pending.args

    def _wake_waiters(self, owners: Iterable[str]) -> None:
        for loop, wake_event in [
            self._pollers[owner] for owner in owners if owner in self._pollers
        ]:
            if not loop.is_closed():
                loop.call_soon_threadsafe(wake_event.set)
