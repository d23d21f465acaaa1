"""Accuracy on real stations, as RMSE relative to persistence."""

import polars as pl
import pytest

import skerry
import skerry.data

HOURLY = {"horizon": "24h", "stride": 7}
DATASETS = {
    "beijing-pm2.5": ("beijing-air", {"target": "PM2.5", **HOURLY}, 0.865),
    "beijing-temp": ("beijing-air", {"target": "TEMP", **HOURLY}, 0.48),
    "pernambuco": ("inmet-pernambuco", {"target": "temp_c", **HOURLY}, 0.255),
    "brazil": ("inmet-brazil-2026", {"target": "temp_c", **HOURLY}, 0.49),
    "india": ("india-city-day", {"target": "AQI", "owner": "City", "horizon": "7d"}, 0.89),
}


def compute_mean_rmse(predictions, column):
    squared = (pl.col(column) - pl.col("observed")) ** 2
    return predictions.group_by("owner").agg(squared.mean().sqrt())[column].mean()


def predict_test_set(directory, settings):
    return skerry.run(
        directory, model="linear", refit=False, predictions=True, **settings
    ).predictions


@pytest.mark.parametrize("name", DATASETS)
def test_linear_is_as_good_as_a_pooled_ridge(real_data, name):
    directory, settings, max_ratio = DATASETS[name]
    job = skerry.Job.of(**settings)
    tables = skerry.data.read_dataset(real_data / directory, job, targets=job.target).tables
    latest = pl.concat(
        table.frame.select(owner=pl.lit(owner), origin="__time__", persistence=settings["target"])
        for owner, table in tables.items()
    )
    predictions = predict_test_set(real_data / directory, settings)
    naive_origin = pl.col("origin").dt.replace_time_zone(None)
    predictions = predictions.with_columns(naive_origin).join(latest, ["owner", "origin"])
    assert (
        compute_mean_rmse(predictions, "federated") / compute_mean_rmse(predictions, "persistence")
        <= max_ratio
    )


@pytest.mark.parametrize("name", ["beijing-pm2.5", "pernambuco"])
def test_five_percent_of_the_training_period_beats_naive(real_data, name):
    directory, settings, _ = DATASETS[name]
    predictions = predict_test_set(real_data / directory, {**settings, "train_fraction": 0.05})
    assert compute_mean_rmse(predictions, "federated") < compute_mean_rmse(predictions, "naive")
