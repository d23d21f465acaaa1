"""The routes that describe and call a model."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from skerry.data.grids.writer import NETCDF_MEDIA_TYPE
from skerry.errors import collect_notes
from skerry.inference.distribution_request import apply_distribution_request
from skerry.protocol.models import (
    ARROW_MEDIA_TYPE,
    ModelName,
    ModelSchema,
    VersionNumber,
    encode_notes_header,
)
from skerry.serving import codecs
from skerry.serving.limits import RateLimiter, ServingLimits, enforce_size_limit
from skerry.serving.model_cache import LoadedModel

_BODY_TIMEOUT_SECONDS = 120  # for the whole body
_MAX_SMALL_BODY_BYTES = 2**18
_REQUEST_BODY_SCHEMA = {
    "content": {
        codecs.JSON_MEDIA_TYPE: {"schema": {"type": "array", "items": {"type": "object"}}},
        codecs.CSV_MEDIA_TYPE: {"schema": {"type": "string"}},
        ARROW_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}},
        NETCDF_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}},
    }
}


@dataclass
class PredictionCall:
    model: LoadedModel
    row_count: int = 0
    """The input row count, set after the prediction succeeds."""


class ModelService(ABC):
    """Authentication and model lookup. An application stores one as `state.model_service`."""

    def __init__(self, limits: ServingLimits) -> None:
        self.limits, self.rate_limiter = limits, RateLimiter(limits.max_calls)
        # Large bodies have a separate thread limiter, so small requests never queue behind them.
        self._thread_limiters = CapacityLimiter(4), CapacityLimiter(2)

    @abstractmethod
    def authenticate_key(self, key: str) -> Any:
        """Return the caller for `key`, which has a `name`, or None. Must not block."""

    @abstractmethod
    def get_model(self, caller: Any, name: str, version: int | None) -> LoadedModel:
        """Return the model `name` at `version`, or raise if `caller` has no access to it."""

    @abstractmethod
    def track_call(
        self, caller: Any, name: str, version: int | None
    ) -> AbstractContextManager[PredictionCall]:
        """Look up a model like `get_model`, and count the call against `caller`'s quota."""

    def describe_model(self, caller: Any, name: str, version: int | None) -> ModelSchema:
        return self.get_model(caller, name, version).schema

    async def run_in_thread[T](self, body_size: int, function: Callable[[], T]) -> T:
        return await to_thread.run_sync(
            function, limiter=self._thread_limiters[body_size > _MAX_SMALL_BODY_BYTES]
        )


async def _authenticate_caller(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
) -> Any:
    if caller := request.app.state.model_service.authenticate_key(bearer.credentials):
        return caller
    raise HTTPException(401, "This key is unknown or revoked.", {"WWW-Authenticate": "Bearer"})


AuthenticatedCaller = Annotated[Any, Depends(_authenticate_caller)]
OwnerQuery = Annotated[str | None, Query(min_length=1, max_length=200)]
NumbersQuery = Annotated[list[str] | None, Query(description="Comma-separated numbers.")]

router = APIRouter(prefix="/models", tags=["predictions"])


@router.get("/{name}")
async def get_model_schema(
    caller: AuthenticatedCaller,
    request: Request,
    name: ModelName,
    version: VersionNumber | None = None,
) -> ModelSchema:
    """Return a model's input columns and job settings."""
    service: ModelService = request.app.state.model_service
    with service.rate_limiter.acquire_slot(caller.name):
        return await service.run_in_thread(0, lambda: service.describe_model(caller, name, version))


@router.post(
    "/{name}/predict",
    max_body_size=2**40,  # The handler has the real limit, and names it.
    response_class=Response,
    openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA},
)
async def predict(
    caller: AuthenticatedCaller,
    request: Request,
    name: ModelName,
    version: VersionNumber | None = None,
    owner: OwnerQuery = None,
    quantiles: NumbersQuery = None,
    exceedance: NumbersQuery = None,
) -> Response:
    """Predict from raw rows, like `skerry predict`. `Accept` selects the response format.

    A model with NWP takes a JSON object with `rows`, `nwp` and optionally `site_metadata`.
    `quantiles` and `exceedance` replace those of the model's job.

    A grid model takes and returns NetCDF. Notes on the input are in the `Skerry-Notes` header.
    """
    service: ModelService = request.app.state.model_service

    def build_response() -> Response:
        with service.track_call(caller, name, version) as call, collect_notes() as notes:
            model = call.model
            media_type = request.headers.get("content-type", codecs.JSON_MEDIA_TYPE)
            headers = {"Skerry-Version": str(model.version)}
            job = apply_distribution_request(model.predictor.job, quantiles, exceedance)
            if model.predictor.task.capabilities.is_gridded:
                from skerry.serving import grids

                content, call.row_count = grids.predict_from_netcdf(
                    model.predictor, body, media_type, owner, service.limits
                )
                return Response(
                    content, 200, headers | encode_notes_header(notes), NETCDF_MEDIA_TYPE
                )
            frame, call.row_count = model.predict_from_body(
                body, media_type, owner, service.limits, job
            )
        content, media_type = codecs.encode_predictions(frame, request.headers.get("accept", ""))
        if media_type == codecs.JSON_MEDIA_TYPE:
            envelope = json.dumps({"model": model.name, "version": model.version, "notes": notes})
            content = b'%s, "predictions": %s}' % (envelope[:-1].encode(), content)
        return Response(content, 200, headers | encode_notes_header(notes), media_type)

    with service.rate_limiter.acquire_slot(caller.name):
        body = await _read_body(request, int(service.limits.max_body_mb * 1e6))
        # A grid rollout is expensive even for a small body, so it counts as a large request.
        return await service.run_in_thread(
            len(body) + _MAX_SMALL_BODY_BYTES * body.startswith(codecs.NETCDF_SIGNATURES),
            build_response,
        )


async def _read_body(request: Request, max_bytes: int) -> bytes:
    content_length = request.headers.get("content-length", "")
    enforce_size_limit(
        "bytes in its body", int(content_length) if content_length.isdecimal() else 0, max_bytes
    )
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                enforce_size_limit("bytes in its body", size := size + len(chunk), max_bytes)
    except TimeoutError:
        raise HTTPException(408, "Timed out while reading the request body.") from None
    return b"".join(chunks)
