"""Receiving a node's reply, which is validated and added to the total as it streams in."""

from collections.abc import AsyncIterator

from skerry.data.table import TableSchema
from skerry.federation.secure_aggregation import (
    MaskedAccumulator,
    compute_masked_size,
    iter_reply_chunks,
)
from skerry.hub.task_queue import PendingTask
from skerry.protocol.jobs import NodeDescription
from skerry.protocol.messages import MAX_ARRAY_BYTES, MAX_MESSAGE_BYTES, MaskedReplyHeader
from skerry.storage.serialization import unpack_state


class BodyReader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._buffer = chunks, bytearray()

    async def read_bytes(self, max_bytes: int) -> bytearray:
        """Return the next `max_bytes` bytes, or fewer at the end of the body."""
        while len(self._buffer) < max_bytes and (chunk := await anext(self._chunks, b"")):
            self._buffer += chunk
        data, self._buffer = self._buffer, self._buffer[max_bytes:]
        del data[max_bytes:]
        return data


async def receive_reply(pending: PendingTask, owner: str, body: BodyReader) -> None:
    """Add `body` to `pending`, or raise ValueError. An interrupted upload may be repeated."""
    if pending.task.kind == "sum":
        return await _accumulate_masked_reply(pending, owner, body)
    max_bytes = MAX_ARRAY_BYTES if pending.task.kind == "each" else MAX_MESSAGE_BYTES
    data = await body.read_bytes(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is over {max_bytes} bytes")
    reply = unpack_state(bytes(data))
    if pending.task.kind == "describe" and not _is_valid_description(reply.get("description")):
        raise ValueError("it does not list columns")
    pending.replies[owner] = reply


def _is_valid_description(description: object) -> bool:
    return (
        isinstance(description, NodeDescription)
        and isinstance(description.schema, TableSchema)
        and isinstance(description.schema.column_types, dict)
    )


async def _accumulate_masked_reply(pending: PendingTask, owner: str, body: BodyReader) -> None:
    header_size = int.from_bytes(await body.read_bytes(4), "little")
    if header_size > MAX_MESSAGE_BYTES:
        raise ValueError(f"its header is over {MAX_MESSAGE_BYTES} bytes")
    try:
        layout = MaskedReplyHeader.model_validate_json(await body.read_bytes(header_size)).layout
    except ValueError:
        raise ValueError("its header does not list arrays' dtypes and shapes") from None
    if compute_masked_size(layout) > MAX_ARRAY_BYTES:
        raise ValueError(f"it is over {MAX_ARRAY_BYTES} bytes")
    if pending.layouts.setdefault(owner, layout) != layout:
        raise ValueError("its layout differs from that of the interrupted upload")
    # A layout mismatch is reported later, when all layouts show which owner is the outlier.
    total = pending.total = pending.total or MaskedAccumulator(layout)
    is_matching = layout == total.layout
    for index, chunk in enumerate(iter_reply_chunks(layout)):
        data = await body.read_bytes(chunk.byte_count)
        if len(data) < chunk.byte_count or (chunk.name is None and await body.read_bytes(1)):
            raise ValueError("its length does not match its header")
        # A node resends the same bytes, so chunks added before an interruption are skipped.
        if is_matching and index == pending.chunk_counts.get(owner, 0):
            total.add_chunk(chunk, data)
            pending.chunk_counts[owner] = index + 1
