"""A module with its loss and settings, which an owner uses to train and to predict."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skerry.config.training import TrainingSettings
from skerry.datasets.examples import Examples, RowIndex
from skerry.errors import SkerryError
from skerry.storage.serialization import Arrays
from skerry.training.losses import Loss
from skerry.training.parameter_layout import build_tensor_layouts
from skerry.training.torch_compat import BATCH_NORM_TYPES
from skerry.training.torch_threads import lock_torch_state

MIN_MULTITHREADED_PARAMETERS = 300_000
"""Below this count a second thread gains little, and is much slower on a busy machine."""
MAX_CLOSED_FORM_ROWS = 8192


class Learner:
    """Takes ownership of `module`, and overwrites its weights for each owner in turn."""

    def __init__(
        self, module: nn.Module, loss: Loss, settings: TrainingSettings, name: str = ""
    ) -> None:
        self.name, self.device = name, resolve_device(settings.device)
        self.module, self.loss, self.settings = module.to(self.device), loss, settings
        self.weights, self.buffers = build_tensor_layouts(
            module, settings.private or (), settings.frozen or ()
        )
        self.parameters = list(self.weights.tensors.values())
        self.has_batch_norm = any(isinstance(layer, BATCH_NORM_TYPES) for layer in module.modules())
        exposes_statistics = self.buffers.shared or settings.privacy == "example"
        if settings.privacy and self.has_batch_norm and exposes_statistics:
            raise SkerryError(
                "Differential privacy does not cover batch normalisation, which mixes examples "
                "and keeps their statistics. Use LayerNorm or GroupNorm, or model mlp."
            )
        self.threads = (
            1
            if sum(p.numel() for p in module.parameters()) < MIN_MULTITHREADED_PARAMETERS
            else None
        )
        self.flat = self.to_tensor(self.weights.initial).clone()
        """The module's trainable parameters are views of this."""
        for parameter, view in zip(
            self.parameters, self.flat.split(self.weights.sizes), strict=True
        ):
            parameter.data = view.view(parameter.shape)

    def get_inputs(self, examples: Examples, index: RowIndex) -> np.ndarray:
        return (
            examples.get_windows(index)
            if getattr(self.module, "reads_windows", False)
            else examples.get_inputs(index)
        )

    @property
    def tensor_count(self) -> int:
        return len(self.weights.tensors) + len(self.buffers.tensors)

    @property
    def has_spatial_weights(self) -> bool:
        return hasattr(self.module, "get_coverage_masks")

    def compute_coverage_mask(self, examples: Examples) -> np.ndarray:
        """Return the mask of shared weights that `examples` train.

        It excludes spatial weights outside their region.
        """
        coverage = np.ones(self.weights.shared, bool)
        masks = self.module.get_coverage_masks(examples)  # type: ignore[operator]
        for name, view in self.weights.unflatten_vector(coverage).items():
            view[...] = masks.get(name, True)
        return coverage

    def fit_closed_form(self, examples: Examples) -> Arrays:
        """Return, by name, the weights that the module fits to `examples` in closed form."""
        indices = np.linspace(
            0, len(examples) - 1, min(len(examples), MAX_CLOSED_FORM_ROWS)
        ).astype(int)
        chunks = np.array_split(indices, len(indices) // 256 + 1)
        batches = (
            map(self.to_tensor, (self.get_inputs(examples, chunk), examples.get_targets(chunk)))
            for chunk in chunks
            if len(chunk)
        )
        with lock_torch_state(self.threads), torch.no_grad():
            weights = self.module.solve_initial_weights(batches)  # type: ignore[operator]
        return {name: tensor.cpu().numpy() for name, tensor in weights.items()}

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    def flatten_state(self, fitted: Mapping[str, Arrays]) -> Arrays:
        """Return the full `weights` and `buffers` vectors from the named tensors in `fitted`."""
        return {
            "weights": self.weights.flatten_arrays(fitted.get("weights", {})),
            "buffers": self.buffers.flatten_arrays(fitted.get("buffers", {})),
        }

    def slice_shared_vectors(self, vectors: Arrays) -> Arrays:
        return {
            "weights": vectors["weights"][: self.weights.shared],
            "buffers": vectors["buffers"][: self.buffers.shared],
        }

    def copy_to_module(self, module: nn.Module, weights: np.ndarray, buffers: np.ndarray) -> None:
        """Copy the tensors in `weights` and `buffers` to a `module` of the same architecture."""
        targets = dict([*module.named_parameters(), *module.named_buffers()])
        for name, values in (
            self.weights.unflatten_vector(weights) | self.buffers.unflatten_vector(buffers)
        ).items():
            is_integer = not targets[name].is_floating_point()
            targets[name].data.copy_(torch.tensor(values.round() if is_integer else values))

    def load_vectors(self, weights: np.ndarray, buffers: np.ndarray) -> nn.Module:
        self.flat.copy_(self.to_tensor(weights))
        if len(buffers):
            self.copy_to_module(self.module, weights[:0], buffers)
        return self.module

    @contextmanager
    def use_vectors(self, weights: np.ndarray, buffers: np.ndarray) -> Iterator[Any]:
        """Yield the module in evaluation mode with `weights` and `buffers` loaded.

        It holds the PyTorch lock, because owners in other threads share the module.
        """
        with lock_torch_state(self.threads), torch.no_grad():
            yield self.load_vectors(weights, buffers).eval()

    def forward(
        self, x: Tensor, call: Callable[[Tensor], Any] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output for `x` and, if the module returns a pair, its auxiliary loss."""
        mixed_precision = self.settings.mixed_precision
        with torch.autocast(self.device.type, torch.bfloat16, mixed_precision, cache_enabled=False):
            result = (call or self.module)(x)
        has_penalty = isinstance(result, tuple) and len(result) == 2 and self.loss.elementwise
        output, penalty = result if has_penalty else (result, None)
        return output.to(self.weights.dtype) if mixed_precision else output, penalty

    def compute_gradients(
        self, x: Tensor, y: Tensor, loss_weights: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return each parameter's gradient on one batch (None if unused); update the buffers."""
        with torch.enable_grad():
            output, penalty = self.forward(x)
            value = self.loss(output, y, loss_weights)
            value = value if penalty is None else value + penalty
            gradients = torch.autograd.grad(value, self.parameters, allow_unused=True)
        for name, buffer in self.buffers.tensors.items():
            if (assigned := self.module.get_buffer(name)) is not buffer:
                path, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(path), attribute, buffer.copy_(assigned.detach()))
        return gradients

    def compute_mean_loss(
        self, weights: np.ndarray, buffers: np.ndarray, batches: list[tuple[Tensor, Tensor]]
    ) -> float:
        """Return the mean loss over the observed targets in `batches`."""
        total = count = 0.0
        with self.use_vectors(weights, buffers):
            for x, y in batches:
                y, observed_mask = self.loss.mask_missing_targets(y)
                value = float(self.loss(self.forward(x)[0], y, observed_mask))
                total += value if self.loss.elementwise else value * y.numel()
                count += int(observed_mask.sum())
        return total / max(count, 1)

    def compute_outputs(self, weights: np.ndarray, buffers: np.ndarray, rows: Examples) -> Tensor:
        with self.use_vectors(weights, buffers):
            batches = (
                self.to_tensor(self.get_inputs(rows, indices))
                for indices in rows.iterate_batches(self.evaluation_batch_size)
            )
            return torch.cat([self.forward(x)[0].cpu() for x in batches])

    @property
    def evaluation_batch_size(self) -> int:
        """The batch size for inference, which stores no activations for a backward pass."""
        return 16 * (self.settings.batch_size or 1)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except RuntimeError, AssertionError, ImportError:
        raise SkerryError(
            f"PyTorch has no device {name!r} on this machine. Use cpu, or leave device out."
        ) from None
