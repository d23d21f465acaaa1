"""The base class of all networks. A subclass needs only `name` and `build`."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.evaluation.objectives import create_objective
from skerry.federation import Federation, InProcessFederation, OwnerContext
from skerry.models.base import Estimator
from skerry.models.networks.fitted_network import FittedNetwork
from skerry.models.networks.specification import NetworkSpec
from skerry.storage.migrations.models import read_shared_model
from skerry.storage.serialization import Arrays
from skerry.storage.spill import spill_array
from skerry.training import trainer
from skerry.training.engine import MAX_EVALUATION_ROWS, TrainingEngine
from skerry.training.learner import Learner
from skerry.training.losses import Loss
from skerry.training.owner_memory import MIN_SPILL_LENGTH, restore_best_private_state
from skerry.training.personalization import build_finetuning_settings, select_personal_candidate
from skerry.training.torch_threads import lock_torch_state
from skerry.training.trainer import FederatedTrainer
from skerry.training.trainer_state import RoundLog, Snapshot, TrainerState

MIN_FINETUNING_GAIN = 0.01
"""The validation loss must fall by this fraction, as selecting a round on it biases it low."""
DEFAULT_ROUNDS_WITHOUT_VALIDATION = 30
"""It applies if there are no validation examples and the job does not set `rounds`."""


class Network(Estimator[FittedNetwork]):
    name: ClassVar[str]
    """Its key in `MODELS`."""

    defaults: ClassVar[dict[str, Any]] = {
        "rounds": 150,
        "local_epochs": 2,
        "local_steps": 16,
        "batch_size": 64,
        "lr": 0.002,
        "weight_decay": 0.05,
        "averaging": 0.7,
        "patience": 25,
        "finetune": 20,
    }
    """Values for the training settings that a job leaves unset."""

    least_epoch: ClassVar[float] = 0.04
    """The default `local_steps` grows until a round covers this fraction of an epoch."""

    minimize_traffic: ClassVar[bool] = False
    """Set it if a step is so slow that an extra round trip to send fewer bytes is negligible."""

    always_frozen: ClassVar[tuple[str, ...]] = ()
    """Patterns that precede the job's `frozen`, which may add to them or make exceptions."""

    trainer_class: ClassVar[type[FederatedTrainer]] = FederatedTrainer

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a module from `shape.inputs` to `shape.outputs`, which are logits for classes.

        The module may return a pair, whose second element is added to the training loss.
        """

    @classmethod
    def validate_job(cls, job: Job) -> None:
        trainer.validate_method_settings(job)
        if job.privacy and len(job.model_names) > 1:
            raise SkerryError("A blend cannot train with differential privacy. Choose one network.")

    @classmethod
    def requires_individual_replies(cls, job: Job) -> bool:
        return trainer.requires_individual_replies(job)

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: FittedNetwork | None = None
    ) -> FittedNetwork:
        learner, settings = self.engine.learner, self.engine.learner.settings
        pretrained = {"weights": self.pretrained_model.weights} if self.pretrained_model else {}
        initial_vectors = learner.flatten_state(scored.get_tensors() if scored else pretrained)
        # One owner in this process sends nothing, so it needs no private parts or compression.
        is_local = isinstance(federation, InProcessFederation) and len(federation.owners) == 1
        if not is_local or settings.privacy:
            initial_vectors = learner.slice_shared_vectors(initial_vectors)
        elif settings.bits == 16:
            settings = settings.replace(bits=32)
        if scored:
            settings = settings.replace(
                rounds=max(1, scored.best_round // 4),
                lr=scored.learning_rate / 2,
                schedule="constant",
                warmup=0,
            )
        round_limit = None if scored or self.job.rounds else DEFAULT_ROUNDS_WITHOUT_VALIDATION
        method = self.trainer_class(
            settings,
            self.network_spec,
            learner.weights,
            initial_vectors,
            examples,
            max_rounds_without_validation=round_limit,
            minimize_traffic=self.minimize_traffic and not is_local,
            warm_start=hasattr(learner.module, "solve_initial_weights"),
        )
        state = federation.run_rounds(self.name, method)
        model = self._build_fitted_network(state.best, state.entries)
        if scored:
            return replace(model, loss_curve=scored.loss_curve, skill_curve=scored.skill_curve)
        return model

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: FittedNetwork,
        scored: FittedNetwork | None = None,
    ) -> FittedNetwork | None:
        learner = self.engine.learner
        shared_vectors = learner.flatten_state(shared.get_tensors())
        # The model of an owner that trained alone already includes its private tensors.
        if len(shared.weights) + len(shared.buffers) < learner.tensor_count:
            shared_vectors = learner.slice_shared_vectors(shared_vectors)
        if not scored:
            restore_best_private_state(owner, self.engine, shared.best_round)
        vectors, source = select_personal_candidate(
            owner,
            self.engine,
            shared_vectors,
            examples.with_split("valid"),
            scored.weight_source if scored else None,
        )
        if state := self._finetune_vectors(owner, examples, vectors, scored):
            best, log = state.best, state.entries
        else:
            best, log = Snapshot(weights=vectors["weights"], buffers=vectors["buffers"]), ()
        if source == "shared" and not best.completed_rounds:
            return None
        return replace(self._build_fitted_network(best, log), weight_source=source)

    def predict(self, model: FittedNetwork, examples: Examples) -> np.ndarray:
        if not len(examples):
            return np.empty((0, self.shape.outputs), np.float32)
        learner = self._get_learner(model)
        vectors = learner.flatten_state(model.get_tensors())
        outputs = learner.compute_outputs(vectors["weights"], vectors["buffers"], examples)
        if self.shape.loss != "squared":
            outputs = outputs.sigmoid() if self.shape.loss == "logistic" else outputs.softmax(1)
        return outputs.numpy()

    def use_fitted_module(self, model: FittedNetwork) -> AbstractContextManager[Any]:
        """Return a context that yields the module with the tensors of `model`, in eval mode."""
        learner = self._get_learner(model)
        return learner.use_vectors(**learner.flatten_state(model.get_tensors()))

    @cached_property
    def network_spec(self) -> NetworkSpec:
        return NetworkSpec.from_job(self.name, self.job, self.shape)

    @cached_property
    def engine(self) -> TrainingEngine:
        return self.network_spec.get_or_create_engine(self.create_engine)

    def create_engine(self) -> TrainingEngine:
        start_from = self.job.start_from
        learner = self._create_learner(_load_run_tensors(start_from) if start_from else {})
        min_epoch_fraction = 0 if self.job.local_steps else self.least_epoch
        return TrainingEngine(learner, min_epoch_fraction, self.get_evaluation_row_limit)

    def get_evaluation_row_limit(self, example_count: int) -> int:
        """Return how many of an owner's `example_count` examples to evaluate after each round."""
        return MAX_EVALUATION_ROWS

    def _finetune_vectors(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        vectors: Arrays,
        scored: FittedNetwork | None,
    ) -> TrainerState | None:
        """Train `vectors` on the owner's examples. Return None unless validation supports that."""
        learner = self.engine.learner
        rounds = scored.best_round if scored else learner.settings.finetune
        training = get_examples(owner, examples)
        validation = get_examples(owner, examples.with_split("valid"))
        if not rounds or not len(training) or not (scored or len(validation)):
            return None
        settings = build_finetuning_settings(learner.settings, rounds)
        method = FederatedTrainer(settings, self.network_spec, learner.weights, vectors, examples)
        splits = {examples.split: training, "valid": validation}
        state = InProcessFederation({owner.name: splits}).run_rounds("finetune", method)
        if scored:
            return state
        best_loss, initial_loss = state.best.validation_loss, state.initial_loss
        assert best_loss is not None and initial_loss is not None
        return state if best_loss < (1 - MIN_FINETUNING_GAIN) * initial_loss else None

    def _get_learner(self, model: FittedNetwork) -> Learner:
        """Return a learner for `model`, without reading `start_from`, which may be deleted."""
        if model.inherited_tensors is None:
            return self.engine.learner
        return self._create_learner(model.inherited_tensors)

    def _create_learner(self, initial_tensors: Arrays) -> Learner:
        with lock_torch_state(1):
            torch.manual_seed(self.job.seed)
            module = self.build()
        try:
            tensors = {name: torch.tensor(values) for name, values in initial_tensors.items()}
            if unexpected_keys := module.load_state_dict(tensors, strict=False).unexpected_keys:
                raise RuntimeError(unexpected_keys)
        except RuntimeError:
            raise SkerryError(
                f"The network in {self.job.start_from} has other layers, inputs or outputs than "
                "this one. Train both with the same model, columns, lookback and horizon."
            ) from None
        settings = self.job.apply_defaults(self.defaults)
        settings = settings.replace(frozen=(*self.always_frozen, *(settings.frozen or ())))
        objective = create_objective(self.job)
        loss = Loss.from_objective(objective) if objective else Loss.from_name(self.shape.loss)
        return Learner(module, loss, settings, self.name)

    def _build_fitted_network(self, best: Snapshot, log: Sequence[RoundLog]) -> FittedNetwork:
        learner = self.engine.learner
        weights = learner.weights.unflatten_vector(best.weights)
        buffers = learner.buffers.unflatten_vector(best.buffers)
        if len(best.weights) - learner.weights.shared >= MIN_SPILL_LENGTH:
            # A simulation holds several personal models for each owner.
            weights = {name: spill_array(values) for name, values in weights.items()}
        inherited_tensors = None
        if self.job.start_from:
            inherited_tensors = {
                name: values
                for name, values in _load_run_tensors(self.job.start_from).items()
                if name not in weights and name not in buffers
            }
        best_index = max(best.completed_rounds, 1) - 1
        learning_rate = log[best_index].learning_rate if log else learner.settings.lr
        assert learning_rate is not None
        losses = (entry.validation_loss for entry in log)
        return FittedNetwork(
            weights=weights,
            buffers=buffers,
            inherited_tensors=inherited_tensors,
            parameter_count=len(learner.weights.initial),
            shared_parameter_count=learner.weights.shared,
            best_round=best.completed_rounds,
            learning_rate=learning_rate,
            loss_curve=tuple(loss for loss in losses if loss is not None),
            skill_curve=tuple(entry.skill for entry in log if entry.skill),
        )


def _load_run_tensors(run_directory: Path) -> Arrays:
    """Return all tensors of the shared network in `run_directory`, by name."""
    try:
        model = read_shared_model(run_directory)
    except OSError, ValueError, KeyError, TypeError:
        model = None
    if not isinstance(model, FittedNetwork):
        raise SkerryError(
            "start_from must be the directory of a finished run of one network, "
            f"but {run_directory} is not."
        )
    return (model.inherited_tensors or {}) | model.weights | model.buffers
