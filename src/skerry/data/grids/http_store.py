"""A read-only Zarr store over HTTP. It sends no credentials and looks none up."""

import asyncio
import builtins
import logging
import random
import re
import ssl
import time
import uuid
from functools import cache
from math import prod
from typing import Any, NoReturn
from urllib.parse import quote

import httpx
import numpy as np
from zarr import AsyncArray
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.api.asynchronous import open_consolidated
from zarr.core.buffer import Buffer, BufferPrototype

from skerry.errors import SkerryError
from skerry.proxies import ProxyTransport

log = logging.getLogger(__name__)

_METADATA_KEYS = {"zarr.json", ".zmetadata", ".zgroup", ".zarray", ".zattrs"}
_RETRY_DELAYS = (0.1, 0.5, 2, 5, 15)  # seconds
_RETRY_STATUSES = {408, 429, 500, 502, 503, 504}
_MAX_PROBE_COUNT = 64
_FIRST_BYTE = slice(0, 1)


class HttpStore(Store):
    """Tells an absent chunk, which Zarr reads as fill values, from a forbidden one.

    An S3 bucket that cannot be listed answers 403 AccessDenied for both. A 403 means "absent" only
    if the server answers so for a key that cannot exist, and serves another chunk of that array.
    """

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, url: str) -> None:
        super().__init__(read_only=True)
        self.url = url.rstrip("/")
        self.is_metadata_denied = False
        self._readable_keys: dict[str, str] = {}  # by array
        self._warned_arrays = set[str]()
        self._denies_absent_keys = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HttpStore) and other.url == self.url

    def __str__(self) -> str:
        return self.url

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        span = _to_slice(byte_range) if byte_range else None
        response = await self._request_key(key, span)
        if response.status_code == 403:
            await self._validate_key_absent(key, response)
        if not response.is_success:
            return None
        array_name, _, name = key.partition("/")
        if name and name not in _METADATA_KEYS:
            self._readable_keys[array_name] = key
        content = response.content
        if span and response.status_code != 206:  # A plain web server may ignore Range.
            content = content[span]
        return prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Any
    ) -> builtins.list[Buffer | None]:
        return await asyncio.gather(*(self.get(k, prototype, span) for k, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return (await self._request_key(key, _FIRST_BYTE)).is_success

    def _raise_unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("A store that is read by URL cannot be listed or changed")

    set = delete = list = list_dir = list_prefix = _raise_unsupported

    async def _validate_key_absent(self, key: str, response: httpx.Response) -> None:
        """Raise SkerryError unless the 403 in `response` means that `key` does not exist."""
        # Archived objects and disabled accounts have codes of their own.
        match = re.search(r"<Code>(\w{1,60})</Code>", response.text)
        if not match or match[1] == "AccessDenied":
            if key.rpartition("/")[2] in _METADATA_KEYS:
                # Zarr probes for each format's metadata, and fails if it finds none.
                self.is_metadata_denied = True
                return
            array_name = key.partition("/")[0]
            if await self._probe_absent_key() and await self._has_readable_chunk(array_name):
                if array_name not in self._warned_arrays:
                    self._warned_arrays.add(array_name)
                    log.warning(
                        "%s: taking %s as absent. This server answers 403 for absent keys, "
                        "and the other chunks of %s are readable.",
                        *(self.url, key, array_name),
                    )
                return
        raise SkerryError(
            f"Access to {key} is forbidden (HTTP 403{f' {match[1]}' if match else ''}). Stores "
            "are read without credentials: download it with yours, and give the local path."
        )

    async def _probe_absent_key(self) -> bool:
        if not self._denies_absent_keys:
            response = await self._request_key(uuid.uuid4().hex, _FIRST_BYTE)
            self._denies_absent_keys = response.status_code == 403
        return self._denies_absent_keys

    async def _has_readable_chunk(self, array_name: str) -> bool:
        # Asked again each time, as access may be withdrawn during a run.
        if known_key := self._readable_keys.get(array_name):
            return await self.exists(known_key)
        try:
            array = await (await open_consolidated(self, mode="r")).getitem(array_name)
        except FileNotFoundError, ValueError:  # The metadata is no longer readable either.
            return False
        assert isinstance(array, AsyncArray)
        if array.ndim:
            keys = [f"{array_name}/{key}" for key in _sample_chunk_keys(array)]
        else:  # A scalar that equals its fill value, such as number = 0, has no chunk at all.
            keys = [f"{array_name}/{name}" for name in ("zarr.json", ".zarray")]
        for key in keys:
            if await self.exists(key):
                self._readable_keys[array_name] = key
                return True
        return False

    async def _request_key(self, key: str, span: slice | None) -> httpx.Response:
        return await asyncio.to_thread(_fetch_url, f"{self.url}/{quote(key)}", span)


def _sample_chunk_keys(array: AsyncArray[Any]) -> list[str]:
    chunk_shape = array.shards or array.chunks
    grid_shape = [-(-size // step) for size, step in zip(array.shape, chunk_shape, strict=True)]
    count = prod(grid_shape)
    indices = [0, count - 1, *random.Random(0).sample(range(count), min(count, _MAX_PROBE_COUNT))]
    coordinates = (np.unravel_index(index, grid_shape) for index in dict.fromkeys(indices))
    return [
        array.metadata.encode_chunk_key(tuple(map(int, coordinate))) for coordinate in coordinates
    ]


def _to_slice(byte_range: ByteRequest) -> slice:
    if isinstance(byte_range, RangeByteRequest):
        return slice(byte_range.start, byte_range.end)
    if isinstance(byte_range, OffsetByteRequest):
        return slice(byte_range.offset, None)
    return slice(-byte_range.suffix, None)


def _fetch_url(url: str, span: slice | None) -> httpx.Response:
    """Return a response whose status is a success, 403 or 404, after any retries."""
    headers = {"Accept-Encoding": "identity"}
    if span:
        last = "" if span.stop is None else span.stop - 1
        headers["Range"] = f"bytes={span.start}" + (f"-{last}" if span.start >= 0 else "")
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            response = _get_client().get(url, headers=headers)
        except httpx.TransportError as error:
            failure = str(error).rstrip(".") or type(error).__name__
        else:
            if url.startswith("https:") and response.url.scheme != "https":
                raise SkerryError("It redirects to plain HTTP. To allow that, give an http URL.")
            if response.is_success or response.status_code in (403, 404):
                return response
            failure = f"HTTP {response.status_code} {response.reason_phrase}"
            if response.status_code not in _RETRY_STATUSES:
                delays = iter(())
        if (delay := next(delays, None)) is None:
            raise SkerryError(f"It cannot be read: {failure}. Check the URL and the connection.")
        time.sleep(delay)


@cache
def _get_client() -> httpx.Client:
    transport = ProxyTransport(ssl.create_default_context())
    return httpx.Client(
        transport=transport, follow_redirects=True, timeout=httpx.Timeout(60, connect=10)
    )
