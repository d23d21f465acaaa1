"""Transformer components. Tokens have shape [batch, token, width]."""

from collections.abc import Callable
from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.base import Past
from skerry.models.series.size_presets import SeriesNetworkSize


class Attention(nn.Module):
    """Full attention. Subclasses override `compute_attention`."""

    def __init__(self, size: SeriesNetworkSize, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = size.heads, causal
        self.query, self.key, self.value, self.out = (
            nn.Linear(size.width, size.width) for _ in range(4)
        )

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        projections = self.query(tokens), self.key(context), self.value(context)
        attended = self.compute_attention(
            *(
                projection.unflatten(2, (self.heads, -1)).transpose(1, 2)
                for projection in projections
            )
        )
        return self.out(attended.transpose(1, 2).flatten(2))

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend over `keys` and `values`. All shapes are [batch, head, token, head width]."""
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=self.causal)


class Layer(nn.Module):
    """Self-attention, then cross-attention if `is_decoder`, then an MLP."""

    def __init__(
        self, size: SeriesNetworkSize, attention: Attention, is_decoder: bool = False
    ) -> None:
        super().__init__()
        width = size.width
        self.attentions = nn.ModuleList([attention, Attention(size)] if is_decoder else [attention])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.attentions)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.drop = nn.Dropout(size.dropout)

    def forward(self, tokens: Tensor, encoded: Tensor | None = None) -> Tensor:
        for attend, norm, context in zip(
            self.attentions, self.norms, (None, encoded), strict=False
        ):
            normalized = norm(tokens)
            tokens = tokens + self.drop(
                attend(normalized, normalized if context is None else context)
            )
        return tokens + self.drop(self.perceptron(tokens))


def build_encoder(
    size: SeriesNetworkSize, attention: Callable[[SeriesNetworkSize], Attention] = Attention
) -> nn.Sequential:
    layers = (Layer(size, attention(size)) for _ in range(size.layers))
    return nn.Sequential(*layers, nn.LayerNorm(size.width))


class Steps(nn.Module):
    """Embeds each time step's values, position and calendar, and appends `ahead` empty steps."""

    def __init__(self, length: int, ahead: int, channels: int, width: int) -> None:
        super().__init__()
        self.ahead = ahead
        self.values = nn.Conv1d(2 * channels, width, 3, padding=1)
        self.calendar = nn.Linear(6, width, bias=False)
        frequencies = 1e4 ** -(torch.arange(width) // 2 * 2 / width)
        angles = (
            torch.arange(length + ahead)[:, None] * frequencies + torch.arange(width) % 2 * pi / 2
        )
        self.places: Tensor
        self.register_buffer("places", angles.sin(), persistent=False)

    def forward(self, past: Past) -> Tensor:
        features = torch.cat([past.values, past.seen], 2).mT
        values = self.values(functional.pad(features, (0, self.ahead))).mT
        return values + self.places + self.calendar(encode_calendar(past.calendar, self.ahead))


def encode_calendar(calendar: Tensor, ahead: int = 0) -> Tensor:
    """Return sines and cosines of the daily, weekly and yearly phases of `calendar`.

    `ahead` future steps are appended, in which only the time of day advances.
    """
    minute, hour, weekday, day, month = calendar.unbind(2)
    phases = torch.stack([(hour + minute / 60) / 24, weekday / 7, (month + day / 31) / 12], 2)
    step = functional.pad(phases[:, -1:, :1] - phases[:, -2:, :1][:, :1], (0, 2))
    leads = torch.arange(1, ahead + 1, device=calendar.device)[:, None]
    angles = 2 * pi * torch.cat([phases, phases[:, -1:] + leads * step], 1)
    return torch.cat([angles.sin(), angles.cos()], 2)


def gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` along the second-to-last axis of `tokens`."""
    return tokens.gather(-2, indices[..., None].expand(*indices.shape, tokens.shape[-1]))
