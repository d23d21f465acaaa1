"""The forecast task's preprocessor and report data."""

from typing import Literal

import numpy as np

from skerry.storage.records import Record
from skerry.tasks.series.records import SeriesPreprocessor, SeriesReportData

PERSISTENCE, SEASONAL_NAIVE, CLIMATOLOGY = "persistence", "seasonal repeat", "climatology"
ALERT_PROBABILITY = 0.5
"""The exceedance probability from which the federated model issues an AQI alert."""


type TargetTransform = Literal["none", "sqrt", "ratio", "spread"]
"""Changes are divided by 1, the square root of the window's level, that level, or the window's
standard deviation. Under `sqrt` and `ratio`, lagged inputs are differences of square roots."""


class Normalization(Record, id="forecast.normalization"):
    """How windows are brought to a common size. It holds no statistic of any one site."""

    transforms: tuple[TargetTransform, ...]
    """By target."""
    typical_log_sizes: np.ndarray
    """By variable, the training means of both rows of `compute_log_sizes`."""
    max_log_ratios: np.ndarray
    """By target, the distance from its typical log size beyond which a window is resized."""
    scale_sources: np.ndarray
    """By variable, the target whose factor divides its inputs, or -1."""


class PlausibleRanges(Record, id="forecast.plausible_ranges"):
    """By column, the values that new data can have."""

    means: np.ndarray
    stds: np.ndarray
    max_deviations: np.ndarray
    """From the mean, in the data's units."""
    is_magnitude: np.ndarray
    """Whether another site may have any multiple of the training values, as with discharge."""


class MissingInputVariance(Record, id="forecast.missing_input_variance"):
    """The error variance that missing variables add to one target, relative to that with all."""

    variables: np.ndarray
    leads: np.ndarray
    """0-based and ascending. Other leads are interpolated."""
    covariances: np.ndarray
    """By lead, the covariance matrix of the contributions of `variables` to a forecast."""


class LeadAvailability(Record, id="forecast.lead_availability"):
    """Which of the inputs that are known ahead the training examples had."""

    required_nwp_mask: np.ndarray
    """By NWP variable, whether a lead with any NWP always had it."""
    max_run_age: float
    """The hours since its delivery beyond which an origin's newest run is late."""
    sparse_covariate_mask: np.ndarray
    """By future covariate, whether it was mostly empty. An empty value then counts as 0."""
    calendar_mask: np.ndarray
    """By input of `FeatureSpec`, whether training covered its cycle."""


class ForecastPreprocessor(SeriesPreprocessor, id="forecast.preprocessor"):
    input_centers: np.ndarray
    input_scales: np.ndarray
    """The factor for each centered input. It is 0 for an input that is not used."""
    input_limits: np.ndarray
    """The lower and upper limit to which each scaled input is clipped."""
    window_scaling: np.ndarray
    """The center and the factor of each variable in a window."""
    target_units: np.ndarray
    """By target, the normalized change that an output of 1 stands for."""
    is_nonnegative: np.ndarray
    """By target, whether it has a lower bound of 0."""
    outlier_limits: np.ndarray | None = None
    """The lower and upper limit of each column, beyond which a value is treated as missing."""
    is_per_target: bool = False
    """Whether each target gets its own model."""
    upper_bounds: np.ndarray | None = None
    """By target. Infinite for a target that has none."""
    bound_tolerances: np.ndarray | None = None
    """For the lower and the upper bound of each target, the fraction of a lookback that may
    violate it before it no longer applies. None means 0."""
    normalization: Normalization | None = None
    plausible_ranges: PlausibleRanges | None = None
    missing_input_variances: tuple[MissingInputVariance, ...] = ()
    """By target, or empty."""
    lead_availability: LeadAvailability | None = None


class AlertCounts(Record, id="forecast.alert_counts"):
    """The confusion counts of forecasting that the AQI exceeds its standard's threshold."""

    hits: int
    misses: int
    false_alarms: int


class ForecastReportData(SeriesReportData, id="forecast.report_data"):
    naive_methods: tuple[str, ...]
    """By target, `PERSISTENCE`, `SEASONAL_NAIVE` or `CLIMATOLOGY`."""
    alerts: dict[str, AlertCounts]
    """By setting. Empty unless the job forecasts the AQI."""
