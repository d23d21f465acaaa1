"""Derive a model's inputs from NWP output: amounts per hour, wind, and ensemble statistics."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from skerry.data import names
from skerry.data.nwp.archive import HOUR
from skerry.data.unit_parser import get_canonical_unit_name, parse_unit

_ACCUMULATION_PATTERN = r"tp|cp|lsp|sf|a?c?apcp|ssrd?|strd?|fdir|tot prec|acc|a?c?cum\w*"
_NON_AMOUNT_PATTERN = r"\w*(rate|intensity|prob|type|cover|water|flux|chance)\w*|pop|flag|code"
_WIND_COMPONENT_PATTERNS = (
    (r"(?<![a-z])u(?=grd|wnd|wind|as?(?![a-z])|[^a-z]|$)", "v"),
    (r"(?<![a-z])x(?=[_ ]?wind)", "y"),
    (r"eastward", "northward"),
    (r"zonal", "meridional"),
)
_WIND_WORD_PATTERN = r"(?i)component|(?<![a-z])of(?![a-z])|grd|wnd|wind"


@dataclass(frozen=True)
class RunVariable:
    values: np.ndarray
    """By member, issue time and lead or, after `derive_variables`, by issue time and lead."""
    unit: str | None = None
    is_direction: bool = False
    is_accumulated: bool = False
    is_hourly_amount: bool = False


def derive_variables(
    variables: dict[str, RunVariable], leads: np.ndarray
) -> dict[str, RunVariable]:
    """Return each variable's mean over members and any spread, with wind speed and direction."""
    variables = {name: _convert_amount(name, item, leads) for name, item in variables.items()}
    derived = {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Empty slices
        for name, variable in (variables | _derive_winds(variables)).items():
            values = variable.values
            if variable.is_direction:
                east, north = (np.nanmean(f(np.radians(values)), 0) for f in (np.sin, np.cos))
                derived[name] = replace(variable, values=np.degrees(np.arctan2(east, north)) % 360)
                continue
            derived[name] = replace(variable, values=np.nanmean(values, 0))
            has_members = (~np.isnan(values)).sum(0) > 1
            if has_members.any():
                spread = np.where(has_members, np.nanstd(values, 0), np.nan)
                derived[f"{name}_spread"] = replace(
                    variable, values=spread, unit=_get_difference_unit(variable.unit)
                )
    return derived


def _get_difference_unit(text: str | None) -> str | None:
    """Return a unit for differences, whose conversion must not shift a temperature's zero."""
    unit = parse_unit(text or "")
    return f"{unit.scale:.6f} degC" if unit and unit.quantity == "temperature" else text


def _convert_amount(name: str, variable: RunVariable, leads: np.ndarray) -> RunVariable:
    """Return an amount, since the issue time or the previous lead, as its mean per hour."""
    has_total_name = names.contains_pattern(name, _ACCUMULATION_PATTERN)
    is_rate = names.contains_pattern(name, _NON_AMOUNT_PATTERN) or re.search(
        r"/(s|h|hr|d|day)$|^w/", get_canonical_unit_name(variable.unit or "") or ""
    )
    is_amount = (has_total_name or names.is_precipitation_name(name)) and not is_rate
    if not (is_amount or variable.is_accumulated):
        return variable
    # Each run has its own intervals, as the leads of an archive may change over the years.
    values, hours = variable.values, leads / HOUR
    indices = np.maximum.accumulate(np.where(np.isnan(values), -1, np.arange(len(leads))), 2)
    indices = np.concatenate([np.full_like(indices[..., :1], -1), indices[..., :-1]], 2)
    previous = np.where(indices < 0, 0, np.take_along_axis(values, indices.clip(0), 2))
    if variable.is_accumulated or _is_accumulated(values, previous, has_total_name):
        intervals = hours - np.where(indices < 0, 0, hours[indices])
        values = values - previous
        values = values if np.nanmin(variable.values) < 0 else values.clip(0)
    elif has_total_name and not names.contains_pattern(name, "tp|a?c?apcp|tot prec"):
        return variable
    else:
        own_hours = hours[~np.isnan(values).all((0, 1))]
        gaps = np.diff(own_hours) if len(own_hours) > 1 else np.array([min(own_hours[0], 24) or 1])
        intervals = np.interp(hours, own_hours, np.append(gaps[0], gaps)[: len(own_hours)])
    rates = (values / np.where(intervals > 0, intervals, np.nan)).astype(np.float32)
    unit = "mm" if get_canonical_unit_name(variable.unit or "") == "kg/m2" else variable.unit
    return RunVariable(rates, unit, is_hourly_amount=True)


def _is_accumulated(values: np.ndarray, previous: np.ndarray, has_total_name: bool) -> bool:
    """Return whether `values` never fall within a run, but for the rounding of packed values."""
    is_comparable = (previous > 0) & ~np.isnan(values)
    tolerance = 0.02 * previous + 1e-3 * np.nanmax(values)
    fall_count = (is_comparable & (values < previous - tolerance)).sum()
    has_evidence = has_total_name or (
        is_comparable.sum() >= 4 and (values > previous)[..., 1:].any()
    )
    return bool(has_evidence and fall_count <= is_comparable.sum() / 100)


def find_wind_components(variables: Sequence[str]) -> list[str]:
    """Return those of `variables` that are one of a pair of components, such as u10 and v10."""
    by_lowercase, components = {name.lower(): name for name in variables}, []
    for name, (pattern, replacement) in product(variables, _WIND_COMPONENT_PATTERNS):
        partner = by_lowercase.get(re.sub(pattern, replacement, name.lower(), count=1), name)
        components += [name, partner] * (partner != name)
    return components


def _derive_winds(variables: dict[str, RunVariable]) -> dict[str, RunVariable]:
    """Return the speed and direction of each pair of components, such as u10 and v10."""
    by_lowercase, winds = {name.lower(): name for name in variables}, dict[str, RunVariable]()
    for name, east in variables.items():
        for pattern, replacement in _WIND_COMPONENT_PATTERNS:
            partner = by_lowercase.get(re.sub(pattern, replacement, name.lower(), count=1), name)
            if partner == name:
                continue
            rest = re.sub(_WIND_WORD_PATTERN, "", re.sub(pattern, "", name.lower(), count=1))
            suffix = "".join(f"_{word}" for word in names.tokenize_name(rest))
            u, v = east.values, variables[partner].values
            winds[f"wind_speed{suffix}"] = RunVariable(np.hypot(u, v), east.unit)
            # Meteorological convention: the direction that the wind blows from.
            degrees = np.degrees(np.arctan2(-u, -v)) % 360
            winds[f"wind_direction{suffix}"] = RunVariable(degrees, is_direction=True)
    keys = set(map(names.compute_name_key, variables))
    return {name: wind for name, wind in winds.items() if names.compute_name_key(name) not in keys}
