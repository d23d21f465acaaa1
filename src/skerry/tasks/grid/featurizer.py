"""A grid's shared statistics, and its normalization, which is fitted on training steps only."""

from collections.abc import Iterator
from copy import replace
from itertools import count
from math import ceil, gcd

import numpy as np
from numpy.typing import ArrayLike

from skerry.datasets.base import Featurizer
from skerry.datasets.example_schema import ExampleSchema, GridExampleSchema
from skerry.datasets.grid.feature_spec import SECONDS_PER_DAY, GridSpec
from skerry.datasets.grid.forcing import count_forcing_channels
from skerry.datasets.grid.input_perturbation import DEFAULT_SWAP_FRACTION, count_season_steps
from skerry.datasets.grid.normalization import GridView, ScaledGridView
from skerry.datasets.grid.records import FieldNormalization, GridPreprocessor, GridStatistics
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, step
from skerry.federation.fixed_point import round_to_fixed_point
from skerry.storage.serialization import Arrays
from skerry.tasks.grid.dataset import GridDataset

MIN_EXAMPLE_COUNT = 10
MAX_SCORE_COUNT = 500_000
"""The limit on the product of the numbers of test origins, leads and targets."""
_DEFAULT_ORIGIN_COUNT, _DEFAULT_SCORED_CELL_COUNT = 100, 20_000_000
"""The default number of test origins, which grows while their leads have fewer cells than this."""
_SEGMENT_LENGTH, _MAX_SEGMENT_COUNT = 8, 128
"""Statistics are computed from segments of consecutive steps, spread over the training period."""
_MIN_DAY_COUNT, _MAX_CELL_MEAN_COUNT = 10, 100_000_000
_MIN_VALUES_PER_MEAN = 8
"""For a cell mean that is sent. A mean of fewer values would nearly disclose the field itself."""


class GridFeaturizer(Featurizer[TimeSplit, GridStatistics, GridPreprocessor]):
    def __init__(self, spec: GridSpec) -> None:
        self.spec = spec

    def compute_statistics(self, federation: Federation, split: TimeSplit) -> GridStatistics:
        assert split.end is not None
        horizon, step_seconds = self.spec.horizon_steps, self.spec.frequency.seconds
        test_steps = split.end - split.test_start
        if test_steps <= horizon:
            raise SkerryError(
                f"The series is too short: {split.format_span()}, which leaves "
                f"{max(0, test_steps)} to test a horizon of {horizon} steps. Bring more data, "
                "shorten --horizon or give an earlier --test-from."
            )
        return GridStatistics(
            split=split,
            notes=split.notes,
            owner_counts=federation.sum(count_cell_owners)["cover"],
            has_seasons=(split.train_end - split.start) * step_seconds >= 730 * SECONDS_PER_DAY,
            origin_stride=self._resolve_stride(test_steps - horizon),
            swap_fraction=self._resolve_swap_fraction(split),
            monitored_lead=min(horizon, max(1, SECONDS_PER_DAY // step_seconds)),
        )

    def fit(
        self, federation: Federation, statistics: GridStatistics, fold: int
    ) -> GridPreprocessor | None:
        split = statistics.split
        moments = federation.sum(compute_field_moments, {"split": split})
        if moments["examples"] < MIN_EXAMPLE_COUNT:
            return None
        means, stds = _compute_scales(moments["fields"])
        static_means, static_stds = _compute_scales(moments["statics"])
        cell_sums = federation.sum(
            compute_cell_means,
            {"split": split, "means": means, "stds": stds, "slot_count": self._count_slots(split)},
        )
        normalization = FieldNormalization(
            channel_means=means,
            channel_stds=stds,
            static_means=static_means,
            static_stds=static_stds,
            cell_means=(cell_sums["means"] / np.maximum(cell_sums["seen"], 1)).astype(np.float32),
        )
        args = {"split": split, "normalization": normalization}
        tendency_moments = federation.sum(compute_tendency_moments, args)["changes"]
        return GridPreprocessor(
            statistics=statistics,
            fold=fold,
            normalization=normalization,
            training_mask=cell_sums["held"] > 0,
            tendency_scales=_compute_tendency_scales(*tendency_moments),
        )

    def get_example_schema(self, preprocessor: GridPreprocessor) -> ExampleSchema:
        spec, has_seasons = self.spec, preprocessor.statistics.has_seasons
        extra_count = count_forcing_channels(has_seasons) + len(spec.statics)
        grid = GridExampleSchema(extra_count, tuple(preprocessor.tendency_scales.ravel().tolist()))
        input_count = spec.history_steps * len(spec.channels) + extra_count
        return ExampleSchema(input_count, len(spec.channels), (), grid=grid)

    def restrict_to_own_inputs(self, preprocessor: GridPreprocessor) -> GridPreprocessor:
        return replace(preprocessor, uses_own_cells_only=True)

    def format_insufficient_data_error(self, statistics: GridStatistics) -> str:
        split = statistics.split
        required_steps = self.spec.history_steps + self.spec.rollout_steps + MIN_EXAMPLE_COUNT - 1
        return (
            f"The series is too short: {split.format_span()}, and the first "
            f"{max(0, split.train_end - split.start)} are for training, which needs "
            f"{required_steps}. Bring more data, shorten --lookback or give a later --valid-from."
        )

    def _count_slots(self, split: TimeSplit) -> int:
        """Return the number of times of day that get their own cell means."""
        slot_count = self.spec.daily_slot_count
        # Over too few days, the mean at one time of day would be mostly noise.
        has_enough_days = split.train_end - split.start >= _MIN_DAY_COUNT * slot_count
        mean_count = slot_count * len(self.spec.channels) * self.spec.cell_areas.size
        return slot_count if has_enough_days and mean_count <= _MAX_CELL_MEAN_COUNT else 1

    def _resolve_stride(self, candidate_count: int) -> int:
        """Return the number of steps between test origins, out of `candidate_count` origins."""
        spec = self.spec
        scores_per_origin = spec.horizon_steps * spec.target_count
        cells_per_origin = spec.horizon_steps * spec.cell_areas.size
        origin_count = min(
            max(_DEFAULT_ORIGIN_COUNT, _DEFAULT_SCORED_CELL_COUNT // cells_per_origin),
            10 * _DEFAULT_ORIGIN_COUNT,
            MAX_SCORE_COUNT // scores_per_origin,
        )
        # A stride that is coprime with the slot count samples every time of day.
        strides = count(ceil(candidate_count / max(1, origin_count)))
        stride = spec.job.stride or next(n for n in strides if gcd(n, spec.daily_slot_count) == 1)
        if (score_count := ceil(candidate_count / stride) * scores_per_origin) > MAX_SCORE_COUNT:
            raise SkerryError(
                f"Starts times leads times targets make {score_count:,} scores; the most is "
                f"{MAX_SCORE_COUNT:,}. Raise --stride, or shorten --horizon."
            )
        return stride

    def _resolve_swap_fraction(self, split: TimeSplit) -> float:
        assert split.end is not None
        requested = self.spec.job.swap
        has_two_seasons = split.end - split.start >= 2 * count_season_steps(self.spec) > 0
        if requested and not has_two_seasons:
            raise SkerryError(
                "Swapping values between seasons needs two of them, 182 days, but "
                f"{split.format_span()}. Leave out --swap."
            )
        return DEFAULT_SWAP_FRACTION * has_two_seasons if requested is None else requested


@step(id="grid.count_cell_owners", discloses="the cells that it holds")
def count_cell_owners(owner: OwnerContext[GridDataset]) -> Arrays:
    return {"cover": owner.data.get_domain_mask()}


@step(id="grid.compute_field_moments", discloses="statistics of each variable")
def compute_field_moments(
    owner: OwnerContext[GridDataset], split: TimeSplit
) -> dict[str, ArrayLike]:
    view, channel_count = owner.data.input_view, len(owner.data.spec.channels)
    moments = np.zeros((3, channel_count))
    for ticks in _sample_training_segments(view, split):
        moments += compute_moments(
            view.read_frames(ticks).swapaxes(0, 1).reshape(channel_count, -1)
        )
    statics = view.grid.read_static_fields()
    return {
        "fields": moments,
        "statics": compute_moments(statics.reshape(len(statics), int(np.prod(view.grid.shape)))),
        "examples": len(owner.data.get_origins(split.start, split.train_end)),
    }


@step(id="grid.compute_cell_means", discloses="the mean of each variable in each of its cells")
def compute_cell_means(
    owner: OwnerContext[GridDataset],
    split: TimeSplit,
    means: np.ndarray,
    stds: np.ndarray,
    slot_count: int,
) -> Arrays:
    """Return each cell's mean by time of day, standardized by the channels' `means` and `stds`."""
    view, spec = owner.data.input_view, owner.data.spec
    totals = np.zeros((slot_count, len(spec.channels), *view.grid.shape))
    counts = np.zeros(totals.shape, np.int32)
    means, stds = means[:, None, None], stds[:, None, None]
    for ticks in _sample_training_segments(view, split):
        for tick, frame in zip(ticks, view.read_frames(ticks), strict=True):
            is_observed = ~np.isnan(frame)
            totals[tick % slot_count] += np.where(is_observed, (frame - means) / stds, 0)
            counts[tick % slot_count] += is_observed
    is_sent = counts >= _MIN_VALUES_PER_MEAN
    cell_means = round_to_fixed_point((is_sent * totals / counts.clip(1)).astype(np.float32))
    return {
        "means": spec.pad_to_domain(view.grid, cell_means),
        "seen": spec.pad_to_domain(view.grid, is_sent.astype(np.int16)),
        "held": owner.data.get_domain_mask(),
    }


@step(
    id="grid.compute_tendency_moments",
    discloses="statistics of each variable's changes at each latitude",
)
def compute_tendency_moments(
    owner: OwnerContext[GridDataset], split: TimeSplit, normalization: FieldNormalization
) -> Arrays:
    """Return the count and the sum of squares of one-step changes, by channel and row."""
    spec = owner.data.spec
    view = ScaledGridView(spec, owner.data.input_view.grid, normalization)
    moments = np.zeros((2, len(spec.channels), spec.shape[0]))
    for ticks in _sample_training_segments(view, split):
        squares = np.diff(view.scale_frames(view.read_frames(ticks), ticks), axis=0) ** 2
        counts, totals = (~np.isnan(squares)).sum((0, 3)), np.nansum(squares, (0, 3), np.float64)
        moments[..., view.rows] += counts, totals
    return {"changes": moments}


def _sample_training_segments(view: GridView, split: TimeSplit) -> Iterator[np.ndarray]:
    start, end = view.get_training_range(split)
    starts = range(start, end, _SEGMENT_LENGTH)
    indices = np.linspace(0, len(starts) - 1, min(len(starts), _MAX_SEGMENT_COUNT)).astype(int)
    for index in indices.tolist():
        yield np.arange(starts[index], min(starts[index] + _SEGMENT_LENGTH, end))


def _compute_scales(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and standard deviation, which is 1 for a constant channel."""
    means, stds = compute_mean_and_std(moments)
    return means.astype(np.float32), np.where(stds > 0, stds, 1).astype(np.float32)


def _compute_tendency_scales(counts: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the RMS change by channel and row, but at least a tenth of the channel's overall."""
    overall = np.sqrt(squares.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1))
    overall[overall < 1e-6] = 1
    by_row = np.where(counts > 0, np.sqrt(squares / counts.clip(1)), overall)
    return np.maximum(by_row, 0.1 * overall).astype(np.float32)
