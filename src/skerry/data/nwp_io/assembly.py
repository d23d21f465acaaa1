"""Build an owner's archive from rows of forecasts."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import polars as pl

from skerry.data import names, units
from skerry.data.nwp.archive import HOUR, NwpArchive, SiteRuns
from skerry.data.nwp.derived_variables import RunVariable, derive_variables
from skerry.data.nwp_io.rows import (
    ISSUE_COLUMN,
    KEY_COLUMNS,
    MEMBER_COLUMN,
    MODEL_COLUMN,
    ForecastRows,
)
from skerry.data.site_detection import MAX_DUPLICATE_FRACTION
from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.data.unit_parser import split_unit_suffix
from skerry.errors import SkerryError, format_list

_MEMBER_SUFFIX_PATTERN = re.compile(r"(?i)(.+?)[_ .-](?:member|mem|ens)[_ ]?(\d+)")
_LABEL_COLUMN = "__label__"
_MAX_SPARSITY, _SPARSE_CELL_ALLOWANCE = 50, 1_000_000

type _ModelRuns = tuple[np.ndarray, np.ndarray, dict[str, RunVariable]]
"""One model's issue times, leads and variables at one site."""


class ValueBudget:
    """A limit on the values that are allocated for a request's NWP, as few rows can span many."""

    def __init__(self, max_value_count: int | None = None) -> None:
        self._limit, self._spent = max_value_count, 0

    def reserve_values(self, value_count: int) -> None:
        self._spent += value_count
        if self._limit and self._spent > self._limit:
            raise SkerryError(
                f"The NWP spans over {self._limit:,} values. Send fewer sites or runs at a time."
            )


def build_archive(
    parts: Sequence[ForecastRows], expected: Collection[str], budget: ValueBudget
) -> NwpArchive | None:
    """Return the archive of one owner's `parts`, which have SITE_COLUMN.

    A variable is named NAME_MODEL if several models have it, or if that name is `expected`.
    """
    expected_keys = set(map(names.compute_name_key, expected))
    rows = _resolve_models(_concatenate_rows(parts), expected_keys)
    runs_by_site: dict[str, dict[str, _ModelRuns]] = {}
    groups = rows.frame.partition_by(SITE_COLUMN, MODEL_COLUMN, as_dict=True)
    for (site, model), frame in sorted(groups.items()):
        runs_by_site.setdefault(site, {})[model] = _build_model_runs(
            replace(rows, frame=frame), budget
        )
    found = {
        (model, name): variable
        for models in runs_by_site.values()
        for model, (_, _, variables) in models.items()
        for name, variable in variables.items()
    }
    if not found:
        return None
    model_counts = Counter(name for _, name in found)
    full_names = {}
    for model, name in found:
        suffixed = f"{name}_{model}" if model else name
        has_suffix = model_counts[name] > 1 or names.compute_name_key(suffixed) in expected_keys
        full_names[model, name] = suffixed if has_suffix else name
    by_name = {full_names[key]: variable for key, variable in found.items()}
    indices = {key: list(by_name).index(name) for key, name in full_names.items()}
    directions = tuple(name for name, variable in by_name.items() if variable.is_direction)
    direction_indices = tuple(map(list(by_name).index, directions))
    sites = {
        site: replace(_merge_models(models, indices, budget), direction_indices=direction_indices)
        for site, models in runs_by_site.items()
        if any(variables for _, _, variables in models.values())
    }
    return NwpArchive(
        tuple(by_name),
        directions,
        sites,
        {name: variable.unit for name, variable in by_name.items() if variable.unit},
        tuple(name for name, variable in by_name.items() if variable.is_hourly_amount),
    )


def _concatenate_rows(parts: Sequence[ForecastRows]) -> ForecastRows:
    """Return all `parts` as one, with each variable in its first spelling and unit."""
    source_names = format_list(dict.fromkeys(part.name for part in parts), 2)
    merged, frames = ForecastRows(source_names, pl.DataFrame(), None), []
    spellings: dict[str, str] = {}
    for part in parts:
        frame, variables = part.frame, part.list_variables()
        by_member: dict[str | None, dict[str, pl.Series]] = {}
        stems = Counter(split_unit_suffix(column)[0] for column in variables)
        for column in variables:
            stem = split_unit_suffix(column)[0]
            name, member = stem if stems[stem] == 1 else column, None
            if match := _MEMBER_SUFFIX_PATTERN.fullmatch(name):
                name, member = match.groups()
            name = spellings.setdefault(names.compute_name_key(name), name)
            values = frame[column].cast(pl.Float32)
            if unit := part.units.get(column):
                common_unit = merged.units.setdefault(name, unit)
                if unit != common_unit:
                    array = units.convert_array_units(values.to_numpy(), name, unit, common_unit)
                    values = pl.Series(array, dtype=pl.Float32)
            by_member.setdefault(member, {})[name] = values.alias(name)
            merged.directions |= {name} if column in part.directions else set()
            merged.accumulations |= {name} if column in part.accumulations else set()
        keys = [frame[name] for name in KEY_COLUMNS if name in frame]
        keys.append(pl.Series(_LABEL_COLUMN, [part.source_label]).new_from_index(0, len(frame)))
        for member, columns in by_member.items():
            member_frame = pl.DataFrame([*keys, *columns.values()])
            if member or MEMBER_COLUMN not in frame:
                member_frame = member_frame.with_columns(pl.lit(member or "").alias(MEMBER_COLUMN))
            frames.append(member_frame)
    merged.frame = pl.concat(frames, how="diagonal")
    return merged


def _resolve_models(rows: ForecastRows, expected_keys: set[str]) -> ForecastRows:
    """Take the files' labels for models if they disagree, and otherwise for parts of one model."""
    frame, label = rows.frame, pl.col(_LABEL_COLUMN)
    variables = [name for name in rows.list_variables() if name != _LABEL_COLUMN]
    # gfs_u10.nc and gfs_v10.nc are one model.
    variable_words = {word for name in variables for word in names.tokenize_name(name)}
    models = {
        text: "_".join(dict.fromkeys(word for word in text.split() if word not in variable_words))
        for text in frame[_LABEL_COLUMN].unique()
    }
    is_expected = any(
        names.compute_name_key(f"{name}_{model}") in expected_keys
        for name in variables
        for model in filter(None, models.values())
    )
    are_models = is_expected or (len({*models.values()}) > 1 and _has_conflicts(frame, variables))
    file_model = label.replace_strict(models) if are_models else pl.lit("")
    model = pl.col(MODEL_COLUMN).fill_null(file_model) if MODEL_COLUMN in frame else file_model
    return replace(rows, frame=frame.with_columns(model.alias(MODEL_COLUMN)).drop(_LABEL_COLUMN))


def _has_conflicts(frame: pl.DataFrame, variables: list[str]) -> bool:
    """Return whether most values that `frame` repeats for one key differ."""
    groups = frame.group_by(name for name in KEY_COLUMNS if name in frame)
    flags = groups.agg(
        pl.when(pl.col(name).count() > 1).then(pl.col(name).min() < pl.col(name).max()).alias(name)
        for name in variables
    )
    return any(flags[name].sum() > flags[name].count() / 2 for name in variables)


def _build_model_runs(rows: ForecastRows, budget: ValueBudget) -> _ModelRuns:
    """Return the runs in `rows`, which are of one site and model."""
    frame = rows.frame.sort(ISSUE_COLUMN, maintain_order=True)
    valid_times = frame[TIME_COLUMN].to_numpy()
    issues = _round_irregular_issue_times(frame[ISSUE_COLUMN].to_numpy(), valid_times)
    is_rounded = (issues != frame[ISSUE_COLUMN].to_numpy()).any()  # Two runs may now coincide.
    is_forecast = valid_times >= issues
    frame = frame.filter(is_forecast)
    issue_times, issue_indices = np.unique(issues[is_forecast], return_inverse=True)
    leads, lead_indices = np.unique((valid_times - issues)[is_forecast], return_inverse=True)
    member_indices = frame[MEMBER_COLUMN].rank("dense").to_numpy().astype(np.intp) - 1
    shape = (int(member_indices.max(initial=0)) + 1, len(issue_times), len(leads))
    if prod(shape) > _SPARSE_CELL_ALLOWANCE + _MAX_SPARSITY * len(frame):
        raise SkerryError(
            f"{rows.name}: {len(frame):,} rows have {shape[1]:,} issue times, {shape[2]:,} leads "
            f"and {shape[0]:,} members, so they are no regular runs. Check those columns."
        )
    cells, variables = (
        np.ravel_multi_index((member_indices, issue_indices, lead_indices), shape),
        {},
    )
    for name in rows.list_variables():
        column = frame[name].to_numpy()
        if not (is_present := np.isfinite(column)).any():
            continue
        budget.reserve_values(prod(shape))
        values = np.full(shape, np.nan, np.float32)
        column, present_cells = column[is_present], cells[is_present]
        values.ravel()[present_cells] = column
        is_conflict = ~np.isclose(values.ravel()[present_cells], column, 1e-3)
        if is_conflict.mean() > MAX_DUPLICATE_FRACTION and not is_rounded:
            raise SkerryError(
                f"{rows.name}: {name} has several values for one site, issue time and valid time, "
                f"first at {frame[TIME_COLUMN].filter(is_present).filter(is_conflict)[0]}. Tell "
                "them apart with a column site, member, model or level."
            )
        variables[name] = RunVariable(
            values, rows.units.get(name), name in rows.directions, name in rows.accumulations
        )
    return issue_times, leads, derive_variables(variables, leads)


def _round_irregular_issue_times(issues: np.ndarray, valid_times: np.ndarray) -> np.ndarray:
    """Round download times such as 06:37:12 up to the valid times' step, so runs share leads."""
    step = np.append(np.diff(np.unique(valid_times)), HOUR).min()
    remainders = (valid_times - issues) % step
    return issues + remainders if len(np.unique(remainders)) > 4 else issues


def _merge_models(
    models: dict[str, _ModelRuns], indices: dict[tuple[str, str], int], budget: ValueBudget
) -> SiteRuns:
    issue_times = np.unique(np.concatenate([runs[0] for runs in models.values()]))
    leads = np.unique(np.concatenate([runs[1] for runs in models.values()]))
    shape = len(issue_times), len(leads), max(indices.values()) + 1
    budget.reserve_values(prod(shape))
    values = np.full(shape, np.nan, np.float32)
    for model, (own_issue_times, own_leads, variables) in models.items():
        cells = np.ix_(issue_times.searchsorted(own_issue_times), leads.searchsorted(own_leads))
        for name, variable in variables.items():
            values[(*cells, indices[model, name])] = variable.values
    return SiteRuns(issue_times, leads, values)
