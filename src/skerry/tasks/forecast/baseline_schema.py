"""Describing the inputs of a forecast from which the linear model builds its baseline."""

from skerry.datasets.example_schema import BaselineSchema, BaselineTerm
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.forecast.records import ForecastPreprocessor


def build_baseline_schemas(
    spec: FeatureSpec, preprocessor: ForecastPreprocessor
) -> tuple[BaselineSchema, ...]:
    """Return each target's `BaselineSchema` under the scaling of `preprocessor`."""
    centers, scales = preprocessor.input_centers.tolist(), preprocessor.input_scales.tolist()

    def build_term(index: int | None, target_unit: float) -> BaselineTerm | None:
        if index is None or not scales[index]:
            return None
        offset, factor = centers[index] / target_unit, 1 / (scales[index] * target_unit)
        return BaselineTerm(spec.inputs[index].name, offset, factor)

    return tuple(
        BaselineSchema(
            spec.season_length,
            tuple(tuple(build_term(index, unit) for index in indices) for indices in by_lead),
        )
        for by_lead, unit in zip(
            spec.baseline_input_indices, preprocessor.target_units.tolist(), strict=True
        )
    )
