"""Trial runs that detect a module's properties without changing its weights or buffers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from skerry.datasets.examples import Examples
from skerry.training.batched_optimizer import seed_torch_rng
from skerry.training.learner import Learner
from skerry.training.torch_compat import copy_tensors
from skerry.training.torch_threads import lock_torch_state

log = logging.getLogger("skerry.models.networks")  # the name in docs/networks.md


def create_probe_weights(learner: Learner, seed: int) -> np.ndarray:
    """Return the initial weights with noise added, as a zero weight would mask earlier layers."""
    initial = learner.weights.initial
    noise = np.random.default_rng(seed).random(len(initial), np.float32)
    return initial * (0.8 + 0.4 * noise) + 0.01 * noise


@contextmanager
def use_probe_weights(learner: Learner) -> Iterator[None]:
    """Load probe weights in training mode, and restore the weights and buffers on exit."""
    with lock_torch_state(1), torch.no_grad():
        tensors = [learner.flat, *learner.buffers.tensors.values()]
        saved = [tensor.clone() for tensor in tensors]
        learner.load_vectors(create_probe_weights(learner, 0), learner.buffers.initial).train()
        try:
            yield
        finally:
            copy_tensors(tensors, saved)


def run_probe[T](learner: Learner, probe: Callable[[], T]) -> T | None:
    """Return the result of `probe`, or None if it raises. Training reports a module's errors."""
    with use_probe_weights(learner):
        try:
            return probe()
        except Exception:
            log.debug("A probe of the module failed", exc_info=True)
            return None


def detect_min_batch_size(learner: Learner, examples: Examples) -> int:
    """Return 2 if the module cannot train on one example, as with batch normalisation, else 1."""
    x = learner.to_tensor(learner.get_inputs(examples, slice(1)))
    return 1 if run_probe(learner, lambda: learner.forward(x)) else 2


def detect_rng_use(learner: Learner, x: Tensor) -> bool:
    """Return whether a forward pass on `x` advances the device's random number generator."""

    def get_rng_state() -> Tensor:
        if learner.device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(learner.device).get_rng_state(learner.device)

    initial_state = get_rng_state()
    learner.forward(x)
    return not initial_state.equal(get_rng_state())


def detect_padding_support(learner: Learner, x: Tensor, uses_rng: bool) -> bool:
    """Return whether padding a batch with zero-weight examples leaves its gradient unchanged.

    That requires an elementwise loss, no auxiliary loss, no buffer updates, and an output for each
    example of `x` that is independent of the other examples.
    """
    half = len(x) // 2

    def run_seeded_forward(x: Tensor) -> Tensor:
        seed_torch_rng(0, learner.device)
        return learner.forward(x)[0]

    buffers = learner.buffers.tensors.values()
    initial_buffers = [buffer.clone() for buffer in buffers]
    if not learner.loss.elementwise or learner.forward(x)[1] is not None:
        return False
    if not all(map(torch.equal, initial_buffers, buffers, strict=False)):
        return False
    try:
        # Each half with the other half replaced, under the same random numbers.
        first = run_seeded_forward(torch.cat([x[:half], x[:1].expand_as(x[half:])]))[:half]
        second = run_seeded_forward(torch.cat([x[-1:].expand_as(x[:half]), x[half:]]))[half:]
        expected = run_seeded_forward(x)
        # Identical examples would mask any dependence between them.
        independent = is_close(torch.cat([first, second]), expected, 1e-5) and not (x == x[0]).all()
        # Each half alone. Its random numbers would differ, so evaluation mode disables dropout.
        learner.module.train(not uses_rng)
        return independent and is_close(
            torch.cat([*map(run_seeded_forward, x.chunk(2))]), run_seeded_forward(x), 1e-5
        )
    except ValueError, RuntimeError:
        return False


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the norm of the difference is within `tolerance`, relative to `expected`."""
    return actual.shape == expected.shape and (
        actual.equal(expected) or bool((actual - expected).norm() <= tolerance * expected.norm())
    )
