"""Which of a module's tensors are shared, private or frozen, and their offsets in flat vectors."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from skerry.config.settings import split_comma_separated
from skerry.errors import SkerryError, format_list
from skerry.storage.serialization import Arrays


class TensorLayout:
    """The order of named tensors in a flat vector, shared tensors first."""

    def __init__(self, tensors: dict[str, Tensor], private: set[str], dtype: torch.dtype) -> None:
        self.tensors = dict(sorted(tensors.items(), key=lambda item: item[0] in private))
        self.dtype = dtype
        self.sizes = [tensor.numel() for tensor in self.tensors.values()]
        self.shared = sum(t.numel() for name, t in tensors.items() if name not in private)
        flat = [t.detach().to("cpu", dtype).flatten() for t in self.tensors.values()]
        self.initial = torch.cat([torch.empty(0, dtype=dtype), *flat]).numpy()

    def unflatten_vector(self, values: np.ndarray) -> Arrays:
        """Return named views of `values`, which covers either the shared tensors or all."""
        ends = np.cumsum(self.sizes, dtype=int)
        return {
            name: values[end - tensor.numel() : end].reshape(tensor.shape)
            for (name, tensor), end in zip(self.tensors.items(), ends, strict=True)
            if end <= len(values)
        }

    def flatten_arrays(self, arrays: Arrays) -> np.ndarray:
        """Return the full vector, with initial values for tensors missing from `arrays`."""
        return self.write_arrays(self.initial.copy(), arrays)

    def write_arrays(self, values: np.ndarray, arrays: Arrays) -> np.ndarray:
        """Copy `arrays` into the vector `values` at their offsets, and return it."""
        for name, view in self.unflatten_vector(values).items():
            if name in arrays:
                view[...] = arrays[name]
        return values


def build_tensor_layouts(
    module: nn.Module, private: Sequence[str], frozen: Sequence[str]
) -> tuple[TensorLayout, TensorLayout]:
    """Freeze the parameters matching `frozen`; return the layouts of the others and the buffers."""
    for name in (
        _match_tensor_names(module, frozen, "frozen") & dict(module.named_parameters()).keys()
    ):
        module.get_parameter(name).requires_grad_(False)
    weights: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
    dtypes = {tensor.dtype for tensor in weights.values()}
    if not weights:
        raise SkerryError("The model has no parameters left to train. Freeze fewer.")
    if dtypes not in ({torch.float32}, {torch.float64}):
        raise SkerryError(
            "The parameters that train must be all float32 or all float64, "
            f"but they are {format_list(sorted(map(str, dtypes)))}."
        )
    state_dict = module.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in state_dict}
    private_names = _match_tensor_names(module, private, "private")
    # float64 holds the integers among the buffers exactly.
    return TensorLayout(weights, private_names, dtypes.pop()), TensorLayout(
        buffers, private_names, torch.float64
    )


def _match_tensor_names(module: nn.Module, patterns: Iterable[str], setting: str) -> set[str]:
    """Return the names of tensors that `patterns` match by tensor name, layer name or layer class.

    A pattern that starts with "!" removes its matches.
    """
    aliases: dict[int, list[str]] = {}
    for prefix, layer in module.named_modules(remove_duplicate=False):
        layer_tensors = [*layer.named_parameters(prefix), *layer.named_buffers(prefix)]
        for name, tensor in layer_tensors:
            aliases.setdefault(id(tensor), []).extend([name, prefix, type(layer).__name__])
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    selected: set[str] = set()
    for pattern in split_comma_separated(patterns):
        glob = pattern.removeprefix("!")
        if pattern == "none":
            continue
        matches = {
            name
            for name, tensor in tensors.items()
            if any(fnmatchcase(alias, glob) for alias in aliases[id(tensor)])
        }
        if not matches:
            raise SkerryError(
                f"The pattern {glob!r} in {setting} fits nothing. "
                f"The model has {format_list(tensors)}."
            )
        selected = selected | matches if glob == pattern else selected - matches
    return selected
