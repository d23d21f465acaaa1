"""One owner's replies in one run. Each call has at most one reply, stored before it is sent."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from skerry.config import Job
from skerry.errors import SkerryError
from skerry.federation import CheckpointStore, OwnerRuntime, Step, StepCall, get_step
from skerry.federation.aggregation import validate_finite_replies
from skerry.federation.secure_aggregation import validate_reply_range
from skerry.models.custom.runner import ModelRunner
from skerry.node import snapshots
from skerry.node.exposure_log import ExposureLog
from skerry.node.policy import Policy, PolicyViolationError
from skerry.pipeline import job_resolution
from skerry.protocol.jobs import count_owner_rows
from skerry.protocol.messages import PROTOCOL_VERSION, JobProposal, NodeTask, compute_digest
from skerry.storage.migrations.checkpoints import has_obsolete_format
from skerry.storage.serialization import Arrays, State, unpack_state
from skerry.storage.state_directory import MAX_START_ATTEMPTS, detect_crash_loop

_REPLY_PREFIX = "answer:"


class _PendingReply(NamedTuple):
    call_digest: str
    arrays: Arrays


class ReplyLog:
    def __init__(
        self,
        work_directory: Path,
        owner_name: str,
        policy: Policy,
        proposal: JobProposal,
        job: Job,
        table: snapshots.NodeData,
        exposures: ExposureLog,
    ) -> None:
        database_path = work_directory / "checkpoints.db"
        if job.privacy and has_obsolete_format(database_path):
            raise PolicyViolationError(
                "This private run began under an earlier release, and starting again would exceed "
                "its epsilon. Submit the job again."
            )
        # A node that lost the database must not reply to the same call a second time.
        self._replied_marker = work_directory / "answered"
        self._checkpoints = CheckpointStore(database_path, must_exist=self._replied_marker.exists())
        dataset = job_resolution.create_owner_dataset(job, table)
        self._runtime = OwnerRuntime({owner_name: dataset}, self._checkpoints)
        self.owner, self.job, self.model_runner = (
            self._runtime.owners[owner_name],
            job,
            ModelRunner(job),
        )
        self.exposures = exposures
        self._work_directory, self._policy, self._proposal = work_directory, policy, proposal
        self._table, self._row_count = table, snapshots.count_observed_rows(table, job)
        records = self._checkpoints.get_by_prefix(_REPLY_PREFIX)
        self._retained_calls = {call_id for call_id in records if "reply" in records[call_id]}
        self._pending_reply: _PendingReply | None = None

    def prepare_reply(self, task: NodeTask, args: bytes) -> None:
        """Compute the reply to `task`. Its memory changes are rolled back unless it is sent."""
        if not self._checkpoints.get(_REPLY_PREFIX + task.call):
            self._compute_reply(task, args, _compute_call_digest(task, args))

    def commit_reply(self, task: NodeTask, args: bytes) -> tuple[Arrays, bytes]:
        """Store the reply to `task`. Return it, and the request digest that seeds its masks."""
        call_digest = _compute_call_digest(task, args)
        request_digest = compute_digest(
            PROTOCOL_VERSION, self._proposal.hash, call_digest, task.kind, task.owners
        )
        record = self._checkpoints.get(_REPLY_PREFIX + task.call)
        if record is None:
            reply = self._compute_reply(task, args, call_digest)
            record = {"question": request_digest, "reply": reply}
            changes = self._evict_stale_replies(task.call) | self._runtime.collect_memory_changes()
            self._pending_reply = None
            self._retained_calls.add(task.call)
            self._checkpoints.put({**changes, _REPLY_PREFIX + task.call: record})
        elif record["question"] != request_digest or "reply" not in record:
            raise PolicyViolationError(
                f"It has already answered {task.call}, and a second reply could reveal its "
                "contribution. If the hub was restored from a backup, submit the job again."
            )
        self._checkpoints.flush()
        self._replied_marker.touch()
        return record["reply"], bytes.fromhex(request_digest)

    def _compute_reply(self, task: NodeTask, args: bytes, call_digest: str) -> Arrays:
        step, name = self._authorize_step(task), self.owner.name
        if step.get_noise_owner_count:
            noise_owner_count = step.get_noise_owner_count(unpack_state(args))
            if noise_owner_count != len(task.owners):
                raise PolicyViolationError(
                    f"Noise is calibrated for {noise_owner_count} owners, but the sum has "
                    f"{len(task.owners)}."
                )
        if not self._pending_reply or self._pending_reply.call_digest != call_digest:
            self._pending_reply = None
            self._runtime.roll_back_memory()
            call = StepCall(task.call, step, unpack_state(args), (name,))
            self._pending_reply = _PendingReply(call_digest, self._execute_tracked_call(call))
        reply = self._pending_reply.arrays
        is_noised_sum = step.get_noise_owner_count is not None and task.kind != "each"
        if reply and self.job.privacy and not is_noised_sum:
            raise PolicyViolationError(
                f"It was asked for {step.discloses}, which a private job does not send."
            )
        try:
            validate_finite_replies(
                step, [name], {key: values[None] for key, values in reply.items()}
            )
            if task.kind != "each":
                validate_reply_range(step, name, reply, len(task.owners))
        except SkerryError as error:
            raise PolicyViolationError(str(error)) from None
        return reply

    def _execute_tracked_call(self, call: StepCall) -> Arrays:
        """Run `call`, unless it has crashed the process `MAX_START_ATTEMPTS` times."""
        attempts_path = self._work_directory / "starts"
        self.owner.cache |= {
            "rows": self._row_count,
            "table": self._table,
            "exposures": self.exposures,
        }
        try:
            if detect_crash_loop(attempts_path, call.id):
                raise PolicyViolationError(
                    f"It stopped {MAX_START_ATTEMPTS} times in one step. Is it short of memory?"
                )
            with self.model_runner.set_active():
                ((_, stacked_reply),) = self._runtime.execute_call(call)
        finally:
            attempts_path.unlink(missing_ok=True)
        return {key: values[0, ...] for key, values in stacked_reply.items()}

    def _authorize_step(self, task: NodeTask) -> Step:
        """Return the step of `task`, or raise PolicyViolationError if the job does not allow it."""
        try:
            step = get_step(task.step)
        except SkerryError as error:
            raise PolicyViolationError(f"{error} Do hub and node run the same version?") from None
        participants, approved_owners = set(task.owners), self._proposal.owners.keys()
        if (
            self.owner.name not in participants
            or not participants <= approved_owners
            or len(participants) < len(task.owners)
        ):
            raise PolicyViolationError("The call names a set of owners that it did not approve.")
        if task.kind == "each":
            if not job_resolution.needs_individual_replies(self.job):
                raise PolicyViolationError(
                    "It was asked for its individual reply, and approved only sums."
                )
        elif participants != approved_owners:
            if not (self.job.participation < 1 or (self.job.quorum and step.allows_partial_sum)):
                raise PolicyViolationError("It was asked for a sum that leaves out some owners.")
            self._policy.validate_owner_count(len(participants))
        needs_comparison = job_resolution.sends_exact_column_sums(self.job)
        if needs_comparison and not (step.structural or self.exposures.is_recorded):
            raise PolicyViolationError(
                "It was asked for values before the job was compared with earlier jobs. "
                "Upgrade the hub."
            )
        if step is not count_owner_rows and not self.job.privacy:
            self._policy.validate_row_share(self._row_count, task.rows)
        return step

    def _evict_stale_replies(self, call_id: str) -> State:
        """Return changes that drop the replies, but not the digests, outside `call_id`'s scopes.

        The hub checkpoints a scope when it leaves it, so it never repeats those calls.
        """
        scope = _get_call_scope(call_id)
        stale_calls = {
            other for other in self._retained_calls if not scope.startswith(_get_call_scope(other))
        }
        self._retained_calls -= stale_calls
        keys = [_REPLY_PREFIX + stale_call for stale_call in stale_calls]
        return {key: {"question": self._checkpoints.get(key)["question"]} for key in keys}


def _get_call_scope(call_id: str) -> str:
    return call_id.rpartition("#")[0] + "/"


def _compute_call_digest(task: NodeTask, args: bytes) -> str:
    return compute_digest(task.run, task.call, task.step, hashlib.sha256(args).hexdigest())
