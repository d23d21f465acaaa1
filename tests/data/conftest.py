import pytest

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes under `tmp_path` and returns the path."""

    def write_content(content, name="station.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def read_table(write_file):
    """Return a function that reads text, bytes or a path into a single table and its notes."""

    def read_single_table(content, targets=(), timed=True, **settings):
        source = write_file(content) if isinstance(content, str | bytes) else content
        dataset = read_dataset(source, ReaderOptions.of(**settings), targets=targets, timed=timed)
        (table,) = dataset.tables.values()
        return table, " ".join(dataset.notes)

    return read_single_table
