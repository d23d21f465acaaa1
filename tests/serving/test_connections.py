"""Timeouts and the connection limit, on `skerry hub` and `skerry serve` as processes."""

import os
import re
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from deployment.processes import ProcessDeployment
from deployment.rig import wait_until

from skerry.client.profile import Profile
from skerry.hub import tls
from skerry.serving.connection_limit import ConnectionLimit

RUN_DIRECTORY = Path(__file__).parents[1] / "core" / "stored" / "forecast-1" / "run"
MAX_CONNECTIONS, KEY = 20, "k" * 16
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
SHORT_TIMEOUT_SCRIPT = """
from skerry.cli import main
from skerry.serving import http_protocol, http_server
http_protocol.HEADER_TIMEOUT = http_protocol.BODY_TIMEOUT = http_server.TLS_TIMEOUT = 2
http_server.POLL_INTERVAL = 0.1
main()
"""


@pytest.fixture(scope="module", params=["hub", "serve", "serve without TLS"])
def server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    cluster = ProcessDeployment(directory, [sys.executable, "-c", SHORT_TIMEOUT_SCRIPT])
    flags, log = ["--port", cluster.port, "--max-connections", MAX_CONNECTIONS], directory / "log"
    if request.param == "hub":
        arguments, authority = ["hub", directory, *flags], directory / "ca.pem"
    else:
        arguments, authority = ["serve", RUN_DIRECTORY, "--name", "m", *flags], None
    if request.param == "serve":
        arguments += ["--certificate", tls.issue_certificate(directory, ["127.0.0.1"])]
        authority = directory / "ca.pem"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "SKERRY_KEY", KEY)
        cluster.running["server"] = cluster.spawn_process(list(map(str, arguments)), log)
    try:
        wait_until(lambda: re.search("The hub is at|KEY is in", log.read_text()), 120)
        yield SimpleNamespace(
            port=cluster.port,
            context=ssl.create_default_context(cafile=authority) if authority else None,
            token=Profile.load(directory).token if request.param == "hub" else KEY,
        )
    finally:
        cluster.kill_process("server")
    assert "Traceback" not in log.read_text()


def open_connection(server, handshake=True):
    peer = socket.create_connection(("127.0.0.1", server.port), timeout=15)
    if handshake and server.context:
        return server.context.wrap_socket(peer, server_hostname="127.0.0.1")
    return peer


def format_headers(server, route, length=0):
    headers = f"Host: x\r\nAuthorization: Bearer {server.token}\r\nContent-Length: {length}"
    return f"{route} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def send_request(peer, request):
    """Return the status of the response, whose body is a JSON object."""
    peer.sendall(request)
    response = b""
    while not response.endswith(b"}") and (data := peer.recv(65536)):
        response += data
    return int(response.split()[1])


def read_until_closed(peer, trickle=b""):
    """Send `trickle` five times a second, and return all that the server sent before closing."""
    received, deadline = b"", time.monotonic() + 15
    peer.settimeout(0.2)
    with peer, suppress(ConnectionError, ssl.SSLError):
        while True:
            assert time.monotonic() < deadline, "The server kept the connection open."
            try:
                if not (data := peer.recv(65536)):
                    break
                received += data
            except TimeoutError:
                peer.sendall(trickle)
    return received


def test_slow_clients_are_disconnected_and_others_are_not(server):
    def send_slowly(start, trickle, handshake=True):
        peer = open_connection(server, handshake)
        peer.sendall(start)
        return read_until_closed(peer, trickle)

    def send_after_response(trickle):
        peer = open_connection(server)
        assert send_request(peer, HEALTH_REQUEST) == 200
        return read_until_closed(peer, trickle)

    def upload_steadily():
        with open_connection(server) as peer:
            peer.sendall(format_headers(server, "POST /v1/models/m/predict", 15 * 2000))
            for _ in range(15):
                time.sleep(0.2)
                peer.sendall(b" " * 2000)
            return send_request(peer, b"")

    def reuse_idle_connection():
        with open_connection(server) as peer:
            send_request(peer, HEALTH_REQUEST)
            time.sleep(3)
            return send_request(peer, HEALTH_REQUEST)

    upload = format_headers(server, "POST /v1/models/m/predict", 10_000)
    with ThreadPoolExecutor(12) as pool:
        timed_out = [
            pool.submit(send_slowly, b"", b""),
            pool.submit(send_slowly, HEALTH_REQUEST[:-4], b""),
            pool.submit(send_slowly, HEALTH_REQUEST[:-4], b"x"),
            pool.submit(send_slowly, upload, b" "),
            pool.submit(send_after_response, b"\r\n"),
        ]
        unread_body = pool.submit(send_slowly, format_headers(server, "GET /health", 999), b" ")
        steady, idle = pool.submit(upload_steadily), pool.submit(reuse_idle_connection)
        if server.context:
            assert send_slowly(b"\x16\x03\x01\x02\x00", b"\x01", handshake=False) == b""
    assert [future.result()[:12] for future in timed_out] == [b"HTTP/1.1 408"] * 5
    assert re.findall(rb"HTTP/1.1 (\d+)", unread_body.result()) == [b"200"]
    assert steady.result() in (404, 422) and idle.result() == 200


def test_oversized_headers_are_rejected(server):
    with open_connection(server) as peer:
        assert send_request(peer, HEALTH_REQUEST[:-4] + b"x" * 2**16) == 431


@pytest.mark.parametrize("handshake", [False, True])
def test_unauthenticated_peers_at_the_same_address_do_not_evict_a_caller(server, handshake):
    request = format_headers(server, "GET /v1/models/m")
    with ExitStack() as peers:
        caller = peers.enter_context(open_connection(server))
        status = send_request(caller, request)
        anonymous_peers = []
        for _ in range(2 * MAX_CONNECTIONS):
            anonymous_peers.append(peers.enter_context(open_connection(server, handshake)))
            if handshake:
                assert send_request(anonymous_peers[-1], HEALTH_REQUEST) == 200
        assert send_request(caller, request) == status
        assert send_request(peers.enter_context(open_connection(server)), request) == status
        for anonymous_peer in anonymous_peers[:MAX_CONNECTIONS]:
            anonymous_peer.settimeout(0.5)
            with suppress(ConnectionError):
                assert anonymous_peer.recv(1) == b""


@pytest.mark.parametrize("pattern", ["192.0.2.1", "2001:db8::{}"])
def test_one_network_evicts_only_its_own_connections(pattern):
    limit, evicted = ConnectionLimit(4), []
    hosts = ["192.0.2.7", "::ffff:192.0.2.8", *(pattern.format(index) for index in range(9))]
    for index, host in enumerate(hosts):
        limit.add_connection(host, lambda index=index: evicted.append(index))
    assert evicted == list(range(2, 9))


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_the_soft_limit_on_open_files_is_raised():
    import resource

    original = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, original[1]))
        ConnectionLimit(600)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original)
