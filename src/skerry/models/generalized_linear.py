"""The linear model under an `Objective`, by L-BFGS on summed losses and gradients.

A Hessian for each lead would cost too much, so a target's leads share one as a preconditioner.
Except under the log link, the weights start from the ridge solution and are shrunk toward it.
"""

from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.evaluation.objectives import Objective
from skerry.federation import Federation, InProcessFederation, OwnerContext, RoundState, step
from skerry.models.base import Estimator, FittedModel
from skerry.models.example_cache import evict_derived_value
from skerry.models.linear_algebra import append_intercept_column, apply_linear_weights
from skerry.storage.serialization import Arrays

PENALTIES = 10.0 ** np.arange(1, -5.1, -1)
"""Candidates, relative to the sum of an output's hessians. They are tried in this order."""
_DEFAULT_PENALTY_COUNT = 4
"""The path's length without validation rows."""
_MIN_PERSONAL_GAIN = 0.005
_TABLE_TOLERANCE, _FORECAST_TOLERANCE = 1e-6, 3e-4
_MAX_EVALUATION_COUNT = 25


class GeneralizedLinearModel(FittedModel, id="generalized_linear.model"):
    weights: np.ndarray
    """Float32, by input and output. The last row is the intercept."""
    penalty: np.ndarray
    """By target, one of `PENALTIES`, or infinity if the target keeps its initial weights."""
    ridge_model: FittedModel | None = None
    """What a refit takes the ridge's hyperparameters from."""


class GeneralizedLinearEstimator(Estimator[GeneralizedLinearModel]):
    """It predicts margins."""

    def __init__(
        self, job: Job, shape: ExampleSchema, objective: Objective, ridge: Estimator[Any]
    ) -> None:
        super().__init__(job, shape)
        self._objective, self._ridge = objective, ridge

    def fit(
        self,
        federation: Federation,
        examples: ExamplesRef,
        scored: GeneralizedLinearModel | None = None,
    ) -> GeneralizedLinearModel:
        ridge_model, center = None, np.zeros((self.shape.inputs + 1, self.shape.outputs))
        if self._objective.link != "log":
            fit_ridge = partial(
                self._ridge.fit, federation, examples, scored and scored.ridge_model
            )
            ridge_model = federation.run_once("ridge", fit_ridge)
            center = ridge_model.weights
        state = self._run_path(federation, examples, center, scored)
        return GeneralizedLinearModel(
            weights=state.best_weights.astype(np.float32),
            penalty=state.best_penalty,
            ridge_model=ridge_model and replace(ridge_model, weights=np.zeros(0, np.float32)),
            parameter_count=center.size,
            loss_curve=scored.loss_curve if scored else state.loss_curve,
        )

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: GeneralizedLinearModel,
        scored: GeneralizedLinearModel | None = None,
    ) -> GeneralizedLinearModel | None:
        """Run the same path on the owner's rows, shrinking toward the `shared` weights."""
        splits = {
            split: get_examples(owner, examples.with_split(split))
            for split in (examples.split, "valid")
        }
        if not len(splits[examples.split]) or not (scored or len(splits["valid"])):
            return None
        federation = InProcessFederation({owner.name: splits})
        state = self._run_path(federation, examples, shared.weights, scored)
        curve = state.loss_curve
        if not scored and not (curve and curve[-1] < (1 - _MIN_PERSONAL_GAIN) * curve[0]):
            return None
        weights = state.best_weights.astype(np.float32)
        return replace(shared, weights=weights, penalty=state.best_penalty)

    def predict(self, model: GeneralizedLinearModel, examples: Examples) -> np.ndarray:
        return apply_linear_weights(model.weights, examples)

    def _run_path(
        self,
        federation: Federation,
        examples: ExamplesRef,
        center: np.ndarray,
        scored: GeneralizedLinearModel | None,
    ) -> _PathState:
        tolerance = _FORECAST_TOLERANCE if self.job.task == "forecast" else _TABLE_TOLERANCE
        path = _RegularizationPath(
            self._objective, examples, center.astype(float), self.shape.leads, tolerance, scored
        )
        return federation.run_rounds("generalized linear", path)


class _PathState(RoundState, id="generalized_linear.path_state"):
    remaining_penalties: np.ndarray
    """By round and target."""
    latest_weights: np.ndarray
    best_weights: np.ndarray
    best_penalty: np.ndarray
    best_losses: np.ndarray | None = None
    """By target, the sum of the validation losses. None without validation."""
    latest_losses: np.ndarray | None = None
    loss_curve: tuple[float, ...] = ()

    def get_validation_loss(self) -> float | None:
        return self.loss_curve[-1] if self.loss_curve else None


@dataclass(frozen=True)
class _RegularizationPath:
    """Each round fits a weaker penalty, until no target's validation loss decreases."""

    objective: Objective
    examples: ExamplesRef
    center: np.ndarray
    lead_count: int
    tolerance: float
    scored: GeneralizedLinearModel | None
    rounds = len(PENALTIES)

    def initialize_state(self, federation: Federation) -> _PathState:
        target_count = self.center.shape[1] // self.lead_count
        penalties = np.tile(PENALTIES[:, None], target_count)
        state = _PathState(
            remaining_penalties=penalties[:_DEFAULT_PENALTY_COUNT],
            latest_weights=self.center,
            best_weights=self.center,
            best_penalty=np.full(target_count, np.inf),
        )
        if self.scored:
            weights = np.where(
                np.isinf(self.scored.penalty).repeat(self.lead_count),
                self.center,
                self.scored.weights,
            )
            return replace(
                state, remaining_penalties=self.scored.penalty[None], latest_weights=weights
            )
        losses, cell_count = self._sum_validation_losses(federation, self.center)
        if not cell_count:
            return state
        return replace(
            state,
            remaining_penalties=penalties,
            best_losses=losses,
            loss_curve=(float(losses.sum() / cell_count),),
        )

    def run_round(self, federation: Federation, state: _PathState) -> _PathState:
        penalty, remaining = state.remaining_penalties[0], state.remaining_penalties[1:]
        weights = self._minimize_loss(federation, state.latest_weights, penalty)
        state = replace(
            state, remaining_penalties=remaining, latest_weights=weights, done=not len(remaining)
        )
        if state.best_losses is None:
            return replace(state, best_weights=weights, best_penalty=penalty)
        losses, cell_count = self._sum_validation_losses(federation, weights)
        is_best, best_losses = losses < state.best_losses, np.fmin(losses, state.best_losses)
        previous_losses = np.inf if state.latest_losses is None else state.latest_losses
        return replace(
            state,
            best_weights=np.where(is_best.repeat(self.lead_count), weights, state.best_weights),
            best_penalty=np.where(is_best, penalty, state.best_penalty),
            best_losses=best_losses,
            latest_losses=losses,
            loss_curve=(*state.loss_curve, float(best_losses.sum() / cell_count)),
            done=state.done or not (losses < (1 - self.tolerance) * previous_losses).any(),
        )

    def _sum_validation_losses(
        self, federation: Federation, weights: np.ndarray
    ) -> tuple[np.ndarray, int]:
        args = {
            "examples": self.examples.with_split("valid"),
            "objective": self.objective,
            "weights": weights.astype(np.float32),
        }
        totals = federation.sum(compute_losses, args)
        return totals["losses"].reshape(-1, self.lead_count).sum(1), int(totals["cell_count"])

    def _minimize_loss(
        self, federation: Federation, start: np.ndarray, penalty: np.ndarray
    ) -> np.ndarray:
        """Minimize the penalized training loss from `start`. `penalty` is by target."""
        from scipy.optimize import minimize

        request = {"examples": self.examples, "objective": self.objective}
        error_scale = 0.0
        if self.objective.loss == "absolute":
            sums = federation.sum(compute_losses, {**request, "weights": start.astype(np.float32)})
            error_scale = max(float(sums["losses"].sum() / max(sums["cell_count"], 1)), 1e-6)

        def sum_derivatives(weights: np.ndarray, lead_count: int | None = None) -> Arrays:
            args = {"weights": weights.astype(np.float32), "error_scale": error_scale}
            return federation.sum(
                compute_derivatives, {**request, **args, "lead_count": lead_count}
            )

        initial = sum_derivatives(start, self.lead_count)
        hessian_sums = initial["hessian_sums"].clip(1e-12)
        is_fitted = np.isfinite(penalty)
        relative_penalties = np.outer(np.where(is_fitted, penalty, 1), np.ones(len(start)))
        relative_penalties[:, -1] = 0  # The intercept.
        penalties = relative_penalties.repeat(self.lead_count, 0).T * hessian_sums
        whiteners = _compute_whiteners(initial["hessians"], relative_penalties)
        whiteners *= is_fitted[:, None, None]

        def multiply_by_output(matrices: np.ndarray, values: np.ndarray) -> np.ndarray:
            by_target = values.reshape(len(start), -1, self.lead_count).swapaxes(0, 1)
            return (matrices @ by_target).swapaxes(0, 1).reshape(start.shape) / hessian_sums**0.5

        def add_penalty(weights: np.ndarray, totals: Arrays) -> tuple[float, np.ndarray]:
            change = weights - self.center
            gradient = multiply_by_output(whiteners.mT, totals["gradient"] + penalties * change)
            return float(totals["loss"] + (penalties * change**2).sum() / 2), gradient.ravel()

        # SciPy's first step has length 1, so the variables are scaled to make it a Newton step.
        initial_loss, initial_gradient = add_penalty(start, initial)
        step_length = float(np.linalg.norm(initial_gradient))
        if step_length**2 <= 1e-2 * self.tolerance * abs(initial_loss):
            return start

        def evaluate_loss(variables: np.ndarray) -> tuple[float, np.ndarray]:
            weights = start + multiply_by_output(whiteners, step_length * variables)
            totals = sum_derivatives(weights) if variables.any() else initial
            loss, gradient = add_penalty(weights, totals)
            return loss / step_length**2, gradient / step_length

        options = {"ftol": self.tolerance, "maxfun": _MAX_EVALUATION_COUNT, "maxcor": 5}
        result = minimize(
            evaluate_loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        return start + multiply_by_output(whiteners, step_length * result.x)


def _compute_whiteners(packed_hessians: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return by target the inverse square root of its normalized and penalized Hessian."""
    target_count, input_count = penalties.shape
    hessians = np.zeros((target_count, input_count, input_count))
    hessians[:, *np.tril_indices(input_count)] = packed_hessians
    hessians /= hessians[:, -1:, -1:].clip(1e-12)
    values, vectors = np.linalg.eigh(hessians + penalties[:, None] * np.eye(input_count))
    return vectors / np.sqrt(values.clip(1e-6))[:, None]


@step(id="generalized_linear.compute_losses", discloses="sums of losses")
def compute_losses(
    owner: OwnerContext, examples: ExamplesRef, objective: Objective, weights: np.ndarray
) -> dict[str, ArrayLike]:
    evict_derived_value(owner)  # The ridge's normal equations.
    rows, sums, cell_count = get_examples(owner, examples), np.zeros(weights.shape[1]), 0
    for batch in rows.iterate_batches():
        margins = rows.get_inputs(batch) @ weights[:-1] + weights[-1]
        levels = objective.get_levels(rows, batch)
        losses = objective.compute_losses(margins, rows.get_targets(batch), levels)
        sums += np.nansum(losses, 0, float)
        cell_count += int((~np.isnan(losses)).sum())
    return {"losses": sums, "cell_count": cell_count}


@step(id="generalized_linear.compute_derivatives", discloses="sums of the loss and its derivatives")
def compute_derivatives(
    owner: OwnerContext,
    examples: ExamplesRef,
    objective: Objective,
    weights: np.ndarray,
    error_scale: float,
    lead_count: int | None,
) -> Arrays:
    """Return the loss and gradient. With `lead_count`, add each target's Hessian over its leads."""
    rows, (input_count, output_count) = get_examples(owner, examples), weights.shape
    loss, gradient, hessian_sums = np.zeros(()), np.zeros(weights.shape), np.zeros(output_count)
    grams = np.zeros((output_count // lead_count if lead_count else 0, input_count, input_count))
    for batch in rows.iterate_batches():
        x = append_intercept_column(rows.get_inputs(batch))
        cells = x @ weights, rows.get_targets(batch), objective.get_levels(rows, batch)
        gradients, hessians = objective.compute_derivatives(*cells, error_scale)
        loss += np.nansum(objective.compute_losses(*cells, error_scale), dtype=float)
        gradient += x.T @ np.where(np.isnan(gradients), 0, gradients)
        if lead_count:
            hessian_sums += hessians.sum(0, float)
            row_weights = hessians.reshape(len(x), -1, lead_count).sum(2)
            for gram, roots in zip(grams, np.sqrt(row_weights.T), strict=True):
                weighted_x = x * roots[:, None]
                gram += weighted_x.T @ weighted_x
    reply = {"loss": loss, "gradient": gradient}
    if lead_count:
        reply |= {"hessians": grams[:, *np.tril_indices(input_count)], "hessian_sums": hessian_sums}
    return reply
