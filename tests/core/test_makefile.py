"""The Makefile rebuilds .venv exactly when it is missing or belongs to another Python version."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

VERSION = "{}.{}".format(*sys.version_info)
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


@pytest.fixture
def clone(tmp_path):
    for name in "Makefile", "pyproject.toml", ".python-version":
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    return tmp_path


def create_venv(clone, package_version, interpreter):
    for name in "bin", f"lib/python{package_version}/site-packages/pip":
        (clone / ".venv" / name).mkdir(parents=True)
    (clone / ".venv/bin/python").symlink_to(interpreter)
    for name in "pyvenv.cfg", "plain":
        (clone / ".venv" / name).touch()


def run_make_dry(clone, python=sys.executable):
    command = ["make", "--dry-run", "demo", f"PYTHON={python}"]
    return subprocess.run(command, cwd=clone, capture_output=True, text=True)


def test_a_fresh_clone_creates_the_venv(clone):
    assert "-m venv" in run_make_dry(clone).stdout


@pytest.mark.parametrize("interpreter", [sys.executable, "removed-python"])
def test_a_venv_of_another_version_is_rebuilt(clone, interpreter):
    create_venv(clone, "3.14", interpreter)
    commands = run_make_dry(clone).stdout
    assert "-m venv --clear" in commands and "pip install" in commands


@pytest.mark.parametrize("python", [sys.executable, "false"])
def test_a_current_venv_is_kept(clone, python):
    create_venv(clone, VERSION, sys.executable)
    commands = run_make_dry(clone, python).stdout
    assert "skerry demo" in commands and "pip install" not in commands


def test_an_unsupported_interpreter_is_reported(clone):
    result = run_make_dry(clone, "false")
    assert result.returncode and "Skerry needs Python" in result.stderr
