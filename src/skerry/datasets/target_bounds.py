"""Inferring the values that a target can have, from its name and summed training statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skerry.data import units
from skerry.datasets.column_names import is_nonnegative_quantity, is_percentage, is_temperature
from skerry.storage.serialization import Arrays

_UPPER_BOUNDS = np.array([1, 100], np.float32)
MAX_FRACTION_BEYOND_NAMED_BOUND = 0.05
"""Instruments report slightly impossible values, such as -2 ug/m3 or a humidity of 101%."""
_MIN_FRACTION_AT_BOUND = 0.01


class TargetBounds(NamedTuple):
    """Arrays by target."""

    is_nonnegative: np.ndarray
    upper: np.ndarray
    """1, 100 or infinity."""
    is_named: np.ndarray
    """For the lower and the upper bound, whether the target's name implies it."""


def count_values_at_bounds(targets: np.ndarray, near_fraction: float) -> Arrays:
    """Return counts of `targets`, which are by target and row, for `infer_target_bounds`.

    A value is near an upper bound from `near_fraction` of it.
    """
    bounds = _UPPER_BOUNDS[:, None, None]
    return {
        "below_zero": (targets < 0).sum(1),
        "zero": (targets == 0).sum(1),
        "near_upper_bound": (targets >= near_fraction * bounds).sum(2),
        "above_upper_bound": (targets > bounds).sum(2),
    }


def infer_target_bounds(
    names: Sequence[str], totals: Arrays, value_counts: np.ndarray, is_skewed: np.ndarray
) -> TargetBounds:
    """`totals` holds the summed `count_values_at_bounds`, out of `value_counts` values."""
    negative, zero, near, above = (
        totals[name] / value_counts.clip(1)
        for name in ("below_zero", "zero", "near_upper_bound", "above_upper_bound")
    )
    can_be_bounded = ~np.array([*map(is_temperature, names)])
    has_upper_name = [*map(is_percentage, names)] & (
        above + negative < MAX_FRACTION_BEYOND_NAMED_BOUND
    )
    has_upper_shape = (above + negative == 0) & (near > _MIN_FRACTION_AT_BOUND) & can_be_bounded
    has_upper_shape &= [not units.detect_pollutant(name) for name in names]
    upper = np.where(has_upper_name | has_upper_shape, _UPPER_BOUNDS[:, None], np.inf).min(0)
    has_lower_name = [*map(is_nonnegative_quantity, names)] & (
        negative < MAX_FRACTION_BEYOND_NAMED_BOUND
    )
    # A bound shows as values that accumulate at it. A warm season only happens to be above 0.
    has_lower_shape = (
        (is_skewed & can_be_bounded) | (zero > _MIN_FRACTION_AT_BOUND) | (upper < np.inf)
    )
    is_nonnegative = has_lower_name | (has_lower_shape & (negative == 0))
    return TargetBounds(is_nonnegative, upper, np.stack([has_lower_name, has_upper_name.any(0)]))


def is_right_skewed(means: np.ndarray, stds: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    return (skewness > 0.3) | (stds > 0.75 * means)
