"""The traced back end, the autograd back end and a reference loop give the same results."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import zoo
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import skerry
from skerry.training import data_loader, engine, torch_threads
from skerry.training.backend import AutogradBackend
from skerry.training.traced.backend import TracedBackend

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.AdamW}


@pytest.fixture
def group_sizes(monkeypatch):
    """The owner count of each traced evaluator that training has used."""
    sizes, get_evaluator = set(), TracedBackend.get_batched_evaluator

    def record_group_size(self, *args):
        evaluator = get_evaluator(self, *args)
        sizes.update([evaluator.parameters.owner_count] if evaluator else [])
        return evaluator

    monkeypatch.setattr(TracedBackend, "get_batched_evaluator", record_group_size)
    return sizes


@pytest.fixture
def select_autograd(monkeypatch):
    """A function that makes every later fit use the autograd back end."""
    return lambda: monkeypatch.setattr(engine, "create_backend", AutogradBackend)


def train_reference(data, net, optimizer, loss=functional.mse_loss, epochs=2, batch=8, decay=0.0):
    """Return the state after two rounds of FedAvg with `torch.optim`."""
    state, total = deepcopy(net.state_dict()), sum(len(x) for x, _ in data.values())
    for _ in range(2):
        mean = dict.fromkeys(state, 0)
        for x, y in (pair for pair in data.values() if len(pair[0])):
            local = deepcopy(net)
            local.load_state_dict(state)
            local_optimizer = OPTIMIZERS[optimizer](local.parameters(), 0.01, weight_decay=decay)
            for indices in [*torch.arange(len(x)).split(batch)] * epochs:
                local_optimizer.zero_grad()
                loss(local(x[indices]), y[indices]).backward()
                local_optimizer.step()
            for name, value in local.state_dict().items():
                mean[name] += value.double() * len(x) / total
        state = {
            k: v if state[k].is_floating_point() else v.round().long() for k, v in mean.items()
        }
    return state


def train_state_dict(data, net, **overrides):
    defaults = {"rounds": 2, "local_epochs": 2, "batch_size": 8, "lr": 0.01, "shuffle": False}
    return skerry.train(data, net, **defaults | overrides).model.state_dict()


def assert_states_close(actual, expected):
    for name, value in actual.items():
        # Skerry rounds an integer buffer once at the end, and the reference in each round.
        assert_close(value, expected[name], rtol=0, atol=1e-7 if value.is_floating_point() else 1)


@pytest.mark.parametrize("name", zoo.BATCHABLE_MODULES | zoo.UNBATCHABLE_MODULES)
def test_any_module_matches_the_reference_loop(name, group_sizes):
    data, net = zoo.make_owner_data(), zoo.build_named_module(name)
    assert_states_close(
        train_state_dict(data, net, optimizer="sgd"), train_reference(data, net, "sgd")
    )
    assert (4 in group_sizes) == (name in zoo.BATCHABLE_MODULES)


@pytest.mark.parametrize("name", ["relu", "batch norm", "tied"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimisers_match_torch_optim(name, optimizer):
    data, net = zoo.make_owner_data((27, 27, 27)), zoo.build_named_module(name)
    actual = train_state_dict(data, net, optimizer=optimizer, weight_decay=0.1)
    assert_states_close(actual, train_reference(data, net, optimizer, decay=0.1))


@pytest.mark.parametrize(
    "loss",
    [
        nn.L1Loss(),
        nn.HuberLoss(delta=0.3),
        nn.MSELoss(reduction="sum"),
        functional.binary_cross_entropy_with_logits,
        lambda output, y: (output - y).square().mean().sqrt(),
    ],
)
def test_any_loss_matches_the_reference_loop(loss, group_sizes):
    data, net = zoo.make_owner_data(), zoo.build_named_module("relu")
    assert_states_close(
        train_state_dict(data, net, loss=loss), train_reference(data, net, "adam", loss)
    )
    assert 4 in group_sizes


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 3.0, 0.5]).double()])
def test_class_weights_and_ignored_targets_match_the_reference_loop(weight, group_sizes):
    data = {k: (x, x[:, :3].argmax(1)) for k, (x, _) in zoo.make_owner_data().items()}
    data["owner 00"][1][::5] = -100
    net, loss = nn.Linear(zoo.INPUT_WIDTH, 3).double(), nn.CrossEntropyLoss(weight)
    assert_states_close(
        train_state_dict(data, net, loss=loss), train_reference(data, net, "adam", loss)
    )
    assert 4 in group_sizes


@settings(max_examples=10)
@given(st.lists(st.integers(0, 40), max_size=7), st.integers(1, 50), st.integers(1, 3))
def test_owners_of_any_size_match_the_reference_loop(sizes, batch, epochs):
    data, net = zoo.make_owner_data([9, *sizes]), zoo.build_named_module("relu")
    actual = train_state_dict(data, net, batch_size=batch, local_epochs=epochs)
    assert_states_close(actual, train_reference(data, net, "adam", epochs=epochs, batch=batch))


@pytest.mark.parametrize("name", zoo.STOCHASTIC_MODULES)
def test_shuffling_and_dropout_do_not_depend_on_the_backend(name, group_sizes, select_autograd):
    data, net = zoo.make_owner_data(), zoo.build_named_module(name)
    traced = train_state_dict(data, net, shuffle=True, optimizer="sgd")
    assert 4 in group_sizes
    select_autograd()
    assert_states_close(traced, train_state_dict(data, net, shuffle=True, optimizer="sgd"))
    with pytest.raises(AssertionError):
        assert_states_close(
            traced, train_state_dict(data, net, shuffle=True, optimizer="sgd", seed=1)
        )


@pytest.mark.parametrize("method", ["fedprox", "scaffold", "fedsvrg", "pfedme", "ditto+median"])
def test_methods_do_not_depend_on_the_backend(method, select_autograd):
    data = zoo.make_owner_data()
    net = zoo.build_mlp(nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2)).double()
    options = {"method": method, "shuffle": True, "private": "4.*"}
    traced = train_state_dict(data, net, **options)
    select_autograd()
    assert_states_close(traced, train_state_dict(data, net, **options))


def test_block_size_does_not_change_the_result(monkeypatch):
    data, net = zoo.make_owner_data(), zoo.build_named_module("relu")
    expected = train_state_dict(data, net, shuffle=True)
    monkeypatch.setattr(data_loader, "MAX_BLOCK_BYTES", 10_000)
    assert_states_close(expected, train_state_dict(data, net, shuffle=True))


def test_thread_tuning_gives_bit_identical_results(monkeypatch):
    data = zoo.make_owner_data([130] * 7, dtype=torch.float32)
    net = nn.Sequential(nn.Linear(zoo.INPUT_WIDTH, 501), nn.Tanh(), nn.Linear(501, 1))
    results = []
    for max_lost_seconds in (-1, 1e9):
        monkeypatch.setattr(torch_threads.ThreadCountTuner, "MAX_LOST_SECONDS", max_lost_seconds)
        results.append(train_state_dict(data, net, method="fedprox", batch_size=16, rounds=1))
    assert_close(*results, rtol=0, atol=0)


def test_a_last_batch_of_one_row_does_not_break_batch_norm():
    state = train_state_dict(zoo.make_owner_data((17, 17, 1)), zoo.build_named_module("batch norm"))
    assert state["2.num_batches_tracked"] == 8
