"""A separate model for each target, where each target has its own inputs and rows."""

from collections.abc import Callable, Collection
from copy import replace
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples, RowIndex
from skerry.federation import Federation, OwnerContext, step
from skerry.models.base import Estimator, FittedModel
from skerry.models.example_cache import evict_derived_value


class PerTargetModel(FittedModel, id="per_target.model"):
    members: dict[str, FittedModel]
    """By target index. A target without training rows has no member, and is predicted as 0."""
    personalized_members: tuple[str, ...] = ()
    """The keys of the `members` that differ from the shared model's."""


class PerTargetEstimator(Estimator[PerTargetModel]):
    def __init__(
        self,
        job: Job,
        shape: ExampleSchema,
        create_member: Callable[[Job, ExampleSchema], Estimator[Any]],
    ) -> None:
        super().__init__(job, shape)
        self._columns_by_target = (
            np.arange(shape.inputs).reshape(shape.outputs, -1)
            if shape.apart is True
            else np.array(shape.apart)
        )
        self._estimators = [
            create_member(job, _build_target_schema(shape, target, columns))
            for target, columns in enumerate(self._columns_by_target)
        ]

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: PerTargetModel | None = None
    ) -> PerTargetModel:
        def fit_target(target: int) -> FittedModel | None:
            scored_member = scored.members.get(str(target)) if scored else None
            if scored and not scored_member:
                return None
            target_examples = replace(examples, target=target)
            if not federation.sum(count_examples, {"examples": target_examples})["row_count"]:
                return None
            return self._estimators[target].fit(federation, target_examples, scored_member)

        members = {
            str(target): member
            for target in range(len(self._estimators))
            if (member := federation.run_once(f"output {target}", partial(fit_target, target)))
        }
        return PerTargetModel(
            members=members,
            parameter_count=sum(member.parameter_count for member in members.values()),
            loss_curve=_average_curves([m.loss_curve for m in members.values() if m.loss_curve]),
        )

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: PerTargetModel,
        scored: PerTargetModel | None = None,
    ) -> PerTargetModel | None:
        personal_members = {}
        for key in scored.personalized_members if scored else shared.members:
            if member := self._estimators[int(key)].personalize(
                owner,
                replace(examples, target=int(key)),
                shared.members[key],
                scored.members[key] if scored else None,
            ):
                personal_members[key] = member
            evict_derived_value(owner)
        if not personal_members:
            return None
        return replace(
            shared,
            members=shared.members | personal_members,
            personalized_members=tuple(personal_members),
        )

    def predict(self, model: PerTargetModel, examples: Examples) -> np.ndarray:
        predicted = np.zeros((len(examples), len(self._estimators), self.shape.leads), np.float32)
        for batch in examples.iterate_batches():
            load_inputs = cache(partial(examples.get_inputs, batch))
            load_raw_inputs = cache(partial(examples.get_raw_inputs, batch))
            for key, member in model.members.items():
                target = int(key)
                subset = _ColumnSubset(
                    load_inputs, load_raw_inputs, self._columns_by_target[target]
                )
                predicted[batch, target] = self._estimators[target].predict(member, subset)
        return predicted.reshape(len(examples), self.shape.outputs)


@dataclass(frozen=True)
class _ColumnSubset(Examples):
    """One target's input columns of a batch, which is loaded once for all targets."""

    load_inputs: Callable[[], np.ndarray]
    load_raw_inputs: Callable[[], np.ndarray]
    columns: np.ndarray

    def __len__(self) -> int:
        return len(self.load_inputs())

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.load_inputs()[index][:, self.columns]

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.load_raw_inputs()[index][:, self.columns]

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        raise NotImplementedError


def _build_target_schema(
    schema: ExampleSchema, target: int, columns: Collection[int]
) -> ExampleSchema:
    """Return the schema of only `target`, whose inputs are `columns`."""
    return replace(
        schema,
        inputs=len(columns),
        outputs=schema.leads,
        features=tuple(schema.features[i] for i in columns),
        sources=tuple(schema.sources[i] for i in columns),
        apart=None,
        baselines=schema.baselines[target : target + 1],
    )


def _average_curves(curves: Collection[tuple[float, ...]]) -> tuple[float, ...]:
    """Return the mean by round, padding each shorter curve with its last value."""
    round_count = max(map(len, curves), default=0)
    return tuple(
        float(np.mean([curve[min(i, len(curve) - 1)] for curve in curves]))
        for i in range(round_count)
    )


@step(id="per_target.count_examples", discloses="its number of rows")
def count_examples(owner: OwnerContext, examples: ExamplesRef) -> dict[str, int]:
    """Count a target's examples. It is the first step for each target."""
    evict_derived_value(owner)  # It belongs to the previous target.
    return {"row_count": len(get_examples(owner, examples))}
