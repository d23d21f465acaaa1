"""A server's TLS context, reloaded when its certificate or key file changes."""

import logging
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from skerry.errors import SkerryError

log = logging.getLogger(__name__)

_EXPIRY_WARNING_PERIOD = timedelta(days=14)


class ServerCertificate:
    """Holds the TLS `context`, and replaces it only with a fully loaded and verified one."""

    def __init__(
        self,
        certificate: Path,
        key: Path | None,
        verify: Callable[[ssl.SSLContext], None] | None = None,
        renew: Callable[[], None] | None = None,
    ) -> None:
        self._certificate, self._key, self._verify, self._renew = certificate, key, verify, renew
        self._last_error, self._next_warning = "", datetime.now(UTC)
        self._load_context(password=None)

    def refresh_context(self) -> None:
        """Renew and reload if that is due. A failure keeps `context`, and is logged once."""
        try:
            if self._renew:
                self._renew()
            if self._read_files() != self._loaded_files:
                # Without a password, OpenSSL would prompt for that of an encrypted key.
                self._load_context(password="")
                log.info("Reloaded %s, valid until %s", self._certificate, self._expiry)
            self._last_error = ""
        except (SkerryError, OSError) as error:
            if str(error) != self._last_error:
                log.warning("Keeping the current certificate. %s", error)
            self._last_error = str(error)
        if (now := datetime.now(UTC)) >= max(
            self._next_warning, self._expiry - _EXPIRY_WARNING_PERIOD
        ):
            log.warning("Renew %s: the certificate expires at %s", self._certificate, self._expiry)
            self._next_warning = now + timedelta(days=1)

    def _read_files(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in (self._certificate, self._key) if path]
        except OSError as error:
            raise SkerryError(
                f"Cannot read {error.filename}: {error.strerror}. "
                "Restore it, or give another --certificate and --key."
            ) from None

    def _load_context(self, password: str | None) -> None:
        # Read first, so that a write during the load counts as a change at the next refresh.
        files = self._read_files()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            context.load_cert_chain(self._certificate, self._key, password)
            leaf = x509.load_pem_x509_certificates(files[0])[0]
        except (OSError, ValueError) as error:
            raise SkerryError(
                f"Cannot use the certificate in {self._certificate} with the key in "
                f"{self._key or self._certificate}: {error}. Both must be complete PEM files, "
                "and the key must belong to the first certificate."
            ) from None
        start, expiry = leaf.not_valid_before_utc, leaf.not_valid_after_utc
        if not start <= datetime.now(UTC) <= expiry:
            raise SkerryError(
                f"The certificate in {self._certificate} is valid only from {start} to {expiry}. "
                "Renew it, or correct the system clock."
            )
        if self._verify:
            self._verify(context)
        self.context, self._loaded_files, self._expiry = context, files, expiry
