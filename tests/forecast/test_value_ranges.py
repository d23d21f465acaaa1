"""Sites of different size, impossible values, targets' bounds and missing inputs."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.signal import lfilter
from stations import make_station, make_stations

import skerry
from skerry.data.resampling import SiteSeries
from skerry.errors import SkerryError, SkerryWarning
from skerry.tasks.series.spec import SeriesSpec
from skerry.tasks.series.spikes import get_spike_mask, remove_spikes

pytestmark = pytest.mark.filterwarnings("error::skerry.errors.SkerryWarning")
HOURLY_SETTINGS = {"target": "temp", "horizon": 3, "lookback": "2d"}
BOUND_COLUMNS = ["lower_95", "predicted", "upper_95"]


def run_linear(data, **settings):
    return skerry.run(data, **{"horizon": 1, "model": "linear", "refit": False, **settings})


def make_daily_frame(**columns):
    day_count = len(next(iter(columns.values())))
    days = [date(2021, 4, 1) + timedelta(days=day) for day in range(day_count)]
    return pl.DataFrame({"date": days, **columns})


def make_red_noise(seed, count, persistence=0.8):
    noise = np.random.default_rng(seed).normal(size=count)
    return lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise)


def make_river(seed, size, day_count=600):
    return make_daily_frame(flow=size * np.exp(0.3 * make_red_noise(seed, day_count)))


def replace_value(frame, column, index, value):
    return frame.with_columns(frame[column].clone().scatter(index, value))


def compute_rmse_by_site(run, setting):
    error = (pl.col(setting) - pl.col("observed")) ** 2
    return dict(run.predictions.group_by("site").agg(error.mean().sqrt()).rows())


def get_transforms(run):
    return run.predictor.pipeline.preprocessor.normalization.transforms


def find_spike_steps(values, **settings):
    spec = SeriesSpec(skerry.Job.of(target="x", horizon=1, every="1d", **settings))
    site = SiteSeries("a", 0, np.array(values, np.float32)[:, None], spec.frequency)
    return np.flatnonzero(get_spike_mask(remove_spikes(spec, site))).tolist()


@pytest.fixture(scope="module")
def river_run():
    return run_linear({"a": make_river(0, 3000), "b": make_river(1, 3000)}, target="flow")


@pytest.fixture(scope="module")
def station_run():
    return run_linear(make_stations(2, hours=600), **HOURLY_SETTINGS)


class TestSiteSizes:
    @pytest.mark.parametrize("offset", [0, -1], ids=["nonnegative", "signed"])
    def test_a_small_site_beside_a_large_one_is_as_accurate_as_naive(self, offset):
        sites = [
            make_river(seed, 1).with_columns((pl.col("flow") + offset) * size, site=pl.lit(name))
            for seed, (name, size) in enumerate({"brook": 0.5, "river": 3000}.items())
        ]
        run = run_linear({"a": pl.concat(sites)}, target="flow", site="site", predictions=True)
        pooled, naive = (compute_rmse_by_site(run, name) for name in ("pooled", "naive"))
        assert all(pooled[site] < 1.1 * naive[site] for site in ("brook", "river"))

    @pytest.mark.parametrize("size", [0.5, 3e6])
    def test_an_unseen_site_is_forecast_at_its_own_size(self, river_run, size):
        assert get_transforms(river_run) == ("none",)
        expected = river_run.predict({"new": make_river(7, 3000, 40)})[BOUND_COLUMNS].to_numpy()
        with pytest.warns(SkerryWarning, match="much smaller or larger"):
            forecast = river_run.predict({"new": make_river(7, size, 40)})[BOUND_COLUMNS]
        np.testing.assert_allclose(forecast.to_numpy() * 3000 / size, expected, rtol=0.15)

    def test_a_transformed_target_is_forecast_without_bias(self):
        data = {
            str(seed): make_daily_frame(flow=size * np.exp(0.8 * make_red_noise(seed, 3000, 0.3)))
            for seed, size in enumerate([1, 10, 100])
        }
        run = run_linear(data, target="flow", predictions=True)
        assert get_transforms(run) != ("none",)
        # The median, which a model of the logarithm would give, is 0.75 of the mean.
        ratios = run.predictions.group_by("owner").agg(pl.sum("pooled") / pl.sum("observed"))
        np.testing.assert_allclose(ratios["pooled"], 1, atol=0.1)

    def test_a_covariate_of_the_site_size_helps_the_small_site(self):
        sites = [
            make_river(seed, size).with_columns(
                upstream=pl.col("flow").shift(-1), site=pl.lit(name)
            )
            for seed, (name, size) in enumerate({"brook": 0.5, "river": 3000}.items())
        ]
        run = run_linear({"a": pl.concat(sites)}, target="flow", site="site", predictions=True)
        pooled, naive = (compute_rmse_by_site(run, name) for name in ("pooled", "naive"))
        assert pooled["brook"] < 0.5 * naive["brook"]


class TestSpikes:
    @pytest.mark.parametrize("index", [200, 450, 550], ids=["train", "valid", "test"])
    def test_a_spike_is_equivalent_to_a_missing_value(self, index):
        def run_with_value(value):
            data = make_stations(2, hours=600)
            data["owner-0"] = replace_value(data["owner-0"], "temp", index, value)
            return run_linear(data, **HOURLY_SETTINGS)

        run = run_with_value(6553.5)
        assert_frame_equal(run.scores, run_with_value(None).scores)
        assert "1 isolated extreme value in temp" in run.findings.run_result.statistics.notes[0]
        assert "temp = 6553.5 at" in run.findings.owner_results["owner-0"].report_data.notes[0]

    def test_imputation_excludes_a_spike(self):
        scores = [
            skerry.run(
                {"a": replace_value(make_station(0, hours=500), "temp", 200, value)},
                task="impute",
                target="temp",
                model="linear",
                refit=False,
            ).scores
            for value in (6553.5, None)
        ]
        assert_frame_equal(*scores)

    @pytest.mark.parametrize(
        "faults",
        [{0: 218}, {999: -300}, {5: 218, 300: 6553.5, 600: 400}, dict.fromkeys(range(7, 14), 655)],
    )
    def test_faults_are_found(self, faults):
        values = 20 + 4 * make_red_noise(0, 1000)
        values[list(faults)] = list(faults.values())
        assert find_spike_steps(values) == list(faults)
        assert find_spike_steps(values, sentinels=False) == []

    def test_floods_smog_and_showers_are_kept(self):
        rng, baseline = np.random.default_rng(0), 20 + make_red_noise(0, 1000)
        flood, smog, shower = baseline.copy(), baseline.copy(), np.zeros(1000)
        flood[500:504] += [900, 150, 40, 10]
        smog[500:508] = rng.normal(600, 30, 8)
        shower[::100], shower[555] = 0.2, 60
        rain = [(rng.random(400) < 0.08) * rng.gamma(0.5, 6, 400).round(1) for _ in range(50)]
        assert not any(map(find_spike_steps, [flood, smog, shower, *rain]))

    def test_a_private_job_uses_only_its_declared_bounds(self):
        values = 20 + 0.1 * make_red_noise(0, 1000)
        values[[10, 20]] = 39, 6553.5
        settings = {"privacy": "owner", "epsilon": 1, "rounds": 1, "bounds": "x=0:40"}
        assert find_spike_steps(values, **settings) == [20]


class TestInputScreening:
    @pytest.mark.parametrize(("column", "index"), [("temp", 99), ("temp", 90), ("cloud", 99)])
    def test_an_impossible_value_is_missing(self, station_run, column, index):
        history = make_station(0, hours=100, gaps=0)
        with pytest.warns(SkerryWarning) as notes:
            forecast = station_run.predict(replace_value(history, column, index, 218))
            expected = station_run.predict(replace_value(history, column, index, None))
        assert f"{column} = 218 at" in str(notes[0].message)
        assert_frame_equal(forecast, expected)

    @pytest.mark.parametrize("converted", [pl.col("temp") + 273.15, pl.col("temp") * 10 + 100])
    def test_a_target_in_another_unit_is_rejected(self, station_run, converted):
        with pytest.raises(SkerryError, match=r"temp at .* unit seems to differ"):
            station_run.predict(make_station(0, hours=100).with_columns(converted))

    def test_a_covariate_in_another_unit_is_missing(self, station_run):
        history = make_station(0, hours=100, gaps=0)
        with pytest.warns(SkerryWarning, match="Took 100 values .* cloud"):
            forecast = station_run.predict(history.with_columns(pl.col("cloud") + 273.15))
        expected = station_run.predict(history.with_columns(cloud=pl.lit(None, float)))
        assert_frame_equal(forecast, expected)

    def test_another_season_is_accepted(self, station_run):
        history = make_station(0, hours=100).with_columns(pl.col("temp") - 35)
        assert station_run.predict(history)["predicted"].max() < -10

    def test_a_rising_flood_is_accepted(self, river_run):
        history = replace_value(make_river(7, 3000, 60), "flow", [58, 59], [15_000, 40_000])
        assert river_run.predict({"new": history})["predicted"].item() > 15_000


class TestBounds:
    @pytest.mark.parametrize("target", ["humidity", "share"])
    def test_a_percentage_is_at_most_100(self, target):
        frame = make_daily_frame(**{target: (85 + 15 * make_red_noise(0, 500)).clip(0, 100)})
        run = run_linear({"a": frame}, target=target)
        assert run.predict(replace_value(frame, target, 499, 100))["upper_95"].item() == 100

    def test_a_concentration_with_negative_noise_is_at_least_0(self):
        values = 10 * np.exp(make_red_noise(0, 500))
        values[[100, 495, 499]] = -1, -1, 0.1
        frame = make_daily_frame(no2=values)
        assert run_linear({"a": frame}, target="no2").predict(frame)["lower_95"].item() == 0

    @pytest.mark.parametrize("target", ["air_temp", "value"])
    def test_a_temperature_of_a_warm_season_can_fall_below_0(self, target):
        values = 4 + 20 * np.sin(np.linspace(0.4, 3.1, 275)) + make_red_noise(0, 275, 0)
        frame = make_daily_frame(**{target: np.append(values, [2, 1, 0.2])})
        run = run_linear({"a": frame, "b": frame}, target=target)
        assert run.predict(frame)["lower_95"].item() < 0


def test_only_a_missing_input_that_matters_widens_the_interval():
    upstream, unrelated, noise = np.random.default_rng(0).normal(50, 10, (3, 1200))
    flow = np.roll(upstream, 1) + (noise - 50) / 10
    frame = make_daily_frame(flow=flow, upstream=upstream, unrelated=unrelated)
    run = run_linear({"a": frame}, target="flow")

    def compute_width(*empty_columns):
        history = frame.with_columns(pl.lit(None, float).alias(name) for name in empty_columns)
        return run.predict(history).select(pl.col("upper_95") - pl.col("lower_95")).item()

    assert compute_width("unrelated") == pytest.approx(compute_width(), rel=0.1)
    assert compute_width("upstream") == pytest.approx(2 * 1.96 * 10, rel=0.3)
