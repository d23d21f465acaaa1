"""Spilling arrays to disk, so that idle owners use little memory."""

import tempfile
import threading
from collections import defaultdict
from typing import IO, Any

import numpy as np

from skerry.errors import SkerryError

MIN_SPILL_BYTES = 1 << 14
"""Smaller arrays stay in memory."""

_lock = threading.Lock()
_spill_file: list[IO[bytes]] = []
"""At most one per process. It is anonymous, so it is freed even if the process is killed."""
_free_offsets: defaultdict[int, list[int]] = defaultdict(list)
"""Reusable offsets in the spill file, by block size in bytes."""


class DiskFullError(SkerryError):
    """A write to disk failed. The job itself is valid."""


def spill_array(values: np.ndarray) -> Any:
    """Return a serializable copy of `values`, on disk if it is large. Read it with `np.asarray`."""
    return SpilledArray(values) if values.nbytes >= MIN_SPILL_BYTES else values.copy()


class SpilledArray:
    def __init__(self, values: np.ndarray) -> None:
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        self._free_list = _free_offsets[self.nbytes]
        with _lock:
            try:
                if not _spill_file:
                    _spill_file.append(tempfile.TemporaryFile())  # noqa: SIM115
                (file,) = _spill_file
                self._offset = (
                    file.seek(self._free_list.pop()) if self._free_list else file.seek(0, 2)
                )
                file.write(np.ascontiguousarray(values).data)
                file.flush()
            except OSError as error:
                raise DiskFullError(
                    f"Cannot keep private weights in {tempfile.gettempdir()}: {error.strerror}. "
                    "Free disk space there, or set TMPDIR to another directory."
                ) from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with _lock:
            _spill_file[0].seek(self._offset)
            values = np.empty(self.shape, self.dtype)
            _spill_file[0].readinto(values.data)  # type: ignore[attr-defined]
        return values.astype(dtype or self.dtype, copy=False)

    def __reduce__(self) -> Any:
        """Pickle as an ordinary array, because other processes cannot read the spill file."""
        return np.asarray(self).__reduce__()

    def __del__(self) -> None:
        if hasattr(self, "_offset"):
            self._free_list.append(self._offset)
