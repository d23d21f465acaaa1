"""Resolving a submitted job against the nodes' schemas, without showing them to its author."""

from collections.abc import Mapping

from skerry.config import Job
from skerry.errors import SkerryError, UnknownColumnError, format_list
from skerry.pipeline import job_resolution
from skerry.pipeline.schemas import normalize_column_names
from skerry.pipeline.shared_columns import find_shared_columns
from skerry.protocol.jobs import NodeDescription


def resolve_job(job: Job, descriptions: Mapping[str, NodeDescription]) -> Job:
    """Return the job that owners are asked to approve, under the strictest node's `min_owners`."""
    schemas = {owner: description.schema for owner, description in descriptions.items()}
    limits = [description.min_owners for description in descriptions.values()]
    if "min_owners" in job.model_fields_set:
        limits.append(job.min_owners)
    try:
        job = job_resolution.resolve_job(job.replace(min_owners=max(limits)), schemas)
    except UnknownColumnError as error:
        raise SkerryError(f"{error.summary} Check the spelling with the owners.") from None
    if not job_resolution.sends_exact_column_sums(job):
        return job
    if not find_shared_columns(job, normalize_column_names(schemas)).issuperset(job.target):
        raise SkerryError(
            f"Fewer than {job.get_owner_threshold(len(schemas))} owners have values for "
            f"{format_list(job.target)}, so a model of it would be those owners' own. Choose "
            "another target, or add owners that have it."
        )
    return job
