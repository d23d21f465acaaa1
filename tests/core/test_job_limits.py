"""Oversized settings are rejected at every entry point, with a short message."""

import itertools
import json
from functools import reduce

import polars as pl
import pytest
from deployment.processes import run_cli
from deployment.rig import ThreadedDeployment

from skerry import SkerryError, data
from skerry.client.connection import HubConnection, RequestRejectedError
from skerry.client.profile import Profile
from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data import names

DOCUMENTS = {
    "arrays": ("ignore = " + "[" * 5000 + "]" * 5000, "nested over 16"),
    "tables": ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "nested over 16"),
    "dotted key": ("a." * 5000 + "a = 1", "nested over 16"),
    "header": ("[" + "'a' . " * 900 + "a]", "nested over 16"),
    "names": (f"ignore = {list(map(str, range(200_000)))}", "ignore: it has over 100,000 items"),
    "values": ("ignore = [" + "1," * 600_000 + "]", "over 500,000 values"),
    "size": ("#" * (2**24 + 1), "larger than 16 MiB"),
    "integer": ("header = 0x" + "f" * 9000, "over 100 digits"),
    "text": (f"sheet = '{'a' * 5000}'", "over 4,096 characters"),
    "long key": ("a" * 100_000 + " = 1", "There is no setting"),
    "long key twice": (f"[{'a' * 100_000}]\n" * 2, "Cannot declare"),
    "many keys": ("".join(f"k{i} = 1\n" for i in range(5000)), "More settings are bad"),
    "parameter name": ("cls = 1", "no setting 'cls'"),
    "open string": ('a = "' + '\\"' * 100_000, "Unterminated string"),
}


def make_nested_list(depth):
    return reduce(lambda inner, _: [inner], range(depth), "a")


@pytest.mark.parametrize("case", DOCUMENTS)
@pytest.mark.parametrize("file_name", ["job.toml", "skerry.toml"])
def test_an_oversized_file_is_refused_by_name(case, file_name, tmp_path):
    text, expected = DOCUMENTS[case]
    (tmp_path / file_name).write_text(text)
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    with pytest.raises(SkerryError, match=f"{file_name}.*{expected}") as caught:
        if file_name == "job.toml":
            Job.read(tmp_path / file_name)
        else:
            data.read_dataset(tmp_path / "a.csv", ReaderOptions(), timed=False)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "value",
    [make_nested_list(5000), ["a"] * 100_001, "a," * 100_001, "a" * 4097],
    ids=["depth", "items", "commas", "length"],
)
def test_every_setting_is_limited_in_python(value):
    for name in Job.model_fields:
        with pytest.raises(SkerryError, match=f"Bad {name}") as caught:
            Job.of(**{name: value})
        assert len(str(caught.value)) < 500


def test_unbounded_values_are_rejected():
    cycle = []
    cycle.append(cycle)
    for value in cycle, itertools.repeat("a", 200_000), range(10**12):
        with pytest.raises(SkerryError, match="Bad ignore"):
            Job.of(ignore=value)
    assert Job.of(ignore=iter("ab")).ignore == ("a", "b")


def test_size_limits_apply_to_flags():
    result = run_cli("run", "a.csv", "--time", "a," * 5000, check=False)
    assert result.stderr == "Error: Bad time: it has over 100 items. List fewer.\n"


def test_the_hub_refuses_an_oversized_job(tmp_path):
    with ThreadedDeployment(tmp_path, owners="") as deployment:
        connection = HubConnection(Profile.load(tmp_path / "hub"))
        for value in json.dumps(["a"] * 150_000), *("[" * n + "]" * n for n in (200, 200_000)):
            body = f'{{"job": {{"target": "y", "ignore": {value}}}}}'
            headers = {"Content-Type": "application/json"}
            with pytest.raises(
                RequestRejectedError, match=r"Bad ignore: it .* over|parsing the body"
            ):
                connection.send_request("PUT", f"/runs/{'0' * 12}", content=body, headers=headers)
        assert deployment.client.runs() == []


def test_a_large_job_round_trips_through_toml(tmp_path):
    columns = [f'Reflectance [band {index}] (W/m², "raw") #{index}' for index in range(5000)]
    code = {"m.py": "x = '''" + "[{." * 20_000 + "'''\n"}
    job = Job.of(inputs=columns, ignore=",".join(columns), code=code, where="id=" + "1," * 5000)
    (tmp_path / "job.toml").write_text(job.to_toml(), encoding="utf-8")
    assert Job.read(tmp_path / "job.toml").model_dump() == job.model_dump()


def test_name_matching_is_linear_in_names_and_columns(monkeypatch):
    def count_calls(size):
        calls, normalize_name = [], names.normalize_name
        columns = [f"band {index}" for index in range(size)]
        options = ReaderOptions.of(
            ignore=[f"other{index}" for index in range(size)],
            rename={f"BAND {index}": f"b{index}" for index in range(size)},
            file_units={f"B{index}": "K" for index in range(size)},
            units={f"B{index}": "degC" for index in range(size)},
        )
        with monkeypatch.context() as patch:
            patch.setattr(
                names, "normalize_name", lambda name: calls.append(name) or normalize_name(name)
            )
            data.read_dataset(
                pl.DataFrame({name: [280.5, 290] for name in columns}), options, timed=False
            )
        return len(calls)

    assert count_calls(40) < 2.2 * count_calls(20)
