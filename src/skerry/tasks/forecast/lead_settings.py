"""Validating and resolving the settings for origins and for inputs that are known ahead."""

from collections.abc import Mapping

from skerry.config import Job
from skerry.config.nwp import NO_NAMES
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data import names
from skerry.data.table import TableSchema
from skerry.errors import SkerryError, format_list
from skerry.tasks.forecast import holiday_calendar
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.series.spec import SECONDS_PER_DAY

_SUPPORTED_MODELS = ("linear", "trees", "mlp", "tabnet")


def validate_settings(job: Job) -> None:
    if job.privacy:
        reason = "a private job sends no statistics of inputs that are known ahead"
        reject_unused_settings(job, ["future_covariates", "holidays"], reason)
    if job.holidays:
        holiday_calendar.create_calendar(job.holidays)
    if job.lookback == "0":
        reject_unused_settings(job, ["rolling"], "--lookback 0 reads no observation")
    if job.origin_times and (job.stride or 1) > 1:
        raise SkerryError("Leave out --stride: --origin-times selects the origins.")
    _validate_models(job)


def resolve_columns(job: Job, schemas: Mapping[str, TableSchema]) -> SettingValues:
    """Return the changes that name the future covariates as the owners do, among the inputs."""
    columns = dict.fromkeys(name for schema in schemas.values() for name in schema.column_types)
    covariates = tuple(names.resolve_columns(job.future_covariates, columns, "future_covariates"))
    threshold = job.get_owner_threshold(len(schemas))
    for name in covariates:
        if name in job.target:
            raise SkerryError(f"Leave {name} out of --future-covariates: it is a target.")
        having = [s for s in schemas.values() if name in s.column_types.keys() - s.empty_columns]
        if any(schema.column_types[name] == "text" for schema in having):
            raise SkerryError(
                f"The future covariate {name} holds text. Encode it as numbers, such as 0 and 1."
            )
        if len(having) < threshold:
            raise SkerryError(
                f"Fewer than {threshold} owners have values of {name}. Leave it out of "
                "--future-covariates, or lower --min-owners."
            )
    inputs = None if job.inputs is None else tuple(dict.fromkeys([*job.inputs, *covariates]))
    if job.lookback == "0":
        if unused := [name for name in inputs or () if name not in covariates]:
            raise SkerryError(
                f"--lookback 0 reads no observation. Leave {format_list(unused)} out of --inputs, "
                "or name it in --future-covariates."
            )
        inputs = covariates
    resolved = {"future_covariates": covariates, "inputs": inputs}
    return {name: value for name, value in resolved.items() if value != getattr(job, name)}


def validate_resolved_settings(spec: FeatureSpec) -> None:
    job = spec.job
    _validate_models(job)  # A node's own NWP is known only now.
    if not (spec.lookback or job.has_lead_inputs):
        raise SkerryError(
            "--lookback 0 leaves nothing to forecast from. Give --nwp, --future-covariates or "
            "--site-metadata, or a lookback above 0."
        )
    if job.origin_times and spec.frequency.seconds >= SECONDS_PER_DAY:
        raise SkerryError(
            f"Leave out --origin-times: it is for steps shorter than a day, and the step is "
            f"{spec.frequency}."
        )


def _validate_models(job: Job) -> None:
    requested = {
        "NWP": job.nwp_variables not in ((), (NO_NAMES,)),
        "site attributes": job.uses_site_attributes,
        "future covariates": job.future_covariates,
        "holidays": job.holidays,
    }
    inputs = [label for label, is_requested in requested.items() if is_requested]
    if inputs and (models := [name for name in job.model_names if name not in _SUPPORTED_MODELS]):
        remedy = ", or set --nwp-variables none" * (inputs == ["NWP"])
        raise SkerryError(
            f"Model {format_list(models)} cannot use {format_list(inputs)}. Choose --model from "
            f"{format_list(_SUPPORTED_MODELS)}{remedy}."
        )
