"""Informer (Zhou et al., 2021): ProbSparse attention, with the tokens halved between layers."""

from math import ceil, log

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.attention import Attention, Layer, gather_tokens
from skerry.models.series.base import Span
from skerry.models.series.size_presets import SeriesNetworkSize, TimeStepNetwork
from skerry.models.series.transformer import EncoderDecoder

SAMPLING_FACTOR = 3


class Informer(TimeStepNetwork):
    name = "informer"

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        layers: list[nn.Module] = []
        for depth in range(size.layers):
            # Imputation needs a token for every step.
            layers += [Distil(size.width)] if depth and not span.fills else []
            layers.append(Layer(size, SparseAttention(size)))
        encoder = nn.Sequential(*layers, nn.LayerNorm(size.width))
        return EncoderDecoder(span, size, encoder, SparseAttention)


class SparseAttention(Attention):
    """The queries with the least uniform scores attend. The rest get the mean of visible values."""

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        length = queries.shape[2]
        sample_count = min(length, SAMPLING_FACTOR * ceil(log(length + 1)))
        positions = torch.arange(length, device=keys.device)
        # A fixed sample keeps forecasts reproducible.
        sample = np.random.RandomState(length).permutation(length)[:sample_count].tolist()
        scores = queries.detach() @ keys.detach()[:, :, sample].mT
        top_queries = (scores.amax(3) - scores.mean(3)).topk(sample_count).indices
        allowed = positions <= top_queries[..., None] if self.causal else None
        attended = functional.scaled_dot_product_attention(
            gather_tokens(queries, top_queries), keys, values, allowed
        )
        if self.causal:
            means = values.cumsum(2) / (positions[:, None] + 1)
        else:
            means = values.mean(2, True).expand_as(values)
        return means.to(attended.dtype).scatter(
            2, top_queries[..., None].expand_as(attended), attended
        )


class Distil(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.max_pool1d(functional.elu(self.convolve(tokens.mT)), 3, 2, 1).mT
