"""The absolute, Poisson and Tweedie losses, against scikit-learn and XGBoost on pooled rows."""

from copy import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
import xgboost
from sklearn import linear_model, metrics

import skerry
from skerry.config import Job
from skerry.datasets.example_refs import TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import ArrayExamples
from skerry.errors import SkerryError
from skerry.evaluation.objectives import Objective
from skerry.federation import InProcessFederation
from skerry.models import create_estimator
from skerry.pipeline import mixing
from skerry.training.losses import Loss

CENTER, SCALE = 2.0, 3.0
SCHEMA = ExampleSchema(3, 1, tuple(map(Feature, "abc")), units=((CENTER, SCALE),))
PEERS = {
    "absolute": ("reg:absoluteerror", metrics.mean_absolute_error),
    "poisson": ("count:poisson", metrics.mean_poisson_deviance),
    "tweedie": ("reg:tweedie", partial(metrics.mean_tweedie_deviance, power=1.5)),
}


class ScaledExamples(ArrayExamples):
    def get_output_scaling(self, index=slice(None)):
        ones = np.ones_like(self.get_targets(index))
        return CENTER * ones, SCALE * ones


def make_counts(row_count=900, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3)).astype("f4")
    return x, rng.poisson(np.exp(0.5 + 0.8 * x[:, 0] - 0.4 * x[:, 1])).astype("f4")


def create_examples(x, y):
    return ScaledExamples(x, (y[:, None] - CENTER) / SCALE)


def fit_estimator(x, y, owner_count, **settings):
    estimator = create_estimator(Job.of(task="regress", target="y", **settings), SCHEMA)
    data = {
        str(index): {
            "train": create_examples(x[rows], y[rows]),
            "valid": create_examples(x[:0], y[:0]),
        }
        for index, rows in enumerate(np.array_split(np.argsort(y), owner_count))
    }
    return estimator, estimator.fit(InProcessFederation(data), TRAINING_EXAMPLES)


def predict_values(estimator, model, x):
    return CENTER + SCALE * estimator.predict(model, create_examples(x, x[:, 0]))[:, 0]


@pytest.mark.parametrize("loss", PEERS)
def test_linear_model_matches_scikit_learn(loss):
    x, y = make_counts(400)
    peer = {
        "absolute": linear_model.QuantileRegressor(alpha=0),
        "poisson": linear_model.PoissonRegressor(alpha=0),
        "tweedie": linear_model.TweedieRegressor(power=1.5, alpha=0),
    }[loss].fit(x, y)
    predicted = predict_values(*fit_estimator(x, y, 3, model="linear", loss=loss), x)
    compute_error = PEERS[loss][1]
    assert compute_error(y, predicted) == pytest.approx(compute_error(y, peer.predict(x)), 2e-3)


@pytest.mark.parametrize("loss", PEERS)
def test_trees_equal_pooled_training_and_match_xgboost(loss):
    (x, y), (test_x, test_y) = make_counts(), make_counts(seed=1)
    settings = {"model": "trees", "loss": loss, "trees": 15, "tree_depth": 2, "tree_lr": 0.3}
    estimator, model = fit_estimator(x, y, 3, **settings)
    predicted = predict_values(estimator, model, test_x)
    assert (predicted == predict_values(*fit_estimator(x, y, 1, **settings), test_x)).all()
    objective, compute_error = PEERS[loss]
    parameters = {"objective": objective, "max_depth": 2, "eta": 0.3, "nthread": 1}
    peer = xgboost.train(parameters, xgboost.DMatrix(x, y, nthread=1), 15)
    peer_error = compute_error(test_y, peer.inplace_predict(test_x))
    assert compute_error(test_y, predicted) < 1.05 * peer_error
    exported = xgboost.Booster(model_file=bytearray(estimator.export_files(model)["xgboost.json"]))
    assert exported.inplace_predict(test_x) == pytest.approx(predicted, 1e-4, 1e-5)


@pytest.mark.parametrize("link", ["log", "squareplus"])
@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_network_loss_and_gradients_equal_the_objective(loss, link):
    objective, (x, y) = Objective(loss=loss, link=link), make_counts(20)
    y[0] = np.nan
    examples, margins = create_examples(x, y), torch.tensor(x[:, :1], requires_grad=True)
    network_loss = Loss.from_objective(objective)
    targets = torch.tensor(network_loss.get_targets(examples, slice(None)))
    total = network_loss(margins, *network_loss.mask_missing_targets(targets))
    total.backward()
    cells = x[:, :1], examples.get_targets(), objective.get_levels(examples)
    assert total.item() == pytest.approx(np.nansum(objective.compute_losses(*cells)), 1e-4)
    expected = np.nan_to_num(objective.compute_derivatives(*cells, 0)[0])
    assert margins.grad.numpy() == pytest.approx(expected, 1e-3, 1e-5)


def test_mix_prefers_the_median_under_the_absolute_loss():
    observed = np.random.default_rng(0).lognormal(0, 1.5, (500, 1))
    mean, median = (np.full_like(observed, average(observed)) for average in (np.mean, np.median))
    members = {mixing.LOCAL: median, mixing.NAIVE: mean}
    examples, objective = (
        ArrayExamples(observed, observed),
        Objective(loss="absolute", link="identity"),
    )
    evidence = mixing.compute_evidence(members, examples, replace(SCHEMA, units=()), 1, objective)
    assert mixing.fit_owner_weights(members, evidence, 0)[0, mixing.LOCAL] > 0.9


def make_rain_stations():
    rng, times = np.random.default_rng(0), np.datetime64("2020-01-01") + np.arange(300)
    stations = {}
    for name in "ab":
        cloud = rng.normal(size=300)
        rain = rng.gamma(1, 5, 300) * (np.roll(cloud, 1) + rng.normal(size=300) > 1)
        stations[name] = pl.DataFrame({"time": times, "cloud": cloud, "rain": rain})
    return stations


def test_forecast_has_the_lower_error_under_its_loss():
    settings = {"target": "rain", "horizon": 2, "lookback": 4, "trees": 3, "predictions": True}
    runs = {
        loss: skerry.run(make_rain_stations(), **settings, loss=loss, refit=loss != "squared")
        for loss in ("squared", "absolute", "tweedie")
    }
    errors = {
        loss: run.predictions.select((pl.col("federated") - pl.col("observed")).abs().mean()).item()
        for loss, run in runs.items()
    }
    assert errors["absolute"] < 0.85 * errors["squared"]
    assert runs["tweedie"].predictions["shared"].min() > 0
    assert runs["tweedie"].predict(make_rain_stations())["predicted"].min() > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "classify"}, "Leave out --loss"),
        ({"horizon": 2, "model": "dlinear"}, "dlinear does not support --loss poisson"),
        ({"task": "regress", "target": "cloud"}, "values of cloud are negative"),
    ],
)
def test_unusable_loss_is_rejected(settings, message):
    with pytest.raises(SkerryError, match=message):
        skerry.run(make_rain_stations(), **{"target": "rain", "loss": "poisson", **settings})
