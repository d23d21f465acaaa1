"""The parameters of several owners in one tensor, and one optimiser step for all of them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from skerry.training.learner import Learner
from skerry.training.torch_compat import run_adamw_step
from skerry.training.torch_threads import ThreadCountTuner

Batch = Sequence[Tensor]
"""Inputs, targets and the loss weight of each target, each with a leading owner axis."""


class GradientEvaluator(Protocol):
    """Computes the gradient of each owner in `parameters`."""

    parameters: BatchedParameters
    thread_tuner: ThreadCountTuner | None
    """Set if the results are bit-identical for any thread count."""

    def load_batch(self, batch: Batch, seeds: Sequence[int]) -> None:
        """Set the next `batch` and each owner's dropout seed."""

    def compute_gradients(self) -> None:
        """Run every operation that reads the weights, so that they can then be overwritten."""

    def accumulate_gradients(self, slot: str, target_scale: float, scale: float) -> None:
        """Set `slot` to `target_scale * slot + scale * gradient`."""


class BatchedParameters:
    """Named slots, each holding one vector of the size of the weights for each owner.

    A slot is one flat tensor, so that a method's arithmetic is one kernel for all owners. Within it
    the owners' copies of a parameter are contiguous, so that a layer is one batched matrix product.
    With `owner_count` 1, the weights and buffers are the module's own.
    """

    def __init__(self, learner: Learner, owner_count: int) -> None:
        self.learner, self.owner_count = learner, owner_count
        self._size = owner_count * len(learner.flat)
        # Up to four threads then split a slot at SIMD vector boundaries, so rounding is unchanged.
        padded_size = self._size + -self._size % (12 * 32)
        self.slots = {
            "weights": learner.flat if owner_count == 1 else learner.flat.new_zeros(padded_size)
        }
        self.buffers = [
            buffer[None] if owner_count == 1 else buffer.new_zeros(owner_count, *buffer.shape)
            for buffer in learner.buffers.tensors.values()
        ]
        self.evaluator: GradientEvaluator = AutogradEvaluator(self)
        self.lr, self.update_count = 0.0, 0
        self._views: dict[object, list[Tensor]] = {}
        self._step_tensor = torch.zeros((), device=learner.device)

    def __getitem__(self, slot: str) -> Tensor:
        if slot not in self.slots:
            self.slots[slot] = torch.zeros_like(self.slots["weights"])
        return self.slots[slot]

    def get_parameter_views(self, slot: str) -> list[Tensor]:
        """Return a view of `slot` for each parameter, with a leading owner axis."""
        if slot == "buffers":
            return self.buffers
        if slot not in self._views:
            sizes = [self.owner_count * size for size in self.learner.weights.sizes]
            flat = self[slot][: self._size].split(sizes)
            self._views[slot] = [
                view.view(self.owner_count, *parameter.shape)
                for view, parameter in zip(flat, self.learner.parameters, strict=True)
            ]
        return self._views[slot]

    def write_slot(self, slot: str, values: np.ndarray) -> None:
        """Fill `slot` with one vector for all owners, or one each.

        Surplus owner indices get the last row of `values`.
        """
        values = np.atleast_2d(values)
        if 1 < len(values) < self.owner_count:
            values = values[np.minimum(np.arange(self.owner_count), len(values) - 1)]
        for view, source in self._pair_views(slot, torch.from_numpy(np.require(values, None, "W"))):
            view.copy_(source.round() if not view.is_floating_point() else source)

    def read_slot(self, slot: str, owners: slice, output: np.ndarray) -> None:
        for view, destination in self._pair_views(slot, torch.from_numpy(output[owners])):
            destination.copy_(view[owners])

    def get_owner_views(self, owner_index: int, slots: Sequence[str]) -> list[Tensor]:
        if (key := (owner_index, *slots)) not in self._views:
            self._views[key] = [
                view[owner_index] for slot in slots for view in self.get_parameter_views(slot)
            ]
        return self._views[key]

    def reset_optimizer(self, lr: float) -> list[str]:
        """Reset the optimiser for a new round, and return the names of its state slots."""
        self.lr, self.update_count = lr, 0
        moments = ["mean", "square"] if self.learner.settings.optimizer == "adam" else []
        for slot in moments:
            self[slot].zero_()
        return moments

    def add_gradient(self, slot: str, target_scale: float = 0, scale: float = 1) -> None:
        self.evaluator.compute_gradients()
        self.evaluator.accumulate_gradients(slot, target_scale, scale)

    def run_optimizer_step(
        self, pull: float = 0, offset: str | None = None, tally: str | None = None
    ) -> None:
        """Take one step along `gradient + pull * weights + offset`.

        `offset` and `tally` name slots. The unmodified gradient is added to `tally`.
        """
        settings, weights = self.learner.settings, self["weights"]
        if settings.optimizer == "sgd" and not tally:
            # The gradient goes straight into the weights and is never stored.
            target_scale = 1 - self.lr * (pull + (settings.weight_decay or 0))
            self.add_gradient("weights", target_scale, -self.lr)
            if offset:
                weights.add_(self[offset], alpha=-self.lr)
            return
        self.add_gradient("gradient")
        if tally:
            self[tally].add_(self["gradient"])
        self.apply_gradient(pull, offset)

    def apply_gradient(self, pull: float = 0, offset: str | None = None) -> None:
        """Take the step of `run_optimizer_step` with the gradient in the slot "gradient"."""
        weights, gradient = self["weights"], self["gradient"]
        decay = self.learner.settings.weight_decay or 0
        if pull:
            gradient.add_(weights, alpha=pull)
        if offset:
            gradient.add_(self[offset])
        if self.learner.settings.optimizer == "sgd":
            weights.mul_(1 - self.lr * decay).add_(gradient, alpha=-self.lr)
            return
        self.update_count += 1
        step = self._step_tensor.fill_(self.update_count)
        run_adamw_step(weights, gradient, self["mean"], self["square"], step, self.lr, decay)

    def _pair_views(self, slot: str, vectors: Tensor) -> list[tuple[Tensor, Tensor]]:
        layout = self.learner.buffers if slot == "buffers" else self.learner.weights
        chunks = vectors.split(layout.sizes, 1) if layout.sizes else ()
        return [
            (view, chunk.view(len(chunk), *view.shape[1:]))
            for view, chunk in zip(self.get_parameter_views(slot), chunks, strict=True)
        ]


class AutogradEvaluator:
    """Runs autograd on the module itself, so `parameters` must have exactly one owner."""

    def __init__(self, parameters: BatchedParameters) -> None:
        self.parameters = parameters
        self.thread_tuner: ThreadCountTuner | None = None

    def load_batch(self, batch: Batch, seeds: Sequence[int]) -> None:
        self._batch, self._seed = [tensor[0] for tensor in batch], seeds[0]

    def compute_gradients(self) -> None:
        seed_torch_rng(self._seed, self.parameters.learner.device)
        self._gradients = self.parameters.learner.compute_gradients(*self._batch)

    def accumulate_gradients(self, slot: str, target_scale: float, scale: float) -> None:
        for view, gradient in zip(
            self.parameters.get_parameter_views(slot), self._gradients, strict=True
        ):
            accumulate_tensor(view, gradient, target_scale, scale)


def accumulate_tensor(
    target: Tensor, term: Tensor | None, target_scale: float, scale: float
) -> None:
    if target_scale != 1:
        target.mul_(target_scale) if target_scale else target.zero_()
    if term is not None:
        target.add_(term.to_dense() if term.is_sparse else term, alpha=scale)


def seed_torch_rng(seed: int, device: torch.device) -> None:
    # torch.manual_seed visits every kind of device, and takes longer than a small step.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
