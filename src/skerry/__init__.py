"""Federated learning for environmental data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skerry.errors import SkerryError, SkerryWarning

if TYPE_CHECKING:
    from skerry.client.hub_client import Client
    from skerry.client.served_model import ServedModel
    from skerry.config import Job
    from skerry.guest import federated
    from skerry.pipeline.array_training import train
    from skerry.pipeline.blending import blend
    from skerry.pipeline.compare import Comparison, compare
    from skerry.pipeline.exports import xgboost_inputs
    from skerry.pipeline.run import Run, load
    from skerry.pipeline.simulation import run

# Loaded on first use, so that `import skerry` and `skerry --help` stay quick.
_LAZY_IMPORTS = {
    "Client": "skerry.client.hub_client",
    "Comparison": "skerry.pipeline.compare",
    "Job": "skerry.config",
    "Run": "skerry.pipeline.run",
    "ServedModel": "skerry.client.served_model",
    "blend": "skerry.pipeline.blending",
    "compare": "skerry.pipeline.compare",
    "federated": "skerry.guest",
    "load": "skerry.pipeline.run",
    "run": "skerry.pipeline.simulation",
    "train": "skerry.pipeline.array_training",
    "xgboost_inputs": "skerry.pipeline.exports",
}

__all__ = [
    "Client",
    "Comparison",
    "Job",
    "Run",
    "ServedModel",
    "SkerryError",
    "SkerryWarning",
    "blend",
    "compare",
    "federated",
    "load",
    "run",
    "train",
    "xgboost_inputs",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'skerry' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
