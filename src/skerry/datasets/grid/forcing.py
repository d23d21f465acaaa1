"""Forcing channels: inputs that are functions of time and location only."""

import numpy as np

from skerry.datasets.grid.feature_spec import SECONDS_PER_DAY

SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY


def count_forcing_channels(has_seasons: bool) -> int:
    return 7 + 2 * has_seasons


def compute_forcing(
    times: np.ndarray,
    latitudes: np.ndarray,
    longitudes: np.ndarray,
    step_seconds: int,
    has_seasons: bool,
) -> np.ndarray:
    """Return insolation, hour angle, latitude and season, by time, channel, row and column.

    The hour angle has two harmonics, as the atmospheric tide is semidiurnal.
    """
    seconds = times.astype("datetime64[s]").astype(np.int64)[:, None, None]
    year_angle = (2 * np.pi * (seconds % SECONDS_PER_YEAR) / SECONDS_PER_YEAR).astype(np.float32)
    hour_angle = (
        2 * np.pi * (seconds % SECONDS_PER_DAY) / SECONDS_PER_DAY - np.pi + np.radians(longitudes)
    ).astype(np.float32)
    hour_angle *= step_seconds < SECONDS_PER_DAY  # Daily means use the sun's position at noon.
    latitude = np.radians(latitudes, dtype=np.float32)[:, None]
    declination = -0.409 * np.cos(year_angle + 0.17)
    sin_latitude, cos_latitude = np.sin(latitude), np.cos(latitude)
    insolation = (
        sin_latitude * np.sin(declination) + cos_latitude * np.cos(declination) * np.cos(hour_angle)
    ).clip(0)
    harmonics = [cos_latitude * wave(n * hour_angle) for n in (1, 2) for wave in (np.sin, np.cos)]
    season = [np.sin(year_angle), np.cos(year_angle)] * has_seasons
    channels = [insolation, *harmonics, sin_latitude, cos_latitude, *season]
    return np.stack(np.broadcast_arrays(*channels), 1)
