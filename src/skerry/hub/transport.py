"""The transport to owners that run as nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Literal

import numpy as np

from skerry.config import Job
from skerry.config.problem import parse_duration
from skerry.errors import SkerryError, format_list
from skerry.federation import CheckpointStore, Federation, ProgressCallback, ReplySum, StepCall
from skerry.federation.aggregation import validate_finite_replies
from skerry.federation.progress import ProgressReporter
from skerry.federation.secure_aggregation import ReplyLayout, compute_masked_size, get_reply_layout
from skerry.hub.task_queue import PendingTask, TaskQueue
from skerry.protocol.exposure import ExposureHistory
from skerry.protocol.jobs import count_owner_rows
from skerry.protocol.messages import MAX_ARRAY_BYTES, NodeTask
from skerry.storage.serialization import Arrays, pack_state

_ABSENCE_PREFIX = "absent:"


class DeadlineExceededError(BaseException):
    """Owners missed the deadline. It pauses the run, so model code must not catch it."""


class RemoteFederation(Federation):
    def __init__(
        self,
        task_queue: TaskQueue,
        run_id: str,
        job: Job,
        owners: list[str],
        checkpoints: CheckpointStore,
        callback: ProgressCallback | None = None,
    ) -> None:
        self._hub = HubTransport(task_queue, run_id, job, checkpoints)
        super().__init__(owners, self._hub, checkpoints, ProgressReporter(callback))

    def count_rows(self) -> None:
        """Sum the owners' row counts. Nodes reject other steps until they can check their share."""
        self._hub.total_row_count = self.run_once(
            "census", lambda: {"rows": int(self.sum(count_owner_rows)["rows"])}
        )["rows"]

    def fetch_histories(self) -> list[ExposureHistory]:
        """Return each node's record of earlier runs, in the order of `owners`."""
        return self._hub.fetch_histories(self.owners)

    def count_absences(self) -> dict[str, int]:
        """Return the number of quorum sums that excluded each owner, omitting zeros."""
        absences = self.checkpoints.get_by_prefix(_ABSENCE_PREFIX)
        return Counter(owner for absent_owners in absences.values() for owner in absent_owners)


class HubTransport:
    """Posts the calls of one run to `task_queue`, and waits for the nodes' replies."""

    def __init__(
        self, task_queue: TaskQueue, run_id: str, job: Job, checkpoints: CheckpointStore
    ) -> None:
        self._queue, self._run_id, self._job = task_queue, run_id, job
        self._checkpoints = checkpoints
        self.total_row_count = 0
        self._excluded_at: dict[str, float] = {}
        """The monotonic time of exclusion of each owner that missed the last quorum."""

    def sum_replies(self, call: StepCall) -> ReplySum:
        if self._job.quorum and call.step.allows_partial_sum:
            call = self._select_quorum(call, self._job.quorum)
        pending = self.dispatch_call("sum", call)
        layout = _get_common_layout(call, pending.layouts)
        assert pending.total
        total = pending.total.compute_total()
        return ReplySum(
            {name: total[name] for name in layout},
            dict.fromkeys(call.owners, compute_masked_size(layout)),
        )

    def gather_replies(self, call: StepCall) -> dict[str, Arrays]:
        replies = self.dispatch_call("each", call).replies
        for owner, reply in replies.items():
            if not all(
                isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
                for value in reply.values()
            ):
                raise SkerryError(f"The {call.step.discloses} from {owner} are not named arrays.")
            validate_finite_replies(
                call.step, [owner], {name: array[None] for name, array in reply.items()}
            )
        _get_common_layout(
            call, {owner: get_reply_layout(reply) for owner, reply in replies.items()}
        )
        return replies

    def collect_memory_changes(self) -> dict[str, object]:
        """Return no changes, because each node checkpoints its own memory."""
        return {}

    def dispatch_call(self, kind: Literal["sum", "each"], call: StepCall) -> PendingTask:
        """Send `call` to exactly `call.owners`, and return the task once all have replied."""
        task = self._create_node_task(kind, call)
        return self._run_task(task, call.owners, _serialize_arguments(call))

    def fetch_histories(self, owners: Sequence[str]) -> list[ExposureHistory]:
        replies = self._run_task(NodeTask(run=self._run_id, kind="history"), owners).replies
        histories = []
        for owner in owners:
            try:
                histories.append(ExposureHistory.model_validate(replies[owner]))
            except ValueError:
                raise SkerryError(f"The list of earlier runs from {owner} is malformed.") from None
        return histories

    def _run_task(self, task: NodeTask, owners: Sequence[str], args: bytes = b"") -> PendingTask:
        with self._queue.post_task(task, owners, args) as pending:
            if not self._queue.wait_for_replies(pending, parse_duration(self._job.deadline)[1]):
                raise self._create_deadline_error()
        return pending

    def _select_quorum(self, call: StepCall, quorum: int) -> StepCall:
        """Return `call` restricted to the owners, at least `quorum`, that are ready in time.

        The set is fixed before any reply is masked, and is checkpointed, because two sums over
        different sets would reveal their difference.
        """
        key = _ABSENCE_PREFIX + call.id
        if self._checkpoints.get(key) is None:
            max_absent = max(0, len(call.owners) - quorum)
            offline_owners = [
                owner
                for owner, excluded_at in self._excluded_at.items()
                if self._queue.last_poll_times.get(owner, 0) < excluded_at
            ]
            with self._queue.post_task(
                self._create_node_task("ready", call), call.owners, _serialize_arguments(call)
            ) as pending:
                grace_seconds = parse_duration(self._job.grace)[1]
                self._queue.wait_for_replies(pending, grace_seconds, offline_owners)
                timeout = parse_duration(self._job.deadline)[1]
                if not self._queue.wait_until(
                    self._run_id, lambda: len(pending.waiting) <= max_absent, timeout
                ):
                    raise self._create_deadline_error()
                self._queue.wait_for_replies(pending, 0)
            with self._queue.lock_and_notify():
                self._excluded_at = dict.fromkeys(pending.waiting, monotonic())
            self._checkpoints.put({key: sorted(self._excluded_at)})
        absent_owners = self._checkpoints.get(key)
        owners = tuple(owner for owner in call.owners if owner not in absent_owners)
        return replace(call, owners=owners)

    def _create_node_task(self, kind: Literal["ready", "sum", "each"], call: StepCall) -> NodeTask:
        return NodeTask(
            run=self._run_id,
            kind=kind,
            call=call.id,
            step=call.step.id,
            owners=call.owners,
            rows=self.total_row_count,
        )

    def _create_deadline_error(self) -> DeadlineExceededError:
        owners = format_list(self._queue.get_pending_owners(self._run_id)[0])
        return DeadlineExceededError(f"No answer came from {owners} within {self._job.deadline}.")


def _serialize_arguments(call: StepCall) -> bytes:
    args = pack_state(dict(call.args))
    if len(args) > MAX_ARRAY_BYTES:
        raise SkerryError(
            f"This model is too large for a hub: over {MAX_ARRAY_BYTES} bytes a step."
        )
    return args


def _get_common_layout(call: StepCall, layouts: Mapping[str, ReplyLayout]) -> ReplyLayout:
    """Return the layout of all replies, or raise SkerryError naming owners outside the majority."""
    signatures = {owner: tuple(sorted(layouts[owner].items())) for owner in call.owners}
    most_common, count = Counter(signatures.values()).most_common(1)[0]
    if count < len(signatures):
        has_majority = 2 * count > len(signatures)
        outliers = [
            owner for owner in signatures if signatures[owner] != most_common or not has_majority
        ]
        raise SkerryError(
            f"The {call.step.discloses} from {format_list(outliers)} differ from the other owners' "
            "in names, shapes or types, so they were not used."
        )
    return layouts[call.owners[0]]
