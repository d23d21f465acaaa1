"""Converting the fitted models that release 0.1.0 stored as dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from skerry.storage.migrations import networks
from skerry.storage.records import Record, create_record

_FOREST_FIELDS = {
    "roots": "roots",
    "depth": "depth",
    "feature": "features",
    "left": "left_children",
    "right": "right_masks",
    "gain": "gains",
    "weight": "node_weights",
    "leaf": "leaf_indices",
    "value": "leaf_values",
}
_BINS_FIELDS = {"sizes": "bin_counts", "cuts": "edges", "categories": "categories"}


def migrate_model(model: Mapping[str, Any], job: Mapping[str, Any]) -> Record:
    """Return the `FittedModel` for any shared `model`, or a personal one with no "as shared" part.

    0.1.0 stored no type, so the estimator is identified by the keys that only it wrote.
    """
    if "members" in model:
        record_id, values = _convert_composite_model(model, job)
    elif "forest" in model:
        record_id, values = "trees.model", _convert_tree_model(model)
    elif "penalty" in model:
        # Ridge regression has a penalty for each output, and logistic regression a single one.
        record_id = "linear.model" if np.ndim(model["penalty"]) else "logistic.model"
        values = {
            "weights": model["weights"],
            "penalty": model["penalty"],
            "proximal_penalty": model.get("pull"),
        }
    elif "revision" in model:
        record_id = "custom.model"
        values = {name: model[name] for name in ("weights", "settings", "revision")}
        values["best_round"] = model["rounds"]
    else:
        return networks.migrate_model(model, job)
    common_values = {"parameter_count": model["parameters"], "loss_curve": model["curve"]}
    return create_record(record_id, values | common_values)


def _convert_composite_model(
    model: Mapping[str, Any], job: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the record id and field values of an ensemble, a blend or a per-target model."""
    members = {key: migrate_model(member, job) for key, member in model["members"].items()}
    if "rows" in model:
        return "ensemble.model", {"members": members, "row_counts": model["rows"]}
    values = {"members": members, "personalized_members": model.get("own", [])}
    if "weights" in model:
        return "blend.model", values | {"weights": model["weights"]}
    return "per_target.model", values


def _convert_tree_model(model: Mapping[str, Any]) -> dict[str, Any]:
    forest = model["forest"]
    return {
        "bins": _create_renamed_record("trees.bins", model["bins"], _BINS_FIELDS),
        "base_margin": model["base"],
        "forest": forest and _create_renamed_record("trees.forest", forest, _FOREST_FIELDS),
    }


def _create_renamed_record(
    record_id: str, values: Mapping[str, Any], new_names: Mapping[str, str]
) -> Record:
    return create_record(record_id, {new: values[old] for old, new in new_names.items()})
