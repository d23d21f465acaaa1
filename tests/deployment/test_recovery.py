"""Slow nodes, dropped connections and restarts."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from deployment.rig import ThreadedDeployment, wait_until

from skerry.cli import app
from skerry.errors import SkerryError
from skerry.federation import step
from skerry.node import approvals
from skerry.storage.state_directory import MAX_START_ATTEMPTS


@step(id="test_recovery.increment_counter", discloses="test values", partial=True)
def increment_counter(owner, size=1):
    owner.memory["count"] = owner.memory.get("count", 0) + 1
    return {"x": np.arange(size) * owner.memory["count"] + owner.memory["count"]}


@step(id="test_recovery.get_counter", discloses="test values")
def get_counter(owner):
    return {"x": owner.memory.get("count", 0)}


RELEASE_EVENT = threading.Event()


@step(id="test_recovery.increment_counter_slowly", discloses="test values", partial=True)
def increment_counter_slowly(owner):
    owner.memory["count"] = owner.memory.get("count", 0) + 1
    if owner.name == "d":
        RELEASE_EVENT.wait(30)
    return {"x": 1}


@pytest.fixture
def deployment(tmp_path):
    with ThreadedDeployment(tmp_path) as deployment:
        yield deployment


def submit_stalled_run(deployment, **settings):
    """Submit a run that blocks on node c in its second call, and return its id."""

    def run_program(federation):
        federation.run_once("first", lambda: federation.sum(increment_counter))
        federation.run_once("lose c", lambda: deployment.stop_node("c") or {})
        return federation.sum(increment_counter)

    run = deployment.submit_program(run_program, **settings)
    wait_until(lambda: "c" not in deployment.nodes)
    wait_until(lambda: deployment.client.progress(run).waiting_for == ["c"])
    return run


def test_past_its_deadline_a_run_pauses_and_can_be_resumed(deployment):
    run = submit_stalled_run(deployment, deadline="2s")
    with pytest.raises(SkerryError, match="No answer came from c within 2s"):
        deployment.wait_for_result(run)
    assert deployment.get_status(run) == "paused"
    deployment.start_node("c")
    deployment.client.resume(run)
    assert deployment.wait_for_result(run)["x"] == 6


def test_runs_queue_and_cancelling_one_starts_the_next(deployment):
    first = submit_stalled_run(deployment)
    deployment.add_node("d")
    second = deployment.approve_run(
        deployment.submit_program(lambda f: f.sum(increment_counter), nodes=["a", "b", "d"]), "ab"
    )
    wait_until(lambda: deployment.get_status(second) == "queued")
    assert [row.status for row in deployment.client.runs()] == ["queued", "running"]
    deployment.client.cancel(first)
    # The run differs from the first at two owners, so `d` is asked when it starts.
    wait_until(lambda: approvals.list_pending_requests(deployment.directory / "d"))
    deployment.approve_run(second, "d")
    assert deployment.wait_for_result(second)["x"] == 3
    with pytest.raises(SkerryError, match="cannot resume"):
        deployment.client.resume(first)


def test_the_command_line_lists_cancels_and_revokes(deployment, capsys):
    def run_command(*args):
        app([*args, "--hub", str(deployment.directory / "hub")], result_action="return_value")
        return capsys.readouterr().out

    run = submit_stalled_run(deployment)
    wait_until(lambda: "waiting for c" in run_command("runs"))
    run_command("cancel", run)
    with pytest.raises(SkerryError, match="admin cancelled it"):
        run_command("watch", run)
    run_command("revoke", "c")
    assert re.search(r"online +b\n.*revoked +c\n", run_command("members"))
    assert '"action":"revoked","subject":"c"' in run_command("audit")


def test_revoking_an_owner_ends_its_runs_and_its_node(deployment):
    run = submit_stalled_run(deployment)
    deployment.client.revoke("a")
    with pytest.raises(SkerryError, match="a was revoked"):
        deployment.wait_for_result(run)
    deployment.nodes["a"][1].join(30)
    assert not deployment.nodes["a"][1].is_alive()


def test_a_hub_that_crashes_repeatedly_in_one_round_pauses_that_run(deployment):
    run = submit_stalled_run(deployment)
    for name in "ab":
        deployment.stop_node(name)
    for _ in range(MAX_START_ATTEMPTS + 1):
        assert deployment.get_status(run) == "running"
        deployment.stop_hub()
        deployment.start_hub()
    with pytest.raises(SkerryError, match="short of memory"):
        deployment.wait_for_result(run)


def test_an_owner_excluded_from_a_quorum_rolls_back_that_step(deployment):
    def run_program(federation):
        reply_count = federation.sum(increment_counter_slowly)["x"]
        RELEASE_EVENT.set()
        return {"replies": reply_count, "steps": federation.sum(get_counter)["x"]}

    deployment.add_node("d")
    result = deployment.wait_for_result(
        deployment.approve_run(deployment.submit_program(run_program, quorum=3, grace="1s"))
    )
    assert (result["replies"], result["steps"]) == (3, 3)


@contextmanager
def start_proxy(port, budgets):
    """Run an HTTPS proxy to loopback `port`, dropping a tunnel at each byte count in `budgets`."""

    def forward_bytes(source, sink, budget):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
                budget[0] -= len(data)
                if budget[0] < 0:
                    disconnects.append(1)
                    break
        for connection in source, sink:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            assert self.rfile.readline().startswith(f"CONNECT 127.0.0.1:{port} ".encode())
            while self.rfile.readline().strip():
                pass
            budget = [budgets.pop() if budgets else np.inf]
            with socket.create_connection(("127.0.0.1", port)) as hub:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                response_thread = threading.Thread(
                    target=forward_bytes, args=[hub, self.connection, budget]
                )
                response_thread.start()
                forward_bytes(self.connection, hub, budget)
                response_thread.join()

    disconnects = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", disconnects
        server.shutdown()


def test_a_node_works_through_a_proxy_that_interrupts_its_uploads(deployment, monkeypatch):
    size, budgets = 200_000, [300_000, 1_200_000, 700_000]
    with start_proxy(deployment.server.port, budgets) as (url, disconnects):
        deployment.stop_node("a")
        monkeypatch.setenv("HTTPS_PROXY", url)
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setattr("skerry.proxies.is_loopback", lambda host: False)
        deployment.start_node("a")
        total = deployment.run_program(
            lambda federation: federation.sum(increment_counter, {"size": size})
        )["x"]
        monkeypatch.undo()
    assert len(disconnects) >= 3
    np.testing.assert_array_equal(total, 3 * (np.arange(size) + 1))
