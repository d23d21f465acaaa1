"""Steps, the only code with access to an owner's data, and their registry."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from skerry.errors import SkerryError
from skerry.federation.threads import limit_blas_threads
from skerry.storage.registry import Registry
from skerry.storage.serialization import Arrays


class NamedOwner(Protocol):
    """The part of an `OwnerContext` that identifies a reply."""

    @property
    def name(self) -> str: ...


BatchedReplies = Iterator[tuple[Sequence[NamedOwner], Arrays]]
"""Groups of owners in any order, each with its replies stacked on axis 0.

A step that is only ever summed may yield a group's total instead, with an axis 0 of length 1.
"""

NoiseOwnerCounter = Callable[[Mapping[str, Any]], int]


@dataclass(frozen=True)
class Step:
    """A function that owners run. It takes serializable keyword arguments and returns arrays.

    All owners reply with the same names, shapes and dtypes. Integers are summed exactly, float64
    is for statistics of any magnitude, and float32 is for bulk values such as weights.
    """

    id: str
    """Names the step in the protocol, as `namespace.name`; see `skerry.storage.registry`."""
    discloses: str
    """A description of the reply's content, which is shown to the owner."""
    run: Callable[..., BatchedReplies]
    allows_partial_sum: bool = False
    """Whether the total is valid for any subset of owners, so that a quorum is sufficient."""
    structural: bool = False
    """Whether the reply only counts rows or owners, and so may precede the differencing check."""
    get_noise_owner_count: NoiseOwnerCounter | None = None
    """Maps the arguments to the number of owners for which the privacy noise is calibrated.

    It is set only on steps that add such noise. In a private job, no other step may send values.
    """


_STEPS = Registry[Step]()


def get_step(id: str) -> Step:
    """Return the step registered as `id`. An id cannot resolve to any other code."""
    if (registered_step := _STEPS.find_entry(id)) is None:
        raise SkerryError(f"This installation of Skerry has no step {id!r}.")
    return registered_step


def batched_step(
    *,
    id: str,
    discloses: str,
    partial: bool = False,
    structural: bool = False,
    get_noise_owner_count: NoiseOwnerCounter | None = None,
) -> Callable[[Callable[..., BatchedReplies]], Step]:
    """Register `function(owners, **args)`, which computes the replies of many owners at once.

    `partial` sets `Step.allows_partial_sum`. The other parameters set the fields of their names.
    """

    def register_step(function: Callable[..., BatchedReplies]) -> Step:
        new_step = Step(id, discloses, function, partial, structural, get_noise_owner_count)
        _STEPS.register(id, new_step)
        return new_step

    return register_step


def step(
    *,
    id: str,
    discloses: str,
    partial: bool = False,
    structural: bool = False,
    get_noise_owner_count: NoiseOwnerCounter | None = None,
) -> Callable[[Callable[..., Mapping[str, ArrayLike]]], Step]:
    """Register `function(owner, **args)`, which returns named arrays or numbers."""
    register_batched_step = batched_step(
        id=id,
        discloses=discloses,
        partial=partial,
        structural=structural,
        get_noise_owner_count=get_noise_owner_count,
    )

    def register_step(function: Callable[..., Mapping[str, ArrayLike]]) -> Step:
        def run_per_owner(owners: Sequence[NamedOwner], /, **args: Any) -> BatchedReplies:
            for owner in owners:
                with limit_blas_threads():
                    reply = function(owner, **args)
                yield [owner], {name: np.asarray(value)[None] for name, value in reply.items()}

        return register_batched_step(run_per_owner)

    return register_step


def create_rng(seed: int, *key: int | str) -> np.random.Generator:
    """Return a generator that depends only on `seed` and `key`, such as a round and an owner."""
    digest = hashlib.sha256("\0".join(map(str, (seed, *key))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))
