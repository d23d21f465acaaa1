"""The state machine of each run. One run trains at a time, and all resume after a restart."""

import errno
import logging
import threading
import time
from contextlib import closing, suppress
from copy import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict, get_args

from skerry.config.language import validate_backbone_allowed
from skerry.config.settings import split_comma_separated
from skerry.errors import SkerryError, format_list, format_suggestion
from skerry.federation import CheckpointStore, ProgressEvent
from skerry.hub import differencing, reference
from skerry.hub.database import HUB_ACTOR, ConflictError, HubDatabase, RunLimitError
from skerry.hub.loss_curves import LossCurves
from skerry.hub.orm_models import EventRow, MemberRow, RunRow
from skerry.hub.resolution import resolve_job
from skerry.hub.run_results import (
    RunResultLostError,
    pack_run_result,
    read_run_result,
    write_run_result,
)
from skerry.hub.task_queue import RunInterruptedError, TaskQueue
from skerry.hub.transport import DeadlineExceededError, RemoteFederation
from skerry.models.custom.runner import ModelRunner
from skerry.pipeline import experiment, job_resolution
from skerry.protocol.jobs import parse_remote_job, serialize_job
from skerry.protocol.messages import (
    MAX_OWNERS,
    TERMINAL_STATUSES,
    DriftCheck,
    JobProposal,
    NodeTask,
    RunProgress,
    RunStatus,
)
from skerry.storage.checkpoints import CheckpointStorageError
from skerry.storage.serialization import JsonObject, pack_state
from skerry.storage.state_directory import MAX_START_ATTEMPTS, detect_crash_loop

log = logging.getLogger(__name__)

_ACTIVE_STATUSES = [status for status in get_args(RunStatus) if status not in TERMINAL_STATUSES]
_CLOSE_TIMEOUT_SECONDS = 30
"""How long nodes have to write their reports before a run counts as done anyway."""


class _LiveProgress(TypedDict, total=False):
    """The fields of `RunProgress` that are not stored."""

    reason: str
    stage: str
    round: int
    rounds: int


class _RowChanges(TypedDict, total=False):
    """The columns of a run that change together with its status."""

    reason: str
    closed: bool
    job: JsonObject


class Scheduler:
    def __init__(self, directory: Path, database: HubDatabase, task_queue: TaskQueue) -> None:
        self._directory, self._database, self._task_queue = directory, database, task_queue
        self._run_queue: list[str] = []
        self.loss_curves: dict[str, LossCurves] = {}
        self._live_progress: dict[str, _LiveProgress] = {}
        """By id, for each run that has a thread."""

    def start_open_runs(self) -> None:
        rows = sorted(
            self._database.list_runs(closed=False), key=lambda row: row.status != "running"
        )
        self._run_queue = [row.id for row in rows if row.status in ("running", "queued")]
        for row in rows:
            with suppress(OSError, CheckpointStorageError):
                self._pause_if_crash_looping(row)
            self._start_run_thread(row.id)

    def submit_run(self, run_id: str, author: MemberRow, settings: JsonObject) -> None:
        job = parse_remote_job(settings)
        job_resolution.validate_job(job)
        validate_backbone_allowed(job)
        if job.reference and not job.name:
            job = job.replace(name="reference")
        joined_owners = [
            member
            for member in self._database.list_members()
            if member.role == "owner" and member.standing == "joined"
        ]
        keys = {member.name: member.key or "" for member in joined_owners}
        names = split_comma_separated(job.nodes) or list(keys)
        for name in names:
            if name not in keys:
                raise ConflictError(
                    f"No owner {name!r} has joined this hub.{format_suggestion(name, keys)}"
                )
        owners = {name: keys[name] for name in sorted(names)}
        min_owner_count = job.quorum or 2
        if not min_owner_count <= len(owners) <= MAX_OWNERS:
            raise ConflictError(
                f"This job needs from {min_owner_count} to {MAX_OWNERS} owners, and has "
                f"{format_list(owners) or 'none'}. Invite owners and start their nodes first."
            )
        proposal = JobProposal(
            author=author.name, job=serialize_job(job, defaults=False), owners=owners
        )
        owner_ids = {member.name: member.id for member in joined_owners if member.name in owners}
        self._database.add_run(run_id, proposal, author_id=author.id, owner_ids=owner_ids)
        self._start_run_thread(run_id)

    def cancel_run(self, run_id: str, actor: str, reason: str = "") -> None:
        if self._database.transition_run(
            run_id, _ACTIVE_STATUSES, "cancelled", actor, reason=reason or f"{actor} cancelled it."
        ):
            self._task_queue.interrupt_run(run_id)

    def resume_run(self, run_id: str, actor: str) -> None:
        if self._database.transition_run(run_id, ["paused"], "queued", actor):
            self._task_queue.interrupt_run(run_id)

    def cancel_member_runs(self, member: str) -> None:
        """Cancel the open runs of which the revoked `member` is the author or an owner."""
        for row in self._database.list_runs(closed=False):
            if member == row.author or member in row.owners:
                self.cancel_run(row.id, HUB_ACTOR, f"{member} was revoked.")
        self._task_queue.remove_owner(member)

    def get_progress(self, row: RunRow) -> RunProgress:
        waiting_for, waited_seconds = self._task_queue.get_pending_owners(row.id)
        return RunProgress(
            id=row.id,
            author=row.author,
            submitted=datetime.fromtimestamp(row.submitted, UTC),
            owners=list(row.owners),
            job=row.job,
            status=row.status,
            waiting_for=[] if row.status in TERMINAL_STATUSES else waiting_for,
            waited=waited_seconds,
            **_LiveProgress(reason=row.reason) | self._live_progress.get(row.id, {}),
        )

    def list_drift_checks(self, member: MemberRow) -> list[DriftCheck]:
        return reference.list_drift_checks(self._database, self._directory / "runs", member)

    def get_result_path(self, run_id: str) -> Path:
        return self._directory / "runs" / run_id / "outcome.safetensors"

    def _get_checkpoint_path(self, run_id: str) -> Path:
        return self.get_result_path(run_id).with_name("checkpoints.db")

    def _pause_if_crash_looping(self, row: RunRow) -> None:
        """Pause a run that repeatedly crashes the hub, so that it cannot block the queue."""
        if row.status == "running":
            checkpoint_path = self._get_checkpoint_path(row.id)
            position = (
                str(checkpoint_path.stat().st_mtime_ns) if checkpoint_path.exists() else "start"
            )
            if detect_crash_loop(checkpoint_path.with_name("starts"), position):
                reason = (
                    f"The hub stopped {MAX_START_ATTEMPTS} times in one round. "
                    "Is it short of memory?"
                )
                self._database.transition_run(row.id, ["running"], "paused", reason=reason)
                checkpoint_path.with_name("starts").unlink()

    def _start_run_thread(self, run_id: str) -> None:
        progress: _LiveProgress = {}
        if self._live_progress.setdefault(run_id, progress) is progress:
            threading.Thread(target=self._process_run, args=[run_id], daemon=True).start()

    def _process_run(self, run_id: str) -> None:
        while not self._task_queue.closed:
            try:
                row = self._database.find_run(run_id)
                self._update_queue(run_id, row)
                if row is None or row.closed:
                    break
                self._advance_run(row)
            except RunInterruptedError:
                pass
            except (CheckpointStorageError, OSError) as error:
                log.warning("Run %s will try again: %s", run_id, error)
                self._live_progress[run_id]["reason"] = _describe_storage_error(error)
                with suppress(RunInterruptedError):
                    self._task_queue.wait_until(run_id, lambda: False, 1)
            else:
                self._live_progress[run_id].pop("reason", None)
        del self._live_progress[run_id]

    def _update_queue(self, run_id: str, row: RunRow | None) -> None:
        with self._task_queue.lock_and_notify():
            if not row or row.status not in ("queued", "running"):
                self._run_queue = [other_id for other_id in self._run_queue if other_id != run_id]
            elif run_id not in self._run_queue:
                self._run_queue.append(run_id)

    def _advance_run(self, row: RunRow) -> None:
        """Execute the phase for the run's status, and store the next status."""
        if row.status in TERMINAL_STATUSES:
            self._repeat_reference_run(row)
            try:
                self._close_run(row, row.status == "done")
            except RunResultLostError as error:
                log.warning("Closing run %s without its outcome. %s", row.id, error)
                self._close_run(row, False)
            self._database.mark_run_closed(row.id)
            return
        # `cancel_member_runs` misses a run that is added during a revocation, and a crash skips it.
        if revoked := self._database.find_revoked_members(row):
            self._database.transition_run(
                row.id, _ACTIVE_STATUSES, "cancelled", reason=f"{revoked[0]} was revoked."
            )
            return
        status: RunStatus
        try:
            self._check_directory(row)
            status, changes = self._execute_phase(row)
            if status == "running" and not self._has_started(row.id):
                self.get_result_path(row.id).parent.mkdir(parents=True, exist_ok=True)
        except CheckpointStorageError, OSError:
            raise
        except DeadlineExceededError as error:
            status, changes = "paused", {"reason": str(error)}
        except SkerryError as error:
            status, changes = "failed", {"reason": str(error)}
        except Exception as error:
            log.exception("Run %s failed", row.id)
            reason = f"An unexpected {type(error).__name__} occurred. See the hub's log."
            status, changes = "failed", {"reason": reason}
        if self._database.transition_run(row.id, [row.status], status, **changes):
            log.info("Run %s is %s. %s", row.id, status, changes.get("reason", ""))

    def _has_started(self, run_id: str) -> bool:
        return bool(self._database.list_rows(EventRow, action="running", subject=run_id))

    def _check_directory(self, row: RunRow) -> None:
        """Raise SkerryError if the run lost its checkpoints: nodes reply to each call once."""
        if row.status == "running" and not self.get_result_path(row.id).parent.is_dir():
            raise SkerryError(
                f"The directory runs/{row.id}, with this run's checkpoints, is missing on the hub. "
                "Submit the job again."
            )

    def _execute_phase(self, row: RunRow) -> tuple[RunStatus, _RowChanges]:
        if row.status == "running":
            if risks := self._train_model(row):
                return "approving", {"reason": " ".join(risks)}
            # A reference job stays open until its next run has been added.
            is_closed = self._close_run(row, True, _CLOSE_TIMEOUT_SECONDS)
            return "done", {"closed": is_closed and not row.job.get("reference")}
        if row.status in ("queued", "paused"):
            self._task_queue.wait_until(row.id, lambda: self._run_queue[:1] == [row.id])
            return "running", {}
        if (delay := row.submitted - time.time()) > 0 and row.job.get("reference"):
            self._live_progress[row.id]["reason"] = "Waiting for its scheduled start time."
            self._task_queue.wait_until(row.id, lambda: False, delay)
            del self._live_progress[row.id]["reason"]
        task = NodeTask(run=row.id, kind="describe" if row.status == "checking" else "approve")
        # A run that has a reason here was sent back by the differencing check.
        proposal = row.proposal.model_dump() | ({"risks": row.reason} if row.reason else {})
        with self._task_queue.post_task(task, row.owners, pack_state(proposal)) as pending:
            self._task_queue.wait_for_replies(pending)
        if row.status == "checking":
            descriptions = {owner: reply["description"] for owner, reply in pending.replies.items()}
            job = resolve_job(parse_remote_job(row.job), descriptions)
            return "approving", {"job": serialize_job(job, defaults=True)}
        for owner in row.owners:
            self._database.record_event(owner, "approved", f"{row.id} {row.proposal.hash}")
        return "queued", {}

    def _train_model(self, row: RunRow) -> list[str]:
        """Train and save the result, or return the risks that owners must accept first."""

        def record_progress(event: ProgressEvent) -> None:
            self._live_progress[row.id] = {
                "stage": event.phase or self._live_progress[row.id].get("stage", ""),
                "round": event.completed_rounds,
                "rounds": event.max_rounds,
            }
            loss_curves.record_event(event)

        result_path = self.get_result_path(row.id)
        if result_path.exists():
            return []
        job = parse_remote_job(row.job)
        checkpoints = CheckpointStore(self._get_checkpoint_path(row.id), durable=True)
        self.loss_curves = {row.id: (loss_curves := LossCurves())}
        federation = RemoteFederation(
            self._task_queue, row.id, job, list(row.owners), checkpoints, record_progress
        )
        if not job.privacy:
            federation.count_rows()
        needs_comparison = job_resolution.sends_exact_column_sums(job)
        if needs_comparison and not differencing.has_committed_split(federation):
            histories = federation.fetch_histories()
            if risks := differencing.commit_split_if_safe(job, federation, histories):
                return risks
        if job.reference:
            reference.run_drift_check(federation, result_path.with_name(reference.FINDINGS_FILE))
        with closing(ModelRunner(job)) as runner, runner.set_active():
            result = experiment.run_experiment(job, federation)
        run_result = replace(result.run_result, absences=federation.count_absences())
        seconds = time.time() - row.submitted
        write_run_result(result_path, replace(result, run_result=run_result, seconds=seconds))
        self.loss_curves = {}
        return []

    def _repeat_reference_run(self, row: RunRow) -> None:
        try:
            if run_id := reference.schedule_next_run(self._database, row):
                self._start_run_thread(run_id)
        except RunLimitError as error:
            log.warning("The reference job of run %s is not repeated: %s", row.id, error)

    def _close_run(self, row: RunRow, has_result: bool, timeout: float | None = None) -> bool:
        """Send nodes the close task with any result. Return whether all replied in `timeout`."""
        CheckpointStore.delete_files(self._get_checkpoint_path(row.id))
        args = pack_state({})
        if has_result:
            job = parse_remote_job(row.job)
            args = pack_run_result(read_run_result(self.get_result_path(row.id), job))
        owners = row.owners.keys() - self._database.find_revoked_members(row)
        with self._task_queue.post_task(
            NodeTask(run=row.id, kind="close"), owners, args
        ) as pending:
            # An owner that was revoked just before the task was posted will never reply.
            for name in self._database.find_revoked_members(row):
                self._task_queue.complete_task(pending, name)
            return self._task_queue.wait_until(row.id, lambda: not pending.waiting, timeout)


def _describe_storage_error(error: CheckpointStorageError | OSError) -> str:
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"The hub cannot use the run's files: {error.strerror}. Its log names the file."
    return "The hub cannot save. Is its disk full?"
