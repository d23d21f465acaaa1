"""The report's first section: the headline, each owner's verdict, and warnings."""

from dataclasses import dataclass

import numpy as np

from skerry.evaluation.verdict import BETTER, INCONCLUSIVE, MIN_GAIN, UNCOMPARED, UNTESTED, WORSE
from skerry.report import headline, skill_warnings
from skerry.report.findings import ALL_OWNERS
from skerry.report.templating import format_metric_name, format_number, format_percent
from skerry.report.view import MAX_VERDICT_ROWS, ReportView, sample_evenly

_VERDICT_ORDER = (BETTER, INCONCLUSIVE, WORSE, UNCOMPARED, UNTESTED)


@dataclass(frozen=True)
class _VerdictRow:
    owner: str
    verdict: str
    gain: float | None
    low: float | None
    high: float | None
    scores: dict[str, float]
    """By setting."""
    naive_warning: str | None


@dataclass(frozen=True)
class _TargetTable:
    name: str
    rows: list[_VerdictRow]
    """From best to worst, subsampled if there are too many."""
    verdict_counts: dict[str, int]
    gain_range: tuple[float, float]
    """The limits of the axis on which the intervals are drawn."""
    subject_scores: dict[str, float]
    mean_scores: dict[str, float]


def build_context(view: ReportView) -> dict[str, object]:
    return {
        "headline": headline.format_headline(view, view.job.target),
        "summary_sentences": [
            *headline.describe_other_verdicts(view, view.job.target),
            *_describe_mean_scores(view),
            *_build_hints(view),
        ],
        "cautions": [
            text for target in view.targets for text in skill_warnings.list_warnings(view, target)
        ],
        "targets": [_build_target_table(view, target) for target in view.targets],
        "comparison_count": len(view.owners) * len(view.job.target),
        "min_gain": MIN_GAIN,
    }


def _build_target_table(view: ReportView, target: str) -> _TargetTable:
    verdicts = view.findings.verdicts.filter(target=target).drop("target")
    rows = [
        _VerdictRow(
            **columns,
            scores=view.get_scores(columns["owner"], target),
            naive_warning=skill_warnings.get_naive_warning(view, columns["owner"], target),
        )
        for columns in verdicts.to_dicts()
    ]
    rows.sort(key=lambda row: (_VERDICT_ORDER.index(row.verdict), -(row.gain or 0)))
    sampled_rows = sample_evenly(rows, MAX_VERDICT_ROWS // len(view.targets))
    counts = headline.count_verdicts(view, [target])
    return _TargetTable(
        name=target,
        rows=sampled_rows,
        verdict_counts={verdict: counts[verdict] for verdict in _VERDICT_ORDER if counts[verdict]},
        gain_range=_compute_gain_range(sampled_rows),
        subject_scores=view.get_scores(view.subject, target),
        mean_scores=view.get_scores(ALL_OWNERS, target),
    )


def _compute_gain_range(rows: list[_VerdictRow]) -> tuple[float, float]:
    """Return axis limits for `rows`. Outlying intervals are clipped, so the others stay legible."""
    values = [value for row in rows for value in (row.low, row.gain, row.high) if value is not None]
    quantiles = np.quantile(values or [0], [0.02, 0.98], method="nearest")
    visible = np.clip([0, *quantiles, *(row.gain or 0 for row in rows)], -1, 1)
    margin = max(0.08 * np.ptp(visible), 0.001)
    return visible.min() - margin, visible.max() + margin


def _build_hints(view: ReportView) -> list[str]:
    if len(view.owners) == 1 and view.is_gridded:
        return ["To compare, divide the grid with --regions, or give each owner its own files."]
    if len(view.owners) == 1:
        return ["To compare, give each owner a file or folder, or name their column with --owner."]
    if view.location == "hub":
        return ["Each owner's verdict is in the report on its own node."]
    if view.loss_metric == "brier":
        return [
            "Verdicts judge how close the predicted probabilities came, and AUC only their order, "
            "so the two can disagree."
        ]
    return []


def _describe_mean_scores(view: ReportView) -> list[str]:
    scores = view.get_scores(view.subject, view.targets[0])
    if len(view.targets) > 1 or not {"federated", "naive"} <= scores.keys():
        return []
    baseline_labels = {"alone": "training alone", "naive": skill_warnings.get_naive_label(view)}
    if len(view.owners) == 1 or view.verdict_setting != "federated" or "alone" not in scores:
        del baseline_labels["alone"]
    score = scores["federated"]
    qualifier = "mean " * (view.subject == ALL_OWNERS and not view.is_gridded)
    if view.higher_is_better or not all(scores[setting] for setting in baseline_labels):
        comparison = " and ".join(
            f"{format_number(scores[setting])} for {label}"
            for setting, label in baseline_labels.items()
        )
        metric = format_metric_name(view.metric)
        return [f"The {qualifier}{metric} is {format_number(score)}, against {comparison}."]
    comparison = " and ".join(
        _format_relative_change(score, scores[setting], label)
        for setting, label in baseline_labels.items()
    )
    prefix = "Over all leads, the" if view.is_gridded else "The"
    sentences = [f"{prefix} {qualifier}error is {comparison}."]
    if view.verdict_setting != "federated" and len(view.owners) > 1 and scores.get("alone"):
        own_score = scores[view.verdict_setting]
        change = _format_relative_change(own_score, scores["alone"], "training alone")
        sentences.append(f"From each region's own cells only, it is {change}.")
    return sentences


def _format_relative_change(score: float, baseline_score: float, baseline_label: str) -> str:
    change = score / baseline_score - 1
    if not round(change, 3):
        return f"equal to that of {baseline_label}"
    direction = "above" if change > 0 else "below"
    return f"{format_percent(abs(change))} {direction} that of {baseline_label}"
