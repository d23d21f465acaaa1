import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skerry.storage import spill
from skerry.storage.serialization import count_state_bytes, pack_state, unpack_state


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([3, 5000, 6000])), max_size=20))
def test_spilled_arrays_round_trip_while_others_are_allocated_and_freed(changes):
    spilled, expected = {}, {}
    for seed, (name, length) in enumerate(changes):
        expected[str(name)] = np.random.default_rng(seed).random((2, length), np.float32).T
        spilled[str(name)] = spill.spill_array(expected[str(name)])
    unpickled = pickle.loads(pickle.dumps(spilled))  # as Dask does
    for state in spilled, unpack_state(pack_state(spilled)), unpickled:
        assert count_state_bytes(state) == count_state_bytes(expected)
        assert all(np.array_equal(state[name], values) for name, values in expected.items())


def test_freed_disk_space_is_reused():
    spill.spill_array(np.zeros(7001))
    initial_size = spill._spill_file[0].seek(0, 2)
    for _ in range(5):
        spill.spill_array(np.ones(7001))
    assert spill._spill_file[0].seek(0, 2) == initial_size
