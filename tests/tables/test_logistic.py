import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from skerry import Job
from skerry.datasets.example_refs import REFIT_EXAMPLES, TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import ArrayExamples
from skerry.federation import InProcessFederation
from skerry.models.linear import LinearEstimator


def make_examples(seed, row_count, class_count, shift=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 5)).astype(np.float32)
    logits = x @ np.random.default_rng(0).normal(size=(5, class_count)) + shift * np.arange(
        class_count
    )
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return x, y[:, None].astype(np.float32)


def make_splits(train, valid):
    all_examples = ArrayExamples(*map(np.concatenate, zip(train, valid, strict=True)))
    return {"train": ArrayExamples(*train), "valid": ArrayExamples(*valid), "all": all_examples}


def create_estimator(class_count):
    schema = (
        ExampleSchema(5, 1, (), "logistic")
        if class_count == 2
        else ExampleSchema(5, class_count, (), "softmax")
    )
    return LinearEstimator.create_for_schema(Job(), schema)


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([2, 3, 6]), st.integers(0, 300))
def test_probabilities_match_scikit_learn_for_any_partition(seed, class_count, boundary):
    (x, y), valid = (
        make_examples(seed, 300, class_count),
        make_examples(seed + 100, 100, class_count),
    )
    by_class = np.split(np.argsort(y[:, 0], kind="stable"), [boundary])
    owners = {
        name: make_splits((x[indices], y[indices]), tuple(array[half] for array in valid))
        for name, indices, half in zip("ab", by_class, (slice(50), slice(50, None)), strict=True)
    }
    estimator = create_estimator(class_count)
    model = estimator.fit(InProcessFederation(owners), TRAINING_EXAMPLES)
    reference = LogisticRegression(C=1 / model.penalty, tol=1e-10, max_iter=2000)
    expected = reference.fit(x.astype(float), y[:, 0]).predict_proba(valid[0])
    predicted = estimator.predict(model, ArrayExamples(*valid))
    assert predicted == pytest.approx(expected[:, -predicted.shape[1] :], abs=2e-3)
    assert min(model.loss_curve) < model.loss_curve[0]


@pytest.mark.parametrize("class_count", [2, 3])
def test_only_an_owner_that_differs_gets_a_personal_model(class_count):
    owners = {
        name: make_splits(
            make_examples(seed, row_count, class_count, shift),
            make_examples(seed + 9, row_count // 3, class_count, shift),
        )
        for seed, (name, row_count, shift) in enumerate(
            [("usual", 9000, 0), ("alike", 600, 0), ("other", 600, 3)]
        )
    }
    federation, estimator = InProcessFederation(owners), create_estimator(class_count)
    shared = estimator.fit(federation, TRAINING_EXAMPLES)
    assert estimator.personalize(federation.members["alike"], TRAINING_EXAMPLES, shared) is None
    personal = estimator.personalize(federation.members["other"], TRAINING_EXAMPLES, shared)
    x, y = make_examples(50, 2000, class_count, 3)
    last_class_probabilities = [
        estimator.predict(model, ArrayExamples(x, y))[:, -1].mean() for model in (shared, personal)
    ]
    assert last_class_probabilities[1] == pytest.approx((y == class_count - 1).mean(), abs=0.05)
    assert last_class_probabilities[0] < last_class_probabilities[1] - 0.1
    refitted = estimator.fit(InProcessFederation(owners), REFIT_EXAMPLES, shared)
    assert (
        estimator.personalize(
            federation.members["other"], REFIT_EXAMPLES, refitted, personal
        ).proximal_penalty
        == personal.proximal_penalty
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("make_labels", [lambda x: x[:, :1] > 0, lambda x: 0 * x[:, :1]])
def test_separable_or_absent_classes_give_finite_weights(class_count, make_labels):
    x = make_examples(0, 60, class_count)[0]
    y = make_labels(x).astype(np.float32)
    estimator = create_estimator(class_count)
    model = estimator.fit(
        InProcessFederation({"a": make_splits((x[:50], y[:50]), (x[50:], y[50:]))}),
        TRAINING_EXAMPLES,
    )
    probability = estimator.predict(model, ArrayExamples(x[:50], y[:50]))[
        :, min(class_count - 2, 1)
    ]
    assert ((probability > 0.5) == y[:50, 0]).all()
    assert np.isfinite(model.weights).all()
