"""GRIB, NetCDF and Zarr forecasts are interpolated to the sites."""

import numpy as np
import polars as pl
import pytest
from nwp.forecasts import START, make_observations, read_tables, select_values
from pytest import approx

from skerry.errors import SkerryError

xarray = pytest.importorskip("xarray")

STATIONS = pl.DataFrame({"station": ["a", "b"], "lat": [50.25, 51.5], "lon": [-0.5, 1.25]})
OBSERVATIONS = dict.fromkeys("ab", make_observations())
LATITUDES, LONGITUDES = np.array([52.0, 51, 50, 49]), np.array([358.0, 359, 0, 1, 2])
FIELD = 10 * LATITUDES[:, None] + (LONGITUDES + 180) % 360 - 180
EXPECTED = {"a": 502, "b": 516.25}
LEADS = np.array([0, 6, 12], "m8[h]").astype("m8[ns]")
ISSUE_TIMES = np.datetime64(START, "ns") + LEADS[::2]
DATASET = xarray.Dataset(
    {"z": (("time", "step", "lat", "lon"), FIELD + np.array([[0, 6, 12]] * 2)[..., None, None])},
    {"time": ISSUE_TIMES, "step": LEADS, "lat": LATITUDES, "lon": LONGITUDES},
)


def read_values(nwp, **settings):
    settings = {"site_metadata": STATIONS, "site_attributes": "none"} | settings
    tables = read_tables(OBSERVATIONS, nwp=nwp, **settings)[1]
    return {owner: select_values(table, 12, [15]) for owner, table in tables.items()}


def assert_interpolated(values, name="z", tolerance=1e-3):
    for owner, expected in EXPECTED.items():
        assert values[owner][name] == [approx(expected + 3, abs=tolerance)]


def test_netcdf_and_zarr_use_a_station_list_beside_the_observations(tmp_path):
    (directory := tmp_path / "observations").mkdir()
    STATIONS.write_csv(directory / "stations.csv")
    for name, frame in OBSERVATIONS.items():
        frame.write_csv(directory / f"{name}.csv")
    DATASET.to_netcdf(tmp_path / "runs.nc")
    DATASET.to_zarr(tmp_path / "runs.zarr", zarr_format=2)
    for name in "runs.nc", "runs.zarr":
        job, tables, _ = read_tables(directory, nwp=tmp_path / name)
        assert_interpolated({o: select_values(table, 12, [15]) for o, table in tables.items()})
        assert job.site_attributes == ()


def test_single_runs_with_members_and_levels():
    run = DATASET.isel(time=1).rename(time="forecast_reference_time")
    run = run.assign_coords(step=ISSUE_TIMES[1] + LEADS).rename(step="time")
    run = run.expand_dims(level=[500, 850]) + xarray.DataArray([-1, 1], dims="number")
    values = read_values([run])
    assert_interpolated(values, "z_850")
    assert values["a"]["z_500_spread"] == [approx(1)]


def test_projected_grids_and_named_stations():
    latitudes, longitudes = np.meshgrid(np.arange(49, 53, 0.05), np.arange(-2, 3, 0.05))
    latitudes = latitudes + 0.1 * longitudes
    values = 10 * latitudes + longitudes + np.array([[0, 6, 12]] * 2)[..., None, None]
    coordinates = {"latitude": (("x", "y"), latitudes), "longitude": (("x", "y"), longitudes)}
    times = {"init_time": ISSUE_TIMES, "lead_time": [0, 6, 12]}
    projected = xarray.Dataset({"z": ((*times, "x", "y"), values)}, coordinates | times)
    assert_interpolated(read_values(projected), tolerance=0.2)
    values = np.array([*EXPECTED.values()]) + np.array([[0, 6, 12]] * 2)[..., None]
    named = xarray.Dataset({"z": ((*times, "station"), values)}, times | {"station": ["a", "b"]})
    assert_interpolated(read_values(named, site_metadata=None))


def test_missing_cells_get_no_weight():
    coast = DATASET.where(DATASET["lon"] != 0)
    assert read_values(coast)["a"]["z"] == [approx(504.5)]


def test_grib_runs_in_a_file_for_each_lead(tmp_path):
    eccodes = pytest.importorskip("eccodes")
    grid = {"Ni": 5, "Nj": 4, "iDirectionIncrement": 10**6, "jDirectionIncrement": 10**6}
    for edge, index in ("First", 0), ("Last", -1):
        grid[f"latitudeOf{edge}GridPointInDegrees"] = LATITUDES[index]
        grid[f"longitudeOf{edge}GridPointInDegrees"] = LONGITUDES[index]
    for hour, lead in (0, 3), (0, 15), (12, 1), (12, 3):
        with (tmp_path / f"gfs.t{hour:02}z.f{lead:03}").open("wb") as file:
            period = {"stepType": "accum", "stepRange": f"{int(lead == 3 and hour > 0)}-{lead}"}
            fields = [
                ({"step": lead, "paramId": 167}, FIELD + lead),
                (period | {"paramId": 228228}, 0 * FIELD + 4),
            ]
            for keys, values in fields:
                message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
                for key, value in (grid | {"dataDate": 20240101, "hour": hour} | keys).items():
                    eccodes.codes_set(message, key, value)
                eccodes.codes_set_values(message, values.ravel())
                eccodes.codes_write(message, file)
                eccodes.codes_release(message)
    values = read_values(tmp_path)
    assert_interpolated(values, "t2m")
    assert values["a"]["tp"] == [2]  # 4 mm from lead 1 to lead 3


@pytest.mark.parametrize(
    ("nwp", "metadata", "message"),
    [
        (DATASET.isel(step=0, drop=True), STATIONS, "It has no issue time"),
        (DATASET, None, "positions are unknown. Give --site-metadata"),
        (DATASET, STATIONS.with_columns(lat=10), r"does not cover a \(latitude 10"),
    ],
)
def test_unusable_grids_get_one_message(nwp, metadata, message):
    with pytest.raises(SkerryError, match=message):
        read_values(nwp, site_metadata=metadata)
