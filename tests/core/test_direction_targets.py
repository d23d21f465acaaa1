"""A direction as the target of a forecast or a regression."""

import numpy as np
import polars as pl
import pytest

import skerry
from skerry.errors import SkerryError


def make_stations(spread):
    """Return a `wind_direction` around north. It is 20 degrees from the previous `wave_dir`."""
    rng, times = np.random.default_rng(0), np.datetime64("2020-01-01") + np.arange(400)
    stations = {}
    for name in "ab":
        waves = rng.normal(-20, spread, 400)
        columns = {
            "wave_dir": waves % 360,
            "gust_dir": np.roll(waves, 1) % 360,
            "wind_direction": (np.roll(waves, 1) + rng.normal(20, 5, 400)) % 360,
            "temp": rng.normal(size=400),
        }
        stations[name] = pl.DataFrame({"time": times, **columns})
    return stations


def get_scores(run, setting):
    scores = run.scores.filter(pl.col("lead").is_null(), owner="all", target="wind_direction")
    return dict(scores.filter(setting=setting).select("metric", "value").rows())


@pytest.mark.parametrize("spread", [25, 1000])
@pytest.mark.parametrize("settings", [{"task": "regress"}, {"horizon": 1, "lookback": 4}])
def test_direction_is_predicted_and_scored_on_the_circle(settings, spread):
    data, targets = make_stations(spread), ["temp", "wind_direction"]
    run = skerry.run(data, target=targets, model="linear", predictions=True, **settings)
    rows = run.predictions.filter(target="wind_direction")
    errors = abs((rows["federated"] - rows["observed"] + 180) % 360 - 180)
    scores = get_scores(run, "federated")
    assert scores["mae"] == pytest.approx(errors.mean(), 1e-3)
    assert scores["mae"] < 7
    assert 0.7 < scores["coverage_80"] < 0.95
    assert get_scores(run, "naive")["mae"] < min(spread, 100)
    predicted = run.predict(data).filter(target="wind_direction")
    for column in ("predicted", "lower_80", "upper_80"):
        assert predicted[column].is_between(0, 360, "left").all()
    assert ((predicted["upper_80"] - predicted["lower_80"]) % 360).max() < 40


@pytest.mark.parametrize("settings", [{"loss": "poisson"}, {"model": "dlinear"}])
def test_unusable_settings_are_rejected(settings):
    with pytest.raises(SkerryError, match="the direction wind_direction"):
        skerry.run(make_stations(25), target="wind_direction", horizon=1, **settings)
