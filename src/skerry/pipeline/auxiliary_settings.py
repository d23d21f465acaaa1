"""Resolving which NWP variables and site attributes a job uses."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from skerry.config import Job
from skerry.config.nwp import ALL_NAMES, AUXILIARY_PATH_SETTINGS, NO_NAMES, NwpSettings
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data import names
from skerry.data.table import TableSchema, describe_unit
from skerry.data.unit_parser import parse_unit
from skerry.errors import SkerryError, UnknownColumnError, format_list
from skerry.tasks import create_task


def _describe_unsupported_job(job: Job) -> str | None:
    """Return why `job` can use neither NWP nor site attributes, or None if it can."""
    if create_task(job).name != "forecast":
        return "only --task forecast takes NWP and site attributes"
    if job.privacy:
        return "a private job sends no statistics of NWP or site attributes"
    if job.reference:
        return "a reference job forecasts from observations alone"
    return None


def validate_settings(job: Job) -> None:
    if reason := _describe_unsupported_job(job):
        settings = [
            name
            for name in NwpSettings.model_fields
            if getattr(job, name) and getattr(job, name) != (NO_NAMES,)
        ]
        paths = [name for name in settings if name in AUXILIARY_PATH_SETTINGS]
        reject_unused_settings(job, paths or settings, reason)


def supports_auxiliary_inputs(job: Job) -> bool:
    return not _describe_unsupported_job(job)


def resolve_settings(job: Job, schemas: Mapping[str, TableSchema]) -> SettingValues:
    """Return the NWP variables and site attributes that enough owners have, with their units."""
    if not supports_auxiliary_inputs(job):
        return {"nwp_variables": (), "site_attributes": ()}
    threshold = job.get_owner_threshold(len(schemas))
    variables = attributes = list[str]()
    by_owner = [schema.nwp_units for schema in schemas.values()]
    if job.nwp_variables != (NO_NAMES,) and (job.nwp_variables or any(by_owner)):
        variables = _resolve_names(job, "nwp_variables", by_owner, threshold)
    if job.uses_site_attributes:
        owned = [schema.site_attributes for schema in schemas.values()]
        attributes = _resolve_names(job, "site_attributes", owned, threshold)
    if job.nwp_delay and not variables and job.nwp_variables != (NO_NAMES,):
        raise SkerryError("Leave out --nwp-delay, or give --nwp: the job has no NWP.")
    directions = {
        names.compute_name_key(name) for s in schemas.values() for name in s.nwp_directions
    }
    return {
        # A path with no names would select all of them when the job runs again.
        "nwp": job.nwp if variables else (),
        "nwp_variables": variables,
        "nwp_delay": job.nwp_delay if variables else "0h",
        "nwp_directions": [n for n in variables if names.compute_name_key(n) in directions],
        "nwp_units": _resolve_units(job, variables, schemas),
        "site_attributes": attributes,
    }


def _resolve_names(
    job: Job, setting: str, names_by_owner: Sequence[Collection[str]], threshold: int
) -> list[str]:
    """Return the names that `setting` selects, each of which `threshold` owners must have."""
    # A variable that forecasts a target takes the target's name.
    spellings = {names.compute_unitless_key(target): target for target in job.target}
    counts = Counter(
        name
        for owned in names_by_owner
        for name in dict.fromkeys(spellings.setdefault(names.compute_name_key(n), n) for n in owned)
    )
    shared = [name for name, count in counts.items() if count >= threshold]
    requested = getattr(job, setting)
    flag = "--nwp" if setting == "nwp_variables" else "--site-metadata"
    if not shared and requested:
        subject = "NWP variable" if setting == "nwp_variables" else "numeric site attribute"
        raise SkerryError(
            f"No {subject} has values at {threshold} or more owners. Give each owner's with "
            f"{flag}{', or lower --min-owners' * bool(counts)}."
        )
    if requested in ((), (ALL_NAMES,)):
        return shared
    selected = names.resolve_columns(requested, counts, setting)
    if rare := [name for name in selected if name not in shared]:
        message = (
            f"Fewer than {threshold} owners have {format_list(rare)}. Leave it out of {setting}, "
            "or lower --min-owners."
        )
        raise UnknownColumnError(message, message)
    return selected


def _resolve_units(
    job: Job, variables: Sequence[str], schemas: Mapping[str, TableSchema]
) -> dict[str, str]:
    """Return each variable's most common unit or, if it forecasts a target, the target's."""
    counts: dict[str, Counter[str]] = {}
    for schema in schemas.values():
        for name, unit in schema.nwp_units.items():
            counts.setdefault(names.compute_name_key(name), Counter()).update(filter(None, [unit]))
    units = {}
    for name in variables:
        key = (
            names.compute_unitless_key(name) if name in job.target else names.compute_name_key(name)
        )
        if not counts.get(key):
            continue
        unit = units[name] = counts[key].most_common(1)[0][0]
        stated = (describe_unit(schema.units.get(name, "")) for schema in schemas.values())
        if name in job.target and (target_unit := next(filter(None, stated), None)):
            quantities = {getattr(parse_unit(text), "quantity", "") for text in (unit, target_unit)}
            if len(quantities) == 1 or quantities == {"mixing ratio", "concentration"}:
                units[name] = target_unit
    return units
