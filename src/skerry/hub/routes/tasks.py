"""Routes for nodes: poll for a task, then reply to it or reject it."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from skerry.hub.auth import HubContext, HubDependency, OwnerMember, create_unauthorized_error
from skerry.hub.replies import BodyReader, receive_reply
from skerry.hub.task_queue import PendingTask
from skerry.protocol.messages import MAX_ARRAY_BYTES, MAX_MESSAGE_BYTES, Hex256, TaskRejection

_CHUNK_BYTES = 2**18
_BINARY_MEDIA_TYPE = "application/octet-stream"
_BINARY_BODY_SCHEMA = {
    "content": {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
}
_NEXT_TASK_RESPONSES: dict[int | str, Any] = {
    200: _BINARY_BODY_SCHEMA,
    204: {"description": "No task was available before the timeout."},
}

WaitSeconds = Annotated[float, Query(ge=0, le=30)]

router = APIRouter(prefix="/tasks", tags=["tasks"])


@router.get("", response_class=Response, responses=_NEXT_TASK_RESPONSES)
async def get_next_task(node: OwnerMember, hub: HubDependency, wait: WaitSeconds = 0) -> Response:
    """Return the node's next task and its packed arguments, waiting up to `wait` seconds."""
    # The member may have been revoked during a reply's upload, and its name reused.
    if not hub.database.is_active(node):
        raise create_unauthorized_error("credential")
    polled = await hub.task_queue.poll_task(node.name, wait)
    if polled is None:
        return Response(status_code=204)
    header, args = polled[0].to_framed_bytes(), memoryview(polled[1])
    if len(args) <= _CHUNK_BYTES:
        return Response(header + args, media_type=_BINARY_MEDIA_TYPE)

    async def iterate_chunks() -> AsyncIterator[bytes | memoryview]:
        yield header
        for start in range(0, len(args), _CHUNK_BYTES):
            yield args[start : start + _CHUNK_BYTES]

    return StreamingResponse(
        iterate_chunks(), 200, {"Content-Length": str(len(header) + len(args))}, _BINARY_MEDIA_TYPE
    )


@router.put(
    "/{task}/reply",
    max_body_size=MAX_MESSAGE_BYTES + MAX_ARRAY_BYTES,
    response_class=Response,
    responses=_NEXT_TASK_RESPONSES,
    openapi_extra={"requestBody": _BINARY_BODY_SCHEMA},
)
async def submit_reply(
    node: OwnerMember, hub: HubDependency, task: Hex256, request: Request, wait: WaitSeconds = 0
) -> Response:
    """Accept a reply to `task`, and return the next task.

    The body is masked arrays for a sum, or packed state for any other task.
    """
    pending_task = _get_pending_task(hub, task, node.name)
    try:
        await receive_reply(pending_task, node.name, BodyReader(request.stream()))
    except ValueError as error:
        reason = f"The reply from {node.name} was not used: {error}."
        hub.task_queue.complete_task(pending_task, node.name, reason)
        raise HTTPException(400, reason) from None
    hub.task_queue.complete_task(pending_task, node.name)
    del pending_task  # Release the accumulated sum before the long poll.
    return await get_next_task(node, hub, wait)


@router.put("/{task}/refusal", status_code=204)
async def reject_task(
    node: OwnerMember, hub: HubDependency, task: Hex256, rejection: TaskRejection
) -> None:
    """Reject `task`, which fails its run with the given reason."""
    hub.task_queue.complete_task(
        _get_pending_task(hub, task, node.name), node.name, f"{node.name}: {rejection.reason}"
    )


def _get_pending_task(hub: HubContext, task: str, owner: str) -> PendingTask:
    if pending_task := hub.task_queue.find_pending_task(task, owner):
        return pending_task
    raise HTTPException(404, "No such task is waiting for you.")
