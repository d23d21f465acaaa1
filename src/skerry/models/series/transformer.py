"""The Transformer (Vaswani et al., 2017) over time steps, with every lead decoded in one pass."""

from collections.abc import Callable

from torch import Tensor, nn

from skerry.models.series.attention import Attention, Layer, Steps, build_encoder
from skerry.models.series.base import Past, Span
from skerry.models.series.size_presets import SeriesNetworkSize, TimeStepNetwork

DECODER_CONTEXT_LENGTH = 48
"""The number of past steps that precede the future steps in the decoder's input."""


class Transformer(TimeStepNetwork):
    name = "transformer"

    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        return EncoderDecoder(span, size, build_encoder(size), Attention)


class EncoderDecoder(nn.Module):
    """An encoder and a one-layer decoder. Imputation uses only the encoder."""

    def __init__(
        self,
        span: Span,
        size: SeriesNetworkSize,
        encoder: nn.Module,
        attention: Callable[..., Attention],
    ) -> None:
        super().__init__()
        self.span, self.encoder = span, encoder
        self.steps = Steps(span.length, span.horizon * (not span.fills), span.channels, size.width)
        self.decoder = None if span.fills else Layer(size, attention(size, True), is_decoder=True)
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, span.targets))

    def forward(self, past: Past) -> Tensor:
        steps, length = self.steps(past), self.span.length
        tokens = self.encoder(steps[:, :length])
        if self.decoder:
            tokens = self.decoder(steps[:, max(0, length - DECODER_CONTEXT_LENGTH) :], tokens)
        return self.head(tokens[:, -self.span.horizon :])
