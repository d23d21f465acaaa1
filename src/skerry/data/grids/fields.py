"""One variable of one file, read in blocks of steps through a cache of bounded size."""

import re
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any, TypedDict

import numpy as np
from cachetools import LRUCache

from skerry.data.grids import cells
from skerry.data.grids.channels import Channel
from skerry.errors import SkerryError

AXIS_NAMES = ("time", "level", "latitude", "longitude")
BYTES_PER_MIB = 1 << 20
MIN_CACHE_BYTES, MAX_CACHE_BYTES = 128 * BYTES_PER_MIB, 1024 * BYTES_PER_MIB
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = BYTES_PER_MIB // 2, 128 * BYTES_PER_MIB
_MIN_FLOAT_FILL_VALUE = np.float32(9.9e36)


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert any exception to a SkerryError prefixed with the file's `name`.

    The format libraries raise many exception types for corrupt files.
    """
    name = name and f"{name}: "
    try:
        yield
    except SkerryError as error:
        raise type(error)(f"{name}{error}") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        reason = (reason or type(error).__name__).rstrip(".")
        raise SkerryError(f"{name}It cannot be read: {reason}.") from None


def read_valid_values(variable: Any) -> np.ndarray:
    """Load `variable` with NaN outside CF's valid range and for NetCDF's default fill value.

    xarray masks only a declared fill value.
    """
    values, attrs, encoding = variable.to_numpy(), variable.attrs, variable.encoding
    if values.dtype.kind not in "fiu" or not values.size:
        return values
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    dtype = np.dtype(encoding.get("dtype", values.dtype))
    is_invalid = abs(values) > _MIN_FLOAT_FILL_VALUE
    tolerance = abs(scale) / 2 * (dtype.kind != "f")
    if dtype.kind in "iu" and dtype.itemsize > 1 and encoding.get("_FillValue") is None:
        fill_value = np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min + 1
        is_invalid |= abs(values - (fill_value * scale + offset)) < tolerance
    limits = attrs.get("valid_range", (attrs.get("valid_min", -inf), attrs.get("valid_max", inf)))
    kinds = "".join(np.asarray(limit).dtype.kind for limit in np.ravel(np.array(limits, object)))
    if re.fullmatch("[fiu]{2}", kinds) and limits[0] < limits[1] and np.isfinite(limits).any():
        # Integer limits are packed, as CF requires. NCEP's are floats in the unpacked unit.
        limits = np.array(limits, float)
        low, high = limits if kinds == "ff" else np.sort(limits * scale + offset)
        is_valid = (values >= low - tolerance) & (values <= high + tolerance)
        # A range that excludes all of a varying field is left over from other units.
        if is_valid.any() or len(np.unique(values[~is_invalid])) < 3:
            is_invalid |= ~is_valid
    return np.where(is_invalid, np.nan, values) if is_invalid.any() else values


class FieldMetadata(TypedDict, total=False):
    names: dict[str, str]
    """CF long_name and standard_name."""
    flags: dict[float, str]
    """CF flag_meanings by flag value."""
    members: int
    """The ensemble size."""
    level: dict[str, str]
    """CF attributes of the level coordinate."""
    variant: tuple[str, str]
    """The statistic over time and GRIB's type of level, each '' if the file states none."""
    has_model_calendar: bool
    has_overlapping_periods: bool


@dataclass(frozen=True, eq=False)
class GridField:
    source: str
    """The file's name, for messages."""
    owner: str
    stored_name: str
    """The variable's name in the file."""
    channels: tuple[Channel, ...]
    """One for each level."""
    times: np.ndarray | None
    """In the file's order. None if the field is static."""
    latitudes: np.ndarray
    longitudes: np.ndarray
    values: Any
    """An xarray variable that is still on disk."""
    dims: dict[str, str]
    """The dimension name for each of AXIS_NAMES that the variable has."""
    chunk_length: int = 1
    """Time steps per storage chunk. Reading one step reads the whole chunk."""
    metadata: FieldMetadata = field(default_factory=FieldMetadata)
    leads: np.ndarray | int = 0
    """For a forecast, the seconds from its run to each of `times`."""
    coarsening_weights: tuple[np.ndarray, np.ndarray] | None = None
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def extent_key(self) -> bytes:
        """A key that is equal for fields that cover the same cells."""
        axes = np.sort(self.latitudes), np.sort(cells.normalize_longitudes(self.longitudes))
        return (np.concatenate(axes).round(3) + 0.0).tobytes()

    def get_times(self) -> np.ndarray:
        """Return `times`, which are empty for a static field."""
        return np.empty(0, "datetime64[s]") if self.times is None else self.times

    def select_steps(self, mask: np.ndarray) -> GridField | None:
        """Return the time steps where `mask` is True, or None if there are none."""
        if mask.all() or not mask.any():
            return self if mask.all() else None
        values = self.values.isel({self.dims["time"]: np.flatnonzero(mask)})
        times, leads = self.get_times()[mask], np.broadcast_to(self.leads, mask.shape)[mask]
        return replace(self, times=times, leads=leads, values=values, cache_key=uuid.uuid4().hex)

    def coarsen_cells(self, degrees: float) -> GridField:
        axes = cells.compute_enclosing_axes([(self.latitudes, self.longitudes)])
        coarse, (row_weights, column_weights) = cells.coarsen_axes(axes, degrees)
        rows = cells.find_axis_indices(self.latitudes, axes[0])
        columns = cells.find_axis_indices(self.longitudes, axes[1], circle=True)
        return replace(
            self,
            latitudes=coarse[0],
            longitudes=coarse[1],
            coarsening_weights=(row_weights[:, rows], column_weights[:, columns]),
            cache_key=uuid.uuid4().hex,
        )

    def to_static(self) -> GridField:
        """Return the first time step as a static field."""
        dims = {axis: dim for axis, dim in self.dims.items() if axis != "time"}
        values = self.values.isel({self.dims["time"]: 0}) if "time" in self.dims else self.values
        return replace(self, times=None, values=values, dims=dims, cache_key=uuid.uuid4().hex)

    @property
    def steps_per_block(self) -> int:
        """Time steps per block: whole chunks, unless a chunk exceeds _MAX_BLOCK_BYTES."""
        frame_bytes = 4 * self.values.size // max(1, len(self.get_times()))
        if self.chunk_length * frame_bytes > _MAX_BLOCK_BYTES:
            return max(1, _MAX_BLOCK_BYTES // frame_bytes)
        return self.chunk_length * max(1, _MIN_BLOCK_BYTES // (self.chunk_length * frame_bytes))

    def get_block(self, index: int, levels: tuple[int, ...], capacity_bytes: int) -> np.ndarray:
        """Return cached block `index` as [step, level, latitude, longitude]. Do not modify it."""
        key = self.cache_key, index, levels
        return _block_cache.get_or_load(key, lambda: self.load_block(index, levels), capacity_bytes)

    def load_block(self, index: int, levels: tuple[int, ...]) -> np.ndarray:
        has_all_levels = len(levels) == len(self.channels)
        indexers = {
            "time": slice(index * self.steps_per_block, (index + 1) * self.steps_per_block),
            "level": slice(None) if has_all_levels else list(levels),
        }
        with wrap_read_errors(self.source):
            part = self.values.isel({self.dims[a]: indexers[a] for a in indexers if a in self.dims})
            values = read_valid_values(part).astype(np.float32, copy=False)
        order = [part.dims.index(self.dims[axis]) for axis in AXIS_NAMES if axis in self.dims]
        absent_axes = tuple(i for i, axis in enumerate(AXIS_NAMES) if axis not in self.dims)
        values = np.expand_dims(values.transpose(order), absent_axes)
        weights = self.coarsening_weights
        return cells.compute_area_weighted_mean(values, *weights) if weights else values


def collect_times(fields: Iterable[GridField]) -> np.ndarray:
    """Return the distinct times of `fields`, sorted."""
    return np.unique(np.concatenate([field.get_times() for field in fields]))


class _BlockCache:
    """An LRU cache of blocks, shared by all grids in this process."""

    def __init__(self) -> None:
        # Unbounded here, as each grid passes its own capacity to get_or_load.
        self._blocks: LRUCache[Hashable, np.ndarray] = LRUCache(inf, lambda block: block.nbytes)
        # Held while loading too: HDF5 and ecCodes are not thread-safe.
        self._lock = threading.Lock()

    def get_or_load(
        self, key: Hashable, load: Callable[[], np.ndarray], capacity_bytes: int
    ) -> np.ndarray:
        """Return the block for `key`, and evict other blocks down to `capacity_bytes`."""
        with self._lock:
            if (block := self._blocks.get(key)) is None:
                block = self._blocks[key] = load()
            while self._blocks.currsize > capacity_bytes and len(self._blocks) > 1:
                self._blocks.popitem()
            return block


_block_cache = _BlockCache()
