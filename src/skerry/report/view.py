"""A run's findings, indexed for the report's sections and limited to what one page can hold."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from skerry.datasets.base import DatasetStatistics
from skerry.report.findings import ALL_OWNERS, Findings
from skerry.report.templating import assign_colors
from skerry.storage.records import Record
from skerry.tasks import get_task_capabilities
from skerry.tasks.base import ReportData

MAX_VERDICT_ROWS = 1000
"""In all verdict tables together."""
MAX_LISTED_OWNERS = 100
"""In any other table of owners."""
MAX_TARGET_COUNT = 20
_HIGHER_IS_BETTER = {"auc", "pr_auc", "acc", "accuracy", "precision", "recall", "f1", "r2"}


class ReportView:
    def __init__(self, findings: Findings, max_target_count: int | None = MAX_TARGET_COUNT) -> None:
        capabilities = get_task_capabilities(findings.job)
        self.findings, self.job, self.run_result = findings, findings.job, findings.run_result
        self.owner_results, self.settings = findings.owner_results, findings.settings
        self.verdict_setting = capabilities.verdict_setting
        if self.verdict_setting != "federated" and _has_equal_scores(
            findings.scores, self.verdict_setting, "federated"
        ):
            self.settings = [name for name in self.settings if name != self.verdict_setting]
            self.verdict_setting = "federated"
        self.is_gridded = capabilities.is_gridded
        self.test_label = "the test period" if self.is_gridded else "the test rows"
        self.owners = list(self.run_result.owners)
        self.targets = list(self.job.target[:max_target_count])
        self.metric, self.loss_metric = capabilities.metric, capabilities.loss_metric
        self.fills_input = capabilities.fills_input
        self.higher_is_better = self.metric in _HIGHER_IS_BETTER
        self.colors = assign_colors(["observed", *self.settings])
        result_count = len(self.owner_results)
        is_deployed = self.run_result.absences is not None or result_count < len(self.owners)
        self.location = "simulation" if not is_deployed else "node" if result_count else "hub"
        self.subject = next(iter(self.owner_results)) if result_count == 1 else ALL_OWNERS
        """The owner whose scores the page leads with, or the mean over owners."""
        overall = "over the whole domain, by area" if self.is_gridded else "mean over owners"
        self.subject_label = overall if self.subject == ALL_OWNERS else f"for {self.subject}"

    def get_scores(self, owner: str, target: str, metric: str | None = None) -> dict[str, float]:
        """Return the score over all leads by setting, which is empty if nothing was scored."""
        return self._overall_scores.get((owner, target, metric or self.metric), {})

    def get_scores_by_lead(
        self, target: str, lead_count: int, metric: str | None = None
    ) -> dict[str, np.ndarray]:
        """Return the subject's score at each lead, by setting."""
        by_setting = {}
        scores = self._lead_scores.filter(target=target, metric=metric or self.metric)
        for (setting,), rows in scores.group_by("setting"):
            by_setting[setting] = np.full(lead_count, np.nan)
            by_setting[setting][rows["lead"].to_numpy() - 1] = rows["value"]
        return {name: by_setting[name] for name in self.settings if name in by_setting}

    def get_summed_count(self, name: str, target: str) -> int:
        """Return one of `RunResult.verdict_counts`, or 0 if the run has none."""
        counts = self.run_result.verdict_counts
        return int(counts[name][self.job.target.index(target)]) if counts else 0

    def is_better_score(self, score: float, other: float) -> bool:
        return score > other if self.higher_is_better else score < other

    def get_statistics[D: DatasetStatistics](self, statistics_type: type[D]) -> D:
        assert isinstance(self.run_result.statistics, statistics_type)
        return self.run_result.statistics

    def get_report_data[R: ReportData](self, data_type: type[R]) -> dict[str, R]:
        """Return each owner's report data, if it is of `data_type`."""
        by_owner = {owner: result.report_data for owner, result in self.owner_results.items()}
        return {owner: data for owner, data in by_owner.items() if isinstance(data, data_type)}

    def get_compared_report_data[R: ReportData](self, data_type: type[R]) -> dict[str, R]:
        """Return the report data of the owners that have all of `compared_settings`."""
        return {
            owner: data
            for owner, data in self.get_report_data(data_type).items()
            if self.owner_results[owner].is_trained_alone or "alone" not in self.compared_settings
        }

    @cached_property
    def compared_settings(self) -> list[str]:
        """The settings in charts that pool owners' test rows: `alone` only if some owner has it."""
        has_alone = any(result.is_trained_alone for result in self.owner_results.values())
        return [name for name in self.settings if name != "alone" or has_alone]

    def get_explanations[R: Record](self, explanation_type: type[R]) -> list[R]:
        """Return the owners' model explanations that are of `explanation_type`."""
        explanations = (result.explanation for result in self.owner_results.values())
        return [item for item in explanations if isinstance(item, explanation_type)]

    @cached_property
    def lead_count(self) -> int:
        """The last lead that has a score, or 0 for a task without leads."""
        return int(self._lead_scores["lead"].to_numpy().max(initial=0))

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for _, _, metric in self._overall_scores))

    @cached_property
    def _overall_scores(self) -> dict[tuple[str, str, str], dict[str, float]]:
        # Other metrics are shown only for the subject, and there may be millions of them.
        is_shown = pl.col("metric").is_in(
            [self.metric, "brier", "coverage_80", "coverage_95", "expected_coverage_80"]
        )
        rows = self.findings.scores.filter(
            pl.col("lead").is_null(),
            pl.col("target").is_in(self.targets),
            pl.col("setting").is_in(self.settings),
            is_shown | (pl.col("owner") == self.subject),
        )
        scores: dict[tuple[str, str, str], dict[str, float]] = {}
        for owner, setting, target, _, metric, value in rows.iter_rows():
            scores.setdefault((owner, target, metric), {})[setting] = value
        return scores

    @cached_property
    def _lead_scores(self) -> pl.DataFrame:
        return self.findings.scores.drop_nulls("lead").filter(owner=self.subject)


def _has_equal_scores(scores: pl.DataFrame, first: str, second: str) -> bool:
    first_values, second_values = (scores.filter(setting=name)["value"] for name in (first, second))
    return first_values.equals(second_values)


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` items, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]
