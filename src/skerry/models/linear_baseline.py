"""The baseline toward which a linear forecast is shrunk.

Outputs are changes from the latest value, so zero weights mean persistence, which has no daily
cycle and never reverts to a mean. The baseline instead combines the few inputs of a
`BaselineSchema` for each lead, and a short history is enough to fit their coefficients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skerry.datasets.example_schema import ExampleSchema

_PENALTY_PER_LEAD = 2.0
"""In units of the error variance. It grows with the lead, as that many adjacent rows overlap."""
_MIN_ERROR_VARIANCE = 1e-4
_HALF_WEIGHT_ROW_COUNT = 20_000
"""The number of observed rows at which the baseline is halved."""


class OutputTotals(NamedTuple):
    """Sums over the observed cells of each output."""

    counts: np.ndarray
    squares: np.ndarray
    moments: np.ndarray


def fit_baseline(
    schema: ExampleSchema, totals: OutputTotals, multiply_gram: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the baseline's weights, and the moments of its residuals.

    `multiply_gram` multiplies each output's weights by the Gram matrix of its observed rows.
    """
    terms = _build_term_weights(schema)
    products = np.stack([multiply_gram(weights) for weights in terms])
    gram = np.einsum("aio,bio->oab", terms, products)
    moments = np.einsum("aio,io->oa", terms, totals.moments)

    # The prior is the seasonal profile, plus the latest anomaly decaying over about a season.
    leads = np.arange(schema.outputs) % schema.leads + 1
    prior = np.zeros(moments.shape)
    prior[:, 0], prior[:, 1] = 1, -np.exp(-leads / schema.baselines[0].season_length)
    residual_moments = moments - np.einsum("oab,ob->oa", gram, prior)
    squared_errors = totals.squares - (prior * (moments + residual_moments)).sum(1)
    variance = (squared_errors / totals.counts.clip(1)).clip(_MIN_ERROR_VARIANCE)
    penalty = (_PENALTY_PER_LEAD * leads * variance)[:, None, None] * np.eye(len(terms))
    coefficients = prior + np.linalg.solve(gram + penalty, residual_moments[..., None])[..., 0]
    # They were fitted without the other inputs, which biases a ridge that has many rows.
    coefficients *= (_HALF_WEIGHT_ROW_COUNT / (_HALF_WEIGHT_ROW_COUNT + totals.counts))[:, None]
    return (
        np.einsum("oa,aio->io", coefficients, terms),
        totals.moments - np.einsum("oa,aio->io", coefficients, products),
    )


def _build_term_weights(schema: ExampleSchema) -> np.ndarray:
    """Return the weights that predict each term by itself, by term, input and output."""
    input_indices = {feature.name: index for index, feature in enumerate(schema.features)}
    weights = np.zeros((len(schema.baselines[0].terms[0]), schema.inputs + 1, schema.outputs))
    for target, baseline in enumerate(schema.baselines):
        start, stop = target * schema.leads, (target + 1) * schema.leads
        for phase, terms in enumerate(baseline.terms):
            outputs = slice(start + phase, stop, baseline.season_length)
            for term_weights, term in zip(weights, terms, strict=True):
                if term:
                    term_weights[input_indices[term.feature_name], outputs] = term.factor
                    term_weights[-1, outputs] = term.offset
    return weights
