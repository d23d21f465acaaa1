"""Scoring an owner's forecasts on observed values, which are the same for every setting."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy, replace
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np
import polars as pl

from skerry.config.distribution import format_exceedance_column
from skerry.data.standards import STANDARDS
from skerry.datasets import directions
from skerry.datasets.backtest_windows import SEASONS, compute_season_indices
from skerry.datasets.examples import SplitName
from skerry.evaluation.metrics import MEAN, compute_metric_by_lead
from skerry.evaluation.verdict import Verdict, compute_verdict
from skerry.storage.serialization import Arrays
from skerry.tasks.base import NWP_SETTING, TestSet
from skerry.tasks.forecast.examples import ForecastExamples, flatten_leads
from skerry.tasks.forecast.lead_features import LeadWindows
from skerry.tasks.forecast.naive import NaiveForecaster, fit_naive_forecaster
from skerry.tasks.forecast.panel import ForecastPanel
from skerry.tasks.forecast.records import (
    ALERT_PROBABILITY,
    AlertCounts,
    ForecastReportData,
)
from skerry.tasks.series.panel import SiteBoundaries, to_epoch_seconds
from skerry.tasks.series.records import Excerpt
from skerry.tasks.series.scoring import (
    BOOTSTRAP_BLOCK_COUNT,
    compute_data_coverage,
    compute_error_scores,
    compute_site_errors,
    describe_empty_splits,
    list_setting_names,
)
from skerry.tasks.series.spikes import describe_spikes

_MAX_PLOTTED_STEPS = 336
_MAX_NWP_BATCH_CELLS = 2**16


@dataclass(frozen=True)
class ForecastFold:
    examples: Mapping[SplitName, ForecastExamples]
    boundaries: SiteBoundaries

    @cached_property
    def naive_forecaster(self) -> NaiveForecaster:
        return fit_naive_forecaster(self.examples, self.boundaries.train_end)


class ForecastTestSet(TestSet):
    def __init__(self, folds: Sequence[ForecastFold], is_utc: bool) -> None:
        self._folds, self._is_utc = folds, is_utc
        self._boundaries = folds[0].boundaries._replace(end=folds[-1].boundaries.end)
        windows = [fold.examples["test"].windows for fold in folds]
        self._panel, self._spec = windows[0].panel, windows[0].panel.spec
        self._origins = np.concatenate([fold_windows.origins for fold_windows in windows])
        self._observed = self._panel.get_future_targets(self._origins)
        self._scored_mask = ~np.isnan(self._observed)
        mask = folds[0].examples["test"].get_direction_mask()
        self._direction_mask = None if mask is None else mask.reshape(self._observed.shape[1:])

    @cached_property
    def naive(self) -> np.ndarray:
        return np.concatenate(
            [fold.naive_forecaster.predict(fold.examples["test"]) for fold in self._folds]
        )

    def predict_baselines(self) -> Arrays:
        """Return the raw NWP, with `naive` in the cells that it does not cover."""
        job = self._spec.job
        if not (targets := [name for name in job.target if name in job.nwp_variables]):
            return {}
        predicted = self.naive.reshape(self._observed.shape).copy()
        size = max(1, _MAX_NWP_BATCH_CELLS // self._spec.horizon)
        for start in range(0, len(predicted), size):
            values = LeadWindows(self._panel, self._origins[start : start + size]).nwp_values
            for name in targets:
                raw = values[job.nwp_variables.index(name)]
                cells = predicted[start : start + size, job.target.index(name)]
                np.copyto(cells, raw, where=~np.isnan(raw))
        return {NWP_SETTING: flatten_leads(predicted)}

    def iterate_periods(self) -> Iterator[tuple[np.ndarray, Self]]:
        if not (window_count := self._spec.job.folds):
            return
        tests = [fold.examples["test"] for fold in self._folds]
        windows = np.repeat([test.preprocessor.fold for test in tests], list(map(len, tests)))
        times = self._spec.frequency.to_timestamps(self._panel.get_ticks(self._origins))
        seasons = compute_season_indices(times)
        for indices, count in (windows, window_count), (seasons, len(SEASONS)):
            for index in range(count):
                rows, subset = np.flatnonzero(indices == index), copy(self)
                subset._origins, subset._observed = self._origins[rows], self._observed[rows]
                subset._scored_mask = self._scored_mask[rows]
                yield rows, subset

    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        stds = None
        if self._spec.job.standardised:
            sites = self._panel.get_site_indices(self._origins)
            stds = self._panel.compute_target_stds(self._boundaries)[sites, :, None]
        errors = self._compute_errors(predicted)
        scores = compute_error_scores(compute_metric_by_lead, errors, self._scored_mask, stds)
        return scores | {"bias": compute_metric_by_lead(MEAN, errors, self._scored_mask)}

    def get_observed_values(self) -> np.ndarray:
        return flatten_leads(self._observed)

    def compute_mean_score(self, losses: np.ndarray) -> np.ndarray:
        losses = losses.reshape(self._observed.shape)
        return compute_metric_by_lead(MEAN, losses, ~np.isnan(losses))

    def compute_interval_coverage(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        lower, upper = lower.reshape(self._observed.shape), upper.reshape(self._observed.shape)
        is_covered = directions.compute_coverage_mask(
            self._observed, lower, upper, self._direction_mask
        )
        return compute_metric_by_lead(MEAN, is_covered, self._scored_mask & ~np.isnan(lower))

    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        # Forecasts that overlap in time are correlated, even across sites, so they share a block.
        offsets = self._panel.get_ticks(self._origins) - self._boundaries.test_start[0]
        block_length = ceil(offsets.max(initial=0) / BOOTSTRAP_BLOCK_COUNT)
        blocks = offsets // max(2 * self._spec.horizon, block_length)
        is_absolute = self._spec.job.loss == "absolute"
        compute_losses = np.abs if is_absolute else np.square
        errors, baseline_errors = (
            compute_losses(np.where(self._scored_mask, self._compute_errors(values), 0)).sum(2).T
            for values in (predicted, baseline)
        )
        return [
            compute_verdict(
                blocks[mask],
                errors[target, mask],
                baseline_errors[target, mask],
                self._spec.job.seed,
                comparison_count,
                is_absolute,
            )
            for target, mask in enumerate(self._scored_mask.any(2).T)
        ]

    def to_frame(self, predicted: Arrays) -> pl.DataFrame:
        order = self._origins.argsort()  # By site, not by fold.
        columns = {"observed": self._observed, **predicted}
        columns = {name: values[order] for name, values in columns.items()}
        frame = build_long_frame(self._panel, self._origins[order], columns, self._is_utc)
        return frame.drop_nulls("observed")

    def build_report_data(self, predicted: Arrays) -> ForecastReportData:
        first, last = (self._folds[index].examples for index in (0, -1))
        split = replace(first["test"].preprocessor.split, end=last["test"].preprocessor.split.end)
        tested = max((fold.examples["test"] for fold in self._folds), key=len)
        return ForecastReportData(
            naive_methods=self.naive_forecaster.methods,
            excerpts=tuple(
                self._build_excerpt(target, predicted) for target in range(self._spec.target_count)
            ),
            coverage=compute_data_coverage(self._panel, split, self._boundaries),
            site_errors=compute_site_errors(
                self._panel,
                self._panel.get_site_indices(self._origins),
                self._compute_errors(predicted["federated"]),
                self._compute_errors(predicted["naive"]),
            ),
            alerts=self._count_alerts(predicted),
            notes=describe_empty_splits({**last, "test": tested})
            + describe_spikes(self._spec, self._panel.sites),
        )

    @property
    def naive_forecaster(self) -> NaiveForecaster:
        return self._folds[-1].naive_forecaster

    def _compute_errors(self, predicted: np.ndarray) -> np.ndarray:
        """Return errors by origin, target and lead, with NaN where nothing was observed."""
        errors = (predicted.reshape(self._observed.shape) - self._observed).astype(np.float64)
        return directions.wrap_errors(errors, self._direction_mask)

    def _count_alerts(self, predicted: Arrays) -> dict[str, AlertCounts]:
        job = self._spec.job
        if not job.standard or "AQI" not in job.target:
            return {}
        target, threshold = job.target.index("AQI"), STANDARDS[job.standard].bad_above
        mask = self._scored_mask[:, target]
        is_exceeded, alerts = self._observed[:, target][mask] > threshold, {}
        for setting in list_setting_names(predicted):
            is_alert = predicted[setting] > threshold
            if (
                setting == "federated"
                and (column := format_exceedance_column(threshold)) in predicted
            ):
                probabilities = predicted[column]
                is_alert = np.where(
                    np.isnan(probabilities), is_alert, probabilities >= ALERT_PROBABILITY
                )
            is_alert = is_alert.reshape(self._observed.shape)[:, target][mask]
            alerts[setting] = AlertCounts(
                hits=int((is_exceeded & is_alert).sum()),
                misses=int((is_exceeded & ~is_alert).sum()),
                false_alarms=int((~is_exceeded & is_alert).sum()),
            )
        return alerts

    def _build_excerpt(self, target: int, predicted: Arrays) -> Excerpt | None:
        """Concatenate the last forecasts of `target` at the site with the most scored origins."""
        panel, origins, horizon = self._panel, self._origins, self._spec.horizon
        rows = np.flatnonzero(self._scored_mask[:, target].any(1))
        if not len(rows):
            return None
        site_indices = panel.get_site_indices(origins[rows])
        site_index = int(np.bincount(site_indices).argmax())
        rows, site = rows[site_indices == site_index], panel.sites[site_index]
        last_origin = origins[rows[-1]]
        # Each forecast is plotted until the next one starts, at most a horizon later.
        rows = rows[origins[rows] > last_origin - max(_MAX_PLOTTED_STEPS - horizon, 1)]
        test_stride = self._spec.job.stride or 1
        stride = max(1, horizon // test_stride) * test_stride
        rows = rows[np.unique((origins[rows] - last_origin) // stride, return_index=True)[1]]
        positions = np.arange(origins[rows[0]] + 1, last_origin + horizon + 1)
        lines = {name: np.full(len(positions), np.nan, np.float32) for name in predicted}
        for row in rows:
            start = origins[row] + 1 - positions[0]
            for name, line in lines.items():
                line[start : start + horizon] = predicted[name][row].reshape(-1, horizon)[target]
        ticks = panel.get_ticks(positions[:1]) + np.arange(len(positions))
        return Excerpt(
            site=site.site,
            times=to_epoch_seconds(site.to_timestamps(ticks)),
            observed=panel.observed_targets[target, positions],
            predicted=lines,
        )


def build_long_frame(
    panel: ForecastPanel, origins: np.ndarray, columns: Arrays, is_utc: bool
) -> pl.DataFrame:
    """Return site, origin, time, target and `columns`, with a row per origin, target and lead."""
    targets, horizon = panel.spec.job.target, panel.spec.horizon
    origin, target, lead = np.indices((len(origins), len(targets), horizon)).reshape(3, -1)
    times = panel.get_timestamps(origins, np.arange(horizon + 1))
    site_names = [site.site for site in panel.sites]
    frame = pl.DataFrame(
        {
            "site": _gather_names(site_names, panel.get_site_indices(origins)[origin]),
            "origin": times[origin, 0],
            "time": times[origin, lead + 1],
            "target": _gather_names(targets, target),
            **{
                name: pl.Series(values.ravel(), nan_to_null=True)
                for name, values in columns.items()
            },
        }
    )
    if is_utc:
        return frame.with_columns(pl.col("origin", "time").dt.replace_time_zone("UTC"))
    return frame


def _gather_names(names: Sequence[str], indices: np.ndarray) -> pl.Series:
    series = pl.Series(names, dtype=pl.String)
    return series.new_from_index(0, len(indices)) if len(names) == 1 else series.gather(indices)
