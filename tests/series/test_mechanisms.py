"""The defining mechanism of each series architecture."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from skerry.config import Job
from skerry.config.model_registry import MODELS
from skerry.datasets.example_schema import ExampleSchema, WindowSchema
from skerry.models import get_estimator_class
from skerry.models.series.attention import encode_calendar
from skerry.models.series.base import Past
from skerry.models.series.blocks import Patches, RevIN
from skerry.models.series.informer import SparseAttention
from skerry.models.series.reformer import LshAttention
from skerry.models.series.size_presets import SeriesNetworkSize

NAMES = [name for name, spec in MODELS.items() if ".series." in spec.class_path]


def build_perturbed_module(
    name, length=48, horizon=12, variables=3, targets=3, fills=False, **settings
):
    """Build model `name` with perturbed weights, as zeros would mask earlier layers."""
    torch.manual_seed(0)
    outputs = targets * (length if fills else horizon)
    shape = ExampleSchema(0, outputs, (), window=WindowSchema(length, variables, targets, fills))
    module = get_estimator_class(name)(Job.of(model=name, **settings), shape).build().eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def make_past(length=48, channels=3, rows=2):
    values = torch.randn(rows, length, channels)
    return Past(values, torch.ones_like(values), torch.zeros(rows, length, 5))


def find_affected_targets(net, past, channel):
    """Return, for each target, whether its forecast changes when `channel` does."""
    other = past.values.clone()
    other[..., channel] = torch.randn(other.shape[:2])
    return ((net(past._replace(values=other)) - net(past)).abs().amax((0, 1)) > 1e-5).tolist()


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 2), st.integers(0, 2), st.booleans())
def test_outputs_are_invariant_to_the_batch_and_the_input_level(
    name, length, horizon, targets, covariates, fills
):
    count = targets + covariates
    module = build_perturbed_module(name, length, horizon, count, targets, fills)
    x = torch.randn(4, length, 2 * count + 5)
    x[..., count:] = (x[..., count:] > 0).float()
    x[0, :, : 2 * count] = 0  # no observed values
    outputs = module(x)
    assert outputs.shape == (4, targets * (length if fills else horizon))
    gradients = torch.autograd.grad(outputs.sum(), list(module.parameters()))
    assert all(tensor.isfinite().all() for tensor in (outputs, *gradients))
    assert_close(torch.cat([module(row[None]) for row in x]), outputs, atol=1e-4, rtol=1e-4)
    x[..., :count] += 8
    assert_close(module(x), outputs, atol=1e-3, rtol=1e-3)


def test_dlinear_maps_trend_and_remainder_separately():
    net, past = build_perturbed_module("dlinear", 100, 100, 2, 2).net, make_past(100, 2)
    line, ripple = torch.arange(100.0), torch.sin(torch.arange(100) * 2 * torch.pi / 5)
    past.values[:] = (line + ripple)[:, None]
    for weights, expected in {(1, 0): line, (0, 1): ripple}.items():
        net.trend.weight.data, net.rest.weight.data = (w * torch.eye(100) for w in weights)
        net.trend.bias.data.zero_()
        assert_close(net(past)[0, 12:-12, 1], expected[12:-12], atol=1e-4, rtol=0)


def test_patchtst_is_channel_independent_and_scale_equivariant():
    net, past = build_perturbed_module("patchtst").net, make_past()
    assert find_affected_targets(net, past, 1) == [False, True, False]
    changed = past._replace(values=7 * past.values.flip(2))
    assert_close(net(changed), 7 * net(past).flip(2), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("length", "count", "oldest"), [(192, 24, 0), (100, 12, 4), (3, 1, 0)])
def test_patches_overlap_by_half_and_end_with_the_last_value_repeated(length, count, oldest):
    patches = Patches(length, 16)
    patches.project = torch.nn.Identity()
    patch_values = patches(torch.arange(float(length))[None, :, None])[0]
    assert len(patch_values) == patches.count == count
    assert patch_values[0, 0] == oldest
    assert patch_values[1:, :8].equal(patch_values[:-1, 8:])
    assert (patch_values[-1, 7:] == length - 1).all()


def test_normalisation_uses_observed_values_and_is_reversible():
    norm, values = RevIN(2), 5 + 3 * torch.randn(3, 40, 2)
    observed_mask = (torch.rand_like(values) < 0.6).float()
    normalized, moments = norm(values, observed_mask)
    assert_close(moments.mean[0, 0, 0], values[0, :, 0][observed_mask[0, :, 0] > 0].mean())
    assert_close(
        norm(values + 99 * (1 - observed_mask), observed_mask)[0] * observed_mask,
        normalized * observed_mask,
    )
    assert_close(norm.denormalize_values(normalized, moments), values)


def test_itransformer_attends_across_variables_whatever_their_order():
    net, past = build_perturbed_module("itransformer").net, make_past()
    assert find_affected_targets(net, past, 1) == [True, True, True]
    assert_close(net(past._replace(values=past.values.flip(2))), net(past).flip(2))


def test_lightts_reads_chunks_and_strided_samples_and_mixes_channels():
    net = build_perturbed_module("lightts", 72).net
    chunks, samples = net.sample_subsequences(torch.arange(72.0)[None, None])
    assert chunks[0, 0, 1].tolist() == list(range(24, 48))
    assert samples[0, 0, 1].tolist() == list(range(1, 72, 3))
    assert find_affected_targets(net, make_past(72), 1) == [True, True, True]


def test_the_transformer_decodes_in_order_and_every_lead_sees_the_whole_past():
    net, past = build_perturbed_module("transformer", 100).net, make_past(100)
    past.values.requires_grad_()
    before = net(past)
    assert torch.autograd.grad(before[:, 0].sum(), past.values)[0].abs().amax((0, 2)).min() > 0
    net.steps.places[105] += torch.randn(16)
    assert ((net(past) - before).abs().amax((0, 2)) > 1e-6).tolist() == [False] * 5 + [True] * 7


def test_calendar_encoding_advances_the_time_of_day_for_future_steps():
    minutes = torch.arange(100) * 30 + 200
    calendar = functional.pad(torch.stack([minutes % 60, minutes // 60 % 24], 1), (0, 3))[None]
    assert_close(
        encode_calendar(calendar[:, :41].float(), 59),
        encode_calendar(calendar.float()),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_informer_attends_only_with_the_least_uniform_queries(causal):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 1, 1, 100, 8)
    sharp = torch.arange(100) % 7 == 1
    queries[..., ~sharp, :] *= 0.01
    actual = SparseAttention(SeriesNetworkSize(8), causal).compute_attention(queries, keys, values)[
        0, 0
    ]
    full, uniform = (
        functional.scaled_dot_product_attention(tensor, keys, values, is_causal=causal)[0, 0]
        for tensor in (queries, 0 * queries)
    )
    assert_close(actual[sharp], full[sharp])
    assert_close(actual[~sharp], uniform[~sharp])


def test_the_informer_halves_its_tokens_between_layers():
    assert (
        build_perturbed_module("informer", layers=3).net.encoder(torch.randn(1, 48, 16)).shape[1]
        == 12
    )


def test_reformer_attention_is_sparse_and_finds_a_distant_duplicate_key():
    torch.manual_seed(0)
    keys = torch.randn(1, 1, 128, 16).repeat(1, 1, 2, 1)
    attention = LshAttention(SeriesNetworkSize(16), 256, bucket=8, hashes=4)
    weights = attention.compute_attention(30 * keys, keys, torch.eye(256)[None, None])[0, 0]
    assert_close(weights.sum(1), torch.ones(256))
    assert (weights > 0).sum(1).max() <= 4 * 2 * 8
    assert not weights.diagonal().any()
    assert (weights.argmax(1) == (torch.arange(256) + 128) % 256).float().mean() > 0.8


def test_pyraformer_node_attends_to_neighbours_parent_and_children():
    net = build_perturbed_module("pyraformer", 64, layers=1).net
    nodes = torch.randn(1, 64 + 16 + 4, 16, requires_grad=True)

    def find_attended_nodes(node):
        gradient = torch.autograd.grad(net.encoder(nodes)[0, node, 0], nodes)[0]
        return gradient[0].any(1).nonzero().ravel().tolist()

    assert find_attended_nodes(21) == [19, 20, 21, 22, 23, 64 + 5]
    assert find_attended_nodes(64 + 5) == [20, 21, 22, 23, 67, 68, 69, 70, 71, 80 + 1]
    assert find_attended_nodes(83) == [76, 77, 78, 79, 81, 82, 83]
