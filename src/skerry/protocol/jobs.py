"""Serializing and validating jobs between a client, a hub and its nodes."""

from pathlib import Path

from pydantic import ValidationError

from skerry.config import Job
from skerry.config.fingerprint import LOCAL_PATH_SETTINGS, compute_job_fingerprint
from skerry.config.simulation import SimulationSettings
from skerry.data.table import TableSchema
from skerry.errors import SkerryError
from skerry.federation import OwnerContext, step
from skerry.protocol.messages import JobProposal
from skerry.storage.records import Record
from skerry.storage.serialization import JsonObject

_SIMULATION_SETTINGS = {"contribution", *SimulationSettings.model_fields}


class NodeDescription(Record, id="protocol.node_description"):
    """A node's reply to a `describe` task."""

    schema: TableSchema
    min_owners: int
    """From the node's policy."""


def parse_remote_job(settings: JsonObject) -> Job:
    """Validate another party's `settings`, which must not refer to any local path."""
    try:
        job = Job.model_validate(settings)
        job.model_dump_json()
    except ValidationError as error:
        raise SkerryError(Job.format_validation_error(error)) from None
    except ValueError, TypeError, OverflowError:
        raise SkerryError("The job's settings are not plain text and numbers.") from None
    for name, value in job:
        values = value if isinstance(value, tuple) else [value]
        if any(isinstance(item, Path) for item in values):
            raise SkerryError(f"A job on a hub cannot name a path, as {name} does. Leave it out.")
        if name in _SIMULATION_SETTINGS and value != Job.model_fields[name].default:
            raise SkerryError(
                f"{name} is for simulation, and a hub cannot honour it. Leave it out."
            )
    if job.quorum and job.privacy:
        raise SkerryError("A private job's noise needs every owner's part. Leave out quorum.")
    if job.reference and (job.model != "linear" or not job.horizon or job.quorum):
        raise SkerryError('A reference job is a forecast with model = "linear" and no quorum.')
    if job.has_custom_code and not (job.image_digest or job.model.partition(":")[0] in job.code):
        raise SkerryError(f"The job does not hold the code of {job.model}. Use `skerry submit`.")
    return job.replace(sandbox=True) if job.has_custom_code else job


def serialize_job(job: Job, *, defaults: bool) -> JsonObject:
    """Return the settings without local paths. Unset ones are included only with `defaults`."""
    return job.model_dump(mode="json", exclude_unset=not defaults, exclude={*LOCAL_PATH_SETTINGS})


def is_same_reference_job(first: JobProposal, second: JobProposal) -> bool:
    """Return whether both are reference jobs with the same author, owners and parsed settings.

    A stored proposal lacks the settings that were added after it, so the dicts may differ.
    """
    if not (first.job.get("reference") and second.job.get("reference")):
        return False
    if first.model_dump(exclude={"job"}) != second.model_dump(exclude={"job"}):
        return False
    # The conventions describe the owners' files, and are no choice of the author's.
    fingerprints = {
        compute_job_fingerprint(Job.of(**item.job), ["conventions"]) for item in (first, second)
    }
    return len(fingerprints) == 1


@step(id="protocol.count_owner_rows", discloses="counts of rows", structural=True)
def count_owner_rows(owner: OwnerContext) -> dict[str, int]:
    return {"rows": owner.cache["rows"]}
