"""The report's forecast section: error by lead, excerpts, AQI alerts and the timeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from markupsafe import Markup

from skerry.data.resampling import Frequency
from skerry.data.standards import STANDARDS
from skerry.report import charts
from skerry.report.backtest import build_backtest_tables
from skerry.report.series import build_timeline, format_duration, render_excerpts
from skerry.report.sites import build_site_tables
from skerry.report.view import MAX_LISTED_OWNERS, ReportView
from skerry.tasks.forecast.records import (
    ALERT_PROBABILITY,
    CLIMATOLOGY,
    PERSISTENCE,
    SEASONAL_NAIVE,
    AlertCounts,
    ForecastReportData,
)
from skerry.tasks.series.records import SeriesStatistics

_NAIVE_DESCRIPTIONS = {
    PERSISTENCE: "the last value",
    SEASONAL_NAIVE: "the last cycle",
    CLIMATOLOGY: "the usual value",
}


@dataclass(frozen=True)
class _AlertSummary:
    by_setting: dict[str, AlertCounts]
    """Summed over owners."""
    by_owner: dict[str, AlertCounts]
    """Of the federated model."""


def build_context(view: ReportView) -> dict[str, object]:
    job, report_data = view.job, view.get_report_data(ForecastReportData)
    frequency = Frequency.parse(view.get_statistics(SeriesStatistics).split.frequency)
    horizon = frequency.count_steps(job.horizon or "", "horizon")
    standard = STANDARDS[job.standard] if job.standard and "AQI" in view.targets else None
    step_text = format_duration(frequency, 1)
    lead_unit = f"{step_text[2:]}s" if step_text.startswith("1 ") else f"steps of {step_text}"
    methods = {method for data in report_data.values() for method in data.naive_methods}
    descriptions = [
        text for method, text in _NAIVE_DESCRIPTIONS.items() if method in methods or not methods
    ]
    return {
        "about": f"Forecast up to {format_duration(frequency, horizon)} ahead",
        "naive": f"Repeats {' or '.join(descriptions)}",
        "lead_label": f"{lead_unit} ahead",
        "lead_charts": _render_lead_charts(view, horizon) if horizon > 1 else [],
        "excerpts": render_excerpts(view, frequency, horizon, standard.bands if standard else ()),
        "standard": standard,
        "alerts": _summarize_alerts(view, report_data),
        "backtest_tables": build_backtest_tables(view),
        "alert_probability": ALERT_PROBABILITY,
        "site_tables": build_site_tables(view),
        "timeline": build_timeline(view, frequency),
    }


def _render_lead_charts(view: ReportView, horizon: int) -> list[tuple[str, str, Markup]]:
    """Return the target, subtitle and chart of each plot of a score by lead."""
    rendered, leads = [], np.arange(1, horizon + 1)
    for target in view.targets:
        if not (errors := view.get_scores_by_lead(target, horizon)):
            continue
        plots = {f"{view.metric.upper()}; lower is better": errors}
        # The settings' errors are often too close to distinguish, so also plot relative gains.
        has_alone = "alone" in errors and (errors["alone"] > 0).any()
        if len(view.targets) <= 3 and len(view.owners) > 1 and has_alone:
            alone = np.where(errors["alone"] > 0, errors["alone"], np.nan)
            plots["% of the error alone that is removed; higher is better"] = {
                setting: 100 * (1 - values / alone)
                for setting, values in errors.items()
                if setting != "naive"
            }
        for subtitle, series in plots.items():
            description = f"{target} by lead: {subtitle}"
            chart = charts.render_line_chart(
                leads, series, description, view.colors, series is errors
            )
            rendered.append((target, subtitle, chart))
    return rendered


def _summarize_alerts(
    view: ReportView, report_data: Mapping[str, ForecastReportData]
) -> _AlertSummary | None:
    by_owner = {owner: data.alerts for owner, data in report_data.items() if data.alerts}
    if not by_owner:
        return None
    totals, compared = {}, view.get_compared_report_data(ForecastReportData).values()
    for setting in view.compared_settings:
        if owner_counts := [data.alerts[setting] for data in compared if setting in data.alerts]:
            totals[setting] = AlertCounts(
                hits=sum(counts.hits for counts in owner_counts),
                misses=sum(counts.misses for counts in owner_counts),
                false_alarms=sum(counts.false_alarms for counts in owner_counts),
            )
    listed = islice(by_owner.items(), MAX_LISTED_OWNERS)
    return _AlertSummary(totals, {owner: alerts["federated"] for owner, alerts in listed})
