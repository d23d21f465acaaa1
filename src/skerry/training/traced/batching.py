"""One owner's recorded gradient, vectorised over a group of owners and optimised for replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor

from skerry.training.batched_optimizer import (
    Batch,
    BatchedParameters,
    accumulate_tensor,
    seed_torch_rng,
)
from skerry.training.learner import Learner
from skerry.training.torch_compat import copy_tensors
from skerry.training.torch_threads import ThreadCountTuner
from skerry.training.traced.kernels import KERNEL_OVERRIDES
from skerry.training.traced.tracing import (
    NotReplayableError,
    RecordedOp,
    aten,
    collect_tensors,
    eliminate_dead_ops,
    get_storage_pointer,
    get_view_key,
    iter_input_dependent_ops,
    map_tensors,
    record_ops,
    reuse_buffers,
)

MAX_TRACE_BYTES = 24 << 20
"""Above this working memory for a step, arithmetic outweighs the overhead that tracing saves."""

KernelCall = Callable[[], Any]

# C++ prints this warning for each kernel that vmap loops over, and users cannot act on it.
torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]


class GradientTrace:
    """The recorded operations of one owner's gradient, for one batch shape."""

    def __init__(self, learner: Learner, batch: Sequence[Tensor]) -> None:
        self.learner, self.batch = learner, [tensor.clone() for tensor in batch]
        buffers = list(learner.buffers.tensors.values())
        self.inputs = [*self.batch, *learner.parameters, *buffers]
        attributes = _collect_scalar_attributes(learner.module)
        saved_buffers = [buffer.clone() for buffer in buffers]
        # oneDNN's recurrent layers are single kernels that cannot be batched.
        onednn: Any = torch.backends.mkldnn
        enabled, onednn.enabled = onednn.enabled, False
        try:
            with _select_fusion_mode(learner.module):
                ops, self.gradients = record_ops(
                    lambda: learner.compute_gradients(*self.batch), MAX_TRACE_BYTES
                )
        finally:
            onednn.enabled = enabled
            for buffer, values in zip(buffers, saved_buffers, strict=True):
                buffer.copy_(values)
        if _collect_scalar_attributes(learner.module) != attributes:
            raise NotReplayableError("the module keeps state in Python")
        self._recorded = ops  # keeps storages alive, as their addresses identify tensors
        self.ops = list(
            iter_input_dependent_ops(
                eliminate_dead_ops(ops, collect_tensors(self.gradients) + buffers), self.inputs
            )
        )
        self.random_ops = [op for op in self.ops if op.is_random]
        if any(
            op.reads - op.writes or len(collect_tensors(op.result)) > 1 for op in self.random_ops
        ):
            raise NotReplayableError("the module's random numbers depend on the data")

    def replay_ops(self, *inputs: Tensor) -> list[Tensor]:
        """Return the gradients for new `inputs`, which end with each random operation's result."""
        values = dict(zip(map(get_view_key, self.inputs), inputs, strict=False))
        random_results = iter(inputs[len(self.inputs) :])
        variable_storages = set(map(get_storage_pointer, self.inputs))

        def resolve_tensor(tensor: Tensor) -> Tensor:
            return (
                values[get_view_key(tensor)]
                if get_storage_pointer(tensor) in variable_storages
                else tensor
            )

        for op in self.ops:
            if op.is_random:
                result = next(random_results)
            elif not op.reads:
                result = inputs[0].new_empty(op.result.shape, dtype=op.result.dtype)
                if "empty" not in op.name:
                    result.copy_(op.kernel(*op.args, **op.kwargs))
            else:
                args, kwargs = map_tensors(resolve_tensor, (op.args, op.kwargs))
                result = KERNEL_OVERRIDES.get(op.kernel, op.kernel)(*args, **kwargs)
            old, new = (r if isinstance(r, tuple | list) else [r] for r in (op.result, result))
            values |= {get_view_key(a): b for a, b in zip(old, new, strict=True) if a is not None}
            variable_storages |= op.writes
        return [resolve_tensor(gradient) for gradient in collect_tensors(self.gradients)]


def _select_fusion_mode(module: torch.nn.Module) -> AbstractContextManager[Any]:
    if not any(isinstance(layer, torch.nn.LSTM | torch.nn.GRU) for layer in module.modules()):
        return nullcontext()
    from skerry.training.traced.recurrent import FusedRecurrentMode  # Numba takes a while to load

    return FusedRecurrentMode()


def _collect_scalar_attributes(module: torch.nn.Module) -> list[Any]:
    scalar_types = (int, float, str)
    return [
        value
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, scalar_types)
    ]


class TracedEvaluator:
    """A `GradientEvaluator` that replays `trace` for every owner in `parameters`."""

    def __init__(self, trace: GradientTrace, parameters: BatchedParameters) -> None:
        self.parameters, self._device = parameters, trace.learner.device
        self.thread_tuner: ThreadCountTuner | None = None
        self._batch = [torch.stack([tensor] * parameters.owner_count) for tensor in trace.batch]
        random_results = [
            _allocate_batched_like(op.result, parameters.owner_count) for op in trace.random_ops
        ]
        self._random_calls = [
            [
                _build_random_call(op, results[owner_index])
                for op, results in zip(trace.random_ops, random_results, strict=True)
            ]
            for owner_index in range(parameters.owner_count if random_results else 0)
        ]
        inputs = [
            *self._batch,
            *parameters.get_parameter_views("weights"),
            *parameters.buffers,
            *random_results,
        ]
        saved_buffers = [buffer.clone() for buffer in parameters.buffers]
        try:
            self._seeds: Sequence[int] = range(parameters.owner_count)
            self._run_random_ops()
            ops, gradients = record_ops(lambda: torch.vmap(trace.replay_ops)(*inputs))
        finally:
            for buffer, values in zip(parameters.buffers, saved_buffers, strict=True):
                buffer.copy_(values)
        ops = [
            op
            for op in iter_input_dependent_ops(
                eliminate_dead_ops(ops, gradients + parameters.buffers), inputs
            )
            if op.writes
        ]
        products = _find_deferrable_matmuls(ops, gradients, parameters["weights"])
        remaining = iter(
            zip(
                gradients,
                (products.get(get_storage_pointer(tensor)) for tensor in gradients),
                strict=True,
            )
        )
        self._terms = [
            None if tensor is None else _get_gradient_operands(*next(remaining))
            for tensor in trace.gradients
        ]
        ops = [op for op in ops if op not in products.values()]
        self.working_bytes = reuse_buffers(ops, collect_tensors(self._terms))
        self._calls = [op.build_replay_call() for op in ops]
        # Bounded, because a learning rate schedule gives a new scale in each round.
        self._accumulation_calls: FIFOCache[tuple[str, float, float], list[KernelCall]]
        self._accumulation_calls = FIFOCache(maxsize=9)

    def load_batch(self, batch: Batch, seeds: Sequence[int]) -> None:
        copy_tensors(self._batch, list(batch))
        self._seeds = seeds

    def compute_gradients(self) -> None:
        self._run_random_ops()
        for call in self._calls:
            call()

    def accumulate_gradients(self, slot: str, target_scale: float, scale: float) -> None:
        key = slot, target_scale, scale
        if key not in self._accumulation_calls:
            pairs = zip(self.parameters.get_parameter_views(slot), self._terms, strict=True)
            self._accumulation_calls[key] = [
                _build_accumulation_call(*pair, target_scale, scale) for pair in pairs
            ]
        for call in self._accumulation_calls[key]:
            call()

    def _run_random_ops(self) -> None:
        for calls, seed in zip(self._random_calls, self._seeds, strict=False):
            seed_torch_rng(seed, self._device)
            for call in calls:
                call()


def _get_gradient_operands(gradient: Tensor, product: RecordedOp | None) -> list[Tensor]:
    """Return `[gradient]`, or the two matrices of its deferred `product`."""
    if product is None:
        return [gradient.detach()]
    a, b = product.args
    return [a, b] if gradient.is_contiguous() else [b.mT, a.mT]


def _build_accumulation_call(
    target: Tensor, term: list[Tensor] | None, target_scale: float, scale: float
) -> KernelCall:
    if term and len(term) == 2:
        a, b = term
        return partial(
            target.view(len(a), a.shape[1], -1).baddbmm_, a, b, beta=target_scale, alpha=scale
        )
    if term and target_scale == 1:
        return partial(target.add_, term[0], alpha=scale)
    if term and target_scale == 0:
        return partial(torch.mul, term[0], scale, out=target)
    return partial(accumulate_tensor, target, term[0] if term else None, target_scale, scale)


def _allocate_batched_like(tensor: Tensor, owner_count: int) -> Tensor:
    """Allocate `owner_count` tensors with the strides of `tensor`, to keep the order of draws."""
    return tensor.new_empty_strided(
        (owner_count, *tensor.shape), (tensor.numel(), *tensor.stride())
    )


def _build_random_call(op: RecordedOp, output: Tensor) -> KernelCall:
    if op.allocated:
        return lambda: output.copy_(op.kernel(*op.args, **op.kwargs))
    return partial(op.kernel._op, output, *op.args[1:], **op.kwargs)


def _find_deferrable_matmuls(
    ops: list[RecordedOp], gradients: list[Tensor], weights: Tensor
) -> dict[int, RecordedOp]:
    """Return, by storage, the matrix products whose result is a gradient and has no other use.

    They are deferred and accumulate directly into their target, which saves two passes over memory.
    """
    products, written, read = {}, {get_storage_pointer(weights)}, set[int]()
    counts = Counter(map(get_storage_pointer, gradients))
    unique_gradients = {
        get_storage_pointer(tensor): tensor
        for tensor in gradients
        if counts[get_storage_pointer(tensor)] == 1
    }
    for op in reversed(ops):
        if op.kernel is aten.bmm.default and not (op.reads & written or op.writes & read):
            gradient = unique_gradients.get(get_storage_pointer(op.result))
            if gradient is not None and (
                get_view_key(gradient) == get_view_key(op.result.mT)
                or (gradient.is_contiguous() and gradient.numel() == op.result.numel())
            ):
                products[get_storage_pointer(gradient)] = op
        written |= op.writes
        read |= op.reads
    return products
