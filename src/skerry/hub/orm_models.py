"""The hub's tables. A change here needs a file in migrations/versions."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Double, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from skerry.protocol.messages import JobProposal, MembershipStatus, Role, RunStatus
from skerry.protocol.models import VersionStatus


class Base(DeclarativeBase):
    pass


class IdentityRow(Base):
    """A single row with the id of the hub that owns the database."""

    __tablename__ = "identity"

    id: Mapped[str] = mapped_column(primary_key=True)
    authority: Mapped[str]
    """The PEM certificates that the latest invites pin."""


class MemberRow(Base):
    __tablename__ = "members"

    name: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[Role] = mapped_column(String)
    standing: Mapped[MembershipStatus] = mapped_column(String)
    invite: Mapped[str | None] = mapped_column(unique=True)
    """Like `credential`, the digest of a token."""
    expires: Mapped[float] = mapped_column(Double)
    credential: Mapped[str | None] = mapped_column(unique=True)
    key: Mapped[str | None]
    generation: Mapped[int] = mapped_column(default=1)
    """Incremented each time that the name is invited after a revocation."""

    @property
    def id(self) -> str:
        """The key of the member's permissions and history. Unlike a name, it is never reused.

        The `member` and `agreed` columns of the models' tables hold ids. No name contains "#".
        """
        return self.name if self.generation == 1 else f"{self.name}#{self.generation}"


class RunRow(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    author: Mapped[str]
    submitted: Mapped[float] = mapped_column(Double)
    job: Mapped[dict[str, Any]] = mapped_column(JSON)
    owners: Mapped[dict[str, str]] = mapped_column(JSON)
    status: Mapped[RunStatus] = mapped_column(String, default="checking")
    reason: Mapped[str] = mapped_column(default="")
    closed: Mapped[bool] = mapped_column(default=False)
    """Whether all of the run's nodes have been notified that it ended."""
    author_id: Mapped[str]
    owner_ids: Mapped[dict[str, str]] = mapped_column(JSON)
    """By name, each owner's member id at submission."""

    def has_owner(self, member: MemberRow) -> bool:
        return self.owner_ids.get(member.name) == member.id

    def is_visible_to(self, member: MemberRow) -> bool:
        return member.role == "admin" or member.id == self.author_id or self.has_owner(member)

    @property
    def proposal(self) -> JobProposal:
        generation = int(self.author_id.partition("#")[2] or 1)
        return JobProposal(
            author=self.author, author_generation=generation, job=self.job, owners=self.owners
        )


class EventRow(Base):
    __tablename__ = "events"

    id: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[float] = mapped_column(Double)
    member: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str]


class VersionRow(Base):
    __tablename__ = "versions"

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True)
    run: Mapped[str]
    finished: Mapped[float] = mapped_column(Double)
    condition: Mapped[VersionStatus] = mapped_column(String)
    reason: Mapped[str]
    promoted: Mapped[int]
    """Promotion sequence number, or 0 if not promoted. The highest is served by default."""
    scores: Mapped[dict[str, float]] = mapped_column(JSON)
    agreed: Mapped[list[str]] = mapped_column(JSON)
    """The ids of the owners that have consented, as in ShareRow and CompetitionRow."""


class KeyRow(Base):
    __tablename__ = "keys"

    credential: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str | None]


class ShareRow(Base):
    __tablename__ = "shares"

    name: Mapped[str] = mapped_column(primary_key=True)
    member: Mapped[str] = mapped_column(primary_key=True)
    quota: Mapped[int]
    price: Mapped[str]
    agreed: Mapped[list[str]] = mapped_column(JSON)


class UsageRow(Base):
    __tablename__ = "usage"

    month: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    member: Mapped[str] = mapped_column(primary_key=True)
    price: Mapped[str] = mapped_column(primary_key=True)
    calls: Mapped[int] = mapped_column(BigInteger)
    rows: Mapped[int] = mapped_column(BigInteger)


class CompetitionRow(Base):
    __tablename__ = "competitions"

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int]
    daily: Mapped[int]
    agreed: Mapped[list[str]] = mapped_column(JSON)


class EntryRow(Base):
    __tablename__ = "entries"

    run: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    version: Mapped[int]
