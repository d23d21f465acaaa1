"""The registry, keys, sharing, usage and competitions. Predictions are in skerry.serving.api."""

from fastapi import APIRouter

from skerry.hub.auth import AnyMember, HubDependency, InternalMember, OwnerMember
from skerry.protocol.messages import JobSubmission, MemberName, RunId
from skerry.protocol.models import (
    Competition,
    CompetitionRules,
    ConsentStatus,
    ModelName,
    ModelVersion,
    Month,
    ShareRequest,
    TokenResponse,
    UsageRecord,
    VersionNumber,
)

router = APIRouter(tags=["models"])


@router.get("/models")
def list_versions(member: AnyMember, hub: HubDependency) -> list[ModelVersion]:
    """List the model versions that the member manages, or that are shared with it."""
    return hub.models.list_visible_versions(member)


@router.post("/models/{name}/promote", status_code=204)
def promote_version(
    member: InternalMember, hub: HubDependency, name: ModelName, version: VersionNumber
) -> None:
    """Make `version` the default for requests that specify no version."""
    hub.models.registry.promote_version(member, name, version)


@router.post("/models/{name}/rollback", status_code=204)
def roll_back_promotion(member: InternalMember, hub: HubDependency, name: ModelName) -> None:
    """Undo the last promotion."""
    hub.models.registry.roll_back_promotion(member, name)


@router.post("/models/{name}/retire", status_code=204)
def retire_version(
    member: InternalMember, hub: HubDependency, name: ModelName, version: VersionNumber
) -> None:
    """Permanently stop serving `version`."""
    hub.models.registry.retire_version(member, name, version)


@router.post("/models/{name}/release")
def release_version(
    owner: OwnerMember, hub: HubDependency, name: ModelName, version: VersionNumber
) -> ConsentStatus:
    """Consent to serving a `version` that is held or offline."""
    return ConsentStatus(waiting_for=hub.models.registry.release_version(owner, name, version))


@router.post("/models/{name}/key")
def create_api_key(member: AnyMember, hub: HubDependency, name: ModelName) -> TokenResponse:
    """Create an API key for this model only. It replaces the member's previous key for it."""
    return TokenResponse(token=hub.models.rotate_api_key(member, name))


@router.delete("/models/{name}/key", status_code=204)
def revoke_api_key(member: AnyMember, hub: HubDependency, name: ModelName) -> None:
    hub.models.rotate_api_key(member, name, void=True)


@router.put("/models/{name}/shares/{member}")
def grant_share(
    owner: OwnerMember,
    hub: HubDependency,
    name: ModelName,
    member: MemberName,
    share_request: ShareRequest,
) -> ConsentStatus:
    """Consent to share a model with `member`. All owners must set the same quota and price."""
    return ConsentStatus(
        waiting_for=hub.models.sharing.grant_share(owner, name, member, share_request)
    )


@router.delete("/models/{name}/shares/{member}", status_code=204)
def revoke_share(
    owner: OwnerMember, hub: HubDependency, name: ModelName, member: MemberName
) -> None:
    hub.models.sharing.revoke_share(owner, name, member)


@router.get("/usage")
def list_usage(
    member: AnyMember, hub: HubDependency, month: Month | None = None
) -> list[UsageRecord]:
    """List the member's own usage, and all usage of the models that it manages."""
    return hub.models.sharing.list_usage(member, month)


@router.get("/competitions")
def list_competitions(member: AnyMember, hub: HubDependency) -> list[Competition]:
    """List the competitions, each with its task, columns and leaderboard."""
    return hub.models.competitions.list_competitions(member)


@router.put("/competitions/{name}")
def open_competition(
    owner: OwnerMember, hub: HubDependency, name: ModelName, rules: CompetitionRules
) -> ConsentStatus:
    """Consent to a competition on a model's task. It opens once all its owners consent."""
    return ConsentStatus(waiting_for=hub.models.competitions.open_competition(owner, name, rules))


@router.delete("/competitions/{name}", status_code=204)
def close_competition(owner: OwnerMember, hub: HubDependency, name: ModelName) -> None:
    hub.models.competitions.close_competition(owner, name)


@router.put("/competitions/{name}/entries/{run}", status_code=204)
def submit_entry(
    member: AnyMember, hub: HubDependency, name: ModelName, run: RunId, entry: JobSubmission
) -> None:
    """Submit model and training settings as the run `run`. Owners approve it like any job."""
    hub.models.competitions.submit_entry(member, name, run, entry.job)
