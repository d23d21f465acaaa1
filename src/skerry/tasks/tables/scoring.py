"""Scoring an owner's test rows, concatenated over folds."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN
from skerry.datasets import directions
from skerry.datasets.examples import SplitName
from skerry.evaluation.verdict import (
    BETTER,
    INCONCLUSIVE,
    MIN_BLOCK_COUNT,
    Verdict,
    compute_verdict,
)
from skerry.federation import create_rng
from skerry.storage.serialization import Arrays
from skerry.tasks.base import TestSet
from skerry.tasks.tables.columns import END_TIME_COLUMN
from skerry.tasks.tables.examples import TabularExamples, encode_class_targets
from skerry.tasks.tables.naive import fit_training_mean
from skerry.tasks.tables.records import PredictionSample, TabularPreprocessor, TabularReportData

_BOOTSTRAP_BLOCK_COUNT, _MAX_PLOTTED_ROWS = 30, 1000
_SPLIT_LABELS: dict[SplitName, str] = {"train": "training", "valid": "validation", "test": "test"}


class TabularTestSet(TestSet):
    def __init__(
        self, folds: Sequence[Mapping[SplitName, TabularExamples]], group_ids: np.ndarray
    ) -> None:
        tests = [fold["test"] for fold in folds]
        frame, statistics = tests[0].frame, tests[0].preprocessor.statistics
        indices = np.concatenate([test.row_indices for test in tests])
        self._folds, self._job = folds, tests[0].job
        self._classes, self._split_method = statistics.classes, statistics.split.method
        self._rows = frame.select(SITE_COLUMN, ROW_COLUMN, TIME_COLUMN, END_TIME_COLUMN)[indices]
        self._group_ids = group_ids[indices]
        self._labels = frame[self._job.target[0]].gather(indices)
        self._observed = np.concatenate([test.unscaled_targets for test in tests])
        self._direction_mask = tests[0].get_direction_mask()

    @cached_property
    def naive(self) -> np.ndarray:
        return np.concatenate(
            [fit_training_mean(fold["train"]).predict(fold["test"]) for fold in self._folds]
        )

    def compute_interval_coverage(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        is_covered = directions.compute_coverage_mask(
            self._observed, lower, upper, self._direction_mask
        )
        is_scored = ~np.isnan(self._observed + lower)
        return _compute_ratio(is_covered.sum(0), is_scored.sum(0))[:, None]

    def get_observed_values(self) -> np.ndarray:
        return self._observed

    def compute_mean_score(self, losses: np.ndarray) -> np.ndarray:
        return _compute_ratio(np.nansum(losses, 0), (~np.isnan(losses)).sum(0))[:, None]

    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        verdicts = []
        for errors, baseline_errors in zip(
            self._compute_losses(predicted).T,
            self._compute_losses(baseline).T,
            strict=True,
        ):
            mask = ~np.isnan(errors)
            scored = self._blocks[mask], errors[mask], baseline_errors[mask]
            verdicts.append(
                compute_verdict(
                    *scored, self._job.seed, comparison_count, self._job.loss == "absolute"
                )
            )
        return verdicts

    def build_report_data(self, predicted: Arrays) -> TabularReportData:
        plotted = {name: self._get_plot_values(values) for name, values in predicted.items()}
        order = create_rng(self._job.seed, "shown").permutation(len(self._observed))
        samples = []
        for target_index, observed in enumerate(self._observed.T):
            indices = order[~np.isnan(observed[order])][:_MAX_PLOTTED_ROWS]
            by_setting = {
                name: values[indices, target_index].astype(np.float32)
                for name, values in plotted.items()
            }
            samples.append(
                PredictionSample(
                    observed=observed[indices].astype(np.float32), predicted=by_setting
                )
            )
        notes = tuple(
            f"It has no {label} rows."
            for split, label in _SPLIT_LABELS.items()
            if not any(len(fold[split]) for fold in self._folds)
        )
        return TabularReportData(samples=tuple(samples), notes=notes)

    def to_frame(self, predicted: Arrays) -> pl.DataFrame:
        frames = [
            self._rows.select(site=SITE_COLUMN, row=ROW_COLUMN, target=pl.lit(target))
            .with_columns(self._build_output_columns(index, predicted))
            .drop_nulls("observed")
            for index, target in enumerate(self._job.target)
        ]
        return pl.concat(frames)

    @cached_property
    def _blocks(self) -> np.ndarray:
        """Each row's bootstrap block."""
        if self._split_method != "time" or not len(self._group_ids):
            return self._group_ids
        # Rows that are close in time are correlated, even across sites.
        times, ends = (self._rows[name].to_numpy() for name in (TIME_COLUMN, END_TIME_COLUMN))
        width = max(2 * (ends - times).max(), np.ptp(times) // _BOOTSTRAP_BLOCK_COUNT + 1)
        return (times - times.min()) // width

    @abstractmethod
    def _compute_losses(self, predicted: np.ndarray) -> np.ndarray:
        """Return squared or absolute errors by row and target, with NaN where unobserved."""

    def _get_plot_values(self, predicted: np.ndarray) -> np.ndarray:
        return predicted

    def _build_output_columns(self, target_index: int, predicted: Arrays) -> list[pl.Series]:
        return [
            pl.Series(name, values[:, target_index], nan_to_null=True)
            for name, values in {"observed": self._observed, **predicted}.items()
        ]


class RegressionTestSet(TabularTestSet):
    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        metrics = ("rmse", "mae", "median_ae", "r2")
        scores = np.full((len(metrics), len(self._job.target), 1), np.nan)
        absolute_errors = abs(self._compute_errors(predicted))
        for index, observed in enumerate(self._observed.T):
            if (is_observed := ~np.isnan(observed)).any():
                errors, targets = absolute_errors[is_observed, index], observed[is_observed]
                mse = (errors**2).mean()
                has_variance = (
                    np.ptp(targets) and self._job.target[index] not in self._job.directions
                )
                r2 = 1 - mse / targets.var() if has_variance else np.nan
                scores[:, index, 0] = np.sqrt(mse), errors.mean(), np.median(errors), r2
        bias = self.compute_mean_score(self._compute_errors(predicted))
        return dict(zip(metrics, scores, strict=True)) | {"bias": bias}

    def _compute_losses(self, predicted: np.ndarray) -> np.ndarray:
        errors = self._compute_errors(predicted)
        return abs(errors) if self._job.loss == "absolute" else errors**2

    def _compute_errors(self, predicted: np.ndarray) -> np.ndarray:
        return directions.wrap_errors(predicted - self._observed, self._direction_mask)


class ClassificationTestSet(TabularTestSet):
    """Binary metrics are for the higher class. Multiclass ones are one-vs-rest macro averages."""

    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        row_count, class_count = len(predicted), len(self._classes)
        confusion = self._compute_confusion_matrix(predicted)
        # A row of an unknown class is not in the confusion matrix, but counts as an error.
        predicted_counts = np.bincount(self._select_classes(predicted), minlength=class_count)
        correct_counts, observed_counts = confusion.diagonal(), confusion.sum(1)
        total_counts = observed_counts + predicted_counts
        is_averaged = (total_counts > 0) & (np.arange(class_count) >= (class_count == 2))
        is_positive = self._encode_observed_classes().T > 0
        aucs = [_compute_auc(*pair) for pair in zip(is_positive, predicted.T, strict=True)]
        pr_aucs = list(map(_compute_average_precision, is_positive, predicted.T, strict=True))
        scores = {
            "auc": _compute_nan_mean(np.array(aucs)),
            "pr_auc": _compute_nan_mean(np.array(pr_aucs)),
            "accuracy": _compute_ratio(correct_counts.sum(), row_count),
            "precision": _compute_nan_mean(
                (correct_counts / predicted_counts.clip(1))[is_averaged]
            ),
            "recall": _compute_nan_mean((correct_counts / observed_counts.clip(1))[is_averaged]),
            "f1": _compute_nan_mean((2 * correct_counts / total_counts.clip(1))[is_averaged]),
            "brier": _compute_ratio(self._compute_losses(predicted).sum(), row_count),
        }
        return {metric: np.full((1, 1), value) for metric, value in scores.items()}

    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        """Require enough events for an interval, and one detected event for `BETTER`.

        An event is a row outside the most frequent class. Without events, the lower of two
        probabilities would always win.
        """
        (verdict,) = super().compute_verdicts(predicted, baseline, comparison_count)
        if verdict.gain is None:
            return [verdict]
        confusion = self._compute_confusion_matrix(predicted)
        is_event = self._observed[:, 0] != confusion.sum(1).argmax()
        if len(np.unique(self._blocks[is_event])) < MIN_BLOCK_COUNT:
            return [Verdict(verdict=INCONCLUSIVE, gain=verdict.gain)]
        if verdict.verdict == BETTER and not count_events(confusion).detected:
            return [replace(verdict, verdict=INCONCLUSIVE)]
        return [verdict]

    def build_report_data(self, predicted: Arrays) -> TabularReportData:
        confusion = self._compute_confusion_matrix(predicted["federated"])
        weights = self._folds[-1]["test"].preprocessor.class_weights
        report_data = super().build_report_data(predicted)
        return replace(report_data, confusion_matrix=confusion, class_weights=weights)

    def _compute_confusion_matrix(self, predicted: np.ndarray) -> np.ndarray:
        class_count = len(self._classes)
        cells = self._observed[:, 0] * class_count + self._select_classes(predicted)
        counts = np.bincount(cells[~np.isnan(cells)].astype(int), minlength=class_count**2)
        return counts.reshape(class_count, -1)

    def _encode_observed_classes(self) -> np.ndarray:
        """Return the observed classes as probabilities, all 0 for an unknown class."""
        return np.nan_to_num(encode_class_targets(self._observed, len(self._classes)))

    def _select_classes(self, predicted: np.ndarray) -> np.ndarray:
        """Return each row's predicted class, under the class weights of its fold."""
        tests = [fold["test"] for fold in self._folds]
        parts = np.split(predicted, np.cumsum([len(test) for test in tests[:-1]], dtype=int))
        return np.concatenate(
            [
                select_classes(part, test.preprocessor.class_weights)
                for part, test in zip(parts, tests, strict=True)
            ]
        )

    def _compute_losses(self, predicted: np.ndarray) -> np.ndarray:
        return ((predicted - self._encode_observed_classes()) ** 2).sum(1, keepdims=True)

    def _get_plot_values(self, predicted: np.ndarray) -> np.ndarray:
        return predicted if predicted.shape[1] == 1 else self._select_classes(predicted)[:, None]

    def _build_output_columns(self, target_index: int, predicted: Arrays) -> list[pl.Series]:
        if len(self._classes) == 2:
            observed, *probabilities = super()._build_output_columns(target_index, predicted)
            return [observed.fill_null(0), *probabilities]
        classes = pl.Series(self._classes)
        class_indices = pl.Series(self._observed[:, 0], nan_to_null=True).cast(pl.UInt32)
        return [
            classes.gather(class_indices).fill_null(self._labels).alias("observed"),
            *(
                classes.gather(self._select_classes(values)).alias(name)
                for name, values in predicted.items()
            ),
        ]


class EventCounts(NamedTuple):
    """An event is a row outside the most frequent class."""

    observed: int
    detected: int


def count_events(confusion_matrix: np.ndarray) -> EventCounts:
    observed_counts = confusion_matrix.sum(1)
    is_event = np.arange(len(observed_counts)) != observed_counts.argmax()
    detected_count = confusion_matrix.diagonal()[is_event].sum()
    return EventCounts(int(observed_counts[is_event].sum()), int(detected_count))


def build_class_columns(predicted: np.ndarray, preprocessor: TabularPreprocessor) -> Arrays:
    """Return the columns that `skerry predict` writes for the class probabilities `predicted`."""
    classes = preprocessor.classes
    predicted_labels = np.array(classes)[
        select_classes(predicted, preprocessor.class_weights), None
    ]
    if len(classes) == 2:
        return {"predicted": predicted, "class": predicted_labels}
    probabilities = {f"probability {name}": predicted[:, [i]] for i, name in enumerate(classes)}
    return {"predicted": predicted_labels, **probabilities}


def expand_probabilities(predicted: np.ndarray) -> np.ndarray:
    """Return a column for each class. With two classes, `predicted` has only the higher one's."""
    return np.hstack([1 - predicted, predicted]) if predicted.shape[1] == 1 else predicted


def select_classes(predicted: np.ndarray, weights: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the class with the largest weight times probability. No `weights` means equal ones."""
    probabilities = expand_probabilities(predicted)
    return (probabilities * weights if len(weights) else probabilities).argmax(1)


def _compute_average_precision(is_positive: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean, over the positive rows, of the precision with that row as the cut-off."""
    scores, positives = np.sort(predicted), np.sort(predicted[is_positive])
    detected_counts = len(positives) - positives.searchsorted(positives)
    return _compute_nan_mean(detected_counts / (len(scores) - scores.searchsorted(positives)))


def _compute_auc(is_positive: np.ndarray, predicted: np.ndarray) -> float:
    """Return the probability that a positive row outranks a negative one. Ties count half."""
    negatives, positives = np.sort(predicted[~is_positive]), np.sort(predicted[is_positive])
    ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(_compute_ratio(ranks.sum() / 2, len(positives) * len(negatives)))


def _compute_ratio(numerator: np.ndarray, denominator: np.ndarray | int) -> np.ndarray:
    """Return the quotient, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator, denominator, np.nan)


def _compute_nan_mean(values: np.ndarray) -> float:
    return float(_compute_ratio(np.nansum(values), (~np.isnan(values)).sum()))
