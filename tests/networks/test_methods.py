"""Each method against a NumPy reference, on least squares."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import skerry
from skerry.federation import create_rng

LR, BATCH_SIZE, ROUNDS, PULL = 0.05, 4, 3, 0.7


def make_problem(sizes=(10, 9, 7, 12, 6, 8, 11), spread=1.0):
    """Return synthetic owners whose inputs and true weights differ."""
    rng, data = np.random.default_rng(0), {}
    for i, size in enumerate(sizes):
        x = rng.normal(size=(size, 3)) * (1 + spread * rng.uniform(-0.6, 0.6, 3))
        true_weights = 1 + spread * rng.normal(size=(3, 1))
        data[f"{i:02}"] = x, x @ true_weights + 0.3 * rng.normal(size=(size, 1))
    return data


DATA = make_problem()
SHARES = {name: len(x) / sum(len(x) for x, _ in DATA.values()) for name, (x, _) in DATA.items()}


def train_linear_model(method, data=DATA, **changes):
    net = nn.Linear(3, 1, bias=False).double()
    nn.init.zeros_(net.weight)
    defaults = {
        "rounds": ROUNDS,
        "batch_size": BATCH_SIZE,
        "lr": LR,
        "optimizer": "sgd",
        "shuffle": False,
    }
    return skerry.train(data, net, method=method, **defaults | changes)


def get_weights(module):
    return module.weight.detach().numpy()[0]


def compute_gradient(w, x, y):
    return 2 * x.T @ (x @ w - y[:, 0]) / len(x)


def list_batches(name):
    x, y = DATA[name]
    return [(x[i : i + BATCH_SIZE], y[i : i + BATCH_SIZE]) for i in range(0, len(x), BATCH_SIZE)]


def train_locally(name, y, correction=lambda y, batch: 0, lr=LR):
    for batch in list_batches(name):
        y = y - lr * (compute_gradient(y, *batch) + correction(y, batch))
    return y


def compute_weighted_mean(get_value, owners=DATA):
    return sum(SHARES[name] * get_value(name) for name in owners) / sum(
        SHARES[name] for name in owners
    )


def sample_owners(round_index, count):
    indices = create_rng(0, "owners", "train", round_index).choice(len(DATA), count, replace=False)
    return [list(DATA)[i] for i in indices]


def run_fedavg_round(x):
    return compute_weighted_mean(lambda name: train_locally(name, x))


def run_fedprox_round(x):
    return compute_weighted_mean(lambda name: train_locally(name, x, lambda y, _: PULL * (y - x)))


def run_fedsvrg_round(x):
    full_gradient = compute_weighted_mean(lambda name: compute_gradient(x, *DATA[name]))
    return compute_weighted_mean(
        lambda name: train_locally(
            name, x, lambda _, batch: full_gradient - compute_gradient(x, *batch)
        )
    )


def run_trimmed_mean_round(x):
    return np.sort([train_locally(name, x) for name in DATA], 0)[2:-2].mean(0)


def run_median_round(x):
    return np.median([train_locally(name, x) for name in DATA], 0)


def run_krum_round(x):
    ys = [train_locally(name, x) for name in DATA]
    return min(ys, key=lambda y: sum(sorted(((y - z) ** 2).sum() for z in ys)[1 : 1 + 7 - 2 - 2]))


REFERENCE_ROUNDS = {
    "fedavg": run_fedavg_round,
    "fedprox": run_fedprox_round,
    "fedsvrg": run_fedsvrg_round,
    "trimmed-mean": run_trimmed_mean_round,
    "median": run_median_round,
    "krum": run_krum_round,
}


@pytest.mark.parametrize("method", REFERENCE_ROUNDS)
def test_stateless_methods_match_reference(method):
    x = np.zeros(3)
    for _ in range(ROUNDS):
        x = REFERENCE_ROUNDS[method](x)
    assert_allclose(get_weights(train_linear_model(method, pull=PULL, bad_owners=2).model), x)


@pytest.mark.parametrize("count", [7, 3])
def test_scaffold_matches_reference(count):
    x, c, controls = np.zeros(3), np.zeros(3), dict.fromkeys(DATA, 0)
    for round_index in range(ROUNDS):
        ys = {
            n: train_locally(n, x, lambda *_, d=c - controls[n]: d)
            for n in sample_owners(round_index, count)
        }
        controls |= {
            n: controls[n] - c + (x - y) / (len(list_batches(n)) * LR) for n, y in ys.items()
        }
        x, c = compute_weighted_mean(ys.get, ys), compute_weighted_mean(controls.get)
    assert_allclose(get_weights(train_linear_model("scaffold", participation=count / 7).model), x)


def test_scaffold_with_adam_uses_mean_uncorrected_gradients():
    x, c, controls = np.zeros(3), np.zeros(3), dict.fromkeys(DATA, 0)
    for _ in range(ROUNDS):
        ys = {}
        for name in DATA:
            y, m, v, gradients = x, 0, 0, []
            for t, batch in enumerate(list_batches(name), 1):
                gradients.append(compute_gradient(y, *batch))
                d = gradients[-1] - controls[name] + c
                m, v = 0.9 * m + 0.1 * d, 0.999 * v + 0.001 * d * d
                y = y - LR * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            ys[name], controls[name] = y, np.mean(gradients, 0)
        x, c = compute_weighted_mean(ys.get), compute_weighted_mean(controls.get)
    assert_allclose(get_weights(train_linear_model("scaffold", optimizer="adam").model), x)


@pytest.mark.parametrize(
    ("method", "run_round", "beta", "update_moment"),
    [
        ("fedadam", run_fedavg_round, 0.9, lambda v, d: 0.99 * v + 0.01 * d**2),
        ("fedyogi", run_fedavg_round, 0.9, lambda v, d: v - 0.01 * d**2 * np.sign(v - d**2)),
        ("fedadagrad", run_fedavg_round, 0, lambda v, d: v + d**2),
        ("fedprox+fedadam", run_fedprox_round, 0.9, lambda v, d: 0.99 * v + 0.01 * d**2),
        ("fedadagrad+median", run_median_round, 0, lambda v, d: v + d**2),
    ],
)
def test_server_optimizers_match_reference(method, run_round, beta, update_moment):
    x, m, v = np.zeros(3), 0, 0
    for _ in range(ROUNDS):
        d = run_round(x) - x
        m, v = beta * m + (1 - beta) * d, update_moment(v, d)
        x = x + 0.1 * m / (np.sqrt(v) + 1e-3)
    assert_allclose(get_weights(train_linear_model(method, server_lr=0.1, pull=PULL).model), x)


def test_ditto_matches_reference():
    x, v = np.zeros(3), np.zeros(3)
    for _ in range(ROUNDS):
        v, x = train_locally("03", v, lambda v, _, x=x: PULL * (v - x)), run_fedavg_round(x)
    result = train_linear_model("ditto", pull=PULL)
    assert_allclose(get_weights(result.model), x)
    assert_allclose(get_weights(result.personal("03")), v)


def test_pfedme_matches_reference():
    x, thetas = np.zeros(3), {}
    for _ in range(ROUNDS):
        ys = {}
        for name in DATA:
            y = theta = x
            for batch in list_batches(name):
                for _ in range(5):
                    theta = theta - LR * (compute_gradient(theta, *batch) + PULL * (theta - y))
                y = y - LR * PULL * (y - theta)
            ys[name], thetas[name] = y, theta
        x = 0.5 * x + 0.5 * compute_weighted_mean(ys.get)
    result = train_linear_model("pfedme", pull=PULL, server_lr=0.5)
    assert_allclose(get_weights(result.model), x)
    assert_allclose(get_weights(result.personal("03")), thetas["03"])


def test_pfedme_learns_at_adams_small_rates():
    settings = {"optimizer": "adam", "lr": 0.002}
    norms = [
        np.linalg.norm(get_weights(train_linear_model(m, **settings).model))
        for m in ("pfedme", "fedavg")
    ]
    assert norms[0] > norms[1]


def test_round_robin_matches_reference():
    x = np.zeros(3)
    for round_index in range(ROUNDS):
        for index in create_rng(0, "turns", round_index).permutation(len(DATA)):
            x = train_locally(list(DATA)[index], x)
    assert_allclose(get_weights(train_linear_model("round-robin").model), x)


def test_finetuning_matches_reference():
    result = train_linear_model("fedavg", finetune=2)
    y = train_locally("01", train_locally("01", get_weights(result.model), lr=LR / 4), lr=LR / 4)
    assert_allclose(get_weights(result.personal("01")), y)


def test_loss_sampling_selects_highest_loss_half_of_candidates():
    x = np.zeros(3)
    for round_index in range(ROUNDS):
        loss = {
            n: np.mean((DATA[n][0] @ x - DATA[n][1][:, 0]) ** 2)
            for n in sample_owners(round_index, 6)
        }
        x = compute_weighted_mean(
            lambda name, x=x: train_locally(name, x), sorted(loss, key=loss.get)[3:]
        )
    assert_allclose(
        get_weights(train_linear_model("fedavg", participation=0.01, sampling="loss").model), x
    )


def test_schedule_and_averaging_match_reference():
    x, average = np.zeros(3), 0
    for lr, rate in zip(LR * np.array([0.5, 1, 0.75, 0.25]), [1, 0.5, 0.4, 0.4], strict=True):
        x = compute_weighted_mean(lambda name, x=x, lr=lr: train_locally(name, x, lr=lr))
        average += rate * (x - average)
    result = train_linear_model("fedavg", rounds=4, warmup=1, schedule="cosine", averaging=0.6)
    assert_allclose(get_weights(result.model), average)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"lr": 0.01}, 1e-4),
        ({"lr": 0.01, "participation": 0.5, "rounds": 80}, 0.01),
        ({"lr": 0.01, "optimizer": "adam", "schedule": "cosine"}, 0.02),
    ],
)
def test_scaffold_reaches_the_pooled_optimum_where_fedavg_does_not(changes, tolerance):
    data = make_problem((500, 5, 300, 200, 400, 50))
    optimum = np.linalg.lstsq(*map(np.concatenate, zip(*data.values(), strict=True)))[0][:, 0]
    settings = {"rounds": 50, "batch_size": 512, "local_epochs": 30} | changes
    gaps = {
        method: np.abs(
            get_weights(train_linear_model(method, data, **settings).model) - optimum
        ).max()
        for method in ("scaffold", "fedavg")
    }
    assert gaps["scaffold"] < tolerance < 0.05 < gaps["fedavg"]


def test_robust_methods_withstand_two_bad_owners_of_twelve():
    data = make_problem([200] * 13, spread=0)
    x, y = data.pop("12")
    corrupted = {name: (data[name][0], 20 - 10 * data[name][1]) for name in ("00", "07")}

    def compute_test_rmse(method, data):
        result = train_linear_model(method, data, rounds=10, batch_size=20, lr=0.02)
        return np.sqrt(np.mean((x @ get_weights(result.model) - y[:, 0]) ** 2))

    clean_rmse = compute_test_rmse("fedavg", data)
    assert compute_test_rmse("fedavg", data | corrupted) > 2 * clean_rmse
    for method in ("trimmed-mean", "median", "krum"):
        assert compute_test_rmse(method, data | corrupted) < 1.05 * clean_rmse
    assert compute_test_rmse("median", data | {"00": (x * np.nan, y)}) < 1.05 * clean_rmse


@pytest.mark.parametrize("method", ["fedavg", "scaffold", "median", "round-robin"])
def test_16_bits_halve_the_traffic_and_barely_change_the_result(method):
    data = {name: (np.tile(x, 300) / 30, y) for name, (x, y) in DATA.items()}
    net = nn.Linear(900, 1)
    settings = {"method": method, "optimizer": "sgd", "rounds": 3}
    full_result, half_result = (skerry.train(data, net, bits=bits, **settings) for bits in (32, 16))
    assert (
        half_result.bytes_up < 0.52 * full_result.bytes_up
        and half_result.bytes_down < 0.52 * full_result.bytes_down
    )
    weight_change = torch.dist(full_result.model.weight, net.weight)
    assert 0 < torch.dist(half_result.model.weight, full_result.model.weight) < 0.01 * weight_change


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("krum", {"bad_owners": 3}, "at least 9 owners"),
        ("krum", {"participation": 0.5}, "at least 5 owners"),
        ("median", {"bad_owners": 4}, "at least 9 owners"),
        ("fedavgg", {}, "Did you mean 'fedavg'"),
        ("fedprox+scaffold", {}, "do the same job"),
        ("scaffold+median", {}, "do not fit"),
    ],
)
def test_invalid_method_settings_are_rejected(method, changes, message):
    with pytest.raises(skerry.SkerryError, match=message):
        train_linear_model(method, **changes)


@pytest.mark.parametrize("participation", [1, 0.4])
def test_private_weights_are_restored_to_best_round(participation):
    # Validation targets are half the training targets, so an intermediate round is best.
    valid = {name: (x, y / 2) for name, (x, y) in DATA.items()}
    net = nn.Linear(3, 1).double()
    nn.init.zeros_(net.weight)
    settings = {"private": "weight", "optimizer": "sgd", "lr": 0.04, "participation": participation}
    long = skerry.train(DATA, net, valid=valid, rounds=30, **settings)
    best = min(long.history, key=lambda entry: entry["valid_loss"])["round"]
    assert 1 < best < 20
    short = skerry.train(DATA, net, rounds=best, **settings)
    for name in DATA:
        assert_allclose(get_weights(long.personal(name)), get_weights(short.personal(name)))
