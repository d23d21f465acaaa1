"""The steps that owners run for a custom model. Only training and evaluation call its code."""

from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.federation import OwnerContext, create_rng, step
from skerry.federation.noise import sample_gaussian
from skerry.guest.exchange import ArrayLayout, get_array_layout
from skerry.models.custom.records import ModelSignature, TrainingRequest
from skerry.models.custom.runner import get_model_runner
from skerry.sandbox import UserCodeError
from skerry.storage.serialization import Arrays, JsonValue

WEIGHT_PREFIX = "weight "
"""The prefix of the model's array names in a reply."""


class _DatasetWithJob(Protocol):
    """The model's code comes from the job that the owner approved, never from a request."""

    job: Job


type _Owner = OwnerContext[_DatasetWithJob]


@step(id="custom.count_examples", discloses="counts of examples")
def count_examples(owner: _Owner, examples: ExamplesRef) -> dict[str, int]:
    return {
        "training_count": len(get_examples(owner, examples)),
        "validation_count": len(get_examples(owner, examples.with_split("valid"))),
    }


@step(
    id="custom.compute_weight_update",
    discloses="changes to the weights of the job's own model",
    partial=True,
)
def compute_weight_update(owner: _Owner, request: TrainingRequest) -> dict[str, ArrayLike]:
    row_fraction = len(get_examples(owner, request.examples)) / request.total_row_count
    trained = _train_weights(owner, request)
    updates = {
        WEIGHT_PREFIX + name: row_fraction * (_cast_to_float(trained[name]) - _cast_to_float(old))
        for name, old in request.weights.items()
    }
    return {"row_fraction": row_fraction, **updates}


@step(id="custom.train_local_model", discloses="the job's own model, as trained on its rows")
def train_local_model(owner: _Owner, request: TrainingRequest) -> dict[str, ArrayLike]:
    trained = _train_weights(owner, request)
    weights = {WEIGHT_PREFIX + name: values for name, values in trained.items()}
    return {"row_count": len(get_examples(owner, request.examples)), **weights}


@step(
    id="custom.compute_private_weight_update",
    discloses="clipped changes to the weights of the job's own model, with noise",
    get_noise_owner_count=lambda args: args["request"].owner_count,
)
def compute_private_weight_update(owner: _Owner, request: TrainingRequest) -> Arrays:
    from skerry.training.accounting import compute_noise_multiplier
    from skerry.training.privacy import consume_privacy_budget

    job, initial, owner_count = owner.data.job, request.weights, request.owner_count
    consume_privacy_budget(owner, job)
    trained = _train_weights(owner, request)
    names = [name for name, values in initial.items() if values.dtype.kind == "f"]
    with np.errstate(all="ignore"):
        update = np.concatenate([(trained[n].astype(float) - initial[n]).ravel() for n in names])
        # A non-finite update becomes zero, because raising an error would disclose it.
        update = np.nan_to_num(update * min(1, job.clip / np.linalg.norm(update)), False, 0, 0, 0)
        update *= np.linalg.norm(update) <= job.clip * (1 + 1e-9)
    noise_std = compute_noise_multiplier(job) * job.clip / max(owner_count - 1, 1) ** 0.5
    update += sample_gaussian(len(update), noise_std)
    offsets = np.cumsum([initial[name].size for name in names])
    parts = np.split((update / owner_count).astype(np.float32), offsets)
    return {
        WEIGHT_PREFIX + name: part.reshape(initial[name].shape)
        for name, part in zip(names, parts, strict=False)
    }


@step(
    id="custom.compute_validation_loss", discloses="the loss of the job's own model", partial=True
)
def compute_validation_loss(
    owner: _Owner, examples: ExamplesRef, signature: ModelSignature, weights: Arrays
) -> dict[str, float]:
    validation, job = get_examples(owner, examples), owner.data.job
    if not len(validation):
        return {"loss": 0.0, "row_count": 0.0}
    runner = get_model_runner(job)
    if "evaluate" in runner.capabilities.hooks:
        layout: ArrayLayout = {"loss": ("float64", ())}
        model_examples = validation.unscaled if signature.is_unscaled else validation
        _, reply = runner.call_model(
            "evaluate", signature.build_header(), weights, layout, model_examples
        )
        mean_loss = reply["loss"]
    else:
        predicted = predict_examples(job, signature, weights, validation)
        mean_loss = _compute_mean_loss(predicted, validation.get_targets(), signature.loss)
    # Weights with a non-finite loss are never selected, and must not fail the job.
    bounded_loss = np.nan_to_num(mean_loss, nan=1e12).clip(-1e12, 1e12)
    return {"loss": len(validation) * float(bounded_loss), "row_count": float(len(validation))}


def predict_examples(
    job: Job, signature: ModelSignature, weights: Arrays, examples: Examples
) -> np.ndarray:
    if not len(examples):
        return np.empty((0, signature.output_count), np.float32)
    layout = {"y": ("float32", (len(examples), signature.output_count))}
    header = signature.build_header()
    examples = examples.unscaled if signature.is_unscaled else examples
    y = get_model_runner(job).call_model("predict", header, weights, layout, examples)[1]["y"]
    if signature.is_unscaled and signature.loss == "squared":
        return examples.unscaled.scale_predictions(y, np.arange(len(y))).astype(np.float32)
    if signature.loss != "squared" and ((y < 0) | (y > 1.001)).any():
        raise UserCodeError("gave predictions for classes that are not probabilities")
    return y if signature.loss == "squared" else y.clip(0, 1)


def _train_weights(owner: _Owner, request: TrainingRequest) -> Arrays:
    examples, weights = get_examples(owner, request.examples), request.weights
    if not len(examples):
        return weights
    rng = create_rng(request.signature.seed, "own", request.round_number, owner.name)
    seed = int(rng.integers(2**31))
    header = {**request.signature.build_header(), "seed": seed, "settings": request.settings}
    if request.signature.is_unscaled:
        examples = examples.unscaled
        header["columns"] = cast(JsonValue, examples.describe_columns())
    runner = get_model_runner(owner.data.job)
    return runner.call_model("train", header, weights, get_array_layout(weights), examples)[1]


def _cast_to_float(values: np.ndarray) -> np.ndarray:
    """Cast integer and boolean `values` to float64, so that they can be averaged and rounded."""
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _compute_mean_loss(predicted: np.ndarray, y: np.ndarray, loss: str) -> np.ndarray:
    observed_mask, y, predicted = ~np.isnan(y), np.nan_to_num(y), predicted.astype(np.float64)
    if loss == "squared":
        losses = (predicted - y) ** 2
    else:
        probabilities = np.c_[1 - predicted, predicted] if loss == "logistic" else predicted
        losses = -np.log(np.take_along_axis(probabilities, y.astype(int), 1).clip(1e-7))
    return losses[observed_mask].sum() / max(observed_mask.sum(), 1)
