"""CRC-32C checksums, which detect accidental corruption of stored data but not tampering."""

import json
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np


def compute_checksum(data: bytes) -> str:
    return f"{google_crc32c.value(data):08x}"


def compute_json_checksum(value: Any) -> str:
    """Checksum a JSON value, independently of its file's indentation and line endings."""
    return compute_checksum(json.dumps(value).encode())


def compute_array_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Checksum the names, dtypes, shapes and values of C-contiguous arrays, without a copy."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)  # as safetensors stores it
        checksum = google_crc32c.extend(checksum, f"{name}{array.dtype.str}{array.shape}".encode())
        checksum = google_crc32c.extend(checksum, array.reshape(-1).view(np.uint8))
    return f"{checksum:08x}"


def verify_checksum(actual: str, expected: object) -> None:
    if actual != expected:
        raise ValueError("its content does not match its checksum")
