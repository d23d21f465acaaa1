"""The steps that owners run during boosting. Every reply holds integers, which sum exactly.

A request holds everything that is new since the last finished round, so an owner can answer it
after a restart, or more than once.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.federation import OwnerContext, batched_step, step
from skerry.federation.steps import BatchedReplies
from skerry.models.example_cache import evict_derived_value
from skerry.models.trees import kernels
from skerry.models.trees.exact_sums import EXPONENT_COUNT, encode_exact_sum
from skerry.models.trees.records import BoostingSetup, Forest, TreePlan, TreeSplits
from skerry.models.trees.row_blocks import (
    SETUP_KEY,
    RowBlock,
    clear_boosting_state,
    compute_block_size,
    get_boosting_state,
)
from skerry.storage.serialization import Arrays

type _ReplyLayout = Mapping[str, tuple[tuple[int, ...], DTypeLike]]

_MAX_THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_MIN_ROWS_PER_THREAD = 20_000
_LOSS_LAYOUT: _ReplyLayout = dict.fromkeys(["train", "valid"], ((EXPONENT_COUNT,), np.int64))


@step(id="trees.compute_target_statistics", discloses="counts and sums of the targets")
def compute_target_statistics(
    owner: OwnerContext, examples: ExamplesRef, output_count: int, class_count: int
) -> dict[str, ArrayLike]:
    """Return counts by class, or counts and exact sums by output. It is a fit's first step."""
    clear_boosting_state(owner)
    if examples.residual_base is not None:
        evict_derived_value(owner)  # The base model's normal equations would add to peak memory.
    training = get_examples(owner, examples)
    validation = get_examples(owner, examples.with_split("valid"))
    counts = np.zeros(class_count or output_count, np.int64)
    sums = np.zeros((output_count, EXPONENT_COUNT), np.int64)
    batch_size = compute_block_size(len(counts))
    for y in map(training.get_targets, training.iterate_batches(batch_size)):
        if class_count:
            counts += (y == np.arange(class_count)).sum(0)
        else:
            counts += (~np.isnan(y)).sum(0)
            sums += [encode_exact_sum(column[~np.isnan(column)]) for column in y.T]
    validation_targets = map(validation.get_targets, validation.iterate_batches(batch_size))
    return {
        "row_count": len(training),
        "counts": counts,
        "sums": sums,
        "validation_cell_count": sum(int((~np.isnan(y)).sum()) for y in validation_targets),
    }


@step(id="trees.reset_boosting_state", discloses="that it is ready")
def reset_boosting_state(owner: OwnerContext, setup: BoostingSetup | None) -> dict[str, int]:
    """Free the previous fit's state, and store `setup` for a new fit if it is given."""
    clear_boosting_state(owner)
    if setup:
        owner.memory[SETUP_KEY] = setup
    return {"ready": 1}


@batched_step(id="trees.compute_losses", discloses="sums of losses")
def compute_losses(
    owners: Sequence[OwnerContext], tree_count: int, last_tree: Forest | None
) -> BatchedReplies:
    """Sum the losses after `tree_count` trees, the last of which is `last_tree`."""
    return _sum_over_blocks(
        owners, tree_count, last_tree, {}, lambda block, reply: None, include_losses=True
    )


@batched_step(id="trees.compute_derivative_sums", discloses="sums of the loss and its derivatives")
def compute_derivative_sums(
    owners: Sequence[OwnerContext], tree_count: int, last_tree: Forest | None, error_scale: float
) -> BatchedReplies:
    """As `compute_losses`, with the sums that bound an objective's fixed-point values."""

    def process_block(block: RowBlock, reply: Arrays) -> None:
        block.set_error_scale(error_scale)
        reply["derivatives"] += block.sum_derivatives()

    layout = {"derivatives": ((2, EXPONENT_COUNT), np.int64)}
    return _sum_over_blocks(owners, tree_count, last_tree, layout, process_block, True)


@batched_step(id="trees.compute_histograms", discloses="histograms of gradients")
def compute_histograms(
    owners: Sequence[OwnerContext],
    plan: TreePlan,
    splits: TreeSplits,
    nodes: np.ndarray,
    include_losses: bool,
) -> BatchedReplies:
    """Sum the rows' sketches by bin, for each of the growing tree's `nodes`."""
    lanes = tuple(range(plan.lane_count))

    def process_block(block: RowBlock, reply: Arrays) -> None:
        block.partition_rows(plan, splits)
        kernels.accumulate_histograms(
            block.codes,
            block.sketches,
            block.row_order,
            block.node_spans,
            nodes,
            plan.columns,
            plan.bin_offsets,
            lanes,
            reply["sums"],
        )

    layout = {"sums": ((len(nodes), plan.bin_offsets[-1], len(lanes)), np.int32)}
    return _sum_over_blocks(
        owners, plan.tree_index, plan.previous_tree, layout, process_block, include_losses
    )


@batched_step(id="trees.compute_leaf_sums", discloses="sums of gradients in each leaf")
def compute_leaf_sums(
    owners: Sequence[OwnerContext], plan: TreePlan, splits: TreeSplits, nodes: np.ndarray
) -> BatchedReplies:
    def process_block(block: RowBlock, reply: Arrays) -> None:
        block.partition_rows(plan, splits)
        kernels.accumulate_leaf_sums(
            block.get_gradients(),
            block.hessians,
            block.row_order,
            block.node_spans,
            nodes,
            block.hessian_factor,
            plan.leaf_scales,
            reply["sums"],
        )

    layout = {"sums": ((len(nodes), 2, plan.projection.shape[1]), np.int64)}
    return _sum_over_blocks(
        owners, plan.tree_index, plan.previous_tree, layout, process_block, include_losses=False
    )


def _sum_over_blocks(
    owners: Sequence[OwnerContext],
    tree_count: int,
    last_tree: Forest | None,
    layout: _ReplyLayout,
    process_block: Callable[[RowBlock, Arrays], None],
    include_losses: bool,
) -> BatchedReplies:
    """Yield the total reply of all `owners`, with their row blocks distributed over threads."""
    tasks = []
    for state in map(get_boosting_state, owners):
        state.record_tree(tree_count, last_tree)
        tasks += [(state, block, "train") for block in state.training_blocks]
        tasks += [(state, block, "valid") for block in state.validation_blocks if include_losses]
    if include_losses:
        layout = {**layout, **_LOSS_LAYOUT}
    pending_tasks = iter(tasks)

    def sum_pending_blocks() -> Arrays:
        reply = {name: np.zeros(shape, dtype) for name, (shape, dtype) in layout.items()}
        for state, block, split in pending_tasks:
            state.apply_pending_trees(block, tree_count)
            if include_losses and (split == "valid" or block.needs_training_loss):
                reply[split] += block.sum_losses()
            if split == "train":
                process_block(block, reply)
        return reply

    row_count = sum(len(block.codes) for _, block, _ in tasks)
    thread_count = min(_MAX_THREAD_COUNT, len(tasks), row_count // _MIN_ROWS_PER_THREAD)
    futures = [
        _get_thread_pool(os.getpid()).submit(sum_pending_blocks) for _ in range(thread_count - 1)
    ]
    total = sum_pending_blocks()
    for future in futures:
        if not future.cancel():
            for name, values in future.result().items():
                total[name] += values
    yield owners, {name: values[None] for name, values in total.items()}


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`. Threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREAD_COUNT, "skerry-trees")
