"""The daily-AQI study, at a small size on synthetic pollutants."""

import runpy
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from stations import write_csv_files

STUDY = Path(__file__).parents[2] / "examples/daily-aqi/study.py"
LEVELS = {"PM2.5": 60, "PM10": 90, "SO2": 15, "NO2": 40, "CO": 1000, "O3": 80}


def make_pollutant_frame(seed, days=300):
    noise = np.random.default_rng(seed).normal(size=days + 19)
    factor = np.exp(0.3 * np.convolve(noise, 0.7 ** np.arange(20), "valid"))
    dates = [date(2024, 1, 1) + timedelta(day) for day in range(days)]
    return pl.DataFrame({"date": dates} | {n: (v * factor).round(1) for n, v in LEVELS.items()})


def test_the_study_scores_all_variants_on_the_same_days(tmp_path, capsys):
    data = write_csv_files(
        {f"station-{name}": make_pollutant_frame(i) for i, name in enumerate("abc")},
        tmp_path / "data",
    )
    size_flags = ["--lookbacks", "7d", "30d", "--owners", "2", "--batches", "32", "--rounds", "3"]
    runpy.run_path(str(STUDY))["main"]([str(data), *size_flags, "--out", str(tmp_path / "out")])

    stdout = capsys.readouterr().out
    for training, count in {"network, 2 owners": 2, "pooled": 2, "default model": 1}.items():
        assert stdout.count(training) == count
    table = pl.read_csv(tmp_path / "out/comparison.csv")
    assert set(table["group"]) == {1}
    np.testing.assert_allclose(table["test_mse"], table["test_rmse"] ** 2)
    for plot in ("forecasts.png", "weights.png"):
        assert (tmp_path / "out" / plot).stat().st_size > 10_000
