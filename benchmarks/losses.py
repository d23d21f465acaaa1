"""Compare each loss, and a classifier of a rare class, with scikit-learn and XGBoost.

    python benchmarks/losses.py [DATA_DIRECTORY]

Three Beijing stations are the owners. The peers get the same inputs and splits, pooled.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import xgboost
from sklearn import linear_model, metrics

import skerry
from skerry.pipeline import job_resolution

CASES = {
    "absolute": ("PM2.5", "reg:absoluteerror", metrics.mean_absolute_error),
    "poisson": ("PM2.5", "count:poisson", metrics.mean_poisson_deviance),
    "tweedie": ("RAIN", "reg:tweedie", partial(metrics.mean_tweedie_deviance, power=1.5)),
}
LINEAR_PEERS = {
    "absolute": linear_model.QuantileRegressor(alpha=1e-5, solver="highs-ipm"),
    "poisson": linear_model.PoissonRegressor(alpha=1e-2, solver="newton-cholesky"),
    "tweedie": linear_model.TweedieRegressor(power=1.5, alpha=1e-2, solver="newton-cholesky"),
}


def read_stations(directory):
    paths = sorted((directory / "beijing-air").glob("*.gz"))[:3]
    frames = [pl.read_csv(path, null_values="NA", infer_schema_length=None) for path in paths]
    time_columns = ["year", "month", "day", "hour"]
    return {
        frame["station"][0]: frame.gather_every(7)
        .with_columns(time=pl.datetime(*time_columns))
        .drop("No", "station", "PM10", *time_columns)
        for frame in frames
    }


def load_pooled_examples(run, stations):
    job, task = run.predictor.job, run.predictor.task
    tables = job_resolution.read_job_dataset(job, stations).tables
    pooled = task.pool_datasets({name: task.create_dataset(t) for name, t in tables.items()})
    return pooled.build_examples(run.predictor.pipeline.preprocessor)


def predict_with_xgboost(examples, **parameters):
    train, valid, test = (
        xgboost.DMatrix(examples[split].get_raw_inputs(), examples[split].unscaled_targets)
        for split in ("train", "valid", "test")
    )
    booster = xgboost.train(
        {"eta": 0.1, "lambda": 5, "min_child_weight": 2, **parameters},
        train,
        1000,
        evals=[(valid, "valid")],
        early_stopping_rounds=30,
        verbose_eval=False,
    )
    return booster.predict(test, iteration_range=(0, booster.best_iteration + 1))


def compare_losses(stations):
    for loss, (target, objective, compute_error) in CASES.items():
        errors = {}
        for model in ("linear", "trees"):
            settings = {"task": "regress", "target": target, "loss": loss, "model": model}
            run = skerry.run(stations, **settings, predictions=True, refit=False)
            errors[model] = compute_error(run.predictions["observed"], run.predictions["shared"])
        examples = load_pooled_examples(run, stations)
        train, test = examples["train"], examples["test"]
        peer = LINEAR_PEERS[loss].fit(train.get_inputs(), train.unscaled_targets[:, 0])
        for name, predicted in {
            "scikit-learn": peer.predict(test.get_inputs()),
            "XGBoost": predict_with_xgboost(examples, objective=objective),
        }.items():
            errors[name] = compute_error(test.unscaled_targets, predicted.clip(1e-9))
        print(loss, target, {name: round(error, 4) for name, error in errors.items()}, flush=True)


def compare_rare_class(stations):
    settings = {"task": "classify", "target": "RAIN", "threshold": 1, "refit": False}
    run = skerry.run(stations, **settings, predictions=True)
    weights = run.predictor.pipeline.preprocessor.class_weights
    examples, cutoff = load_pooled_examples(run, stations), weights[0] / sum(weights)
    frequency = examples["train"].unscaled_targets.mean()
    print(f"Events: {frequency:.2%} of the training rows. Cut-off: {cutoff:.3f}")
    results = {"Skerry": (run.predictions["observed"], run.predictions["shared"].to_numpy())}
    for weight in (1, np.sqrt(1 / frequency), 1 / frequency):
        weighted = predict_with_xgboost(
            examples, objective="binary:logistic", scale_pos_weight=weight
        )
        corrected = weighted / (weighted + weight * (1 - weighted))
        results[f"XGBoost, weight {weight:.0f}"] = examples["test"].unscaled_targets, corrected
    for name, (observed, predicted) in results.items():
        print(
            f"{name}: PR-AUC {metrics.average_precision_score(observed, predicted):.3f},",
            f"Brier {metrics.brier_score_loss(observed, predicted):.5f},",
            f"F1 at 0.5 {metrics.f1_score(observed, predicted > 0.5):.3f},",
            f"at the cut-off {metrics.f1_score(observed, predicted > cutoff):.3f}",
        )


if __name__ == "__main__":
    data = read_stations(Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data"))
    compare_losses(data)
    compare_rare_class(data)
