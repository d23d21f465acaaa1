"""The hub's settings: listening address, public URL, database and certificate."""

import socket
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from skerry.protocol.messages import HttpsUrl
from skerry.serving.limits import ServingLimits


class HubSettings(ServingLimits):
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 accepts remote connections."""

    port: Annotated[int, Field(ge=0, lt=2**16)] = 8443
    """The port to listen on."""

    url: HttpsUrl | None = None
    """The hub's address in invites, as https://hub.example.org. By default, where it listens."""

    database: str | None = Field(default=None, repr=False)
    """A PostgreSQL URL. By default, SQLite in the hub's directory."""

    certificate: Path | None = None
    """Your own certificate chain, as PEM. By default the hub is its own authority."""

    key: Path | None = None
    """The private key of your certificate."""

    authority: Path | None = None
    """The CA certificate that invites pin, as PEM. By default, the public authorities."""

    @model_validator(mode="after")
    def _validate_certificate_settings(self) -> Self:
        if (self.key or self.authority) and not self.certificate:
            raise ValueError("key and authority go with a certificate")
        return self

    def build_url(self, port: int) -> str:
        host = socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host
        host = f"[{host}]" if ":" in host else host
        return (self.url or f"https://{host}:{port}").rstrip("/")

    def list_hostnames(self, url: str) -> list[str]:
        return [urlsplit(url).hostname or "localhost", "localhost", "127.0.0.1", "::1"]
