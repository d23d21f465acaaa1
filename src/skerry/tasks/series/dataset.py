"""The base class of an owner's series dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from skerry.data.input_alignment import collect_input_values
from skerry.data.resampling import Frequency
from skerry.data.table import Table
from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError, format_list
from skerry.storage.serialization import Arrays
from skerry.tasks.base import OwnerDataset
from skerry.tasks.series.panel import Panel
from skerry.tasks.series.records import SeriesPreprocessor, SeriesStatistics
from skerry.tasks.series.spec import SECONDS_PER_DAY


class SeriesDataset[L: Panel[Any], P: SeriesPreprocessor](
    OwnerDataset[TimeSplit, SeriesStatistics, P]
):
    def __init__(self, panel: L, table: Table | None = None) -> None:
        self.panel, self.table = panel, table
        self.job, self.tick_range = panel.spec.job, panel.tick_range
        self.is_utc = bool(table and table.utc)

    def get_unit_check_values(self, split: TimeSplit, include_test: bool) -> Arrays:
        boundaries = self.panel.get_site_boundaries(split)
        stops = boundaries.end if include_test else boundaries.test_start
        # A column that hardly changes at each site, such as its longitude, may have any value.
        sites = self.panel.slice_sites(boundaries.start, stops)
        change_counts = np.sum([(abs(np.diff(values, axis=0)) > 0).sum(0) for values in sites], 0)
        varies = change_counts > 2 * len(sites)
        columns = self._get_columns(boundaries.start, stops).items()
        return {
            name: values[: len(values) * int(is_kept)]
            for (name, values), is_kept in zip(columns, varies, strict=True)
        }

    def iterate_row_sets(self, split: TimeSplit) -> Iterator[Arrays]:
        stops_by_set = []
        for fold in range(split.fold_count):
            boundaries = self.panel.get_site_boundaries(split.select_fold(fold))
            stops_by_set += [boundaries.train_end, boundaries.valid_start, boundaries.test_start]
        starts = boundaries.start
        for stops in (*stops_by_set, boundaries.end):
            yield self._get_columns(starts, stops) | self._get_input_values(starts, stops)

    def validate_inference_data(self, preprocessor: P) -> None:
        """Raise SkerryError if the table lacks a required column or its frequency is too low."""
        assert self.table
        numeric = [
            name for name, column_type in self.table.column_types.items() if column_type != "text"
        ]
        if missing := [name for name in preprocessor.required_columns or () if name not in numeric]:
            raise SkerryError(
                f"the model needs numbers in {format_list(missing)}. Add each such column, "
                "leaving it empty if it is not measured."
            )
        rejected_seconds = max(SECONDS_PER_DAY, 2 * self.panel.spec.frequency.seconds)
        if Frequency.parse(self.table.step or "1s").seconds >= rejected_seconds:
            raise SkerryError(
                f"its rows are {self.table.step} apart, but the model needs one every "
                f"{self.job.every}."
            )

    def _get_columns(self, starts: np.ndarray, stops: np.ndarray) -> Arrays:
        values = self.panel.get_period_values(starts, stops)
        return dict(zip(self.panel.spec.columns, values.T, strict=True))

    def _get_input_values(self, starts: np.ndarray, stops: np.ndarray) -> Arrays:
        """Return the NWP values and site attributes that go with the rows of a period."""
        if not self.table:
            return {}
        periods = {}
        for site, *ticks in zip(self.panel.sites, starts, stops, strict=True):
            start, stop = site.to_timestamps(
                np.clip(ticks, site.first, site.first + len(site.values))
            )
            periods[site.site] = start, stop
        return collect_input_values(self.table, self.job, periods)
