"""Detecting target leakage, id columns, and test rows that share dates with training rows."""

from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data import names
from skerry.data.table import TIME_COLUMN
from skerry.errors import format_list
from skerry.federation import Federation, OwnerContext, create_rng, step
from skerry.storage.serialization import Arrays
from skerry.tasks.tables import labels
from skerry.tasks.tables.columns import get_input_columns, has_label_target
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.records import TabularSplit
from skerry.tasks.tables.splits import TEST, TRAIN

_MAX_SAMPLE_SIZE, _MIN_ROW_COUNT = 5000, 30
_LEAKAGE_THRESHOLD = 0.93
_DAY_BUCKET_COUNT, _SECONDS_PER_DAY = 8192, 86_400


class LeakageFindings(NamedTuple):
    leaking_inputs: dict[str, str]
    """By input, the first target that it nearly determines."""
    id_columns: tuple[str, ...]
    """Inputs that only number the rows."""
    split_notes: tuple[str, ...]


def detect_leakage(job: Job, federation: Federation, split: TabularSplit) -> LeakageFindings:
    totals = federation.sum(compute_leakage_statistics, {"split": split})
    inputs, notes = [column.name for column in get_input_columns(job)], []
    is_id = (totals["values"] == totals["id values"]) & (totals["values"] >= _MIN_ROW_COUNT)
    id_columns = tuple(compress(inputs, is_id))
    is_dependent = (
        totals["neighbor differences"] < (1 - _LEAKAGE_THRESHOLD) * totals["expected differences"]
    )
    is_leaking = is_dependent.any(-1) & (totals["pairs"] >= _MIN_ROW_COUNT)
    # Calendar features and aggregates over the lookback of an event are known in time.
    leaking_inputs = {
        name: job.target[flags.argmax()]
        for name, flags in zip(inputs, is_leaking.T, strict=True)
        if flags.any() and name in (job.inputs or ()) and name not in id_columns
    }
    test_days, train_days = totals["test days"], totals["train days"]
    if split.method != "time" and test_days[train_days > 0].sum() > 0.1 * test_days.sum():
        notes.append(
            f"Held-out {split.method}s share dates, and so conditions, with the training rows. "
            "That flatters the scores; --split time tests on later dates."
        )
    return LeakageFindings(leaking_inputs, id_columns, tuple(notes))


def describe_leakage(leaking_inputs: Mapping[str, str]) -> str:
    """Return a sentence that names the columns of `LeakageFindings.leaking_inputs`."""
    verb = "gives" if len(leaking_inputs) == 1 else "give"
    targets = format_list(dict.fromkeys(leaking_inputs.values()))
    return f"{format_list(leaking_inputs)} nearly {verb} {targets} away."


@step(
    id="tables.compute_leakage_statistics",
    discloses="how closely each column follows the target, and which days have rows",
)
def compute_leakage_statistics(owner: OwnerContext[TabularDataset], split: TabularSplit) -> Arrays:
    dataset = owner.data
    job, frame, inputs = dataset.job, dataset.frame, get_input_columns(dataset.job)
    indices = create_rng(job.seed, "relate").permutation(dataset.get_split_indices(split, 0, TRAIN))
    sample = frame[indices[:_MAX_SAMPLE_SIZE]]
    # By target, input, direction of the dependence, and statistic.
    differences = np.zeros((len(job.target), len(inputs), 2, 2))
    pair_counts = np.zeros(differences.shape[:2], np.int64)
    for target_index, name in enumerate(job.target):
        target = labels.hash_labels(sample[name]) if has_label_target(job) else sample[name]
        for input_index, column in enumerate(inputs):
            has_both = (target.is_not_null() & sample[column.name].is_not_null()).to_numpy()
            y, x = target.to_numpy()[has_both], sample[column.name].to_numpy()[has_both]
            pair_counts[target_index, input_index] = len(y)
            differences[target_index, input_index] = (
                _measure_dependence(y, x, has_label_target(job)),
                _measure_dependence(x, y, column.input_type == "category"),
            )
    value_counts = np.array([sample[column.name].count() for column in inputs], np.int64)
    reply = {
        "neighbor differences": differences[..., 0],
        "expected differences": differences[..., 1],
        "pairs": pair_counts,
        "values": value_counts,
        "id values": value_counts * [_is_id_column(sample[column.name]) for column in inputs],
    }
    for key, code in (("train days", TRAIN), ("test days", TEST)):
        times = frame[TIME_COLUMN].gather(dataset.get_split_indices(split, 0, code)).drop_nulls()
        # A split by time needs no such check, so its days are not disclosed.
        days = times.to_numpy()[: 0 if split.method == "time" else None] // _SECONDS_PER_DAY
        reply[key] = np.bincount(days % _DAY_BUCKET_COUNT, minlength=_DAY_BUCKET_COUNT) > 0
    return reply


def _measure_dependence(
    values: np.ndarray, sort_keys: np.ndarray, is_nominal: bool
) -> tuple[float, float]:
    """Return the total difference between adjacent `values` in the order of `sort_keys`.

    Also return its expectation under independence. Numbers are compared by rank, so a monotonic
    transform of the target, such as its logarithm, is detected too.
    """
    count = len(values)
    if count < 3:
        return 0, 0
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    frequencies, sorted_codes = counts / count, codes[np.argsort(sort_keys, kind="stable")]
    if is_nominal:
        change_count = float(np.count_nonzero(np.diff(sorted_codes)))
        return change_count, count * float(1 - frequencies @ frequencies)
    ranks = (frequencies.cumsum() - frequencies / 2)[sorted_codes]
    return (np.diff(ranks) ** 2).sum(), 2 * count * ranks.var()


def _is_id_column(column: pl.Series) -> bool:
    name, values = column.name, column.drop_nulls()
    return (
        names.contains_pattern(name, "id|uuid|serial|row|index")
        and not names.contains_pattern(name, ".+ index")
        and values.is_unique().all()
        and bool((values == values.round()).all())
    )
