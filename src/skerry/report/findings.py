"""A run's results, as the tables that users and the report read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.resampling import Frequency
from skerry.datasets.backtest_windows import SEASONS
from skerry.datasets.time_splits import TimeSplit
from skerry.report.results import OwnerResult, RunResult, RunSummary
from skerry.storage.serialization import Arrays
from skerry.tasks.series.records import SeriesReportData

ALL_OWNERS = "all"
"""The owner name of the unweighted mean over owners or, on a grid, of the area-weighted score."""
_VERDICT_SCHEMA = {
    **dict.fromkeys(["owner", "target", "verdict"], pl.String),
    **dict.fromkeys(["gain", "low", "high"], pl.Float64),
}

_SITE_SCHEMA = {
    **dict.fromkeys(["owner", "site", "target"], pl.String),
    **dict.fromkeys(["naive", "federated"], pl.Float64),
}


@dataclass(frozen=True)
class Findings:
    job: Job
    run_result: RunResult
    owner_results: Mapping[str, OwnerResult]
    """All owners' in a simulation, one owner's on a node, and none on a hub."""
    summary: RunSummary
    notes: tuple[str, ...] = ()
    """The reader's assumptions and omissions."""

    @property
    def settings(self) -> list[str]:
        """The compared settings. `shared` equals `federated` unless there is a personal model."""
        has_personal_model = self.run_result.personal_model_count or any(
            result.has_personal_model for result in self.owner_results.values()
        )
        return [name for name in self.run_result.settings if name != "shared" or has_personal_model]

    @cached_property
    def scores(self) -> pl.DataFrame:
        """Columns owner, setting, target, lead, metric and value. A null lead means all leads."""
        by_owner = {owner: result.scores for owner, result in self.owner_results.items()}
        # A private job's scores never leave their owners, so only a simulation has their mean.
        has_all_owners = self.owner_results.keys() == set(self.run_result.owners)
        by_owner[ALL_OWNERS] = self.run_result.scores or (
            _average_scores(list(self.owner_results.values())) if has_all_owners else {}
        )
        return self._concatenate_scores(by_owner)

    @cached_property
    def window_starts(self) -> list[datetime]:
        """The first time of each window of a backtest."""
        if not isinstance(split := self.run_result.statistics.split, TimeSplit):
            return []
        ticks = np.array([test_start for _, _, test_start, _ in split.folds], np.int64)
        return Frequency.parse(split.frequency).to_timestamps(ticks).tolist()

    @cached_property
    def backtest_scores(self) -> pl.DataFrame:
        """Columns owner, setting, target, window, season, metric and value, over all leads.

        A row has either a `window`, given as its first time, or a `season`.
        """
        by_owner = {owner: result.period_scores for owner, result in self.owner_results.items()}
        frame = self._concatenate_scores({**by_owner, ALL_OWNERS: self.run_result.period_scores})
        periods, starts = frame["lead"].fill_null(0), self.window_starts
        windows = pl.Series("window", [*starts, *[None] * len(SEASONS)], pl.Datetime("us"))
        seasons = pl.Series("season", [*[None] * len(starts), *SEASONS], pl.String)
        labeled = frame.with_columns(windows.gather(periods), seasons.gather(periods))
        return labeled.select("owner", "setting", "target", "window", "season", "metric", "value")

    @cached_property
    def verdicts(self) -> pl.DataFrame:
        """Columns owner, target, verdict, gain, low and high; see `Verdict`."""
        rows = [
            (owner, target, verdict.verdict, verdict.gain, verdict.low, verdict.high)
            for owner, result in self.owner_results.items()
            for target, verdict in zip(self.job.target, result.verdicts, strict=True)
        ]
        return pl.DataFrame(rows, _VERDICT_SCHEMA, orient="row")

    @cached_property
    def site_scores(self) -> pl.DataFrame:
        """Columns owner, site, target, naive, federated and skill. Only series tasks have rows.

        `naive` and `federated` are RMSEs, and `skill` is the fraction of the first that is removed.
        """
        rows = [
            (owner, site, target, naive, federated)
            for owner, result in self.owner_results.items()
            if isinstance(data := result.report_data, SeriesReportData)
            and (errors := data.site_errors)
            for site, *by_target in zip(
                errors.sites, errors.naive.tolist(), errors.federated.tolist(), strict=True
            )
            for target, naive, federated in zip(self.job.target, *by_target, strict=True)
        ]
        frame = pl.DataFrame(rows, _SITE_SCHEMA, orient="row").drop_nans("federated")
        return frame.with_columns(skill=(1 - pl.col("federated") / pl.col("naive")).fill_nan(0))

    def _concatenate_scores(self, by_owner: Mapping[str, Arrays]) -> pl.DataFrame:
        frame = pl.concat([self._to_long_frame(*item) for item in by_owner.items()])
        return frame.filter(pl.col("value").is_not_nan(), pl.col("setting").is_in(self.settings))

    def _to_long_frame(self, owner: str, scores: Arrays) -> pl.DataFrame:
        values = np.stack(list(scores.values()), -1) if scores else np.empty((0, 0, 0, 0))
        setting, target, lead, metric = np.indices(values.shape).reshape(4, values.size)
        return pl.DataFrame(
            {
                "owner": pl.repeat(owner, values.size, eager=True),
                "setting": pl.Series(self.run_result.settings).gather(setting),
                "target": pl.Series(self.job.target).gather(target),
                "lead": pl.Series(lead).replace(0, None),
                "metric": pl.Series(list(scores), dtype=pl.String).gather(metric),
                "value": values.ravel().astype(np.float64),
            }
        )


def _average_scores(results: Sequence[OwnerResult]) -> Arrays:
    """Return each metric's mean of finite values, over the owners that trained alone if any did."""
    compared = [result for result in results if result.is_trained_alone]
    owner_scores = [result.scores for result in compared or results]
    stacks = {
        metric: np.ma.masked_invalid([scores[metric] for scores in owner_scores])
        for metric in owner_scores[0]
    }
    return {metric: stack.mean(0).filled(np.nan) for metric, stack in stacks.items()}
