"""The quantiles and exceedance probabilities that a job or one prediction asks for."""

from skerry.config import Job
from skerry.config.distribution import Numbers
from skerry.config.unused_settings import reject_unused_settings
from skerry.tasks import get_task_capabilities

_SETTING_NAMES = ("quantiles", "exceedance")


def validate_distribution_settings(job: Job) -> None:
    if not get_task_capabilities(job).has_distribution:
        reason = "only station forecasts and --task regress have a predictive distribution"
        reject_unused_settings(job, _SETTING_NAMES, reason)
    if job.privacy:
        reason = "a job with --privacy sends no validation errors, so it has no distribution"
        reject_unused_settings(job, _SETTING_NAMES, reason)


def apply_distribution_request(
    job: Job, quantiles: Numbers | None, exceedance: Numbers | None
) -> Job:
    """Return `job` with `quantiles` and `exceedance` in place of its own, unless they are None."""
    requested = job.override_distribution(quantiles, exceedance)
    if requested is not job:
        validate_distribution_settings(requested)
    return requested
