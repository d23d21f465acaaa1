"""The public behaviour of `skerry.train`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from networks import zoo
from torch import nn
from torch.testing import assert_close

import skerry

DATA = zoo.make_owner_data(dtype=torch.float32)
X, Y = DATA["owner 00"]


def build_module(name="relu"):
    return zoo.build_named_module(name, torch.float32)


def compute_mse(module, data=DATA):
    x, y = map(torch.cat, zip(*data.values(), strict=True))
    return nn.functional.mse_loss(module.eval()(x), y).item()


def test_train_does_not_modify_module_or_torch_state():
    module = build_module("batch norm").eval()
    before, rng_state, threads = deepcopy(module), torch.get_rng_state(), torch.get_num_threads()
    logged = []
    fit = skerry.train(DATA, module, lr=0.02, frozen="0", on_round=logged.append)
    assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(p.requires_grad for p in module.parameters()) and not fit.model.training
    assert torch.get_rng_state().equal(rng_state) and torch.get_num_threads() == threads
    assert logged == fit.history and [entry["round"] for entry in logged] == list(range(1, 11))
    assert compute_mse(fit.model) < 0.8 * compute_mse(module)


def test_float64_arrays_and_1d_targets_match_tensors():
    numpy_data = {
        name: (x.double().numpy(), y[:, 0].double().numpy()) for name, (x, y) in DATA.items()
    }
    assert_close(
        *(skerry.train(data, build_module()).model.state_dict() for data in (DATA, numpy_data))
    )


def test_missing_targets_are_ignored():
    with_missing = torch.cat([X, X + 5]), torch.cat([Y, Y * torch.nan])
    fits = [
        skerry.train({"a": pair}, build_module(), batch_size=99) for pair in ((X, Y), with_missing)
    ]
    assert_close(*(fit.model.state_dict() for fit in fits))


def test_result_is_independent_of_owner_order():
    reversed_data = dict(reversed(DATA.items()))
    fits = [skerry.train(data, build_module("dropout"), seed=3) for data in (DATA, reversed_data)]
    assert_close(*(fit.model.state_dict() for fit in fits), rtol=0, atol=0)


def test_early_stopping_keeps_the_best_round():
    valid = {"owner 00": (X, 0.3 * Y), "a stranger": (X[:5], 0.3 * Y[:5])}
    fit = skerry.train(DATA, build_module(), valid=valid, rounds=200, patience=3, lr=0.01)
    losses = [entry["valid_loss"] for entry in fit.history]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert compute_mse(fit.model, valid) == pytest.approx(min(losses), rel=1e-4)


def test_training_stops_at_tolerance():
    settings = {"optimizer": "sgd", "lr": 0.1, "shuffle": False, "rounds": 500, "tolerance": 1e-3}
    changes = [entry["moved"] for entry in skerry.train(DATA, nn.Linear(12, 1), **settings).history]
    assert changes[-1] < 1e-3 < min(changes[:-1])


def test_local_steps_continue_epoch_across_rounds():
    settings = {"optimizer": "sgd", "shuffle": False, "batch_size": 8}
    capped = skerry.train({"a": (X, Y)}, build_module(), local_steps=2, rounds=5, **settings)
    full_epochs = skerry.train({"a": (X, Y)}, build_module(), rounds=2, **settings)
    assert_close(capped.model.state_dict(), full_epochs.model.state_dict())


@pytest.mark.parametrize(
    ("patterns", "shared"),
    [
        ({"private": "4"}, {"0.weight", "0.bias", "2.weight", "2.bias", "2.running_mean"}),
        ({"private": "BatchNorm*"}, {"0.weight", "0.bias", "4.weight", "4.bias"}),
        ({"frozen": ["*", "!*.bias"]}, {"0.bias", "2.bias", "4.bias", "2.running_mean"}),
        ({"frozen": "0", "private": "2.*,4.bias"}, {"4.weight"}),
    ],
)
def test_only_shared_tensors_are_sent(patterns, shared):
    module = build_module("batch norm")
    before, fit = module.state_dict(), skerry.train(DATA, module, rounds=1, **patterns)
    changed = {name for name, v in fit.model.state_dict().items() if not v.equal(before[name])}
    assert changed - {"2.running_var", "2.num_batches_tracked"} == shared
    expected_bytes = sum(
        before[name].numel() * (8 if name.startswith(("2.r", "2.n")) else 4) for name in changed
    )
    assert expected_bytes < fit.bytes_up / len(DATA) <= expected_bytes + 32


def test_private_heads_fit_owners_that_disagree():
    data = {"a": (X, Y), "b": (X, -Y)}
    fit = skerry.train(data, zoo.build_mlp(nn.Tanh()), private="2", rounds=40, lr=0.02)
    for name, pair in data.items():
        assert compute_mse(fit.personal(name), {name: pair}) < 0.2 * compute_mse(
            fit.model, {name: pair}
        )


def test_mixed_precision_is_close_to_full():
    full, mixed = (
        skerry.train(DATA, build_module(), mixed_precision=enabled).model
        for enabled in (False, True)
    )
    assert compute_mse(mixed) != compute_mse(full) and compute_mse(mixed) == pytest.approx(
        compute_mse(full), rel=0.02
    )


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ({}, {}, "Give the owners' data"),
        ({"a": (X, Y[1:])}, {}, "data of a must be"),
        ({"a": (X[:0], Y[:0])}, {}, "No owner has any rows"),
        ({"a": (X, Y), "b": (X[:, 1:], Y)}, {}, "rows of b have"),
        ({"a": (X[:, 1:], Y)}, {}, "model cannot take"),
        ({"a": (X, X)}, {}, "the model gives shape"),
        ({"a": (X, Y.long())}, {}, "whole numbers"),
        ({"a": (X, Y), "b": (X * torch.nan, Y)}, {}, "from b are not finite"),
        (DATA, {"loss": nn.MSELoss(reduction="none")}, "one number"),
        (DATA, {"private": "haed"}, "'haed' in private fits nothing"),
        (DATA, {"frozen": "*"}, "no parameters left"),
        (DATA, {"device": "abacus"}, "no device 'abacus'"),
        (DATA, {"batchsize": 3}, "Did you mean 'batch_size'"),
    ],
)
def test_invalid_arguments_raise_clear_errors(data, changes, message):
    with pytest.raises(skerry.SkerryError, match=message):
        skerry.train(data, build_module(), **changes)
