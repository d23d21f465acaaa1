"""Restricting a job to the columns that at least `min_owners` owners have.

A sum over a column that one owner has is that owner's own statistic, and even its name is that
owner's information. Such columns leave the job before any other party sees it.
"""

from collections import Counter
from collections.abc import Mapping

from skerry.config import Job
from skerry.config.disclosure import ALL_OTHER_COLUMNS
from skerry.data.table import TableSchema
from skerry.errors import SkerryError, format_list
from skerry.tasks import create_task


def find_shared_columns(job: Job, schemas: Mapping[str, TableSchema]) -> set[str]:
    """Return the columns for which enough owners have at least one value."""
    owner_counts = Counter(
        column
        for schema in schemas.values()
        for column in schema.column_types.keys() - schema.empty_columns
    )
    threshold = job.get_owner_threshold(len(schemas))
    return {column for column, count in owner_counts.items() if count >= threshold}


def exclude_unshared_targets(job: Job, shared_columns: set[str]) -> Job:
    """Move unshared targets to `excluded_targets`, unless that would leave no target."""
    excluded = [target for target in job.target if target not in shared_columns]
    if len(excluded) in (0, len(job.target)):
        return job
    return job.replace(
        target=[target for target in job.target if target in shared_columns],
        excluded_targets=[*job.excluded_targets, *excluded],
    )


def exclude_unshared_inputs(requested: Job, resolved: Job, shared_columns: set[str]) -> Job:
    """Move unshared inputs to `personal_inputs`, naming only those that `requested` names."""
    inputs = [name for name in resolved.inputs or () if name not in resolved.excluded_targets]
    shared = [name for name in inputs if name in shared_columns]
    if len(shared) == len(resolved.inputs or ()):
        return resolved
    personal = [name for name in inputs if name not in shared_columns]
    if not shared and not create_task(resolved).capabilities.is_timed and not resolved.event:
        raise SkerryError(
            f"No input for {format_list(resolved.target)} has values at enough owners to share. "
            "Match the owners' column names with --rename, or lower --min-owners."
        )
    if personal and requested.inputs is None:
        personal = [ALL_OTHER_COLUMNS]
    return resolved.replace(
        inputs=shared,
        personal_inputs=list(dict.fromkeys([*resolved.personal_inputs, *personal])),
        **{
            setting: [
                name
                for name in getattr(resolved, setting)
                if name in (*shared, *resolved.target) or name in getattr(requested, setting)
            ]
            for setting in ("categories", "directions")
        },
    )


def describe_unshared_columns(job: Job, owner_count: int) -> list[str]:
    """Return notes for the report on the columns that the shared model does not use."""
    reason = f"fewer than {job.get_owner_threshold(owner_count)} owners have values (--min-owners)"
    notes = []
    if job.excluded_targets:
        notes.append(f"Left out the target {format_list(job.excluded_targets)}: {reason}.")
    if job.personal_inputs:
        named = ALL_OTHER_COLUMNS not in job.personal_inputs
        columns = format_list(job.personal_inputs) if named else "some columns"
        notes.append(f"The shared model does not use {columns}: {reason}.")
    return notes
