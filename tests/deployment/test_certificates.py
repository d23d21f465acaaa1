"""Certificates: verified at start as members verify them, and renewed while the hub runs."""

import shutil
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from deployment.processes import ProcessDeployment
from deployment.rig import ThreadedDeployment, wait_until

from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Profile
from skerry.errors import SkerryError
from skerry.hub import tls
from skerry.hub.server import open_hub_server
from skerry.hub.server_config import HubSettings

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


def run_openssl(directory, arguments):
    subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)


def create_plain_authority(directory):
    """Create a CA without the keyUsage extension, which strict verification requires."""
    run_openssl(
        directory, "req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.pem"
    )


def sign_certificate(directory, days=10):
    """Write leaf.key and leaf.pem, signed by ca.key, and return the certificate."""
    (directory / "leaf.ext").write_text("subjectAltName = IP:127.0.0.1")
    run_openssl(
        directory, "req -newkey ed25519 -nodes -subj /CN=hub -keyout leaf.key -out leaf.csr"
    )
    signing = "x509 -req -in leaf.csr -CA ca.pem -CAkey ca.key -extfile leaf.ext -out leaf.pem"
    run_openssl(directory, f"{signing} -days {days}")
    return x509.load_pem_x509_certificate((directory / "leaf.pem").read_bytes())


def fetch_certificate(cluster):
    context = Profile.load(cluster.directory / "hub").create_tls_context()
    tcp_socket = socket.create_connection(("127.0.0.1", cluster.port), timeout=30)
    with context.wrap_socket(tcp_socket, server_hostname="127.0.0.1") as tls_socket:
        return x509.load_der_x509_certificate(tls_socket.getpeercert(binary_form=True))


@needs_openssl
def test_the_hub_renews_its_own_certificate_before_it_expires(tmp_path):
    directory = tmp_path / "hub"
    with ProcessDeployment(tmp_path) as cluster:
        first, expiring = fetch_certificate(cluster), sign_certificate(directory)
        pem = b"".join((directory / name).read_bytes() for name in ("leaf.key", "leaf.pem"))
        (directory / "hub.pem").write_bytes(pem)
        wait_until(lambda: fetch_certificate(cluster) not in (first, expiring), 15)
        remaining = fetch_certificate(cluster).not_valid_after_utc - datetime.now(UTC)
        assert remaining > timedelta(days=824)


@needs_openssl
def test_a_renewed_certificate_is_reloaded_only_once_it_is_valid(tmp_path):
    def wait_for_log(text, min_count=1):
        wait_until(lambda: (tmp_path / "hub.log").read_text().count(text) >= min_count, 15)

    for name in "trusted", "untrusted", "hub":
        (tmp_path / name).mkdir()
    for name in "trusted", "untrusted":
        tls.issue_certificate(tmp_path / name, ["localhost"])
    first, _ = sign_certificate(tmp_path / "trusted"), sign_certificate(tmp_path / "untrusted")
    chain, key = tmp_path / "chain.pem", tmp_path / "key.pem"

    def install_files(source):
        shutil.copy(tmp_path / source / "leaf.pem", chain)
        shutil.copy(tmp_path / source / "leaf.key", key)

    class Cluster(ProcessDeployment):
        def start_process(self, name):
            authority = tmp_path / "trusted" / "ca.pem"
            super().start_process(
                name, "--certificate", chain, "--key", key, "--authority", authority
            )

    install_files("trusted")
    with Cluster(tmp_path) as cluster:
        assert fetch_certificate(cluster) == first
        renewed = sign_certificate(tmp_path / "trusted")
        chain.write_bytes((tmp_path / "trusted" / "leaf.pem").read_bytes()[:200])
        wait_for_log(f"Keeping the current certificate. Cannot use the certificate in {chain}")
        shutil.copy(tmp_path / "trusted" / "leaf.pem", chain)
        wait_for_log("KEY_VALUES_MISMATCH")
        install_files("untrusted")
        wait_for_log("Members would reject")
        assert fetch_certificate(cluster) == first
        install_files("trusted")
        wait_until(lambda: fetch_certificate(cluster) == renewed, 15)
        assert cluster.client.runs() == []


@needs_openssl
@pytest.mark.parametrize("signer", ["operator", "hub"])
def test_members_accept_an_authority_from_plain_openssl(tmp_path, signer):
    directory, settings = tmp_path / ("hub" if signer == "hub" else "pki"), {}
    directory.mkdir()
    create_plain_authority(directory)
    if signer == "operator":
        sign_certificate(directory)
        files = {"certificate": "leaf.pem", "key": "leaf.key", "authority": "ca.pem"}
        settings = {setting: directory / name for setting, name in files.items()}
    with ThreadedDeployment(tmp_path, owners="", **settings) as rig:
        join_hub(tmp_path / "ann", rig.client.invite("ann", "analyst"))
        assert Client(tmp_path / "ann").runs() == []
    public = Profile.load(tmp_path / "ann").model_copy(update={"authority": ""})
    assert public.create_tls_context().verify_flags & ssl.VERIFY_X509_STRICT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"authority": None}, "up to a public authority"),
        ({"authority": "other/ca.pem"}, "Members would reject"),
        ({"authority": "ca.key"}, "Cannot read an authority's"),
        ({"url": "https://hub.example.org"}, "Hostname mismatch"),
        ({"key": "ca.key"}, "key must belong to the first certificate"),
        ({"certificate": "absent.pem"}, "Cannot read absent.pem"),
    ],
)
def test_a_certificate_that_members_would_reject_is_refused(
    tmp_path, monkeypatch, changes, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    for directory in tmp_path, tmp_path / "other":
        tls.issue_certificate(directory, ["127.0.0.1"])
    settings = {"port": 0, "certificate": "hub.pem", "authority": "ca.pem"} | changes
    with (
        pytest.raises(SkerryError, match=message),
        open_hub_server(tmp_path / "hub", HubSettings(**settings)),
    ):
        pass


def test_a_private_key_in_the_authority_file_never_reaches_an_invite(tmp_path):
    certificate = tls.issue_certificate(tmp_path, ["127.0.0.1"])
    authority, bundle = (tmp_path / "ca.pem").read_text(), tmp_path / "bundle.pem"
    bundle.write_text(authority + (tmp_path / "ca.key").read_text())
    settings = HubSettings(port=0, certificate=certificate, authority=bundle)
    with open_hub_server(tmp_path / "hub", settings) as server:
        assert server.hub.authority == authority
