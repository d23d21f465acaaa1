"""A Uvicorn server that accepts its own connections.

Uvicorn sees a connection only after the TLS handshake, so it can neither count unfinished
handshakes nor change its TLS context.
"""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

import uvicorn
from fastapi import FastAPI

from skerry.serving.certificates import ServerCertificate
from skerry.serving.connection_limit import ConnectionLimit
from skerry.serving.http_protocol import DeadlineProtocol

log = logging.getLogger(__name__)

TLS_TIMEOUT = 10  # seconds for a handshake, and for a shutdown
POLL_INTERVAL = 1  # seconds between checks of the deadlines and of the certificate


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: FastAPI, certificate: ServerCertificate | None, max_connections: int
    ) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._certificate, self._limit = certificate, ConnectionLimit(max_connections)
        self._tasks: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        for listener in sockets or []:
            listener.setblocking(False)
            self._start_task(self._accept_connections(listener))
        self._start_task(self._enforce_deadlines())
        if self._certificate:
            self._start_task(self._refresh_certificate(self._certificate))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await super().shutdown(sockets)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept_connections(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                peer, address = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                log.warning("Cannot accept a connection: %s", error)
                await asyncio.sleep(POLL_INTERVAL)
            else:
                self._start_task(self._open_connection(peer, address[0]))
                # Asyncio's sock_accept does not yield while the backlog has connections.
                await asyncio.sleep(0)

    async def _open_connection(self, peer: socket.socket, host: str) -> None:
        def abort_connection() -> None:
            if protocol.transport:
                protocol.transport.abort()
            else:
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)

        connection = self._limit.add_connection(host, abort_connection)
        protocol = DeadlineProtocol(
            lambda: self._limit.remove_connection(connection),
            config=self.config,
            server_state=self.server_state,
            app_state={"connection": connection},
        )
        timeout = TLS_TIMEOUT if self._certificate else None
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                peer,
                ssl=self._certificate.context if self._certificate else None,
                ssl_handshake_timeout=timeout,
                ssl_shutdown_timeout=timeout,
            )
        # A protocol whose handshake failed gets no call to connection_lost.
        if protocol.transport is None:
            self._limit.remove_connection(connection)

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            now = monotonic()
            for protocol in list(self.server_state.connections):
                if isinstance(protocol, DeadlineProtocol):
                    protocol.enforce_deadline(now)

    async def _refresh_certificate(self, certificate: ServerCertificate) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            await asyncio.to_thread(certificate.refresh_context)
