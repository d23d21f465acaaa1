"""A backtest's scores by window and by season."""

from dataclasses import dataclass
from datetime import datetime, time

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import date2num

from skerry.report import charts
from skerry.report.view import ReportView

_SEASON_LABELS = {
    "DJF": "December to February",
    "MAM": "March to May",
    "JJA": "June to August",
    "SON": "September to November",
}


@dataclass(frozen=True)
class PeriodRow:
    label: str
    scores: dict[str, float]
    """By setting."""
    coverage: float | None
    """Of the federated model's 80% interval."""

    @property
    def skill(self) -> float | None:
        """The fraction of the naive error that the federated model removes."""
        naive, federated = self.scores.get("naive"), self.scores.get("federated")
        return 1 - federated / naive if naive and federated is not None else None


@dataclass(frozen=True)
class BacktestTable:
    target: str
    windows: list[PeriodRow]
    seasons: list[PeriodRow]
    chart: Markup


def build_backtest_tables(view: ReportView) -> list[BacktestTable]:
    """Return a table for each target that has scores by window."""
    frame = view.findings.backtest_scores.filter(owner=view.subject)
    starts = view.findings.window_starts
    has_time_of_day = any(start.time() != time(0) for start in starts)
    time_format = "%Y-%m-%d %H:%M" if has_time_of_day else "%Y-%m-%d"
    tables = []
    for target in view.targets:
        if (scores := frame.filter(target=target)).is_empty():
            continue
        windows = [
            _build_row(view, start.strftime(time_format), scores.filter(window=start))
            for start in starts
        ]
        seasons = [
            _build_row(view, label, scores.filter(season=season))
            for season, label in _SEASON_LABELS.items()
            if season in scores["season"]
        ]
        chart = _render_window_chart(view, starts, windows, f"{target} by window")
        tables.append(BacktestTable(target, windows, seasons, chart))
    return tables


def _build_row(view: ReportView, label: str, scores: pl.DataFrame) -> PeriodRow:
    by_setting = dict(scores.filter(metric=view.metric).select("setting", "value").rows())
    return PeriodRow(
        label, by_setting, next(iter(scores.filter(metric="coverage_80")["value"]), None)
    )


def _render_window_chart(
    view: ReportView, starts: list[datetime], rows: list[PeriodRow], description: str
) -> Markup:
    def plot_scores(axes: Axes) -> None:
        for setting in view.settings:
            values = np.array([row.scores.get(setting, np.nan) for row in rows])
            charts.plot_line(axes, date2num(starts), values, setting, view.colors[setting])
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 if 0 < axes.dataLim.y1 < np.inf else 1)

    return charts.render_chart(plot_scores, description, "time")
