"""Pyraformer (Liu et al., 2022): attention along the edges of a multi-scale tree."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.attention import Attention, Steps, build_encoder
from skerry.models.series.base import Past, Span
from skerry.models.series.size_presets import SeriesNetworkSize, TimeStepNetwork

BRANCHING_FACTOR, SCALE_COUNT, NEIGHBOR_RADIUS = 4, 3, 2


class Pyraformer(TimeStepNetwork):
    name = "pyraformer"

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return PyraformerModule(span, size)


def build_attention_mask(counts: list[int]) -> Tensor:
    """Return the mask that links each node to its same-scale neighbours, parent and children.

    `counts` is the number of nodes at each scale, finest first.
    """
    scale = torch.cat([torch.full([count], s) for s, count in enumerate(counts)])
    position = torch.cat([torch.arange(count) for count in counts])
    near = (scale[:, None] == scale) & ((position[:, None] - position).abs() <= NEIGHBOR_RADIUS)
    parent = (scale[:, None] + 1 == scale) & (position[:, None] // BRANCHING_FACTOR == position)
    return near | parent | parent.T


class PyramidalAttention(Attention):
    def __init__(self, size: SeriesNetworkSize, allowed: Tensor) -> None:
        super().__init__(size)
        self.allowed: Tensor
        self.register_buffer("allowed", allowed, persistent=False)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, self.allowed)


class PyraformerModule(nn.Module):
    def __init__(self, span: Span, size: SeriesNetworkSize) -> None:
        super().__init__()
        width, self.span = size.width, span
        self.early = -span.length % BRANCHING_FACTOR ** (SCALE_COUNT - 1)
        self.counts = [
            (self.early + span.length) // BRANCHING_FACTOR**s for s in range(SCALE_COUNT)
        ]
        self.steps = Steps(span.length, 0, span.channels, width)
        self.coarsen = nn.ModuleList(
            nn.Sequential(nn.Linear(BRANCHING_FACTOR * width, width), nn.ELU())
            for _ in self.counts[1:]
        )
        self.encoder = build_encoder(
            size, partial(PyramidalAttention, allowed=build_attention_mask(self.counts))
        )
        self.head = nn.Linear(
            SCALE_COUNT * width, span.targets * (1 if span.fills else span.horizon)
        )

    def forward(self, past: Past) -> Tensor:
        scales = [functional.pad(self.steps(past), (0, 0, self.early, 0))]
        for coarsen in self.coarsen:
            scales.append(coarsen(scales[-1].unflatten(1, (-1, BRANCHING_FACTOR)).flatten(2)))
        nodes = self.encoder(torch.cat(scales, 1)).split(self.counts, 1)
        if self.span.fills:
            upsampled = [
                scale_nodes.repeat_interleave(BRANCHING_FACTOR**s, 1)
                for s, scale_nodes in enumerate(nodes)
            ]
            return self.head(torch.cat(upsampled, 2)[:, self.early :])
        last = torch.cat([scale_nodes[:, -1] for scale_nodes in nodes], 1)
        return self.head(last).unflatten(1, (self.span.horizon, -1))
