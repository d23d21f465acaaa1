"""The report's section on exceedance probabilities: Brier score, reliability and alerts."""

from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from skerry.config.distribution import format_decimal
from skerry.evaluation.probabilistic_scores import RELIABILITY_BIN_COUNT, format_brier_metric
from skerry.report import charts
from skerry.report.templating import MUTED_COLOR, assign_colors
from skerry.report.view import ReportView
from skerry.tasks.forecast.records import AlertCounts

MAX_EVENT_COUNT = 8
MIN_BIN_CASE_COUNT = 30
_ALERT_CUTOFF_BINS = (1, 3, 5, 7)
_COLORS = assign_colors(["federated", "climatology"])


@dataclass(frozen=True)
class _EventSummary:
    title: str
    brier: float
    climatology_brier: float | None
    reliability_chart: Markup | None
    lead_chart: Markup | None
    alerts: dict[str, AlertCounts]
    """By the probability from which an alert is issued."""

    @property
    def skill(self) -> float | None:
        return 1 - self.brier / self.climatology_brier if self.climatology_brier else None


def build_context(view: ReportView) -> dict[str, object]:
    pairs = product(range(len(view.targets)), range(len(view.job.exceedance)))
    summaries = filter(None, (_summarize_event(view, *pair) for pair in pairs))
    events = list(islice(summaries, MAX_EVENT_COUNT))
    has_request = view.job.quantiles or view.job.exceedance
    caution = (
        "There were too few validation values for a predictive distribution, so the quantiles "
        "and exceedance probabilities are empty."
    )
    has_rows_without_distribution = view.metrics and "pinball" not in view.metrics
    return {
        "events": events,
        "is_truncated": next(summaries, None) is not None,
        "min_case_count": MIN_BIN_CASE_COUNT,
        "colors": _COLORS,
        "cautions": [caution] if has_request and has_rows_without_distribution else [],
    }


def _summarize_event(view: ReportView, target: int, threshold_index: int) -> _EventSummary | None:
    name, threshold = view.targets[target], view.job.exceedance[threshold_index]
    metrics = {
        "federated": format_brier_metric(threshold),
        "climatology": format_brier_metric(threshold, is_climatology=True),
    }
    brier, climatology_brier = (
        view.get_scores(view.subject, name, metric).get("federated") for metric in metrics.values()
    )
    if brier is None:
        return None
    title, reliability_chart, alerts = f"{name} above {format_decimal(threshold)}", None, {}
    # These counts stay with the owners, so a hub has none.
    if by_owner := [
        np.stack([counts.case_counts, counts.probability_sums, counts.event_counts])
        for result in view.owner_results.values()
        if (counts := result.reliability)
    ]:
        cases, probability_sums, events = np.sum(by_owner, 0)[:, target, threshold_index]
        reliability_chart = _render_reliability_chart(view, title, cases, probability_sums, events)
        alerts = {
            f"{index / RELIABILITY_BIN_COUNT:.0%} or more": AlertCounts(
                hits=int(events[index:].sum()),
                misses=int(events[:index].sum()),
                false_alarms=int((cases - events)[index:].sum()),
            )
            for index in _ALERT_CUTOFF_BINS
        }
    lead_chart = _render_lead_chart(view, title, name, metrics)
    return _EventSummary(title, brier, climatology_brier, reliability_chart, lead_chart, alerts)


def _render_reliability_chart(
    view: ReportView,
    title: str,
    cases: np.ndarray,
    probability_sums: np.ndarray,
    events: np.ndarray,
) -> Markup | None:
    if not (is_shown := cases >= MIN_BIN_CASE_COUNT).any():
        return None
    x, y = (100 * values[is_shown] / cases[is_shown] for values in (probability_sums, events))

    def plot_reliability(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], color=MUTED_COLOR, linewidth=0.8)
        axes.plot(x, y, color=view.colors["federated"], marker="o", clip_on=False)
        axes.set(xlim=(0, 100), ylim=(0, 100))

    return charts.render_chart(plot_reliability, f"Reliability diagram for {title}")


def _render_lead_chart(
    view: ReportView, title: str, target: str, metrics: dict[str, str]
) -> Markup | None:
    if (lead_count := view.lead_count) < 2:
        return None
    series = {
        name: by_setting["federated"]
        for name, metric in metrics.items()
        if (by_setting := view.get_scores_by_lead(target, lead_count, metric))
    }
    leads, description = np.arange(1, lead_count + 1), f"Brier score by lead for {title}"
    return charts.render_line_chart(leads, series, description, _COLORS, from_zero=True)
