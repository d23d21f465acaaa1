"""Attach NWP archives and site attributes to the owners' tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.config.nwp import AUXILIARY_PATH_SETTINGS, NO_NAMES
from skerry.data import site_metadata
from skerry.data.nwp.archive import NwpArchive
from skerry.data.nwp_io.assembly import ValueBudget
from skerry.data.nwp_io.reader import NwpReader, get_auxiliary_reader_options
from skerry.data.site_matching import SiteIndex
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Dataset, Table
from skerry.errors import SkerryError, format_list

type _TimeRange = tuple[np.datetime64, np.datetime64]


@dataclass(frozen=True)
class InputSources:
    """The sources of a job's inputs. Each is anything that `read_dataset` takes, or None."""

    observations: Any
    nwp: Any = None
    site_metadata: Any = None
    max_nwp_value_count: int | None = None
    """A server's limit on the memory of `nwp`."""

    @classmethod
    def from_job(cls, job: Job, source: Any) -> Self:
        """Return `source`, with the paths of `job` for the inputs that it does not have."""
        sources = source if isinstance(source, cls) else cls(source)
        paths = {
            name: getattr(job, name)
            for name in AUXILIARY_PATH_SETTINGS
            if getattr(job, name) and getattr(sources, name) is None
        }
        return replace(sources, **paths)


def is_path_source(source: Any) -> bool:
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


@dataclass
class InputCoverage:
    """How well the auxiliary inputs match some owners' observations."""

    notes: list[str] = field(default_factory=list)
    unmatched_labels: list[str] = field(default_factory=list)
    sites_without_nwp: list[str] = field(default_factory=list)
    disjoint_ranges: dict[str, tuple[_TimeRange, _TimeRange]] = field(default_factory=dict)
    """By site whose NWP is of another period, the range of its valid times and observations."""
    nwp_site_count: int = 0


def list_sites(tables: Mapping[str, Table]) -> dict[str, list[str]]:
    return {
        owner: table.frame[SITE_COLUMN].unique(maintain_order=True).to_list()
        for owner, table in tables.items()
    }


def has_auxiliary_inputs(job: Job, sources: InputSources) -> bool:
    return sources.nwp is not None or job.uses_site_attributes


def attach_inputs(dataset: Dataset[Table], job: Job, sources: InputSources) -> Dataset[Table]:
    """Return `dataset` with its NWP and site attributes. Raise SkerryError if they match none."""
    if not has_auxiliary_inputs(job, sources):
        return dataset
    index = SiteIndex(list_sites(dataset.tables))
    tables, coverage = read_inputs(dataset.tables, job, sources, index)
    return Dataset(tables, (*dataset.notes, *validate_coverage([coverage], index)))


def read_inputs(
    tables: Mapping[str, Table],
    job: Job,
    sources: InputSources,
    index: SiteIndex,
    known_attributes: site_metadata.AttributesByOwner | None = None,
) -> tuple[dict[str, Table], InputCoverage]:
    """Return `tables` with their inputs. `index` has their sites and every other owner's.

    `known_attributes` is given only at prediction, and holds those of the training sites.
    """
    is_prediction = known_attributes is not None
    tables, coverage = dict(tables), InputCoverage()
    metadata = site_metadata.read_site_metadata(
        sources.site_metadata,
        [sources.observations, sources.nwp],
        get_auxiliary_reader_options(job),
        index,
    )
    metadata.add_defaults(known_attributes or {}, index)
    if job.uses_site_attributes:
        for owner, table in tables.items():
            tables[owner] = replace(table, site_attributes=metadata.get_attributes(owner))
        coverage.notes += [] if is_prediction else metadata.describe_missing_sites(index)
    if sources.nwp is None or job.nwp_variables == (NO_NAMES,):
        return tables, coverage
    budget = ValueBudget(sources.max_nwp_value_count)
    reading = NwpReader(job, tables, index, metadata.get_positions(), budget).read(sources.nwp)
    coverage.notes += reading.notes
    coverage.unmatched_labels = reading.unmatched_labels
    for owner, table in tables.items():
        archive = reading.archives.get(owner, NwpArchive((), (), {}))
        coverage.sites_without_nwp += [
            s for s in index.sites_by_owner[owner] if s not in archive.sites
        ]
        # At prediction, runs that are too old are late, and a forecast falls back.
        disjoint = {} if is_prediction else _find_disjoint_sites(table, archive)
        coverage.disjoint_ranges |= disjoint
        sites = {site: runs for site, runs in archive.sites.items() if site not in disjoint}
        coverage.nwp_site_count += len(sites)
        tables[owner] = replace(table, nwp=replace(archive, sites=sites) if sites else None)
    return tables, coverage


def _find_disjoint_sites(
    table: Table, archive: NwpArchive
) -> dict[str, tuple[_TimeRange, _TimeRange]]:
    groups = table.frame.group_by(SITE_COLUMN, maintain_order=True)
    ranges = groups.agg(first=pl.col(TIME_COLUMN).min(), last=pl.col(TIME_COLUMN).max())
    disjoint = {}
    for site, first, last in ranges.rows():
        if runs := archive.sites.get(site):
            start, end = runs.issue_times[[0, -1]] + runs.leads[[0, -1]]
            if end < np.datetime64(first) or start > np.datetime64(last):
                disjoint[site] = (start, end), (np.datetime64(first), np.datetime64(last))
    return disjoint


def validate_coverage(coverages: Sequence[InputCoverage], index: SiteIndex) -> list[str]:
    """Return notes on `coverages`. Raise SkerryError if NWP was read but no site can use it."""
    notes = list(dict.fromkeys(note for coverage in coverages for note in coverage.notes))
    missing = [site for coverage in coverages for site in coverage.sites_without_nwp]
    disjoint = {site: pair for item in coverages for site, pair in item.disjoint_ranges.items()}
    has_nwp = any(coverage.nwp_site_count for coverage in coverages)
    if disjoint and not has_nwp:
        site, ranges = next(iter(disjoint.items()))
        valid, observed = (" to ".join(str(t.astype("M8[m]")) for t in pair) for pair in ranges)
        raise SkerryError(
            f"The NWP and the observations do not overlap in time. At {site} the NWP is valid "
            f"from {valid}, and the observations run from {observed}. Give --nwp the runs that "
            "were issued during the observations."
        )
    if missing and not has_nwp:
        labels = dict.fromkeys(label for item in coverages for label in item.unmatched_labels)
        if not labels:
            raise SkerryError(" ".join(["The NWP has no forecast for any site.", *notes[-2:]]))
        raise SkerryError(
            f"The NWP matches no site. It names {format_list(labels, 5)}, and the sites are "
            f"{format_list(index.describe_sites(), 5)}. Name each NWP file after its site, or add "
            "a column site."
        )
    if missing:
        notes.append(f"There is no NWP for {format_list(missing, 5)}.")
    if disjoint:
        notes.append(f"The NWP of {format_list(disjoint, 5)} is of another period, so is not used.")
    return notes
