"""The sites at which gridded forecasts are sampled."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import polars as pl

from skerry.data.nwp_io.interpolation import Stencil
from skerry.data.site_matching import SiteKey
from skerry.data.table import SITE_COLUMN
from skerry.errors import SkerryError, format_list

SITE_KEY_SEPARATOR = "\0"
"""Joins the owner and site in the label of an interpolated row."""

type Positions = Mapping[SiteKey, tuple[float, float]]
"""Each site's latitude and longitude."""


class SiteSampler:
    def __init__(self, positions: Positions, has_any_position: bool) -> None:
        """`has_any_position` also counts the sites that other workers read."""
        self._sites, self.has_any_position = list(positions), has_any_position
        self._points = np.array([*positions.values()], float).reshape(-1, 2)
        self._stencils: dict[Hashable, Stencil] = {}

    def get_stencil(self, grid_key: Hashable, compute: Callable[[np.ndarray], Stencil]) -> Stencil:
        """Return the stencil of a grid, which is computed from the positions only once."""
        if not self.has_any_position:
            raise SkerryError(
                "It must be interpolated to the sites, whose positions are unknown. Give "
                "--site-metadata a table with the columns site, latitude and longitude."
            )
        if grid_key not in self._stencils:
            self._stencils[grid_key] = compute(self._points)
        return self._stencils[grid_key]

    def get_labels(self, stencil: Stencil) -> pl.Series:
        labels = [SITE_KEY_SEPARATOR.join(self._sites[index]) for index in stencil.site_indices]
        return pl.Series(SITE_COLUMN, labels, pl.String)

    def list_sampled_sites(self) -> set[SiteKey]:
        stencils = self._stencils.values()
        return {self._sites[index] for stencil in stencils for index in stencil.site_indices}

    def describe_outside_sites(self) -> list[str]:
        sampled = self.list_sampled_sites()
        outside = [
            f"{site[1]} (latitude {latitude:g}, longitude {longitude:g})"
            for site, (latitude, longitude) in zip(self._sites, self._points, strict=True)
            if self._stencils and site not in sampled
        ]
        return [f"The NWP's grid does not cover {format_list(outside, 3)}."] if outside else []
