"""Reformer (Kitaev et al., 2020): attention among tokens with a similar locality-sensitive hash.

As in the forecasting papers, it has no reversible layers.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skerry.models.series.attention import Attention, Steps, build_encoder, gather_tokens
from skerry.models.series.base import Past, Span
from skerry.models.series.size_presets import SeriesNetworkSize, TimeStepNetwork


class Reformer(TimeStepNetwork):
    name = "reformer"

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        # On a CPU, many small buckets cost far more than a few large ones.
        bucket, hashes = (4, 4) if self.job.size == "published" else (16, 2)
        return ReformerModule(span, size, bucket, hashes)


class LshAttention(Attention):
    """Tokens are sorted by hash, and each chunk attends to itself and the previous chunk."""

    def __init__(self, size: SeriesNetworkSize, length: int, bucket: int, hashes: int) -> None:
        super().__init__(size)
        self.key, self.bucket = self.query, bucket
        # Fixed rotations keep forecasts reproducible.
        shape = hashes, size.width // size.heads, max(1, length // bucket // 2)
        rotations = torch.tensor(np.random.RandomState(0).randn(*shape), dtype=torch.float32)
        self.turns: Tensor
        self.register_buffer("turns", rotations, persistent=False)

    def argsort_by_hash(self, keys: Tensor) -> Tensor:
        """Return, for each hash, the order of `keys` by their nearest random direction."""
        rotated = keys.detach()[:, :, None] @ self.turns
        return torch.cat([rotated, -rotated], 4).argmax(4).argsort(dim=3, stable=True)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        order, bucket, width = self.argsort_by_hash(keys), self.bucket, keys.shape[3]
        packed = torch.cat([queries / width**0.5, functional.normalize(keys, dim=3), values], 3)
        chunks = gather_tokens(packed, order.flatten(2)).unflatten(2, (len(self.turns), -1, bucket))
        context = torch.cat([chunks[..., width:], chunks[..., width:].roll(1, 3)], 4)
        # Masked, because a query is most similar to its own key and would attend to little else.
        self_mask = torch.eye(bucket, 2 * bucket, device=keys.device)
        scores = chunks[..., :width] @ context[..., :width].mT - 1e4 * self_mask
        log_weights = scores.log_softmax(5)
        log_normalizer = (scores - log_weights)[..., -1:]
        attended = torch.cat([log_weights.exp() @ context[..., width:], log_normalizer], 5).flatten(
            3, 4
        )
        attended = gather_tokens(attended, order.argsort(3))
        return (attended[..., :-1] * attended[..., -1:].softmax(2)).sum(2)


class ReformerModule(nn.Module):
    def __init__(self, span: Span, size: SeriesNetworkSize, bucket: int, hashes: int) -> None:
        super().__init__()
        end = span.length + span.horizon * (not span.fills)
        length, self.output_steps = end + -end % bucket, slice(end - span.horizon, end)
        self.steps = Steps(span.length, length - span.length, span.channels, size.width)
        attention = partial(LshAttention, length=length, bucket=bucket, hashes=hashes)
        self.encoder = build_encoder(size, attention)
        self.head = nn.Linear(size.width, span.targets)

    def forward(self, past: Past) -> Tensor:
        return self.head(self.encoder(self.steps(past))[:, self.output_steps])
