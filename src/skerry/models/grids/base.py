"""The base class of networks on grids. A subclass needs only `name` and `build_module`."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from torch import nn

from skerry.config import Job
from skerry.datasets.examples import Examples
from skerry.datasets.grid.examples import RolloutEvaluationExamples, RolloutInferenceExamples
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.normalization import StepFunction
from skerry.errors import SkerryError
from skerry.models.grids.rollout import Rollout, load_step_function
from skerry.models.grids.space import GridDomain, GridModule
from skerry.models.grids.trainer import GridTrainer
from skerry.models.networks.base import Network
from skerry.models.networks.fitted_network import FittedNetwork
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays


class GridNetwork(Network):
    trainer_class = GridTrainer
    # Every fit takes the same number of updates: no early stopping, and no growth with the data.
    defaults: ClassVar[dict[str, Any]] = {
        "rounds": 30,
        "local_steps": 20,
        "batch_size": 1,
        "lr": 0.003,
        "schedule": "cosine",
        "weight_decay": 0.05,
        "finetune": 0,
    }
    least_epoch = 0

    @abstractmethod
    def build_module(self, space: GridDomain) -> GridModule:
        """Return a module that predicts the scaled change of the fields over one step."""

    def build(self) -> nn.Module:
        spec, schema = GridSpec(self.job), self.shape.grid
        assert schema
        domain = GridDomain(
            tuple(spec.latitudes.tolist()),
            tuple(spec.longitudes.tolist()),
            spec.is_periodic,
            tuple(channel.key for channel in spec.channels),
            spec.history_steps,
            schema.extra_channel_count,
        )
        scales = np.array(schema.tendency_scales, np.float32).reshape(len(spec.channels), -1)
        return Rollout(self.build_module(domain), scales, spec.target_count, spec.rollout_steps)

    @classmethod
    def validate_job(cls, job: Job) -> None:
        if job.task != "grid":
            raise SkerryError(f"Model {cls.name} forecasts gridded fields. Give --task grid.")
        super().validate_job(job)

    def predict(self, model: FittedNetwork, examples: Examples) -> np.ndarray:
        assert isinstance(examples, RolloutInferenceExamples)
        with self._load_step_function(model) as (step_function, vectors):
            return examples.run_rollouts(step_function, vectors)

    def explain_predictions(self, model: FittedNetwork, examples: Examples) -> Record | None:
        assert isinstance(examples, RolloutEvaluationExamples)
        with self._load_step_function(model) as (step_function, _):
            return examples.build_report_maps(step_function)

    @contextmanager
    def _load_step_function(self, model: FittedNetwork) -> Iterator[tuple[StepFunction, Arrays]]:
        learner = self._get_learner(model)
        vectors = learner.flatten_state(model.get_tensors())
        with load_step_function(learner, vectors) as step_function:
            yield step_function, vectors
