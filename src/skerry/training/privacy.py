"""Differential privacy: each owner clips its update and adds noise before it replies."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import ExamplesRef
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, batched_step
from skerry.federation.noise import sample_gaussian, sample_uniform
from skerry.federation.steps import BatchedReplies
from skerry.training import get_method_component, steps
from skerry.training.accounting import (
    DEFAULT_LOCAL_STEPS,
    compute_noise_multiplier,
    get_sampling_schedule,
)
from skerry.training.aggregators import AggregatedUpdate, MeanAggregator
from skerry.training.local_updates import FedProx, LocalTrainer
from skerry.training.owner_batches import OwnerGroup, iter_owner_groups
from skerry.training.parameter_layout import TensorLayout
from skerry.training.requests import EngineSpec, RoundRequest
from skerry.training.torch_threads import lock_torch_state

_BUDGET_SETTINGS = ("privacy", "epsilon", "delta", "clip", "sample_rate", "rounds")


def validate_privacy_settings(settings: TrainingSettings) -> None:
    """Raise SkerryError if a private job would release more than its noised updates."""
    if not settings.privacy:
        return
    local_class = get_method_component(settings.method, LocalTrainer)
    is_per_example = settings.privacy == "example"
    is_method_unsupported = (
        local_class.uses_control_variate
        or local_class.sends_low_rank_factors
        or (is_per_example and local_class not in (LocalTrainer, FedProx))
        or get_method_component(settings.method, MeanAggregator).requires_individual_replies
    )
    conflicts = {
        f"method {settings.method}": is_method_unsupported,
        "sampling by loss": settings.sampling == "loss",
        "bits=16": settings.bits == 16,
        "local_epochs (use local_steps)": is_per_example and settings.local_epochs,
    }
    for description, is_conflict in conflicts.items():
        if is_conflict:
            raise SkerryError(f"Privacy for an {settings.privacy} does not cover {description}.")


class NoisyMeanAggregator(MeanAggregator):
    """Owners have equal weight, and there is no validation: counts and losses are private too."""

    def __init__(
        self, settings: TrainingSettings, layout: TensorLayout, minimize_traffic: bool = False
    ) -> None:
        super().__init__(settings, layout, minimize_traffic)
        # One example would affect a closed-form fit, and through it every other gradient.
        self.warm_start_scope = "none" if settings.privacy == "example" else "private"

    def create_single_owner_aggregator(self) -> MeanAggregator:
        return self

    def initialize_owners(
        self, federation: Federation, engine_spec: EngineSpec, examples: ExamplesRef
    ) -> None:
        return None

    def compute_update(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> AggregatedUpdate:
        args = {"request": request, "among": len(participants)}
        total = federation.sum(compute_private_updates, args, participants)
        return AggregatedUpdate(total["weights"])


@batched_step(
    id="training.compute_private_updates",
    discloses="clipped updates to the network's weights, with noise",
    get_noise_owner_count=lambda args: args["among"],
)
def compute_private_updates(
    owners: Sequence[OwnerContext], request: RoundRequest, among: int
) -> BatchedReplies:
    """Yield noised updates divided by `among`, the number of owners in the sum.

    It is the only step of a private job whose reply leaves an owner.
    """
    settings = request.engine_spec.get_engine(owners[0]).learner.settings
    for owner in owners:
        consume_privacy_budget(owner, settings)
    if settings.privacy == "example":
        for group, update in _run_dp_sgd(owners, request, settings):
            yield group.owners, {"weights": update / among}
        return
    # Under a secure sum, the others' noise is enough even for an owner that subtracts its own.
    noise_std = compute_noise_multiplier(settings) * settings.clip / max(among - 1, 1) ** 0.5
    for group, updates in steps.iter_group_updates(owners, request):
        update = updates["weights"]
        clipped = _clip_row_norms(torch.from_numpy(update).double(), settings.clip).numpy()
        noised = clipped + sample_gaussian(update.size, noise_std).reshape(update.shape)
        yield group.owners, {"weights": (noised / among).astype(update.dtype)}


def consume_privacy_budget(owner: OwnerContext, settings: TrainingSettings) -> None:
    """Count a round. Raise SkerryError if `settings` exceed the budget that `owner` approved."""
    job = getattr(owner.data, "job", settings)
    matches_job = settings.privacy and all(
        getattr(job, name) == getattr(settings, name) for name in _BUDGET_SETTINGS
    )
    used_rounds = owner.memory.get("private rounds", 0)
    if (
        not matches_job
        or get_sampling_schedule(job) != get_sampling_schedule(settings)
        or used_rounds >= (settings.rounds or 0)
    ):
        raise SkerryError(f"{owner.name} was asked for more than the job's privacy budget allows.")
    owner.memory["private rounds"] = used_rounds + 1


def _run_dp_sgd(
    owners: Sequence[OwnerContext], request: RoundRequest, settings: TrainingSettings
) -> Iterator[tuple[OwnerGroup, np.ndarray]]:
    """Yield each owner's DP-SGD update, whose noise suffices without any other owner's."""
    pull = get_method_component(request.method, LocalTrainer)(settings).pull
    noise_std = compute_noise_multiplier(settings) * settings.clip
    for group in (group for owner in owners for group in iter_owner_groups([owner], request)):
        engine, examples = group.engine, group.samplers[0].rows
        with lock_torch_state(engine.learner.threads), torch.no_grad():
            parameters = engine.module_parameters
            parameters.write_slot("weights", group.weights)
            parameters.write_slot("offset", -pull * group.weights)
            parameters.reset_optimizer(request.learning_rate)
            for _ in range(settings.local_steps or DEFAULT_LOCAL_STEPS):
                noise = sample_gaussian(len(parameters["weights"]), noise_std)
                total = engine.learner.to_tensor(noise.astype(group.weights.dtype))
                indices = np.flatnonzero(sample_uniform(len(examples)) < settings.sample_rate)
                for gradients in engine.iter_per_example_gradients(examples, indices):
                    total += _clip_row_norms(gradients, settings.clip).sum(0)
                # The divisor is a constant, as the sample size and the example count are private.
                parameters["gradient"].copy_(total / (settings.batch_size or 1))
                parameters.apply_gradient(pull, "offset")
            weights = parameters["weights"].cpu().numpy()[None].copy()
        buffers = np.atleast_2d(group.buffers).copy()
        yield group, group.compute_updates({"weights": weights, "buffers": buffers})["weights"]


def _clip_row_norms(vectors: torch.Tensor, max_norm: float) -> torch.Tensor:
    """Clip rows to `max_norm` in place. Zero non-finite values, as an error would reveal them."""
    factors = (max_norm / vectors.norm(dim=1, keepdim=True)).clamp_max(1)
    return vectors.mul_(factors).nan_to_num_(0, 0, 0)
