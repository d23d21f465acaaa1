"""The base class of series networks. A subclass needs only `name` and `levels`."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from skerry.config import Job
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.datasets.example_schema import WindowSchema
from skerry.errors import SkerryError
from skerry.models.networks.base import Network


class Past(NamedTuple):
    """A batch of input windows."""

    values: Tensor
    """[example, step, channel], with gaps filled, minus the window's mean observed value."""
    seen: Tensor
    """Shaped like `values`: 1 where a value was observed, else 0."""
    calendar: Tensor
    """[example, step, `CALENDAR_CARDINALITIES`]. It is 0 for a cycle not seen twice in training."""


class Span(NamedTuple):
    """The sizes of a series network's input and output."""

    length: int
    """The number of input steps."""
    horizon: int
    """The number of output steps, which follow the input steps or, with `fills`, equal them."""
    channels: int
    targets: int
    """The number of targets, which are the first channels."""
    fills: bool
    """Whether the network imputes the input steps instead of forecasting."""


def get_task_name(job: Job) -> str | None:
    return job.task or ("forecast" if job.horizon else None)


class SeriesNetwork(Network):
    targets_only: ClassVar[bool] = False
    """Whether it ignores covariates, as a channel-independent model does."""

    @abstractmethod
    def levels(self, span: Span) -> nn.Module:
        """Return a module from a `Past` to [example, `horizon`, target], on the scale of `values`.

        With `span.fills`, its outputs are corrections that are added to the window's values.
        """

    @classmethod
    def get_default_settings(cls, job: Job) -> SettingValues:
        return {"inputs": ()} if cls.targets_only else {}

    @classmethod
    def validate_job(cls, job: Job) -> None:
        if get_task_name(job) not in ("forecast", "impute"):
            raise SkerryError(
                f"Model {cls.name} reads series, for --task forecast or impute. For this task, "
                "leave --model out."
            )
        if len(job.model_names) == 1:
            reject_unused_settings(job, ["rolling"], f"{cls.name} reads the series itself")
            if cls.targets_only and job.inputs:
                raise SkerryError(
                    f"Leave out --inputs: {cls.name} reads only the past of each target. Name "
                    "those columns in --target, or use --model itransformer."
                )
        super().validate_job(job)

    def build(self) -> nn.Module:
        window = self.shape.window
        assert window
        channels = window.targets if self.targets_only else window.variables
        horizon = self.shape.outputs // window.targets
        span = Span(window.length, horizon, channels, window.targets, window.fills)
        return WindowAdapter(self.levels(span), window, channels)


class WindowAdapter(nn.Module):
    """Maps `Examples.get_windows` to the task's outputs, through a module that takes a `Past`."""

    reads_windows = True

    def __init__(self, net: nn.Module, window: WindowSchema, channels: int) -> None:
        super().__init__()
        self.net, self.window, self.channels = net, window, channels

    def forward(self, x: Tensor) -> Tensor:
        past = self.to_past(x)
        return (self.net(past) - self.get_output_offset(past)).mT.flatten(1)

    def get_output_offset(self, past: Past) -> Tensor | float:
        """Return the level that corresponds to an output of 0."""
        return 0.0 if self.window.fills else past.values[:, -1:, : self.window.targets]

    def to_past(self, x: Tensor) -> Past:
        variable_count = self.window.variables
        values = x[..., : self.channels]
        observed_mask = x[..., variable_count : variable_count + self.channels]
        # Levels differ between sites and seasons by far more than a network could extrapolate.
        last = values[:, -1:]
        observed_count = observed_mask.sum(1, True).clamp_min(1)
        mean = ((values - last) * observed_mask).sum(1, True) / observed_count
        return Past(values - last - mean, observed_mask, x[..., 2 * variable_count :])
