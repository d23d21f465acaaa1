"""Region masks, read from a file of region codes."""

from typing import Any

import numpy as np

from skerry.config.reader_options import ReaderOptions
from skerry.data.grids import cells
from skerry.data.grids.grid import Grid
from skerry.data.grids.reader import open_fields
from skerry.errors import SkerryError, format_list

MAX_REGION_COUNT = 1000


def read_region_masks(source: Any, grid: Grid) -> dict[str, np.ndarray]:
    """Return each region's mask on `grid`, from the integer field in `source` on any regular grid.

    A cell takes the nearest code. If CF's flag_values and flag_meanings name codes, only those are
    regions; otherwise every code is, as region-1, region-2. Missing cells are in no region.
    """
    field, *others = open_fields(source, ReaderOptions(), [])
    if others or len(field.channels) > 1:
        variable_names = format_list(other.stored_name for other in (field, *others))
        raise SkerryError(
            f"{field.source}: A mask is one field of codes, but this has {variable_names}."
        )
    latitudes, longitudes = cells.compute_enclosing_axes([(field.latitudes, field.longitudes)])
    # The extra row and column are for cells outside the mask's extent.
    codes = np.full((len(latitudes) + 1, len(longitudes) + 1), np.nan)
    rows = cells.find_axis_indices(field.latitudes, latitudes)
    columns = cells.find_axis_indices(field.longitudes, longitudes, True)
    codes[np.ix_(rows, columns)] = field.load_block(0, (0,))[0, 0]
    longitude_edges = cells.compute_cell_edges(longitudes)
    wrapped_longitudes = longitude_edges[0] + (grid.longitudes - longitude_edges[0]) % 360
    rows = np.searchsorted(cells.compute_cell_edges(latitudes), grid.latitudes, "right") - 1
    codes = codes[np.ix_(rows, np.searchsorted(longitude_edges, wrapped_longitudes, "right") - 1)]
    present = np.unique(codes[np.isfinite(codes)])
    if not 0 < len(present) <= MAX_REGION_COUNT or (present % 1).any():
        raise SkerryError(
            f"{field.source}: A mask needs a whole number for each region, and at most "
            f"{MAX_REGION_COUNT:,} of them, on the data's {grid.extent_description}."
        )
    names = field.metadata["flags"] or {code: f"region-{code:.0f}" for code in present}
    return {names[code]: codes == code for code in present if code in names}
