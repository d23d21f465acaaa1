"""Layers shared by several series networks. Series have shape [batch, step, channel]."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.datasets.example_schema import CALENDAR_CARDINALITIES

DEFAULT_TREND_WINDOW = 25


class Moments(NamedTuple):
    mean: Tensor
    deviation: Tensor


class RevIN(nn.Module):
    """Reversible instance normalisation of each window and channel, over its observed values."""

    def __init__(self, channels: int, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None

    def forward(self, values: Tensor, observed_mask: Tensor) -> tuple[Tensor, Moments]:
        count = observed_mask.sum(1, True).clamp_min(1)
        mean = (values * observed_mask).sum(1, True) / count
        deviation = (((values - mean) ** 2 * observed_mask).sum(1, True) / count + 1e-5).sqrt()
        # An imputed value can be arbitrarily many standard deviations from a few observed ones.
        limit = values.shape[1] ** 0.5
        normalized = ((values - mean) / deviation).clamp(-limit, limit)
        if self.weight is not None and self.bias is not None:
            normalized = normalized * self.weight + self.bias
        return normalized, Moments(mean, deviation)

    def denormalize_values(self, normalized: Tensor, moments: Moments) -> Tensor:
        """Invert `forward` on `normalized`, for any number of steps and of leading channels."""
        channels = slice(normalized.shape[2])
        if self.weight is not None and self.bias is not None:
            normalized = (normalized - self.bias[channels]) / (self.weight[channels] + 1e-10)
        return normalized * moments.deviation[..., channels] + moments.mean[..., channels]


def compute_moving_average(values: Tensor, steps: int = DEFAULT_TREND_WINDOW) -> Tensor:
    """Return the centred moving average of `values` over `steps`, with edge padding."""
    padded = functional.pad(values.mT, (steps // 2, (steps - 1) // 2), "replicate")
    return functional.avg_pool1d(padded, steps, 1).mT


class Patches(nn.Module):
    """Embeds each channel's patches separately, with shape [batch * channel, count, width]."""

    def __init__(self, length: int, width: int, size: int = 16, stride: int = 8) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.count = max(0, length - size + stride) // stride + 1
        # The last value is repeated for one stride. The oldest steps that do not fit are dropped.
        self.start = length + stride - size - (self.count - 1) * stride
        self.project = nn.Linear(size, width)

    def forward(self, values: Tensor) -> Tensor:
        padding = max(0, -self.start), self.stride
        padded = functional.pad(values.mT, padding, "replicate")[..., max(0, self.start) :]
        return self.project(padded.unfold(2, self.size, self.stride).flatten(0, 1))


class FlatHead(nn.Module):
    """Maps the tokens of `Patches` back to series, with one linear layer for all channels."""

    def __init__(self, count: int, width: int, horizon: int, channels: int) -> None:
        super().__init__()
        self.linear, self.channels = nn.Linear(count * width, horizon), channels

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens.flatten(1)).unflatten(0, (-1, self.channels)).mT


class CalendarTables(nn.Module):
    """The sum of a learned embedding for each calendar field. Unseen values stay at 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = torch.tensor(list(CALENDAR_CARDINALITIES.values()))
        self.table = nn.Parameter(torch.zeros(int(sizes.sum()), width))
        self.starts: Tensor
        self.register_buffer("starts", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, calendar: Tensor) -> Tensor:
        return functional.embedding(calendar.long() + self.starts, self.table).sum(-2)
