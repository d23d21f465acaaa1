"""The robustness test: swapping inputs for the same cells' values one season earlier or later."""

from collections.abc import Sequence

import numpy as np

from skerry.datasets.grid.feature_spec import SECONDS_PER_DAY, GridSpec
from skerry.datasets.grid.normalization import GridView
from skerry.datasets.grid.regions import Region
from skerry.federation import create_rng

DEFAULT_SWAP_FRACTION, SECONDS_PER_SEASON = 0.3, 91 * SECONDS_PER_DAY


def count_season_steps(spec: GridSpec) -> int:
    return round(SECONDS_PER_SEASON / spec.frequency.seconds)


def perturb_frames(
    view: GridView, ticks: np.ndarray, fraction: float, regions: Sequence[Region]
) -> np.ndarray:
    """Return the frames at `ticks`, with `fraction` of each region's cells swapped."""
    spec, frames = view.spec, view.read_frames(ticks)
    region_cells = [
        np.nonzero(spec.pad_to_domain(region.grid, region.get_valid_mask())) for region in regions
    ]
    for index, tick in np.ndenumerate(ticks):
        # Drawn over the whole domain, so that a cell gets the same draw in every view.
        rng = create_rng(spec.job.seed, "swap", int(tick))
        offset = count_season_steps(spec) * rng.choice([-1, 1])
        draws = rng.random(spec.shape)
        is_swapped = draws < fraction
        for cells in region_cells:
            is_swapped[cells] = draws[cells].argsort().argsort() < round(fraction * len(cells[0]))
        source_tick = tick + offset if view.start <= tick + offset < view.end else tick - offset
        source = view.read_frames(np.array(source_tick))
        has_both_values = ~np.isnan(source + frames[index])
        np.copyto(frames[index], source, where=is_swapped[view.index] & has_both_values)
    return frames
