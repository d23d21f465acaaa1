"""A job in the form that is hashed and compared."""

from collections.abc import Collection

from skerry.config.nwp import AUXILIARY_PATH_SETTINGS
from skerry.config.settings import Settings

LOCAL_PATH_SETTINGS = frozenset({"data", "out", *AUXILIARY_PATH_SETTINGS})
"""These say where the job's author keeps its files, and do not affect the result."""


def compute_job_fingerprint(job: Settings, without: Collection[str] = ()) -> str:
    """Return text that is equal only for jobs whose settings are, apart from those in `without`."""
    return job.model_dump_json(exclude={*LOCAL_PATH_SETTINGS, *without})
