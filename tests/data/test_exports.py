"""Synthetic values in the layouts of agencies and instruments, and the advice in refusals."""

import json
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest
from data.test_layouts import build_workbook

from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError


def make_times(count=30, start=datetime(2021, 1, 1), **step):
    return [start + i * timedelta(**step) for i in range(count)]


HOURS, DAYS, MINUTES = make_times(60, hours=1), make_times(40, days=1), make_times(minutes=1)
MONTHS = [datetime(2019 + month // 12, month % 12 + 1, 1) for month in range(36)]
SAMPLE_TIMES = make_times(8, datetime(2023, 6, 20, 8, 50), days=14)


def make_values(times):
    return [i % 11 + 0.25 for i in range(len(times))]


def format_rows(row_format, times):
    """Format each time with strftime, after filling in the value {x}, the index {i} and {t}."""
    rows = zip(times, make_values(times), strict=True)
    return "".join(
        time.strftime(row_format.format(x=x, i=i + 1, t=time, h24=time.hour + 1)) + "\n"
        for i, (time, x) in enumerate(rows)
    )


# Each has the header, the row format, the times and the name of the column that holds {x}.
EXPORTS = {
    "no names, three-hourly": ("", "%Y %m %d %H {x:6} 10200", make_times(hours=3), "column_5"),
    "no names, date and hour": ("", "%F,{t.hour},{x},3", HOURS, "column_3"),
    "no names, day of year and hhmm": ("", "101,%Y,%j,%H%M,{x}", HOURS, "column_5"),
    "no names, date and hhmm": ("", "53131 %Y%m%d %H%M 3 -111.17 {x:6}", HOURS, "column_6"),
    "no names, day first": ("", "%d;%m;%Y;{x}", DAYS, "column_4"),
    "no names, id first": ("", "01013500 %Y %m %d {x:8} A", DAYS, "column_5"),
    "no names, two titles": (
        " Field\n   40.00  100.00 1000 m version 1\n",
        " %Y   1  1  1  0 {t.minute:2}  0.017 {x:6} 0 -9999.9 1",
        MINUTES,
        "column_8",
    ),
    "no names, comments": (
        "# monthly means of a gas at one site\n#\n#           decimal     average\n#   date\n",
        "%Y  %m    %Y.042    {x:6}",
        MONTHS,
        "column_4",
    ),
    "no names, keys and values": (
        "station,id,39001\nstation,name,Kingston\ndata,first,2021-01-01\ndata,last,2021-02-09\n",
        "%F,{x}",
        DAYS,
        "column_2",
    ),
    "no names, keys with colons": (
        "Pegel:;Wien\nseit:;Höhe:\n01.01.1976;316.78\nArt:;Mittel\nTakt:;Tag\nEinheit:;m\nWerte:\n",
        "%d.%m.%Y;{x}",
        DAYS,
        "column_2",
    ),
    "no names, one-word comments": ("#SANR1|*|\n#RINVAL|*|\n", "%Y%m%d%H%M {x}", HOURS, "column_2"),
    "no names, tagged comments": (
        "#WSYS none\n#OPER abc\n#DCHA 22.0 -9999 3.1 none\n####\n",
        "%Y%m%d/%H%M {x}",
        HOURS,
        "column_2",
    ),
    "no names, wide metadata": (
        "LOCATION,Town,-,50.0\nDESIGN,1,x,,Heating,1,-7.0,-6.3,2.5,1.5,1.2,3.3\nPERIODS,1,1,Data\n",
        "%Y,{t.month},{t.day},{h24},60,A7A7*0?9,{x},1.5,80,101300",
        HOURS,
        "column_7",
    ),
    "units and statistics": (
        '"TOA5","Mast","CR1000","1"\n"TIMESTAMP","RECORD","T_Max","T_TMx"\n'
        '"TS","RN","Deg C","Deg C"\n"","","Max","TMx"\n',
        '"%F %T",{i},{x},"2020-%m-%d 12:{i:02}:00"',
        DAYS,
        "T_Max",
    ),
    "unknown units": ("Date,Turb,Cond\n,NTU,uS/cm\n", "%F,{x},3", DAYS, "Turb"),
    "field widths": (
        '# It is "provisional\n#\nagency_cd\tsite_no\tdatetime\tflow\tflow_cd\n'
        "5s\t15s\t20d\t14n\t10s\n",
        "USGS\t01646500\t%F\t{x}\tA",
        DAYS,
        "flow",
    ),
    "long preamble": ("# parameter, 1, 2\n" * 450 + "date,x\n", "%F,{x}", DAYS, "x"),
    "commented names and units": (
        "#YY  MM DD hh mm WDIR  WSPD\n#yr  mo dy hr mn degT   m/s\n",
        "%Y %m %d %H %M   MM {x:5}",
        HOURS,
        "WSPD",
    ),
    "split names, aligned": (
        "                  Temp     Hi    Low\n  Date    Time     Out   Temp   Temp\n-----------\n",
        "%d/%m/%y  %H:%M    5.0 {x:6}    4.0",
        make_times(30, datetime(2021, 1, 26), hours=1),
        "Hi Temp",
    ),
    "split names, tabs": (
        "\t\tTemp\tHi\tLow\nDate\tTime\tOut\tTemp\tTemp\n",
        "%m/%d/%y\t{t.hour}:%M\t{x}\t6.0\t4.0",
        HOURS,
        "Temp Out",
    ),
    "units with spaces": ("Date Time Temp (C) RH (%)\n", "%F %T {x} 80", HOURS, "Temp (C)"),
    "labels below": (
        "取得：2023/01/15 10:00:00\n\n,甲,甲,甲\n年月日,気温,気温,気温\n,,,\n,,品質情報,均質番号\n",  # noqa: RUF001
        "%Y/%m/%d,{x},8,1",
        DAYS,
        "気温",
    ),
    "merged cells": ("Date,Temp,,Rain\n,max,min,\n", "%F,3,{x},0", DAYS, "Temp min"),
    "ports above": (
        "z6-1,Port1,Port2\n# Records: 60,TEROS 12,TEROS 12\nTimestamps,Water,Water\n",
        "%m/%d/%Y %I:%M %p,0.5,{x}",
        HOURS,
        "Port2 Water",
    ),
    "notes beside the data": (
        "Namn;Nummer\nLund;53430\n\nTidsperiod;Höjd;Latitud\n2000-01-01 00:00:00;73;55.7\n\n"
        "Datum;Tid (UTC);Temp;Kvalitet;;Tidsutsnitt:\n",
        "%F;%T;{x};G",
        HOURS,
        "Temp",
    ),
    "row names": ('"date" "x" "y"\n', '"{i}" %F {x} 3', DAYS, "x"),
    "short names": ("Year,m,d,Time,Time zone,x\n", "%Y,%m,%d,00:00,UTC,{x}", DAYS, "x"),
    "unknown names": ("Vuosi,Kk,Pv,Klo,x\n", "%Y,%m,%d,%H:%M,{x}", HOURS, "x"),
    "zone as the hour's name": ("Year,DOY,MST,x\n", "%Y,%j,%H%M,{x}", HOURS, "x"),
    "humidity named HR": ("fecha,HR,x\n", "%F,{i:0<2},{x}", DAYS, "x"),
    "intervals": ("# period;x\n", "%FT%T.0/%FT%H:59:00.0;{x}", HOURS, "x"),
    "year first with dots": (
        '"Plot Title: pond"\n"#","Date Time, GMT+00:00","x"\n',
        "{i},%y.%m.%d %T,{x}",
        make_times(30, datetime(2021, 4, 8, 23), hours=6),
        "x",
    ),
    "two days, month first": ("time,x\n", "%m/%d/%Y %H:%M,{x}", HOURS, "x"),
    "two days, day first": ("date,hour,x\n", "%d/%m/%Y,%H,{x}", HOURS, "x"),
    "first of each month": ("date,x\n", "%d/%m/%Y,{x}", MONTHS, "x"),
    "colons in dates": ("Date(dd:mm:yyyy),Time(hh:mm:ss),x\n", "%d:%m:%Y,%T,{x}", HOURS, "x"),
    "six-digit dates": ("FECHA (YYMMDD);HORA (HHMM);x\n", "%y%m%d;%H%M;{x}", HOURS, "x"),
    "six digits, month first": ("Date,Time,x\n", "%m%d%y,%H%M%S,{x}", HOURS, "x"),
    "AM and PM in a column": ("Date,Time,,x\n", "%F,%I:%M,%p,{x}", HOURS, "x"),
    "time before date": ("Date,x\n", "%T %d/%m/%Y,{x}", HOURS, "x"),
    "tabs and spaces": ("Year Mnth Day Hr\tx\n", "%Y %m %d %H\t{x}", HOURS, "x"),
    "a measurement named gauge": ("date,gauge,y\n", "%F,{x},{i}.5", DAYS[:20], "gauge"),
    "years by value": ("", "%Y {x}", [datetime(1990 + i, 1, 1) for i in range(20)], "column_2"),
    "laboratory dates": (
        "Activity_StartDate,Activity_StartTime,x,Lab_AnalysisDate\n",
        "%F,%T,{x},2024-01-{i:02}",
        SAMPLE_TIMES,
        "x",
    ),
}


@pytest.mark.parametrize("layout", EXPORTS)
def test_export_is_read_with_default_options(read_table, layout):
    header, row_format, times, column = EXPORTS[layout]
    table, _ = read_table(header + format_rows(row_format, times))
    shift = timedelta(hours="h24" in row_format)
    assert table.frame[TIME_COLUMN].to_list() == [time + shift for time in times]
    assert table.frame[column].to_list() == make_values(times)
    assert table.frame[SITE_COLUMN].n_unique() == 1


def test_decimal_years_are_times(read_table):
    table, _ = read_table("".join(f"{2001 + (i + 0.5) / 12:.4f};{7000 + i};0\n" for i in range(24)))
    assert (table.step, str(table.frame[TIME_COLUMN][0].date())) == ("1mo", "2001-01-01")


def test_date_written_once_a_day_is_filled_in(read_table):
    rows = re.sub(r"(?m)^[\d-]+(?=,(?!00))", "", format_rows("%F,%H:%M,{x}", HOURS))
    assert read_table("date,time,x\n" + rows)[0].frame[TIME_COLUMN].to_list() == HOURS


def test_twelve_unnamed_columns_are_months(read_table):
    months = "".join(f" {month}.5" for month in range(12))
    table, _ = read_table(" 2019 2021\n" + "".join(f" {2019 + i}{months}\n" for i in range(3)))
    assert table.frame[TIME_COLUMN].to_list() == MONTHS


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("平均気温(℃)", "cp932"), ("Температура воздуха", "cp1251"), ("Temp °C", "cp1252")],
)
def test_encoding_is_detected(read_table, name, encoding):
    table, _ = read_table(f"date,{name}\n{format_rows('%F,{x}', DAYS)}".encode(encoding))
    assert list(table.column_types) == [name]


def test_day_columns_are_unpivoted_with_their_flags(read_table):
    header = "".join(f";Vazao{day:02};Q{day:02}" for day in range(1, 32))
    cells = "".join(f";{day}.5;ok" for day in range(1, 32))
    table, _ = read_table(f"Data{header}\n2021-01-01{cells}\n2021-02-01{cells}\n")
    assert table.frame[TIME_COLUMN].to_list() == make_times(59, days=1)
    assert table.frame.select("value", "Q").row(32) == (2.5, "ok")


STAMPS = [time.isoformat() for time in DAYS]
VALUES = make_values(DAYS)
RECORDS = [{"time": stamp, "x": x} for stamp, x in zip(STAMPS, VALUES, strict=True)]
JSON_DOCUMENTS = {
    "records": RECORDS,
    "wrapped records": {"meta": {"bbox": [1, 2], "links": [{"a": 1}]}, "series": RECORDS},
    "columns": {"latitude": 50.1, "daily": {"time": STAMPS, "x": VALUES}},
    "rows with names": {"columns": ["time", "x"], "data": [[*row.values()] for row in RECORDS]},
    "features": {"features": [{"geometry": {"xy": [1, 2]}, "properties": r} for r in RECORDS]},
    "keyed by time": {"parameter": {"x": dict(zip(STAMPS, VALUES, strict=True))}},
    "Unix time": [
        {"dt": time.replace(tzinfo=UTC).timestamp(), "main": {"x": x}, "sky": [{"id": 8}]}
        for time, x in zip(DAYS, VALUES, strict=True)
    ],
}


@pytest.mark.parametrize("layout", [*JSON_DOCUMENTS, "lines"])
def test_json_is_read(read_table, layout):
    lines = "\n".join(map(json.dumps, RECORDS))
    table, _ = read_table(lines if layout == "lines" else json.dumps(JSON_DOCUMENTS[layout]))
    assert table.frame.select(TIME_COLUMN, "x").rows() == list(zip(DAYS, VALUES, strict=True))


def test_json_series_keep_their_labels(read_table):
    table, _ = read_table(json.dumps([{"site": site, "data": RECORDS} for site in "AB"]))
    assert table.frame[SITE_COLUMN].to_list() == ["A"] * 40 + ["B"] * 40


@pytest.mark.parametrize("content", ['{"a": 1}', '{"a": [1, ', '[{"a":' * 5000])
def test_json_without_a_table_is_rejected(read_table, content):
    with pytest.raises(SkerryError, match=r"station\.csv: .*JSON"):
        read_table(content)


def test_workbook_metadata_and_hidden_sheets_are_skipped(read_table):
    rows = [["time", "x"], *zip(STAMPS, VALUES, strict=True)]
    metadata = [["lat", "lon", "height", "offset", "zone"], [50.1, 5.2, 30, 0, "GMT"], []]
    content = build_workbook({"A": metadata + rows, "old": rows[:9]}, hidden_title="old")
    assert read_table(content)[0].frame["x"].to_list() == VALUES
    assert read_table(content, sheet="old")[0].frame.height == 8


def format_series(header, row_format, labels, times=DAYS):
    return header + "".join(format_rows(row_format.replace("@", x), times) for x in labels)


@pytest.mark.parametrize(
    ("content", "sites"),
    [
        (format_series("date,x,site name,site id\n", "%F,{x},Mill,@", "12"), ["1", "2"]),
        (format_series("date,x,Pegel\n", "%F,{x},@", ["31", "45"]), ["31", "45"]),
        (format_series("date,depth,x\n", "%F,@,{x}", "15"), ["1", "5"]),
        (
            format_series("date,x,Asema\n", "%F,{x},A", "A")
            + format_rows("%F,{x},B", make_times(40, DAYS[30], days=1)),
            ["A", "B"],
        ),
    ],
    ids=["id before name", "numbers", "depths", "partial overlap"],
)
def test_sites_make_rows_unique(read_table, content, sites):
    frame = read_table(content)[0].frame
    assert (frame.height, frame[SITE_COLUMN].unique().sort().to_list()) == (80, sites)


@pytest.mark.parametrize(
    ("header", "row_format", "columns"),
    [
        ("", "US1,%Y%m%d,@,{x},,", ["TMAX", "PRCP"]),
        ("date,kind,a,b\n", "%F,@,{x},{x}", ["TMAX a", "PRCP b"]),
    ],
)
def test_variables_are_not_sites(read_table, header, row_format, columns):
    content = format_series(header, row_format, ["TMAX"])
    content += format_rows(row_format.replace("@", "PRCP").replace("{x}", "1{x}"), DAYS)
    frame = read_table(content)[0].frame
    assert frame[columns[0]].to_list() == VALUES
    assert frame[columns[1]].to_list() == [float(f"1{x}") for x in VALUES]


THREE_A_DAY = "".join(
    f"{day:%F},{part},{i + part / 4}\n" for i, day in enumerate(DAYS) for part in (1, 2, 3)
)


@pytest.mark.parametrize(
    ("content", "shapes"),
    [
        ("date,k,x\n" + THREE_A_DAY, [(120, "1h"), (120, "1d")]),
        ("date,x\n" + re.sub(r",\d,", ",", THREE_A_DAY), [(40, "1d")]),
        ("date,x\n" + format_rows("%d/%m/%Y,{x}", DAYS[:10]), [(10, "1d"), (10, "1mo")]),
        (format_rows("%d,%m,%Y,{x}", DAYS[:10]), [(10, "1d"), (10, "1mo")]),
        ("date;x\n2021-01-01;1,234\n2021-01-02;2,500\n", [(2, "1d"), (2, "1d")]),
    ],
    ids=["hour or site", "repeats", "date order", "column order", "decimal mark"],
)
def test_each_setting_in_a_refusal_resolves_it(read_table, content, shapes):
    with pytest.raises(SkerryError) as error:
        read_table(content)
    flags = re.findall(r"--([a-z-]+) ('[^']*'|mean|[dmy]{3}|point|comma)", str(error.value))
    tables = [
        read_table(content, **{name.replace("-", "_"): shlex.split(value)[0]})[0]
        for name, value in flags
    ]
    assert [(table.frame.height, table.step) for table in tables] == shapes


def test_header_setting_skips_titles_of_a_file_without_names(read_table):
    table, _ = read_table("Field 7\n" + format_rows("%F,{x},3", DAYS), header=0)
    assert table.frame["column_2"].to_list() == VALUES
