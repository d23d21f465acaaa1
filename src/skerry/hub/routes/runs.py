"""Submitting, following and ending runs."""

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from skerry.hub.auth import HubContext, HubDependency, InternalMember
from skerry.hub.author_view import redact_job, redact_run_result
from skerry.hub.database import ConflictError
from skerry.hub.orm_models import MemberRow, RunRow
from skerry.hub.run_results import pack_run_result, read_run_result
from skerry.protocol.jobs import parse_remote_job
from skerry.protocol.messages import JobSubmission, RunId, RunProgress

router = APIRouter(prefix="/runs", tags=["runs"])


@router.get("")
def list_runs(member: InternalMember, hub: HubDependency) -> list[RunProgress]:
    """List the newest 1,000 runs of which the member is the author or an owner, or admin."""
    rows = [row for row in reversed(hub.database.list_runs()) if row.is_visible_to(member)]
    return [_get_progress(member, hub, row) for row in rows[:1000]]


@router.put("/{run}")
def submit_run(
    member: InternalMember, hub: HubDependency, run: RunId, submission: JobSubmission
) -> RunProgress:
    """Submit a job. The caller generates the run id, so the request is idempotent."""
    hub.scheduler.submit_run(run, member, submission.job)
    return get_run(member, hub, run)


@router.get("/{run}")
def get_run(member: InternalMember, hub: HubDependency, run: RunId) -> RunProgress:
    return _get_progress(member, hub, get_visible_run(member, hub, run))


@router.post("/{run}/cancel", status_code=204)
def cancel_run(member: InternalMember, hub: HubDependency, run: RunId) -> None:
    hub.scheduler.cancel_run(get_visible_run(member, hub, run).id, member.name)
    if (status := get_visible_run(member, hub, run).status) != "cancelled":
        raise ConflictError(f"Run {run} has already ended: it is {status}.")


@router.post("/{run}/resume", status_code=204)
def resume_run(member: InternalMember, hub: HubDependency, run: RunId) -> None:
    """Put a paused run back in the queue."""
    if (status := get_visible_run(member, hub, run).status) in ("failed", "cancelled"):
        raise ConflictError(f"Run {run} is {status}, so it cannot resume. Submit the job again.")
    hub.scheduler.resume_run(run, member.name)


@router.get("/{run}/outcome", response_class=FileResponse)
def download_run_result(member: InternalMember, hub: HubDependency, run: RunId) -> Response:
    """Return the mean scores as packed state, with the shared model if the member may have it."""
    if (row := get_visible_run(member, hub, run)).status != "done":
        raise ConflictError(f"Run {run} is {row.status}, so it has no outcome.")
    experiment = read_run_result(hub.scheduler.get_result_path(run), parse_remote_job(row.job))
    # The owners' nodes have the model already, and the admin has the hub's disk.
    if member.role == "admin" or row.has_owner(member) or row.job.get("download"):
        hub.database.record_event(member.name, "downloaded", run)
    else:
        experiment = redact_run_result(experiment)
    return Response(pack_run_result(experiment), media_type="application/octet-stream")


def _get_progress(member: MemberRow, hub: HubContext, row: RunRow) -> RunProgress:
    """Return the progress. Until the run is done, only owners and the admin see its columns."""
    progress = hub.scheduler.get_progress(row)
    if member.role == "admin" or row.has_owner(member) or row.status == "done":
        return progress
    return progress.model_copy(update={"job": redact_job(progress.job)})


def get_visible_run(member: MemberRow, hub: HubContext, run: str) -> RunRow:
    row = hub.database.find_run(run)
    if row is None or not row.is_visible_to(member):
        raise HTTPException(404, f"You have no run {run} on this hub.")
    return row
