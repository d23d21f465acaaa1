"""Local training for many owners: grouping them, and the loop over their batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from skerry.config.training import TrainingSettings
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.federation import OwnerContext
from skerry.storage.serialization import Arrays
from skerry.training.backend import BatchingCapabilities
from skerry.training.backend_selection import create_backend
from skerry.training.batched_optimizer import (
    AutogradEvaluator,
    Batch,
    BatchedParameters,
    GradientEvaluator,
)
from skerry.training.data_loader import BatchLoader, OwnerBatchSampler, collate_batches
from skerry.training.learner import Learner
from skerry.training.probes import detect_min_batch_size
from skerry.training.torch_compat import copy_tensors
from skerry.training.torch_threads import lock_torch_state, set_thread_count

StepFunction = Callable[[BatchedParameters], None]

MAX_EVALUATION_ROWS = 2048
"""An owner's loss is measured on at most this many evenly spaced examples."""
TARGET_GROUP_SIZE = 32
"""Owners that amortise a step's overhead. A larger group pays only if few of them finish early."""


class TrainingEngine:
    def __init__(
        self,
        learner: Learner,
        min_epoch_fraction: float = 0,
        scored_rows: Callable[[int], int] = lambda _: MAX_EVALUATION_ROWS,
    ) -> None:
        self._min_epoch_fraction, self.scored_rows = min_epoch_fraction, scored_rows
        self.learner, self.loader = learner, BatchLoader(learner)
        self.module_parameters = BatchedParameters(learner, 1)
        """The module's own weights and buffers, as a group of one owner."""
        self.backend = create_backend(self.module_parameters)
        self._min_batch_size = None if learner.has_batch_norm else 1

    @cached_property
    def paired_parameters(self) -> BatchedParameters:
        """Storage for two copies of the module, for mutual distillation."""
        return BatchedParameters(self.learner, 2)

    def iter_sampler_groups(
        self,
        data: Mapping[OwnerContext, Examples],
        settings: TrainingSettings,
        split: str,
        round: int,
    ) -> Iterator[list[OwnerBatchSampler]]:
        """Yield groups of samplers with equal batch size and similar step counts, longest first."""
        min_batch_size = self._get_min_batch_size(max(data.values(), key=len))
        if (settings.batch_size or 1) < min_batch_size:
            raise SkerryError("Batch normalisation needs a batch_size of at least 2.")
        samplers = [
            OwnerBatchSampler(
                owner, examples, settings, split, round, min_batch_size, self._min_epoch_fraction
            )
            for owner, examples in data.items()
        ]
        samplers.sort(key=lambda sampler: (-sampler.batch, -sampler.steps))
        start = 0
        while start < len(samplers):
            first = samplers[start]
            max_group_size = (
                self.backend.get_capabilities(first.rows, first.batch).max_group_size
                if first.steps
                else 0
            )
            group = [
                sampler
                for sampler in samplers[start : start + max_group_size]
                if sampler.batch == first.batch and 3 * sampler.steps >= first.steps
            ]
            if len(group) > TARGET_GROUP_SIZE and group[-1].steps < 0.9 * first.steps:
                group = group[:TARGET_GROUP_SIZE]
            if len(group) < 2 or not self.backend.get_batched_evaluator(
                len(group), first.rows, first.batch
            ):
                group = [first]
            yield group
            start += len(group)

    def run_local_steps(
        self,
        samplers: Sequence[OwnerBatchSampler],
        lr: float,
        step: StepFunction,
        slots: Arrays,
        read: Sequence[str] = (),
    ) -> Arrays:
        """Fill `slots`, and call `step` on each batch of a group from `iter_sampler_groups`.

        Return each owner's final `weights` and `buffers`, and the slots named in `read`.
        """
        learner, first = self.learner, samplers[0]
        capabilities = self.backend.capabilities or BatchingCapabilities()
        templates = dict.fromkeys(("weights", *read), learner.weights.initial)
        templates["buffers"] = learner.buffers.initial
        results = {
            slot: np.empty((len(samplers), len(vector)), vector.dtype)
            for slot, vector in templates.items()
        }
        batched = (
            self.backend.get_batched_evaluator(len(samplers), first.rows, first.batch)
            if samplers[1:]
            else None
        )
        thread_tuner = batched.thread_tuner if batched else None
        with lock_torch_state(1 if thread_tuner else learner.threads), torch.no_grad():
            evaluator = batched or self.backend.get_single_evaluator(
                first.rows, first.batch, first.steps
            )
            parameters, finished_owners = evaluator.parameters, _group_by_step_count(samplers)
            learner.module.train()
            for slot, values in slots.items():
                parameters.write_slot(slot, values)
            state_slots = [*slots, *parameters.reset_optimizer(lr)]
            seeds = np.resize(
                [sampler.seed if capabilities.uses_rng else 0 for sampler in samplers],
                parameters.owner_count,
            )
            # Autograd needs no padding, except to draw the same dropout masks as a batched step.
            padded = capabilities.supports_padding and (
                capabilities.uses_rng or not isinstance(evaluator, AutogradEvaluator)
            )
            partial_batches = {} if padded else _find_partial_batches(samplers)

            def collect_finished_results(steps: int) -> None:
                for slot, output in results.items() if steps in finished_owners else ():
                    parameters.read_slot(slot, finished_owners[steps], output)

            collect_finished_results(0)
            batches = self.loader.iter_batches(samplers, parameters.owner_count)
            for step_index, batch in enumerate(batches):
                step_seeds, partial_results = (seeds + step_index).tolist(), {}
                if step_index in partial_batches:
                    partial_results = self._run_partial_batches(
                        parameters,
                        samplers,
                        partial_batches[step_index],
                        batch,
                        step_seeds,
                        step,
                        state_slots,
                    )
                with thread_tuner or nullcontext():
                    if len(partial_results) < len(samplers):
                        _run_step(step, evaluator, batch, step_seeds)
                    else:
                        parameters.update_count = self.module_parameters.update_count
                    for owner_index, tensors in partial_results.items():
                        copy_tensors(parameters.get_owner_views(owner_index, state_slots), tensors)
                    collect_finished_results(step_index + 1)
        return results

    def iter_per_example_gradients(
        self, examples: Examples, indices: np.ndarray
    ) -> Iterator[Tensor]:
        """Yield the gradient of each example in `indices`, at the module's current weights."""
        if not len(indices):
            return
        single = self.module_parameters
        group_size = self.backend.get_capabilities(examples, 2).max_group_size
        batched = (
            self.backend.get_batched_evaluator(group_size, examples, 1) if group_size else None
        )
        evaluator = batched or AutogradEvaluator(single)
        parameters = evaluator.parameters
        parameters.write_slot("weights", single["weights"].cpu().numpy().copy())
        self.learner.module.train()
        for start in range(0, len(indices), parameters.owner_count):
            chunk = indices[start : start + parameters.owner_count]
            index = np.resize(chunk, (parameters.owner_count, 1))
            sizes = np.ones((1, parameters.owner_count), int)
            batch = [
                tensor[0] for tensor in collate_batches(self.learner, [examples], [index], sizes)
            ]
            parameters.write_slot("buffers", self.learner.buffers.initial)
            evaluator.load_batch(batch, torch.randint(2**31, [parameters.owner_count]).tolist())
            evaluator.compute_gradients()
            evaluator.accumulate_gradients("example", 0, 1)
            views = [
                view.reshape(parameters.owner_count, -1)
                for view in parameters.get_parameter_views("example")
            ]
            yield torch.cat(views, 1)[: len(chunk)]

    def _get_min_batch_size(self, examples: Examples) -> int:
        if self._min_batch_size is None and len(examples):
            self._min_batch_size = detect_min_batch_size(self.learner, examples)
        return self._min_batch_size or 1

    def _run_partial_batches(
        self,
        parameters: BatchedParameters,
        samplers: Sequence[OwnerBatchSampler],
        sizes: Mapping[int, int],
        batch: Batch,
        seeds: Sequence[int],
        step: StepFunction,
        state_slots: Sequence[str],
    ) -> dict[int, list[Tensor]]:
        """Run `step` separately for each owner in `sizes`, whose batch is partial.

        Return each such owner's `state_slots` after the step, by owner index.
        """
        single, results = self.module_parameters, {}
        set_thread_count(self.learner.threads)
        for owner_index, size in sizes.items():
            evaluator = self.backend.get_single_evaluator(samplers[owner_index].rows, size, 1)
            module_views = single.get_owner_views(0, state_slots)
            if parameters is not single:
                copy_tensors(module_views, parameters.get_owner_views(owner_index, state_slots))
                single.lr, single.update_count = parameters.lr, parameters.update_count
            owner_batch = [tensor[owner_index : owner_index + 1, :size] for tensor in batch]
            _run_step(step, evaluator, owner_batch, seeds[owner_index : owner_index + 1])
            results[owner_index] = (
                module_views
                if parameters is single
                else [tensor.clone() for tensor in module_views]
            )
        return results


def _run_step(
    step: StepFunction, evaluator: GradientEvaluator, batch: Batch, seeds: Sequence[int]
) -> None:
    evaluator.load_batch(batch, seeds)
    evaluator.parameters.evaluator = evaluator
    step(evaluator.parameters)


def _group_by_step_count(samplers: Sequence[OwnerBatchSampler]) -> dict[int, slice]:
    """Map each step count to the slice of `samplers` that finish there."""
    finished_owners, start = {}, 0
    for steps, run in groupby(sampler.steps for sampler in samplers):
        finished_owners[steps] = slice(start, start := start + len(list(run)))
    return finished_owners


def _find_partial_batches(samplers: Sequence[OwnerBatchSampler]) -> dict[int, dict[int, int]]:
    """Map each step index to the sizes of its partial batches, by owner index."""
    partial_batches: dict[int, dict[int, int]] = {}
    for owner_index, sampler in enumerate(samplers):
        for step_index in np.flatnonzero(sampler.batch_sizes < sampler.batch):
            partial_batches.setdefault(int(step_index), {})[owner_index] = int(
                sampler.batch_sizes[step_index]
            )
    return partial_batches
