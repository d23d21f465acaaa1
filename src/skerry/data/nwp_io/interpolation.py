"""Interpolate fields on any grid to the sites' positions."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

_TOLERANCE_DEGREES = 1e-4
_MAX_POINT_DISTANCE = 30 / 6371
"""How far, in radians, a site may be from a forecast for one point."""
_MIN_GRID_POINT_COUNT = 16


class Stencil(NamedTuple):
    """The four grid points around each site that lies inside a grid."""

    site_indices: np.ndarray
    point_indices: np.ndarray
    """By site and neighbour, an index into the flattened grid."""
    weights: np.ndarray

    def interpolate_values(self, neighbours: np.ndarray, is_direction: bool = False) -> np.ndarray:
        """Reduce the last axis of `neighbours`. Missing ones, such as land cells, get no weight."""
        if is_direction:
            east, north = (
                self.interpolate_values(f(np.radians(neighbours))) for f in (np.sin, np.cos)
            )
            return np.asarray(np.degrees(np.arctan2(east, north)) % 360)
        weights = np.where(np.isfinite(neighbours), self.weights, 0)
        with np.errstate(invalid="ignore"):
            means = (np.where(weights > 0, neighbours, 0) * weights).sum(-1) / weights.sum(-1)
        return np.asarray(means, np.float32)


def compute_bilinear_stencil(
    latitudes: np.ndarray, longitudes: np.ndarray, positions: np.ndarray
) -> Stencil:
    """Return the stencil of a grid by latitude and longitude, whose axes may be in any order."""
    rows, row_weights = _locate_on_axis(latitudes, np.arange(len(latitudes)), positions[:, 0])
    # The axis starts after its widest gap, so that a region may span the 0 or 180 meridian.
    order = np.argsort(longitudes % 360)
    gaps = np.diff(longitudes[order] % 360, append=longitudes[order[0]] % 360 + 360)
    order = np.roll(order, -1 - gaps.argmax())
    west = longitudes[order[0]]
    axis = (longitudes[order] - west) % 360
    if len(order) > 2 and gaps.max() < 1.5 * np.median(gaps):  # Global
        axis, order = np.append(axis, 360), np.append(order, order[0])
    offsets = (positions[:, 1] - west + _TOLERANCE_DEGREES) % 360 - _TOLERANCE_DEGREES
    columns, column_weights = _locate_on_axis(axis, order, offsets)
    points = (rows[:, :, None] * len(longitudes) + columns[:, None]).reshape(-1, 4)
    weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 4)
    sites = np.flatnonzero(~np.isnan(weights).any(1))
    return Stencil(sites, points[sites], weights[sites])


def _locate_on_axis(
    axis: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two `indices` around each of `values`, with weights that are NaN outside."""
    order = np.argsort(axis)
    axis = axis[order].astype(float)
    location = np.interp(values, axis, np.arange(len(axis)))
    lower = location.astype(int).clip(0, max(len(axis) - 2, 0))
    is_inside = abs(values.clip(axis[0], axis[-1]) - values) <= _TOLERANCE_DEGREES
    fraction = np.where(is_inside, location - lower, np.nan)
    pairs = np.stack([lower, np.minimum(lower + 1, len(axis) - 1)], 1)
    return indices[order][pairs], np.stack([1 - fraction, fraction], 1)


def compute_point_stencil(
    latitudes: np.ndarray, longitudes: np.ndarray, positions: np.ndarray
) -> Stencil:
    """Return the stencil of any points: bilinear if they form a grid, else by inverse distance."""
    latitudes, longitudes = np.ravel(latitudes), np.ravel(longitudes)
    axes = [np.unique(values, return_inverse=True) for values in (latitudes, longitudes)]
    (row_axis, rows), (column_axis, columns) = axes
    if len(row_axis) * len(column_axis) == len(rows) and min(len(row_axis), len(column_axis)) > 1:
        stencil = compute_bilinear_stencil(row_axis, column_axis, positions)
        points = np.argsort(rows * len(column_axis) + columns)
        return stencil._replace(point_indices=points[stencil.point_indices])
    tree = KDTree(_to_unit_vectors(latitudes, longitudes), balanced_tree=False)
    distances, points = tree.query(_to_unit_vectors(*positions.T), [1, 2, 3, 4])
    points, limits = points.clip(0, tree.n - 1), _MAX_POINT_DISTANCE
    if tree.n >= _MIN_GRID_POINT_COUNT:
        limits = tree.query(tree.data[points[:, 0]], [4])[0][:, 0]
    else:  # A few points are stations, so each site takes the nearest.
        distances[:, 1:] = np.inf
    sites = np.flatnonzero(distances[:, 0] <= limits)
    return Stencil(sites, points[sites], 1 / distances[sites].clip(1e-9) ** 2)


def _to_unit_vectors(latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
    north, east = np.radians(np.nan_to_num(latitudes)), np.radians(np.nan_to_num(longitudes))
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1)
