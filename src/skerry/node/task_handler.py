"""A node's handler for each type of task. It makes no network requests itself."""

import logging
import shutil
from collections.abc import Callable, Iterable
from copy import replace
from itertools import chain
from pathlib import Path

from skerry.client.profile import Profile
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.federation import get_step
from skerry.federation.secure_aggregation import (
    PairwiseMasker,
    compute_masked_size,
    derive_public_key,
    get_reply_layout,
)
from skerry.models.custom.runner import prepare_runtime
from skerry.node import approvals, audit_log, snapshots
from skerry.node.approvals import ApprovalRequest
from skerry.node.exposure_log import ExposureLog
from skerry.node.policy import Policy, PolicyViolationError
from skerry.node.reply_log import ReplyLog
from skerry.pipeline import job_resolution, owner_evaluation
from skerry.pipeline.experiment import ExperimentResult
from skerry.protocol.jobs import NodeDescription, parse_remote_job
from skerry.protocol.messages import JobProposal, MaskedReplyHeader, NodeTask
from skerry.sandbox import images
from skerry.storage.checkpoints import CheckpointStorageError
from skerry.storage.serialization import JsonObject, pack_state, unpack_state, write_file_atomically

log = logging.getLogger(__name__)

ReplyBody = bytes | Iterable[bytes]


class TaskHandler:
    def __init__(
        self,
        directory: Path,
        profile: Profile,
        policy: Policy,
        download_image: Callable[[str], None],
    ) -> None:
        """`download_image` fetches a container image from the hub by its digest."""
        self._directory, self._profile, self._policy = directory, profile, policy
        self._owner_name, self._download_image = profile.name, download_image
        self._loaded_runs: dict[str, tuple[ReplyLog, PairwiseMasker]] = {}
        """By run id. It has at most one entry, as a hub trains one run at a time."""

    def handle_task(self, task: NodeTask, args: bytes) -> ReplyBody | None:
        """Return the reply's body, or None while the owner's approval is pending."""
        if task.kind == "close":
            return self._handle_close_task(task.run, args)
        if approvals.is_run_closed(self._get_run_directory(task.run)):
            raise PolicyViolationError(f"It has already finished with a run {task.run}.")
        if task.kind == "describe":
            return self._handle_describe_task(task.run, args)
        if task.kind == "approve":
            return self._handle_approve_task(task.run, args)
        reply_log, masker = self._load_run(task.run)
        if task.kind == "history":
            return self._handle_history_task(task.run, reply_log.exposures)
        if task.kind == "ready":
            reply_log.prepare_reply(task, args)
            return pack_state({})
        reply, request_digest = reply_log.commit_reply(task, args)
        layout, is_masked = get_reply_layout(reply), task.kind == "sum"
        details = {
            "call": task.call,
            "masked": is_masked,
            "among": len(task.owners),
            "arrays": layout,
        }
        if is_masked:
            details["bytes"] = compute_masked_size(layout)
        disclosure = get_step(task.step).discloses
        audit_log.append_audit_record(self._directory, task.run, disclosure, **details)
        if not is_masked:
            return pack_state(reply)
        return chain(
            [MaskedReplyHeader(layout=layout).to_framed_bytes()],
            masker.mask_reply(reply, task.owners, request_digest),
        )

    def _handle_describe_task(self, run_id: str, args: bytes) -> ReplyBody | None:
        request = ApprovalRequest.find_by_run(self._directory, run_id)
        if request and not self._resolve_approval(request):
            return None
        proposal = request.terms if request else JobProposal(**unpack_state(args))
        self._policy.validate_owner_count(len(proposal.owners))
        job = self._parse_job(proposal.job)
        table, _ = snapshots.read_node_data(self._policy, self._owner_name, job)
        if not request and (names := snapshots.list_derived_column_names(self._policy, job, table)):
            self._submit_request(approvals.create_column_approval_request(run_id, proposal, names))
            return None
        schema = table.get_schema()
        if job.privacy:
            schema = replace(schema, missing_codes=(), running_totals=())
        description = NodeDescription(schema=schema, min_owners=self._policy.min_owners)
        audit_log.append_audit_record(
            self._directory, run_id, "the names and kinds of columns", content=description
        )
        return pack_state({"description": description})

    def _handle_approve_task(self, run_id: str, args: bytes) -> ReplyBody | None:
        request, fields = ApprovalRequest.find_by_run(self._directory, run_id), unpack_state(args)
        risks = fields.pop("risks", "")
        if not request or request.task != "approve":
            request = self._submit_request(self._review_proposal(run_id, JobProposal(**fields)))
        if risks and request.differencing_disclosed is False:
            request = self._submit_request(request.reopen_with_risks(risks))
        if not self._resolve_approval(request):
            return None
        snapshot_path = self._get_snapshot_path(run_id)
        if not snapshot_path.exists():
            snapshot_path.parent.mkdir(exist_ok=True)
            job = parse_remote_job(request.terms.job)
            if job.has_custom_code:
                prepare_runtime(job)
            snapshots.save_snapshot(
                *snapshots.read_with_job_column_names(self._policy, self._owner_name, job),
                snapshot_path,
            )
        audit_log.append_audit_record(
            self._directory, run_id, "approval", hash=request.terms.hash, privacy=request.privacy
        )
        log.info("Run %s is approved.", run_id)
        return pack_state({"hash": request.terms.hash})

    def _handle_history_task(self, run_id: str, exposures: ExposureLog) -> ReplyBody:
        request = ApprovalRequest.find_by_run(self._directory, run_id)
        is_accepted = bool(request and request.differencing_disclosed is not False)
        history = exposures.build_history(is_accepted)
        audit_log.append_audit_record(
            self._directory, run_id, "the ids of earlier runs", count=len(history.runs)
        )
        return pack_state(history.model_dump(mode="json"))

    def _review_proposal(self, run_id: str, proposal: JobProposal) -> ApprovalRequest:
        job = self._parse_job(proposal.job)
        self._policy.validate_job(job, len(proposal.owners))
        if job.min_owners < self._policy.min_owners:
            raise PolicyViolationError(
                f"Its policy sets min_owners to {self._policy.min_owners}, and the job to "
                f"{job.min_owners}. Submit the job again."
            )
        if proposal.owners.get(self._owner_name) != derive_public_key(self._profile.key):
            raise PolicyViolationError(
                "The hub lists another key for it. Revoke it and invite it again."
            )
        table, _ = snapshots.read_with_job_column_names(self._policy, self._owner_name, job)
        if job.image_digest and not images.get_archive_path(job.image_digest).exists():
            self._download_image(job.image_digest)
        return approvals.create_job_approval_request(self._directory, run_id, proposal, job, table)

    def _submit_request(self, request: ApprovalRequest) -> ApprovalRequest:
        request.save(self._directory)
        if not self._is_auto_approved(request):
            log.info("Run %s waits for you: skerry approve %s", request.run, self._directory)
        return request

    def _is_auto_approved(self, request: ApprovalRequest) -> bool:
        if self._policy.reference and approvals.is_approved_reference_job(
            self._directory, request.terms
        ):
            return True
        is_covered = not request.concerns and approvals.has_approved_owner_set(
            self._directory, request.terms
        )
        return is_covered and self._policy.accept == "builtin"

    def _resolve_approval(self, request: ApprovalRequest) -> bool:
        if request.approved is False:
            raise PolicyViolationError("Its owner declined the job.")
        if request.approved is None and self._is_auto_approved(request):
            request.record_decision(self._directory, True)
            return True
        return bool(request.approved)

    def _parse_job(self, settings: JsonObject) -> Job:
        try:
            job_resolution.validate_job(job := parse_remote_job(settings))
        except SkerryError as error:
            raise PolicyViolationError(str(error)) from None
        return job

    def _load_run(self, run_id: str) -> tuple[ReplyLog, PairwiseMasker]:
        if run_id not in self._loaded_runs:
            for other_id in list(self._loaded_runs):
                self._unload_run(other_id)
            request = ApprovalRequest.find_by_run(self._directory, run_id)
            snapshot_path = self._get_snapshot_path(run_id)
            if not request or not snapshot_path.exists():
                raise PolicyViolationError("It has not approved this run.")
            proposal, job = request.terms, parse_remote_job(request.terms.job)
            self._policy.validate_job(job, len(proposal.owners))
            table, _ = snapshots.load_snapshot(snapshot_path)
            exposures = ExposureLog(self._directory, run_id, proposal, job)
            reply_log = ReplyLog(
                self._get_work_directory(run_id),
                self._owner_name,
                self._policy,
                proposal,
                job,
                table,
                exposures,
            )
            self._loaded_runs[run_id] = (
                reply_log,
                PairwiseMasker(self._owner_name, self._profile.key, proposal.owners),
            )
        return self._loaded_runs[run_id]

    def _handle_close_task(self, run_id: str, args: bytes) -> ReplyBody:
        run_directory = self._get_run_directory(run_id)
        if run_directory.exists() and not approvals.is_run_closed(run_directory):
            if experiment := unpack_state(args).get("experiment"):
                self._save_run_result(run_id, experiment)
            # The marker is permanent, as a second run with this id would reuse the same masks.
            write_file_atomically(run_directory / "closed", b"")
        self._unload_run(run_id)
        shutil.rmtree(self._get_work_directory(run_id), ignore_errors=True)
        return pack_state({})

    def _unload_run(self, run_id: str) -> None:
        if run_id in self._loaded_runs:
            self._loaded_runs.pop(run_id)[0].model_runner.close()

    def _save_run_result(self, run_id: str, experiment: ExperimentResult) -> None:
        """Write this owner's own report and model."""
        from skerry.pipeline.run import Run

        reply_log, run_directory = self._load_run(run_id)[0], self._get_run_directory(run_id)
        outputs = {self._owner_name: owner_evaluation.get_owner_output(reply_log.owner)}
        _, notes = snapshots.load_snapshot(self._get_snapshot_path(run_id))
        result = Run.from_results(reply_log.job, experiment, outputs, notes)
        try:
            result.save(run_directory, overwrite=True)
        except SkerryError as error:
            raise CheckpointStorageError(str(error)) from None
        log.info("Run %s is done. Your report: %s", run_id, run_directory / "report.html")

    def _get_run_directory(self, run_id: str) -> Path:
        return self._directory / "runs" / run_id

    def _get_work_directory(self, run_id: str) -> Path:
        return self._get_run_directory(run_id) / "work"

    def _get_snapshot_path(self, run_id: str) -> Path:
        return self._get_work_directory(run_id) / "table.safetensors"
