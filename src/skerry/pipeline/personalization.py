"""Building the model that each owner takes home, and calibrating it and the shared model."""

from collections.abc import Callable
from copy import replace
from functools import partial

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import REFIT_EXAMPLES, get_examples
from skerry.evaluation import calibration_fitting, error_scale, fallback_errors
from skerry.evaluation.calibration import Calibration
from skerry.evaluation.error_scale import ErrorScaleModel
from skerry.evaluation.objectives import create_objective
from skerry.federation import Federation, step
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.inference.personal_model import (
    LOCAL,
    NAIVE,
    PERSONALIZED,
    SHARED,
    PersonalModel,
    mix_predictions,
)
from skerry.pipeline import mixing
from skerry.pipeline.fitting import ExperimentSetup, LocalFit, fit_local_model, refit_local_model
from skerry.pipeline.owner_models import Owner, personalize_pipeline
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, deduplicate_state
from skerry.tasks import get_task_capabilities


class CalibratedFit(Record, id="pipeline.calibrated_fit"):
    shared: FittedPipeline
    """With its calibration."""
    mixing_prior: np.ndarray
    """The federation's weights, shaped like `PersonalModel.weights`."""


def calibrate_and_personalize(
    job: Job, federation: Federation, shared: FittedPipeline, setup: ExperimentSetup, fold: int
) -> CalibratedFit:
    """Have each owner fit its own models, and sum what their validation errors show."""
    schema = shared.build_estimator(job).shape
    calibration = Calibration(lead_count=schema.leads)
    with federation.enter_phase("personalization"):
        personalize = partial(federation.sum, personalize_model, {"shared": shared})
        moments = federation.run_once("personalization", personalize)
        if (ratios := fallback_errors.fit_variance_ratios(moments)) is not None:
            calibration = replace(calibration, fallback_variance_ratios=ratios)
        elif moments:
            scale_model = ErrorScaleModel(
                coefficients=error_scale.fit_scale_coefficients(moments),
                missing_input_variances=moments["changes"] / max(moments["rows"], 1),
            )
            calibration = replace(calibration, scale_model=scale_model)
    shared = replace(shared, calibration=calibration)
    with federation.enter_phase("alone"):
        request = {"shared": shared, "setup": setup, "fold": fold}
        totals = federation.run_once("alone", partial(federation.sum, validate_models, request))
    if "errors" in totals:
        calibration = calibration_fitting.calibrate_from_totals(calibration, totals)
        shared = replace(shared, calibration=calibration)
    row_count = mixing.count_weight_rows(schema, len(job.target))
    return CalibratedFit(
        shared=shared, mixing_prior=mixing.fit_federation_weights(totals, row_count)
    )


@step(id="pipeline.personalize_model", discloses="validation errors")
def personalize_model(owner: Owner, shared: FittedPipeline) -> Arrays:
    """Keep the owner's version of `shared`, and return the moments of the shared error scale."""
    job, personalized = owner.data.job, personalize_pipeline(owner, shared)
    model = None if personalized is shared else deduplicate_state(personalized.model, shared.model)
    owner.memory["personalized"] = PersonalModel(model=model)
    if not _has_intervals(job, shared):
        return {}
    validation, predicted = get_examples(owner, "valid"), _predict_shared_validation(owner, shared)
    predict = partial(shared.predict_unclipped, job)
    if moments := error_scale.compute_error_scale_moments(validation, predicted):
        return moments | error_scale.compute_masking_moments(validation, predict)
    return fallback_errors.compute_fallback_squares(validation, predicted, predict)


@step(id="pipeline.validate_models", discloses="validation errors")
def validate_models(
    owner: Owner, shared: FittedPipeline, setup: ExperimentSetup, fold: int
) -> Arrays:
    """Train alone. Return the shared model's error histogram, and the evidence for mixing."""
    job, local = owner.data.job, fit_local_model(owner, setup, fold)
    if job.privacy or get_task_capabilities(job).is_gridded:
        return {}
    candidates = _Candidates(owner, shared, local)
    # An owner that cannot train alone says nothing about how good training alone is.
    is_complete = LOCAL in candidates.predictions
    reply = {
        "evidence": candidates.compute_evidence() * is_complete,
        "evidence owners": np.array(is_complete),
    }
    if _has_intervals(job, shared):
        predicted = _predict_shared_validation(owner, shared)
        reply |= calibration_fitting.compute_error_statistics(
            shared.calibration, candidates.validation, predicted
        )
    return reply


def choose_personal_models(
    owner: Owner, fit: CalibratedFit, local: LocalFit | None
) -> tuple[PersonalModel, PersonalModel | None]:
    """Return what the owner takes home, and what it would without joining if that is a mix."""
    if get_task_capabilities(owner.data.job).is_gridded:
        return owner.memory["personalized"], None
    candidates = _Candidates(owner, fit.shared, local)
    models = candidates.mix_all(fit.mixing_prior), candidates.mix_own()
    del owner.cache["validation predictions"]
    return models


@step(id="pipeline.refit_personal_model", discloses="nothing")
def refit_personal_model(owner: Owner, shared: FittedPipeline) -> Arrays:
    # The scored model is kept apart, as a resumed run may repeat this step.
    scored = owner.memory.setdefault("scored personal model", owner.memory["personal model"])
    refitted: PersonalModel = scored
    if scored.model:
        estimator = shared.build_estimator(owner.data.job)
        model = estimator.personalize(owner, REFIT_EXAMPLES, shared.model, scored.model)
        refitted = replace(refitted, model=model and deduplicate_state(model, shared.model))
    if scored.local_pipeline:
        local_model = refit_local_model(owner, owner.memory["local fit"])
        refitted = replace(
            refitted, local_pipeline=replace(scored.local_pipeline, model=local_model)
        )
    if scored.naive_model:
        naive_model = owner.data.fit_naive_model(shared.preprocessor, scored.naive_model)
        refitted = replace(refitted, naive_model=naive_model)
    owner.memory["personal model"] = refitted
    return {}


class _Candidates:
    """An owner's models, with their predictions for its validation rows."""

    def __init__(self, owner: Owner, shared: FittedPipeline, local: LocalFit | None) -> None:
        self._owner, self._job, self._shared, self._local = owner, owner.data.job, shared, local
        self._personalized: PersonalModel = owner.memory["personalized"]
        self._naive_model = _get_cached(
            owner, "naive", partial(owner.data.fit_naive_model, shared.preprocessor)
        )
        self.validation = get_examples(owner, "valid")
        self.predictions = _get_cached(owner, "members", self._predict_members)

    def compute_evidence(self, members: dict[int, np.ndarray] | None = None) -> np.ndarray:
        schema = self._shared.build_estimator(self._job).shape
        row_count = mixing.count_weight_rows(schema, len(self._job.target))
        return mixing.compute_evidence(
            members or self.predictions,
            self.validation,
            schema,
            row_count,
            create_objective(self._job),
        )

    def mix_all(self, prior: np.ndarray) -> PersonalModel:
        evidence = self.compute_evidence()
        if not evidence.any():
            return self._personalized
        weights = mixing.fit_owner_weights(
            self.predictions, evidence, self._naive_model.min_weight, prior
        )
        calibration = self._fit_calibration(
            mix_predictions(weights, self.predictions, self.validation.get_direction_mask())
        )
        return replace(self._select_members(weights), calibration=calibration)

    def mix_own(self) -> PersonalModel | None:
        if LOCAL not in self.predictions:
            return None
        members = {member: self.predictions[member] for member in (LOCAL, NAIVE)}
        return self._select_members(
            mixing.fit_owner_weights(
                members, self.compute_evidence(members), self._naive_model.min_weight
            )
        )

    def _predict_members(self) -> dict[int, np.ndarray]:
        job, shared, validation = self._job, self._shared, self.validation
        members = {NAIVE: self._naive_model.predict(validation)}
        if not shared.model.is_naive:
            predicted = _predict_shared_validation(self._owner, shared)
            members[SHARED] = validation.clip_predictions(predicted)
        if (model := self._personalized.model) and not model.is_naive:
            predicted = self._personalized.apply_to(shared).predict_unclipped(job, validation)
            members[PERSONALIZED] = validation.clip_predictions(predicted)
        if self._local and not (pipeline := self._local.pipeline).model.is_naive:
            examples = pipeline.build_examples(self._owner.data)["valid"]
            # Personal inputs can change how a very wide forecast subsamples its origins.
            if len(examples) == len(validation):
                members[LOCAL] = pipeline.predict_examples(job, examples)["predicted"]
        return members

    def _select_members(self, weights: np.ndarray) -> PersonalModel:
        is_used, local_pipeline = weights.any(0), None
        if self._local and is_used[LOCAL]:
            # New rows need only the columns that the shared model needs.
            preprocessor = replace(
                self._local.pipeline.preprocessor.strip_training_sums(),
                required_columns=self._shared.preprocessor.required_columns,
            )
            local_pipeline = replace(self._local.pipeline, preprocessor=preprocessor)
        return PersonalModel(
            model=self._personalized.model if is_used[PERSONALIZED] else None,
            local_pipeline=local_pipeline,
            naive_model=self._naive_model if is_used[NAIVE] else None,
            weights=weights,
        )

    def _fit_calibration(self, predicted: np.ndarray) -> Calibration | None:
        if not (shared := self._shared.calibration).table:
            return None
        return calibration_fitting.calibrate_locally(shared, self.validation, predicted)


def _has_intervals(job: Job, shared: FittedPipeline) -> bool:
    schema = shared.build_estimator(job).shape
    return schema.loss == "squared" and not schema.grid and not job.privacy


def _predict_shared_validation(owner: Owner, shared: FittedPipeline) -> np.ndarray:
    predict = partial(shared.predict_unclipped, owner.data.job, get_examples(owner, "valid"))
    return _get_cached(owner, "shared", predict)


def _get_cached[T](owner: Owner, key: str, compute: Callable[[], T]) -> T:
    """Keep a value from one step of a fold to the next. A new fold clears the owner's cache."""
    cache = owner.cache.setdefault("validation predictions", {})
    if key not in cache:
        cache[key] = compute()
    return cache[key]
