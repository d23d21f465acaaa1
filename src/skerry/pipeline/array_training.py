"""`skerry.train`: federated training on arrays, with no split, scaling or comparison."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.examples import ArrayExamples
from skerry.errors import SkerryError, require_dependency
from skerry.federation import InProcessFederation
from skerry.storage.serialization import Arrays
from skerry.training.accounting import PrivacySpent, compute_privacy_spent

if TYPE_CHECKING:
    from torch import Tensor, nn

    from skerry.training.learner import Learner
    from skerry.training.trainer_state import RoundLog

DEFAULT_TRAINING_SETTINGS = {"rounds": 10, "batch_size": 32, "lr": 0.001}

type _ExamplesByOwner = dict[str, dict[str, ArrayExamples]]


class HistoryEntry(TypedDict):
    round: int
    lr: float
    moved: float
    """The norm of the round's change in the weights, divided by the norm of the weights."""
    seconds: float
    valid_loss: NotRequired[float]


@dataclass(frozen=True)
class TrainingResult:
    model: nn.Module
    """A trained copy of the module, with the original's device and mode."""
    history: list[HistoryEntry]
    personal: Callable[[Any], nn.Module] = field(repr=False)
    """Returns an owner's copy: with its private parameters, ditto's or pfedme's, or fine-tuned."""
    bytes_up: int
    bytes_down: int
    privacy: PrivacySpent | None
    """With differential privacy, the `epsilon` and `delta` that were spent."""


def train(
    data: Mapping[Any, tuple[Any, Any]],
    model: nn.Module,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    valid: Mapping[Any, tuple[Any, Any]] | None = None,
    on_round: Callable[[HistoryEntry], None] | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train a copy of a PyTorch module on each owner's (x, y), as tensors or NumPy arrays.

    `loss(output, y)` gives a batch's loss, by default the mean squared error. With `valid`, the
    best round is kept. `on_round` is called with each new entry of the history. The `settings`
    are those of `skerry.config.training.TrainingSettings`.
    """
    require_dependency("torch", "torch", "skerry.train")
    from skerry.training.engine import TrainingEngine
    from skerry.training.owner_memory import restore_best_private_state
    from skerry.training.personalization import (
        build_finetuning_settings,
        collect_personal_candidates,
    )
    from skerry.training.requests import InMemoryEngineSpec
    from skerry.training.trainer import FederatedTrainer, validate_method_settings

    training = TrainingSettings.of(**settings)
    validate_method_settings(training)
    training = training.apply_defaults(DEFAULT_TRAINING_SETTINGS)
    examples = _build_owner_examples(data, valid or {}, model)
    learner = _create_learner(model, loss, training, examples)
    engine, engine_spec = TrainingEngine(learner), InMemoryEngineSpec()
    history: list[HistoryEntry] = []
    start_time = perf_counter()

    def record_round(log: RoundLog) -> None:
        nonlocal start_time
        history.append(_build_history_entry(log, perf_counter() - start_time))
        if on_round:
            on_round(history[-1])
        start_time = perf_counter()

    federation = InProcessFederation(
        {name: {**splits, "engine": engine} for name, splits in examples.items()}
    )
    initial = learner.slice_shared_vectors(learner.flatten_state({}))
    method = FederatedTrainer(
        training, engine_spec, learner.weights, initial, on_round=record_round
    )
    best = federation.run_rounds("train", method).best

    def copy_with_parameters(vectors: Arrays) -> nn.Module:
        trained = deepcopy(model)
        learner.copy_to_module(trained, vectors["weights"], vectors["buffers"])
        return trained

    def build_personal_model(name: Any) -> nn.Module:
        if (owner := federation.members.get(str(name))) is None:
            raise SkerryError(f"There is no owner {name!r} in this fit.")
        restore_best_private_state(owner, engine, best.completed_rounds)
        *_, vectors = collect_personal_candidates(owner, engine, best.get_vectors()).values()
        if training.finetune:
            finetuning = build_finetuning_settings(training, training.finetune)
            method = FederatedTrainer(finetuning, engine_spec, learner.weights, vectors)
            state = InProcessFederation({owner.name: owner.data}).run_rounds("finetune", method)
            vectors = state.best.get_vectors()
        return copy_with_parameters(vectors)

    return TrainingResult(
        model=copy_with_parameters(best.get_vectors()),
        history=history,
        personal=build_personal_model,
        bytes_up=sum(sum(counts.values()) for counts in federation.bytes_up.values()),
        bytes_down=federation.bytes_down,
        privacy=compute_privacy_spent(training) if training.privacy else None,
    )


def _build_history_entry(log: RoundLog, seconds: float) -> HistoryEntry:
    entry = HistoryEntry(
        round=log.round_number, lr=log.learning_rate, moved=log.relative_change, seconds=seconds
    )
    if log.validation_loss is not None:
        entry["valid_loss"] = log.validation_loss
    return entry


def _build_owner_examples(data: Any, valid: Any, model: Any) -> _ExamplesByOwner:
    """Validate the arguments of `train`, and return the examples by owner and split."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise SkerryError(f"model must be a PyTorch module, not {type(model).__name__}.")
    if not isinstance(data, Mapping) or not isinstance(valid, Mapping) or not data:
        raise SkerryError("Give the owners' data as {name: (x, y), ...}.")
    is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    dtype = np.float64 if is_double else np.float32
    training, validation = (
        {str(name): _convert_to_examples(name, pair, dtype) for name, pair in pairs.items()}
        for pairs in (data, valid)
    )
    if len(training) < len(data):
        raise SkerryError("Two owners' names are the same when written as text.")
    first = next((examples for examples in training.values() if len(examples)), None)
    if first is None:
        raise SkerryError("No owner has any rows to train on.")
    expected_shapes = _describe_shapes(first)
    for name, examples in [*training.items(), *validation.items()]:
        if len(examples) and (shapes := _describe_shapes(examples)) != expected_shapes:
            raise SkerryError(
                f"The rows of {name} have {shapes}, but others have {expected_shapes}."
            )
    empty = ArrayExamples(first.inputs[:0], first.outputs[:0])
    return {
        name: {"train": training.get(name, empty), "valid": validation.get(name, empty)}
        for name in training | validation
    }


def _convert_to_examples(name: Any, pair: Any, float_dtype: type) -> ArrayExamples:
    import torch

    try:
        x, y = (np.asarray(item.detach().cpu() if torch.is_tensor(item) else item) for item in pair)
        is_valid = len(x) == len(y) and {x.dtype.kind, y.dtype.kind} <= set("fiub")
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise SkerryError(f"The data of {name} must be (x, y): arrays of numbers, of equal length.")
    x, y = (
        array.astype(float_dtype, copy=False) if array.dtype.kind == "f" else array
        for array in (x, y)
    )
    return ArrayExamples(x, y)


def _describe_shapes(examples: ArrayExamples) -> str:
    x, y = examples.inputs, examples.outputs
    return f"x of shape {x.shape[1:]} ({x.dtype}) and y of shape {y.shape[1:]} ({y.dtype})"


def _create_learner(
    model: nn.Module, loss: Any, settings: TrainingSettings, examples: _ExamplesByOwner
) -> Learner:
    """Return a learner for a copy of `model`, after a test forward pass on two examples."""
    import torch

    from skerry.training.learner import Learner
    from skerry.training.losses import Loss
    from skerry.training.torch_threads import lock_torch_state

    if settings.start_from:
        raise SkerryError("skerry.train starts from the module that it is given, not start_from.")
    sample = next(splits["train"] for splits in examples.values() if len(splits["train"]))
    x, y = (torch.tensor(values[:2]) for values in (sample.inputs, sample.outputs))
    module = deepcopy(model).cpu().eval()
    try:
        with lock_torch_state(1), torch.no_grad():
            output = module(x)
    except (RuntimeError, ValueError, IndexError) as error:
        raise SkerryError(f"The model cannot take {_describe_shapes(sample)}: {error}") from error
    return Learner(module, Loss.from_criterion(loss, output, y), settings)
