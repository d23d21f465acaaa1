"""Upload and download of jobs' container images."""

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

from skerry.hub.auth import HubDependency, InternalMember, OwnerMember
from skerry.hub.database import ConflictError
from skerry.protocol.messages import Hex256
from skerry.sandbox import get_cache_directory, images

_MAX_STORED_BYTES = 2**35
_BINARY_MEDIA_TYPE = "application/octet-stream"
_BINARY_BODY_SCHEMA = {
    "content": {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
}

router = APIRouter(prefix="/images", tags=["images"])


@router.put(
    "/{digest}",
    status_code=204,
    max_body_size=images.MAX_ARCHIVE_BYTES,
    openapi_extra={"requestBody": _BINARY_BODY_SCHEMA},
)
async def upload_image(
    member: InternalMember, hub: HubDependency, digest: Hex256, request: Request
) -> None:
    """Store an OCI archive whose SHA-256 is `digest`, so that a job can refer to it."""
    if (
        sum(path.stat().st_size for path in get_cache_directory("images").glob("*.tar"))
        > _MAX_STORED_BYTES
    ):
        raise ConflictError(
            "The hub has no room for more images. Ask its admin to delete old ones."
        )
    with images.receive_archive(digest) as write_chunk:
        async for chunk in request.stream():
            write_chunk(chunk)
    hub.database.record_event(member.name, "uploaded", digest)


@router.get("/{digest}", response_class=FileResponse, responses={200: _BINARY_BODY_SCHEMA})
def download_image(node: OwnerMember, hub: HubDependency, digest: Hex256) -> FileResponse:
    """Return the image `digest`, if an open run that includes the node uses it."""
    model_specs = {
        row.job.get("model") for row in hub.database.list_runs(closed=False) if row.has_owner(node)
    }
    if f"image:{digest}" not in model_specs or not images.get_archive_path(digest).exists():
        raise HTTPException(404, "No run of yours has that image.")
    return FileResponse(images.get_archive_path(digest), media_type=_BINARY_MEDIA_TYPE)
