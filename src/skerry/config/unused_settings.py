"""Rejection of settings that a task would otherwise silently ignore."""

from collections.abc import Iterable

from skerry.config import Job
from skerry.errors import SkerryError, format_list


def reject_unused_settings(job: Job, settings: Iterable[str], reason: str) -> None:
    changed_names = [
        name for name in settings if getattr(job, name) != Job.model_fields[name].default
    ]
    if changed_names:
        flags = format_list("--" + name.replace("_", "-") for name in changed_names)
        raise SkerryError(f"Leave out {flags}: {reason}.")
