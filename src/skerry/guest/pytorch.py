"""The adapter for PyTorch modules that map a batch of rows to outputs or class logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.errors import SkerryError
from skerry.guest.adapters import ModelAdapter
from skerry.guest.exchange import ModelCall
from skerry.storage.serialization import Arrays

_MIN_PARAMETERS_FOR_THREADING = 300_000


class TorchAdapter(ModelAdapter):
    def build_model(self, call: ModelCall) -> nn.Module:
        torch.manual_seed(call["seed"])
        return super().build_model(call)

    def get_state(self, model: nn.Module) -> Any:
        return model.state_dict()

    def set_state(self, model: nn.Module, state: Arrays) -> None:
        model.load_state_dict({name: torch.tensor(values) for name, values in state.items()})

    def restore_model(
        self, call: ModelCall, state: Arrays, *, for_training: bool = False
    ) -> nn.Module:
        return super().restore_model(call, state).train(for_training)

    def train_model(self, model: nn.Module, x: np.ndarray, y: np.ndarray, call: ModelCall) -> None:
        settings, inputs, targets = (
            call["settings"],
            _to_input_tensor(model, x),
            torch.from_numpy(y),
        )
        optimizer_class = torch.optim.AdamW if settings["optimizer"] == "adam" else torch.optim.SGD
        optimizer = optimizer_class(
            model.parameters(), settings["lr"], weight_decay=settings["weight_decay"]
        )
        with _limit_threads(model):
            for indices in islice(_iter_batch_indices(len(x), settings), settings["local_steps"]):
                optimizer.zero_grad()
                _compute_loss(
                    _compute_outputs(model, inputs[indices], call), targets[indices], call["loss"]
                ).backward()
                optimizer.step()

    def predict(self, model: nn.Module, x: np.ndarray, call: ModelCall) -> Tensor:
        with _limit_threads(model), torch.no_grad():
            y = torch.cat(
                [
                    _compute_outputs(model, batch, call)
                    for batch in _to_input_tensor(model, x).split(4096)
                ]
            )
        return {"logistic": y.sigmoid, "softmax": lambda: y.softmax(1)}.get(call["loss"], y.float)()


def _iter_batch_indices(row_count: int, settings: dict[str, Any]) -> Iterator[Tensor]:
    for _ in islice(count(), settings["local_epochs"]):
        order = torch.randperm(row_count) if settings["shuffle"] else torch.arange(row_count)
        batches = list(order.split(settings["batch_size"]))
        if len(batches) > 1 and len(batches[-1]) == 1 < len(batches[0]):
            batches[-2:] = [torch.cat(batches[-2:])]  # batch normalisation fails on one row
        yield from batches


def _to_input_tensor(model: nn.Module, x: np.ndarray) -> Tensor:
    return torch.from_numpy(x).to(next(model.parameters()).dtype)


def _compute_outputs(model: nn.Module, x: Tensor, call: ModelCall) -> Tensor:
    y = model(x)
    if y.numel() != len(x) * call["outputs"]:
        raise SkerryError(
            f"For {len(x)} rows of {call['inputs']} inputs the module gives shape "
            f"{tuple(y.shape)}, but this job has {call['outputs']} outputs."
        )
    return y.reshape(len(x), -1)


def _compute_loss(output: Tensor, y: Tensor, name: str) -> Tensor:
    observed_mask, y = ~y.isnan(), y.nan_to_num().to(output.dtype)
    if name == "softmax":
        losses = -output.log_softmax(1).gather(1, y.long())
    elif name == "logistic":
        losses = functional.binary_cross_entropy_with_logits(output, y, reduction="none")
    else:
        losses = (output - y) ** 2
    return (losses * observed_mask).sum() / observed_mask.sum().clamp_min(1)


@contextmanager
def _limit_threads(model: nn.Module) -> Iterator[None]:
    """Use one thread for a small `model`. More give no speedup and are slow under contention."""
    previous_count = torch.get_num_threads()
    is_small = (
        sum(parameter.numel() for parameter in model.parameters()) < _MIN_PARAMETERS_FOR_THREADING
    )
    torch.set_num_threads(1 if is_small else previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
