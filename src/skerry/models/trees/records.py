"""The values that boosting stores and sends."""

from typing import Literal

import numpy as np

from skerry.datasets.example_refs import ExamplesRef
from skerry.evaluation.objectives import Objective
from skerry.models.base import FittedModel
from skerry.storage.records import Record

type LossName = Literal["squared", "logistic", "softmax"]


class Bins(Record, id="trees.bins"):
    """How each input column is discretized. Bin 0 holds missing values."""

    bin_counts: np.ndarray
    """By column, including bin 0."""
    edges: np.ndarray
    """By column, the edges between the bins of a numeric column, padded with NaN."""
    categories: dict[str, np.ndarray]
    """By index of a categorical column, the category of each bin from bin 1."""


class TreeSplits(Record, id="trees.splits"):
    """The split of each node."""

    features: np.ndarray
    """The column that the node splits on."""
    left_children: np.ndarray
    """The right child is the next node. A leaf is its own left child."""
    right_masks: np.ndarray
    """A bit for each bin, set if the bin goes to the right child."""


class Forest(TreeSplits, id="trees.forest"):
    """One or more trees as flat arrays, indexed by node unless stated otherwise."""

    roots: np.ndarray
    """By tree, its root node."""
    depth: int
    gains: np.ndarray
    node_weights: np.ndarray
    """The sum of the hessians of the node's rows."""
    leaf_indices: np.ndarray
    """The node's row of `leaf_values`."""
    leaf_values: np.ndarray
    """By leaf and output."""


class BoostedTreesModel(FittedModel, id="trees.model"):
    bins: Bins
    base_margin: np.ndarray
    """By output, the margin before the first tree."""
    forest: Forest | None
    """None if no tree improved the validation loss."""

    @property
    def tree_count(self) -> int:
        return len(self.forest.roots) if self.forest else 0


class TreeHyperparameters(Record, id="trees.hyperparameters"):
    """`BoostingSettings` with the defaults for the examples filled in."""

    depth: int
    learning_rate: float
    l2: float
    min_leaf_weight: float
    max_bin_count: int
    column_fraction: float
    """The fraction of columns that each tree may split on."""
    row_fraction: float
    """The fraction of the retained rows that each tree is grown on."""
    retained_fraction: float
    """The fraction of rows that is used at all, which bounds memory."""


class BoostingSetup(Record, id="trees.setup"):
    """What is constant during a fit. Owners store it once, so that later requests stay small."""

    examples: ExamplesRef
    hyperparameters: TreeHyperparameters
    seed: int
    loss: LossName
    row_count: int
    """The number of training rows of all owners."""
    validation_cell_count: int
    """The number of observed validation outputs of all owners, or 0 in a refit."""
    base_margin: np.ndarray
    bins: Bins
    objective: Objective | None = None
    """Replaces a squared `loss`."""


class TreePlan(Record, id="trees.tree_plan"):
    """The random choices and fixed-point scales for growing one tree."""

    tree_index: int
    previous_tree: Forest | None
    depth: int
    row_fraction: float
    row_salt: int
    """Mixed into the rows' hashes to sample `row_fraction` of them."""
    columns: np.ndarray
    bin_offsets: np.ndarray
    """The start of each of `columns` in a histogram, then the histogram's length."""
    lane_count: int
    """The number of int32 values in a row's sketch, a power of two."""
    classes: np.ndarray
    """The classes that have their own weight lane."""
    projection: np.ndarray
    """Maps a row's gradients to its gradient lanes, including their scale."""
    weight_scale: float
    leaf_scales: np.ndarray
    """The fixed-point scales of hessians and of gradients in leaf sums."""
    mean_hessian: float = 1
    """Under an objective, the unit of `l2` and `min_leaf_weight`."""
    error_scale: float = 0
    """The argument of `Objective.compute_derivatives`."""
