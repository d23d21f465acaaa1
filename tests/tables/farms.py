"""Synthetic farm tables."""

import numpy as np
import polars as pl

import skerry

TREATMENT_EFFECTS = {"thermal": 2.0, "mechanical": 0.0, "bath": -2.0}
BASE_SETTINGS = {"model": "linear", "predictions": True}


def make_farm(seed, cages=10, weeks=30, methods=tuple(TREATMENT_EFFECTS)):
    rng, row_count = np.random.default_rng(seed), cages * weeks
    temp, lice = rng.normal(10, 3, row_count), rng.gamma(2, 1, row_count)
    method = rng.choice(methods, row_count)
    effects = [TREATMENT_EFFECTS[name] for name in method]
    loss = 5 + 0.5 * temp - lice + effects + rng.normal(0, 0.5, row_count)
    return pl.DataFrame(
        {
            "cage": np.repeat([f"c{index}" for index in range(cages)], weeks),
            "date": np.datetime64("2022-01-03") + np.tile(7 * np.arange(weeks), cages),
            "temp": temp,
            "lice": lice,
            "method": method,
            "loss": loss,
        }
    )


def make_farms(**options):
    return {name: make_farm(seed, **options) for seed, name in enumerate("abc")}


def add_grade_column(frame):
    loss = pl.col("loss")
    grade = pl.when(loss < 6.5).then(pl.lit("god")).when(loss < 9.5).then(pl.lit("dårlig"))
    return frame.with_columns(grade=grade.otherwise(pl.lit("svært dårlig"))).drop("loss")


def update_columns(data, *columns, **named_columns):
    return {name: frame.with_columns(*columns, **named_columns) for name, frame in data.items()}


def run_regression(data, **settings):
    return skerry.run(data, **{**BASE_SETTINGS, "task": "regress", "target": "loss", **settings})


def run_classification(data, **settings):
    return run_regression(data, **{"task": "classify", **settings})


def get_score(run, metric, setting="federated", owner="all"):
    return run.scores.filter(owner=owner, setting=setting, metric=metric)["value"].item()


def get_statistics(run):
    return run.findings.run_result.statistics


def get_column_encodings(run):
    return {column.name: column for column in run.predictor.pipeline.preprocessor.columns}


def get_notes(run):
    return " ".join(get_statistics(run).notes)


def join_predictions(run, data):
    """Return the test rows of `data`, joined with their predictions."""
    rows = pl.concat(
        frame.with_row_index("row").with_columns(owner=pl.lit(name)) for name, frame in data.items()
    )
    return rows.join(run.predictions.cast({"row": rows["row"].dtype}), on=["owner", "row"])
