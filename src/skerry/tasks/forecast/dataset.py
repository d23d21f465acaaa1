"""An owner's forecast dataset: the origins of each split, and forecasts from new data."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.model_registry import get_model_spec
from skerry.data.table import Table
from skerry.datasets.examples import SplitName
from skerry.errors import InsufficientHistoryError, format_list
from skerry.tasks.base import FALLBACK_COLUMN, NaiveModel, PredictFunction
from skerry.tasks.forecast import prediction_origins, site_calendars
from skerry.tasks.forecast.examples import ForecastExamples
from skerry.tasks.forecast.fallbacks import build_fallback_labels
from skerry.tasks.forecast.feature_spec import FeatureSpec, find_coprime_stride
from skerry.tasks.forecast.input_screening import note_resized_sites, screen_inputs
from skerry.tasks.forecast.naive import NaiveForecaster
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import ForecastPreprocessor
from skerry.tasks.forecast.scoring import ForecastFold, ForecastTestSet, build_long_frame
from skerry.tasks.forecast.windows import ForecastWindows
from skerry.tasks.series.dataset import SeriesDataset
from skerry.tasks.series.panel import SiteBoundaries

_MIN_VALIDATION_ORIGINS, _MAX_VALIDATION_ORIGINS = 12, 64
_MIN_PER_TARGET_ORIGINS, _OUTPUTS_PER_STRIDE_STEP = 500, 500


class ForecastDataset(SeriesDataset[ForecastPanel, ForecastPreprocessor]):
    @classmethod
    def from_table(cls, spec: FeatureSpec, table: Table) -> Self:
        dataset = cls(ForecastPanel.from_table(spec, table), table)
        if spec.job.future_covariates:  # Rows for the future must not move the split.
            panel = dataset.panel
            if len(observed := np.flatnonzero(~np.isnan(panel.observed_targets).all(0))):
                dataset.tick_range = panel.tick_range[0], int(panel.get_ticks(observed).max())
        return dataset

    def with_inputs(self, job: Job) -> Self:
        assert self.table
        return self.from_table(FeatureSpec(job), self.table)

    def build_examples(
        self,
        preprocessor: ForecastPreprocessor,
        *,
        target: int | None = None,
        validating: bool = False,
    ) -> dict[SplitName, ForecastExamples]:
        formats = {get_model_spec(name).input_format for name in self.job.model_names}
        windows = self.split_windows(
            self.panel.get_site_boundaries(preprocessor.split, validating=validating),
            preprocessor.outlier_limits,
            is_per_target=preprocessor.is_per_target,
            is_windowed=formats <= {"windows"},
            target=target,
        )
        return _scale_windows(windows, preprocessor)

    def build_test_set(
        self, preprocessors: Sequence[ForecastPreprocessor], *, validating: bool = False
    ) -> ForecastTestSet:
        folds = []
        for preprocessor in preprocessors:
            boundaries = self.panel.get_site_boundaries(preprocessor.split, validating=validating)
            windows = self.split_windows(
                boundaries, preprocessor.outlier_limits, is_per_target=preprocessor.is_per_target
            )
            folds.append(ForecastFold(_scale_windows(windows, preprocessor), boundaries))
        return ForecastTestSet(folds, self.is_utc)

    def fit_naive_model(
        self, preprocessor: ForecastPreprocessor, scored: NaiveModel | None = None
    ) -> NaiveForecaster:
        if isinstance(scored, NaiveForecaster):
            return scored.refit_climatology(self.panel)
        return self.build_test_set([preprocessor]).naive_forecaster

    def split_windows(
        self,
        boundaries: SiteBoundaries,
        outlier_limits: np.ndarray | None,
        *,
        is_per_target: bool,
        is_windowed: bool = False,
        target: int | None = None,
    ) -> dict[SplitName, ForecastWindows]:
        """Return each split's windows. `is_windowed` means that every model is a series network."""
        panel, spec, origins = self.panel, self.panel.spec, self.panel.origin_positions
        if target is not None:
            origins = origins[~np.isnan(panel.observed_targets[target, origins])]
        ticks, sites = panel.get_ticks(origins), panel.get_site_indices(origins)

        def select_period_windows(split_name: SplitName) -> ForecastWindows:
            starts, stops = boundaries.get_period(split_name)
            min_strides = self._compute_origin_strides(
                split_name, stops - starts, is_per_target, is_windowed
            )
            strides = np.array(
                [find_coprime_stride(stride, spec.season_length) for stride in min_strides.tolist()]
            )
            # No output crosses a boundary, but an origin may be the step before one.
            mask = (ticks >= starts[sites] - 1) & (ticks < stops[sites] - 1)
            mask &= (ticks - starts[sites]) % strides[sites] == 0
            return ForecastWindows(panel, origins[mask], outlier_limits, stops, target)

        test_offsets = ticks - boundaries.test_start[sites]
        is_test = (test_offsets >= 0) & (test_offsets % (self.job.stride or 1) == 0)
        is_test &= ticks + spec.horizon < boundaries.end[sites]
        splits: dict[SplitName, ForecastWindows] = {
            "train": select_period_windows("train"),
            "valid": select_period_windows("valid"),
            "test": ForecastWindows(panel, origins[is_test], outlier_limits, target=target),
            "all": select_period_windows("all"),
        }
        if self.job.has_lead_inputs:
            splits["past"] = select_period_windows("past")
        return splits

    def predict(self, preprocessor: ForecastPreprocessor, predict: PredictFunction) -> pl.DataFrame:
        """Forecast each target at each site from the last step at which it was observed.

        Sites with too short a history are omitted. Raise InsufficientHistoryError if all are.
        """
        self.validate_inference_data(preprocessor)
        assert self.table
        site_calendars.note_off_calendar_rows(self.table, self.panel.spec)
        panel, spec, frames = screen_inputs(self.panel, preprocessor), self.panel.spec, []
        has_several_targets = spec.target_count > 1
        min_length = min(spec.lookback, spec.season_length)
        if not spec.lookback:
            panel, origins = prediction_origins.locate_origins_without_history(panel)
        for index, target in enumerate(self.job.target):
            if spec.lookback:
                origins = prediction_origins.find_last_origins(panel, index, min_length)
            windows = ForecastWindows(panel, origins, preprocessor.outlier_limits)
            examples = ForecastExamples(windows, preprocessor)
            note_resized_sites(examples, target)
            predicted = predict(examples)
            frame = build_long_frame(panel, origins, predicted, self.is_utc)
            if self.job.has_lead_inputs:
                labels = build_fallback_labels(examples.get_lead_windows())
                frame = frame.with_columns(labels.alias(FALLBACK_COLUMN))
            frames.append(frame.filter(target=target) if has_several_targets else frame)
        if has_several_targets:
            frame = pl.concat(frames).sort("site", maintain_order=True)
        if frame.is_empty():
            at_times = f" up to {format_list(self.job.origin_times)}" * bool(self.job.origin_times)
            raise InsufficientHistoryError(
                f"a forecast needs at least {min_length} steps of {format_list(self.job.target)}"
                f"{at_times}, and uses the last {spec.lookback}. Bring more of the past for "
                f"{format_list([site.site for site in panel.sites])}."
            )
        return site_calendars.drop_unobserved_days(frame, panel)

    def _compute_origin_strides(
        self, split_name: SplitName, lengths: np.ndarray, is_per_target: bool, is_windowed: bool
    ) -> np.ndarray:
        """Return each site's origin stride, given the `lengths` of its period in steps.

        Adjacent origins are correlated, so expensive examples are subsampled.
        """
        if self.job.origin_times:
            return np.ones_like(lengths)
        if is_windowed and split_name == "valid":
            return np.clip(
                self.job.stride or 1,
                lengths // _MAX_VALIDATION_ORIGINS,
                lengths // _MIN_VALIDATION_ORIGINS,
            )
        if is_per_target and not is_windowed:
            output_count = self.panel.spec.target_count * self.panel.spec.horizon
            is_validation = split_name == "valid"
            min_origins = _MAX_VALIDATION_ORIGINS if is_validation else _MIN_PER_TARGET_ORIGINS
            return np.minimum(output_count // _OUTPUTS_PER_STRIDE_STEP, lengths // min_origins)
        return np.ones_like(lengths)


def _scale_windows(
    splits: dict[SplitName, ForecastWindows], preprocessor: ForecastPreprocessor
) -> dict[SplitName, ForecastExamples]:
    return {name: ForecastExamples(windows, preprocessor) for name, windows in splits.items()}
