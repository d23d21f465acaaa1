"""Verification of the hub's certificate at startup, with a member's TLS settings."""

import logging
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509

from skerry.client.profile import Invite
from skerry.errors import SkerryError
from skerry.hub import tls
from skerry.hub.server_config import HubSettings
from skerry.serving.certificates import ServerCertificate

log = logging.getLogger(__name__)

_LOCKOUT_HINT = (
    "Restore ca.key and ca.pem, or give the --certificate, --key and --authority that the hub "
    "had. To change the authority and invite every member again, add --new-authority."
)


def prepare_certificate(
    directory: Path,
    settings: HubSettings,
    url: str,
    pinned_authority: str | None,
    has_members: bool,
) -> tuple[ServerCertificate, str]:
    """Return the certificate to serve, and the authority for invites.

    If `has_members`, the certificate must also be valid under `pinned_authority`.
    """
    renew = None
    if not (path := settings.certificate):
        if has_members and not (directory / "ca.key").exists():
            if pinned_authority is not None:
                raise SkerryError(
                    f"{directory / 'ca.key'} is missing, and a new key would lock out every "
                    f"member. {_LOCKOUT_HINT}"
                )
            log.warning("%s has no ca.key, so existing members need new invites", directory)
        try:
            path = tls.issue_certificate(directory, settings.list_hostnames(url), pinned_authority)
        except ValueError as error:
            raise SkerryError(f"Cannot issue a certificate for --url {url}: {error}") from None
        renew = partial(tls.renew_certificate_if_due, directory, settings.list_hostnames(url))
    authority_path = settings.authority if settings.certificate else directory / "ca.pem"
    authority = _read_authority(authority_path) if authority_path else ""

    def verify_context(context: ssl.SSLContext) -> None:
        if reason := find_handshake_error(context, url, authority):
            raise SkerryError(
                f"Members would reject the certificate in {path}: {reason}. It must be valid for "
                f"{url} (--url), and include the chain up to "
                f"{authority_path or 'a public authority'} (--authority)."
            )

    certificate = ServerCertificate(path, settings.key, verify_context, renew)
    if (
        has_members
        and pinned_authority is not None
        and (reason := find_handshake_error(certificate.context, url, pinned_authority))
    ):
        raise SkerryError(
            f"Existing members pinned another authority, and would reject {path}: {reason}. "
            f"{_LOCKOUT_HINT}"
        )
    return certificate, authority


def find_handshake_error(server_context: ssl.SSLContext, url: str, authority: str) -> str | None:
    """Run a TLS handshake in memory with a member's context, and return why it failed."""
    invite = Invite(url=url, authority=authority, name="probe", role="outsider", token="probe")
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        hostname = urlsplit(url).hostname
        client = invite.create_tls_context().wrap_bio(
            to_client, to_server, server_hostname=hostname
        )
        server = server_context.wrap_bio(to_server, to_client, server_side=True)
        # TLS 1.3 takes two round trips at most.
        for peer in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                peer.do_handshake()
        client.do_handshake()
    except (ssl.SSLError, ValueError) as error:
        return str(getattr(error, "verify_message", error)).rstrip(".")
    return None


def _read_authority(path: Path) -> str:
    """Return only the certificates in `path`: a private key there must not reach an invite."""
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SkerryError(
            f"Cannot read an authority's PEM certificate from {path}: {error}. "
            "Restore it, or give another --authority."
        ) from None
    expiry = max(certificate.not_valid_after_utc for certificate in certificates)
    if expiry < datetime.now(UTC) + timedelta(days=90):
        log.warning("The authority %s expires at %s. Members then need new invites", path, expiry)
    return "".join(tls.encode_certificate(certificate).decode() for certificate in certificates)
