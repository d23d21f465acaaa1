"""Connecting to the hub's database, and the errors of one that is damaged or unreachable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError, ProgrammingError

from skerry.errors import SkerryError, require_dependency
from skerry.storage.checkpoints import SYNCHRONOUS_PRAGMA, CheckpointStorageError

_URL_HINT = "Write the database as postgresql://USER@HOST/NAME."


def parse_url(database: str | URL) -> URL:
    try:
        return make_url(database)
    except ArgumentError, ValueError:
        raise SkerryError(_URL_HINT) from None


def remove_password(database: str | URL) -> str:
    url = parse_url(database)
    url = url.difference_update_query([name for name in url.query if "password" in name])
    return URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, url.query
    ).render_as_string()


def get_sqlite_path(url: URL) -> Path | None:
    return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None


def describe_database(url: URL) -> str:
    return str(get_sqlite_path(url) or remove_password(url.set(drivername=url.get_backend_name())))


def open_engine(database: str | URL) -> Engine:
    url = parse_url(database)
    if url.drivername in ("postgres", "postgresql"):
        require_dependency("psycopg", "postgres", "A hub on PostgreSQL")
        url = url.set(drivername="postgresql+psycopg")
    try:
        engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)
    except ArgumentError, ValueError, ImportError:
        raise SkerryError(_URL_HINT) from None
    if engine.name == "sqlite":
        event.listen(
            engine, "connect", lambda connection, _: connection.execute(SYNCHRONOUS_PRAGMA)
        )
    return engine


@contextmanager
def translate_errors(url: URL) -> Iterator[None]:
    try:
        yield
    except OperationalError as error:
        reason = f"The hub cannot use its database {describe_database(url)}: {error.orig}."
        if not get_sqlite_path(url) and not url.password and "password" in str(error.orig):
            reason += " The password is never saved: set SKERRY_DATABASE to the whole URL."
        raise CheckpointStorageError(reason) from None
    except ProgrammingError as error:
        raise CheckpointStorageError(
            f"The hub cannot query its database {describe_database(url)}: {error.orig}. "
            "Check its privileges, or restore it from a backup."
        ) from None
    except DatabaseError as error:
        # SQLite reports corruption with the base class.
        if type(error) is not DatabaseError:
            raise
        raise _create_damage_error(url, str(error.orig)) from None


def check_integrity(connection: Connection) -> None:
    """Detect SQLite corruption at startup, before a request reads the corrupt page."""
    if path := get_sqlite_path(connection.engine.url):
        result = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
        if result != "ok":
            raise _create_damage_error(connection.engine.url, result.splitlines()[-1])
        # SQLite pads a truncated last page with zeros.
        if path.stat().st_size % connection.exec_driver_sql("PRAGMA page_size").scalar_one():
            raise _create_damage_error(connection.engine.url, "its last page is truncated")


def _create_damage_error(url: URL, reason: str) -> CheckpointStorageError:
    return CheckpointStorageError(
        f"The hub's database {describe_database(url)} is damaged: {reason}. "
        "Restore it from a backup, then start the hub again."
    )
