"""Request body timeouts, response metrics, authentication and role-based authorization."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skerry.hub.database import HubDatabase
from skerry.hub.model_service import HubModelService
from skerry.hub.orm_models import MemberRow
from skerry.hub.scheduler import Scheduler
from skerry.hub.task_queue import TaskQueue
from skerry.protocol.messages import Role
from skerry.serving.connection_limit import assign_connection

_BODY_TIMEOUT_SECONDS = 5  # for a whole message; an upload may stall for six times as long


@dataclass(frozen=True)
class HubContext:
    url: str
    authority: str
    database: HubDatabase
    task_queue: TaskQueue
    scheduler: Scheduler
    models: HubModelService


class RequestMonitorMiddleware:
    """Responds with HTTP 408 to a stalled request body, and counts responses by status."""

    def __init__(self, app: ASGIApp, response_counter: Counter) -> None:
        self._app, self._response_counter = app, response_counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_upload = scope["path"].endswith(("/reply", "/predict")) or scope["path"].startswith(
            "/v1/images/"
        )
        clock = asyncio.get_running_loop().time
        deadline: float | None = clock() + _BODY_TIMEOUT_SECONDS

        async def receive_with_timeout() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(
                    clock() + 6 * _BODY_TIMEOUT_SECONDS if is_upload and deadline else deadline
                ):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "Timed out while reading the request body.") from None
            deadline = deadline if message.get("more_body") else None
            return message

        async def send_and_count_response(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._response_counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive_with_timeout, send_and_count_response)


async def _get_hub(request: Request) -> HubContext:
    return request.app.state.hub


HubDependency = Annotated[HubContext, Depends(_get_hub)]
BearerCredentials = Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]


def create_unauthorized_error(token_type: str) -> HTTPException:
    reason = (
        f"The hub does not know this {token_type}, or has revoked it. Ask its admin for an invite."
    )
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})


def _require_roles(*roles: Role) -> Any:
    async def authorize_member(request: Request, bearer: BearerCredentials) -> MemberRow:
        member = request.app.state.hub.database.find_member_by_token(bearer.credentials)
        if member is None:
            raise create_unauthorized_error("credential")
        assign_connection(request, member.id)
        if member.role not in roles:
            reason = (
                f"{member.name} is an {member.role}, and this takes an {' or an '.join(roles)}."
            )
            raise HTTPException(403, reason)
        return member

    return Depends(authorize_member)


AdminMember = Annotated[MemberRow, _require_roles("admin")]
OwnerMember = Annotated[MemberRow, _require_roles("owner")]
InternalMember = Annotated[MemberRow, _require_roles("admin", "owner", "analyst")]
AnyMember = Annotated[MemberRow, _require_roles("admin", "owner", "analyst", "outsider")]
