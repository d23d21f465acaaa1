"""The choice of gradient back end. No other module imports `training.traced`."""

from skerry.training.backend import AutogradBackend, GradientBackend
from skerry.training.batched_optimizer import BatchedParameters
from skerry.training.torch_compat import log_fallback_once


def create_backend(module_parameters: BatchedParameters) -> GradientBackend:
    """Return the traced back end or, if it cannot be imported, the autograd back end."""
    try:
        from skerry.training.traced.backend import TracedBackend
    except Exception as error:  # A changed private API can raise any exception at import.
        log_fallback_once("the traced back end", error)
        return AutogradBackend(module_parameters)
    return TracedBackend(module_parameters)
