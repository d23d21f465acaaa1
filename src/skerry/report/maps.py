"""Rendering fields as small PNG images with latitude and longitude axes."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.colors import Colormap, to_hex
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from skerry.config.grids import GridDomain
from skerry.data.grids import cells
from skerry.datasets.grid.records import ForecastMaps

_COLOR_LEVEL_COUNT = 19


class ColorScale(NamedTuple):
    colormap: Colormap
    low: float
    high: float

    @classmethod
    def from_values(cls, values: np.ndarray, signed: bool = False) -> ColorScale:
        """Return a scale that clips the outliers of `values`. If `signed`, centre it on zero."""
        finite = values[np.isfinite(values)]
        low, high = np.quantile(finite, [0.005, 0.995]) if len(finite) else (0, 1)
        low, high = (-max(-low, high), max(-low, high)) if signed else (low, high)
        colormap = mpl.colormaps["RdBu_r" if signed else "viridis"].resampled(_COLOR_LEVEL_COUNT)
        return cls(colormap, float(low), float(high if high > low else low + 1))

    @property
    def gradient_stops(self) -> str:
        return ",".join(to_hex(self.colormap(level)) for level in range(self.colormap.N))

    def render_image(self, field: np.ndarray) -> str:
        """Return `field` as a PNG data URL, with north at the top."""
        pixels = self.colormap((field[::-1] - self.low) / (self.high - self.low), bytes=True)
        imsave(png := io.BytesIO(), pixels, format="png", metadata={"Software": ""})
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


class MapAxes(NamedTuple):
    aspect_ratio: float
    latitude_ticks: list[tuple[str, float]]
    """Like `longitude_ticks`, each tick's label and its position in per cent."""
    longitude_ticks: list[tuple[str, float]]


class MapMosaic:
    """Owners' maps, as tiles on the smallest part of the domain that holds them all."""

    def __init__(self, domain: GridDomain, tiles: Sequence[ForecastMaps]) -> None:
        self._domain, self._tiles = domain, tiles
        self._rows = _fill_index_gaps(np.concatenate([tile.rows for tile in tiles]))
        columns = np.concatenate([tile.columns for tile in tiles])
        # A single tile may wrap around the last column, and is already in order.
        self._columns = columns if len(tiles) == 1 else _fill_index_gaps(columns)

    def merge_values(self, values_by_tile: Sequence[np.ndarray]) -> np.ndarray:
        """Merge the tiles' values into one array, with NaN where no tile has any."""
        shape = (*values_by_tile[0].shape[:-2], len(self._rows), len(self._columns))
        merged = np.full(shape, np.nan, np.float32)
        order = self._columns.argsort()
        for tile, values in zip(self._tiles, values_by_tile, strict=True):
            columns = order[np.searchsorted(self._columns, tile.columns, sorter=order)]
            index = ..., self._rows.searchsorted(tile.rows).reshape(-1, 1), columns
            merged[index] = np.where(np.isnan(values), merged[index], values)
        return merged

    def compute_axes(self) -> MapAxes:
        longitudes = np.unwrap(np.array(self._domain.longitudes)[self._columns], period=360)
        row_edges = cells.compute_cell_edges(np.array(self._domain.latitudes)[self._rows])
        column_edges = cells.compute_cell_edges(longitudes)
        width, height = np.ptp(column_edges), np.ptp(row_edges)
        # A degree of longitude shrinks towards the poles.
        longitude_scale = np.cos(np.radians(row_edges.mean())) if width < 180 else 1
        return MapAxes(
            np.clip(longitude_scale * width / height, 0.8, 6),
            _compute_ticks(row_edges, "NS"),
            _compute_ticks(column_edges, "EW"),
        )


def _fill_index_gaps(indices: np.ndarray) -> np.ndarray:
    """Return the evenly spaced range that has all `indices`, including gaps between owners."""
    unique = np.unique(indices)
    return np.arange(unique[0], unique[-1] + 1, max(1, np.gcd.reduce(np.diff(unique))))


def _compute_ticks(edges: np.ndarray, hemispheres: str) -> list[tuple[str, float]]:
    ticks = []
    for degrees in MaxNLocator(4, steps=[1, 2, 3, 4.5, 6, 9, 10]).tick_values(*edges[[0, -1]]):
        percentage = 100 * (degrees - edges[0]) / np.ptp(edges)
        signed_degrees = (degrees + 180) % 360 - 180
        hemisphere = hemispheres[int(signed_degrees < 0)] if signed_degrees % 180 else ""
        if 6 <= percentage <= 94:
            ticks.append((f"{abs(signed_degrees):g}°{hemisphere}", round(percentage, 1)))
    return ticks
