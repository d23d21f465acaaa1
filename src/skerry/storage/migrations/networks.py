"""Converting the networks that release 0.1.0 stored."""

from collections.abc import Mapping
from typing import Any

from skerry.storage.records import Record, create_record


def migrate_model(model: Mapping[str, Any], job: Mapping[str, Any]) -> Record:
    """Return the `FittedNetwork` for the shared or personal `model` of any network."""
    values = {
        "weights": model["weights"],
        "buffers": model["buffers"],
        "inherited_tensors": model.get("rest"),
        "parameter_count": model["parameters"],
        "shared_parameter_count": model["shared_parameters"],
        "best_round": model["rounds"],
        "learning_rate": model["lr"],
        "loss_curve": model["curve"],
        "skill_curve": model.get("skill", []),
        "is_naive": model.get("naive", False),
        "weight_source": model.get("own") or "shared",
    }
    return create_record("networks.fitted_network", values)


def migrate_feature_masks(explanation: Mapping[str, Any]) -> Record | None:
    """Return the `FeatureMasks` in TabNet's `explanation`, or None if it has none."""
    if "masks" not in explanation:
        return None
    values = {"columns": explanation["columns"], "masks": explanation["masks"]}
    return create_record("evaluation.feature_masks", values)
