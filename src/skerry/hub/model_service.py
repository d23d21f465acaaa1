"""The hub's prediction service: API keys, the model cache and access control."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from skerry.client.profile import generate_token
from skerry.hub.competitions import CompetitionService
from skerry.hub.database import ConflictError, HubDatabase
from skerry.hub.orm_models import KeyRow, MemberRow
from skerry.hub.registry import ModelRegistry, RegistryEntry, create_model_not_found_error
from skerry.hub.scheduler import Scheduler
from skerry.hub.sharing import SharingService
from skerry.inference.predictor import Predictor
from skerry.protocol.messages import compute_digest
from skerry.protocol.models import ModelSchema, ModelVersion
from skerry.serving.api import ModelService, PredictionCall
from skerry.serving.determinism_check import NondeterministicModelError
from skerry.serving.limits import ServingLimits
from skerry.serving.model_cache import LoadedModel, ModelCache


@dataclass(frozen=True)
class Caller:
    member: MemberRow
    model_name: str | None = None
    """The model that the caller's API key is restricted to, if any."""

    @property
    def name(self) -> str:
        """The key under which the caller is rate-limited."""
        return self.member.id


class HubModelService(ModelService):
    def __init__(self, database: HubDatabase, scheduler: Scheduler, limits: ServingLimits) -> None:
        super().__init__(limits)
        self._database, self.model_cache = database, ModelCache(limits.warm_models)
        self.registry = ModelRegistry(database, scheduler)
        self.sharing = SharingService(database, self.registry)
        self.competitions = CompetitionService(database, scheduler, self.registry)
        self._callers_by_digest = {
            row.digest: Caller(member, row.name)
            for row in database.list_rows(KeyRow)
            if row.digest and (member := database.find_member_by_credential(row.credential))
        }

    def authenticate_key(self, key: str) -> Caller | None:
        if member := self._database.find_member_by_token(key):
            return Caller(member)
        caller = self._callers_by_digest.get(compute_digest(key))
        return caller if caller and self._database.is_active(caller.member) else None

    def get_model(self, caller: Caller, name: str, version: int | None) -> LoadedModel:
        return self._get_loaded_model(self._get_servable_entry(caller, name, version))

    def describe_model(self, caller: Caller, name: str, version: int | None) -> ModelSchema:
        entry = self._get_servable_entry(caller, name, version)
        owners = self.registry.describe_version(entry, caller.member).owners
        return self._get_loaded_model(entry).schema.model_copy(update={"owners": owners})

    @contextmanager
    def track_call(
        self, caller: Caller, name: str, version: int | None
    ) -> Iterator[PredictionCall]:
        entry = self._get_servable_entry(caller, name, version)
        call = PredictionCall(self._get_loaded_model(entry))
        try:
            with self.sharing.meter_call(entry, caller.member, call):
                yield call
        except NondeterministicModelError as error:
            self.registry.quarantine_version(entry, str(error))
            self.model_cache.evict_model(entry.run.id)
            raise

    def list_visible_versions(self, member: MemberRow) -> list[ModelVersion]:
        allowed = (
            entry
            for entry in self.registry.iterate_entries()
            if self.sharing.has_access(entry, member)
        )
        return [self.registry.describe_version(entry, member) for entry in allowed]

    def rotate_api_key(self, member: MemberRow, name: str, *, void: bool = False) -> str:
        """Replace `member`'s key for model `name`, or only revoke it if `void`. Return the key."""
        if not self.sharing.has_access(self.registry.get_entry(name), member):
            raise create_model_not_found_error(name)
        token = generate_token()
        row = KeyRow(
            credential=member.credential, name=name, digest=None if void else compute_digest(token)
        )
        row = self._database.upsert_row(
            row, member.name, "voided a key" if void else "made a key", name
        )
        for digest, caller in list(self._callers_by_digest.items()):
            if (caller.member.id, caller.model_name) == (member.id, name):
                self._callers_by_digest.pop(digest, None)
        if row.digest:
            self._callers_by_digest[row.digest] = Caller(member, name)
        return token

    def _get_servable_entry(self, caller: Caller, name: str, version: int | None) -> RegistryEntry:
        entry = self.registry.get_entry(name, version)
        if caller.model_name not in (None, name) or not self.sharing.has_access(
            entry, caller.member
        ):
            raise create_model_not_found_error(name, version)
        if entry.row.condition != "ready":
            raise ConflictError(f"{entry} is {entry.row.condition}. {entry.row.reason}".strip())
        if not version and not entry.row.promoted:
            raise ConflictError(
                f"No version of {name} is promoted. Promote one, or name a version."
            )
        return entry

    def _get_loaded_model(self, entry: RegistryEntry) -> LoadedModel:
        def load_model() -> LoadedModel:
            predictor = Predictor(entry.job, self.registry.load_run_result(entry).pipeline, {})
            return LoadedModel(entry.row.name, entry.row.version, predictor)

        return self.model_cache.get_or_load(entry.run.id, load_model)
