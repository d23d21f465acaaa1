"""Layers shared by the grid networks. Tensors have shape [batch, rows, columns, channels]."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.config import Job
from skerry.models.grids.space import GridDomain, GridRegion, Placed


@dataclass(frozen=True)
class GridNetworkSize:
    patch: int
    width: int
    layers: int
    local: bool = True
    """Whether to add the layers, absent from the papers, that allow training on months of data.

    They are overlapping patches, `Neighbours`, gates in `Mlp`, and `Stencil`.
    """


def resolve_network_size(job: Job, sizes: Mapping[str, GridNetworkSize]) -> GridNetworkSize:
    size = sizes[job.size or "small"]
    return replace(size, width=job.width or size.width, layers=job.layers or size.layers)


def pad_region(
    x: Tensor, region: GridRegion, south: int, north: int, west: int, east: int
) -> Tensor:
    """Pad `x` by repeating its edges, or circularly in longitude if `region` is periodic."""
    if not (south or north or west or east):
        return x
    rows = torch.arange(-south, region.height + north, device=x.device).clamp(0, region.height - 1)
    columns = torch.arange(-west, region.width + east, device=x.device)
    columns = columns % region.width if region.is_periodic else columns.clamp(0, region.width - 1)
    cells = x.flatten(1, 2).index_select(1, (rows[:, None] * region.width + columns).flatten())
    return cells.unflatten(1, (len(rows), len(columns)))


def apply_convolution(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Patches(nn.Module):
    """Embeds cells as one token for each patch of `region.to_patch_region(size)`."""

    def __init__(self, inputs: int, width: int, size: int, overlap: int = 0) -> None:
        super().__init__()
        self.size, self.overlap = size, overlap
        self.conv = nn.Conv2d(inputs, width, size + 2 * overlap, size)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        ends = (region.top, -region.top - region.height, region.left, -region.left - region.width)
        margins = (end % self.size + self.overlap for end in ends)
        return apply_convolution(self.conv, pad_region(x, region, *margins))


class Cells(nn.Module):
    """Maps the tokens of `Patches` back to the region's cells."""

    def __init__(self, width: int, outputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.linear = nn.Linear(width, size * size * outputs)

    def forward(self, tokens: Tensor, region: GridRegion) -> Tensor:
        patches = self.linear(tokens).unflatten(3, (self.size, self.size, -1))
        cells = patches.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        top, left = region.top % self.size, region.left % self.size
        return cells[:, top : top + region.height, left : left + region.width]


class Head(Cells):
    """An output layer initialised to zero, so that an untrained network forecasts no change."""

    def __init__(self, width: int, outputs: int, size: int) -> None:
        super().__init__(width, outputs, size)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class Mlp(nn.Module):
    """An MLP whose optional gate multiplies features, as advection does wind and gradient."""

    def __init__(self, width: int, gated: bool) -> None:
        super().__init__()
        hidden = (2 if gated else 4) * width
        self.inner, self.outer = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gate = nn.Linear(width, hidden) if gated else None

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.inner(x))
        return self.outer(hidden * self.gate(x) if self.gate else hidden)


class Neighbours(nn.Module):
    """A depthwise 3 x 3 convolution over tokens, as most weather arrives from adjacent ones."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, groups=width)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        return apply_convolution(self.conv, pad_region(x, region, 1, 1, 1, 1))


class Stencil(Placed):
    """A linear forecast from the surrounding 3 x 5 cells, with filter weights for each latitude.

    The mean wind and the cell shape depend on latitude. An owner trains only its own rows, so
    gradients from the storm tracks do not affect the tropics.
    """

    def __init__(self, domain: GridDomain, filters: int = 8) -> None:
        super().__init__(1, domain.height, filters, domain.output_channel_count)
        self.conv = nn.Conv2d(domain.input_channel_count, filters, (3, 5), bias=False)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        filtered = apply_convolution(self.conv, pad_region(x, region, 1, 1, 2, 2))
        return filtered @ self.table[region.top : region.top + region.height]

    def get_coverage_mask(self, region: GridRegion) -> Tensor:
        return build_range_mask(len(self.table), region.top, region.height)[:, None, None]


def build_range_mask(count: int, first: int, length: int) -> Tensor:
    """Return a mask of `count` indices that is true for `length` from `first`, wrapping around."""
    return (torch.arange(count) - first) % count < length
