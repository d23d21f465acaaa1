"""An owner's grid schema, and resolving a job's settings from all owners' schemas."""

from collections.abc import Mapping, Sequence
from itertools import starmap

import numpy as np

from skerry.config import Job
from skerry.config.grids import GridDomain, GridVariable
from skerry.config.values import SettingValues
from skerry.data.grids import Channel, cells
from skerry.data.grids.channels import are_units_equivalent
from skerry.data.table import TableSchema
from skerry.datasets.grid.feature_spec import compute_box_offset
from skerry.errors import SkerryError, format_list

type ChannelValues = tuple[str, str, float | None, str, str]
"""The fields of a `Channel`, which is deserialized as a plain tuple."""


class GridSchema(TableSchema, id="grid.schema"):
    """An owner's variables and axes, with none of its values."""

    channels: tuple[ChannelValues, ...]
    statics: tuple[ChannelValues, ...]
    own_axes: tuple[tuple[float, ...], tuple[float, ...]]
    """The latitudes and longitudes of the owner's own fields."""
    input_axes: tuple[tuple[float, ...], tuple[float, ...]]
    """Those of the public fields, if the job has any. Otherwise equal to `own_axes`."""


def require_grid_schemas(schemas: Mapping[str, TableSchema]) -> dict[str, GridSchema]:
    """Return `schemas`, or raise SkerryError if an owner has a table instead of a grid."""
    grids = {owner: schema for owner, schema in schemas.items() if isinstance(schema, GridSchema)}
    if tabular := [owner for owner in schemas if owner not in grids]:
        raise SkerryError(f"Task grid needs gridded fields, and {format_list(tabular)} gave none.")
    return grids


def resolve_grid_settings(job: Job, schemas: Mapping[str, GridSchema]) -> SettingValues:
    """Return the job's frequency, inputs and domain, and the default lookback and rollout."""
    frequencies = {schema.frequency for schema in schemas.values()}
    if len(frequencies) > 1:
        listing = format_list(f"{schema.frequency} at {owner}" for owner, schema in schemas.items())
        raise SkerryError(f"The time steps differ: {listing}. Give one for all with --every.")
    input_axes = {owner: schema.input_axes for owner, schema in schemas.items()}
    latitudes, longitudes = cells.compute_enclosing_axes(
        (np.array(rows), np.array(columns)) for rows, columns in input_axes.values()
    )
    shape = len(latitudes), len(longitudes)
    incomplete = [owner for owner, axes in input_axes.items() if tuple(map(len, axes)) != shape]
    if job.public_fields and incomplete:
        raise SkerryError(
            "With --public-fields every owner needs the whole grid's fields beside its own, "
            f"but {format_list(incomplete)} lack some of them."
        )
    channels = _find_common_variables(job, {owner: s.channels for owner, s in schemas.items()})
    statics = _find_common_variables(job, {owner: s.statics for owner, s in schemas.items()})
    if static_targets := [name for name in job.target if name not in channels]:
        raise SkerryError(
            f"A target must change with time, and {format_list(static_targets)} does not."
        )
    boxes = {}
    for owner, schema in schemas.items():
        rows, columns = map(np.array, schema.own_axes)
        offset = compute_box_offset((rows, columns), (latitudes, longitudes))
        boxes[owner] = *offset, len(rows), len(columns)
    domain = GridDomain(
        latitudes=latitudes.tolist(),
        longitudes=longitudes.tolist(),
        channels=tuple(channels[name] for name in dict.fromkeys([*job.target, *channels])),
        statics=tuple(statics.values()),
        boxes=boxes,
    )
    return {
        "every": frequencies.pop(),
        "inputs": [name for name in (*channels, *statics) if name not in job.target],
        "lookback": job.lookback or "3",
        "rollout": job.rollout or 2,
        "domain": domain,
    }


def _find_common_variables(
    job: Job, channels_by_owner: Mapping[str, Sequence[ChannelValues]]
) -> dict[str, GridVariable]:
    """Return, by name, the variables that every owner has.

    Raise SkerryError if an owner lacks one that `job` names, or if their units differ.
    """
    by_name: dict[str, dict[str, Channel]] = {}
    for owner, channels in channels_by_owner.items():
        for channel in starmap(Channel, channels):
            by_name.setdefault(channel.name, {})[owner] = channel
    common = {}
    for name, by_owner in by_name.items():
        if missing_owners := channels_by_owner.keys() - by_owner.keys():
            if name in (*job.target, *(job.inputs or ())):
                raise SkerryError(f"There is no {name} at {format_list(sorted(missing_owners))}.")
            continue
        (first_owner, reference), *others = by_owner.items()
        for owner, channel in others:
            if not are_units_equivalent(reference.units, channel.units):
                raise SkerryError(
                    f"{name} is in {reference.units} at {first_owner}, but in {channel.units} at "
                    f"{owner}. Convert one of them."
                )
        common[name] = GridVariable(**reference._asdict())
    return common
