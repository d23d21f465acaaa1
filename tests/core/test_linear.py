from copy import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import Job
from skerry.datasets.example_refs import TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import ArrayExamples
from skerry.federation import InProcessFederation
from skerry.models import linear
from skerry.models.blend import _solve_blend_weights

ESTIMATOR = linear.LinearEstimator(Job(), ExampleSchema(inputs=5, outputs=4, features=(), leads=2))
SLOPES = np.random.default_rng(0).normal(size=(5, 4))


def make_examples(seed, row_count, missing_fraction=0.0, slopes=SLOPES):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 5))
    y = x @ slopes + 2 + rng.normal(size=(row_count, 4))
    # Missingness depends on the inputs, so imputing the targets would bias the fit.
    y[rng.random(y.shape) < missing_fraction * 2 * (x[:, :1] > 0)] = np.nan
    return x.astype("f4"), y.astype("f4")


def create_federation(train, valid, boundaries=()):
    partitions = zip(*(np.split(array, boundaries) for array in (*train, *valid)), strict=True)
    return InProcessFederation(
        {
            str(i): {
                "train": ArrayExamples(x, y),
                "valid": ArrayExamples(*validation_arrays),
                "all": ArrayExamples(x, y),
            }
            for i, (x, y, *validation_arrays) in enumerate(partitions)
        }
    )


def solve_ridge(x, y, penalty):
    observed_mask = ~np.isnan(y)
    x = np.column_stack([x, np.ones(len(x))])[observed_mask]
    return np.linalg.solve(x.T @ x + np.diag([penalty] * 5 + [0]), x.T @ y[observed_mask])


@given(st.lists(st.integers(0, 300), max_size=4).map(sorted), st.sampled_from([0, 0.1, 0.4]))
def test_weights_equal_pooled_ridge_on_observed_cells_for_any_partition(
    boundaries, missing_fraction
):
    x, y = train = make_examples(1, 300, missing_fraction)
    model = ESTIMATOR.fit(
        create_federation(train, make_examples(2, 200, missing_fraction), boundaries),
        TRAINING_EXAMPLES,
    )
    pooled = [solve_ridge(x, y[:, k], model.penalty[k]) for k in range(4)]
    np.testing.assert_allclose(model.weights, np.transpose(pooled), atol=2e-3)


def test_weights_do_not_depend_on_caching_incomplete_rows(monkeypatch):
    data = make_examples(1, 5000, 0.2), make_examples(2, 200)
    cached_weights = ESTIMATOR.fit(create_federation(*data), TRAINING_EXAMPLES).weights
    monkeypatch.setattr(linear, "_MAX_CACHE_BYTES", 0)
    np.testing.assert_allclose(
        ESTIMATOR.fit(create_federation(*data), TRAINING_EXAMPLES).weights,
        cached_weights,
        atol=1e-6,
    )


def test_validation_selects_the_penalty_for_each_target():
    slopes = SLOPES * [1, 1, 0, 0]
    model = ESTIMATOR.fit(
        create_federation(
            make_examples(1, 60, slopes=slopes), make_examples(2, 2000, slopes=slopes)
        ),
        TRAINING_EXAMPLES,
    )
    assert model.penalty[2] > 30 * model.penalty[0]


def test_fit_works_without_validation_rows():
    model = ESTIMATOR.fit(
        create_federation(make_examples(1, 20_000), make_examples(2, 0)), TRAINING_EXAMPLES
    )
    np.testing.assert_allclose(model.weights[:-1], SLOPES, atol=0.06)
    assert model.loss_curve == ()


def test_personal_weights_fit_an_owner_whose_slopes_differ():
    shared = ESTIMATOR.fit(
        create_federation(make_examples(1, 1000), make_examples(2, 1000)), TRAINING_EXAMPLES
    )
    outlier = create_federation(
        make_examples(3, 1000, slopes=-SLOPES), make_examples(4, 300, slopes=-SLOPES)
    )
    personal = ESTIMATOR.personalize(outlier.members["0"], TRAINING_EXAMPLES, shared)
    np.testing.assert_allclose(personal.weights[:-1], -SLOPES, atol=0.15)

    unvalidated = create_federation(make_examples(3, 1000, slopes=-SLOPES), make_examples(4, 0))
    assert ESTIMATOR.personalize(unvalidated.members["0"], TRAINING_EXAMPLES, shared) is None


@pytest.mark.parametrize(
    ("products", "expected"),
    [([[1, 0], [0, 3]], [0.75, 0.25]), ([[1, 2], [2, 9]], [1, 0]), ([[0, 0], [0, 0]], [0.5, 0.5])],
)
def test_blend_weights_minimize_the_error(products, expected):
    np.testing.assert_allclose(_solve_blend_weights(np.array(products, float)), expected, atol=0.01)


class TwoTargetDataset:
    """Target 0 has `SLOPES`, and target 1 their negation."""

    def build_examples(self, preprocessor, target):
        examples = ArrayExamples(*make_examples(target, 2000, slopes=SLOPES * (-1) ** target))
        return dict.fromkeys(["train", "valid"], examples)


def test_cached_normal_equations_are_not_reused_for_another_target():
    federation = InProcessFederation({"a": TwoTargetDataset()})
    federation.members["a"].memory["preprocessor"] = "unused"
    for target, slopes in enumerate([SLOPES, -SLOPES]):
        fit_target = partial(ESTIMATOR.fit, federation, replace(TRAINING_EXAMPLES, target=target))
        model = federation.run_once(str(target), fit_target)
        np.testing.assert_allclose(model.weights[:-1], slopes, atol=0.1)
