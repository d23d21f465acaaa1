"""What summed training statistics say about each column: its bounds, range and typical size."""

from dataclasses import dataclass

import numpy as np

from skerry.datasets.column_names import (
    is_temperature,
)
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.target_bounds import (
    MAX_FRACTION_BEYOND_NAMED_BOUND,
    TargetBounds,
    count_values_at_bounds,
    infer_target_bounds,
    is_right_skewed,
)
from skerry.datasets.time_splits import TimeSplit
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.normalization import compute_log_sizes
from skerry.tasks.forecast.origin_sampling import sample_windows
from skerry.tasks.forecast.records import Normalization, PlausibleRanges, TargetTransform

_MIN_DEVIATION_IN_STDS, _DEVIATION_PER_KURTOSIS = 10, 4
_SIZE_RANGE_Z_SCORE, _NARROW_RANGE_MARGIN, _MIN_WIDE_RANGE_RATIO = 2.5, 3, 10
_MIN_SIZE_CORRELATION = 0.9
_MIN_SKEWNESS_FOR_TRANSFORM, _MIN_LOG_SIZE_STD_FOR_TRANSFORM = 0.5, 0.6


@dataclass(frozen=True)
class ColumnProfile:
    spec: FeatureSpec
    count: np.ndarray
    means: np.ndarray
    stds: np.ndarray
    sums: Arrays
    """The totals of `compute_shape_statistics`, and the `negative` counts by column."""

    def get_plausible_ranges(self) -> PlausibleRanges:
        # A heavy-tailed column, such as rain or discharge, may far exceed its training record.
        deviations = np.maximum(
            _MIN_DEVIATION_IN_STDS, _DEVIATION_PER_KURTOSIS * self._get_mean("fourth_powers")
        )
        is_magnitude = self._get_mean("negative") < MAX_FRACTION_BEYOND_NAMED_BOUND
        is_magnitude &= self.stds > 0.05 * self.means
        return PlausibleRanges(
            means=self.means,
            stds=self.stds,
            max_deviations=np.where(self.stds > 0, deviations * self.stds, np.inf),
            is_magnitude=is_magnitude & ~np.array([*map(is_temperature, self.spec.columns)]),
        )

    def infer_bounds(self) -> TargetBounds:
        targets = slice(self.spec.target_count)
        skewness = self._get_mean("third_powers")
        is_skewed = is_right_skewed(self.means[targets], self.stds[targets], skewness)
        return infer_target_bounds(self.spec.job.target, self.sums, self.count[targets], is_skewed)

    def create_normalization(self) -> Normalization:
        """Return the normalization in which every target's transform is `none`."""
        spec, sums = self.spec, self.sums
        log_means, log_stds = compute_mean_and_std(sums["log_sizes"])
        # Each sum is by target and variable, over the origins at which both have a size.
        x, y, xx, yy, xy = sums["size_products"][1:] / sums["size_products"][0].clip(1)
        correlations = (xy - x * y) / np.sqrt(((xx - x**2) * (yy - y**2)).clip(1e-12))
        sources = np.where(correlations.max(0) > _MIN_SIZE_CORRELATION, correlations.argmax(0), -1)
        sources[: spec.target_count] = range(spec.target_count)
        # A narrow range of training sizes gets a margin for other seasons. A wide one needs none.
        half_ranges = _SIZE_RANGE_Z_SCORE * log_stds[0]
        max_log_ratios = np.clip(
            np.log(_MIN_WIDE_RANGE_RATIO), half_ranges, half_ranges + np.log(_NARROW_RANGE_MARGIN)
        )
        # A temperature near 0 is not a small one.
        has_size = sums["log_sizes"][0].all(0)
        has_size &= [
            not is_temperature(column) and column not in spec.job.direction_targets
            for column, _ in spec.variables
        ]
        # With NWP, a calm or dry lookback says little about the size of the forecast.
        has_size &= not spec.job.nwp_variables
        return Normalization(
            transforms=tuple("none" for _ in spec.job.target),
            typical_log_sizes=log_means.astype(np.float32),
            max_log_ratios=np.where(has_size, max_log_ratios, np.inf)[: spec.target_count],
            scale_sources=sources,
        )

    def list_candidate_transforms(self) -> list[list[TargetTransform]]:
        """Return by target the transforms that its skewness and its range of sizes may call for."""
        log_stds = compute_mean_and_std(self.sums["log_sizes"])[1]
        has_sizes, has_spreads = log_stds > _MIN_LOG_SIZE_STD_FOR_TRANSFORM
        is_skewed = self._get_mean("third_powers") > _MIN_SKEWNESS_FOR_TRANSFORM
        # NWP gives the size of a bounded target, and of one that it forecasts itself.
        job = self.spec.job
        is_size_unknown = has_sizes[: len(job.target)] & ~np.isfinite(self.infer_bounds().upper)
        is_size_unknown &= ~np.isin(job.target, job.nwp_variables)
        candidates: list[list[TargetTransform]] = []
        for target, is_nonnegative in enumerate(self.infer_bounds().is_nonnegative):
            candidates.append(["none"])
            if self.spec.job.target[target] in self.spec.job.directions:
                continue
            if job.nwp_variables and not is_size_unknown[target]:
                continue
            if is_nonnegative and (is_skewed[target] or has_sizes[target]):
                candidates[-1] += ["sqrt", "ratio"]
            if has_spreads[target]:
                candidates[-1].append("spread")
        return candidates

    def _get_mean(self, name: str) -> np.ndarray:
        """Return the mean of a sum that is by column, or by target."""
        return self.sums[name] / self.count[: self.sums[name].shape[-1]].clip(1)


def compute_column_profile(
    federation: Federation,
    spec: FeatureSpec,
    split: TimeSplit,
    column_sums: Arrays,
    outlier_limits: np.ndarray | None,
) -> ColumnProfile:
    """`column_sums` has the training `moments` and `negative` count of each column."""
    means, stds = compute_mean_and_std(column_sums["moments"])
    args = {"split": split, "outlier_limits": outlier_limits, "means": means, "stds": stds}
    sums = {**federation.sum(compute_shape_statistics, args), "negative": column_sums["negative"]}
    return ColumnProfile(spec, column_sums["moments"][0], means, stds, sums)


@step(id="forecast.compute_shape_statistics", discloses="column statistics")
def compute_shape_statistics(
    owner: OwnerContext[ForecastDataset],
    split: TimeSplit,
    outlier_limits: np.ndarray | None,
    means: np.ndarray,
    stds: np.ndarray,
) -> Arrays:
    """Return sums over all the owner's training rows. None of them is by site."""
    panel, spec = owner.data.panel, owner.data.panel.spec
    values = panel.get_training_values(split)
    scores = values - means.astype(np.float32)
    scores /= np.where(stds > 0, stds, np.inf).astype(np.float32)
    np.copyto(scores, 0, where=np.isnan(scores))
    squares = scores**2
    targets = values.T[: spec.target_count].copy()
    windows = sample_windows(owner, split, outlier_limits, "train")
    sizes = np.stack([compute_log_sizes(windows, v) for v in range(len(spec.variables))], 1)
    has_size = (~np.isnan(sizes[0])).astype(float)
    logs = np.where(has_size, sizes[0], 0).astype(float)
    powers = has_size, logs, logs**2
    exponents = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1)
    return {
        "third_powers": np.einsum("ij,ij->j", squares, scores, dtype=float)[: spec.target_count],
        "fourth_powers": np.einsum("ij,ij->j", squares, squares, dtype=float),
        **count_values_at_bounds(targets, near_fraction=0.9),
        "log_sizes": np.stack([compute_moments(rows) for rows in sizes], 1),
        "size_products": np.stack(
            [powers[i][: spec.target_count] @ powers[j].T for i, j in exponents]
        ),
    }
