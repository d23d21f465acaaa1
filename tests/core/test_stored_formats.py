"""Run directories that a release wrote from synthetic data. Never regenerate them; add more."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import skerry
from skerry.storage.migrations.models import _pin_aggregations

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["forecast-1", "classify-1", "impute-1", "patchtst-1"])
def test_a_stored_run_opens_and_predicts_as_it_did(name, tmp_path):
    directory = STORED / name
    run = skerry.load(directory / "run")
    predicted = run.predict({"odd": pl.read_csv(directory / "new.csv")})
    expected = pl.read_csv(directory / "predicted.csv")
    float_columns = expected.select(pl.col(pl.Float64)).columns
    assert float_columns
    np.testing.assert_allclose(
        predicted[float_columns], expected[float_columns], rtol=1e-4, atol=1e-4
    )

    saved = run.save(tmp_path)
    assert pl.read_csv(saved / "scores.csv").equals(pl.read_csv(directory / "run/scores.csv"))
    reloaded = skerry.load(saved).predict({"odd": pl.read_csv(directory / "new.csv")})
    assert reloaded.equals(predicted)


@pytest.mark.parametrize("name", ["fourcastnet-1", "pangu-1"])
def test_a_stored_grid_model_predicts_as_it_did(name):
    directory = STORED / name
    predicted = skerry.load(directory / "run").predict(directory / "new.nc")
    np.testing.assert_allclose(predicted["msl"], np.load(directory / "predicted.npy"), atol=1)


def test_a_stored_job_keeps_the_aggregations_that_were_inferred_from_its_names():
    inputs = ["RAIN", "DAILYPrecip", "precip_accum", "rain_24h", "max_rain_1h"]
    job = _pin_aggregations({"target": ["flow"], "inputs": inputs, "aggregate": ["RAIN=max"]})
    assert job["aggregate"] == ["DAILYPrecip=mean", "precip_accum=mean", "rain_24h=sum", "RAIN=max"]
