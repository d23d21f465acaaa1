"""Exporting a forest in XGBoost's JSON model format."""

import json
from itertools import pairwise

import numpy as np
from pydantic_core import to_json
from scipy.special import expit

from skerry.datasets.example_schema import ExampleSchema
from skerry.evaluation.objectives import MIN_LEVEL, TWEEDIE_POWER
from skerry.models.trees.records import Bins, BoostedTreesModel, Forest
from skerry.storage.serialization import Arrays, JsonObject

_OBJECTIVES: dict[str, JsonObject] = {
    "squared": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    "logistic": {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}},
    "absolute": {"name": "reg:absoluteerror"},
    "poisson": {"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}},
    "tweedie": {
        "name": "reg:tweedie",
        "tweedie_regression_param": {"tweedie_variance_power": str(TWEEDIE_POWER)},
    },
}
_NO_PARENT = 2**31 - 1


def export_xgboost_json(
    model: BoostedTreesModel, schema: ExampleSchema, regression_loss: str = "squared"
) -> bytes:
    """Return the model file. A `regression_loss` of poisson or tweedie implies the log link."""
    forest, output_count, is_multiclass = model.forest, schema.outputs, schema.loss == "softmax"
    # XGBoost's vector-leaf trees cannot split on categories, so each output then gets a copy.
    has_vector_leaves = output_count > 1 and not is_multiclass and not model.bins.categories
    groups = [slice(None)] if has_vector_leaves else [slice(i, i + 1) for i in range(output_count)]
    centre, scale = np.array(schema.units or [(0, 1)], np.float32).T
    if regression_loss in ("poisson", "tweedie"):  # Margins are logarithms of ratios to the centre.
        centre, scale = np.maximum(centre, MIN_LEVEL * scale), np.ones_like(scale)
    trees: list[JsonObject] = []
    if forest:
        for start, stop in pairwise([*map(int, forest.roots), len(forest.left_children)]):
            splits = _convert_splits(forest, slice(start, stop), model.bins, schema)
            values = forest.leaf_values[forest.leaf_indices[start:stop]] * scale
            for group in groups:
                trees.append({"id": len(trees), **_convert_tree(splits, values[:, group], schema)})

    margin = model.base_margin
    base_score = expit(margin) if schema.loss == "logistic" else margin * scale + centre
    objective = (
        {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(output_count)}}
        if is_multiclass
        else _OBJECTIVES[regression_loss if schema.loss == "squared" else schema.loss]
    )
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, len(groups))),
        "tree_info": [i % len(groups) for i in range(len(trees))],
        "trees": trees,
    }
    learner = {
        # With `feature_names`, XGBoost would reject a plain array.
        "attributes": {"columns": json.dumps([feature.name for feature in schema.features])},
        "feature_names": [],
        "feature_types": ["c" if feature.categories else "float" for feature in schema.features],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": str(base_score.tolist()),
            "boost_from_average": "0",
            "num_class": str(output_count if is_multiclass else 0),
            "num_feature": str(len(schema.features)),
            "num_target": str(1 if is_multiclass else output_count),
        },
        "objective": objective,
    }
    return to_json({"learner": learner, "version": [3, 2, 0]})


def _convert_splits(forest: Forest, nodes: slice, bins: Bins, schema: ExampleSchema) -> Arrays:
    """Return the splits of the tree that consists of `nodes`, under XGBoost's field names."""
    left_children = forest.left_children[nodes].astype(int) - nodes.start
    features, node_count = forest.features[nodes], len(left_children)
    is_internal = left_children != np.arange(node_count)
    goes_right = np.unpackbits(forest.right_masks[nodes], axis=1, bitorder="little").astype(bool)
    parents, children = np.full(node_count, _NO_PARENT), left_children[is_internal]
    parents[children] = parents[children + 1] = np.flatnonzero(is_internal)
    thresholds = bins.edges[features, goes_right[:, 2:].argmax(1) % bins.edges.shape[1]]
    # A split may separate only the missing values from the rest.
    thresholds = np.where(
        goes_right[:, 2:].any(1), np.nan_to_num(thresholds), np.finfo(np.float32).max
    )
    right_categories = {}
    for node in np.flatnonzero(is_internal):
        if (categories := bins.categories.get(str(features[node]))) is not None:
            mask = np.full(schema.features[features[node]].categories, goes_right[node, 0])
            mask[categories] = goes_right[node, 1 : len(categories) + 1]
            if mask.any():  # XGBoost rejects an empty set, and the threshold is equivalent to one.
                right_categories[int(node)] = np.flatnonzero(mask).tolist()
    set_sizes = [len(codes) for codes in right_categories.values()]
    return {
        "left_children": np.where(is_internal, left_children, -1),
        "right_children": np.where(is_internal, left_children + 1, -1),
        "parents": parents,
        "split_indices": features,
        "split_conditions": np.where(is_internal, thresholds, 0),
        "split_type": np.isin(np.arange(node_count), list(right_categories)).astype(int),
        "default_left": (~goes_right[:, 0]).astype(int),
        "loss_changes": forest.gains[nodes],
        "sum_hessian": forest.node_weights[nodes],
        "categories": np.array([c for codes in right_categories.values() for c in codes], int),
        "categories_nodes": np.array(list(right_categories), int),
        "categories_segments": np.cumsum([0, *set_sizes])[:-1],
        "categories_sizes": np.array(set_sizes, int),
    }


def _convert_tree(splits: Arrays, values: np.ndarray, schema: ExampleSchema) -> JsonObject:
    """Return an XGBoost tree with `splits`, and the leaf `values` by node and output."""
    is_leaf, leaf_width = splits["left_children"] < 0, values.shape[1]
    if leaf_width == 1:
        conditions = np.where(is_leaf, values[:, 0], splits["split_conditions"])
        leaves = {"split_conditions": conditions, "base_weights": values[:, 0] * is_leaf}
    else:
        leaves = {
            "right_children": np.where(is_leaf, np.cumsum(is_leaf) - 1, splits["right_children"]),
            "parents": np.where(splits["parents"] == _NO_PARENT, -1, splits["parents"]),
            "leaf_weights": values[is_leaf].ravel(),
            "base_weights": np.zeros(values.size),
        }
    parameters = {
        "num_deleted": "0",
        "num_feature": str(len(schema.features)),
        "num_nodes": str(len(values)),
        "size_leaf_vector": str(leaf_width),
    }
    fields = {name: array.tolist() for name, array in (splits | leaves).items()}
    return fields | {"tree_param": parameters}
