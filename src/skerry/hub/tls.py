"""The hub's own certificate authority."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPrivateKeyTypes

from skerry.errors import SkerryError
from skerry.storage.serialization import write_file_atomically

_PEM = serialization.Encoding.PEM
_AUTHORITY_NAME = x509.Name.from_rfc4514_string("CN=Skerry hub authority")
_RENEWAL_MARGIN = timedelta(days=275)


def issue_certificate(
    directory: Path, hosts: list[str], pinned_authority: str | None = None
) -> Path:
    """Write a new key and certificate for `hosts` to hub.pem, and return its path.

    The authority in ca.pem signs it. An existing ca.key is never replaced, and a missing ca.pem is
    restored for that key.
    """
    if not (directory / "ca.pem").exists():
        if not (directory / "ca.key").exists():
            key = ec.generate_private_key(ec.SECP256R1())
            write_file_atomically(directory / "ca.key", _encode_private_key(key), 0o600)
        signer = _load_signer(directory)
        authority = _find_certificate(
            signer, pinned_authority or ""
        ) or _create_self_signed_certificate(signer)
        write_file_atomically(directory / "ca.pem", encode_certificate(authority))
    return _issue_server_certificate(directory, hosts)


def renew_certificate_if_due(directory: Path, hosts: list[str]) -> None:
    """Replace hub.pem if it is unreadable, or in the last third of its validity."""
    with suppress(OSError, ValueError):
        certificate = x509.load_pem_x509_certificates((directory / "hub.pem").read_bytes())[0]
        if certificate.not_valid_after_utc - datetime.now(UTC) > _RENEWAL_MARGIN:
            return
    _issue_server_certificate(directory, hosts)


def encode_certificate(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(_PEM)


def _issue_server_certificate(directory: Path, hosts: list[str]) -> Path:
    signer, path = _load_signer(directory), directory / "ca.pem"
    if not (authority := _find_certificate(signer, path.read_text("ascii", errors="replace"))):
        raise SkerryError(
            f"{path} is damaged, or does not match the key in {directory / 'ca.key'}. "
            "Restore both from a backup. If only ca.pem is wrong, delete it: the hub restores it."
        )
    try:
        identifier = authority.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
    except x509.ExtensionNotFound:
        identifier = x509.SubjectKeyIdentifier.from_public_key(signer.public_key())
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _create_certificate_builder(
            x509.Name.from_rfc4514_string("CN=Skerry hub"), authority.subject, key, days=825
        )
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(
            x509.SubjectAlternativeName(map(_to_general_name, dict.fromkeys(hosts))), False
        )
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier), False
        )
        .sign(signer, _choose_hash(signer))
    )
    write_file_atomically(
        directory / "hub.pem", _encode_private_key(key) + encode_certificate(certificate), 0o600
    )
    return directory / "hub.pem"


def _load_signer(directory: Path) -> CertificateIssuerPrivateKeyTypes:
    path = directory / "ca.key"
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        reason = (
            error.strerror if isinstance(error, OSError) else "It is not an unencrypted PEM key"
        )
        raise SkerryError(
            f"Cannot read {path}: {reason}. Restore it from a backup. If it is lost, move ca.key "
            "and ca.pem away, start with --new-authority and invite every member again."
        ) from None
    return cast(CertificateIssuerPrivateKeyTypes, key)


def _find_certificate(key: CertificateIssuerPrivateKeyTypes, pem: str) -> x509.Certificate | None:
    """Return the certificate in `pem` that belongs to `key`."""
    with suppress(ValueError, UnsupportedAlgorithm):
        for certificate in x509.load_pem_x509_certificates(pem.encode()):
            if certificate.public_key() == key.public_key():
                return certificate
    return None


def _create_self_signed_certificate(key: CertificateIssuerPrivateKeyTypes) -> x509.Certificate:
    key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return (
        _create_certificate_builder(_AUTHORITY_NAME, _AUTHORITY_NAME, key, days=20 * 365)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(key_usage, critical=True)
        .sign(key, _choose_hash(key))
    )


def _choose_hash(key: CertificateIssuerPrivateKeyTypes) -> hashes.SHA256 | None:
    """Return the signature hash for `key`, or None for EdDSA, which has a built-in hash."""
    is_hashed = isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey)
    return hashes.SHA256() if is_hashed else None


def _create_certificate_builder(
    name: x509.Name, issuer: x509.Name, key: CertificateIssuerPrivateKeyTypes, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)


def _to_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _encode_private_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
