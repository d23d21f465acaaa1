"""An owner's test set on a grid. Its predictions are score sums; see `datasets.grid.scoring`."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from math import ceil

import numpy as np

from skerry.datasets.grid.climatology import describe_climatology
from skerry.datasets.grid.examples import RolloutEvaluationExamples
from skerry.datasets.grid.regions import SCORECARD_REGIONS
from skerry.datasets.grid.scoring import (
    FIRST_SCORECARD_INDEX,
    OWN_AREA_INDEX,
    SHARED_AREA_INDEX,
    SQUARED_ERROR_INDEX,
    WEIGHT_INDEX,
    compute_grid_scores,
)
from skerry.evaluation.verdict import Verdict, compute_verdict
from skerry.storage.serialization import Arrays
from skerry.tasks.base import ReportData, TestSet

_BOOTSTRAP_BLOCK_COUNT = 40


class GridReportData(ReportData, id="grid.report_data"):
    climatology_description: str
    scorecard_regions: tuple[str, ...]
    scorecard_sums: Arrays
    """By setting: region, target, lead, and then the sums of squared errors and of weights."""


class GridTestSet(TestSet):
    def __init__(self, examples: RolloutEvaluationExamples) -> None:
        self._examples, self._spec = examples, examples.view.spec
        self._statistics = examples.preprocessor.statistics

    @cached_property
    def naive(self) -> np.ndarray:
        def iterate_persistence(history: np.ndarray, origins: np.ndarray) -> Iterator[np.ndarray]:
            return repeat(self._get_persistence_frame(history), self._examples.lead_count)

        return self._examples.compute_score_sums(iterate_persistence)

    def predict_baselines(self) -> Arrays:
        view, scorer = self._examples.view, self._examples.scorer

        def iterate_climatology(history: np.ndarray, origins: np.ndarray) -> Iterator[np.ndarray]:
            for lead in range(1, self._examples.lead_count + 1):
                means = scorer.climatology.get_means(origins + lead)
                means = self._spec.pad_to_domain(scorer.view.grid, means)[..., *view.index]
                yield np.where(np.isnan(means), self._get_persistence_frame(history), means)

        return {"climatology": self._examples.compute_score_sums(iterate_climatology)}

    def compute_scores(self, predicted: np.ndarray) -> Arrays:
        return compute_grid_scores(predicted[..., OWN_AREA_INDEX, :])

    def compute_totals(self, predicted: Sequence[np.ndarray]) -> Arrays:
        return {"sums": np.stack(predicted)[..., SHARED_AREA_INDEX, :]}

    def compute_verdicts(
        self, predicted: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
    ) -> list[Verdict]:
        # Overlapping forecasts have correlated errors, so a block spans at least two horizons.
        offsets = self._examples.origins - self._examples.origins[:1]
        block_length = ceil(offsets.max(initial=0) / _BOOTSTRAP_BLOCK_COUNT)
        blocks = offsets // max(2 * self._spec.horizon_steps, block_length)
        # By statistic, target and origin.
        predicted, baseline = (
            sums[:, 0, :, :, OWN_AREA_INDEX].sum(1).T for sums in (predicted, baseline)
        )
        return [
            compute_verdict(
                blocks[is_scored],
                predicted[SQUARED_ERROR_INDEX, target, is_scored],
                baseline[SQUARED_ERROR_INDEX, target, is_scored],
                self._spec.job.seed,
                comparison_count,
            )
            for target, is_scored in enumerate(predicted[WEIGHT_INDEX] > 0)
        ]

    def build_report_data(self, predicted: Arrays) -> GridReportData:
        is_tested = predicted["naive"][..., WEIGHT_INDEX].any()
        return GridReportData(
            notes=() if is_tested else ("It has no values in the test period.",),
            climatology_description=describe_climatology(self._statistics),
            scorecard_regions=tuple(SCORECARD_REGIONS),
            scorecard_sums={
                setting: sums[:, 0, :, :, FIRST_SCORECARD_INDEX:, :2].sum(0).transpose(2, 1, 0, 3)
                for setting, sums in predicted.items()
            },
        )

    def compute_scored_cell_checksums(self, targets: Sequence[str]) -> np.ndarray:
        """Return, by target, the scored area in place of a count, and a checksum of the origins."""
        areas = self.naive[:, 0, :, :, SHARED_AREA_INDEX, WEIGHT_INDEX].sum((0, 1))
        times = self._examples.view.get_timestamps(self._examples.origins).tobytes()
        checksum = int.from_bytes(hashlib.sha256(times).digest()[:3])
        return np.array([(1000 * areas).round(), np.full(len(areas), checksum)], np.int64)

    def compute_comparison_scores(self, predicted: np.ndarray) -> Arrays:
        """Return the scores with the RMSE at the monitored lead, and in each owner's region."""
        scores = compute_grid_scores(predicted[..., SHARED_AREA_INDEX, :])
        lead = self._statistics.monitored_lead
        scores[f"rmse_lead_{lead}"] = scores["rmse"][:, lead:]
        own_rmse = self.compute_scores(predicted)["rmse"]
        for owner in self._spec.boxes:
            is_own = owner == self._examples.region.name
            scores[f"rmse_in_{owner}"] = own_rmse if is_own else own_rmse * np.nan
        return scores

    def _get_persistence_frame(self, history: np.ndarray) -> np.ndarray:
        """Return the targets' last frame, with the training mean where public fields are NaN."""
        target_count = self._spec.target_count
        last_frame = history[:, -1, :target_count]
        means = self._examples.preprocessor.normalization.channel_means[:target_count, None, None]
        return np.where(np.isnan(last_frame), means, last_frame)
