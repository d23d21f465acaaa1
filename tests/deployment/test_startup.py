"""Settings that a hub saves between starts, and the mismatches that fail its startup."""

import shutil
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from deployment.processes import ProcessDeployment, run_cli
from deployment.rig import wait_until

from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Profile
from skerry.errors import SkerryError
from skerry.hub import tls
from skerry.hub.certificate_validation import find_handshake_error
from skerry.hub.database import HubDatabase
from skerry.hub.server import open_hub_server
from skerry.hub.server_config import HubSettings
from skerry.protocol.messages import InviteRequest
from skerry.serving.certificates import ServerCertificate
from skerry.storage import serialization


def start_hub(directory, new_authority=False, **settings):
    """Start a hub without serving, and return its URL and authority. It has one invited member."""
    with open_hub_server(directory, HubSettings(**settings), new_authority) as server:
        server.hub.database.create_invite("admin", InviteRequest(name="north"))
        return server.hub.url, server.hub.authority


def downgrade_directory(directory):
    """Remove the ids and settings, which release 0.1.0 did not write."""
    for name in "hub.toml", "hub.id":
        (directory / name).unlink()
    with closing(sqlite3.connect(directory / "hub.db")) as connection, connection:
        connection.execute("DELETE FROM identity")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture(params=["current", "released"])
def hub(request, tmp_path):
    """Return the directory and port of a hub that has been started once."""
    url, _ = start_hub(tmp_path / "hub", port=0)
    if request.param == "released":
        downgrade_directory(tmp_path / "hub")
    return tmp_path / "hub", int(url.rpartition(":")[2])


def test_a_restart_needs_no_flags_and_keeps_the_key(tmp_path):
    directory = tmp_path / "hub"
    with ProcessDeployment(tmp_path) as cluster:
        join_hub(tmp_path / "ann", cluster.client.invite("ann", "analyst"))
        cluster.kill_process("hub")
        before = read_files(directory)
        (directory / "ca.pem").unlink()
        cluster.running["hub"] = cluster.spawn_process(
            ["hub", str(directory)], tmp_path / "again.log"
        )
        wait_until(lambda: "The hub is at" in (tmp_path / "again.log").read_text(), 60)
        assert (directory / "ca.key").read_bytes() == before["ca.key"]
        assert (directory / "ca.pem").read_bytes() == before["ca.pem"]
        assert Client(tmp_path / "ann").runs() == []
    (directory / "hub.db").write_bytes(before["hub.db"][:10_000])
    result = run_cli("hub", directory, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"{directory / 'hub.db'} is damaged" in result.stderr


def test_a_missing_ca_pem_is_restored(hub):
    directory, port = hub
    before = read_files(directory)
    (directory / "ca.pem").unlink()
    start_hub(directory, port=port)
    assert all(read_files(directory)[name] == before[name] for name in ("ca.key", "ca.pem"))


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ("delete", ["ca.key"], "ca.key is missing"),
        ("delete", ["ca.key", "ca.pem"], "ca.key is missing"),
        ("empty", ["ca.key"], "Cannot read .*ca.key"),
        ("empty", ["ca.pem"], "ca.pem is damaged"),
        ("swap", ["ca.key"], "does not match the key"),
        ("swap", ["ca.key", "ca.pem"], "pinned another authority"),
        ("delete", ["hub.db"], "hub.db is missing or empty"),
        ("empty", ["hub.db"], "hub.db is missing or empty"),
        ("swap", ["hub.db"], "hub.db belongs to another hub"),
        ("halve", ["hub.db"], "hub.db is damaged"),
        ("trim", ["hub.db"], "hub.db is damaged"),
        ("zero", ["hub.db"], "hub.db is damaged"),
    ],
)
def test_a_mismatch_is_refused_and_nothing_is_overwritten(hub, tmp_path, change, names, message):
    directory, port = hub
    original = read_files(directory)
    if change == "swap":
        start_hub(tmp_path / "other", port=0)
    for name in names:
        path, data = directory / name, original[name]
        if change == "delete":
            path.unlink()
        elif change == "swap":
            shutil.copy(tmp_path / "other" / name, path)
        else:
            zeroed = data[:-8192] + bytes(4096) + data[-4096:]
            contents = {"empty": b"", "halve": data[: len(data) // 2], "trim": data[:-1]}
            path.write_bytes(contents.get(change, zeroed))
    before = read_files(directory) | {"hub.pem": None}
    with pytest.raises(SkerryError, match=message):
        start_hub(directory, port=port)
    assert read_files(directory) | {"hub.pem": None} == before
    for name in names:
        (directory / name).write_bytes(original[name])
    assert start_hub(directory, port=port)[1] == original["ca.pem"].decode()


def test_a_lost_key_is_replaced_only_on_request(hub):
    directory, port = hub
    old_authority = (directory / "ca.pem").read_text()
    (directory / "ca.key").unlink()
    (directory / "ca.pem").unlink()
    _, authority = start_hub(directory, new_authority=True, port=port)
    assert old_authority != authority == start_hub(directory)[1]


def test_deleting_the_profile_still_replaces_the_admins_credential(hub):
    directory, port = hub
    old_token = Profile.load(directory).token
    Profile.get_path(directory).unlink()
    with open_hub_server(directory, HubSettings(port=port)) as server:
        assert server.hub.database.find_member_by_token(old_token) is None
        assert server.hub.database.find_member_by_token(Profile.load(directory).token).id == "admin"


def test_settings_are_saved_and_flags_replace_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    certificate = tls.issue_certificate(tmp_path, ["hub.example.org"]).name
    settings = {"url": "https://hub.example.org", "certificate": certificate, "authority": "ca.pem"}
    expected = start_hub(tmp_path / "hub", port=0, max_rows=7, max_calls=8, **settings)
    monkeypatch.chdir(tmp_path / "hub")
    with pytest.raises(SkerryError, match="Hostname mismatch"):
        start_hub(tmp_path / "hub", url="https://typo.example.org")
    with open_hub_server(tmp_path / "hub", HubSettings(max_calls=9)) as server:
        assert (server.hub.url, server.hub.authority) == expected
        assert (server.hub.models.limits.max_rows, server.hub.models.limits.max_calls) == (7, 9)
    for text in "port = ", "prot = 1", "format = 2":
        (tmp_path / "hub" / "hub.toml").write_text(text)
        with pytest.raises(SkerryError, match=r"Cannot use .*hub\.toml"):
            start_hub(tmp_path / "hub")


def test_a_directory_from_release_0_1_0_rejects_omitted_flags(tmp_path):
    certificate = tls.issue_certificate(tmp_path, ["hub.example.org"])
    address = {"port": 0, "url": "https://hub.example.org"}
    certificate_settings = {"certificate": certificate, "authority": tmp_path / "ca.pem"}
    expected = start_hub(tmp_path / "hub", **address, **certificate_settings)
    downgrade_directory(tmp_path / "hub")
    with pytest.raises(SkerryError, match=r"connect to https://hub\.example\.org"):
        start_hub(tmp_path / "hub", port=0, **certificate_settings)
    with pytest.raises(SkerryError, match="--certificate"):
        start_hub(tmp_path / "hub", **address)
    assert start_hub(tmp_path / "hub", **address, **certificate_settings) == expected


def test_a_first_start_resumes_after_a_crash_at_any_write(tmp_path, monkeypatch):
    def wrap_with_crash(function):
        def call_and_crash(*args, **kwargs):
            result = function(*args, **kwargs)
            if next(write_count) == fatal_index:
                raise KeyboardInterrupt
            return result

        return call_and_crash

    for fatal_index in range(30):
        directory, write_count = tmp_path / str(fatal_index), count()
        with monkeypatch.context() as patch:
            patch.setattr(
                serialization, "sync_directory", wrap_with_crash(serialization.sync_directory)
            )
            for method in "_migrate_schema", "save_identity", "create_invite", "redeem_invite":
                patch.setattr(HubDatabase, method, wrap_with_crash(getattr(HubDatabase, method)))
            try:
                start_hub(directory, port=0)
                break
            except KeyboardInterrupt:
                key = read_files(directory).get("ca.key")
        url, authority = start_hub(directory, port=0)
        assert key in (None, (directory / "ca.key").read_bytes())
        context = ServerCertificate(directory / "hub.pem", None).context
        assert find_handshake_error(context, url, authority) is None
    assert 10 < fatal_index < 29
