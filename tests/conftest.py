import os
from pathlib import Path

import pytest
from hypothesis import settings

# Imported lazily inside a `ThreadedDeployment`, it would keep the patched `run_experiment`.
import skerry.pipeline.simulation  # noqa: F401

settings.register_profile("skerry", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("skerry")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        abort_test = pytest.fail if os.environ.get("SKERRY_NEEDS_DATA") else pytest.skip
        abort_test("the real data sets are not in ../shared/data")
    return directory
