"""Training gives the same results, and warns once, if a private PyTorch API is gone or changed."""

import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from networks import zoo
from torch.testing import assert_close

import skerry
from skerry.training import torch_compat


def train_state_dict(name, dtype=torch.float64):
    data, module = zoo.make_owner_data(dtype=dtype), zoo.build_named_module(name, dtype)
    optimizer = "adam" if dtype == torch.float64 else "sgd"  # Adam amplifies float32 rounding
    options = {"rounds": 2, "batch_size": 8, "lr": 0.01, "weight_decay": 0.1}
    return skerry.train(data, module, optimizer=optimizer, **options).model.state_dict()


compute_expected_state = cache(train_state_dict)


@pytest.fixture
def get_warnings(monkeypatch, caplog):
    monkeypatch.setattr(torch_compat, "_logged_features", set())
    return lambda: [
        record.message for record in caplog.records if record.name == torch_compat.__name__
    ]


def raise_runtime_error(*args, **kwargs):
    raise RuntimeError("changed behaviour")


@pytest.mark.parametrize(
    ("path", "replacement", "feature"),
    [
        ("torch._foreach_copy_", None, "torch._foreach_copy_"),
        ("torch._fused_adamw_", None, "torch._fused_adamw_"),
        ("torch._fused_adamw_", lambda tensors: None, "torch._fused_adamw_"),
        ("torch._C._VariableFunctions", None, "the traced back end"),
        ("torch._ops.OpOverload.overloadpacket", None, "the traced back end"),
        (
            "torch._functorch.vmap._vmap_increment_nesting",
            raise_runtime_error,
            "the traced back end",
        ),
    ],
)
def test_broken_api_falls_back_and_warns_once(
    path, replacement, feature, monkeypatch, get_warnings
):
    expected = {name: compute_expected_state(name) for name in ("dropout", "batch norm")}
    assert not get_warnings()
    if replacement:
        monkeypatch.setattr(path, replacement)
    else:
        monkeypatch.delattr(path)
    for name, state in expected.items():
        assert_close(train_state_dict(name), state, rtol=0, atol=1e-7)
    (warning,) = get_warnings()
    assert feature in warning


def test_broken_recurrent_kernel_falls_back(monkeypatch, get_warnings):
    expected = train_state_dict("gru", torch.float32)
    assert not get_warnings()
    monkeypatch.setattr(torch.ops.skerry, "run_forward_pass", lambda: None)
    assert_close(train_state_dict("gru", torch.float32), expected, rtol=0, atol=1e-6)
    assert len(get_warnings()) == 1


IMPORT_FAILURE_SCRIPT = """
import pickle, sys, torch
sys.path.insert(0, sys.argv[1])
del torch.utils._python_dispatch.TorchDispatchMode
del torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.conv._ConvNd
from networks import zoo
import skerry
states = {}
for name in ("dropout", "batch norm"):
    data, module = zoo.make_owner_data((37, 33, 29)), zoo.build_named_module(name)
    states[name] = skerry.train(data, module, rounds=2, batch_size=8).model.state_dict()
assert "skerry.training.traced.backend" not in sys.modules
arrays = {name: {k: v.numpy() for k, v in state.items()} for name, state in states.items()}
sys.stdout.buffer.write(pickle.dumps(arrays))
"""


def test_api_missing_at_import_falls_back_and_warns_once():
    command = [sys.executable, "-c", IMPORT_FAILURE_SCRIPT, Path(__file__).parents[1]]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert process.stderr.count(b"Cannot use the traced back end") == 1
    for name, actual in pickle.loads(process.stdout).items():
        data, module = zoo.make_owner_data((37, 33, 29)), zoo.build_named_module(name)
        expected = skerry.train(data, module, rounds=2, batch_size=8).model.state_dict()
        assert_close(actual, {k: v.numpy() for k, v in expected.items()}, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", zoo.UNBATCHABLE_MODULES)
def test_untraceable_module_does_not_warn(name, get_warnings):
    train_state_dict(name)
    assert not get_warnings()


def test_error_in_the_module_is_raised_and_not_blamed_on_pytorch(get_warnings):
    module = zoo.CustomModule(lambda m, x: m.missing(x) if m.training else m.a(x)).double()
    with pytest.raises(AttributeError, match="missing"):
        skerry.train(zoo.make_owner_data(), module, rounds=1)
    assert not get_warnings()


def test_module_that_fails_only_under_tracing_does_not_warn(get_warnings):
    def fail_while_tracing(module, x):
        if not torch.backends.mkldnn.enabled:  # disabled only while recording
            failures.append(x)
            raise RuntimeError("unsupported")
        return module.a(x)

    failures = []
    skerry.train(zoo.make_owner_data(), zoo.CustomModule(fail_while_tracing).double(), rounds=1)
    assert failures
    assert not get_warnings()
