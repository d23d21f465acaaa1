"""A finished run's result file, which may have been deleted or damaged on disk."""

from pathlib import Path

from skerry.config import Job
from skerry.hub.database import ConflictError
from skerry.pipeline.experiment import ExperimentResult
from skerry.storage.migrations.runs import migrate_hub_result
from skerry.storage.serialization import pack_state_with_checksum, unpack_state, write_state


class RunResultLostError(ConflictError):
    """The result file is missing or damaged (HTTP 409)."""


def write_run_result(path: Path, experiment: ExperimentResult) -> None:
    write_state(path, {"experiment": experiment})


def pack_run_result(experiment: ExperimentResult) -> bytes:
    """Serialize `experiment` for a node or a client, in the format of the result file."""
    return pack_state_with_checksum({"experiment": experiment})


def read_run_result(path: Path, job: Job) -> ExperimentResult:
    """Return the verified result at `path`, migrated to the current format."""
    try:
        state = unpack_state(path.read_bytes())
        return migrate_hub_result(state, job.model_dump(mode="json"))["experiment"]
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        problem = "missing"
    except ValueError, LookupError, TypeError:
        problem = "damaged"
    run_id = path.parent.name
    # Members read this message, so the path is relative.
    raise RunResultLostError(
        f"The outcome of run {run_id} is {problem}: runs/{run_id}/{path.name} in the hub's "
        "directory. Ask the admin to restore it from a backup, or submit the job again."
    )
