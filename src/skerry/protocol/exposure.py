"""Steps that compare the cells in a run's sums with those in earlier runs' sums.

A run's exposure is, for each column, a digest of the values in each row set that it sums over:
each fold's training rows, those and its validation rows, and all rows. Digests stay on the node.
Only the number of owners at which two row sets differ is summed.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from skerry.config.problem import UtcDatetime
from skerry.data import names
from skerry.datasets.base import Split
from skerry.federation import OwnerContext, step
from skerry.protocol.messages import MAX_OWNERS, Message, RunId
from skerry.storage.serialization import Arrays
from skerry.tasks.base import AnyOwnerDataset

MAX_ROW_SETS = 128


class EarlierRun(NamedTuple):
    run: RunId
    row_set_count: Annotated[int, Field(ge=1, le=MAX_ROW_SETS)]
    absent_owner_count: Annotated[int, Field(ge=0, le=MAX_OWNERS)]
    """Owners of that run that are not in the current one."""


class ExposureHistory(Message):
    """A node's reply to a `history` task. It holds nothing that the hub did not once know."""

    runs: list[EarlierRun]
    split_dates: tuple[UtcDatetime, UtcDatetime] | None
    """The `valid_from` and `test_from` of the latest run with the same task and target."""
    differencing_accepted: bool
    """Whether the owner approved this run after being told that it may single the owner out."""


class ExposureStore(Protocol):
    def load_digests(self, run: str) -> Arrays: ...

    def save_digests(self, digests: Arrays, split: Split) -> None: ...


def compute_digests(dataset: AnyOwnerDataset, split: Split) -> Arrays:
    """Return, by column key, one uint64 for each row set: 0 if the set has no values."""
    row_sets = [
        {column: _digest_values(values) for column, values in row_set.items()}
        for row_set in dataset.iterate_row_sets(split)
    ]
    return {
        column: np.array([row_set[column] for row_set in row_sets], np.uint64)
        for column in row_sets[0]
    }


def _digest_values(values: np.ndarray) -> np.uint64:
    """Hash a multiset. Order and timestamps are left out, as they do not change a sum."""
    float32_values = values[~np.isnan(values)].astype(np.float32) + np.float32(0)
    state = float32_values.view(np.uint32).astype(np.uint64) + np.uint64(1)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        state *= np.uint64(multiplier)
        state ^= state >> np.uint64(31)
    return state.sum(dtype=np.uint64)


@step(
    id="protocol.compare_exposure",
    discloses="whether its cells differ from those of earlier jobs",
    structural=True,
)
def compare_exposure(
    owner: OwnerContext[AnyOwnerDataset], split: Split, runs: Sequence[EarlierRun]
) -> Arrays:
    """Flag, by column and row set, each row set of this run or of `runs` that differs from it."""
    store: ExposureStore = owner.cache["exposures"]
    digests = compute_digests(owner.data, split)
    current = np.stack(list(digests.values()))
    earlier, compared = [np.zeros((len(current), 0), np.uint64)], []
    for run, row_set_count, _ in runs:
        stored = {
            names.compute_name_key(column): column_digests
            for column, column_digests in store.load_digests(run).items()
        }
        # An owner that was not in that run contributed no values to it.
        empty_digests = np.zeros(row_set_count, np.uint64)
        earlier.append(
            np.stack(
                [stored.get(names.compute_name_key(column), empty_digests) for column in digests]
            )
        )
        compared.append([names.compute_name_key(column) in stored for column in digests])
    with_empty_set = np.pad(current, [(0, 0), (0, 1)])
    return {
        "within": (current[..., None] != with_empty_set[:, None]).astype(np.int16),
        "across": (current[..., None] != np.hstack(earlier)[:, None]).astype(np.int16),
        "compared": np.array(compared, np.int16).reshape(len(runs), len(current)).T,
    }


@step(id="protocol.record_exposure", discloses="nothing", structural=True)
def record_exposure(owner: OwnerContext[AnyOwnerDataset], split: Split) -> Arrays:
    store: ExposureStore = owner.cache["exposures"]
    store.save_digests(compute_digests(owner.data, split), split)
    return {}
