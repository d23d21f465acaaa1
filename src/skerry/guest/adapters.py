"""Default model operations, used where `skerry.federated` is given no override."""

import hashlib
import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from cachetools import LRUCache

from skerry.errors import SkerryError
from skerry.guest import FederatedOptions
from skerry.guest.exchange import SUPPORTED_DTYPES, ModelCall, UnscaledScope
from skerry.storage.serialization import Arrays

_MAX_CACHED_MODELS = 32
"""The size of the deserialized model cache. An ensemble predicts with each member in turn."""


class ModelAdapter:
    """The adapter for a model of no supported library, which must supply its own functions."""

    is_single_round = False
    """Whether every fit starts from scratch, so that training has only one round."""
    unscaled_scope: UnscaledScope = "never"

    def __init__(self, user_model: Any) -> None:
        self.user_model, self.options = (
            user_model,
            getattr(user_model, "__skerry__", FederatedOptions()),
        )
        self._model_cache: LRUCache[bytes, Any] = LRUCache(_MAX_CACHED_MODELS)

    def resolve_methods(self) -> list[str]:
        """Return the training methods that the model supports, with the default first."""
        supported = ["custom"] * bool(self.options.aggregate) + self.get_supported_methods()
        aliases = {"parallel": "custom" if self.options.aggregate else "fedavg"}
        default_method = aliases.get(self.options.method or "", self.options.method or supported[0])
        if default_method not in supported:
            raise SkerryError(f"This model cannot train {self.options.method}. Use {supported[0]}.")
        return list(dict.fromkeys([default_method, *supported]))

    def get_supported_methods(self) -> list[str]:
        return ["fedavg", "round-robin", "ensemble"]

    def build_model(self, call: ModelCall) -> Any:
        if not inspect.isclass(self.user_model):
            return deepcopy(self.user_model)
        model_class: Any = self.user_model
        takes_dimensions = len(inspect.signature(model_class).parameters) > 1
        return model_class(call["inputs"], call["outputs"]) if takes_dimensions else model_class()

    def extract_state(self, model: Any) -> Arrays:
        state = (self.options.get_state or self.get_state)(model)
        return {name: to_numpy_array(values) for name, values in state.items()}

    def restore_model(self, call: ModelCall, state: Arrays, *, for_training: bool = False) -> Any:
        """Return a model with `state`. It may be a cached instance unless `for_training`."""
        model = self.build_model(call)
        (self.options.set_state or self.set_state)(model, state)
        return model

    def load_cached_model(self, data: bytes, load: Callable[[bytes], Any]) -> Any:
        key = hashlib.sha256(data).digest()
        if key not in self._model_cache:
            self._model_cache[key] = load(data)
        return self._model_cache[key]

    def get_state(self, model: Any) -> Arrays:
        raise _create_missing_function_error("get_state")

    def set_state(self, model: Any, state: Arrays) -> None:
        raise _create_missing_function_error("set_state")

    def train_model(self, model: Any, x: np.ndarray, y: np.ndarray, call: ModelCall) -> None:
        raise _create_missing_function_error("train")

    def predict(self, model: Any, x: np.ndarray, call: ModelCall) -> Any:
        if not hasattr(model, "predict"):
            raise _create_missing_function_error("predict")
        return model.predict(x)


def to_numpy_array(values: Any) -> np.ndarray:
    """Copy an array or tensor to a NumPy array with one of SUPPORTED_DTYPES."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        values = values.numpy()
    array = np.array(values)
    if array.dtype.name in SUPPORTED_DTYPES:
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


def _create_missing_function_error(function_name: str) -> SkerryError:
    return SkerryError(
        "This model is not a PyTorch module or a plain scikit-learn or XGBoost estimator, so "
        f"give @skerry.federated your own {function_name} function."
    )
