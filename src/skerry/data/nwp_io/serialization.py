"""An archive and site attributes as stored state, and as extra rows of a request."""

from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import timedelta

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.nwp.archive import NwpArchive, SiteRuns
from skerry.data.nwp_io.assembly import ValueBudget
from skerry.data.nwp_io.rows import ISSUE_COLUMN
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.errors import SkerryError
from skerry.storage.serialization import State

_VARIABLE_PREFIX, _ATTRIBUTE_PREFIX = "__nwp__", "__attribute__"


def convert_inputs_to_state(table: Table) -> State:
    """Return the table's `nwp` and `site_attributes` in a form that `write_state` takes."""
    archive, attributes = table.nwp, table.site_attributes
    sites = {
        site: {field.name: getattr(runs, field.name) for field in fields(runs)}
        | {"issue_times": runs.issue_times.view(np.int64), "leads": runs.leads.view(np.int64)}
        for site, runs in (archive.sites if archive else {}).items()
    }
    return {
        "nwp": archive and {**vars(archive), "sites": sites},
        "site_attributes": None if attributes is None else attributes.to_dict(as_series=False),
    }


def restore_inputs(table: Table, state: State) -> Table:
    """Invert `convert_inputs_to_state`. A state without its keys has no such inputs."""
    archive, attributes = state.get("nwp"), state.get("site_attributes")
    if archive:
        sites = {
            site: SiteRuns(
                runs["issue_times"].view("M8[us]"),
                runs["leads"].view("m8[us]"),
                runs["values"],
                tuple(runs["direction_indices"]),
                runs["position"] and tuple(runs["position"]),
            )
            for site, runs in archive["sites"].items()
        }
        tuples = {name: tuple(value) for name, value in archive.items() if isinstance(value, list)}
        archive = NwpArchive(**(archive | tuples | {"sites": sites}))
    return replace(table, nwp=archive, site_attributes=attributes and pl.DataFrame(attributes))


def append_input_rows(
    frame: pl.DataFrame, table: Table, margin: timedelta, needs_later_runs: bool
) -> pl.DataFrame:
    """Return `frame`, some rows of the aligned `table`, with the inputs that they need.

    Attributes become columns. NWP becomes rows with an issue time, from `margin` before a site's
    first row. Runs issued over `margin` after its last are left out, unless `needs_later_runs`.
    """
    if table.site_attributes is not None:
        attributes = table.site_attributes.select(
            SITE_COLUMN, pl.exclude(SITE_COLUMN).name.prefix(_ATTRIBUTE_PREFIX)
        )
        frame = frame.join(attributes, SITE_COLUMN, "left", maintain_order="left")
    if not table.nwp:
        return frame
    frames, time = [frame], pl.col(TIME_COLUMN)
    ranges = frame.group_by(SITE_COLUMN, maintain_order=True).agg(a=time.min(), b=time.max())
    for site, first, last in ranges.rows():
        if runs := table.nwp.sites.get(site):
            valid_times = runs.issue_times[:, None] + runs.leads
            is_sent = valid_times >= np.datetime64(first - margin)
            is_sent[:, :-1] |= is_sent[:, 1:]  # The lead before, for interpolation
            is_sent &= ~np.isnan(runs.filled_values).all(2)
            if not needs_later_runs:
                is_sent[runs.issue_times > np.datetime64(last + margin)] = False
            columns = {
                ISSUE_COLUMN: runs.issue_times[np.nonzero(is_sent)[0]],
                TIME_COLUMN: valid_times[is_sent],
            }
            for name, values in zip(
                table.nwp.variables, runs.filled_values[is_sent].T, strict=True
            ):
                columns[_VARIABLE_PREFIX + name] = values
            frames.append(pl.DataFrame(columns).with_columns(pl.lit(site).alias(SITE_COLUMN)))
    return pl.concat(frames, how="diagonal")


def split_input_rows(
    frame: pl.DataFrame, job: Job, budget: ValueBudget
) -> tuple[pl.DataFrame, NwpArchive | None, pl.DataFrame | None]:
    """Invert `append_input_rows`: return the observations, the archive and the attributes."""
    archive = attributes = None
    frame = frame.with_columns(pl.col(SITE_COLUMN).cast(pl.String)) if job.nwp_variables else frame
    forecasts: Mapping[tuple[str, ...], pl.DataFrame] = {}
    if ISSUE_COLUMN in frame:
        rows = frame.drop_nulls([SITE_COLUMN, ISSUE_COLUMN, TIME_COLUMN])
        forecasts = rows.partition_by(SITE_COLUMN, as_dict=True)
        if (frame := frame.filter(pl.col(ISSUE_COLUMN).is_null())).is_empty():
            raise SkerryError("The body has no rows of observations.")
    if job.nwp_variables:
        sites = {site: _build_runs(rows, job, budget) for (site,), rows in forecasts.items()}
        archive = NwpArchive(job.nwp_variables, job.nwp_directions, sites, job.nwp_units)
    if job.site_attributes:
        columns = _select_prefixed(frame, _ATTRIBUTE_PREFIX, job.site_attributes)
        attributes = frame.with_columns(columns).select(
            pl.col(SITE_COLUMN).cast(pl.String), *job.site_attributes
        )
        attributes = attributes.unique(SITE_COLUMN, keep="first", maintain_order=True)
    return frame, archive, attributes


def _select_prefixed(frame: pl.DataFrame, prefix: str, names: tuple[str, ...]) -> list[pl.Expr]:
    """Return `names` as floats, with null for those that `frame` lacks or that are not finite."""
    columns = (pl.col(prefix + name) if prefix + name in frame else pl.lit(None) for name in names)
    floats = (column.cast(pl.Float64) for column in columns)
    return [
        pl.when(column.abs() < 1e30).then(column).alias(name)
        for name, column in zip(names, floats, strict=True)
    ]


def _build_runs(rows: pl.DataFrame, job: Job, budget: ValueBudget) -> SiteRuns:
    issues, valid_times = (
        rows[name].cast(pl.Datetime("us")).to_numpy() for name in (ISSUE_COLUMN, TIME_COLUMN)
    )
    issue_times, runs = np.unique(issues, return_inverse=True)
    leads, lead_indices = np.unique(valid_times - issues, return_inverse=True)
    shape = len(issue_times), len(leads), len(job.nwp_variables)
    budget.reserve_values(shape[0] * shape[1] * shape[2])
    values = np.full(shape, np.nan, np.float32)
    columns = _select_prefixed(rows, _VARIABLE_PREFIX, job.nwp_variables)
    values[runs, lead_indices] = rows.select(columns).to_numpy()
    directions = [i for i, name in enumerate(job.nwp_variables) if name in job.nwp_directions]
    return SiteRuns(issue_times, leads, values, tuple(directions))
