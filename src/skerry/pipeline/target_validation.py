"""Rejection of a `loss` or a direction target that the job's task or models cannot use."""

from skerry.config import Job
from skerry.errors import SkerryError, format_list

_SUPPORTED_MODELS = ("linear", "trees", "mlp", "tabnet")


def validate_loss(job: Job, task_name: str) -> None:
    if job.loss == "squared":
        return
    if task_name not in ("forecast", "regress"):
        raise SkerryError(f"Leave out --loss: it is for forecast and regress, not {task_name}.")
    _validate_models(job, f"--loss {job.loss}")


def validate_direction_targets(job: Job) -> None:
    """`job` is resolved."""
    if not job.direction_targets:
        return
    subject = f"the direction {format_list(job.direction_targets)}"
    _validate_models(job, f"{subject} as a target")
    if job.loss in ("poisson", "tweedie"):
        raise SkerryError(f"--loss {job.loss} does not apply to {subject}. Leave out --loss.")
    if job.event and job.outcome != "last":
        raise SkerryError(f"--outcome {job.outcome} does not apply to {subject}. Use last.")


def _validate_models(job: Job, feature: str) -> None:
    if names := [name for name in job.model_names if name not in _SUPPORTED_MODELS]:
        raise SkerryError(
            f"Model {format_list(names)} does not support {feature}. Choose --model from "
            f"{format_list(_SUPPORTED_MODELS)}."
        )
