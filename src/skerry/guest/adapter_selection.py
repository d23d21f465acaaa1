"""Choosing the adapter for a user's model, and importing only that model's library."""

import inspect
from typing import Any

from skerry.guest import FederatedOptions
from skerry.guest.adapters import ModelAdapter


def create_adapter(user_model: Any) -> ModelAdapter:
    model_class = user_model if inspect.isclass(user_model) else type(user_model)
    libraries = {base.__module__.partition(".")[0] for base in model_class.__mro__}
    if "torch" in libraries:
        from skerry.guest.pytorch import TorchAdapter

        return TorchAdapter(user_model)
    if (
        "sklearn" in libraries
        and not getattr(user_model, "__skerry__", FederatedOptions()).get_state
    ):
        from skerry.guest.estimators import create_sklearn_adapter

        return create_sklearn_adapter(user_model)
    return ModelAdapter(user_model)
