"""Logistic regression by Newton steps on summed derivatives, so that it equals pooled training.

With many classes the full Hessian would be too large to send. Owners send its diagonal block for
each class, which preconditions conjugate gradients on Hessian-vector products.
"""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.federation import Federation, OwnerContext, RoundState, step
from skerry.models.base import Estimator, FittedModel
from skerry.models.linear_algebra import (
    append_intercept_column,
    apply_linear_weights,
    solve_conjugate_gradient,
)
from skerry.storage.serialization import Arrays

PENALTIES = 10.0 ** np.arange(0, -6.1, -0.5)
"""Candidate penalties per training row, tried in order until two in a row do not improve."""
PROXIMAL_PENALTIES = 10.0 ** np.arange(3, -0.1, -0.5)
"""Candidate penalties on the distance of an owner's weights from the shared weights."""
_DEFAULT_PENALTY = 1.0
_INTERCEPT_PENALTY = 1e-3
"""Keeps the intercept finite for a class that has no training rows."""
_MIN_LOG_LIKELIHOOD_GAIN = 3.0
"""The validation rows must be twenty times as likely under a personal model."""
_MAX_NEWTON_STEPS, _TOLERANCE = 50, 1e-6

type _DerivativeFunction = Callable[[np.ndarray, np.ndarray | None], Arrays]
"""Maps weights and an optional direction to the total of `_accumulate_derivatives`."""


class LogisticModel(FittedModel, id="logistic.model"):
    weights: np.ndarray
    """Float32, by input and output. The last row is the intercept."""
    penalty: float
    proximal_penalty: float | None = None
    """In a personal model, the penalty on the distance from the shared weights."""


class LogisticEstimator(Estimator[LogisticModel]):
    """The `linear` model for classification."""

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: LogisticModel | None = None
    ) -> LogisticModel:
        zero_weights = np.zeros((self.shape.inputs + 1, self.shape.outputs))
        state = federation.run_rounds("linear", _RegularizationPath(zero_weights, examples, scored))
        return LogisticModel(
            weights=state.best_weights.astype(np.float32),
            penalty=state.best_penalty,
            parameter_count=state.best_weights.size,
            loss_curve=state.loss_curve,
        )

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: LogisticModel,
        scored: LogisticModel | None = None,
    ) -> LogisticModel | None:
        training = get_examples(owner, examples)
        validation = get_examples(owner, examples.with_split("valid"))
        if not len(training) or (not scored and len(validation) < 2):
            return None
        differentiate = partial(_accumulate_derivatives, training)
        centre = weights = shared.weights.astype(np.float64)
        if scored:
            assert scored.proximal_penalty is not None
            weights = _minimize_loss(differentiate, centre, centre, scored.proximal_penalty)
            return replace(
                shared, weights=weights.astype(np.float32), proximal_penalty=scored.proximal_penalty
            )
        best_model, best_gain, is_significant = None, 0.0, False
        shared_losses = _compute_log_losses(validation, centre)
        for penalty in PROXIMAL_PENALTIES:
            weights = _minimize_loss(differentiate, weights, centre, penalty)
            gains = shared_losses - _compute_log_losses(validation, weights)
            if gains.sum() <= best_gain:
                break
            best_gain = gains.sum()
            best_model = replace(
                shared, weights=weights.astype(np.float32), proximal_penalty=float(penalty)
            )
            # Few validation rows favour some penalty by chance, so require two standard errors.
            is_significant |= best_gain > max(
                2 * gains.std(ddof=1) * np.sqrt(len(gains)), _MIN_LOG_LIKELIHOOD_GAIN
            )
        return best_model if is_significant else None

    def predict(self, model: LogisticModel, examples: Examples) -> np.ndarray:
        logits = apply_linear_weights(model.weights, examples)
        return np.exp(_compute_log_probabilities(logits)[:, -self.shape.outputs :])


class _PathState(RoundState, id="logistic.path_state"):
    remaining_penalties: tuple[float, ...]
    latest_weights: np.ndarray
    best_weights: np.ndarray
    best_penalty: float
    loss_curve: tuple[float, ...]

    def get_validation_loss(self) -> float | None:
        return self.loss_curve[-1] if self.loss_curve else None


@dataclass(frozen=True)
class _RegularizationPath:
    """Each round fits a weaker penalty, warm-started from the previous round's weights."""

    zero_weights: np.ndarray
    examples: ExamplesRef
    scored: LogisticModel | None
    rounds = len(PENALTIES)

    def initialize_state(self, federation: Federation) -> _PathState:
        if self.scored:
            penalties, weights = [self.scored.penalty], self.scored.weights.astype(float)
        else:
            counts = federation.sum(count_examples, {"examples": self.examples})
            penalties, weights = [_DEFAULT_PENALTY], self.zero_weights
            if counts["validation_count"]:
                penalties = (PENALTIES * counts["training_count"]).tolist()
        return _PathState(
            remaining_penalties=tuple(penalties),
            latest_weights=weights,
            best_weights=weights,
            best_penalty=penalties[0],
            loss_curve=self.scored.loss_curve if self.scored else (),
        )

    def run_round(self, federation: Federation, state: _PathState) -> _PathState:
        def sum_derivatives(weights: np.ndarray, direction: np.ndarray | None) -> Arrays:
            args = {"examples": self.examples, "weights": weights, "direction": direction}
            return federation.sum(compute_derivatives, args)

        penalty, curve = state.remaining_penalties[0], state.loss_curve
        row_penalties = np.append(np.full(len(self.zero_weights) - 1, penalty), _INTERCEPT_PENALTY)
        weights = _minimize_loss(
            sum_derivatives, state.latest_weights, self.zero_weights, row_penalties[:, None]
        )
        rounds_since_best = 0
        if not self.scored:
            args = {"examples": self.examples.with_split("valid"), "weights": weights}
            totals = federation.sum(compute_validation_loss, args)
            if totals["row_count"]:
                curve = (*curve, float(totals["loss"] / totals["row_count"]))
            if curve:
                rounds_since_best = len(curve) - 1 - int(np.argmin(curve))
        if not rounds_since_best:
            state = replace(state, best_weights=weights, best_penalty=penalty)
        remaining_penalties = state.remaining_penalties[1:]
        return replace(
            state,
            remaining_penalties=remaining_penalties,
            latest_weights=weights,
            loss_curve=curve,
            done=rounds_since_best > 1 or not remaining_penalties,
        )


def _minimize_loss(
    differentiate: _DerivativeFunction,
    weights: np.ndarray,
    centre: np.ndarray,
    penalty: float | np.ndarray,
) -> np.ndarray:
    """Minimize the loss plus `penalty / 2 * (weights - centre) ** 2`, starting at `weights`."""
    best_objective, newton_step = np.inf, np.zeros_like(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        derivatives = differentiate(weights, None)
        objective = derivatives["loss"] + (penalty * (weights - centre) ** 2).sum() / 2
        if objective > best_objective:
            newton_step = newton_step / 2
            weights = weights + newton_step
            continue
        best_objective = objective
        gradient = derivatives["gradient"] + penalty * (weights - centre)
        newton_step = _compute_newton_step(
            differentiate, weights, gradient, derivatives["hessian_blocks"], penalty
        )
        weights = weights - newton_step
        if (gradient * newton_step).sum() <= _TOLERANCE * derivatives["loss"]:
            break
    return weights


def _compute_newton_step(
    differentiate: _DerivativeFunction,
    weights: np.ndarray,
    gradient: np.ndarray,
    packed_blocks: np.ndarray,
    penalty: float | np.ndarray,
) -> np.ndarray:
    """Solve the penalized Hessian for `gradient`. `packed_blocks` holds lower triangles."""
    input_count, output_count = weights.shape
    blocks = np.zeros((output_count, input_count, input_count))
    rows, columns = np.tril_indices(input_count)
    blocks[:, rows, columns] = blocks[:, columns, rows] = packed_blocks
    blocks += np.eye(input_count) * penalty
    if output_count == 1:
        return np.linalg.solve(blocks[0], gradient)
    inverses = np.linalg.inv(blocks)

    def apply_preconditioner(vector: np.ndarray) -> np.ndarray:
        change = np.einsum("kij,jk->ik", inverses, vector.reshape(weights.shape))
        # Softmax is invariant to adding a constant to every class.
        return (change - change.mean(1, keepdims=True)).reshape(-1, 1)

    def multiply_hessian(vector: np.ndarray) -> np.ndarray:
        direction = vector.reshape(weights.shape)
        product = differentiate(weights, direction)["hessian_product"] if direction.any() else 0
        return (product + penalty * direction).reshape(-1, 1)

    right_side = gradient.reshape(-1, 1)
    return solve_conjugate_gradient(
        multiply_hessian, apply_preconditioner, right_side, 0 * right_side, 0.03
    ).reshape(weights.shape)


@step(id="logistic.compute_derivatives", discloses="sums of the loss and its derivatives")
def compute_derivatives(
    owner: OwnerContext, examples: ExamplesRef, weights: np.ndarray, direction: np.ndarray | None
) -> Arrays:
    return _accumulate_derivatives(get_examples(owner, examples), weights, direction)


@step(id="logistic.compute_validation_loss", discloses="validation errors")
def compute_validation_loss(
    owner: OwnerContext, examples: ExamplesRef, weights: np.ndarray
) -> dict[str, ArrayLike]:
    losses = _compute_log_losses(get_examples(owner, examples), weights)
    return {"loss": losses.sum(), "row_count": len(losses)}


@step(id="logistic.count_examples", discloses="counts of rows")
def count_examples(owner: OwnerContext, examples: ExamplesRef) -> dict[str, int]:
    return {
        "training_count": len(get_examples(owner, examples)),
        "validation_count": len(get_examples(owner, examples.with_split("valid"))),
    }


def _accumulate_derivatives(
    examples: Examples, weights: np.ndarray, direction: np.ndarray | None
) -> Arrays:
    """Return the loss, gradient and Hessian blocks, or the Hessian's product with `direction`."""
    input_count, output_count = weights.shape
    loss, derivative = np.zeros(()), np.zeros(weights.shape)
    blocks = np.zeros((output_count, input_count, input_count))
    for batch in examples.iterate_batches():
        x = append_intercept_column(examples.get_inputs(batch)).astype(np.float64)
        log_probabilities = _compute_log_probabilities(x @ weights)
        probabilities = np.exp(log_probabilities[:, -output_count:])
        if direction is not None:
            changes = probabilities * (x @ direction)
            derivative += x.T @ (changes - probabilities * changes.sum(1, keepdims=True))
            continue
        one_hot = examples.get_targets(batch) == np.arange(log_probabilities.shape[1])
        loss -= log_probabilities[one_hot].sum()
        derivative += x.T @ (probabilities - one_hot[:, -output_count:])
        deviations = np.sqrt(probabilities * (1 - probabilities))
        for block, deviation in zip(blocks, deviations.T, strict=True):
            weighted_x = x * deviation[:, None]
            block += weighted_x.T @ weighted_x
    if direction is not None:
        return {"hessian_product": derivative}
    packed_blocks = blocks[:, *np.tril_indices(input_count)]
    return {"loss": loss, "gradient": derivative, "hessian_blocks": packed_blocks}


def _compute_log_losses(examples: Examples, weights: np.ndarray) -> np.ndarray:
    losses = np.empty(len(examples))
    for batch in examples.iterate_batches():
        logits = examples.get_inputs(batch) @ weights[:-1] + weights[-1]
        labels = examples.get_targets(batch).astype(int)
        losses[batch] = -np.take_along_axis(_compute_log_probabilities(logits), labels, 1)[:, 0]
    return losses


def _compute_log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return a column for each class. With two classes, `logits` has only one column."""
    if logits.shape[1] == 1:
        return -np.logaddexp(0, logits * np.array([1, -1], logits.dtype))
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))
