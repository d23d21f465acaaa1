"""A command replaces only its own unmodified output, atomically."""

import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from deployment.rig import ThreadedDeployment
from stations import make_station, make_stations

import skerry
from skerry.cli import models, submit
from skerry.cli.aqi import add_aqi_columns
from skerry.cli.predict import write_predictions
from skerry.errors import SkerryError
from skerry.pipeline.csv_export import write_csv

STORED = Path(__file__).parent / "stored"
RUN, INPUT = STORED / "forecast-1/run", STORED / "forecast-1/new.csv"
USER_CONTENT = "time,temp\n2024-01-01,3.5\n"


def run_command(*args, **options):
    command = [sys.executable, "-m", "skerry", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def write_pollutants(path, day_count=3, first_day=1):
    days = range(first_day, first_day + day_count)
    path.write_text("date,PM2.5\n" + "".join(f"2024-01-{day:02},{day + 8}\n" for day in days))
    return path


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def predict_sample(name, out):
    write_predictions(STORED / name / "run", next((STORED / name).glob("new.*")), out=out)


def assert_refused(directory, message, function, *args, **options):
    before = read_tree(directory)
    with pytest.raises(SkerryError, match=message):
        function(*args, **options)
    assert read_tree(directory) == before


@pytest.mark.parametrize("command", ["predict", "aqi"])
def test_a_users_file_is_replaced_only_with_overwrite(command, tmp_path):
    out = tmp_path / "b.csv"
    out.write_text(USER_CONTENT)
    pollutants = write_pollutants(tmp_path / "a.csv")
    args = [command, *([RUN, INPUT] if command == "predict" else [pollutants, "--standard", "us"])]
    refused = run_command(*args, "--out", out)
    assert refused.returncode == 1
    (message,) = refused.stderr.splitlines()
    assert str(out) in message and "--overwrite" in message
    assert out.read_text() == USER_CONTENT

    assert run_command(*args, "--out", out, "--overwrite").returncode == 0
    assert run_command(*args, "--out", out).returncode == 0
    assert out.read_text() == run_command(*args, "--out", "/dev/stdout").stdout


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_daily_script_replaces_its_output_until_it_is_modified(name, tmp_path):
    out = tmp_path / name
    for day in (1, 11):
        add_aqi_columns(
            write_pollutants(tmp_path / f"{day}.csv", first_day=day), out=out, standard="us"
        )
    frame = pl.read_csv(out) if name == "out.csv" else pl.read_parquet(out)
    assert frame["PM2.5"].to_list() == [19, 20, 21]
    assert_refused(tmp_path, "written by skerry aqi", write_predictions, RUN, INPUT, out=out)

    edited = tmp_path / "edited"  # saved by a rename, as editors do
    (frame.head(2).write_csv if name == "out.csv" else frame.head(2).write_parquet)(edited)
    edited.replace(out)
    assert_refused(
        tmp_path, "modified", add_aqi_columns, tmp_path / "11.csv", out=out, standard="us"
    )


def test_a_forecast_does_not_replace_imputed_data(tmp_path):
    predict_sample("impute-1", out := tmp_path / "filled.csv")
    assert_refused(tmp_path, r"predict \(impute\)", write_predictions, RUN, INPUT, out=out)


def test_an_unreadable_record_protects_the_output(tmp_path):
    write_predictions(RUN, INPUT, out=(out := tmp_path / "f.csv"))
    (tmp_path / ".f.csv.skerry").write_text("")
    assert_refused(tmp_path, "unreadable provenance record", write_predictions, RUN, INPUT, out=out)


def test_overwrite_never_replaces_an_input_or_a_directory(tmp_path):
    path = write_pollutants(tmp_path / "a.csv")
    (tmp_path / "link.csv").symlink_to(path)
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    for name, message in {
        "a.csv": "part of the data",
        "link.csv": "part of the data",
        "directory.csv": "not a regular file",
        "loop.csv": "loop",
    }.items():
        options = {"out": tmp_path / name, "standard": "us", "overwrite": True}
        assert_refused(tmp_path, message, add_aqi_columns, path, **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [("b.csv", "--overwrite"), ("missing/f.csv", "does not exist"), ("b.csv/f.csv", "not a dir")],
)
def test_the_output_is_validated_before_the_input_is_read(name, message, tmp_path):
    (tmp_path / "b.csv").write_text(USER_CONTENT)
    assert_refused(
        tmp_path, message, write_predictions, RUN, tmp_path / "absent.csv", out=tmp_path / name
    )


@pytest.mark.parametrize("read_only_name", [".", "f.csv"])
def test_a_read_only_destination_is_refused(read_only_name, tmp_path):
    write_predictions(RUN, INPUT, out=(out := tmp_path / "f.csv"))
    # Mode bits do not restrict root, which runs these tests in containers.
    with patch("os.access", lambda path, _: path != (tmp_path / read_only_name).resolve()):
        assert_refused(
            tmp_path, "read-only", write_predictions, RUN, INPUT, out=out, overwrite=True
        )


def test_a_file_created_during_the_computation_is_kept(tmp_path):
    def create_and_write(frame, stream):
        (tmp_path / "f.csv").write_text(USER_CONTENT)
        write_csv(frame, stream)

    with patch("skerry.cli.output.write_csv", create_and_write), pytest.raises(SkerryError):
        write_predictions(RUN, INPUT, out=tmp_path / "f.csv")
    assert read_tree(tmp_path) == {tmp_path / "f.csv": USER_CONTENT.encode()}


def test_a_symbolic_link_and_the_mode_of_its_empty_target_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "latest.csv"
    target.touch(0o600)
    link.symlink_to(target)
    for _ in range(2):
        write_predictions(RUN, INPUT, out=link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert "predicted" in pl.read_csv(target).columns


def test_a_named_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    with ThreadPoolExecutor() as executor:
        content = executor.submit(pipe.read_text)
        write_predictions(RUN, INPUT, out=pipe)
    assert content.result().startswith("owner,site,origin")
    assert list(tmp_path.iterdir()) == [pipe] and pipe.is_fifo()


@pytest.mark.parametrize(
    ("sample", "name"),
    [("impute-1", "f.csv"), ("impute-1", "f.parquet"), ("pangu-1", "f.nc"), ("pangu-1", "f.zarr")],
)
def test_a_write_that_fails_half_way_keeps_the_previous_output(sample, name, tmp_path):
    predict_sample(sample, out := tmp_path / name)
    before = read_tree(tmp_path)
    failed = run_command(
        *["predict", STORED / sample / "run", next((STORED / sample).glob("new.*")), "--out", out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert f"Error: Cannot write {out}" in failed.stderr and "Traceback" not in failed.stderr
    assert read_tree(tmp_path) == before


def test_a_failure_between_the_record_and_the_rename_does_not_block_the_next_call(tmp_path):
    out, replace = tmp_path / "out.csv", Path.replace

    def fail_on_output(source, target):
        if target == out:
            raise KeyboardInterrupt
        return replace(source, target)

    add_aqi_columns(write_pollutants(tmp_path / "a.csv"), out=out, standard="us")
    with patch.object(Path, "replace", fail_on_output), pytest.raises(KeyboardInterrupt):
        add_aqi_columns(write_pollutants(tmp_path / "a.csv", 4), out=out, standard="us")
    add_aqi_columns(write_pollutants(tmp_path / "a.csv", 5), out=out, standard="us")
    assert len(pl.read_csv(out)) == 5


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("forecast-1", "f.csv"),
        ("forecast-1", "f.parquet"),
        ("classify-1", "f.csv"),
        ("impute-1", "f.csv"),
        ("impute-1", "f.parquet"),
        ("pangu-1", "f.nc"),
        ("pangu-1", "f.zarr"),
    ],
)
def test_a_prediction_without_a_record_is_recognised(sample, name, tmp_path):
    predict_sample(sample, tmp_path / name)
    (record := tmp_path / f".{name}.skerry").unlink()
    predict_sample(sample, tmp_path / name)
    assert record.exists()


@pytest.mark.parametrize("sample", ["forecast-1", "classify-1", "impute-1"])
def test_an_extended_prediction_without_a_record_is_kept(sample, tmp_path):
    predict_sample(sample, out := tmp_path / "f.csv")
    (tmp_path / ".f.csv.skerry").unlink()
    frame = pl.read_csv(out, infer_schema=False)
    earlier = frame.with_columns(pl.col("^(origin|time)$").str.replace("2024", "2023"))
    annotated = frame.select(pl.exclude("model"), pl.lit("checked").alias("note"), "model")
    for extended in (pl.concat([earlier, frame]), annotated):
        extended.write_csv(out)
        assert_refused(tmp_path, "--overwrite", predict_sample, sample, out)


def test_an_aqi_file_without_a_record_is_replaced_only_if_no_measurement_is_lost(tmp_path):
    path, out = write_pollutants(tmp_path / "a.csv", 5), tmp_path / "out.csv"
    add_aqi_columns(path, out=out, standard="us")
    (tmp_path / ".out.csv.skerry").unlink()
    assert_refused(
        tmp_path, "lacks", add_aqi_columns, write_pollutants(path, 2), out=out, standard="us"
    )
    path.write_text(write_pollutants(path, 5).read_text() + "2024-01-06,7.5\n")
    add_aqi_columns(path, out=out, standard="us")
    assert pl.read_csv(out)["PM2.5"].to_list() == [9, 10, 11, 12, 13, 7.5]


@pytest.mark.parametrize("name", ["data.nc", "data.zarr"])
def test_a_users_grid_is_replaced_only_with_overwrite(name, tmp_path):
    import xarray

    sample, out = STORED / "pangu-1", tmp_path / name
    fields = xarray.load_dataset(sample / "new.nc").drop_encoding()
    fields.to_netcdf(out) if name == "data.nc" else fields.to_zarr(out, zarr_format=2)
    assert_refused(tmp_path, "--overwrite", predict_sample, "pangu-1", out)
    write_predictions(sample / "run", sample / "new.nc", out=out, overwrite=True)
    assert "lead" in xarray.load_dataset(out).coords


def test_a_zarr_store_with_an_added_file_is_kept(tmp_path):
    predict_sample("pangu-1", out := tmp_path / "f.zarr")
    (out / "notes.txt").write_text(USER_CONTENT)
    assert_refused(tmp_path, "modified", predict_sample, "pangu-1", out)
    (tmp_path / ".f.zarr.skerry").unlink()
    assert_refused(tmp_path, "lacks", predict_sample, "pangu-1", out)


def test_a_usage_statement_is_replaced_with_or_without_a_record(tmp_path):
    out, record = tmp_path / "usage.csv", tmp_path / ".usage.csv.skerry"
    with ThreadedDeployment(tmp_path, owners=""):
        for _ in range(2):
            models.export_usage(hub=tmp_path / "hub", out=out)
        record.unlink()
        models.export_usage(hub=tmp_path / "hub", out=out)
    assert record.exists() and "calls" in pl.read_csv(out).columns


def test_hub_commands_validate_the_output_before_connecting(tmp_path):
    (out := tmp_path / "scores.csv").write_text(USER_CONTENT)
    assert_refused(tmp_path, "--overwrite", models.export_usage, hub=tmp_path / "hub", out=out)
    assert_refused(
        tmp_path, "--overwrite", submit.watch_run, "id", hub=tmp_path / "hub", out=tmp_path
    )
    options = {"hub": tmp_path / "hub", "out": out / "run"}
    assert_refused(tmp_path, "not a directory", submit.watch_run, "id", **options)


@pytest.mark.parametrize("result_type", ["run", "comparison"])
@pytest.mark.parametrize("failing_name", ["job.toml", "report.html"])
def test_a_failed_save_restores_the_previous_directory(result_type, failing_name, tmp_path):
    if result_type == "run":
        result = skerry.load(RUN)
    else:
        job = {"target": "temp", "horizon": "2h", "model": "linear", "baselines": False}
        result = skerry.compare(make_stations(hours=400), vary={"lookback": ["1d", "2d"]}, **job)
    for path in result.save(tmp_path).glob("*.*"):
        path.write_text("previous")
    failures = [OSError(28, "No space left on device")]

    def fail_once(source, target):
        if Path(target) == tmp_path / failing_name and failures:
            raise failures.pop()
        shutil.move(source, target)

    with patch.object(Path, "rename", fail_once), patch.object(Path, "replace", fail_once):
        assert_refused(tmp_path, "No space", result.save, tmp_path, overwrite=True)


def test_a_run_never_replaces_its_own_input(tmp_path):
    make_station(0, hours=400).write_parquet(path := tmp_path / "predictions.parquet")
    content = path.read_bytes()
    job = {"target": "temp", "horizon": "2h", "lookback": "1d", "model": "linear"}
    with pytest.raises(SkerryError, match="part of the data"):
        skerry.run(path, out=tmp_path, overwrite=True, **job)
    assert path.read_bytes() == content
