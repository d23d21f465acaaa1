"""Rendering a run's job.toml, including its network's defaults for unset settings."""

from typing import Any

from skerry.config import Job
from skerry.datasets.example_schema import ExampleSchema
from skerry.models import get_estimator_class

_ADAPTIVE_SETTINGS = ("rounds", "local_epochs", "local_steps")
"""Their defaults are written as comments, since setting them would change the result."""


def render_job_toml(job: Job, schema: ExampleSchema) -> str:
    estimator_classes = map(get_estimator_class, job.model_names)
    # Not an issubclass test, which would import PyTorch for every model.
    network_classes: list[Any] = [cls for cls in estimator_classes if hasattr(cls, "defaults")]
    if len(network_classes) != 1:
        return job.to_toml()
    resolved = job.apply_defaults(network_classes[0](job, schema).defaults)
    adaptive = [
        name for name in _ADAPTIVE_SETTINGS if getattr(resolved, name) != getattr(job, name)
    ]
    comments = [f"# {name} = {getattr(resolved, name)}\n" for name in adaptive]
    if comments:
        comments.insert(0, "# Left open, these start as follows and adapt to the amount of data:\n")
    return "".join([*comments, resolved.replace(**dict.fromkeys(adaptive)).to_toml()])
