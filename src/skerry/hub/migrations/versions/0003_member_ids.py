"""Member ids, which tell the successive holders of one name apart.

Existing rows hold names. Replaying the audit log gives the member that each one meant.
"""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


class AuditReplay:
    def __init__(self) -> None:
        self.generations: dict[str, int] = {}
        self.run_member_ids: dict[str, dict[str, str]] = {}
        self.share_consents: dict[tuple[str, str, str], tuple[str, str]] = {}
        """From (model, grantee name, owner name) to (grantee id, owner id)."""
        self.version_consents: dict[tuple[str, str, str], str] = {}
        """From (action, version title, owner name) to the owner id."""
        self._last_months: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """By name and member id, the last month in which that member had a credential."""
        self._roles: dict[str, str] = {}
        self._revoked: set[str] = set()

    def get_id(self, name: str) -> str:
        generation = self.generations.get(name, 1)
        return name if generation == 1 else f"{name}#{generation}"

    def get_usage_id(self, name: str, month: str) -> str:
        """Calls are not audited, so a month with several holders goes to the earliest."""
        holders = self._last_months[name].items()
        return next((member_id for member_id, last in holders if month <= last), name)

    def apply_event(self, event: sa.Row[*tuple[Any, ...]]) -> None:
        actor, action, subject = event.member, event.action, event.subject
        if action.startswith("invited as "):
            replaces_credential = actor == "(hub)" and self._roles.get(subject) == "admin"
            if subject in self._revoked and not replaces_credential:
                self.generations[subject] = self.generations.get(subject, 1) + 1
            self._revoked.discard(subject)
            self._roles[subject] = action.removeprefix("invited as ")
        elif action == "joined":
            self._last_months[subject][self.get_id(subject)] = "9999-12"
        elif action == "revoked" and subject not in self._revoked:
            self._revoked.add(subject)
            if (member_id := self.get_id(subject)) in self._last_months[subject]:
                month = f"{datetime.fromtimestamp(event.time, UTC):%Y-%m}"
                self._last_months[subject][member_id] = month
        elif action == "submitted":
            self.run_member_ids[subject] = {name: self.get_id(name) for name in self.generations}
        elif action == "shared":
            model, _, grantee = subject.rpartition(":")[0].partition(" with ")
            self.share_consents[model, grantee, actor] = self.get_id(grantee), self.get_id(actor)
        elif action in ("released", "opened a competition"):
            self.version_consents[action, subject, actor] = self.get_id(actor)


def upgrade() -> None:
    op.add_column(
        "members", sa.Column("generation", sa.Integer, nullable=False, server_default="1")
    )
    op.add_column("runs", sa.Column("author_id", sa.String, nullable=False, server_default=""))
    op.add_column("runs", sa.Column("owner_ids", sa.JSON, nullable=False, server_default="{}"))

    db, metadata, replay = op.get_bind(), sa.MetaData(), AuditReplay()
    metadata.reflect(db)
    tables = metadata.tables
    for event in db.execute(tables["events"].select().order_by("id")):
        replay.apply_event(event)
    members, keys = tables["members"], tables["keys"]
    for name, generation in replay.generations.items():
        db.execute(members.update().filter_by(name=name).values(generation=generation))
    credentials = sa.select(members.c.credential).where(members.c.credential.is_not(None))
    db.execute(keys.delete().where(keys.c.credential.not_in(credentials)))
    _migrate_runs(db, tables["runs"], members, replay)
    _migrate_shares(db, tables["shares"], replay)
    _migrate_consents(db, tables["versions"], "released", replay)
    _migrate_consents(db, tables["competitions"], "opened a competition", replay)
    _migrate_usage(db, tables["usage"], replay)


def _migrate_runs(
    db: sa.Connection, runs: sa.Table, members: sa.Table, replay: AuditReplay
) -> None:
    public_keys = {row.name: row.key for row in db.execute(members.select())}
    for run in db.execute(sa.select(runs.c.id, runs.c.author, runs.c.owners)).all():
        logged_ids = replay.run_member_ids.get(run.id, {})
        ids = {name: logged_ids.get(name, name) for name in (run.author, *run.owners)}
        for name, key in run.owners.items():
            # Another public key proves another holder, even if the audit log is incomplete.
            if ids[name] == replay.get_id(name) and public_keys.get(name) != key:
                ids[name] = f"{name}#0"
        owner_ids = {name: ids[name] for name in run.owners}
        update = runs.update().filter_by(id=run.id)
        db.execute(update.values(author_id=ids[run.author], owner_ids=owner_ids))


def _migrate_shares(db: sa.Connection, shares: sa.Table, replay: AuditReplay) -> None:
    """Split each share by the grantee that held the name when each owner consented."""
    rows = db.execute(shares.select()).mappings().all()
    db.execute(shares.delete())
    for row in rows:
        consents = defaultdict(list)
        for owner in row["agreed"]:
            key = row["name"], row["member"], owner
            grantee_id, owner_id = replay.share_consents.get(key, key[1:])
            consents[grantee_id].append(owner_id)
        for grantee_id, agreed in (consents or {row["member"]: []}).items():
            db.execute(shares.insert().values({**row, "member": grantee_id, "agreed": agreed}))


def _migrate_consents(db: sa.Connection, table: sa.Table, action: str, replay: AuditReplay) -> None:
    for row in db.execute(table.select()).all():
        title = f"{row.name} version {row.version}"
        agreed = [replay.version_consents.get((action, title, name), name) for name in row.agreed]
        update = table.update().filter_by(name=row.name, version=row.version)
        db.execute(update.values(agreed=agreed))


def _migrate_usage(db: sa.Connection, usage: sa.Table, replay: AuditReplay) -> None:
    for name, month in db.execute(sa.select(usage.c.member, usage.c.month).distinct()).all():
        update = usage.update().filter_by(member=name, month=month)
        db.execute(update.values(member=replay.get_usage_id(name, month)))
