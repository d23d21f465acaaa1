"""fedkd against a NumPy reference on two linear layers, and its traffic."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import skerry
from skerry.config.training import TrainingSettings
from skerry.training import trainer

LR, BATCH_SIZE, ROUNDS = 0.05, 4, 3


def make_problem(inputs, hidden, outputs):
    """Return synthetic owners of unequal size, and a two-layer network."""
    rng = np.random.default_rng(0)
    true_weights = rng.normal(size=(inputs, 2)) @ rng.normal(size=(2, outputs)) / inputs**0.5
    xs = {f"{size:02}": rng.normal(size=(size, inputs)) for size in (10, 7, 12)}
    torch.manual_seed(0)
    layers = nn.Linear(inputs, hidden, bias=False), nn.Linear(hidden, outputs, bias=False)
    return {name: (x, x @ true_weights) for name, x in xs.items()}, nn.Sequential(*layers).double()


DATA, NET = make_problem(20, 16, 12)


def get_weight_matrices(net):
    return [layer.weight.detach().numpy() for layer in net]


def run_distillation_step(own, other, x, y):
    (h, out), (other_h, other_out) = ((x @ a.T, x @ a.T @ b.T) for a, b in (own, other))
    total_loss = np.mean((out - y) ** 2) + np.mean((other_out - y) ** 2)
    output_gradient = 2 * (out - y + (out - other_out) / total_loss) / y.size
    hidden_gradient = output_gradient @ own[1] + 2 * (h - other_h) / h.size / total_loss
    return [own[0] - LR * hidden_gradient.T @ x, own[1] - LR * output_gradient.T @ h]


def truncate_updates(changes, energy):
    """Truncate `changes` to the highest rank that any needs, unless factors are no smaller."""
    decompositions = [np.linalg.svd(change, full_matrices=False) for change in changes]
    rank = max((np.cumsum(s**2) < energy * np.sum(s**2)).sum() + 1 for _, s, _ in decompositions)
    if rank * sum(changes[0].shape) >= changes[0].size:
        return changes
    return [u[:, :rank] * s[:rank] @ v[:rank] for u, s, v in decompositions]


def compute_weighted_mean(updates):
    return np.average(updates, 0, [len(x) for x, _ in DATA.values()])


@pytest.mark.parametrize(
    ("method", "aggregate"),
    [("fedkd", compute_weighted_mean), ("fedkd+median", lambda u: np.median(u, 0))],
)
def test_fedkd_matches_numpy_reference(method, aggregate):
    initial = shared = get_weight_matrices(NET)
    mentors = dict.fromkeys(DATA, initial)
    for round_index in range(ROUNDS):
        energy, updates = 0.95 + 0.03 * round_index / ROUNDS, []
        sent = [
            f + truncate_updates([w - f], energy)[0] for w, f in zip(shared, initial, strict=True)
        ]
        for name, (x, y) in DATA.items():
            mentee, mentor = sent, mentors[name]
            for i in range(0, len(x), BATCH_SIZE):
                batch = x[i : i + BATCH_SIZE], y[i : i + BATCH_SIZE]
                mentee, mentor = (
                    run_distillation_step(mentee, mentor, *batch),
                    run_distillation_step(mentor, mentee, *batch),
                )
            mentors[name] = mentor
            updates.append([new - old for new, old in zip(mentee, sent, strict=True)])
        shared = [
            w + aggregate(truncate_updates([u[i] for u in updates], energy))
            for i, w in enumerate(shared)
        ]

    settings = {"batch_size": BATCH_SIZE, "lr": LR, "optimizer": "sgd", "shuffle": False}
    fit = skerry.train(DATA, NET, method=method, rounds=ROUNDS, **settings)
    for net, reference in ((fit.model, shared), (fit.personal("07"), mentors["07"])):
        for actual, expected in zip(get_weight_matrices(net), reference, strict=True):
            assert_allclose(actual, expected, atol=1e-9)
    assert not np.allclose(shared[0], mentors["07"][0], atol=1e-3)


def test_fedkd_learns_with_less_traffic_than_fedavg():
    data, net = make_problem(200, 150, 100)
    settings = {"rounds": 6, "optimizer": "sgd", "lr": 0.3, "valid": data}
    fedavg, fedkd, fedkd_16_bits = (
        skerry.train(data, net, **settings, **changes)
        for changes in ({}, {"method": "fedkd"}, {"method": "fedkd", "bits": 16})
    )
    assert fedkd.bytes_up < 0.15 * fedavg.bytes_up and fedkd.bytes_down < 0.25 * fedavg.bytes_down
    assert fedkd_16_bits.bytes_up < 0.27 * fedkd.bytes_up  # from float64
    first, *_, last = (entry["valid_loss"] for entry in fedkd.history)
    assert last < 0.7 * first and last < 1.1 * fedavg.history[-1]["valid_loss"]
    # The returned model is the truncated one that owners evaluated.
    errors = [(fedkd.model(torch.tensor(x)).detach().numpy() - y) ** 2 for x, y in data.values()]
    assert np.concatenate(errors).mean() == pytest.approx(last)


@pytest.mark.parametrize("method", ["fedkd+fedadam", "fedkd+round-robin"])
def test_fedkd_supports_classification_batch_norm_and_private_layers(method):
    data = {name: (x, (y[:, 0] > 0).astype(int)) for name, (x, y) in DATA.items()}
    net = nn.Sequential(deepcopy(NET[0]), nn.BatchNorm1d(16), nn.Linear(16, 2)).double()
    settings = {"loss": nn.CrossEntropyLoss(), "private": "2", "lr": 0.05, "rounds": 8}
    fit = skerry.train(data, net, method=method, **settings)
    x, y = data["12"]
    assert (fit.personal("12")(torch.tensor(x)).argmax(1).numpy() == y).mean() > 0.8
    assert fit.model[1].running_mean.abs().sum() > 0


def test_fedkd_requires_individual_replies_and_rejects_privacy():
    assert trainer.requires_individual_replies(TrainingSettings(method="fedkd"))
    with pytest.raises(skerry.SkerryError, match="does not cover method fedkd"):
        skerry.train(DATA, NET, method="fedkd", privacy="owner", epsilon=1, rounds=2)
    with pytest.raises(skerry.SkerryError, match="only method fedkd"):
        skerry.train(DATA, NET, energy=0.9)
