from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from skerry.config.reader_options import ReaderOptions
from skerry.data import names, read_dataset
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError


def make_csv(header="date,temp", row_suffix="", year=2023, base=0):
    days = (date(year, 1, 1) + timedelta(days=day) for day in range(10))
    return f"{header}\n" + "".join(
        f"{day},{base + i / 2}{row_suffix}\n" for i, day in enumerate(days)
    )


def make_multi_site_csv(header, *labels):
    return (
        header
        + "\n"
        + "".join(make_csv("", f",{label}", base=i)[1:] for i, label in enumerate(labels))
    )


def read_sites_by_owner(source, targets=("temp",), known_owners=(), **settings):
    tables = read_dataset(
        source, ReaderOptions.of(**settings), targets=targets, known=known_owners
    ).tables
    return {
        owner: table.frame[SITE_COLUMN].unique(maintain_order=True).to_list()
        for owner, table in tables.items()
    }


def test_file_owner_name_is_independent_of_other_files(write_file, tmp_path):
    paths = [
        write_file(
            make_csv("date,temp,station", ",Dongsi"), "PRSA_Data_Dongsi_20130301-20170228.csv"
        ),
        write_file(make_csv("date,temp,station", ",Dongsi"), "north.csv"),
        write_file(make_csv(), "A307_2023.csv"),
        write_file(make_csv(), "site_2001.csv"),
    ]
    assert list(read_sites_by_owner(tmp_path)) == ["A307", "Dongsi", "north", "site_2001"]
    assert [owner for path in paths for owner in read_sites_by_owner(path)] == [
        "Dongsi",
        "north",
        "A307",
        "site_2001",
    ]


def test_files_differing_only_by_date_share_owner(write_file, tmp_path):
    for name in ("Dongsi_a", "Dongsi_b", "run_2023_05", "run_2023_06", "part_1", "part_2"):
        write_file(make_csv("date,temp,station", ",Dongsi"), f"{name}.csv")
    for year in (2022, 2023):
        write_file(make_csv(year=year), f"A307_{year}.csv")
    dataset = read_dataset(tmp_path, ReaderOptions())
    assert len(dataset.tables) == 7
    assert dataset.notes == ("A307_2023.csv: Joined to A307_2022.csv, as the owner A307.",)


def test_subdirectory_is_owner_and_yearly_files_share_site(write_file, tmp_path):
    for name, year in (("north/a_2022", 2022), ("north/a_2023", 2023), ("north/b", 2023)):
        write_file(make_csv(year=year), f"{name}.csv")
    write_file(make_csv(), "south/2023/c.csv")
    expected = {"north": ["a", "b"], "south": ["c"]}
    assert (
        read_sites_by_owner(tmp_path)
        == read_sites_by_owner([tmp_path / "north", tmp_path / "south"])
        == expected
    )
    assert read_sites_by_owner(tmp_path / "north/b.csv", known_owners=expected) == {"north": ["b"]}

    from_directory = read_dataset(tmp_path, ReaderOptions()).tables["north"].frame
    on_node = read_dataset(
        {"north": sorted((tmp_path / "north").iterdir())}, ReaderOptions()
    ).tables["north"]
    assert from_directory.height == 30
    assert on_node.frame.equals(from_directory)


def test_owner_and_site_columns(write_file):
    path = write_file(make_multi_site_csv("date,temp,firm,cage", "B,1", "A,2", "A,1"))
    assert read_sites_by_owner(path, owner="FIRM") == {"A": ["1", "2"], "B": ["1"]}
    assert read_sites_by_owner(path, site="firm,cage") == {"station": ["A / 1", "A / 2", "B / 1"]}
    assert read_sites_by_owner({"me": path}, owner="firm") == {"me": ["A / 1", "A / 2", "B / 1"]}
    with pytest.raises(SkerryError, match=r"no column 'frim' for owner. Did you mean 'firm'"):
        read_sites_by_owner(path, owner="frim")


@pytest.mark.parametrize("column", ["station", "City", "Havaintoasema"])
def test_site_column_is_detected_in_any_language(write_file, column):
    assert read_sites_by_owner(
        write_file(make_multi_site_csv(f"date,temp,{column}", "Oulu", "Åbo"))
    ) == {"station": ["Oulu", "Åbo"]}


def test_site_labels_are_normalized_and_keep_leading_zeros(write_file):
    rows = make_multi_site_csv("date,temp,site", "Leeds", "007").replace("Leeds", " leeds.", 1)
    assert read_sites_by_owner(write_file(rows)) == {"station": ["007", "Leeds"]}


def test_rows_without_owner_are_dropped_and_counted(write_file):
    path = write_file(make_multi_site_csv("date,temp,firm", "A", ""))
    dataset = read_dataset(path, ReaderOptions.of(owner="firm"))
    assert {owner: table.frame.height for owner, table in dataset.tables.items()} == {"A": 10}
    assert dataset.notes == ("station.csv: Left out 10 rows with no firm.",)
    with pytest.raises(SkerryError, match="firm is empty in every row"):
        read_sites_by_owner(write_file(make_multi_site_csv("date,temp,firm", "")), owner="firm")


def test_files_without_target_are_skipped_and_reported(write_file, tmp_path):
    write_file(make_csv("date,Temp"), "a.csv")
    write_file(make_csv("DATE, TEMP "), "b.csv")
    write_file("station,opened\na,01/02/2020\nb,01/03/2020\n", "stations.csv")
    write_file("", "failed.csv")
    dataset = read_dataset(tmp_path, ReaderOptions(), targets=["temp"])
    assert [list(table.column_types) for table in dataset.tables.values()] == [["Temp"], ["Temp"]]
    assert [note.rpartition("/")[2] for note in dataset.notes] == [
        "failed.csv: It is empty.",
        "stations.csv: It has no temp.",
    ]
    with pytest.raises(SkerryError, match=r"no column 'tmep' for target. Did you mean"):
        read_dataset(tmp_path, ReaderOptions(), targets=["tmep"])


def test_sidecar_settings_map_names_and_units(write_file, tmp_path):
    write_file(make_csv(), "north/a.csv")
    write_file(make_csv("date,TT", base=273.15), "south/a.csv")
    settings = write_file('rename = {TT = "temp"}\nfile_units = {TT = "K"}', "south/skerry.toml")
    north, south = read_dataset(
        tmp_path, ReaderOptions.of(units="temp=degC"), targets=["temp"]
    ).tables.values()
    assert south.frame["temp"].to_list() == pytest.approx(north.frame["temp"].to_list())
    settings.write_text('every = "1w"')
    with pytest.raises(SkerryError, match=r"skerry\.toml: Only the job can set every"):
        read_dataset(tmp_path, ReaderOptions())


def test_conflicting_units_are_rejected(write_file, tmp_path):
    write_file(make_csv("date,temp\n,°C"), "a.csv")
    write_file(make_csv("date,temp\n,K", base=273.15), "b.csv")
    with pytest.raises(SkerryError, match="temp is in different units"):
        read_dataset(tmp_path, ReaderOptions())
    a, b = read_dataset(tmp_path, ReaderOptions.of(units="temp=K")).tables.values()
    assert a.frame["temp"].to_list() == pytest.approx(b.frame["temp"].to_list())


@pytest.mark.parametrize("name", ["TEMP (°C)", "temp_degC"])
@pytest.mark.parametrize("target", ["TEMP", "TEMP (°C)"])
def test_a_unit_suffix_does_not_make_another_column(write_file, tmp_path, name, target):
    write_file(make_csv("date,TEMP"), "a.csv")
    write_file(make_csv(f"date,{name}"), "b.csv")
    tables = read_dataset(tmp_path, ReaderOptions(), targets=[target]).tables
    assert [list(table.column_types) for table in tables.values()] == [["TEMP"], ["TEMP"]]
    assert names.build_spelling_renames([name], ["TEMP"]) == {name: "TEMP"}
    write_file(make_csv("date,TEMP (K)", base=273.15), "c.csv")
    with pytest.raises(SkerryError, match="Choose one with --units 'TEMP="):
        read_dataset(tmp_path, ReaderOptions(), targets=["TEMP"])
    tables = read_dataset(tmp_path, ReaderOptions.of(units="TEMP=°C"), targets=["TEMP"]).tables
    assert tables["c"].frame["TEMP"].to_list() == pytest.approx(tables["a"].frame["TEMP"].to_list())


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        ("J m-2", "kJ m**-2", {"units": "x=J m-2"}),
        ("umol m-2 s-1", "mol m-2 d-1", {"file_units": "x=umol m-2 s-1"}),
        ("umol m-2 s-1", "µmol/m²/s", None),
    ],
)
def test_units_are_compared_even_if_unknown(first, second, advice):
    times = np.arange(3).astype("M8[D]").astype("M8[s]")
    source = {
        owner: xr.Dataset({"x": ("time", [1.0, 2, 3], {"units": unit})}, {"time": times})
        for owner, unit in (("a", first), ("b", second))
    }
    for setting, value in (advice or {}).items():
        with pytest.raises(SkerryError, match=f"--{setting.replace('_', '-')} '{value}'"):
            read_dataset(source, ReaderOptions())
    a, b = read_dataset(source, ReaderOptions.of(**advice or {})).tables.values()
    assert a.get_schema().units == b.get_schema().units != {}


def test_frames_and_files_yield_same_table(write_file):
    path = write_file(make_multi_site_csv("date,temp,site", "B", "A"))
    expected = read_dataset(path, ReaderOptions()).tables["station"].frame
    pandas = pd.read_csv(path, parse_dates=["date"])
    original = pandas.copy()
    polars = pl.read_csv(path)
    for frame in (
        pandas,
        pandas.set_index("date"),
        polars,
        pl.scan_csv(path, try_parse_dates=True),
    ):
        assert read_dataset({"me": frame}, ReaderOptions()).tables["me"].frame.equals(expected)
    assert pandas.equals(original)
    assert polars.equals(pl.read_csv(path))
    assert expected[ROW_COLUMN].to_list() == [*range(10, 20), *range(10)]


def test_timezone_aware_frame_is_converted_to_utc():
    times = pd.date_range("2024-06-01", periods=3, freq="h", tz="Europe/Oslo")
    table = read_dataset(pd.DataFrame({"x": [1, 2, None]}, index=times), ReaderOptions()).tables[
        "data"
    ]
    assert (str(table.frame[TIME_COLUMN][0]), table.utc) == ("2024-05-31 22:00:00", True)
    assert table.frame["x"].to_list() == [1, 2, None]


def test_resolve_columns_matches_spelling_variants():
    columns = ["PM2.5", "T", "t", "Rain, total (mm)", "Temp (°C)"]
    assert names.resolve_columns(["pm25,t", " rain, total", "temp"], columns, "x") == [
        "PM2.5",
        "t",
        "Rain, total (mm)",
        "Temp (°C)",
    ]


@pytest.mark.parametrize("order", [["site", "time"], ["time", "site"], ["x"]])
def test_large_file_result_is_independent_of_row_order(tmp_path, order):
    row = pl.int_range(200_000)
    frame = pl.select(
        site=pl.format("S{}", row % 20),
        time=pl.datetime(2020, 1, 1) + pl.duration(hours=row // 20),
        x=row.shuffle(seed=0) + 0.5,
    )
    frame.sort(order).write_csv(tmp_path / "a.csv")
    actual = read_dataset(tmp_path, ReaderOptions()).tables["a"].frame
    assert actual.select(site=SITE_COLUMN, time=TIME_COLUMN, x="x").equals(
        frame.sort("site", "time")
    )
    assert len({tuple(column.chunk_lengths()) for column in actual}) == 1
