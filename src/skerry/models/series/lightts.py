"""LightTS (Zhang et al., 2022): small MLPs on continuous and interval samples of the window."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.base import Past, Span
from skerry.models.series.size_presets import SeriesNetworkSize, SizedNetwork

MAX_CHUNK_SIZE = 24


class LightTS(SizedNetwork):
    name = "lightts"
    sizes: ClassVar[dict[str, SeriesNetworkSize]] = {
        "tiny": SeriesNetworkSize(32),
        "small": SeriesNetworkSize(128),
        "medium": SeriesNetworkSize(256),
        "published": SeriesNetworkSize(512),
    }
    defaults: ClassVar[dict[str, Any]] = {**SizedNetwork.defaults, "batch_size": 32}

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return LightTSModule(span, size.width // 4)


class Exchange(nn.Module):
    """An information exchange block: a bottleneck MLP that mixes the rows at the bottleneck."""

    def __init__(self, rows: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        bottleneck_width = max(1, width // 4)
        self.down = nn.Sequential(
            nn.Linear(inputs, width), nn.LeakyReLU(), nn.Linear(width, bottleneck_width)
        )
        self.across, self.up = nn.Linear(rows, rows), nn.Linear(bottleneck_width, outputs)
        nn.init.eye_(self.across.weight)

    def forward(self, rows: Tensor) -> Tensor:
        bottleneck = self.down(rows)
        return self.up(bottleneck + self.across(bottleneck.mT).mT)


class LightTSModule(nn.Module):
    def __init__(self, span: Span, width: int) -> None:
        super().__init__()
        self.span, self.chunk = span, min(MAX_CHUNK_SIZE, span.length)
        count = -(-span.length // self.chunk)
        self.views = nn.ModuleList(Exchange(count, self.chunk, width, width) for _ in range(2))
        self.pools = nn.ModuleList(nn.Linear(count, 1) for _ in range(2))
        self.channels = Exchange(span.channels, 2 * width, 2 * width, span.horizon)
        self.shortcut = nn.Linear(span.length, span.horizon)
        for layer in (self.channels.up, self.shortcut):
            nn.init.zeros_(layer.weight)

    def sample_subsequences(self, series: Tensor) -> tuple[Tensor, Tensor]:
        """Reshape the last axis of `series` into rows of adjacent and of evenly spaced steps."""
        padded = functional.pad(series, (-self.span.length % self.chunk, 0), "replicate")
        return padded.unflatten(2, (-1, self.chunk)), padded.unflatten(2, (self.chunk, -1)).mT

    def forward(self, past: Past) -> Tensor:
        series, targets = past.values.mT, self.span.targets
        branches = zip(self.sample_subsequences(series), self.views, self.pools, strict=True)
        features = torch.cat([pool(view(rows).mT)[..., 0] for rows, view, pool in branches], 2)
        return (self.channels(features)[:, :targets] + self.shortcut(series[:, :targets])).mT
