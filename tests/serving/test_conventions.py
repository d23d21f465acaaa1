"""A model keeps its units and clock, and reports the same notes and names however it is called."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from serving.hubs import start_model_server
from stations import make_station

import skerry
from skerry.cli.predict import write_predictions
from skerry.config import Job
from skerry.errors import SkerryError, SkerryWarning, collect_notes, warn_user
from skerry.inference.predictor import Predictor
from skerry.pipeline import job_resolution
from skerry.pipeline.table_summary import TableSummary
from skerry.protocol.models import decode_notes_header, encode_notes_header

TIME, TARGET = pl.col("time"), "temp (°C)"
STATION = make_station(0, 400, gaps=0).drop("wind_dir").rename({"temp": TARGET})
FAHRENHEIT = STATION.with_columns(pl.col(TARGET) * 1.8 + 32).rename({TARGET: "temp (°F)"})


def train_model(frames, **settings):
    return skerry.run(frames, target="temp", model="linear", refit=False, **settings)


def add_offset(frame, offset="+08:00"):
    return frame.with_columns(TIME.dt.to_string(f"%FT%T{offset}"))


def convert_to_utc(frame):
    return add_offset(frame.with_columns(TIME - timedelta(hours=8)), "Z")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_model({"north": STATION}, horizon="3h", lookback="24h").predictor.save(directory)
    return directory


@pytest.fixture(scope="module")
def predictor(run_directory):
    return Predictor.load(run_directory)


@pytest.fixture(scope="module")
def http(run_directory):
    with start_model_server(run_directory) as client:
        client.model = skerry.ServedModel.at(client.origin, "m", key=client.key)
        yield client


def post_csv(http, frame, **headers):
    headers["Content-Type"] = "text/csv"
    return http.post("/predict", content=frame.write_csv(), headers=headers)


def test_other_units_are_converted_with_a_note_on_every_interface(
    run_directory, predictor, http, tmp_path, capsys
):
    expected, note = predictor.predict(STATION), "Converted temp (°C) from °F to degC."
    for model in predictor, http.model:
        with pytest.warns(SkerryWarning, match="from °F to degC"):
            assert_frame_equal(model.predict(FAHRENHEIT), expected)
    response = post_csv(http, FAHRENHEIT).json()
    assert response["notes"] == [f"data: {note}"]
    assert response["predictions"][0]["predicted"] == pytest.approx(expected["predicted"][0])
    headers = post_csv(http, FAHRENHEIT, Accept="text/csv").headers
    assert json.loads(headers["Skerry-Notes"]) == response["notes"]

    FAHRENHEIT.rename({"temp (°F)": TARGET}).write_csv(file := tmp_path / "data.csv")
    write_predictions(run_directory, file, out=tmp_path / "o.parquet", file_units="temp=degF")
    assert_frame_equal(pl.read_parquet(tmp_path / "o.parquet"), expected)
    assert capsys.readouterr().err == f"Note: data.csv: {note.replace('°F', 'degF')}\n"


@pytest.mark.parametrize("layout", ["unit row", "long form"])
def test_a_unit_in_a_row_or_column_is_converted(predictor, tmp_path, layout):
    frame = FAHRENHEIT.rename({"temp (°F)": "temp"})
    header, rows = frame.write_csv().split("\n", 1)
    text = f"{header}\n,degF,\n{rows}"
    if layout == "long form":
        long = frame.unpivot(index="time", variable_name="parameter")
        text = long.with_columns(unit=pl.when(parameter="temp").then(pl.lit("degF"))).write_csv()
    (file := tmp_path / "data.csv").write_text(text)
    with collect_notes():
        assert_frame_equal(predictor.predict(file), predictor.predict(STATION))


def test_a_unit_that_cannot_be_converted_is_refused(predictor):
    with pytest.raises(SkerryError, match=r"Cannot convert .* from hPa to degC"):
        predictor.predict(STATION.rename({TARGET: "temp (hPa)"}))
    with pytest.raises(SkerryError, match="cloud is in mph, but the model's training data stated"):
        predictor.predict(STATION.with_columns(pl.format("{} mph", "cloud")))


def test_a_servers_note_is_a_warning_in_the_client(http, monkeypatch):
    monkeypatch.setattr(
        "skerry.tasks.forecast.site_calendars.note_off_calendar_rows", lambda *_: warn_user("é")
    )
    with collect_notes() as notes:
        http.model.predict(STATION)
    assert notes == ["é"]


def test_threads_collect_their_own_notes():
    barrier = Barrier(2)

    def collect_own_notes(message):
        with collect_notes() as notes:
            for _ in range(2):
                barrier.wait(60)
                warn_user(message)
        return notes

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(collect_own_notes, "ab")) == [["a"], ["b"]]


def test_notes_that_overflow_the_header_are_counted():
    headers = encode_notes_header(["é" * 200] * 10)
    assert len(headers["Skerry-Notes"]) < 3200
    assert decode_notes_header(headers)[2].startswith("Notes omitted: 8.")


def test_a_model_of_naive_times_needs_the_zone_for_times_with_an_offset(
    run_directory, predictor, http, tmp_path
):
    for model in predictor, http.model:
        with pytest.raises(SkerryError, match="trained on times that name none"):
            model.predict(add_offset(STATION))
    assert post_csv(http, add_offset(STATION)).status_code == 422
    convert_to_utc(STATION).write_csv(file := tmp_path / "data.csv")
    write_predictions(run_directory, file, out=tmp_path / "o.parquet", timezone="Asia/Shanghai")
    assert_frame_equal(pl.read_parquet(tmp_path / "o.parquet"), predictor.predict(STATION))


def test_a_model_of_zoned_times_converts_any_offset_and_refuses_none():
    run = train_model({"north": add_offset(STATION)}, horizon="3h", lookback="24h")
    assert_frame_equal(run.predict(convert_to_utc(STATION)), run.predict(add_offset(STATION)))
    with pytest.raises(SkerryError, match="name no UTC offset"):
        run.predict(STATION)


def test_a_daily_model_keeps_its_day_boundaries():
    frame = make_station(0, 24 * 60, gaps=0)
    run = train_model({"north": add_offset(frame)}, horizon=1, every="1d", lookback=7)
    with collect_notes():
        expected = run.predict(add_offset(frame))
        assert_frame_equal(run.predict(convert_to_utc(frame)), expected)
        assert_frame_equal(run.predict(frame), expected)


@pytest.mark.parametrize("summarize", [lambda table: table, TableSummary.from_table])
def test_mixed_clocks_are_refused_unless_only_dates_matter(summarize):
    def create_datasets(frames, **settings):
        job = Job.of(target="temp", horizon=1, **settings)
        tables = job_resolution.read_job_dataset(job, frames).tables
        schemas = {owner: summarize(table).get_schema() for owner, table in tables.items()}
        job = job_resolution.resolve_job(job, schemas)
        return [job_resolution.create_owner_dataset(job, table) for table in tables.values()]

    frames = {"a": add_offset(STATION), "b": STATION}
    with pytest.raises(SkerryError, match="times of a name a UTC offset and those of b do not"):
        create_datasets(frames)
    with pytest.raises(SkerryError, match="Only some files of a name a UTC offset"):
        create_datasets({"a": list(frames.values())})
    daily = STATION.gather_every(24)
    for first, second in (
        create_datasets(frames, timezone="Asia/Shanghai"),
        create_datasets({"a": add_offset(daily), "b": daily}),
    ):
        assert first.table.frame["__time__"].equals(second.table.frame["__time__"])


def test_a_stale_site_is_reported_alike_by_every_interface(predictor, http):
    frame = pl.concat(
        [STATION.with_columns(site=pl.lit("x")), STATION[:200].with_columns(site=pl.lit("y"))]
    )
    with collect_notes() as notes:
        expected = predictor.predict(frame)
        assert_frame_equal(http.model.predict(frame), expected)
    response = post_csv(http, frame).json()
    assert (response["notes"], len(notes)) == (notes, 1)
    assert response["predictions"][-1]["model"] == expected["model"][-1] == "no recent data"


@pytest.mark.parametrize("station", ["north", "elsewhere"])
def test_a_file_and_a_body_get_the_same_owner_and_site(predictor, http, tmp_path, station):
    frame = STATION.with_columns(station=pl.lit(station))
    frame.write_csv(file := tmp_path / "recent.csv")
    rows = [
        model.predict(source).row(0, named=True)
        for model in (predictor, http.model)
        for source in (file, frame)
    ]
    rows.append(post_csv(http, frame).json()["predictions"][0])
    assert {(row["owner"], row["site"]) for row in rows} == {(station, station)}


def test_an_owners_directory_is_recognized_without_a_personal_model(predictor, http, tmp_path):
    (tmp_path / "north").mkdir()
    STATION.write_csv(file := tmp_path / "north" / "roof.csv")
    for model in predictor, http.model:
        assert model.predict(file).row(0)[:2] == ("north", "roof")


def test_table_predictions_keep_the_order_and_time_of_the_rows(tmp_path):
    frame = STATION.sample(fraction=1, shuffle=True, seed=0).with_columns(
        area=pl.Series(["z", "a"] * 200)
    )
    run = train_model(frame, task="regress", owner="area", inputs=["cloud"])
    run.predictor.save(tmp_path)
    with start_model_server(tmp_path) as http:
        served = skerry.ServedModel.at(http.origin, "m", key=http.key)
        for model in run, served:
            predictions = model.predict([frame[:5], frame[5:9]])
            assert predictions.select("time", area="owner").equals(frame[:9, ["time", "area"]])
            assert predictions["row"].to_list() == [*range(5), *range(4)]
        rows = post_csv(http, frame[:9]).json()["predictions"]
    assert [row["predicted"] for row in rows] == pytest.approx(predictions["predicted"].to_list())
    assert run.predict(frame)["time"].equals(frame["time"])
    assert skerry.xgboost_inputs(run, frame)["cloud"].to_list() == pytest.approx(
        frame["cloud"].to_list()
    )
