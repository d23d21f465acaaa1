"""Zarr by URL, from a mock of an S3 bucket that cannot be listed."""

import re
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
from grid import fields
from servers import run_server, run_socks_proxy, set_proxy_variables

from skerry import SkerryError
from skerry.data import grids
from skerry.data.grids import files

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
WEATHER = fields.make_weather_dataset(("t2m",), steps=12, degrees=30).assign_coords(number=0)
WEATHER.t2m[:4] = np.nan  # Zarr writes no chunk for these steps.
EXPECTED = WEATHER.t2m.values[:, None, ::-1]
URL = "s3://bucket/weather.zarr"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    state = SimpleNamespace(forbidden="^$", code="AccessDenied", absent_status=403, failures=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert "Authorization" not in self.headers
            path = tmp_path / self.path.removeprefix("/bucket/")
            if state.failures:
                status, body = state.failures.pop(), b""
            elif re.search(state.forbidden, self.path):
                status, body = 403, f"<Error><Code>{state.code}</Code></Error>".encode()
            elif not path.is_file():
                status, body = state.absent_status, b"<Error><Code>AccessDenied</Code></Error>"
            elif span := re.fullmatch(r"bytes=(-?\d+)-?(\d*)", self.headers.get("Range", "")):
                stop = int(span[2]) + 1 if span[2] else None
                status, body = 206, path.read_bytes()[int(span[1]) : stop]
            else:
                status, body = 200, path.read_bytes()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def write_store(zarr_format=2, **encoding):
        encoding = {"t2m": {"chunks": (4, 7, 12), **encoding}}
        WEATHER.to_zarr(tmp_path / "weather.zarr", zarr_format=zarr_format, encoding=encoding)

    with run_server(Handler) as state.port:
        set_proxy_variables(monkeypatch)
        monkeypatch.setitem(
            files._BUCKET_URL_TEMPLATES, "s3", f"http://127.0.0.1:{state.port}/{{}}/{{}}"
        )
        state.write_store = write_store
        yield state


def read_frames(url=URL):
    return grids.read_grid(url).read_frames(slice(None))


@pytest.mark.parametrize(
    "layout",
    [{}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (4, 7, 12), "chunks": (2, 7, 6)}],
)
def test_absent_keys_that_answer_403_are_read_as_absent(bucket, layout):
    bucket.write_store(**layout)
    np.testing.assert_array_equal(read_frames(), EXPECTED)


@pytest.mark.parametrize(
    "policy",
    [
        {"forbidden": "."},
        {"forbidden": "t2m/"},
        {"forbidden": r"t2m/\d"},
        {"forbidden": "latitude/0"},
        {"forbidden": "t2m/1", "code": "InvalidObjectState"},
        {"forbidden": "t2m/1", "absent_status": 404},
    ],
)
def test_forbidden_keys_are_never_read_as_fill_values(bucket, policy):
    bucket.write_store()
    vars(bucket).update(policy)
    with pytest.raises(SkerryError, match=r"weather\.zarr: .*forbidden \(HTTP 403"):
        read_frames()


def test_access_revoked_after_opening_is_an_error(bucket):
    bucket.write_store()
    (opened,) = files.open_datasets(URL, None, [])
    np.testing.assert_array_equal(opened.dataset.t2m[:8], WEATHER.t2m[:8])
    bucket.forbidden = "."
    with pytest.raises(SkerryError, match="forbidden"):
        opened.dataset.t2m[8:].load()


def test_a_server_error_is_retried(bucket):
    bucket.write_store()
    bucket.failures = [503]
    np.testing.assert_array_equal(read_frames(), EXPECTED)


def test_a_store_is_read_through_socks(bucket, monkeypatch):
    bucket.write_store()
    with run_socks_proxy(bucket.port) as (proxy, hosts):
        set_proxy_variables(monkeypatch, ALL_PROXY=proxy)
        frames = read_frames(f"http://store.test:{bucket.port}/bucket/weather.zarr")
    np.testing.assert_array_equal(frames, EXPECTED)
    assert set(hosts) == {"store.test"}
