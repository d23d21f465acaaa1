"""Rules that combine the owners' updates into one."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import ExamplesRef
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation, create_rng
from skerry.storage.serialization import Arrays
from skerry.training import low_rank, steps
from skerry.training.parameter_layout import TensorLayout
from skerry.training.requests import EngineSpec, RoundRequest

_MAX_INT16 = 2**15 - 1


@dataclass(frozen=True)
class AggregatedUpdate:
    """The change in each shared vector. None leaves that vector as it is."""

    weights: np.ndarray | None = None
    buffers: np.ndarray | None = None
    control: np.ndarray | None = None


class ExampleCounts(NamedTuple):
    training: int
    """Weighted by `Examples.weight`."""
    validation: int
    owners: int
    """The owners that have training examples."""


class ValidationResult(NamedTuple):
    loss: float
    skill: tuple[float, ...] = ()
    """On grids, each target's ACC."""


class MeanAggregator:
    """The mean over the participating owners, weighted by their example counts."""

    requires_individual_replies: ClassVar[bool] = False
    warm_start_scope: Literal["all", "private", "none"] = "all"
    """Which weights may start from a closed-form fit. The shared ones get an unprotected mean."""

    def __init__(
        self, settings: TrainingSettings, layout: TensorLayout, minimize_traffic: bool = False
    ) -> None:
        self.settings, self.layout = settings, layout
        self.quantizes_updates = minimize_traffic and not getattr(settings, "quorum", None)
        """In a secure sum a float takes eight bytes, and an integer only its own size."""

    def create_single_owner_aggregator(self) -> MeanAggregator:
        """Return the aggregator for a federation of one owner, which has nothing to combine."""
        return MeanAggregator(self.settings, self.layout)

    def initialize_owners(
        self, federation: Federation, engine_spec: EngineSpec, examples: ExamplesRef
    ) -> ExampleCounts | None:
        """Reset the owners' training state, and return their counts unless those are secret."""
        args = {"engine_spec": engine_spec, "examples": examples}
        total = federation.sum(steps.initialize_training, args)
        return ExampleCounts(int(total["rows"]), int(total["valid"]), int(total["owners"]))

    def validate_owner_count(self, owner_count: int) -> None:
        """Raise SkerryError if this rule cannot combine `owner_count` updates in a round."""
        if self.settings.bits == 16 and owner_count > _MAX_INT16 // 4:
            raise SkerryError(f"16 bits cannot hold a sum over {owner_count} owners. Use bits=32.")

    def encode_request(self, request: RoundRequest) -> RoundRequest:
        """Return `request` as it is sent: without weights that owners cached, or with factors."""
        weights = request.weights
        if request.weight_cache == "read":
            return replace(request, weights=weights[:0])
        if request.energy_threshold is None:
            return request
        difference = weights - self.layout.initial[: len(weights)]
        ranks = low_rank.select_ranks(self.layout, difference, request.energy_threshold)
        factors = low_rank.factorize_weights(self.layout, difference, ranks).astype(weights.dtype)
        return replace(request, weights=factors, ranks=ranks)

    def compute_update(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> AggregatedUpdate:
        """Run a round of local training at `participants`, and combine their updates."""
        request = self.encode_request(request)
        if request.energy_threshold is not None:
            replies = self._gather_low_rank_updates(federation, request, participants)
            total = _compute_weighted_sum(replies)
        elif request.weights.dtype == np.float16 or self.quantizes_updates:
            total = _sum_quantized_updates(federation, request, participants)
        else:
            args = {"request": request}
            total = federation.sum(steps.compute_weighted_updates, args, participants)
        weights, buffers, share = total["weights"], total["buffers"], float(total["share"])
        if share and abs(share - 1) > 1e-12:
            weights, buffers = weights / share, buffers / share
        return AggregatedUpdate(weights, buffers, total.get("control"))

    def run_validation(self, federation: Federation, request: RoundRequest) -> ValidationResult:
        """Evaluate the weights of the encoded `request` on its examples."""
        total = federation.sum(steps.evaluate_loss, {"request": request})
        return ValidationResult(float(total["loss"] / max(total["rows"], 1)))

    def _gather_updates(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> list[Arrays]:
        """Return the usable updates of `participants`, unweighted."""
        request = self.encode_request(request)
        if request.energy_threshold is None:
            args = {"request": request}
            replies = federation.gather(steps.compute_individual_updates, args, participants)
        else:
            replies = self._gather_low_rank_updates(federation, request, participants)
        return _filter_usable_replies(replies)

    def _gather_low_rank_updates(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> dict[str, Arrays]:
        replies = federation.gather(steps.compute_update_ranks, {"request": request}, participants)
        ranks = np.max([reply["ranks"] for reply in replies.values()], 0).clip(0)
        args = {"engine_spec": request.engine_spec, "ranks": ranks}
        for owner, reply in federation.gather(
            steps.send_update_factors, args, participants
        ).items():
            replies[owner]["weights"] = low_rank.reconstruct_weights(
                self.layout, reply["factors"], ranks
            )
        return replies


class TrimmedMeanAggregator(MeanAggregator):
    """Owners have equal weight, since a bad owner could misreport its example count."""

    requires_individual_replies = True
    warm_start_scope = "private"
    name = "trimmed-mean"
    owner_margin = 1
    """The rule needs this many owners more than twice the number of bad owners."""

    def validate_owner_count(self, owner_count: int) -> None:
        bad_count = self.settings.bad_owners or 1
        if owner_count < (required_count := 2 * bad_count + self.owner_margin):
            raise SkerryError(
                f"To withstand {bad_count} bad owner{'s' * (bad_count > 1)}, {self.name} needs at "
                f"least {required_count} owners with rows in each round, but this job has "
                f"{owner_count}. Add owners, raise participation, lower bad_owners or use fedavg."
            )

    def compute_update(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> AggregatedUpdate:
        replies = self._gather_updates(federation, request, participants)
        if not replies:
            return AggregatedUpdate()
        if "covered" in replies[0]:
            replies = _impute_uncovered_weights(replies)
        bad_count = self.settings.bad_owners or max(1, len(replies) // 5)
        bad_count = min(bad_count, max(0, len(replies) - self.owner_margin) // 2)
        weights, buffers = _stack_replies(replies, "weights", "buffers")
        return self.aggregate_updates(weights, buffers, bad_count)

    def aggregate_updates(
        self, weights: np.ndarray, buffers: np.ndarray, bad_count: int
    ) -> AggregatedUpdate:
        """Combine updates that have a row for each owner, of which `bad_count` may be bad."""
        retained = slice(bad_count, len(weights) - bad_count)
        return AggregatedUpdate(
            np.sort(weights, 0)[retained].mean(0), np.sort(buffers, 0)[retained].mean(0)
        )

    def run_validation(self, federation: Federation, request: RoundRequest) -> ValidationResult:
        """Return the median owner's loss, so that bad owners cannot choose the best round."""
        replies = federation.gather(steps.evaluate_loss, {"request": request}).values()
        losses = [float(reply["loss"] / reply["rows"]) for reply in replies if reply["rows"]]
        return ValidationResult(float(np.median(losses or [0])))


class MedianAggregator(TrimmedMeanAggregator):
    name = "median"

    def aggregate_updates(
        self, weights: np.ndarray, buffers: np.ndarray, bad_count: int
    ) -> AggregatedUpdate:
        return AggregatedUpdate(np.median(weights, 0), np.median(buffers, 0))


class KrumAggregator(TrimmedMeanAggregator):
    name, owner_margin = "krum", 3

    def aggregate_updates(
        self, weights: np.ndarray, buffers: np.ndarray, bad_count: int
    ) -> AggregatedUpdate:
        updates = weights.astype(np.float64)
        gram = updates @ updates.T
        distances = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
        nearest = np.sort(distances, 1)[:, 1 : len(updates) - bad_count - 1]
        selected_index = nearest.sum(1).argmin()
        return AggregatedUpdate(weights[selected_index], buffers[selected_index])


class RoundRobinAggregator(MeanAggregator):
    """Owners train sequentially, in a new order each round, each from the last one's result."""

    requires_individual_replies = True

    def compute_update(
        self, federation: Federation, request: RoundRequest, participants: Sequence[str]
    ) -> AggregatedUpdate:
        weight_update: np.ndarray = np.zeros((), np.float32)
        buffer_update: np.ndarray = np.zeros(())
        rng = create_rng(self.settings.seed, "turns", request.round_index)
        for index in rng.permutation(len(participants)):
            owner_request = replace(
                request,
                weights=(request.weights + weight_update).astype(request.weights.dtype),
                buffers=request.buffers + buffer_update,
                weight_cache="off",
            )
            for reply in self._gather_updates(federation, owner_request, [participants[index]]):
                weight_update = weight_update + reply["weights"]
                buffer_update = buffer_update + reply["buffers"]
        return AggregatedUpdate(weight_update, buffer_update)


def _sum_quantized_updates(
    federation: Federation, request: RoundRequest, participants: Sequence[str]
) -> Arrays:
    """Sum the weighted updates as integers, after a first call that sets their scale."""
    bits = 16 if request.weights.dtype == np.float16 else 32
    total = federation.sum(steps.compute_update_magnitudes, {"request": request}, participants)
    # Rounding adds less than 1 for each owner.
    max_integer = 2 ** (bits - 1) - 2 - len(participants)
    scales: dict[str, float] = {
        name: float(total[name]) / max_integer or 1.0
        for name in ("weights", "control")
        if name in total
    }
    args = {
        "engine_spec": request.engine_spec,
        "round_index": request.round_index,
        "scales": scales,
        "dtype": f"int{bits}",
    }
    for name, integers in federation.sum(steps.send_quantized_update, args, participants).items():
        total[name] = integers.astype(np.float32) * scales[name]
    return total


def _stack_replies(replies: Sequence[Arrays], *names: str) -> list[np.ndarray]:
    return [np.stack([reply[name] for reply in replies]) for name in names]


def _impute_uncovered_weights(replies: list[Arrays]) -> list[Arrays]:
    """Replace updates outside an owner's region by the median of the owners that cover them."""
    updates, covered = _stack_replies(replies, "weights", "covered")
    median = np.ma.median(np.ma.masked_array(updates, covered == 0), 0).filled(0)
    return [
        {**reply, "weights": np.where(reply["covered"], reply["weights"], median)}
        for reply in replies
    ]


def _compute_weighted_sum(replies: dict[str, Arrays]) -> Arrays:
    """Return the sum of `replies` weighted by their shares. Raise SkerryError if one diverged."""
    diverged = [owner for owner, reply in replies.items() if reply["share"] and not reply["usable"]]
    if diverged:
        raise SkerryError(f"Training diverged at {format_list(diverged)}. Lower lr.")
    shares = [float(reply["share"]) for reply in replies.values()]
    total = {"share": np.asarray(np.sum(shares))}
    for name in ("weights", "buffers"):
        weighted = zip(shares, replies.values(), strict=True)
        total[name] = np.asarray(sum(share * reply[name] for share, reply in weighted))
    return total


def _filter_usable_replies(replies: dict[str, Arrays]) -> list[Arrays]:
    """Return the usable replies, with weights in at least float32."""
    usable = [reply for reply in replies.values() if reply["usable"]]
    dtype = np.result_type(np.float32, *(reply["weights"].dtype for reply in usable[:1]))
    return [{**reply, "weights": reply["weights"].astype(dtype, copy=False)} for reply in usable]
