"""Each owner's batches in a round, and their collation into tensors with an owner axis."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from skerry.config.training import TrainingSettings
from skerry.datasets.examples import Examples
from skerry.federation import OwnerContext, create_rng
from skerry.training.batched_optimizer import Batch
from skerry.training.learner import Learner

MAX_BLOCK_BYTES = 16 << 20
"""Examples are loaded in blocks of this size, so an owner's data may exceed memory."""
MAX_BATCH_CACHE_BYTES = 256 << 20
"""Limit of the cache of unshuffled batches, which are identical in every round."""


@dataclass(eq=False)
class OwnerBatchSampler:
    """One owner's batches in one round."""

    owner: OwnerContext
    rows: Examples
    settings: TrainingSettings
    split: str
    round: int
    min_batch_size: int = 1
    """The smallest batch that the module can train on. A shorter last batch is dropped."""
    min_epoch_fraction: float = 0
    """The fraction of an epoch that a round covers at least."""

    def __post_init__(self) -> None:
        settings, example_count = self.settings, len(self.rows)
        # A power of two for small owners, so that they share a few traced batch sizes.
        self.batch = min(settings.batch_size or 1, 1 << (example_count - 1).bit_length())
        self._epoch_steps = example_count // self.batch + (
            example_count % self.batch >= self.min_batch_size
        )
        self._epoch_steps *= example_count >= self.min_batch_size
        epoch_limit = self._epoch_steps * (settings.local_epochs or 1)
        self.steps = max(
            settings.local_steps or epoch_limit, int(self.min_epoch_fraction * self._epoch_steps)
        )
        if settings.local_epochs or not self._epoch_steps:
            self.steps = min(self.steps, epoch_limit)
        # Without shuffling, a round resumes the epoch where the previous round stopped.
        self.start_step = (
            0 if settings.shuffle else self.round * self.steps % max(self._epoch_steps, 1)
        )

    @cached_property
    def seed(self) -> int:
        return int(self._create_rng("draws").integers(2**31))

    @cached_property
    def batch_sizes(self) -> np.ndarray:
        """The number of examples in each batch."""
        return np.minimum(self.batch, len(self.rows) - self._batch_offsets)

    @cached_property
    def _batch_offsets(self) -> np.ndarray:
        return (self.start_step + np.arange(self.steps)) % max(self._epoch_steps, 1) * self.batch

    def sample_batch_indices(self) -> np.ndarray:
        """Return each batch's example indices, repeated to pad a partial batch."""
        indices = self._batch_offsets[:, None] + np.arange(self.batch) % self.batch_sizes[:, None]
        if not self.settings.shuffle:
            return indices
        rng = self._create_rng("order")
        for first in range(0, self.steps, self._epoch_steps):
            epoch = indices[first : first + self._epoch_steps]
            epoch[...] = self.rows.sample_indices(rng, int(epoch.max()) + 1)[epoch]
        return indices

    def _create_rng(self, purpose: str) -> np.random.Generator:
        return create_rng(self.settings.seed, purpose, self.split, self.round, self.owner.name)


class BatchLoader:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        # Never evicted: rounds read it cyclically, so an LRU cache that overflows would never hit.
        self._cache: dict[Hashable, list[Batch]] = {}
        self._free_bytes, self._example_bytes = MAX_BATCH_CACHE_BYTES, 0

    def iter_batches(
        self, samplers: Sequence[OwnerBatchSampler], owner_count: int
    ) -> Iterator[Batch]:
        """Yield each step's batch for `owner_count` owners.

        A sampler that has no batches left repeats its earlier ones.
        """
        settings = samplers[0].settings
        repeatable = (
            not settings.shuffle and not settings.local_steps and settings.participation == 1
        )
        key = (
            tuple((_IdentityKey(sampler.rows), sampler.steps) for sampler in samplers),
            owner_count,
        )
        if repeatable and key in self._cache:
            yield from self._cache[key]
            return
        first = samplers[0]
        if not first.steps:
            return
        batch_size = first.batch
        padded_samplers = [samplers[min(i, len(samplers) - 1)] for i in range(owner_count)]
        orders = [sampler.sample_batch_indices() for sampler in padded_samplers]
        if not self._example_bytes:
            self._example_bytes = (
                self._learner.get_inputs(first.rows, slice(1)).nbytes
                + 2 * first.rows.get_targets(slice(1)).nbytes
            )
        step_bytes = owner_count * batch_size * self._example_bytes
        cacheable = repeatable and step_bytes * first.steps <= self._free_bytes
        block_steps = first.steps if cacheable else max(1, MAX_BLOCK_BYTES // step_bytes)
        for start in range(0, first.steps, block_steps):
            steps = np.arange(start, min(start + block_steps, first.steps))
            indices = [order[steps % len(order)] for order in orders]
            sizes = np.stack(
                [sampler.batch_sizes[steps % sampler.steps] for sampler in padded_samplers]
            )
            block = collate_batches(
                self._learner, [sampler.rows for sampler in padded_samplers], indices, sizes
            )
            batches: list[Batch] = list(zip(*(tensor.unbind(1) for tensor in block), strict=True))
            if cacheable:
                self._cache[key] = batches
                self._free_bytes -= step_bytes * first.steps
            yield from batches


class _IdentityKey:
    """A cache key that compares `examples` by identity. The reference prevents reuse of its id."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __hash__(self) -> int:
        return id(self.examples)

    def __eq__(self, other: Any) -> bool:
        return self.examples is other.examples


def collate_batches(
    learner: Learner,
    owner_examples: Sequence[Examples],
    indices: Sequence[np.ndarray],
    sizes: np.ndarray,
) -> list[Tensor]:
    """Return inputs, targets and loss weights with leading axes owner, step and example.

    Only the first `sizes[owner, step]` examples of a batch have a nonzero loss weight.
    """
    shape = (len(owner_examples), *indices[0].shape)
    x = np.stack(
        [
            learner.get_inputs(examples, index.ravel())
            for examples, index in zip(owner_examples, indices, strict=True)
        ]
    )
    y = np.stack(
        [
            learner.loss.get_targets(examples, index.ravel())
            for examples, index in zip(owner_examples, indices, strict=True)
        ]
    )
    inputs, targets = (
        learner.to_tensor(array.reshape(*shape, *array.shape[2:])) for array in (x, y)
    )
    targets, observed_mask = learner.loss.mask_missing_targets(targets)
    unpadded_mask = learner.to_tensor(np.arange(shape[2]) < sizes[..., None])
    loss_weights = (observed_mask.reshape(*shape, -1) & unpadded_mask[..., None]).to(
        learner.weights.dtype
    )
    loss_weights /= loss_weights.sum((2, 3), keepdim=True).clamp_min(1)
    return [inputs, targets, loss_weights.view(targets.shape)]


def build_probe_batch(
    learner: Learner, examples: Examples, size: int, start: int = 0
) -> list[Tensor]:
    """Return a full batch of `size` evenly spaced `examples`, for probing the module."""
    indices = (start + np.arange(size)[None] * max(1, len(examples) // size)) % len(examples)
    return [
        tensor[0, 0]
        for tensor in collate_batches(learner, [examples], [indices], np.array([[size]]))
    ]
