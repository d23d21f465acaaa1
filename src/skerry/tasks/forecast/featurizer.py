"""Fitting a forecast's input and output scales, from training rows only."""

from typing import NamedTuple

import numpy as np

from skerry.datasets import calendar_cycles
from skerry.datasets.column_names import is_temperature
from skerry.datasets.example_schema import ExampleSchema, Feature, WindowSchema
from skerry.datasets.examples import DEFAULT_BATCH_SIZE
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.time_splits import TimeSplit, TimeSplitter
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation, OwnerContext, quantiles, step
from skerry.storage.serialization import Arrays
from skerry.tasks.forecast import lead_availability, pilot_model
from skerry.tasks.forecast.baseline_schema import build_baseline_schemas
from skerry.tasks.forecast.column_profile import (
    ColumnProfile,
    compute_column_profile,
)
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import ZERO_CHANNEL, FeatureSpec, InputFeature
from skerry.tasks.forecast.lead_spec import LeadSpec
from skerry.tasks.forecast.normalization import (
    NormalizedWindows,
    find_transformed_variables,
    get_input_variables,
)
from skerry.tasks.forecast.records import ForecastPreprocessor, Normalization, PlausibleRanges
from skerry.tasks.series.featurizer import SeriesFeaturizer
from skerry.tasks.series.panel import to_epoch_seconds
from skerry.tasks.series.records import SeriesStatistics
from skerry.tasks.series.spikes import MAX_DEVIATION_IN_BOUND_WIDTHS

MIN_EXAMPLE_COUNT = 10
_NAMED_BOUND_TOLERANCE = 0.5
# A target's own history may exceed its training range. An extreme covariate is likelier a fault.
_MAX_SCALED_TARGET_INPUT, _MAX_SCALED_COVARIATE_INPUT = 50, 5
_MAX_BATCH_VALUES = 2**22
_SECONDS_PER_WEEK = calendar_cycles.CYCLE_PERIOD_SECONDS["weekday"]


class _InputScaling(NamedTuple):
    centers: np.ndarray
    scales: np.ndarray
    limits: np.ndarray


class ForecastFeaturizer(SeriesFeaturizer[FeatureSpec, ForecastPreprocessor]):
    def validate_split_lengths(self, federation: Federation, split: TimeSplit) -> None:
        horizon = self.spec.horizon
        assert split.end is not None
        if split.train_end - split.start < self.spec.lookback + horizon:
            raise SkerryError(self._format_short_training_error(split))
        if (test_length := split.end - split.test_start) <= horizon:
            raise SkerryError(
                f"The history is too short: {split.format_span()}, which leaves "
                f"{max(0, test_length)} to test a horizon of {horizon} steps. "
                "Bring more data, shorten --horizon or give an earlier --test-from."
            )
        TimeSplitter(self.spec.job).validate_owner_test_periods(federation, split, horizon)

    def compute_statistics(self, federation: Federation, split: TimeSplit) -> SeriesStatistics:
        statistics = super().compute_statistics(federation, split)
        if self.spec.job.nwp_variables:
            lead_availability.validate_nwp_coverage(federation, self.spec, split)
        return statistics

    def fit(
        self, federation: Federation, statistics: SeriesStatistics, fold: int
    ) -> ForecastPreprocessor | None:
        statistics = statistics.select_fold(fold)
        spec, split = self.spec, statistics.split
        if spec.job.privacy:
            return _create_preprocessor_from_bounds(spec, statistics)

        column_sums = federation.sum(compute_column_moments, {"split": split})
        outlier_limits = _compute_outlier_limits(spec, column_sums["moments"])
        is_per_target = spec.needs_per_target_models
        args = {"split": split, "outlier_limits": outlier_limits, "is_per_target": is_per_target}
        coverage = federation.sum(compute_example_coverage, args)
        if coverage["complete"] < MIN_EXAMPLE_COUNT:
            return None

        input_mask = _compute_input_mask(spec, coverage)
        profile = compute_column_profile(federation, spec, split, column_sums, outlier_limits)
        normalization, missing_input_variances = (
            pilot_model.select_normalization(federation, profile, split, outlier_limits, input_mask)
            if spec.lookback
            else (None, ())
        )
        example_sums = federation.sum(
            compute_example_moments, {**args, "normalization": normalization}
        )
        scaling = _compute_standard_scaling(spec, example_sums["inputs"])
        if spec.job.scaling == "minmax" and normalization:
            ranges = _compute_column_ranges(federation, split, column_sums["moments"][0])
            # A column's range does not apply to its transformed inputs.
            is_transformed = np.append(find_transformed_variables(normalization), False)
            pairs = zip(scaling, _compute_range_scaling(spec, ranges, 1), strict=True)
            keeps_standard = is_transformed[get_input_variables(spec)]
            scaling = _InputScaling(*(np.where(keeps_standard, *pair) for pair in pairs))
        count, _, squares = example_sums["outputs"]
        units = np.sqrt(squares / np.maximum(count, 1))
        if not spec.lookback:  # The outputs are levels.
            units = compute_mean_and_std(example_sums["outputs"])[1]
        units = np.where(units > 0, units, 1).astype(np.float32)
        owner_counts = zip(spec.columns, column_sums["owners"], strict=True)
        bounds = profile.infer_bounds()
        window_scaling, availability = np.zeros((2, 0), np.float32), None
        if normalization:
            window_scaling = _compute_window_scaling(spec, scaling, units)
            window_scaling = _adjust_window_scaling(window_scaling, profile, normalization)
        if spec.job.has_lead_inputs:
            availability = lead_availability.fit_lead_availability(federation, split, input_mask)
        return ForecastPreprocessor(
            statistics=statistics,
            fold=fold,
            required_columns=tuple(
                column
                for column, count in owner_counts
                if count == len(federation.owners)
                and (spec.lookback or column not in spec.job.target)
            ),
            input_centers=scaling.centers,
            input_scales=scaling.scales * input_mask,
            input_limits=scaling.limits,
            window_scaling=window_scaling,
            target_units=units,
            is_nonnegative=bounds.is_nonnegative,
            outlier_limits=outlier_limits,
            is_per_target=is_per_target,
            upper_bounds=bounds.upper,
            bound_tolerances=bounds.is_named * _NAMED_BOUND_TOLERANCE,
            normalization=normalization,
            plausible_ranges=profile.get_plausible_ranges(),
            missing_input_variances=missing_input_variances,
            lead_availability=availability,
        )

    def get_example_schema(self, preprocessor: ForecastPreprocessor) -> ExampleSchema:
        spec = self.spec
        columns = tuple(variable.column for variable in spec.variables)
        return ExampleSchema(
            inputs=len(spec.inputs),
            outputs=spec.target_count * spec.horizon,
            features=tuple(Feature(feature.name, source=feature.source) for feature in spec.inputs),
            leads=spec.horizon,
            sources=tuple(feature.source for feature in spec.inputs),
            window=WindowSchema(spec.lookback, len(columns), spec.target_count, sources=columns),
            apart=spec.per_target_input_indices if preprocessor.is_per_target else None,
            baselines=build_baseline_schemas(spec, preprocessor) if spec.lookback else (),
            lead_inputs=LeadSpec(spec).schema if spec.job.has_lead_inputs else None,
        )

    def format_insufficient_data_error(self, statistics: SeriesStatistics) -> str:
        return self._format_short_training_error(statistics.split)

    def _format_short_training_error(self, split: TimeSplit) -> str:
        spec, job = self.spec, self.spec.job
        remedy = "raise --train-fraction" if job.train_fraction < 1 else "give a later --valid-from"
        return (
            f"The history is too short: {split.format_span()}, and the first "
            f"{max(0, split.train_end - split.start)} are for training. They hold too few values "
            f"of {format_list(job.target)} for a lookback of {spec.lookback} steps and a horizon "
            f"of {spec.horizon}. Bring more data, shorten --lookback or --horizon, or {remedy}."
            + " Check that rows are stamped at --origin-times."
            * bool(job.origin_times)
        )


@step(id="forecast.compute_column_moments", discloses="column statistics")
def compute_column_moments(owner: OwnerContext[ForecastDataset], split: TimeSplit) -> Arrays:
    values = owner.data.panel.get_training_values(split)
    return {
        "moments": compute_moments(values.T),
        "negative": (values < 0).sum(0),
        "owners": ~np.isnan(values).all(0),
    }


@step(id="forecast.compute_example_moments", discloses="column statistics")
def compute_example_moments(
    owner: OwnerContext[ForecastDataset],
    split: TimeSplit,
    outlier_limits: np.ndarray | None,
    is_per_target: bool,
    normalization: Normalization | None,
) -> Arrays:
    """Return the moments of the training examples after `normalization`, before scaling."""
    panel, spec = owner.data.panel, owner.data.panel.spec
    windows = owner.data.split_windows(
        panel.get_site_boundaries(split), outlier_limits, is_per_target=is_per_target
    )["train"]
    inputs, outputs = np.zeros((3, len(spec.inputs))), np.zeros((3, spec.target_count))
    normalized = NormalizedWindows(windows, normalization)
    batch_size = min(DEFAULT_BATCH_SIZE, _MAX_BATCH_VALUES // (spec.target_count * spec.horizon))
    for start in range(0, len(windows), batch_size):
        batch = slice(start, start + batch_size)
        deltas = normalized.compute_outputs(batch)
        inputs += compute_moments(normalized.get_inputs(batch))
        outputs += compute_moments(deltas.swapaxes(0, 1).reshape(spec.target_count, -1))
    return {"inputs": inputs, "outputs": outputs}


@step(id="forecast.compute_example_coverage", discloses="column statistics")
def compute_example_coverage(
    owner: OwnerContext[ForecastDataset],
    split: TimeSplit,
    outlier_limits: np.ndarray | None,
    is_per_target: bool,
) -> dict[str, np.ndarray | int]:
    """Return the count of training examples that have their last lead, and the phases covered."""
    panel, spec = owner.data.panel, owner.data.panel.spec
    windows = owner.data.split_windows(
        panel.get_site_boundaries(split), outlier_limits, is_per_target=is_per_target
    )["train"]
    deltas = windows.compute_target_deltas(leads=np.array([spec.horizon - 1]))
    complete_count = int((~np.isnan(deltas)).any((1, 2)).sum())
    seconds = to_epoch_seconds(spec.frequency.to_timestamps(panel.get_ticks(windows.origins)))
    coverage = calendar_cycles.compute_phase_coverage(seconds, spec.frequency.seconds)
    if spec.frequency.calendar:  # Its other weekdays are never forecast.
        coverage["weekday"] |= coverage["weekday"].any(1, keepdims=True)
    return {"complete": complete_count, **coverage}


@step(id="forecast.count_values_up_to", discloses="counts of values in bins")
def count_values_up_to(
    owner: OwnerContext[ForecastDataset], split: TimeSplit, edges: np.ndarray
) -> Arrays:
    columns = np.sort(owner.data.panel.get_training_values(split).T)
    counts = [
        values.searchsorted(column_edges, "right")
        for values, column_edges in zip(columns, edges, strict=True)
    ]
    return {"counts": np.stack(counts)}


def _create_preprocessor_from_bounds(
    spec: FeatureSpec, statistics: SeriesStatistics
) -> ForecastPreprocessor:
    """Scale by the job's declared `column_bounds`, since a private job may compute no moments."""
    bounds = np.array([spec.job.column_bounds.get(column, (0, 360)) for column in spec.columns]).T
    scaled_width, widths = 4, bounds[1] - bounds[0]
    scaling = _compute_range_scaling(spec, bounds, scaled_width)
    lower, upper = bounds[:, : spec.target_count]
    units = ((upper - lower) / scaled_width).astype(np.float32)
    return ForecastPreprocessor(
        statistics=statistics,
        required_columns=(),
        input_centers=scaling.centers,
        input_scales=scaling.scales,
        input_limits=scaling.limits,
        window_scaling=_compute_window_scaling(spec, scaling, units),
        target_units=units,
        is_nonnegative=lower >= 0,
        upper_bounds=np.where((lower == 0) & np.isin(upper, (1, 100)), upper, np.inf),
        plausible_ranges=PlausibleRanges(
            means=bounds.mean(0),
            stds=widths / scaled_width,
            max_deviations=MAX_DEVIATION_IN_BOUND_WIDTHS * widths,
            is_magnitude=(bounds[0] == 0) & ~np.array([*map(is_temperature, spec.columns)]),
        ),
    )


def _compute_outlier_limits(spec: FeatureSpec, moments: np.ndarray) -> np.ndarray | None:
    if not spec.job.outliers:
        return None
    mean, std = compute_mean_and_std(moments)
    is_checked = [column not in spec.job.directions for column in spec.columns] & (std > 0)
    return mean + np.where(is_checked, spec.job.outliers * std, np.inf) * [[-1], [1]]


def _compute_standard_scaling(spec: FeatureSpec, moments: np.ndarray) -> _InputScaling:
    mean, std = compute_mean_and_std(moments)
    is_target = [feature.source in spec.job.target for feature in spec.inputs]
    limits = np.where(is_target, _MAX_SCALED_TARGET_INPUT, _MAX_SCALED_COVARIATE_INPUT)
    return _InputScaling(
        mean.astype(np.float32),
        (1 / np.where(std > 0, std, np.inf)).astype(np.float32),
        np.array([-limits, limits], np.float32),
    )


def _compute_range_scaling(
    spec: FeatureSpec, ranges: np.ndarray, scaled_width: float
) -> _InputScaling:
    """Return the scaling that centers each column's range and makes it `scaled_width` wide."""
    by_column = dict(zip(spec.columns, ranges.T.astype(float), strict=True))
    max_speed = abs(by_column[spec.wind_speed_column]).max() if spec.wind_speed_column else 1
    by_column |= dict.fromkeys(spec.job.directions, np.array([-max_speed, max_speed]))
    lower, upper = np.array([by_column.get(feature.source, (-1, 1)) for feature in spec.inputs]).T
    is_centered = [
        value.baseline is ZERO_CHANNEL and value.channel.transform != "std"
        for _, _, value in spec.inputs
    ]
    return _InputScaling(
        np.where(is_centered, (lower + upper) / 2, 0).astype(np.float32),
        (scaled_width / np.where(upper > lower, upper - lower, np.inf)).astype(np.float32),
        np.tile(np.array([[-scaled_width], [scaled_width]], np.float32), len(lower)),
    )


def _compute_window_scaling(
    spec: FeatureSpec, scaling: _InputScaling, target_units: np.ndarray
) -> np.ndarray:
    """Return each variable's center and factor in a window. Targets are scaled like outputs."""
    window_scaling = np.stack([scaling.centers, scaling.scales])[:, spec.latest_input_indices]
    window_scaling[1, : len(target_units)] = 1 / target_units
    return window_scaling


def _adjust_window_scaling(
    window_scaling: np.ndarray, profile: ColumnProfile, normalization: Normalization
) -> np.ndarray:
    """Correct the transformed variables: a window only divides its targets by their factors."""
    spec, adjusted = profile.spec, window_scaling.copy()
    for variable in np.flatnonzero(find_transformed_variables(normalization)):
        column = spec.columns.index(spec.variables[variable].column)
        if variable < spec.target_count:
            adjusted[0, variable] = 0
        else:
            adjusted[:, variable] = profile.means[column], 1 / (profile.stds[column] or np.inf)
    return adjusted


def _compute_input_mask(spec: FeatureSpec, phase_coverage: Arrays) -> np.ndarray:
    """Return which inputs are usable without extrapolating to phases that training lacks."""
    cycle_counts = calendar_cycles.count_complete_cycles(phase_coverage)
    # With less than a year of data, a level such as the temperature is a proxy for the date.
    masks_levels = cycle_counts["season"] < 1 and spec.frequency.seconds <= _SECONDS_PER_WEEK

    def is_input_usable(feature: InputFeature) -> bool:
        if feature.value.channel.transform in ("sin", "cos"):
            return cycle_counts[feature.cycle] >= 2
        if feature.source in spec.job.direction_targets:
            return feature.value.channel.variable >= spec.target_count  # Only the components.
        return not (masks_levels and feature.value.is_level)

    return np.array([is_input_usable(feature) for feature in spec.inputs])


def _compute_column_ranges(
    federation: Federation, split: TimeSplit, counts: np.ndarray
) -> np.ndarray:
    """Return each column's training minimum and maximum, given its number of values."""

    def count_up_to_keys(keys: np.ndarray) -> np.ndarray:
        args = {"split": split, "edges": quantiles.decode_float_keys(keys, np.float32)}
        return federation.sum(count_values_up_to, args)["counts"]

    ranks = np.stack([counts > 0, counts], 1).astype(np.int64)
    keys = quantiles.select_order_statistics(count_up_to_keys, ranks, -(2**31), 2**31 - 1, 256)
    return np.where(counts > 0, quantiles.decode_float_keys(keys, np.float32).T, 0)
