"""Lazy reading of NetCDF, Zarr and GRIB into a grid.

xarray is imported only when data is read.
"""

from skerry.data.grids.channels import Channel, resolve_channels
from skerry.data.grids.detection import is_gridded_source
from skerry.data.grids.grid import Grid
from skerry.data.grids.masks import read_region_masks
from skerry.data.grids.owners import reopen_grid, split_grid_by_extent, split_grid_by_owner
from skerry.data.grids.reader import read_grid

__all__ = [
    "Channel",
    "Grid",
    "is_gridded_source",
    "read_grid",
    "read_region_masks",
    "reopen_grid",
    "resolve_channels",
    "split_grid_by_extent",
    "split_grid_by_owner",
]
