"""A model that is loaded for serving, and an LRU cache of such models."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.conventions import ConventionSettings
from skerry.config.distribution import DistributionSettings
from skerry.config.nwp import AUXILIARY_PATH_SETTINGS, NwpSettings
from skerry.config.problem import TaskSettings
from skerry.config.reader_options import ReaderOptions
from skerry.config.series import SeriesSettings
from skerry.config.tables import TabularSettings
from skerry.data import names, resampling
from skerry.data.auxiliary_inputs import InputSources
from skerry.data.nwp_io.assembly import ValueBudget
from skerry.data.nwp_io.serialization import split_input_rows
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, RawTable, SourceEntry, Table
from skerry.errors import SkerryError, format_list
from skerry.inference import input_reader
from skerry.inference.predictor import Predictor
from skerry.protocol.models import ModelSchema
from skerry.serving import codecs
from skerry.serving.determinism_check import DeterminismGuard
from skerry.serving.limits import (
    MAX_CELLS_PER_ROW,
    MAX_SITE_COUNT,
    MAX_STEPS_PER_ROW,
    ServingLimits,
    enforce_size_limit,
)
from skerry.tasks.series.spec import SeriesSpec

_SCHEMA_SETTINGS = {
    name
    for group in (
        TaskSettings,
        DistributionSettings,
        ReaderOptions,
        SeriesSettings,
        TabularSettings,
        ConventionSettings,
    )
    for name in group.model_fields
} | (NwpSettings.model_fields.keys() - AUXILIARY_PATH_SETTINGS)


class LoadedModel:
    def __init__(self, name: str, version: int, predictor: Predictor) -> None:
        self.name, self.version, self.predictor = name, version, predictor
        estimator = predictor.estimator
        self._estimator = (
            DeterminismGuard(estimator) if predictor.job.has_custom_code else estimator
        )
        self._column_types = input_reader.get_expected_column_types(predictor.input_job)
        self._numeric_columns = [
            column for column, column_type in self._column_types.items() if column_type == "number"
        ]

    @property
    def schema(self) -> ModelSchema:
        job, preprocessor = self.predictor.input_job, self.predictor.pipeline.preprocessor
        settings = job.model_dump(mode="json", include=_SCHEMA_SETTINGS)
        columns: dict[str, str] = {**self._column_types}
        if job.domain:
            # The owners' boxes are omitted, because share recipients must not see the owners.
            domain = {**job.domain.model_dump(mode="json"), "boxes": {}}
            settings |= {"domain": domain, "rollout": job.rollout, "data_until": None}
            columns = {field.name: "field" for field in (*job.domain.channels, *job.domain.statics)}
        required = preprocessor.required_columns
        return ModelSchema(
            name=self.name,
            version=self.version,
            job=settings,
            columns=columns,
            required=[
                name for name in (columns if required is None else required) if name in columns
            ],
            classes=list(preprocessor.classes),
            usual=dict(preprocessor.get_typical_values()),
            personal=sorted(
                owner
                for owner, model in self.predictor.personal_models.items()
                if model.differs_from_shared
            ),
            owners=sorted(self.predictor.personal_models),
            training_end=self.predictor.training_end.round_to_month(),
        )

    def predict_from_body(
        self,
        body: bytes,
        media_type: str,
        owner: str | None,
        limits: ServingLimits,
        requested_job: Job | None = None,
    ) -> tuple[pl.DataFrame, int]:
        """Return the predictions for the request `body`, and its row count.

        `requested_job` is from `apply_distribution_request`.
        """
        job = self.predictor.input_job
        if self.predictor.task.capabilities.is_gridded:
            raise SkerryError("This model takes NetCDF, not rows.")
        max_value_count = MAX_CELLS_PER_ROW * limits.max_rows
        try:
            body, inputs = codecs.split_json_tables(body, media_type, limits)
            rows = codecs.decode_rows(body, media_type, job, self._column_types, limits)
            frame = rows.frame if isinstance(rows, RawTable) else rows
            if media_type.startswith(codecs.JSON_MEDIA_TYPE):
                codecs.validate_numeric_columns(frame, self._numeric_columns, job)
            for column in names.find_existing_columns(filter(None, [job.owner]), frame.columns):
                enforce_size_limit("owners", frame[column].n_unique(), MAX_SITE_COUNT)
            predict = partial(self._predict_tables, requested_job or self.predictor.job, limits)
            if SITE_COLUMN in frame:  # The Python client has the whole input, and sends a part.
                observations, nwp, attributes = split_input_rows(
                    frame, job, ValueBudget(max_value_count)
                )
                table = self._build_table_from_parsed_rows(observations)
                table = replace(table, nwp=nwp, site_attributes=attributes)
                tables = {owner or input_reader.DEFAULT_OWNER_NAME: table}
                self._validate_tables(tables, limits)
                return predict(input_reader.align_clocks(tables, job)), frame.height
            sources = InputSources(
                _build_source(rows, owner),
                inputs.get("nwp"),
                inputs.get("site_metadata"),
                max_value_count,
            )
            tables = self.predictor.read_tables(sources)
            self._validate_tables(tables, limits)
            return self.predictor.task.predict_input(tables, predict), frame.height
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise SkerryError(f"The rows cannot be read: {reason}.") from None

    def _predict_tables(
        self, job: Job, limits: ServingLimits, tables: Mapping[str, Table]
    ) -> pl.DataFrame:
        """Predict, unless the quantiles and probabilities would make the response too large."""
        if column_count := len(job.quantiles) + len(job.exceedance):
            spec = getattr(self.predictor.task, "feature_spec", None)
            row_count = sum(
                table.frame[SITE_COLUMN].n_unique() * spec.horizon if spec else table.frame.height
                for table in tables.values()
            )
            enforce_size_limit(
                "quantiles and probabilities in its response",
                row_count * len(job.target) * column_count,
                MAX_CELLS_PER_ROW * limits.max_rows,
            )
        return self.predictor.predict_tables(tables, self._estimator, job)

    def _build_table_from_parsed_rows(self, frame: pl.DataFrame) -> Table:
        """Build a table from `frame`, which the Python client has already parsed."""
        column_types = {
            name: column_type for name, column_type in self._column_types.items() if name in frame
        }
        for name in names.find_existing_columns(self.predictor.job.required_columns, frame.columns):
            column_types.setdefault(name, "text" if frame[name].dtype == pl.String else "number")
        dtypes = {
            name: pl.String if column_type == "text" else pl.Float64
            for name, column_type in column_types.items()
        }
        is_timed = self.predictor.task.capabilities.is_timed
        time_dtype = {TIME_COLUMN: pl.Datetime("us")} if is_timed or TIME_COLUMN in frame else {}
        utc = bool(getattr(frame.schema.get(TIME_COLUMN), "time_zone", None))
        dtypes = {SITE_COLUMN: pl.String, ROW_COLUMN: pl.get_index_type(), **time_dtype, **dtypes}  # type: ignore[dict-item]
        frame = pl.DataFrame(
            [frame[name].cast(column_type) for name, column_type in dtypes.items()]
        )
        if frame[SITE_COLUMN].has_nulls() or (is_timed and frame[TIME_COLUMN].has_nulls()):
            raise SkerryError("Each row needs a site and, for a forecast, a time.")
        if not is_timed:
            return Table(frame, column_types, utc=utc)
        frame = frame.sort(SITE_COLUMN, TIME_COLUMN)
        frequency = resampling.infer_frequency(frame)
        return Table(frame, column_types, str(frequency) if frequency else None, utc)

    def _validate_tables(self, tables: dict[str, Table], limits: ServingLimits) -> None:
        for table in tables.values():
            if not table.column_types.keys() & self._column_types.keys():
                raise SkerryError(
                    f"The model needs {format_list(self._column_types)}, and the rows have none."
                )
            for column in self._numeric_columns:
                if table.column_types.get(column) == "text":
                    raise SkerryError(
                        f"Column {column!r} holds text, but the model needs numbers there."
                    )
        if isinstance(spec := getattr(self.predictor.task, "feature_spec", None), SeriesSpec):
            _enforce_window_limits(spec, tables, limits)


def _enforce_window_limits(
    spec: SeriesSpec, tables: dict[str, Table], limits: ServingLimits
) -> None:
    """Limit the sites and the padded time steps, as a few rows can span a long period."""
    durations = np.concatenate([_compute_site_durations(table.frame) for table in tables.values()])
    enforce_size_limit("sites", len(durations), MAX_SITE_COUNT)
    padding = spec.site_padding * (len(durations) - 1)
    step_count = int(durations.sum() / spec.frequency.base.seconds) + padding
    enforce_size_limit("steps in its windows", step_count, MAX_STEPS_PER_ROW * limits.max_rows)


def _build_source(rows: pl.DataFrame | RawTable, owner: str | None) -> Any:
    source: Any = rows
    if isinstance(rows, RawTable):
        name = owner or input_reader.DEFAULT_OWNER_NAME
        source = SourceEntry(name, name, lambda: {"": replace(rows, name=name)}, name)
    return {owner: source} if owner else source


def _compute_site_durations(frame: pl.DataFrame) -> np.ndarray:
    """Return the seconds from each site's first row to its last. `frame` must be sorted."""
    seconds = frame[TIME_COLUMN].to_physical().to_numpy() / 1e6
    if frame[SITE_COLUMN][0] == frame[SITE_COLUMN][-1]:
        return seconds[-1:] - seconds[0]
    ends = frame[SITE_COLUMN].rle().struct["len"].to_numpy().cumsum().astype(np.int64)
    return seconds[ends - 1] - seconds[np.append(0, ends[:-1])]


class ModelCache:
    """An LRU cache in which loading a model does not block calls to cached models."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._models = capacity, OrderedDict[str, LoadedModel]()
        self._cache_lock, self._load_lock = threading.Lock(), threading.Lock()

    def get_or_load(self, key: str, load: Callable[[], LoadedModel]) -> LoadedModel:
        if model := self._find_cached_model(key):
            return model
        with self._load_lock:
            model = self._find_cached_model(key) or load()
            with self._cache_lock:
                self._models[key] = model
                if len(self._models) > self._capacity:
                    self._models.popitem(last=False)
        return model

    def evict_model(self, key: str) -> None:
        with self._cache_lock:
            self._models.pop(key, None)

    def __len__(self) -> int:
        return len(self._models)

    def _find_cached_model(self, key: str) -> LoadedModel | None:
        with self._cache_lock:
            if key in self._models:
                self._models.move_to_end(key)
            return self._models.get(key)
