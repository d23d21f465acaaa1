"""Groups of owners that train in one batched computation."""

from collections.abc import Callable, Iterator, Sequence
from copy import replace

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import get_examples
from skerry.federation import OwnerContext
from skerry.storage.serialization import Arrays
from skerry.training.batched_optimizer import BatchedParameters
from skerry.training.data_loader import OwnerBatchSampler
from skerry.training.engine import TrainingEngine
from skerry.training.owner_memory import (
    append_private_values,
    build_memory_key,
    copy_or_spill_vector,
    load_shared_weights,
    save_best_private_state,
)
from skerry.training.requests import RoundRequest


class OwnerGroup:
    """Its arrays have a row for each owner, or are one vector if that is the same for all."""

    def __init__(
        self, engine: TrainingEngine, samplers: list[OwnerBatchSampler], request: RoundRequest
    ) -> None:
        self.engine, self.samplers, self.request = engine, samplers, request
        self.owners = [sampler.owner for sampler in samplers]
        self.shared_weight_count = len(request.weights)
        self.step_counts = np.array([max(sampler.steps, 1) for sampler in samplers])
        example_counts = [len(sampler.rows) * sampler.rows.weight for sampler in samplers]
        self.shares = np.array(example_counts) / request.total_example_count
        self.weights = self._build_initial_vectors("weights", request.weights)
        self.buffers = self._build_initial_vectors("buffers", request.buffers)

    def run_local_steps(
        self,
        step: Callable[[BatchedParameters], None],
        output_slots: Sequence[str] = (),
        **slots: np.ndarray,
    ) -> Arrays:
        """Fill `slots` and call `step` per batch. Return weights, buffers and `output_slots`."""
        slots = {"weights": self.weights, "buffers": self.buffers} | slots
        learning_rate = self.request.learning_rate
        return self.engine.run_local_steps(self.samplers, learning_rate, step, slots, output_slots)

    def compute_updates(self, trained: Arrays) -> Arrays:
        """Store the private part of `trained`, and turn its shared part into updates in place."""
        request = self.request
        if request.best_round is not None:
            for owner in self.owners:
                save_best_private_state(owner, self.engine, request.best_round, request.round_index)
        for name, initial, shared_count in (
            ("weights", self.weights, len(request.weights)),
            ("buffers", self.buffers, len(request.buffers)),
        ):
            if shared_count < initial.shape[-1]:
                self.store_owner_vectors(name, trained[name][:, shared_count:])
            update, initial = trained[name][:, :shared_count], initial[..., :shared_count]
            # A constant buffer may be infinite, as in an attention mask.
            update -= initial if name == "weights" else np.where(np.isinf(initial), 0, initial)
            trained[name] = update if name == "weights" else np.where(np.isinf(initial), 0, update)
        if self.engine.learner.has_spatial_weights:
            # Weight decay and control variates also change weights outside the owner's region.
            trained["weights"] *= self.compute_coverage_masks()
        return trained

    def compute_coverage_masks(self) -> np.ndarray:
        learner = self.engine.learner
        return np.stack([learner.compute_coverage_mask(sampler.rows) for sampler in self.samplers])

    def load_owner_vectors(self, name: str, default: np.ndarray) -> np.ndarray:
        key = build_memory_key(self.engine, name)
        defaults = np.broadcast_to(default, (len(self.owners), default.shape[-1]))
        return np.stack(
            [owner.memory.get(key, row) for owner, row in zip(self.owners, defaults, strict=True)]
        )

    def store_owner_vectors(self, name: str, values: np.ndarray) -> None:
        for owner, row in zip(self.owners, values, strict=True):
            owner.memory[build_memory_key(self.engine, name)] = copy_or_spill_vector(row)

    def pad_shared_vector(self, shared: np.ndarray) -> np.ndarray:
        """Return `shared` with zeros appended for the private weights."""
        private_count = self.weights.shape[-1] - self.shared_weight_count
        if not private_count:
            return shared
        return np.pad(shared, [(0, 0)] * (shared.ndim - 1) + [(0, private_count)])

    def _build_initial_vectors(self, name: str, shared: np.ndarray) -> np.ndarray:
        if len(getattr(self.engine.learner, name).initial) == len(shared):
            return append_private_values(self.owners[0], self.engine, name, shared)
        return np.stack(
            [append_private_values(owner, self.engine, name, shared) for owner in self.owners]
        )


def iter_owner_groups(
    owners: Sequence[OwnerContext], request: RoundRequest, settings: TrainingSettings | None = None
) -> Iterator[OwnerGroup]:
    """Yield `owners` in groups that can be batched. `settings` overrides the engine's."""
    engine = request.engine_spec.get_engine(owners[0])
    if (weights := load_shared_weights(owners[0], engine, request)) is not request.weights:
        request = replace(request, weights=weights, ranks=None, weight_cache="off")
    examples = {owner: get_examples(owner, request.examples) for owner in owners}
    for samplers in engine.iter_sampler_groups(
        examples, settings or engine.learner.settings, request.examples.split, request.round_index
    ):
        yield OwnerGroup(engine, samplers, request)
