"""The pipelines that an owner scores, and their predictions for its rows."""

from collections.abc import Mapping
from copy import replace

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import TRAINING_EXAMPLES
from skerry.errors import SkerryError
from skerry.federation import OwnerContext
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.storage.serialization import Arrays
from skerry.tasks import create_task
from skerry.tasks.base import AnyOwnerDataset

type Owner = OwnerContext[AnyOwnerDataset]


def personalize_pipeline(owner: Owner, shared: FittedPipeline) -> FittedPipeline:
    """Return `shared` with the owner's personal model, or unchanged if that is better."""
    estimator = shared.build_estimator(owner.data.job)
    model = estimator.personalize(owner, TRAINING_EXAMPLES, shared.model)
    return replace(shared, model=model) if model else shared


def list_federated_pipelines(
    job: Job, shared: FittedPipeline, personalized: FittedPipeline
) -> dict[str, FittedPipeline]:
    """Return, by setting, the pipelines that are scored for a federated model."""
    task = create_task(job)
    pipelines = {"federated": personalized, "shared": shared}
    if (setting := task.capabilities.verdict_setting) != "federated":
        preprocessor = task.featurizer.restrict_to_own_inputs(personalized.preprocessor)
        pipelines[setting] = replace(personalized, preprocessor=preprocessor)
    return pipelines


def predict_settings(
    owner: Owner,
    pipelines: Mapping[str, FittedPipeline],
    *,
    jobs: Mapping[str, Job] | None = None,
    validating: bool = False,
) -> Arrays:
    """Predict the owner's test or validation rows with each setting's pipeline, each only once.

    `jobs` has the job of each setting that differs from the owner's job.
    """
    by_pipeline: dict[FittedPipeline, np.ndarray] = {}
    for setting, pipeline in pipelines.items():
        if pipeline not in by_pipeline:
            job = (jobs or {}).get(setting, owner.data.job)
            by_pipeline[pipeline] = pipeline.predict_test_rows(
                job, owner.data, validating=validating
            )
    return {setting: by_pipeline[pipeline] for setting, pipeline in pipelines.items()}


def validate_predictions(owner: Owner, setting: str, predicted: np.ndarray) -> None:
    if not np.isfinite(predicted).all():
        raise SkerryError(
            f"The {setting} model gave {owner.name} predictions that are not finite numbers, so "
            "it cannot be scored. Look for extreme values in that data."
        )
