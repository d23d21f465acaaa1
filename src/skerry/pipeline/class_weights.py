"""Choosing the class weights of a classifier with rare classes, from summed validation counts.

The predicted class maximizes weight times probability. With two classes, that is a cut-off. The
weights do not enter training, so the probabilities stay calibrated.
"""

from copy import replace

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import get_examples
from skerry.federation import Federation, step
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.pipeline.owner_models import Owner
from skerry.storage.serialization import Arrays
from skerry.tasks.tables.records import TabularPreprocessor
from skerry.tasks.tables.scoring import expand_probabilities, select_classes

_MIN_IMBALANCE = 4
"""A class is rare if the most frequent class has over this many times its training rows."""
_EXPONENTS = np.linspace(0, 1, 21)
"""A rare class's candidate weights are these powers of its imbalance."""


def fit_class_weights(job: Job, federation: Federation, pipeline: FittedPipeline) -> FittedPipeline:
    """Return `pipeline` with the class weights that maximize the rare classes' mean F1."""
    preprocessor = pipeline.preprocessor
    if not isinstance(preprocessor, TabularPreprocessor) or not preprocessor.classes or job.privacy:
        return pipeline
    means = preprocessor.statistics.target_means[preprocessor.fold]
    frequencies = expand_probabilities(np.array([means]))[0]
    imbalances = frequencies.max() / np.where(frequencies > 0, frequencies, np.inf)
    if not (is_rare := imbalances > _MIN_IMBALANCE).any():
        return pipeline
    candidates = np.where(is_rare, imbalances, 1) ** _EXPONENTS[:, None]
    args = {"pipeline": pipeline, "method": job.method, "candidates": candidates}
    totals = federation.run_once("class weights", lambda: federation.sum(count_detections, args))
    sizes = totals["predicted"] + totals["actual"]
    scores = (2 * totals["detected"] / sizes.clip(1e-9))[:, is_rare].mean(1)
    # Without validation rows all candidates tie, which selects the middle one.
    best_indices = np.flatnonzero(scores >= scores.max() - 1e-9)
    weights = tuple(candidates[best_indices[len(best_indices) // 2]].tolist())
    return replace(pipeline, preprocessor=replace(preprocessor, class_weights=weights))


@step(id="pipeline.count_detections", discloses="validation errors")
def count_detections(
    owner: Owner, pipeline: FittedPipeline, method: str, candidates: np.ndarray
) -> Arrays:
    """Return the counts behind F1, by candidate and class. `pipeline` was fitted by `method`.

    A few events make a noisy F1, so a row counts half by its label and half by its probabilities.
    """
    validation, classes = get_examples(owner, "valid"), np.arange(candidates.shape[1])
    predicted = pipeline.predict_unclipped(owner.data.job.replace(method=method), validation)
    memberships = (expand_probabilities(predicted) + (validation.get_targets() == classes)) / 2
    detected, predicted_counts = np.zeros((2, *candidates.shape))
    for index, weights in enumerate(candidates):
        is_selected = select_classes(predicted, weights)[:, None] == classes
        detected[index] = (memberships * is_selected).sum(0)
        predicted_counts[index] = is_selected.sum(0)
    return {"detected": detected, "predicted": predicted_counts, "actual": memberships.sum(0)}
