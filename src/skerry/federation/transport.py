"""The interface between a federation and the processes that hold its owners."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from skerry.federation.steps import Step
from skerry.storage.serialization import Arrays


@dataclass(frozen=True)
class StepCall:
    """A request that `owners` run `step` with the keyword arguments `args`."""

    id: str
    """Unique in a run, and unchanged when a resumed run repeats the call."""
    step: Step
    args: Mapping[str, Any]
    owners: tuple[str, ...]


class ReplySum(NamedTuple):
    total: Arrays
    bytes_by_owner: dict[str, int]
    """The size of each reply that is in `total`."""


class Transport(Protocol):
    """Delivers calls to each owner's `OwnerRuntime`: in process, on Dask or through a hub."""

    def sum_replies(self, call: StepCall) -> ReplySum: ...

    def gather_replies(self, call: StepCall) -> dict[str, Arrays]: ...

    def collect_memory_changes(self) -> Mapping[str, object]:
        """Return the changes to owners' memory since the last collection, by checkpoint key.

        The federation commits them with the round. Owners that store their own memory have none.
        """
