"""Serializing JSON values, NumPy arrays and records, nested in dicts and lists, as safetensors.

Everything that is stored or sent has this form, so nothing is ever pickled.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from skerry.errors import SkerryError
from skerry.storage.checksums import compute_array_checksum, verify_checksum
from skerry.storage.records import Record, create_record, get_field_values
from skerry.storage.spill import SpilledArray
from skerry.storage.staging import stage_file, sync_directory, sync_tree

State = dict[str, Any]
Arrays = dict[str, np.ndarray]
type JsonValue = str | int | float | bool | Sequence[JsonValue] | Mapping[str, JsonValue] | None
type JsonObject = Mapping[str, JsonValue]

_TREE_KEY, _BASE_REFERENCE_MARKER = "tree", "as shared"
_CHECKSUM_KEY = "crc32c"
_SIZED_TYPES = (np.ndarray, np.generic, SpilledArray)
_RECORD_KEY = "\0record"
"""Holds a record's id, or None in the wrapper around a dict that itself has this key."""


class CorruptFileError(SkerryError):
    """A stored file is missing, truncated or does not match its checksum."""

    def __init__(
        self, path: Path, reason: str, advice: str = "Restore it from a backup, or train again."
    ) -> None:
        super().__init__(f"{path} is damaged: {reason}. {advice}")
        self.reason = reason


def pack_state(state: State) -> bytes:
    """Return a safetensors file with each array under its path, and the rest as JSON.

    It has no checksum, so use it for messages and `pack_state_with_checksum` for storage.
    """
    return safetensors.numpy.save(_flatten_state(state))


def pack_state_with_checksum(state: State) -> bytes:
    """As `pack_state`, with a checksum in the metadata, which `unpack_state` verifies."""
    arrays = _flatten_state(state)
    return safetensors.numpy.save(arrays, {_CHECKSUM_KEY: compute_array_checksum(arrays)})


def pack_state_to_file(state: State, path: Path) -> None:
    """As `pack_state_with_checksum`, but into a new file, without copying large arrays."""
    arrays = _flatten_state(state)
    try:
        safetensors.numpy.save_file(arrays, path, {_CHECKSUM_KEY: compute_array_checksum(arrays)})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    sync_tree(path)
    sync_directory(path.parent)


def write_state(path: Path, state: State) -> None:
    """Store `state` atomically, with a checksum."""
    write_file_atomically(path, pack_state_with_checksum(state))


def read_state(path: Path) -> State:
    """Read stored state, and raise CorruptFileError if it cannot be parsed or verified."""
    try:
        return unpack_state(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(path, str(error)) from None


def _flatten_state(state: State) -> Arrays:
    arrays: Arrays = {}
    tree = _extract_arrays(state, [], arrays)
    return arrays | {_TREE_KEY: np.frombuffer(json.dumps(tree).encode(), np.uint8)}


def _extract_arrays(value: Any, path: list[str | int], arrays: Arrays) -> Any:
    # Not a closure, which would be a cycle and keep the arrays until the next collection.
    if isinstance(value, np.ndarray | SpilledArray):
        arrays[json.dumps(path)] = np.require(np.asarray(value), requirements="C")
        return None
    if isinstance(value, Record):
        value = {_RECORD_KEY: value.record_id, **get_field_values(value)}
    elif isinstance(value, dict) and _RECORD_KEY in value:
        value = {_RECORD_KEY: None, "items": list(value.items())}
    if isinstance(value, dict):
        return {key: _extract_arrays(item, [*path, key], arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_arrays(item, [*path, i], arrays) for i, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def unpack_state(data: bytes) -> State:
    """Invert `pack_state`. Tuples outside records become lists. Other bytes raise ValueError."""
    try:
        arrays = safetensors.numpy.load(data)
        # 0.1.0 wrote no metadata, so any metadata must hold the checksum. A damaged
        # "__metadata__" key is read as a malformed tensor, which safetensors rejects.
        if (metadata := _read_metadata(data)) is not None:
            verify_checksum(compute_array_checksum(arrays), metadata.get(_CHECKSUM_KEY))
        state = json.loads(arrays.pop(_TREE_KEY).tobytes())
        for name, array in arrays.items():
            *parents, last = json.loads(name)
            container = state
            for key in parents:
                container = container[key]
            container[last] = array
        return dict(_restore_records(state))
    except (safetensors.SafetensorError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"not Skerry's format ({error})") from None


def _restore_records(value: Any) -> Any:
    if isinstance(value, list):
        return [_restore_records(item) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _restore_records(item) for key, item in value.items()}
    if _RECORD_KEY not in items:
        return items
    record_id = items.pop(_RECORD_KEY)
    return dict(items["items"]) if record_id is None else create_record(str(record_id), items)


def has_checksum(data: bytes) -> bool:
    """Whether `data`, which `unpack_state` accepts, has a checksum."""
    return _read_metadata(data) is not None


def _read_metadata(data: bytes) -> dict[str, str] | None:
    # safetensors exposes metadata only for files, not for bytes.
    header_size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + header_size]).get("__metadata__")


def deduplicate_state[T](value: T, base: object) -> T:
    """Replace each record or dict that is the same object in `base` by a marker.

    The result is only for storage, until `restore_deduplicated_state` is given the same `base`.
    """

    def deduplicate_child(child: Any, base_child: Any) -> Any:
        is_shared = child is base_child and isinstance(child, dict | Record)
        return _BASE_REFERENCE_MARKER if is_shared else deduplicate_state(child, base_child)

    return _map_children(deduplicate_child, value, base)


def restore_deduplicated_state[T](value: T, base: object) -> T:
    def restore_child(child: Any, base_child: Any) -> Any:
        is_marker = isinstance(child, str) and child == _BASE_REFERENCE_MARKER
        return base_child if is_marker else restore_deduplicated_state(child, base_child)

    return _map_children(restore_child, value, base)


def _map_children(function: Callable[[Any, Any], Any], value: Any, base: Any) -> Any:
    """Apply `function` to each field or item of `value` and its counterpart in `base`."""
    if isinstance(value, Record) and type(value) is type(base):
        return type(value)(**_map_children(function, *map(get_field_values, (value, base))))
    if isinstance(value, dict) and isinstance(base, dict):
        return type(value)(
            {key: function(item, base[key]) if key in base else item for key, item in value.items()}
        )
    return value


def count_state_bytes(value: Any) -> int:
    """Return the size of the numbers in `value`, without keys or framing."""
    # This runs for every request and reply, so it tests the commonest types first.
    if isinstance(value, _SIZED_TYPES):
        return value.nbytes
    if isinstance(value, (int, float)):
        return 8
    if isinstance(value, (list, tuple)):
        return sum(map(count_state_bytes, value))
    if isinstance(value, dict):
        return sum(map(count_state_bytes, value.values()))
    if isinstance(value, Record):
        return sum(map(count_state_bytes, get_field_values(value).values()))
    return 0


def write_file_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write `data` to `path`. A crash leaves either the old file or the complete new one."""
    # The temporary name is unique, because a node and `skerry approve` may write at once.
    with stage_file(path, mode) as partial:
        with partial.open("r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    sync_directory(path.parent)
