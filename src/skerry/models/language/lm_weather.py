"""LM-Weather (Chen et al., 2024): each station's private prompts and head, and shared adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skerry.config import Job
from skerry.config.values import SettingValues
from skerry.errors import SkerryError
from skerry.models.language.backbone import Backbone
from skerry.models.language.base import Adapter, LanguageNetwork
from skerry.models.language.head import Shortcut
from skerry.models.series.base import Past, Span
from skerry.models.series.blocks import CalendarTables, Patches, RevIN, compute_moving_average


class LmWeather(LanguageNetwork):
    name = "lm-weather"
    always_frozen = "Backbone", "!Lora"

    @classmethod
    def get_default_settings(cls, job: Job) -> SettingValues:
        return {**super().get_default_settings(job), "private": ("*", "!*lora*")}

    @classmethod
    def validate_job(cls, job: Job) -> None:
        super().validate_job(job)
        if job.inputs and "token" not in job.generators:
            raise SkerryError("Leave out --inputs: only the token generator reads other columns.")

    def build_adapter(self, span: Span, shortcut: Shortcut | None) -> Adapter:
        backbone, job = self.build_backbone(span, self.job.rank), self.job
        return PromptAdapter(span, backbone, shortcut, job.components or ["whole"], job.generators)


class PromptAdapter(Adapter):
    """Each token is a projection of one patch of the series concatenated with each prompt."""

    def __init__(
        self,
        span: Span,
        backbone: Backbone,
        shortcut: Shortcut | None,
        components: Sequence[str],
        terms: Sequence[str],
    ) -> None:
        super().__init__(span, backbone, shortcut)
        self.norm = RevIN(span.targets)
        self.prompts = nn.ModuleDict(
            {name: Prompt(span, backbone.width, terms) for name in components}
        )

    def embed_tokens(self, normalized: Tensor, past: Past) -> Tensor:
        components_by_name = {"whole": past.values, **decompose_series(past.values)}
        prompts = (prompt(components_by_name[name], past) for name, prompt in self.prompts.items())
        return sum(prompts, self.patches(normalized))


class Prompt(nn.Module):
    """Embeds one component of all variables as an additive term of the targets' tokens."""

    def __init__(self, span: Span, width: int, terms: Sequence[str]) -> None:
        super().__init__()
        self.norm = RevIN(span.channels)
        self.generator = Generator(span, terms)
        self.patches = Patches(span.length, width)

    def forward(self, component: Tensor, past: Past) -> Tensor:
        # Zero the variables that a station lacks, which the affine normalisation would shift.
        normalized = self.norm(component, past.seen)[0] * past.seen.amax(1, True)
        return self.patches(self.generator(normalized, past.calendar))


class Generator(nn.Module):
    def __init__(self, span: Span, terms: Sequence[str]) -> None:
        super().__init__()
        self.targets = span.targets
        self.token = self.position = self.calendar = None
        if "token" in terms:
            self.token = nn.Conv1d(span.channels, span.targets, 3, 1, 1, padding_mode="replicate")
            nn.init.dirac_(self.token.weight)
            nn.init.zeros_(self.token.bias)  # type: ignore[arg-type]
        if "position" in terms:
            self.position = nn.Parameter(torch.zeros(span.length, span.targets))
        if "calendar" in terms:
            self.calendar = CalendarTables(span.targets)

    def forward(self, series: Tensor, calendar: Tensor) -> Tensor:
        prompt = series[..., : self.targets] if self.token is None else self.token(series.mT).mT
        if self.position is not None:
            prompt = prompt + self.position
        return prompt if self.calendar is None else prompt + self.calendar(calendar)


def decompose_series(values: Tensor) -> dict[str, Tensor]:
    """Split `values` into moving-average trend, dominant remaining frequency and residual."""
    trend = compute_moving_average(values)
    spectrum = torch.fft.rfft((values - trend).float(), dim=1)
    power = spectrum.abs()
    power[:, 0] = -1
    strongest = torch.zeros_like(power).scatter(1, power.argmax(1, True), 1)
    seasonal = torch.fft.irfft(spectrum * strongest, values.shape[1], dim=1)
    return {"trend": trend, "seasonal": seasonal, "residual": values - trend - seasonal}
