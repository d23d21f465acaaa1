"""Corruption of anything stored is reported, and never changes a result."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from stations import make_station, make_stations

import skerry
from skerry.errors import SkerryError
from skerry.federation import CheckpointStore
from skerry.storage import serialization

STORED = Path(__file__).parent / "stored"
JOB = {"target": "temp", "horizon": "2h", "lookback": "1d", "model": "linear"}


def zero_bytes(path, count=4096):
    content = bytearray(path.read_bytes())
    start = (len(content) - count) // 2
    content[start : start + count] = bytes(count)
    path.write_bytes(content)


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def assert_damage_reported(run_directory, path):
    with pytest.raises(SkerryError, match=f"{re.escape(str(path))} is damaged"):
        skerry.load(run_directory)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run with a personal model and an export."""
    return skerry.load(STORED / "classify-1/run").save(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def run_directory(saved_run, tmp_path):
    return Path(shutil.copytree(saved_run, tmp_path / "run"))


def test_predict_refuses_a_model_with_a_zeroed_block(tmp_path):
    skerry.load(STORED / "patchtst-1/run").save(tmp_path)
    zero_bytes(path := tmp_path / "model/shared/model.safetensors")
    command = [sys.executable, "-m", "skerry", "predict", tmp_path, STORED / "patchtst-1/new.csv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    assert f"{path} is damaged" in message


def test_no_bit_flip_changes_stored_state(tmp_path):
    original = {"weights": np.arange(3, dtype=">f4"), "mask": np.array(True), "rate": 0.25}
    serialization.write_state(path := tmp_path / "state", original | {"empty": np.ones((2, 0))})
    assert len(safetensors.numpy.load_file(path)) == 4
    assert serialization.read_state(path)["weights"].tolist() == [0, 1, 2]
    content = path.read_bytes()
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError):
            serialization.unpack_state(bytes(damaged))


@pytest.mark.parametrize(
    "name",
    [
        "findings.safetensors",
        "model/shared/model.safetensors",
        "model/owners/owner-1/model.safetensors",
        "model/shared/xgboost.json",
    ],
)
def test_a_damaged_file_is_named(run_directory, name):
    flip_last_bit(run_directory / name)
    assert_damage_reported(run_directory, run_directory / name)


@pytest.mark.parametrize("name", ["summary.json", "model/model.json"])
def test_json_files_may_be_reformatted_but_not_changed(run_directory, name):
    path = run_directory / name
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert skerry.load(run_directory).job.seed == 0
    path.write_text(path.read_text().replace('"seed": 0', '"seed": 1'))
    assert_damage_reported(run_directory, path)


@pytest.mark.parametrize("keys", [["checksum"], ["files"], ["checksum", "files"]])
def test_removing_checksums_from_the_manifest_does_not_disable_verification(run_directory, keys):
    manifest = json.loads((path := run_directory / "model/model.json").read_text())
    path.write_text(json.dumps({key: value for key, value in manifest.items() if key not in keys}))
    assert_damage_reported(run_directory, path)


def test_a_missing_personal_model_does_not_fall_back_to_the_shared_one(run_directory):
    shutil.rmtree(run_directory / "model/owners/owner-1")
    assert_damage_reported(run_directory, run_directory / "model/owners/owner-1/model.safetensors")


@pytest.mark.parametrize("name", ["shared/model.safetensors", "owners/owner-1/model.safetensors"])
def test_a_file_from_another_run_is_refused(run_directory, name):
    shutil.copy(STORED / "forecast-1/run/model" / name, run_directory / "model" / name)
    assert_damage_reported(run_directory, run_directory / "model" / name)


def test_an_export_may_be_moved_away(run_directory, saved_run):
    (run_directory / "model/shared/xgboost.json").unlink()
    rows = pl.read_csv(STORED / "classify-1/new.csv")
    assert skerry.load(run_directory).predict(rows).equals(skerry.load(saved_run).predict(rows))


def test_damaged_predictions_are_refused_and_may_be_deleted(tmp_path):
    skerry.run(make_stations(hours=400), predictions=True, out=tmp_path, **JOB)
    zero_bytes(path := tmp_path / "predictions.parquet", 8)
    assert_damage_reported(tmp_path, path)
    path.unlink()
    assert skerry.load(tmp_path).predictions is None


@pytest.fixture
def database(tmp_path):
    checkpoints = CheckpointStore(path := tmp_path / "checkpoints.db", durable=True)
    checkpoints.put({"large": np.ones(300_000), "row": np.ones(3000), "removed": 1})
    checkpoints.put({"removed": None, **{f"answer:{index}": index for index in range(50)}})
    assert len(CheckpointStore(path).get_by_prefix("")) == 52
    return path


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def get_side_file(path):
    return next(path.parent.glob("*-values/*"))


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
    "header only": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:8192]),
    "last page truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "zeroed": zero_bytes,
    "row lost": lambda path: execute_sql(path, "DELETE FROM checkpoints WHERE key = 'answer:7'"),
    "key changed": lambda path: execute_sql(path, "UPDATE checkpoints SET key = upper(key)"),
    "checksum lost": lambda path: execute_sql(path, "DROP TABLE checksum"),
    "side file zeroed": lambda path: zero_bytes(get_side_file(path)),
    "side file deleted": lambda path: get_side_file(path).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_checkpoints_are_refused_at_every_start(database, damage):
    DAMAGE[damage](database)
    for _ in range(2):
        with pytest.raises(SkerryError, match=r"checkpoints\.db is damaged.*Submit the job again"):
            CheckpointStore(database)


def test_checkpoints_that_must_exist_are_not_created(database):
    assert CheckpointStore(database, must_exist=True).get("answer:7") == 7
    CheckpointStore.delete_files(database)
    with pytest.raises(SkerryError, match="it is missing"):
        CheckpointStore(database, must_exist=True)


@pytest.mark.parametrize("damage", ["emptied", "deleted", "truncated"])
def test_checkpoints_damaged_while_in_use_are_not_recreated(database, damage):
    checkpoints = CheckpointStore(database, durable=True)
    DAMAGE[damage](database)
    with pytest.raises(SkerryError, match="is damaged"):
        checkpoints.put({"answer:50": 50})


@pytest.mark.parametrize("damage", ["emptied", "deleted", "truncated"])
def test_a_simulation_can_restart_after_damage_to_its_checkpoints(damage, tmp_path):
    data = {"a": make_station(0, hours=400), "b": make_station(1, hours=400)}
    interrupted = patch.object(skerry.Run, "save", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        skerry.run(data, out=tmp_path, **JOB)
    DAMAGE[damage](next(tmp_path.glob("progress-*.sqlite")))
    if damage != "deleted":
        with pytest.raises(SkerryError, match=r"sqlite is damaged.*--overwrite"):
            skerry.run(data, out=tmp_path, **JOB)
    result = skerry.run(data, out=tmp_path, overwrite=damage != "deleted", **JOB)
    assert result.scores.equals(skerry.run(data, **JOB).scores)
    assert not list(tmp_path.glob("progress-*"))


def test_checkpoints_of_an_obsolete_format_do_not_reserve_the_directory(tmp_path):
    execute_sql(tmp_path / "progress-0123456789abcdef.sqlite", "PRAGMA user_version = 1")
    skerry.run(make_stations(hours=400), out=tmp_path, **JOB)
    assert (tmp_path / "scores.csv").exists() and not list(tmp_path.glob("progress-*"))
