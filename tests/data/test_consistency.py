"""Layouts that have a plausible wrong reading are read correctly, or refused."""

import json
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.grids import is_gridded_source
from skerry.data.summary import summarize_source
from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError

DAYS = [datetime(2021, 1, 1) + timedelta(days=day) for day in range(40)]
VALUES = [round(3 + day * 7 % 11 * 0.7, 1) for day in range(40)]


def format_rows(header, row_format, values=VALUES):
    rows = (day.strftime(row_format).format(x=x) for day, x in zip(DAYS, values, strict=True))
    return "\n".join([header, *rows, ""])


@pytest.mark.parametrize("remark", ["Provisional", "Moved to site 2", ""])
def test_aligned_columns_with_flags_and_remarks_ignore_the_preamble(read_table, remark):
    lines = [
        "A month that has too few observations of a variable is marked by  ---.",
        "Sunshine from the automatic sensor is marked with a #.",
        "   yyyy  mm   tmax    rain     sun",
        "              degC      mm   hours",
    ]
    for i, x in enumerate(VALUES):
        sun = "   --- " if i < 3 else f"{10 * x:6.1f}#"
        rain = " " * 8 if i == 9 and not remark else f"{2 * x:7.1f}{' *'[i == 5]}"
        lines.append(f"   {2001 + i // 12}{i % 12 + 1:4}{x:7.1f} {rain} {sun}  {remark * (i > 35)}")
    table, notes = read_table("\n".join(lines))
    assert table.column_types == dict.fromkeys(["tmax", "rain", "sun"], "number")
    assert (table.step, table.frame["tmax"].to_list()) == ("1mo", VALUES)
    assert table.frame["sun"][3:].to_list() == pytest.approx([10 * x for x in VALUES[3:]])
    assert remark in notes


@pytest.mark.parametrize("cell", ["{x} 1.5", "{x};-2;7"])
def test_column_with_several_numbers_in_each_cell_is_refused(read_table, cell):
    text = format_rows("date,temp,rest", f"%F,{{x}},{cell}")
    with pytest.raises(SkerryError, match=r"several numbers.*--ignore 'rest'"):
        read_table(text, separator=",")
    assert list(read_table(text, separator=",", ignore="rest")[0].column_types) == ["temp"]


def test_grouped_digits_and_coordinates_are_not_several_numbers(read_table):
    table, _ = read_table(format_rows("date,flow,position", "%F,1 00{x},{x} 5.2"))
    assert table.column_types == {"flow": "number", "position": "text"}


def test_header_with_too_few_names_is_refused(read_table):
    text = format_rows("date,temp", "%F,7,{x}")
    with pytest.raises(SkerryError, match=r"2 names.*3 cells.*--header 1"):
        read_table(text)
    assert read_table(text, header=1)[0].frame["column_3"].to_list() == VALUES


def test_header_with_two_names_for_one_timestamp_is_refused(read_table):
    with pytest.raises(SkerryError, match=r"4 names.*3 cells"):
        read_table(format_rows("Date,Time,temp,rh", "%F %R,{x},80"))
    table, _ = read_table(format_rows("Date,Time,temp,remark", "%F,%R,{x}"))
    assert table.frame["temp"].to_list() == VALUES


@pytest.mark.parametrize("name", ["sonde.CDF", "sonde.nc", "sonde.grb"])
def test_text_with_an_array_suffix_is_a_table(read_table, write_file, name):
    path = write_file(format_rows("date,temp", "%F,{x}"), name)
    for source in (path, path.parent):
        assert not is_gridded_source(source)
        assert read_table(source)[0].frame["temp"].to_list() == VALUES


@pytest.mark.parametrize(
    ("header", "row_format"),
    [("kind,precip", "k%d,{x}"), ("kind,precip,date", "k%d,{x},%F"), ("kind,T", "k%d,{x}")],
)
def test_leading_traces_are_data(read_table, header, row_format):
    table, _ = read_table(format_rows(header, row_format, ["T", "T", *VALUES[2:]]), timed=False)
    assert table.frame[header.split(",")[1]].to_list() == [0, 0, *VALUES[2:]]


def format_zoned_rows(zone, zone_format, name="tz_cd"):
    hours = [datetime(2021, 11, 6, tzinfo=ZoneInfo("UTC")) + timedelta(hours=i) for i in range(40)]
    local_times = (time.astimezone(ZoneInfo(zone)) for time in hours)
    rows = (f"{t:%F %R,{zone_format}},{x}\n" for t, x in zip(local_times, VALUES, strict=True))
    return f"datetime,{name},flow\n{''.join(rows)}", [t.replace(tzinfo=None) for t in hours]


@pytest.mark.parametrize(
    ("zone", "zone_format", "name"),
    [
        ("America/Chicago", "%Z", "tz_cd"),
        ("America/St_Johns", "%:z", "UTC offset"),
        ("Pacific/Auckland", "%Z", "Time zone"),
    ],
)
def test_zone_column_gives_the_offsets(read_table, zone, zone_format, name):
    text, expected_times = format_zoned_rows(zone, zone_format, name)
    table, _ = read_table(text)
    assert table.utc
    assert table.frame[TIME_COLUMN].to_list() == expected_times
    assert list(table.column_types) == ["flow"]


def test_unknown_zones_that_change_are_refused(read_table):
    text, expected_times = format_zoned_rows("America/St_Johns", "%Z")
    with pytest.raises(SkerryError, match=r"NDT.*NST.*--timezone.*--ignore 'tz_cd'"):
        read_table(text)
    table, _ = read_table(text, timezone="America/St_Johns")
    assert table.frame[TIME_COLUMN].to_list() == expected_times
    assert not read_table(text, ignore="tz_cd")[0].utc


def test_zone_column_is_unused_for_a_model_of_local_times(write_file):
    class LocalTimeOptions(ReaderOptions):
        @property
        def expects_local_times(self):
            return True

    path = write_file(format_zoned_rows("America/Chicago", "%Z")[0])
    assert not read_dataset(path, LocalTimeOptions()).tables["station"].utc


def test_two_digit_years_of_the_1950s_are_in_the_past(read_table):
    table, _ = read_table(format_rows("date,temp", "%d/%m/55,{x}"))
    assert table.frame[TIME_COLUMN][0] == datetime(1955, 1, 1)


@pytest.mark.parametrize("code", ["-99.999", "999.999", "99999.99", "-7777"])
def test_codes_with_any_number_of_nines_are_missing(read_table, code):
    table, notes = read_table(format_rows("date,temp", "%F,{x}", [code, code, *VALUES[2:]]))
    assert table.frame["temp"].to_list() == [None, None, *VALUES[2:]]
    assert f"Took {code} as missing" in notes


@pytest.mark.parametrize(
    ("time_format", "step"),
    [("%y%m%d%H", "1h"), ("%y%m%d%H%M", "1h"), ("%d%m%Y", "1d"), ("%Y%j", "1d"), ("%Y.%m", "1mo")],
)
def test_numeric_times_take_the_format_that_fits_every_row(read_table, time_format, step):
    expected_times = pl.datetime_range(DAYS[0], datetime(2025, 1, 1), step, eager=True)[:40]
    rows = (f"{time:{time_format}},{x}\n" for time, x in zip(expected_times, VALUES, strict=True))
    table, _ = read_table("date,temp\n" + "".join(rows))
    assert table.frame[TIME_COLUMN].to_list() == expected_times.to_list()


def test_half_hour_numbers_are_not_minutes(read_table):
    rows = (f"2021-03-01,{i + 1},{x}\n" for i, x in enumerate(VALUES))
    with pytest.raises(SkerryError, match="--time"):
        read_table("date,slot,temp\n" + "".join(rows))


def test_unaligned_rows_with_a_missing_cell_are_refused(read_table):
    with pytest.raises(SkerryError, match="different numbers of cells"):
        read_table(format_rows("date time a b c", "%F %R {x} 53 3").replace(" 3.0 ", " "))


def test_tables_side_by_side_with_their_own_times_are_refused(read_table):
    header = "date,temp,date,rain"
    assert read_table(format_rows(header, "%F,{x},%F,1"))[0].frame["temp"].to_list() == VALUES
    text = format_rows(header, "%F,{x},2022-%m-%d,1")
    with pytest.raises(SkerryError, match=r"different times.*--time 'date'"):
        read_table(text)
    assert read_table(text, time="date")[0].frame[TIME_COLUMN].to_list() == DAYS


def test_numbers_in_single_quotes_are_numbers(read_table):
    assert read_table(format_rows("date,temp", "'%F','{x}'"))[0].frame["temp"].to_list() == VALUES


def test_inspect_refuses_a_time_column_that_it_cannot_read(write_file):
    path = write_file(format_rows("date,temp", "110/%m/%d,{x}"))
    with pytest.raises(SkerryError, match=r"Cannot read a date.*--ignore 'date'"):
        summarize_source(path, ReaderOptions())
    assert summarize_source(path, ReaderOptions.of(ignore="date"))["rows"] == len(DAYS)


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("date,tmax,time", "%F,{x},1%w:%d"),
        ("date,hora_racha,tmax", "%F,1%w:%d,{x}"),
        ("date,indicativo,tmax", "%F,0016A,{x}"),
    ],
)
def test_time_of_a_maximum_is_not_joined_to_unique_regular_dates(read_table, header, row_format):
    assert read_table(format_rows(header, row_format))[0].frame[TIME_COLUMN].to_list() == DAYS


def test_metadata_line_above_aligned_columns_is_not_a_header(read_table):
    metadata = "NETWORKAB  NETWORKAB       Narvik          43.15000     2.95670  112.00 Probe\n"
    expected_times = [DAYS[0] + timedelta(hours=i) for i in range(40)]
    rows = (f"{t:%Y/%m/%d %R}{x:9.4f} U M\n" for t, x in zip(expected_times, VALUES, strict=True))
    table, _ = read_table(metadata + "".join(rows))
    assert table.frame[TIME_COLUMN].to_list() == expected_times
    assert table.frame["column_3"].to_list() == VALUES


def test_time_of_day_and_value_in_one_cell_are_refused(read_table):
    with pytest.raises(SkerryError, match="several numbers"):
        read_table(format_rows("date,temp,rest", "%F,{x},%R  {x} U"))


@pytest.mark.parametrize(("phase", "precision"), [(0, 3), (0.5, 2), (0.5, 4)])
def test_monthly_decimal_years_are_month_starts(read_table, phase, precision):
    rows = (f"{2001 + (i + phase) / 12:.{precision}f},{x}\n" for i, x in enumerate(VALUES))
    expected_times = [datetime(2001 + i // 12, i % 12 + 1, 1) for i in range(40)]
    table, _ = read_table("time,level\n" + "".join(rows))
    assert table.frame[TIME_COLUMN].to_list() == expected_times


@pytest.mark.parametrize("code", ["-1E+10", "1e15", "999999999", "-2147483648"])
def test_large_codes_are_missing(read_table, code):
    table, _ = read_table(format_rows("date,temp", "%F,{x}", [code, *VALUES[1:]]))
    assert table.frame["temp"].to_list() == [None, *VALUES[1:]]


@pytest.mark.parametrize(("name", "scale"), [("TmStamp", 1000), ("t", 1), ("x", 1000)])
def test_regular_unix_times_need_no_time_name(read_table, name, scale):
    records = [
        {name: (1609459200 + 86400 * i) * scale, "total": 1500000000 + 7 * i * i} for i in range(40)
    ]
    table, _ = read_table(json.dumps({"result": {"records": records}}))
    assert table.frame[TIME_COLUMN].to_list() == DAYS
    assert table.column_types == {"total": "number"}


def test_fixed_width_names_may_have_many_words(read_table):
    sites = ["AZUL", "BASE DE LA ISLA DEL SUR (EX NORTE)"]
    lines = ["FECHA    TMAX  TMIN  NOMBRE", f"-------- ----- ----- {'-' * 40}"]
    for day, x in zip(DAYS, VALUES, strict=True):
        lines += [f"{day:%d%m%Y} {x:5.1f} {x - 20:5.1f} {site}" for site in sites]
    table, _ = read_table("\n".join(lines))
    assert table.frame[SITE_COLUMN].unique().sort().to_list() == sites
    assert table.frame["TMAX"].to_list() == VALUES * 2


@pytest.mark.parametrize(
    ("dims", "position_count"), [(["time"], 1), (["time"], 40), (["time", "lat", "lon"], 1)]
)
def test_netcdf_station_with_position_dimensions_is_a_table(
    read_table, tmp_path, dims, position_count
):
    xarray = pytest.importorskip("xarray")
    coords = {"time": DAYS, "lat": [54.0] * position_count, "lon": [6.5] * position_count}
    values = np.reshape(VALUES, (40, 1, 1)[: len(dims)])
    xarray.Dataset({"temp": (dims, values)}, coords).to_netcdf(tmp_path / "buoy.nc", engine="scipy")
    table, _ = read_table(tmp_path / "buoy.nc")
    assert table.frame[TIME_COLUMN].to_list() == DAYS
    assert table.frame["temp"].to_list() == VALUES


@pytest.mark.parametrize(
    ("header", "date_format"),
    [
        ("date", "%d/%m/2563"),
        ("date", "2563-%m-%d"),
        ("date", "2563%m%d"),
        ("year,month,day", "2563,%m,%d"),
    ],
)
def test_buddhist_years_are_converted_with_their_leap_days(read_table, header, date_format):
    expected_times = [datetime(2020, 2, 1) + timedelta(days=i) for i in range(40)]
    rows = (f"{t:{date_format}},{x}\n" for t, x in zip(expected_times, VALUES, strict=True))
    table, _ = read_table(f"{header},temp\n{''.join(rows)}")
    assert table.frame[TIME_COLUMN].to_list() == expected_times


@pytest.mark.parametrize(
    ("name", "first_day"), [("JD", 2459215.5), ("julian_day", 2459216), ("MJD", 59215)]
)
def test_julian_days_are_times(read_table, name, first_day):
    rows = (f"{first_day + i},{x}\n" for i, x in enumerate(VALUES))
    assert read_table(f"{name},temp\n{''.join(rows)}")[0].frame[TIME_COLUMN].to_list() == DAYS


def test_stacked_blocks_of_different_stations_are_refused(read_table):
    first_block = format_rows("Station: Alta\ndate,temp,rh", "%F,{x},80")
    second_block = first_block.replace("2021", "2022")
    assert read_table(first_block + second_block)[0].frame.height == 80
    with pytest.raises(SkerryError, match=r"Station 'Alta' and another for 'Bodo'"):
        read_table(first_block + second_block.replace("Alta", "Bodo"))
