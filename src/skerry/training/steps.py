"""The steps that owners run while a network trains."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from torch import Tensor

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.federation import OwnerContext, batched_step, create_rng, step
from skerry.federation.aggregation import validate_finite_replies
from skerry.federation.fixed_point import round_to_fixed_point
from skerry.federation.steps import BatchedReplies
from skerry.storage.serialization import Arrays
from skerry.training import get_method_component, low_rank
from skerry.training.batched_optimizer import BatchedParameters
from skerry.training.engine import TrainingEngine
from skerry.training.local_updates import LocalTrainer
from skerry.training.owner_batches import OwnerGroup, iter_owner_groups
from skerry.training.owner_memory import (
    append_private_values,
    build_memory_key,
    clear_training_state,
    copy_or_spill_vector,
    prepare_evaluation_vectors,
)
from skerry.training.requests import EngineSpec, RoundRequest

UPDATES_DISCLOSURE = "updates to the network's weights"
MAX_EVALUATION_CACHE_BYTES = 8 << 20
MAX_LOSS = 1e12
"""Replaces a non-finite loss: such weights are never the best, and must not end the job."""


@step(id="training.initialize_training", discloses="counts of examples")
def initialize_training(
    owner: OwnerContext, engine_spec: EngineSpec, examples: ExamplesRef
) -> dict[str, int]:
    """Count the examples, and clear the state of other fits, which may have seen the test rows.

    A refit keeps the private weights of the fit that it continues, and has no validation.
    """
    is_refit = examples.split != "train"
    clear_training_state(owner, engine_spec.get_engine(owner), "control" if is_refit else "all")
    training = get_examples(owner, examples)
    example_count = len(training) * training.weight
    validation_count = 0 if is_refit else len(get_examples(owner, examples.with_split("valid")))
    return {"rows": example_count, "owners": int(example_count > 0), "valid": validation_count}


@step(
    id="training.fit_warm_start",
    discloses="a linear map fitted on its rows, if the job shares that",
)
def fit_warm_start(
    owner: OwnerContext,
    engine_spec: EngineSpec,
    examples: ExamplesRef,
    shared_weight_count: int,
    total_example_count: int,
) -> Arrays:
    """Fit the tensors that have a closed-form solution, and store the private ones.

    Return the shared ones times the owner's share of `total_example_count`, unless that is 0.
    """
    engine, training = engine_spec.get_engine(owner), get_examples(owner, examples)
    layout, solved = engine.learner.weights, engine.learner.fit_closed_form(training)
    initial = layout.initial[:shared_weight_count]
    weights = append_private_values(owner, engine, "weights", initial).copy()
    layout.write_arrays(weights, solved)
    if shared_weight_count < len(weights):
        private = weights[shared_weight_count:]
        owner.memory[build_memory_key(engine, "weights")] = copy_or_spill_vector(private)
    shared = layout.unflatten_vector(weights[:shared_weight_count]) if total_example_count else {}
    return {
        name: round_to_fixed_point(shared[name] * (len(training) / total_example_count))
        for name in solved
        if name in shared
    }


def iter_group_updates(
    owners: Sequence[OwnerContext], request: RoundRequest
) -> Iterator[tuple[OwnerGroup, Arrays]]:
    """Yield each group of `owners` with its updates from one round of local training."""
    settings = request.engine_spec.get_engine(owners[0]).learner.settings
    local_trainer = get_method_component(request.method, LocalTrainer)(settings)
    for group in iter_owner_groups(owners, request):
        with np.errstate(all="ignore"):  # Reply validation names an owner that diverged.
            trained = local_trainer.train_group(group, request.control_variate)
            updates = group.compute_updates(trained)
        yield group, updates


@batched_step(id="training.compute_weighted_updates", discloses=UPDATES_DISCLOSURE, partial=True)
def compute_weighted_updates(
    owners: Sequence[OwnerContext], request: RoundRequest
) -> BatchedReplies:
    for group, updates in iter_group_updates(owners, request):
        yield group.owners, _weight_replies(group, updates)


@batched_step(id="training.compute_individual_updates", discloses=UPDATES_DISCLOSURE, partial=True)
def compute_individual_updates(
    owners: Sequence[OwnerContext], request: RoundRequest
) -> BatchedReplies:
    """Yield unweighted updates. `usable` is false for an owner that diverged or has no examples."""
    for group, updates in iter_group_updates(owners, request):
        with np.errstate(over="ignore"):
            updates["weights"] = updates["weights"].astype(request.weights.dtype, copy=False)
        is_finite = np.all([np.isfinite(values).all(1) for values in updates.values()], 0)
        for values in updates.values():
            values[~is_finite] = 0
        if group.engine.learner.has_spatial_weights:
            updates["covered"] = group.compute_coverage_masks()
        yield group.owners, {**updates, "usable": is_finite & (group.shares > 0)}


@batched_step(
    id="training.compute_update_ranks",
    discloses="its share of all rows, and the ranks of its updates to the network's weights",
)
def compute_update_ranks(owners: Sequence[OwnerContext], request: RoundRequest) -> BatchedReplies:
    """Train, store the updates and yield their ranks, so that all factors can have one shape."""
    assert request.energy_threshold is not None
    engine = request.engine_spec.get_engine(owners[0])
    layout, key = engine.learner.weights, build_memory_key(engine, "pending weights")
    owners_by_name = {owner.name: owner for owner in owners}
    for named_owners, reply in compute_individual_updates.run(owners, request=request):
        group = [owners_by_name[owner.name] for owner in named_owners]
        updates = reply.pop("weights").astype(layout.initial.dtype)
        for owner, update in zip(group, updates, strict=True):
            owner.memory[key] = copy_or_spill_vector(update)
        owner_examples = [get_examples(owner, request.examples) for owner in group]
        example_counts = np.array([len(examples) * examples.weight for examples in owner_examples])
        reply["share"] = example_counts / request.total_example_count
        ranks = [low_rank.select_ranks(layout, row, request.energy_threshold) for row in updates]
        yield group, {**reply, "ranks": np.stack(ranks)}


@step(id="training.send_update_factors", discloses=UPDATES_DISCLOSURE)
def send_update_factors(owner: OwnerContext, engine_spec: EngineSpec, ranks: np.ndarray) -> Arrays:
    """Return the factors, at `ranks`, of the update that `compute_update_ranks` stored."""
    engine = engine_spec.get_engine(owner)
    update = np.asarray(owner.memory.pop(build_memory_key(engine, "pending weights")))
    factors = low_rank.factorize_weights(engine.learner.weights, update, ranks)
    is_half_precision = engine.learner.settings.bits == 16
    return {"factors": factors.astype(np.float16) if is_half_precision else factors}


@batched_step(
    id="training.compute_update_magnitudes",
    discloses="the largest size of the updates to the network's weights",
)
def compute_update_magnitudes(
    owners: Sequence[OwnerContext], request: RoundRequest
) -> BatchedReplies:
    """Train, store the weighted updates and yield their maxima, whose sum bounds the total."""
    for group, updates in iter_group_updates(owners, request):
        shares, reply = group.shares[:, None], {"share": group.shares}
        reply["buffers"] = shares * updates.pop("buffers")
        for name, values in updates.items():
            values *= shares
            group.store_owner_vectors(f"pending {name}", values)
            reply[name] = np.abs(values).max(1, initial=0).astype(np.float64)
        yield group.owners, reply


@step(id="training.send_quantized_update", discloses=UPDATES_DISCLOSURE)
def send_quantized_update(
    owner: OwnerContext,
    engine_spec: EngineSpec,
    round_index: int,
    scales: dict[str, float],
    dtype: Literal["int16", "int32"],
) -> Arrays:
    """Return the stored updates divided by `scales`, with unbiased stochastic rounding."""
    engine = engine_spec.get_engine(owner)
    rng = create_rng(engine.learner.settings.seed, "rounding", round_index, owner.name)
    reply = {}
    for name, scale in scales.items():
        values = np.asarray(owner.memory.pop(build_memory_key(engine, f"pending {name}")))
        if dtype == "int32":
            values = values.astype(np.float64)
        reply[name] = np.floor(values / scale + rng.random(len(values))).astype(dtype)
    return reply


@batched_step(
    id="training.compute_full_gradients", discloses="gradients of the network's loss", partial=True
)
def compute_full_gradients(owners: Sequence[OwnerContext], request: RoundRequest) -> BatchedReplies:
    """Yield each owner's mean gradient over all its examples, weighted by its share."""

    def accumulate_gradient(parameters: BatchedParameters) -> None:
        parameters.add_gradient("last")
        parameters["total"].add_(parameters["last"])

    settings = request.engine_spec.get_engine(owners[0]).learner.settings
    one_epoch = settings.replace(local_epochs=1, local_steps=None, shuffle=False)
    for group in iter_owner_groups(owners, request, one_epoch):
        zeros = np.zeros(group.weights.shape[-1], group.weights.dtype)
        sums = group.run_local_steps(
            accumulate_gradient, ["total", "last"], total=zeros, last=zeros
        )
        gradients = sums["total"]
        for gradient, last, sampler in zip(gradients, sums["last"], group.samplers, strict=True):
            if sampler.steps:  # The last batch may be partial.
                gradient[:] = (
                    sampler.batch * (gradient - last) + sampler.batch_sizes[-1] * last
                ) / sampler.batch_sizes.sum()
        shared_gradients = gradients[:, : group.shared_weight_count]
        yield group.owners, _weight_replies(group, {"gradient": shared_gradients})


@step(id="training.evaluate_loss", discloses="the network's loss", partial=True)
def evaluate_loss(owner: OwnerContext, request: RoundRequest) -> dict[str, float]:
    """Return the total loss on `request.examples`, and their count."""
    engine = request.engine_spec.get_engine(owner)
    example_count = len(get_examples(owner, request.examples))
    vectors = prepare_evaluation_vectors(owner, engine, request)
    mean_loss = compute_mean_loss(owner, engine, request.examples, vectors)
    return {"loss": example_count * min(MAX_LOSS, mean_loss), "rows": float(example_count)}


def compute_mean_loss(
    owner: OwnerContext, engine: TrainingEngine, examples_ref: ExamplesRef, vectors: Arrays
) -> float:
    """Return the loss of the full `weights` and `buffers` on an evenly spaced sample."""
    learner, examples = engine.learner, get_examples(owner, examples_ref)
    if not (count := len(examples)):
        return 0.0

    def sample_batches() -> list[tuple[Tensor, Tensor]]:
        indices = np.linspace(0, count - 1, min(count, engine.scored_rows(count))).astype(int)
        batch_count = -(-len(indices) // learner.evaluation_batch_size)
        return [
            (
                learner.to_tensor(learner.get_inputs(examples, batch)),
                learner.to_tensor(learner.loss.get_targets(examples, batch)),
            )
            for batch in np.array_split(indices, batch_count)
        ]

    # The key names only the split, so other views of that split are not cached.
    is_cacheable = examples_ref.target is None and examples_ref.residual_base is None
    cache, key = owner.cache if is_cacheable else {}, build_memory_key(engine, examples_ref.split)
    batches = cache.get(key) or sample_batches()
    if sum(x.nbytes + y.nbytes for x, y in batches) <= MAX_EVALUATION_CACHE_BYTES:
        cache[key] = batches
    return learner.compute_mean_loss(vectors["weights"], vectors["buffers"], batches)


def _weight_replies(group: OwnerGroup, values: Arrays) -> Arrays:
    """Return replies for a sum: each owner's `values` times its share of all examples."""
    shares = {name: group.shares.astype(rows.dtype) for name, rows in values.items()}
    if group.request.engine_spec.uses_fixed_point:
        replies = {
            name: round_to_fixed_point(np.multiply(rows, shares[name][:, None], out=rows))
            for name, rows in values.items()
        }
        return {**replies, "share": round_to_fixed_point(group.shares.copy())}
    totals = {name: np.einsum("o,op->p", shares[name], rows)[None] for name, rows in values.items()}
    if not all(np.isfinite(total).all() for total in totals.values()):
        owner_names = [owner.name for owner in group.owners]
        validate_finite_replies(compute_weighted_updates, owner_names, values)
    return {**totals, "share": group.shares.sum(keepdims=True)}
