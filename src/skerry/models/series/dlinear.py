"""DLinear (Zeng et al., 2023): one linear map for the trend and one for the remainder."""

from typing import Any, ClassVar

from torch import Tensor, nn

from skerry.models.series.base import Past, Span
from skerry.models.series.blocks import compute_moving_average
from skerry.models.series.size_presets import SeriesNetworkSize, SizedNetwork


class DLinear(SizedNetwork):
    name, targets_only = "dlinear", True
    defaults: ClassVar[dict[str, Any]] = {**SizedNetwork.defaults, "lr": 0.002, "batch_size": 64}

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return DLinearModule(span)


class DLinearModule(nn.Module):
    def __init__(self, span: Span) -> None:
        super().__init__()
        self.trend = nn.Linear(span.length, span.horizon)
        self.rest = nn.Linear(span.length, span.horizon, bias=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, past: Past) -> Tensor:
        trend = compute_moving_average(past.values)
        return (self.trend(trend.mT) + self.rest((past.values - trend).mT)).mT
