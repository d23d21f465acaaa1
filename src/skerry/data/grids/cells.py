"""Latitude and longitude axes: ordering, cell areas and regridding."""

from collections.abc import Iterable

import numpy as np

from skerry.errors import SkerryError

COORDINATE_TOLERANCE = 1e-3
"""The difference in degrees below which two coordinates are equal."""
MAX_CELL_COUNT = 100_000_000

GridAxes = tuple[np.ndarray, np.ndarray]
"""Latitudes and longitudes."""


def compute_enclosing_axes(parts: Iterable[GridAxes]) -> GridAxes:
    """Return the smallest grid that contains all `parts`, with gaps between them filled.

    Latitudes ascend. Longitudes increase continuously: from 0 on a global grid, otherwise from a
    western edge between -180 and 180.
    """
    latitude_parts, longitude_parts = zip(*parts, strict=True)
    rows = _deduplicate_coordinates(np.concatenate(latitude_parts))
    columns = _deduplicate_coordinates(normalize_longitudes(np.concatenate(longitude_parts)))
    gaps = np.diff(columns, append=columns[0] + 360)
    if gaps.max() > 1.5 * gaps.min() or len(columns) == 1:
        columns = np.roll(columns, -gaps.argmax() - 1)
        columns = (columns[0] + 180) % 360 - 180 + (columns - columns[0]) % 360
    if len(latitude_parts) > 1:
        rows = _fill_axis_gaps(rows, list(latitude_parts), "latitudes")
        offsets = [normalize_longitudes(part - columns[0]) for part in longitude_parts]
        columns = _fill_axis_gaps(columns, offsets, "longitudes")
    if len(rows) * len(columns) > MAX_CELL_COUNT:
        raise SkerryError(f"The grid has more than {MAX_CELL_COUNT:,} cells. Use --coarsen.")
    return rows.round(6), columns.round(6)


def normalize_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Wrap `longitudes` to [0, 360)."""
    return (longitudes + COORDINATE_TOLERANCE) % 360 - COORDINATE_TOLERANCE


def _deduplicate_coordinates(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[np.diff(values, prepend=-np.inf) > COORDINATE_TOLERANCE]


def _fill_axis_gaps(axis: np.ndarray, parts: list[np.ndarray], name: str) -> np.ndarray:
    parts = [_deduplicate_coordinates(part) for part in parts]
    steps = [compute_spacing(part) for part in parts if len(part) > 1]
    has_one_spacing = not steps or max(steps) <= 1.02 * min(steps)
    if not steps or (has_one_spacing and len(axis) in map(len, parts)):
        return axis
    counts = np.diff(axis) / min(steps)
    rounded_counts = counts.round().astype(int)
    # Gaussian latitudes are only nearly even.
    if not has_one_spacing or not rounded_counts.all() or abs(counts - rounded_counts).max() > 0.1:
        sizes = " and ".join(dict.fromkeys(f"{step:.4g}°" for step in (min(steps), max(steps))))
        raise SkerryError(
            f"Their {name} do not lie on one grid ({sizes} apart). Bring them onto one with "
            f"--coarsen {max(steps):.4g}."
        )
    indices = np.cumsum([0, *rounded_counts])
    return np.interp(np.arange(indices[-1] + 1), indices, axis)


def compute_spacing(axis: np.ndarray) -> float:
    return float(np.median(np.diff(axis))) if len(axis) > 1 else 0.0


def is_periodic(longitudes: np.ndarray) -> bool:
    step = compute_spacing(longitudes)
    return step > 0 and abs(step * len(longitudes) - 360) < step / 2


def find_axis_indices(values: np.ndarray, axis: np.ndarray, circle: bool = False) -> np.ndarray:
    """Return the index of each value on the ascending `axis`, or -1. `circle` wraps at 360°."""
    values = axis[0] + normalize_longitudes(values - axis[0]) if circle else values
    indices = np.searchsorted(axis, values - COORDINATE_TOLERANCE).clip(max=len(axis) - 1)
    return np.where(abs(axis[indices] - values) <= COORDINATE_TOLERANCE, indices, -1)


def compute_cell_edges(axis: np.ndarray) -> np.ndarray:
    """Return the midpoints between the cell centres in `axis`, extrapolated at both ends."""
    if len(axis) == 1:
        return axis + np.array([-COORDINATE_TOLERANCE, COORDINATE_TOLERANCE])
    padded = np.pad(axis, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _compute_latitude_sines(latitudes: np.ndarray) -> np.ndarray:
    return np.sin(np.radians(latitudes.clip(-90, 90)))


def compute_area_weights(latitudes: np.ndarray) -> np.ndarray:
    """Return the cell area at each of `latitudes`, normalized to a mean of 1."""
    area = np.diff(_compute_latitude_sines(compute_cell_edges(latitudes)))
    return area / area.mean()


def coarsen_axes(axes: GridAxes, degrees: float) -> tuple[GridAxes, GridAxes]:
    """Return axes with a spacing of `degrees`, and their row and column overlaps with `axes`.

    Cells are aligned to the south pole and the prime meridian, so owners that coarsen independently
    get the same grid. A cell is included if its centre is inside `axes`.
    """
    if abs(360 / degrees - round(360 / degrees)) > 1e-6:
        raise SkerryError(f"--coarsen must divide 360°, as 1.5, 2.5 and 5 do; {degrees:g} doesn't.")
    spacing = max(map(compute_spacing, axes))
    if spacing > 1.02 * degrees:
        raise SkerryError(
            f"Its cells are {spacing:.4g}° wide, so --coarsen {degrees:g} is too fine."
        )
    latitude_edges, longitude_edges = map(compute_cell_edges, axes)
    south, north = latitude_edges[[0, -1]] - COORDINATE_TOLERANCE
    west, east = longitude_edges[[0, -1]] - COORDINATE_TOLERANCE
    rows = np.arange(-90, 90 + COORDINATE_TOLERANCE, degrees)
    columns = np.arange(-360, 720, degrees)
    rows = rows[(rows >= south) & ((rows < north) | (latitude_edges[-1] >= 90))]
    columns = columns[(columns >= west) & (columns < east)]
    if not len(rows) or not len(columns):
        raise SkerryError(f"It is smaller than one cell of --coarsen {degrees:g}.")
    half_width = degrees / 2
    row_edges = rows - half_width, rows + half_width, latitude_edges
    row_weights = _compute_overlaps(*map(_compute_latitude_sines, row_edges))
    column_weights = sum(
        _compute_overlaps(columns - half_width, columns + half_width, longitude_edges + offset)
        for offset in (-360, 0, 360)
    )
    return (rows.round(6), columns.round(6)), (row_weights, np.asarray(column_weights))


def _compute_overlaps(low: np.ndarray, high: np.ndarray, fine_edges: np.ndarray) -> np.ndarray:
    overlaps = np.minimum(high[:, None], fine_edges[1:]) - np.maximum(low[:, None], fine_edges[:-1])
    return overlaps.clip(0)


def compute_area_weighted_mean(
    values: np.ndarray, row_weights: np.ndarray, column_weights: np.ndarray
) -> np.ndarray:
    """Return the area-weighted mean of the finite `values`, or NaN where coverage is under half."""
    row_weights, column_weights = (
        (w / w.sum(1, keepdims=True)).astype(np.float32) for w in (row_weights, column_weights)
    )
    observed_mask = np.isfinite(values)
    if observed_mask.all():
        return row_weights @ values @ column_weights.T
    coverage = row_weights @ observed_mask.astype(np.float32) @ column_weights.T
    total = row_weights @ np.where(observed_mask, values, 0) @ column_weights.T
    return np.divide(total, coverage, out=np.full_like(total, np.nan), where=coverage > 0.4999)


def compute_copy_slices(indices: np.ndarray) -> list[tuple[slice, slice]]:
    """Return slice pairs equivalent to `target[indices[i]] = source[i]`, skipping indices of -1.

    Copying slices is faster than fancy indexing.
    """
    slice_pairs, start, targets = [], 0, indices.tolist()
    while start < len(targets):
        end, first = start + 1, targets[start]
        direction = -1 if targets[end : end + 1] == [first - 1] else 1
        if first >= 0:
            while end < len(targets) and 0 <= targets[end] == targets[end - 1] + direction:
                end += 1
            stop = targets[end - 1] + direction
            target = slice(first, stop if stop >= 0 else None, direction)
            slice_pairs.append((slice(start, end), target))
        start = end
    return slice_pairs
