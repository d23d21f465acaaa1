"""Settings that choose cells by their values, compared with those of earlier jobs.

Such a change always waits for the owner. If it waited only where few owners' cells differ, the
wait would tell the author which values the data holds.
"""

from collections.abc import Sequence

from skerry.config import Job
from skerry.config.reader_options import ReaderOptions

# These move cells between rows and splits, which `skerry.protocol.exposure` sees.
_STRUCTURAL_SETTINGS = {"time", "owner", "site", "ignore", "max_unpacked_gb"}
VALUE_SETTINGS = (
    *(name for name in ReaderOptions.model_fields if name not in _STRUCTURAL_SETTINGS),
    *("outliers", "where", "event", "outcome", "threshold", "nwp_delay"),
)
SPLIT_SETTINGS = ("valid_from", "test_from", "split", "folds", "train_fraction", "split_by_owner")
_TASK_SPECIFIC_SETTINGS = ("every", "threshold", "nwp_delay")
"""None means that the task has no such setting."""


def find_changed_settings(
    job: Job, earlier_jobs: Sequence[Job], settings: Sequence[str]
) -> list[str]:
    """Return the `settings` whose value in `job` is one that no earlier job had."""
    changed = []
    for name in settings:
        comparable = [
            other for other in earlier_jobs if name != "threshold" or other.target == job.target
        ]
        earlier_values = [_get_value(other, name) for other in comparable]
        if name in _TASK_SPECIFIC_SETTINGS:
            earlier_values = [
                value for value in earlier_values if None not in (value, _get_value(job, name))
            ]
        if earlier_values and _get_value(job, name) not in earlier_values:
            changed.append(name)
    return changed


def _get_value(job: Job, name: str) -> object:
    if name == "nwp_delay" and not job.nwp_variables:
        return None
    # Where a file is accepted without `repeats`, it gives the same cells as with `mean`.
    return job.repeats or "mean" if name == "repeats" else getattr(job, name)
