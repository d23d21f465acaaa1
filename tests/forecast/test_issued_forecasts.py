"""`skerry predict` as of a past time, and as a briefing or CF NetCDF."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
from matplotlib.image import imread
from polars.testing import assert_frame_equal
from stations import START_TIME, make_station, make_stations, write_csv_files

import skerry
from skerry import SkerryError
from skerry.cli.predict import write_predictions
from skerry.data.station_netcdf import encode_station_forecasts
from skerry.data.unit_names import format_udunits
from skerry.errors import collect_notes
from skerry.inference.as_of import TrainingEnd
from skerry.report import briefing

pytestmark = pytest.mark.filterwarnings("ignore::skerry.SkerryWarning")

JOB = {"target": "temp", "model": "linear", "horizon": 3, "lookback": 4}
AS_OF = datetime(2024, 1, 9, 6)


@pytest.fixture(scope="module")
def run():
    return skerry.run(make_stations(1, hours=300), **JOB, units="temp=degC")


@pytest.fixture(scope="module")
def run_directory(run, tmp_path_factory):
    run.predictor.save(directory := tmp_path_factory.mktemp("run") / "model")
    return directory


def predict_with_notes(run, source, **options):
    with collect_notes() as notes:
        return run.predict(source, **options), " ".join(notes)


def test_as_of_equals_a_prediction_from_the_earlier_rows(run):
    """Later rows must not turn the last reading into a spike, or `cloud` into text."""
    frame = make_station(0, hours=300, gaps=0)
    is_later = pl.col("time") > AS_OF
    corrupted = frame.with_columns(
        temp=pl.when(is_later).then(1e4 + pl.int_range(pl.len())).otherwise("temp"),
        cloud=pl.when(is_later).then(pl.lit("offline")).otherwise(pl.col("cloud").cast(pl.String)),
    )
    actual, notes = predict_with_notes(run, corrupted, as_of=AS_OF.isoformat())
    assert_frame_equal(actual, run.predict(frame.remove(is_later)))
    assert actual["origin"][0] == AS_OF
    assert "was trained on data after 2024-01-09 06:00" in notes
    assert "trained" not in predict_with_notes(run, frame, as_of=frame["time"].max())[1]


def test_as_of_precedes_resampling_and_follows_utc_offsets():
    zoned_time = pl.col("time").dt.replace_time_zone("Etc/GMT-8")
    frame = make_station(0, hours=600, gaps=0).with_columns(zoned_time)
    run = skerry.run(frame, **JOB, every="6h", refit=False)
    as_of = datetime(2024, 1, 24, 9, tzinfo=timezone(timedelta(hours=8)))
    expected = run.predict(
        frame.filter(pl.col("time").dt.convert_time_zone("UTC") <= as_of.astimezone(UTC))
    )
    assert expected["origin"][0] == datetime(2024, 1, 23, 18, tzinfo=UTC)
    for spelling in (as_of, "2024-01-24T01:00"):
        actual, notes = predict_with_notes(run, frame, as_of=spelling)
        assert_frame_equal(actual, expected)
        assert "trained" not in notes


@pytest.mark.parametrize(
    ("as_of", "message"),
    [
        ("yesterday", "Bad --as-of 'yesterday'"),
        ("2023-06-01", "no rows up to --as-of 2023-06-01 00:00"),
        ("2024-01-09T06:00Z", "Write it as the data does"),
    ],
)
def test_unusable_as_of_is_rejected(run, as_of, message):
    with pytest.raises(SkerryError, match=message):
        run.predict(make_station(0, hours=300), as_of=as_of)


def test_a_server_reveals_only_the_month_in_which_training_ended():
    end = TrainingEnd(AS_OF, AS_OF).round_to_month()
    assert end == (datetime(2024, 1, 1), datetime(2024, 2, 1))
    with collect_notes() as notes:
        end.note_later_training(datetime(2024, 1, 20))
    assert "may have been trained" in notes[0]


def test_predict_writes_each_format_and_replaces_only_its_own_output(run_directory, tmp_path):
    xarray = pytest.importorskip("xarray")
    data = write_csv_files({"北京<b>": make_station(0, hours=60, gaps=0)}, tmp_path / "data")
    (tmp_path / "stations.csv").write_text("site,lat,lon\n北京<b>,39.9,116.4\n", encoding="utf-8")
    for suffix in ("html", "png", "nc"):
        out = tmp_path / f"forecast.{suffix}"
        out.write_text("owner,site,origin,time,target,predicted,model\n")
        with pytest.raises(SkerryError, match="was not written by skerry predict"):
            write_predictions(run_directory, data, out=out)
        write_predictions(run_directory, data, out=out, overwrite=True, as_of="2024-01-03")
    page = (tmp_path / "forecast.html").read_text(encoding="utf-8")
    assert all(
        text in page for text in ("北京&lt;b&gt;: temp (°C)", "2024-01-03 03:00", "was trained")
    )
    assert imread(tmp_path / "forecast.png").std() > 0

    write_predictions(run_directory, data, out=out)
    dataset = xarray.load_dataset(out)
    assert dataset.attrs["featureType"] == "timeSeries"
    assert dataset["temp"].attrs["units"] == "degC"
    assert dataset["station_id"].attrs["cf_role"] == "timeseries_id"
    assert [dataset[name].item() for name in ("station_id", "latitude")] == ["北京<b>", 39.9]
    assert dataset["forecast_reference_time"] == np.datetime64("2024-01-03T11:00")


def make_forecasts(site_count):
    """Site `i` has its origin at hour `i % 2`, and the probability `i / site_count`."""
    site, lead = np.indices((site_count, 2)).reshape(2, -1)
    origins = np.datetime64(START_TIME) + (site % 2).astype("m8[h]")
    frame = pl.DataFrame(
        {
            "owner": "owner",
            "site": [f"site-{index}" for index in site],
            "origin": origins,
            "time": origins + (lead + 1).astype("m8[h]"),
            "target": "PM2.5",
            "predicted": 50.0 + site + lead,
            "q0.1": 40.0 + site,
            "p_above_75": site / site_count,
            "model": "shared",
        }
    )
    stale = {"owner": "owner", "site": "stale", "target": "PM2.5", "model": "no recent data"}
    return pl.concat([frame, pl.DataFrame(stale)], how="diagonal")


def test_netcdf_carries_every_column_and_each_sites_own_times(tmp_path):
    xarray = pytest.importorskip("xarray")
    (path := tmp_path / "forecast.nc").write_bytes(
        encode_station_forecasts(make_forecasts(2), {"PM2.5": "µg/m³"}, {})
    )
    dataset, nan = xarray.load_dataset(path), np.nan
    np.testing.assert_equal(dataset["PM2_5"].values, [[50, 51, nan], [nan, 51, 52], [nan] * 3])
    assert dataset["PM2_5_q0_1"].attrs["quantile"] == 0.1
    assert dataset["PM2_5_p_above_75"][1, 1] == 0.5
    assert dataset["PM2_5_model"].values.tolist() == ["shared", "shared", "no recent data"]
    assert [format_udunits(text) for text in ("0.1 °C", "mbar", "fish")] == [
        "0.1 degC",
        "hPa",
        None,
    ]


def test_a_briefing_of_many_sites_is_bounded_and_ranked_by_probability(run, monkeypatch):
    monkeypatch.setattr(briefing, "MAX_PAGE_CHARTS", 2)
    table = next(iter(run.predictor.read_tables(make_station(0, hours=5)).values()))
    page = briefing.Briefing(run.job, make_forecasts(50), {"owner": table}, {}, []).render_html()
    assert page.count('class="chart"') == 2
    assert page.index("site-49") < page.index("site-48") < page.index("site-0<")
    for text in (
        "Chance above 75: up to 98%",
        "q0.1",
        "2 of 50 forecasts",
        "stale (no recent data)",
    ):
        assert text in page
    assert ">75</text>" in page
