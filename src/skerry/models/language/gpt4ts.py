"""GPT4TS (Zhou et al., 2023): of GPT-2, only the layer norms and the positions train."""

from skerry.models.language.base import Adapter, LanguageNetwork
from skerry.models.language.head import Shortcut
from skerry.models.series.base import Span


class Gpt4ts(LanguageNetwork):
    name = "gpt4ts"
    targets_only = True
    always_frozen = "Backbone", "!LayerNorm", "!*.positions"

    def build_adapter(self, span: Span, shortcut: Shortcut | None) -> Adapter:
        return Adapter(span, self.build_backbone(span), shortcut)
