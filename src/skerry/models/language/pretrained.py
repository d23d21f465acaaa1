"""Locating and validating GPT-2's weights, and sharing one copy of them in a process."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GPT2Config
from transformers.utils import cached_file

from skerry.config.language import BACKBONES_ENV_VAR, find_local_backbone
from skerry.errors import SkerryError

_CONFIG_FILENAME, _WEIGHTS_FILENAME = "config.json", "model.safetensors"
_SUBLAYER_NAMES = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_REQUIRED_CONFIG_VALUES = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_MATRIX_CACHE: WeakValueDictionary[tuple[str, str, torch.dtype, torch.device], Tensor] = (
    WeakValueDictionary()
)


@dataclass(frozen=True)
class PretrainedWeights:
    file: Path
    config: GPT2Config
    hash: str
    """SHA-256 of every tensor that a model can use, independent of the file's layout."""

    def read_vector(self, name: str) -> Tensor:
        """Return a copy of the small tensor `name`, which may be trained."""
        return _read_tensor(self.file, name)

    def get_matrix(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the frozen tensor `name`, which all networks in this process share."""
        key = self.hash, name, dtype, device
        if (matrix := _MATRIX_CACHE.get(key)) is None:
            matrix = _MATRIX_CACHE[key] = _read_tensor(self.file, name).to(device, dtype)
        return matrix


def load_pretrained_weights(backbone: str | Path, expected: str | None = None) -> PretrainedWeights:
    """Load `backbone` from the local copy, a directory or the model hub, without running code.

    Raise `SkerryError` unless its hash equals `expected`, if that is given.
    """
    source = find_local_backbone(backbone) or backbone
    with _translate_load_errors(source):
        file = _locate_weights_file(source)
        weights = _open_weights_file(file, file.stat().st_mtime_ns)
    if expected not in (None, weights.hash):
        raise SkerryError(
            f"The backbone in {file.parent} has other weights than this job was made with: they "
            f"hash to {weights.hash[:12]}, not {expected[:12]}. Use a copy of the same "
            "backbone or, for a new job, leave out backbone_hash."
        )
    return weights


@lru_cache
def _locate_weights_file(source: str | Path) -> Path:
    if isinstance(source, Path) and not source.is_dir():
        raise OSError("there is no such directory")
    # Validate the configuration first, to avoid downloading the weights of another architecture.
    _read_config(Path(str(cached_file(source, _CONFIG_FILENAME))))
    return Path(str(cached_file(source, _WEIGHTS_FILENAME))).absolute()


@lru_cache
def _open_weights_file(file: Path, _mtime_ns: int) -> PretrainedWeights:
    config = _read_config(file.with_name(_CONFIG_FILENAME))
    position_shape = _read_tensor(file, "wpe.weight").shape
    if position_shape != (config.n_positions, config.n_embd) or config.n_embd % max(
        config.n_head, 1
    ):
        raise ValueError(f"its {_CONFIG_FILENAME} does not fit its weights")
    digest = hashlib.sha256(f"{config.n_head} {config.layer_norm_epsilon}".encode())
    layers = [
        "ln_f",
        *(f"h.{i}.{sublayer}" for i in range(config.n_layer) for sublayer in _SUBLAYER_NAMES),
    ]
    for name in [
        "wpe.weight",
        *(f"{layer}.{suffix}" for layer in layers for suffix in ("weight", "bias")),
    ]:
        digest.update(_read_tensor(file, name).numpy().data)
    return PretrainedWeights(file, config, digest.hexdigest())


def _read_config(file: Path) -> GPT2Config:
    config = GPT2Config.from_json_file(file)
    for name, required in _REQUIRED_CONFIG_VALUES.items():
        if getattr(config, name) != required:
            raise ValueError(f"it is not a plain GPT-2, as its {name} is {getattr(config, name)}")
    return config


def _read_tensor(file: Path, name: str) -> Tensor:
    # Reopened for each tensor, because the pages of an open file stay resident once read.
    with safe_open(file, "pt") as tensors:
        prefix = "" if name in tensors.keys() else "transformer."  # noqa: SIM118
        return tensors.get_tensor(prefix + name).to(torch.float32, copy=True)


@contextmanager
def _translate_load_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, SafetensorError, StrictDataclassError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise SkerryError(
            f"Cannot load the backbone {source}: {reason}. Give a name such as "
            f"openai-community/gpt2, or a directory with a GPT-2's {_CONFIG_FILENAME} and "
            f"{_WEIGHTS_FILENAME}. Without internet, keep a copy under its name in the directory "
            f"that {BACKBONES_ENV_VAR} names."
        ) from None
