"""Growing one tree from summed histograms, level by level.

Splits are found on a sketch of each row: its weight and a few projections of its gradients, as
int32 lanes. Each leaf then gets a value for every output, from sums of higher precision.
"""

from collections.abc import Callable, Mapping

import numpy as np

from skerry.federation import Step, create_rng
from skerry.models.trees import kernels, steps
from skerry.models.trees.forest import count_mask_bytes
from skerry.models.trees.records import BoostingSetup, Forest, TreePlan, TreeSplits
from skerry.storage.serialization import Arrays

type StepRunner = Callable[[Step, Mapping[str, object]], Arrays]

_HISTOGRAM_SCALE, _LEAF_SCALE = 2.0**30, 2.0**52
"""Upper bounds on the sum of all rows' absolute fixed-point values, in histograms and leaves."""
_MAX_NEWTON_STEP = 3.0
"""Under a nonlinear link, a leaf with a tiny predicted mean would overshoot."""


def sample_tree_plan(
    setup: BoostingSetup,
    tree_index: int,
    previous_tree: Forest | None,
    gradient_bound: float,
    mean_hessian: float = 1,
) -> TreePlan:
    """Return the plan of tree `tree_index`. `gradient_bound` bounds the mean gradient norm."""
    rng, hyperparameters = create_rng(setup.seed, "tree", tree_index), setup.hyperparameters
    bin_counts, output_count = setup.bins.bin_counts, len(setup.base_margin)
    column_count = max(1, round(hyperparameters.column_fraction * len(bin_counts)))
    columns = np.sort(rng.permutation(len(bin_counts))[:column_count])

    if setup.loss == "softmax" and output_count < 8:
        # Few classes need no projection, and leave enough lanes for a weight per class.
        classes = rng.permutation(output_count)
        directions = np.eye(output_count)[classes]
    else:
        classes = np.arange(0)
        directions = _sample_projection_directions(output_count, previous_tree, rng)
    weight_factor = 1 / (setup.row_count * mean_hessian)
    gradient_factor = 1 / (setup.row_count * max(gradient_bound, 1e-25))
    projection = directions * _HISTOGRAM_SCALE * gradient_factor
    return TreePlan(
        tree_index=tree_index,
        previous_tree=previous_tree,
        depth=hyperparameters.depth,
        row_fraction=hyperparameters.row_fraction,
        row_salt=int(rng.integers(2**32)),
        columns=columns.astype(np.uint32),
        bin_offsets=np.cumsum([0, *bin_counts[columns]]),
        lane_count=1 << (len(directions) + len(classes)).bit_length(),
        classes=classes,
        projection=np.ascontiguousarray(projection, np.float32),
        weight_scale=_HISTOGRAM_SCALE * weight_factor,
        leaf_scales=_LEAF_SCALE * np.array([weight_factor, gradient_factor]),
        mean_hessian=mean_hessian,
    )


def _sample_projection_directions(
    output_count: int, previous_tree: Forest | None, rng: np.random.Generator
) -> np.ndarray:
    """Return orthonormal rows near the span of `previous_tree`'s leaves, as gradients lie there."""
    direction_count = min(output_count, 3 if output_count <= 48 else 7)
    directions = rng.normal(size=(output_count, direction_count))
    if previous_tree is not None and output_count > 1:
        is_leaf = previous_tree.left_children == np.arange(len(previous_tree.left_children))
        leaf_weights = previous_tree.node_weights[is_leaf]
        weighted_values = previous_tree.leaf_values.T * np.sqrt(leaf_weights, dtype=float)
        mixtures = weighted_values @ rng.normal(size=(len(leaf_weights), direction_count))
        directions = mixtures + 1e-3 * np.abs(mixtures).mean() * directions
    return np.linalg.qr(directions).Q.T


class TreeBuilder:
    """Grows one tree. The constructor requests the root's histogram, and optionally the losses."""

    def __init__(
        self, run_step: StepRunner, setup: BoostingSetup, plan: TreePlan, include_losses: bool
    ) -> None:
        self._run_step, self._plan = run_step, plan
        self._bins, self._hyperparameters = setup.bins, setup.hyperparameters
        self._clips_leaves = setup.objective is not None and setup.objective.link != "identity"
        capacity = 2 << plan.depth
        self._features = np.zeros(capacity, np.uint32)
        self._left_children = np.arange(capacity, dtype=np.uint32)
        self._right_masks = np.zeros((capacity, count_mask_bytes(setup.bins)), np.uint8)
        self._gains, self._node_weights = np.zeros(capacity), np.zeros(capacity)
        self._histogram_scales = plan.leaf_scales * _HISTOGRAM_SCALE / _LEAF_SCALE
        self._level_start, self._node_count = 0, 1
        self.root_reply = self._request_node_sums(
            steps.compute_histograms, np.array([0]), include_losses=include_losses
        )

    def grow_tree(self) -> Forest:
        histograms = self.root_reply["sums"]
        totals = histograms[:, : self._plan.bin_offsets[1]].sum(1)
        self._node_weights[0] = totals[0, 0]
        for level in range(self._plan.depth):
            parents, totals = self._split_nodes(histograms, totals)
            if not len(parents) or level + 1 == self._plan.depth:
                break
            # Request only the child with less weight, and get its sibling by subtraction.
            children = np.arange(0, len(totals), 2) + (totals[1::2, 0] < totals[::2, 0])
            child_histograms = self._request_node_sums(
                steps.compute_histograms, self._level_start + children, include_losses=False
            )["sums"]
            parent_histograms = histograms
            histograms = np.empty((len(totals), *histograms.shape[1:]), np.int64)
            for parent, child, histogram in zip(parents, children, child_histograms, strict=True):
                histograms[child] = histogram
                np.subtract(parent_histograms[parent], histogram, out=histograms[child ^ 1])
        return self._finalize_tree()

    def _request_node_sums(self, step: Step, nodes: np.ndarray, **options: bool) -> Arrays:
        splits = TreeSplits(
            features=self._features[: self._level_start],
            left_children=self._left_children[: self._level_start],
            right_masks=self._right_masks[: self._level_start],
        )
        return self._run_step(
            step, {"plan": self._plan, "splits": splits, "nodes": nodes, **options}
        )

    def _split_nodes(
        self, histograms: np.ndarray, totals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Split the deepest level. Return the split nodes' indices in it, and the child totals."""
        plan, offsets = self._plan, self._plan.bin_offsets
        weight_scale = self._histogram_scales[0] * plan.mean_hessian
        l2 = self._hyperparameters.l2 * weight_scale + 1
        min_weight = max(self._hyperparameters.min_leaf_weight * weight_scale, 1.0)
        histograms, category_orders = self._sort_categories(histograms, l2)
        gains, best_splits = np.zeros(len(histograms)), np.full((len(histograms), 3), -1)
        kernels.find_best_splits(
            histograms,
            offsets,
            totals,
            l2,
            min_weight,
            tuple(range(plan.lane_count)),
            len(plan.classes),
            np.empty(plan.lane_count, np.int64),
            gains,
            best_splits,
        )

        parents = np.flatnonzero(best_splits[:, 0] >= 0)
        column, last_left_bin, missing_goes_left = best_splits[parents].T
        bins = np.arange(8 * self._right_masks.shape[1])
        bin_exists = bins < np.diff(offsets)[column, None]
        bin_sums = histograms[parents[:, None], offsets[column, None] + bins * bin_exists]
        # Split halfway through any empty bins, or after all bins if only missing values go right.
        has_right_rows = (bins > last_left_bin[:, None]) & bin_exists & (bin_sums[..., 0] > 0)
        midpoint = (last_left_bin + has_right_rows.argmax(1) + 1) // 2
        goes_right = bins >= np.where(has_right_rows.any(1), midpoint, 256)[:, None]
        goes_right[:, 0] = missing_goes_left == 0
        left_totals = np.einsum("nbl,nb->nl", bin_sums, bin_exists & ~goes_right)
        right_totals = totals[parents] - left_totals
        # If no training row was missing, missing values go to the child with more weight.
        goes_right[:, 0] &= (bin_sums[:, 0, 0] > 0) | (right_totals[:, 0] > left_totals[:, 0])
        for i, split_column in enumerate(column.tolist() if category_orders else ()):
            if split_column in category_orders:
                order = category_orders[split_column][parents[i]]
                goes_right[i, order] = goes_right[i, 1 : len(order) + 1].copy()

        nodes = self._level_start + parents
        child_totals = np.stack([left_totals, right_totals], 1).reshape(-1, plan.lane_count)
        self._features[nodes] = plan.columns[column]
        self._left_children[nodes] = self._node_count + 2 * np.arange(len(parents))
        self._right_masks[nodes] = np.packbits(goes_right & bin_exists, axis=1, bitorder="little")
        self._gains[nodes] = gains[parents]
        self._level_start = self._node_count
        self._node_count += len(child_totals)
        self._node_weights[self._level_start : self._node_count] = child_totals[:, 0]
        return parents, child_totals

    def _sort_categories(
        self, histograms: np.ndarray, l2: float
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Return `histograms` with categories sorted by mean gradient, and the orders by column."""
        orders: dict[int, np.ndarray] = {}
        categories, offsets = self._bins.categories, self._plan.bin_offsets
        for i, column in enumerate(self._plan.columns if categories else ()):
            if str(column) in categories:
                histograms = histograms if orders else histograms.copy()
                sums = histograms[:, offsets[i] + 1 : offsets[i + 1]]
                order = np.argsort(sums[..., 1] / (sums[..., 0] + l2), axis=1, kind="stable")
                sums[:] = np.take_along_axis(sums, order[..., None], 1)
                orders[i] = order + 1
        return histograms, orders

    def _finalize_tree(self) -> Forest:
        nodes, hyperparameters = slice(self._node_count), self._hyperparameters
        is_leaf = self._left_children[nodes] == np.arange(self._node_count)
        sums = self._request_node_sums(steps.compute_leaf_sums, np.flatnonzero(is_leaf))["sums"]
        hessians, gradients = np.moveaxis(sums / self._plan.leaf_scales[:, None], 1, 0)
        # The floor keeps a leaf finite if l2 is 0 and its probabilities are saturated.
        unit, learning_rate = self._plan.mean_hessian, hyperparameters.learning_rate
        denominators = np.maximum(hessians + hyperparameters.l2 * unit, 1e-3 * unit)
        leaf_values = -learning_rate * gradients / denominators
        if self._clips_leaves:
            limit = learning_rate * _MAX_NEWTON_STEP
            leaf_values = leaf_values.clip(-limit, limit)
        weight_scale, gradient_scale = self._histogram_scales
        return Forest(
            roots=np.zeros(1, np.uint32),
            depth=self._plan.depth,
            features=self._features[nodes].copy(),
            left_children=self._left_children[nodes].copy(),
            right_masks=self._right_masks[nodes].copy(),
            leaf_indices=((np.cumsum(is_leaf) - 1) * is_leaf).astype(np.uint32),
            gains=(self._gains[nodes] * weight_scale / gradient_scale**2).astype(np.float32),
            node_weights=(self._node_weights[nodes] / weight_scale).astype(np.float32),
            leaf_values=leaf_values.astype(np.float32),
        )
