"""LSTM and GRU layers for traces, as one kernel for all time steps and owners.

PyTorch's fused layers cannot be batched over owners, and unfused they are hundreds of small
kernels.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from skerry.training.torch_threads import MAX_TRACE_THREADS
from skerry.training.traced import recurrent_cells


class FusedRecurrentMode(TorchFunctionMode):
    """Runs float32 CPU `nn.LSTM` and `nn.GRU` layers, without projection or dropout, fused."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.lstm, torch.gru) and not kwargs and isinstance(args[3], bool):
            x, initial_state, weights, _, _, dropout, training, *_ = args
            projects = func is torch.lstm and initial_state[0].shape != initial_state[1].shape
            supported = (
                x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            )
            if supported and not projects and not (dropout and training):
                return _run_layers(x, initial_state, weights, *args[7:])
        return func(*args, **(kwargs or {}))


def _run_layers(
    x: Tensor, initial_state: Any, weights: Sequence[Tensor], bidirectional: bool, batch_first: bool
) -> tuple[Tensor, ...]:
    is_gru = isinstance(initial_state, Tensor)
    h, c = (initial_state, initial_state) if is_gru else initial_state
    weights_per_layer, direction_count = len(weights) // len(h), 1 + bidirectional
    x, final_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(0, len(h), direction_count):
        outputs = []
        for i in range(layer, layer + direction_count):
            gate_weights = _concatenate_gate_weights(
                is_gru, *weights[i * weights_per_layer : (i + 1) * weights_per_layer]
            )
            hidden_states, cell = _RecurrentFunction.apply(
                x.flip(0) if i > layer else x, gate_weights, h[i], c[i], is_gru
            )
            outputs.append(hidden_states.flip(0) if i > layer else hidden_states)
            final_states.append((hidden_states[-1], cell)[: 2 - is_gru])
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    output = x.transpose(0, 1) if batch_first else x
    return output, *map(torch.stack, zip(*final_states, strict=True))


def _concatenate_gate_weights(
    is_gru: bool, input_weights: Tensor, hidden_weights: Tensor, *biases: Tensor
) -> Tensor:
    """Return one matrix from [x, h, 1] to four gates.

    For a GRU, the last two are the input and hidden terms of the candidate.
    """
    hidden_size = hidden_weights.shape[1]
    bias_x, bias_h = (
        b[:, None] for b in biases or [hidden_weights.new_zeros(len(hidden_weights))] * 2
    )
    if is_gru:
        input_weights, bias_x = (
            functional.pad(tensor, (0, 0, 0, hidden_size)) for tensor in (input_weights, bias_x)
        )
        hidden_weights, bias_h = (
            torch.cat(
                [
                    tensor[:-hidden_size],
                    torch.zeros_like(tensor[:hidden_size]),
                    tensor[-hidden_size:],
                ]
            )
            for tensor in (hidden_weights, bias_h)
        )
    return torch.cat([input_weights, hidden_weights, bias_x + bias_h], 1)


class _RecurrentFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, h: Tensor, c: Tensor, is_gru: bool) -> Any:
        (steps, batch_size, input_size), hidden_size = x.shape, h.shape[1]
        gate_inputs = x.new_empty(steps + 1, input_size + hidden_size + 1, batch_size)
        gates = x.new_empty(steps, 4 * hidden_size, batch_size)
        states = x.new_empty(steps + 1, hidden_size, batch_size)
        gate_inputs[:, -1].fill_(1)
        gate_inputs[0, input_size:-1], states[0] = h.T, c.T
        torch.ops.skerry.run_forward_pass([x.mT, weights], [gate_inputs, gates, states], is_gru)
        ctx.saved = (weights, gate_inputs, gates, states)
        ctx.is_gru = is_gru
        ctx.input_size = input_size
        return gate_inputs[1:, input_size:-1].mT.contiguous(), states[-1].T

    @staticmethod
    def backward(ctx: Any, hidden_gradients: Tensor, cell_gradient: Tensor) -> Any:
        steps, batch_size, hidden_size = hidden_gradients.shape
        needs_input_gradient = ctx.needs_input_grad[0]
        x = hidden_gradients.new_empty(
            steps, ctx.input_size if needs_input_gradient else 1, batch_size
        )
        weights = hidden_gradients.new_zeros(ctx.saved[0].shape)
        h = hidden_gradients.new_zeros(hidden_size, batch_size)
        c = hidden_gradients.new_empty(hidden_size, batch_size).copy_(cell_gradient.T)
        torch.ops.skerry.run_backward_pass(
            [hidden_gradients.mT, *ctx.saved], [x, weights, h, c], ctx.is_gru
        )
        return x.mT if needs_input_gradient else None, weights, h.T, c.T, None


def _run_kernel(
    kernel: Callable[..., None], reads: list[Tensor], writes: list[Tensor], is_gru: bool
) -> None:
    """Run `kernel` on one owner's tensors, or split a leading owner axis across threads."""
    arrays = [tensor.contiguous().numpy(force=True) for tensor in reads + writes]
    first, *rest = _split_across_threads(
        arrays if reads[0].ndim == 4 else [tensor[None] for tensor in arrays]
    )
    futures = [_THREAD_POOL.submit(kernel, *chunk, is_gru) for chunk in rest]
    kernel(*first, is_gru)
    for future in futures:
        future.result()


def _split_across_threads(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    size = -(-len(arrays[0]) // torch.get_num_threads())
    return [
        [array[start : start + size] for array in arrays]
        for start in range(0, len(arrays[0]), size)
    ]


def _apply_vmap_rule(op: Any, info: Any, axes: Any, *args: Any) -> tuple[None, None]:
    def move_batch_axis_first(tensor: Tensor, axis: int | None) -> Tensor:
        return (
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
        )

    return op(
        *(list(map(move_batch_axis_first, args[i], axes[i], strict=False)) for i in (0, 1)), args[2]
    ), None


_THREAD_POOL = ThreadPoolExecutor(MAX_TRACE_THREADS)
_LIBRARY = torch.library.Library("skerry", "DEF")
for _name in ("run_forward_pass", "run_backward_pass"):
    _LIBRARY.define(f"{_name}(Tensor[] reads, Tensor(a!)[] writes, bool gru) -> ()")
    _LIBRARY.impl(_name, partial(_run_kernel, getattr(recurrent_cells, _name)), "CPU")
    _rule = partial(_apply_vmap_rule, getattr(torch.ops.skerry, _name))
    torch.library.register_vmap(f"skerry::{_name}", _rule, lib=_LIBRARY)
