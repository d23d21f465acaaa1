"""Time predictions from a real hub, beside a bare FastAPI route and a local call.

    python benchmarks/serving.py [--calls 500]

Three nodes train the default model on synthetic hourly stations with twelve columns. One client
then sends requests sequentially. The hub has TLS, keys and limits; the bare route has none.
"""

import argparse
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from deployment.processes import SINGLE_THREAD_ENVIRONMENT, ProcessDeployment  # noqa: E402
from deployment.rig import wait_until  # noqa: E402
from stations import make_station  # noqa: E402

from skerry.client.profile import Profile  # noqa: E402
from skerry.config import Job  # noqa: E402
from skerry.inference.predictor import Predictor  # noqa: E402
from skerry.protocol.models import ARROW_MEDIA_TYPE  # noqa: E402

JOBS = {
    "window": Job.of(name="window", target="temp", horizon="24h", trees=50),
    "row": Job.of(name="row", target="temp", task="regress", trees=50),
}


def make_readings(seed, hours):
    frame, rng = make_station(seed, hours), np.random.default_rng(seed)
    compass_points = pl.Series(["N", "NE", "E", "SE", "S", "SW", "W", "NW", "N"])
    gas_columns = {f"gas{i}": (frame["cloud"] + rng.gamma(2, 5, hours)).round(1) for i in range(9)}
    vane = compass_points.gather((frame["wind_dir"] / 45).round().cast(int))
    return frame.with_columns(**gas_columns, wind_dir=vane, station=pl.lit(f"station {seed}"))


def run_bare_server(directory, port):
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app, models = FastAPI(), {name: Predictor.load(directory / name) for name in JOBS}

    @app.post("/v1/models/{name}/predict")
    async def predict(name: str, request: Request):
        predictions = models[name].predict(pl.DataFrame(await request.json()))
        return Response(predictions.write_json(), media_type="application/json")

    uvicorn.run(app, port=port, log_level="error")


def create_request_function(connection, token, name, body, media_type="application/json"):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": media_type, "Accept": media_type}

    def send_request():
        connection.request("POST", f"/v1/models/{name}/predict", body, headers)
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200, content

    return send_request


def time_call(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def time_interleaved(functions, count):
    """Return each function's latencies in ms. Calls are interleaved, so all see the same load."""
    times = np.array([[time_call(function) for function in functions] for _ in range(count + 3)])
    return 1000 * times[3:].T


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def run_benchmark(directory, call_count):
    for name in "abc":
        make_readings(ord(name), 2000).write_csv(directory / f"{name}.csv")
    with ProcessDeployment(directory) as deployment:
        deployment.add_nodes(
            {name: directory / f"{name}.csv" for name in "abc"}, "--accept", "builtin"
        )
        for name, job in JOBS.items():
            deployment.client.result(deployment.client.submit(job)).predictor.save(directory / name)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, __file__, "--bare", directory, str(port)]
        deployment.running["bare"] = subprocess.Popen(
            command, env=os.environ | SINGLE_THREAD_ENVIRONMENT
        )
        wait_until(lambda: is_listening(port), 120)

        profile = Profile.load(directory / "hub")
        hub = http.client.HTTPSConnection(
            "127.0.0.1", deployment.port, context=profile.create_tls_context()
        )
        single_requests = {}
        for name, rows in ("window", make_readings(9, 168)), ("row", make_readings(9, 1)):
            body = json.dumps(json.loads(rows.write_json())).encode()
            single_requests[name] = create_request_function(hub, profile.token, name, body)
            bare_request = create_request_function(
                http.client.HTTPConnection("127.0.0.1", port), "", name, body
            )
            csv_request = create_request_function(
                hub, profile.token, name, rows.write_csv().encode(), "text/csv"
            )
            hub_ms, bare_ms, csv_ms = time_interleaved(
                [single_requests[name], bare_request, csv_request], call_count
            )
            print(
                f"One {name}: median {np.median(hub_ms):.1f} ms (CSV {np.median(csv_ms):.1f}), "
                f"{1000 / hub_ms.mean():.0f} calls/s, {bare_ms.mean() / hub_ms.mean():.2f} "
                f"times the bare route's {1000 / bare_ms.mean():.0f}"
            )

        rows, predictor = make_readings(9, 10_000), Predictor.load(directory / "row")
        text_bodies = rows.write_csv().encode(), rows.write_json().encode()
        formats = {
            ARROW_MEDIA_TYPE: (rows.write_ipc_stream(None).getvalue(), pl.read_ipc_stream),
            "text/csv": (text_bodies[0], pl.read_csv),
            "application/json": (text_bodies[1], pl.read_json),
        }
        for media_type, (body, parse) in formats.items():
            hub_request = create_request_function(hub, profile.token, "row", body, media_type)
            functions = [
                hub_request,
                lambda: predictor.predict(rows),
                lambda: predictor.predict(parse(body)),  # noqa: B023
            ]
            hub_ms, frame_ms, parsed_ms = np.median(time_interleaved(functions, 15), 1)
            print(
                f"10,000 rows as {media_type}: {hub_ms:.0f} ms, {hub_ms / frame_ms:.2f} times a "
                f"local call on a frame, {hub_ms / parsed_ms:.2f} times one on the same bytes"
            )

        run, loaded_latencies = deployment.client.submit(JOBS["window"].replace(seed=1)), []
        wait_until(lambda: deployment.client.progress(run).status == "running", 120)
        while deployment.client.progress(run).status == "running":
            for _ in range(10):
                loaded_latencies.append(1000 * time_call(single_requests["window"]))
                time.sleep(0.02)
        print(
            f"One window while three nodes train on this machine: median "
            f"{statistics.median(loaded_latencies):.1f} ms, "
            f"99th percentile {np.percentile(loaded_latencies, 99):.0f} ms"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--bare", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        run_bare_server(Path(options.bare[0]), int(options.bare[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run_benchmark(Path(scratch), options.calls)
