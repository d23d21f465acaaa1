"""Choosing the weights of an owner's models on its validation rows.

The owners' summed evidence gives the federation's weights, which are each owner's prior. An owner
with few validation rows therefore follows the others, and one with many follows its own.
"""

import numpy as np

from skerry.datasets.directions import wrap_errors
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples, encode_targets
from skerry.evaluation import stacking
from skerry.evaluation.objectives import Objective
from skerry.inference.personal_model import LOCAL, NAIVE, PERSONALIZED, SHARED
from skerry.storage.serialization import Arrays

_SHARED_WEIGHTS = np.array([1.0, 0, 0, 0])
_EVEN_WEIGHTS = np.array([0.4, 0.3, 0.3, 0])
_ALONE_WEIGHTS = np.array([0.0, 0, 1, 0])
_NAIVE_WEIGHTS = np.array([0.0, 0, 0, 1])
_HALF_TRUST_SAMPLE_SIZE = 20
_SUBSTITUTES = {
    SHARED: (PERSONALIZED, LOCAL, NAIVE),
    PERSONALIZED: (SHARED, LOCAL, NAIVE),
    LOCAL: (PERSONALIZED, SHARED, NAIVE),
    NAIVE: (),
}
"""The members that take over, in this order, from one that an owner lacks."""


def count_weight_rows(schema: ExampleSchema, target_count: int) -> int:
    """Classes must share their weights, so that their probabilities sum to 1."""
    return target_count if schema.loss == "squared" else 1


def compute_evidence(
    members: dict[int, np.ndarray],
    validation: Examples,
    schema: ExampleSchema,
    row_count: int,
    objective: Objective | None = None,
) -> np.ndarray:
    """Return the stacking evidence of the `members`' predictions, for `row_count` weight rows."""
    observed = encode_targets(validation.get_observed_values(), schema)
    predicted = np.stack([members[index] for index in _resolve_members(members)])
    errors = wrap_errors(predicted - observed, validation.get_direction_mask())
    if objective:
        errors = errors * np.sqrt(objective.compute_error_weights(predicted, errors))
    errors = errors.reshape(*errors.shape[:2], row_count, observed.shape[1] // row_count)
    return stacking.compute_stacking_evidence(errors, validation.get_block_ids())


def fit_federation_weights(totals: Arrays, row_count: int) -> np.ndarray:
    """Return weights from the owners' summed evidence, of which a private job has none."""
    if not (owner_count := totals.get("evidence owners")):
        return np.tile(_SHARED_WEIGHTS + (_EVEN_WEIGHTS - _SHARED_WEIGHTS) / 2, (row_count, 1))
    # Few validation rows mean few training rows, on which an owner's own models overfit.
    sample_sizes = stacking.get_sample_sizes(totals["evidence"] / owner_count)[:, None]
    trust = sample_sizes / (sample_sizes + _HALF_TRUST_SAMPLE_SIZE)
    prior = _SHARED_WEIGHTS + trust * (_EVEN_WEIGHTS - _SHARED_WEIGHTS)
    # Owners share weather, so their evidence is far from independent.
    return stacking.fit_stacking_weights(totals["evidence"] / owner_count**0.5, prior)


def fit_owner_weights(
    members: dict[int, np.ndarray],
    evidence: np.ndarray,
    min_naive_weight: float,
    prior: np.ndarray | None = None,
) -> np.ndarray:
    """Return weights that are 0 outside `members`. Without `prior`, they are those of `alone`."""
    if prior is None:
        prior = np.tile(_ALONE_WEIGHTS, (len(evidence), 1))
    weights = stacking.fit_stacking_weights(evidence, prior)
    shortfall = (min_naive_weight - weights[:, [NAIVE]]).clip(0)
    weights += shortfall / (1 - weights[:, [NAIVE]]).clip(1e-9) * (_NAIVE_WEIGHTS - weights)
    return stacking.prune_weights(weights @ np.eye(len(_SUBSTITUTES))[_resolve_members(members)])


def _resolve_members(members: dict[int, np.ndarray]) -> list[int]:
    return [
        next(index for index in (member, *substitutes) if index in members)
        for member, substitutes in _SUBSTITUTES.items()
    ]
