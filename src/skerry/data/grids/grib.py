"""Opening a GRIB file as one dataset for each parameter, type of level and statistic."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cfgrib
import numpy as np
import xarray

# cfgrib cannot put messages that differ in these into one variable.
_VARIABLE_KEYS = (*cfgrib.dataset.DATA_ATTRIBUTES_KEYS, *cfgrib.dataset.GLOBAL_ATTRIBUTES_KEYS)
_OPEN_OPTIONS: dict[str, Any] = {"cache": False, "errors": "raise", "time_dims": ("valid_time",)}


class _Message(NamedTuple):
    """Times are in seconds. `period` is that of a statistic, and 0 for an instant."""

    lead: int
    period: int
    time: int
    level_and_member: Any
    offset: Any


class _MessageSubset(cfgrib.FileStream):
    def __init__(self, path: Path, offsets: list[Any]) -> None:
        super().__init__(str(path.absolute()), errors="raise")
        self._offsets = offsets

    def items(self) -> Iterator[tuple[Any, Any]]:
        return ((offset, self[offset]) for offset in self._offsets)


def open_grib_file(path: Path) -> list[Any]:
    """Return the variables in `path` along valid_time, each with the shortest lead of that time.

    cfgrib alone would pick any of the runs that overlap, and pickle an index beside the data.
    """
    groups: dict[tuple[Any, ...], list[_Message]] = defaultdict(list)
    for offset, raw_message in cfgrib.FileStream(str(path), errors="raise").items():
        keys = cfgrib.messages.ComputedKeysAdapter(raw_message, cfgrib.cfmessage.COMPUTED_KEYS)
        lead, position = round(3600 * keys["step"]), (keys.get("level:float"), keys.get("number"))
        period = lead - lead * keys.get("startStep:int", 0) // max(keys.get("endStep:int", 0), 1)
        message = _Message(lead, period, int(keys["valid_time"]), position, offset)
        groups[tuple(map(keys.get, _VARIABLE_KEYS))].append(message)
    return [_open_variable(path, messages) for messages in groups.values()]


def _open_variable(path: Path, messages: list[_Message]) -> Any:
    # Later entries replace earlier ones, so the shortest lead and period remain.
    messages.sort(key=lambda message: (message.lead, message.period), reverse=True)
    offsets = list({(m.time, m.level_and_member): m.offset for m in messages}.values())
    spans = {message.time: (message.lead, message.period) for message in messages}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        dataset = xarray.open_dataset(
            _MessageSubset(path, offsets), engine="cfgrib", **_OPEN_OPTIONS
        )
    times = dataset["valid_time"]
    leads, periods = np.array([spans[t] for t in np.ravel(times).astype("M8[s]").astype(int)]).T
    dataset.attrs["has_overlapping_periods"] = (periods[1:] > np.diff(sorted(spans))).any()
    return dataset.assign_coords(step=(times.dims, leads.astype("m8[s]").reshape(times.shape)))
