"""Encoding an owner's rows as input and target arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.datasets.directions import normalize_directions
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import (
    Examples,
    PredictionLevels,
    RowIndex,
    UnscaledExamples,
    assign_time_blocks,
)
from skerry.tasks.tables import labels
from skerry.tasks.tables.columns import END_TIME_COLUMN, get_input_columns
from skerry.tasks.tables.encodings import CategoryEncoding
from skerry.tasks.tables.records import TabularPreprocessor, TabularStatistics
from skerry.tasks.tables.unscaled import describe_unscaled_columns, extract_unscaled_inputs

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_CACHED_BYTES = 2**25


def build_example_schema(job: Job, preprocessor: TabularPreprocessor) -> ExampleSchema:
    columns, class_count = preprocessor.columns, len(preprocessor.classes)
    sources = tuple(column.source for column in columns for _ in range(column.width))
    features = tuple(
        Feature(
            column.name,
            len(column.hashes) if isinstance(column, CategoryEncoding) else 0,
            column.source,
        )
        for column in columns
    )
    units = zip(preprocessor.target_centers, preprocessor.target_scales, strict=True)
    return ExampleSchema(
        inputs=len(sources),
        outputs=class_count if class_count > 2 else len(job.target),
        features=features,
        loss="softmax" if class_count > 2 else "logistic" if class_count else "squared",
        sources=sources,
        units=() if class_count else tuple(units),
    )


def extract_targets(
    job: Job, statistics: TabularStatistics, fold: int, frame: pl.DataFrame, indices: np.ndarray
) -> np.ndarray:
    """Return the targets of the rows at `indices`, in the data's units or as class indices.

    A missing value or an unknown class is NaN.
    """
    targets = [frame[name].gather(indices) for name in job.target]
    if job.task == "regress":
        return np.stack([target.to_numpy() for target in targets], 1)
    if statistics.thresholds:
        class_indices = targets[0] > statistics.thresholds[fold]
    else:
        classes = labels.normalize_labels(pl.Series(statistics.classes))
        class_indices = labels.normalize_labels(targets[0]).replace_strict(
            classes, range(len(classes)), default=None
        )
    return class_indices.cast(pl.Float64).to_numpy()[:, None]


def encode_class_targets(targets: np.ndarray, class_count: int) -> np.ndarray:
    """One-hot encode `targets`, keeping NaN, if `class_count` exceeds 2. Else return them as is."""
    if class_count <= 2:
        return targets
    return np.where(np.isnan(targets), targets, targets == np.arange(class_count))


@dataclass(frozen=True, eq=False)
class TabularExamples(Examples):
    job: Job
    preprocessor: TabularPreprocessor
    frame: pl.DataFrame
    row_indices: np.ndarray
    """The examples' rows in `frame`."""
    tables: Sequence[Table] = ()
    """The sources of `frame`, which have the categories' labels. Only training needs them."""

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return the columns in the data's units, with categories as codes, or NaN if unknown."""
        return self._raw_inputs[index]

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        if self._cached_inputs is None:
            return self._encode_inputs(self._raw_inputs[index])
        return self._cached_inputs[index]

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self._scaled_targets[index]

    def unscale_outputs(self, outputs: np.ndarray) -> np.ndarray:
        centers, scales = self.preprocessor.target_centers, self.preprocessor.target_scales
        return outputs.astype(np.float64) * scales + centers

    def clip_predictions(self, predicted: np.ndarray) -> np.ndarray:
        bounds = self.preprocessor.target_bounds
        predicted = normalize_directions(predicted, self.get_direction_mask())
        return predicted if bounds is None else predicted.clip(*bounds)

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        repeats, preprocessor = (len(self.row_indices[index]), 1), self.preprocessor
        centers, scales = preprocessor.target_centers, preprocessor.target_scales
        return np.tile(centers, repeats), np.tile(scales, repeats)

    def get_direction_mask(self) -> np.ndarray | None:
        return np.isin(self.job.target, self.job.directions) if self.job.direction_targets else None

    def get_block_ids(self) -> np.ndarray:
        method = self.preprocessor.statistics.split.method
        if method == "time":
            times, ends = (
                self.frame[name].to_physical().to_numpy()[self.row_indices]
                for name in (TIME_COLUMN, END_TIME_COLUMN)
            )
            return assign_time_blocks(times, 2 * (ends - times).max(initial=0))
        if method == "row":
            return self.row_indices
        return self.frame[SITE_COLUMN].gather(self.row_indices).rank("dense").to_numpy()

    def get_error_scale(self) -> np.ndarray:
        return np.tile(self.preprocessor.target_scales, (len(self), 1))

    def get_prediction_levels(self, predicted: np.ndarray) -> PredictionLevels | None:
        if (bounds := self.preprocessor.target_bounds) is None:
            return None
        is_bounded = np.isfinite(bounds[0]) & ~np.isin(self.job.target, self.job.directions)
        if not is_bounded.any():
            return None
        levels = np.sqrt(predicted.clip(0) * is_bounded / self.preprocessor.target_scales)
        return PredictionLevels(levels.astype(np.float32), np.ones(1, np.float32))

    def get_error_scale_features(self, predicted: np.ndarray) -> np.ndarray:
        """Errors may grow with the prediction's magnitude, or with its distance from the mean."""
        centers = np.array(self.preprocessor.target_centers)
        scales = np.array(self.preprocessor.target_scales)
        scaled, magnitude = (predicted - centers) / scales, abs(predicted) / (abs(centers) + scales)
        features = np.stack(
            [np.ones_like(scaled), magnitude, scaled.clip(0), (-scaled).clip(0)], -1
        )
        if (mask := self.get_direction_mask()) is not None:
            features[:, mask, 1:] = 0
        return features

    def get_missing_input_mask(self) -> np.ndarray:
        return np.isnan(self._raw_inputs)

    def mask_each_input(self, indices: np.ndarray) -> TabularExamples:
        names = [column.name for column in self.preprocessor.columns]
        row_indices = np.tile(self.row_indices[indices], 1 + len(names))
        copy_index = pl.int_range(pl.len()) // max(len(indices), 1)
        frame = self.frame[row_indices].with_columns(
            pl.when(copy_index != index).then(name) for index, name in enumerate(names, 1)
        )
        return replace(self, frame=frame, row_indices=np.arange(len(row_indices)))

    @cached_property
    def unscaled(self) -> UnscaledExamples:
        job, preprocessor = self.job, self.preprocessor
        centers, scales = preprocessor.target_centers, preprocessor.target_scales
        return UnscaledExamples(
            extract_unscaled_inputs(job, preprocessor, self.frame, self.row_indices),
            tuple(column.source for column in get_input_columns(job)),
            lambda: self.unscaled_targets,
            lambda: describe_unscaled_columns(job, preprocessor, self.tables),
            lambda predicted, _: (predicted.astype(np.float64) - centers) / scales,
        )

    def drop_missing_targets(self) -> TabularExamples:
        return replace(self, row_indices=self.row_indices[~np.isnan(self.unscaled_targets).all(1)])

    @cached_property
    def unscaled_targets(self) -> np.ndarray:
        statistics, fold = self.preprocessor.statistics, self.preprocessor.fold
        return extract_targets(self.job, statistics, fold, self.frame, self.row_indices)

    @cached_property
    def _scaled_targets(self) -> np.ndarray:
        preprocessor = self.preprocessor
        scaled = (self.unscaled_targets - preprocessor.target_centers) / preprocessor.target_scales
        if preprocessor.has_declared_scales:
            scaled = scaled.clip(-2, 2)
        return scaled.astype(np.float32)

    @cached_property
    def _raw_inputs(self) -> np.ndarray:
        columns, indices = self.preprocessor.columns, self.row_indices
        by_column = np.empty((len(columns), len(self)), np.float32)
        for output, column in zip(by_column, columns, strict=True):
            series = self.frame[column.name]
            # A Polars gather costs more than copying a short column.
            is_short = len(series) < 20_000
            values = series.to_numpy()[indices] if is_short else series[indices].to_numpy()
            if isinstance(column, CategoryEncoding):
                values = column.find_codes(values)
            output[:] = values.clip(-_MAX_FLOAT32, _MAX_FLOAT32)
        return by_column.T

    @cached_property
    def _cached_inputs(self) -> np.ndarray | None:
        width = sum(column.width for column in self.preprocessor.columns)
        # One-hot inputs can take many times the table's memory, and are then encoded per batch.
        if 4 * len(self) * width > max(_MAX_CACHED_BYTES, 3 * self._raw_inputs.nbytes):
            return None
        inputs = np.empty((len(self), width), np.float32)
        for batch in self.iterate_batches():
            inputs[batch] = self._encode_inputs(self._raw_inputs[batch])
        return inputs

    def _encode_inputs(self, raw_inputs: np.ndarray) -> np.ndarray:
        encoded_columns = []
        for values, column in zip(raw_inputs.T, self.preprocessor.columns, strict=True):
            encoded_columns += column.encode_values(values)
        inputs = np.array(encoded_columns, np.float32).T.copy()
        inputs[np.isnan(inputs)] = 0
        return inputs
