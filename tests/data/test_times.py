from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError

HOURS = [datetime(2024, 3, 12) + timedelta(hours=hour) for hour in range(48)]
DAYS = [datetime(2024, 2, 20) + timedelta(days=day) for day in range(40)]
MONTHS = [datetime(2020 + month // 12, month % 12 + 1, 1) for month in range(30)]
MONDAYS = [datetime(2020, 11, 2) + timedelta(weeks=week) for week in range(20)]
FRENCH_MONTHS = {2: "février", 3: "mars"}


def make_csv(names, time_format, times):
    cells = (
        time_format(time) if callable(time_format) else time.strftime(time_format) for time in times
    )
    return f"{names};x\n" + "".join(f"{cell};{i / 2}\n" for i, cell in enumerate(cells))


def format_hour_ending(time):
    hour_start = time - timedelta(hours=1)
    return f"{hour_start:%Y%m%d};{hour_start.hour + 1}"


@pytest.mark.parametrize(
    ("names", "time_format", "times"),
    [
        ("time", "%Y-%m-%dT%H:%M:%S", HOURS),
        ("time", "%Y/%m/%d %H:%M", HOURS),
        ("time", "%d.%m.%Y %H.%M", HOURS),
        ("time", "%m/%d/%y %I:%M:%S %p", HOURS),
        ("time", "%d-%b-%y %H:%M", HOURS),
        ("time", "%a, %d %b %Y %H:%M:%S GMT", HOURS),
        ("time", "%a %b %d %H:%M:%S %Y", HOURS),
        ("time", "%Y%m%dT%H%M", HOURS),
        ("time", "%Y年%m月%d日%H時", HOURS),
        ("when", "%Y%m%d%H", HOURS),
        ("time", lambda t: f"{t:%Y-%m-%d %H:%M}".removesuffix(" 00:00"), HOURS),
        ("dt", lambda t: f"{t.replace(tzinfo=UTC).timestamp():.0f}", HOURS),
        ("timestamp", lambda t: f"{t.replace(tzinfo=UTC).timestamp() * 1000:.0f}", HOURS),
        ("date", lambda t: (t - datetime(1899, 12, 30)) / timedelta(days=1), HOURS),
        ("Date;Time", "%d/%m/%Y;%H:%M", HOURS),
        ("Time;Date", "%I %p;%d/%m/%Y", HOURS),
        ("Data;Hora UTC", "%Y/%m/%d;%H%M UTC", HOURS),
        ("date;hhmm", "%Y-%m-%d;%H%M", HOURS),
        ("YYYYMMDD;HH", format_hour_ending, HOURS),
        ("date;time", lambda t: f"{format_hour_ending(t)}:00", HOURS),
        ("year;month;day;hour", "%Y;%m;%d;%H", HOURS),
        ("YY;MM;DD;hh;mm", "%Y;%m;%d;%H;%M", HOURS),
        ("Год;Месяц;День;Час", "%Y;%m;%d;%H", HOURS),
        ("To;From", lambda t: f"{t + timedelta(hours=1)};{t}", HOURS),
        ("date;Year;Month", "%Y-%m-%d;%Y;%m", DAYS),
        ("date", "%B %d, %Y", DAYS),
        ("date", lambda t: f"{t.day} {FRENCH_MONTHS[t.month]} {t.year}", DAYS),
        ("date", "%y/%m/%d", DAYS),
        ("YEAR;DOY", "%Y;%j", DAYS),
        ("Year;Month", "%Y;%B", MONTHS),
        ("month", "%Y-%m", MONTHS),
        ("month", "%b-%y", MONTHS),
        ("week", "%G-W%V", MONDAYS),
        ("År;Uke", "%G;%V", MONDAYS),
    ],
)
def test_time_formats_are_parsed(read_table, names, time_format, times):
    table, _ = read_table(make_csv(names, time_format, times))
    assert table.frame[TIME_COLUMN].to_list() == times
    assert list(table.column_types) == ["x"]


def test_configured_time_columns_may_have_any_name(read_table):
    table, _ = read_table(make_csv("c;a;b", "%d;%Y;%m", DAYS), time="a,b,c")
    assert table.frame[TIME_COLUMN].to_list() == DAYS
    with pytest.raises(SkerryError, match=r"no column 'dat' for time. Did you mean 'date'"):
        read_table(make_csv("date", "%Y-%m-%d", DAYS), time="dat")
    with pytest.raises(SkerryError, match="Cannot read a time from x"):
        read_table(make_csv("date", "%Y-%m-%d", DAYS), time="x")


def test_peak_time_and_minimum_are_value_columns(read_table):
    table, _ = read_table(make_csv("date;min;time of peak", "%Y-%m-%d;3;14:%d", DAYS))
    assert table.frame[TIME_COLUMN].to_list() == DAYS
    assert list(table.column_types) == ["min", "time of peak", "x"]


def test_ambiguous_date_order_is_rejected(read_table):
    days = DAYS[10:20]
    with pytest.raises(SkerryError, match="'01/03/2024', could be day first or month first"):
        read_table(make_csv("date", "%d/%m/%Y", days))
    assert (
        read_table(make_csv("date", "%d/%m/%Y", days), date_order="dmy")[0]
        .frame[TIME_COLUMN]
        .to_list()
        == days
    )
    assert (
        read_table(make_csv("Date (MM/DD/YYYY)", "%m/%d/%Y", days))[0].frame[TIME_COLUMN].to_list()
        == days
    )


def test_mixed_date_orders_are_rejected(read_table):
    mixed = make_csv("date", lambda t: f"{t:%d/%m/%Y}" if t.month == 2 else f"{t:%m/%d/%Y}", DAYS)
    with pytest.raises(SkerryError, match="Cannot read the time of 10 rows"):
        read_table(mixed)


@pytest.mark.parametrize("start", [datetime(2024, 3, 30), datetime(2024, 10, 26)])
@pytest.mark.parametrize("order", [1, -1])
def test_daylight_saving_transitions(read_table, start, order):
    hours = [start + timedelta(hours=hour) for hour in range(72)]
    local = [t.replace(tzinfo=UTC).astimezone(ZoneInfo("Europe/Oslo")) for t in hours][::order]
    for table, _ in (
        read_table(make_csv("time", datetime.isoformat, local)),
        read_table(make_csv("time", "%d.%m.%Y %H:%M", local), timezone="Europe/Oslo"),
    ):
        assert (table.frame[TIME_COLUMN].to_list(), table.utc, table.offset) == (hours, True, 3600)
        assert table.frame["x"].to_list() == [i / 2 for i in range(72)][::order]
    _, notes = read_table(make_csv("time", "%d.%m.%Y %H:%M", local))
    assert ("daylight saving" in notes) == (start.month == 10)


def test_nonexistent_local_time_is_rejected(read_table):
    hours = [datetime(2024, 3, 31, hour) for hour in range(5)]
    with pytest.raises(SkerryError, match="no 2024-03-31 02:00:00 in Europe/Oslo"):
        read_table(make_csv("time", str, hours), timezone="Europe/Oslo")


@pytest.mark.parametrize("year", [2204, 2042, 1024])
def test_mistyped_year_is_detected(read_table, year):
    content = make_csv("date", "%Y-%m-%d", [*DAYS[:9], DAYS[12].replace(year=year), *DAYS[10:]])
    with pytest.raises(SkerryError, match=f"'{year}-03-03' in data row 10"):
        read_table(content)
    table, notes = read_table(content, stray_times="drop")
    assert (table.frame.height, str(year) in notes) == (39, True)
    assert read_table(content, stray_times="keep")[0].frame.height == 40


def test_long_outage_is_not_an_outlier(read_table):
    days = DAYS + [day.replace(year=2028) for day in DAYS]
    assert read_table(make_csv("date", "%Y-%m-%d", days))[0].frame.height == 80


def test_duplicate_times_are_merged_and_reported(read_table):
    rows = "date,x,wd\n2024-01-20,1,350\n2024-01-20,4,20\n" + "".join(
        f"2024-01-{day},5,90\n" for day in range(21, 30)
    )
    table, notes = read_table(rows)
    assert table.frame.select("x", "wd").row(0) == pytest.approx((2.5, 5))
    assert "Values differ at 1 time, first at 2024-01-20" in notes
    assert read_table(rows, repeats="sum")[0].frame["x"][0] == 5
    assert read_table(rows, timed=False)[0].frame.height == 11


def test_long_form_is_pivoted(read_table):
    rows = "".join(
        f"{site},{day:%Y-%m-%d},pm25,{i},µg/m³\n{site},{day:%Y-%m-%d},co,{co}\n"
        for site in ("B", "A")
        for i, (day, co) in enumerate(
            zip(DAYS, ["2,mg/m3", "-999,mg/m3", "500,ug/m3"], strict=False)
        )
    )
    table, _ = read_table(f"location,date,parameter,value,unit\n{rows}", targets=["PM2.5"])
    assert table.frame.select(SITE_COLUMN, "pm25", "co").rows()[:3] == [
        ("A", 0, 2),
        ("A", 1, None),
        ("A", 2, 0.5),
    ]
    assert table.units == {"pm25": "µg/m³", "co": "mg/m3"}
    assert list(read_table(f"a,date,b,c,d\n{rows}", long_form="b,c")[0].column_types) == [
        "pm25",
        "co",
    ]
    assert (
        "value"
        in read_table(f"site,date,parameter,value,d\n{rows}", long_form="no")[0].column_types
    )


def test_hour_columns_are_unpivoted(read_table):
    hours = ",".join(f"H{hour:02}" for hour in range(1, 25))
    rows = "".join(f"2024-03-{day},O3,{','.join(map(str, range(24)))}\n" for day in (12, 13))
    table, _ = read_table(f"date,pollutant,{hours}\n{rows}", targets=["O3"])
    assert table.frame[TIME_COLUMN].to_list() == [time + timedelta(hours=1) for time in HOURS]
    assert table.frame["O3"].to_list() == [*range(24)] * 2
