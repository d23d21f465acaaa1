"""The results of a comparison, ranked on validation and as tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import stdev
from typing import NamedTuple

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks import get_task_capabilities

_BASELINE_SETTINGS = ("naive", "alone", "federated-own", "pooled")
_PARAMETER_COUNT_COLUMNS = ("trained_parameters", "shared_parameters")
_CURVE_SCHEMA = pl.Schema(
    {"variant": str, "seed": int, "rounds": int, "bytes": int, "seconds": float, "valid": float}
)


class TrialResult(Record, id="report.trial_result"):
    """One job's result with one seed. Baselines set only `scores`, and failures only a message."""

    scores: Arrays = field(default_factory=dict)
    """By "split setting metric", a value for each target."""
    cell_checksums: list[list[list[int]]] = field(default_factory=list)
    """By split, each target's number of scored cells, and then a checksum of those cells."""
    notes: tuple[str, ...] = ()
    parameter_counts: tuple[int, int] = (0, 0)
    """Trained, and shared."""
    curve: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The validation error after each round."""
    costs: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    """Cumulative rounds, bytes and seconds: a row for each round, and one for the whole fit."""
    failure_message: str = ""


class TrainingCosts(NamedTuple):
    rounds: float
    bytes: float
    seconds: float


@dataclass(frozen=True)
class SeedStatistics:
    mean: float
    standard_deviation: float | None
    """None with one seed, or if a score is not finite."""


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    settings: dict[str, str]
    """The formatted values of the varied settings."""
    job: Job
    trials: Sequence[TrialResult]
    """By seed."""
    baselines: Sequence[TrialResult] = ()
    """By seed, the scores of `alone` and `pooled`, if they were requested."""

    @property
    def failure_message(self) -> str:
        return next(filter(None, (trial.failure_message for trial in self.trials)), "")

    @property
    def ranking_metric(self) -> str:
        """A metric that is additive over cells, so that the partition does not matter."""
        return get_task_capabilities(self.job).loss_metric

    @cached_property
    def scores(self) -> dict[tuple[str, ...], np.ndarray]:
        """By split, setting and metric, a row for each seed and a column for each target."""
        return {
            tuple(key.split()): np.stack([result.scores[key] for result in results])
            for results in (self.trials, self.baselines)
            if results and all(result.scores for result in results)
            for key in results[0].scores
        }

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.ranking_metric, *(key[2] for key in self.scores)]))

    @property
    def validation_error(self) -> float:
        """The geometric mean over targets, so that no target's unit outweighs another's."""
        means = self.scores["valid", "federated", self.ranking_metric].mean(0)
        return float(np.exp(np.nanmean(np.log(means + 1e-300))))

    @property
    def mean_costs(self) -> TrainingCosts:
        return TrainingCosts(*np.mean([trial.costs[-1] for trial in self.trials], 0).tolist())


@dataclass(frozen=True)
class RankingRow:
    """One setting's scores for one target, averaged over seeds."""

    rank: int | None
    """None for a baseline."""
    variant: Variant
    setting: str
    target_index: int

    def get_mean_score(self, split: str, metric: str) -> float:
        return float(self._get_seed_scores(split, self.setting, metric).mean())

    def summarize_ranking_metric(self, split: str) -> SeedStatistics:
        scores = self._get_seed_scores(split, self.setting, self.variant.ranking_metric)
        has_deviation = len(scores) > 1 and np.isfinite(scores).all()
        deviation = stdev(scores.tolist()) if has_deviation else None
        return SeedStatistics(float(scores.mean()), deviation)

    @property
    def shared_test_score(self) -> float:
        """The ranking metric of the model without personalization."""
        return float(self._get_seed_scores("test", "shared", self.variant.ranking_metric).mean())

    def to_columns(self) -> dict[str, str | float | None]:
        """Return the row's cells in comparison.csv, by column name."""
        variant, metric = self.variant, self.variant.ranking_metric
        cells: dict[str, str | float | None] = {
            "rank": self.rank,
            "variant": variant.name,
            "setting": self.setting,
        }
        for split in ("valid", "test"):
            summary = self.summarize_ranking_metric(split)
            cells |= {f"{split}_{metric}": summary.mean, f"{split}_sd": summary.standard_deviation}
        cells |= {f"test_{name}": self.get_mean_score("test", name) for name in variant.metrics[1:]}
        if self.rank:
            cells[f"shared_test_{metric}"] = self.shared_test_score
            cells |= variant.mean_costs._asdict()
            cells |= zip(_PARAMETER_COUNT_COLUMNS, variant.trials[0].parameter_counts, strict=True)
        return cells

    def _get_seed_scores(self, split: str, setting: str, metric: str) -> np.ndarray:
        return self.variant.scores[split, setting, metric][:, self.target_index]


def build_ranking_rows(group: Sequence[Variant], target_index: int) -> list[RankingRow]:
    """Return a row for each variant of a sorted `group`, and then the best one's baselines."""
    best = group[0]
    ranked = [
        RankingRow(rank, variant, "federated", target_index)
        for rank, variant in enumerate(group, 1)
    ]
    return ranked + [
        RankingRow(None, best, setting, target_index)
        for setting in _BASELINE_SETTINGS
        if ("test", setting, best.ranking_metric) in best.scores
    ]


@dataclass(frozen=True)
class Ranking:
    variants: tuple[Variant, ...]
    notes: tuple[str, ...] = ()

    @cached_property
    def groups(self) -> list[list[Variant]]:
        """The variants that were scored on the same cells, sorted by validation error."""
        groups: dict[str, list[Variant]] = {}
        for variant in self.variants:
            if not variant.failure_message:
                checksums = [trial.cell_checksums for trial in variant.trials]
                key = repr([variant.ranking_metric, variant.job.target, checksums])
                groups.setdefault(key, []).append(variant)
        return [
            sorted(group, key=lambda variant: variant.validation_error) for group in groups.values()
        ]

    @property
    def failed_variants(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.failure_message]

    @property
    def varied_settings(self) -> list[str]:
        return list(dict.fromkeys(name for variant in self.variants for name in variant.settings))

    @cached_property
    def table(self) -> pl.DataFrame:
        rows = [
            {"group": group_number, "target": target, **row.to_columns()}
            for group_number, group in enumerate(self.groups, 1)
            for target_index, target in enumerate(group[0].job.target)
            for row in build_ranking_rows(group, target_index)
        ]
        rows += [
            {"variant": variant.name, "failed": variant.failure_message}
            for variant in self.failed_variants
        ]
        return self._add_setting_columns(pl.DataFrame(rows, infer_schema_length=None))

    @cached_property
    def trials(self) -> pl.DataFrame:
        rows = [
            (variant.name, seed, setting, split, target, metric, value)
            for variant in self.variants
            for (split, setting, metric), values in variant.scores.items()
            for seed, by_target in enumerate(values.tolist(), variant.job.seed)
            for target, value in zip(variant.job.target, by_target, strict=True)
        ]
        columns = ["variant", "seed", "setting", "part", "target", "metric", "value"]
        return self._add_setting_columns(pl.DataFrame(rows, columns, orient="row"))

    @cached_property
    def curves(self) -> pl.DataFrame:
        rows = [
            (variant.name, seed, *point)
            for variant in self.variants
            if not variant.failure_message
            for seed, trial in enumerate(variant.trials, variant.job.seed)
            for point in _list_curve_points(trial)
        ]
        float_schema = dict.fromkeys(_CURVE_SCHEMA, pl.Float64) | {"variant": pl.String}
        return pl.DataFrame(rows, float_schema, orient="row").cast(_CURVE_SCHEMA)

    def _add_setting_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with a column for each varied setting, after `variant`."""
        index = frame.columns.index("variant") + 1
        for name in reversed(self.varied_settings):
            values = {variant.name: variant.settings.get(name) for variant in self.variants}
            column = frame["variant"].replace_strict(values, return_dtype=pl.String)
            frame.insert_column(index, column.alias(f"{name}_set" if name in frame else name))
        return frame.fill_nan(None)


def _list_curve_points(trial: TrialResult) -> list[tuple[float, ...]]:
    """Return the rounds, bytes, seconds and validation error after each round of `trial`."""
    # Trees are scored one round late, and a blend once more at its end, so align the last points.
    costs = trial.costs[:-1] if len(trial.costs) > len(trial.curve) else trial.costs
    points = zip(costs[::-1].tolist(), trial.curve[::-1].tolist(), strict=False)
    return [(*cost, error) for cost, error in points][::-1]
