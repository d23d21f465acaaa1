"""Members, runs and the audit log, in SQLite or PostgreSQL. A change commits with its event."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, delete, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from skerry.client.profile import generate_token
from skerry.errors import SkerryError
from skerry.hub.engine import open_engine, translate_errors
from skerry.hub.orm_models import Base, EventRow, IdentityRow, KeyRow, MemberRow, RunRow
from skerry.protocol.messages import (
    TERMINAL_STATUSES,
    InviteRequest,
    JobProposal,
    JoinRequest,
    RunStatus,
    compute_digest,
    sanitize_text,
)

HUB_ACTOR = "(hub)"
"""The actor of audit events that no member caused. It is not a valid member name."""
MAX_OPEN_RUNS = 20
MAX_RUNS_PER_MINUTE = 60


class ConflictError(SkerryError):
    """The request conflicts with the resource's state (HTTP 409)."""


class RunLimitError(SkerryError):
    """A member exceeded MAX_OPEN_RUNS or MAX_RUNS_PER_MINUTE (HTTP 429)."""


class HubDatabase:
    def __init__(self, database: str | URL) -> None:
        self.engine = open_engine(database)
        # One hub owns a database, so a lock here is all that check-then-write needs.
        self._write_lock = threading.Lock()
        self._migrate_schema()
        # Cached, so that unauthenticated requests cause no database query.
        self._members_by_credential = {member.credential: member for member in self.list_members()}
        self._member_ids = {member.name: member.id for member in self.list_members()}

    def save_identity(self, hub_id: str, authority: str) -> None:
        with self._begin_transaction() as session:
            session.execute(delete(IdentityRow).where(IdentityRow.id != hub_id))
            session.merge(IdentityRow(id=hub_id, authority=authority))

    def create_invite(self, actor: str, invite_request: InviteRequest) -> str:
        """Return a single-use invite token. It replaces any earlier token for the same name."""
        token, name = generate_token(), invite_request.name
        with self._begin_transaction() as session:
            existing = session.get(MemberRow, name)
            if existing and existing.standing == "joined":
                raise ConflictError(f"{name} has already joined. To replace it, revoke it first.")
            member = existing or MemberRow(name=name, generation=1)
            # The hub replaces its admin's credential this way, and the admin stays one member.
            replaces_credential = actor == HUB_ACTOR and member.role == "admin"
            if member.standing == "revoked" and not replaces_credential:
                member.generation += 1
            member.role, member.standing, member.credential = invite_request.role, "invited", None
            member.invite, member.expires = (
                compute_digest(token),
                time.time() + 3600 * invite_request.hours,
            )
            session.add_all([member, _create_event(actor, f"invited as {member.role}", name)])
            session.commit()
            self._member_ids[name] = member.id
        return token

    def find_member_by_invite(self, token: str) -> MemberRow | None:
        with self._open_session() as session:
            return session.scalar(select(MemberRow).filter_by(invite=compute_digest(token)))

    def redeem_invite(self, token: str, join_request: JoinRequest) -> None:
        with self._begin_transaction() as session:
            member = session.scalar(select(MemberRow).filter_by(invite=compute_digest(token)))
            if member and member.credential == join_request.credential:
                return
            if not member or member.standing != "invited":
                raise ConflictError("This invite has been used. Ask the hub's admin for a new one.")
            if member.expires < time.time():
                raise ConflictError("This invite has expired. Ask the hub's admin for a new one.")
            member.standing, member.credential = "joined", join_request.credential
            member.key = join_request.key
            session.add(_create_event(member.name, "joined", member.name))
            session.commit()
            self._members_by_credential[join_request.credential] = member

    def find_member_by_token(self, token: str) -> MemberRow | None:
        return self._members_by_credential.get(compute_digest(token))

    def find_member_by_credential(self, credential: str) -> MemberRow | None:
        return self._members_by_credential.get(credential)

    def is_active(self, member: MemberRow) -> bool:
        """Return whether `member` is not revoked.

        Members choose their credentials, so another member may reuse a revoked one.
        """
        holder = self._members_by_credential.get(member.credential)
        return holder is not None and holder.id == member.id

    def revoke_member(self, actor: str, name: str) -> bool:
        with self._begin_transaction() as session:
            if member := session.get(MemberRow, name):
                self._members_by_credential.pop(member.credential, None)
                session.execute(delete(KeyRow).filter_by(credential=member.credential))
                member.standing, member.credential, member.invite = "revoked", None, None
                session.add(_create_event(actor, "revoked", name))
            return member is not None

    def list_members(self) -> Sequence[MemberRow]:
        with self._open_session() as session:
            return session.scalars(select(MemberRow).order_by(MemberRow.name)).all()

    def format_member(self, member_id: str) -> str:
        """Return the member's name, with a suffix if the name has since been invited again."""
        name, _, generation = member_id.partition("#")
        if self._member_ids.get(name, member_id) == member_id:
            return name
        return f"{name} (revoked #{generation or 1})"

    def find_revoked_members(self, run: RunRow) -> list[str]:
        """Return the names of the run's author and owners that have been revoked."""
        joined_ids = {member.id for member in self.list_members() if member.standing == "joined"}
        participants = [(run.author, run.author_id), *run.owner_ids.items()]
        return sorted({name for name, member_id in participants if member_id not in joined_ids})

    def add_run(
        self,
        run_id: str,
        proposal: JobProposal,
        due: float | None = None,
        *,
        author_id: str,
        owner_ids: dict[str, str],
    ) -> None:
        """Insert the run `run_id`, unless its author already has.

        `due` is its scheduled start as a Unix time, and defaults to now.
        """
        with self._begin_transaction() as session:
            if existing := session.get(RunRow, run_id):
                if existing.author_id != author_id:
                    raise ConflictError(f"There is already a run {run_id}.")
                return
            count_query = select(func.count()).where(RunRow.author_id == author_id)
            if (
                session.scalars(count_query.where(RunRow.status.not_in(TERMINAL_STATUSES))).one()
                >= MAX_OPEN_RUNS
            ):
                raise RunLimitError(
                    f"You have {MAX_OPEN_RUNS} unfinished runs. Cancel one, or wait."
                )
            recent_query = count_query.where(RunRow.submitted > time.time() - 60)
            if session.scalars(recent_query).one() >= MAX_RUNS_PER_MINUTE:
                raise RunLimitError(f"You may submit {MAX_RUNS_PER_MINUTE} jobs a minute.")
            row = RunRow(
                id=run_id, author=proposal.author, job=proposal.job, owners=proposal.owners
            )
            row.submitted, row.author_id, row.owner_ids = due or time.time(), author_id, owner_ids
            session.add(row)
            session.add(_create_event(proposal.author, "submitted", run_id))

    def transition_run(
        self,
        run_id: str,
        from_statuses: Collection[RunStatus],
        status: RunStatus,
        actor: str = HUB_ACTOR,
        **changes: Any,
    ) -> bool:
        """Set the run's `status` if it is in `from_statuses`, and return whether it was."""
        with self._begin_transaction() as session:
            row = session.get_one(RunRow, run_id)
            if row.status not in from_statuses:
                return False
            row.status, row.reason = status, sanitize_text(changes.pop("reason", ""))
            for column, value in changes.items():
                setattr(row, column, value)
            session.add(_create_event(actor, status, f"{run_id} {row.reason}".strip()))
            return True

    def mark_run_closed(self, run_id: str) -> None:
        with self._begin_transaction() as session:
            session.get_one(RunRow, run_id).closed = True

    def find_run(self, run_id: str) -> RunRow | None:
        with self._open_session() as session:
            return session.get(RunRow, run_id)

    def list_runs(self, **filters: Any) -> Sequence[RunRow]:
        """Return the runs whose columns equal `filters`, oldest first."""
        with self._open_session() as session:
            return session.scalars(
                select(RunRow).filter_by(**filters).order_by(RunRow.submitted)
            ).all()

    def list_rows[Row: Base](self, table: type[Row], **filters: Any) -> Sequence[Row]:
        with self._open_session() as session:
            return session.scalars(select(table).filter_by(**filters)).all()

    def upsert_row[Row: Base](
        self, row: Row, actor: str, action: str, subject: str, **changes: Any
    ) -> Row:
        """Save a copy of `row` with `changes`, log an audit event, and return the copy."""
        with self._begin_transaction() as session:
            row = session.merge(row)
            for column, value in changes.items():
                setattr(row, column, value)
            session.add(_create_event(actor, action, subject))
        return row

    def upsert_rows(self, rows: Iterable[Base]) -> None:
        with self._begin_transaction() as session:
            for row in rows:
                session.merge(row)

    def record_event(self, actor: str, action: str, subject: str) -> None:
        with self._begin_transaction() as session:
            session.add(_create_event(actor, action, subject))

    def list_events(self, after: int = 0, limit: int = 1000) -> Sequence[EventRow]:
        with self._open_session() as session:
            query = select(EventRow).where(EventRow.id > after)
            return session.scalars(query.order_by(EventRow.id).limit(limit)).all()

    def list_events_before(self, before: int, limit: int) -> Sequence[EventRow]:
        """Return up to `limit` events with an id below `before`, newest first."""
        with self._open_session() as session:
            query = select(EventRow).where(EventRow.id < before)
            return session.scalars(query.order_by(EventRow.id.desc()).limit(limit)).all()

    def _migrate_schema(self) -> None:
        config = Config()
        config.set_main_option("script_location", "skerry.hub:migrations")
        with self._begin_transaction() as session:
            config.attributes["connection"] = connection = session.connection()
            if self.engine.name == "sqlite":
                # Python's driver would otherwise commit each CREATE TABLE by itself.
                connection.exec_driver_sql("BEGIN")
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise SkerryError("The hub's database is from a newer Skerry. Upgrade.") from None

    @contextmanager
    def _begin_transaction(self) -> Iterator[Session]:
        with self._write_lock, self._open_session() as session:
            yield session
            session.commit()

    @contextmanager
    def _open_session(self) -> Iterator[Session]:
        try:
            with (
                translate_errors(self.engine.url),
                Session(self.engine, expire_on_commit=False) as session,
            ):
                yield session
        except IntegrityError:
            raise ConflictError("That credential is taken.") from None


def build_sqlite_url(directory: Path) -> URL:
    return URL.create("sqlite", database=str(directory / "hub.db"))


def _create_event(actor: str, action: str, subject: str) -> EventRow:
    return EventRow(time=time.time(), member=actor, action=action, subject=sanitize_text(subject))
