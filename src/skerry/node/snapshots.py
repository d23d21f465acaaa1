"""Reading a node's data for a job under its policy, and snapshotting it for a run."""

import io
import logging
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import polars as pl

from skerry import data
from skerry.config import Job
from skerry.config.nwp import NO_NAMES
from skerry.config.reader_options import parse_column_pairs
from skerry.config.settings import split_comma_separated
from skerry.data import grids, names
from skerry.data.auxiliary_inputs import InputSources, attach_inputs
from skerry.data.grids import channels
from skerry.data.nwp_io.serialization import convert_inputs_to_state, restore_inputs
from skerry.data.table import SITE_COLUMN, Dataset, Table
from skerry.datasets.grid.regions import Region
from skerry.errors import SkerryError, format_list
from skerry.node.policy import Policy, PolicyViolationError
from skerry.pipeline import auxiliary_settings
from skerry.storage.migrations.snapshots import migrate_table_snapshot
from skerry.storage.serialization import read_state, write_state
from skerry.tasks import create_task

log = logging.getLogger(__name__)


# These, and the target of a long-form file, decide which text counts as a column's name.
_COLUMN_NAME_SETTINGS = ("header", "separator", "encoding", "sheet", "long_form", "rename")


NodeData = Table | Region


def read_node_data(
    policy: Policy, owner: str, job: Job, uses_inputs: bool = True
) -> tuple[NodeData, tuple[str, ...]]:
    """Return the node's data with only the columns that `policy` allows, and reader notes.

    Without `uses_inputs`, its NWP and site metadata are not read.
    """
    if (policy.columns or policy.targets) and (job.rename or job.long_form or job.header):
        raise PolicyViolationError(
            "Its policy names columns, so jobs may not set rename, long_form or header."
        )
    policy.validate_columns(job.site.split(",") if job.site else [])
    job = job.replace(max_unpacked_gb=Job().max_unpacked_gb)
    # An owner's own files may lack the owner column that a simulation used.
    for candidate_job in [job, job.replace(owner=None)] if job.owner else [job]:
        try:
            dataset = create_task(candidate_job).read_dataset({owner: list(policy.data)})
        except SkerryError as error:
            read_error = error
            continue
        if uses_inputs and auxiliary_settings.supports_auxiliary_inputs(job):
            dataset = _attach_node_inputs(policy, dataset, job)
        (table,) = dataset.tables.values()
        if isinstance(table, Region):
            policy.validate_columns([*job.target, *(job.inputs or ())])
            return table.select_columns(policy.is_column_allowed), dataset.notes
        column_types = {
            name: column_type
            for name, column_type in table.column_types.items()
            if policy.is_column_allowed(name)
        }
        units = {name: unit for name, unit in table.units.items() if name in column_types}
        frame = table.frame.drop(table.column_types.keys() - column_types.keys())
        return replace(table, frame=frame, column_types=column_types, units=units), dataset.notes
    log.warning("%s", read_error)
    # The reader's message may quote the data, so the hub is told only of missing targets.
    if mismatch := _describe_grid_mismatch(policy, job):
        raise PolicyViolationError(mismatch)
    columns = _list_default_column_names(policy, Job())
    missing = [
        name
        for name in names.split_column_names(job.target, columns)
        if not names.match_column(name, columns)
    ]
    if columns and missing:
        raise PolicyViolationError(_describe_missing_targets(missing))
    raise PolicyViolationError("It cannot read its data as this job asks. Its log says why.")


def read_with_job_column_names(
    policy: Policy, owner: str, job: Job
) -> tuple[NodeData, tuple[str, ...]]:
    """Return the result of `read_node_data`, with columns renamed to `job`'s spellings."""
    table, notes = read_node_data(
        policy, owner, job, bool(job.nwp_variables or job.site_attributes)
    )
    if isinstance(table, Region):
        return table, notes
    return table.rename_columns(
        names.build_spelling_renames(table.column_types, [*job.target, *(job.inputs or ())])
    ), notes


def _attach_node_inputs(policy: Policy, dataset: Dataset[Table], job: Job) -> Dataset[Table]:
    """Attach the node's own NWP and site attributes, as far as `policy.columns` allows."""
    nwp = policy.nwp if job.nwp_variables != (NO_NAMES,) else ()
    sources = InputSources(policy.data, nwp or None, policy.site_metadata or None)
    try:
        dataset = attach_inputs(dataset, job, sources)
    except SkerryError as error:
        log.warning("%s", error)
        raise PolicyViolationError(
            "It cannot use its NWP or site metadata as this job asks. Its log says why."
        ) from None
    ((owner, table),) = dataset.tables.items()
    if (archive := table.nwp) and policy.columns:
        allowed = {name: name for name in archive.variables if policy.is_column_allowed(name)}
        if withheld := [name for name in archive.variables if name not in allowed]:
            log.info("--columns withholds the NWP variables %s.", format_list(withheld))
        table = replace(table, nwp=archive.select_variables(allowed, archive.directions, {}))
    if (attributes := table.site_attributes) is not None:
        allowed_names = filter(policy.is_column_allowed, attributes.drop(SITE_COLUMN).columns)
        table = replace(table, site_attributes=attributes.select(SITE_COLUMN, *allowed_names))
    return replace(dataset, tables={owner: table})


def _describe_grid_mismatch(policy: Policy, job: Job) -> str | None:
    """Return why `job` does not match the node's grid or lack of one, or None."""
    try:
        if not grids.is_gridded_source(list(policy.data)):
            return "Its data is not gridded." if job.task == "grid" else None
        allowed_channels = [
            channel
            for channel in grids.read_grid(list(policy.data)).channels
            if policy.is_column_allowed(channel.name)
        ]
    except SkerryError:
        return None
    if job.task != "grid":
        return 'Its data is gridded. Give the job task = "grid".'
    missing = [
        name
        for name in split_comma_separated(job.target)
        if not channels.match_channels(name, allowed_channels)
    ]
    return _describe_missing_targets(missing) if missing else None


def _describe_missing_targets(targets: list[str]) -> str:
    """Return a message that names only `targets`, as the owner has approved nothing yet."""
    return (
        f"It has no {format_list(targets)}. Check the spelling with its owner, whose log has more."
    )


def list_derived_column_names(policy: Policy, job: Job, table: NodeData) -> list[str]:
    """Return the column names that `job`'s reader options produced, which may contain data."""
    if isinstance(table, Region):
        return []
    known = {*_list_default_column_names(policy, job), *parse_column_pairs(job.rename).values()}
    derived = [name for name in table.column_types if name not in known]
    if (input_names := _list_input_names(table)) and (job.rename or job.encoding):
        # Renaming a column of the NWP to `variable` or `model` turns its cells into names.
        default_job = job.replace(rename=(), encoding=None)
        with suppress(PolicyViolationError):
            dataset = _attach_node_inputs(policy, Dataset({"owner": table}), default_job)
            known.update(_list_input_names(dataset.tables["owner"]))
        derived += [name for name in input_names if name not in known]
    return derived


def _list_input_names(table: Table) -> list[str]:
    attributes = [] if table.site_attributes is None else table.site_attributes.columns[1:]
    return [*(table.nwp.variables if table.nwp else ()), *attributes]


def _list_default_column_names(policy: Policy, job: Job) -> list[str]:
    default_job = Job.of(
        **job.model_dump(exclude={*_COLUMN_NAME_SETTINGS, "owner", "max_unpacked_gb"})
    )
    try:
        (table,) = data.read_dataset(
            {"owner": list(policy.data)}, default_job, timed=bool(job.standard)
        ).tables.values()
    except SkerryError:
        return []
    return [name for name in table.column_types if policy.is_column_allowed(name)]


def count_observed_rows(table: NodeData, job: Job) -> int:
    """Return the number of rows with an observed target or, on a grid, steps times cells."""
    if isinstance(table, Region):
        return len(table.grid.times) * int(table.get_valid_mask().sum())
    present = [pl.col(name).is_not_null() for name in job.target if name in table.column_types]
    return table.frame.filter(pl.any_horizontal(False, *present)).height


def save_snapshot(table: NodeData, notes: tuple[str, ...], path: Path) -> None:
    """Save `table`, so that a node gives the same replies after a restart if its files grew."""
    if isinstance(table, Region):  # too large to copy, so only its extent is kept
        grid_states = {
            "grid": table.grid.to_state(),
            "public": table.public and table.public.to_state(),
        }
        return write_state(path, {**grid_states, "name": table.name, "notes": notes})
    frame = io.BytesIO()
    table.frame.write_ipc(frame, compression="lz4")
    state = {field.name: getattr(table, field.name) for field in fields(table)}
    state["frame"] = np.frombuffer(frame.getbuffer(), np.uint8)
    write_state(path, {**state, **convert_inputs_to_state(table), "notes": notes})


def load_snapshot(path: Path) -> tuple[NodeData, tuple[str, ...]]:
    state = read_state(path)
    notes = tuple(state.pop("notes"))
    if "grid" in state:
        public = state["public"] and grids.reopen_grid(state["public"])
        return Region(grids.reopen_grid(state["grid"]), state["name"], public), notes
    state = migrate_table_snapshot(state)
    table = Table(**{**state, "frame": pl.read_ipc(state["frame"].tobytes())})
    return restore_inputs(table, state), notes
