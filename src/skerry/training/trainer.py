"""The coordinator's side of training a network, for every method."""

import math
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import KW_ONLY, dataclass

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import TRAINING_EXAMPLES, ExamplesRef
from skerry.errors import SkerryError
from skerry.federation import Federation, create_rng
from skerry.storage.serialization import Arrays
from skerry.training import get_method_component, low_rank, privacy, steps
from skerry.training.aggregators import AggregatedUpdate, MeanAggregator, ValidationResult
from skerry.training.local_updates import LocalTrainer
from skerry.training.parameter_layout import TensorLayout
from skerry.training.requests import EngineSpec, RoundRequest
from skerry.training.schedule import compute_learning_rate
from skerry.training.server_optimizers import ServerOptimizer
from skerry.training.trainer_state import RoundLog, Snapshot, TrainerState

MIN_OWNERS_PER_ROUND = 3
"""With fewer owners, a secure sum hides nothing."""


def validate_method_settings(settings: TrainingSettings) -> None:
    """Raise SkerryError if the components of `settings.method` are incompatible."""
    local_class = get_method_component(settings.method, LocalTrainer)
    aggregator_class = get_method_component(settings.method, MeanAggregator)
    get_method_component(settings.method, ServerOptimizer)  # It rejects two server optimizers.
    if local_class.uses_control_variate and aggregator_class.requires_individual_replies:
        raise SkerryError(
            f"The pieces of {settings.method} do not fit: scaffold and fedsvrg correct each owner "
            "toward a plain mean. Use fedprox in their place."
        )
    if settings.energy and not local_class.sends_low_rank_factors:
        raise SkerryError("Leave out energy: only method fedkd uses it.")
    privacy.validate_privacy_settings(settings)


def requires_individual_replies(settings: TrainingSettings) -> bool:
    return (
        (settings.sampling == "loss" and settings.participation < 1)
        or get_method_component(settings.method, LocalTrainer).sends_low_rank_factors
        or get_method_component(settings.method, MeanAggregator).requires_individual_replies
    )


@dataclass
class FederatedTrainer:
    """A `Method` whose result is the final state's `best`."""

    settings: TrainingSettings
    engine_spec: EngineSpec
    layout: TensorLayout
    """The layout of the network's weights."""
    initial_vectors: Arrays
    """The shared `weights` and `buffers`."""
    examples: ExamplesRef = TRAINING_EXAMPLES
    _: KW_ONLY
    max_rounds_without_validation: int | None = None
    on_round: Callable[[RoundLog], None] | None = None
    minimize_traffic: bool = False
    """Whether to spend a round trip and owners' storage on sending fewer bytes."""
    warm_start: bool = False
    """Whether owners first fit the tensors that have a closed-form solution."""

    def __post_init__(self) -> None:
        settings, method = self.settings, self.settings.method
        self.rounds: int = settings.rounds or 1
        self.local_trainer = get_method_component(method, LocalTrainer)(settings)
        self.server_optimizer = get_method_component(method, ServerOptimizer)(settings)
        aggregator_class = (
            privacy.NoisyMeanAggregator
            if settings.privacy
            else get_method_component(method, MeanAggregator)
        )
        self.aggregator = aggregator_class(settings, self.layout, self.minimize_traffic)
        self._validation_examples = self.examples.with_split("valid")

    def initialize_state(self, federation: Federation) -> TrainerState:
        state = self._create_state(federation)
        if counts := self.aggregator.initialize_owners(federation, self.engine_spec, self.examples):
            if len(federation.owners) > 1:
                owner_count = min(counts.owners, self._count_participants(federation))
                self.aggregator.validate_owner_count(owner_count)
            state = replace(
                state,
                total_example_count=max(1, counts.training),
                has_validation=counts.validation > 0,
            )
        if self.warm_start:
            state = self._apply_warm_start(federation, state)
        if not state.has_validation:
            return state
        request = self._build_validation_request(federation, state, state.current)
        loss = self._select_aggregator(federation, state).run_validation(federation, request).loss
        return replace(state, best=replace(state.best, validation_loss=loss), initial_loss=loss)

    def run_round(self, federation: Federation, state: TrainerState) -> TrainerState:
        request = self._build_training_request(federation, state)
        participants = self._sample_owners(federation, request)
        control_variate = self.local_trainer.get_control_variate(
            state.control_sum,
            lambda: self._compute_full_gradient(federation, request, participants),
        )
        if control_variate is not None:
            request = replace(request, control_variate=self._cast_to_wire_dtype(control_variate))
        aggregator = self._select_aggregator(federation, state)
        update = aggregator.compute_update(federation, request, participants)
        state, relative_change = self._apply_update(state, update)

        best, validation = state.moving_average or state.current, None
        if state.has_validation:
            best, validation = self._select_best_snapshot(federation, state, best)
        entry = RoundLog(
            round_number=state.current.completed_rounds,
            learning_rate=request.learning_rate,
            relative_change=relative_change,
            validation_loss=validation.loss if validation else None,
            skill=validation.skill if validation else (),
        )
        if self.on_round:
            self.on_round(entry)
        return replace(state, best=best, entry=entry, done=self._should_stop(entry, best))

    def _create_state(self, federation: Federation) -> TrainerState:
        vectors = self.initial_vectors
        initial = Snapshot(weights=vectors["weights"], buffers=vectors["buffers"])
        return TrainerState(current=initial, best=initial, server_moments={})

    def _select_aggregator(self, federation: Federation, state: TrainerState) -> MeanAggregator:
        if len(federation.owners) == 1:
            return self.aggregator.create_single_owner_aggregator()
        return self.aggregator

    def _apply_warm_start(self, federation: Federation, state: TrainerState) -> TrainerState:
        scope = self._select_aggregator(federation, state).warm_start_scope
        if scope == "none":
            return state
        weights = state.current.weights.copy()
        args = {
            "engine_spec": self.engine_spec,
            "examples": self.examples,
            "shared_weight_count": len(weights),
            "total_example_count": state.total_example_count if scope == "all" else 0,
        }
        self.layout.write_arrays(weights, federation.sum(steps.fit_warm_start, args))
        initial = replace(state.current, weights=weights)
        return replace(state, current=initial, best=initial)

    def _apply_update(
        self, state: TrainerState, update: AggregatedUpdate
    ) -> tuple[TrainerState, float]:
        """Return the state after `update`, and the relative change in the weights."""
        weights, buffers = state.current.weights, state.current.buffers
        moments, control_sum, relative_change = state.server_moments, state.control_sum, 0.0
        if update.weights is not None:
            change, moments = self.server_optimizer.compute_step(update.weights, moments)
            weights = weights + change
            relative_change = _compute_l2_norm(change) / (_compute_l2_norm(weights) or 1)
        if update.buffers is not None:
            buffers = buffers + update.buffers
        if update.control is not None:
            control_sum = update.control if control_sum is None else control_sum + update.control
        completed_rounds = state.current.completed_rounds + 1
        current = Snapshot(weights=weights, buffers=buffers, completed_rounds=completed_rounds)
        decay = self.settings.averaging
        average = _update_moving_average(state.moving_average, current, decay) if decay else None
        state = replace(
            state,
            current=current,
            moving_average=average,
            server_moments=moments,
            control_sum=control_sum,
        )
        return state, relative_change

    def _select_best_snapshot(
        self, federation: Federation, state: TrainerState, candidate: Snapshot
    ) -> tuple[Snapshot, ValidationResult]:
        """Validate `candidate`. Return the better of it and `state.best`, and its result."""
        request = self._build_validation_request(federation, state, candidate)
        result = self._select_aggregator(federation, state).run_validation(federation, request)
        assert state.best.validation_loss is not None
        if not result.loss < state.best.validation_loss:
            return state.best, result
        if request.ranks is not None:  # Keep the truncated weights, which are what was evaluated.
            candidate = replace(candidate, weights=request.decode_weights(self.layout))
        return replace(candidate, validation_loss=result.loss), result

    def _should_stop(self, entry: RoundLog, best: Snapshot) -> bool:
        if 0 < entry.relative_change < self.settings.tolerance:
            return True
        if entry.validation_loss is None:
            return entry.round_number == self.max_rounds_without_validation
        return entry.round_number - best.completed_rounds >= (self.settings.patience or math.inf)

    def _build_training_request(self, federation: Federation, state: TrainerState) -> RoundRequest:
        current = state.current
        has_private_weights = len(current.weights) < len(self.layout.initial)
        tracks_best_round = state.has_validation and has_private_weights
        return RoundRequest(
            engine_spec=self.engine_spec,
            method=self.settings.method,
            examples=self.examples,
            round_index=current.completed_rounds,
            learning_rate=compute_learning_rate(self.settings, current.completed_rounds),
            weights=self._cast_to_wire_dtype(current.weights),
            buffers=current.buffers,
            total_example_count=state.total_example_count,
            best_round=state.best.completed_rounds if tracks_best_round else None,
            weight_cache="read" if self._can_cache_weights(state) else "off",
            energy_threshold=self._compute_energy_threshold(federation, current),
        )

    def _build_validation_request(
        self, federation: Federation, state: TrainerState, snapshot: Snapshot
    ) -> RoundRequest:
        """Return the encoded request to evaluate `snapshot` on the validation examples."""
        request = RoundRequest(
            engine_spec=self.engine_spec,
            method=self.settings.method,
            examples=self._validation_examples,
            round_index=0,
            learning_rate=0.0,
            weights=self._cast_to_wire_dtype(snapshot.weights),
            buffers=snapshot.buffers,
            total_example_count=state.total_example_count,
            weight_cache="write" if self._can_cache_weights(state) else "off",
            energy_threshold=self._compute_energy_threshold(federation, snapshot),
        )
        return self.aggregator.encode_request(request)

    def _can_cache_weights(self, state: TrainerState) -> bool:
        """Return whether owners can train from the weights that they last evaluated."""
        # A moving average is not what trains next, and under a quorum an owner may miss a call.
        may_differ = self.settings.averaging or getattr(self.settings, "quorum", None)
        return state.has_validation and self.minimize_traffic and not may_differ

    def _compute_energy_threshold(self, federation: Federation, snapshot: Snapshot) -> float | None:
        if not self.local_trainer.sends_low_rank_factors or len(federation.owners) == 1:
            return None
        return low_rank.compute_energy_threshold(self.settings, snapshot.completed_rounds)

    def _cast_to_wire_dtype(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in `bits` bits. The state keeps full precision, so errors do not add."""
        if self.settings.bits == 32:
            return values
        if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
            raise SkerryError("The weights have grown too large for 16 bits. Lower lr.")
        return values.astype(np.float16)

    def _count_participants(self, federation: Federation) -> int:
        count = len(federation.owners)
        return min(count, max(MIN_OWNERS_PER_ROUND, round(self.settings.participation * count)))

    def _sample_owners(self, federation: Federation, request: RoundRequest) -> Sequence[str]:
        """Return the round's participants, drawn uniformly or favouring a high training loss."""
        owners, count = federation.owners, self._count_participants(federation)
        if count == len(owners):
            return owners
        rng = create_rng(self.settings.seed, "owners", self.examples.split, request.round_index)
        draw_count = min(len(owners), count if self.settings.sampling == "uniform" else 2 * count)
        candidates = [owners[i] for i in rng.choice(len(owners), draw_count, replace=False)]
        if draw_count > count:
            request = replace(request, weight_cache="off", best_round=None)
            args = {"request": self.aggregator.encode_request(request)}
            replies = federation.gather(steps.evaluate_loss, args, candidates)
            losses = {
                owner: reply["loss"] / max(reply["rows"], 1) for owner, reply in replies.items()
            }
            candidates.sort(key=lambda owner: -losses.get(owner, 0))
        return sorted(candidates[:count])

    def _compute_full_gradient(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> np.ndarray:
        args = {"request": self.aggregator.encode_request(request)}
        total = federation.sum(steps.compute_full_gradients, args, participants)
        return total["gradient"] / (float(total["share"]) or 1)


def _update_moving_average(average: Snapshot | None, current: Snapshot, decay: float) -> Snapshot:
    """Return an exponential moving average, which is a plain mean over the first rounds."""
    rate = max(1 - decay, 1 / current.completed_rounds)
    if average is None or rate >= 1:
        return current
    return replace(
        current,
        weights=(1 - rate) * average.weights + rate * current.weights,
        buffers=(1 - rate) * average.buffers + rate * current.buffers,
    )


def _compute_l2_norm(vector: np.ndarray) -> float:
    # Not np.linalg.norm, whose threads would then compete with PyTorch's.
    return math.sqrt(np.einsum("i,i", vector, vector))
