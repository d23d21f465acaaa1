"""Determining a classification job's classes, from training and validation rows only."""

from functools import partial

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation, OwnerContext, quantiles, step
from skerry.storage.serialization import Arrays
from skerry.tasks.tables import labels
from skerry.tasks.tables.dataset import TabularDataset
from skerry.tasks.tables.records import TabularSplit
from skerry.tasks.tables.splits import TRAIN, VALID

MAX_CLASS_COUNT = 100


def resolve_classes(
    job: Job, federation: Federation, split: TabularSplit
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Return the class names, lowest first, and each fold's threshold if the job sets one."""
    if job.threshold is None:
        federation.sum(validate_labels)
        return job.classes or _discover_classes(job, federation, split), ()
    thresholds = tuple(
        _compute_target_median(federation, split, fold)
        if job.threshold == "median"
        else float(job.threshold)
        for fold in range(job.folds or 1)
    )
    return (f"at most {thresholds[-1]:.6g}", f"above {thresholds[-1]:.6g}"), thresholds


def has_rare_class(job: Job, federation: Federation, split: TabularSplit) -> bool:
    """Return whether fewer than `min_owners` owners have some class, without learning its hash."""
    min_owner_count, has_rare_bucket = job.get_owner_threshold(len(federation.owners)), False

    def count_bucket_owners(buckets: list[np.ndarray], shift: int) -> np.ndarray:
        nonlocal has_rare_bucket
        args = {"split": split, "buckets": buckets, "shift": shift}
        owner_counts = federation.sum(flag_class_buckets, args)["owners"]
        has_rare_bucket |= bool(((owner_counts > 0) & (owner_counts < min_owner_count)).any())
        # Zero counts end the search.
        return owner_counts * (not has_rare_bucket)

    if job.threshold != "median":
        labels.find_frequent_hashes(count_bucket_owners, 1, min_owner_count)
    return has_rare_bucket


def _compute_target_median(federation: Federation, split: TabularSplit, fold: int) -> float:
    def count_rows_up_to(edges: np.ndarray) -> np.ndarray:
        args = {"split": split, "fold": fold, "edges": edges}
        return federation.sum(count_target_values, args)["rows"]

    if not (row_count := int(count_rows_up_to(np.array([np.inf]))[0])):
        return 0.0
    return float(quantiles.compute_federated_quantiles(count_rows_up_to, [0.5], row_count)[0])


def _discover_classes(job: Job, federation: Federation, split: TabularSplit) -> tuple[str, ...]:
    (target,) = job.target

    def count_bucket_rows(buckets: list[np.ndarray], shift: int) -> np.ndarray:
        args = {"split": split, "buckets": buckets, "shift": shift}
        counts = federation.sum(count_labels, args)["rows"]
        # Labels that rarely repeat are measurements or identifiers, which must not be disclosed.
        if np.count_nonzero(counts) > min(MAX_CLASS_COUNT, max(2, counts.sum() / 3)):
            raise SkerryError(
                f"{target} has too many different values to be classes (the most is "
                f"{MAX_CLASS_COUNT}, with three rows each on average). For a number, use --task "
                "regress, or add --threshold median."
            )
        return counts

    ((hashes, counts),) = labels.find_frequent_hashes(count_bucket_rows, 1, 1)
    totals = federation.sum(encode_class_names, {"split": split, "hashes": hashes})
    spellings = pl.Series(labels.decode_labels(totals["weighted bytes"], counts), dtype=pl.String)
    classes = spellings.filter(labels.normalize_labels(spellings).is_first_distinct())
    if len(classes) < 2:
        content = f"always {classes[0]!r}" if len(classes) else "empty"
        raise SkerryError(
            f"Before the test, {target} is {content}. Classifying needs two classes or more."
        )
    numbers = classes.cast(pl.Float64, strict=False)
    sort_keys = labels.normalize_labels(classes) if numbers.has_nulls() else numbers
    return tuple(classes.gather(sort_keys.arg_sort()))


@step(id="tables.validate_labels", discloses="nothing")
def validate_labels(owner: OwnerContext[TabularDataset]) -> Arrays:
    job = owner.data.job
    distinct = owner.data.frame[job.target[0]].unique().sort()
    classes = labels.normalize_labels(pl.Series(job.classes, dtype=pl.String)).implode()
    if job.classes and len(
        unknown := distinct.filter(~labels.normalize_labels(distinct).is_in(classes))
    ):
        raise SkerryError(
            f"At {owner.name}, {job.target[0]} has {format_list(map(repr, unknown), 5)}, which "
            "--classes does not name. Add them, or leave their rows out with --where."
        )
    if (distinct.str.len_bytes() > labels.MAX_LABEL_BYTES).any():
        raise SkerryError(
            f"At {owner.name}, {job.target[0]} has text of over {labels.MAX_LABEL_BYTES} bytes, "
            "which is too long to name a class. Choose a column of labels."
        )
    return {}


@step(id="tables.count_target_values", discloses="counts of the target's values up to given edges")
def count_target_values(
    owner: OwnerContext[TabularDataset], split: TabularSplit, fold: int, edges: np.ndarray
) -> Arrays:
    def sort_target_values() -> np.ndarray:
        indices = owner.data.get_split_indices(split, fold, TRAIN, VALID)
        return np.sort(owner.data.frame[owner.data.job.target[0]].gather(indices).to_numpy())

    sorted_values = owner.get_or_compute(f"target {fold}", sort_target_values)
    return {"rows": sorted_values.searchsorted(edges, "right")}


@step(id="tables.count_labels", discloses="counts of classes in hashed buckets")
def count_labels(
    owner: OwnerContext[TabularDataset], split: TabularSplit, buckets: list[np.ndarray], shift: int
) -> Arrays:
    hashes = owner.get_or_compute("labels", partial(_hash_training_labels, owner.data, split))
    return {"rows": labels.count_buckets([hashes], buckets, shift)}


@step(
    id="tables.flag_class_buckets",
    discloses="which hashed buckets its classes fall in",
    structural=True,
)
def flag_class_buckets(
    owner: OwnerContext[TabularDataset], split: TabularSplit, buckets: list[np.ndarray], shift: int
) -> Arrays:
    targets, threshold = _get_training_labels(owner.data, split), owner.data.job.threshold
    classes = (
        labels.normalize_labels(targets)
        if threshold is None
        else (targets > threshold).cast(pl.String)
    )
    hashes = labels.hash_labels(classes).to_numpy()
    return {"owners": labels.count_buckets([hashes], buckets, shift) > 0}


@step(id="tables.encode_class_names", discloses="the names of classes, weighted by their counts")
def encode_class_names(
    owner: OwnerContext[TabularDataset], split: TabularSplit, hashes: np.ndarray
) -> Arrays:
    return {"weighted bytes": labels.encode_labels(_get_training_labels(owner.data, split), hashes)}


def _hash_training_labels(dataset: TabularDataset, split: TabularSplit) -> np.ndarray:
    return labels.hash_labels(_get_training_labels(dataset, split)).to_numpy()


def _get_training_labels(dataset: TabularDataset, split: TabularSplit) -> pl.Series:
    """Return the target of the rows that any fold uses for training or validation."""
    job = dataset.job
    indices = [
        dataset.get_split_indices(split, fold, TRAIN, VALID) for fold in range(job.folds or 1)
    ]
    return dataset.frame[job.target[0]].gather(np.unique(np.concatenate(indices)))
