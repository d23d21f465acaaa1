"""The limit on open connections, and which connection is evicted when it is exceeded."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address, ip_network
from time import monotonic

from starlette.requests import Request

log = logging.getLogger(__name__)

_RESERVED_FILE_DESCRIPTORS = 256  # for the database, runs and sandboxes


@dataclass(eq=False)
class Connection:
    limit: ConnectionLimit
    abort: Callable[[], None]
    group: str | None = None
    """Its peer's address or, once it has authenticated, its caller. None after it is closed."""


class ConnectionLimit:
    """At `max_connections`, evicts the oldest connection of the largest group.

    A fixed limit per address would fail behind a TCP proxy, where all members share one address.
    """

    def __init__(self, max_connections: int) -> None:
        self._max_connections = _fit_file_limit(max_connections)
        self._groups: dict[str, dict[Connection, None]] = {}
        self._count, self._next_warning = 0, 0.0

    def add_connection(self, host: str, abort: Callable[[], None]) -> Connection:
        if self._count >= self._max_connections:
            self._evict_connection()
        connection = Connection(self, abort)
        self._insert_connection(connection, f"address {_get_network(host)}")
        return connection

    def remove_connection(self, connection: Connection) -> None:
        if (group := connection.group) is not None:
            del self._groups[group][connection]
            if not self._groups[group]:
                del self._groups[group]
            connection.group = None
            self._count -= 1

    def move_connection(self, connection: Connection, group: str) -> None:
        if connection.group not in (None, group):
            self.remove_connection(connection)
            self._insert_connection(connection, group)

    def _insert_connection(self, connection: Connection, group: str) -> None:
        self._groups.setdefault(group, {})[connection] = None
        connection.group = group
        self._count += 1

    def _evict_connection(self) -> None:
        # Among groups of equal size, an unauthenticated one goes first.
        group = max(
            self._groups, key=lambda name: (len(self._groups[name]), name.startswith("address"))
        )
        if monotonic() >= self._next_warning:
            self._next_warning = monotonic() + 60
            log.warning("Reached the limit of %d connections. Evicting from %s", self._count, group)
        oldest = next(iter(self._groups[group]))
        self.remove_connection(oldest)
        oldest.abort()


def assign_connection(request: Request, caller: str) -> None:
    """Count the request's connection against `caller` instead of its address."""
    if connection := getattr(request.state, "connection", None):
        connection.limit.move_connection(connection, f"caller {caller}")


def _get_network(host: str) -> str:
    """Return the network that `host` is counted under. One IPv6 host can use a whole /64."""
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        return str(address.ipv4_mapped or ip_network((int(address), 64), strict=False))
    return host


def _fit_file_limit(max_connections: int) -> int:
    """Raise the soft limit on open files, often 1,024, and return the connections that fit."""
    if sys.platform == "win32":
        return max_connections
    import resource

    required = max_connections + _RESERVED_FILE_DESCRIPTORS
    soft, hard = (
        required if limit == resource.RLIM_INFINITY else min(limit, required)
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < hard:
        with suppress(OSError, ValueError):
            current_hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, current_hard))
            soft = hard
    if soft < required:
        max_connections = max(soft - _RESERVED_FILE_DESCRIPTORS, soft // 2)
        log.warning("The limit of %d open files allows only %d connections", soft, max_connections)
    return max_connections
