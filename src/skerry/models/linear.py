"""Ridge regression from summed normal equations, so that it equals pooled training.

Unobserved outputs would give each lead its own normal equations. Instead all leads share one Gram
matrix, and conjugate gradients subtract the unobserved cells' contribution to it.

In a forecast, the ridge fits the residuals of a baseline (see `linear_baseline`).
"""

from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.evaluation.objectives import create_objective
from skerry.federation import Federation, OwnerContext, RoundState, step
from skerry.federation.threads import limit_blas_threads
from skerry.models.base import Estimator, FittedModel
from skerry.models.example_cache import get_derived_value
from skerry.models.generalized_linear import GeneralizedLinearEstimator
from skerry.models.linear_algebra import (
    append_intercept_column,
    apply_linear_weights,
    solve_conjugate_gradient,
)
from skerry.models.linear_baseline import OutputTotals, fit_baseline
from skerry.models.logistic import LogisticEstimator
from skerry.models.per_target import PerTargetEstimator
from skerry.storage.serialization import Arrays

PENALTIES = 10.0 ** np.arange(3, -5.1, -0.5)
"""Candidate penalties per training row. The strongest comes first, so that it wins a tie."""
PROXIMAL_PENALTIES = np.append(np.inf, 10.0 ** np.arange(6, 0.9, -0.5))
"""Candidate penalties on the distance from the shared weights, in units of an owner's rows."""
_DEFAULT_PENALTY = 300.0
_FORECAST_PRIOR_PENALTY = 5000.0
"""A forecast's penalty, for inputs of variance 1, unless validation supports another."""
_FORECAST_PRIOR_STRENGTH = 3.0
"""The cost in log-likelihood (times 2) of a penalty that is a factor of 10 from the prior."""
_VALIDATION_BLOCK_COUNT, _CORRELATED_LEAD_COUNT = 6, 8
_MAX_CACHE_BYTES = 2**28


class LinearModel(FittedModel, id="linear.model"):
    weights: np.ndarray
    """Float32, by input and output. The last row is the intercept."""
    penalty: np.ndarray
    """The ridge penalty of each output."""
    proximal_penalty: np.ndarray | None = None
    """In a personal model, each output's penalty on the distance from the shared weights."""
    validation_sample_size: np.ndarray | None = None
    """By target, the effective sample size of the validation rows, if there were any."""


class LinearEstimator(Estimator[LinearModel]):
    @classmethod
    def create_for_schema(cls, job: Job, schema: ExampleSchema) -> Estimator[Any]:
        if schema.loss != "squared":
            return LogisticEstimator(job, schema)
        if schema.apart:
            return PerTargetEstimator(job, schema, cls.create_for_schema)
        ridge, objective = cls(job, schema), create_objective(job)
        return GeneralizedLinearEstimator(job, schema, objective, ridge) if objective else ridge

    @classmethod
    def validate_job(cls, job: Job) -> None:
        super().validate_job(job)
        if job.method != "fedavg" and len(job.model_names) == 1:
            raise SkerryError(
                f"Model linear is solved exactly, so it has no use for method {job.method}. "
                "Leave out --method, or choose --model mlp."
            )

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: LinearModel | None = None
    ) -> LinearModel:
        state = federation.run_rounds("linear", _RidgeMethod(self.shape, examples, scored))
        assert state.weights is not None and state.penalty is not None
        return LinearModel(
            weights=state.weights.astype(np.float32),
            penalty=state.penalty,
            validation_sample_size=state.validation_sample_size,
            parameter_count=state.weights.size,
            loss_curve=state.loss_curve,
        )

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: LinearModel,
        scored: LinearModel | None = None,
    ) -> LinearModel | None:
        """Add a ridge fit of the residuals of `shared` on the owner's `examples`."""
        if not len(get_examples(owner, examples)):
            return None
        weights, equations = shared.weights, _get_normal_equations(owner, examples)
        eigenvalues, eigenvectors = np.linalg.eigh(equations.gram)
        projected_residuals = eigenvectors.T @ (
            equations.moments
            - equations.gram @ weights
            + equations.compute_unobserved_moments(weights)
        )

        def solve_personal_weights(penalty: np.ndarray) -> np.ndarray:
            change = eigenvectors @ (projected_residuals / (eigenvalues[:, None] + penalty))
            return (weights + change).astype(np.float32)

        if scored:
            assert scored.proximal_penalty is not None
            penalty = scored.proximal_penalty
        else:
            candidates = np.stack(list(map(solve_personal_weights, PROXIMAL_PENALTIES)))
            validation = get_examples(owner, examples.with_split("valid"))
            penalty = _choose_proximal_penalty(validation, candidates, self.shape.leads)
            if np.isinf(penalty).all():
                return None
        return replace(shared, weights=solve_personal_weights(penalty), proximal_penalty=penalty)

    def predict(self, model: LinearModel, examples: Examples) -> np.ndarray:
        return apply_linear_weights(model.weights, examples)


class _RidgeState(RoundState, id="linear.ridge_state"):
    gram: np.ndarray
    moments: np.ndarray
    """Of the residuals of `baseline`, if there is one."""
    baseline: np.ndarray | None = None
    """The weights toward which a forecast is shrunk."""
    has_unobserved_cells: bool
    imputed_moments: np.ndarray
    """The moments with the latest predictions in the unobserved cells."""
    weights: np.ndarray | None = None
    penalty: np.ndarray | None = None
    validation_sample_size: np.ndarray | None = None
    loss_curve: tuple[float, ...]

    def get_validation_loss(self) -> float | None:
        return self.loss_curve[-1] if self.loss_curve else None

    def add_baseline(self, weights: np.ndarray) -> np.ndarray:
        return weights if self.baseline is None else weights + self.baseline


type _RidgeSolver = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps moments and a penalty for each output to weights."""


@dataclass(frozen=True)
class _RidgeMethod:
    """Each round selects the penalty on validation and solves for it, until it stops changing."""

    schema: ExampleSchema
    examples: ExamplesRef
    scored: LinearModel | None
    rounds = 3

    def initialize_state(self, federation: Federation) -> _RidgeState:
        totals = federation.sum(compute_normal_equations, {"examples": self.examples})
        gram = np.zeros((self.schema.inputs + 1,) * 2)
        gram[np.tril_indices_from(gram)] = totals["gram"]
        state = _RidgeState(
            gram=gram + np.tril(gram, -1).T,
            moments=totals["moments"],
            has_unobserved_cells=bool(totals["incomplete_row_count"]),
            imputed_moments=totals["moments"],
            loss_curve=self.scored.loss_curve if self.scored else (),
        )
        if not self.schema.baselines:
            return state
        sums = federation.sum(compute_output_squares, {"examples": self.examples})
        baseline, moments = fit_baseline(
            self.schema,
            OutputTotals(sums["counts"], sums["squares"], state.moments),
            partial(self._multiply_observed_gram, federation, state),
        )
        return replace(state, baseline=baseline, moments=moments, imputed_moments=moments)

    def run_round(self, federation: Federation, state: _RidgeState) -> _RidgeState:
        # A forecast's intercept is the training period's trend, which need not continue.
        penalizes_intercept = state.baseline is not None
        solve = _create_ridge_solver(state.gram, penalizes_intercept)
        if self.scored:
            penalty = self.scored.penalty
        else:
            penalty, state = self._choose_penalty(federation, state, solve)
        if state.penalty is not None and np.array_equal(penalty, state.penalty):
            return replace(state, done=True)

        def multiply_penalty(weights: np.ndarray) -> np.ndarray:
            return penalty * np.vstack([weights[:-1], penalizes_intercept * weights[-1]])

        def multiply_system(weights: np.ndarray) -> np.ndarray:
            product = self._multiply_observed_gram(federation, state, weights)
            return product + multiply_penalty(weights)

        weights = solve(state.imputed_moments, penalty)
        if state.has_unobserved_cells:
            weights = solve_conjugate_gradient(
                multiply_system, lambda side: solve(side, penalty), state.moments, weights
            )
        return replace(
            state,
            weights=state.add_baseline(weights),
            penalty=penalty,
            imputed_moments=state.gram @ weights + multiply_penalty(weights),
            done=self.scored is not None or not state.has_unobserved_cells,
        )

    def _multiply_observed_gram(
        self, federation: Federation, state: _RidgeState, weights: np.ndarray
    ) -> np.ndarray:
        """Multiply each output's `weights` by the Gram matrix of the rows that observe it."""
        product = state.gram @ weights
        if not state.has_unobserved_cells:
            return product
        args = {"examples": self.examples, "weights": weights.astype(np.float32)}
        return product - federation.sum(compute_unobserved_moments, args)["moments"]

    def _choose_penalty(
        self, federation: Federation, state: _RidgeState, solve: _RidgeSolver
    ) -> tuple[np.ndarray, _RidgeState]:
        """Return each output's penalty, and `state` with the validation loss and sample size."""
        penalties = PENALTIES * state.gram[-1, -1]
        candidates = np.stack(
            [state.add_baseline(solve(state.imputed_moments, p)) for p in penalties], dtype="f4"
        )
        schema, examples = self.schema, self.examples.with_split("valid")
        args = {"examples": examples, "candidates": candidates, "lead_count": schema.leads}
        totals = federation.sum(compute_validation_errors, args)
        cell_count = int(totals["cell_count"])
        prior = _compute_prior_penalty(state.gram) if schema.baselines else _DEFAULT_PENALTY
        if not cell_count:
            return np.full(schema.outputs, prior), state
        costs = errors = _sum_by_target(totals["errors"], schema.leads)
        sample_size = _compute_sample_size(
            errors, totals["total_errors"], cell_count / schema.outputs
        )
        if schema.is_by_lead:
            sample_size = sample_size / _CORRELATED_LEAD_COUNT
        if schema.baselines or schema.is_by_lead:
            # A few validation forecasts favor some penalty by chance, so take the posterior mode.
            prior_costs = _FORECAST_PRIOR_STRENGTH * np.log10(penalties / prior)[:, None] ** 2
            costs = sample_size * np.log(errors.clip(1e-12)) + prior_costs
        best = costs.argmin(0)
        loss = float(np.take_along_axis(errors, best[None], 0).sum() / cell_count)
        return np.repeat(penalties[best], schema.leads), replace(
            state, loss_curve=(*state.loss_curve, loss), validation_sample_size=sample_size
        )


class _NormalEquations:
    """One owner's normal equations. The last input is 1, for the intercept."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        input_count = examples.get_inputs(slice(0)).shape[1] + 1
        output_count = examples.get_targets(slice(0)).shape[1]
        self.gram = np.zeros((input_count, input_count))
        self.moments = np.zeros((input_count, output_count))
        self.counts, self.squares = np.zeros((2, output_count))
        self.is_incomplete = np.zeros(len(examples), bool)
        self._cached_batches: list[tuple[np.ndarray, np.ndarray]] | None = []
        for batch in examples.iterate_batches():
            x, y = append_intercept_column(examples.get_inputs(batch)), examples.get_targets(batch)
            x_float64, missing = x.astype(np.float64), np.isnan(y)
            filled_y = np.where(missing, 0, y).astype(np.float64)
            with limit_blas_threads(large=input_count + output_count > 800):
                self.gram += x_float64.T @ x_float64
                self.moments += x_float64.T @ filled_y
            self.counts += len(y) - missing.sum(0)
            self.squares += np.einsum("ij,ij->j", filled_y, filled_y)
            self.is_incomplete[batch] = is_incomplete = missing.any(1)
            if self._cached_batches is not None:
                self._cached_batches.append((x[is_incomplete], missing[is_incomplete]))
                if sum(x.nbytes + m.nbytes for x, m in self._cached_batches) > _MAX_CACHE_BYTES:
                    self._cached_batches = None

    def compute_unobserved_moments(self, weights: np.ndarray) -> np.ndarray:
        """Return the unobserved cells' contribution to `gram @ weights`."""
        total = np.zeros(weights.shape)
        for x, missing in self._cached_batches or self._iterate_incomplete_batches():
            total += x.T @ (x @ weights * missing)
        return total

    def _iterate_incomplete_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in self._examples.iterate_batches():
            indices = batch.start + np.flatnonzero(self.is_incomplete[batch])
            yield (
                append_intercept_column(self._examples.get_inputs(indices)),
                np.isnan(self._examples.get_targets(indices)),
            )


@step(id="linear.compute_normal_equations", discloses="normal equations")
def compute_normal_equations(owner: OwnerContext, examples: ExamplesRef) -> dict[str, ArrayLike]:
    equations = _get_normal_equations(owner, examples)
    return {
        "gram": equations.gram[np.tril_indices_from(equations.gram)],
        "moments": equations.moments,
        "incomplete_row_count": equations.is_incomplete.sum(),
    }


@step(id="linear.compute_output_squares", discloses="normal equations")
def compute_output_squares(owner: OwnerContext, examples: ExamplesRef) -> Arrays:
    equations = _get_normal_equations(owner, examples)
    return {"counts": equations.counts, "squares": equations.squares}


@step(id="linear.compute_unobserved_moments", discloses="normal equations")
def compute_unobserved_moments(
    owner: OwnerContext, examples: ExamplesRef, weights: np.ndarray
) -> Arrays:
    return {"moments": _get_normal_equations(owner, examples).compute_unobserved_moments(weights)}


@step(id="linear.compute_validation_errors", discloses="validation errors")
def compute_validation_errors(
    owner: OwnerContext, examples: ExamplesRef, candidates: np.ndarray, lead_count: int
) -> dict[str, ArrayLike]:
    sums = _compute_squared_errors(get_examples(owner, examples), candidates, lead_count)
    return {
        "errors": sums.errors.sum(0),
        "total_errors": sums.total_errors,
        "cell_count": sums.cell_count,
    }


def _compute_sample_size(
    errors: np.ndarray, total_errors: np.ndarray, row_count: float
) -> np.ndarray:
    """Return `row_count` divided by the steps for which each target's errors stay correlated.

    That is the ratio of `total_errors` to `errors` for the best candidate: 1 if the leads' errors
    are independent, and the number of leads if they are equal.
    """
    best = errors.argmin(0), np.arange(errors.shape[1])
    return row_count / (total_errors[best] / errors[best].clip(1e-12)).clip(1)


def _get_normal_equations(owner: OwnerContext, examples: ExamplesRef) -> _NormalEquations:
    return get_derived_value(owner, examples, _NormalEquations)


def _compute_prior_penalty(gram: np.ndarray) -> float:
    """Return `_FORECAST_PRIOR_PENALTY` times the inputs' mean variance, which `scaling` changes."""
    variances = gram.diagonal() / gram[-1, -1] - (gram[-1] / gram[-1, -1]) ** 2
    variances = variances[variances > 1e-9]
    return _FORECAST_PRIOR_PENALTY * (float(variances.mean()) if len(variances) else 1)


def _create_ridge_solver(gram: np.ndarray, penalizes_intercept: bool) -> _RidgeSolver:
    """Factorize `gram` once for any moments and penalties."""
    if penalizes_intercept:
        values, vectors = np.linalg.eigh(gram)
        return lambda moments, penalty: (
            vectors @ (vectors.T @ moments / (values[:, None].clip(0) + penalty))
        )
    row_count = gram[-1, -1]
    mean = gram[-1, :-1] / row_count
    eigenvalues, eigenvectors = np.linalg.eigh(gram[:-1, :-1] - row_count * np.outer(mean, mean))

    def solve_ridge(moments: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        projected = eigenvectors.T @ (moments[:-1] - np.outer(mean, moments[-1]))
        slopes = eigenvectors @ (projected / (eigenvalues[:, None].clip(0) + penalty))
        return np.vstack([slopes, moments[-1] / row_count - mean @ slopes])

    return solve_ridge


def _choose_proximal_penalty(
    validation: Examples, candidates: np.ndarray, lead_count: int
) -> np.ndarray:
    """Return each output's penalty, given the weights for each of `PROXIMAL_PENALTIES`."""
    errors = _compute_squared_errors(validation, candidates, lead_count).errors
    # A short validation period favours some penalty by chance, so add one standard error.
    changes = _sum_by_target(errors - errors[:, :1], lead_count)
    standard_error = np.sqrt(len(changes) * changes.var(0)) if len(changes) else 0
    return np.repeat(PROXIMAL_PENALTIES[(changes.sum(0) + standard_error).argmin(0)], lead_count)


class _SquaredErrors(NamedTuple):
    errors: np.ndarray
    """By row block, candidate and output."""
    total_errors: np.ndarray
    """By candidate and target, the squares of each row's error summed over the leads."""
    cell_count: int


def _compute_squared_errors(
    examples: Examples, candidates: np.ndarray, lead_count: int
) -> _SquaredErrors:
    block_size = min(2048, len(examples) // _VALIDATION_BLOCK_COUNT + 1)
    blocks = list(examples.iterate_batches(block_size))
    errors, cell_count = np.zeros((len(blocks), len(candidates), candidates.shape[2])), 0
    total_errors = np.zeros((len(candidates), candidates.shape[2] // lead_count))
    for block, block_errors in zip(blocks, errors, strict=True):
        x, y = append_intercept_column(examples.get_inputs(block)), examples.get_targets(block)
        observed_mask, filled_y = ~np.isnan(y), np.nan_to_num(y)
        for index, weights in enumerate(candidates):
            residuals = (x @ weights - filled_y) * observed_mask
            block_errors[index] = np.einsum("ij,ij->j", residuals, residuals)
            total_errors[index] += (_sum_by_target(residuals, lead_count) ** 2).sum(0)
        cell_count += int(observed_mask.sum())
    return _SquaredErrors(errors, total_errors, cell_count)


def _sum_by_target(errors: np.ndarray, lead_count: int) -> np.ndarray:
    return errors.reshape(*errors.shape[:-1], errors.shape[-1] // lead_count, lead_count).sum(-1)
