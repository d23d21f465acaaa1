"""The startup check that a hub's directory and its database match.

Both hold the hub's random id. Release 0.1.0 wrote none, so there the evidence is the admin's
credential and the runs. A database is inspected before it is migrated, so a wrong one is not
modified.
"""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import URL, inspect, select

from skerry.client.profile import Profile
from skerry.errors import SkerryError
from skerry.hub import engine
from skerry.hub.orm_models import IdentityRow, MemberRow, RunRow
from skerry.hub.saved_settings import SETTINGS_FILE
from skerry.protocol.messages import compute_digest
from skerry.storage.serialization import write_file_atomically

ID_FILE = "hub.id"


@dataclass
class DatabaseSummary:
    hub_id: str | None = None
    authority: str | None = None
    is_empty: bool = True
    has_members: bool = False
    """Whether anyone but an admin has joined or holds an invite."""
    credentials: set[str | None] = field(default_factory=set)
    run_statuses: dict[str, str] = field(default_factory=dict)


def inspect_database(url: URL) -> DatabaseSummary:
    summary, path = DatabaseSummary(), engine.get_sqlite_path(url)
    if path and not path.exists():
        return summary  # Connecting would create it.
    database = engine.open_engine(url)
    try:
        with engine.translate_errors(url), database.connect() as connection:
            engine.check_integrity(connection)
            tables = inspect(connection).get_table_names()
            if "identity" in tables and (row := connection.execute(select(IdentityRow)).first()):
                summary.hub_id, summary.authority = row.id, row.authority
            if "members" in tables:
                columns = MemberRow.role, MemberRow.standing, MemberRow.credential
                for role, standing, credential in connection.execute(select(*columns)):
                    summary.is_empty = False
                    summary.has_members |= role != "admin" and standing != "revoked"
                    summary.credentials.add(credential)
                rows = connection.execute(select(RunRow.id, RunRow.status))
                summary.run_statuses = {row.id: row.status for row in rows}
    finally:
        database.dispose()
    return summary


def verify_database(
    directory: Path, url: URL, summary: DatabaseSummary, admin: Profile | None, allow_new: bool
) -> None:
    """Raise unless the database at `url` belongs to the hub in `directory`.

    With `allow_new`, an unused directory may adopt any database.
    """
    name, hub_id = engine.describe_database(url), _read_hub_id(directory)
    run_ids = {path.name for path in (directory / "runs").glob("[0-9a-f]" * 12)}
    has_started = bool(admin or run_ids) or (directory / SETTINGS_FILE).exists()
    has_same_id = hub_id is not None and hub_id == summary.hub_id
    if summary.is_empty and (admin or run_ids or (has_started and not has_same_id)):
        raise SkerryError(
            f"The database {name} is missing or empty, but the hub in {directory} has run before. "
            "Give its database with --database or SKERRY_DATABASE, or restore it from a backup. "
            "For a new hub, use a new directory."
        )
    if has_same_id or (allow_new and not has_started):
        return
    if hub_id and summary.hub_id:
        is_match = False
    elif admin:
        is_match = compute_digest(admin.token) in summary.credentials
    elif run_ids:
        is_match = bool(run_ids & summary.run_statuses.keys())
    elif engine.get_sqlite_path(url) == directory / "hub.db":
        is_match = True
    else:
        is_match = not (summary.hub_id or has_started or "done" in summary.run_statuses.values())
    if not is_match:
        raise SkerryError(
            f"The database {name} belongs to another hub than the directory {directory}. "
            "Give the matching --database or directory, or restore both from the same backup. "
            "If the database's directory is lost, start in a new one with --new-authority."
        )


def ensure_hub_id(directory: Path) -> str:
    """Return the directory's id. It is written before the database's, so a crash can resume."""
    if not (hub_id := _read_hub_id(directory)):
        hub_id = secrets.token_hex(16)
        write_file_atomically(directory / ID_FILE, f"{hub_id}\n".encode())
    return hub_id


def _read_hub_id(directory: Path) -> str | None:
    path = directory / ID_FILE
    return (path.read_text("ascii", errors="replace").strip() or None) if path.exists() else None
