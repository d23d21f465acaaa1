"""A member's credentials for a hub: the single-use invite and the saved profile."""

import base64
import secrets
import ssl
from pathlib import Path
from typing import Literal, Self

import httpx
from pydantic import Field

from skerry.config.documents import read_json
from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import generate_private_key
from skerry.protocol.messages import HttpsUrl, MemberName, Message, Role
from skerry.storage.serialization import write_file_atomically

_INVITE_PREFIX = "skerry1_"


def generate_token() -> str:
    return secrets.token_urlsafe(32)


def create_client_context(authority: str) -> ssl.SSLContext:
    """Return a member's TLS context. It trusts the PEM `authority`, or if empty the public ones."""
    context = ssl.create_default_context(cadata=authority or None)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if authority:
        # Strict mode requires extensions, such as keyUsage, that `openssl req -x509` leaves out.
        # Signatures, CA constraints, dates and the host name are verified without it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class Invite(Message):
    url: HttpsUrl
    authority: str
    """The only certificates to trust, as PEM. If empty, the public authorities."""
    name: MemberName
    role: Role
    token: str = Field(pattern=r"^[A-Za-z0-9_-]+$", repr=False)

    def to_string(self) -> str:
        return _INVITE_PREFIX + base64.urlsafe_b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def from_string(cls, text: str) -> Self:
        try:
            # Email clients wrap lines, and selecting by double click omits the base64 padding.
            body = "".join(text.split()).removeprefix(_INVITE_PREFIX) + "=="
            invite = cls.model_validate_json(base64.urlsafe_b64decode(body))
            invite.create_tls_context()
            httpx.URL(invite.url)
        except ValueError, TypeError, ssl.SSLError, httpx.InvalidURL:
            raise SkerryError(
                "That is not a whole invite. Copy all that `skerry invite` printed: "
                f"{_INVITE_PREFIX}..."
            ) from None
        return invite

    def create_tls_context(self) -> ssl.SSLContext:
        return create_client_context(self.authority)


class Profile(Invite):
    """A member's saved identity. Its token and private key are generated on its machine."""

    format: Literal[1] = 1
    key: str = Field(repr=False)
    joined: bool = True

    @classmethod
    def from_invite(cls, invite: Invite) -> Self:
        return cls(
            **{**invite.model_dump(), "token": generate_token()},
            key=generate_private_key(),
            joined=False,
        )

    @staticmethod
    def get_path(directory: Path) -> Path:
        return directory / "profile.json"

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            return cls.model_validate(read_json(cls.get_path(directory)))
        except OSError as error:
            raise SkerryError(
                f"Cannot read a profile in {directory}: {error.strerror}. Give the directory of a "
                "hub that has started, of a node, or of `skerry login DIR --invite INVITE`."
            ) from None
        except ValueError:
            raise SkerryError(
                f"{cls.get_path(directory)} is damaged, or is from a newer Skerry. "
                "Restore it, or delete it and ask for a new invite."
            ) from None

    def save(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file_atomically(
            self.get_path(directory), self.model_dump_json(indent=2).encode(), 0o600
        )
