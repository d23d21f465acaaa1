"""The times of gridded and station files: calendars, forecast leads and monthly steps."""

import re
from typing import Any

import numpy as np

from skerry.data.resampling import Frequency
from skerry.errors import SkerryError

_DAY = np.timedelta64(1, "D")
_SECONDS_BY_LEAD_UNIT = {"ns": 1e-9, "na": 1e-9, "s": 1, "mi": 60, "h": 3600, "d": 86_400}
_REFERENCE_TIME_PATTERN = r"(?i)(forecast_)?(ref(erence)?|base|init(ial)?|analysis)_?time"
_DATE_PATTERN = r"(\d{4})\D?(0[1-9]|1[0-2])\D?([0-3]\d)\D?([0-2]\d)?\D?([0-5]\d)?"


def decode_times(dataset: Any) -> Any:
    """Decode the CF times of `dataset`, including months since a date, which xarray rejects."""
    import xarray

    for name, variable in list(dataset.variables.items()):
        units = str(variable.attrs.get("units"))
        if match := re.match(r"(month|year)s? since (\d+)-(\d+)", units, re.IGNORECASE):
            counts = np.floor(variable.values * (12 if match[1].lower() == "year" else 1) + 1e-3)
            months = 12 * (int(match[2]) - 1970) + int(match[3]) - 1 + counts.astype(int)
            dataset[name] = variable.dims, months.astype("M8[M]").astype("M8[s]")
    return xarray.decode_cf(dataset, concat_characters=False, mask_and_scale=False)


def standardize_times(dataset: Any) -> Any:
    """Convert the cftime dates of `dataset`, and a reference time in text, to datetime64."""
    for name, variable in list(dataset.variables.items()):
        is_reference = not variable.ndim and re.fullmatch(_REFERENCE_TIME_PATTERN, str(name))
        if not variable.size or (variable.dtype.kind != "O" and not is_reference):
            continue
        first, attrs = np.ravel(variable.values)[0], variable.attrs
        if hasattr(first, "calendar"):
            values, attrs = _convert_calendar(variable.values), attrs | {"model_calendar": True}
        elif is_reference and variable.dtype.kind == "M":
            values = variable.values
        elif is_reference and (match := re.search(_DATE_PATTERN, str(first))):
            values = np.array("{}-{}-{}T{}:{}".format(*match.groups("00")), "M8[s]")
        else:
            continue
        dataset = dataset.assign_coords({name: (variable.dims, values, attrs)})
    return dataset


def _convert_calendar(dates: np.ndarray) -> np.ndarray:
    """Return the same dates in the standard calendar, with NaT for those such as 30 February."""
    parts = [(d.year, d.month, d.day, 3600 * d.hour + 60 * d.minute + d.second) for d in dates.flat]
    years, months, days, seconds = np.array(parts).T
    months = (12 * (years - 1970) + months - 1).astype("M8[M]")
    times = months + (days - 1) * _DAY + seconds.astype("m8[s]")
    times[times.astype("M8[M]") != months] = np.datetime64("NaT", "s")
    return times.reshape(dates.shape)


def fill_calendar_gaps(times: np.ndarray, step: Frequency) -> np.ndarray:
    """Add to `times` the steps on dates that a model calendar lacks: 29 February and the 31st."""
    if step.months:
        return times
    gaps = np.setdiff1d(np.arange(times[0], times[-1], np.timedelta64(step.fixed, "s")), times)
    months = gaps.astype("M8[M]")
    days = (gaps - months) // _DAY + 1
    return np.union1d(times, gaps[(days == 31) | ((days == 29) & (months.astype(int) % 12 == 1))])


def read_leads(lead: Any, notes: list[str]) -> np.ndarray:
    """Return the coordinate `lead` as timedelta64[s], which files may store as plain numbers."""
    if lead.dtype.kind == "m":
        return lead.values.astype("m8[s]")
    if not (units := str(lead.attrs.get("units", "")).lower()):
        notes.append(f"Took {lead.name} to be in hours, as it has no units.")
    scales = _SECONDS_BY_LEAD_UNIT.items()
    scale = next((size for prefix, size in scales if (units or "h").startswith(prefix)), None)
    if scale is None:
        raise SkerryError(f"Its {lead.name} is in {units}. Convert it to hours or days.")
    return np.round(lead.values * float(scale)).astype("m8[s]")


def is_monthly(times: np.ndarray) -> bool:
    """Return whether the sorted `times` are whole months apart, whichever day they name."""
    offsets = times - times.astype("M8[M]")
    return len(times) > 1 and np.diff(times).min() > 27 * _DAY and np.ptp(offsets) <= 3 * _DAY


def infer_step(times: np.ndarray) -> Frequency | None:
    """Return the most frequent interval between the sorted `times`."""
    in_months = is_monthly(times) and (times == times.astype("M8[M]")).all()
    ticks = times.astype("M8[M]" if in_months else "M8[s]").astype(int)
    gaps, counts = np.unique(np.diff(ticks), return_counts=True)
    size = int(gaps[counts.argmax()]) if len(gaps) else 0
    return (Frequency(months=size) if in_months else Frequency(fixed=size)) if size else None


def shift_times(times: Any, step: Frequency, counts: Any) -> np.ndarray:
    """Return `times` moved by `counts` steps. Monthly times are the starts of months."""
    if step.months:
        return (times.astype("M8[M]") + counts * np.timedelta64(step.months, "M")).astype("M8[s]")
    return times + counts * np.timedelta64(step.fixed, "s")


def format_timestamp(time: np.datetime64) -> str:
    return str(time.astype("datetime64[m]")).replace("T", " ")
