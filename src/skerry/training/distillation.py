"""Mutual distillation between two copies of a network on one owner's examples, for fedkd."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from skerry.training.batched_optimizer import BatchedParameters, accumulate_tensor, seed_torch_rng
from skerry.training.data_loader import OwnerBatchSampler
from skerry.training.engine import TrainingEngine
from skerry.training.torch_compat import CONVOLUTION_TYPES
from skerry.training.torch_threads import lock_torch_state


def run_mutual_distillation(
    engine: TrainingEngine,
    sampler: OwnerBatchSampler,
    lr: float,
    weights: np.ndarray,
    buffers: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Train both rows of `weights` on `sampler`'s batches; return their weights and buffers."""
    learner, parameters = engine.learner, engine.paired_parameters
    results = np.empty_like(weights), np.empty((2, len(buffers)))
    with (
        lock_torch_state(learner.threads),
        torch.no_grad(),
        _capture_hidden_state(learner.module) as hidden,
    ):
        learner.module.train()
        parameters.write_slot("weights", weights)
        parameters.write_slot("buffers", buffers)
        parameters.reset_optimizer(lr)
        for step_index, batch in enumerate(engine.loader.iter_batches([sampler], 1)):
            seed_torch_rng(sampler.seed + step_index, learner.device)
            _compute_distillation_gradients(
                parameters,
                hidden,
                *(tensor[0, : sampler.batch_sizes[step_index]] for tensor in batch),
            )
            parameters.apply_gradient()
        for slot, output in zip(("weights", "buffers"), results, strict=True):
            parameters.read_slot(slot, slice(2), output)
    return results


@torch.enable_grad()
def _compute_distillation_gradients(
    parameters: BatchedParameters, hidden: list[Tensor], x: Tensor, y: Tensor, loss_weights: Tensor
) -> None:
    learner, forward_results = parameters.learner, []
    names = [*learner.weights.tensors, *learner.buffers.tensors]
    weights = [
        [
            view[copy_index].clone().requires_grad_()
            for view in parameters.get_parameter_views("weights")
        ]
        for copy_index in (0, 1)
    ]
    for copy_index, copy_weights in enumerate(weights):
        # Cloned, as autograd would treat one copy's in-place update as an update of the other's.
        buffers = [tensor[copy_index].clone() for tensor in parameters.buffers]
        tensors = dict(zip(names, copy_weights + buffers, strict=True))
        output, penalty = learner.forward(x, partial(functional_call, learner.module, tensors))
        forward_results.append(
            (output, hidden[0].to(output.dtype), learner.loss(output, y, loss_weights), penalty)
        )
        for tensor, name in zip(parameters.buffers, learner.buffers.tensors, strict=True):
            tensor[copy_index] = tensors[name].detach()
    loss_sum = (forward_results[0][2] + forward_results[1][2]).detach().clamp_min(1e-8)
    for copy_index, (output, state, loss, penalty) in enumerate(forward_results):
        peer_output, peer_state = (
            tensor.detach() for tensor in forward_results[1 - copy_index][:2]
        )
        distance = (
            learner.loss.compute_divergence(output, peer_output)
            + (state - peer_state).square().mean()
        )
        total = loss + distance / loss_sum + (0 if penalty is None else penalty)
        gradients = torch.autograd.grad(total, weights[copy_index], allow_unused=True)
        for view, gradient in zip(
            parameters.get_parameter_views("gradient"), gradients, strict=True
        ):
            accumulate_tensor(view[copy_index], gradient, 0, 1)


@contextmanager
def _capture_hidden_state(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a one-item list holding the input of the last linear or convolution layer to run."""
    hidden = [torch.zeros(())]
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, (nn.Linear, *CONVOLUTION_TYPES)):
                hook = layer.register_forward_pre_hook(lambda _, x: hidden.__setitem__(0, x[0]))
                hooks.enter_context(hook)
        yield hidden
