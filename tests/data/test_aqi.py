from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.aqi_export import annotate_with_aqi
from skerry.data.standards import STANDARDS
from skerry.errors import SkerryError

# Zero concentrations of enough pollutants for every standard to yield an AQI.
ZERO_CONCENTRATIONS = dict.fromkeys(["PM2.5", "PM10", "SO2", "NO2", "CO", "O3"], 0.0)
LEVELS = {"us": "50 100 150 200 300 500", "india": "50 100 200 300 400"}
EDGES = [
    ("us", "PM2.5", "9.0 35.4 55.4 125.4 225.4 325.4"),
    ("us", "PM10", "54 154 254 354 424 604"),
    ("us", "O3", "0.054 0.070 0.085 0.105"),
    ("us", "CO", "4.4 9.4 12.4 15.4 30.4 50.4"),
    ("us", "SO2", "35 75 185 304 604 1004"),
    ("us", "NO2", "53 100 360 649 1249 2049"),
    ("india", "PM2.5", "30 60 90 120 250"),
    ("india", "PM10", "50 100 250 350 430"),
    ("india", "NO2", "40 80 180 280 400"),
    ("india", "SO2", "40 80 380 800 1600"),
    ("india", "NH3", "200 400 800 1200 1800"),
    ("india", "Pb", "0.5 1.0 2.0 3.0 3.5"),
    ("india", "CO", "1.0 2.0 10.0 17.0 34.0"),
    ("india", "O3", "50 100 168 208 748"),
    ("china", "PM2.5", "35 60 115 150 250 350 500"),
    ("china", "PM10", "50 120 250 350 420 500 600"),
    ("china", "O3", "100 160 215 265 800"),
    ("china-2012", "PM2.5", "35 75 115 150 250 350 500"),
    ("china-2012", "PM10", "50 150 250 350 420 500 600"),
    *(
        (standard, pollutant, edges)
        for standard in ("china", "china-2012")
        for pollutant, edges in {
            "SO2": "50 150 475 800 1600 2100 2620",
            "NO2": "40 80 180 280 565 750 940",
            "CO": "2.0 4.0 14.0 24.0 36.0 48.0 60.0",
        }.items()
    ),
]


def compute_daily_aqi(standard, columns):
    count = len(next(iter(columns.values())))
    frame = pl.DataFrame(
        {**{name: [0.0] * count for name in ZERO_CONCENTRATIONS}, **columns}, strict=False
    )
    return annotate_with_aqi(frame, ReaderOptions.of(standard=standard))[0]


def compute_aqi_from_hours(standard, columns, every="1d"):
    count = len(next(iter(columns.values())))
    times = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(count)]
    frame = pl.DataFrame({"time": times, **columns}, strict=False)
    return annotate_with_aqi(frame, ReaderOptions.of(standard=standard, every=every))[0][
        "AQI"
    ].to_list()


def make_zero_concentrations(hours=24):
    return {name: [0.0] * hours for name in ZERO_CONCENTRATIONS}


@pytest.mark.parametrize(
    ("standard", "pollutant", "value", "index"),
    [
        ("us", "O3", 0.07853333, 126),
        ("us", "PM2.5", 35.9, 102),
        ("us", "PM2.5", 9.09, 50),
        ("us", "PM2.5", 425.3, 699),
        ("india", "PM2.5", 31, 51),
        ("india", "PM2.5", 45, 75),
        ("india", "PM2.5", 60, 100),
        ("india", "PM2.5", 900, 500),
        ("china-2012", "PM2.5", 80, 107),
        ("china-2012", "PM2.5", 35.2, 51),
        ("china-2012", "O3", 900, 350),
        ("china", "PM2.5", 80, 119),
        ("china", "PM2.5", 35.2, 50),
        ("china", "PM2.5", 900, 500),
        ("china", "O3", 900, 300),
    ],
)
def test_aqi_matches_reference_values(standard, pollutant, value, index):
    assert compute_daily_aqi(standard, {pollutant: [value]})["AQI"].to_list() == [index]


@pytest.mark.parametrize(("standard", "pollutant", "edges"), EDGES)
def test_both_sides_of_every_breakpoint(standard, pollutant, edges):
    edges = [Decimal(edge) for edge in edges.split()]
    levels = [int(level) for level in LEVELS.get(standard, "50 100 150 200 300 400 500").split()]
    unit = Decimal(1).scaleb(edges[0].as_tuple().exponent)
    expected = dict(zip(edges, levels, strict=False))
    for (low, first), (high, last) in pairwise(list(expected.items())):
        increment = 1 if standard in LEVELS else int(np.ceil((last - first) * unit / (high - low)))
        expected[low + unit] = first + increment
    actual = compute_daily_aqi(standard, {pollutant: [float(value) for value in expected]})
    assert actual["AQI"].to_list() == list(expected.values())


@pytest.mark.parametrize(
    ("standard", "pollutant", "expected"),
    [
        ("us", "O3", {0.124: None, 0.125: 101, 0.162: 147, 0.164: 150, 0.165: 151, 0.204: 200}),
        ("us", "O3", {0.205: 201, 0.404: 300, 0.405: 301, 0.604: 500}),
        ("us", "O3", {0.204: 200, 0.205: 201}),
        ("china", "SO2", {801: 200, 900: 200}),
        ("china", "SO2", {150: 50, 151: 51, 500: 100, 501: 101, 650: 150, 800: 200, 900: 200}),
        ("china", "NO2", {100: 50, 101: 51, 200: 100, 700: 150, 1200: 200, 1201: 201, 3840: 500}),
        ("china", "CO", {5: 50, 5.1: 51, 10: 100, 35: 150, 60: 200, 90: 300, 120: 400, 150: 500}),
        ("china", "O3", {160: 50, 161: 52, 200: 100, 300: 150, 400: 200, 800: 300, 1000: 400}),
    ],
)
def test_hourly_breakpoints(standard, pollutant, expected):
    other_columns = make_zero_concentrations(len(expected)) if standard == "china" else {}
    columns = {**other_columns, pollutant: [float(value) for value in expected]}
    columns[f"{pollutant} (mg/m3)" if pollutant == "CO" else pollutant] = columns.pop(pollutant)
    actual = compute_aqi_from_hours(standard, columns, "1h")
    assert actual[:5] == list(expected.values())[:5]
    assert standard == "us" or actual == list(expected.values())


@pytest.mark.parametrize("standard", ["china", "china-2012"])
@pytest.mark.parametrize(
    ("column", "edges", "unit"),
    [
        ("SO2", [150, 500, 650, 800], 1),
        ("NO2", [100, 200, 700, 1200, 2340, 3090, 3840], 1),
        ("CO (mg/m3)", [5, 10, 35, 60, 90, 120, 150], 0.1),
        ("O3", [160, 200, 300, 400, 800, 1000, 1200], 1),
    ],
)
def test_both_sides_of_every_hourly_breakpoint_in_china(standard, column, edges, unit):
    expected = dict(zip(edges, [50, 100, 150, 200, 300, 400, 500], strict=False))
    for (low, first), (high, last) in pairwise(list(expected.items())):
        expected[low + unit] = first + int(np.ceil((last - first) * unit / (high - low)))
    # A day apart, so that no longer mean has enough hours.
    values = [cell for value in expected for cell in (float(value), *[None] * 23)]
    other_columns = {
        name: zeros
        for name, zeros in make_zero_concentrations(len(values)).items()
        if name not in column
    }
    assert compute_aqi_from_hours(standard, {**other_columns, column: values}, "1h")[::24] == list(
        expected.values()
    )


def test_category_and_main_pollutant():
    columns = {"PM2.5": [20.0, 115.0, 115.0], "PM10": [10.0, 10.0, 250.0]}
    assert compute_daily_aqi("china", columns).select("AQI_category", "AQI_pollutant").rows() == [
        ("Excellent", None),
        ("Lightly Polluted", "PM2.5"),
        ("Lightly Polluted", "PM2.5, PM10"),
    ]
    assert STANDARDS["us"].get_category_names(np.array([50, 51, 301, np.nan])) == [
        "Good",
        "Moderate",
        "Hazardous",
        None,
    ]


@pytest.mark.parametrize(("standard", "hours"), [("us", 18), ("india", 16), ("china", 20)])
def test_daily_aqi_requires_minimum_hours(standard, hours):
    pm = [80.0] * hours + [None] * (24 - hours) + [80.0] * (hours - 1) + [None] * (25 - hours)
    other_columns = {"NO2": [0.0] * 48, "SO2": [0.0] * 48} if standard == "india" else {}
    first, second = compute_aqi_from_hours(standard, {"PM2.5": pm, **other_columns})
    assert (first > 100, second) == (True, None)


def test_aqi_requires_minimum_pollutants():
    frame = pl.DataFrame({"PM2.5": [40.0, 80.0, None], "NO2": [1.0] * 3, "SO2": [None, 1.0, 1.0]})
    assert annotate_with_aqi(frame, ReaderOptions.of(standard="india"))[0]["AQI"].to_list() == [
        None,
        166,
        None,
    ]
    assert annotate_with_aqi(frame, ReaderOptions.of(standard="china"))[0]["AQI"].to_list() == [
        None,
        119,
        None,
    ]


def test_ozone_is_the_highest_eight_hour_mean_with_six_hours():
    peak = [0.01] * 8 + [0.078] * 8 + [0.01] * 8
    six, five = ([0.078] * count + [None] * (24 - count) for count in (6, 5))
    assert compute_aqi_from_hours("us", {"O3": peak + six + five}) == [126, 126, None]


def test_averaging_period_selection():
    spike = [0.0] * 23
    assert compute_aqi_from_hours("us", {"SO2": [*spike, 400.0] + [400.0] * 24}) == [200, 232]
    assert compute_aqi_from_hours("us", {"O3": [*spike, 0.162]}) == [147]
    assert compute_aqi_from_hours(
        "china-2012", {**make_zero_concentrations(), "O3": [*spike, 300.0]}
    ) == [150]
    assert compute_aqi_from_hours(
        "china", {**make_zero_concentrations(), "O3": [*spike, 300.0]}
    ) == [19]
    assert compute_aqi_from_hours(
        "india", {**make_zero_concentrations(), "O3": [*spike, 400.0]}
    ) == [50]
    assert compute_aqi_from_hours(
        "india", {**make_zero_concentrations(), "O3": [209.0] * 23 + [748.0]}
    ) == [400]
    assert compute_aqi_from_hours("china-2012", {"SO2": [1600.0] * 24}, "1h")[-1] == 300


def test_concentration_units_are_inferred_or_rejected():
    assert compute_daily_aqi("china", {"CO": [14_000.0]})["AQI"][0] == 150
    assert (
        annotate_with_aqi(pl.DataFrame({"NO2 (µg/m³)": [188.1]}), ReaderOptions.of(standard="us"))[
            0
        ][0, "AQI"]
        == 100
    )
    with pytest.raises(SkerryError, match=r"O3 cannot be in ppm.*--file-units"):
        compute_daily_aqi("us", {"O3": [60.0]})


def test_aqi_target_is_daily_and_does_not_leak_across_days():
    def read_daily_table(second_day_ozone):
        times = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(48)]
        frame = pl.DataFrame(
            {
                "time": times,
                **make_zero_concentrations(48),
                "O3": [160.0] * 24 + [second_day_ozone] * 24,
            }
        )
        return read_dataset(frame, ReaderOptions.of(standard="china"), targets=["aqi"]).tables[
            "data"
        ]

    assert read_daily_table(265.0).step == "1d"
    assert list(read_daily_table(265.0).column_types) == [*ZERO_CONCENTRATIONS, "AQI"]
    assert [
        read_daily_table(second_day_ozone).frame["AQI"].to_list()
        for second_day_ozone in (0.0, 265.0)
    ] == [[100, 0], [100, 200]]


@pytest.mark.parametrize(("standard", "hours"), [("us", 18), ("india", 16), ("china-2012", 19)])
def test_a_clean_eight_hour_maximum_requires_most_of_the_day(standard, hours):
    ozone = [0.02] * hours + [None] * (24 - hours) + [0.02] * (hours - 1) + [None] * (25 - hours)
    others = {"PM10": [0.0] * 48, "NO2": [0.0] * 48} if standard == "india" else {}
    first, second = compute_aqi_from_hours(standard, {"O3": ozone, **others})
    assert first is not None and second is None


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Daily Max 1-hour SO2": 700}, 200),
        ({"SO2_24h": 100}, None),
        ({"O3 (1h)": 0.1}, None),
        ({"O3_8h": 0.15}, 247),
        ({"NO2_mean": 20, "NO2_maximum": 100, "NO2_min": 1}, 100),
        ({"PM2.5_max": 200, "PM2.5_daily_mean": 9}, 50),
        ({"PM2.5_1h": 200, "PM10": 54}, 50),
    ],
)
def test_a_column_serves_only_the_period_that_its_name_allows(columns, expected):
    frame = pl.DataFrame({name: [float(value)] for name, value in columns.items()})
    assert annotate_with_aqi(frame, ReaderOptions.of(standard="us"))[0]["AQI"][0] == expected


def test_a_running_mean_is_not_averaged_again():
    assert compute_aqi_from_hours("us", {"O3_8h": [0.01] * 12 + [0.078] + [0.01] * 11}) == [126]


def test_lead_is_a_pollutant_only_as_a_concentration():
    assert compute_daily_aqi("india", {"lead_time": [24.0], "lead days": [3.0]})["AQI"][0] == 0
    assert compute_daily_aqi("india", {"Lead (µg/m³)": [1.0]})["AQI"][0] == 100
