"""A key-value store for the state from which an interrupted run resumes."""

import secrets
import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic
from typing import Any

from skerry.errors import SkerryError
from skerry.storage.checksums import compute_checksum
from skerry.storage.migrations.checkpoints import has_obsolete_format
from skerry.storage.serialization import (
    CorruptFileError,
    count_state_bytes,
    pack_state_to_file,
    pack_state_with_checksum,
    unpack_state,
    write_file_atomically,
)

CHECKPOINT_FORMAT_VERSION = 2
SYNCHRONOUS_PRAGMA = "PRAGMA synchronous = EXTRA"
"""By default a power cut can undo a commit, and a node would lose a reply that it sent."""
_MAX_INLINE_BYTES = 2**21  # for larger values, a file is several times faster than a row
_CORRUPTION_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_CREATE_CHECKSUM_TABLE = "CREATE TABLE IF NOT EXISTS checksum (id INTEGER PRIMARY KEY, total)"


class CheckpointStorageError(SkerryError):
    """Storage failed, as on a full disk. No data is lost, and a retry may succeed."""


class CorruptCheckpointsError(CorruptFileError):
    """Checkpoints were lost. A node that continued without them could reply to a call twice."""

    def __init__(self, path: Path, reason: str) -> None:
        advice = (
            "This run cannot continue, and deleting the file or restoring an older copy is unsafe, "
            "because it records which steps were answered. Submit the job again."
        )
        super().__init__(path, reason, advice)


class CheckpointStore:
    """Serializable values by key, in memory and, given a path, in an SQLite file.

    Large values are stored in a sibling directory, so delete a store with `delete_files`. The
    first write creates that directory, which distinguishes a deleted database from a new one.
    A caller with its own evidence of a write sets `must_exist`, in case both were deleted.

    A `durable` store writes on every `put`. Otherwise writes are throttled to about 5% of the
    elapsed time, and the code that handles an interrupt must call `flush`.
    """

    def __init__(
        self, path: Path | None = None, *, durable: bool = False, must_exist: bool = False
    ) -> None:
        self._path, self._durable = path, durable
        self._values: dict[str, Any] = {}
        self._file_names: dict[str, str] = {}
        self._pending_changes: list[Mapping[str, Any]] = []
        self._next_flush_time = monotonic() + 1
        self._row_checksums: dict[str, int] = {}
        """Their sum is stored, to detect a row that is missing or under the wrong key."""
        if path and has_obsolete_format(path):
            self.delete_files(path)
        self._is_created = bool(
            path and (must_exist or path.exists() or _get_values_directory(path).exists())
        )
        if path and self._is_created:
            try:
                self._load_rows(path)
            except (sqlite3.Error, ValueError, KeyError, TypeError, OSError) as error:
                if _is_corruption_error(error):
                    raise CorruptCheckpointsError(path, str(error)) from None
                raise CheckpointStorageError(f"Cannot open {path}: {error}.") from None

    def _load_rows(self, path: Path) -> None:
        with closing(self._open_database(path)) as connection:
            if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise ValueError("it fails SQLite's integrity check")
            for key, value in connection.execute("SELECT key, value FROM checkpoints"):
                self._row_checksums[key] = _compute_row_checksum(key, value)
                if isinstance(value, str):
                    self._file_names[key] = value
                    if not (_get_values_directory(path) / value).exists():
                        raise ValueError(f"{_get_values_directory(path).name}/{value} is missing")
                    value = (_get_values_directory(path) / value).read_bytes()
                self._values[key] = unpack_state(value)["value"]
            expected = [(sum(self._row_checksums.values()),)]
            if connection.execute("SELECT total FROM checksum").fetchall() != expected:
                raise ValueError("its rows do not match their checksum")

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def get_by_prefix(self, prefix: str) -> dict[str, Any]:
        """Return the values whose keys start with `prefix`, keyed by the remaining suffix."""
        items = self._values.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}

    def put(self, changes: Mapping[str, Any]) -> None:
        """Apply `changes` atomically. A value of None deletes its key."""
        if self._path:
            self._pending_changes.append(changes)
            if len(self._pending_changes) > 1:
                self._pending_changes = [{**self._pending_changes[0], **changes}]
        self._values.update(changes)
        for key in [key for key, value in changes.items() if value is None]:
            del self._values[key]
        if self._durable or monotonic() > self._next_flush_time:
            self.flush()

    def flush(self) -> None:
        if not self._path or not self._pending_changes:
            return
        start_time, file_names, values_directory = (
            monotonic(),
            dict(self._file_names),
            _get_values_directory(self._path),
        )
        row_checksums = dict(self._row_checksums)
        try:
            if not self._is_created:
                _create_database(self._path)
                self._is_created = True
            with closing(self._open_database(self._path)) as connection, connection:
                values_directory.mkdir(exist_ok=True)
                connection.execute("BEGIN")
                for key, value in (
                    item for batch in self._pending_changes for item in batch.items()
                ):
                    file_names.pop(key, None)
                    row_checksums.pop(key, None)
                    if value is None:
                        connection.execute("DELETE FROM checkpoints WHERE key = ?", [key])
                        continue
                    if count_state_bytes(value) > _MAX_INLINE_BYTES:
                        file_names[key] = secrets.token_hex(8)
                        pack_state_to_file({"value": value}, values_directory / file_names[key])
                    row_value = file_names.get(key) or pack_state_with_checksum({"value": value})
                    connection.execute("REPLACE INTO checkpoints VALUES (?, ?)", [key, row_value])
                    row_checksums[key] = _compute_row_checksum(key, row_value)
                connection.execute(_CREATE_CHECKSUM_TABLE)
                connection.execute(
                    "REPLACE INTO checksum VALUES (1, ?)", [sum(row_checksums.values())]
                )
        except (sqlite3.Error, OSError) as error:
            self._remove_orphaned_files(values_directory)
            if _is_corruption_error(error):
                raise CorruptCheckpointsError(self._path, str(error)) from None
            raise CheckpointStorageError(
                f"Cannot save progress to {self._path}: {error}."
            ) from None
        self._file_names, self._row_checksums, self._pending_changes = file_names, row_checksums, []
        self._remove_orphaned_files(values_directory)
        self._next_flush_time = monotonic() + max(1, 20 * (monotonic() - start_time))

    @staticmethod
    def delete_files(path: Path) -> None:
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        shutil.rmtree(_get_values_directory(path), ignore_errors=True)

    def _remove_orphaned_files(self, values_directory: Path) -> None:
        for name in {file.name for file in values_directory.glob("*")} - set(
            self._file_names.values()
        ):
            (values_directory / name).unlink()

    @staticmethod
    def _open_database(path: Path) -> sqlite3.Connection:
        # SQLite would treat a missing or empty file as a new database.
        if not path.exists() or not path.stat().st_size:
            raise CorruptCheckpointsError(path, "it is empty" if path.exists() else "it is missing")
        with ExitStack() as on_error:
            connection = on_error.enter_context(closing(sqlite3.connect(path)))
            connection.execute(SYNCHRONOUS_PRAGMA)
            if connection.execute("PRAGMA user_version").fetchone()[0] > CHECKPOINT_FORMAT_VERSION:
                raise SkerryError(f"{path} was written by a newer Skerry. Upgrade to resume it.")
            on_error.pop_all()
        return connection


def _create_database(path: Path) -> None:
    """Create the database at `path` atomically, so that no crash leaves an empty file."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE checkpoints (key TEXT PRIMARY KEY, value BLOB)")
        connection.execute(f"PRAGMA user_version = {CHECKPOINT_FORMAT_VERSION}")
        connection.execute(_CREATE_CHECKSUM_TABLE)
        connection.execute("INSERT INTO checksum VALUES (1, 0)")
        connection.commit()
        write_file_atomically(path, connection.serialize(), 0o644)


def _compute_row_checksum(key: str, value: str | bytes) -> int:
    content = value.encode() if isinstance(value, str) else value
    return int(compute_checksum(f"{key}\0{compute_checksum(content)}".encode()), 16)


def _is_corruption_error(error: Exception) -> bool:
    """Return whether `error` is due to content, rather than a full disk, lock or permission."""
    if code := getattr(error, "sqlite_errorcode", None):
        return code & 0xFF in _CORRUPTION_CODES
    return not isinstance(error, OSError)


def _get_values_directory(path: Path) -> Path:
    return path.with_name(f"{path.name}-values")
