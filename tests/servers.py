"""Mock servers on loopback: any handler, and a SOCKS5 proxy."""

import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def run_server(handler, context=None):
    """Yield the port of a server, with TLS if it has an SSL `context`."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def run_socks_proxy(target_port):
    """Yield a proxy's URL and its requested hosts. It connects only to loopback `target_port`."""
    hosts = []

    class SocksHandler(socketserver.StreamRequestHandler):
        def handle(self):
            assert self.rfile.read(3) == b"\5\1\0"
            self.wfile.write(b"\5\0")
            assert self.rfile.read(4) == b"\5\1\0\3"
            hosts.append(self.rfile.read(self.rfile.read(1)[0]).decode())
            assert int.from_bytes(self.rfile.read(2)) == target_port
            with socket.create_connection(("127.0.0.1", target_port)) as target, suppress(OSError):
                self.wfile.write(b"\5\0\0\1" + bytes(6))
                peers = {target: self.connection, self.connection: target}
                while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                    peers[source].sendall(data)

    with run_server(SocksHandler) as port:
        yield f"socks5://127.0.0.1:{port}", hosts


def set_proxy_variables(monkeypatch, **variables):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
