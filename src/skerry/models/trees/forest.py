"""Concatenating, validating and evaluating forests."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, softmax

from skerry.errors import SkerryError
from skerry.models.trees import kernels
from skerry.models.trees.records import Bins, Forest, LossName
from skerry.storage.serialization import Arrays

_ARRAY_DTYPES = {
    **dict.fromkeys(["roots", "features", "left_children", "leaf_indices"], np.uint32),
    **dict.fromkeys(["gains", "node_weights", "leaf_values"], np.float32),
    "right_masks": np.uint8,
}
_MAX_DEPTH = 12


def concatenate_forests(forests: Sequence[Forest]) -> Forest:
    """Return one forest with the trees of all `forests`, of which there must be at least one."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in _ARRAY_DTYPES}
    node_count = leaf_count = 0
    for forest in forests:
        offsets = {"roots": node_count, "left_children": node_count, "leaf_indices": leaf_count}
        for name, arrays in parts.items():
            values = getattr(forest, name)
            arrays.append(values + offsets[name] if name in offsets else values)
        node_count += len(forest.left_children)
        leaf_count += len(forest.leaf_values)
    concatenated = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    return Forest(**concatenated, depth=max(forest.depth for forest in forests))


def count_mask_bytes(bins: Bins) -> int:
    return -(-int(bins.bin_counts.max()) // 8)


def parse_tree_reply(reply: Arrays, bins: Bins, output_count: int, owner: str) -> Forest:
    """Return the validated tree in `owner`'s `reply`, which holds the fields of a `Forest`."""
    try:
        arrays = {name: reply[name] for name in _ARRAY_DTYPES} | {"roots": np.zeros(1, np.uint32)}
        tree = Forest(**arrays, depth=int(reply["depth"]))
    except LookupError, TypeError, ValueError:
        raise _create_corrupt_forest_error(owner) from None
    validate_forest(tree, bins, output_count, owner)
    return tree


def validate_forest(forest: Forest, bins: Bins, output_count: int, source: str) -> None:
    """Raise SkerryError if `forest` or `bins` would make the kernels index out of bounds."""
    try:
        node_count, bin_counts = len(forest.left_children), bins.bin_counts
        shapes = {
            "roots": (len(forest.roots),),
            "right_masks": (node_count, count_mask_bytes(bins)),
            "leaf_values": (len(forest.leaf_values), output_count),
        }
        is_padding = np.arange(bins.edges.shape[1]) >= bin_counts[:, None] - 2
        is_valid = (
            all(
                getattr(forest, name).dtype == dtype
                and getattr(forest, name).shape == shapes.get(name, (node_count,))
                for name, dtype in _ARRAY_DTYPES.items()
            )
            and 0 <= forest.depth <= _MAX_DEPTH
            and (forest.roots < node_count).all()
            and (forest.features < len(bin_counts)).all()
            and (forest.left_children < node_count - forest.right_masks.any(1)).all()
            and (forest.leaf_indices < len(forest.leaf_values)).all()
            and len(bins.edges) == len(bin_counts)
            and np.isnan(bins.edges[is_padding]).all()
            and all(len(codes) < bin_counts[int(key)] for key, codes in bins.categories.items())
        )
    except LookupError, AttributeError, TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise _create_corrupt_forest_error(source)


def add_leaf_values(
    forest: Forest, codes_by_column: np.ndarray, margin: np.ndarray, trees: slice = slice(None)
) -> None:
    """Add the leaf values of `trees` to `margin` in place. Codes are by column and row."""
    kernels.add_trees(
        codes_by_column,
        forest.roots[trees],
        int(forest.depth),
        forest.features,
        forest.left_children,
        forest.right_masks,
        forest.leaf_indices,
        forest.leaf_values,
        np.empty(len(margin), np.uint32),
        margin,
    )


def apply_inverse_link(margin: np.ndarray, loss: LossName) -> np.ndarray:
    if loss == "squared":
        return margin
    return expit(margin) if loss == "logistic" else softmax(margin, axis=1)


def _create_corrupt_forest_error(source: str) -> SkerryError:
    return SkerryError(f"The trees from {source} are damaged, so they were not used.")
