"""Browser sessions for the web pages. They are in memory, so a restart ends them all."""

import threading
from dataclasses import dataclass, field
from time import monotonic

from skerry.client.profile import generate_token
from skerry.hub.database import HubDatabase
from skerry.hub.orm_models import MemberRow
from skerry.protocol.messages import compute_digest

CODE_TTL_SECONDS, SESSION_TTL_SECONDS = 300, 12 * 3600
_MAX_SESSIONS_PER_MEMBER = 20


@dataclass(frozen=True)
class Session:
    member: MemberRow
    expires_at: float
    csrf_token: str = field(default_factory=generate_token)
    """Embedded in each form. Unlike the cookie, a cross-site request cannot include it."""


class SessionStore:
    """Exchanges a credential for a sign-in code, and that code for a session cookie.

    A member's credential therefore never reaches a browser.
    """

    def __init__(self, database: HubDatabase) -> None:
        self._database, self._lock = database, threading.Lock()
        self._codes: dict[str, Session] = {}
        self._cookies: dict[str, Session] = {}

    def issue_signin_code(self, member: MemberRow) -> str:
        return self._issue_token(self._codes, member, CODE_TTL_SECONDS)

    def create_session(self, code: str) -> str | None:
        """Redeem the sign-in `code`. Return a session cookie, or None if `code` is invalid."""
        with self._lock:
            session = self._validate_session(self._codes.pop(compute_digest(code.strip()), None))
        return (
            self._issue_token(self._cookies, session.member, SESSION_TTL_SECONDS)
            if session
            else None
        )

    def find_session(self, cookie: str) -> Session | None:
        return self._validate_session(self._cookies.get(compute_digest(cookie)))

    def delete_session(self, cookie: str) -> None:
        with self._lock:
            self._cookies.pop(compute_digest(cookie), None)

    def _validate_session(self, session: Session | None) -> Session | None:
        if not session or session.expires_at < monotonic():
            return None
        return session if self._database.is_active(session.member) else None

    def _issue_token(
        self, sessions: dict[str, Session], member: MemberRow, ttl_seconds: float
    ) -> str:
        token = generate_token()
        with self._lock:
            member_keys = [
                key for key, session in sessions.items() if session.member.name == member.name
            ]
            for key in member_keys[: 1 - _MAX_SESSIONS_PER_MEMBER]:
                del sessions[key]
            sessions[compute_digest(token)] = Session(member, monotonic() + ttl_seconds)
        return token
