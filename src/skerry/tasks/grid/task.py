"""The grid task: its settings, its datasets and its overall scores."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any, ClassVar

from skerry.config import Job
from skerry.config.boosting import BoostingSettings
from skerry.config.imputation import ImputationSettings
from skerry.config.model_registry import MODELS
from skerry.config.series import SeriesSettings
from skerry.config.tables import TabularSettings
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data import grids
from skerry.data.table import Dataset, TableSchema
from skerry.datasets.grid import regions, scoring
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.records import GridPreprocessor, GridStatistics
from skerry.datasets.grid.regions import Region
from skerry.datasets.grid.schema import require_grid_schemas, resolve_grid_settings
from skerry.datasets.time_splits import TimeSplit, TimeSplitter
from skerry.errors import SkerryError, format_list, require_dependency
from skerry.storage.serialization import Arrays
from skerry.tasks.base import Task, TaskCapabilities
from skerry.tasks.grid.dataset import GridDataset
from skerry.tasks.grid.featurizer import GridFeaturizer

GRID_MODEL_NAMES = [name for name, spec in MODELS.items() if spec.input_format == "grid"]
_PRETRAINING_EXCLUDED_SETTINGS = ("pretrain", "method", "server_lr", "data_from", "data_until")


class GridForecastTask(Task[TimeSplit, GridStatistics, GridPreprocessor]):
    name = "grid"
    capabilities = TaskCapabilities(
        metric="rmse", is_gridded=True, baselines=("climatology",), verdict_setting="federated-own"
    )
    default_settings: ClassVar[SettingValues] = {"model": "fourcastnet", "method": "scaffold"}

    @property
    def splitter(self) -> TimeSplitter:
        return TimeSplitter(self.job)

    @property
    def featurizer(self) -> GridFeaturizer:
        return GridFeaturizer(GridSpec(self.job))

    def validate_job(self) -> None:
        job = self.job
        require_dependency("xarray", "grid", "Task grid")
        table_settings = {
            *TabularSettings.model_fields,
            *SeriesSettings.model_fields,
            *ImputationSettings.model_fields,
        }
        unused = sorted(table_settings - {"train_fraction"} | set(BoostingSettings.model_fields))
        reject_unused_settings(job, unused, "grids have no use for that")
        reject_unused_settings(job, ["folds"], "a grid has one test period")
        reject_unused_settings(job, ["owners"], "a grid's owners are its --regions")
        reject_unused_settings(job, ["predictions"], "`skerry predict` writes a grid's fields")
        reject_unused_settings(job, ["privacy"], "a grid's mean fields leave without noise")
        if not job.pretrain:
            reject_unused_settings(job, ["pretrain_rounds"], "there is no --pretrain")
        if job.start_from:
            reject_unused_settings(
                job, ["pretrain"], "--start-from already gives the first weights"
            )
        if job.pretrain:
            reject_unused_settings(job, ["frozen", "private"], "those would not be pre-trained")
        if job.region_mask:
            reject_unused_settings(job, ["regions"], "--region-mask already gives the owners")
        if job.model not in GRID_MODEL_NAMES:
            raise SkerryError(f"Task grid takes one of the models {format_list(GRID_MODEL_NAMES)}.")
        if "ensemble" in ",".join([job.method, *job.beside]):
            raise SkerryError("A region's own model knows no other region, so it has no ensemble.")
        if not job.horizon:
            raise SkerryError("Say how far ahead to forecast, as in --horizon 5d.")
        regions.parse_regions(job.regions)

    def read_dataset(self, source: Any) -> Dataset[Region]:
        return regions.read_regions(self.job, source)

    def resolve_column_names(
        self, typed_names: Sequence[str], schemas: Mapping[str, TableSchema], setting: str
    ) -> list[str]:
        available = [
            grids.Channel(*values)
            for schema in require_grid_schemas(schemas).values()
            for values in (*schema.channels, *schema.statics)
        ]
        channels = grids.resolve_channels(typed_names, available, setting)
        return list(dict.fromkeys(channel.name for channel in channels))

    def resolve_settings(self, schemas: Mapping[str, TableSchema]) -> SettingValues:
        if self.job.pretrain:
            self.job.resolve_pretraining_path()
        settings = resolve_grid_settings(self.job, require_grid_schemas(schemas))
        GridSpec(self.job.replace(**settings)).validate_example_size()
        return settings

    def create_dataset(self, table: Region) -> GridDataset:
        return GridDataset(GridSpec(self.job), table)

    def pool_datasets(self, datasets: Mapping[str, GridDataset]) -> GridDataset:
        region = next(iter(datasets.values())).region
        if region.simulated_domain:
            region = Region(region.simulated_domain.grid, "", region.public)
        return self.create_dataset(region)

    def create_pretraining_dataset(
        self, statistics: GridStatistics
    ) -> tuple[GridDataset, GridStatistics]:
        """Return the public data and its statistics, which end where owners' validation starts."""
        job = self.job
        defaults = {name: Job.model_fields[name].default for name in _PRETRAINING_EXCLUDED_SETTINGS}
        public_job = job.replace(**defaults, rollout=1, rounds=job.pretrain_rounds or job.rounds)
        try:
            grid = grids.read_grid(
                job.resolve_pretraining_path(), public_job, targets=job.target, inputs=job.inputs
            )
            if grid.frequency != job.every:
                raise SkerryError(f"Its steps are {grid.frequency}, and the owners' {job.every}.")
            dataset = GridDataset(GridSpec(public_job), Region(GridSpec(job).align_grid(grid)))
        except SkerryError as error:
            raise SkerryError(f"Cannot pre-train on {job.pretrain}: {error}") from None
        start, last_tick = dataset.tick_range
        end = min(last_tick + 1, statistics.split.valid_start)
        valid_start = end - (end - start) // 10
        split = replace(
            statistics.split,
            start=start,
            train_end=valid_start,
            valid_start=valid_start,
            test_start=end,
            end=end,
        )
        return dataset, replace(statistics, split=split, monitored_lead=0)

    def compute_overall_scores(self, totals: Arrays) -> Arrays:
        return scoring.stack_scores(map(scoring.compute_grid_scores, totals["sums"]))
