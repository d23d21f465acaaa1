"""The forecast task: its settings, and how it creates datasets and joins predictions."""

from collections.abc import Mapping
from copy import replace
from datetime import timedelta
from math import ceil

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.values import SettingValues
from skerry.data.resampling import DAILY, Frequency
from skerry.data.standards import STANDARDS
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table, TableSchema
from skerry.datasets.calendar_cycles import CYCLE_PERIOD_SECONDS, compute_season_length
from skerry.errors import SkerryError
from skerry.tasks.base import OwnerPredictFunction, TablesPredictFunction, TaskCapabilities
from skerry.tasks.forecast import concatenation, fallbacks, lead_settings, site_calendars, staleness
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import FeatureSpec, find_coprime_stride
from skerry.tasks.forecast.featurizer import ForecastFeaturizer
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import ForecastPreprocessor
from skerry.tasks.series.spec import SECONDS_PER_DAY
from skerry.tasks.series.task import ColumnSettings, SeriesTask

MAX_INPUT_COUNT, MAX_OUTPUT_COUNT, MAX_LOOKBACK_STEPS = 5_000, 20_000, 1_000_000
_MAX_CALENDAR_PERIOD_DAYS = 366


class ForecastTask(SeriesTask[ForecastPreprocessor]):
    name = "forecast"
    capabilities = TaskCapabilities(
        metric="rmse", supports_personal_inputs=True, has_distribution=True
    )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.feature_spec = FeatureSpec(job)

    @property
    def featurizer(self) -> ForecastFeaturizer:
        return ForecastFeaturizer(self.feature_spec)

    def validate_job(self) -> None:
        super().validate_job()
        if not self.job.horizon:
            raise SkerryError("Say how far ahead to forecast, as in --horizon 24h.")
        lead_settings.validate_settings(self.job)

    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        if changes := lead_settings.resolve_columns(self.job, schemas):
            return {
                **changes,
                **ForecastTask(self.job.replace(**changes)).resolve_settings(schemas),
            }
        job, column_settings = self.job, self.resolve_column_settings(schemas)
        frequency = Frequency.parse(column_settings["every"])
        season = compute_season_length(frequency.seconds)
        is_season_a_week = season == 7 or (frequency.calendar and not frequency.calendar.is_monthly)
        season_count = 7 if frequency.seconds < SECONDS_PER_DAY else 4 if is_season_a_week else 2
        lookback = job.lookback or str(max(season_count * season, 4))
        cycles = [
            name for name, period in CYCLE_PERIOD_SECONDS.items() if period >= 2 * frequency.seconds
        ]
        settings = {
            **column_settings,
            "lookback": lookback,
            "fill": frequency.count_steps(lookback, "lookback") if job.fill is None else job.fill,
            "calendar": cycles if job.calendar is None else job.calendar,
            "stride": job.stride
            or _compute_default_stride(frequency.count_steps(job.horizon or "", "horizon"), season),
        }
        if job.origin_times:
            settings["stride"] = 1
        if job.standard and "AQI" in job.target and not job.privacy:
            settings["exceedance"] = (*job.exceedance, STANDARDS[job.standard].bad_above)
        _validate_size(spec := FeatureSpec(job.replace(**settings)))
        lead_settings.validate_resolved_settings(spec)
        return settings

    def resolve_column_settings(self, schemas: Mapping[str, TableSchema]) -> ColumnSettings:
        """Also restrict `every` to the days on which the owners have values."""
        job = self.job
        if not (calendar := site_calendars.resolve_calendar(job, schemas)):
            return super().resolve_column_settings(schemas)
        base_task = ForecastTask(
            job.replace(every=job.every and str(Frequency.parse(job.every).base))
        )
        settings = SeriesTask.resolve_column_settings(
            base_task,
            {owner: site_calendars.cap_frequency_at_daily(s) for owner, s in schemas.items()},
        )
        step = Frequency.parse(settings["every"])
        if step == DAILY or not (calendar.is_monthly or SECONDS_PER_DAY % step.fixed):
            settings["every"] = str(replace(step, calendar=calendar))
        return settings

    def create_dataset(self, table: Table) -> ForecastDataset:
        return ForecastDataset.from_table(self.feature_spec, table)

    def pool_datasets(self, datasets: Mapping[str, ForecastDataset]) -> ForecastDataset:
        panels = [dataset.panel for dataset in datasets.values()]
        return ForecastDataset(ForecastPanel.from_panels(panels))

    def gather_predictions(
        self, tables: Mapping[str, Table], predict: OwnerPredictFunction
    ) -> pl.DataFrame:
        return concatenation.gather_forecasts(self.job.target, tables, predict)

    def predict_input(
        self, tables: Mapping[str, Table], predict: TablesPredictFunction
    ) -> pl.DataFrame:
        forecasts = predict(tables)
        fallbacks.note_unused_future_rows(tables, self.job)
        forecasts = staleness.withhold_stale_forecasts(forecasts, tables, self.feature_spec)
        if self.job.has_lead_inputs:
            fallbacks.note_fallbacks(forecasts, self.job)
        return forecasts

    def select_request_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows that are more than `required_history` older than a site's origins."""
        origins = [
            pl.col(TIME_COLUMN).filter(pl.col(target).is_not_null()).max()
            for target in self.job.target
            if target in frame
        ]
        if not origins:
            return frame
        frequency, history = self.feature_spec.frequency, self.feature_spec.required_history
        if frequency.calendar:  # Its steps are unevenly spaced, so take the longest span.
            ticks = np.arange(_MAX_CALENDAR_PERIOD_DAYS) * (SECONDS_PER_DAY // frequency.fixed)
            step_count = history // timedelta(seconds=frequency.seconds)
            spans = frequency.to_timestamps(ticks) - frequency.to_timestamps(ticks - step_count)
            history = max(history, spans.max().item()) + timedelta(days=1)
        if self.job.origin_times:  # The origin may be a day before the last value.
            history += timedelta(days=1)
        cutoff = pl.min_horizontal(origins).over(SITE_COLUMN) - history
        return frame.filter((pl.col(TIME_COLUMN) >= cutoff).fill_null(True))


def _compute_default_stride(horizon: int, season_length: int) -> int:
    """Return the test origin stride. Long forecasts from adjacent origins are nearly redundant."""
    return find_coprime_stride(1 if horizon <= 48 else ceil(horizon / 24), season_length)


def _validate_size(spec: FeatureSpec) -> None:
    if (output_count := spec.horizon * spec.target_count) > MAX_OUTPUT_COUNT:
        raise SkerryError(
            f"The horizon times the targets makes {output_count:,} outputs; the most is "
            f"{MAX_OUTPUT_COUNT:,}. Shorten --horizon, or resample with --every."
        )
    if spec.lookback > MAX_LOOKBACK_STEPS:
        raise SkerryError(f"The longest lookback is {MAX_LOOKBACK_STEPS:,} steps. Shorten it.")
    if len(spec.inputs) > MAX_INPUT_COUNT:
        raise SkerryError(
            f"{len(spec.columns)} columns make {len(spec.inputs):,} inputs; the most is "
            f"{MAX_INPUT_COUNT:,}. Name the useful columns with --inputs."
        )
