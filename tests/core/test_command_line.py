"""The commands, as real processes."""

import json
import signal
import subprocess
import sys
import time

import polars as pl
import pytest
from stations import make_station, make_stations, write_csv_files

import skerry

CLI_COMMAND = [sys.executable, "-m", "skerry"]
JOB_FLAGS = ["--target", "temp", "--horizon", "6h", "--lookback", "2d", "--model", "linear"]


def run_command(*args, cwd):
    return subprocess.run([*CLI_COMMAND, *map(str, args)], cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Return a directory with `data` and the finished run `first`."""
    workspace = tmp_path_factory.mktemp("home")
    write_csv_files({**make_stations(), "=1+1": make_station(9)}, workspace / "data")
    process = run_command(
        "run", "data", *JOB_FLAGS, "--predictions", "--out", "first", cwd=workspace
    )
    assert process.returncode == 0, process.stderr
    assert "owner-1" in process.stdout
    assert "report.html" in process.stdout
    return workspace


def test_a_run_writes_its_files(workspace):
    scores = pl.read_csv(workspace / "first/scores.csv")
    assert scores.columns == ["owner", "setting", "target", "lead", "metric", "value"]
    assert set(scores["owner"]) == {"all", "'=1+1", *make_stations()}
    assert set(scores["setting"]) >= {"naive", "alone", "federated", "pooled"}
    assert set(scores["lead"]) == {None, *range(1, 7)}
    predictions = pl.read_parquet(workspace / "first/predictions.parquet")
    assert predictions.columns[:6] == ["owner", "site", "origin", "time", "target", "observed"]
    assert set(predictions.columns[6:]) == set(scores["setting"])
    summary = json.loads((workspace / "first/summary.json").read_text())
    counts = "seconds rounds bytes_up bytes_down trained_parameters shared_parameters"
    assert all(summary[name] > 0 for name in counts.split())
    assert not [path for path in (workspace / "first").iterdir() if "progress" in path.name]


def test_the_saved_job_file_reproduces_the_scores_in_a_new_directory(workspace, tmp_path):
    for name in ("data-temp", "data-temp-2"):
        assert run_command("run", workspace / "first/job.toml", cwd=tmp_path).returncode == 0
        scores_path = tmp_path / "runs" / name / "scores.csv"
        assert scores_path.read_bytes() == (workspace / "first/scores.csv").read_bytes()


def test_a_finished_run_is_replaced_only_with_overwrite(workspace, tmp_path):
    directory = skerry.load(workspace / "first").save(tmp_path / "run")
    refused = run_command("run", "data", *JOB_FLAGS, "--out", directory, cwd=workspace)
    assert "already holds a finished run" in refused.stderr
    assert (directory / "predictions.parquet").exists()
    assert (
        run_command(
            "run", "data", *JOB_FLAGS, "--out", directory, "--overwrite", cwd=workspace
        ).returncode
        == 0
    )
    assert not (directory / "predictions.parquet").exists()


def test_saving_never_replaces_a_users_own_files(workspace, tmp_path):
    finished = skerry.load(workspace / "first")
    (tmp_path / "job.toml").write_text("mine")
    with pytest.raises(skerry.SkerryError, match=r"already holds job\.toml"):
        finished.save(tmp_path)
    (tmp_path / "model").mkdir()
    with pytest.raises(skerry.SkerryError, match="not a run's model"):
        finished.save(tmp_path, overwrite=True)


def test_predict_command_matches_the_python_api(workspace, tmp_path):
    process = run_command(
        "predict", "first", "data/owner-0.csv", "--out", tmp_path / "f.csv", cwd=workspace
    )
    assert process.returncode == 0, process.stderr
    written = pl.read_csv(tmp_path / "f.csv", try_parse_dates=True)
    expected = skerry.load(workspace / "first").predict({"owner-0": make_station(0)})
    assert written["time"].to_list() == expected["time"].to_list()
    assert written["predicted"].to_list() == pytest.approx(expected["predicted"].to_list())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["data", *JOB_FLAGS[2:], "--target", "tmep"], "Did you mean 'temp'?"),
        (["empty.csv", *JOB_FLAGS], "empty.csv"),
        (["short.csv", *JOB_FLAGS], "history is too short"),
        (["nowhere", *JOB_FLAGS], "nowhere"),
        (["data", *JOB_FLAGS, "--stride", "-1"], "Bad stride"),
        (["data", *JOB_FLAGS[:2], "--horizon", "90min"], "not a whole number"),
        (["data", *JOB_FLAGS[:4], "--model", "liner"], "Did you mean 'linear'?"),
        (["data", *JOB_FLAGS, "--test-from", "2031-01-01"], "--test-from"),
        (["data", "--target", "temp"], "--horizon"),
        (["bad.toml", "data"], "Did you mean 'horizon'?"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_no_files(workspace, args, message):
    (workspace / "empty.csv").touch()
    (workspace / "bad.toml").write_text('target = "temp"\nhorizn = "6h"')
    make_station(0, hours=40).write_csv(workspace / "short.csv")
    process = run_command("run", *args, cwd=workspace)
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.strip().splitlines()) == 1
    assert not (workspace / "runs").exists()


def test_an_interrupted_run_resumes_to_the_same_model(workspace):
    job = [
        "run",
        "data",
        *JOB_FLAGS[:6],
        "--model",
        "trees",
        "--trees",
        "120",
        "--tree-patience",
        "0",
    ]
    assert run_command(*job, "--out", "complete", cwd=workspace).returncode == 0
    process = subprocess.Popen(
        [*CLI_COMMAND, *job, "--out", "interrupted"], cwd=workspace, stderr=subprocess.PIPE
    )
    while process.poll() is None and not list(workspace.glob("interrupted/progress-*")):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1].decode()
    assert process.returncode == 130
    assert "same command" in stderr
    assert "Traceback" not in stderr

    assert (
        "other settings"
        in run_command(*job, "--seed", "1", "--out", "interrupted", cwd=workspace).stderr
    )
    assert run_command(*job, "--out", "interrupted", cwd=workspace).returncode == 0
    for name in ("scores.csv", "model/shared/model.safetensors"):
        assert (workspace / "interrupted" / name).read_bytes() == (
            workspace / "complete" / name
        ).read_bytes()


def test_the_demo_needs_no_pytorch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from skerry.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "demo"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    scores = skerry.load(tmp_path / "runs/nyc-weather-temp").scores
    overall = scores.filter(pl.col("lead").is_null(), owner="all", metric="rmse")
    rmse = dict(overall.select("setting", "value").rows())
    assert rmse["federated"] < rmse["naive"]


def test_importing_the_cli_imports_no_large_library():
    code = "import sys, skerry.cli; print(*{'numpy', 'polars', 'pydantic'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_every_public_name_loads():
    assert all(getattr(skerry, name) for name in skerry.__all__)
