"""Permutation importance: the increase in a model's error when one input is shuffled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.datasets.directions import wrap_errors
from skerry.datasets.example_schema import CALENDAR_CARDINALITIES, ExampleSchema
from skerry.datasets.examples import (
    Examples,
    LeadInputs,
    RowIndex,
    UnscaledExamples,
    encode_targets,
)
from skerry.federation import create_rng
from skerry.storage.records import Record

_MAX_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 400, 16
_MAX_PREDICTED_VALUES = 1_000_000
"""Limits the sample size, since examples with many outputs cost more and inform more."""
_MAX_PREDICTED_LEAD_ROWS = 15_000
_BASELINE_SOURCE = "no source: the unpermuted baseline"


class FeatureMasks(Record, id="evaluation.feature_masks"):
    """A model's own attention to its inputs, averaged over examples."""

    columns: tuple[str, ...]
    masks: np.ndarray
    """By decision step and column."""


@dataclass(frozen=True)
class _PermutedExamples(Examples):
    """A sample of examples, repeated for each of `permuted_sources` with that source shuffled."""

    base: Examples
    schema: ExampleSchema
    row_indices: np.ndarray
    permutation: np.ndarray
    permuted_sources: list[str]

    def __len__(self) -> int:
        return len(self.permuted_sources) * len(self.row_indices)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self._permute_columns(self.base.get_inputs, self.schema.sources, index)

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return np.tile(self.base.get_targets(self.row_indices), (len(self.permuted_sources), 1))[
            index
        ]

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        rows = np.tile(self.row_indices, len(self.permuted_sources))[index]
        return self.base.get_output_scaling(rows)

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self._permute_columns(
            self.base.get_raw_inputs, [feature.source for feature in self.schema.features], index
        )

    def get_windows(self, index: RowIndex = slice(None)) -> np.ndarray:
        assert self.schema.window
        sources = 2 * self.schema.window.sources + len(CALENDAR_CARDINALITIES) * ("calendar",)
        return self._permute_columns(self.base.get_windows, sources, index)

    def get_lead_inputs(self, index: RowIndex = slice(None)) -> LeadInputs:
        assert self.schema.lead_inputs
        sources = [feature.source for feature in self.schema.lead_inputs.features]
        values, *masks_and_codes = self._lead_inputs
        rows = np.arange(len(self))[index] % len(self.row_indices)
        permuted = self._permute_columns(lambda _: values, sources, index)
        return LeadInputs(permuted, *(array[rows] for array in masks_and_codes))

    def get_direction_mask(self) -> np.ndarray | None:
        return self.base.get_direction_mask()

    @cached_property
    def _lead_inputs(self) -> LeadInputs:
        return self.base.get_lead_inputs(self.row_indices)

    @cached_property
    def unscaled(self) -> UnscaledExamples:
        base = self.base.unscaled
        inputs = self._permute_columns(base.get_inputs, base.sources, slice(None))
        return base.replace_rows(inputs, np.tile(self.row_indices, len(self.permuted_sources)))

    def _permute_columns(
        self, read: Callable[[RowIndex], np.ndarray], sources: Sequence[str], index: RowIndex
    ) -> np.ndarray:
        source_index, row = np.divmod(np.arange(len(self))[index], len(self.row_indices))
        values = read(self.row_indices)
        is_permuted = np.array(self.permuted_sources)[source_index, None] == np.array(sources, str)
        is_permuted = is_permuted[:, None] if values.ndim == 3 else is_permuted
        return np.where(is_permuted, values[self.permutation[row]], values[row])


def compute_permutation_importance(
    predict: Callable[[Examples], np.ndarray], examples: Examples, schema: ExampleSchema, seed: int
) -> dict[str, float]:
    """Return the relative RMSE increase for each source column, on a sample of `examples`."""
    if len(examples) < 2 or schema.grid:
        return {}
    rng = create_rng(seed, "importance")
    lead_features = schema.lead_inputs.features if schema.lead_inputs else ()
    sources = list(dict.fromkeys([*schema.sources, *(item.source for item in lead_features)]))
    max_value_count = _MAX_PREDICTED_LEAD_ROWS if lead_features else _MAX_PREDICTED_VALUES
    sample_size = np.clip(
        max_value_count // (schema.outputs * (1 + len(sources))),
        _MIN_SAMPLE_SIZE,
        _MAX_SAMPLE_SIZE,
    )
    row_indices = np.sort(rng.permutation(len(examples))[:sample_size])
    permutation = rng.permutation(len(row_indices))

    def compute_rmse(names: list[str]) -> np.ndarray:
        sample = _PermutedExamples(examples, schema, row_indices, permutation, names)
        errors = predict(sample) - encode_targets(sample.get_targets(), schema)
        if (mask := examples.get_direction_mask()) is not None:
            units = sample.get_output_scaling()[1]
            errors = wrap_errors(errors * units, mask) / units
        squares = np.nan_to_num(errors) ** 2
        return np.sqrt(squares.reshape(len(names), -1).mean(1, dtype=np.float64))

    names = [_BASELINE_SOURCE, *sources]
    baseline_rmse, *permuted_rmse = np.concatenate(
        [compute_rmse(names[i : i + 16]) for i in range(0, len(names), 16)]
    )
    if not baseline_rmse:
        return {}
    return {
        name: float(error / baseline_rmse - 1)
        for name, error in zip(sources, permuted_rmse, strict=True)
    }
