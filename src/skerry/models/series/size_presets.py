"""Series networks that train from scratch, and the size presets that a job selects."""

from abc import abstractmethod
from math import gcd
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from skerry.config import Job
from skerry.datasets.example_schema import ExampleSchema
from skerry.errors import SkerryError
from skerry.models.series.base import SeriesNetwork, Span

MAX_PARAMETER_COUNT = 200_000_000


class SeriesNetworkSize(NamedTuple):
    width: int
    layers: int = 1
    heads: int = 1
    dropout: float = 0


SIZE_PRESETS = {
    "tiny": SeriesNetworkSize(8),
    "small": SeriesNetworkSize(16, 2, 2),
    "medium": SeriesNetworkSize(64, 2, 4, 0.1),
    "published": SeriesNetworkSize(512, 2, 8, 0.1),
}


class SizedNetwork(SeriesNetwork):
    sizes: ClassVar[dict[str, SeriesNetworkSize]] = SIZE_PRESETS
    max_step_count: ClassVar[int] = 25_000
    """The limit on the steps of the lookback and the horizon together."""

    defaults: ClassVar[dict[str, Any]] = {
        **SeriesNetwork.defaults,
        "rounds": 30,
        "local_steps": 8,
        "batch_size": 16,
        "lr": 0.005,
        "averaging": 0.5,
        "patience": 6,
        "finetune": 3,
    }
    least_epoch = 0.005

    def __init__(self, job: Job, shape: ExampleSchema) -> None:
        super().__init__(job, shape)
        preset = self.sizes[job.size or "small"]
        width = job.width or preset.width
        self.size = SeriesNetworkSize(
            width, job.layers or preset.layers, gcd(width, preset.heads), preset.dropout
        )
        # Adam moves each weight about equally far, so a wider layer's output changes more.
        lr = self.defaults["lr"] * min(1, self.sizes["small"].width / width)
        self.defaults = {**self.defaults, "lr": lr}  # type: ignore[misc]

    @abstractmethod
    def build_sized_module(self, span: Span, size: SeriesNetworkSize) -> nn.Module:
        """Build the module that maps a `Past` of `span` to target values, with `size`."""

    def levels(self, span: Span) -> nn.Module:
        if (steps := span.length + span.horizon * (not span.fills)) > self.max_step_count:
            raise SkerryError(
                f"Model {self.name} takes up to {self.max_step_count:,} steps of lookback and "
                f"horizon together, but this job has {steps:,}. Shorten them, or resample with "
                "--every."
            )
        with torch.device("meta"):
            count = sum(
                parameter.numel()
                for parameter in self.build_sized_module(span, self.size).parameters()
            )
        if count > MAX_PARAMETER_COUNT:
            raise SkerryError(
                f"This {self.name} would have {count:,} parameters; the most is "
                f"{MAX_PARAMETER_COUNT:,}. Lower --width, --layers, --lookback or --horizon."
            )
        return self.build_sized_module(span, self.size)


class TimeStepNetwork(SizedNetwork):
    """A network with a token for each time step, which costs ten times as much as patches."""

    max_step_count = 5_000
    defaults: ClassVar[dict[str, Any]] = {**SizedNetwork.defaults, "rounds": 20, "lr": 0.01}
