"""Unscaled forecast inputs and outputs, gathered from a panel at a set of origins."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.datasets.examples import RowIndex
from skerry.tasks.forecast.feature_spec import ZERO_CHANNEL, Channel, Transform
from skerry.tasks.forecast.panel import ForecastPanel

# With fewer origins, a loop over the inputs costs more than fancy indexing.
_MIN_ORIGINS_FOR_LOOP = 64


@dataclass(frozen=True, eq=False)
class ForecastWindows:
    panel: ForecastPanel
    origins: np.ndarray
    outlier_limits: np.ndarray | None
    stop_ticks: np.ndarray | None = None
    """By site, the tick from which outputs are masked."""
    target: int | None = None
    """If set, the only target. Such windows are for training and validation, never for scoring."""

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def target_slice(self) -> slice:
        if self.target is None:
            return slice(self.panel.spec.target_count)
        return slice(self.target, self.target + 1)

    @cached_property
    def input_indices(self) -> np.ndarray:
        """The indices into `FeatureSpec.inputs` of the inputs that these windows have."""
        spec = self.panel.spec
        if self.target is None:
            return np.arange(len(spec.inputs))
        return np.array(spec.per_target_input_indices[self.target])

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        """Return values by input and origin, in the data's units, with NaN where missing."""
        spec, origins = self.panel.spec, self.origins[index]
        if len(origins) < _MIN_ORIGINS_FOR_LOOP:
            rows, lags, baseline_rows = spec.input_index_table[:, self.input_indices]
            return self._channels[rows, origins - lags] - self._channels[baseline_rows, origins]
        # Rows a power of two apart share cache sets, which makes transposing ten times slower.
        inputs = np.empty((len(self.input_indices), len(origins) + 16), np.float32)[:, :-16]
        baselines: dict[Channel, np.ndarray] = {}
        window_starts = origins - spec.lookback
        for output, input_index in zip(inputs, self.input_indices.tolist(), strict=True):
            channel, lag, baseline = spec.inputs[input_index].value
            shifted = self._get_channel_series(channel)[spec.lookback - lag :]
            shifted.take(window_starts, out=output, mode="clip")
            if baseline is not ZERO_CHANNEL:
                if baseline not in baselines:
                    baselines[baseline] = self._get_channel_series(baseline)[origins]
                output -= baselines[baseline]
        return inputs

    def compute_target_deltas(
        self, index: RowIndex = slice(None), leads: np.ndarray | None = None
    ) -> np.ndarray:
        """Return changes from the latest value, by origin, target and lead, in the data's units.

        `leads` are 0-based, and by default the whole horizon.
        """
        origins = self.origins[index]
        future = self.panel.get_future_targets(origins, self.target_slice, leads)
        if self.outlier_limits is not None:
            lower, upper = self.outlier_limits[:, self.target_slice, None]
            future[(future < lower) | (future > upper)] = np.nan
        deltas = future - self.get_target_channels("latest", origins)
        return np.where(self.compute_output_mask(origins, leads), deltas, np.nan)

    def compute_output_mask(
        self, origins: np.ndarray, leads: np.ndarray | None = None
    ) -> np.ndarray:
        """Return which outputs precede `stop_ticks`, broadcastable by origin, target and lead."""
        if self.stop_ticks is None:
            return np.array(True)
        panel = self.panel
        remaining = self.stop_ticks[panel.get_site_indices(origins)] - panel.get_ticks(origins)
        leads = np.arange(panel.spec.horizon) if leads is None else leads
        return leads + 1 < remaining[:, None, None]

    def get_target_channels(
        self, transform: Transform, origins: np.ndarray, width: int = 1
    ) -> np.ndarray:
        """Return each target's channel at `origins`, with shape (origins, targets, 1)."""
        values = [
            self._get_channel_series(Channel(transform, target, width))[origins]
            for target in range(self.panel.spec.target_count)[self.target_slice]
        ]
        return np.stack(values, 1)[..., None]

    def get_channel(self, transform: Transform, variable: int, width: int = 1) -> np.ndarray:
        """Return one variable's channel at every origin."""
        return self._get_channel_series(Channel(transform, variable, width))[self.origins]

    @cached_property
    def _channels(self) -> np.ndarray:
        return self.panel.get_channels(self.outlier_limits)

    def _get_channel_series(self, channel: Channel) -> np.ndarray:
        return self._channels[self.panel.spec.channel_indices[channel]]
