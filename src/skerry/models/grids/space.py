"""The spatial domain and regions of grid networks, and their base modules."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn


class GridRegion(NamedTuple):
    """A rectangle of a grid whose row 0 is southernmost. On a globe it may cross the seam."""

    top: int
    left: int
    height: int
    width: int
    is_periodic: bool
    """Whether it spans all longitudes of a global grid, so that its west and east edges meet."""

    def to_patch_region(self, size: int) -> GridRegion:
        """Return the patches of `size` that the region overlaps, aligned to the whole domain."""
        top, left = self.top // size, self.left // size
        bottom, right = -(-(self.top + self.height) // size), -(-(self.left + self.width) // size)
        return GridRegion(top, left, bottom - top, right - left, self.is_periodic)


@dataclass(frozen=True)
class GridDomain:
    """The whole domain, whose latitudes ascend."""

    latitudes: tuple[float, ...]
    longitudes: tuple[float, ...]
    wraps: bool
    channels: tuple[tuple[str, float | None], ...]
    """Each predicted channel's variable, and its level unless it is at the surface."""
    history: int
    """The number of input frames, each with all predicted channels: changes, then the state."""
    extras: int
    """The number of forcing and static channels, which follow the frames."""

    @property
    def height(self) -> int:
        return len(self.latitudes)

    @property
    def width(self) -> int:
        return len(self.longitudes)

    @property
    def output_channel_count(self) -> int:
        return len(self.channels)

    @property
    def input_channel_count(self) -> int:
        return self.history * self.output_channel_count + self.extras

    @property
    def full_region(self) -> GridRegion:
        return self.create_region(0, 0, self.height, self.width)

    def create_region(self, top: int, left: int, height: int, width: int) -> GridRegion:
        is_periodic = self.wraps and width == self.width
        return GridRegion(top, 0 if is_periodic else left, height, width, is_periodic)


class GridModule(nn.Module):
    """A network that runs on any region of its domain, and reads no cell outside that region."""

    def __init__(self, domain: GridDomain) -> None:
        super().__init__()
        self.space = domain

    def forward(self, x: Tensor, top: int = 0, left: int = 0) -> Tensor:
        """Map `x` [batch, inputs, height, width] to each predicted channel's scaled change."""
        region = self.space.create_region(top, left, *x.shape[2:])
        shift = left - region.left
        cells = (x.roll(shift, 3) if shift else x).permute(0, 2, 3, 1).contiguous()
        change = self.predict_change(cells, region).permute(0, 3, 1, 2)
        return change.roll(-shift, 3) if shift else change

    def predict_change(self, cells: Tensor, region: GridRegion) -> Tensor:
        """Compute `forward` for `cells` in channels-last layout."""
        raise NotImplementedError

    def get_coverage_masks(self, top: int, left: int, height: int, width: int) -> dict[str, Tensor]:
        """Return, for each spatial parameter, the mask of the entries that a region uses."""
        region = self.space.create_region(top, left, height, width)
        return {
            f"{path}.table": layer.get_coverage_mask(region.to_patch_region(layer.patch)).expand(
                layer.table.shape
            )
            for path, layer in self.named_modules()
            if isinstance(layer, Placed)
        }


class Placed(nn.Module):
    """A parameter table whose entries each belong to one location on a grid of patches."""

    def __init__(self, patch: int, *shape: int) -> None:
        super().__init__()
        self.patch = patch
        self.table = nn.Parameter(torch.zeros(shape))

    def get_coverage_mask(self, region: GridRegion) -> Tensor:
        """Return the entries that the patches of `region` use, broadcastable to the table."""
        raise NotImplementedError
