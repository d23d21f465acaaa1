"""The impute task: its settings, and how it creates datasets and joins predictions."""

from collections.abc import Mapping
from math import ceil
from typing import ClassVar

import polars as pl

from skerry.config import Job
from skerry.config.imputation import ImputationSettings
from skerry.config.model_registry import get_model_spec
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data.table import Table, TableSchema
from skerry.errors import SkerryError, format_list
from skerry.tasks.base import OwnerPredictFunction, TaskCapabilities
from skerry.tasks.impute import filling
from skerry.tasks.impute.dataset import ImputationDataset
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.featurizer import ImputationFeaturizer
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.series.panel import Panel
from skerry.tasks.series.spec import SECONDS_PER_DAY
from skerry.tasks.series.task import SeriesTask

MAX_VARIABLE_COUNT, MAX_OUTPUT_COUNT, MAX_STEP_COUNT = 200, 20_000, 100_000
_DEFAULT_MASK_FRACTION, _MAX_DEFAULT_OUTAGE_STEPS = 0.25, 288
_DEFAULT_LOOKBACK_SEASONS = 14
"""The context around a gap for a model of single steps."""


class ImputationTask(SeriesTask[ImputationPreprocessor]):
    name = "impute"
    capabilities = TaskCapabilities(metric="rmse", fills_input=True)
    default_settings: ClassVar[SettingValues] = {"model": "linear"}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.feature_spec = ImputationSpec(job)

    @property
    def featurizer(self) -> ImputationFeaturizer:
        return ImputationFeaturizer(self.feature_spec)

    def validate_job(self) -> None:
        super().validate_job()
        job = self.job
        reject_unused_settings(
            job, ["horizon", "stride", "folds"], "an imputer is scored on every hidden cell"
        )
        forecast_settings = ["fill", "outliers", "scaling", "rolling", "calendar"]
        reject_unused_settings(job, forecast_settings, "that shapes the inputs of a forecast")
        if job.hide == 0 and not job.outages:
            raise SkerryError("--hide 0 leaves nothing to score. Raise it, or add --outages 24h.")
        if len({get_model_spec(name).input_format == "windows" for name in job.model_names}) > 1:
            raise SkerryError(
                f"Models {format_list(job.model_names)} cannot be blended to fill gaps: some fill "
                "whole windows, and some one step at a time. Try each with `skerry compare`."
            )

    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        column_settings = self.resolve_column_settings(schemas)
        job = self.job.replace(**column_settings)
        outage_length = _compute_default_outage_length(ImputationSpec(job))
        if job.hide is None and job.outages is None:
            job = job.replace(hide=_DEFAULT_MASK_FRACTION, outages=job.longest_gap or outage_length)
        spec = ImputationSpec(job)
        # A network that is scored on single masked cells, as in papers, also trains only on those.
        gap_length = max(
            spec.max_random_gap_length, 0 if spec.is_windowed else ceil(outage_length / 2)
        )
        job = job.replace(longest_gap=job.longest_gap or job.outages or gap_length)
        job = job.replace(lookback=job.lookback or _compute_default_lookback(ImputationSpec(job)))
        _validate_size(ImputationSpec(job))
        gap_settings = job.model_dump(include={*ImputationSettings.model_fields, "lookback"})
        return {**column_settings, **gap_settings}

    def create_dataset(self, table: Table) -> ImputationDataset:
        return ImputationDataset(Panel.from_table(self.feature_spec, table), table)

    def pool_datasets(self, datasets: Mapping[str, ImputationDataset]) -> ImputationDataset:
        panels = [dataset.panel for dataset in datasets.values()]
        return ImputationDataset(Panel.from_panels(panels))

    def gather_predictions(
        self, tables: Mapping[str, Table], predict: OwnerPredictFunction
    ) -> pl.DataFrame:
        targets = self.job.target
        if not any(target in table.column_types for table in tables.values() for target in targets):
            raise SkerryError(f"The model fills {format_list(targets)}, and the rows have none.")
        frames = [predict(owner, table) for owner, table in tables.items()]
        return filling.concatenate_imputed_frames(frames, targets[0])

    def merge_response(self, response: pl.DataFrame, table: Table) -> pl.DataFrame:
        return filling.join_unsent_columns(response, table, self.job.target[0])


def _compute_default_outage_length(spec: ImputationSpec) -> int:
    """Return a step count: two days of sub-daily data, a week of daily data, or else four steps."""
    if spec.frequency.seconds < SECONDS_PER_DAY:
        return min(2 * spec.season_length, _MAX_DEFAULT_OUTAGE_STEPS)
    return 7 if spec.frequency.seconds == SECONDS_PER_DAY else 4


def _compute_default_lookback(spec: ImputationSpec) -> int:
    if spec.is_windowed:
        return max(4 * min(spec.season_length, 180), 2 * spec.max_gap_length, 16)
    return min(_DEFAULT_LOOKBACK_SEASONS * spec.season_length, MAX_STEP_COUNT)


def _validate_size(spec: ImputationSpec) -> None:
    lengths = {
        "lookback": spec.lookback,
        "outages": spec.max_outage_length,
        "longest-gap": spec.max_gap_length,
    }
    for flag, step_count in lengths.items():
        if step_count > MAX_STEP_COUNT:
            raise SkerryError(f"--{flag} is at most {MAX_STEP_COUNT:,} steps. Shorten it.")
    if len(spec.variables) > MAX_VARIABLE_COUNT:
        raise SkerryError(
            f"An imputer reads at most {MAX_VARIABLE_COUNT} columns, not {len(spec.variables):,}. "
            "Name the useful ones with --inputs."
        )
    if not spec.is_windowed:
        return
    if (output_count := spec.target_count * spec.lookback) > MAX_OUTPUT_COUNT:
        raise SkerryError(
            f"The window times the targets makes {output_count:,} outputs; the most is "
            f"{MAX_OUTPUT_COUNT:,}. Shorten --lookback, or use --model linear."
        )
    if spec.lookback <= spec.max_gap_length:
        raise SkerryError(
            f"A window of {spec.lookback} steps cannot span a gap of {spec.max_gap_length}. "
            "Lengthen --lookback, or shorten --outages or --longest-gap."
        )
