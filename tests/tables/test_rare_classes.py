"""Class weights and PR-AUC."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from tables.farms import get_score, make_farms, run_classification

from skerry.inference.predictor import Predictor


def make_owners(intercepts):
    """Return rows whose class `i + 1` has the logit `intercepts[i]` plus input `i`."""
    rng, owners = np.random.default_rng(0), {}
    for name in "ab":
        x = rng.normal(size=(1500, len(intercepts)))
        logits = np.c_[np.zeros(len(x)), intercepts + x]
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        owners[name] = pl.DataFrame(x).with_columns(label=labels)
    return owners


def test_rare_class_is_detected_with_calibrated_probabilities(tmp_path):
    data = make_owners([-4])
    run = run_classification(data, target="label")
    weights = run.predictor.pipeline.preprocessor.class_weights
    cutoff, rows = weights[0] / sum(weights), run.predictions.filter(owner="a")
    observed, probabilities = rows["observed"], rows["federated"]
    assert probabilities.max() < 0.5
    assert get_score(run, "f1", owner="a") == metrics.f1_score(observed, probabilities > cutoff) > 0
    assert get_score(run, "pr_auc", owner="a") == pytest.approx(
        metrics.average_precision_score(observed, probabilities)
    )
    assert get_score(run, "pr_auc", "naive", "a") == pytest.approx(observed.mean())
    run.predictor.save(tmp_path / "model")
    predicted = Predictor.load(tmp_path).predict(data)
    assert ((predicted["class"] == "1") == (predicted["predicted"] > cutoff)).all()
    frequency = pl.concat(data.values())["label"].mean()
    assert predicted["predicted"].mean() == pytest.approx(frequency, 0.1)


def test_only_rare_classes_get_a_weight():
    run = run_classification(make_owners([0, -4]), target="label", beside="ensemble")
    weights = run.predictor.pipeline.preprocessor.class_weights
    assert weights[:2] == (1, 1)
    assert weights[2] > 2
    assert (run.predictions["federated"] == "2").any()
    balanced = run_classification(make_farms(), threshold="median", ignore="lice")
    assert balanced.predictor.pipeline.preprocessor.class_weights == ()
