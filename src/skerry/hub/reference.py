"""Reference jobs: scheduling each repeat, and storing its drift findings."""

import json
from datetime import UTC, datetime
from pathlib import Path

from skerry.config.problem import parse_duration
from skerry.federation import Federation
from skerry.hub.database import HubDatabase
from skerry.hub.orm_models import MemberRow, RunRow
from skerry.pipeline import drift
from skerry.protocol.jobs import is_same_reference_job
from skerry.protocol.messages import DriftCheck, compute_digest
from skerry.storage.serialization import write_file_atomically

FINDINGS_FILE, _FORMAT_VERSION = "reference.json", 1
_MAX_HISTORY_LENGTH = 1000


def run_drift_check(federation: Federation, path: Path) -> None:
    """Write each owner's drift status to `path`. Call it before training, which drift may fail."""
    with federation.enter_phase("reference"):
        findings = federation.run_once("reference", lambda: drift.detect_drift(federation))
    write_file_atomically(
        path, json.dumps({"format": _FORMAT_VERSION, "findings": findings}).encode()
    )


def schedule_next_run(database: HubDatabase, row: RunRow) -> str | None:
    """Add the next repeat and return its id, unless `row` was cancelled or none ever succeeded."""
    if not row.job.get("reference") or row.status == "cancelled":
        return None
    finished = database.list_runs(author_id=row.author_id, status="done")
    if not any(is_same_reference_job(other.proposal, row.proposal) for other in finished):
        return None
    run_id, interval = compute_digest("after", row.id)[:12], parse_duration(row.job["reference"])[1]
    missed_count = (datetime.now(UTC).timestamp() - row.submitted) // interval
    due = row.submitted + interval * (max(missed_count, 0) + 1)
    database.add_run(run_id, row.proposal, due, author_id=row.author_id, owner_ids=row.owner_ids)
    return run_id


def list_drift_checks(
    database: HubDatabase, runs_directory: Path, member: MemberRow
) -> list[DriftCheck]:
    """Return the checks that are visible to `member`, newest first."""
    rows = [
        row
        for row in reversed(database.list_runs())
        if row.job.get("reference") and row.is_visible_to(member)
    ]
    return [
        _load_drift_check(row, runs_directory / row.id / FINDINGS_FILE)
        for row in rows[:_MAX_HISTORY_LENGTH]
    ]


def _load_drift_check(row: RunRow, path: Path) -> DriftCheck:
    check = DriftCheck(
        run=row.id,
        time=datetime.fromtimestamp(row.submitted, UTC),
        target=row.job["target"],
        status=row.status,
        reason=row.reason,
        findings={},
    )
    if row.status != "done" and not path.exists():
        return check
    try:
        return DriftCheck(
            **check.model_dump() | {"findings": json.loads(path.read_bytes())["findings"]}
        )
    except OSError, ValueError, LookupError, TypeError:
        reason = (
            f"runs/{row.id}/{FINDINGS_FILE} is missing or damaged on the hub. "
            "Restore it from a backup."
        )
        return check.model_copy(update={"reason": f"{row.reason} {reason}".strip()})
