"""The hidden sidecar file that records which command wrote an output, and with what content.

It is a separate file because CSV has no metadata, and because an editor that saves by renaming
drops extended attributes, so that an edited output would look like one that never had a record.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from skerry.storage.serialization import write_file_atomically

FORMAT_VERSION = 1
_FILE_BROWSER_METADATA = {".DS_Store", "Thumbs.db"}


def get_record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.skerry")


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a directory's entries."""
    if path.is_dir():
        children = (child for child in path.iterdir() if child.name not in _FILE_BROWSER_METADATA)
        digests = {
            child.name: str(child.readlink()) if child.is_symlink() else compute_digest(child)
            for child in children
        }
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_record(output: Path) -> bool:
    return os.path.lexists(get_record_path(output))


def write_record(output: Path, command: str, digests: Sequence[str]) -> None:
    record = {"format": FORMAT_VERSION, "command": command, "sha256": digests}
    write_file_atomically(get_record_path(output), json.dumps(record).encode())


def find_conflict(output: Path, command: str, digest: str) -> str | None:
    """Return why the record does not attribute this `digest` to `command`, or None if it does."""
    record_path = get_record_path(output)
    try:
        record = json.loads(record_path.read_bytes())
        if record["format"] > FORMAT_VERSION:
            return "was written by a newer Skerry"
        if digest not in record["sha256"]:
            return f"has been modified since skerry {record['command']} wrote it"
        if record["command"] != command:
            return f"was written by skerry {record['command']}, not by skerry {command}"
    except OSError, ValueError, KeyError, TypeError:
        return f"has an unreadable provenance record, {record_path.name}"
    return None
