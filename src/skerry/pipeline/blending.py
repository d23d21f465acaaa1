"""Blending a served model with an owner's private model, on the owner's validation data."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.distribution import Numbers
from skerry.data.clocks import align_clock
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError
from skerry.inference.input_reader import DEFAULT_OWNER_NAME
from skerry.inference.predictor import Predictor
from skerry.pipeline import job_resolution
from skerry.pipeline.run import Run
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.records import TabularPreprocessor
from skerry.tasks.tables.scoring import build_class_columns

_MAX_WINDOW_COUNT, _MAX_ROW_COUNT = 200, 50_000
_JOIN_KEYS = ("site", "row", "origin", "time", "target")


@dataclass(frozen=True)
class BlendedPredictor:
    shared: Any
    private: Predictor
    weights: dict[str, float]
    """By target, the private model's weight, from 0 to 1."""
    errors: dict[str, dict[str, float]]
    """By target, the validation RMSE of `shared`, `private` and `blend`."""

    def predict(
        self, source: Any, *, quantiles: Numbers | None = None, exceedance: Numbers | None = None
    ) -> pl.DataFrame:
        """Predict for one owner's files or frames. Every numeric column gets the same weights."""
        job = self.private.job.override_distribution(quantiles, exceedance)
        source = {_get_owner_name(self.private): source}
        private, shared = _align_predictions(
            *(
                model.predict(source, quantiles=job.quantiles, exceedance=job.exceedance)
                for model in (self.private, self.shared)
            )
        )
        weight = private["target"].replace_strict(self.weights, return_dtype=pl.Float64)
        names = [
            name for name, dtype in private.schema.items() if dtype.is_float() and name in shared
        ]
        blended = private.with_columns(
            *((weight * private[name] + (1 - weight) * shared[name]).alias(name) for name in names),
            model=pl.lit("blend"),
        )
        preprocessor = self.private.pipeline.preprocessor
        if not (isinstance(preprocessor, TabularPreprocessor) and preprocessor.classes):
            return blended
        columns = build_class_columns(_extract_predicted_values(blended), preprocessor)
        return blended.with_columns(
            pl.Series(name, values[:, 0]) for name, values in columns.items()
        )


def blend(shared: Any, private: Run | Predictor, validation: Any) -> BlendedPredictor:
    """Return the weighted mean of two models that has the least squared error on `validation`.

    `shared` is a served model, which is sent only its own columns. `private` may use any column.
    A model that was trained on the validation rows would get too much weight, so a forecast
    excludes the training period of `private`.
    """
    private = private.predictor if isinstance(private, Run) else private
    job, classes = private.job, list(private.pipeline.preprocessor.classes)
    if job.task not in ("forecast", "regress", "classify"):
        raise SkerryError(f"Only forecasts and tables can be blended, not task {job.task}.")
    if job.direction_targets:
        raise SkerryError(f"Models of the direction {job.direction_targets[0]} cannot be blended.")
    shared_problem = (shared.job.task, shared.job.target, shared.schema.classes)
    if (job.task, job.target, classes) != shared_problem:
        raise SkerryError("To be blended, models need the same task, targets and classes.")
    owner, is_forecast = _get_owner_name(private), job.task == "forecast"
    _validate_conventions(job, shared.job)
    full_table = job_resolution.read_job_dataset(job, {owner: validation}).tables[owner]
    full_table = align_clock(full_table, job)
    tables = [full_table, shared.read({owner: validation})[owner]]
    if is_forecast:
        split = cast(TimeSplit, private.pipeline.preprocessor.statistics.split)
        tables = _sample_windows(tables, [FeatureSpec(job), FeatureSpec(shared.job)], split)
    else:
        tables = [replace(table, frame=table.frame[-_MAX_ROW_COUNT:]) for table in tables]
    private_frame, shared_frame = _align_predictions(
        private.predict_tables({owner: tables[0]}), shared.apply({owner: tables[1]})
    )
    observed = (
        _get_forecast_targets(full_table, private_frame)
        if is_forecast
        else _get_tabular_targets(private, tables[0], private_frame)
    )
    private_errors = _extract_predicted_values(private_frame) - observed
    shared_errors = _extract_predicted_values(shared_frame) - observed
    is_finite = np.isfinite(private_errors + shared_errors).all(1)
    weights, errors = {}, {}
    for target in job.target:
        mask = (private_frame["target"] == target).to_numpy() & is_finite
        if not mask.any():
            raise SkerryError(f"The validation data has no {target} that both models predict.")
        weights[target], errors[target] = _fit_weight(
            private_errors[mask].ravel(), shared_errors[mask].ravel()
        )
    return BlendedPredictor(shared, private, weights, errors)


def _validate_conventions(private_job: Job, shared_job: Job) -> None:
    if not ((private := private_job.conventions) and (shared := shared_job.conventions)):
        return
    for target in private_job.target:
        if len({private.units.get(target), shared.units.get(target)} - {None, ""}) > 1:
            raise SkerryError(
                f"The two models predict {target} in different units. Train the private one with "
                f"--units '{target}={shared.units[target]}'."
            )
    if private_job.task == "forecast" and private.is_utc != shared.is_utc:
        raise SkerryError(
            "The two models have different clocks. Train the private one on times "
            f"{'with' if shared.is_utc else 'without'} a UTC offset."
        )


def _fit_weight(
    private_errors: np.ndarray, shared_errors: np.ndarray
) -> tuple[float, dict[str, float]]:
    """Return the private model's least-squares weight, and the RMSE of each model and the blend."""
    difference = shared_errors - private_errors
    weight = float(np.clip(shared_errors @ difference / (difference @ difference or 1), 0, 1))
    errors_by_model = {
        "shared": shared_errors,
        "private": private_errors,
        "blend": weight * private_errors + (1 - weight) * shared_errors,
    }
    return weight, {
        name: float(np.sqrt(np.mean(errors**2))) for name, errors in errors_by_model.items()
    }


def _get_owner_name(private: Predictor) -> str:
    owners = list(private.personal_models)
    return owners[0] if len(owners) == 1 else DEFAULT_OWNER_NAME


def _align_predictions(
    private: pl.DataFrame, shared: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of `private` and `shared` that have the same keys, in the same order."""
    if "row" in private and private.height == shared.height:
        return private, shared
    keys = [key for key in _JOIN_KEYS if key in private]
    common = private.join(shared.select(keys), keys, "semi", maintain_order="left")
    if common.is_empty():
        raise SkerryError("The two models predict no case in common. Give both the same --site.")
    return common, common.select(keys).join(shared, keys, maintain_order="left")


def _extract_predicted_values(frame: pl.DataFrame) -> np.ndarray:
    probability_columns = [name for name in frame.columns if name.startswith("probability ")]
    return frame.select(probability_columns or "predicted").cast(pl.Float64).to_numpy()


def _get_tabular_targets(private: Predictor, table: Table, predictions: pl.DataFrame) -> np.ndarray:
    """Return the observed value for each row of `predictions`, one-hot for over two classes."""
    preprocessor = cast(TabularPreprocessor, private.pipeline.preprocessor)
    dataset = cast(TabularDataset, private.task.create_dataset(table))
    observed = dataset.build_inference_examples(preprocessor).unscaled_targets.T.reshape(-1, 1)
    if len(observed) != predictions.height:
        raise SkerryError("The two models find different events in the validation data.")
    class_count = len(preprocessor.classes)
    # Adding 0 * observed keeps a missing label as NaN.
    return (observed == np.arange(class_count)) + 0 * observed if class_count > 2 else observed


def _sample_windows(tables: list[Table], specs: list[FeatureSpec], split: TimeSplit) -> list[Table]:
    """Slice `tables` at the same evenly spaced origins, with each window as a separate site.

    The first table and spec are the private model's, and `split` is its split.
    """
    history, spec = max(spec.required_history for spec in specs), specs[0]
    targets = [name for name in spec.job.target if name in tables[0].column_types]
    max_lookback = max(spec.lookback for spec in specs)
    candidates = tables[0].frame.drop_nulls(targets)
    candidates = candidates.filter(pl.int_range(pl.len()).over(SITE_COLUMN) >= max_lookback)
    if candidates.is_empty():
        raise SkerryError(f"The validation data must be longer than {spec.lookback} steps.")
    ticks = spec.frequency.to_ticks(candidates[TIME_COLUMN].to_numpy())
    training_end = split.end if spec.job.refit and split.end else split.test_start
    candidates = candidates.filter(
        (ticks + spec.horizon < split.start) | (ticks + 1 >= training_end)
    )
    if candidates.is_empty():
        raise SkerryError(
            "The private model learned from the validation data's dates, so it would get too much "
            "weight. Give newer rows, or train it with refit=False and validate on its test period."
        )
    affordable_count = int(_MAX_ROW_COUNT * spec.frequency.seconds / history.total_seconds())
    window_count = min(_MAX_WINDOW_COUNT, max(1, affordable_count))
    indices = np.unique(np.linspace(0, candidates.height - 1, window_count).astype(int))
    origins = candidates[indices].select(SITE_COLUMN, TIME_COLUMN)

    def slice_windows(frame: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(
            frame.filter(
                pl.col(SITE_COLUMN) == site,
                pl.col(TIME_COLUMN).is_between(origin - history, origin),
            ).with_columns(pl.lit(f"{index:03} {site}").alias(SITE_COLUMN))
            for index, (site, origin) in enumerate(origins.rows())
        )

    return [replace(table, frame=slice_windows(table.frame)) for table in tables]


def _get_forecast_targets(table: Table, predictions: pl.DataFrame) -> np.ndarray:
    """Return the observed value for each row of `predictions` on sampled windows."""
    targets = [name for name in predictions["target"].unique() if name in table.column_types]
    long = table.frame.unpivot(targets, index=[SITE_COLUMN, TIME_COLUMN], variable_name="target")
    keys = predictions.select(
        pl.col("site").str.slice(4).alias(SITE_COLUMN),  # without the window's index
        pl.col("time").dt.replace_time_zone(None).alias(TIME_COLUMN),
        "target",
    )
    joined = keys.join(long, [SITE_COLUMN, TIME_COLUMN, "target"], "left", maintain_order="left")
    return joined.select("value").to_numpy()
