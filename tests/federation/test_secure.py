from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import SkerryError
from skerry.federation import step
from skerry.federation.fixed_point import RINGS_BY_DTYPE, add_words, round_to_fixed_point
from skerry.federation.secure_aggregation import (
    MaskedAccumulator,
    PairwiseMasker,
    derive_public_key,
    generate_private_key,
    get_reply_layout,
    iter_reply_chunks,
    validate_reply_range,
)

KEYS = {name: generate_private_key() for name in "abc"}
MASKERS = {
    name: PairwiseMasker(
        name, KEYS[name], {peer: derive_public_key(key) for peer, key in KEYS.items()}
    )
    for name in KEYS
}
STEP = step(id="test_secure.values", discloses="test values")(dict)


def compute_secure_sum(values, digests=(b"q", b"q", b"q")):
    total = MaskedAccumulator(layout := get_reply_layout({"x": values[0]}))
    for name, array, digest in zip("abc", values, digests, strict=True):
        validate_reply_range(STEP, name, {"x": array}, 3)
        masked_chunks = MASKERS[name].mask_reply({"x": array}, tuple("abc"), digest)
        for chunk, data in zip(iter_reply_chunks(layout), masked_chunks, strict=True):
            total.add_chunk(chunk, data)
    return total.compute_total()["x"]


def create_triple_strategy(values):
    return st.lists(values, min_size=3, max_size=3)


@given(create_triple_strategy(st.integers(-(2**61), 2**61)))
def test_integers_are_exact(values):
    assert compute_secure_sum(np.array(values)) == sum(values)


@given(create_triple_strategy(st.floats(-1e28, 1e28)))
def test_float64_is_within_the_stated_error(values):
    exact = sum(map(Fraction, values))
    error = abs(Fraction(float(compute_secure_sum(np.array(values)))) - exact)
    assert error <= 3 * 2.0**-97 + abs(exact) * 2.0**-51


@given(create_triple_strategy(st.floats(-(2.0**25), 2.0**25, width=32)))
def test_float32_is_within_the_stated_error(values):
    exact = sum(map(Fraction, values))
    error = abs(Fraction(float(compute_secure_sum(np.array(values, np.float32)))) - exact)
    assert error <= 3 * 2.0**-37 + abs(exact) * 2.0**-23


@given(st.lists(st.sampled_from([0, 1, 2**63, 2**64 - 2, 2**64 - 1]), min_size=6, max_size=6))
def test_carries_pass_through_every_word(words):
    def decode_integer(column):
        return sum(int(word) << 64 * i for i, word in enumerate(column[:, 0]))

    a, b = np.array(words, np.uint64).reshape(2, 3, 1)
    expected = (decode_integer(a) + decode_integer(b)) % 2**192
    add_words(a, b)
    assert decode_integer(a) == expected


def test_rounded_values_give_the_same_bits_as_a_plain_sum():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(3, 5000)) * 10.0 ** rng.integers(-12, 2, 5000)).astype(np.float32)
    secure = compute_secure_sum(values)
    assert (secure != values.sum(0, dtype=float).astype(np.float32)).any()
    np.testing.assert_array_equal(
        secure, round_to_fixed_point(values).sum(0, dtype=float).astype(np.float32)
    )


def test_large_and_small_magnitudes_are_accurate_in_one_array():
    values = np.random.default_rng(0).uniform(1, 2, (3, 40_000, 2)) * [1e10 * 1e9, 1e-10]
    np.testing.assert_allclose(compute_secure_sum(values), values.sum(0), rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 5e7), ("float64", -2e28), ("int64", 2**62)]
)
def test_a_reply_that_could_overflow_names_its_owner(dtype, value):
    with pytest.raises(SkerryError, match="from b are too large"):
        compute_secure_sum(np.array([0, value, 0], dtype))


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_narrow_integers_use_their_whole_range_and_an_overflowed_total_is_an_error(dtype):
    max_value = np.iinfo(dtype).max
    assert RINGS_BY_DTYPE[dtype].byte_width == np.dtype(dtype).itemsize
    assert compute_secure_sum(
        np.array([[max_value, -max_value], [max_value, 0], [-max_value, -1]], dtype)
    ).tolist() == [
        max_value,
        -max_value - 1,
    ]
    with pytest.raises(SkerryError, match="overflowed"):
        compute_secure_sum(
            np.array([[max_value, -max_value], [max_value, -max_value], [0, 0]], dtype)
        )


def test_masks_of_different_request_digests_do_not_cancel():
    with pytest.raises(SkerryError, match="did not cancel"):
        compute_secure_sum(np.ones((3, 4)), [b"q", b"q", b"other"])
