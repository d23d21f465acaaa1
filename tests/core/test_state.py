import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from skerry.storage.serialization import pack_state, unpack_state, write_file_atomically

DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "u4", "?"])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)).map(np.transpose)
)
TREES = st.recursive(LEAVES, lambda t: st.lists(t, max_size=3) | st.dictionaries(st.text(), t))


def get_structure(value):
    if isinstance(value, dict):
        return {key: get_structure(item) for key, item in value.items()}
    if isinstance(value, list):
        return [get_structure(item) for item in value]
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else type(value)


@given(st.dictionaries(st.text(), TREES, max_size=4))
def test_state_round_trips_through_packing(state):
    restored = unpack_state(pack_state(state))
    np.testing.assert_equal(restored, state)
    assert get_structure(restored) == get_structure(state)


@given(st.data())
def test_truncated_bytes_are_rejected(data):
    packed = pack_state({"a": np.arange(5), "b": [1, "x"]})
    with pytest.raises(ValueError, match="not Skerry's format"):
        unpack_state(packed[: data.draw(st.integers(0, len(packed) - 1))])


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_file_atomically(tmp_path / "f", b"old")
    with pytest.raises(TypeError):
        write_file_atomically(tmp_path / "f", "not bytes")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_packing_keeps_no_reference_to_the_arrays():
    gc.disable()
    try:
        reference = weakref.ref(values := np.ones(9))
        pack_state({"deep": [{"values": values}]})
        del values
        assert reference() is None
    finally:
        gc.enable()


def test_concurrent_writes_to_one_file_are_atomic(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        list(
            executor.map(
                lambda n: write_file_atomically(tmp_path / "f", bytes([n]) * 999), range(60)
            )
        )
    assert [len(set(path.read_bytes())) for path in tmp_path.iterdir()] == [1]
