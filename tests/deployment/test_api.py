"""Authorization and input validation on the hub's routes."""

import json
import re
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from deployment.rig import DEFAULT_JOB, ThreadedDeployment, wait_until

from skerry.client.connection import HubConnection, HubUnavailableError
from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Invite, Profile
from skerry.errors import SkerryError
from skerry.hub import auth, tls
from skerry.protocol.jobs import NodeDescription
from skerry.protocol.messages import MAX_MESSAGE_BYTES, NodeTask
from skerry.storage.serialization import pack_state

INTERNAL_ROLES = {"admin", "owner", "analyst"}
ALL_ROLES = {*INTERNAL_ROLES, "outsider"}
ROLES_BY_ROUTE = {
    "GET /health": None,
    "GET /metrics": INTERNAL_ROLES,
    "POST /v1/invites": {"admin"},
    "POST /v1/join": set(),
    "GET /v1/me": {*INTERNAL_ROLES, "outsider"},
    "GET /v1/members": INTERNAL_ROLES,
    "DELETE /v1/members/{name}": {"admin"},
    "GET /v1/audit": {"admin"},
    "GET /v1/runs": INTERNAL_ROLES,
    "PUT /v1/runs/{run}": INTERNAL_ROLES,
    "GET /v1/runs/{run}": INTERNAL_ROLES,
    "POST /v1/runs/{run}/cancel": INTERNAL_ROLES,
    "POST /v1/runs/{run}/resume": INTERNAL_ROLES,
    "GET /v1/runs/{run}/outcome": INTERNAL_ROLES,
    "POST /v1/signin": ALL_ROLES,
    "GET /v1/models": ALL_ROLES,
    "GET /v1/models/{name}": ALL_ROLES,
    "POST /v1/models/{name}/predict": ALL_ROLES,
    "POST /v1/models/{name}/promote": INTERNAL_ROLES,
    "POST /v1/models/{name}/rollback": INTERNAL_ROLES,
    "POST /v1/models/{name}/retire": INTERNAL_ROLES,
    "POST /v1/models/{name}/release": {"owner"},
    "POST /v1/models/{name}/key": ALL_ROLES,
    "DELETE /v1/models/{name}/key": ALL_ROLES,
    "PUT /v1/models/{name}/shares/{member}": {"owner"},
    "DELETE /v1/models/{name}/shares/{member}": {"owner"},
    "GET /v1/usage": ALL_ROLES,
    "GET /v1/competitions": ALL_ROLES,
    "PUT /v1/competitions/{name}": {"owner"},
    "DELETE /v1/competitions/{name}": {"owner"},
    "PUT /v1/competitions/{name}/entries/{run}": ALL_ROLES,
    "PUT /v1/images/{digest}": INTERNAL_ROLES,
    "GET /v1/images/{digest}": {"owner"},
    "GET /v1/reference": INTERNAL_ROLES,
    "GET /v1/tasks": {"owner"},
    "PUT /v1/tasks/{task}/reply": {"owner"},
    "PUT /v1/tasks/{task}/refusal": {"owner"},
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with ThreadedDeployment(tmp_path_factory.mktemp("api"), owners="") as rig:
        rig.tokens = {"admin": Profile.load(rig.directory / "hub").token}
        for name in "owner", "other", "analyst", "outsider", "revoked":
            role = name if name in ("analyst", "outsider") else "owner"
            rig.tokens[name] = join_hub(rig.directory / name, rig.client.invite(name, role)).token
        rig.client.revoke("revoked")
        rig.tls_context = Profile.load(rig.directory / "hub").create_tls_context()
        with httpx.Client(base_url=rig.hub.url, verify=rig.tls_context) as rig.http:
            yield rig


def send_request(rig, member, route, headers=(), **request):
    headers = dict(headers) | ({"Authorization": f"Bearer {rig.tokens[member]}"} if member else {})
    return rig.http.request(*route.split(), headers=headers, **request)


def test_every_route_authorizes_only_its_roles(rig):
    paths = rig.http.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == set(
        ROLES_BY_ROUTE
    )
    for route, roles in ROLES_BY_ROUTE.items():
        concrete_route = route.format(
            name="nobody", member="nobody", run="0" * 12, task="0" * 64, digest="0" * 64
        )
        for member in None, "revoked", "admin", "owner", "analyst", "outsider":
            status = send_request(rig, member, concrete_route, json={}).status_code
            if roles is None or member in roles:
                assert status in (200, 204, 404, 422), (route, member)
            else:
                assert status == (403 if roles and member not in (None, "revoked") else 401), (
                    route,
                    member,
                )


def test_an_invite_is_single_use_and_is_not_a_credential(rig):
    invite = rig.client.invite("late", "analyst")
    with pytest.raises(SkerryError, match="does not know this credential"):
        HubConnection(Invite.from_string(invite)).send_request("GET", "/me")
    wrapped = re.sub(r"(.{70})", "\\1\n", invite.rstrip("="))
    assert join_hub(rig.directory / "late", wrapped) == join_hub(rig.directory / "late", invite)
    with pytest.raises(SkerryError, match="has been used"):
        join_hub(rig.directory / "second", invite)
    with pytest.raises(SkerryError, match="not a whole invite"):
        join_hub(rig.directory / "third", invite[:-40])


def test_a_member_trusts_only_the_pinned_authority(rig, tmp_path):
    tls.issue_certificate(tmp_path, ["127.0.0.1"])
    profile = Profile.load(rig.directory / "owner")
    other = profile.model_copy(update={"authority": (tmp_path / "ca.pem").read_text()})
    with pytest.raises(HubUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        HubConnection(other).send_request("GET", "/me")


def test_a_hub_may_use_its_operators_certificate(tmp_path):
    certificate_settings = {
        "certificate": tls.issue_certificate(tmp_path, ["127.0.0.1"]),
        "authority": tmp_path / "ca.pem",
    }
    with ThreadedDeployment(tmp_path, owners="a", **certificate_settings) as rig:
        assert [member.name for member in rig.client.members() if member.online] == ["a"]
    assert not (tmp_path / "hub" / "ca.pem").exists()


def test_secrets_are_private_on_disk_and_hashed_on_the_hub(rig):
    for path in "hub/ca.key", "hub/hub.pem", "hub/profile.json", "owner/profile.json", "owner":
        assert not stat.S_IMODE((rig.directory / path).stat().st_mode) & 0o077
    stored = (rig.directory / "hub" / "hub.db").read_bytes()
    unused = Invite.from_string(rig.client.invite("unused")).token
    assert not any(token.encode() in stored for token in [*rig.tokens.values(), unused])


def test_a_run_is_visible_only_to_participants_and_omits_its_paths(rig):
    run = rig.client.submit(DEFAULT_JOB.replace(data="/private/place", out="/private/out"))
    assert "private/" not in send_request(rig, "owner", f"GET /v1/runs/{run}").text
    assert Client(rig.directory / "analyst").runs() == []
    assert send_request(rig, "analyst", f"POST /v1/runs/{run}/cancel").status_code == 404
    assert 'skerry_runs{status="checking"} 1.0' in send_request(rig, "analyst", "GET /metrics").text
    Client(rig.directory / "owner").cancel(run)
    assert rig.client.progress(run).reason == "owner cancelled it."


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b" " * (MAX_MESSAGE_BYTES + 1), 413),
        (iter([b" " * MAX_MESSAGE_BYTES, b" "]), 413),
        (b'{"job": {"target": ', 422),
        (b"[" * 100_000, 400),
        (b"\xff\xfe\xfd", 400),
        (b'{"job": {"target": "\\ud800", "horizon": 1}}', 422),
        (b'{"job": {"target": "a", "horizon": 1, "lr": NaN}}', 422),
        (b'{"job": {"target": "a", "horizon": 1, "data": "somewhere"}}', 422),
        (b'{"job": {"cls": 1, "self": 2}}', 422),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, bytes | int) else "chunked",
)
def test_invalid_bodies_are_rejected(rig, body, status):
    route, headers = f"PUT /v1/runs/{'1' * 12}", {"Content-Type": "application/json"}
    assert send_request(rig, "analyst", route, headers, content=body).status_code == status


def test_an_incomplete_body_times_out(rig, monkeypatch):
    monkeypatch.setattr(auth, "_BODY_TIMEOUT_SECONDS", 0.1)
    tcp_socket = socket.create_connection(("127.0.0.1", rig.server.port), timeout=30)
    with rig.tls_context.wrap_socket(tcp_socket, server_hostname="127.0.0.1") as tls_socket:
        tls_socket.sendall(b"POST /v1/join HTTP/1.1\r\nHost: hub\r\nContent-Length: 99\r\n\r\n{")
        assert tls_socket.recv(100).startswith(b"HTTP/1.1 408")


def build_masked_reply(layout, size):
    header = json.dumps({"layout": layout}).encode()
    return len(header).to_bytes(4, "little") + header + bytes(size)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("sum", b""),
        ("sum", b"\xff" * 100),
        ("sum", build_masked_reply({"x": ["int64", [2]]}, 31)),
        ("sum", build_masked_reply({"x": ["int64", [2]]}, 33)),
        ("sum", build_masked_reply({"x": ["object", [2]]}, 32)),
        ("sum", build_masked_reply({"x": ["int64", [-2]]}, 0)),
        ("sum", build_masked_reply({"x": ["int64", [2**31, 2**31]]}, 0)),
        ("each", pack_state({"x": np.zeros(9)})[:-1]),
        ("describe", pack_state({"x": np.zeros(MAX_MESSAGE_BYTES, np.uint8)})),
        ("describe", pack_state({"description": 1})),
        ("describe", pack_state({"description": NodeDescription(schema=1, min_owners=3)})),
    ],
    ids=range(11),
)
def test_a_malformed_reply_is_refused_and_its_owner_named(rig, kind, body):
    task = NodeTask(run="2" * 12, kind=kind)
    with rig.hub.task_queue.post_task(task, ["owner"]) as pending_task:
        route = f"PUT /v1/tasks/{task.id}/reply"
        assert send_request(rig, "other", route, content=b"").status_code == 404
        assert send_request(rig, "owner", route, content=body).status_code == 400
        assert "The reply from owner was not used" in str(wait_until(lambda: pending_task.failure))


@pytest.mark.parametrize("member", ["owner", "admin"])
def test_fuzzed_requests_cause_no_server_error(rig, member, tmp_path, monkeypatch):
    poll_task = rig.hub.task_queue.poll_task
    monkeypatch.setattr(rig.hub.task_queue, "poll_task", lambda owner, _: poll_task(owner, 0))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{rig.hub.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--seed", "0", "--max-examples", "20"]
    command += ["--phases", "coverage,fuzzing", "--tls-verify", rig.directory / "hub" / "ca.pem"]
    command += ["--header", f"Authorization: Bearer {rig.tokens[member]}"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout
    assert re.search(rf"Tested: +{len(ROLES_BY_ROUTE)}\n", process.stdout), process.stdout
