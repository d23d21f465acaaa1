"""The shape and meaning of a task's examples, which is the same for every owner."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Feature:
    """A column of `Examples.get_raw_inputs`."""

    name: str
    categories: int = 0
    """The number of category codes, or 0 for a numeric column."""
    source: str = ""
    """The table column that the feature is derived from, or `calendar`."""


CALENDAR_CARDINALITIES = {"minute": 60, "hour": 24, "weekday": 7, "day": 31, "month": 12}
"""The cardinality of each 0-based calendar column, which are the last in `Examples.get_windows`."""


@dataclass(frozen=True)
class WindowSchema:
    """The shape of `Examples.get_windows`."""

    length: int
    variables: int
    """The targets come first."""
    targets: int
    fills: bool = False
    """Whether the outputs are corrections to the targets at the window's own steps. Otherwise they
    are differences from the targets' last values, over the horizon."""
    sources: tuple[str, ...] = ()
    """As `Feature.source`, for each variable."""


@dataclass(frozen=True)
class BaselineTerm:
    """An input that is a simple forecast: `offset + factor * input` has the scale of an output."""

    feature_name: str
    offset: float
    factor: float


@dataclass(frozen=True)
class BaselineSchema:
    """The simple forecasts of one target."""

    season_length: int
    terms: tuple[tuple[BaselineTerm | None, ...], ...]
    """By lead within the first season; later seasons repeat them. The first two are the seasonal
    profile at the lead and at the origin. A term is None if there is no such input."""


@dataclass(frozen=True)
class LeadFeature:
    """A column of `LeadInputs.values`."""

    name: str
    source: str
    is_nwp: bool = False
    is_primary: bool = False
    """Whether its effect is likely to be nonlinear, or to depend on the lead."""
    is_interacting: bool = False
    """Whether its effect is likely to depend on the other such features."""


@dataclass(frozen=True)
class LeadSchema:
    features: tuple[LeadFeature, ...]
    origin_columns: tuple[int, ...]
    """The columns of `Examples.get_inputs` that a model reads beside them."""


@dataclass(frozen=True)
class GridExampleSchema:
    extra_channel_count: int
    """Input channels besides the fields' history: forcings and static fields."""
    tendency_scales: tuple[float, ...]
    """The typical one-step change, flattened by channel and row. It scales a rollout's outputs."""


@dataclass(frozen=True)
class ExampleSchema:
    """The shape and loss of the examples, which is identical for every owner."""

    inputs: int
    """The number of columns of `Examples.get_inputs`."""
    outputs: int
    """The number of columns of a prediction."""
    features: tuple[Feature, ...]
    loss: Literal["squared", "logistic", "softmax"] = "squared"
    """With squared loss, targets have one column per output. Otherwise they are 0-based class
    indices, and a prediction is the probability of class 1 (logistic) or of each (softmax)."""
    leads: int = 1
    """The number of consecutive outputs per target."""
    sources: tuple[str, ...] = ()
    """As `Feature.source`, for each column of `Examples.get_inputs`."""
    units: tuple[tuple[float, float], ...] = ()
    """Each output's (offset, scale) to the data's units, if all rows share them."""
    window: WindowSchema | None = None
    """Set for time series tasks."""
    grid: GridExampleSchema | None = None
    apart: bool | tuple[tuple[int, ...], ...] | None = None
    """Set if each target uses a subset of the input columns: the listed indices or, if True, equal
    consecutive blocks. `ExamplesRef.target` then selects one target's examples."""
    baselines: tuple[BaselineSchema, ...] = ()
    """By target, in a forecast."""
    lead_inputs: LeadSchema | None = None
    """Set for a forecast with inputs that are known ahead."""
    is_by_lead: bool = False
    """Whether a row is one lead of one origin of such a forecast."""
