"""Dividing a test period into the windows of a rolling-origin backtest, and into seasons."""

import numpy as np

from skerry.data.resampling import DAILY, Frequency

SEASONS = ("DJF", "MAM", "JJA", "SON")
"""The meteorological seasons, by their months' initials, which suit both hemispheres."""

_MIN_DAYS_BY_CALENDAR_UNIT = {"M": 27, "D": 1}
"""The mean window length from which windows start on a month or a day."""


def compute_window_starts(frequency: Frequency, start: int, stop: int, count: int) -> list[int]:
    """Return the first tick of each of `count` windows of the ticks from `start` to `stop`.

    The windows are as even as they can be while starting on months or, failing that, on days.
    """
    even_starts = start + np.arange(count) * (stop - start) // count
    if frequency.base.seconds > DAILY.seconds:
        return even_starts.tolist()
    first_time, stop_time = frequency.to_timestamps(np.array([start, stop]))
    mean_length = (stop_time - first_time) / count
    even_times = first_time + mean_length * np.arange(1, count)
    for unit, min_days in _MIN_DAYS_BY_CALENDAR_UNIT.items():
        times = _round_times(even_times, unit)
        ticks = frequency.to_ticks(times)
        starts = np.append(start, ticks + (frequency.to_timestamps(ticks) < times))
        has_short_window = (2 * count * np.diff(starts, append=stop) < stop - start).any()
        if mean_length >= np.timedelta64(min_days, "D") and not has_short_window:
            return starts.tolist()
    return even_starts.tolist()


def compute_season_indices(times: np.ndarray) -> np.ndarray:
    """Return the index in `SEASONS` of each of `times`."""
    return (times.astype("datetime64[M]").view(np.int64) + 1) % 12 // 3


def _round_times(times: np.ndarray, unit: str) -> np.ndarray:
    floors = times.astype(f"datetime64[{unit}]")
    ceilings = floors + np.timedelta64(1, unit)  # type: ignore[call-overload]
    return np.where(times - floors <= ceilings - times, floors, ceilings).astype(times.dtype)
