"""Temporary paths are removed after a crash, and never while their writer is alive."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import skerry
from skerry.storage.serialization import write_file_atomically
from skerry.storage.state_directory import lock_state_directory

RUN = Path(__file__).parent / "stored/forecast-1/run"
WRITER_PREFIX = """
import os, sys, skerry
from pathlib import Path
from skerry.cli.predict import write_predictions
from skerry.storage.serialization import write_file_atomically
run, directory = map(Path, sys.argv[1:])
def block_writer(*_):
    print("blocked", flush=True)
    sys.stdin.read()
"""
WRITERS = {
    "file": "os.fsync = block_writer; write_file_atomically(directory / 'request.json', b'{}')",
    "run": "os.fsync = block_writer; skerry.load(run).save(directory)",
    "output": (
        "os.fsync = block_writer; "
        "write_predictions(run, run.parent / 'new.csv', out=directory / 'f.csv')"
    ),
}


@contextmanager
def start_blocked_writer(code, directory):
    """Yield while a process is in the middle of a write, then kill it."""
    command = [sys.executable, "-c", WRITER_PREFIX + code, RUN, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"blocked\n"
            yield
        finally:
            process.kill()


def list_partials(directory):
    return sorted(directory.rglob("*.partial"))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_start_removes_only_the_paths_of_dead_writers(writer, tmp_path):
    (directory := tmp_path / "runs/1").mkdir(parents=True)
    with start_blocked_writer(WRITERS[writer], directory):
        partials = list_partials(tmp_path)
        with lock_state_directory(tmp_path):
            assert list_partials(tmp_path) == partials != []
    with lock_state_directory(tmp_path):
        assert list_partials(tmp_path) == []


def test_a_save_killed_between_renames_can_be_repeated(tmp_path):
    code = """
rename = Path.rename
Path.rename = lambda a, b: block_writer() if b == directory / "scores.csv" else rename(a, b)
skerry.load(run).save(directory)
"""
    with start_blocked_writer(code, tmp_path):
        assert (tmp_path / "model").exists() and not (tmp_path / "summary.json").exists()
    original = skerry.load(RUN)
    assert skerry.load(original.save(tmp_path)).scores.equals(original.scores)
    assert list_partials(tmp_path) == []


def test_leftovers_of_the_first_release_are_removed_and_other_files_are_kept(tmp_path):
    (tmp_path / "runs/1/.partial/model").mkdir(parents=True)
    (tmp_path / ".ca.key.0123abcd.partial").touch()
    unrelated_paths = [tmp_path / ".download.partial", tmp_path / "data.csv.partial"]
    for path in unrelated_paths:
        path.touch()
    with lock_state_directory(tmp_path):
        assert list_partials(tmp_path) == unrelated_paths


def test_saving_a_run_keeps_another_tools_partial_directory(tmp_path):
    (tmp_path / ".partial").mkdir()
    (path := tmp_path / ".partial/download.nc").write_text("content")
    skerry.load(RUN).save(tmp_path)
    assert path.read_text() == "content"


def test_without_flock_only_old_paths_are_removed(tmp_path):
    old, recent = tmp_path / ".a.00000000.partial", tmp_path / ".b.00000000.partial"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    with patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        write_file_atomically(tmp_path / "file", b"content")
    assert sorted(tmp_path.iterdir()) == [recent, tmp_path / "file"]
