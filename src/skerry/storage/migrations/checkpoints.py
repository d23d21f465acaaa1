"""Checkpoints of format 1, which release 0.1.0 wrote.

Their keys name stages that no longer exist, so they are discarded and the run restarts. A private
run must not restart, because it would spend its privacy budget twice.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

_OBSOLETE_FORMAT_VERSION = 1


def has_obsolete_format(path: Path) -> bool:
    """Return whether `path` is a checkpoint database that cannot be resumed."""
    if not path.is_file():
        return False
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone() == (_OBSOLETE_FORMAT_VERSION,)
    return False
