"""The report's tabular section: predicted against observed values, and the confusion matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from skerry.evaluation.importance import FeatureMasks
from skerry.report import charts
from skerry.report.templating import MUTED_COLOR
from skerry.report.view import MAX_LISTED_OWNERS, ReportView, sample_evenly
from skerry.storage.serialization import Arrays
from skerry.tasks.tables.records import PredictionSample, TabularReportData, TabularStatistics

_MAX_SCATTER_POINTS = 1000
_MAX_CLASS_COUNT = 15
_MAX_CROSS_EVALUATION_OWNERS = 12
_MAX_INPUT_COUNT = 20
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)

type _SamplesByOwner = Mapping[str, PredictionSample]


@dataclass(frozen=True)
class _RegressionCharts:
    scatter: Markup
    distributions: Markup


@dataclass(frozen=True)
class _ClassificationCharts:
    roc: Markup | None
    distributions: Markup
    palette: dict[str, str]
    """The color of each class in `distributions`."""


@dataclass(frozen=True)
class _CrossOwnerTable:
    owners: list[str]
    cells: list[list[list[float]]]
    """A score and its shade by model (federated last) and test owner (pooled last)."""


def build_context(view: ReportView) -> dict[str, object]:
    classes = view.get_statistics(TabularStatistics).classes
    report_data = view.get_compared_report_data(TabularReportData)
    figures: dict[str, _RegressionCharts | _ClassificationCharts] = {}
    for index, target in enumerate(view.targets):
        samples = {
            owner: data.samples[index]
            for owner, data in report_data.items()
            if len(data.samples[index].observed)
        }
        if samples and not classes:
            figures[target] = _render_regression_charts(view, target, samples)
        elif samples and len(classes) == 2:
            figures[target] = _render_classification_charts(view, target, samples, classes)
    average = "median" if view.job.loss == "absolute" else "mean"
    listed_results = islice(view.owner_results.items(), MAX_LISTED_OWNERS)
    return {
        "about": "Classification" if classes else "Regression",
        "naive": f"Always gives the training {'odds' if classes else average}",
        "classes": classes,
        "figures": figures,
        "confusion_matrix": _build_confusion_matrix(view, classes),
        "class_weights": next((data.class_weights for data in report_data.values()), ()),
        "cross_owner_table": _build_cross_owner_table(view),
        "attention_masks": _summarize_attention_masks(view),
        "row_counts": {owner: result.row_counts for owner, result in listed_results},
    }


def _merge_samples(view: ReportView, samples: _SamplesByOwner, max_row_count: int) -> Arrays:
    """Concatenate the owners' `samples`, each subsampled in proportion to its test row count."""
    row_counts = {
        owner: max(view.owner_results[owner].row_counts["test"], len(sample.observed))
        for owner, sample in samples.items()
    }
    total_row_count, subsamples = sum(row_counts.values()), []
    settings = [name for name in ("alone", "federated") if name in view.compared_settings]
    for owner, sample in samples.items():
        columns = sample.observed, *(sample.predicted[name] for name in settings)
        quota = -(-max_row_count * row_counts[owner] // total_row_count)
        indices = sample_evenly(range(len(sample.observed)), quota)
        subsamples.append(np.array(columns, np.float64)[:, indices])
    return dict(zip(("observed", *settings), np.hstack(subsamples), strict=True))


def _render_regression_charts(
    view: ReportView, target: str, samples: _SamplesByOwner
) -> _RegressionCharts:
    series = _merge_samples(view, samples, _MAX_SCATTER_POINTS)
    values = series["observed"], series["federated"]

    def plot_scatter(axes: Axes) -> None:
        limits = [series["observed"].min(), series["observed"].max()]
        axes.plot(limits, limits, color=MUTED_COLOR, linewidth=1, zorder=3)
        # Zero-length strokes draw dots with a fifth of the bytes of markers.
        x, y = (np.stack([column, column, column * np.nan], 1).ravel() for column in values)
        axes.plot(x, y, color=view.colors["federated"], linewidth=3.5, alpha=0.55)

    edges = np.min(values) + (np.ptp(values) or 1) * np.linspace(0, 1.000001, 31)
    return _RegressionCharts(
        scatter=charts.render_chart(plot_scatter, f"Predicted against observed {target}"),
        distributions=_render_histograms(series, view.colors, edges, f"Distributions of {target}"),
    )


def _render_classification_charts(
    view: ReportView, target: str, samples: _SamplesByOwner, classes: Sequence[str]
) -> _ClassificationCharts:
    series = _merge_samples(view, samples, 20 * _MAX_SCATTER_POINTS)
    by_class = {
        name: series["federated"][series["observed"] == index] for index, name in enumerate(classes)
    }
    palette = dict(zip(classes, (MUTED_COLOR, view.colors["federated"]), strict=True))
    edges, description = np.linspace(0, 1, 21), f"Predicted probabilities of {target}, by class"
    return _ClassificationCharts(
        roc=_render_roc_chart(view, target, samples),
        distributions=_render_histograms(by_class, palette, edges, description),
        palette=palette,
    )


def _render_histograms(
    series: Arrays, palette: dict[str, str], edges: np.ndarray, description: str
) -> Markup:
    """Render the first of `series` as a filled histogram, and the others as outlines over it."""

    def plot_histograms(axes: Axes) -> None:
        for index, (name, values) in enumerate(series.items()):
            percentages = 100 * np.histogram(values, edges)[0] / max(len(values), 1)
            axes.stairs(percentages, edges, color=palette[name], linewidth=1.8 if index else 1)
            if not index:
                axes.stairs(percentages, edges, color=palette[name], fill=True, alpha=0.12)

    return charts.render_chart(plot_histograms, description)


def _render_roc_chart(view: ReportView, target: str, samples: _SamplesByOwner) -> Markup | None:
    """Render the mean of the owners' ROC curves, as the reported AUC is the mean of their AUCs."""
    listed_samples = sample_evenly(list(samples.values()), MAX_LISTED_OWNERS)
    two_class_samples = [sample for sample in listed_samples if np.ptp(sample.observed)]
    if not two_class_samples:
        return None
    curves = {}
    for setting in view.compared_settings:
        rates = [
            compute_true_positive_rates(sample.observed, sample.predicted[setting])
            for sample in two_class_samples
        ]
        curves[setting] = 100 * np.mean(rates, 0)
    return charts.render_line_chart(
        100 * _FALSE_POSITIVE_RATES, curves, f"ROC curve for {target}", view.colors
    )


def compute_true_positive_rates(observed: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the true positive rate at false positive rates from 0 to 1, in steps of 0.01."""
    _, ranks = np.unique(-probabilities, return_inverse=True)
    false_positives, true_positives = (
        np.append(0, np.bincount(ranks, observed == label).cumsum()) for label in (0, 1)
    )
    return np.interp(
        _FALSE_POSITIVE_RATES,
        false_positives / false_positives[-1],
        true_positives / true_positives[-1],
    )


def _build_confusion_matrix(
    view: ReportView, classes: Sequence[str]
) -> dict[str, list[tuple[int, float]]]:
    """Return counts and row fractions by observed and predicted class, for the most frequent."""
    matrices = (data.confusion_matrix for data in view.get_report_data(TabularReportData).values())
    counts = np.sum([matrix for matrix in matrices if matrix is not None], 0)
    if not counts.any():
        return {}
    indices = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MAX_CLASS_COUNT])
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    return {classes[i]: [(int(counts[i, j]), fractions[i, j]) for j in indices] for i in indices}


def _build_cross_owner_table(view: ReportView) -> _CrossOwnerTable | None:
    """Return each local model's score on each owner's test rows, for the first target."""
    cross_scores = view.run_result.cross_owner_scores
    if not cross_scores or len(cross_scores.owners) < 2:
        return None
    indices = sample_evenly(range(len(cross_scores.owners)), _MAX_CROSS_EVALUATION_OWNERS)
    owners = [cross_scores.owners[index] for index in indices]
    local = np.column_stack(
        [cross_scores.by_owner[0][np.ix_(indices, indices)], cross_scores.pooled[0][indices]]
    )
    federated = [
        view.get_scores(owner, view.targets[0]).get("federated", np.nan) for owner in owners
    ]
    scores = np.vstack([local, [*federated, np.nan]])
    # Owners' test sets differ in difficulty, so each column is shaded over its own range.
    signed_scores = scores if view.higher_is_better else -scores
    worst, best = np.fmin.reduce(signed_scores), np.fmax.reduce(signed_scores)
    shades = np.nan_to_num((signed_scores - worst) / np.where(best > worst, best - worst, np.inf))
    return _CrossOwnerTable(owners, np.stack([scores, shades], -1).tolist())


def _summarize_attention_masks(view: ReportView) -> dict[str, list[tuple[float, float]]]:
    """Return the mean attention and its shade by decision step, for the most attended inputs."""
    explanations = view.get_explanations(FeatureMasks)
    if not explanations:
        return {}
    masks = np.mean([explanation.masks for explanation in explanations], 0).T
    indices, max_weight = np.argsort(-masks.sum(1))[:_MAX_INPUT_COUNT], masks.max() or 1
    return {
        explanations[0].columns[index]: [(weight, weight / max_weight) for weight in masks[index]]
        for index in indices
    }
