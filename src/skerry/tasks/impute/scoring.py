"""Scoring an owner's imputations on the cells that were observed and then masked."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import polars as pl

from skerry.datasets.examples import SplitName
from skerry.evaluation.metrics import MEAN, Metric, compute_metric
from skerry.evaluation.verdict import Verdict, compute_verdict
from skerry.storage.serialization import Arrays
from skerry.tasks.base import TestSet
from skerry.tasks.impute.examples import ImputationExamples
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.records import GAP_LENGTH_BIN_EDGES, ImputationReportData
from skerry.tasks.series.panel import Panel, SiteBoundaries, to_epoch_seconds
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

_MAX_PLOTTED_STEPS = 192


class ImputationTestSet(TestSet):
    def __init__(
        self,
        panel: Panel[ImputationSpec],
        examples: Mapping[SplitName, ImputationExamples],
        boundaries: SiteBoundaries,
        is_utc: bool,
    ) -> None:
        self._panel, self._spec, self._boundaries = panel, panel.spec, boundaries
        self._examples, self._cells, self._is_utc = examples, examples["test"].cells, is_utc

    @property
    def naive(self) -> np.ndarray:
        return self._cells.interpolated

    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        stds = None
        if self._spec.job.standardised:
            stds = self._panel.compute_target_stds(self._boundaries)[self._cells.site_indices]
        errors = self._compute_errors(predicted)
        return compute_error_scores(_compute_metric_by_target, errors, ~np.isnan(errors), stds)

    def compute_interval_coverage(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        observed = self._cells.ground_truth
        is_covered = (lower <= observed) & (observed <= upper)
        return _compute_metric_by_target(MEAN, is_covered, ~np.isnan(lower + observed))

    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        spec, ticks = self._spec, self._cells.ticks
        offsets = ticks - ticks.min() if len(ticks) else ticks
        # Cells of one outage or one day are correlated, even across sites, so most share a block.
        block_length = max(
            2 * spec.max_outage_length,
            spec.max_random_gap_length,
            min(spec.season_length, 24),
            ceil(offsets.max(initial=0) / BOOTSTRAP_BLOCK_COUNT),
        )
        blocks = offsets // block_length
        errors, baseline_errors = (
            self._compute_errors(values).T ** 2 for values in (predicted, baseline)
        )
        return [
            compute_verdict(
                blocks[mask],
                errors[target, mask],
                baseline_errors[target, mask],
                spec.job.seed,
                comparison_count,
            )
            for target, mask in enumerate(self._cells.query_mask.T)
        ]

    def to_frame(self, predicted: Arrays) -> pl.DataFrame:
        cells, sites = self._cells, self._panel.sites
        times = np.empty(len(cells), "datetime64[us]")
        for start, stop in zip(cells.site_offsets, cells.site_offsets[1:], strict=False):
            site = sites[cells.site_indices[start]]
            times[start:stop] = site.to_timestamps(cells.ticks[start:stop])
        rows, targets = np.nonzero(cells.query_mask)
        columns = {"gap": cells.gap_lengths, "observed": cells.ground_truth, **predicted}
        time_zone = "UTC" if self._is_utc else None
        return pl.DataFrame(
            {
                "site": pl.Series([site.site for site in sites]).gather(cells.site_indices[rows]),
                "time": pl.Series(times[rows]).dt.replace_time_zone(time_zone),
                "target": pl.Series(self._spec.job.target).gather(targets),
                **{name: values[rows, targets] for name, values in columns.items()},
            }
        )

    def build_report_data(self, predicted: Arrays) -> ImputationReportData:
        split = self._examples["test"].preprocessor.split
        return ImputationReportData(
            cell_counts=self._sum_by_gap_length(np.ones(self.naive.shape)),
            squared_errors={
                setting: self._sum_by_gap_length(self._compute_errors(predicted[setting]) ** 2)
                for setting in list_setting_names(predicted)
            },
            excerpts=tuple(
                self._build_excerpt(target, predicted) for target in range(self._spec.target_count)
            ),
            coverage=compute_data_coverage(self._panel, split, self._boundaries),
            site_errors=compute_site_errors(
                self._panel,
                self._cells.site_indices,
                self._compute_errors(predicted["federated"])[..., None],
                self._compute_errors(predicted["naive"])[..., None],
            ),
            notes=describe_empty_splits(self._examples)
            + describe_spikes(self._spec, self._panel.sites),
        )

    def _compute_errors(self, predicted: np.ndarray) -> np.ndarray:
        """Return errors by row and target, with NaN where nothing is scored."""
        return predicted.astype(np.float64) - self._cells.ground_truth

    def _sum_by_gap_length(self, values: np.ndarray) -> np.ndarray:
        bins = GAP_LENGTH_BIN_EDGES[:-1].searchsorted(self._cells.gap_lengths)
        return np.stack(
            [
                np.bincount(bins[mask, target], values[mask, target], len(GAP_LENGTH_BIN_EDGES))
                for target, mask in enumerate(self._cells.query_mask.T)
            ]
        )

    def _build_excerpt(self, target: int, predicted: Arrays) -> Excerpt | None:
        """Return the last test steps of `target` at the site with the most masked cells."""
        cells = self._cells
        if not len(rows := np.flatnonzero(cells.query_mask[:, target])):
            return None
        site_index = int(np.bincount(cells.site_indices[rows]).argmax())
        rows, site = rows[cells.site_indices[rows] == site_index], self._panel.sites[site_index]
        max_length = max(_MAX_PLOTTED_STEPS, 3 * self._spec.max_outage_length)
        last_tick = cells.ticks[rows[-1]]
        first_tick = max(cells.ticks[rows[0]], last_tick - max_length)
        rows, ticks = rows[cells.ticks[rows] >= first_tick], np.arange(first_tick, last_tick + 1)
        lines = {name: np.full(len(ticks), np.nan, np.float32) for name in predicted}
        for name, line in lines.items():
            line[cells.ticks[rows] - first_tick] = predicted[name][rows, target]
        return Excerpt(
            site=site.site,
            times=to_epoch_seconds(site.to_timestamps(ticks)),
            observed=site.values[ticks - site.first, target],
            predicted=lines,
        )


def _compute_metric_by_target(metric: Metric, errors: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `metric` over the cells in `mask`, with shape (targets, 1)."""
    return compute_metric(metric, errors, mask, 0)[:, None]
