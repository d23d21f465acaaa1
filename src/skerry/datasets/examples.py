"""The examples that a task gives an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from skerry.datasets.directions import compute_components, wrap_errors
from skerry.datasets.example_schema import ExampleSchema
from skerry.guest.exchange import UnscaledColumn

SplitName = Literal["train", "valid", "test", "all", "past"]
"""`past` is all rows before the test period. Only a forecast with lead inputs has it."""
RowIndex = slice | np.ndarray
DEFAULT_BATCH_SIZE = 4096
CALENDAR_SOURCE = "calendar"
_MAX_BLOCK_COUNT = 24


class LeadInputs(NamedTuple):
    """A forecast's inputs that are known ahead."""

    values: np.ndarray
    """Unscaled float32 by origin, lead and feature, with NaN where missing."""
    has_nwp: np.ndarray
    """By origin and lead."""
    has_covariates: np.ndarray
    """By origin and lead. It is true if the job has no future covariates."""
    site_codes: np.ndarray
    """By origin, a hash of the site's name. It must not leave the owner."""


class ErrorGroups(NamedTuple):
    """A grouping of output cells by error distribution."""

    number: int
    codes: list[np.ndarray]
    """Group indices, shaped like a prediction. A cell in a sparse group falls back to the next."""


class PredictionLevels(NamedTuple):
    """What the errors of a bounded target depend on. The arrays broadcast to a prediction."""

    levels: np.ndarray
    """Each prediction's distance from the lower bound, in units that are comparable over sites."""
    scale_factors: np.ndarray
    """Multipliers of the error scale, as the level explains a part of its variation."""


class Examples(ABC):
    """One owner's examples in one split. They are built lazily, so read them in batches."""

    weight: int = 1
    """An example's weight relative to other owners' examples, such as its area on a grid."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return scaled float32 inputs without NaN. The caller must not mutate them."""

    @abstractmethod
    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return scaled float32 targets, NaN if unobserved. The caller must not mutate them."""

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return float32 inputs for trees, with NaN and category codes left unencoded."""
        return self.get_inputs(index)

    def get_windows(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return float32 windows for series networks, shaped (example, step, column).

        The columns are the gap-filled variables, their observation masks and the calendar codes.
        Target variables have the scale of `get_targets`.
        """
        raise NotImplementedError

    def get_lead_inputs(self, index: RowIndex = slice(None)) -> LeadInputs:
        """Required if the schema has `lead_inputs`, as is the next method."""
        raise NotImplementedError

    def count_sites(self) -> int:
        raise NotImplementedError

    def get_fallback_shares(self) -> np.ndarray | None:
        """Return how much each prediction lacks its lead inputs, from 0 to 1, if any can."""
        return None

    def drop_lead_inputs(self) -> Examples:
        """Return the same examples, with a fallback share of 1 for every prediction."""
        raise NotImplementedError

    @property
    def unscaled(self) -> UnscaledExamples:
        """The same examples in the data's units. Only tables and forecasts have them."""
        raise NotImplementedError

    def unscale_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a model's `outputs` for all the examples to predictions in the data's units."""
        return self.clip_predictions(self.unscale_outputs(outputs))

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """As `unscale_predictions`, without clipping."""
        return outputs

    def clip_predictions(self, predicted: np.ndarray) -> np.ndarray:
        """Limit `predicted`, in the data's units, to the values that each target can have."""
        return predicted

    def get_observed_values(self) -> np.ndarray:
        """Return the targets in the data's units, shaped like predictions, NaN if unobserved."""
        return self.unscale_outputs(self.get_targets())

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return offsets and units, shaped like targets: a value is `offset + unit * target`."""
        shape = self.get_targets(index).shape
        return np.zeros(shape, np.float32), np.ones(shape, np.float32)

    def get_direction_mask(self) -> np.ndarray | None:
        """Return which outputs are directions in degrees, or None if none is."""
        return None

    def compute_errors(self, predicted: np.ndarray) -> np.ndarray:
        """Return `predicted` minus the observed values. A direction's error is at most 180."""
        return wrap_errors(predicted - self.get_observed_values(), self.get_direction_mask())

    def get_block_ids(self) -> np.ndarray:
        """Return an id for each row of a prediction. Rows with correlated errors share one."""
        return np.arange(len(self))

    def get_error_scale(self) -> np.ndarray:
        """Return each prediction's typical error in the data's units, up to a factor by output."""
        return np.ones((len(self), 1), np.float32)

    def get_prediction_levels(self, predicted: np.ndarray) -> PredictionLevels | None:
        """Return the levels of `predicted`, or None if no target has a lower bound."""
        return None

    def get_error_scale_features(self, predicted: np.ndarray) -> np.ndarray | None:
        """Return features by row, output and feature, if the error scale is to be learned.

        They are non-negative and the first is 1. The next two methods are then required.
        """
        return None

    def get_missing_input_mask(self) -> np.ndarray:
        """Return which columns of `get_raw_inputs` are missing in each example."""
        raise NotImplementedError

    def mask_each_input(self, indices: np.ndarray) -> Examples:
        """Return the examples at `indices`, then again without each raw input column in turn."""
        raise NotImplementedError

    def get_error_groups(self) -> ErrorGroups | None:
        """Return the groups that intervals are calibrated for, or None for one per output."""
        return None

    def sample_indices(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Sample `count` distinct indices. On-disk examples may prefer nearby indices."""
        return rng.choice(len(self), count, replace=False)

    def iterate_batches(self, size: int = DEFAULT_BATCH_SIZE) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, len(self), size))


@dataclass(frozen=True)
class ArrayExamples(Examples):
    """Examples held in two in-memory arrays."""

    inputs: np.ndarray
    outputs: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.inputs[index]

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.outputs[index]


@dataclass(frozen=True, eq=False)
class UnscaledExamples(Examples):
    """Examples for a user's own estimator: in the data's units, with NaN where missing."""

    inputs: np.ndarray
    sources: tuple[str, ...]
    """As `Feature.source`, for each column of `inputs`."""
    load_targets: Callable[[], np.ndarray]
    describe_columns: Callable[[], list[UnscaledColumn]]
    scale_predictions: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Takes predictions and their rows' indices, and inverts `Examples.unscale_predictions`."""

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def unscaled(self) -> UnscaledExamples:
        return self

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.inputs[index]

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.load_targets()[index].astype(np.float32)

    def replace_rows(self, inputs: np.ndarray, row_indices: np.ndarray) -> UnscaledExamples:
        """Return examples of `inputs`, with the targets and scaling of the rows at `row_indices`.

        The prediction of a row whose index is -1 is not scaled.
        """

        def scale_predictions(predicted: np.ndarray, indices: np.ndarray) -> np.ndarray:
            rows = row_indices[indices]
            return np.where(rows[:, None] < 0, predicted, self.scale_predictions(predicted, rows))

        return replace(
            self,
            inputs=inputs,
            load_targets=lambda: self.load_targets()[row_indices],
            scale_predictions=scale_predictions,
        )


@dataclass(frozen=True)
class _DerivedTargetExamples(Examples):
    """The inputs of `base`, with targets that a subclass derives from its targets."""

    base: Examples

    def __len__(self) -> int:
        return len(self.base)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.base.get_inputs(index)

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.base.get_raw_inputs(index)


@dataclass(frozen=True)
class ResidualExamples(_DerivedTargetExamples):
    """A linear model's residuals as targets. The last row of `weights` is the intercept."""

    weights: np.ndarray

    def get_windows(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.base.get_windows(index)

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        indices, targets = np.arange(len(self))[index], self.base.get_targets(index).copy()
        for start in range(0, len(targets), DEFAULT_BATCH_SIZE):
            batch = slice(start, start + DEFAULT_BATCH_SIZE)
            targets[batch] -= self.get_inputs(indices[batch]) @ self.weights[:-1] + self.weights[-1]
        return targets

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        offsets, units = self.base.get_output_scaling(index)
        return offsets + units * (self.base.get_targets(index) - self.get_targets(index)), units


@dataclass(frozen=True)
class DirectionComponentExamples(_DerivedTargetExamples):
    """Each direction becomes its sine, and its cosine is appended to the outputs.

    Both are differences from those of the output's offset, such as a forecast's latest value.
    """

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        targets, mask = self.base.get_targets(index).copy(), self.base.get_direction_mask()
        offsets, units = (values[:, mask] for values in self.base.get_output_scaling(index))
        observed = compute_components(offsets + units * targets[:, mask])
        targets[:, mask], cosines = np.subtract(observed, compute_components(offsets))
        return np.hstack([targets, cosines], dtype=np.float32)


ExampleSplits = Mapping[SplitName, Examples]
"""Any split may be empty. The final model is fitted on `all`."""


def assign_time_blocks(times: np.ndarray, min_length: int) -> np.ndarray:
    """Return block ids for integer `times`. A block spans at least `min_length`."""
    offsets = times - times.min() if len(times) else times
    return offsets // max(min_length, offsets.max(initial=0) // _MAX_BLOCK_COUNT + 1)


def encode_targets(targets: np.ndarray, schema: ExampleSchema) -> np.ndarray:
    """Return `targets` in the form of a prediction: one-hot under softmax loss."""
    if schema.loss != "softmax":
        return targets
    return np.where(np.isnan(targets), targets, targets == np.arange(schema.outputs))
