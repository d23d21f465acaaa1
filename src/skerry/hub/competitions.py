"""Competitions: owners open a model's task, and any member may submit an entry."""

import threading
import time
from datetime import UTC, datetime

from fastapi import HTTPException

from skerry.config import Job
from skerry.config.boosting import BoostingSettings
from skerry.config.custom_model import CustomModelSettings
from skerry.config.imputation import ImputationSettings
from skerry.config.training import TrainingSettings
from skerry.errors import SkerryError, format_list
from skerry.hub.database import ConflictError, HubDatabase
from skerry.hub.orm_models import CompetitionRow, EntryRow, MemberRow, RunRow
from skerry.hub.registry import ModelRegistry, RegistryEntry
from skerry.hub.scheduler import Scheduler
from skerry.inference import input_reader
from skerry.protocol.models import Competition, CompetitionEntry, CompetitionRules, get_served_score
from skerry.serving.limits import create_rate_limit_error
from skerry.storage.serialization import JsonObject

_SECONDS_PER_DAY = 86_400
_OWNER_SETTINGS = {"privacy", "epsilon", "delta", "clip", "sample_rate", "bounds"}
_MODEL_SETTINGS = {
    "model",
    *TrainingSettings.model_fields,
    *BoostingSettings.model_fields,
    *CustomModelSettings.model_fields,
}
ENTRANT_SETTINGS = _MODEL_SETTINGS - _OWNER_SETTINGS
_PUBLIC_TASK_SETTINGS = [
    "task",
    "target",
    "horizon",
    "lookback",
    "every",
    "threshold",
    "split",
    "privacy",
]
_PUBLIC_TASK_SETTINGS += ImputationSettings.model_fields


class CompetitionService:
    def __init__(
        self, database: HubDatabase, scheduler: Scheduler, registry: ModelRegistry
    ) -> None:
        self._database, self._scheduler, self._registry = database, scheduler, registry
        self._lock = threading.Lock()

    def open_competition(self, owner: MemberRow, name: str, rules: CompetitionRules) -> list[str]:
        """Record `owner`'s consent to open the current version's task. Return pending owners."""
        registry_entry = self._registry.get_owned_entry(owner, name)
        version, daily_limit = registry_entry.row.version, rules.daily
        with self._lock:
            previous = self._find_competition_row(name)
            previously_agreed = (
                previous.agreed
                if previous and (previous.version, previous.daily) == (version, daily_limit)
                else []
            )
            agreed = sorted({*previously_agreed, owner.id})
            row = CompetitionRow(name=name, version=version, daily=daily_limit, agreed=agreed)
            self._database.upsert_row(row, owner.name, "opened a competition", str(registry_entry))
        return registry_entry.list_pending_owners(agreed)

    def close_competition(self, owner: MemberRow, name: str) -> None:
        with self._lock:
            if not (row := self._find_competition_row(name)) or owner.id not in row.agreed:
                raise HTTPException(404, f"You have not opened a competition for {name}.")
            agreed = [owner_id for owner_id in row.agreed if owner_id != owner.id]
            self._database.upsert_row(row, owner.name, "closed a competition", name, agreed=agreed)

    def submit_entry(self, member: MemberRow, name: str, run_id: str, settings: JsonObject) -> None:
        with self._lock:
            row = self._find_competition_row(name)
            if not row or (registry_entry := self._get_registry_entry(row)).list_pending_owners(
                row.agreed
            ):
                raise HTTPException(404, f"No competition {name} is open on this hub.")
            if forbidden_settings := sorted(settings.keys() - ENTRANT_SETTINGS):
                raise SkerryError(
                    "An entry chooses only its model and training. "
                    f"Leave out {format_list(forbidden_settings)}."
                )
            member_runs = [
                entry_run
                for entry_run in self._list_entry_runs(name)
                if entry_run.author_id == member.id
            ]
            if run_id in (entry_run.id for entry_run in member_runs):
                return
            submission_times = [
                entry_run.submitted
                for entry_run in member_runs
                if entry_run.submitted > time.time() - _SECONDS_PER_DAY
            ]
            if len(submission_times) >= row.daily:
                retry_seconds = submission_times[-row.daily] + _SECONDS_PER_DAY - time.time()
                raise create_rate_limit_error(
                    f"{name} takes {row.daily} entries a day from each member.", retry_seconds
                )
            if self._database.find_run(run_id):
                raise ConflictError(f"There is already a run {run_id}.")
            # Jobs select nodes by name, and a new member with a reused name has not consented.
            if revoked := sorted(
                registry_entry.run.owners.keys()
                & self._database.find_revoked_members(registry_entry.run)
            ):
                raise ConflictError(
                    f"{name} takes no more entries: {format_list(revoked)} was revoked."
                )
            task_settings = {
                key: value
                for key, value in registry_entry.run.job.items()
                if key not in {*ENTRANT_SETTINGS, "reference"}
            }
            task_settings |= {
                "name": name,
                "nodes": list(registry_entry.run.owners),
                "download": False,
                "beside": [],
            }
            self._scheduler.submit_run(run_id, member, {**task_settings, **settings})
            entry = EntryRow(run=run_id, name=name, version=row.version)
            self._database.upsert_row(entry, member.name, "entered", f"{name} {run_id}")

    def list_competitions(self, member: MemberRow) -> list[Competition]:
        scores = {
            registry_entry.run.id: registry_entry.scores
            for registry_entry in self._registry.iterate_entries()
        }
        competitions = []
        for row in sorted(self._database.list_rows(CompetitionRow), key=lambda row: row.name):
            registry_entry = self._get_registry_entry(row)
            if registry_entry.list_pending_owners(row.agreed) and not registry_entry.is_managed_by(
                member
            ):
                continue
            metric = registry_entry.metric
            entries = [
                CompetitionEntry(
                    run=run.id,
                    author=self._database.format_member(run.author_id),
                    submitted=datetime.fromtimestamp(run.submitted, UTC),
                    model=run.job.get("model", Job().model),
                    status=run.status,
                    score=get_served_score(scores.get(run.id, {})),
                )
                for run in self._list_entry_runs(row.name, row.version)
                if run.status == "done"
                or run.author_id == member.id
                or registry_entry.is_managed_by(member)
            ]
            sign = -1 if metric == "auc" else 1
            entries.sort(key=lambda entry: (entry.score is None, sign * (entry.score or 0)))
            competitions.append(
                Competition(
                    name=row.name,
                    daily=row.daily,
                    waiting_for=registry_entry.list_pending_owners(row.agreed),
                    task={
                        key: registry_entry.run.job[key]
                        for key in _PUBLIC_TASK_SETTINGS
                        if registry_entry.run.job.get(key)
                    },
                    columns=input_reader.get_expected_column_types(registry_entry.job),
                    metric=metric,
                    baseline=get_served_score(registry_entry.scores),
                    entries=entries,
                )
            )
        return competitions

    def _find_competition_row(self, name: str) -> CompetitionRow | None:
        return next(iter(self._database.list_rows(CompetitionRow, name=name)), None)

    def _get_registry_entry(self, row: CompetitionRow) -> RegistryEntry:
        return self._registry.get_entry(row.name, row.version)

    def _list_entry_runs(self, name: str, version: int | None = None) -> list[RunRow]:
        rows = self._database.list_rows(EntryRow, name=name)
        run_ids = {row.run for row in rows if version in (None, row.version)}
        return [run for run in self._database.list_runs() if run.id in run_ids]
