"""Summary statistics of gridded data, with the same keys as a table's summary."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.config.reader_options import ReaderOptions
from skerry.data.grids import cells, owners, reader
from skerry.data.grids.fields import BYTES_PER_MIB, GridField, collect_times
from skerry.data.grids.grid import Grid
from skerry.errors import SkerryError
from skerry.storage.serialization import JsonObject

MAX_SAMPLE_BYTES = 1024 * BYTES_PER_MIB
"""The maximum number of bytes of a grid that are sampled for the statistics."""


def summarize_grid_source(source: Any, options: ReaderOptions) -> JsonObject:
    """Summarize `source`. A row is a time step, and a column is a variable with all its levels."""
    notes: list[str] = []
    fields = reader.open_fields(source, options, notes)
    by_file: dict[str, list[GridField]] = {}
    for field in fields:
        by_file.setdefault(field.source, []).append(field)
    grids, grids_by_owner, unmerged = [], {}, dict(by_file)
    try:
        merged = replace(reader.merge_fields(fields, options, notes), provenance={"source": source})
        grids, grids_by_owner = [merged], owners.split_grid_by_owner(merged) or {"data": merged}
        for field in merged.fields:
            unmerged.pop(field.source, None)
    except SkerryError as error:
        if len(by_file) == 1:
            raise
        notes.append(f"The files do not make one grid, so each is shown alone. {error}")
    for name, file_fields in unmerged.items():
        with suppress(SkerryError):  # The file is static, or excluded by the settings.
            grids_by_owner[name] = reader.merge_fields(file_fields, options, notes)
            grids.append(grids_by_owner[name])
    if not grids:
        raise SkerryError(notes[-1])
    columns: dict[str, Any] = {}
    for grid in grids:
        columns = _summarize_variables(grid, notes) | columns
    by_owner = {owner: _summarize_grid(grid, notes) for owner, grid in grids_by_owner.items()}
    return {
        "rows": sum(len(grid.times) for grid in grids),
        "start": min(summary["start"] for summary in by_owner.values()),
        "end": max(summary["end"] for summary in by_owner.values()),
        "owners": list(grids_by_owner),
        "columns": dict(sorted(columns.items())),
        "by_owner": by_owner,
        "files": [_summarize_file(name, file_fields) for name, file_fields in by_file.items()],
        "notes": list(dict.fromkeys(notes)),
    }


def _summarize_time_range(times: np.ndarray) -> dict[str, Any]:
    start, end = (str(times.min()), str(times.max())) if len(times) else (None, None)
    return {"rows": len(times), "start": start, "end": end, "clock": start and "UTC"}


def _summarize_file(name: str, fields: list[GridField]) -> dict[str, Any]:
    return {"name": name, **_summarize_time_range(collect_times(fields)), "assumed": {}}


def _summarize_grid(grid: Grid, notes: list[str]) -> dict[str, Any]:
    try:
        step = grid.frequency
    except SkerryError as error:
        step = None
        notes.append(str(error))
    summary = {"sites": [], "step": step, **_summarize_time_range(grid.times)}
    for name, axis in (("latitude", grid.latitudes), ("longitude", grid.longitudes)):
        spacing = cells.compute_spacing(axis)
        summary[name] = {"count": len(axis), "first": axis[0], "last": axis[-1], "step": spacing}
    return summary | {"wraps": grid.is_periodic}


def _summarize_variables(grid: Grid, notes: list[str]) -> dict[str, Any]:
    frame_bytes = 4 * len(grid.channels) * grid.shape[0] * grid.shape[1]
    block_length = max(1, min(grid.steps_per_block, 128 * BYTES_PER_MIB // frame_bytes))
    starts = np.arange(0, len(grid.times), block_length)
    block_count = max(2, MAX_SAMPLE_BYTES // (block_length * frame_bytes))
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, block_count).round().astype(int))]
    blocks = (grid.read_frames(slice(start, start + block_length)) for start in starts.tolist())
    dynamic_statistics = np.stack(list(map(_compute_channel_statistics, blocks)))
    read_count = int(np.minimum(block_length, len(grid.times) - starts).sum())
    if read_count < len(grid.times):
        notes.append(
            f"The figures are from {read_count:,} of {len(grid.times):,} steps, spread evenly."
        )
    columns = {}
    for channels, statistics in (
        (grid.channels, dynamic_statistics),
        (grid.statics, _compute_channel_statistics(grid.read_static_fields()[None])),
    ):
        for variable in dict.fromkeys(channel.variable for channel in channels):
            indices = [i for i, channel in enumerate(channels) if channel.variable == variable]
            count, total, low, high = statistics[..., indices, :].reshape(-1, 4).T
            variable_channels = [channels[i] for i in indices]
            field = grid.get_field(variable_channels[0])
            has_values = count.sum() > 0
            # The geopotential of the ground may have the same name as that aloft.
            columns[field.stored_name + " (static)" * (field.stored_name in columns)] = {
                "kind": "number",
                "count": int(count.sum()),
                "mean": total.sum() / count.sum() if has_values else None,
                "min": low.min() if has_values else None,
                "max": high.max() if has_values else None,
                "unit": variable_channels[0].units or None,
                "levels": [c.level for c in variable_channels if c.level is not None],
                "channels": [channel.name for channel in variable_channels],
                "static": channels is grid.statics,
                "members": field.metadata["members"],
            }
    return columns


def _compute_channel_statistics(frames: np.ndarray) -> np.ndarray:
    """Return the count, sum, minimum and maximum of each channel's finite values."""
    reduction: Any = {"axis": (0, 2, 3), "where": np.isfinite(frames)}
    count, total = reduction["where"].sum((0, 2, 3)), frames.sum(dtype=float, **reduction)
    low, high = frames.min(initial=np.inf, **reduction), frames.max(initial=-np.inf, **reduction)
    return np.stack([count, total, low, high], -1)
