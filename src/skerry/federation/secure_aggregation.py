"""Secure aggregation: each pair of owners shares a mask, which one adds and the other subtracts.

A reply is streamed in chunks, so that a node never holds all of its fixed-point encoding.
"""

from collections.abc import Iterator, Mapping
from hashlib import shake_128
from math import prod
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from skerry.errors import SkerryError
from skerry.federation.aggregation import get_sum_dtype
from skerry.federation.fixed_point import RINGS_BY_DTYPE, FixedPointRing, add_words, subtract_words
from skerry.federation.steps import Step
from skerry.storage.serialization import Arrays

ReplyLayout = dict[str, tuple[str, tuple[int, ...]]]
"""Each array's dtype name and shape."""

_MAX_CHUNK_LENGTH = 2**15  # values, so that a chunk fits in the CPU cache
_CHECKSUM_COEFFICIENTS = np.frombuffer(shake_128(b"skerry").digest(8 * _MAX_CHUNK_LENGTH), "<i8")


class ReplyChunk(NamedTuple):
    name: str | None
    """None for the trailer: a zero, to verify that the masks cancelled, and the checksum."""
    ring: FixedPointRing
    start: int
    stop: int
    offset: int
    """The total size in bytes of the preceding chunks."""

    @property
    def byte_count(self) -> int:
        return (self.stop - self.start) * self.ring.byte_width


def get_reply_layout(reply: Arrays) -> ReplyLayout:
    return {name: (values.dtype.name, values.shape) for name, values in reply.items()}


def iter_reply_chunks(layout: ReplyLayout) -> Iterator[ReplyChunk]:
    offset = 0
    for name, (dtype, shape) in sorted(layout.items()):
        value_count = prod(shape)
        for start in range(0, value_count, _MAX_CHUNK_LENGTH):
            stop = min(start + _MAX_CHUNK_LENGTH, value_count)
            yield (chunk := ReplyChunk(name, RINGS_BY_DTYPE[dtype], start, stop, offset))
            offset += chunk.byte_count
    yield ReplyChunk(None, RINGS_BY_DTYPE["int64"], 0, 2, offset)


def compute_masked_size(layout: ReplyLayout) -> int:
    return 16 + sum(
        prod(shape) * RINGS_BY_DTYPE[dtype].byte_width for dtype, shape in layout.values()
    )


def validate_reply_range(step: Step, owner: str, reply: Arrays, owner_count: int) -> None:
    """Raise SkerryError if `reply` could overflow the sum, which masks would make undetectable."""
    for name, values in reply.items():
        ring = RINGS_BY_DTYPE[values.dtype.name]
        limit = ring.compute_max_magnitude(owner_count)
        low, high = values.min(initial=0), values.max(initial=0)
        if not ring.is_narrow and max(high.item(), -low.item()) > limit:
            raise SkerryError(
                f"The {step.discloses} from {owner} are too large for a secure sum "
                f"({name} is beyond {limit:.3g}). Look for extreme values in that data or, for a "
                "network, lower lr."
            )


def generate_private_key() -> str:
    return X25519PrivateKey.generate().private_bytes_raw().hex()


def derive_public_key(private_key: str) -> str:
    parsed_key = X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key))
    return parsed_key.public_key().public_bytes_raw().hex()


class PairwiseMasker:
    """Masks the replies of `owner`, using its `private_key` and all owners' `public_keys`."""

    def __init__(self, owner: str, private_key: str, public_keys: Mapping[str, str]) -> None:
        parsed_key = X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key))
        self._owner = owner
        self._secrets = {
            peer: parsed_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public_key)))
            for peer, public_key in public_keys.items()
            if peer != owner
        }

    def mask_reply(
        self, reply: Arrays, participants: tuple[str, ...], request_digest: bytes
    ) -> Iterator[bytes]:
        """Yield the masked chunks of `reply`. Masks cancel in the sum over all `participants`.

        Masks are determined by `request_digest`, which all participants must share. A digest must
        never be reused for a different reply.
        """
        added_streams = [
            self._create_keystream(peer, request_digest)
            for peer in participants
            if peer > self._owner
        ]
        subtracted_streams = [
            self._create_keystream(peer, request_digest)
            for peer in participants
            if peer < self._owner
        ]
        flat_arrays = {name: values.ravel() for name, values in reply.items()}
        checksum = np.zeros(2, np.int64)
        max_chunk_bytes = max(
            chunk.byte_count for chunk in iter_reply_chunks(get_reply_layout(reply))
        )
        zeros, mask = memoryview(bytes(max_chunk_bytes)), memoryview(bytearray(max_chunk_bytes))
        for chunk in iter_reply_chunks(get_reply_layout(reply)):
            values = (
                checksum
                if chunk.name is None
                else flat_arrays[chunk.name][chunk.start : chunk.stop]
            )
            _update_checksum(checksum, chunk, values)
            words = chunk.ring.encode_values(values)
            for streams, combine in (
                (added_streams, add_words),
                (subtracted_streams, subtract_words),
            ):
                for stream in streams:
                    stream.update_into(zeros[: chunk.byte_count], mask[: chunk.byte_count])
                    combine(words, chunk.ring.read_words(mask[: chunk.byte_count]))
            yield words.tobytes()

    def _create_keystream(self, peer: str, request_digest: bytes) -> CipherContext:
        key = HKDF(SHA256(), 32, b"skerry mask 1", request_digest).derive(self._secrets[peer])
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


class MaskedAccumulator:
    """The hub's running sum of masked replies. Its size is independent of the owner count."""

    def __init__(self, layout: ReplyLayout) -> None:
        self.layout = layout
        self._buffer = np.zeros(compute_masked_size(layout), np.uint8).data

    def add_chunk(self, chunk: ReplyChunk, data: bytes | bytearray) -> None:
        add_words(self._get_chunk_words(chunk), chunk.ring.read_words(data))

    def compute_total(self) -> Arrays:
        totals = {
            name: np.empty(shape, get_sum_dtype(dtype))
            for name, (dtype, shape) in self.layout.items()
        }
        checksum = np.zeros(2, np.int64)
        for chunk in iter_reply_chunks(self.layout):
            values = chunk.ring.decode_words(self._get_chunk_words(chunk))
            _update_checksum(checksum, chunk, values)
            if chunk.name is not None:
                totals[chunk.name].reshape(-1)[chunk.start : chunk.stop] = values
            elif values[0]:
                raise SkerryError(
                    "The owners' masks did not cancel, so their sum was not used. "
                    "A node is faulty or has lost its key; masking prevents identifying it."
                )
            elif values[1] != checksum[1]:
                raise SkerryError("A sum overflowed its 16 or 32 bits, so it was not used.")
        return totals

    def _get_chunk_words(self, chunk: ReplyChunk) -> np.ndarray:
        return chunk.ring.read_words(self._buffer[chunk.offset : chunk.offset + chunk.byte_count])


def _update_checksum(checksum: np.ndarray, chunk: ReplyChunk, values: np.ndarray) -> None:
    """Add narrow `values` to a linear `checksum`, which an overflowed total does not match."""
    if chunk.ring.is_narrow:
        checksum[1:] *= _CHECKSUM_COEFFICIENTS[0] | 1
        checksum[1:] += _CHECKSUM_COEFFICIENTS[: len(values)] @ values
