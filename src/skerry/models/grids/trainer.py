"""Training over regions: a location's parameters are averaged over the owners that cover it."""

from collections.abc import Sequence
from copy import replace

import numpy as np
from numpy.typing import ArrayLike

from skerry.datasets.example_refs import ExamplesRef, get_examples, get_preprocessor
from skerry.datasets.grid import scoring
from skerry.federation import Federation, OwnerContext, step
from skerry.models.grids.rollout import load_step_function
from skerry.storage.records import get_field_values
from skerry.training import steps
from skerry.training.aggregators import AggregatedUpdate, MeanAggregator, ValidationResult
from skerry.training.local_updates import Scaffold
from skerry.training.owner_memory import prepare_evaluation_vectors
from skerry.training.requests import EngineSpec, RoundRequest
from skerry.training.trainer import FederatedTrainer
from skerry.training.trainer_state import TrainerState


class GridTrainerState(TrainerState, id="grid_networks.trainer_state"):
    coverage: np.ndarray
    """The result of `_compute_coverage` for all owners."""


class GridTrainer(FederatedTrainer):
    """Its log also has each target's ACC on a few validation origins, as `skill`."""

    def _create_state(self, federation: Federation) -> GridTrainerState:
        coverage = _compute_coverage(federation, self.engine_spec, self.examples, federation.owners)
        fields = get_field_values(super()._create_state(federation))
        return GridTrainerState(**fields, coverage=coverage)

    def _select_aggregator(self, federation: Federation, state: TrainerState) -> MeanAggregator:
        assert isinstance(state, GridTrainerState)
        return _RegionalAggregator(
            super()._select_aggregator(federation, state),
            state.coverage,
            is_control_global=isinstance(self.local_trainer, Scaffold),
        )


class _RegionalAggregator(MeanAggregator):
    """Wraps the method's aggregator. Owners send zeros for weights outside their region."""

    def __init__(
        self, inner: MeanAggregator, coverage: np.ndarray, *, is_control_global: bool
    ) -> None:
        """`is_control_global`: the control variate sums over all owners, not only the round's."""
        super().__init__(inner.settings, inner.layout)
        self._inner, self._coverage, self._is_control_global = inner, coverage, is_control_global
        self.warm_start_scope = "private"

    def compute_update(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> AggregatedUpdate:
        if self._inner.requires_individual_replies:  # Each reply includes its coverage mask.
            return self._inner.compute_update(federation, request, participants)
        coverage = self._coverage
        if len(participants) < len(federation.owners):
            coverage = _compute_coverage(
                federation, request.engine_spec, request.examples, participants
            )
        if (control := request.control_variate) is not None:
            scaled = control / (self._coverage if self._is_control_global else coverage)
            request = replace(request, control_variate=scaled.astype(control.dtype))
        update = self._inner.compute_update(federation, request, participants)
        assert update.weights is not None
        return replace(update, weights=update.weights / coverage)

    def run_validation(self, federation: Federation, request: RoundRequest) -> ValidationResult:
        total = federation.sum(compute_validation_metrics, {"request": request})
        skill: tuple[float, ...] = ()
        if total["sums"].size:
            skill = tuple(scoring.compute_grid_scores(total["sums"])["acc"][:, -1].tolist())
        if self._inner.requires_individual_replies:
            return ValidationResult(self._inner.run_validation(federation, request).loss, skill)
        return ValidationResult(float(total["loss"] / max(total["area"], 1)), skill)


def _compute_coverage(
    federation: Federation, engine_spec: EngineSpec, examples: ExamplesRef, owners: Sequence[str]
) -> np.ndarray:
    """Return, by weight, the fraction of the examples of `owners` that affect it, or 1 if none."""
    args = {"engine_spec": engine_spec, "examples": examples}
    total = federation.sum(count_covering_examples, args, owners)
    fraction = total["covering"] / max(total["rows"], 1)
    return np.where(fraction > 0, fraction, 1).astype(np.float32)


@step(
    id="grid_networks.count_covering_examples",
    discloses="counts of examples, for each of the network's weights",
    partial=True,
)
def count_covering_examples(
    owner: OwnerContext, engine_spec: EngineSpec, examples: ExamplesRef
) -> dict[str, ArrayLike]:
    training = get_examples(owner, examples)
    example_count = len(training) * training.weight
    coverage_mask = engine_spec.get_engine(owner).learner.compute_coverage_mask(training)
    return {"covering": example_count * coverage_mask, "rows": example_count}


@step(
    id="grid_networks.compute_validation_metrics",
    discloses="the network's loss and skill",
    partial=True,
)
def compute_validation_metrics(owner: OwnerContext, request: RoundRequest) -> dict[str, ArrayLike]:
    """Return the area-weighted validation loss, and the score sums of a few full rollouts."""
    engine = request.engine_spec.get_engine(owner)
    validation = get_examples(owner, request.examples)
    vectors = prepare_evaluation_vectors(owner, engine, request)
    area = float(validation.weight * bool(len(validation)))
    loss = min(steps.MAX_LOSS, steps.compute_mean_loss(owner, engine, request.examples, vectors))
    monitored = owner.get_or_compute(
        "monitoring examples", lambda: owner.data.build_monitoring_examples(get_preprocessor(owner))
    )
    with load_step_function(engine.learner, vectors) as step_function, np.errstate(all="ignore"):
        sums = monitored.run_rollouts(step_function, vectors)[..., scoring.SHARED_AREA_INDEX, :]
    # Non-finite sums from diverged weights must not end the job.
    return {"loss": area * loss, "area": area, "sums": np.nan_to_num(sums).clip(-1e24, 1e24)}
