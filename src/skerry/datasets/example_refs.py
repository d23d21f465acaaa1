"""Naming examples in a request, and resolving that name at an owner."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import replace
from typing import Any

import numpy as np

from skerry.datasets.examples import (
    DirectionComponentExamples,
    Examples,
    ResidualExamples,
    SplitName,
)
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays


class ExamplesView(Record):
    """A rearrangement of an owner's examples into other rows."""

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """It differs between two views that give different rows."""

    @abstractmethod
    def select_examples(
        self, owner: OwnerContext, examples: Examples, split: SplitName
    ) -> Examples: ...


class ExamplesRef(Record, id="datasets.examples_ref"):
    """Names some of an owner's examples in a request, under the current fold's preprocessor."""

    split: SplitName
    target: int | None = None
    """Only this target's inputs and outputs; see `ExampleSchema.apart`."""
    view: ExamplesView | None = None
    residual_base: np.ndarray | None = None
    """The weights of a linear model whose predictions are subtracted from the outputs."""
    has_direction_components: bool = False
    """Whether the examples are `DirectionComponentExamples`."""

    def with_split(self, split: SplitName) -> ExamplesRef:
        return replace(self, split=split)


TRAINING_EXAMPLES, REFIT_EXAMPLES = ExamplesRef(split="train"), ExamplesRef(split="all")
PAST_EXAMPLES = ExamplesRef(split="past")


def get_preprocessor(owner: OwnerContext) -> Any:
    """Return the preprocessor of the fold that is being fitted."""
    return owner.memory["preprocessor"]


def get_examples(owner: OwnerContext, examples: ExamplesRef | SplitName) -> Examples:
    """Return the owner's examples. Data that is a mapping already holds them by split."""
    if isinstance(examples, str):
        examples = ExamplesRef(split=examples)
    if isinstance(owner.data, Mapping):
        return owner.data[examples.split]
    # Only one target's examples are cached at a time, to bound memory.
    splits_by_target = owner.cache.setdefault("examples", {})
    if examples.target not in splits_by_target:
        splits_by_target.clear()
        splits_by_target[examples.target] = owner.data.build_examples(
            get_preprocessor(owner), target=examples.target
        )
    selected = splits_by_target[examples.target][examples.split]
    if examples.view:
        selected = examples.view.select_examples(owner, selected, examples.split)
    if examples.has_direction_components:
        selected = DirectionComponentExamples(selected)
    base = examples.residual_base
    return selected if base is None else ResidualExamples(selected, base)


def create_single_owner_federation(owner: OwnerContext, key: str) -> Federation:
    """Return a federation of `owner` only, with its current preprocessor."""
    federation = owner.alone(key)
    if "preprocessor" in owner.memory:
        federation.sum(set_preprocessor, {"preprocessor": get_preprocessor(owner)})
    return federation


@step(id="datasets.set_preprocessor", discloses="nothing")
def set_preprocessor(owner: OwnerContext, preprocessor: Record) -> Arrays:
    owner.memory["preprocessor"] = preprocessor
    owner.cache.clear()
    return {}
