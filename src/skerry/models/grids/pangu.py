"""Pangu-Weather (Bi et al., 2023): attention in shifted windows of level, latitude, longitude.

Tokens are [batch x slabs, rows, columns, width]. A slab is the surface, or two levels.
"""

import math
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.grids.base import GridNetwork
from skerry.models.grids.layers import (
    Cells,
    GridNetworkSize,
    Head,
    Mlp,
    Neighbours,
    Patches,
    Stencil,
    resolve_network_size,
)
from skerry.models.grids.space import GridDomain, GridModule, GridRegion, Placed

SIZE_PRESETS = {
    "tiny": GridNetworkSize(patch=4, width=24, layers=2),
    "small": GridNetworkSize(patch=4, width=32, layers=4),
    "medium": GridNetworkSize(patch=2, width=96, layers=8),
    "published": GridNetworkSize(patch=4, width=192, layers=16, local=False),
}
WINDOW_SHAPE, NARROW_WINDOW_SHAPE = (2, 6, 12), (2, 2, 6)
"""In slabs, rows and columns. Narrow networks use the narrow window, which costs a sixth."""
HEAD_WIDTH = 32
LEVELS_PER_SLAB = 2

Shape3D = tuple[int, int, int]


class Pangu(GridNetwork):
    name = "pangu"
    # A training step costs twice as much as FourCastNet's.
    defaults: ClassVar[dict[str, Any]] = GridNetwork.defaults | {"rounds": 20}

    def build_module(self, domain: GridDomain) -> GridModule:
        return EarthTransformer(domain, resolve_network_size(self.job, SIZE_PRESETS))


class EarthTransformer(GridModule):
    def __init__(self, domain: GridDomain, size: GridNetworkSize) -> None:
        super().__init__(domain)
        self.patch, self.slabs = size.patch, Slabs(domain, size)
        first = max(1, size.layers // 8)
        last = min(first, size.layers - first)

        def build_stage(indices: range, scale: int) -> nn.ModuleList:
            shape = (domain, self.slabs.count, size, scale)
            return nn.ModuleList(Block(*shape, shifted=index % 2 == 1) for index in indices)

        self.encoder = build_stage(range(first), 1)
        self.down = Patches(size.width, 2 * size.width, 2)
        self.middle = build_stage(range(size.layers - first - last), 2)
        self.up = Cells(2 * size.width, size.width, 2)
        self.decoder = build_stage(range(first, first + last), 1)
        self.stencil = Stencil(domain) if size.local else None

    def predict_change(self, cells: Tensor, region: GridRegion) -> Tensor:
        fine = region.to_patch_region(self.patch)
        skip = _apply_blocks(self.encoder, self.slabs.embed_cells(cells, region), fine)
        x = _apply_blocks(self.middle, self.down(skip, fine), fine.to_patch_region(2))
        x = _apply_blocks(self.decoder, self.up(x, fine), fine)
        change = self.slabs.recover_cells(torch.cat([skip, x], 3), region)
        return change + self.stencil(cells, region) if self.stencil else change


def _apply_blocks(blocks: nn.ModuleList, x: Tensor, region: GridRegion) -> Tensor:
    for block in blocks:
        x = block(x, region)
    return x


class Slabs(nn.Module):
    """Converts between channels and slabs of tokens. The upper-air slabs share their weights.

    The surface slab also receives the extra channels. A variable is zero at a level that it lacks.
    """

    def __init__(self, domain: GridDomain, size: GridNetworkSize) -> None:
        super().__init__()
        surface = [c for c in domain.channels if c[1] is None]
        variables = sorted({variable for variable, level in domain.channels if level is not None})
        levels: list[float] = sorted({c[1] for c in domain.channels if c[1] is not None})[::-1]
        levels += [math.nan] * (-len(levels) % LEVELS_PER_SLAB)
        upper_air = [(variable, level) for level in levels for variable in variables]
        self.count = 1 + len(levels) // LEVELS_PER_SLAB

        def get_frame_indices(channel: tuple[str, float | None]) -> list[int]:
            if channel not in domain.channels:
                return [domain.input_channel_count] * domain.history
            first = domain.channels.index(channel)
            return [first + frame * domain.output_channel_count for frame in range(domain.history)]

        self.below = [i for c in surface for i in get_frame_indices(c)]
        self.below += range(
            domain.input_channel_count - domain.extras, domain.input_channel_count + 1
        )
        self.above = [i for c in upper_air for i in get_frame_indices(c)]
        self.order = [[*surface, *upper_air].index(channel) for channel in domain.channels]

        width, patch, slab_channels = size.width, size.patch, LEVELS_PER_SLAB * len(variables)
        self.surface = Patches(len(self.below), width, patch, overlap=size.local)
        self.surface_head = Head(2 * width, len(surface), patch) if surface else None
        self.air = (
            Patches(slab_channels * domain.history, width, patch, size.local) if upper_air else None
        )
        self.air_head = Head(2 * width, slab_channels, patch) if upper_air else None

    def embed_cells(self, cells: Tensor, region: GridRegion) -> Tensor:
        cells = functional.pad(cells, (0, 1))
        slabs = self.surface(cells[..., self.below], region)
        if self.air:
            air = cells[..., self.above].unflatten(3, (self.count - 1, -1)).movedim(3, 1)
            air = self.air(air.flatten(0, 1), region).unflatten(0, (len(cells), -1))
            slabs = torch.cat([slabs[:, None], air], 1).flatten(0, 1)
        return slabs

    def recover_cells(self, tokens: Tensor, region: GridRegion) -> Tensor:
        slabs = tokens.unflatten(0, (-1, self.count))
        parts = [self.surface_head(slabs[:, 0], region)] if self.surface_head else []
        if self.air_head:
            air = self.air_head(slabs[:, 1:].flatten(0, 1), region)
            parts += air.unflatten(0, (len(slabs), -1)).unbind(1)
        return torch.cat(parts, 3)[..., self.order]


class Block(nn.Module):
    def __init__(
        self, domain: GridDomain, slabs: int, size: GridNetworkSize, scale: int, shifted: bool
    ) -> None:
        super().__init__()
        width, patch = scale * size.width, scale * size.patch
        full_region = domain.full_region.to_patch_region(patch)
        extent = (slabs, full_region.height, full_region.width)
        window = NARROW_WINDOW_SHAPE if size.width < 2 * HEAD_WIDTH else WINDOW_SHAPE
        self.attention = EarthAttention(patch, width, extent, window, shifted)
        self.neighbours = Neighbours(width) if size.local else None
        self.mlp = Mlp(width, gated=size.local)
        self.between, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        for norm in (self.between, self.after):  # at 1, each branch would dominate the residual
            nn.init.constant_(norm.weight, 0.1)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        x = x + self.between(self.attention(x, region))
        if self.neighbours:
            x = x + self.neighbours(x, region)
        return x + self.after(self.mlp(x))


class WindowAxis(NamedTuple):
    """The partition of one axis of the whole domain into windows."""

    window: int
    shift: int

    def partition_range(
        self, first: int, length: int, is_periodic: bool = False
    ) -> tuple[Tensor, Tensor, int]:
        """Partition the `length` indices from `first` among the windows that overlap them.

        Return each window's indices relative to `first`, the mask of those within the range, and
        the index of the first window. If `is_periodic`, the last window may overlap the first.
        """
        index, before = divmod(first + self.shift, self.window)
        count = -(-(length if is_periodic else before + length) // self.window)
        token_indices = torch.arange(count * self.window).view(count, -1) - before
        token_indices = token_indices % length if is_periodic else token_indices
        return (
            token_indices.clamp(0, length - 1),
            (token_indices >= 0) & (token_indices < length),
            index,
        )

    def compute_inverse_indices(self, first: int, length: int, is_periodic: bool = False) -> Tensor:
        """Return the position of each index of the range in the flattened windows."""
        positions = torch.arange(length) + (first + self.shift) % self.window
        return positions % length if is_periodic else positions


class EarthAttention(Placed):
    """Window attention with the Earth-specific bias in `table`.

    The bias is absolute in level and latitude, and relative in longitude. Windows are aligned to
    the whole domain, so an entry has the same meaning for every owner.
    """

    def __init__(
        self, patch: int, width: int, extent: Shape3D, max_window: Shape3D, shifted: bool
    ) -> None:
        axes = tuple(
            WindowAxis(window, window // 2 * shifted) if window < length else WindowAxis(length, 0)
            for window, length in zip(max_window, extent, strict=True)
        )
        slabs, rows = (
            len(axis.partition_range(0, n)[0]) for axis, n in zip(axes[:2], extent, strict=False)
        )
        z, y, x = (axis.window for axis in axes)
        heads = math.gcd(width, max(2, width // HEAD_WIDTH))
        super().__init__(patch, slabs, rows, heads, z, y, z, y, 2 * x - 1)
        self.axes, self.slabs, self.heads = axes, extent[0], heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        token_indices, padding_mask, inverse_indices, row = _compute_window_indices(
            self.axes, self.slabs, region, x.device
        )
        tokens = self.qkv(x).view(len(x) // self.slabs, -1, 3, self.heads, x.shape[3] // self.heads)
        windows = tokens.index_select(1, token_indices.flatten()).unflatten(1, token_indices.shape)
        query, key, value = windows.permute(5, 0, 1, 2, 3, 6, 4, 7)
        bias = self.get_position_bias(row, token_indices.shape[1])[:, :, None] + padding_mask
        scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5 + bias
        attended = (scores.softmax(-1) @ value).transpose(4, 5).reshape(len(tokens), -1, x.shape[3])
        return self.out(attended.index_select(1, inverse_indices)).view(x.shape)

    def get_position_bias(self, first: int, rows: int) -> Tensor:
        """Return the bias [slab windows, row windows, heads, query, key], for any longitude."""
        pairs = self.table[:, first : first + rows].unfold(-1, self.axes[2].window, 1).flip(-2)
        return pairs.movedim(-2, 5).flatten(6).flatten(3, 5)

    def get_coverage_mask(self, region: GridRegion) -> Tensor:
        _, inside, first = self.axes[1].partition_range(region.top, region.height)
        rows = functional.pad(inside, (0, 0, first, self.table.shape[1] - first - len(inside)))
        return rows[:, None, None, :, None, None, None] & rows[:, None, None, None, None, :, None]


@lru_cache(256)
def _compute_window_indices(
    axes: tuple[WindowAxis, ...], slabs: int, region: GridRegion, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return window token indices, padding mask, inverse indices and first row window index."""
    ranges = (
        (0, slabs, False),
        (region.top, region.height, False),
        (region.left, region.width, region.is_periodic),
    )
    partitions: list[tuple[Any, ...]] = [
        axis.partition_range(*axis_range) for axis, axis_range in zip(axes, ranges, strict=True)
    ]

    def broadcast_axes(field_index: int) -> list[Tensor]:
        z, y, x = (partition[field_index] for partition in partitions)
        return [
            z[:, None, None, :, None, None],
            y[None, :, None, None, :, None],
            x[None, None, :, None, None, :],
        ]

    z, y, x = broadcast_axes(0)
    token_indices = (z * region.height + y) * region.width + x
    z, y, x = broadcast_axes(1)
    padding_mask = torch.where(z & y & x, 0.0, -math.inf).flatten(3)[:, :, :, None, None]
    positions = (
        torch.arange(token_indices.numel()).view(token_indices.shape).permute(0, 3, 1, 4, 2, 5)
    )
    z, y, x = (
        axis.compute_inverse_indices(*axis_range)
        for axis, axis_range in zip(axes, ranges, strict=True)
    )
    inverse_indices = positions.flatten(4).flatten(2, 3).flatten(0, 1)[z][:, y][:, :, x].flatten()
    return (
        token_indices.flatten(3).to(device),
        padding_mask.to(device),
        inverse_indices.to(device),
        partitions[1][2],
    )
