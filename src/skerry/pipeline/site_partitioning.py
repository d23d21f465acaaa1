"""Partitioning the same sites into a given number of owners, for the `owners` setting."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from skerry.data.nwp.archive import merge_archives
from skerry.data.table import SITE_COLUMN, Table
from skerry.errors import SkerryError
from skerry.pipeline.table_summary import TableSummary

SiteGroup = dict[str, dict[str, str]]
"""By original owner and site name, the site's name in the group."""


def partition_sites(tables: Mapping[str, Table], group_count: int) -> dict[str, SiteGroup]:
    """Split the sites, sorted by owner and name, into `group_count` contiguous groups."""
    sites = [
        (owner, site)
        for owner in sorted(tables)
        for site in tables[owner].frame[SITE_COLUMN].unique().sort()
    ]
    if group_count > len(sites):
        raise SkerryError(
            f"The data has {len(sites)} site{'s' * (len(sites) > 1)}, too few for {group_count} "
            "owners. Lower --owners, or name the column that tells sites apart with --site."
        )
    name_counts = Counter(site for _, site in sites)
    groups: dict[str, SiteGroup] = {}
    for (owner, site), group_index in zip(
        sites, np.arange(len(sites)) * group_count // len(sites), strict=True
    ):
        members = groups.setdefault(f"group-{group_index + 1:0{len(str(group_count))}}", {})
        members.setdefault(owner, {})[site] = site if name_counts[site] == 1 else f"{owner}/{site}"
    return groups


def merge_group_tables(tables: Mapping[str, Table], members: SiteGroup) -> Table:
    """Return one table with the rows of the sites in `members`."""
    member_tables = [tables[owner] for owner in members]
    pairs = list(zip(member_tables, members.values(), strict=True))
    frames = [_select_sites(table.frame, sites) for table, sites in pairs]
    attributes = [
        _select_sites(table.site_attributes, sites)
        for table, sites in pairs
        if table.site_attributes is not None
    ]
    frequency_counts = Counter(table.step for table in member_tables if table.step)
    merged = replace(
        member_tables[0],
        frame=pl.concat(frames, how="diagonal").sort(SITE_COLUMN, maintain_order=True),
        column_types={
            name: column_type
            for table in member_tables
            for name, column_type in table.column_types.items()
        },
        units={name: unit for table in member_tables for name, unit in table.units.items()},
        nwp=merge_archives([(table.nwp, sites) for table, sites in pairs if table.nwp]),
        site_attributes=pl.concat(attributes, how="diagonal") if attributes else None,
        step=frequency_counts.most_common(1)[0][0] if frequency_counts else None,
        has_mixed_clocks=any(
            table.has_mixed_clocks or table.utc != member_tables[0].utc for table in member_tables
        ),
    )
    return (
        merged.merge_time_properties(member_tables) if isinstance(merged, TableSummary) else merged
    )


def _select_sites(frame: pl.DataFrame, new_names: dict[str, str]) -> pl.DataFrame:
    site = pl.col(SITE_COLUMN)
    return frame.filter(site.is_in(list(new_names))).with_columns(site.replace(new_names))


def describe_site_groups(groups: Mapping[str, SiteGroup]) -> str:
    def format_site_range(members: SiteGroup) -> str:
        names = [name for sites in members.values() for name in sites.values()]
        return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"

    ranges = "; ".join(
        f"{name}: {format_site_range(members)}" for name, members in list(groups.items())[:12]
    )
    return f"Sites were grouped into owners by name. {ranges}{'; and so on' * (len(groups) > 12)}."
