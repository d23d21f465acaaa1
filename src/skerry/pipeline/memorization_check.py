"""Detecting a custom model that answers its training rows differently from nearby rows."""

from functools import partial

import numpy as np

from skerry.datasets.example_refs import get_examples
from skerry.datasets.examples import ArrayExamples, Examples
from skerry.federation import Federation, OwnerContext, step
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.models.custom.records import takes_unscaled_examples
from skerry.tasks.base import AnyOwnerDataset

_MAX_SAMPLE_SIZE, _MAX_MEMORIZED_FRACTION = 200, 0.1
_PERTURBATION_SCALES = (0.001, 0.03, 0.3)
"""In standard deviations."""
_MAX_DISCRETE_VALUE_COUNT = 31


def count_memorizing_owners(federation: Federation, pipeline: FittedPipeline) -> int:
    """Return the number of owners whose training rows `pipeline` seems to have memorized."""
    detect = partial(federation.sum, detect_memorization, {"pipeline": pipeline})
    with federation.enter_phase("memorization"):
        return int(federation.run_once("memorization", detect)["owners"])


@step(id="pipeline.detect_memorization", discloses="whether the model gives away its training rows")
def detect_memorization(
    owner: OwnerContext[AnyOwnerDataset], pipeline: FittedPipeline
) -> dict[str, int]:
    train, estimator = get_examples(owner, "train"), pipeline.build_estimator(owner.data.job)
    if not len(train):
        return {"owners": 0}
    # Seeded by the operating system, since the job's author knows the job's seed.
    rng = np.random.default_rng()
    indices = np.sort(rng.permutation(len(train))[:_MAX_SAMPLE_SIZE])
    is_unscaled = takes_unscaled_examples(pipeline.model)
    inputs = (train.unscaled if is_unscaled else train).get_inputs(indices)
    scales = np.reshape(_PERTURBATION_SCALES, (-1, 1, 1, 1))
    offsets = rng.normal(size=(len(scales), 2, *inputs.shape)) * scales
    offsets = np.concatenate([offsets, -offsets], 1)
    neighbors = _perturb_unscaled(train, inputs, offsets) if is_unscaled else inputs + offsets
    queries = np.concatenate([inputs, neighbors.reshape(-1, inputs.shape[1])]).astype(np.float32)
    order = rng.permutation(len(queries))
    shuffled: Examples = ArrayExamples(queries[order], np.empty((len(queries), 0)))
    targets = train.get_targets(indices)
    if is_unscaled:
        shuffled = train.unscaled.replace_rows(queries[order], indices[order % len(indices)])
        # Round the targets as the model received them.
        targets = train.unscaled.scale_predictions(train.unscaled.get_targets(indices), indices)
    predicted = estimator.predict(pipeline.model, shuffled)[order.argsort()]
    exact, perturbed = np.split(predicted, [len(inputs)])
    perturbed = perturbed.reshape(len(scales), 4, *exact.shape)
    expected = targets if estimator.shape.loss == "squared" else np.nan
    memorized_fraction = _flag_memorized_rows(exact, perturbed, expected).mean()
    return {"owners": int(memorized_fraction > _MAX_MEMORIZED_FRACTION)}


def _perturb_unscaled(train: Examples, inputs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Add `offsets` in standard deviations, within the training range. Categories do not change.

    A value outside that range may be outside the model's domain, such as a logarithm's.
    """
    values = np.ma.masked_invalid(train.unscaled.get_inputs())
    is_number = [column["type"] != "category" for column in train.unscaled.describe_columns()]
    # A model may one-hot encode a number such as the month, and so differ at any other value.
    is_continuous = np.array(is_number) & [
        len(np.unique(column.compressed())) > _MAX_DISCRETE_VALUE_COUNT for column in values.T
    ]
    is_perturbed = is_continuous if is_continuous.any() else is_number
    neighbors = inputs + offsets * values.std(0).filled(0) * is_perturbed
    return neighbors.clip(values.min(0).filled(0), values.max(0).filled(0))


def _flag_memorized_rows(
    exact: np.ndarray, perturbed: np.ndarray, targets: np.ndarray | float
) -> np.ndarray:
    """Flag rows whose prediction is an outlier among their neighbors', or is uniquely correct."""
    tolerance = 0.005 * exact.std(0) + 1e-4
    is_outlier = abs(perturbed - exact).min(1) > 2 * np.ptp(perturbed, axis=1) + tolerance
    is_correct = (abs(exact - targets) < 1e-5).all(1)
    differs_nearby = (abs(perturbed[-1].mean(0) - exact) > tolerance).any(1)
    return is_outlier.any((0, 2)) | (is_correct & differs_nearby)
