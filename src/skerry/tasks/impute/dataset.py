"""An owner's imputation dataset: the masked cells of each split, and filling new data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import polars as pl

from skerry.data.table import Table
from skerry.datasets.examples import Examples, ExampleSplits, SplitName
from skerry.errors import warn_user
from skerry.storage.serialization import pack_state
from skerry.tasks.base import NaiveModel, PredictFunction
from skerry.tasks.impute import filling, masks
from skerry.tasks.impute.cells import MaskedSeries
from skerry.tasks.impute.examples import (
    ImputationExamples,
    MaskedSeriesFactory,
    StepExamples,
    WindowExamples,
)
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.features import CHUNK_SIZE
from skerry.tasks.impute.naive import LinearInterpolation
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.impute.scoring import ImputationTestSet
from skerry.tasks.impute.smoothing import split_into_chunks
from skerry.tasks.series.dataset import SeriesDataset
from skerry.tasks.series.panel import Panel, SiteBoundaries
from skerry.tasks.series.spikes import describe_spikes

_MAX_CHUNK_COUNT = 4
"""Per site and mask. More chunks do not improve a model of single steps."""

type _ImputationSplits = dict[SplitName, ImputationExamples]


class ImputationDataset(SeriesDataset[Panel[ImputationSpec], ImputationPreprocessor]):
    def __init__(self, panel: Panel[ImputationSpec], table: Table | None = None) -> None:
        super().__init__(panel, table)
        self._mask_cache: dict[tuple[int, int | None, int], np.ndarray] = {}
        self._example_cache: tuple[bytes, _ImputationSplits] = b"", {}

    def build_examples(
        self,
        preprocessor: ImputationPreprocessor,
        *,
        target: int | None = None,
        validating: bool = False,
    ) -> ExampleSplits:
        splits = self._get_example_splits(preprocessor, validating)
        return splits if target is None else _SingleTargetSplits(splits, target)

    def build_test_set(
        self, preprocessors: Sequence[ImputationPreprocessor], *, validating: bool = False
    ) -> ImputationTestSet:
        splits = self._get_example_splits(preprocessors[0], validating)
        boundaries = self.panel.get_site_boundaries(preprocessors[0].split, validating=validating)
        return ImputationTestSet(self.panel, splits, boundaries, self.is_utc)

    def predict(
        self, preprocessor: ImputationPreprocessor, predict: PredictFunction
    ) -> pl.DataFrame:
        assert self.table
        self.validate_inference_data(preprocessor)
        for note in describe_spikes(self.panel.spec, self.panel.sites):
            warn_user(note)
        sites = [
            filling.find_fillable_gaps(self.panel.spec, preprocessor, index, site)
            for index, site in enumerate(self.panel.sites)
        ]
        examples = self._create_examples(
            preprocessor, lambda: [series for series in sites if len(series.query_steps)], False
        )
        predicted = predict(examples)
        return filling.build_imputed_frame(self.table, self.panel.sites, examples, predicted)

    def fit_naive_model(
        self, preprocessor: ImputationPreprocessor, scored: NaiveModel | None = None
    ) -> LinearInterpolation:
        return LinearInterpolation()

    def mask_sites(self, boundaries: SiteBoundaries, split_name: SplitName) -> list[MaskedSeries]:
        """Return each site under each of a split's masks, truncated at the end of the split."""
        spec, masked_sites = self.panel.spec, []
        periods = zip(self.panel.sites, *boundaries.get_period(split_name), strict=True)
        for site_index, (site, start, stop) in enumerate(periods):
            site = replace(site, values=site.values[: max(0, stop - site.first)])
            ticks = site.first + np.arange(len(site.values))
            step_count = int((ticks >= start).sum())
            for mask_index in self._get_mask_indices(split_name, step_count, stop - start):
                if (key := (site_index, mask_index, stop)) not in self._mask_cache:
                    self._mask_cache[key] = masks.generate_mask(spec, site.site, ticks, mask_index)
                series = MaskedSeries.from_mask(
                    site_index, site, self._mask_cache[key], spec.target_count
                ).select_steps(ticks >= start)
                if mask_index is not None and not spec.is_windowed:
                    series = _sample_chunks(series, mask_index)
                masked_sites.append(series)
        return [series for series in masked_sites if len(series.query_steps)]

    def _get_mask_indices(
        self, split_name: SplitName, step_count: int, period_length: int
    ) -> Sequence[int | None]:
        """Return the masks to apply to a site. A shorter series is reused under more masks."""
        if not step_count or split_name == "test":
            return [None] * bool(step_count)
        if self.panel.spec.is_windowed and split_name != "valid":
            # The count depends on the shared period, so that owners are still weighted by rows.
            return range(2 * np.clip(_MAX_CHUNK_COUNT * CHUNK_SIZE // period_length, 1, 16))
        return range(2 if step_count > CHUNK_SIZE else 4)

    def _get_example_splits(
        self, preprocessor: ImputationPreprocessor, validating: bool
    ) -> _ImputationSplits:
        """Return cached examples, since a per-target model requests them once for each target."""
        key = pack_state({"preprocessor": preprocessor, "validating": validating})
        if key != self._example_cache[0]:
            boundaries = self.panel.get_site_boundaries(preprocessor.split, validating=validating)
            splits = {
                name: self._create_examples(
                    preprocessor,
                    partial(self.mask_sites, boundaries, name),
                    name in ("train", "all"),
                )
                for name in get_args(SplitName)
            }
            self._example_cache = key, splits
        return self._example_cache[1]

    def _create_examples(
        self,
        preprocessor: ImputationPreprocessor,
        create_sites: MaskedSeriesFactory,
        is_training: bool,
    ) -> ImputationExamples:
        spec = self.panel.spec
        if spec.is_windowed:
            return WindowExamples(spec, preprocessor, create_sites, is_sliding=is_training)
        return StepExamples(spec, preprocessor, create_sites)


def _sample_chunks(series: MaskedSeries, first_chunk: int) -> MaskedSeries:
    """Keep at most `_MAX_CHUNK_COUNT` evenly spaced chunks of query steps, including the last."""
    chunks = split_into_chunks(series.query_steps, CHUNK_SIZE)
    if len(chunks) <= _MAX_CHUNK_COUNT:
        return series
    step_mask = np.zeros(len(series.query_mask), bool)
    for index in np.linspace(first_chunk, len(chunks) - 1, _MAX_CHUNK_COUNT).round().astype(int):
        step_mask[chunks[index]] = True
    return series.select_steps(step_mask)


class _SingleTargetSplits(Mapping[SplitName, Examples]):
    """One target's examples by split, built on first access."""

    def __init__(self, splits: _ImputationSplits, target: int) -> None:
        self._splits, self._target = splits, target
        self._cache: dict[SplitName, Examples] = {}

    def __getitem__(self, name: SplitName) -> Examples:
        if name not in self._cache:
            examples = self._splits[name]
            assert isinstance(examples, StepExamples)
            self._cache[name] = examples.select_target(self._target)
        return self._cache[name]

    def __iter__(self) -> Iterator[SplitName]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)
