"""Refitting on the training and validation rows together, before the test rows are predicted.

An NWP's errors change with the season, so the newest rows are worth the most. The shared model
keeps the fit that its intervals were calibrated for, so this sends nothing.
"""

from copy import replace
from functools import partial

from skerry.config import Job
from skerry.datasets.example_refs import PAST_EXAMPLES
from skerry.federation import Federation
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.inference.personal_model import PersonalModel
from skerry.pipeline.fitting import LocalFit, refit_local_model
from skerry.pipeline.owner_models import Owner
from skerry.storage.serialization import deduplicate_state


def needs_pretest_refit(job: Job) -> bool:
    """A network or an ensemble keeps state at the owners that allows only the final refit."""
    is_stateless = {*job.model_names} <= {"linear", "trees"} and job.method != "ensemble"
    return job.has_lead_inputs and is_stateless


def refit_pooled_pipeline(job: Job, pooled: Federation, pipeline: FittedPipeline) -> FittedPipeline:
    refit = partial(pipeline.build_estimator(job).fit, pooled, PAST_EXAMPLES, pipeline.model)
    return replace(pipeline, model=pooled.run_once(f"past {pipeline.preprocessor.fold}", refit))


def refit_owner_models(
    owner: Owner, shared: FittedPipeline, mix: PersonalModel, local: LocalFit | None
) -> tuple[PersonalModel, PersonalModel, LocalFit | None]:
    """Return the owner's version of `shared`, its `mix` and its `local` fit, all refitted."""
    personalized: PersonalModel = owner.memory["personalized"]
    if personalized.model:
        estimator = shared.build_estimator(owner.data.job)
        model = estimator.personalize(owner, PAST_EXAMPLES, shared.model, personalized.model)
        personalized = replace(personalized, model=model and deduplicate_state(model, shared.model))
        mix = replace(mix, model=mix.model and personalized.model)
    if local:
        local_model = refit_local_model(owner, local, PAST_EXAMPLES)
        local = replace(local, pipeline=replace(local.pipeline, model=local_model))
        if mix.local_pipeline:
            mix = replace(mix, local_pipeline=replace(mix.local_pipeline, model=local_model))
    return personalized, mix, local
