"""Cells to fill, as examples. The outputs are corrections to linear interpolation."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skerry.datasets.example_schema import CALENDAR_CARDINALITIES
from skerry.datasets.examples import (
    ArrayExamples,
    ErrorGroups,
    Examples,
    RowIndex,
    assign_time_blocks,
)
from skerry.tasks.impute.cells import COVARIATE_LEVEL_COUNT, GapCells, MaskedSeries
from skerry.tasks.impute.feature_spec import DEPTH_LEVEL_COUNT, ImputationSpec
from skerry.tasks.impute.features import GAP_FEATURE_SOURCES, compute_gap_features
from skerry.tasks.impute.interpolation import interpolate_gaps
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.impute.smoothing import MAX_Z_SCORE
from skerry.tasks.series.panel import compute_calendar_features

type MaskedSeriesFactory = Callable[[], Sequence[MaskedSeries]]
"""Masked series are as large as the data, so they are recreated rather than cached."""


class ImputationExamples(Examples):
    """In every subclass, a prediction has a row for each row of `cells`."""

    def __init__(
        self,
        spec: ImputationSpec,
        preprocessor: ImputationPreprocessor,
        create_sites: MaskedSeriesFactory,
    ) -> None:
        self.spec, self.preprocessor, self._create_sites = spec, preprocessor, create_sites
        self._target_units = preprocessor.variable_units[: spec.target_count]

    @cached_property
    def cells(self) -> GapCells:
        return GapCells(self.spec, self._create_sites())

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self._map_cells_to_examples(self._corrections, np.nan, index)

    def clip_predictions(self, predicted: np.ndarray) -> np.ndarray:
        return self.cells.clip_values(predicted, self.preprocessor)

    def get_observed_values(self) -> np.ndarray:
        return self.cells.ground_truth

    def get_block_ids(self) -> np.ndarray:
        return assign_time_blocks(self.cells.ticks, 2 * self.spec.season_length)

    def get_error_scale(self) -> np.ndarray:
        volatility, units = self.cells.volatility, self._target_units
        return (0.02 + np.nan_to_num(volatility / units, nan=0.3)) * units * (volatility != 0)

    def get_error_groups(self) -> ErrorGroups:
        group_count = self.spec.target_count * DEPTH_LEVEL_COUNT * (COVARIATE_LEVEL_COUNT + 1)
        return ErrorGroups(group_count, self.cells.compute_error_group_codes())

    @cached_property
    def _corrections(self) -> np.ndarray:
        return (self.cells.ground_truth - self.cells.interpolated) / self._target_units

    @abstractmethod
    def _map_cells_to_examples(
        self, values: np.ndarray, fill_value: float, index: RowIndex = slice(None)
    ) -> np.ndarray:
        """Rearrange `values` from the rows of `cells` to outputs, with `fill_value` elsewhere."""


class StepExamples(ImputationExamples):
    """An example is one step. Its inputs are by target, gap feature and depth level."""

    def __len__(self) -> int:
        return len(self.cells)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return _expand_features_by_depth(self._gap_features[index], self.cells.gap_depths[index])

    def select_target(self, target: int) -> Examples:
        cell_index = self.cells.query_mask[:, target], slice(target, target + 1)
        inputs = _expand_features_by_depth(
            self._gap_features[cell_index], self.cells.gap_depths[cell_index]
        )
        return ArrayExamples(inputs, self._corrections[cell_index])

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return self.cells.apply_corrections(outputs, self.preprocessor)

    @cached_property
    def _gap_features(self) -> np.ndarray:
        empty = np.empty((0, self.spec.target_count, len(GAP_FEATURE_SOURCES)), np.float32)
        by_site = (
            compute_gap_features(self.spec, series, self.preprocessor)
            for series in self._create_sites()
        )
        return np.concatenate([empty, *by_site])

    def _map_cells_to_examples(
        self, values: np.ndarray, fill_value: float, index: RowIndex = slice(None)
    ) -> np.ndarray:
        return values[index]


class _ConcatenatedSites(NamedTuple):
    features: np.ndarray
    """The columns of `Examples.get_windows`, by step."""
    cell_rows: np.ndarray
    """Each step's row in `cells`, or -1."""
    window_starts: np.ndarray


class WindowExamples(ImputationExamples):
    """An example is a window. Training windows slide; otherwise one window predicts each cell."""

    def __init__(
        self,
        spec: ImputationSpec,
        preprocessor: ImputationPreprocessor,
        create_sites: MaskedSeriesFactory,
        is_sliding: bool,
    ) -> None:
        super().__init__(spec, preprocessor, create_sites)
        self._length, self._is_sliding = spec.lookback, is_sliding
        # Cells near a window's ends are predicted by an adjacent window, which sees both sides.
        self._margin = 0 if is_sliding else self._length // 8

    def __len__(self) -> int:
        return len(self._sites.window_starts)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        raise NotImplementedError

    def get_windows(self, index: RowIndex = slice(None)) -> np.ndarray:
        windows = self._sites.features[self._get_step_indices(index)]
        values = windows[..., : len(self.spec.variables)]
        values -= values.mean(1, keepdims=True)
        covariates = values[..., self.spec.target_count :]
        covariates.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=covariates)
        return windows

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        rows, target_count = self._get_cell_indices(slice(None)), self.spec.target_count
        corrections = np.zeros((len(self.cells) + 1, target_count), np.float32)
        corrections[rows] = outputs.reshape(len(self), target_count, self._length).swapaxes(1, 2)
        return self.cells.apply_corrections(corrections[:-1], self.preprocessor)

    def _map_cells_to_examples(
        self, values: np.ndarray, fill_value: float, index: RowIndex = slice(None)
    ) -> np.ndarray:
        rows, target_count = self._get_cell_indices(index), self.spec.target_count
        outputs = np.full((*rows.shape, target_count), fill_value, values.dtype)
        outputs[rows >= 0] = values[rows[rows >= 0]]
        return outputs.swapaxes(1, 2).reshape(len(rows), target_count * self._length)

    def _get_step_indices(self, index: RowIndex) -> np.ndarray:
        return self._sites.window_starts[index, None] + np.arange(self._length)

    def _get_cell_indices(self, index: RowIndex) -> np.ndarray:
        """Return the row of `cells`, or -1, by example and step."""
        rows = self._sites.cell_rows[self._get_step_indices(index)]
        rows[:, : self._margin] = rows[:, self._length - self._margin :] = -1
        return rows

    @cached_property
    def _sites(self) -> _ConcatenatedSites:
        column_count = 2 * len(self.spec.variables) + len(CALENDAR_CARDINALITIES)
        features = [np.empty((0, column_count), np.float32)]
        cell_rows, window_starts, offset = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
        for series, first_row in zip(self._create_sites(), self.cells.site_offsets, strict=False):
            steps = series.query_steps
            start, stop = steps[0] - self._length, steps[-1] + self._length + 1
            features.append(self._build_window_features(series, np.arange(start, stop)))
            cell_rows.append(np.full(stop - start, -1))
            cell_rows[-1][steps - start] = first_row + np.arange(len(steps))
            window_starts.append(offset + self._compute_window_starts(series) - start)
            offset += stop - start
        return _ConcatenatedSites(
            np.concatenate(features), np.concatenate(cell_rows), np.concatenate(window_starts)
        )

    def _compute_window_starts(self, series: MaskedSeries) -> np.ndarray:
        steps, length = series.query_steps, self._length
        if self._is_sliding:
            last_start = max(0, len(series.query_mask) - length)
            return np.unique((steps - length // 2).clip(0, last_start))
        stride = length - 2 * self._margin
        return steps[0] - self._margin + np.unique((steps - steps[0]) // stride) * stride

    def _build_window_features(self, series: MaskedSeries, steps: np.ndarray) -> np.ndarray:
        variables = series.compute_variables(self.spec) / self.preprocessor.variable_units
        nearest = steps.clip(0, len(variables) - 1)
        is_observed = ~np.isnan(variables[nearest]) & (nearest == steps)[:, None]
        times = series.visible.to_timestamps(series.visible.first + steps)
        calendar = compute_calendar_features(times) * self.preprocessor.calendar_mask
        columns = [interpolate_gaps(variables)[nearest], is_observed, calendar]
        return np.concatenate(columns, 1, dtype=np.float32)


def _expand_features_by_depth(features: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Distribute each feature linearly between the two depth levels nearest to its cell."""
    weights = (1 - abs(depths[..., None] - np.arange(DEPTH_LEVEL_COUNT, dtype=np.float32))).clip(0)
    input_count = features.shape[1] * len(GAP_FEATURE_SOURCES) * DEPTH_LEVEL_COUNT
    return (features[..., None] * weights[..., None, :]).reshape(len(features), input_count)
