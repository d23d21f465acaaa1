"""Federated trees beside pooled XGBoost with the same settings.

python benchmarks/trees.py speed       synthetic: 200,000 rows x 30 columns, 8 owners
python benchmarks/trees.py accuracy    real tables from --data
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import polars as pl
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error

from skerry.config import Job
from skerry.datasets.example_refs import TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import ArrayExamples
from skerry.federation import InProcessFederation
from skerry.models.trees import BoostedTreesEstimator

JOB = Job.of(trees=100, tree_depth=6, tree_lr=0.1, tree_bins=255, tree_l2=5, tree_min_weight=2)
OBJECTIVES = {
    "squared": "reg:squarederror",
    "logistic": "binary:logistic",
    "softmax": "multi:softprob",
}


def partition_by_owner(x, y, owner):
    empty_examples = ArrayExamples(x[:0], y[:0])
    return {
        str(name): {
            "train": ArrayExamples(x[owner == name], y[owner == name]),
            "valid": empty_examples,
        }
        for name in np.unique(owner)
    }


def build_matrix(x, y, schema):
    feature_types = ["c" if feature.categories else "float" for feature in schema.features]
    return xgboost.QuantileDMatrix(
        x, y, feature_types=feature_types, enable_categorical=True, max_bin=JOB.tree_bins
    )


def fit_pooled_xgboost(x, y, schema):
    settings = {
        "objective": OBJECTIVES[schema.loss],
        "max_depth": JOB.tree_depth,
        "eta": JOB.tree_lr,
        "max_bin": JOB.tree_bins,
        "lambda": JOB.tree_l2,
        "min_child_weight": JOB.tree_min_weight,
    }
    if schema.loss == "softmax":  # One tree for all classes, as in Skerry.
        settings |= {"num_class": schema.outputs, "multi_strategy": "multi_output_tree"}
    return xgboost.train(settings, build_matrix(x, y, schema), JOB.trees)


def measure_speed(repeat_count=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(250_000, 30)).astype("f4")
    signal = np.sin(x[:, :10]).sum(1) + (x[:, 10:15] * x[:, 15:20]).sum(1) / 2
    y = (signal + rng.normal(size=len(x))).astype("f4")[:, None]
    (x, x_test), (y, y_test) = np.split(x, [200_000]), np.split(y, [200_000])
    schema = ExampleSchema(30, 1, tuple(Feature(str(j)) for j in range(30)))
    estimator, data = (
        BoostedTreesEstimator(JOB, schema),
        partition_by_owner(x, y, np.arange(len(x)) % 8),
    )

    seconds = {"Skerry": [], "XGBoost": []}
    for _ in range(repeat_count + 1):
        start, federation = time.perf_counter(), InProcessFederation(data)
        model = estimator.fit(federation, TRAINING_EXAMPLES)
        middle = time.perf_counter()
        booster = fit_pooled_xgboost(x, y, schema)
        seconds["Skerry"].append(middle - start)
        seconds["XGBoost"].append(time.perf_counter() - middle)

    predicted = (
        estimator.predict(model, ArrayExamples(x_test, y_test)),
        booster.inplace_predict(x_test),
    )
    for (name, (first, *later_timings)), values in zip(seconds.items(), predicted, strict=True):
        error = root_mean_squared_error(y_test, values)
        median = statistics.median(later_timings)
        print(f"{name:8} {median:.2f} s (first {first:.2f} s), RMSE {error:.4f}")
    skerry_seconds, xgboost_seconds = (
        statistics.median(timings[1:]) for timings in seconds.values()
    )
    sent_bytes = sum(by_owner["0"] for by_owner in federation.bytes_up.values())
    ratio = skerry_seconds / xgboost_seconds
    print(f"ratio    {ratio:.2f}; one owner's replies, as int64: {sent_bytes / 1e6:.0f} MB")


def iterate_real_tables(data_directory):
    """Yield name, table, target, loss and owner column. Folds keep each `group` together."""
    salmon = pl.read_csv(
        data_directory / "salmon-scotland-weekly/pub_dataset.csv", null_values="NA"
    )
    salmon = salmon.drop("day", "lmortRate", "cage").with_columns(
        group=pl.concat_str("farm", salmon["cage"]),
        mortality=pl.col("mortality") > pl.col("mortality").median(),
    )
    yield "Salmon, mortality above the median", salmon, "mortality", "logistic", "farm"

    files = sorted((data_directory / "beijing-air").glob("*.csv.gz"))
    air = pl.concat(pl.read_csv(f, null_values="NA", infer_schema_length=None) for f in files)
    air = air.gather_every(5).with_columns(group=pl.col("No") // 168).drop("No", "year", "day")
    yield "Beijing, ozone", air, "O3", "squared", "station"

    india = pl.read_csv(data_directory / "india-city-day/city_day.csv", infer_schema_length=None)
    india = india.with_columns(group=pl.col("Date").str.head(7)).drop("Date")
    yield "India, AQI", india.drop("AQI_Bucket"), "AQI", "squared", "City"
    yield "India, six AQI classes", india.drop("AQI"), "AQI_Bucket", "softmax", "City"


def measure_accuracy(data_directory, fold_count=5):
    print(f"{'Cross-validated RMSE or log loss':36}  Skerry  XGBoost   ratio  file differs by")
    for name, table, target, loss, owner_column in iterate_real_tables(data_directory):
        table = table.drop_nulls(target).with_columns(pl.col(pl.String).rank("dense") - 1)
        fold = table["group"].to_numpy() % fold_count
        inputs = table.drop(target, owner_column, "group")
        x, y = inputs.to_numpy().astype("f4"), table.select(target).to_numpy().astype("f4")
        features = tuple(Feature(c, 16 if c == "wd" else 0) for c in inputs.columns)
        schema = ExampleSchema(
            len(features), int(y.max()) + 1 if loss == "softmax" else 1, features, loss
        )
        estimator, (skerry_predicted, xgboost_predicted, exported) = (
            BoostedTreesEstimator(JOB, schema),
            np.zeros((3, len(y), schema.outputs)),
        )
        for is_test in (fold == i for i in range(fold_count)):
            owners = table[owner_column].to_numpy()[~is_test]
            model = estimator.fit(
                InProcessFederation(partition_by_owner(x[~is_test], y[~is_test], owners)),
                TRAINING_EXAMPLES,
            )
            skerry_predicted[is_test] = estimator.predict(
                model, ArrayExamples(x[is_test], y[is_test])
            )
            loaded = xgboost.Booster(
                model_file=bytearray(estimator.export_files(model)["xgboost.json"])
            )
            pooled = fit_pooled_xgboost(x[~is_test], y[~is_test], schema)
            for booster, predictions in ((pooled, xgboost_predicted), (loaded, exported)):
                predictions[is_test] = booster.inplace_predict(x[is_test]).reshape(
                    is_test.sum(), -1
                )
        error = root_mean_squared_error if loss == "squared" else log_loss
        skerry_error, xgboost_error = (
            error(y, skerry_predicted.astype("f4")),
            error(y, xgboost_predicted.astype("f4")),
        )
        ratio, difference = skerry_error / xgboost_error, np.abs(skerry_predicted - exported).max()
        print(f"{name:36}{skerry_error:8.4f} {xgboost_error:8.4f} {ratio:7.4f}  {difference:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=["speed", "accuracy"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    args = parser.parse_args()
    if args.benchmark != "accuracy":
        measure_speed()
    if args.benchmark != "speed":
        measure_accuracy(args.data)
