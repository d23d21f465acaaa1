"""Uvicorn's HTTP protocol, which has no timeout for a request, with deadlines added."""

import asyncio
import json
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any, Literal

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

HEADER_TIMEOUT = 10  # seconds
BODY_TIMEOUT = 30  # seconds that a body may fall behind MIN_BODY_RATE
MIN_BODY_RATE = 1024  # bytes per second
MAX_HEADER_BYTES = 2**16


class DeadlineProtocol(HttpToolsProtocol):
    """Enforces header and body timeouts. The server polls `enforce_deadline` to avoid timers."""

    def __init__(self, on_close: Callable[[], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._on_close = on_close
        self._phase: Literal["idle", "headers", "body"] = "idle"
        self._deadline, self._header_bytes = inf, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # Blank lines start no message, but they do cancel Uvicorn's keep-alive timeout.
        if self._phase == "idle":
            self._begin_headers()
        if self._phase == "headers":
            self._header_bytes += len(data)
        super().data_received(data)
        if self._phase == "headers" and self._header_bytes > MAX_HEADER_BYTES:
            self._reject_request(431, f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._phase == "idle":
            self._begin_headers()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._phase, self._deadline = "body", monotonic() + BODY_TIMEOUT

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._deadline = min(self._deadline + len(body) / MIN_BODY_RATE, monotonic() + BODY_TIMEOUT)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._phase = "idle"
        # If the response preceded the end of the body, no keep-alive timeout is pending.
        is_answered = self.cycle.response_complete
        self._deadline = monotonic() + self.timeout_keep_alive if is_answered else inf

    def enforce_deadline(self, now: float) -> None:
        if self._phase == "body" and self.flow.read_paused:
            self._deadline = now + BODY_TIMEOUT  # The delay is the server's, not the client's.
        elif now < self._deadline:
            return
        elif self.transport.is_closing():
            self.transport.abort()
        elif self._phase == "headers":
            self._reject_request(408, f"The request's headers took over {HEADER_TIMEOUT} s.")
        else:
            reason = f"The request's body was slower than {MIN_BODY_RATE} bytes per second."
            self._reject_request(408, reason)

    def _begin_headers(self) -> None:
        self._phase, self._header_bytes = "headers", 0
        self._deadline = monotonic() + HEADER_TIMEOUT

    def _reject_request(self, status: int, detail: str) -> None:
        if self._phase == "headers":
            can_respond = self.cycle is None or self.cycle.response_complete
        else:
            can_respond = not self.cycle.response_started
        if can_respond and not self.transport.is_closing():
            body = json.dumps({"detail": detail}).encode()
            headers = b"content-type: application/json\r\nconnection: close\r\n"
            length = b"content-length: %d\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + length + body)
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.close()
