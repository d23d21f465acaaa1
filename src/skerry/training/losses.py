"""Losses with a weight for each target, so that a partial batch can be padded to a full one."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.datasets.examples import Examples, RowIndex
from skerry.errors import SkerryError
from skerry.evaluation.objectives import MAX_LOG_MARGIN, MIN_LEVEL, SQUAREPLUS_WIDTH, Objective

Criterion = Callable[[Tensor, Tensor], Tensor]

_ELEMENTWISE_LOSSES = {
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_CLASSIFICATION_LOSSES = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
}


@dataclass(frozen=True)
class Loss:
    function: Criterion
    elementwise: bool
    """Whether `function` returns a value for each element of y, or one for the batch."""
    ignore_index: int | None = None
    """The class index of targets that do not contribute to the loss."""
    output_type: str = "squared"
    """The `ExampleSchema.loss` name that describes the outputs: squared, logistic or softmax."""
    linked_objective: Objective | None = None
    """If set, each example's y has two rows: the targets, and the levels that the link needs."""

    @classmethod
    def from_objective(cls, objective: Objective) -> Loss:
        if objective.loss == "absolute":
            return cls(partial(functional.l1_loss, reduction="none"), elementwise=True)
        return cls(partial(_compute_deviance, objective), True, linked_objective=objective)

    @classmethod
    def from_name(cls, name: str) -> Loss:
        """Return the loss that `ExampleSchema.loss` calls `name`."""
        functions: dict[str, Criterion] = {
            "squared": partial(functional.mse_loss, reduction="none"),
            "logistic": partial(functional.binary_cross_entropy_with_logits, reduction="none"),
            "softmax": _compute_cross_entropy,
        }
        return cls(functions[name], elementwise=True, output_type=name)

    @classmethod
    def from_criterion(cls, criterion: Criterion | None, output: Any, y: Tensor) -> Loss:
        """Wrap a user's `criterion`, checked on a sample `output` and `y`.

        The result is elementwise if `criterion` is an unweighted PyTorch loss with mean reduction.
        """
        if criterion is None and not y.is_floating_point():
            raise SkerryError(
                f"y holds whole numbers ({y.dtype}). For classes, pass "
                "loss=torch.nn.CrossEntropyLoss(); "
                "for regression, convert y to floats."
            )
        criterion = criterion or functional.mse_loss
        loss_types = _ELEMENTWISE_LOSSES if y.is_floating_point() else _CLASSIFICATION_LOSSES
        module = next(
            (loss_type() for function, loss_type in loss_types.items() if function is criterion),
            criterion,
        )
        is_builtin = type(module) in loss_types.values() and getattr(module, "weight", None) is None
        output_type = "logistic" if isinstance(module, nn.BCEWithLogitsLoss) else "squared"
        output_type = output_type if y.is_floating_point() else "softmax"
        if not is_builtin or getattr(module, "reduction", None) != "mean":
            if criterion(output, y).numel() != 1:
                raise SkerryError("loss(output, y) must give one number for a batch: its mean.")
            return cls(criterion, elementwise=False, output_type=output_type)
        unreduced = copy(module)
        vars(unreduced)["reduction"] = "none"
        shape = (output[0] if isinstance(output, tuple) else output).shape
        if y.is_floating_point() and shape != y.shape:
            # PyTorch would broadcast (n, 1) against (n,), and learn only the mean.
            if shape.numel() != y.numel() or shape[1:].numel() > 1:
                raise SkerryError(
                    f"For each row the model gives shape {tuple(shape[1:])}, "
                    f"but y has {tuple(y.shape[1:])}."
                )
            return cls(
                lambda output, y: unreduced(output.reshape(y.shape), y),
                True,
                output_type=output_type,
            )
        return cls(unreduced, True, getattr(unreduced, "ignore_index", None), output_type)

    def get_targets(self, examples: Examples, index: RowIndex) -> np.ndarray:
        """Return y for `examples` at `index`."""
        targets = examples.get_targets(index)
        if not self.linked_objective:
            return targets
        return np.stack([targets, self.linked_objective.get_levels(examples, index)], 1)

    def mask_missing_targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return `y` with NaN replaced by 0, and the mask of targets that the loss includes."""
        if not self.elementwise:
            return y, torch.ones_like(y, dtype=torch.bool)
        if self.ignore_index is not None:
            return y, y != self.ignore_index
        observed_mask = ~y.isnan()
        if self.linked_objective:
            observed_mask[..., 1, :] = False
        return y.nan_to_num(0, torch.inf, -torch.inf), observed_mask

    def compute_divergence(self, output: Tensor, other: Tensor) -> Tensor:
        """Return the mean squared error or KL divergence of `output` from `other`."""
        if self.output_type == "squared" or output.ndim < 2:
            return (output - other).square().mean()
        if self.output_type == "logistic":
            output, other = (torch.stack([0 * logits, logits], 1) for logits in (output, other))
        log_output, log_other = output.log_softmax(1), other.log_softmax(1)
        return (log_other.exp() * (log_other - log_output)).sum(1).mean()

    def __call__(self, output: Tensor, y: Tensor, loss_weights: Tensor) -> Tensor:
        value = self.function(output, y)
        return (value * loss_weights).sum() if self.elementwise else value


def _compute_deviance(objective: Objective, output: Tensor, y: Tensor) -> Tensor:
    """As `Objective.compute_losses`, with an axis that broadcasts against the two rows of `y`."""
    margins, targets, levels = output[:, None], y[:, :1], y[:, 1:]
    if objective.link == "log":
        means = levels.clamp(min=MIN_LEVEL) * margins.clamp(-MAX_LOG_MARGIN, MAX_LOG_MARGIN).exp()
    else:
        values = margins + levels
        roots = (values.square() + 4 * SQUAREPLUS_WIDTH**2).sqrt()
        means = values.relu() + 2 * SQUAREPLUS_WIDTH**2 / (roots + values.abs())
    observed = (targets + levels).clamp(min=0)
    if objective.loss == "poisson":
        return means - observed + observed * (observed.clamp(min=1e-20).log() - means.log())
    return 2 * (observed.sqrt() - means.sqrt()).square() / means.sqrt()


def _compute_cross_entropy(output: Tensor, y: Tensor) -> Tensor:
    return -output.log_softmax(1).gather(1, y.long())
