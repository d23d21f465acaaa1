"""Fields on one grid and one time axis. Values stay on disk until `read_frames` is called."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from skerry.data.grids import cells
from skerry.data.grids.aggregation import ChannelAggregator
from skerry.data.grids.channels import Channel, are_units_equivalent, resolve_channels
from skerry.data.grids.fields import MAX_CACHE_BYTES, MIN_CACHE_BYTES, GridField, collect_times
from skerry.data.grids.times import format_timestamp, infer_step, shift_times
from skerry.data.resampling import Frequency
from skerry.errors import SkerryError, format_list
from skerry.storage.serialization import JsonObject


class GridProvenance(TypedDict, total=False):
    """The arguments of `read_grid`, and which owner's or extent's subgrid was selected."""

    source: Any
    reading: JsonObject
    targets: list[str]
    inputs: list[str] | None
    owner: str
    box: int


class GridState(GridProvenance):
    """The stored JSON form of a grid."""

    format: int
    times: list[Any]
    """The first time, the last time and the step count."""
    latitudes: list[float]
    longitudes: list[float]
    channels: list[list[Any]]
    statics: list[list[Any]]
    mask: str | None
    """Packed bits, in hexadecimal."""


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    times: np.ndarray
    """Ascending datetime64[s], in UTC."""
    latitudes: np.ndarray
    """Ascending."""
    longitudes: np.ndarray
    """Increasing continuously, so a box across the date line exceeds 180."""
    channels: tuple[Channel, ...]
    statics: tuple[Channel, ...]
    """Fields that have no time, such as a land mask."""
    fields: tuple[GridField, ...]
    """In priority order: where several have a value, the first is used."""
    mask: np.ndarray | None = None
    """Cells where this is False read as NaN."""
    notes: tuple[str, ...] = ()
    provenance: GridProvenance = dataclasses.field(default_factory=GridProvenance)
    """The paths and settings that it was read with."""
    aggregation_step: Frequency | None = None
    """The step to which channels with finer fields are aggregated."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitudes), len(self.longitudes)

    @property
    def channel_names(self) -> list[str]:
        return [channel.name for channel in self.channels]

    @property
    def is_periodic(self) -> bool:
        return cells.is_periodic(self.longitudes)

    @cached_property
    def step(self) -> Frequency:
        """The time step. Raises SkerryError for a single step or uneven steps."""
        times, timed_fields = self.times, (f for f in self.fields if f.times is not None)
        sources = format_list(dict.fromkeys(field.source for field in timed_fields), 3)
        if not (step := infer_step(times)):
            raise SkerryError(
                f"{sources}: The series is too short: it has only one time, "
                f"{format_timestamp(times[0])}. "
                "A forecast learns from how fields change over many steps."
            )
        if len(gaps := np.flatnonzero(shift_times(times[:-1], step, 1) != times[1:])):
            before, after = map(format_timestamp, times[gaps[0] : gaps[0] + 2])
            raise SkerryError(
                f"{sources}: The time steps are uneven. Most are {step} apart, but {before} is "
                f"followed by {after}. Keep even steps with --every, choose a span without gaps "
                "with --data-from and --data-until, or add what is missing."
            )
        return step

    @property
    def frequency(self) -> str:
        """The time step as text, such as 6h."""
        return str(self.step)

    @cached_property
    def steps_per_block(self) -> int:
        """The number of consecutive steps that are read from disk together."""
        return max((mapping.field.steps_per_block for mapping in self._dynamic_mappings), default=1)

    def read_frames(self, steps: Sequence[int] | np.ndarray | slice) -> np.ndarray:
        """Read `steps` as new float32 [step, channel, latitude, longitude], NaN if missing."""
        times = self.times[steps]
        frames = self._assemble_frames(self._dynamic_mappings, times, len(self.channels))
        for channel_index, aggregator in self._aggregators.items():
            for frame, time in zip(frames, times, strict=True):
                frame[channel_index] = aggregator.read_frame(time)
        return frames

    def shuffle_steps(self, steps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Shuffle the ascending `steps` so that each block is read from disk about once.

        Segments that fit in the cache are shuffled, and so are the steps within each.
        """
        block_length = self.steps_per_block
        cached_count = self._cache_capacity_bytes // self._frame_bytes
        if block_length == 1 or len(self.times) <= cached_count:
            return rng.permutation(steps)
        block_count = max(1, cached_count // block_length - 2)
        offset = block_length * rng.integers(block_count)
        segments = (steps + offset) // (block_length * block_count)
        order = rng.permutation(segments.max(initial=0) + 1)
        return steps[np.lexsort((rng.random(len(steps)), order[segments]))]

    def read_static_fields(self) -> np.ndarray:
        """Read the static fields as [channel, latitude, longitude]."""
        mappings = self._build_field_mappings(self.statics, False)
        return self._assemble_frames(mappings, self.times[:1], len(self.statics))[0]

    def get_field(self, channel: Channel) -> GridField:
        """Return the first field that contains `channel`."""
        return next(f for f in self.fields if any(c.key == channel.key for c in f.channels))

    def select_channels(self, names: Iterable[str], setting: str = "inputs") -> Grid:
        """Return a grid that reads only the channels matching `names`, in that order."""
        return replace(self, channels=tuple(resolve_channels(names, self.channels, setting)))

    def crop_to_mask(self, mask: np.ndarray) -> Grid:
        """Crop to the bounding box of `mask`, and mask the cells where it is False."""
        mask = np.broadcast_to(mask, self.shape) & (True if self.mask is None else self.mask)
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if not len(rows):
            raise SkerryError(
                f"No cell is in that region. The data covers {self.extent_description}."
            )
        width = len(self.longitudes)
        first, last = columns[0], columns[-1]
        gaps = np.diff(columns)
        if self.is_periodic and gaps.max(initial=0) > first + width - last:
            first, last = columns[gaps.argmax() + 1] - width, columns[gaps.argmax()]
        columns = np.arange(first, last + 1)
        longitudes = self.longitudes[columns] - 360 * (columns < 0)
        new_mask = mask[rows[0] : rows[-1] + 1, columns]
        return replace(
            self,
            latitudes=self.latitudes[rows[0] : rows[-1] + 1],
            longitudes=(longitudes - 360 * ((longitudes[0] + 180) // 360)).round(6),
            mask=None if new_mask.all() else new_mask,
        )

    def build_box_mask(
        self, south: float, north: float, west: float = 0, east: float = 360
    ) -> np.ndarray:
        """Return the mask of a box, edges included. The box extends eastward from `west`."""
        width = 360 if east - west >= 360 else (east - west) % 360
        tolerance = cells.COORDINATE_TOLERANCE
        rows = (self.latitudes >= south - tolerance) & (self.latitudes <= north + tolerance)
        columns = cells.normalize_longitudes(self.longitudes - west) <= width + tolerance
        return rows[:, None] & columns

    def reindex_axes(self, latitudes: np.ndarray, longitudes: np.ndarray) -> Grid:
        """Return this grid on other `latitudes` and `longitudes`. New cells are NaN."""
        rows = cells.find_axis_indices(latitudes, self.latitudes)
        columns = cells.find_axis_indices(longitudes, self.longitudes, circle=True)
        mask = (rows >= 0)[:, None] & (columns >= 0)
        mask &= True if self.mask is None else self.mask[np.ix_(rows, columns)]
        new_mask = None if mask.all() else mask
        return replace(self, latitudes=latitudes, longitudes=longitudes, mask=new_mask)

    def require_channels(
        self, channels: Iterable[Sequence[Any]], statics: Iterable[Sequence[Any]] = ()
    ) -> Grid:
        """Select `channels` and `statics`. Raise SkerryError if one is absent or in other units."""
        dynamics = _validate_channels(channels, self.channels)
        return replace(self, channels=dynamics, statics=_validate_channels(statics, self.statics))

    @property
    def extent_description(self) -> str:
        (south, north), (west, east) = self.latitudes[[0, -1]], self.longitudes[[0, -1]]
        return f"latitudes {south:g} to {north:g} and longitudes {west:g} to {east:g}"

    def compute_digest(self) -> str:
        """Hash the layout, file sizes and a few frames. Reading all frames may take hours."""
        layout = {k: v for k, v in self.to_state().items() if k not in self.provenance}
        sample_steps = np.unique(np.linspace(0, len(self.times) - 1, 4).astype(int))
        sizes = [file.stat()[6:9:2] for f in self.fields if (file := Path(f.source)).is_file()]
        frames = self.read_frames(sample_steps)
        return hashlib.sha256(repr((layout, sizes)).encode() + frames.data).hexdigest()

    def to_state(self) -> JsonObject:
        """Return JSON from which `reopen_grid` restores this grid, even if its files have grown.

        It contains local paths, so it must not leave the owner.
        """
        state: GridState = {
            "format": 1,
            **self.provenance,
            "times": [str(self.times[0]), str(self.times[-1]), len(self.times)],
            "latitudes": self.latitudes.tolist(),
            "longitudes": self.longitudes.tolist(),
            "channels": list(map(list, self.channels)),
            "statics": list(map(list, self.statics)),
            "mask": None if self.mask is None else np.packbits(self.mask).tobytes().hex(),
        }
        return cast(JsonObject, state)

    def __repr__(self) -> str:
        names = format_list(self.channel_names, 5)
        return f"<Grid: {names} at {len(self.times):,} times on {self.extent_description}>"

    @cached_property
    def _dynamic_mappings(self) -> list[_FieldMapping]:
        return self._build_field_mappings(self.channels, True)

    @cached_property
    def _aggregators(self) -> dict[int, ChannelAggregator]:
        aggregators, step = {}, self.aggregation_step
        for index, channel in enumerate(self.channels):
            fields = [m.field for m in self._dynamic_mappings if index in m.channels]
            if not (step and fields) or channel.aggregation == "last":
                continue
            source = replace(
                self, channels=(channel,), times=collect_times(fields), aggregation_step=None
            )
            if (source_step := infer_step(source.times)) and source_step.seconds < step.seconds:
                is_running = any(field.metadata["has_overlapping_periods"] for field in fields)
                aggregators[index] = ChannelAggregator(
                    channel.aggregation,
                    step,
                    source_step,
                    source.times,
                    source.read_frames,
                    is_running,
                )
        return aggregators

    @cached_property
    def _frame_bytes(self) -> int:
        """The cache size of one step. The cache holds each file's whole extent."""
        sizes = {
            (mapping.field.extent_key, channel): 4 * mapping.cell_count
            for mapping in self._dynamic_mappings
            for channel in mapping.channels
        }
        return max(1, sum(sizes.values()))

    @property
    def _cache_capacity_bytes(self) -> int:
        required_bytes = 4 * self.steps_per_block * self._frame_bytes
        return min(max(MIN_CACHE_BYTES, required_bytes), MAX_CACHE_BYTES)

    def _build_field_mappings(
        self, channels: tuple[Channel, ...], is_dynamic: bool
    ) -> list[_FieldMapping]:
        indices_by_key, mappings = {c.key: index for index, c in enumerate(channels)}, []
        for field in self.fields:
            levels = tuple(i for i, c in enumerate(field.channels) if c.key in indices_by_key)
            if not levels or is_dynamic == (field.times is None):
                continue
            rows = cells.find_axis_indices(field.latitudes, self.latitudes)
            columns = cells.find_axis_indices(field.longitudes, self.longitudes, circle=True)
            slices = product(cells.compute_copy_slices(rows), cells.compute_copy_slices(columns))
            if boxes := [((r, c), (to_r, to_c)) for (r, to_r), (c, to_c) in slices]:
                times = self.times[:1] if field.times is None else field.times
                order = np.argsort(times, kind="stable")
                targets = tuple(indices_by_key[field.channels[level].key] for level in levels)
                mappings.append(_FieldMapping(field, levels, targets, times[order], order, boxes))
        return mappings

    def _assemble_frames(
        self, mappings: list[_FieldMapping], times: np.ndarray, channel_count: int
    ) -> np.ndarray:
        out = np.empty((len(times), channel_count, *self.shape), np.float32)
        is_initialized = np.zeros(out.shape[:2], bool)
        first, last = (times.min(), times.max()) if len(times) else (self.times[0],) * 2
        for mapping in mappings:
            if mapping.times[0] <= last and mapping.times[-1] >= first:
                mapping.fill_frames(out, is_initialized, times, self._cache_capacity_bytes)
        out[~is_initialized] = np.nan
        if self.mask is not None:
            np.copyto(out, np.nan, where=~self.mask)
        return out


class _FieldMapping(NamedTuple):
    """The mapping from a field's levels, times and cells to those of a grid."""

    field: GridField
    levels: tuple[int, ...]
    channels: tuple[int, ...]
    times: np.ndarray
    """Sorted. `order` has the index of each in the file."""
    order: np.ndarray
    boxes: list[tuple[tuple[slice, slice], tuple[slice, slice]]]

    @property
    def cell_count(self) -> int:
        return len(self.field.latitudes) * len(self.field.longitudes)

    def fill_frames(
        self, out: np.ndarray, is_initialized: np.ndarray, times: np.ndarray, capacity_bytes: int
    ) -> None:
        time_indices = np.searchsorted(self.times, times).clip(max=len(self.times) - 1)
        frames = np.flatnonzero(self.times[time_indices] == times)
        blocks, offsets = np.divmod(self.order[time_indices[frames]], self.field.steps_per_block)
        covered_count = sum(out[:1, 0, *target].size for _, target in self.boxes)
        for index in np.unique(blocks).tolist():
            block = self.field.get_block(index, self.levels, capacity_bytes)
            for frame, offset in np.stack([frames, offsets], 1)[blocks == index].tolist():
                for values, channel in zip(block[offset], self.channels, strict=True):
                    plane, is_first_write = out[frame, channel], not is_initialized[frame, channel]
                    is_initialized[frame, channel] = True
                    if is_first_write and covered_count != plane.size:
                        plane.fill(np.nan)
                    for source, target in self.boxes:
                        is_writable = is_first_write or np.isnan(plane[target])
                        np.copyto(plane[target], values[source], where=is_writable)


def _validate_channels(
    required: Iterable[Sequence[Any]], present: tuple[Channel, ...]
) -> tuple[Channel, ...]:
    channels = tuple(Channel(*values) for values in required)
    units = {channel.key: channel.units for channel in present}
    if absent := [channel.name for channel in channels if channel.key not in units]:
        available = format_list(channel.name for channel in present) or "none of that kind"
        raise SkerryError(f"The data has no {format_list(absent)}. It has {available}.")
    for channel in channels:
        if not are_units_equivalent(channel.units, actual := units[channel.key]):
            raise SkerryError(f"{channel.name} is in {actual}, but must be in {channel.units}.")
    return channels
