"""Merging the fields of many files along time, level, variable and space into one grid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from skerry.config import reader_options
from skerry.config.reader_options import GridReaderOptions, ReaderOptions, parse_column_pairs
from skerry.config.settings import split_comma_separated
from skerry.data.files import is_xarray
from skerry.data.grids import cells, channels, dimensions, files, series
from skerry.data.grids.channels import Channel
from skerry.data.grids.fields import GridField, collect_times, wrap_read_errors
from skerry.data.grids.grid import Grid, GridProvenance
from skerry.data.grids.times import fill_calendar_gaps, format_timestamp, infer_step
from skerry.data.resampling import Frequency
from skerry.data.table import group_notes
from skerry.errors import SkerryError, format_list

type _ChannelKey = tuple[str, float | None]

_SUPPORTED_OPTIONS = {*GridReaderOptions.model_fields, "every", "aggregate", "ignore", "rename"}
_SUPPORTED_OPTIONS |= {"max_unpacked_gb"}
# The CDS repeats these at every step. Without a level, z may be at the surface or at one level.
_TIME_INVARIANT_VARIABLES = {"lsm", "slt", "z", "cvl", "cvh", "tvl", "tvh", "cl"}
_TIME_INVARIANT_VARIABLES |= {"sdor", "isor", "anor", "slor"}


def read_grid(
    source: Any,
    options: ReaderOptions | None = None,
    *,
    targets: Sequence[str] = (),
    inputs: Sequence[str] | None = None,
) -> Grid:
    """Read `source` as one grid, with the channels of `targets` first.

    `source` is a path, a URL, an xarray object, a list of those, or a mapping of owners' names to
    any of them. If `inputs` is given, no other variables are kept. Only coordinates are read.
    """
    options, notes = options or ReaderOptions(), list[str]()
    fields = open_fields(source, options, notes)
    if options.member and all(field.metadata["members"] == 1 for field in fields):
        raise SkerryError(f"The data is no ensemble, so it has no member {options.member}.")
    grid = merge_fields(fields, options, notes, targets, inputs)
    setting_names = set(ReaderOptions.model_fields)
    provenance = GridProvenance(
        source=_to_absolute_source(source),
        reading=options.model_dump(mode="json", include=setting_names, exclude_defaults=True),
        targets=list(targets),
        inputs=None if inputs is None else list(inputs),
    )
    return replace(grid, provenance=provenance)


def open_fields(source: Any, options: ReaderOptions, notes: list[str]) -> list[GridField]:
    changed = [name for name, default in ReaderOptions() if getattr(options, name) != default]
    if options.repeats == "mean":  # Job files state it where it was the default.
        changed.remove("repeats")
    if unsupported := [name for name in changed if name not in _SUPPORTED_OPTIONS]:
        flags = format_list("--" + name.replace("_", "-") for name in unsupported)
        raise SkerryError(f"Leave out {flags}: the data is a grid, not a table.")
    fields: list[GridField] = []
    notes_by_file: list[tuple[str, list[str]]] = []
    for name, owner, dataset, file_options in files.open_datasets(source, options, notes):
        file_notes: list[str] = []
        with wrap_read_errors(name):
            for field in dimensions.extract_fields(dataset, name, owner, file_options, file_notes):
                fields.append(field.coarsen_cells(options.coarsen) if options.coarsen else field)
        if not dimensions.is_grid(dataset):
            file_notes.append(f"Left out: {dimensions.NO_GRID_MESSAGE}")
        notes_by_file.append((Path(name).name, file_notes))
    notes += group_notes(notes_by_file)
    if not fields:
        raise SkerryError(" ".join(["There are no gridded fields to read.", *notes[:3]]))
    return series.reconcile_fields(fields, _parse_step(options), notes)


def _parse_step(options: ReaderOptions) -> Frequency | None:
    return Frequency.parse(options.every) if options.every else None


def merge_fields(
    fields: list[GridField],
    options: ReaderOptions,
    notes: list[str],
    targets: Sequence[str] = (),
    inputs: Sequence[str] | None = None,
) -> Grid:
    fields = _convert_static_fields(fields)
    timed_fields = [field for field in fields if field.times is not None]
    static_fields = [field for field in fields if field.times is None]
    dynamics, statics = _collect_channels(timed_fields), _collect_channels(static_fields)
    target_channels = channels.resolve_channels(targets, dynamics, "target")
    selected = _select_channels([*dynamics, *statics], target_channels, options, inputs)
    dynamics = [c for c in dict.fromkeys([*target_channels, *dynamics]) if c in selected]
    if not dynamics:
        raise SkerryError(f"{_format_sources(fields)}: No field that is read has a time.")
    times, dynamics = _intersect_times(timed_fields, dynamics, target_channels, options, notes)
    timed_fields = _filter_fields(timed_fields, dynamics)
    step = _parse_step(options) or infer_step(times)
    if step and any(field.metadata["has_model_calendar"] for field in timed_fields):
        times = fill_calendar_gaps(times, step)
        notes.append("Kept a model calendar's dates. Days that either calendar lacks are missing.")
    extents = list({field.extent_key: field for field in timed_fields}.values())
    with wrap_read_errors(_format_sources(extents)):
        axes = cells.compute_enclosing_axes((f.latitudes, f.longitudes) for f in extents)
    static_fields = _filter_fields(static_fields, [c for c in statics if c in selected])
    if misaligned := [field for field in static_fields if not _is_aligned_with_axes(field, axes)]:
        names = format_list(dict.fromkeys(field.stored_name for field in misaligned))
        notes.append(f"Left out {names} of {_format_sources(misaligned)}: it is on another grid.")
    static_fields = [field for field in static_fields if field not in misaligned]
    statics = [c for c in statics if c in selected and _filter_fields(static_fields, [c])]
    _validate_overlaps(timed_fields)
    dynamics = _apply_channel_settings(dynamics, targets, options)
    grid = Grid(times, *axes, tuple(dynamics), tuple(statics), (*timed_fields, *static_fields))
    return replace(grid, notes=tuple(dict.fromkeys(notes)), aggregation_step=step)


def _apply_channel_settings(
    dynamics: list[Channel], targets: Sequence[str], options: ReaderOptions
) -> list[Channel]:
    """Return `dynamics` with the spellings of `targets` and the aggregations of `options`."""
    updated = {channel: channel for channel in dynamics}
    for target in split_comma_separated(targets):
        if len(matches := channels.match_channels(target, dynamics)) == 1:
            updated[matches[0]] = matches[0]._replace(name=target)
    for name, aggregation in parse_column_pairs(options.aggregate).items():
        if aggregation in ("first", "direction"):
            raise SkerryError("On grids, --aggregate takes last, sum, increase, mean, min or max.")
        for channel in channels.match_channels(name, dynamics):
            updated[channel] = updated[channel]._replace(aggregation=aggregation)
    return list(updated.values())


def _filter_fields(fields: list[GridField], selected_channels: list[Channel]) -> list[GridField]:
    keys = {channel.key for channel in selected_channels}
    return [field for field in fields if any(channel.key in keys for channel in field.channels)]


def _is_aligned_with_axes(field: GridField, axes: cells.GridAxes) -> bool:
    """Return whether `field` covers every cell of some box on `axes`."""
    rows = cells.find_axis_indices(field.latitudes, axes[0])
    columns = cells.find_axis_indices(field.longitudes, axes[1], True)
    axis_indices = [np.unique(indices[indices >= 0]) for indices in (rows, columns)]
    return all(
        len(indices) >= min(2, len(axis)) and (np.diff(indices) > 1).sum() <= max_gap_count
        for indices, axis, max_gap_count in zip(axis_indices, axes, (0, 1), strict=True)
    )


def _to_absolute_source(source: Any) -> Any:
    if is_xarray(source):
        return None
    if isinstance(source, Mapping):
        return {str(owner): _to_absolute_source(item) for owner, item in source.items()}
    if isinstance(source, list | tuple):
        return [_to_absolute_source(item) for item in source]
    return str(reader_options.resolve_data_path(Path(source).expanduser()))


def _format_sources(fields: list[GridField]) -> str:
    return format_list(dict.fromkeys(field.source for field in fields), 3)


def _convert_static_fields(fields: list[GridField]) -> list[GridField]:
    """Convert time-invariant `fields` to static ones.

    ERA5 stores its land mask and orography with one timestamp, or with every timestamp.
    """
    single_level_fields: dict[str, list[GridField]] = {}
    for field in fields:
        if field.times is not None and field.channels[0].level is None:
            single_level_fields.setdefault(field.channels[0].variable, []).append(field)
    static, has_several_times = set[GridField](), _has_several_times(fields)
    for variable, group in single_level_fields.items():
        same_extent = [field for field in group if field.extent_key == group[0].extent_key]
        if not _has_several_times(same_extent):
            is_static = has_several_times or variable in _TIME_INVARIANT_VARIABLES - {"z"}
        else:
            frames = (_read_frame(same_extent[i], same_extent[i].get_times()[i]) for i in (0, -1))
            is_static = variable in _TIME_INVARIANT_VARIABLES and _are_frames_close(1e-3, *frames)
        static.update(group if is_static else ())
    fields = [field.to_static() if field in static else field for field in fields]
    for index, field in enumerate(fields):
        if field.times is None and field.channels[0].key == ("z", None):
            # As WeatherBench 2 names it, so that z always means the geopotential aloft.
            ground = Channel.from_variable("geopotential_at_surface", None, field.channels[0].units)
            fields[index] = replace(field, channels=(ground,))
    return fields


def _has_several_times(fields: list[GridField]) -> bool:
    return len({time for field in fields for time in field.get_times()[:2].tolist()}) > 1


def _read_frame(
    field: GridField, time: np.datetime64, channel: Channel | None = None
) -> np.ndarray:
    axes = cells.compute_enclosing_axes([(field.latitudes, field.longitudes)])
    grid = Grid(np.array([time]), *axes, (channel or field.channels[0],), (), (field,))
    return grid.read_frames([0])


def _are_frames_close(relative_tolerance: float, first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the RMS difference is within `relative_tolerance` standard deviations.

    Only cells that are finite in both frames are compared.
    """
    shared_mask = np.isfinite(first) & np.isfinite(second)
    first, second = first[shared_mask].astype(float), second[shared_mask].astype(float)
    tolerance = shared_mask.any() and relative_tolerance * first.std() + 1e-4 * abs(first.mean())
    return not shared_mask.any() or bool(np.sqrt(np.mean((first - second) ** 2)) <= tolerance)


def _validate_overlaps(fields: list[GridField]) -> None:
    """Reject `fields` that overlap in time with different values, such as two models' runs."""
    groups: dict[tuple[bytes, _ChannelKey], list[tuple[GridField, Channel]]] = {}
    for field in sorted(fields, key=lambda field: field.get_times().min()):
        for channel in field.channels:
            groups.setdefault((field.extent_key, channel.key), []).append((field, channel))
    checked = set()
    for (first, channel), (second, _) in chain.from_iterable(map(pairwise, groups.values())):
        pair = first.source, second.source
        if pair in checked or not len(
            times := np.intersect1d(first.get_times(), second.get_times())
        ):
            continue
        checked.add(pair)
        frames = (_read_frame(field, times[0], channel) for field in (first, second))
        if not _are_frames_close(0.05, *frames):
            raise SkerryError(
                f"{format_list(pair)} give different values of {channel.name} at "
                f"{format_timestamp(times[0])}. Leave one out, or give its variable another name."
            )


def _collect_channels(fields: list[GridField]) -> list[Channel]:
    first: dict[_ChannelKey, tuple[Channel, str]] = {}
    for field in fields:
        for channel in field.channels:
            known, first_source = first.setdefault(channel.key, (channel, field.source))
            if not channels.are_units_equivalent(known.units, channel.units):
                raise SkerryError(
                    f"{channel.name} is in {known.units} in {first_source}, "
                    f"but in {channel.units} in {field.source}. Convert one of them."
                )
    # In an order that does not depend on how the files are named or laid out.
    unique_channels = [channel for channel, _ in first.values()]
    return sorted(unique_channels, key=lambda c: (c.level is not None, c.variable, c.level or 0))


def _select_channels(
    all_channels: list[Channel],
    target_channels: list[Channel],
    options: ReaderOptions,
    inputs: Sequence[str] | None,
) -> set[Channel]:
    levels = {channel.level for channel in all_channels if channel.level is not None}
    if absent := [f"{level:g}" for level in options.levels if level not in levels]:
        available = format_list(f"{level:g}" for level in sorted(levels)) or "none"
        raise SkerryError(f"There is no level {format_list(absent)}. The data has {available}.")
    selected = set(all_channels)
    if inputs is not None:
        selected = set(channels.resolve_channels(inputs, all_channels, "inputs"))
    for name in split_comma_separated(options.ignore):
        selected -= set(channels.match_channels(name, all_channels))
    selected |= set(target_channels)
    if options.levels:
        selected = {channel for channel in selected if channel.level in (None, *options.levels)}
    if target_channels and not selected & set(target_channels):
        names = format_list(channel.name for channel in target_channels)
        raise SkerryError(f"--levels leaves out the target, {names}.")
    return selected


def _intersect_times(
    fields: list[GridField],
    dynamics: list[Channel],
    target_channels: list[Channel],
    options: ReaderOptions,
    notes: list[str],
) -> tuple[np.ndarray, list[Channel]]:
    """Drop channels with under 90% coverage. Return the common times and the other channels."""
    all_times = {channel: collect_times(_filter_fields(fields, [channel])) for channel in dynamics}
    by_channel = {channel: _filter_times(times, options) for channel, times in all_times.items()}
    target_times = [by_channel[channel] for channel in dynamics if channel in target_channels]
    times = reduce(np.intersect1d, target_times or [max(by_channel.values(), key=len)])
    if not (step_count := len(times)):
        first, last = map(format_timestamp, all_times[dynamics[0]][[0, -1]])
        raise SkerryError(
            f"No time is left to read. {dynamics[0].name} runs from {first} to {last}; "
            "check the targets' spans, --data-from and --data-until."
        )
    if sparse := [c for c in dynamics if np.isin(times, by_channel[c]).mean() < 0.9]:
        names = format_list(channel.name for channel in sparse)
        notes.append(f"Left out {names}: over a tenth of the {step_count:,} steps are missing.")
    dynamics = [channel for channel in dynamics if channel not in sparse]
    times = reduce(np.intersect1d, (by_channel[channel] for channel in dynamics), times)
    if len(times) < step_count:
        notes.append(f"Left out {step_count - len(times):,} steps that not every variable has.")
    return times, dynamics


def _filter_times(times: np.ndarray, options: ReaderOptions) -> np.ndarray:
    if options.data_from:
        times = times[times >= np.datetime64(options.data_from)]
    if options.data_until:
        times = times[times < np.datetime64(options.data_until)]
    if (step := _parse_step(options)) and len(times):
        if step.months and (times != times.astype("M8[M]")).any():
            raise SkerryError("The steps are not months, so --every must be hours, days or weeks.")
        # From midnight or January if the data allows, so that owners select the same times.
        phases = times.astype("M8[M]" if step.months else "M8[s]").astype(int) % (
            step.months or step.fixed
        )
        times = times[phases == phases.min()]
    return times
