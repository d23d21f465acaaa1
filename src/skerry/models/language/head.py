"""Output layers that map the backbone's hidden states to a series, and train in few steps."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.base import Span
from skerry.models.series.blocks import FlatHead

HEAD_OUTPUT_GAIN = 8.0
"""Adam moves all of a head's weights at once, so its output is scaled by this over its fan-in."""
PRIOR_ROW_COUNT = 2000
"""The strength of the prior on the shortcut's initial weights, in rows."""
_DECAY_RATE, _NEIGHBOR_RADIUS = 0.95, 26


class Head(FlatHead):
    """A linear head initialised to zero, so that the initial forecasts are the shortcut's."""

    def __init__(self, count: int, width: int, span: Span) -> None:
        super().__init__(count, width, span.horizon, span.targets)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        # A few of GPT-2's dimensions are large and hardly depend on the input.
        centred = tokens - tokens.mean(1, True)
        return super().forward(centred * (HEAD_OUTPUT_GAIN / self.linear.in_features))


class Shortcut(nn.Module):
    """A linear map for each target that bypasses the backbone.

    It maps the window to the forecast or, for imputation, each step's neighbours to a correction.
    """

    def __init__(self, span: Span, season: int) -> None:
        super().__init__()
        self.span = span
        initial_weights = (
            torch.zeros(2 * _NEIGHBOR_RADIUS + 1, 1)
            if span.fills
            else _build_seasonal_weights(span, season)
        )
        self.first: Tensor
        self.register_buffer("first", initial_weights, persistent=False)
        # Stored scaled up, for the reason given at HEAD_OUTPUT_GAIN.
        self.weight = nn.Parameter(
            len(initial_weights) * initial_weights.repeat(span.targets, 1, 1)
        )

    def forward(self, values: Tensor) -> Tensor:
        outputs = self._build_features(values) @ self.weight / len(self.first)
        return outputs.view(self.span.targets, len(values), -1).permute(1, 2, 0)

    def fit_weights(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the ridge estimate of `weight` from `batches` of input values and target levels.

        The prior is the initial weights, whose prediction also replaces each unobserved level.
        """
        size, outputs = self.first.shape
        gram = torch.zeros(self.span.targets, size, size, dtype=torch.float64)
        moments = torch.zeros(self.span.targets, size, outputs, dtype=torch.float64)
        count = torch.zeros(self.span.targets, 1, 1)
        for values, levels in batches:
            x = self._build_features(values)
            residuals = levels.permute(2, 0, 1).reshape(len(x), -1, outputs) - x @ self.first
            used = ~residuals.isnan().all(2, True)
            x = x * used
            gram += (x.mT @ x).cpu()
            moments += (x.mT @ residuals.nan_to_num()).cpu()
            count += used.sum(1, True).cpu()
        variance = gram.diagonal(0, 1, 2).mean(1)[:, None, None] / count.clamp_min(1)
        change = torch.linalg.solve(
            gram + (PRIOR_ROW_COUNT * variance + 1e-6) * torch.eye(size), moments
        )
        return size * (self.first.cpu() + change.float())

    def _build_features(self, values: Tensor) -> Tensor:
        """Return features [target, row, feature].

        A row is an example or, for imputation, one step.
        """
        series = values[..., : self.span.targets].permute(2, 0, 1)
        if not self.span.fills:
            return series
        neighbors = functional.pad(
            series, (_NEIGHBOR_RADIUS, _NEIGHBOR_RADIUS), "replicate"
        ).unfold(2, 2 * _NEIGHBOR_RADIUS + 1, 1)
        return (neighbors - series[..., None]).flatten(1, 2)


def _build_seasonal_weights(span: Span, season: int) -> Tensor:
    """Return weights [step, lead] for the seasonal mean plus the last value's decaying anomaly."""
    season = season if season <= span.length else 1
    steps, leads = torch.arange(1 - span.length, 1)[:, None], torch.arange(span.horizon + 1)
    same_phase = ((steps - leads) % season == 0).float()
    means = same_phase / same_phase.sum(0)
    return (means + ((steps == 0).float() - means[:, :1]) * _DECAY_RATE**leads)[:, 1:]
