"""Tables of issued forecasts become archives, whatever their layout."""

from datetime import timedelta
from math import nan

import numpy as np
import polars as pl
import pytest
from nwp.forecasts import HOUR, START, make_observations, make_runs, read_tables, select_values
from pytest import approx

from skerry.data.nwp.archive import SiteRuns
from skerry.errors import SkerryError

OBSERVATIONS, RUNS = make_observations(), make_runs()
ISSUE, TIME, WIND = pl.col("issue_time"), pl.col("time"), pl.col("wind")
LEAD = (TIME - ISSUE).dt.total_hours()


def read_table(nwp, observations=OBSERVATIONS, **settings):
    return read_tables({"a": observations}, nwp=nwp, **settings)[1]["a"]


def write_files(directory, frames):
    for name, frame in frames.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        frame.write_csv(directory / name)
    return directory


def test_select_reads_the_newest_delivered_run_that_covers_each_value():
    hours = np.timedelta64(1, "h").astype("m8[us]")
    start = np.datetime64(START, "us")
    values = np.array([[[0, 350], [6, 10], [12, 30]], [[100, nan], [106, nan], [112, nan]]], "f4")
    runs = SiteRuns(start + np.array([0, 6]) * hours, np.array([0, 6, 12]) * hours, values, (1,))
    origins, times = start + np.array([-1, 7, 8]) * hours, start + np.array([[3, 9, 15]]) * hours
    selected, leads = runs.select_values(origins, times, timedelta(hours=2))
    np.testing.assert_allclose(selected[..., 0], [[nan] * 3, [3, 9, nan], [3, 103, 109]])
    np.testing.assert_allclose(selected[2, :, 1], [0, 20, nan])
    np.testing.assert_allclose(leads, [[nan] * 3, [3, 9, nan], [3, 3, 9]])


LAYOUTS = {
    "lead in hours": RUNS.select(init_time=ISSUE, lead_hours=LEAD, wind=WIND),
    "lead in minutes": RUNS.select(ISSUE, WIND, (60 * LEAD).alias("Lead (min)")),
    "lead as text": RUNS.select(ISSUE, WIND, step=pl.format("0 days {}:00:00", LEAD)),
    "valid time and lead": RUNS.select(TIME, WIND, lead=LEAD),
    "cfgrib": RUNS.select(time=ISSUE, step=LEAD, valid_time=TIME, wind=WIND, latitude=60.5),
    "issue time named time": RUNS.select(time=ISSUE, step=LEAD, wind=WIND),
    "date and cycle": RUNS.select(
        WIND, run_date=ISSUE.dt.date(), cycle=ISSUE.dt.to_string("%HZ"), fhr=LEAD
    ),
    "valid date and hour": RUNS.select(
        ISSUE, WIND, valid_date=TIME.dt.date(), valid_hour=TIME.dt.hour()
    ),
    "long form": RUNS.select(ISSUE, TIME, variable=pl.lit("wind"), value=WIND),
    "newest first": RUNS.reverse(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_archive(layout, tmp_path):
    LAYOUTS[layout].write_csv(tmp_path / "a.csv", separator=";", decimal_comma=True)
    table = read_table(tmp_path / "a.csv")
    assert table.nwp.variables == ("wind",)
    assert table.nwp.sites["a"].values.ravel().tolist() == approx(RUNS["wind"].to_list())
    assert table.nwp.sites["a"].issue_times.tolist() == RUNS["issue_time"].unique().sort().to_list()


def test_issue_time_may_be_in_the_file_name(tmp_path):
    for (issue,), run in RUNS.group_by("issue_time"):
        run.drop("issue_time").write_csv(tmp_path / f"a_{issue:%Y%m%d%H}.csv")
    assert read_table(tmp_path).nwp.sites["a"].values.ravel().tolist() == approx([*RUNS["wind"]])


def test_download_times_are_rounded_up():
    late = ISSUE + pl.duration(minutes=1 + ISSUE.rank("dense") * 7)
    runs = read_table(make_runs(interval=8).with_columns(late)).nwp.sites["a"]
    assert runs.issue_times[0] == START + HOUR and len(runs.leads) == 18


def test_members_give_mean_and_spread_and_components_give_wind():
    members = [
        RUNS.select(ISSUE, TIME, member=i, u10=u, v10=-4.0) for i, u in enumerate([3.0, -3.0])
    ]
    table = read_table(pl.concat(members))
    values = {name: value for name, (value,) in select_values(table, 0, [2]).items()}
    assert (values["u10"], values["u10_spread"], values["wind_speed_10"]) == (0, 3, 5)
    assert np.cos(np.radians(values["wind_direction_10"])) == approx(1)
    assert table.nwp.directions == ("wind_direction_10",)
    wide = RUNS.select(ISSUE, TIME, t_member01=1.0, t_member02=3.0)
    assert select_values(read_table(wide), 0, [2]) == {"t": [2], "t_spread": [1]}


def test_models_become_variables_with_their_own_runs(tmp_path):
    ifs, gfs = RUNS.with_columns(wind=1.0), make_runs(interval=24).with_columns(wind=2.0)
    stacked = pl.concat(
        [ifs.with_columns(model=pl.lit("ifs")), gfs.with_columns(model=pl.lit("gfs"))]
    )
    for nwp in stacked, write_files(tmp_path, {"ifs/a.csv": ifs, "gfs/a.csv": gfs}):
        assert select_values(read_table(nwp), 12, [14]) == {"wind_gfs": [2], "wind_ifs": [1]}


def test_files_that_agree_are_parts_of_one_model(tmp_path):
    parts = {"a_history.csv": RUNS[:54], "a_latest.csv": RUNS[36:]}
    assert read_table(write_files(tmp_path, parts)).nwp.variables == ("wind",)


def test_levels_become_variables():
    levels = [RUNS.select(ISSUE, TIME, level=level, t=level / 10) for level in (500, 850)]
    assert select_values(read_table(pl.concat(levels)), 0, [1]) == {"t_500": [50], "t_850": [85]}


def test_amounts_are_per_step_of_the_observations():
    runs = make_runs(hours=240, interval=24, max_lead=48).filter(LEAD % 3 == 0)
    runs = runs.select(ISSUE, TIME, tp=0.5 * LEAD, rain=3.0 * (LEAD % 2), temp=1.0 * LEAD)
    assert select_values(read_table(runs), 0, [3, 6]) == {
        "tp": [0.5, 0.5],
        "rain": [1, 0],
        "temp": [3, 6],
    }
    daily = {"every": "1d", "horizon": 1, "lookback": 2}
    table = read_table(runs, make_observations(hours=240), **daily)
    assert select_values(table, 0, [24]) == {"tp": [12], "rain": [12], "temp": [36]}


def test_a_forecast_of_the_target_takes_its_name_and_unit():
    observations = {name: OBSERVATIONS.rename({"power": "Temp (°C)"}) for name in "ab"}
    nwp = {
        "a": RUNS.select(ISSUE, TIME, pl.lit(283.15).alias("temp (K)")),
        "b": RUNS.select(ISSUE, TIME, pl.lit(50.0).alias("TEMP (°F)")),
    }
    job, tables, _ = read_tables(observations, nwp=nwp, target="temp")
    assert job.nwp_variables == job.target
    for table in tables.values():
        assert select_values(table, 0, [1]) == {"Temp (°C)": [approx(10)]}


def test_sites_match_by_file_directory_or_column(tmp_path):
    observations = dict.fromkeys(["zone01", "zone02", "zone10"], OBSERVATIONS)
    one, two = (RUNS.with_columns(wind=value) for value in (1.0, 2.0))
    stacked = pl.concat(
        [one.with_columns(ID=pl.lit("Zone 1")), two.with_columns(ID=pl.lit("ZONE_02"))]
    )
    directory = write_files(tmp_path, {"ecmwf_Zone1_2024.csv": one, "zone02/runs.csv": two})
    for nwp in directory, stacked:
        _, tables, notes = read_tables(observations, nwp=nwp, min_owners=2)
        assert select_values(tables["zone01"], 0, [1]) == {"wind": [1]}
        assert select_values(tables["zone02"], 0, [1]) == {"wind": [2]}
        assert not tables["zone10"].nwp.sites and "There is no NWP for zone10." in notes


def test_only_variables_of_enough_owners_are_used():
    observations = dict.fromkeys("abc", OBSERVATIONS)
    nwp = {"a": RUNS.with_columns(gust=WIND), "b": RUNS, "c": RUNS}
    job, tables, _ = read_tables(observations, nwp=nwp)
    assert job.nwp_variables == tables["a"].nwp.variables == ("wind",)
    with pytest.raises(SkerryError, match="Fewer than 3 owners have gust"):
        read_tables(observations, nwp=nwp, nwp_variables="gust")


def test_clocks_must_agree():
    utc = RUNS.with_columns(pl.col(pl.Datetime).dt.to_string("%FT%TZ"))
    local = OBSERVATIONS.with_columns(TIME.dt.to_string("%FT%T+08:00"))
    with pytest.raises(SkerryError, match="Give the observations' time zone"):
        read_table(utc)
    with pytest.raises(SkerryError, match="Give the NWP's time zone"):
        read_table(RUNS, local)
    for table in read_table(utc, timezone="Asia/Shanghai"), read_table(RUNS, local, timezone="UTC"):
        assert table.frame["__time__"][0] == START - 8 * HOUR
        assert table.nwp.sites["a"].issue_times[0] == START


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ({"a.csv": RUNS.drop("issue_time")}, r"a\.csv: It has no issue time"),
        ({"a.csv": RUNS.with_columns(issue_time=TIME)}, "analyses and no forecasts"),
        ({"a.csv": RUNS.drop("time")}, r"a\.csv: It has an issue time but no valid time or lead"),
        ({"x.csv": RUNS, "y.csv": RUNS}, r"matches no site. It names x\.csv, y\.csv, .* a, b"),
        ({"a.csv": RUNS.with_columns(pl.col(pl.Datetime) + 999 * HOUR)}, "do not overlap in time"),
        ({"a.csv": pl.concat([RUNS, RUNS.with_columns(WIND + 1)])}, "wind has several values"),
        ({"a.csv": RUNS.select(ISSUE, WIND, lead=pl.lit("soon"))}, "Cannot read the lead 'soon'"),
    ],
)
def test_unusable_archives_get_one_message(frames, message, tmp_path):
    with pytest.raises(SkerryError, match=message):
        read_tables(dict.fromkeys("ab", OBSERVATIONS), nwp=write_files(tmp_path, frames))


def test_other_tasks_refuse_nwp():
    with pytest.raises(SkerryError, match="only --task forecast takes NWP"):
        read_tables(OBSERVATIONS, nwp=RUNS, task="impute", horizon=None, lookback=None)


def test_a_station_list_is_an_input_only_on_request(tmp_path):
    stations = pl.DataFrame({"station": [*"abc"], "lat": [1.0, 2, 3], "elevation_ft": [0, 0, 1000]})
    write_files(tmp_path, {"stations.csv": stations} | {f"{n}.csv": OBSERVATIONS for n in "abc"})
    job, tables, _ = read_tables(tmp_path)
    assert job.site_attributes == () and tables["c"].site_attributes is None
    assert read_tables(tmp_path, site_attributes="latitude")[0].site_attributes == ("latitude",)
    for metadata in stations, tmp_path / "stations.csv":
        attributes = read_tables(tmp_path, site_metadata=metadata)[1]["c"].site_attributes
        assert attributes.to_dicts() == [
            {"__site__": "c", "latitude": 3, "elevation": approx(304.8)}
        ]
    with pytest.raises(SkerryError, match="It matches no site"):
        read_tables(tmp_path, site_metadata=stations.with_columns(station=pl.Series([*"xyz"])))
