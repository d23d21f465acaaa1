"""Estimators and architectures. Each is imported only when a job names it."""

from pkgutil import resolve_name
from typing import Any

from skerry.config import Job
from skerry.config.model_registry import get_model_spec
from skerry.datasets.example_schema import ExampleSchema
from skerry.errors import require_dependency
from skerry.evaluation.objectives import create_objective
from skerry.models.base import Estimator
from skerry.models.target_adapters import DirectionAdapter, LinkAdapter

_MODULES_BY_EXTRA = {
    "torch": ["torch"],
    "lm": ["torch", "transformers"],
    "grid": ["torch", "xarray"],
}


def get_estimator_class(name: str) -> type[Estimator[Any]]:
    spec = get_model_spec(name)
    for module in _MODULES_BY_EXTRA.get(spec.extra or "", ()):
        require_dependency(module, str(spec.extra), f"Model {name}")
    return resolve_name(spec.class_path)


def create_estimator(job: Job, schema: ExampleSchema) -> Estimator[Any]:
    """Return the job's model, or its blend or ensemble of models."""
    if job.method == "ensemble":
        member = create_estimator(job.replace(method=Job.model_fields["method"].default), schema)
        return resolve_name("skerry.models.ensemble:Ensemble")(job, schema, member)
    if schema.lead_inputs:
        return resolve_name("skerry.models.by_lead.estimator:LeadEstimator")(job, schema)
    if job.direction_targets:
        return DirectionAdapter(job, schema, _create_margin_estimator)
    estimator, objective = _create_margin_estimator(job, schema), create_objective(job)
    if objective and objective.link != "identity":
        return LinkAdapter(estimator, objective)
    return estimator


def _create_margin_estimator(job: Job, schema: ExampleSchema) -> Estimator[Any]:
    if len(job.model_names) > 1:
        return resolve_name("skerry.models.blend:BlendEstimator").create_for_schema(job, schema)
    return get_estimator_class(job.model).create_for_schema(job, schema)
