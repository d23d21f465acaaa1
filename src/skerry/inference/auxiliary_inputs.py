"""Attach NWP and site attributes to a trained model's new data."""

from collections.abc import Mapping
from dataclasses import replace

from skerry.config import Job
from skerry.data import auxiliary_inputs
from skerry.data.auxiliary_inputs import InputSources
from skerry.data.input_alignment import align_inputs, match_names, select_attributes
from skerry.data.site_matching import SiteIndex
from skerry.data.site_metadata import AttributesByOwner, SiteMetadata, collect_site_attributes
from skerry.data.table import Table
from skerry.errors import SkerryError, format_list, warn_user


def attach_model_inputs(
    tables: dict[str, Table],
    job: Job,
    sources: InputSources,
    known_attributes: AttributesByOwner,
    owners: list[str],
) -> dict[str, Table]:
    """Return `tables` with the inputs of the resolved `job`, and warn of any that are missing.

    `known_attributes` are those of the training sites, and `owners` the owners of the run.
    """
    if sources.nwp is not None and not job.nwp_variables:
        raise SkerryError("Leave out --nwp: the model was trained without NWP.")
    if not (job.nwp_variables or job.site_attributes):
        if sources.site_metadata is not None:
            raise SkerryError("Leave out --site-metadata: the model uses no site attribute or NWP.")
        return tables
    index = SiteIndex(auxiliary_inputs.list_sites(tables), other_names=owners)
    tables, coverage = auxiliary_inputs.read_inputs(tables, job, sources, index, known_attributes)
    for note in auxiliary_inputs.validate_coverage([coverage], index):
        warn_user(note)
    if sources.nwp is None and job.nwp_variables:
        warn_user("The model was trained with NWP, and none was given. Give it with --nwp.")
    _validate_variables(tables, job)
    return {owner: align_inputs(table, job) for owner, table in tables.items()}


def reject_grid_inputs(nwp: object, site_metadata: object) -> None:
    if nwp is not None or site_metadata is not None:
        raise SkerryError("Leave out --nwp and --site-metadata: a grid model takes neither.")


def _validate_variables(tables: dict[str, Table], job: Job) -> None:
    archives = [table.nwp for table in tables.values() if table.nwp]
    available = dict.fromkeys(name for archive in archives for name in archive.variables)
    sources = match_names(job.nwp_variables, available)
    missing = [name for name, source in sources.items() if not source]
    if archives and len(missing) == len(sources):
        raise SkerryError(
            f"The model needs the NWP variables {format_list(missing, 10)}, and the NWP has "
            f"{format_list(available, 10)}. Match them with --rename OLD=NEW."
        )
    if archives and missing:
        warn_user(f"The NWP lacks {format_list(missing, 10)}, which the model was trained with.")


def complete_site_attributes(
    tables: Mapping[str, Table], job: Job, known_attributes: AttributesByOwner
) -> Mapping[str, Table]:
    """Fill in the training sites' attributes, which a server's clients lack. Warn of the rest."""
    if not job.site_attributes:
        return tables
    metadata = SiteMetadata({owner: collect_site_attributes(t) for owner, t in tables.items()})
    metadata.add_defaults(known_attributes, SiteIndex(auxiliary_inputs.list_sites(tables)))
    completed, missing = {}, []
    for owner, table in tables.items():
        table = replace(table, site_attributes=metadata.get_attributes(owner))
        attributes = select_attributes(table, job.site_attributes)
        completed[owner] = replace(table, site_attributes=attributes)
        missing += [site for site, *values in attributes.rows() if None in values]
    if missing:
        warn_user(
            f"Some site attributes of {format_list(missing, 5)} are unknown. Give them with "
            "--site-metadata."
        )
    return completed
