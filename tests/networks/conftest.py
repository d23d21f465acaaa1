import pytest

pytest.importorskip("torch")


@pytest.fixture
def stacked(monkeypatch):
    """The number of lanes in each tape that was replayed for training."""
    from skerry.training.traced.trace_cache import TraceCache

    lanes, taped = set(), TraceCache.get_tape

    def record_batch_width(self, *args):
        tape = taped(self, *args)
        lanes.update([tape.stack.lanes] if tape else [])
        return tape

    monkeypatch.setattr(TraceCache, "get_tape", record_batch_width)
    return lanes


@pytest.fixture
def plain_path(monkeypatch):
    """Call it, and every later fit takes the plain path."""
    from skerry.training.traced.trace_cache import TraceCache

    return lambda: monkeypatch.setattr(TraceCache, "get_tape", lambda *_: None)
