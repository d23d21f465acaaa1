"""Estimators that convert another estimator's raw outputs to the scale of the examples' targets."""

from collections.abc import Callable, Mapping
from copy import replace
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.directions import compute_angles, compute_components, wrap_degrees
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError, format_list
from skerry.evaluation.objectives import Objective
from skerry.federation import Federation, OwnerContext, step
from skerry.models.base import Estimator, FittedModel
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays

_MAX_NEGATIVE_FRACTION = 0.05
"""Instruments report some slightly negative values, which count as 0."""
_ROUNDING_TOLERANCE = 1e-3


class _Adapter(Estimator[FittedModel]):
    def __init__(self, job: Job, shape: ExampleSchema, inner: Estimator[Any]) -> None:
        super().__init__(job, shape)
        self._inner = inner

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: FittedModel | None = None
    ) -> FittedModel:
        return self._inner.fit(federation, self._select_examples(examples), scored)

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: FittedModel,
        scored: FittedModel | None = None,
    ) -> FittedModel | None:
        return self._inner.personalize(owner, self._select_examples(examples), shared, scored)

    def explain_predictions(self, model: FittedModel, examples: Examples) -> Record | None:
        return self._inner.explain_predictions(model, examples)

    def _select_examples(self, examples: ExamplesRef) -> ExamplesRef:
        return examples


class LinkAdapter(_Adapter):
    """Applies an objective's inverse link to the inner estimator's margins."""

    def __init__(self, inner: Estimator[Any], objective: Objective) -> None:
        super().__init__(inner.job, inner.shape, inner)
        self._objective = objective

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: FittedModel | None = None
    ) -> FittedModel:
        if not scored and not self.job.privacy:
            self._validate_targets(federation, examples)
        return super().fit(federation, examples, scored)

    def predict(self, model: FittedModel, examples: Examples) -> np.ndarray:
        margins = self._inner.predict(model, examples)
        return self._objective.apply_inverse_link(margins, self._objective.get_levels(examples))

    def export_files(self, model: FittedModel) -> Mapping[str, bytes]:
        """XGBoost has no squareplus link."""
        return self._inner.export_files(model) if self._objective.link == "log" else {}

    def _validate_targets(self, federation: Federation, examples: ExamplesRef) -> None:
        job = self.job
        args = {"examples": examples, "objective": self._objective, "target_count": len(job.target)}
        totals = federation.run_once("signs", lambda: federation.sum(count_negative_targets, args))
        is_negative = totals["negative"] > _MAX_NEGATIVE_FRACTION * totals["observed"]
        if targets := [job.target[index] for index in np.flatnonzero(is_negative)]:
            scope = f" at {federation.owners[0]}" if len(federation.owners) == 1 else ""
            raise SkerryError(
                f"--loss {job.loss} needs non-negative targets, but over "
                f"{_MAX_NEGATIVE_FRACTION:.0%} of the training values of {format_list(targets)} "
                f"are negative{scope}. Use --loss squared or --loss absolute."
            )


class DirectionAdapter(_Adapter):
    """The inner estimator predicts each direction's sine and cosine."""

    def __init__(
        self,
        job: Job,
        shape: ExampleSchema,
        create_inner: Callable[[Job, ExampleSchema], Estimator[Any]],
    ) -> None:
        self._mask = np.repeat([name in job.directions for name in job.target], shape.leads)
        output_count = shape.outputs + int(self._mask.sum())
        inner_shape = replace(shape, outputs=output_count, units=(), baselines=())
        super().__init__(job, shape, create_inner(job, inner_shape))

    def predict(self, model: FittedModel, examples: Examples) -> np.ndarray:
        """Invert `DirectionComponentExamples.get_targets`."""
        outputs, cosines = np.hsplit(self._inner.predict(model, examples), [self.shape.outputs])
        offsets, units = (values[:, self._mask] for values in examples.get_output_scaling())
        offset_sines, offset_cosines = compute_components(offsets)
        angles = compute_angles(outputs[:, self._mask] + offset_sines, cosines + offset_cosines)
        outputs[:, self._mask] = wrap_degrees(angles - offsets) / units
        return outputs

    def _select_examples(self, examples: ExamplesRef) -> ExamplesRef:
        return replace(examples, has_direction_components=True)


@step(id="models.count_negative_targets", discloses="counts of negative targets")
def count_negative_targets(
    owner: OwnerContext, examples: ExamplesRef, objective: Objective, target_count: int
) -> Arrays:
    rows, counts = get_examples(owner, examples), np.zeros((2, target_count), np.int64)
    for batch in rows.iterate_batches():
        values = rows.get_targets(batch) + objective.get_levels(rows, batch)
        values = values.reshape(len(values), target_count, -1)
        counts += np.sum([values < -_ROUNDING_TOLERANCE, ~np.isnan(values)], (1, 3))
    return {"negative": counts[0], "observed": counts[1]}
