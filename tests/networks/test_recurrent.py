"""The fused LSTM and GRU kernels, against PyTorch's own layers."""

import pytest
import torch
from networks import zoo
from torch import nn
from torch.testing import assert_close

import skerry
from skerry.training.traced import recurrent

LAYER_OPTIONS = [{}, {"bias": False, "batch_first": True}, {"num_layers": 2, "bidirectional": True}]


@pytest.fixture
def fused_owner_counts(monkeypatch):
    owner_counts, split_arrays = [], recurrent._split_across_threads

    def record_owner_count(arrays):
        owner_counts.append(len(arrays[0]))
        return split_arrays(arrays)

    monkeypatch.setattr(recurrent, "_split_across_threads", record_owner_count)
    return owner_counts


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize("options", LAYER_OPTIONS)
@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU])
def test_outputs_and_gradients_match_pytorch(layer_type, options, scale, fused_owner_counts):
    torch.manual_seed(0)
    layer, x = layer_type(3, 5, **options), (scale * torch.randn(4, 4, 3)).requires_grad_()
    initial_state = torch.randn(
        2, layer.num_layers * (1 + layer.bidirectional), 4, 5, requires_grad=True
    )

    def compute_outputs_and_gradients():
        output, final_state = layer(
            x, tuple(initial_state) if layer_type is nn.LSTM else initial_state[0]
        )
        total = output.sin().sum() + sum(state.cos().sum() for state in final_state)
        return (
            output,
            final_state,
            torch.autograd.grad(total, [x, initial_state, *layer.parameters()]),
        )

    expected = compute_outputs_and_gradients()
    with recurrent.FusedRecurrentMode():
        assert_close(
            compute_outputs_and_gradients(), expected, rtol=1e-4, atol=1e-5 * max(1, scale)
        )
    assert fused_owner_counts


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("threads", [1, 3])
def test_batched_training_matches_double_precision(name, threads, fused_owner_counts):
    def train_state_dict(dtype):
        data = {
            k: [torch.as_tensor(v, dtype=dtype) for v in xy]
            for k, xy in zoo.make_owner_data().items()
        }
        options = {"rounds": 2, "batch_size": 8, "optimizer": "sgd", "shuffle": False}
        return (
            skerry.train(data, zoo.build_named_module(name, dtype), **options)
            .model.float()
            .state_dict()
        )

    thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_close(train_state_dict(torch.float32), train_state_dict(torch.float64))
    finally:
        torch.set_num_threads(thread_count)
    assert fused_owner_counts.count(4) > 8  # more calls than tracing and verification make
