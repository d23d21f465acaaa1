"""Every storage layout of the same weather data reads as the same array."""

import json
import pickle
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
from grid import fields
from hypothesis import given
from hypothesis import strategies as st

from skerry import SkerryError, data
from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data import grids
from skerry.data.grids import cells
from skerry.data.grids import fields as grid_fields
from skerry.data.summary import summarize_source
from skerry.protocol.jobs import parse_remote_job

WEATHER = fields.make_weather_dataset(("t2m", "z"), steps=12, degrees=30)
EXPECTED = np.concatenate([WEATHER.t2m.values[:, None], WEATHER.z.values], 1)[:, :, ::-1]
LONG_NAMES = {"t2m": "2m_temperature", "z": "geopotential"}


def read_all_frames(source, **settings):
    return grids.read_grid(source, ReaderOptions.of(**settings)).read_frames(slice(None))


def to_new_cds_layout(dataset):
    renamed = dataset.rename(time="valid_time", level="pressure_level")
    labels = ["0001"] * renamed.sizes["valid_time"]
    return renamed.assign_coords(number=0, expver=("valid_time", labels))


def to_expver_layout(dataset):
    final = dataset.time < dataset.time[5]
    return xr.concat([dataset.where(~final), dataset.where(final)], xr.Variable("expver", [5, 1]))


def to_weatherbench_layout(dataset):
    return dataset.rename(LONG_NAMES).sortby("latitude").transpose(..., "longitude", "latitude")


def to_signed_longitudes(dataset):
    return dataset.assign_coords(longitude=(dataset.longitude + 180) % 360 - 180).sortby(
        "longitude"
    )


def to_cmip_layout(dataset):
    pascals = ("level", dataset.level.values * 100.0, {"units": "Pa"})
    return dataset.assign_coords(level=pascals).rename(
        level="plev", latitude="lat", longitude="lon"
    )


def repeat_first_longitude(dataset):
    repeated_column = dataset.isel(longitude=[0]).assign_coords(longitude=[360.0])
    return xr.concat([dataset, repeated_column], "longitude")


def reverse_axes(dataset):
    return dataset.isel({dim: slice(None, None, -1) for dim in dataset.dims}).transpose()


def add_ensemble_member(dataset):
    return xr.concat([dataset, dataset + 1], xr.Variable("number", [0, 1]))


def add_lead_times(dataset):
    leads = xr.Variable("prediction_timedelta", np.array([6, 12], "m8[h]").astype("m8[ns]"))
    started = dataset.assign_coords(time=dataset.time - leads[0].values)
    return xr.concat([started, started + 1], leads)


LAYOUTS = [
    to_new_cds_layout,
    to_expver_layout,
    to_weatherbench_layout,
    to_signed_longitudes,
    to_cmip_layout,
    repeat_first_longitude,
    reverse_axes,
    add_ensemble_member,
    add_lead_times,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_array(tmp_path, layout):
    name = "a.zarr" if layout is to_weatherbench_layout else "a.nc"
    grid = grids.read_grid(fields.write_weather_dataset(tmp_path / name, layout(WEATHER)))
    assert (
        grid.channel_names == ["t2m", "z500", "z850"]
        and grid.is_periodic
        and grid.frequency == "6h"
    )
    assert np.array_equal(grid.times, WEATHER.time.values)
    assert np.array_equal(grid.longitudes, WEATHER.longitude)
    assert np.array_equal(grid.read_frames(slice(None)), EXPECTED)


def test_old_new_and_differently_packed_files_join(tmp_path):
    early = WEATHER.isel(time=slice(7))
    for name, values in early.items():
        low, high = float(values.min()), float(values.max())
        packing = {"scale_factor": (high - low) / 65_000, "add_offset": (high + low) / 2}
        encoding = {name: {"dtype": "int16", "_FillValue": -32767, **packing}}
        values.to_netcdf(tmp_path / f"old_{name}.nc", encoding=encoding, format="NETCDF3_64BIT")
    late = WEATHER.isel(time=slice(6, None))
    fields.write_weather_dataset(
        tmp_path / "2020" / "new.nc", to_new_cds_layout(late.sel(level=[850]))
    )
    fields.write_weather_dataset(
        tmp_path / "2020" / "rest.zarr", to_weatherbench_layout(late).sel(level=[500])
    )
    np.testing.assert_allclose(read_all_frames(tmp_path), EXPECTED, rtol=3e-6)
    assert grids.split_grid_by_owner(grids.read_grid(tmp_path)) == {}


def test_grib_with_mixed_levels_reads_and_leaves_no_index(tmp_path):
    import eccodes

    with (tmp_path / "download.grib").open("wb") as file:
        for step in range(3):
            for name, level, channel_index in [("2t", 0, 0), ("z", 500, 1), ("z", 850, 2)]:
                level_type = "pl" if level else "sfc"
                message = eccodes.codes_grib_new_from_samples(f"regular_ll_{level_type}_grib1")
                keys = {"shortName": name, "level": level, "dataDate": 20200101, "Ni": 12, "Nj": 7}
                keys |= {"dataTime": 600 * step, "bitsPerValue": 24}
                for end, north, east in (("First", 90, 0), ("Last", -90, 330)):
                    keys[f"latitudeOf{end}GridPointInDegrees"] = north
                    keys[f"longitudeOf{end}GridPointInDegrees"] = east
                keys |= {f"{axis}DirectionIncrementInDegrees": 30 for axis in "ij"}
                for key, value in keys.items():
                    eccodes.codes_set(message, key, value)
                eccodes.codes_set_values(
                    message, EXPECTED[step, channel_index, ::-1].ravel().astype(float)
                )
                eccodes.codes_write(message, file)
    assert grids.read_grid(tmp_path).channel_names == ["t2m", "z500", "z850"]
    np.testing.assert_allclose(read_all_frames(tmp_path), EXPECTED[:3], rtol=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["download.grib"]


@pytest.mark.parametrize("name", ["download.zip", "data.nc"])
def test_a_zip_archive_is_detected_by_content(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for variable in WEATHER:
            part = fields.write_weather_dataset(
                tmp_path / "parts" / f"{variable}.nc", to_new_cds_layout(WEATHER)[[variable]]
            )
            archive.write(part, f"../{part.name}")
    assert grids.is_gridded_source(tmp_path / name)
    assert np.array_equal(read_all_frames(tmp_path / name), EXPECTED)
    assert {path.name for path in tmp_path.iterdir()} == {name, "parts"}
    with pytest.raises(SkerryError, match="unpacks to more than"):
        read_all_frames(tmp_path / name, max_unpacked_gb=1e-6)


def test_remote_zarr_fetches_only_requested_chunks(tmp_path):
    store = to_weatherbench_layout(WEATHER)
    encoding = {"2m_temperature": {"chunks": (4, 12, 7)}}
    store.to_zarr(tmp_path / "wb.zarr", zarr_format=2, encoding=encoding)
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/wb.zarr"
        (tmp_path / "job.toml").write_text(f'data = "{address}"')
        job = Job.read(tmp_path / "job.toml")
        grid = grids.reopen_grid(grids.read_grid(job.data, targets=["t2m"], inputs=[]).to_state())
        assert np.array_equal(grid.read_frames([5]), EXPECTED[5:6, :1])
        with pytest.raises(SkerryError, match=r"other\.zarr: It cannot be read"):
            grids.read_grid(address.replace("wb.", "other."))
        server.shutdown()
    assert address in job.to_toml() and not any(
        "geopotential/0" in path for path in requested_paths
    )
    with pytest.raises(SkerryError, match="cannot name a path"):
        parse_remote_job({"data": [address], "target": "t2m"})


def test_a_store_cannot_run_a_pickle(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = tmp_path / "a.zarr"
    WEATHER.to_zarr(path, zarr_format=2, consolidated=False)
    metadata = json.loads((path / "t2m" / ".zarray").read_text())
    (path / "t2m" / ".zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    (path / "t2m" / "0.0.0").write_bytes(pickle.dumps(FileCreatingPayload()))
    with pytest.raises(SkerryError, match="pickle"):
        read_all_frames(path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("2m_temperature", ["2m_temperature", "z500", "z850"]),
        ("2t,geopotential_850", ["2t", "geopotential_850", "z500"]),
        ("Z", ["z500", "z850", "t2m"]),
    ],
)
@pytest.mark.parametrize("layout", [to_new_cds_layout, to_weatherbench_layout])
def test_a_target_matches_any_variable_alias(layout, target, names):
    assert grids.read_grid(layout(WEATHER), targets=[target]).channel_names == names


def test_the_wind_at_10_hpa_is_not_the_wind_at_10_m():
    grid = grids.read_grid(fields.make_weather_dataset(("u10", "u"), 2, 90, levels=(10,)))
    assert [c.level for c in grids.resolve_channels(["u10", "u_10"], grid.channels, "target")] == [
        None,
        10,
    ]


def test_settings_choose_levels_times_and_members():
    span = {"data_from": "2020-01-01T06:00", "data_until": "2020-01-03", "every": "12h"}
    frames = read_all_frames(
        add_ensemble_member(WEATHER), levels="850", member=1, ignore="2m_temperature", **span
    )
    assert np.array_equal(frames, EXPECTED[2:8:2, 2:] + 1)


def test_static_fields_are_found_with_no_time_one_time_or_every_time():
    weather = fields.make_weather_dataset(steps=4, degrees=30, static=True)
    ground = (weather.lsm * 9000).rename("z")
    repeated, once = ground.expand_dims(time=weather.time), weather.msl[:1].rename("depth_of_sea")
    grid = grids.read_grid([weather, repeated, once])
    assert grid.channel_names == ["msl"] and [c.name for c in grid.statics] == [
        "depth_of_sea",
        "geopotential_at_surface",
        "lsm",
    ]
    assert np.array_equal(grid.read_static_fields()[1], ground[::-1])
    assert grids.read_grid([weather, weather.msl.rename("z")]).channel_names == ["msl", "z"]


def test_regional_files_split_by_owner_and_merge_into_one_grid(tmp_path):
    for name, band in fields.split_latitude_bands(WEATHER).items():
        for year, half in ((2019, slice(6)), (2020, slice(6, None))):
            fields.write_weather_dataset(tmp_path / f"{name}_{year}.nc", band.isel(time=half))
    full_grid = grids.read_grid(tmp_path)
    owners = grids.split_grid_by_owner(full_grid)
    assert list(owners) == ["north", "south", "tropics"]
    assert np.array_equal(full_grid.read_frames(slice(None)), EXPECTED)
    north = grids.reopen_grid(json.loads(json.dumps(owners["north"].to_state())))
    reindexed = north.reindex_axes(full_grid.latitudes, full_grid.longitudes).read_frames([7])
    assert (
        np.array_equal(reindexed[..., 4:, :], EXPECTED[7:8, :, 4:])
        and np.isnan(reindexed[..., :4, :]).all()
    )


@given(st.integers(-12, 12), st.integers(1, 10), st.lists(st.integers(0, 11), max_size=5))
def test_a_box_wraps_around_any_longitude(west, width, steps):
    full_grid, columns = (
        grids.read_grid(to_signed_longitudes(WEATHER)),
        np.arange(west, west + width + 1),
    )
    box = full_grid.crop_to_mask(full_grid.build_box_mask(0, 60, 30 * west, 30 * (west + width)))
    assert np.array_equal(box.read_frames(steps), EXPECTED[steps][:, :, 3:6, columns % 12])
    assert (np.diff(box.longitudes) == 30).all() and not box.is_periodic
    subset_grid = grids.read_grid(WEATHER.isel(longitude=np.sort(columns % 12)))
    assert np.array_equal(subset_grid.longitudes, box.longitudes)


def test_a_reopened_grid_ignores_appended_steps(tmp_path):
    fields.write_weather_dataset(tmp_path / "a.nc", WEATHER.isel(time=slice(8)))
    mask = np.indices((7, 12)).sum(0) % 2 == 0
    before = grids.read_grid(tmp_path).crop_to_mask(mask)
    fields.write_weather_dataset(tmp_path / "b.nc", WEATHER.isel(time=slice(8, None)))
    expected = np.where(mask, EXPECTED[:8], np.nan)
    np.testing.assert_array_equal(
        grids.reopen_grid(before.to_state()).read_frames(slice(None)), expected
    )


@pytest.mark.parametrize("degrees", [7.5, 10, 20])
def test_coarsening_preserves_the_area_weighted_mean(degrees):
    fine = fields.make_weather_dataset(steps=2, degrees=5)
    means = []
    for grid in (
        grids.read_grid(fine),
        grids.read_grid(to_signed_longitudes(fine), ReaderOptions(coarsen=degrees)),
    ):
        anomaly = grid.read_frames([1])[0, 0].astype(float) - 101_000
        means.append(np.mean(anomaly * cells.compute_area_weights(grid.latitudes)[:, None]))
    assert grid.shape == (180 / degrees + 1, 360 / degrees) and grid.is_periodic
    assert means[1] == pytest.approx(means[0], abs=0.02) and abs(means[0]) > 0.1


def test_independent_coarsening_aligns_grids_and_excludes_masked_cells():
    fine = fields.make_weather_dataset(steps=2, degrees=5)
    sea = xr.full_like(fine, 7).where(fine.longitude <= 100)
    owners = grids.split_grid_by_owner(
        grids.read_grid(fields.split_latitude_bands(sea), ReaderOptions(coarsen=10))
    )
    rows = np.sort(np.concatenate([grid.latitudes for grid in owners.values()]))
    assert np.array_equal(rows, np.arange(-90, 91, 10))
    expected = np.where(np.arange(0, 360, 10) <= 100, 7, np.nan)
    np.testing.assert_allclose(owners["tropics"].read_frames([0])[0, 0, 1], expected, rtol=1e-6)


def test_area_weights_match_weatherbench_2():
    assert cells.compute_area_weights(np.linspace(-90, 90, 121))[[0, 60]] == pytest.approx(
        [0.005183, 1.583841], 1e-4
    )


def test_a_long_series_streams_through_a_bounded_cache(tmp_path, monkeypatch):
    weather = fields.make_weather_dataset(steps=400, degrees=30)
    weather.to_netcdf(tmp_path / "a.nc", encoding={"msl": {"chunksizes": (8, 7, 12)}})
    loads, load = [], grid_fields.GridField.load_block
    monkeypatch.setattr(grid_fields, "_MIN_BLOCK_BYTES", 1)
    monkeypatch.setattr(grid_fields, "_block_cache", grid_fields._BlockCache())
    monkeypatch.setattr("skerry.data.grids.grid.MIN_CACHE_BYTES", 1)
    monkeypatch.setattr(
        grid_fields.GridField, "load_block", lambda *args: loads.append(1) or load(*args)
    )
    grid = grids.read_grid(tmp_path)
    order = grid.shuffle_steps(np.arange(397), np.random.default_rng(0))
    assert not loads and sorted(order) == list(range(397)) and (np.diff(order) != 1).mean() > 0.8
    for start in order:
        assert np.array_equal(
            grid.read_frames(start + np.arange(4))[3, 0], weather.msl[start + 3, ::-1]
        )
        assert grid_fields._block_cache._blocks.currsize < weather.msl.nbytes / 10
    assert len(loads) <= 1.6 * 400 / 8


def test_a_mask_on_another_grid_names_regions():
    fine = (
        to_signed_longitudes(fields.make_weather_dataset(steps=1, degrees=10))
        .msl[0]
        .drop_vars("time")
    )
    codes = xr.where(fine.longitude < 0, 1, 2).where(fine.latitude > -40)
    codes.attrs = {"flag_values": [1, 2], "flag_meanings": "west east"}
    grid = grids.read_grid(WEATHER)
    masks = grids.read_region_masks(codes, grid)
    assert np.array_equal(masks["west"], grid.build_box_mask(-30, 90, 180, 330))
    assert np.array_equal(masks["east"], grid.build_box_mask(-30, 90, 0, 150))


def convert_to_celsius(dataset):
    return dataset.assign(t2m=(dataset.t2m - 273.15).assign_attrs(units="degC"))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (WEATHER.drop_isel(time=4), {}, "uneven.*2020-01-01 18:00 is followed by 2020-01-02 06:00"),
        (WEATHER.isel(time=[0]), {}, "too short"),
        (WEATHER.isel(time=0), {}, "too short"),
        (WEATHER.isel(time=0, drop=True), {}, "has a time"),
        (WEATHER.assign_coords(time=np.arange(12)), {}, "holds no dates"),
        (WEATHER.drop_isel(latitude=2), {}, "regular grid"),
        (WEATHER.rename(latitude="y", longitude="x"), {}, "no dimensions of latitude"),
        ([WEATHER, fields.make_weather_dataset(steps=12, degrees=20)], {}, "--coarsen 30"),
        ([WEATHER, convert_to_celsius(WEATHER)], {}, "t2m is in K in data, but in degC"),
        ([WEATHER, WEATHER + 5], {}, "different values of t2m"),
        (WEATHER, {"levels": 300}, "no level 300.*500, 850"),
        (WEATHER, {"member": 3}, "no member 3"),
        (add_ensemble_member(WEATHER), {"member": 3}, "no member 3"),
        (WEATHER, {"coarsen": 10}, "too fine"),
        (WEATHER, {"coarsen": 70}, "must divide 360"),
        (WEATHER, {"data_from": "2021-01-01"}, "No time is left"),
        (WEATHER, {"separator": ";"}, "Leave out --separator"),
    ],
)
def test_invalid_grids_are_rejected_with_the_reason(source, settings, message):
    with pytest.raises(SkerryError, match=message):
        _ = grids.read_grid(source, ReaderOptions.of(**settings)).frequency


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_truncated_file_is_named_in_the_error(tmp_path, file_format):
    WEATHER.to_netcdf(path := tmp_path / "era5.nc", format=file_format)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(SkerryError, match=r"era5\.nc: It (cannot be read|is cut short)"):
        read_all_frames(path)


def make_station_dataset(layout):
    """Build two stations with three days each, in the CF time series `layout`."""
    days, rain = np.arange(3).astype("M8[D]").astype("M8[ns]"), np.arange(6.0).reshape(2, 3)
    station_variables = {
        "id": ("n", [b"Oban", b"Wick"], {"cf_role": "timeseries_id"}),
        "lat": ("n", [56, 58]),
    }
    if layout == "shared times":
        return xr.Dataset({"rain": (("time", "n"), rain.T), **station_variables}, {"time": days})
    if layout == "own times":
        return xr.Dataset(
            {"rain": (("n", "obs"), rain), "time": (("n", "obs"), [days] * 2), **station_variables}
        )
    link = {
        "counted": ("n", [3, 3], {"sample_dimension": "obs"}),
        "indexed": ("obs", [0, 0, 0, 1, 1, 1], {"instance_dimension": "n"}),
    }
    rows = {"rain": ("obs", rain.ravel()), "time": ("obs", np.tile(days, 2))}
    return xr.Dataset({**rows, "link": link[layout], **station_variables})


@pytest.mark.parametrize("layout", ["shared times", "own times", "counted", "indexed"])
def test_netcdf_of_stations_is_a_table(tmp_path, layout):
    fields.write_weather_dataset(tmp_path / "scotland.nc", make_station_dataset(layout))
    fields.write_weather_dataset(tmp_path / "elsewhere.nc", WEATHER)
    (tmp_path / "other.csv").write_text("time,rain\n1970-01-01,1\n1970-01-02,2\n")
    assert not grids.is_gridded_source(tmp_path / "scotland.nc") and not grids.is_gridded_source(
        tmp_path, ["rain"]
    )
    assert grids.is_gridded_source(tmp_path, ["t2m"])
    dataset = data.read_dataset(tmp_path, ReaderOptions(), targets=["rain"])
    table = dataset.tables["scotland"]
    assert table.column_types == {"rain": "number"} and table.step == "1d"
    assert table.frame["__site__", "rain"].rows()[2:4] == [("Oban", 2), ("Wick", 3)]
    assert any("elsewhere.nc: It is a grid" in note for note in dataset.notes)
    with pytest.raises(SkerryError, match="Leave out --levels"):
        data.read_dataset(tmp_path, ReaderOptions.of(levels=500))


def test_grid_summary_has_the_keys_of_a_table_summary(tmp_path):
    summary = summarize_source(
        to_weatherbench_layout(WEATHER.where(WEATHER.latitude < 90)), ReaderOptions()
    )
    table = summarize_source(make_station_dataset("counted"), ReaderOptions())
    assert summary.keys() == table.keys() and summary["files"][0].keys() == table["files"][0].keys()
    assert summary["by_owner"]["data"].keys() >= table["by_owner"]["data"].keys()
    column = json.loads(json.dumps(summary))["columns"]["geopotential"]
    assert column.keys() >= table["columns"]["rain"].keys() and column["levels"] == [500, 850]
    assert column["count"] == EXPECTED[:, 1:, :-1].size
    assert column["mean"] == pytest.approx(EXPECTED[:, 1:, :-1].mean(dtype=float))


@pytest.mark.parametrize(
    ("path", "shape", "start", "step", "variable", "mean"),
    [
        ("era5-global-6h", (360, 73, 144), "2025-12-01T00", "6h", "msl", 100987.9),
        ("era5-uk-t2m", (744, 33, 49), "2019-03-01T00", "1h", "t2m", 280.774),
        ("ncep-natlantic-slp", (3652, 17, 33), "2001-01-01T00", "1d", "slp", 101350.5),
        ("grid-formats/cds_valid*", (30, 61, 73), "2025-05-23T00", None, "u10", 0.102731),
        ("grid-formats/*t2m_old_cds.nc", (1, 9, 18), "2021-03-01T12", None, "t2m", 277.146),
        ("grid-formats/*t_z_levels.nc", (1, 181, 360), "2007-01-01T12", None, "t", 263.016),
        ("grid-formats/*members.grib", (4, 61, 120), "2017-01-01T00", "12h", "t", 262.9276),
    ],
)
def test_real_files_match_their_known_statistics(
    real_data, path, shape, start, step, variable, mean
):
    summary = summarize_source(next(real_data.glob(path)), ReaderOptions())
    owner_summary = summary["by_owner"]["data"]
    assert (
        summary["rows"],
        owner_summary["latitude"]["count"],
        owner_summary["longitude"]["count"],
    ) == shape
    assert summary["start"].startswith(start) and owner_summary["step"] == step
    assert summary["columns"][variable]["mean"] == pytest.approx(mean, rel=2e-6)
    assert step or any("uneven" in note or "too short" in note for note in summary["notes"])


def test_real_stations_in_netcdf(real_data):
    summary = summarize_source(
        next(real_data.glob("grid-formats/*cancities*")), ReaderOptions(owner="location")
    )
    assert (len(summary["owners"]), summary["rows"], len(summary["columns"])) == (5, 5 * 1461, 24)
