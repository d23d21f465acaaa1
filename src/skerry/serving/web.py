"""The listening socket, base application and error responses of every Skerry server."""

import logging
import socket
from collections.abc import Mapping
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from skerry.errors import SkerryError
from skerry.protocol.messages import MAX_MESSAGE_BYTES, ErrorResponse, sanitize_text
from skerry.serving import api
from skerry.serving.connection_limit import assign_connection
from skerry.storage.checkpoints import CheckpointStorageError

log = logging.getLogger(__name__)


def create_base_app(title: str, statuses: Mapping[type, int]) -> FastAPI:
    """Create an application that maps a SkerryError to its type's status in `statuses`, or 422."""

    async def handle_error(_: Request, error: Exception) -> JSONResponse:
        detail = str(error)
        if isinstance(error, RequestValidationError):
            detail = " ".join(
                f"Bad {issue['loc'][-1]}: {issue['msg']}." for issue in error.errors()[:5]
            )
        elif isinstance(error, CheckpointStorageError):
            log.warning("%s", error)
            detail = "It cannot use its database. Its log says why."
        status_by_type = {CheckpointStorageError: 503, ClientDisconnect: 400, **statuses}
        status = next(
            (status_by_type[base] for base in type(error).__mro__ if base in status_by_type), 422
        )
        headers = {"Retry-After": "60"} if status == 429 else None
        code = {"code": error.code} if isinstance(error, SkerryError) and error.code else {}
        return JSONResponse({"detail": sanitize_text(detail[:2000]), **code}, status, headers)

    # The interactive docs would load scripts from elsewhere.
    app = FastAPI(
        title=title,
        version=version("skerry"),
        max_body_size=MAX_MESSAGE_BYTES,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse}, 503: {"model": ErrorResponse}},
    )
    for error_type in SkerryError, RequestValidationError, ClientDisconnect:
        app.add_exception_handler(error_type, handle_error)
    return app


def add_prediction_routes(app: FastAPI) -> None:
    async def assign_connection_to_caller(
        request: Request, caller: api.AuthenticatedCaller
    ) -> None:
        assign_connection(request, caller.name)

    app.include_router(
        api.router, prefix="/v1", dependencies=[Depends(assign_connection_to_caller)]
    )


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SkerryError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
