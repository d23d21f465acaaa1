import json
import subprocess
import sys

import polars as pl

HOURLY_CSV = "Title\n\ndate;hour;PM2.5;note\n" + "".join(
    f"{day}.01.2024;{hour};{value};=1+1\n"
    for day, value in ((20, "35,9"), (21, "9,0"))
    for hour in range(1, 25)
)


def run_cli(*arguments):
    command = [sys.executable, "-c", "from skerry.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_inspect_shows_what_was_read_and_assumed(write_file):
    path = write_file(HOURLY_CSV)
    summary = json.loads(run_cli("inspect", path, "--json").stdout)
    assert [summary[key] for key in ("rows", "start", "end", "owners")] == [
        48,
        "2024-01-20T01:00:00",
        "2024-01-22T00:00:00",
        ["station"],
    ]
    assert (
        summary["columns"]["PM2.5"]["count"],
        round(summary["columns"]["PM2.5"]["mean"], 6),
    ) == (
        48,
        22.45,
    )
    assumed = summary["files"][0]["assumed"]
    assert {
        "separator": ";",
        "header": "3",
        "decimal": "comma",
        "stamps": "end",
    }.items() <= assumed.items()

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in assumed.items()]
    assert json.loads(run_cli("inspect", path, "--json", *flags).stdout) == summary


def test_inspect_replaces_terminal_control_characters(write_file):
    stdout = run_cli(
        "inspect", write_file("date,[bold]x\x1b[31m,y,z\n2024-01-20,1,2,3\n"), "--ignore", "y,z"
    ).stdout
    assert "[bold]x?[31m" in stdout
    assert "\ny " not in stdout


def test_invalid_flag_prints_one_error(write_file):
    result = run_cli("inspect", write_file(HOURLY_CSV), "--every", "often")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Bad every 'often': write a whole number")


def test_aqi_adds_columns_and_keeps_the_rows(write_file, tmp_path):
    path, output_path = write_file(HOURLY_CSV), tmp_path / "out.csv"
    assert run_cli("aqi", path, "--standard", "us", "--out", output_path).returncode == 0
    frame = pl.read_csv(output_path)
    assert frame["AQI"].to_list() == [102] * 24 + [50] * 24
    assert frame.row(-1) == ("21.01.2024", 24, 9.0, "'=1+1", 50, "Good", "PM2.5")
    assert "part of the data" in run_cli("aqi", path, "--standard", "us", "--out", path).stderr
    assert path.read_text() == HOURLY_CSV
