"""A trained model as users keep it: the `model/` directory of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.distribution import Numbers
from skerry.data.auxiliary_inputs import InputSources
from skerry.data.grids import Grid
from skerry.data.site_metadata import AttributesByOwner
from skerry.data.table import Table
from skerry.data.time_cutoff import AsOf
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.inference.as_of import TrainingEnd, get_grid_end_time
from skerry.inference.auxiliary_inputs import complete_site_attributes, reject_grid_inputs
from skerry.inference.distribution_request import apply_distribution_request
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.inference.input_reader import DEFAULT_OWNER_NAME, InputReader
from skerry.inference.model_files import (
    MANIFEST_FILE,
    StoredModel,
    read_model_files,
    write_model_files,
)
from skerry.inference.personal_model import PersonalModel
from skerry.models.base import Estimator
from skerry.models.custom import packaging
from skerry.storage.serialization import Arrays
from skerry.tasks import create_task
from skerry.tasks.base import FALLBACK_COLUMN, AnyOwnerDataset, AnyTask


@dataclass(frozen=True)
class Predictor:
    job: Job
    shared_pipeline: FittedPipeline | None
    """None for an author that the hub gave no weights."""
    personal_models: Mapping[str, PersonalModel]
    """By owner, for those that gained from one."""
    node_owner: str | None = None
    """At a node, its owner, to which all input rows belong."""
    owners: tuple[str, ...] = ()
    """The owners of the run, whose files are recognized by name."""
    site_attributes: AttributesByOwner = field(default_factory=dict)
    """The attributes and positions of the training sites that the model used."""

    @property
    def pipeline(self) -> FittedPipeline:
        if self.shared_pipeline is None:
            raise SkerryError(
                "This model's weights stayed on the hub, as its job did not set download. Call it "
                "there: `skerry models` lists it, and `skerry predict NAME PATH --hub DIR` uses it."
            )
        return self.shared_pipeline

    @cached_property
    def task(self) -> AnyTask:
        return create_task(self.job)

    @cached_property
    def estimator(self) -> Estimator[Any]:
        return self.pipeline.build_estimator(self.job)

    @cached_property
    def input_job(self) -> Job:
        """The job with every input that the shared model or an owner's own model reads."""
        job = self.job
        for personal in self.personal_models.values():
            if personal.local_pipeline:
                job = personal.local_pipeline.personal_inputs.extend_job(job)
        return job

    @cached_property
    def training_end(self) -> TrainingEnd:
        return TrainingEnd.from_split(self.job, self.pipeline.preprocessor.statistics.split)

    def predict(
        self,
        source: Any,
        *,
        nwp: Any = None,
        site_metadata: Any = None,
        quantiles: Numbers | None = None,
        exceedance: Numbers | None = None,
        as_of: AsOf = None,
    ) -> Any:
        """Predict for new data, with an owner's personal model if it has one."""
        job = apply_distribution_request(self.job, quantiles, exceedance)
        if not self.task.capabilities.is_gridded:
            tables = self.read_tables(InputSources(source, nwp, site_metadata), as_of)
            return self.task.predict_input(tables, partial(self.predict_tables, job=job))
        reject_grid_inputs(nwp, site_metadata)
        from skerry.inference.grid_inference import read_initial_conditions

        until = get_grid_end_time(self.job, as_of, self.training_end)
        return self.forecast_grid(read_initial_conditions(self.job, source, until))

    def read_tables(self, source: Any, as_of: AsOf = None) -> dict[str, Table]:
        """Read each owner's new rows as in training, however few they are."""
        return self._input_reader.read_tables_as_of(source, as_of, self.training_end)

    def predict_tables(
        self,
        tables: Mapping[str, Table],
        estimator: Estimator[Any] | None = None,
        job: Job | None = None,
    ) -> pl.DataFrame:
        """Predict for what `read_tables` returned. A server may pass a guarded `estimator`.

        `job` is from `apply_distribution_request`, if the caller chose its own columns.
        """

        def predict_owner(owner: str, table: Table) -> pl.DataFrame:
            personal = self.personal_models.get(self.node_owner or owner)
            try:
                frame = self._predict_dataset(
                    self.task.create_dataset(table), personal, estimator, job or self.job
                )
            except SkerryError as error:
                error.args = (f"Cannot predict for {owner}: {error}",)
                raise
            model_type = self._get_model_type(personal)
            owner_column, model_column = (
                pl.Series(name, [value]).new_from_index(0, len(frame))
                for name, value in (("owner", owner), ("model", model_type))
            )
            if FALLBACK_COLUMN in frame:
                model_column = frame.drop_in_place(FALLBACK_COLUMN).fill_null(model_type)
            return pl.DataFrame([owner_column, *frame, model_column.alias("model")])

        tables = complete_site_attributes(tables, self.job, self.site_attributes)
        return self.task.gather_predictions(tables, predict_owner)

    def forecast_grid(self, grid: Grid, owner: str | None = None) -> Any:
        """Return every channel at every lead from the newest fields of `grid`, as a CF dataset."""
        from skerry.datasets.grid.regions import Region
        from skerry.inference.grid_inference import build_forecast_dataset, infer_grid_owner

        personal = self.personal_models.get(self.node_owner or owner or infer_grid_owner(grid))
        estimator = self.estimator
        try:
            dataset = self.task.create_dataset(Region(grid, ""))
            forecast = self._predict_dataset(dataset, personal, estimator, self.job)
        except SkerryError as error:
            raise SkerryError(f"Cannot predict: {error}") from None
        return build_forecast_dataset(grid, forecast).assign_attrs(
            source=f"Skerry {self.job.model}", model="personal" if personal else "shared"
        )

    def save(self, directory: Path) -> None:
        shared = self.shared_pipeline
        exports = self.estimator.export_files(shared.model) if shared else {}
        stored = StoredModel(
            self.job,
            shared,
            self.personal_models,
            self.node_owner,
            self.owners,
            self.site_attributes,
        )
        write_model_files(directory, stored, exports)

    @classmethod
    def load(cls, directory: Path, custom_model: Any = None) -> Self:
        """Load a run's directory or its `model/`. `custom_model` replaces the stored code."""
        directory = directory if (directory / MANIFEST_FILE).exists() else directory / "model"
        if not (directory / MANIFEST_FILE).exists():
            raise SkerryError(
                f"{directory.parent} holds no trained model. Give the folder that `skerry run` "
                "wrote."
            )
        try:
            stored = read_model_files(directory)
            if custom_model is not None:
                stored = stored._replace(job=packaging.replace_model_code(stored.job, custom_model))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SkerryError(f"The model in {directory} is damaged: {error}.") from None
        return cls(*stored)

    @cached_property
    def _input_reader(self) -> InputReader:
        typical_values = self.pipeline.preprocessor.get_typical_values()
        is_timed = self.task.capabilities.is_timed
        owners = ({*self.owners} - {DEFAULT_OWNER_NAME}) | {*self.personal_models}
        return InputReader(self.input_job, typical_values, is_timed, owners, self.site_attributes)

    def _get_model_type(self, personal: PersonalModel | None) -> str:
        if personal and (personal.local_pipeline or personal.naive_model):
            return "personal"
        model = personal and personal.model
        if (model or self.pipeline.model).is_naive:
            return "naive"
        return "personal" if model else "shared"

    def _predict_dataset(
        self,
        dataset: AnyOwnerDataset,
        personal: PersonalModel | None,
        estimator: Estimator[Any] | None,
        job: Job,
    ) -> Any:
        shared, estimator = self.pipeline, estimator or self.estimator
        personal = personal or PersonalModel()
        # A dataset asks for the same rows in the same order under either preprocessor.
        local_batches: list[np.ndarray] = []
        if local := personal.local_pipeline:

            def predict_local_batch(examples: Examples) -> Arrays:
                outputs = local.predict_examples(self.job, examples)
                local_batches.append(outputs["predicted"])
                return outputs

            local.personal_inputs.extend_dataset(dataset).predict(
                local.preprocessor, predict_local_batch
            )

        def predict_batch(examples: Examples) -> Arrays:
            local_predictions = local_batches.pop(0) if local else None
            return personal.predict_examples(job, shared, examples, local_predictions, estimator)

        return dataset.predict(shared.preprocessor, predict_batch)
