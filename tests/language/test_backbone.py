import shutil

import pytest
import torch
from language.backbones import write_tiny_backbone
from torch.testing import assert_close
from transformers import GPT2Model

from skerry import SkerryError
from skerry.config import Job
from skerry.config.language import BACKBONES_ENV_VAR, DEFAULT_BACKBONE
from skerry.models.language import backbone as backbone_module
from skerry.models.language.backbone import Backbone
from skerry.models.language.pretrained import load_pretrained_weights


def load_reference_model(source, count):
    model = GPT2Model.from_pretrained(source).eval()
    model.h = model.h[:count]
    return model


@torch.no_grad()
def test_adapters_start_at_zero_and_then_add_to_query_and_value_only(backbone, monkeypatch):
    monkeypatch.setattr(backbone_module, "MAX_CPU_BATCH_TOKENS", 20)
    module = Backbone(load_pretrained_weights(backbone), 3, 9, 4)
    reference = load_reference_model(backbone, 3)
    tokens = torch.randn(5, 9, 32)
    unadapted = reference(inputs_embeds=tokens).last_hidden_state
    assert_close(module(tokens), unadapted)

    for layer, block in zip(module.layers, reference.h, strict=True):
        lora, (query, _, value) = layer.lora, block.attn.c_attn.weight.chunk(3, 1)
        query += backbone_module.LORA_SCALE * lora.query_a @ lora.query_b.normal_(0, 0.1)
        value += backbone_module.LORA_SCALE * lora.value_a @ lora.value_b.normal_(0, 0.1)
    assert_close(module(tokens), reference(inputs_embeds=tokens).last_hidden_state)
    assert (module(tokens) - unadapted).abs().max() > 0.1


@torch.no_grad()
def test_real_gpt2_matches_transformers():
    try:
        source = load_pretrained_weights(DEFAULT_BACKBONE)
    except SkerryError as error:
        pytest.skip(f"GPT-2 cannot be downloaded here: {error}")
    full, half = (Backbone(source, 5, 24, 8, dtype) for dtype in (torch.float32, torch.bfloat16))
    tokens = torch.randn(2, 24, 768, generator=torch.Generator().manual_seed(0))
    expected = load_reference_model(DEFAULT_BACKBONE, 5)(inputs_embeds=tokens).last_hidden_state
    assert_close(full(tokens), expected, atol=1e-3, rtol=1e-4)
    assert (half(tokens) - expected).norm() < 0.02 * expected.norm()
    assert sum(p.numel() for name, p in full.named_parameters() if "lora" in name) == 122_880
    # No matrix is a view into the file or into a larger tensor.
    matrices = [item.matrix for item in half.modules() if hasattr(item, "matrix")]
    assert sum(item.untyped_storage().nbytes() for item in matrices) == 5 * 12 * 768**2 * 2


def test_networks_share_one_copy_of_the_matrices_and_never_save_it(backbone):
    one, other = (Backbone(load_pretrained_weights(backbone), count, 9, 2) for count in (1, 2))
    assert one.layers[0].expand.matrix is other.layers[0].expand.matrix
    assert max(tensor.numel() for tensor in other.state_dict().values()) < 32 * 32


def test_hash_depends_on_the_weights_and_not_the_file_layout(backbone, tmp_path):
    GPT2Model.from_pretrained(backbone).save_pretrained(tmp_path / "bare")
    expected = load_pretrained_weights(backbone).hash
    assert load_pretrained_weights(tmp_path / "bare", expected).hash == expected
    with pytest.raises(SkerryError, match="other weights than this job"):
        load_pretrained_weights(write_tiny_backbone(tmp_path / "other", seed=1), expected)


def test_local_copy_resolves_a_model_name_and_a_moved_directory(backbone, monkeypatch):
    monkeypatch.setenv(BACKBONES_ENV_VAR, str(backbone.parents[1]))
    assert load_pretrained_weights("acme/tiny").file.parent == backbone
    monkeypatch.setenv(BACKBONES_ENV_VAR, str(backbone.parent))
    assert (
        load_pretrained_weights(Job.of(backbone="/no/longer/tiny").backbone).file.parent == backbone
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "no such directory"),
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            "model.safetensors",
        ),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut short"), "header"),
        (
            lambda path: (path / "config.json").write_text('{"model_type": "bert"}'),
            "not a plain GPT-2",
        ),
        (lambda path: (path / "config.json").write_text('{"n_layer": 6}'), "does not fit"),
        (lambda path: (path / "config.json").write_text('{"n_layer": "six"}'), "n_layer"),
        (lambda path: (path / "config.json").write_text("["), "Cannot load"),
    ],
)
def test_invalid_backbone_directory_raises_a_clear_error(corrupt, message, backbone, tmp_path):
    corrupt(shutil.copytree(backbone, tmp_path / "copy"))
    with pytest.raises(SkerryError, match=message):
        load_pretrained_weights(tmp_path / "copy")
