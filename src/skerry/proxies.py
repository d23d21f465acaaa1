"""Sending HTTP requests through the proxy, if any, that the environment selects."""

import ssl
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx
from socksio import SOCKSError

from skerry.errors import SkerryError

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class ProxyTransport(httpx.BaseTransport):
    """Selects a proxy per origin. It disables httpx's own reading of the proxy variables."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        self._routes: dict[str, tuple[str | None, httpx.HTTPTransport]] = {}

    def get_route(self, url: httpx.URL) -> tuple[str | None, httpx.HTTPTransport]:
        """Return the proxy and the connection pool for the origin of `url`."""
        origin = f"{url.scheme}://{url.netloc.decode()}"
        if origin not in self._routes:
            proxy = select_proxy(origin)
            transport = httpx.HTTPTransport(verify=self._context, proxy=proxy)
            self._routes.setdefault(origin, (proxy, transport))
        return self._routes[origin]

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy, transport = self.get_route(request.url)
        if not proxy:
            return transport.handle_request(request)
        timeout = request.extensions["timeout"]["connect"]
        request.extensions["trace"] = partial(_set_socks_timeout, timeout)
        try:
            return transport.handle_request(request)
        except (httpx.TransportError, SOCKSError) as error:
            reason = str(error).rstrip(".") or type(error).__name__
            address = urlsplit(proxy).netloc.rpartition("@")[2]  # without the credentials
            raise httpx.ProxyError(f"{reason} (through the proxy {address})") from None

    def close(self) -> None:
        for _, transport in list(self._routes.values()):
            transport.close()


def _set_socks_timeout(timeout: float, event: str, details: dict[str, Any]) -> None:
    """Apply `timeout` to the SOCKS handshake, which httpcore otherwise reads with no timeout."""
    if event == "socks.setup_socks5_connection.started":
        stream = details["stream"]
        stream.read = partial(stream.read, timeout=timeout)


def select_proxy(url: str) -> str | None:
    """Return the proxy's URL, or None for loopback and for the hosts in NO_PROXY."""
    target, proxies = urlsplit(url), getproxies()
    host = target.hostname or ""
    port = target.port or (443 if target.scheme == "https" else 80)
    if is_loopback(host) or _is_excluded_host(host, port, proxies.get("no", "")):
        return None
    for scheme in target.scheme, "all":
        if proxy := proxies.get(scheme, "").strip():
            return _normalize_proxy(proxy, f"{scheme.upper()}_PROXY")
    return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is this machine. A proxy would resolve it to the proxy's host."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _is_excluded_host(host: str, port: int, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        entry = entry.strip().rpartition("://")[2].rstrip("/")
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip("[]"), strict=False):
                return True
        if proxy_bypass_environment(f"{host}:{port}", {"no": entry.removeprefix("*.")}):
            return True
    return False


def _normalize_proxy(proxy: str, variable: str) -> str:
    scheme, _, address = (proxy if "://" in proxy else f"http://{proxy}").partition("://")
    # GNOME exports its SOCKS5 proxy as socks://.
    scheme = "socks5" if scheme.lower() == "socks" else scheme.lower()
    with suppress(ValueError, httpx.InvalidURL):
        parts = urlsplit(f"{scheme}://{address}")
        host = (parts.hostname or "").encode("idna")
        is_plain = address.isprintable() and b" " not in host and "@" not in parts.path
        if scheme in _PROXY_SCHEMES and host and parts.port != 0 and is_plain:
            return str(httpx.URL(f"{scheme}://{parts.netloc}"))
    # The value is not quoted, as it may hold a password.
    raise SkerryError(
        f"{variable} (or {variable.lower()}) is not a valid proxy URL. Write it as "
        "http://HOST:PORT or socks5://HOST:PORT, with any USER:PASSWORD@ percent-encoded, "
        "or unset it."
    )
