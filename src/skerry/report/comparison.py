"""The report of a comparison: the ranking, then curves against rounds, bytes and seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes

from skerry.report import charts
from skerry.report.ranking import Ranking, RankingRow, Variant, build_ranking_rows
from skerry.report.templating import assign_colors, get_template_environment

MAX_LINE_COUNT = 8
_COST_AXES = {"rounds": ("rounds", 1), "bytes": ("MB, up and down", 1e6), "seconds": ("seconds", 1)}
"""By column of `Ranking.curves`, the axis label and the divisor of the values."""


@dataclass(frozen=True)
class _GroupSection:
    best: Variant
    runner_up: Variant | None
    margin: float | None
    """The fraction by which the best validation error is below the runner-up's."""
    is_within_seed_noise: bool
    rows_by_target: dict[str, list[RankingRow]]
    figures: dict[str, tuple[Markup, str]]
    """By cost, the chart and its axis label."""
    palette: dict[str, str]
    curve_count: int


def render_comparison(ranking: Ranking) -> str:
    best = ranking.groups[0][0]
    trial_notes = (note for group in ranking.groups for note in group[0].trials[0].notes)
    template = get_template_environment().get_template("comparison.html")
    return template.render(
        ranking=ranking,
        groups=[_build_group_section(ranking, group) for group in ranking.groups],
        first=best,
        seed_count=len(best.trials),
        notes=list(dict.fromkeys([*ranking.notes, *trial_notes])),
    )


def _build_group_section(ranking: Ranking, group: Sequence[Variant]) -> _GroupSection:
    best, runner_up = group[0], group[1] if len(group) > 1 else None
    curves = {
        variant.name: curve
        for variant in group
        if len(curve := ranking.curves.filter(variant=variant.name, seed=variant.job.seed))
    }
    plotted_curves = dict(list(curves.items())[:MAX_LINE_COUNT])
    palette = assign_colors(plotted_curves)
    figures = {
        cost: (
            charts.render_chart(
                partial(_plot_cost_curves, plotted_curves, palette, cost, divisor),
                f"Validation error against {cost}",
                "count" if cost == "rounds" else "number",
            ),
            axis_label,
        )
        for cost, (axis_label, divisor) in _COST_AXES.items()
        if plotted_curves
    }
    return _GroupSection(
        best=best,
        runner_up=runner_up,
        margin=1 - best.validation_error / runner_up.validation_error if runner_up else None,
        is_within_seed_noise=runner_up is not None and _is_within_seed_noise(best, runner_up),
        rows_by_target={
            target: build_ranking_rows(group, index) for index, target in enumerate(best.job.target)
        },
        figures=figures,
        palette=palette,
        curve_count=len(curves),
    )


def _is_within_seed_noise(best: Variant, runner_up: Variant) -> bool:
    """Return whether every target's margin is at most twice the standard deviation over seeds."""
    key = "valid", "federated", best.ranking_metric
    best_scores, runner_up_scores = best.scores[key], runner_up.scores[key]
    if len(best_scores) == 1:
        return True
    deviation = np.maximum(best_scores.std(0, ddof=1), runner_up_scores.std(0, ddof=1))
    return bool((runner_up_scores.mean(0) - best_scores.mean(0) <= 2 * deviation).all())


def _plot_cost_curves(
    curves: Mapping[str, pl.DataFrame],
    palette: Mapping[str, str],
    cost: str,
    divisor: float,
    axes: Axes,
) -> None:
    for name, curve in reversed(list(curves.items())):
        x, y = curve[cost].to_numpy() / divisor, curve["valid"].to_numpy()
        charts.plot_line(axes, x, y, name, palette[name])
    # Clip the y axis: the first rounds, or a variant that diverges, would flatten the other curves.
    errors = np.concatenate([curve["valid"].to_numpy() for curve in curves.values()])
    low, median = errors.min(), np.median(errors)
    high = min(errors.max(), max(low + 5 * (median - low), 1.05 * low))
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    axes.set_xlim(left=0)
