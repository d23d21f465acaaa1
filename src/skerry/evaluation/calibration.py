"""The stored table of scaled errors that turns point predictions into distributions."""

import numpy as np

from skerry.datasets.examples import Examples
from skerry.evaluation.distribution import PredictiveDistribution
from skerry.evaluation.error_scale import ErrorScaleModel
from skerry.storage.records import Record

_MAX_DIRECTION_ERROR = 179.9
"""Less than half a turn, so that an interval cannot overlap itself."""
_STEPS_PER_KNOT = 32
"""Rows are interpolated at this many positions between two knots, so that cells can share them."""


class ErrorTable(Record, id="evaluation.error_table"):
    """The distribution of scaled errors, by group of outputs and by knot of the prediction level.

    A group with too few errors has NaN quantiles.
    """

    probabilities: np.ndarray
    quantiles: np.ndarray
    """By group, knot and each of `probabilities`, for the values between the target's bounds."""
    knots: np.ndarray | None = None
    """By group, ascending `PredictionLevels.levels`. None if errors do not depend on the level."""
    bound_probabilities: np.ndarray | None = None
    """By group and knot, the point masses at the lower and at the upper bound."""
    lead_factors: np.ndarray | None = None
    """By output, the size of its errors relative to its group's."""


class Calibration(Record, id="evaluation.calibration"):
    table: ErrorTable | None = None
    """None for a model without a predictive distribution."""
    lead_count: int = 1
    """The number of consecutive outputs that `assign_lead_groups` divides into groups."""
    scale_model: ErrorScaleModel | None = None
    """Replaces `Examples.get_error_scale`."""
    fallback_variance_ratios: np.ndarray | None = None
    """By output, the error variance without lead inputs over that with them."""

    def predict_distribution(
        self, examples: Examples, predicted: np.ndarray
    ) -> PredictiveDistribution | None:
        """Return the distribution around `predicted`, which is in the data's units."""
        if not (table := self.table):
            return None
        scales = self.compute_error_scales(examples, predicted)
        groups = self._select_groups(table, examples, predicted)
        lower, upper = compute_bounds(examples, predicted)
        if table.lead_factors is not None:
            scales = scales * table.lead_factors
        if table.knots is None:
            row_indices = np.broadcast_to(groups, predicted.shape).copy()
            quantiles = table.quantiles[:, 0].astype(np.float64)
            masses = np.zeros((len(quantiles), 2))
        else:
            levels = examples.get_prediction_levels(predicted)
            assert levels
            scales = scales * levels.scale_factors
            positions = locate_levels(levels.levels, table.knots[groups])
            row_indices, quantiles, masses = _interpolate_rows(
                table, groups, positions, np.isfinite(lower), np.isfinite(upper)
            )
        return PredictiveDistribution(
            centers=predicted.astype(lower.dtype, copy=False),
            scales=scales.astype(lower.dtype, copy=False),
            lower=lower,
            upper=upper,
            row_indices=row_indices,
            error_quantiles=quantiles,
            bound_probabilities=masses,
            probabilities=table.probabilities,
            direction_mask=examples.get_direction_mask(),
        )

    def compute_error_scales(self, examples: Examples, predicted: np.ndarray) -> np.ndarray:
        if self.scale_model:
            return self.scale_model.predict(examples, predicted)
        scales, ratios = examples.get_error_scale(), self.fallback_variance_ratios
        if ratios is None or (shares := examples.get_fallback_shares()) is None:
            return scales
        return scales * np.sqrt(1 + shares * (ratios - 1))

    def _select_groups(
        self, table: ErrorTable, examples: Examples, predicted: np.ndarray
    ) -> np.ndarray:
        """Return each output's group or, with error groups, each cell's first that has errors."""
        if not (error_groups := examples.get_error_groups()):
            return assign_lead_groups(predicted.shape[1], self.lead_count)
        selected, *fallbacks = error_groups.codes
        for codes in fallbacks:
            selected = np.where(np.isnan(table.quantiles[selected, 0, 0]), codes, selected)
        return selected


NO_CALIBRATION = Calibration()


def assign_lead_groups(output_count: int, lead_count: int) -> np.ndarray:
    """Return each output's group: by target, the leads 1, 2, 3 to 4, 5 to 8, and so on."""
    by_lead = np.ceil(np.log2(np.arange(1, lead_count + 1))).astype(np.intp)
    return (np.arange(output_count // lead_count)[:, None] * (by_lead[-1] + 1) + by_lead).ravel()


def compute_bounds(examples: Examples, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value of each cell, which may be infinite."""
    extreme = np.full(predicted.shape, np.inf, predicted.dtype)
    with np.errstate(invalid="ignore"):  # An infinite direction has no remainder.
        lower, upper = examples.clip_predictions(-extreme), examples.clip_predictions(extreme)
    if (mask := examples.get_direction_mask()) is not None:
        lower[:, mask] = predicted[:, mask] - _MAX_DIRECTION_ERROR
        upper[:, mask] = predicted[:, mask] + _MAX_DIRECTION_ERROR
    return lower, upper


def locate_levels(levels: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the fractional index of each of `levels` among its output's row of `knots`."""
    positions = np.zeros(levels.shape, np.float32)
    for start, width in zip(knots.T[:-1], np.diff(knots).T, strict=True):
        # Levels that equal several knots, such as predictions of 0, belong to the first.
        fractions = (levels - start) / np.maximum(width, 1e-12)
        positions += np.fmin(np.fmax(fractions, 0, out=fractions), 1, out=fractions)
    return positions


def _interpolate_rows(
    table: ErrorTable,
    groups: np.ndarray,
    positions: np.ndarray,
    has_lower: np.ndarray,
    has_upper: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's row index, and the rows' error quantiles and point masses."""
    assert table.bound_probabilities is not None
    group_count, knot_count, _ = table.quantiles.shape
    step_count = (knot_count - 1) * _STEPS_PER_KNOT + 1
    steps = (positions * _STEPS_PER_KNOT + 0.5).astype(np.intp)
    keys = 4 * (groups * step_count + steps) + 2 * has_lower + has_upper
    is_used = np.zeros(4 * group_count * step_count, bool)
    is_used[keys] = True
    used_keys = np.flatnonzero(is_used)
    row_by_key = np.empty(len(is_used), np.intp)
    row_by_key[used_keys] = np.arange(len(used_keys))

    row_groups, row_steps = np.divmod(used_keys // 4, step_count)
    left, remainders = np.divmod(row_steps, _STEPS_PER_KNOT)
    right, weights = np.minimum(left + 1, knot_count - 1), remainders[:, None] / _STEPS_PER_KNOT
    quantiles, masses = (
        (1 - weights) * values[row_groups, left] + weights * values[row_groups, right]
        for values in (table.quantiles, table.bound_probabilities)
    )
    # A bound does not apply to a forecast whose lookback violates it.
    masses *= (used_keys[:, None] & [2, 1]) > 0
    return row_by_key[keys], quantiles, masses
