"""Client connections to a hub: proxies, and authorities created with plain openssl."""

import shutil
import socketserver
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler

import pytest
from deployment.processes import run_cli
from servers import run_server, run_socks_proxy, set_proxy_variables

from skerry.client.connection import HubConnection, HubUnavailableError
from skerry.client.profile import Invite, Profile
from skerry.errors import SkerryError


class EmptyListHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"[]")


class DisconnectingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(100)


class UnresponsiveHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.rfile.read()


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("certificates")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = "subjectAltName=DNS:hub.test,IP:127.0.0.1"
    for command in (
        f"req -x509 {key} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req -x509 {key} -subj /CN=authority -keyout other.key -out other.pem",
        f"req {key} -subj /CN=hub -addext {names} -keyout hub.key -out hub.csr",
        "x509 -req -in hub.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out hub.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True)
    return directory


@pytest.fixture
def port(certificates, monkeypatch):
    set_proxy_variables(monkeypatch)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "hub.pem", certificates / "hub.key")
    with run_server(EmptyListHandler, context) as port:
        yield port


def create_invite(url, authority=None):
    pem = authority.read_text() if authority else ""
    return Invite.model_construct(url=url, authority=pem, name="a", role="analyst", token="t")


def get_runs(url, authority=None, **options):
    return (
        HubConnection(create_invite(url, authority)).send_request("GET", "/runs", **options).json()
    )


def test_an_authority_without_key_usage_is_accepted(certificates, port):
    assert get_runs(f"https://127.0.0.1:{port}", certificates / "ca.pem") == []


def test_the_chain_and_the_host_name_are_still_verified(certificates, port):
    for authority in certificates / "other.pem", None:
        with pytest.raises(HubUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            get_runs(f"https://127.0.0.1:{port}", authority)
    with pytest.raises(HubUnavailableError, match="Hostname mismatch"):
        get_runs(f"https://localhost:{port}", certificates / "ca.pem")
    assert create_invite("").create_tls_context().verify_flags & ssl.VERIFY_X509_STRICT


def test_a_command_reaches_the_hub_through_socks(certificates, port, tmp_path, monkeypatch):
    Profile.from_invite(create_invite(f"https://hub.test:{port}", certificates / "ca.pem")).save(
        tmp_path
    )
    with run_socks_proxy(port) as (proxy, hosts):
        set_proxy_variables(monkeypatch, ALL_PROXY=proxy)
        run_cli("members", "--hub", tmp_path)
    assert hosts == ["hub.test"]


def test_loopback_bypasses_every_proxy(certificates, port, monkeypatch):
    with run_server(DisconnectingHandler) as proxy_port, run_server(EmptyListHandler) as plain_port:
        proxy = f"http://127.0.0.1:{proxy_port}"
        set_proxy_variables(monkeypatch, HTTPS_PROXY=proxy, HTTP_PROXY=proxy, ALL_PROXY=proxy)
        assert get_runs(f"http://localhost:{plain_port}") == []  # as for `skerry serve`
        assert get_runs(f"https://127.0.0.1:{port}", certificates / "ca.pem") == []


@pytest.mark.parametrize("handler", [DisconnectingHandler, UnresponsiveHandler])
def test_a_broken_socks_proxy_is_named_without_its_password(handler, monkeypatch):
    with run_server(handler) as port:
        set_proxy_variables(monkeypatch, ALL_PROXY=f"socks5://user:secret@127.0.0.1:{port}")
        with pytest.raises(
            HubUnavailableError, match=f"through the proxy 127.0.0.1:{port}"
        ) as caught:
            get_runs("https://hub.test", timeout=0.2)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "proxy",
    ["ftp://p.test", "http://", "http://[::1", "p.test:port", "p q", "http://u:secret/@p.test"],
)
def test_a_malformed_proxy_url_names_its_variable(proxy, monkeypatch):
    set_proxy_variables(monkeypatch, HTTPS_PROXY=proxy)
    with pytest.raises(SkerryError, match=r"HTTPS_PROXY .* not a valid proxy URL") as caught:
        HubConnection(create_invite("https://hub.test"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("[::1]", "", True),
        ("127.8.0.1", "", True),
        ("localhost.test", "", False),
        ("hub.test", "other.test, hub.test", True),
        ("a.hub.test", ".hub.test", True),
        ("hub.test", "other.test,*", True),
        ("hub.test", "https://hub.test", True),
        ("hub.test", "hub.test:8443", True),
        ("hub.test", "hub.test:443,ub.test", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("[2001:db8::1]", "[2001:db8::1]", True),
    ],
)
def test_proxy_selection_follows_no_proxy(host, no_proxy, is_direct, monkeypatch):
    from skerry.proxies import select_proxy

    set_proxy_variables(monkeypatch, ALL_PROXY="socks://p.test:1080/", NO_PROXY=no_proxy)
    assert select_proxy(f"https://{host}:8443") == (None if is_direct else "socks5://p.test:1080")
