"""Each site's skill over naive, which an owner's score can hide."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from skerry.errors import format_list
from skerry.evaluation.verdict import MIN_GAIN
from skerry.report.templating import format_count, format_gain
from skerry.report.view import ReportView

_MAX_ROW_COUNT, _MAX_NAME_COUNT = 50, 4


class SiteRow(NamedTuple):
    owner: str
    site: str
    naive: float
    federated: float
    skill: float

    @property
    def is_worse(self) -> bool:
        return self.skill <= -MIN_GAIN


@dataclass(frozen=True)
class SiteTable:
    target: str
    rows: list[SiteRow]
    """The sites with the least skill, in ascending order."""
    site_count: int
    median_skill: float


def build_site_tables(view: ReportView) -> list[SiteTable]:
    return [
        SiteTable(
            target, rows[:_MAX_ROW_COUNT], len(rows), float(np.median([row.skill for row in rows]))
        )
        for target in view.targets
        if (rows := _list_sites_by_skill(view, target))
    ]


def describe_worse_sites(view: ReportView, target: str, naive_clause: str) -> list[str]:
    rows = _list_sites_by_skill(view, target)
    has_several_owners = len(view.owner_results) > 1
    names = [
        f"{row.site}{f' of {row.owner}' * has_several_owners} ({format_gain(row.skill)})"
        for row in rows
        if row.is_worse
    ]
    if not names:
        return []
    return [
        f"The federated model is worse than {naive_clause} at {len(names):,} of "
        f"{format_count(len(rows), 'site')}: {format_list(names, _MAX_NAME_COUNT)}."
    ]


def _list_sites_by_skill(view: ReportView, target: str) -> list[SiteRow]:
    """Return the sites in ascending skill, or none if each one's score is that of its owner."""
    scores = view.findings.site_scores.filter(target=target)
    if scores["owner"].is_unique().all():
        return []
    return list(map(SiteRow._make, scores.sort("skill").select(pl.col(SiteRow._fields)).rows()))
