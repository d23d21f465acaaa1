"""The model registry: each finished run as a version of a named model, with access control."""

import logging
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from fastapi import HTTPException

from skerry.config import Job
from skerry.hub.database import HUB_ACTOR, ConflictError, HubDatabase
from skerry.hub.orm_models import MemberRow, RunRow, VersionRow
from skerry.hub.run_results import RunResultLostError, read_run_result
from skerry.hub.scheduler import Scheduler
from skerry.pipeline.experiment import ExperimentResult
from skerry.pipeline.run import Run
from skerry.protocol.jobs import parse_remote_job
from skerry.protocol.models import ModelVersion, get_model_name
from skerry.tasks import get_task_capabilities

log = logging.getLogger(__name__)

_MEMORIZATION_REASON = (
    "It answers its own training rows unlike similar ones, so its owners must review it."
)


@dataclass(eq=False)
class RegistryEntry:
    """A model version and the run that produced it."""

    row: VersionRow
    run: RunRow

    @cached_property
    def job(self) -> Job:
        return parse_remote_job(self.run.job)

    @property
    def metric(self) -> str:
        metric = get_task_capabilities(self.job).metric
        return f"relative_{metric}" if len(self.job.target) > 1 else metric

    @property
    def scores(self) -> dict[str, float]:
        """By setting. With several targets, they are relative to `naive` and so have no unit."""
        scores = self.row.scores
        if len(self.job.target) == 1:
            return scores
        naive = scores.get("naive")
        return {setting: score / naive for setting, score in scores.items()} if naive else {}

    def __str__(self) -> str:
        return f"{self.row.name} version {self.row.version}"

    def is_owned_by(self, member: MemberRow) -> bool:
        return member.role == "owner" and self.run.has_owner(member)

    def is_managed_by(self, member: MemberRow) -> bool:
        """Return whether `member` is the admin, an owner, or an author that is no outsider."""
        is_author = member.id == self.run.author_id and member.role != "outsider"
        return member.role == "admin" or is_author or self.is_owned_by(member)

    def list_pending_owners(self, agreed: list[str]) -> list[str]:
        return [name for name in self.run.owners if self.run.owner_ids[name] not in agreed]


def create_model_not_found_error(name: str, version: int | None = None) -> HTTPException:
    label = f"{name} version {version}" if version else name
    return HTTPException(
        404, f"You have no model {label} on this hub. `skerry models` lists yours."
    )


class ModelRegistry:
    """Caches all versions in memory, so that a prediction needs no database query."""

    def __init__(self, database: HubDatabase, scheduler: Scheduler) -> None:
        self._database, self._scheduler, self._lock = database, scheduler, threading.RLock()
        self._models: dict[str, list[RegistryEntry]] = {}
        runs = {run.id: run for run in database.list_runs(status="done")}
        for row in sorted(database.list_rows(VersionRow), key=lambda row: row.version):
            self._models.setdefault(row.name, []).append(RegistryEntry(row, runs[row.run]))
        self._processed_run_ids = {
            entry.run.id for entries in self._models.values() for entry in entries
        }
        self._damaged_mtimes: dict[str, float] = {}
        """By run id, the modification time of a result file that could not be read."""

    def iterate_entries(self) -> Iterator[RegistryEntry]:
        self._register_finished_runs()
        return (entry for _, entries in sorted(self._models.items()) for entry in entries)

    def get_entry(self, name: str, version: int | None = None) -> RegistryEntry:
        """Return `version` of model `name`. The default is the current version, else the last."""
        if len(self._models.get(name, ())) < (version or 1):
            self._register_finished_runs()
        if len(entries := self._models.get(name, [])) < (version or 1):
            raise create_model_not_found_error(name, version)
        return entries[version - 1] if version else self.get_current_entry(name) or entries[-1]

    def get_current_entry(self, name: str) -> RegistryEntry | None:
        promoted = self._list_promoted_entries(name)
        return promoted[-1] if promoted else None

    def load_run_result(self, entry: RegistryEntry) -> ExperimentResult:
        return read_run_result(self._scheduler.get_result_path(entry.run.id), entry.job)

    def describe_version(self, entry: RegistryEntry, member: MemberRow) -> ModelVersion:
        row, run, job = entry.row, entry.run, entry.job
        public_fields = ModelVersion(
            name=row.name,
            version=row.version,
            condition=row.condition,
            current=entry is self.get_current_entry(row.name),
            task=str(job.task),
            target=list(job.target),
            finished=datetime.fromtimestamp(row.finished, UTC),
            reason=row.reason,
        )
        if not entry.is_managed_by(member):
            return public_fields
        restricted_fields = {
            "run": run.id,
            "author": run.author,
            "owners": list(run.owners),
            "model": job.model,
            "metric": entry.metric,
            "scores": entry.scores,
        }
        return public_fields.model_copy(update=restricted_fields)

    def promote_version(self, member: MemberRow, name: str, version: int) -> None:
        with self._lock:
            entry = self._get_managed_entry(member, name, version)
            if entry.row.condition != "ready":
                raise ConflictError(f"{entry} is {entry.row.condition}, so it cannot be promoted.")
            last_promotion = max(other.row.promoted for other in self._models[name])
            self._update_entry(entry, member.name, "promoted", promoted=last_promotion + 1)

    def roll_back_promotion(self, member: MemberRow, name: str) -> None:
        with self._lock:
            entry = self._get_managed_entry(member, name, None)
            if len(self._list_promoted_entries(name)) < 2:
                raise ConflictError(f"No other version of {name} was promoted before this one.")
            self._update_entry(entry, member.name, "rolled back", promoted=0)

    def retire_version(self, member: MemberRow, name: str, version: int | None) -> None:
        """Retire `version` permanently. Calls go to the previously promoted version, if any."""
        with self._lock:
            entry = self.get_entry(name, version)
            if not entry.is_owned_by(member):
                entry = self._get_managed_entry(member, name, version)
            self._update_entry(
                entry, member.name, "retired", condition="retired", promoted=0, reason=""
            )

    def quarantine_version(self, entry: RegistryEntry, reason: str) -> None:
        with self._lock:
            if entry.row.condition == "ready":
                self._update_entry(
                    entry, HUB_ACTOR, "took offline", condition="offline", reason=reason, agreed=[]
                )

    def release_version(self, owner: MemberRow, name: str, version: int | None) -> list[str]:
        """Record `owner`'s consent to serve a held or offline version. Return pending owners."""
        with self._lock:
            entry = self.get_owned_entry(owner, name, version)
            if entry.row.condition not in ("held", "offline"):
                raise ConflictError(
                    f"{entry} is {entry.row.condition}, so there is nothing to review."
                )
            agreed = sorted({*entry.row.agreed, owner.id})
            changes = (
                {} if entry.list_pending_owners(agreed) else {"condition": "ready", "reason": ""}
            )
            self._update_entry(entry, owner.name, "released", agreed=agreed, **changes)
            return entry.list_pending_owners(agreed)

    def get_owned_entry(
        self, owner: MemberRow, name: str, version: int | None = None
    ) -> RegistryEntry:
        if not (entry := self.get_entry(name, version)).is_owned_by(owner):
            raise create_model_not_found_error(name, version)
        return entry

    def _get_managed_entry(
        self, member: MemberRow, name: str, version: int | None
    ) -> RegistryEntry:
        """Return `version` of `name` if `member` manages both it and the current version."""
        if not (entry := self.get_entry(name, version)).is_managed_by(member):
            raise create_model_not_found_error(name, version)
        if not (current := self.get_entry(name)).is_managed_by(member):
            raise ConflictError(
                f"Only the owners or the author of {current} can change what is served."
            )
        return entry

    def _list_promoted_entries(self, name: str) -> list[RegistryEntry]:
        promoted = (entry for entry in self._models.get(name, ()) if entry.row.promoted)
        return sorted(promoted, key=lambda entry: entry.row.promoted)

    def _update_entry(self, entry: RegistryEntry, actor: str, action: str, **changes: Any) -> None:
        entry.row = self._database.upsert_row(entry.row, actor, action, str(entry), **changes)

    def _register_finished_runs(self) -> None:
        with self._lock:
            new_runs = [
                run
                for run in self._database.list_runs(status="done")
                if run.id not in self._processed_run_ids
            ]
            paths = {run.id: self._scheduler.get_result_path(run.id) for run in new_runs}
            mtimes = {run: path.stat().st_mtime for run, path in paths.items() if path.exists()}
            # A run whose result is lost is retried, so it is registered once the file is restored.
            changed = [
                run
                for run in new_runs
                if run.id in mtimes and mtimes[run.id] != self._damaged_mtimes.get(run.id)
            ]
            for run in sorted(changed, key=lambda run: mtimes[run.id]):
                try:
                    experiment = read_run_result(paths[run.id], parse_remote_job(run.job))
                except RunResultLostError as error:
                    log.warning("%s", error)
                    self._damaged_mtimes[run.id] = mtimes[run.id]
                    continue
                if experiment.pipeline:
                    self._register_version(run, experiment, mtimes[run.id])
                self._processed_run_ids.add(run.id)

    def _register_version(self, run: RunRow, experiment: ExperimentResult, finished: float) -> None:
        job = parse_remote_job(run.job)
        name = get_model_name(job)
        # Only the same author or the same owners may add a version to an existing name.
        if (entries := self._models.get(name)) and not any(
            other.run.author_id == run.author_id or other.run.owner_ids == run.owner_ids
            for other in entries
        ):
            name = f"{name[:50]}-{run.id}"
        is_held = experiment.run_result.memorizing_owner_count > 0
        row = VersionRow(
            name=name,
            version=len(self._models.get(name, ())) + 1,
            run=run.id,
            finished=finished,
            condition="held" if is_held else "ready",
            reason=_MEMORIZATION_REASON if is_held else "",
            promoted=int(name not in self._models),
            scores=_compute_mean_scores(job, experiment),
            agreed=[],
        )
        row = self._database.upsert_row(
            row, HUB_ACTOR, "registered", f"{RegistryEntry(row, run)} {run.id}"
        )
        self._models.setdefault(name, []).append(RegistryEntry(row, run))


def _compute_mean_scores(job: Job, experiment: ExperimentResult) -> dict[str, float]:
    """Return the main metric by setting. Several targets' units differ, so use a geometric mean."""
    run_result = experiment.run_result
    if not run_result.scores:  # A private job publishes none.
        return {}
    # By setting and target. The first setting is `naive`.
    values = run_result.scores[get_task_capabilities(job).metric][..., 0]
    if len(job.target) > 1:
        values = values[:, values[0] > 0]
    if not values.size:
        return {}
    means = (values ** (1 / values.shape[1])).prod(1).tolist()
    shown = Run.from_results(job, experiment, {}).findings.settings
    return {
        setting: mean
        for setting, mean in zip(run_result.settings, means, strict=True)
        if setting in shown and math.isfinite(mean)
    }
