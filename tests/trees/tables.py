"""Small synthetic tables, and federations that hold them."""

import numpy as np

from skerry.config import Job
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import ArrayExamples
from skerry.federation import InProcessFederation
from skerry.models.trees import BoostedTreesEstimator

TARGET_TYPES = ["squared", "logistic", "softmax", "leads"]


def make_table(target_type, row_count, seed=0, categories=True):
    """Return x, y and their schema. Column 2 has informative gaps, 3 is noise, 4 is categorical."""
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=(row_count, 4)), rng.integers(0, 9, row_count)]
    x[rng.random(row_count) < 0.2, 2] = np.nan
    x[rng.random(row_count) < 0.1, 4] = np.nan
    signal = x[:, 0] + np.abs(x[:, 1]) + np.nan_to_num(x[:, 2], nan=2) / 2
    signal += np.nan_to_num(x[:, 4] % 2, nan=-1)
    y = signal[:, None] - 1.5 + 0.3 * rng.normal(size=(row_count, 1))
    if target_type == "leads":
        angles = np.linspace(0, np.pi, 12)
        y = y * np.cos(angles) + x[:, 1:2] * np.sin(angles)
        y[rng.random(y.shape) < 0.1] = np.nan
    elif target_type != "squared":
        y = np.digitize(y, [0] if target_type == "logistic" else [-0.5, 0.7])
    features = (*map(Feature, "abcd"), Feature("e", 9 * categories))
    output_count = 3 if target_type == "softmax" else y.shape[1]
    schema = ExampleSchema(
        5, output_count, features, target_type.replace("leads", "squared"), y.shape[1]
    )
    return x.astype("f4"), y.astype("f4"), schema


def create_federation(x, y, partitions=None, validation_stride=5):
    """Create an owner per index list in `partitions`. Hold out each `validation_stride`-th row."""
    data = {}
    for name, indices in enumerate([np.arange(len(x))] if partitions is None else partitions):
        indices = np.array(indices, int)
        is_validation = indices % validation_stride == 0 if validation_stride else indices < 0
        splits = {"train": indices[~is_validation], "valid": indices[is_validation], "all": indices}
        data[str(name)] = {split: ArrayExamples(x[i], y[i]) for split, i in splits.items()}
    return InProcessFederation(data)


def create_tree_estimator(schema, **settings):
    return BoostedTreesEstimator(Job.of(model="trees", **settings), schema)
