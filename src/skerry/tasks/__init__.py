"""What is predicted: each task's splitter, featurizer, baselines and scores."""

from copy import replace
from pkgutil import resolve_name

from skerry.config import Job
from skerry.errors import SkerryError
from skerry.tasks.base import NWP_SETTING, AnyTask, TaskCapabilities

TASK_CLASS_PATHS = {
    "forecast": "skerry.tasks.forecast.task:ForecastTask",
    "impute": "skerry.tasks.impute.task:ImputationTask",
    "regress": "skerry.tasks.tables.task:RegressionTask",
    "classify": "skerry.tasks.tables.task:ClassificationTask",
    "grid": "skerry.tasks.grid.task:GridForecastTask",
}


def create_task(job: Job) -> AnyTask:
    return _get_task_class(job)(job)


def get_task_capabilities(job: Job) -> TaskCapabilities:
    capabilities = _get_task_class(job).capabilities
    if any(target in job.nwp_variables for target in job.target):
        capabilities = replace(capabilities, baselines=(NWP_SETTING,))
    if job.loss == "absolute":
        return replace(capabilities, metric="mae", loss_metric="mae")
    return capabilities


def _get_task_class(job: Job) -> type[AnyTask]:
    name = job.task or ("forecast" if job.horizon else None)
    if name is None:
        raise SkerryError(
            "Say what to do with the target: give a horizon to forecast it (--horizon 24h), "
            "or --task regress or --task classify to predict it from its own row."
        )
    return resolve_name(TASK_CLASS_PATHS[name])
