"""A forecast's inputs and outputs as levels in the data's units, for a user's own estimator."""

from collections.abc import Callable

import numpy as np

from skerry.datasets.examples import CALENDAR_SOURCE, UnscaledExamples
from skerry.guest.exchange import UnscaledColumn
from skerry.tasks.forecast.records import ForecastPreprocessor
from skerry.tasks.forecast.windows import ForecastWindows


def build_unscaled_examples(
    windows: ForecastWindows,
    preprocessor: ForecastPreprocessor,
    unscale_outputs: Callable[[np.ndarray], np.ndarray],
) -> UnscaledExamples:
    """Return examples whose lags, means and outputs are not relative to the latest value.

    `unscale_outputs` converts the scaled examples' outputs to levels. It is affine in each cell.
    """
    panel, origins, spec = windows.panel, windows.origins, windows.panel.spec
    is_used = [
        feature.source != CALENDAR_SOURCE or bool(scale)
        for feature, scale in zip(spec.inputs, preprocessor.input_scales, strict=True)
    ]
    rows, lags, _ = spec.input_index_table[..., 0]
    inputs = panel.get_channels(windows.outlier_limits)[rows, origins[:, None] - lags]
    inputs[:, np.logical_not(is_used)] = np.nan

    def load_targets() -> np.ndarray:
        is_masked = np.isnan(windows.compute_target_deltas())
        levels = np.where(is_masked, np.nan, panel.get_future_targets(origins))
        return levels.reshape(len(origins), spec.target_count * spec.horizon)

    def describe_columns() -> list[UnscaledColumn]:
        return [
            UnscaledColumn(
                name=feature.name,
                source=feature.source,
                type="number",
                is_used=is_feature_used,
                is_target_history=feature.source in spec.job.target,
                scaling=None,
                has_missing_indicator=False,
                labels=[],
            )
            for feature, is_feature_used in zip(spec.inputs, is_used, strict=True)
        ]

    def scale_predictions(levels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        zeros = np.zeros((len(origins), levels.shape[1]))
        offsets, unit_levels = unscale_outputs(zeros)[indices], unscale_outputs(zeros + 1)[indices]
        return (levels - offsets) / (unit_levels - offsets)

    sources = tuple(feature.source for feature in spec.inputs)
    return UnscaledExamples(inputs, sources, load_targets, describe_columns, scale_predictions)
