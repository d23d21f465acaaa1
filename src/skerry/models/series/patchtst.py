"""PatchTST (Nie et al., 2023): a transformer over patches, applied to each channel separately."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from skerry.models.series.attention import build_encoder
from skerry.models.series.base import Past, Span
from skerry.models.series.blocks import FlatHead, Patches, RevIN
from skerry.models.series.size_presets import SIZE_PRESETS, SeriesNetworkSize, SizedNetwork


class PatchTST(SizedNetwork):
    name, targets_only = "patchtst", True
    sizes: ClassVar[dict[str, SeriesNetworkSize]] = {
        **SIZE_PRESETS,
        "published": SeriesNetworkSize(128, 3, 16, 0.2),
    }

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return PatchTSTModule(span, size)


class PatchTSTModule(nn.Module):
    def __init__(self, span: Span, size: SeriesNetworkSize) -> None:
        super().__init__()
        self.norm = RevIN(span.channels, affine=False)
        self.patches, self.gaps = Patches(span.length, size.width), Patches(span.length, size.width)
        self.places = nn.Parameter(0.02 * torch.randn(self.patches.count, size.width))
        self.encoder = build_encoder(size)
        self.head = FlatHead(self.patches.count, size.width, span.horizon, span.channels)

    def forward(self, past: Past) -> Tensor:
        normalized, moments = self.norm(past.values, past.seen)
        tokens = self.patches(normalized) + self.gaps(1 - past.seen) + self.places
        return self.norm.denormalize_values(self.head(self.encoder(tokens)), moments)
