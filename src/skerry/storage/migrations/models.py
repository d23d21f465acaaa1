"""Models of format 1, which release 0.1.0 stored as dicts."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from skerry.storage.migrations import estimators, grid, series, tables
from skerry.storage.records import Record, create_record
from skerry.storage.serialization import (
    State,
    deduplicate_state,
    read_state,
    restore_deduplicated_state,
)

_TASK_MIGRATIONS = {"regress": tables, "classify": tables, "grid": grid}
_PROBABILITIES_BY_BOUND = {"lower_95": 0.025, "lower_80": 0.1, "upper_80": 0.9, "upper_95": 0.975}
_CHANGED_NAME_PATTERN = (
    r"(?=.*(precip|rain|snowfall))"
    r".*(cum|\d ?h|\w(precip|rainfall|snowfall)|(daily|hourly|total)rain|prob|cover|type|rate)"
)
_SUMMED_PATTERN = r"\b(rain(fall)?|precip\w*|snowfall)\b"
_MEAN_PATTERN = r"\b(rate|intensity|prob\w*|type|form|cum\w*|accum\w*|flag|code|water)\b"
_EXTREME_PATTERN = r"\b(m(ax|in)(im\w+)?|gust)\b"


def get_task_migrations(job: State) -> ModuleType:
    return _TASK_MIGRATIONS.get(job["task"], series)


def migrate_pipeline(fit: State, job: State) -> Record | None:
    """Return the fitted pipeline, or None if the hub withheld its weights."""
    if "withheld" in fit:
        return None
    values = {
        "preprocessor": get_task_migrations(job).migrate_preprocessor(fit["plan"], job),
        "model": estimators.migrate_model(fit["model"], job),
        "calibration": _migrate_calibration(fit.get("errors", {})),
    }
    return create_record("inference.fitted_pipeline", values)


def _migrate_calibration(errors: State) -> Record:
    """`errors` has, for each bound of the two intervals, a scaled error by output or group."""
    table = None
    if errors:
        quantiles = np.stack([errors[bound] for bound in _PROBABILITIES_BY_BOUND], -1)[:, None]
        probabilities = np.array(list(_PROBABILITIES_BY_BOUND.values()))
        values = {"probabilities": probabilities, "quantiles": quantiles}
        table = create_record("evaluation.error_table", values)
    return create_record("evaluation.calibration", {"table": table})


def _pin_aggregations(job: State) -> State:
    """Return `job` with 0.1.0's aggregation of the precipitation names that now get another."""
    pinned = []
    for name in () if job.get("domain") else (*job["target"], *(job.get("inputs") or ())):
        text = re.sub(r"[(\[].*?[)\]]", "", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name))
        words = " ".join(re.findall(r"[^\W_]+", text.lower()))
        if re.search(_CHANGED_NAME_PATTERN, words) and not re.search(_EXTREME_PATTERN, words):
            is_summed = re.search(_SUMMED_PATTERN, words) and not re.search(_MEAN_PATTERN, words)
            pinned.append(f"{name}={'sum' if is_summed else 'mean'}")
    return {**job, "aggregate": [*pinned, *job.get("aggregate", ())]} if pinned else job


def migrate_model_files(
    directory: Path, manifest: State, shared: State, owners: Iterable[State]
) -> tuple[State, State, list[State]]:
    """Return the manifest and the shared and owners' states of `directory`, as in format 2."""
    job = _pin_aggregations(manifest["job"])
    pipeline: Any = migrate_pipeline(shared, job)
    owner_states = []
    for state in owners:
        restored = restore_deduplicated_state(state["model"], shared["model"])
        model = deduplicate_state(estimators.migrate_model(restored, job), pipeline.model)
        personal = create_record("inference.personal_model", {"model": model})
        owner_states.append({"owner": state["owner"], "model": personal})
    node_owner = manifest["home"] if "home" in manifest else _infer_node_owner(directory.parent)
    return {"job": job, "node_owner": node_owner}, {"pipeline": pipeline}, owner_states


def read_shared_model(run_directory: Path) -> Any:
    """Return the shared model of a saved run of any format."""
    state = read_state(run_directory / "model" / "shared" / "model.safetensors")
    if "pipeline" not in state:
        job = json.loads((run_directory / "model" / "model.json").read_bytes())["job"]
        state = {"pipeline": migrate_pipeline(state, job)}
    if state["pipeline"] is None:
        raise ValueError("the run holds no weights")
    return state["pipeline"].model


def _infer_node_owner(run_directory: Path) -> str | None:
    """Only a node has the result of one owner among several."""
    if not (path := run_directory / "findings.safetensors").exists():
        return None
    findings = read_state(path)
    owners = list(findings["results"])
    return owners[0] if len(owners) == 1 < len(findings["outcome"]["owners"]) else None
