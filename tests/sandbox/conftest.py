import os
import shutil
import subprocess

import pytest
from sandbox.common import EXAMPLES_DIRECTORY


def require_programs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        assert not os.environ.get("SKERRY_NEEDS_SANDBOX"), missing
        pytest.skip(f"{', '.join(missing)} is not installed")


@pytest.fixture(autouse=True)
def runtime_cache(tmp_path, monkeypatch):
    require_programs("bwrap")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))
    return tmp_path / "data-home" / "skerry"


@pytest.fixture
def image(tmp_path):
    require_programs("gcc", "umoci")
    subprocess.run([EXAMPLES_DIRECTORY.parent / "image" / "build.sh"], cwd=tmp_path, check=True)
    return tmp_path / "linear.tar"
