"""Validating and summing replies, identically on every transport."""

from collections.abc import Sequence
from itertools import compress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from skerry.errors import SkerryError, format_list
from skerry.federation.steps import Step
from skerry.federation.transport import ReplySum
from skerry.storage.serialization import Arrays


def validate_finite_replies(step: Step, owners: Sequence[str], stacked_replies: Arrays) -> None:
    """Raise SkerryError naming the `owners` whose replies, on axis 0, contain NaN or infinity."""
    _validate_finite_arrays(step.discloses, owners, stacked_replies)


def _validate_finite_arrays(disclosure: str, owners: Sequence[str], arrays: Arrays) -> None:
    for name, values in arrays.items():
        if not np.isfinite(values).all():
            is_finite = np.broadcast_to([np.isfinite(reply).all() for reply in values], len(owners))
            invalid_owners = format_list(compress(owners, ~is_finite))
            raise SkerryError(
                f"The {disclosure} from {invalid_owners} are not finite numbers ({name}), so they "
                "were not used. Look for extreme values in that data or, for a network, lower lr."
            )


def get_sum_dtype(reply_dtype: DTypeLike) -> DTypeLike:
    """Return int64 for integers, except int16, whose step must ensure that the total fits."""
    dtype = np.dtype(reply_dtype)
    return reply_dtype if dtype.kind == "f" or dtype == np.int16 else np.int64


class ReplyAccumulator:
    """A running sum of replies, which must match the first in names, shapes and dtypes.

    Sums are kept in 64 bits and rounded once, so that the arrival order does not affect the total.
    `disclosure` and `owners` identify the replies in error messages.
    """

    def __init__(self, disclosure: str, owners: Sequence[str] = ()) -> None:
        self.disclosure, self.owners = disclosure, owners
        self._layout: dict[str, tuple[tuple[int, ...], np.dtype]] | None = None
        self._sums: Arrays = {}

    def add_replies(self, owners: Sequence[str], stacked_replies: Arrays) -> None:
        layout = {name: (array.shape[1:], array.dtype) for name, array in stacked_replies.items()}
        if self._layout is None:
            self._layout = layout
        elif layout != self._layout:
            raise SkerryError(
                f"The {self.disclosure} from {format_list(owners)} differ from the other owners' "
                "in names, shapes or types, so they were not used."
            )
        for name, values in stacked_replies.items():
            wide_dtype = np.float64 if values.dtype.kind == "f" else np.int64
            subtotal = values[0] if len(values) == 1 else values.sum(0, dtype=wide_dtype)
            if wide_dtype is np.float64 and not np.isfinite(subtotal).all():
                _validate_finite_arrays(self.disclosure, owners, stacked_replies)
            if name in self._sums:
                self._sums[name] += subtotal
            else:
                self._sums[name] = np.array(subtotal, wide_dtype)

    def merge_sum(self, other: ReplyAccumulator) -> None:
        """Add the unrounded sums of `other`, which is not modified."""
        layout = other._layout or {}
        # Adding a zero reply validates the layout and allocates the sums.
        zeros = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self.add_replies(other.owners, zeros)
        for name, values in other._sums.items():
            self._sums[name] += values

    def compute_sum(self, owners: Sequence[str]) -> ReplySum:
        """Return the rounded total, with one reply's size for each of `owners`."""
        layout = self._layout or {}
        total = {
            name: values.astype(get_sum_dtype(layout[name][1]), copy=False)
            for name, values in self._sums.items()
        }
        reply_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        return ReplySum(total, dict.fromkeys(owners, reply_bytes))
