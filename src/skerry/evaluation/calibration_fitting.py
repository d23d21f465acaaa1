"""Fitting a calibration from histograms of validation errors, which add up over owners.

For the sum, each owner bins its predictions by their rank among its own. So every owner counts
toward every knot, and none holds just the owner with the largest values. The shared knots are the
means of the owners' levels at those ranks.
"""

from copy import replace
from typing import NamedTuple

import numpy as np

from skerry.datasets.examples import Examples
from skerry.evaluation.calibration import (
    Calibration,
    ErrorTable,
    assign_lead_groups,
    compute_bounds,
    locate_levels,
)
from skerry.evaluation.error_scale import compute_error_scale_moments, fit_scale_coefficients
from skerry.storage.serialization import Arrays

_PROBABILITIES = np.r_[0.001, 0.005, 0.01, 0.025, np.arange(1, 20) / 20, 0.975, 0.99, 0.995, 0.999]
_P10_INDEX, _MEDIAN_INDEX, _P90_INDEX = _PROBABILITIES.searchsorted([0.1, 0.5, 0.9])
# Rare events are at the highest levels, so knots are denser there.
_KNOT_RANKS = np.array([0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.995])
# Scaled errors up to 200 either way, in bins about 10% wide. Two more bins count the bounds.
_BIN_COUNT, _BIN_UNIT, _BIN_RANGE = 256, 1e-3, 13
_BIN_EDGES = _BIN_UNIT * np.sinh(np.linspace(-_BIN_RANGE, _BIN_RANGE, _BIN_COUNT + 1))
_MIN_ERROR_COUNT = 40
_HALF_TRUST_BLOCK_COUNT = 8
_HALF_TRUST_KNOT_COUNT = 50
_SINGLE_BLOCK_INFLATION = 0.7
_SMOOTHING_INFLATION = 0.04
"""About how much smoothing over knots already widens a distribution."""
_POOLING_TOLERANCE = 2
"""Over the root of the sample size, the log ratio of error sizes that chance explains."""
_BANDWIDTH, _PRIOR_BANDWIDTH = 0.7, 2.0
"""The standard deviations, in knots, of the smoothing kernel and of its prior's."""
_SHARED_PRIOR_COUNT, _LOCAL_PRIOR_COUNT = 30, 3


class _TableFit(NamedTuple):
    table: ErrorTable
    counts: np.ndarray
    """By group and knot, the smoothed number of values."""
    interior_counts: np.ndarray
    """The same without the values at a bound."""


def compute_error_statistics(
    calibration: Calibration, examples: Examples, predicted: np.ndarray
) -> Arrays:
    """Return what `calibrate_from_totals` needs of one owner's errors.

    `calibration` has a table only when an owner fits its own.
    """
    scales = calibration.compute_error_scales(examples, predicted)
    if levels := examples.get_prediction_levels(predicted):
        scales = scales * levels.scale_factors
    errors = -examples.compute_errors(predicted) / np.where(scales > 0, scales, np.nan)
    errors = errors.clip(_BIN_EDGES[0].item(), _BIN_EDGES[-1].item())
    is_scored, block_count = ~np.isnan(errors), np.array(_count_blocks(examples))
    statistics = {"blocks": block_count, "block owners": block_count > 0}

    if error_groups := examples.get_error_groups():
        bins = _assign_bins(errors[is_scored])
        keys = np.concatenate([ids[is_scored] * _BIN_COUNT + bins for ids in error_groups.codes])
        return statistics | {"errors": _count_keys(keys, (error_groups.number, 1, _BIN_COUNT))}

    groups = assign_lead_groups(predicted.shape[1], calibration.lead_count)
    statistics["output counts"] = counts = is_scored.sum(0)
    # The mean square root is less sensitive to one spike than the mean.
    statistics["output roots"] = roots = np.nansum(np.sqrt(abs(errors)), 0, np.float64)
    bins = _assign_bins(errors / _compute_lead_factors(roots, counts, groups))
    group_count = groups[-1] + 1
    if not levels:
        keys = (groups * _BIN_COUNT + bins)[is_scored]
        return statistics | {"errors": _count_keys(keys, (group_count, 1, _BIN_COUNT))}

    knots = _compute_knots(levels.levels, is_scored, groups)
    if (shared := calibration.table) and shared.knots is not None:
        assert shared.bound_probabilities is not None
        # With mostly zeros, an owner has few events, and needs the levels that only others reached.
        zero_fractions = np.nan_to_num(shared.bound_probabilities[..., 0].mean(1, keepdims=True))
        knots += zero_fractions * (shared.knots - knots)
    statistics["knots"] = knots * np.bincount(groups, counts)[:, None]
    observed, (lower, upper) = examples.get_observed_values(), compute_bounds(examples, predicted)
    # A forecast's observed value is a sum, so one at a bound can have a rounding error.
    tolerances = 1e-5 * scales
    is_linear = True if (mask := examples.get_direction_mask()) is None else ~mask
    bins[(observed <= lower + tolerances) & is_linear] = _BIN_COUNT
    bins[(observed >= upper - tolerances) & is_linear] = _BIN_COUNT + 1
    nearest_knots = (locate_levels(levels.levels, knots[groups]) + 0.5).astype(np.intp)
    keys = ((groups * len(_KNOT_RANKS) + nearest_knots) * (_BIN_COUNT + 2) + bins)[is_scored]
    return statistics | {"errors": _count_keys(keys, (*knots.shape, _BIN_COUNT + 2))}


def calibrate_from_totals(calibration: Calibration, totals: Arrays) -> Calibration:
    """Return `calibration` with the table for the owners' summed `compute_error_statistics`."""
    fit = _fit_table(totals, calibration.lead_count, _SHARED_PRIOR_COUNT)
    return replace(calibration, table=fit.table if fit else None)


def calibrate_locally(
    shared: Calibration, examples: Examples, predicted: np.ndarray
) -> Calibration:
    """Return a calibration for an owner's `predicted`, from its errors on `examples`.

    It is shrunk toward `shared`, the more so the fewer blocks the examples have.
    """
    assert shared.table
    block_count = _count_blocks(examples)
    local_share = block_count / (block_count + _HALF_TRUST_BLOCK_COUNT)

    def fit_local_table(calibration: Calibration) -> _TableFit | None:
        statistics = compute_error_statistics(calibration, examples, predicted)
        return _fit_table(statistics, shared.lead_count, _LOCAL_PRIOR_COUNT)

    if not (fit := fit_local_table(shared)):
        return shared
    # Only as much of a difference in width as chance explains is shrunk away.
    log_ratios = _compute_log_width_ratios(fit, shared.table)
    factors = np.exp(log_ratios - log_ratios.clip(-(block_count**-0.5), block_count**-0.5))
    local = shared
    if shared.scale_model:
        fitted = fit_scale_coefficients(compute_error_scale_moments(examples, predicted))
        fallback = factors[:, None] * shared.scale_model.coefficients
        coefficients = _shrink_estimate(
            np.where(fitted[:, :1] > 0, fitted, np.nan), fallback, local_share
        )
        local = replace(shared, scale_model=replace(shared.scale_model, coefficients=coefficients))
        fit, factors = fit_local_table(local) or fit, np.ones(1)
    prior = replace(shared.table, quantiles=factors[:, None, None] * shared.table.quantiles)
    return replace(local, table=_shrink_table(fit, prior, local_share))


def _compute_knots(levels: np.ndarray, is_scored: np.ndarray, groups: np.ndarray) -> np.ndarray:
    knots = np.zeros((groups[-1] + 1, len(_KNOT_RANKS)), np.float32)
    for group in range(len(knots)):
        outputs = slice(*groups.searchsorted([group, group + 1]))
        if len(values := np.sort(levels[:, outputs][is_scored[:, outputs]])):
            knots[group] = values[(_KNOT_RANKS * len(values)).astype(int)]
    return knots


def _fit_table(totals: Arrays, lead_count: int, prior_count: float) -> _TableFit | None:
    """Return None if no group has enough errors."""
    histograms = totals["errors"].astype(np.float64)
    group_counts = histograms.sum((1, 2))
    sample_sizes, lead_factors, knots, masses = group_counts, None, None, None
    if (output_counts := totals.get("output counts")) is not None:
        groups = assign_lead_groups(len(output_counts), lead_count)
        lead_factors = _compute_lead_factors(totals["output roots"], output_counts, groups)
        # The leads of one forecast are correlated, so they do not add to the sample size.
        sample_sizes = np.maximum.reduceat(output_counts, np.unique(groups, return_index=True)[1])
    if (is_sparse := sample_sizes < _MIN_ERROR_COUNT).all():
        return None

    if output_counts is not None:
        histograms = _pool_similar_groups(histograms, totals, lead_count, sample_sizes)
    # A neighbor with more values would otherwise outweigh a sparse knot, and flatten the extremes.
    knot_counts = histograms.sum(2).clip(1)  # A knot that equals the previous one is empty.
    weights = np.minimum(knot_counts[:, :, None] / knot_counts[:, None], 1)
    smoothed = (weights * _compute_kernel(histograms.shape[1], _BANDWIDTH)) @ histograms
    interior = smoothed[..., :_BIN_COUNT]
    counts, interior_counts = smoothed.sum(2), interior.sum(2)
    if "knots" in totals:
        knots = (totals["knots"] / group_counts.clip(1)[:, None]).astype(np.float32)
        prior = (weights * _compute_kernel(histograms.shape[1], _PRIOR_BANDWIDTH)) @ histograms
        # Two masses need fewer values than the tails of a distribution do.
        masses = _normalize_counts(smoothed + prior_count / 3 * _normalize_counts(prior))[
            ..., _BIN_COUNT:
        ]
        masses[is_sparse] = np.nan
        interior = interior + prior_count * _normalize_counts(prior[..., :_BIN_COUNT])
    quantiles = _compute_histogram_quantiles(interior)
    # A few blocks understate the spread, the more so as the model was tuned on them.
    block_count = totals["blocks"] / max(totals["block owners"], 1)
    medians = quantiles[..., _MEDIAN_INDEX, None]
    inflation = _SINGLE_BLOCK_INFLATION / max(block_count, 1)
    inflation = inflation if knots is None else max(inflation - _SMOOTHING_INFLATION, 0)
    quantiles += inflation * (quantiles - medians)
    quantiles[is_sparse] = np.nan
    table = ErrorTable(
        probabilities=_PROBABILITIES,
        quantiles=quantiles.astype(np.float32),
        knots=knots,
        bound_probabilities=None if masses is None else masses.astype(np.float32),
        lead_factors=lead_factors,
    )
    return _TableFit(table, counts, interior_counts)


def _pool_similar_groups(
    histograms: np.ndarray, totals: Arrays, lead_count: int, sample_sizes: np.ndarray
) -> np.ndarray:
    """Add to each lead group the others of its target whose error size differs only by chance."""
    groups = assign_lead_groups(len(totals["output counts"]), lead_count)
    roots, counts = (
        np.bincount(groups, totals[name]) for name in ("output roots", "output counts")
    )
    shape = -1, groups[lead_count - 1] + 1
    log_sizes = 2 * np.log((roots / counts.clip(1)).clip(1e-12)).reshape(shape)
    variances = _POOLING_TOLERANCE**2 / sample_sizes.clip(1).reshape(*shape, 1)
    weights = np.exp(-0.5 * (log_sizes[..., None] - log_sizes[:, None]) ** 2 / variances)
    return (weights @ histograms.reshape(*log_sizes.shape, -1)).reshape(histograms.shape)


def _shrink_table(fit: _TableFit, prior: ErrorTable, local_share: float) -> ErrorTable:
    table, quantile_shares = fit.table, np.array(local_share)
    if table.lead_factors is not None and prior.lead_factors is not None:
        table = replace(
            table,
            lead_factors=_shrink_estimate(table.lead_factors, prior.lead_factors, local_share),
        )
    if table.knots is not None and prior.knots is not None:
        assert table.bound_probabilities is not None and prior.bound_probabilities is not None
        mass_shares, quantile_shares = (
            (local_share * counts / (counts + _HALF_TRUST_KNOT_COUNT))[..., None]
            for counts in (fit.counts, fit.interior_counts)
        )
        masses = _shrink_estimate(table.bound_probabilities, prior.bound_probabilities, mass_shares)
        knots = np.where(np.isnan(table.quantiles[..., 0]), prior.knots, table.knots)
        table = replace(table, knots=knots, bound_probabilities=masses.astype(np.float32))
    quantiles = _shrink_estimate(table.quantiles, prior.quantiles, quantile_shares)
    return replace(table, quantiles=quantiles.astype(np.float32))


def _compute_log_width_ratios(fit: _TableFit, shared: ErrorTable) -> np.ndarray:
    """Return, by group, the mean logarithm of the local 80% interval's width over the shared."""
    local_widths, shared_widths = (
        table.quantiles[..., _P90_INDEX] - table.quantiles[..., _P10_INDEX]
        for table in (fit.table, shared)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.nan_to_num(np.log(local_widths / shared_widths), posinf=0, neginf=0)
    return (log_ratios * _normalize_counts(fit.interior_counts)).sum(1)


def _compute_lead_factors(roots: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `ErrorTable.lead_factors` from each output's sum of square roots of errors."""
    group_means = (np.bincount(groups, roots) / np.bincount(groups, counts).clip(1))[groups]
    is_measured = (counts >= _MIN_ERROR_COUNT) & (roots > 0)
    ratios = np.divide(roots, counts * group_means, out=np.ones(len(roots)), where=is_measured)
    return (ratios**2).astype(np.float32)


def _compute_histogram_quantiles(histograms: np.ndarray) -> np.ndarray:
    """Return the quantiles at `_PROBABILITIES` along the last axis. An empty histogram has 0."""
    quantiles = np.zeros((*histograms.shape[:-1], len(_PROBABILITIES)))
    cumulative = np.pad(_normalize_counts(histograms).cumsum(-1), [(0, 0), (0, 0), (1, 0)])
    for index in zip(*np.nonzero(cumulative[..., -1]), strict=True):
        quantiles[index] = np.interp(_PROBABILITIES, cumulative[index], _BIN_EDGES)
    return quantiles


def _compute_kernel(knot_count: int, bandwidth: float) -> np.ndarray:
    indices = np.arange(knot_count)
    return np.exp(-0.5 * ((indices[:, None] - indices) / bandwidth) ** 2)


def _assign_bins(errors: np.ndarray) -> np.ndarray:
    """Return each error's index in `_BIN_EDGES`, or 0 for NaN."""
    positions = (np.arcsinh(errors / _BIN_UNIT) / _BIN_RANGE + 1) * (_BIN_COUNT / 2)
    return np.fmin(np.fmax(positions, 0), _BIN_COUNT - 1).astype(np.intp)


def _count_keys(keys: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(keys, minlength=np.prod(shape)).reshape(shape).astype(np.int32)


def _count_blocks(examples: Examples) -> int:
    return len(np.unique(examples.get_block_ids()))


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1e-300)


def _shrink_estimate(
    local: np.ndarray, fallback: np.ndarray, local_share: float | np.ndarray
) -> np.ndarray:
    """Return the weighted mean of the two, or either where the other is NaN."""
    mean = local_share * local + (1 - local_share) * fallback
    return np.where(np.isnan(mean), np.fmax(local, fallback), mean)
