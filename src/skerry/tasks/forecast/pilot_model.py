"""A small ridge model on a sample of origins and leads, which is fitted before the job's model.

Its validation errors select each target's transform, whatever the job's model is. Its weights say
how much a forecast depends on each variable, and so how much wider an interval is without one.
"""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass

import numpy as np

from skerry.datasets.examples import DEFAULT_BATCH_SIZE, SplitName
from skerry.datasets.time_splits import TimeSplit
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks.forecast.column_profile import ColumnProfile
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.normalization import (
    NormalizedWindows,
    find_transformed_variables,
    get_input_variables,
)
from skerry.tasks.forecast.origin_sampling import sample_windows
from skerry.tasks.forecast.records import MissingInputVariance, Normalization, TargetTransform

_PENALTIES = np.array([1, 1e-1, 1e-2, 1e-3, 1e-5])
"""Per training row, on standardized inputs."""
_MAX_LEAD_COUNT, _MAX_COVARIATE_INPUT_COUNT = 8, 240
_MAX_COVARIATE_Z_SCORE = 5
_MAX_LOG_ERROR_RATIO = 3
# A transform must lower the log error by the first plus the second over sqrt(independent errors).
_MIN_GAIN, _GAIN_NOISE = 0.005, 0.3


class PilotCandidate(Record, id="forecast.pilot_candidate"):
    target: int
    transform: TargetTransform
    input_indices: np.ndarray
    """Into `FeatureSpec.inputs`."""


class PilotRequest(Record, id="forecast.pilot_request"):
    split: TimeSplit
    outlier_limits: np.ndarray | None
    normalization: Normalization
    candidates: tuple[PilotCandidate, ...]
    """Each target's first candidate has the transform `none`."""
    column_means: np.ndarray
    column_stds: np.ndarray


@dataclass(frozen=True)
class _PilotBatch:
    """One candidate's examples at some origins."""

    inputs: np.ndarray
    """By input and origin, without NaN. The last input is 1."""
    outputs: np.ndarray
    deltas: np.ndarray
    """`outputs` in the data's units, unclipped. Both are by lead, with NaN where unobserved."""
    factors: np.ndarray
    site_indices: np.ndarray


def select_normalization(
    federation: Federation,
    profile: ColumnProfile,
    split: TimeSplit,
    outlier_limits: np.ndarray | None,
    input_mask: np.ndarray,
) -> tuple[Normalization, tuple[MissingInputVariance, ...]]:
    """Return the best normalization on validation, and the effect of missing inputs by target."""
    spec = profile.spec
    request = PilotRequest(
        split=split,
        outlier_limits=outlier_limits,
        normalization=profile.create_normalization(),
        candidates=tuple(
            PilotCandidate(
                target=target,
                transform=transform,
                input_indices=_select_inputs(spec, target, input_mask),
            )
            for target, transforms in enumerate(profile.list_candidate_transforms())
            for transform in transforms
        ),
        column_means=profile.means,
        column_stds=profile.stds,
    )
    totals = federation.sum(compute_pilot_equations, {"request": request})
    keys = [str(index) for index in range(len(request.candidates))]
    fits = {key: _solve_ridge(totals[f"gram {key}"], totals[f"moments {key}"]) for key in keys}
    args = {"request": request, "weights": {key: weights for key, (weights, _) in fits.items()}}
    errors = federation.sum(compute_pilot_errors, {**args, "split_name": "valid"})
    if not errors["cell_counts"].any():
        errors = federation.sum(compute_pilot_errors, {**args, "split_name": "train"})

    # Sites share their weather, so only a longer period gives more independent errors.
    horizon_count = max((split.test_start - split.valid_start) / spec.horizon, 1)
    min_gain = _MIN_GAIN + _GAIN_NOISE / horizon_count**0.5
    transforms, variances = [], []
    for target in range(spec.target_count):
        indices = [i for i, item in enumerate(request.candidates) if item.target == target]
        choice, penalty = _choose_candidate(min_gain, {k: v[indices] for k, v in errors.items()})
        index = indices[choice]
        candidate, (weights, covariance) = request.candidates[index], fits[keys[index]]
        residuals = errors["squares"][index, penalty] / errors["cell_counts"][index].clip(1)
        transforms.append(candidate.transform)
        variances.append(
            _compute_missing_input_variance(
                spec, candidate, weights[penalty, :, :-1], covariance, residuals
            )
        )
    return replace(request.normalization, transforms=tuple(transforms)), tuple(variances)


@step(id="forecast.compute_pilot_equations", discloses="normal equations")
def compute_pilot_equations(owner: OwnerContext[ForecastDataset], request: PilotRequest) -> Arrays:
    lead_count, reply = len(_select_leads(owner.data.panel.spec)), {}
    sizes = [len(candidate.input_indices) + 1 for candidate in request.candidates]
    grams = [np.zeros((size, size)) for size in sizes]
    moments = [np.zeros((size, lead_count)) for size in sizes]
    for index, batch in _iterate_batches(owner, request, "train"):
        is_observed = ~np.isnan(batch.outputs)
        inputs = batch.inputs.astype(np.float64) * is_observed.any(1)
        grams[index] += inputs @ inputs.T
        moments[index] += inputs @ np.where(is_observed, batch.outputs, 0)
    for index, gram in enumerate(grams):
        reply[f"gram {index}"] = gram[np.tri(len(gram), dtype=bool)]
        reply[f"moments {index}"] = moments[index]
    return reply


@step(id="forecast.compute_pilot_errors", discloses="validation errors")
def compute_pilot_errors(
    owner: OwnerContext[ForecastDataset],
    request: PilotRequest,
    weights: Arrays,
    split_name: SplitName,
) -> Arrays:
    """Return errors by candidate and penalty. Each is a sum or a mean over the owner's sites."""
    panel, leads = owner.data.panel, _select_leads(owner.data.panel.spec)
    lead_weights = np.gradient(leads) if len(leads) > 1 else np.ones(1)
    shape = len(request.candidates), len(_PENALTIES)
    squares, cell_counts = np.zeros((*shape, len(leads))), np.zeros((shape[0], len(leads)), int)
    site_squares = np.zeros((*shape, len(panel.sites)))
    site_weights, site_changes = np.zeros((2, shape[0], len(panel.sites)))
    for index, batch in _iterate_batches(owner, request, split_name):
        is_observed = ~np.isnan(batch.deltas)
        deltas = np.where(is_observed, batch.deltas, 0)
        predicted = (weights[str(index)] @ batch.inputs.astype(np.float64)).swapaxes(1, 2)
        squares[index] += (np.where(is_observed, predicted - batch.outputs, 0) ** 2).sum(1)
        cell_counts[index] += is_observed.sum(0)
        errors = (predicted * batch.factors[:, None] * is_observed - deltas) ** 2 @ lead_weights
        for total, values in (
            *zip(site_squares[index], errors, strict=True),
            (site_weights[index], is_observed @ lead_weights),
            (site_changes[index], deltas.any(1)),
        ):
            total += np.bincount(batch.site_indices, values, len(total))

    # A constant site has no error to compare with. The others have equal shares of the owner.
    is_scored = site_changes > 0
    shares = (is_scored / is_scored.sum(1, keepdims=True).clip(1))[:, None]
    rmse = np.sqrt(site_squares / site_weights[:, None].clip(1e-9))
    targets = [candidate.target for candidate in request.candidates]
    logs = np.log(rmse.clip(1e-300))
    log_ratios = logs - logs[[targets.index(target) for target in targets], :1]
    return {
        "squares": squares,
        "cell_counts": cell_counts,
        "owners": is_scored.any(1),
        "rmse": (rmse * shares).sum(2),
        "log_ratios": (log_ratios.clip(-_MAX_LOG_ERROR_RATIO, _MAX_LOG_ERROR_RATIO) * shares).sum(
            2
        ),
    }


def _select_leads(spec: FeatureSpec) -> np.ndarray:
    return np.unique(np.geomspace(1, spec.horizon, _MAX_LEAD_COUNT).round().astype(int)) - 1


def _select_inputs(spec: FeatureSpec, target: int, input_mask: np.ndarray) -> np.ndarray:
    """Return the usable inputs of `target`, with only the first few of each of many covariates."""
    indices = np.array(spec.per_target_input_indices[target])
    indices = indices[input_mask[indices]]
    variables = get_input_variables(spec)[indices]
    is_own = np.isin(variables, (target, -1))
    others = variables[~is_own]
    ranks = np.arange(len(others)) - others.searchsorted(others)
    kept = ranks.argsort(kind="stable")[: _MAX_COVARIATE_INPUT_COUNT // spec.target_count]
    return np.sort(np.append(indices[is_own], indices[~is_own][kept]))


def _iterate_batches(
    owner: OwnerContext[ForecastDataset], request: PilotRequest, split_name: SplitName
) -> Iterator[tuple[int, _PilotBatch]]:
    """Yield each batch of the split for each candidate, with the index of the candidate."""
    spec = owner.data.panel.spec
    variables = get_input_variables(spec)
    columns = np.array([spec.columns.index(column) for column, _ in spec.variables])[variables]
    is_plain = np.array([not component for _, component in spec.variables] + [False])[variables]
    is_level = np.array([feature.value.is_level for feature in spec.inputs])
    centers = np.where(is_plain & is_level, request.column_means[columns], 0).astype(np.float32)
    limits = np.where(is_plain, _MAX_COVARIATE_Z_SCORE * request.column_stds[columns], np.inf)
    sample = sample_windows(owner, request.split, request.outlier_limits, split_name)
    for start in range(0, len(sample), DEFAULT_BATCH_SIZE):
        windows = replace(sample, origins=sample.origins[start : start + DEFAULT_BATCH_SIZE])
        raw_inputs = windows.get_inputs()
        deltas = windows.compute_target_deltas(leads=_select_leads(spec))
        site_indices = windows.panel.get_site_indices(windows.origins)
        for index, candidate in enumerate(request.candidates):
            target, indices = candidate.target, candidate.input_indices
            transforms = list(request.normalization.transforms)
            transforms[target] = candidate.transform
            normalization = replace(request.normalization, transforms=tuple(transforms))
            normalized = NormalizedWindows(windows, normalization)
            inputs = np.ones((len(indices) + 1, len(windows)), np.float32)
            body = raw_inputs.take(indices, 0, out=inputs[:-1], mode="clip")
            normalized.normalize_inputs(body, indices, slice(None))
            is_raw = ~find_transformed_variables(normalization)[variables[indices]]
            body -= (centers[indices] * is_raw)[:, None]
            np.copyto(body, 0, where=np.isnan(body))
            limit = np.where(is_raw & (variables[indices] != target), limits[indices], np.inf)
            limit = limit[:, None].astype(np.float32)
            np.maximum(np.minimum(body, limit, out=body), -limit, out=body)
            targets = slice(target, target + 1)
            outputs = normalized.normalize_deltas(deltas[:, targets], targets, slice(None))[:, 0]
            factors = normalized.factors[:, target]
            yield index, _PilotBatch(inputs, outputs, deltas[:, target], factors, site_indices)


def _solve_ridge(packed_gram: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights by penalty, lead and input, and the covariance matrix of the inputs."""
    gram = np.zeros((len(moments),) * 2)
    gram[np.tri(len(gram), dtype=bool)] = packed_gram
    row_count = max(gram[-1, -1], 1)
    gram, moments = (gram + np.tril(gram, -1).T) / row_count, moments / row_count
    means = gram[-1, :-1]
    covariance = gram[:-1, :-1] - np.outer(means, means)
    is_varying = covariance.diagonal() > 1e-12 * gram.diagonal()[:-1]
    scales = 1 / np.sqrt(np.where(is_varying, covariance.diagonal(), np.inf))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scales * scales.T)
    projected = eigenvectors.T @ (scales * (moments[:-1] - np.outer(means, moments[-1])))
    denominators = eigenvalues.clip(0)[:, None] + _PENALTIES[:, None, None]
    slopes = (scales * (eigenvectors @ (projected / denominators))).swapaxes(1, 2)
    intercepts = moments[-1] - slopes @ means
    return np.concatenate([slopes, intercepts[..., None]], 2), covariance


def _choose_candidate(min_gain: float, errors: Arrays) -> tuple[int, int]:
    """Return the indices of the best of one target's candidates and of its penalty.

    The mean RMSE is the run's score, but it hides a small site. The mean log ratio does not, so
    each is half of the loss.
    """
    mean_log_ratios = errors["log_ratios"] / errors["owners"][:, None].clip(1)
    losses = (np.log(errors["rmse"].clip(1e-300)) + mean_log_ratios) / 2
    losses[1:] += min_gain
    return divmod(int(losses.argmin()), len(_PENALTIES))


def _compute_missing_input_variance(
    spec: FeatureSpec,
    candidate: PilotCandidate,
    slopes: np.ndarray,
    covariance: np.ndarray,
    residual_variances: np.ndarray,
) -> MissingInputVariance:
    """`slopes` is by lead and input, and `residual_variances` by lead."""
    input_variables = get_input_variables(spec)[candidate.input_indices]
    variables = np.unique(input_variables[input_variables >= 0])
    by_variable = slopes[:, None] * (input_variables == variables[:, None])
    covariances = by_variable @ covariance @ by_variable.swapaxes(1, 2)
    covariances /= np.where(residual_variances > 0, residual_variances, np.inf)[:, None, None]
    return MissingInputVariance(
        variables=variables, leads=_select_leads(spec), covariances=covariances.astype(np.float32)
    )
