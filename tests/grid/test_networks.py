"""The defining mechanisms of each grid network, against reference forms of the papers' formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag

from skerry.models.grids import fourcastnet, pangu
from skerry.models.grids.layers import GridNetworkSize
from skerry.models.grids.space import GridDomain, GridRegion

SMALL = GridNetworkSize(patch=2, width=8, layers=4)
MIXED = (("t", 850.0), ("msl", None), ("z", 500.0), ("t", 500.0), ("z", 250.0))
for_each_network = pytest.mark.parametrize(
    "build", [fourcastnet.FourierNet, pangu.EarthTransformer]
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_domain(height, width, wraps=True, channels=MIXED, history=2, extras=3):
    latitudes, longitudes = np.linspace(-90, 90, height), np.arange(width) * 360 / width
    return GridDomain(tuple(latitudes), tuple(longitudes), wraps, channels, history, extras)


def perturb_weights(module):
    """Add noise to the weights of `module`, so that none is zero, and return it."""
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def sample_region(rng, domain):
    height, width = (int(rng.integers(1, n + 1)) for n in (domain.height, domain.width))
    width = domain.width if rng.random() < 0.3 else width
    top = int(rng.integers(domain.height - height + 1))
    left = int(rng.integers(domain.width if domain.wraps else domain.width - width + 1))
    return top, left, height, width


@for_each_network
@pytest.mark.parametrize("seed", range(12))
def test_any_region_trains_only_the_spatial_weights_that_it_covers(build, seed):
    rng = np.random.default_rng(seed)
    channels = [MIXED, MIXED[1:2], MIXED[2:], MIXED[:1]][seed % 4]
    height, width, patch, layers = map(int, rng.integers(1, [30, 40, 5, 6]))
    domain = make_domain(height, width, seed % 3 > 0, channels, 1 + seed % 3, seed % 2)
    module = build(
        domain, GridNetworkSize(patch, int(rng.integers(4, 70)), layers, local=seed % 5 > 0)
    )
    top, left, height, width = region = sample_region(rng, domain)
    x = torch.randn(2, domain.input_channel_count, height, width)
    assert torch.equal(module(x, top, left), torch.zeros(2, len(channels), height, width))

    change = perturb_weights(module)(x, top, left)
    torch.testing.assert_close(module(x[1:], top, left), change[1:], atol=1e-3, rtol=1e-3)
    change.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    masks = module.get_coverage_masks(*region)
    assert set(masks) == {name for name, _ in module.named_parameters() if "table" in name}
    for name, mask in masks.items():
        assert not module.get_parameter(name).grad[~mask].any()


@for_each_network
def test_coverage_masks_are_tight_and_disjoint_for_distant_bands(build):
    domain = make_domain(48, 24)
    module = perturb_weights(build(domain, SMALL))
    module(torch.randn(1, domain.input_channel_count, 17, 24), 31, 0).square().mean().backward()
    north, south = module.get_coverage_masks(31, 0, 17, 24), module.get_coverage_masks(0, 0, 17, 24)
    for name, mask in north.items():
        trained = module.get_parameter(name).grad != 0
        assert trained.sum() > mask.sum() / 4
        assert not (mask & south[name]).any()


@for_each_network
def test_global_forecast_is_equivariant_to_longitude_shifts(build):
    domain = make_domain(9, 72)
    module = perturb_weights(build(domain, SMALL))
    for name, parameter in module.named_parameters():
        if "positions" in name or "filter" in name:  # both depend on longitude
            parameter.data.zero_()
    x = torch.randn(1, domain.input_channel_count, 9, 72)
    shifted = module(x).roll(24, 3)
    torch.testing.assert_close(module(x.roll(24, 3)), shifted, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(module(x.roll(-5, 3), 0, 5), module(x).roll(-5, 3))


@pytest.mark.parametrize("width", [192, 197])
@pytest.mark.parametrize("wraps", [True, False])
def test_windows_reach_across_the_seam_only_on_a_globe_and_never_over_a_pole(width, wraps):
    domain = make_domain(60, width, wraps, MIXED[1:2])
    module = perturb_weights(pangu.EarthTransformer(domain, replace(SMALL, local=False)))
    x = torch.randn(1, domain.input_channel_count, 60, width, requires_grad=True)
    module(x)[0, 0, 0, 0].backward()
    assert bool(x.grad[..., -1].any()) == wraps
    assert not x.grad[..., -1, :].any()


def test_region_interior_matches_the_forecast_of_the_whole_domain():
    domain = make_domain(70, 150, channels=MIXED[:2])
    module = perturb_weights(pangu.EarthTransformer(domain, replace(SMALL, layers=3)))
    x = torch.randn(1, domain.input_channel_count, 70, 150)
    cropped = module(x[..., 7:64, 13:140], 7, 13)[..., 22:-22, 50:-50]
    torch.testing.assert_close(cropped, module(x)[..., 29:42, 63:90], atol=1e-4, rtol=1e-4)


def test_the_fourier_filter_is_one_shrunk_complex_network_for_all_frequencies():
    module = perturb_weights(fourcastnet.FourierFilter(16))
    x = torch.randn(2, 5, 9, 16)

    def apply_complex_layer(z, weights):
        matrices = torch.view_as_complex(weights.weight.detach()).numpy()
        assert matrices.shape == (8, 2, 2)
        bias = torch.view_as_complex(weights.bias.detach().view(16, 2)).numpy()
        return z @ block_diag(*matrices) + bias

    def apply_componentwise(function, z):
        return function(z.real) + 1j * function(z.imag)

    z = apply_complex_layer(np.fft.rfft2(x.numpy(), axes=(1, 2), norm="ortho"), module.first)
    z = apply_complex_layer(apply_componentwise(lambda v: np.maximum(v, 0), z), module.second)
    z = apply_componentwise(lambda v: np.sign(v) * np.maximum(np.abs(v) - 0.01, 0), z)
    expected = np.fft.irfft2(z, (5, 9), axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(module(x).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("region", [GridRegion(0, 0, 7, 8, True), GridRegion(2, 1, 4, 6, False)])
def test_attention_stays_in_its_window_with_a_bias_that_is_relative_only_in_longitude(
    region, shifted
):
    window = np.array([2, 3, 4])
    module = perturb_weights(pangu.EarthAttention(1, 4, (3, 7, 8), (2, 3, 4), shifted))
    x = torch.randn(3, region.height, region.width, 4)
    positions = np.indices(x.shape[:3]).reshape(3, -1).T
    positions += np.array([0, region.top, region.left]) + window // 2 * shifted
    if region.is_periodic:
        positions[:, 2] %= 8
    window_indices, offsets = np.divmod(positions, window)
    bias = torch.full((2, len(positions), len(positions)), -torch.inf)
    for i, j in itertools.product(range(len(positions)), repeat=2):
        if (window_indices[i] == window_indices[j]).all():
            entry = *offsets[i, :2], *offsets[j, :2], offsets[j, 2] - offsets[i, 2] + 3
            bias[:, i, j] = module.table.data[window_indices[i, 0], window_indices[i, 1]][:, *entry]
    query, key, value = module.qkv(x).view(-1, 3, 2, 2).permute(1, 2, 0, 3)
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias)
    expected = module.out(attended.transpose(0, 1).reshape(x.shape))
    torch.testing.assert_close(module(x, region), expected)


def test_levels_are_paired_from_the_ground_up_and_each_returns_to_its_channel():
    domain = make_domain(4, 4)
    slabs = perturb_weights(pangu.Slabs(domain, SMALL))
    cells = torch.randn(1, 4, 4, domain.input_channel_count, requires_grad=True)
    change = slabs.recover_cells(
        slabs.embed_cells(cells, domain.full_region).repeat(1, 1, 1, 2), domain.full_region
    )
    for channel, expected in enumerate([{0, 2, 3}, {1}, {0, 2, 3}, {0, 2, 3}, {4}]):
        (gradient,) = torch.autograd.grad(change[..., channel].sum(), cells, retain_graph=True)
        frames = gradient[..., : -domain.extras].reshape(-1, domain.output_channel_count)
        assert set(np.flatnonzero(frames.any(0))) == expected


@for_each_network
def test_mixed_precision_trains(build):
    domain = make_domain(9, 12)
    module = perturb_weights(build(domain, SMALL))
    x = torch.randn(1, domain.input_channel_count, 9, 12)
    with torch.autocast("cpu", torch.bfloat16):
        low_precision = module(x).float()
    assert (low_precision - module(x)).std() < 0.1 * low_precision.std()
    low_precision.sum().backward()


def test_the_published_sizes_have_the_papers_parameters():
    surface = tuple((name, None) for name in "abcd")
    upper_air = tuple(itertools.product("efghi", range(13)))
    with torch.device("meta"):
        domain = make_domain(720, 1440, True, (surface + upper_air)[:20], 1, 0)
        fourier = fourcastnet.FourierNet(domain, fourcastnet.SIZE_PRESETS["published"])
        domain = make_domain(721, 1440, True, surface + upper_air, 1, 3)
        earth = pangu.EarthTransformer(domain, pangu.SIZE_PRESETS["published"])
    millions = [sum(p.numel() for p in net.parameters()) / 1e6 for net in (fourier, earth)]
    assert millions == pytest.approx([75, 64], rel=0.1)
    stages = (earth.encoder, earth.middle, earth.decoder)
    assert [(len(s), s[0].attention.heads) for s in stages] == [(2, 6), (12, 12), (2, 6)]
    assert earth.encoder[0].attention.table[0, 0, 0].numel() == 3312
