"""Validating the job that a user wrote, and resolving it against the owners' schemas."""

from collections.abc import Mapping
from typing import Any

from skerry.config import Job
from skerry.config.architecture import ArchitectureSettings
from skerry.config.calendars import CALENDAR_SEPARATOR
from skerry.config.future_inputs import FutureInputSettings
from skerry.config.grids import GridSettings
from skerry.config.imputation import ImputationSettings
from skerry.config.language import LanguageModelSettings
from skerry.config.model_registry import get_model_spec
from skerry.config.settings import Settings, split_comma_separated
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data.auxiliary_inputs import InputSources, attach_inputs
from skerry.data.clocks import align_clock
from skerry.data.grids import is_gridded_source
from skerry.data.input_alignment import align_inputs
from skerry.data.table import Dataset, TableSchema
from skerry.errors import SkerryError
from skerry.inference.distribution_request import validate_distribution_settings
from skerry.models import get_estimator_class
from skerry.pipeline import auxiliary_settings, shared_columns, target_validation
from skerry.pipeline.schemas import normalize_column_names, resolve_conventions, validate_units
from skerry.report.findings import ALL_OWNERS
from skerry.tasks import create_task, get_task_capabilities
from skerry.tasks.base import AnyOwnerDataset

_TASK_SPECIFIC_SETTINGS: dict[str, type[Settings]] = {
    "grid": GridSettings,
    "impute": ImputationSettings,
}


def get_method_variants(job: Job) -> dict[str, Job]:
    """Return the jobs that `beside` asks to score, by the name of their setting."""
    methods = split_comma_separated(job.beside)
    return {method: job.replace(method=method, beside=()) for method in methods}


def detect_grid_task(job: Job, source: Any) -> Job:
    """Set the task to grid for a forecast whose `source` is gridded."""
    is_gridded = not job.task and job.horizon and is_gridded_source(source, job.target)
    return job.replace(task="grid") if is_gridded else job


def apply_defaults(job: Job) -> Job:
    """Fill unset settings from the task's defaults, and then from a single model's."""
    job = _fill_unset_settings(job, create_task(job).default_settings)
    if len(job.model_names) > 1:
        return job
    return _fill_unset_settings(job, get_estimator_class(job.model).get_default_settings(job))


def _fill_unset_settings(job: Job, defaults: SettingValues) -> Job:
    set_names = {name for name in job.model_fields_set if getattr(job, name) is not None}
    return job.replace(**{name: value for name, value in defaults.items() if name not in set_names})


def validate_job(job: Job) -> None:
    """Raise SkerryError for settings that are invalid whatever the data."""
    if not job.target:
        raise SkerryError("Name the column to predict, as in --target PM2.5.")
    create_task(job := apply_defaults(job)).validate_job()
    validate_distribution_settings(job)
    target_validation.validate_loss(job, create_task(job).name)
    if CALENDAR_SEPARATOR in (job.every or "") and create_task(job).name != "forecast":
        raise SkerryError(f"Only a forecast's --every can name days, as {job.every!r} does.")
    if create_task(job).name != "forecast":
        reject_unused_settings(job, FutureInputSettings.model_fields, "that is for --task forecast")
        if job.lookback == "0":
            raise SkerryError("Give a --lookback above 0: only --task forecast can have none.")
    auxiliary_settings.validate_settings(job)
    used = {setting for name in job.model_names for setting in get_model_spec(name).settings}
    model_settings = [*ArchitectureSettings.model_fields, *LanguageModelSettings.model_fields]
    unused = (setting for setting in model_settings if setting not in used)
    reject_unused_settings(job, unused, f"{job.model} has no such setting")
    for task, group in _TASK_SPECIFIC_SETTINGS.items():
        if job.task != task:
            reject_unused_settings(job, group.model_fields, f"that is for --task {task}")
    for variant in (job, *get_method_variants(job).values()):
        is_ensemble = variant.method == "ensemble"
        if is_ensemble and variant.private:
            raise SkerryError(
                "An ensemble sends each owner's whole model, so nothing can be private. Choose "
                "another method."
            )
        member_job = variant.replace(method=Job().method) if is_ensemble else variant
        for name in variant.model_names:
            get_estimator_class(name).validate_job(member_job)


def needs_individual_replies(job: Job) -> bool:
    """Return whether the coordinator will see single owners' replies."""
    return any(
        variant.method == "ensemble"
        or get_estimator_class(name).requires_individual_replies(variant)
        for variant in (job, *get_method_variants(job).values())
        for name in variant.model_names
    )


def sends_exact_column_sums(job: Job) -> bool:
    """Return whether `min_owners` and the differencing check apply to `job`.

    A private job sends no exact sums. On a grid, all owners have the same variables, and each
    owner approves a job knowing that it can single out its region.
    """
    return not job.privacy and not get_task_capabilities(job).is_gridded


def read_job_dataset(job: Job, source: Any) -> Dataset[Any]:
    """Read the observations in `source`, with the NWP and site metadata that it or `job` has."""
    sources = InputSources.from_job(job, source)
    dataset = create_task(job).read_dataset(sources.observations)
    if not auxiliary_settings.supports_auxiliary_inputs(job):
        return dataset
    return attach_inputs(dataset, job, sources)


def resolve_job(job: Job, schemas: Mapping[str, TableSchema]) -> Job:
    """Return `job` with every setting filled in that depends on the owners' columns."""
    if ALL_OWNERS in schemas:
        raise SkerryError(
            f"An owner is named {ALL_OWNERS!r}, which scores use for the mean over owners. "
            "Rename it or, if it is the others' total, leave it out."
        )
    schemas, resolve_names = normalize_column_names(schemas), create_task(job).resolve_column_names
    job = apply_defaults(job).replace(target=resolve_names(job.target, schemas, "target"))
    for name in job.model_names:
        job = job.replace(**get_estimator_class(name).get_pinned_settings(job))
    if job.inputs is not None:
        inputs = resolve_names(job.inputs, schemas, "inputs")
        job = job.replace(inputs=[name for name in inputs if name not in job.target])
    is_restricted = len(schemas) > 1 and sends_exact_column_sums(job)
    if is_restricted:
        shared = shared_columns.find_shared_columns(job, schemas)
        job = shared_columns.exclude_unshared_targets(job, shared)
    job = job.replace(**auxiliary_settings.resolve_settings(job, schemas))
    requested, task = job, create_task(job)
    job = job.replace(task=task.name, **task.resolve_settings(schemas))
    if is_restricted:
        job = shared_columns.exclude_unshared_inputs(requested, job, shared)
    target_validation.validate_direction_targets(job)
    validate_units([*job.target, *(job.inputs or ())], schemas)
    is_gridded = task.capabilities.is_gridded
    return job.replace(conventions=None if is_gridded else resolve_conventions(job, schemas))


def create_owner_dataset(job: Job, table: Any) -> AnyOwnerDataset:
    """Return an owner's data as steps see it, for a resolved job."""
    return create_task(job).create_dataset(align_inputs(align_clock(table, job), job))
