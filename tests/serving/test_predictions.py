"""Served predictions equal those of `skerry predict`, for any row count and request format."""

import io
import json
import random
import subprocess
import sys
from copy import replace
from datetime import timedelta
from unittest.mock import patch

import httpx
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from serving.hubs import make_mixed_type_frame, start_model_server

import skerry
from skerry.cli.predict import write_predictions
from skerry.data import raw_tables
from skerry.errors import SkerryError
from skerry.inference.personal_model import PersonalModel
from skerry.inference.predictor import Predictor
from skerry.protocol.models import ARROW_MEDIA_TYPE

COLUMNS = ["cloud", "vane", "sky", "dust"]
JOBS = {
    "forecast": {"target": "temp", "horizon": "3h", "lookback": "24h", "model": "linear,trees"},
    "regress": {"task": "regress", "target": "temp", "inputs": COLUMNS, "calendar": ["hour"]},
    "classify": {"task": "classify", "target": "feel", "inputs": ["temp", *COLUMNS]},
}
NEW_DATA = make_mixed_type_frame(7, 120)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory, owners = (
        tmp_path_factory.mktemp("runs"),
        {name: make_mixed_type_frame(i) for i, name in enumerate("abc")},
    )
    for task, job in JOBS.items():
        settings = {"model": "linear", **job} | ({"trees": 5} if task == "forecast" else {})
        skerry.run(owners, **settings).predictor.save(directory / task)
    return directory


@pytest.fixture(scope="module")
def servers(runs):
    with (
        start_model_server(runs / "forecast", max_rows=500, max_body_mb=0.2) as forecast,
        start_model_server(runs / "regress", max_rows=500, max_body_mb=0.2) as regress,
        start_model_server(runs / "classify") as classify,
    ):
        yield {"forecast": forecast, "regress": regress, "classify": classify}


def post_body(http, body, media_type="application/json", accept="*/*"):
    return http.post(
        "/predict", content=body, headers={"Content-Type": media_type, "Accept": accept}
    )


def encode_arrow(frame, **options):
    return frame.write_ipc_stream(None, **options).getvalue()


@pytest.mark.parametrize("task", JOBS)
def test_every_request_format_matches_the_predict_command(runs, servers, task, tmp_path):
    NEW_DATA.write_csv(file := tmp_path / "data.csv")
    write_predictions(runs / task, file, out=tmp_path / "out.parquet")
    write_predictions(runs / task, file, out=tmp_path / "out.csv")
    expected, http = pl.read_parquet(tmp_path / "out.parquet"), servers[task]
    assert expected.height == (3 if task == "forecast" else NEW_DATA.height)
    rows = json.loads(NEW_DATA.write_json())
    for body, media_type in [
        (file.read_bytes(), "text/csv; charset=utf-8"),
        (NEW_DATA.write_csv(separator=";", decimal_comma=True).encode("utf-16"), "text/plain"),
        (json.dumps(rows), "application/json"),
        (json.dumps({"rows": rows}), "application/json"),
        (
            json.dumps({name: [row[name] for row in rows] for name in NEW_DATA.columns}),
            "application/json",
        ),
        (encode_arrow(NEW_DATA, compression="zstd"), ARROW_MEDIA_TYPE),
        (NEW_DATA.write_ipc(None).getvalue(), "application/vnd.apache.arrow.file"),
    ]:
        response = post_body(http, body, media_type, ARROW_MEDIA_TYPE)
        assert response.status_code == 200, response.text
        assert pl.read_ipc_stream(response.content).equals(expected), media_type
    assert (
        post_body(http, encode_arrow(NEW_DATA), ARROW_MEDIA_TYPE, "text/csv").text
        == (tmp_path / "out.csv").read_text()
    )
    actual = [row["predicted"] for row in post_body(http, json.dumps(rows)).json()["predictions"]]
    assert actual == pytest.approx(expected["predicted"].to_list())
    remote = skerry.ServedModel.at(http.origin, "m", key=http.key)
    for source in file, NEW_DATA, NEW_DATA.to_pandas():
        assert_frame_equal(remote.predict(source), expected)


@pytest.mark.parametrize("task", ["forecast", "regress"])
def test_prediction_reads_long_format_and_another_date_order(runs, task, tmp_path):
    """The variable column can be identified only from its values."""
    wide = NEW_DATA[:48].drop("sky", "feel").with_columns(vane=90.0)
    text = wide.with_columns(pl.col("time").dt.to_string("%m/%d/%Y %H:%M"), sky=pl.lit("grey"))
    long = text.unpivot(index=["time", "sky"], variable_name="what", value_name="value")
    long.write_csv(tmp_path / "data.csv")
    write_predictions(
        runs / task, tmp_path / "data.csv", out=tmp_path / "out.parquet", date_order="mdy"
    )
    expected = Predictor.load(runs / task).predict(wide.with_columns(sky=pl.lit("grey")))
    assert pl.read_parquet(tmp_path / "out.parquet")["predicted"].equals(expected["predicted"])


def test_an_owner_gets_its_personal_model_and_others_the_shared_model(runs, tmp_path):
    shared = Predictor.load(runs / "regress")
    model = shared.pipeline.model
    personal = PersonalModel(model=replace(model, weights=2 * model.weights))
    (predictor := Predictor(shared.job, shared.pipeline, {"north": personal})).save(tmp_path)
    with start_model_server(tmp_path) as http:
        remote = skerry.ServedModel.at(http.origin, "m", key=http.key)
        actual = remote.predict({"north": NEW_DATA, "south": NEW_DATA})
    assert_frame_equal(actual, predictor.predict({"north": NEW_DATA, "south": NEW_DATA}))
    assert actual["model"].unique(maintain_order=True).to_list() == ["personal", "shared"]


def test_a_single_row_is_parsed_the_same_as_in_a_batch(runs):
    """For dust, 999 is valid and -999 and 9999 are missing-value codes. Vane is a direction."""
    edge_cases = NEW_DATA[:6].with_columns(
        dust=pl.Series([999.0, -999, 9999, None, 99, 250]),
        vane=pl.Series(["SW", "calm", None, "north", "N", "E"]),
    )
    predictor = Predictor.load(runs / "regress")
    batched = predictor.predict(pl.concat([edge_cases, NEW_DATA]))["predicted"][:6]
    single = [predictor.predict(edge_cases[i])["predicted"][0] for i in range(6)]
    dust = [predictor.read_tables(edge_cases[i])["data"].frame["dust"][0] for i in range(6)]
    assert single == pytest.approx(batched.to_list(), abs=1e-5)
    assert dust == [999, None, None, None, 99, 250]


def _generate_variant(rng, task):
    time = pl.col("time")
    frame = NEW_DATA[: rng.choice([30, 120] if task == "forecast" else [1, 2, 30])]
    date_parts = {"Year": time.dt.year(), "month": time.dt.month(), "day": time.dt.day()}
    transforms = [
        lambda data: data.with_columns(
            station=pl.lit(rng.choice(["Oslo", "north", "Oslo ", "7.0", 7]))
        ),
        lambda data: data.with_columns(cage=pl.int_range(pl.len()) % 2),
        lambda data: data.with_columns(No=pl.int_range(pl.len()), remark=pl.lit("fine")),
        lambda data: data.with_columns(code=pl.lit(rng.choice([5, 20240105]))),
        lambda data: data.with_columns(sky=pl.lit(rng.choice(["Grey", " grey", "NA", None, 3]))),
        lambda data: data.with_columns(vane=pl.lit(rng.choice([None, "NA", "nw", 90, 990]))),
        lambda data: data.with_columns(
            dust=pl.lit(rng.choice([None, 7, -99, float("nan"), "1.5"]))
        ),
        lambda data: data.reverse(),
        lambda data: data.gather_every(2),
    ]
    time_formats = [
        lambda data: data,
        lambda data: data.with_columns(
            time.dt.replace_time_zone(rng.choice(["UTC", "Asia/Tokyo"]))
        ),
        lambda data: data.with_columns(
            time.dt.to_string("%FT%T" + rng.choice(["", "Z", "+02:00"]))
        ),
        lambda data: data.with_columns(time.dt.to_string("%d.%m.%Y %H:%M")),
        lambda data: data.with_columns(**date_parts, hour=time.dt.hour()).drop("time"),
    ]
    for transform in [*rng.sample(transforms, 2), rng.choice(time_formats)]:
        frame = transform(frame)
    return rng.choice([frame, {"south": frame}])


@pytest.mark.parametrize("task", ["forecast", "regress"])
def test_skipping_type_inference_does_not_change_predictions(runs, task):
    loaded, rng, cast_results = Predictor.load(runs / task), random.Random(0), []
    personal = PersonalModel(model=loaded.pipeline.model)
    predictor = Predictor(loaded.job, loaded.pipeline, {"north": personal})

    def predict_or_get_error(source, cast):
        with patch.object(raw_tables, "_cast_expected_columns", cast):
            try:
                return predictor.predict(source).rows()
            except SkerryError as error:
                return str(error)

    def cast_and_record(*args, cast=raw_tables._cast_expected_columns):
        cast_results.append(columns := cast(*args))
        return columns

    for _ in range(80):
        source = _generate_variant(rng, task)
        assert predict_or_get_error(source, cast_and_record) == predict_or_get_error(
            source, lambda *_: {}
        ), source
    assert sum(map(bool, cast_results)) > 10


@pytest.mark.parametrize("task", ["forecast", "regress"])
def test_a_body_of_csv_is_read_as_the_same_file_is(runs, servers, task, tmp_path):
    predictor, rng, file = Predictor.load(runs / task), random.Random(2), tmp_path / "data.csv"
    for _ in range(30):
        source = _generate_variant(rng, task)
        frame = source["south"] if isinstance(source, dict) else source
        file.write_text(frame.write_csv() + rng.choice(["", "", "\n", "Source: a test\n"]))
        response = post_body(servers[task], file.read_bytes(), "text/csv", ARROW_MEDIA_TYPE)
        try:
            expected = predictor.predict(file)
        except SkerryError:
            assert response.status_code == 422
        else:
            assert response.status_code == 200, response.text
            assert_frame_equal(pl.read_ipc_stream(response.content), expected)


def _build_json_with_columns(**columns):
    return NEW_DATA.with_columns(**columns).write_json()


_NESTED_ARROW_BODY = encode_arrow(pl.DataFrame({"dust": [[1.0]]}))
_DISTANT_ROWS = NEW_DATA[:2].with_columns(
    time=pl.col("time") + pl.Series([timedelta(0), timedelta(50_000)])
)


@pytest.mark.parametrize(
    ("task", "body", "media_type", "status", "message"),
    [
        ("regress", NEW_DATA.drop("dust").write_json(), "json", 422, "needs dust"),
        ("regress", NEW_DATA.drop("time").write_csv(), "csv", 422, "needs the time"),
        (
            "regress",
            _build_json_with_columns(dust=pl.lit("thick")),
            "json",
            422,
            "'dust' holds text such as 'thick'",
        ),
        (
            "regress",
            NEW_DATA.with_columns(dust=pl.col("sky")).write_csv(),
            "csv",
            422,
            "'dust' holds text",
        ),
        ("regress", _build_json_with_columns(dust=pl.lit([1])), "json", 422, "'dust' holds lists"),
        ("regress", '{"dust": [1], "sky": []}', "json", 422, "differ in length"),
        ("regress", '"/etc/hostname"', "json", 422, "list of rows"),
        ("regress", '{"north": "pyproject.toml"}', "json", 422, "needs cloud"),
        ("regress", "[" * 5000, "json", 422, "not valid JSON"),
        ("regress", json.dumps([{"dust": 1}] * 501), "json", 413, "over 500 rows"),
        ("regress", "dust\n" + "1\n" * 501, "csv", 413, "over 500 rows"),
        ("regress", " " * 200_001, "json", 413, "over 200,000 bytes"),
        ("regress", iter([b" " * 200_000, b" "]), "json", 413, "over 200,000 bytes"),
        ("regress", json.dumps([{str(i): 1} for i in range(400)]), "json", 413, "cells"),
        ("regress", "x", "image/png", 415, "Content-Type"),
        ("regress", encode_arrow(NEW_DATA)[:-200], ARROW_MEDIA_TYPE, 422, "Arrow"),
        ("regress", _NESTED_ARROW_BODY, ARROW_MEDIA_TYPE, 422, "'dust' is of type"),
        (
            "regress",
            encode_arrow(pl.DataFrame({"x": np.zeros(10**6)}), compression="zstd"),
            ARROW_MEDIA_TYPE,
            413,
            "unpacked",
        ),
        ("forecast", "", "json", 422, "empty"),
        ("forecast", "[]", "json", 422, "no rows"),
        ("forecast", NEW_DATA[:0].write_csv(), "csv", 422, "no rows"),
        ("forecast", NEW_DATA[:5].write_json(), "json", 422, "at least 24 steps of temp"),
        ("forecast", _build_json_with_columns(temp=None), "json", 422, "at least 24 steps of temp"),
        ("forecast", NEW_DATA.drop("time").write_json(), "json", 422, "No time"),
        ("forecast", NEW_DATA.drop("cloud").write_json(), "json", 422, "cloud"),
        ("forecast", NEW_DATA.write_json()[:-1] + ',{"dust":"high"}]', "json", 422, "'high'"),
        ("forecast", _DISTANT_ROWS.write_json(), "json", 413, "steps in its windows"),
    ],
    ids=range(27),
)
def test_an_invalid_request_is_rejected_with_its_cause(
    servers, task, body, media_type, status, message
):
    media_type = {"json": "application/json", "csv": "text/csv"}.get(media_type, media_type)
    response = post_body(servers[task], body, media_type)
    assert (response.status_code, message in response.json()["detail"]) == (status, True), (
        response.text
    )


@pytest.mark.parametrize("task", ["forecast", "regress"])
def test_a_corrupt_body_never_causes_a_server_error(servers, task):
    rng, rows, stream = random.Random(1), NEW_DATA[:26], io.BytesIO()
    with pa.ipc.new_stream(stream, rows.to_arrow().schema) as writer:
        writer.write(rows.to_arrow())
    parsed = rows.rename({"time": "__time__"}).with_columns(__site__=pl.lit("s"), __row__=1)
    valid_bodies = [
        (rows.write_csv().encode(), "text/csv"),
        (rows.write_json().encode(), "application/json"),
    ]
    for body, media_type in [
        *valid_bodies,
        (stream.getvalue(), ARROW_MEDIA_TYPE),
        (encode_arrow(parsed), ARROW_MEDIA_TYPE),
    ] * 25:
        body = bytearray(body)
        for _ in range(rng.choice([1, 3, 20])):
            body[rng.randrange(len(body))] = rng.choice(b'\0\xff\x7f9e-,"\n')
        assert post_body(servers[task], bytes(body), media_type).status_code in (200, 413, 422)


def test_requests_require_the_key_and_are_rate_limited(runs):
    with start_model_server(runs / "regress", max_calls=3) as http:
        for headers in {}, {"Authorization": "Bearer wrong"}:
            assert httpx.post(f"{http.base_url}predict", headers=headers).status_code == 401
        responses = [post_body(http, NEW_DATA[0].write_json()) for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert 1 <= int(responses[-1].headers["Retry-After"]) <= 60
    assert not (runs / "regress" / "serve.key").stat().st_mode & 0o077


def test_the_serve_command_returns_predictions(runs):
    command = [sys.executable, "-m", "skerry", "serve", runs / "classify", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            headers = {"Authorization": f"Bearer {(runs / 'classify' / 'serve.key').read_text()}"}
            row = {"temp": 20, "cloud": 0, "vane": "N", "sky": "clear", "dust": 300}
            response = httpx.post(url, json=row, headers=headers, timeout=60).json()
        finally:
            server.terminate()
    assert (response["model"], response["predictions"][0]["predicted"]) == ("feel-classify", "warm")


@pytest.mark.parametrize("task", JOBS)
def test_a_blend_uses_a_private_column_and_never_sends_it(servers, task):
    def make_private_frame(seed):
        frame = make_mixed_type_frame(seed)
        signal_by_task = {"forecast": pl.col("temp").shift(-2), "regress": pl.col("temp")}
        secret = signal_by_task.get(
            task, pl.col("feel").str.head(1).replace_strict({"c": 0, "m": 1, "w": 2})
        )
        return frame.with_columns(secret=secret + np.random.default_rng(seed).normal(0, 0.05, 400))

    private = skerry.run(
        {"own": make_private_frame(11)}, **JOBS[task] | {"model": "linear", "inputs": ["secret"]}
    )
    http, validation, request_bodies = servers[task], make_private_frame(12)[:60], []
    remote = skerry.ServedModel.at(http.origin, "m", key=http.key)
    if task == "forecast":
        with pytest.raises(skerry.SkerryError, match="learned from the validation data's dates"):
            skerry.blend(remote, private, validation)
        validation = validation.with_columns(pl.col("time").dt.offset_by("30d"))
    remote._connection._http.event_hooks["request"].append(
        lambda request: request_bodies.append(request.content)
    )
    with patch("skerry.pipeline.blending._MAX_WINDOW_COUNT", 4):
        blended = skerry.blend(remote, private, validation)
    (weight,), (errors,) = blended.weights.values(), blended.errors.values()
    assert 0.3 < weight <= 1
    assert errors["blend"] <= min(errors["private"], errors["shared"]) + 1e-9
    column = "probability warm" if task == "classify" else "predicted"
    mixed = blended.predict(validation)[column]
    private_predictions, shared_predictions = (
        model.predict({"own": validation})[column] for model in (private, remote)
    )
    assert mixed.to_list() == pytest.approx(
        (weight * private_predictions + (1 - weight) * shared_predictions).to_list()
    )
    assert request_bodies
    assert not any(b"secret" in body for body in request_bodies)
