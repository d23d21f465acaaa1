"""A node's audit log: one JSON line for each reply, synced to disk before it is sent."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from skerry.storage.records import Record, get_field_values


def append_audit_record(
    node_directory: Path, run_id: str, description: str, **details: object
) -> None:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"format": 1, "time": time, "run": run_id, "sent": description, **details}
    line = json.dumps(record, default=_encode_value) + "\n"
    with (node_directory / "record.jsonl").open("ab", buffering=0) as file:
        end = file.tell()
        if file.write(line.encode()) != len(line):
            file.truncate(end)
            raise OSError(f"Cannot append to {file.name}: the disk is full")
        os.fsync(file.fileno())


def _encode_value(value: Record | np.ndarray) -> object:
    return get_field_values(value) if isinstance(value, Record) else value.tolist()
