"""Reconciling the fields of one variable: statistics, forecast runs and monthly timestamps."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.data.grids.channels import Channel
from skerry.data.grids.fields import GridField, collect_times
from skerry.data.grids.times import is_monthly
from skerry.data.resampling import Frequency


def reconcile_fields(
    fields: list[GridField], step: Frequency | None, notes: list[str]
) -> list[GridField]:
    """Return `fields` with one meaning for each name and one forecast for each time."""
    replacements: dict[GridField, GridField | None] = {}
    groups: dict[Any, list[GridField]] = defaultdict(list)
    for field in fields:
        if field.times is not None:
            groups[field.extent_key, tuple(channel.key for channel in field.channels)].append(field)
    for group in groups.values():
        for originals, variant in _separate_variants(group):
            selected = _select_shortest_leads(variant, notes)
            times = collect_times([field for field in selected if field])
            # Files stamp a month on its first, middle or last day, and not all variables alike.
            is_sparse = len(np.unique(times.astype("M8[M]"))) == len(times)
            if (step.months and is_sparse) if step else is_monthly(times):
                selected = [field and _floor_to_months(field) for field in selected]
            replacements.update(zip(originals, selected, strict=True))
    return [new_field for field in fields if (new_field := replacements.get(field, field))]


def _floor_to_months(field: GridField) -> GridField:
    return replace(field, times=field.get_times().astype("M8[M]").astype("M8[s]"))


def _separate_variants(fields: list[GridField]) -> list[tuple[list[GridField], list[GridField]]]:
    """Return the original and renamed fields of each statistic or surface that shares the times."""
    by_variant: dict[tuple[str, ...], list[GridField]] = defaultdict(list)
    for field in fields:
        by_variant[field.metadata["variant"]].append(field)
    primary, *others = sorted(by_variant, key=lambda v: (v[0] != "instant", v[1] != "surface", v))
    variants = [(by_variant[primary], by_variant[primary])]
    for variant in others:
        group, pairs = by_variant[variant], zip(variant, primary, strict=True)
        suffix = "".join(f"_{own}" for own, other in pairs if own and other and own != other)
        overlap = np.isin(collect_times(group), collect_times(by_variant[primary])).mean()
        if suffix and overlap > 0.5:
            variants.append((group, [_append_suffix(field, suffix) for field in group]))
        else:  # Other years, in another file format.
            by_variant[primary].extend(group)
    return variants


def _append_suffix(field: GridField, suffix: str) -> GridField:
    channels = tuple(Channel.from_variable(c.variable + suffix, *c[2:]) for c in field.channels)
    return replace(field, stored_name=field.stored_name + suffix, channels=channels)


def _select_shortest_leads(fields: list[GridField], notes: list[str]) -> list[GridField | None]:
    """Return each field's steps that no other has at a shorter lead, or None if there are none."""
    times = np.concatenate([field.get_times() for field in fields]).astype(int)
    leads = np.concatenate([np.broadcast_to(f.leads, f.get_times().shape) for f in fields])
    if not leads.any():
        return list(fields)
    _, time_indices = np.unique(times, return_inverse=True)
    shortest = np.full(len(times), leads.max())
    np.minimum.at(shortest, time_indices, leads)
    is_kept = leads == shortest[time_indices]
    # Beyond where the next run would take over, the last run is only a forecast of the future.
    if len(runs := np.unique(times - leads)) > 1:
        is_kept &= times < runs[-1] + leads.min() + np.diff(runs)[-3:].max()
    if hours := leads[is_kept].max() / 3600:
        notes.append(f"Some fields are forecasts, read at their shortest lead of up to {hours:g}h.")
    if not is_kept.all():
        notes.append("Left out forecasts that a later run replaces, or would replace.")
    masks = np.split(is_kept, np.cumsum([len(field.get_times()) for field in fields])[:-1])
    return [field.select_steps(mask) for field, mask in zip(fields, masks, strict=True)]
