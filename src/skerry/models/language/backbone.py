"""The first layers of GPT-2, on embeddings instead of words, with optional low-rank adapters."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.language.pretrained import PretrainedWeights

MAX_CPU_BATCH_TOKENS = 768
"""Tokens per chunk on a CPU, so that activations fit in cache and prediction uses little memory."""
LORA_SCALE = 2.0


class Backbone(nn.Module):
    """GPT-2 layers.

    Norms, biases and positions are parameters. Matrices are never trained or saved.
    """

    def __init__(
        self,
        source: PretrainedWeights,
        layers: int,
        tokens: int,
        rank: int = 0,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.width, tensor_options = source.config.n_embd, (dtype, device or torch.device("cpu"))
        self.positions = nn.Parameter(source.read_vector("wpe.weight")[:tokens].clone())
        self.layers = nn.ModuleList(
            Layer(source, f"h.{i}", rank, *tensor_options) for i in range(layers)
        )
        self.norm = _load_layer_norm(source, "ln_f")

    def forward(self, tokens: Tensor) -> Tensor:
        chunk_size = (
            max(1, MAX_CPU_BATCH_TOKENS // tokens.shape[1]) if tokens.is_cpu else len(tokens)
        )
        return torch.cat([self._apply_layers(chunk) for chunk in tokens.split(chunk_size)])

    def _apply_layers(self, tokens: Tensor) -> Tensor:
        hidden = tokens + self.positions
        for layer in self.layers:
            hidden = layer(hidden)
        return self.norm(hidden)


class Layer(nn.Module):
    """A GPT-2 block. Matrix products use `dtype`, and the residual stream stays in float32."""

    def __init__(
        self,
        source: PretrainedWeights,
        name: str,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.heads, self.dtype = source.config.n_head, dtype
        self.norm1, self.norm2 = (_load_layer_norm(source, f"{name}.ln_{i}") for i in (1, 2))
        self.attend, self.merge, self.expand, self.shrink = (
            Frozen(source, f"{name}.{sublayer}", dtype, device)
            for sublayer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        )
        self.lora = Lora(source.config.n_embd, rank) if rank else None

    def forward(self, hidden: Tensor) -> Tensor:
        normalized = self.norm1(hidden).to(self.dtype)
        query, key, value = self.attend(normalized).chunk(3, -1)
        if self.lora is not None:
            query_update, value_update = self.lora(normalized)
            query, value = query + query_update, value + value_update
        # Over so few tokens, attention is three times faster in 32 bits than in 16.
        query, key, value = (
            projection.float().unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (query, key, value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).to(self.dtype).flatten(2))
        expanded = self.expand(self.norm2(hidden).to(self.dtype))
        return hidden + self.shrink(functional.gelu(expanded, approximate="tanh"))


class Frozen(nn.Module):
    def __init__(
        self, source: PretrainedWeights, name: str, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.matrix = source.get_matrix(f"{name}.weight", dtype, device)
        self.bias = nn.Parameter(source.read_vector(f"{name}.bias"))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix.T, self.bias.to(x.dtype))


class Lora(nn.Module):
    """Low-rank updates to the query and value projections, initialised to zero."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.query_a, self.value_a = (
            nn.Parameter(torch.randn(width, rank) / width**0.5) for _ in range(2)
        )
        self.query_b, self.value_b = (nn.Parameter(torch.zeros(rank, width)) for _ in range(2))

    def forward(self, x: Tensor) -> list[Tensor]:
        pairs = (self.query_a, self.query_b), (self.value_a, self.value_b)
        return [LORA_SCALE * (x @ a.to(x.dtype)) @ b.to(x.dtype) for a, b in pairs]


def _load_layer_norm(source: PretrainedWeights, name: str) -> nn.LayerNorm:
    norm = nn.LayerNorm(source.config.n_embd, source.config.layer_norm_epsilon)
    norm.load_state_dict(
        {parameter: source.read_vector(f"{name}.{parameter}") for parameter in ("weight", "bias")}
    )
    return norm
