"""Redaction for a job's author that is neither an owner in the run nor the admin."""

from copy import replace

from skerry.pipeline.experiment import ExperimentResult
from skerry.storage.serialization import JsonObject

_COLUMN_SETTINGS = ("inputs", "categories", "directions", "domain", "conventions")


def redact_run_result(experiment: ExperimentResult) -> ExperimentResult:
    """Return the scores and what their report needs, without weights or statistics of the data."""
    run_result = experiment.run_result
    run_result = replace(
        run_result, statistics=run_result.statistics.redact(), memorizing_owner_count=0
    )
    return replace(experiment, run_result=run_result, pipeline=None)


def redact_job(settings: JsonObject) -> JsonObject:
    """Return `settings` without those that were resolved from the owners' columns."""
    return {name: value for name, value in settings.items() if name not in _COLUMN_SETTINGS}
