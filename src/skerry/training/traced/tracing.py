"""Record the kernels of one owner's gradient, and turn them into calls that can be replayed.

For a small network, Python, autograd and allocation take nearly all of a step's time. A replay has
none of them: each tensor has a fixed address, so views are free and kernels write in place.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_VALUE_EXPORT_METHODS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotReplayableError(Exception):
    """The recorded operations would be different for other input values."""


class TraceTooLargeError(Exception):
    """The results of the recorded operations exceed the memory limit."""


def get_storage_pointer(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for identical views of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def collect_tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in collect_tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor in `tree`.

    PyTorch's `tree_map_only` would dominate the tracing time.
    """
    if isinstance(tree, dict):
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_tensors(function, item) for item in tree]
    return function(tree) if isinstance(tree, Tensor) else tree


@dataclass(eq=False)
class RecordedOp:
    kernel: Any
    args: Any
    kwargs: Any
    result: Any
    is_random: bool = False

    def __post_init__(self) -> None:
        self.name: str = self.kernel.overloadpacket.__name__
        self.inputs = collect_tensors((self.args, self.kwargs))
        input_storages = set(map(get_storage_pointer, self.inputs))
        self.allocated = [
            tensor
            for tensor in collect_tensors(self.result)
            if get_storage_pointer(tensor) not in input_storages
        ]
        names, written = _get_argument_names(self.kernel)
        values = {**dict(zip(names, self.args, strict=False)), **self.kwargs}
        mutated = [values.get(name) for name in written]
        if self.name == "native_batch_norm" and values["training"]:  # not declared in its schema
            mutated += [values["running_mean"], values["running_var"]]
        self.mutated = collect_tensors(mutated)
        self.writes = set(map(get_storage_pointer, self.allocated + self.mutated))
        shape_only = self.name.endswith("_like") or self.name.startswith("new_")
        self.reads = set() if shape_only else input_storages

    def build_replay_call(self) -> Callable[[], Any]:
        """Return a call that reruns the operation into its recorded output tensors."""
        if not self.allocated:
            return _bind_kernel(self.kernel, self.args, self.kwargs, {})
        # Only for a single result: the out variant of batch normalisation adds to its outputs.
        if isinstance(self.result, Tensor) and (
            variant := _find_overload(self.kernel, self.name, True)
        ):
            return _bind_kernel(
                variant, self.args, self.kwargs, {_get_out_argument_names(variant)[0]: self.result}
            )
        if self.kernel is aten.clone.default:
            return partial(self.result.copy_, self.args[0])
        if "empty" in self.name:
            return lambda: None
        if "zeros" in self.name and not self.reads:
            return self.result.zero_
        compute = partial(self.kernel._op, *self.args, **self.kwargs)
        if isinstance(self.result, Tensor):
            return lambda: self.result.copy_(compute())
        outputs = [(i, old) for i, old in enumerate(self.result) if old is not None]

        def replay_multiple_outputs() -> None:
            new = compute()
            for i, old in outputs:
                old.copy_(new[i])

        return replay_multiple_outputs


def _bind_kernel(
    kernel: Any, args: Any, kwargs: Any, outputs: dict[str, Tensor]
) -> Callable[[], Any]:
    """Bind `kernel` to its arguments and `outputs`.

    It uses PyTorch's Python binding, which parses arguments in half the time, if that dispatches to
    the same kernel.
    """
    name = kernel.overloadpacket.__name__
    namespaces = [Tensor] if not outputs else [torch._C._VariableFunctions, torch._C._nn]
    if namespace := next((candidate for candidate in namespaces if hasattr(candidate, name)), None):
        out = {"out": next(iter(outputs.values()))} if outputs else {}
        call = partial(getattr(namespace, name), *args, **kwargs, **out)
        with suppress(TypeError), _DryRunMode() as dry_run:
            call()
        if dry_run.kernels == [kernel]:
            return call
    return partial(kernel._op, *args, **kwargs, **outputs)


@cache
def _get_argument_names(kernel: Any) -> tuple[list[str], list[str]]:
    """Return the names of all arguments of `kernel`, and of those that it mutates."""
    arguments = kernel._schema.arguments
    written = [
        argument.name
        for argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [argument.name for argument in arguments], written


@cache
def _find_overload(kernel: Any, name: str, has_out: bool) -> Any:
    """Return the non-generated overload of `name` with the inputs of `kernel`, or None."""

    def list_input_arguments(op: Any) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type))
            for argument in op._schema.arguments
            if not argument.is_out
        ]

    packet = getattr(getattr(torch.ops, kernel.namespace), name)
    for candidate in (getattr(packet, overload) for overload in packet.overloads()):
        matches = (
            list_input_arguments(candidate) == list_input_arguments(kernel)
            and bool(_get_out_argument_names(candidate)) == has_out
        )
        if matches and torch.Tag.generated not in candidate.tags:
            return candidate
    return None


def _get_out_argument_names(kernel: Any) -> list[str]:
    return [argument.name for argument in kernel._schema.arguments if argument.is_out]


class _EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports Dynamo, which takes longer than a small job


class _DryRunMode(_EagerDispatchMode):
    """Records the kernels that a call dispatches to, without running them."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.kernels.append(func)
        return collect_tensors((kwargs, args))[0]


class _RecordingMode(_EagerDispatchMode):
    def __init__(self, max_bytes: float) -> None:
        super().__init__()
        self.ops: list[RecordedOp] = []
        self.free_bytes = max_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_data_dependent(func, args):
            raise NotReplayableError(f"{func} has a data-dependent result or shape")
        if func is aten.lift_fresh.default:
            func = aten.clone.default  # a literal must be reset on each replay
        # Detached aliases keep the current shapes, which a later `squeeze_` would change.
        before, keyword_aliases = map_tensors(Tensor.detach, (args, kwargs))
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        state = torch.get_rng_state() if seeded else None
        result = func(*args, **kwargs)
        is_random = state is not None and not (
            all(tensor.is_cpu for tensor in collect_tensors(result))
            and state.equal(torch.get_rng_state())
        )
        if torch.Tag.inplace_view in func.tags:
            func = _find_overload(
                func, func.overloadpacket.__name__.removesuffix("_"), has_out=False
            )
        op = RecordedOp(
            func, before, keyword_aliases, map_tensors(Tensor.detach, result), is_random
        )
        self.ops.append(op)
        self.free_bytes -= sum(tensor.nbytes for tensor in op.allocated)
        if self.free_bytes < 0:
            raise TraceTooLargeError
        return result


def _is_data_dependent(kernel: Any, args: Any) -> bool:
    if kernel is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in collect_tensors(args[1]))
    return not _DATA_DEPENDENT_TAGS.isdisjoint(kernel.tags)


class _ValueExportGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VALUE_EXPORT_METHODS:
            raise NotReplayableError(f"{func} exports tensor values from PyTorch")
        return func(*args, **(kwargs or {}))


def record_ops(
    function: Callable[[], Any], max_bytes: float = np.inf
) -> tuple[list[RecordedOp], Any]:
    """Call `function`, and return the operations that it ran and its result."""

    def get_rng_states() -> tuple[Any, ...]:
        state: Any = np.random.get_state()
        return random.getstate(), state[1].tobytes(), state[2:]

    before = get_rng_states()
    with _ValueExportGuard(), _RecordingMode(max_bytes) as recorder:
        result = function()
    if get_rng_states() != before:
        raise NotReplayableError("the module draws random numbers outside PyTorch")
    return recorder.ops, result


def eliminate_dead_ops(ops: Sequence[RecordedOp], outputs: Sequence[Tensor]) -> list[RecordedOp]:
    """Return the operations that `outputs` depend on, including views, and every random one."""
    live, live_ops = set(map(get_storage_pointer, outputs)), []
    for op in reversed(ops):
        if op.is_random or live & (op.writes or op.reads):
            live_ops.append(op)
            live |= op.reads
    return live_ops[::-1]


def iter_input_dependent_ops(
    ops: Sequence[RecordedOp], inputs: Sequence[Tensor]
) -> Iterator[RecordedOp]:
    """Yield the operations to rerun when `inputs` change. The others' results stay valid."""
    variable_storages = set(map(get_storage_pointer, inputs))
    known_storages = variable_storages | {
        get_storage_pointer(tensor) for op in ops for tensor in op.allocated
    }
    variable_storages |= {get_storage_pointer(tensor) for op in ops for tensor in op.mutated}
    if not variable_storages <= known_storages:
        raise NotReplayableError("the module mutates a tensor that is not a parameter or buffer")
    for op in ops:
        if op.is_random or variable_storages & (op.reads | op.writes):
            variable_storages |= op.writes
            yield op


def reuse_buffers(ops: Sequence[RecordedOp], outputs: Sequence[Tensor]) -> int:
    """Reuse the storage of dead results, for cache locality, and return the bytes still in use.

    The storage of `outputs` is never reused.
    """
    last_use = {key: i for i, op in enumerate(ops) for key in op.reads | op.writes}
    last_use |= dict.fromkeys(map(get_storage_pointer, outputs), len(ops))
    storages: dict[int, torch.UntypedStorage] = {}
    free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for i, op in enumerate(ops):
        for tensor in op.allocated:
            reusable = free[tensor.untyped_storage().nbytes()]
            if get_storage_pointer(tensor) not in storages:
                storages[get_storage_pointer(tensor)] = (
                    reusable.pop() if reusable else tensor.untyped_storage()
                )
        for key in sorted(op.reads | op.writes):
            if last_use[key] == i and key in storages:
                free[storages[key].nbytes()].append(storages[key])
    tensors = {
        id(tensor): tensor
        for tensor in collect_tensors([[[op.inputs, op.result] for op in ops], outputs])
    }
    for tensor, key in [(tensor, get_storage_pointer(tensor)) for tensor in tensors.values()]:
        if key in storages:
            tensor.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages.values()}.values())
