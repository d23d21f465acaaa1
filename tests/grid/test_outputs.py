"""A grid run's outputs: forecasts as files and over HTTP, and its report."""

import io
import re
from base64 import b64decode
from dataclasses import replace

import netCDF4
import numpy as np
import pytest
import xarray as xr
from grid import fields, hdf5, runs
from matplotlib.image import imread
from report.pages import ParsedReport, replace_run_result
from serving.hubs import start_model_server

import skerry
from skerry.cli.predict import write_predictions
from skerry.report.templating import format_percent, format_signed_percent

WEATHER = fields.make_weather_dataset(("msl", "z"), steps=200, degrees=30, hours=24, static=True)
RECENT = WEATHER.isel(time=slice(-5, None))
NETCDF_HEADERS = {"Content-Type": "application/x-netcdf"}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("grid") / "run"
    runs.run_grid_job(WEATHER, horizon="3d", rounds=2, stride=5, data_until="2020-07-10", out=out)
    return out


@pytest.fixture(scope="module")
def run(run_directory):
    return skerry.load(run_directory)


@pytest.fixture(scope="module")
def http(run_directory):
    with start_model_server(run_directory, max_body_mb=1) as http:
        yield http


@pytest.mark.parametrize("name", ["forecast.nc", "forecast.zarr"])
def test_predict_writes_cf_that_xarray_opens(run_directory, run, tmp_path, name):
    recent = fields.write_weather_dataset(tmp_path / "recent.nc", RECENT)
    for _ in range(2):
        write_predictions(run_directory, recent, out=tmp_path / name)
    with xr.open_dataset(tmp_path / name) as written:
        xr.testing.assert_equal(written.load(), run.predict(RECENT))
    assert written.z.dims == ("time", "level", "latitude", "longitude")
    assert written.msl.units == "Pa" and written.level.units == "hPa"
    assert written.forecast_reference_time == RECENT.time[-1], "not where training stopped"
    assert written.lead.values.tolist() == [24, 48, 72] and set(written) == {"msl", "z"}
    # Barely trained, it stays near the last field, so the cells must be at the right coordinates.
    assert abs(written.msl[0] - RECENT.msl[-1]).mean() < 0.5 * RECENT.msl.std()
    assert {path.name for path in tmp_path.iterdir()} == {name, f".{name}.skerry", "recent.nc"}


def test_predict_honours_data_until_and_rejects_invalid_output_paths(run_directory, run, tmp_path):
    recent = fields.write_weather_dataset(tmp_path / "recent.nc", RECENT)
    write_predictions(
        run_directory, recent, out=tmp_path / "a.nc", data_until=str(RECENT.time.values[-1])[:10]
    )
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "a.nc"), run.predict(RECENT.head(time=4)))
    write_predictions(
        run_directory, recent, out=tmp_path / "b.nc", as_of=str(RECENT.time.values[3])[:16]
    )
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "b.nc"), xr.load_dataset(tmp_path / "a.nc"))
    (tmp_path / "mine.zarr").mkdir()
    for out, message in {
        "recent.nc": "part of the data",
        "a.csv": ".zarr",
        "mine.zarr": "folder",
    }.items():
        with pytest.raises(skerry.SkerryError, match=message):
            write_predictions(run_directory, recent, out=tmp_path / out)


def test_a_forecast_keeps_the_names_and_longitudes_of_its_data(run):
    def convert_conventions(dataset):
        longitudes = (dataset.longitude + 180) % 360 - 180
        return (
            dataset.assign_coords(longitude=longitudes).sortby("longitude").rename(z="geopotential")
        )

    xr.testing.assert_equal(
        run.predict(convert_conventions(RECENT)), convert_conventions(run.predict(RECENT))
    )


def test_the_api_and_the_client_equal_predict(run, http, tmp_path):
    expected = run.predict(RECENT)
    labelled = RECENT.rename(time="valid_time").assign_coords(expver=("valid_time", ["0001"] * 5))
    body = fields.write_weather_dataset(tmp_path / "recent.nc", labelled).read_bytes()
    response = http.post("/predict", content=body, headers=NETCDF_HEADERS)
    assert response.headers["content-type"] == NETCDF_HEADERS["Content-Type"]
    xr.testing.assert_identical(xr.load_dataset(io.BytesIO(response.content)), expected)
    client = skerry.ServedModel.at(http.origin, "m", key=http.key)
    xr.testing.assert_identical(client.predict(WEATHER), expected)
    assert client.schema.required == ["msl", "z500", "z850", "lsm"]
    assert "north" not in client.schema.model_dump_json()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RECENT.drop_vars("z"), "has no z500, z850"),
        (RECENT.head(time=2), "last 3 steps of 1d"),
        (RECENT.assign(msl=RECENT.msl.assign_attrs(units="hPa")), "msl is in hPa"),
        (RECENT.assign_coords(longitude=RECENT.longitude + 1), "not among the data's"),
        (RECENT.assign(msl=RECENT.msl.where(RECENT.time < RECENT.time[-1])), "no values"),
    ],
)
def test_incompatible_fields_are_rejected(run, source, message):
    with pytest.raises(skerry.SkerryError, match=message):
        run.predict(source)


def test_an_invalid_request_body_gets_its_status_and_reason(http):
    def post_body(body, headers=NETCDF_HEADERS):
        response = http.post("/predict", content=body, headers=headers)
        return f"{response.status_code} {response.text}"

    without_z = bytes(RECENT.drop_vars("z").to_netcdf(engine="scipy"))
    huge = netCDF4.Dataset("huge", "w", memory=1)
    huge.createVariable("msl", "f4", [huge.createDimension(dim, 9000) for dim in "tyx"], zlib=True)
    assert re.match("415 .*takes NetCDF", post_body("[]", {"Content-Type": "application/json"}))
    assert re.match("422 .*not NetCDF", post_body("recent.nc"))
    assert re.match("422 .*cut short", post_body(without_z[:900]))
    assert re.match("422 .*has no z500", post_body(without_z))
    assert re.match("413 .*8,000,000 bytes once unpacked", post_body(bytes(huge.close())))


@pytest.mark.parametrize("reference_type", ["link", "storage", "virtual"])
def test_a_body_cannot_make_the_server_read_another_file(http, tmp_path, reference_type):
    other = fields.write_weather_dataset(tmp_path / "other.nc", RECENT)
    RECENT.msl.values.tofile(tmp_path / "other.raw")
    body, shape = (
        fields.write_weather_dataset(tmp_path / "body.nc", RECENT.drop_vars("msl")),
        RECENT.msl.shape,
    )
    if reference_type == "link":
        hdf5.add_external_link(body, "msl", other)
    elif reference_type == "storage":
        hdf5.add_external_storage(body, "msl", shape, tmp_path / "other.raw")
    else:
        hdf5.add_virtual_dataset(body, "msl", shape, other)
    with netCDF4.Dataset("body", memory=body.read_bytes()) as unguarded:
        assert np.array_equal(unguarded["msl"][:], RECENT.msl), "netCDF4 must follow the reference"
    assert (
        http.post("/predict", content=body.read_bytes(), headers=NETCDF_HEADERS).status_code == 422
    )


def test_the_report_tabulates_the_scores_by_lead_and_region(run):
    page = ParsedReport(run.findings)
    federated, pooled, naive = (
        runs.get_scores_by_lead(run, setting, owner="north")
        for setting in ("federated", "pooled", "naive")
    )
    assert page.find_row("leads", "north") == [
        format_percent(ratio, 0) for ratio in federated / naive
    ]
    assert page.find_row("scorecard", "Northern Hemisphere") == list(
        map(format_signed_percent, federated / pooled - 1)
    )
    original, swapped = (
        run.scores.filter(owner="all", setting="federated", metric=metric)["value"][0]
        for metric in ("rmse", "rmse_swapped")
    )
    assert page.find_row("robustness", "federated")[2] == format_signed_percent(
        swapped / original - 1
    )
    assert {"msl: acc by lead", "msl: ACC by round"} <= set(page.list_chart_labels())
    assert "by area" in page.text["verdict"] and "mean over owners" not in page.html


def test_the_truth_map_matches_the_observations_with_north_up(run):
    page = ParsedReport(run.findings)
    origin = re.search(r"from (\S+ \S+) UTC", page.text["maps"])[1]
    truth = WEATHER.msl.sel(time=np.datetime64(origin) + np.timedelta64(1, "D"))
    source = next(
        attrs["src"] for _, attrs in page.tags if attrs.get("alt", "").startswith("Truth")
    )
    green = imread(io.BytesIO(b64decode(source.partition(",")[2])))[..., 1]
    assert np.corrcoef(green.ravel(), truth.values.ravel())[0, 1] > 0.98


def test_hub_and_node_reports_show_only_their_own_results(run):
    findings = replace_run_result(run.findings, absences={})
    hub = ParsedReport(replace(findings, owner_results={}))
    node = ParsedReport(replace(findings, owner_results={"south": findings.owner_results["south"]}))
    assert hub.find_row("leads", "Whole domain") and not {"maps", "scorecard"} & hub.text.keys()
    assert "Antarctic" in node.text["scorecard"] and "Europe" not in node.text["scorecard"]
    assert "60°S" in node.text["maps"] and "°N" not in node.text["maps"]
