"""Fitting an imputer's scales and its variables' covariance, from training rows only."""

import numpy as np

from skerry.datasets import calendar_cycles
from skerry.datasets.example_schema import ExampleSchema, Feature, WindowSchema
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.datasets.time_splits import TimeSplit
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation, OwnerContext, step
from skerry.tasks.impute import smoothing
from skerry.tasks.impute.dataset import ImputationDataset
from skerry.tasks.impute.feature_spec import DEPTH_LEVEL_COUNT, ImputationSpec
from skerry.tasks.impute.features import CHUNK_SIZE, GAP_FEATURE_SOURCES, SeasonalDecomposition
from skerry.tasks.impute.interpolation import find_recurring_gaps
from skerry.tasks.impute.records import ImputationPreprocessor
from skerry.tasks.series.featurizer import SeriesFeaturizer
from skerry.tasks.series.panel import (
    CYCLE_BY_CALENDAR_FIELD,
    Panel,
    compute_site_variables,
    to_epoch_seconds,
)
from skerry.tasks.series.records import SeriesStatistics
from skerry.tasks.series.spec import SECONDS_PER_DAY

MIN_EXAMPLE_COUNT = 20
_EM_ITERATION_COUNT = 8
_MAX_CHUNK_COUNT = 4


class ImputationFeaturizer(SeriesFeaturizer[ImputationSpec, ImputationPreprocessor]):
    """Its preprocessors require no column, since data that is to be filled may lack any."""

    def validate_split_lengths(self, federation: Federation, split: TimeSplit) -> None:
        assert split.end is not None
        min_length = max(2, 0 if self.spec.job.hide else 2 * self.spec.max_outage_length)
        if (test_length := split.end - split.test_start) < min_length:
            raise SkerryError(
                f"The history is too short: {split.format_span()}, which leaves "
                f"{max(0, test_length)} to test on, and it takes {min_length}. Bring more data, "
                "shorten --outages or give an earlier --test-from."
            )

    def fit(
        self, federation: Federation, statistics: SeriesStatistics, fold: int
    ) -> ImputationPreprocessor | None:
        spec, split = self.spec, statistics.split
        precision = np.eye((smoothing.AUTOREGRESSION_ORDER + 1) * len(spec.variables))
        if spec.job.privacy:
            return _create_preprocessor_from_bounds(spec, statistics, precision)

        sums = federation.sum(compute_column_statistics, {"split": split})
        if sums["examples"] < MIN_EXAMPLE_COUNT:
            return None
        stds = np.sqrt(sums["squares"] / np.maximum(sums["count"], 1))
        units = np.where(stds > 0, stds, 1).astype(np.float32)
        for _ in range(0 if spec.is_windowed else _EM_ITERATION_COUNT):
            args = {"split": split, "units": units, "precision": precision}
            totals = federation.sum(compute_cross_products, args)
            if row_count := int(totals["rows"]):
                precision = smoothing.estimate_precision_matrix(totals["products"], row_count)

        below_0, above_90, above_100 = sums["exceedances"] > 0
        has_recurring_gaps = sums["recurring_gaps"] > 0.3 * sums["count"][: spec.target_count]
        cycle_counts = calendar_cycles.count_complete_cycles(sums)
        return ImputationPreprocessor(
            statistics=statistics,
            required_columns=(),
            variable_units=units,
            precision_blocks=smoothing.compute_precision_blocks(precision),
            is_nonnegative=~below_0,
            is_percentage=~below_0 & above_90 & ~above_100,
            has_recurring_gaps=has_recurring_gaps & (spec.frequency.seconds < SECONDS_PER_DAY),
            calendar_mask=np.array(
                [cycle_counts[cycle] >= 2 for cycle in CYCLE_BY_CALENDAR_FIELD.values()]
            ),
        )

    def get_example_schema(self, preprocessor: ImputationPreprocessor) -> ExampleSchema:
        spec = self.spec
        if spec.is_windowed:
            columns = tuple(variable.column for variable in spec.variables)
            return ExampleSchema(
                inputs=0,
                outputs=spec.target_count * spec.lookback,
                features=(),
                leads=spec.lookback,
                sources=(*columns, "calendar"),
                window=WindowSchema(
                    spec.lookback, len(columns), spec.target_count, fills=True, sources=columns
                ),
            )
        features = tuple(
            Feature(f"{target}: {name}, depth {depth}", source=source)
            for target in spec.job.target
            for name, source in GAP_FEATURE_SOURCES.items()
            for depth in range(DEPTH_LEVEL_COUNT)
        )
        return ExampleSchema(
            inputs=len(features),
            outputs=spec.target_count,
            features=features,
            sources=tuple(feature.source for feature in features),
            apart=True,
        )

    def format_insufficient_data_error(self, statistics: SeriesStatistics) -> str:
        job, split = self.spec.job, statistics.split
        remedy = "raise --train-fraction" if job.train_fraction < 1 else "give a later --valid-from"
        return (
            f"The history is too short: {split.format_span()}, and the first "
            f"{max(0, split.train_end - split.start)} are for training. They hold too few values "
            f"of {format_list(job.target)} to hide some and learn from. Bring more data, or "
            f"{remedy}."
        )


@step(id="impute.compute_column_statistics", discloses="column statistics")
def compute_column_statistics(
    owner: OwnerContext[ImputationDataset], split: TimeSplit
) -> dict[str, np.ndarray | int]:
    panel, spec = owner.data.panel, owner.data.panel.spec
    count, squares = np.zeros((2, len(spec.variables)))
    recurring_gap_counts = np.zeros(spec.target_count, np.int64)
    for variables in filter(len, _get_training_variables(panel, split)):
        site_targets = variables[:, : spec.target_count]
        recurring_gap_counts += find_recurring_gaps(site_targets, spec.season_length).sum(0)
        # The variance is within sites: elevation alone would inflate the pressure's unit tenfold.
        moments = compute_moments(variables.T)
        count += moments[0]
        squares += moments[0] * compute_mean_and_std(moments)[1] ** 2
    targets = panel.get_training_values(split)[:, : spec.target_count]
    masked_sites = owner.data.mask_sites(panel.get_site_boundaries(split), "train")
    site_ticks = (series.visible.first + series.query_steps for series in masked_sites)
    ticks = np.concatenate([np.empty(0, np.int64), *site_ticks])
    seconds = to_epoch_seconds(spec.frequency.to_timestamps(ticks))
    return {
        "count": count,
        "squares": squares,
        "recurring_gaps": recurring_gap_counts,
        "exceedances": np.array([targets < 0, targets > 90, targets > 100]).any(1),
        "examples": len(ticks),
        **calendar_cycles.compute_phase_coverage(seconds, spec.frequency.seconds),
    }


@step(id="impute.compute_cross_products", discloses="normal equations")
def compute_cross_products(
    owner: OwnerContext[ImputationDataset],
    split: TimeSplit,
    units: np.ndarray,
    precision: np.ndarray,
) -> dict[str, np.ndarray | int]:
    def group_anomalies() -> smoothing.MissingPatternGroups:
        panel, anomalies = owner.data.panel, []
        for variables in _get_training_variables(panel, split):
            observed_steps = np.flatnonzero(~np.isnan(variables).all(1))
            chunks = smoothing.split_into_chunks(observed_steps, CHUNK_SIZE)
            for steps in chunks[:: -(-len(chunks) // _MAX_CHUNK_COUNT) or 1]:
                chunk = variables[steps[0] : steps[-1] + 1]
                anomalies.append(SeasonalDecomposition(panel.spec, chunk, units).anomalies)
        return smoothing.group_by_missing_pattern(anomalies)

    groups = owner.get_or_compute("anomalies", group_anomalies)
    row_count = sum(len(rows) for _, rows in groups)
    return {"products": smoothing.compute_expected_products(groups, precision), "rows": row_count}


def _get_training_variables(panel: Panel[ImputationSpec], split: TimeSplit) -> list[np.ndarray]:
    """Return each site's training values, by step and variable."""
    stops = panel.get_site_boundaries(split).train_end
    return [
        np.stack(compute_site_variables(panel.spec, site), 1)[: max(0, stop - site.first)]
        for site, stop in zip(panel.sites, stops, strict=True)
    ]


def _create_preprocessor_from_bounds(
    spec: ImputationSpec, statistics: SeriesStatistics, precision: np.ndarray
) -> ImputationPreprocessor:
    """Scale by the job's declared `column_bounds`, since a private job may compute no moments."""
    by_column = spec.job.column_bounds
    speed_bounds = by_column.get(spec.wind_speed_column or "", (0, 1))
    bounds = np.array(
        [speed_bounds if component else by_column[column] for column, component in spec.variables]
    )
    lower, upper = bounds[: spec.target_count].T
    return ImputationPreprocessor(
        statistics=statistics,
        required_columns=(),
        variable_units=(np.diff(bounds)[:, 0] / 4).astype(np.float32),
        precision_blocks=smoothing.compute_precision_blocks(precision),
        is_nonnegative=lower >= 0,
        is_percentage=(lower >= 0) & (upper == 100),
        has_recurring_gaps=np.zeros(spec.target_count, bool),
        calendar_mask=np.array([cycle == "hour" for cycle in CYCLE_BY_CALENDAR_FIELD.values()]),
    )
