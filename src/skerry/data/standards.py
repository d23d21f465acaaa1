"""Air-quality standards: their breakpoints, rounding and categories.

From EPA-454/B-24-002, India's CPCB, and China's HJ 633-2012 and HJ 633-2026.
"""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np


class AqiCategory(NamedTuple):
    name: str
    upper: float
    """The category's highest AQI, or infinity for the last category."""
    colour: str


@dataclass(frozen=True)
class BreakpointTable:
    """The breakpoints that map a pollutant's mean over `hours` to its sub-index."""

    pollutant: str
    hours: int
    edges: tuple[float, ...]
    """The highest concentration in each band."""
    precision: float = 1
    unit: str = "ug/m3"


@dataclass(frozen=True)
class AqiStandard:
    name: str
    levels: tuple[int, ...]
    """The index at each edge."""
    daily: tuple[BreakpointTable, ...]
    hourly: tuple[BreakpointTable, ...]
    hours: int
    """The minimum number of observed hours for a daily value."""
    window_count: int | None
    """The minimum number of a day's 17 eight-hour means, unless one has an index above 100. If it
    is None, `hours` applies."""
    bands: tuple[AqiCategory, ...]
    bad_above: int
    """The AQI threshold above which a day counts as polluted."""
    style: Literal["stepped", "continuous", "rounded"] = "stepped"

    def compute_sub_index(self, breakpoints: BreakpointTable, values: np.ndarray) -> np.ndarray:
        """Return the sub-index of each concentration in `values`, or NaN where it is missing."""
        # Scale to units of precision, so that 35.4 is exactly 354 despite floating-point error.
        edges = np.round(np.array([0, *breakpoints.edges]) / breakpoints.precision)
        concentration = np.round(np.maximum(values, 0) / breakpoints.precision, 7)
        levels = np.array([0, *self.levels[: len(breakpoints.edges)]])
        if self.style != "stepped":
            concentration = np.rint(concentration) if self.style == "rounded" else concentration
            return np.ceil(np.round(np.interp(concentration, edges, levels), 9))
        concentration = np.floor(concentration)
        band = np.clip(np.searchsorted(edges, concentration), 1, len(edges) - 1)
        lower_edge, lower_level = edges[band - 1] + (band > 1), levels[band - 1] + (band > 1)
        slope = (levels[band] - lower_level) / (edges[band] - lower_edge)
        return np.floor(np.round(lower_level + slope * (concentration - lower_edge), 9) + 0.5)

    def get_category_names(self, aqi: np.ndarray) -> list[str | None]:
        indices = np.searchsorted([band.upper for band in self.bands], np.nan_to_num(aqi))
        names = np.array([band.name for band in self.bands], object)
        return np.where(np.isnan(aqi), np.array(None), names[indices]).tolist()


def _build_categories(titles: str, upper_bounds: tuple[int, ...]) -> tuple[AqiCategory, ...]:
    colours = ("#00e400", "#ffff00", "#ff7e00", "#ff0000", "#8f3f97", "#7e0023")
    return tuple(
        map(AqiCategory, titles.split(", "), (*upper_bounds, np.inf), colours, strict=True)
    )


_US_BREAKPOINTS = (
    BreakpointTable("PM2.5", 24, (9.0, 35.4, 55.4, 125.4, 225.4, 325.4), 0.1),
    BreakpointTable("PM10", 24, (54, 154, 254, 354, 424, 604)),
    BreakpointTable("O3", 8, (0.054, 0.070, 0.085, 0.105, 0.200), 0.001, "ppm"),
    # Hourly ozone counts from 0.125, so its first edge is a placeholder.
    BreakpointTable("O3", 1, (0.062, 0.124, 0.164, 0.204, 0.404, 0.604), 0.001, "ppm"),
    BreakpointTable("CO", 8, (4.4, 9.4, 12.4, 15.4, 30.4, 50.4), 0.1, "ppm"),
    BreakpointTable("SO2", 1, (35, 75, 185, 304, 604, 1004), 1, "ppb"),
    BreakpointTable("SO2", 24, (35, 75, 185, 304, 604, 1004), 1, "ppb"),
    BreakpointTable("NO2", 1, (53, 100, 360, 649, 1249, 2049), 1, "ppb"),
)
# CPCB leaves its last band open. Here it is as wide as the one before.
_INDIA_BREAKPOINTS = (
    BreakpointTable("PM2.5", 24, (30, 60, 90, 120, 250, 380)),
    BreakpointTable("PM10", 24, (50, 100, 250, 350, 430, 510)),
    BreakpointTable("NO2", 24, (40, 80, 180, 280, 400, 520)),
    BreakpointTable("SO2", 24, (40, 80, 380, 800, 1600, 2400)),
    BreakpointTable("NH3", 24, (200, 400, 800, 1200, 1800, 2400)),
    BreakpointTable("Pb", 24, (0.5, 1.0, 2.0, 3.0, 3.5, 4.0), 0.1),
    BreakpointTable("CO", 8, (1.0, 2.0, 10, 17, 34, 51), 0.1, "mg/m3"),
    BreakpointTable("O3", 8, (50, 100, 168, 208, 748, 1288)),
    BreakpointTable("O3", 1, (50, 100, 168, 208, 748, 1288)),
)
_CHINA_PM_2012_BREAKPOINTS = (
    BreakpointTable("PM2.5", 24, (35, 75, 115, 150, 250, 350, 500)),
    BreakpointTable("PM10", 24, (50, 150, 250, 350, 420, 500, 600)),
)
_CHINA_PM_2026_BREAKPOINTS = (
    BreakpointTable("PM2.5", 24, (35, 60, 115, 150, 250, 350, 500)),
    BreakpointTable("PM10", 24, (50, 120, 250, 350, 420, 500, 600)),
)
_CHINA_SO2_DAILY_BREAKPOINTS = BreakpointTable("SO2", 24, (50, 150, 475, 800, 1600, 2100, 2620))
_CHINA_O3_8H_BREAKPOINTS = BreakpointTable("O3", 8, (100, 160, 215, 265, 800))
_CHINA_O3_1H_BREAKPOINTS = BreakpointTable("O3", 1, (160, 200, 300, 400, 800, 1000, 1200))
_CHINA_DAILY_GAS_BREAKPOINTS = (
    _CHINA_SO2_DAILY_BREAKPOINTS,
    BreakpointTable("NO2", 24, (40, 80, 180, 280, 565, 750, 940)),
    BreakpointTable("CO", 24, (2, 4, 14, 24, 36, 48, 60), 0.1, "mg/m3"),
    _CHINA_O3_8H_BREAKPOINTS,
)
_CHINA_HOURLY_GAS_BREAKPOINTS = (
    BreakpointTable("SO2", 1, (150, 500, 650, 800)),
    BreakpointTable("NO2", 1, (100, 200, 700, 1200, 2340, 3090, 3840)),
    BreakpointTable("CO", 1, (5, 10, 35, 60, 90, 120, 150), 0.1, "mg/m3"),
    _CHINA_O3_1H_BREAKPOINTS,
)
_CHINA_STANDARD = AqiStandard(
    "china",
    (50, 100, 150, 200, 300, 400, 500),
    daily=(*_CHINA_PM_2026_BREAKPOINTS, *_CHINA_DAILY_GAS_BREAKPOINTS),
    hourly=(
        *(replace(breakpoints, hours=1) for breakpoints in _CHINA_PM_2026_BREAKPOINTS),
        *_CHINA_HOURLY_GAS_BREAKPOINTS,
    ),
    hours=20,
    window_count=14,
    bands=_build_categories(
        "Excellent, Good, Lightly Polluted, Moderately Polluted, Heavily Polluted, "
        "Severely Polluted",
        (50, 100, 150, 200, 300),
    ),
    bad_above=100,
    style="rounded",
)

STANDARDS = {
    "us": AqiStandard(
        "us",
        (50, 100, 150, 200, 300, 500),
        daily=_US_BREAKPOINTS,
        hourly=_US_BREAKPOINTS,
        hours=18,
        window_count=13,
        bands=_build_categories(
            "Good, Moderate, Unhealthy for Sensitive Groups, Unhealthy, Very Unhealthy, Hazardous",
            (50, 100, 150, 200, 300),
        ),
        bad_above=100,
    ),
    "india": AqiStandard(
        "india",
        (50, 100, 200, 300, 400, 500),
        daily=_INDIA_BREAKPOINTS,
        hourly=_INDIA_BREAKPOINTS,
        hours=16,
        window_count=None,
        bands=_build_categories(
            "Good, Satisfactory, Moderate, Poor, Very Poor, Severe", (50, 100, 200, 300, 400)
        ),
        bad_above=200,
    ),
    "china": _CHINA_STANDARD,
    "china-2012": replace(
        _CHINA_STANDARD,
        name="china-2012",
        daily=(
            *_CHINA_PM_2012_BREAKPOINTS,
            *_CHINA_DAILY_GAS_BREAKPOINTS,
            _CHINA_O3_1H_BREAKPOINTS,
        ),
        hourly=(
            *_CHINA_PM_2012_BREAKPOINTS,
            *_CHINA_HOURLY_GAS_BREAKPOINTS,
            _CHINA_SO2_DAILY_BREAKPOINTS,
            _CHINA_O3_8H_BREAKPOINTS,
        ),
        style="continuous",
    ),
}


def compute_sub_indices(
    standard: AqiStandard, means: dict[BreakpointTable, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return each pollutant's sub-index, combining averaging periods as `standard` specifies."""
    indices = {}
    for pollutant in dict.fromkeys(table.pollutant for table in means):
        tables = {table.hours: table for table in means if table.pollutant == pollutant}
        by_hours = {h: standard.compute_sub_index(t, means[t]) for h, t in tables.items()}
        absent = np.full_like(by_hours[min(by_hours)], np.nan)
        hourly, eight_hour, daily = (by_hours.get(hours, absent) for hours in (1, 8, 24))
        match standard.name, pollutant:
            case "us", "O3":
                hourly = np.where(hourly > 100, hourly, np.nan)
                eight_hour = eight_hour.clip(max=300)
            case "us", "SO2":
                hourly, daily = hourly.clip(max=200), np.where(daily > 200, daily, np.nan)
            case "india", "O3":
                is_high = eight_hour > 300 if 8 in tables else hourly > 300
                hourly = np.where(is_high, hourly, np.nan)
            case "china-2012", "SO2" if len(tables) > 1:
                is_high = (means[tables[1]] > 800) & ~np.isnan(daily)
                hourly = daily = np.where(is_high, daily, hourly)
        index = np.fmax.reduce([hourly, eight_hour, daily])
        indices[pollutant] = index if standard.name == "us" else np.minimum(index, 500)
    return indices


def compute_overall_aqi(
    standard: AqiStandard, indices: dict[str, np.ndarray]
) -> tuple[np.ndarray, list[str | None]]:
    """Return the AQI and its dominant pollutants. The AQI is NaN if too few are observed."""
    observed_masks = {name: ~np.isnan(index) for name, index in indices.items()}
    pollutant_count, aqi = sum(observed_masks.values()), np.fmax.reduce(list(indices.values()))
    if standard.name == "india":
        has_particles = observed_masks.get("PM2.5", False) | observed_masks.get("PM10", False)
        aqi = np.where((pollutant_count >= 3) & has_particles, aqi, np.nan)
    elif standard.name == "china":
        aqi = np.where((pollutant_count == 6) | (aqi > 100), aqi, np.nan)
    has_dominant_pollutant = aqi > (-1 if standard.style == "stepped" else 50)
    is_dominant = (np.array(list(indices.values())) == aqi) & has_dominant_pollutant
    return aqi, [", ".join(compress(indices, row)) or None for row in is_dominant.T.tolist()]
