"""iTransformer (Liu et al., 2024): attention across variables, each window being one token."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from skerry.models.series.attention import build_encoder, encode_calendar
from skerry.models.series.base import Past, Span
from skerry.models.series.blocks import RevIN
from skerry.models.series.size_presets import SIZE_PRESETS, SeriesNetworkSize, SizedNetwork


class ITransformer(SizedNetwork):
    name = "itransformer"
    sizes: ClassVar[dict[str, SeriesNetworkSize]] = {
        **SIZE_PRESETS,
        "small": SeriesNetworkSize(32, 2, 2),
        "medium": SeriesNetworkSize(128, 2, 4, 0.1),
        "published": SeriesNetworkSize(512, 3, 8, 0.1),
    }

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return ITransformerModule(span, size)


class ITransformerModule(nn.Module):
    def __init__(self, span: Span, size: SeriesNetworkSize) -> None:
        super().__init__()
        self.targets, self.norm = span.targets, RevIN(span.channels, affine=False)
        self.embed = nn.Linear(span.length, size.width)
        self.gaps = nn.Linear(span.length, size.width, bias=False)
        self.encoder, self.head = build_encoder(size), nn.Linear(size.width, span.horizon)

    def forward(self, past: Past) -> Tensor:
        normalized, moments = self.norm(past.values, past.seen)
        variables = self.embed(normalized.mT) + self.gaps(1 - past.seen.mT)
        tokens = self.encoder(
            torch.cat([variables, self.embed(encode_calendar(past.calendar).mT)], 1)
        )
        return self.norm.denormalize_values(self.head(tokens[:, : self.targets]).mT, moments)
