"""Arithmetic on directions in degrees. A `mask` selects the outputs that are directions."""

import numpy as np


def wrap_degrees(differences: np.ndarray) -> np.ndarray:
    """Return the equivalent angles from -180 to 180."""
    return (differences + 180) % 360 - 180


def wrap_errors(errors: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return errors if mask is None else np.where(mask, wrap_degrees(errors), errors)


def normalize_directions(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return `values` with the directions from 0 to below 360."""
    # The remainder of a tiny negative angle rounds to 360.
    return values if mask is None else np.where(mask, values % 360 % 360, values)


def compute_components(degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    radians = np.radians(degrees)
    return np.sin(radians), np.cos(radians)


def compute_angles(sines: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan2(sines, cosines)) % 360 % 360


def compute_circular_mean(degrees: np.ndarray) -> np.ndarray:
    """Return the direction of the sum of unit vectors along the first axis, ignoring NaN."""
    return compute_angles(*(np.nansum(values, 0) for values in compute_components(degrees)))


def unwrap_series(series: dict[str, np.ndarray], reference: str) -> dict[str, np.ndarray]:
    """Return `series` within 180 of the one named `reference`, so that a plot can cross north."""
    mean = compute_circular_mean(series[reference])
    centers = mean + np.nan_to_num(wrap_degrees(series[reference] - mean))
    return {name: centers + wrap_degrees(values - centers) for name, values in series.items()}


def compute_coverage_mask(
    observed: np.ndarray, lower: np.ndarray, upper: np.ndarray, mask: np.ndarray | None
) -> np.ndarray:
    """Return which values are in their intervals. A direction's runs clockwise from `lower`."""
    is_covered = (lower <= observed) & (observed <= upper)
    if mask is None:
        return is_covered
    return np.where(mask, (observed - lower) % 360 <= (upper - lower) % 360, is_covered)
