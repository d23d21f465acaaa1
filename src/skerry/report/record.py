"""The report's last sections: each owner's traffic, the notes, and the job's settings."""

from collections import Counter

from skerry.config import Job
from skerry.errors import format_list
from skerry.report.view import MAX_LISTED_OWNERS, ReportView

_MAX_NOTE_COUNT = 300
_HIDDEN_SETTINGS = {"out", "data", "code", "domain", "conventions", "has_default_inputs"}


def build_context(view: ReportView) -> dict[str, object]:
    owners = list(view.owner_results) or view.owners
    bytes_by_disclosure, bytes_by_owner = Counter[str](), dict.fromkeys(owners, 0)
    for disclosure, byte_counts in view.run_result.traffic.bytes_up.items():
        for owner in owners:
            if byte_count := byte_counts.get(owner):
                bytes_by_disclosure[disclosure] += byte_count
                bytes_by_owner[owner] += byte_count
    absences = view.run_result.absences or {}
    listed_owners = sorted(owners, key=lambda owner: -absences.get(owner, 0))[:MAX_LISTED_OWNERS]
    notes = [*view.findings.notes, *_collect_owner_notes(view)]
    return {
        "mean_bytes_by_disclosure": [
            (disclosure, total / len(owners))
            for disclosure, total in bytes_by_disclosure.most_common()
        ],
        "senders": [
            (owner, bytes_by_owner[owner], absences.get(owner, 0)) for owner in listed_owners
        ],
        "min_bytes": min(bytes_by_owner.values()),
        "max_bytes": max(bytes_by_owner.values()),
        "summary": view.findings.summary,
        "notes": notes[:_MAX_NOTE_COUNT],
        "note_count": len(notes),
        "non_default_settings": _format_non_default_settings(view.job),
        "cautions": [
            f"A quorum went on without {format_list(absences, 6)} at times, so the model has "
            "learned less from them."
        ]
        * bool(absences),
    }


def _collect_owner_notes(view: ReportView) -> list[str]:
    """Return each distinct note, prefixed with the owners that it applies to."""
    owners_by_note: dict[str, list[str]] = {}
    for owner, result in view.owner_results.items():
        for note in result.report_data.notes:
            owners_by_note.setdefault(note, []).append(owner)
    return [f"{format_list(owners)}: {note}" for note, owners in owners_by_note.items()]


def _format_non_default_settings(job: Job) -> dict[str, str]:
    settings = {"model": job.model} | job.model_dump(
        mode="json", exclude_defaults=True, exclude=_HIDDEN_SETTINGS
    )
    return {
        name: format_list(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in settings.items()
        if value != []
    }
