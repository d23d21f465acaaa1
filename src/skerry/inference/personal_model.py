"""What an owner takes home: a weighted mean of the shared, personal, local and naive models."""

from copy import replace
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.directions import compute_angles, compute_components
from skerry.datasets.examples import Examples
from skerry.evaluation.calibration import Calibration
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.models.base import Estimator, FittedModel
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, restore_deduplicated_state
from skerry.tasks.base import NaiveModel

SHARED, PERSONALIZED, LOCAL, NAIVE = range(4)
"""The members' indices."""


class PersonalModel(Record, id="inference.personal_model"):
    """A member with no weight is None."""

    model: FittedModel | None = None
    """The owner's version of the shared model, deduplicated against that."""
    local_pipeline: FittedPipeline | None = None
    """The pipeline that the owner fitted alone."""
    naive_model: NaiveModel | None = None
    weights: np.ndarray | None = None
    """By target and member. All classes share one row. None gives `model` all the weight."""
    calibration: Calibration | None = None
    """From the owner's own validation errors. None means the shared pipeline's."""

    @property
    def differs_from_shared(self) -> bool:
        """Whether its point predictions do. Its intervals may in any case."""
        return bool(self.model or self.local_pipeline or self.naive_model)

    def apply_to(self, shared: FittedPipeline) -> FittedPipeline:
        """Return `shared` with this owner's version of its model and of its calibration."""
        if not (self.model or self.calibration):
            return shared
        model = self.model and restore_deduplicated_state(self.model, shared.model)
        return replace(
            shared, model=model or shared.model, calibration=self.calibration or shared.calibration
        )

    def predict_examples(
        self,
        job: Job,
        shared: FittedPipeline,
        examples: Examples,
        local_predictions: np.ndarray | None,
        estimator: Estimator[Any] | None = None,
    ) -> Arrays:
        """As `FittedPipeline.predict_examples`, given `local_pipeline`'s for the same rows."""
        personalized = self.apply_to(shared)
        if self.weights is None:
            return personalized.predict_examples(job, examples, estimator)
        members = {
            member: examples.clip_predictions(pipeline.predict_unclipped(job, examples, estimator))
            for member, pipeline in {SHARED: shared, PERSONALIZED: personalized}.items()
            if self.weights[:, member].any()
        }
        if local_predictions is not None:
            members[LOCAL] = local_predictions
        if self.naive_model:
            members[NAIVE] = self.naive_model.predict(examples)
        predicted = mix_predictions(self.weights, members, examples.get_direction_mask())
        return {
            "predicted": predicted,
            **personalized.predict_distribution_columns(job, examples, predicted),
        }


def mix_predictions(
    weights: np.ndarray, members: dict[int, np.ndarray], direction_mask: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean of `members`, by member index, under `PersonalModel.weights`."""
    first = next(iter(members.values()))
    by_output = np.repeat(weights, first.shape[1] // len(weights), 0).astype(first.dtype)
    mixed = np.zeros_like(first)
    for member, predicted in members.items():
        if by_output[:, member].any():
            mixed += by_output[:, member] * predicted
    if direction_mask is None:
        return mixed
    components = {member: compute_components(values) for member, values in members.items()}
    sines, cosines = (
        mix_predictions(weights, {member: pair[index] for member, pair in components.items()})
        for index in range(2)
    )
    return np.where(direction_mask, compute_angles(sines, cosines), mixed)
