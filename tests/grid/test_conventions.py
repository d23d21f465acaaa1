"""Fill values, forecast leads, accumulations, calendars and station dimensions in array files."""

import numpy as np
import pytest
import xarray as xr

from skerry import SkerryError, data
from skerry.config.reader_options import ReaderOptions
from skerry.data import grids


def make_hours(count, step=1, start="2020-01-01"):
    return np.datetime64(start, "s") + np.arange(count) * np.timedelta64(step, "h")


def make_grid(values, times, name="x", **attrs):
    """Return a 2 x 2 grid with `values[step]` in every cell."""
    frames = np.asarray(values)[:, None, None] + np.zeros((2, 2), np.asarray(values).dtype)
    coords = {"time": times, "lat": [0.0, 1.0], "lon": [0.0, 1.0]}
    return xr.Dataset({name: (("time", "lat", "lon"), frames, attrs)}, coords)


def read_series(source, **settings):
    grid = grids.read_grid(source, ReaderOptions.of(**settings))
    return grid, grid.read_frames(slice(None))[:, :, 0, 0].T


def write_grib(path, messages):
    """Write (name, run hour, step range, statistic, value) messages on a 2 x 2 grid."""
    import eccodes

    with path.open("wb") as file:
        for name, run_hour, step_range, statistic, value in messages:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            keys = {"dataDate": 20200101, "dataTime": 100 * run_hour, "stepType": statistic}
            keys |= {"shortName": name, "stepRange": step_range, "Ni": 2, "Nj": 2}
            for end, north, east in (("First", 1, 0), ("Last", 0, 1)):
                keys[f"latitudeOf{end}GridPointInDegrees"] = north
                keys[f"longitudeOf{end}GridPointInDegrees"] = east
            for key, item in keys.items():
                eccodes.codes_set(message, key, item)
            eccodes.codes_set_values(message, np.full(4, float(value)))
            eccodes.codes_write(message, file)
    return path


@pytest.mark.parametrize(
    ("values", "attrs", "expected"),
    [
        (np.float32([1, 9.96921e36, 3]), {}, [1, np.nan, 3]),
        (np.int16([1, -32767, 3]), {"scale_factor": 0.5}, [0.5, np.nan, 1.5]),
        (np.int16([10, 11, 0]), {"scale_factor": 0.1, "valid_max": np.int16(10)}, [1, np.nan, 0]),
        (np.int16([10, 30, 0]), {"scale_factor": 0.1, "valid_range": [0.0, 2.0]}, [1, np.nan, 0]),
        (np.float32([280, -1, 0.1]), {"valid_range": np.float32([0.1, 320])}, [280, np.nan, 0.1]),
        (np.float32([1, 2, 3]), {"valid_range": [200.0, 320.0]}, [1, 2, 3]),
    ],
)
def test_default_fill_and_invalid_values_are_missing(tmp_path, values, attrs, expected):
    dataset = make_grid(values, make_hours(3), **attrs)
    dataset.to_netcdf(tmp_path / "a.nc", encoding={"x": {"_FillValue": None}})
    np.testing.assert_allclose(read_series(tmp_path)[1][0], expected, rtol=1e-6)


@pytest.mark.parametrize("is_split", [False, True])
def test_overlapping_grib_runs_give_the_shortest_lead(tmp_path, is_split):
    runs = [[("2t", run, str(h), "instant", h) for h in (18, 0, 6, 12)] for run in (0, 12)]
    for index, messages in enumerate(runs if is_split else [runs[1] + runs[0]]):
        write_grib(tmp_path / f"{index}.grib", messages)
    grid, (values,) = read_series(tmp_path)
    assert values.tolist() == [0, 6, 0, 6] and np.array_equal(grid.times, make_hours(4, 6))
    assert "forecasts, read at their shortest lead of up to 6h" in " ".join(grid.notes)


def test_integer_leads_are_added_to_the_run_time():
    runs = [make_grid([lead, 12 + lead], make_hours(2, 12)) for lead in (6, 12, 18)]
    forecasts = xr.concat(runs, xr.Variable("lead_time", [6, 12, 18], {"units": "hours"}))
    grid, (values,) = read_series(forecasts)
    assert values.tolist() == [6, 12, 18, 24]
    assert np.array_equal(grid.times, make_hours(4, 6, "2020-01-01T06"))


def test_steps_count_from_a_reference_time_in_text():
    dataset = make_grid([1.0, 2, 3], [0, 6, 12]).rename(time="timestep")
    grid = grids.read_grid(dataset.assign(reftime="2020 01 01 00:00"))
    assert np.array_equal(grid.times, make_hours(3, 6))


def test_statistics_of_one_grib_parameter_are_separate_variables(tmp_path):
    statistics = [("5", "instant", 1), ("0-5", "avg", 2)]
    messages = [("prate", run, *statistic) for run in (0, 6) for statistic in statistics]
    grid, values = read_series(write_grib(tmp_path / "a.grib2", messages))
    assert grid.channel_names == ["prate", "prate_mean"] and values.tolist() == [[1, 1], [2, 2]]


def test_grib_buckets_are_differenced_before_they_are_summed(tmp_path):
    ranges = [("0-3", 1), ("0-6", 3), ("6-9", 2), ("6-12", 5), ("12-15", 1), ("12-18", 2)]
    path = write_grib(tmp_path / "a.grib2", [("tp", 0, text, "accum", x) for text, x in ranges])
    assert read_series(path, every="6h")[1][0, 1:].tolist() == [5, 2]


@pytest.mark.parametrize(
    ("values", "attrs", "settings", "expected"),
    [
        (np.ones(49), {"name": "tp", "units": "m"}, {}, [np.nan, 24, 24]),
        ((np.arange(49.0) - 1) % 24 + 1, {"GRIB_stepType": "accum"}, {}, [np.nan, 24, 24]),
        (np.arange(49.0) % 5, {"cell_methods": "time: maximum"}, {}, [np.nan, 4, 4]),
        (np.arange(49.0), {}, {}, [0, 24, 48]),
        (np.arange(49.0), {}, {"aggregate": "x=mean"}, [np.nan, 12.5, 36.5]),
    ],
)
def test_every_aggregates_by_the_statistic(values, attrs, settings, expected):
    dataset = make_grid(values, make_hours(49), **attrs)
    np.testing.assert_array_equal(read_series(dataset, every="1d", **settings)[1][0], expected)


def test_a_model_without_a_stored_aggregation_samples_accumulations():
    grid, _ = read_series(make_grid(np.ones(25), make_hours(25), "tp", units="m"), every="1d")
    assert (grid.require_channels([("tp", "tp", None, "m")]).read_frames([0, 1]) == 1).all()


def test_monthly_variables_align_whichever_day_they_name(tmp_path):
    months = np.arange("2020-01", "2020-07", dtype="M8[M]").astype("M8[s]")
    make_grid(np.arange(6.0), months + np.timedelta64(15, "D"), "a").to_netcdf(tmp_path / "a.nc")
    counts = ("time", np.arange(6) + 0.5, {"units": "months since 2020-01-01"})
    make_grid(np.arange(6.0), counts, "b").to_netcdf(tmp_path / "b.nc")
    grid, values = read_series(tmp_path)
    assert grid.frequency == "1mo" and np.array_equal(grid.times, months)
    assert values.tolist() == [[0, 1, 2, 3, 4, 5]] * 2
    assert read_series(tmp_path, every="3mo")[1][0].tolist() == [0, 3]
    with pytest.raises(SkerryError, match="steps are not months"):
        read_series(make_grid(np.ones(3), make_hours(3)), every="1mo")


@pytest.mark.parametrize(
    ("calendar", "start", "expected"),
    [
        ("noleap", "2020-02-27", [0, 1, np.nan, 2, 3, 4]),
        ("360_day", "2021-02-27", [0, 1, 4]),
        ("360_day", "2021-03-29", [0, 1, np.nan, 2, 3, 4]),
    ],
)
def test_model_calendars_keep_their_dates(calendar, start, expected):
    times = xr.date_range(start, periods=5, calendar=calendar, use_cftime=True)
    grid, (values,) = read_series(make_grid(np.arange(5.0), times))
    assert grid.frequency == "1d" and grid.times[0] == np.datetime64(start)
    np.testing.assert_array_equal(values, expected)


def read_station_table(dataset):
    return data.read_dataset(dataset, ReaderOptions()).tables["data"]


@pytest.mark.parametrize(
    ("labels", "sites"),
    [
        ({"zone": ["CET", "CET"], "name": ["Oban", "Wick"], "gauge_id": [17, 4]}, ["17", "4"]),
        ({"zone": ["CET", "UTC"], "name": ["Oban", "Wick"], "n": [1, 2]}, ["Oban", "Wick"]),
        ({"name": ["Oban", "Oban"]}, ["0", "1"]),
    ],
)
def test_stations_are_identified_by_a_unique_id_before_a_name(labels, sites):
    times = xr.date_range("2003-06-01", periods=3, calendar="noleap", use_cftime=True)
    variables = {key: ("n", values) for key, values in labels.items()}
    flow = (("n", "time"), [[1.0, 2, 3], [4, 5, 9.96921e36]])
    frame = read_station_table(xr.Dataset({**variables, "flow": flow}, {"time": times})).frame
    assert frame["__site__"].unique(maintain_order=True).to_list() == sites
    assert str(frame["__time__"][0]) == "2003-06-01 00:00:00" and frame["flow"].sum() == 15


@pytest.mark.parametrize("station_count", [1, 2])
def test_each_depth_of_a_station_is_a_column(station_count):
    values = np.broadcast_to([30.0, 20.0], (3, station_count, 2))
    dataset = xr.Dataset(
        {"temp": (("time", "buoy", "depth"), values), "wind": (("time", "buoy"), values[..., 0])},
        {"time": make_hours(3), "depth": [2.5, 10.0]},
    )
    table = read_station_table(dataset)
    assert table.frame.height == 3 * station_count
    means = table.frame.select(*table.column_types).mean().row(0, named=True)
    assert means == {"wind": 30, "temp_2.5": 30, "temp_10": 20}
