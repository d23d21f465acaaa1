"""The private PyTorch APIs used outside the traced back end, each with a public fallback."""

import logging

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

API_ERRORS = (AttributeError, ImportError, TypeError, NotImplementedError)
"""What using an API raises after it has been removed or its signature has changed."""
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_logged_features: set[str] = set()


def log_fallback_once(feature: str, error: Exception) -> None:
    """Warn, once in a process, that `error` has made `feature` unavailable."""
    if feature not in _logged_features:
        _logged_features.add(feature)
        log.warning(
            "Cannot use %s with PyTorch %s (%r). Training continues with a slower fallback.",
            feature,
            torch.__version__,
            error,
        )


def _find_layer_types(module_name: str, base_name: str, *public_names: str) -> tuple[type, ...]:
    """Return the private base class, which also covers users' subclasses, or the public ones."""
    base = getattr(getattr(nn.modules, module_name, None), base_name, None)
    return (base,) if base else tuple(getattr(nn, name) for name in public_names)


BATCH_NORM_TYPES = _find_layer_types(
    "batchnorm",
    "_BatchNorm",
    "SyncBatchNorm",
    *(f"{prefix}BatchNorm{rank}d" for prefix in ("", "Lazy") for rank in (1, 2, 3)),
)
CONVOLUTION_TYPES = _find_layer_types(
    "conv", "_ConvNd", *(f"Conv{form}{rank}d" for form in ("", "Transpose") for rank in (1, 2, 3))
)


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the corresponding tensor of `targets`."""
    try:
        torch._foreach_copy_(targets, sources)
    except API_ERRORS as error:
        log_fallback_once("torch._foreach_copy_", error)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def run_adamw_step(
    weights: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    lr: float,
    weight_decay: float,
) -> None:
    """Update `weights` and the moments `mean` and `square` in place. `step` counts from 1."""
    try:
        # The kernel behind AdamW(fused=True). Using torch.optim costs seconds of imports.
        torch._fused_adamw_(
            [weights], [gradient], [mean], [square], [], [step],
            lr=lr, beta1=_BETA1, beta2=_BETA2, weight_decay=weight_decay, eps=_EPSILON,
            amsgrad=False, maximize=False,
        )  # fmt: skip
    except API_ERRORS as error:
        log_fallback_once("torch._fused_adamw_", error)
        mean.lerp_(gradient, 1 - _BETA1)
        square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        denominator = (square.sqrt() / (1 - _BETA2 ** int(step)) ** 0.5).add_(_EPSILON)
        weights.mul_(1 - lr * weight_decay)
        weights.addcdiv_(mean, denominator, value=-lr / (1 - _BETA1 ** int(step)))
