"""Commands whose stdout pipe is closed, as in `skerry runs | head`."""

import os
import subprocess

import pytest
from deployment.processes import CLI_COMMAND
from deployment.rig import DEFAULT_JOB, ThreadedDeployment


def run_into_closed_pipe(*arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as pipe:
        command = [*CLI_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    return result.returncode, result.stderr


def test_a_list_from_the_hub_ends_quietly(tmp_path):
    with ThreadedDeployment(tmp_path, owners="ab") as rig:
        rig.client.submit(DEFAULT_JOB)
        assert run_into_closed_pipe("runs", "--hub", tmp_path / "hub") == (141, "")


@pytest.mark.parametrize("command", [["inspect"], ["aqi", "--standard", "us"]])
def test_rich_and_polars_output_ends_quietly(command, tmp_path):
    rows = "".join(f"2024-01-{day:02},{day}\n" for day in range(1, 29))
    (tmp_path / "a.csv").write_text(f"date,PM2.5\n{rows}")
    status, stderr = run_into_closed_pipe(*command, tmp_path / "a.csv")
    assert status == 141 and "pipe" not in stderr.lower()


def test_an_error_is_still_reported(tmp_path):
    status, stderr = run_into_closed_pipe("runs", "--hub", tmp_path)
    assert status == 1 and stderr.startswith("Error: Cannot read a profile")
