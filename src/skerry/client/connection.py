"""An authenticated HTTP connection to a hub, with retries."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from skerry.client.profile import Invite
from skerry.errors import InsufficientHistoryError, SkerryError
from skerry.protocol.messages import (
    sanitize_text,
)
from skerry.proxies import ProxyTransport

RETRY_TIMEOUT_SECONDS = 10  # seconds for a hub that is starting or restarting


class HubUnavailableError(SkerryError):
    """The hub is away or can't serve now. Every request is safe to repeat."""


class RequestRejectedError(SkerryError):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class HubConnection:
    """Requests with one credential to one pinned hub, through the environment's proxy if any."""

    def __init__(self, to: Invite) -> None:
        self.url = to.url
        transport = ProxyTransport(to.create_tls_context())
        try:
            base_url = httpx.URL(f"{to.url}/v1")
            transport.get_route(base_url)  # A malformed proxy URL fails here, and is not retried.
        except ValueError, httpx.InvalidURL:
            raise SkerryError(f"{to.url} is not a URL. Write it as https://HOST:PORT.") from None
        self._http = httpx.Client(
            base_url=base_url,
            transport=transport,
            headers={"Authorization": f"Bearer {to.token}", "Accept-Encoding": "identity"},
            timeout=httpx.Timeout(60, connect=10),
        )

    def send_request(self, method: str, path: str, **request: Any) -> httpx.Response:
        with self.stream_response(method, path, **request) as response:
            response.read()
        return response

    def send_with_retries(self, method: str, path: str, **request: Any) -> httpx.Response:
        give_up = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self.send_request(method, path, **request)
            except HubUnavailableError:
                if time.monotonic() > give_up:
                    raise
                time.sleep(0.2)

    @contextmanager
    def stream_response(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    raise self._create_response_error(response)
                yield response
        except httpx.TransportError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            raise HubUnavailableError(f"Cannot reach the hub at {self.url}: {reason}.") from None

    def close(self) -> None:
        self._http.close()

    def _create_response_error(self, response: httpx.Response) -> SkerryError:
        try:
            problem = json.loads(response.read())
            why, code = sanitize_text(str(problem["detail"])), problem.get("code")
        except ValueError, LookupError, TypeError:
            why, code = f"{response.status_code} {response.reason_phrase}.", None
        if response.is_server_error:
            return HubUnavailableError(f"The hub at {self.url} can't serve now: {why}")
        return (
            InsufficientHistoryError(why)
            if code == InsufficientHistoryError.code
            else RequestRejectedError(response.status_code, why)
        )
