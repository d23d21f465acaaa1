"""Findings and hub outcomes of format 1, which release 0.1.0 stored as dicts."""

from collections.abc import Collection
from pathlib import Path

from skerry.storage import staging
from skerry.storage.migrations import grid, networks
from skerry.storage.migrations.models import get_task_migrations, migrate_pipeline
from skerry.storage.records import Record, create_record
from skerry.storage.serialization import JsonObject, State

_UNCOMPARED_VERDICT = {"verdict": "not compared"}


def migrate_findings(findings: State, job: JsonObject) -> State:
    """Return the content of findings.safetensors in the current format."""
    if "outcome" not in findings:
        return findings
    return {
        "run_result": _migrate_run_result(findings["outcome"], dict(job)),
        "owner_results": {
            owner: _migrate_owner_result(result, dict(job))
            for owner, result in findings["results"].items()
        },
        "notes": findings["notes"],
        "data": findings["data"],
        "checksums": {},
    }


def migrate_hub_result(state: State, job: JsonObject) -> State:
    """Return the content of a hub's outcome.safetensors in the current format."""
    if "survey" not in state:
        return state
    model = state["fit"]["model"]
    values = {
        "run_result": _migrate_run_result(state, dict(job)),
        "pipeline": migrate_pipeline(state["fit"], dict(job)),
        "parameter_count": model["parameters"],
        "shared_parameter_count": model.get("shared_parameters", model["parameters"]),
        "seconds": state["seconds"],
    }
    return {"experiment": create_record("pipeline.experiment_result", values)}


def remove_abandoned_staging_directory(directory: Path, file_names: Collection[str]) -> None:
    """Remove `.partial`, where 0.1.0 staged a run's `file_names`, unless another tool made it."""
    path = directory / ".partial"
    if path.is_dir() and all(
        child.name in file_names or child.match(".summary.json.*") for child in path.iterdir()
    ):
        staging.remove_stale_path(path)


def _migrate_run_result(outcome: State, job: State) -> Record:
    traffic, crossed = outcome["traffic"], outcome.get("crossed")
    values = {
        "owners": outcome["owners"],
        "statistics": get_task_migrations(job).migrate_statistics(outcome["survey"], job),
        "settings": outcome["settings"],
        "scores": outcome["scores"],
        "personal_model_count": outcome["personal"],
        "loss_curves": outcome["curves"],
        "skill_curves": outcome.get("skill", {}),
        "traffic": create_record(
            "federation.traffic",
            {
                "bytes_up": traffic["up"],
                "bytes_down": traffic["down"],
                "round_count": traffic["rounds"],
            },
        ),
        "memorizing_owner_count": outcome.get("memorised", 0),
        "absences": outcome.get("absent"),
        "contributions": outcome.get("contribution"),
        "cross_owner_scores": crossed
        and create_record(
            "report.cross_owner_scores",
            {
                "owners": crossed["owners"],
                "by_owner": crossed["scores"],
                "pooled": crossed["everyone"],
            },
        ),
    }
    return create_record("report.run_result", values)


def _migrate_owner_result(result: State, job: State) -> Record:
    explanation = result.get("explanation") or {}
    # An owner that could not train alone was compared with naive.
    verdicts = [
        item if result["trained_alone"] or item["verdict"] == "not tested" else _UNCOMPARED_VERDICT
        for item in result["verdicts"]
    ]
    values = {
        "scores": result["scores"],
        "verdicts": [create_record("evaluation.verdict", item) for item in verdicts],
        "row_counts": result["rows"],
        "is_trained_alone": result["trained_alone"],
        "has_personal_model": result["personalised"],
        "local_loss_curve": result["curve"],
        "feature_importance": result["importance"],
        "explanation": None,
        "report_data": get_task_migrations(job).migrate_report_data(result["evidence"], job),
    }
    if "masks" in explanation:
        values["explanation"] = networks.migrate_feature_masks(explanation)
    elif explanation.get("maps"):
        values["explanation"] = grid.migrate_maps(explanation["maps"])
    return create_record("report.owner_result", values)
