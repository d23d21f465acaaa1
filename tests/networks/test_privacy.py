from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import kstest, norm
from torch import nn

import skerry
from skerry.config import Job
from skerry.config.training import TrainingSettings
from skerry.federation import OwnerRuntime, noise
from skerry.training import accounting, privacy

WIDTH = 20_000


def build_settings(unit, **changes):
    defaults = {
        "privacy": unit,
        "epsilon": 2,
        "rounds": 1,
        "clip": 0.5,
        "optimizer": "sgd",
        "lr": 1,
    }
    return defaults | changes


def train_from_zero(data, **settings):
    net = nn.Linear(next(iter(data.values()))[0].shape[1], 1, bias=False)
    nn.init.zeros_(net.weight)
    fit = skerry.train(data, net, **settings)
    return fit.model.weight.detach().numpy()[0], fit


def make_zero_gradient_data(owner_count):
    """Return data whose gradients are zero, so that only noise changes the weights."""
    return {i: (np.zeros((4, WIDTH)), np.zeros(4)) for i in range(owner_count)}


@pytest.mark.parametrize(
    ("unit", "rate", "count"),
    [("owner", 1.0, 20), ("example", 0.02, 20 * accounting.DEFAULT_LOCAL_STEPS)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_epsilon_agrees_with_a_second_accountant(unit, rate, count):
    reference = pytest.importorskip("prv_accountant")
    spent = accounting.compute_privacy_spent(TrainingSettings(**build_settings(unit, rounds=20)))
    mechanism = reference.GaussianMechanism(spent["noise"])
    if rate < 1:
        mechanism = reference.PoissonSubsampledGaussianMechanism(rate, spent["noise"])
    accountant = reference.PRVAccountant(mechanism, 0.01, 1e-9, max_self_compositions=count)
    low, estimate, _ = accountant.compute_epsilon(1e-6, [count])
    assert low <= spent["epsilon"] <= min(2, 1.02 * estimate)


def test_epsilon_for_owners_agrees_with_the_exact_formula():
    spent = accounting.compute_privacy_spent(TrainingSettings(**build_settings("owner", rounds=20)))
    mu = 20**0.5 / spent["noise"]

    def compute_delta(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    assert compute_delta(spent["epsilon"]) <= 1e-6 <= compute_delta(0.98 * spent["epsilon"])


def test_owner_level_noise_suffices_without_any_one_owners_share():
    weights, fit = train_from_zero(make_zero_gradient_data(5), **build_settings("owner"))
    required_std = fit.privacy["noise"] * 0.5
    assert (5 * weights).var() * 4 / 5 == pytest.approx(required_std**2, rel=0.06)


def test_example_level_noise_is_added_in_full_per_owner_and_step():
    weights, fit = train_from_zero(
        make_zero_gradient_data(2), **build_settings("example", local_steps=3, batch_size=10)
    )
    step_std = fit.privacy["noise"] * 0.5 / 10
    assert (2 * weights).var() == pytest.approx(2 * 3 * step_std**2, rel=0.06)


def test_noise_is_gaussian_and_independent_of_seed():
    assert kstest(noise.sample_gaussian(50_000, 3), norm(0, 3).cdf).pvalue > 1e-6
    first, second = (
        train_from_zero(make_zero_gradient_data(3), **build_settings("owner"))[0] for _ in range(2)
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(privacy, "sample_gaussian", lambda count, _: np.zeros(count))
    monkeypatch.setattr(accounting, "_calibrate_noise", lambda *_: (0, np.inf))


@pytest.mark.parametrize(("value", "expected_norm"), [(1e6, 0.5), (np.nan, 0)])
def test_owner_update_is_clipped(noiseless, value, expected_norm):
    data = make_zero_gradient_data(3) | {0: (np.full((40, WIDTH), value), np.ones(40))}
    weights, _ = train_from_zero(data, **build_settings("owner", batch_size=40))
    assert np.linalg.norm(3 * weights) == pytest.approx(expected_norm, rel=1e-3)


def test_gradients_are_clipped_per_example(noiseless):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(150, 3)), rng.normal(size=150) / 4
    gradients = -2 * x * y[:, None]
    clipped = gradients / np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True) / 0.5)
    settings = build_settings("example", local_steps=1, sample_rate=1, batch_size=10)
    assert train_from_zero({"a": (x, y)}, **settings)[0] == pytest.approx(
        -clipped.sum(0) / 10, abs=1e-5
    )


def test_examples_are_sampled_at_sample_rate(noiseless):
    settings = build_settings("example", local_steps=1, sample_rate=0.2, batch_size=1)
    weights, _ = train_from_zero({"a": (np.eye(1000), np.ones(1000))}, **settings)
    assert 130 < np.count_nonzero(weights) < 270


@pytest.mark.parametrize("unit", ["owner", "example"])
def test_only_noised_updates_are_sent(unit, noiseless, monkeypatch):
    called_steps, execute_call = [], OwnerRuntime.execute_call

    def record_call(runtime, call):
        called_steps.append(call.step)
        return execute_call(runtime, call)

    monkeypatch.setattr(OwnerRuntime, "execute_call", record_call)
    _, fit = train_from_zero(
        make_zero_gradient_data(3),
        valid=make_zero_gradient_data(3),
        **build_settings(unit, rounds=2, local_steps=1),
    )
    assert called_steps == [privacy.compute_private_updates] * 2
    assert fit.bytes_up == 2 * 3 * 4 * WIDTH


def test_owner_enforces_approved_privacy_budget():
    job = Job(**build_settings("owner", rounds=2))
    owner = SimpleNamespace(name="north", data=SimpleNamespace(job=job), memory={})
    with pytest.raises(skerry.SkerryError, match="privacy budget"):
        privacy.consume_privacy_budget(owner, job.replace(epsilon=50))
    for _ in range(2):
        privacy.consume_privacy_budget(owner, job)
    with pytest.raises(skerry.SkerryError, match="privacy budget"):
        privacy.consume_privacy_budget(owner, job)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "scaffold"},
        {"method": "median"},
        {"bits": 16},
        {"sampling": "loss"},
        {"rounds": None},
        {"privacy": None},
    ],
)
def test_settings_incompatible_with_privacy_are_rejected(changes):
    with pytest.raises(skerry.SkerryError, match=r"[Pp]rivacy"):
        train_from_zero(make_zero_gradient_data(3), **build_settings("owner", **changes))


def test_privacy_rejects_batch_normalization():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    with pytest.raises(skerry.SkerryError, match="batch normalisation"):
        skerry.train({"a": (torch.ones(4, 2), torch.ones(4, 1))}, net, **build_settings("owner"))
