"""Give a table's NWP and site attributes the variables, units and time step of a resolved job."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data import names
from skerry.data.nwp.archive import HOUR, NwpArchive, SiteRuns
from skerry.data.resampling import DAILY, Frequency
from skerry.data.table import SITE_COLUMN, Table
from skerry.errors import SkerryError

_MIN_STEP_COVERAGE = 0.7
_MAX_STEP_COUNT, _MAX_DISTINCT_LEAD_RATIO = 400, 200


def align_inputs(table: Table, job: Job) -> Table:
    """Return `table` with exactly the inputs that `job` names. Those that it lacks are empty."""
    if not isinstance(table, Table):
        return table
    nwp = attributes = None
    if job.nwp_variables:
        nwp = select_job_variables(table.nwp or NwpArchive((), (), {}), job)
        frequency = Frequency.parse(job.every or "1h")
        horizon_seconds = frequency.count_steps(job.horizon or "1", "horizon") * frequency.seconds
        nwp = _resample_archive(nwp, frequency.base, table, horizon_seconds)
    if job.site_attributes:
        attributes = select_attributes(table, job.site_attributes)
    return replace(table, nwp=nwp, site_attributes=attributes)


def select_job_variables(archive: NwpArchive, job: Job) -> NwpArchive:
    sources = match_names(job.nwp_variables, archive.variables)
    return archive.select_variables(sources, job.nwp_directions, job.nwp_units)


def match_names(expected: Sequence[str], available: Collection[str]) -> dict[str, str | None]:
    """Return each of `expected` with its spelling in `available`, or None."""
    spellings = {names.compute_name_key(name): name for name in available}
    return {
        name: spellings.get(names.compute_name_key(name))
        or spellings.get(names.compute_unitless_key(name))
        for name in expected
    }


def list_input_labels(job: Job) -> list[str]:
    """Return names for the NWP variables and site attributes that differ from any column's."""
    return [
        *(f"the NWP's {name}" for name in job.nwp_variables),
        *(f"the site attribute {name}" for name in job.site_attributes),
    ]


def collect_input_values(
    table: Table, job: Job, periods: Mapping[str, tuple[np.datetime64, np.datetime64]]
) -> dict[str, np.ndarray]:
    """Return, by label, the values in the aligned `table` that are valid in each site's period."""
    forecasts = [np.zeros((0, len(job.nwp_variables)), np.float32)]
    for site, runs in (table.nwp.sites if table.nwp else {}).items():
        (start, stop), valid_times = periods[site], runs.issue_times[:, None] + runs.leads
        forecasts.append(runs.values[(start <= valid_times) & (valid_times < stop)])
    columns = list(np.concatenate(forecasts).T)
    if table.site_attributes is not None:
        sites = [site for site, (start, stop) in periods.items() if start < stop]
        attributes = table.site_attributes.filter(pl.col(SITE_COLUMN).is_in(sites))
        columns += [attributes[name].to_numpy() for name in job.site_attributes]
    return dict(zip(list_input_labels(job), columns, strict=True))


def select_attributes(table: Table, expected: Sequence[str]) -> pl.DataFrame:
    sites = table.frame[SITE_COLUMN].unique(maintain_order=True).to_frame()
    if table.site_attributes is not None:
        sites = sites.join(table.site_attributes, SITE_COLUMN, "left", maintain_order="left")
    columns = (
        (pl.col(source) if source else pl.lit(None)).cast(pl.Float64).alias(name)
        for name, source in match_names(expected, sites.columns[1:]).items()
    )
    return sites.select(SITE_COLUMN, *columns)


def _resample_archive(
    archive: NwpArchive, step: Frequency, table: Table, horizon_seconds: int
) -> NwpArchive:
    """Return amounts per `step` and, if that is a day or more, each run's mean over each step."""
    is_amount = np.isin(archive.variables, archive.hourly_amounts)
    scales = np.where(is_amount, step.seconds / 3600, 1).astype(np.float32)
    sites = {}
    for site, runs in archive.sites.items():
        spacing = 3600 * np.diff(runs.leads / HOUR).min(initial=np.inf)
        if step.seconds >= DAILY.seconds and spacing < 0.9 * step.seconds:
            # Later leads could serve only an origin whose newest run is over a month old.
            max_lead = np.timedelta64(2 * horizon_seconds + 32 * step.seconds, "s")
            count = max(2, int(runs.leads.searchsorted(max_lead, "right")))
            runs = replace(runs, leads=runs.leads[:count], values=runs.values[:, :count])
            runs = _average_over_steps(runs, step, is_amount, _get_step_phase(table, step))
        sites[site] = replace(runs, values=runs.values * scales)
    return replace(archive, sites=sites, hourly_amounts=())


def _get_step_phase(table: Table, step: Frequency) -> np.timedelta64:
    """Return the time from the start of a tick of `step` to the start of the table's period."""
    if step.months or Frequency.parse(table.step or str(step)).seconds < step.seconds:
        return np.timedelta64(0, "us")
    local_day = table.compute_local_times()[-1:].to_numpy().astype("M8[D]").astype("M8[us]")
    start = local_day - np.timedelta64(table.offset, "s")
    return np.timedelta64((start - step.to_timestamps(step.to_ticks(start)))[0], "us")


def _average_over_steps(
    runs: SiteRuns, step: Frequency, is_amount: np.ndarray, phase: np.timedelta64
) -> SiteRuns:
    """Return each run's time-weighted mean over every step that it mostly covers.

    A step's mean is placed at both its start and its last second, so any stamp inside selects it.
    """
    hours = runs.leads / HOUR
    first_ticks = step.to_ticks(runs.issue_times - phase)
    step_count = min(int(hours[-1] * 3600 / step.seconds) + 3, _MAX_STEP_COUNT)
    ticks = first_ticks[:, None] + np.arange(step_count)
    edges = step.to_timestamps(ticks.ravel()).reshape(ticks.shape) + phase
    edges = edges.astype("M8[us]") - runs.issue_times[:, None]
    # The value of each interval between leads: an amount's is at its end, any other's the mean.
    values = runs.filled_values.astype(np.complex64)
    directions = list(runs.direction_indices)
    values[..., directions] = np.exp(1j * np.radians(runs.filled_values[..., directions]))
    starts = np.append(max(2 * hours[0] - hours[1], 0), hours[:-1])
    previous = np.concatenate([values[:, :1], values[:, :-1]], 1)
    values = np.where(is_amount | np.isnan(previous), values, (values + previous) / 2)
    bounds = (edges / HOUR)[..., None]
    weights = (np.minimum(bounds[:, 1:], hours) - np.maximum(bounds[:, :-1], starts)).clip(0)
    weights = weights.astype(np.float32)
    covered = weights @ ~np.isnan(values)
    is_covered = covered >= _MIN_STEP_COVERAGE * np.diff(bounds, axis=1)
    means = weights @ np.nan_to_num(values) / covered.clip(1e-9)
    means[..., directions] = np.degrees(np.angle(means[..., directions])) % 360
    step_means = np.where(is_covered, means.real, np.nan)
    stamps = np.stack([edges[:, :-1], edges[:, 1:] - np.timedelta64(1, "s")], 2)
    leads, indices = np.unique(stamps, return_inverse=True)
    if len(leads) > _MAX_DISTINCT_LEAD_RATIO * stamps[0].size:
        raise SkerryError("The NWP's issue times are too irregular. Round them up to whole hours.")
    averaged = np.full((len(edges), len(leads), values.shape[2]), np.nan, np.float32)
    averaged[np.arange(len(edges))[:, None, None], indices] = step_means[:, :, None]
    return replace(runs, leads=leads, values=averaged)
