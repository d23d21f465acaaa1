"""An owner's rows during boosting: their bins, margins and nodes in the growing tree.

All of it is cached, and can be rebuilt from the setup and the finished trees in `owner.memory`.
"""

import numpy as np

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.federation import OwnerContext
from skerry.models.trees import kernels
from skerry.models.trees.bins import encode_bins
from skerry.models.trees.exact_sums import encode_exact_sum
from skerry.models.trees.forest import add_leaf_values, apply_inverse_link, concatenate_forests
from skerry.models.trees.records import BoostingSetup, Forest, TreePlan, TreeSplits

_KEY_PREFIX = "trees/"
SETUP_KEY = f"{_KEY_PREFIX}setup"
_TREE_COUNT_KEY, _STATE_KEY = f"{_KEY_PREFIX}count", f"{_KEY_PREFIX}state"
_MAX_BLOCK_ROW_COUNT = 32_768
_HESSIAN_FACTORS = {"squared": 0, "logistic": 1, "softmax": 2}  # As in XGBoost.


def compute_block_size(output_count: int) -> int:
    return min(_MAX_BLOCK_ROW_COUNT, 1 + 2**22 // output_count)


class RowBlock:
    """Consecutive rows, few enough to stay in the CPU cache."""

    def __init__(self, examples: Examples, batch: slice, setup: BoostingSetup) -> None:
        codes = encode_bins(examples.get_raw_inputs(batch), setup.bins)
        y = examples.get_targets(batch)
        # Rows are sampled by a hash of their bins, which does not depend on their owner.
        factors = np.random.default_rng(0).integers(2**32, size=codes.shape[1], dtype=np.uint32)
        hashes = np.einsum("ij,j->i", codes, factors)
        hashes = (hashes ^ hashes >> 15) * np.uint32(0x9E3779B1)
        is_sampled = hashes < setup.hyperparameters.retained_fraction * 2**32
        is_retained = ~np.isnan(y).all(1) & is_sampled
        self.codes, self._hashes, y = codes[is_retained], hashes[is_retained], y[is_retained]
        self._codes_by_column = self.codes.T.copy()  # A split reads one column of many rows.
        self.loss, self.hessian_factor = setup.loss, np.float32(_HESSIAN_FACTORS[setup.loss])
        self._margin = np.tile(setup.base_margin, (len(y), 1))
        self.hessians: np.ndarray | None = None
        self.objective, self._error_scale = setup.objective, 0.0
        loss_name = setup.objective.loss if setup.objective else setup.loss
        self.needs_training_loss = loss_name in ("squared", "absolute")
        if self.objective:
            self._targets = y
            self._levels = self.objective.get_levels(examples, batch)[is_retained]
        elif self.loss == "squared":
            self._margin -= y  # The margin is then the gradient, with NaN where y is unobserved.
        else:
            classes = [1] if self.loss == "logistic" else np.arange(len(setup.base_margin))
            self._one_hot = y == classes
        self.tree_count = 0
        self._gradients: np.ndarray | None = None
        self._partitioned_tree_index = self._partitioned_node_count = -1

    def add_trees(self, forest: Forest, trees: slice) -> None:
        add_leaf_values(forest, self._codes_by_column, self._margin, trees)
        self.tree_count += len(forest.roots[trees])
        self._gradients = None

    def set_error_scale(self, error_scale: float) -> None:
        if error_scale != self._error_scale:
            self._error_scale, self._gradients = error_scale, None

    def get_gradients(self) -> np.ndarray:
        """Return the gradients by row and output. Under an objective, also update `hessians`."""
        if self._gradients is None and self.objective:
            self._gradients, self.hessians = self.objective.compute_derivatives(
                self._margin, self._targets, self._levels, self._error_scale
            )
        elif self._gradients is None:
            predicted = apply_inverse_link(self._margin, self.loss)
            self._gradients = predicted if self.loss == "squared" else predicted - self._one_hot
        return self._gradients

    def sum_losses(self) -> np.ndarray:
        """Return the encoded exact sum of the squared errors, log losses or objective."""
        if self.objective:
            losses = self.objective.compute_losses(self._margin, self._targets, self._levels)
            return encode_exact_sum(np.fmax(losses, 0).sum(1))
        if self.loss == "squared":
            row_losses = np.empty(len(self.codes), np.float32)
            kernels.sum_row_squares(self._margin, row_losses)
            return encode_exact_sum(row_losses)
        gradients = self.get_gradients()
        errors = gradients if self.loss == "logistic" else gradients[self._one_hot]
        return encode_exact_sum(-np.log(np.maximum(1 - np.abs(errors.ravel()), 1e-7)))

    def sum_derivatives(self) -> np.ndarray:
        """Return the encoded exact sums of the rows' gradient norms and mean hessians."""
        squares = np.empty(len(self.codes), np.float32)
        kernels.sum_row_squares(self.get_gradients(), squares)
        assert self.hessians is not None
        return np.stack(list(map(encode_exact_sum, (np.sqrt(squares), self.hessians.mean(1)))))

    def partition_rows(self, plan: TreePlan, splits: TreeSplits) -> None:
        """Sort `row_order` by node of the growing tree, continuing from the previous call."""
        node_count = len(splits.left_children)
        self.set_error_scale(plan.error_scale)
        if (
            self._partitioned_tree_index != plan.tree_index
            or self._partitioned_node_count > node_count
        ):
            self._start_tree(plan)
        kernels.partition_rows(
            self._codes_by_column,
            self._partitioned_node_count,
            splits.features,
            splits.left_children,
            splits.right_masks,
            self.row_order,
            self._scratch,
            self.node_spans,
        )
        self._partitioned_node_count = node_count

    def _start_tree(self, plan: TreePlan) -> None:
        """Sample the tree's rows, assign them to its root, and compute their sketches."""
        draws = (self._hashes ^ np.uint32(plan.row_salt)) * np.uint32(0x85EBCA6B)
        self.row_order = np.flatnonzero(draws < plan.row_fraction * 2**32).astype(np.uint32)
        self._scratch = np.empty_like(self.row_order)
        self.node_spans = np.zeros((2 << plan.depth, 2), np.uint32)
        self.node_spans[0, 1] = len(self.row_order)
        self.sketches = np.zeros((len(self.codes), plan.lane_count), np.int32)
        kernels.compute_sketches(
            self.get_gradients(),
            self.hessians,
            self.row_order,
            plan.projection,
            self.hessian_factor,
            plan.weight_scale,
            plan.classes,
            self.sketches,
        )
        self._partitioned_tree_index, self._partitioned_node_count = plan.tree_index, 0


class OwnerBoostingState:
    """An owner's row blocks in one fit, and its log of finished trees.

    The log is stored in forests of 1, 2, 4... trees, like the digits of a binary counter, so that
    a round adds little to the checkpoint however many trees there are.
    """

    def __init__(self, owner: OwnerContext) -> None:
        self._owner = owner
        self.setup: BoostingSetup = owner.memory[SETUP_KEY]
        self._reset_row_blocks()

    def record_tree(self, tree_count: int, last_tree: Forest | None) -> None:
        """Log `last_tree`, the last of `tree_count` finished trees, unless it is already logged."""
        memory = self._owner.memory
        if last_tree is not None and memory.get(_TREE_COUNT_KEY, 0) == tree_count - 1:
            size = tree_count & -tree_count
            merged = [memory.pop(f"{_KEY_PREFIX}{size >> i}") for i in range(1, size.bit_length())]
            memory[f"{_KEY_PREFIX}{size}"] = (
                concatenate_forests([*merged, last_tree]) if merged else last_tree
            )
            memory[_TREE_COUNT_KEY] = tree_count
        # The run was resumed from an earlier checkpoint.
        if any(b.tree_count > tree_count for b in self.training_blocks + self.validation_blocks):
            self._reset_row_blocks()

    def apply_pending_trees(self, block: RowBlock, tree_count: int) -> None:
        """Add those of the first `tree_count` logged trees that `block` lacks."""
        if block.tree_count == tree_count:
            return
        memory, start = self._owner.memory, 0
        logged_count = memory[_TREE_COUNT_KEY]
        for bit in reversed(range(logged_count.bit_length())):
            if not (size := logged_count & 1 << bit):
                continue
            if block.tree_count < min(start + size, tree_count):
                forest: Forest = memory[f"{_KEY_PREFIX}{size}"]
                block.add_trees(forest, slice(block.tree_count - start, tree_count - start))
            start += size

    def _reset_row_blocks(self) -> None:
        examples = self.setup.examples
        self.training_blocks = self._build_row_blocks(examples)
        self.validation_blocks: list[RowBlock] = []
        if self.setup.validation_cell_count:
            self.validation_blocks = self._build_row_blocks(examples.with_split("valid"))

    def _build_row_blocks(self, examples: ExamplesRef) -> list[RowBlock]:
        selected = get_examples(self._owner, examples)
        block_count = 1 + len(selected) // compute_block_size(len(self.setup.base_margin))
        batches = selected.iterate_batches(1 + len(selected) // block_count)
        return [RowBlock(selected, batch, self.setup) for batch in batches]


def get_boosting_state(owner: OwnerContext) -> OwnerBoostingState:
    return owner.get_or_compute(_STATE_KEY, lambda: OwnerBoostingState(owner))


def clear_boosting_state(owner: OwnerContext) -> None:
    for store in (owner.memory, owner.cache):
        for key in [key for key in store if key.startswith(_KEY_PREFIX)]:
            del store[key]
