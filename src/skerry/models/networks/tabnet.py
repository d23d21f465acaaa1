"""TabNet (Arik and Pfister, 2021): each decision step picks a few inputs with a sparse mask.

It uses layer normalization where the paper uses batch normalization. Batch statistics would differ
between owners, and differential privacy does not cover them.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.datasets.examples import Examples
from skerry.evaluation.importance import FeatureMasks
from skerry.models.networks.base import Network
from skerry.models.networks.fitted_network import FittedNetwork

DECISION_WIDTH, DECISION_STEP_COUNT = 16, 3
RELAXATION_FACTOR = 1.5
"""At 1, an input that one decision step selects is unavailable to later steps."""
SPARSITY_WEIGHT = 1e-3
_MAX_EXPLANATION_ROWS = 2000


class TabNet(Network):
    name = "tabnet"
    defaults: ClassVar[dict[str, Any]] = Network.defaults | {"lr": 0.01, "patience": 15}

    def build(self) -> nn.Module:
        return _TabNetModule(self.shape.inputs, self.shape.outputs)

    def explain_predictions(self, model: FittedNetwork, examples: Examples) -> FeatureMasks | None:
        """Return each decision step's mean mask, summed by the inputs' source column."""
        if not (count := len(examples)):
            return None
        x = examples.get_inputs(np.arange(0, count, count // _MAX_EXPLANATION_ROWS + 1))
        with self.use_fitted_module(model) as module:
            _, masks = module.run_decision_steps(torch.tensor(x, device=module.head.weight.device))
            mean_masks = masks.mean(1).cpu().numpy()
        columns = tuple(dict.fromkeys(self.shape.sources))
        is_source = np.array(self.shape.sources)[:, None] == np.array(columns)
        return FeatureMasks(columns=columns, masks=mean_masks @ is_source)


class _TabNetModule(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shared = nn.ModuleList(
            [_build_glu_block(inputs), _build_glu_block(2 * DECISION_WIDTH)]
        )
        self.own = nn.ModuleList(
            _build_glu_block(2 * DECISION_WIDTH) for _ in range(DECISION_STEP_COUNT + 1)
        )
        self.attention = nn.ModuleList(
            nn.Linear(DECISION_WIDTH, inputs) for _ in range(DECISION_STEP_COUNT)
        )
        self.head = nn.Linear(DECISION_WIDTH, outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        decision, masks = self.run_decision_steps(x)
        entropy = -(masks * (masks + 1e-10).log()).sum(-1).mean()
        return self.head(decision), SPARSITY_WEIGHT * entropy

    def run_decision_steps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the steps' decisions, and the masks by step, example and input."""
        _, context = self._transform_features(x, 0)
        prior, decisions, masks = torch.ones_like(x), [], []
        for i, attention in enumerate(self.attention):
            # Scaled so that the first masks are wide: an input outside one gets no gradient.
            mask = compute_sparsemax(prior * attention(context) / x.shape[1] ** 0.5)
            prior = prior * (RELAXATION_FACTOR - mask)
            decision, context = self._transform_features(mask * x * x.shape[1] ** 0.5, i + 1)
            decisions.append(functional.relu(decision))
            masks.append(mask)
        return torch.stack(decisions).sum(0), torch.stack(masks)

    def _transform_features(self, x: Tensor, step: int) -> tuple[Tensor, ...]:
        x = self.shared[0](x)
        for layer in (self.shared[1], self.own[step]):
            x = (x + layer(x)) * 0.5**0.5
        return x.chunk(2, -1)


def _build_glu_block(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 4 * DECISION_WIDTH), nn.LayerNorm(4 * DECISION_WIDTH), nn.GLU()
    )


def compute_sparsemax(scores: Tensor) -> Tensor:
    """Project `scores` onto the probability simplex along the last axis. The result is sparse."""
    sums = scores.sort(-1, descending=True).values.cumsum(-1)
    counts = torch.ones_like(scores).cumsum(-1)
    return functional.relu(scores - ((sums - 1) / counts).amax(-1, keepdim=True))
