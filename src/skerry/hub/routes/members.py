"""Invites, members and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request

from skerry.client.profile import Invite
from skerry.hub.auth import (
    AdminMember,
    AnyMember,
    BearerCredentials,
    HubContext,
    HubDependency,
    InternalMember,
    create_unauthorized_error,
)
from skerry.hub.database import ConflictError
from skerry.hub.orm_models import MemberRow
from skerry.protocol.messages import AuditEvent, InviteRequest, JoinRequest, Member, MemberName
from skerry.protocol.models import TokenResponse

router = APIRouter(tags=["members"])


@router.post("/invites")
def create_invite(admin: AdminMember, hub: HubDependency, invite_request: InviteRequest) -> Invite:
    """Create a single-use invite. It replaces any unused invite for the same name."""
    token = hub.database.create_invite(admin.name, invite_request)
    name, role = invite_request.name, invite_request.role
    return Invite(url=hub.url, authority=hub.authority, name=name, role=role, token=token)


def _authenticate_invite(hub: HubDependency, bearer: BearerCredentials) -> str:
    if not hub.database.find_member_by_invite(bearer.credentials):
        raise create_unauthorized_error("invite")
    return bearer.credentials


@router.post("/join", status_code=204)
def redeem_invite(
    token: Annotated[str, Depends(_authenticate_invite)],
    hub: HubDependency,
    join_request: JoinRequest,
) -> None:
    """Redeem the invite in the bearer token, and register the member's own credential."""
    hub.database.redeem_invite(token, join_request)


@router.get("/me")
async def get_current_member(member: AnyMember, hub: HubDependency) -> Member:
    return _describe_member(hub, member)


@router.post("/signin")
async def issue_signin_code(member: AnyMember, request: Request) -> TokenResponse:
    """Return a single-use sign-in code for the web pages, valid for five minutes."""
    return TokenResponse(token=request.app.state.sessions.issue_signin_code(member))


@router.get("/members")
def list_members(member: InternalMember, hub: HubDependency) -> list[Member]:
    """List all members for an admin, and only the owners for other roles."""
    is_admin = member.role == "admin"
    return [
        _describe_member(hub, row)
        for row in hub.database.list_members()
        if is_admin or row.role == "owner"
    ]


@router.delete("/members/{name}", status_code=204)
def revoke_member(admin: AdminMember, hub: HubDependency, name: MemberName) -> None:
    """Revoke a member's credential or invite, and cancel its unfinished runs."""
    if name == admin.name:
        raise ConflictError("An admin cannot revoke itself.")
    if not hub.database.revoke_member(admin.name, name):
        raise HTTPException(404, f"This hub has no member {name!r}.")
    hub.scheduler.cancel_member_runs(name)


@router.get("/audit")
def list_audit_events(
    _: AdminMember, hub: HubDependency, after: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> list[AuditEvent]:
    """List up to 1,000 audit events whose id is greater than `after`."""
    return [
        AuditEvent.model_validate(row, from_attributes=True)
        for row in hub.database.list_events(after)
    ]


def _describe_member(hub: HubContext, row: MemberRow) -> Member:
    is_online = hub.task_queue.is_online(row.name)
    return Member(name=row.name, role=row.role, standing=row.standing, online=is_online)
