"""The interface between the experiment pipeline and every model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.config.values import SettingValues
from skerry.datasets.example_refs import ExamplesRef
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext
from skerry.storage.records import Record


class FittedModel(Record):
    """What an estimator has learned."""

    parameter_count: int
    shared_parameter_count: int | None = None
    """Set if owners keep some of the parameters private."""
    loss_curve: tuple[float, ...] = ()
    """The mean validation loss after each round. It is empty without validation rows."""
    skill_curve: tuple[tuple[float, ...], ...] = ()
    """On grids, each target's validation ACC after each round."""
    is_naive: bool = False
    """Whether it lacks the parts that each owner keeps, and so stands for the naive baseline."""

    def count_shared_parameters(self) -> int:
        shared_count = self.shared_parameter_count
        return self.parameter_count if shared_count is None else shared_count


class Estimator[M: FittedModel](ABC):
    """A learning algorithm. It holds no learned state: `fit` returns it and `predict` takes it.

    Its capabilities are declared in `skerry.config.model_registry`.
    """

    pretrained_model: M | None = None
    """What `fit` starts from in a run with `pretrain`."""

    def __init__(self, job: Job, shape: ExampleSchema) -> None:
        self.job, self.shape = job, shape

    @classmethod
    def create_for_schema(cls, job: Job, schema: ExampleSchema) -> Estimator[Any]:
        """Return this estimator, or the variant of it that suits the schema's loss and targets."""
        return cls(job, schema)

    @classmethod
    def get_default_settings(cls, job: Job) -> SettingValues:
        """Return its defaults for the task's settings and the method, if it is the only model."""
        return {}

    @classmethod
    def get_pinned_settings(cls, job: Job) -> SettingValues:
        """Return settings that pin what `job` only names, such as the hash of a backbone."""
        return {}

    @classmethod
    def validate_job(cls, job: Job) -> None:
        """Raise SkerryError, before any data is read, if this model cannot run `job`."""
        if job.privacy:
            raise SkerryError(
                f"Model {job.model} cannot train with differential privacy. Use --model mlp."
            )

    @classmethod
    def requires_individual_replies(cls, job: Job) -> bool:
        """Return whether the coordinator sees single owners' replies in `job`."""
        return False

    @abstractmethod
    def fit(self, federation: Federation, examples: ExamplesRef, scored: M | None = None) -> M:
        """Learn the shared model on `examples`, choosing hyperparameters on the validation split.

        In a refit, keep the hyperparameters of the model that was `scored`. Some owner has
        training rows, but any owner may have none, and there may be no validation rows at all.
        """

    def refit_quickly(self, federation: Federation, examples: ExamplesRef, scored: M) -> M:
        """As a refit by `fit`, but it may keep costly parts that gain little from newer rows."""
        return self.fit(federation, examples, scored)

    def personalize(
        self, owner: OwnerContext, examples: ExamplesRef, shared: M, scored: M | None = None
    ) -> M | None:
        """Return the owner's own version of `shared`, or None if validation favours `shared`.

        It runs at the owner and sends nothing. In a refit, keep the hyperparameters of the
        personal model that was `scored`.
        """
        return None

    @abstractmethod
    def predict(self, model: M, examples: Examples) -> np.ndarray:
        """Return `shape.outputs` scaled values for each example."""

    def explain_predictions(self, model: M, examples: Examples) -> Record | None:
        """Return what the report can show of how `model` treats `examples`."""
        return None

    def export_files(self, model: M) -> Mapping[str, bytes]:
        """Return files in other tools' formats, by name, to save beside the model."""
        return {}
