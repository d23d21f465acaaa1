"""A forecast's input features. They depend only on the job, so all owners agree on them."""

from datetime import timedelta
from functools import cached_property
from math import ceil, gcd
from typing import Literal, NamedTuple

import numpy as np

from skerry.datasets.calendar_cycles import CYCLE_PERIOD_SECONDS
from skerry.datasets.examples import CALENDAR_SOURCE
from skerry.tasks.series.spec import SeriesSpec

COVARIATE_RADIUS = 3
"""The number of earlier steps of a future covariate that each lead reads."""
_HARMONIC_COUNTS = {"hour": 3, "weekday": 2, "season": 1}
_MAX_PHASE_COUNT = 48
_MAX_WEIGHT_COUNT = 1_000_000

type Transform = Literal["latest", "mean", "std", "volatility", "negative", "sin", "cos", "zero"]


class Channel(NamedTuple):
    """A causal transform of one variable.

    `volatility` is the root mean square of its changes from one season to the next, and
    `negative` is the fraction of its values below 0.
    """

    transform: Transform
    variable: int = 0
    width: int = 1
    """The rolling window in steps, or the period of a sine or cosine in seconds."""
    season_count: int = 1
    """A mean also covers the same steps of earlier seasons, up to this many seasons in all."""


ZERO_CHANNEL = Channel("zero")


class LaggedChannel(NamedTuple):
    """The value of `channel` `lag` steps before the origin, minus `baseline` at the origin."""

    channel: Channel
    lag: int = 0
    baseline: Channel = ZERO_CHANNEL

    @property
    def is_level(self) -> bool:
        """Whether it is a variable's latest value, rather than a difference or a statistic."""
        return self.channel.transform == "latest" and self.baseline is ZERO_CHANNEL


class InputFeature(NamedTuple):
    source: str
    name: str
    value: LaggedChannel

    @property
    def cycle(self) -> str:
        """The calendar cycle of a sine or cosine feature."""
        return self.name.partition(":")[0]


def find_coprime_stride(stride: int, season_length: int) -> int:
    """Return the smallest positive stride from `stride` up that visits every phase of a season."""
    while not stride or gcd(stride, season_length) > 1:
        stride += 1
    return stride


class FeatureSpec(SeriesSpec):
    @cached_property
    def horizon(self) -> int:
        return self.frequency.count_steps(self.job.horizon or "", "horizon")

    @property
    def site_padding(self) -> int:
        return max(super().site_padding, self.horizon, COVARIATE_RADIUS * self.job.has_lead_inputs)

    @cached_property
    def required_history(self) -> timedelta:
        """The age beyond which a row cannot affect a forecast."""
        max_width = max([self.lookback, *self._rolling_widths])
        step_count = max_width + 2 * self.season_length + (self.job.fill or 0)
        return timedelta(seconds=step_count * self.frequency.seconds)

    @cached_property
    def inputs(self) -> list[InputFeature]:
        features = []
        for index, (column, component) in enumerate(self.variables if self.lookback else ()):
            candidates = self._build_common_features(index)
            if column in self.job.target:
                candidates += self._build_target_features(index)
            if column in self.job.directions and not component:
                candidates = candidates[:1]  # Lags and means of degrees jump at north.
            names = {value: name for name, value in candidates}
            label = f"{column} {component}".strip()
            features += [
                InputFeature(column, f"{label}: {name}", value) for value, name in names.items()
            ]
        for cycle in self.job.calendar or ():
            for harmonic in range(1, _HARMONIC_COUNTS[cycle] + 1):
                period = CYCLE_PERIOD_SECONDS[cycle] // harmonic
                for channel in (Channel("sin", width=period), Channel("cos", width=period)):
                    name = f"{cycle}: {channel.transform} {harmonic}"
                    features.append(InputFeature(CALENDAR_SOURCE, name, LaggedChannel(channel)))
        return features or [InputFeature(CALENDAR_SOURCE, "zero", LaggedChannel(ZERO_CHANNEL))]

    @cached_property
    def channel_indices(self) -> dict[Channel, int]:
        """The row of each required channel in `ForecastPanel.get_channels`."""
        channels = [
            channel for _, _, value in self.inputs for channel in (value.channel, value.baseline)
        ]
        channels += [Channel("mean", index, self.lookback) for index in range(len(self.variables))]
        for target in range(self.target_count):
            channels += [
                Channel("latest", target),
                Channel("std", target, self.lookback),
                Channel("volatility", target, self.lookback),
                Channel("negative", target, self.lookback),
            ]
        return {channel: row for row, channel in enumerate(dict.fromkeys(channels))}

    @cached_property
    def input_index_table(self) -> np.ndarray:
        """Each input's channel row, lag and baseline row, with shape (3, inputs, 1)."""
        rows = self.channel_indices
        table = [
            (rows[channel], lag, rows[baseline]) for _, _, (channel, lag, baseline) in self.inputs
        ]
        return np.array(table).T[..., None]

    @cached_property
    def latest_input_indices(self) -> list[int]:
        """For each variable, the index of the input that is its latest value."""
        return [index for index, feature in enumerate(self.inputs) if feature.value.is_level]

    @cached_property
    def needs_per_target_models(self) -> bool:
        """Whether one linear map from all inputs to all outputs would have too many weights."""
        count = 1 if self.job.direction_targets or self.job.has_lead_inputs else self.target_count
        return count > 1 and len(self.inputs) * count * self.horizon > _MAX_WEIGHT_COUNT

    @cached_property
    def common_values(self) -> set[LaggedChannel]:
        """The features that both targets and covariates have."""
        return {
            value
            for variable in range(len(self.variables))
            for _, value in self._build_common_features(variable)
        }

    @cached_property
    def per_target_input_indices(self) -> tuple[tuple[int, ...], ...]:
        """For each target, the indices of the inputs that it would have as the only target."""
        is_common = [
            feature.source == CALENDAR_SOURCE or feature.value in self.common_values
            for feature in self.inputs
        ]
        return tuple(
            tuple(
                index
                for index, feature in enumerate(self.inputs)
                if is_common[index] or feature.source == target
            )
            for target in self.job.target
        )

    @cached_property
    def baseline_input_indices(self) -> list[list[list[int | None]]]:
        """By target and lead of the first season, the inputs for `BaselineSchema.terms`."""
        indices = {feature.value: index for index, feature in enumerate(self.inputs)}
        leads = range(1, min(self.horizon, self.season_length) + 1)
        return [
            [list(map(indices.get, self._list_baseline_values(target, lead))) for lead in leads]
            for target in range(self.target_count)
        ]

    def match_origin_times(self, times: np.ndarray) -> np.ndarray:
        """Return which `times` are at one of the job's `origin_times`, if it has any."""
        minutes = [int(text[:2]) * 60 + int(text[3:]) for text in self.job.origin_times]
        time_of_day = (times - times.astype("M8[D]")) / np.timedelta64(1, "m")
        return np.isin(time_of_day, minutes) | (not minutes)

    @cached_property
    def _phase_width(self) -> int:
        """The number of steps that one value of a seasonal profile averages."""
        return ceil(self.season_length / _MAX_PHASE_COUNT)

    @cached_property
    def _rolling_widths(self) -> list[int]:
        return [self.frequency.count_steps(width, "rolling") for width in self.job.rolling]

    def _list_baseline_values(self, target: int, lead: int) -> list[LaggedChannel]:
        """Return the profile at `lead` and at the origin, the last season's value and two means."""
        latest, season, width = Channel("latest", target), self.season_length, self._phase_width
        profile = Channel("mean", target, width, self.lookback // season)
        lag = min(-lead % season, season - width) // width * width
        return [
            LaggedChannel(profile, lag, latest),
            LaggedChannel(profile, 0, latest),
            LaggedChannel(latest, lag, latest),
            LaggedChannel(Channel("mean", target, season), 0, latest),
            LaggedChannel(Channel("mean", target, self.lookback), 0, latest),
        ]

    def _build_common_features(self, variable: int) -> list[tuple[str, LaggedChannel]]:
        """Return the named features that both targets and covariates have."""
        latest, season = Channel("latest", variable), self.season_length
        lags = {1, ceil(season / 8), ceil(season / 4), season}
        widths = {min(season, self.lookback), self.lookback, *self._rolling_widths}
        return [
            ("latest", LaggedChannel(latest)),
            *(_build_lag_feature(variable, lag) for lag in sorted(lags) if lag < self.lookback),
            *(_build_mean_feature(variable, width) for width in sorted(widths - {1})),
        ]

    def _build_target_features(self, variable: int) -> list[tuple[str, LaggedChannel]]:
        """Return a target's lags over the last season, and its earlier seasons' means by phase."""
        latest, season = Channel("latest", variable), self.season_length
        max_season_count, phase_width = self.lookback // season, self._phase_width
        lags = sorted({*range(1, 13), *range(phase_width, season + 1, phase_width)})
        features = [_build_lag_feature(variable, lag) for lag in lags if lag < self.lookback]
        for count in sorted({min(3, max_season_count), max_season_count} - {0, 1}):
            profile = Channel("mean", variable, phase_width, count)
            features += [
                (f"lag {lag} over {count} seasons", LaggedChannel(profile, lag, latest))
                for lag in range(0, season - phase_width + 1, phase_width)
            ]
        widths = np.unique(np.geomspace(3, max(3, self.lookback), 6).round().astype(int)).tolist()
        features += [_build_mean_feature(variable, width) for width in widths[:-1]]
        features += [
            (f"deviation of {width}", LaggedChannel(Channel("std", variable, width)))
            for width in sorted({min(season, self.lookback), self.lookback} - {1})
        ]
        return features


def _build_lag_feature(variable: int, lag: int) -> tuple[str, LaggedChannel]:
    latest = Channel("latest", variable)
    return f"lag {lag}", LaggedChannel(latest, lag, latest)


def _build_mean_feature(variable: int, width: int) -> tuple[str, LaggedChannel]:
    mean = Channel("mean", variable, width)
    return f"mean of {width}", LaggedChannel(mean, 0, Channel("latest", variable))
