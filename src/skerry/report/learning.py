"""The report's sections on feature importance, owners' contributions and learning curves."""

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from skerry.report import charts
from skerry.report.view import MAX_LISTED_OWNERS, ReportView, sample_evenly

_MAX_INPUT_COUNT, _MAX_CURVE_COUNT = 15, 32


def build_context(view: ReportView) -> dict[str, object]:
    curves = {
        setting: np.array(losses)
        for setting, losses in view.run_result.loss_curves.items()
        if len(losses)
    }
    rounds = np.arange(1, max(map(len, curves.values()), default=0) + 1)
    contributions = sorted(
        (view.run_result.contributions or {}).items(),
        key=lambda item: (item[1] is None, -(item[1] or 0)),
    )
    importances = _average_feature_importance(view)
    federated_chart = None
    if len(rounds) > 1:
        description = "Validation loss after each round"
        federated_chart = charts.render_line_chart(
            rounds, curves, description, view.colors, from_zero=len(rounds) <= 3
        )
    return {
        "curves": curves,
        "federated_chart": federated_chart,
        "local_chart": _render_local_curves(view),
        "importances": importances[:_MAX_INPUT_COUNT],
        "input_count": len(importances),
        "contributions": sample_evenly(contributions, MAX_LISTED_OWNERS),
    }


def _render_local_curves(view: ReportView) -> Markup | None:
    """Plot the owners' local losses relative to round 1, as each owner scales its own data."""
    all_curves = [np.array(result.local_loss_curve) for result in view.owner_results.values()]
    curves = sample_evenly(
        [curve for curve in all_curves if len(curve) > 3 and curve[0] > 0], _MAX_CURVE_COUNT
    )
    if not curves:
        return None

    def plot_curves(axes: Axes) -> None:
        style = {"alpha": 0.6, "linewidth": 1.2, "marker": ""}
        for curve in curves:
            rounds = np.arange(1, len(curve) + 1)
            charts.plot_line(axes, rounds, curve / curve[0], "alone", view.colors["alone"], **style)

    return charts.render_chart(plot_curves, "Validation loss of owners alone", "count")


def _average_feature_importance(view: ReportView) -> list[tuple[str, float]]:
    """Return each input with its mean importance over owners, in descending order."""
    by_input: dict[str, list[float]] = {}
    for result in view.owner_results.values():
        for name, importance in result.feature_importance.items():
            by_input.setdefault(name, []).append(importance)
    means = {name: float(np.mean(importances)) for name, importances in by_input.items()}
    return sorted(means.items(), key=lambda item: -item[1])
