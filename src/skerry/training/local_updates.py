"""Local training rules. Each is written once, for a batch of owners."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.storage.serialization import Arrays
from skerry.training.batched_optimizer import BatchedParameters
from skerry.training.distillation import run_mutual_distillation
from skerry.training.owner_batches import OwnerGroup


class LocalTrainer:
    """Gradient descent from the shared weights."""

    default_pull: ClassVar[float] = 0.0
    uses_control_variate: ClassVar[bool] = False
    """A control variate is a mean over all owners, so it needs an aggregator that sums."""
    sends_low_rank_factors: ClassVar[bool] = False
    """Whether weights and updates are sent as truncated factors, which cannot be summed."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings
        self.pull = settings.pull or self.default_pull

    def get_control_variate(
        self, accumulated: np.ndarray | None, compute_gradient: Callable[[], np.ndarray]
    ) -> np.ndarray | None:
        """Return the control variate to send. `accumulated` sums all `control` replies so far."""
        return accumulated

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        """Return each owner's new `weights` and `buffers`, and any `control` to accumulate."""
        return group.run_local_steps(lambda parameters: parameters.run_optimizer_step())


class FedProx(LocalTrainer):
    default_pull = 0.01

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        return _run_proximal_steps(group, group.weights, self.pull)


class Scaffold(LocalTrainer):
    """An owner's control variate is its mean uncorrected gradient, which suits any optimizer."""

    uses_control_variate = True

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        shared_count = group.shared_weight_count
        previous = group.load_owner_vectors("control", np.zeros(shared_count, group.weights.dtype))
        offset = group.pad_shared_vector(-previous if control is None else control - previous)
        step_counts = group.step_counts[:, None].astype(previous.dtype)
        if self.settings.optimizer == "sgd" and not self.settings.weight_decay:
            # The mean gradient follows from the change in the weights, at no cost per step.
            trained = group.run_local_steps(
                lambda parameters: parameters.run_optimizer_step(offset="offset"), offset=offset
            )
            mean_gradient = group.weights - trained["weights"]
            mean_gradient /= step_counts * group.request.learning_rate
            mean_gradient -= offset
        else:
            trained = group.run_local_steps(
                lambda parameters: parameters.run_optimizer_step(offset="offset", tally="tally"),
                ["tally"],
                offset=offset,
                tally=np.zeros_like(offset[0]),
            )
            mean_gradient = trained.pop("tally") / step_counts
        current = mean_gradient[:, :shared_count]
        group.store_owner_vectors("control", current)
        return {**trained, "control": np.subtract(current, previous, out=previous)}


class FedSvrg(LocalTrainer):
    """Descent along g(y) - g(x) + G, where G is the gradient over all owners' examples at x."""

    uses_control_variate = True

    def get_control_variate(
        self, accumulated: np.ndarray | None, compute_gradient: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return compute_gradient()

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        def run_svrg_step(parameters: BatchedParameters) -> None:
            parameters["offset"].copy_(parameters["full_gradient"])
            parameters["saved"].copy_(parameters["weights"])
            parameters["weights"].copy_(parameters["initial"])
            parameters.add_gradient("gradient")
            parameters["offset"].addcmul_(parameters["gradient"], parameters["is_shared"], value=-1)
            parameters["weights"].copy_(parameters["saved"])
            parameters.run_optimizer_step(offset="offset")

        assert control is not None
        return group.run_local_steps(
            run_svrg_step,
            initial=group.weights,
            full_gradient=group.pad_shared_vector(control),
            is_shared=group.pad_shared_vector(np.ones_like(control)),
        )


class Ditto(LocalTrainer):
    """FedAvg, while each owner also trains personal weights with a proximal term."""

    default_pull = 0.1

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        personal = _run_proximal_steps(
            group, group.load_owner_vectors("personal", group.weights), self.pull
        )
        group.store_owner_vectors("personal", personal["weights"])
        return super().train_group(group, control)


class PFedMe(LocalTrainer):
    """On each batch, personal weights take proximal steps, and the local weights follow them."""

    default_pull, inner_step_count = 15.0, 5

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        # Adam's rate does not scale the gradient, and at lr * pull the weights would barely move.
        is_sgd = self.settings.optimizer == "sgd"
        interpolation = min(1, group.request.learning_rate * self.pull) if is_sgd else 1

        def run_pfedme_step(parameters: BatchedParameters) -> None:
            parameters["offset"].copy_(parameters["local"]).mul_(-self.pull)
            for _ in range(self.inner_step_count):
                parameters.run_optimizer_step(self.pull, "offset")
            parameters["local"].lerp_(parameters["weights"], interpolation)

        trained = group.run_local_steps(run_pfedme_step, ["local"], local=group.weights)
        group.store_owner_vectors("personal", trained["weights"])
        return {"weights": trained["local"], "buffers": trained["buffers"]}


class FedKd(LocalTrainer):
    """Mutual distillation between a personal mentor and the shared mentee."""

    sends_low_rank_factors = True

    def train_group(self, group: OwnerGroup, control: np.ndarray | None) -> Arrays:
        mentors = group.load_owner_vectors("personal", group.weights)
        pairs = np.stack(np.broadcast_arrays(group.weights, mentors), 1)
        buffers = np.broadcast_to(group.buffers, (len(pairs), group.buffers.shape[-1]))
        results = [
            run_mutual_distillation(group.engine, sampler, group.request.learning_rate, *vectors)
            for sampler, *vectors in zip(group.samplers, pairs, buffers, strict=True)
        ]
        pairs, buffers = map(np.stack, zip(*results, strict=True))
        group.store_owner_vectors("personal", pairs[:, 1])
        return {"weights": pairs[:, 0], "buffers": buffers[:, 0]}


def _run_proximal_steps(group: OwnerGroup, initial_weights: np.ndarray, pull: float) -> Arrays:
    """Train from `initial_weights`, adding `pull` * (weights - group.weights) to the gradient."""
    return group.run_local_steps(
        lambda parameters: parameters.run_optimizer_step(pull, "offset"),
        weights=initial_weights,
        offset=-pull * group.weights,
    )
