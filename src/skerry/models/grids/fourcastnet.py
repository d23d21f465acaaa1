"""FourCastNet (Pathak et al., 2022): patch tokens that are mixed in Fourier space."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.grids.base import GridNetwork
from skerry.models.grids.layers import (
    GridNetworkSize,
    Head,
    Mlp,
    Neighbours,
    Patches,
    Stencil,
    build_range_mask,
    resolve_network_size,
)
from skerry.models.grids.space import GridDomain, GridModule, GridRegion, Placed

SIZE_PRESETS = {
    "tiny": GridNetworkSize(patch=4, width=32, layers=1),
    "small": GridNetworkSize(patch=4, width=48, layers=2),
    "medium": GridNetworkSize(patch=2, width=256, layers=8),
    "published": GridNetworkSize(patch=8, width=768, layers=12, local=False),
}
MAX_GROUP_COUNT = 8
SPARSITY_THRESHOLD = 0.01


class FourCastNet(GridNetwork):
    name = "fourcastnet"

    def build_module(self, domain: GridDomain) -> GridModule:
        return FourierNet(domain, resolve_network_size(self.job, SIZE_PRESETS))


class FourierNet(GridModule):
    def __init__(self, domain: GridDomain, size: GridNetworkSize) -> None:
        super().__init__(domain)
        self.embed = Patches(domain.input_channel_count, size.width, size.patch, overlap=size.local)
        self.positions = PositionEmbedding(domain, size)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.head = Head(size.width, domain.output_channel_count, size.patch)
        self.stencil = Stencil(domain) if size.local else None

    def predict_change(self, cells: Tensor, region: GridRegion) -> Tensor:
        patches = region.to_patch_region(self.embed.size)
        x = self.embed(cells, region) + self.positions(patches)
        for block in self.blocks:
            x = block(x, patches)
        change = self.head(x, region)
        return change + self.stencil(cells, region) if self.stencil else change


class PositionEmbedding(Placed):
    def __init__(self, domain: GridDomain, size: GridNetworkSize) -> None:
        patches = domain.full_region.to_patch_region(size.patch)
        super().__init__(size.patch, patches.height, patches.width, size.width)

    def forward(self, region: GridRegion) -> Tensor:
        rows = self.table[region.top : region.top + region.height]
        return rows[:, torch.arange(region.left, region.left + region.width) % rows.shape[1]]

    def get_coverage_mask(self, region: GridRegion) -> Tensor:
        rows, columns, _ = self.table.shape
        inside = build_range_mask(rows, region.top, region.height)[:, None] & build_range_mask(
            columns, region.left, region.width
        )
        return inside[..., None]


class Block(nn.Module):
    def __init__(self, size: GridNetworkSize) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        self.filter = FourierFilter(size.width)
        self.neighbours = Neighbours(size.width) if size.local else None
        self.mlp = Mlp(size.width, gated=size.local)

    def forward(self, x: Tensor, region: GridRegion) -> Tensor:
        normalized = self.before(x)
        x = (
            x
            + self.filter(normalized)
            + (self.neighbours(normalized, region) if self.neighbours else normalized)
        )
        return x + self.mlp(self.between(x))


class FourierFilter(nn.Module):
    """One small complex MLP shared by all frequencies, so it applies to a region of any size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        groups = math.gcd(width, MAX_GROUP_COUNT)
        self.first, self.second = GroupedComplex(width, groups), GroupedComplex(width, groups)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(x.float(), dim=(1, 2), norm="ortho")
        modes = self.second(self.first(torch.view_as_real(spectrum)).relu())
        filtered = torch.view_as_complex(
            functional.softshrink(modes, SPARSITY_THRESHOLD).float().contiguous()
        )
        return torch.fft.irfft2(filtered, x.shape[1:3], dim=(1, 2), norm="ortho")


class GroupedComplex(nn.Module):
    """A block-diagonal complex linear layer, on [..., width, real and imaginary part]."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(groups, width // groups, width // groups, 2))
        self.bias = nn.Parameter(torch.zeros(groups, 1, 2 * width // groups))

    def forward(self, z: Tensor) -> Tensor:
        real, imaginary = self.weight.unbind(3)
        # As one real product, which is faster than a complex one and allows bfloat16.
        matrix = torch.stack([self.weight, torch.stack([-imaginary, real], 3)], 2)
        matrix = matrix.flatten(3).flatten(1, 2)
        groups = z.reshape(-1, *matrix.shape[:2]).transpose(0, 1)
        return torch.baddbmm(self.bias, groups, matrix).transpose(0, 1).reshape(z.shape)
