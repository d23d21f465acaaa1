"""An owner's NWP archive, and the selection of the runs that an origin may read."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property

import numpy as np

from skerry.data.units import convert_array_units

HOUR = np.timedelta64(3_600_000_000, "us")


@dataclass(frozen=True, eq=False)
class SiteRuns:
    """Every run at one site."""

    issue_times: np.ndarray
    """Sorted datetime64[us], on the table's clock."""
    leads: np.ndarray
    """Sorted timedelta64[us]."""
    values: np.ndarray
    """float32 by issue time, lead and variable, with NaN where absent."""
    direction_indices: tuple[int, ...] = ()
    """The variables that are angles in degrees, which are interpolated along the shorter arc."""
    position: tuple[float, float] | None = None
    """The site's latitude and longitude, if known."""

    def select_values(
        self, origin_times: np.ndarray, valid_times: np.ndarray, delay: np.timedelta64 | timedelta
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return values by origin, valid time and variable, and leads by origin and valid time.

        `valid_times` is by origin and valid time, and may precede the origin. Each value is from
        the newest run with `issue_time + delay <= origin` that covers it. The lead, in hours, is
        that of the newest run that gave a value. Both are NaN where no run did.
        """
        shape = np.broadcast_shapes((len(origin_times), 1), np.shape(valid_times))
        times = np.broadcast_to(valid_times, shape).astype("M8[us]").ravel()
        values = np.full((len(times), self.values.shape[2]), np.nan, np.float32)
        lead_hours = np.full(len(times), np.nan, np.float32)
        if self.values.size:
            cutoffs = np.asarray(origin_times, "M8[us]") - np.timedelta64(delay, "us")
            run_counts = np.minimum(
                self.issue_times.searchsorted(cutoffs, "right").repeat(shape[1]),
                self.issue_times.searchsorted(times - self.leads[0], "right"),
            )
            self._fill_from_newest_runs(times, run_counts - 1, values, lead_hours)
        return values.reshape(*shape, values.shape[1]), lead_hours.reshape(shape)

    def _fill_from_newest_runs(
        self, times: np.ndarray, runs: np.ndarray, values: np.ndarray, lead_hours: np.ndarray
    ) -> None:
        """Fill `values` and `lead_hours` from `runs`, and their gaps from ever older runs."""
        cells = np.arange(len(times))
        while True:
            leads = times[cells] - self.issue_times[runs.clip(0)]
            is_covered = (runs >= 0) & (leads <= self.leads[-1])
            cells, runs, leads = cells[is_covered], runs[is_covered], leads[is_covered]
            if not len(cells):
                return
            older, current = self._interpolate_leads(runs, leads), values[cells]
            is_first = np.isnan(lead_hours[cells]) & ~np.isnan(older).all(1)
            lead_hours[cells[is_first]] = leads[is_first] / HOUR
            values[cells] = current = np.where(np.isnan(current), older, current)
            has_gap = (np.isnan(current) & self.variable_mask).any(1)
            cells, runs = cells[has_gap], runs[has_gap] - 1

    def _interpolate_leads(self, runs: np.ndarray, leads: np.ndarray) -> np.ndarray:
        upper = self.leads.searchsorted(leads)
        values = self.filled_values[runs, upper]
        if len(between := np.flatnonzero(self.leads[upper] != leads)):
            upper = upper[between]
            start, stop = self.leads[upper - 1], self.leads[upper]
            weights = ((leads[between] - start) / (stop - start))[:, None]
            lower_values = self.filled_values[runs[between], upper - 1]
            values[between] = _interpolate_values(
                lower_values, values[between], weights, self._direction_mask
            )
        return values

    @cached_property
    def variable_mask(self) -> np.ndarray:
        """Whether each variable has any value."""
        return np.asarray(~np.isnan(self.values).all((0, 1)))

    @cached_property
    def _direction_mask(self) -> np.ndarray:
        return np.isin(np.arange(self.values.shape[2]), self.direction_indices)

    @cached_property
    def filled_values(self) -> np.ndarray:
        """`values`, interpolated over the gaps between each run's own leads."""
        is_absent, count = np.isnan(self.values), len(self.leads)
        if not is_absent.any():
            return self.values
        filled, indices = self.values.copy(), np.arange(count, dtype=np.int32)
        for variable in np.flatnonzero(self.variable_mask):
            mask, plane = is_absent[..., variable], filled[..., variable]
            lower = np.maximum.accumulate(np.where(mask, -1, indices), 1)
            upper = np.minimum.accumulate(np.where(mask, count, indices)[:, ::-1], 1)[:, ::-1]
            runs, gaps = np.nonzero(mask & (lower >= 0) & (upper < count))
            lower, upper = lower[runs, gaps], upper[runs, gaps]
            start, stop = self.leads[lower], self.leads[upper]
            plane[runs, gaps] = _interpolate_values(
                plane[runs, lower],
                plane[runs, upper],
                (self.leads[gaps] - start) / (stop - start),
                self._direction_mask[variable],
            )
        return filled


def _interpolate_values(
    start: np.ndarray, stop: np.ndarray, weights: np.ndarray, is_direction: np.ndarray
) -> np.ndarray:
    change = stop - start
    turned = (start + weights * ((change + 180) % 360 - 180)) % 360
    return np.where(is_direction, turned, start + weights * change)


@dataclass(frozen=True, eq=False)
class NwpArchive:
    """One owner's issued forecasts. A site with no run is not in `sites`."""

    variables: tuple[str, ...]
    """After members became a mean and NAME_spread, several models became NAME_MODEL, and wind
    components gained a speed and a direction."""
    directions: tuple[str, ...]
    sites: dict[str, SiteRuns]
    units: dict[str, str] = field(default_factory=dict)
    """The unit of each variable whose unit is known."""
    hourly_amounts: tuple[str, ...] = ()
    """The variables, such as rain, that are still amounts per hour and not per step of a job."""

    def select_variables(
        self, sources: Mapping[str, str | None], directions: Sequence[str], units: Mapping[str, str]
    ) -> NwpArchive:
        """Return the keys of `sources` as variables, each read from its value, in `units`."""
        names = tuple(sources)
        indices = tuple(index for index, name in enumerate(names) if name in directions)
        sites = {}
        for site, runs in self.sites.items():
            values = np.full((*runs.values.shape[:2], len(names)), np.nan, np.float32)
            for index, (name, source) in enumerate(sources.items()):
                if source is not None:
                    column = runs.values[..., self.variables.index(source)]
                    values[..., index] = convert_array_units(
                        column, name, self.units.get(source), units.get(name)
                    )
            sites[site] = replace(runs, values=values, direction_indices=indices)
        own_units = {
            name: self.units[source] for name, source in sources.items() if source in self.units
        }
        return NwpArchive(
            names,
            tuple(names[index] for index in indices),
            sites,
            own_units | {name: units[name] for name in names if name in units},
            tuple(name for name in names if sources[name] in self.hourly_amounts),
        )

    def compute_digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.variables, self.units)).encode())
        for site, runs in sorted(self.sites.items()):
            digest.update(site.encode())
            for array in (runs.issue_times, runs.leads, runs.values):
                digest.update(array.tobytes())
        return digest.digest()


def merge_archives(parts: Sequence[tuple[NwpArchive, Mapping[str, str]]]) -> NwpArchive | None:
    """Return one archive with the sites that each part's mapping renames, and all variables."""
    if not parts:
        return None
    archives = [archive for archive, _ in parts]
    variables = dict.fromkeys(name for archive in archives for name in archive.variables)
    directions = [name for archive in archives for name in archive.directions]
    units = {name: unit for archive in archives[::-1] for name, unit in archive.units.items()}
    sites: dict[str, SiteRuns] = {}
    for archive, new_names in parts:
        kept = {new_names[site]: runs for site, runs in archive.sites.items() if site in new_names}
        sources = {name: name if name in archive.variables else None for name in variables}
        merged = replace(archive, sites=kept).select_variables(sources, directions, units)
        sites |= merged.sites
    amounts = dict.fromkeys(name for archive in archives for name in archive.hourly_amounts)
    return replace(merged, sites=sites, hourly_amounts=tuple(amounts))
