"""Fixed-point encoding in a ring of integers modulo 2**n, where uniform masks hide any value."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FixedPointRing:
    """Encodes values as an array of shape (word_count, value_count), lowest word first."""

    word_dtype: np.dtype
    word_count: int = 1
    fraction_bits: int = 0
    """Each owner's value has a rounding error of at most 2 ** -(fraction_bits + 1)."""

    @property
    def byte_width(self) -> int:
        return self.word_dtype.itemsize * self.word_count

    @property
    def is_narrow(self) -> bool:
        """Whether one owner may use the whole range, so that only the total can be checked."""
        return self.byte_width < 8

    def compute_max_magnitude(self, owner_count: int) -> int:
        """Return the largest magnitude for which a sum of `owner_count` values cannot overflow."""
        return (2 ** (8 * self.byte_width - 1 - self.fraction_bits) - 1) // owner_count

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        if self.fraction_bits:
            # Scaling by a power of two is exact, so float32 need not be widened first.
            values = np.multiply(
                values, 2.0**self.fraction_bits, dtype=np.result_type(values, "f4")
            )
            np.rint(values, out=values)
        if self.word_count == 1:
            return values.astype(self._signed_dtype).view(self.word_dtype)[None]
        remainder, words = np.abs(values), np.empty((self.word_count, len(values)), self.word_dtype)
        for i in reversed(range(self.word_count)):
            quotient = np.floor(remainder * 2.0 ** (-64 * i))
            words[i] = quotient
            remainder -= quotient * 2.0 ** (64 * i)
        return _negate_words(words, values < 0)

    def decode_words(self, words: np.ndarray) -> np.ndarray:
        high_word = words[-1].view(self._signed_dtype)
        if self.word_count == 1:
            return high_word * 2.0**-self.fraction_bits if self.fraction_bits else high_word
        rows = enumerate(_negate_words(words, high_word < 0))
        magnitude = sum(row * 2.0 ** (64 * i - self.fraction_bits) for i, row in rows)
        return np.where(high_word < 0, -magnitude, magnitude)

    def read_words(self, data: bytes | bytearray | memoryview) -> np.ndarray:
        return np.frombuffer(data, self.word_dtype).reshape(self.word_count, -1)

    @property
    def _signed_dtype(self) -> str:
        return f"<i{self.word_dtype.itemsize}"


_UINT64_DTYPE = np.dtype("<u8")
_INTEGER_DTYPE_NAMES = ("bool", "int8", "int64", "uint8", "uint16", "uint32", "uint64")

RINGS_BY_DTYPE = {
    **dict.fromkeys(_INTEGER_DTYPE_NAMES, FixedPointRing(_UINT64_DTYPE)),
    "int16": FixedPointRing(np.dtype("<u2")),
    "int32": FixedPointRing(np.dtype("<u4")),
    "float16": FixedPointRing(_UINT64_DTYPE, fraction_bits=36),
    "float32": FixedPointRing(_UINT64_DTYPE, fraction_bits=36),
    "float64": FixedPointRing(_UINT64_DTYPE, word_count=3, fraction_bits=96),
}
"""By reply dtype. A step that replies in int16 or int32 must ensure that the total fits."""


def round_to_fixed_point(values: np.ndarray) -> np.ndarray:
    """Round `values` in place as secure aggregation does, so all transports give the same total.

    Training can amplify a difference in the last bit to the third digit of a score.
    """
    scale = 2.0 ** RINGS_BY_DTYPE[values.dtype.name].fraction_bits
    values *= scale
    np.rint(values, out=values)
    values /= scale
    return values


def add_words(total: np.ndarray, addend: np.ndarray) -> None:
    """Add `addend` to `total` in place. Without carries, the words would leak more than the sum."""
    total += addend
    if len(total) > 1:
        carry = total[0] < addend[0]
        for row, addend_row in zip(total[1:], addend[1:], strict=True):
            overflowed = row < addend_row
            row += carry
            carry = overflowed | (carry & (row == 0))


def subtract_words(total: np.ndarray, subtrahend: np.ndarray) -> None:
    if len(total) == 1:
        total -= subtrahend
    else:
        add_words(total, _negate_words(subtrahend, np.ones(subtrahend.shape[1], bool)))


def _negate_words(words: np.ndarray, where: np.ndarray) -> np.ndarray:
    increment = np.zeros_like(words)
    increment[0] = where
    complement = words ^ -increment[0]
    add_words(complement, increment)
    return complement
