"""Long horizons on short histories, where few forecasts are independent."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import skerry
from skerry.federation import InProcessFederation
from skerry.models.linear_algebra import apply_linear_weights
from skerry.models.linear_baseline import _build_term_weights
from skerry.pipeline import fitting, job_resolution


def make_frame(values, step_minutes=60, **covariates):
    times = (
        np.datetime64("2024-01-01", "us") + np.arange(len(values)).astype("m8[m]") * step_minutes
    )
    return pl.DataFrame({"time": times, "y": values, **covariates})


def make_weather_frame(seed, day_count=40):
    """Return a daily cycle with persistent anomalies, and covariates that are irrelevant."""
    rng, hours = np.random.default_rng(seed), np.arange(24 * day_count)
    anomalies = lfilter([1], [1, -0.97], rng.normal(0, 0.4, len(hours)))
    covariates = {name: rng.normal(size=len(hours)).cumsum() for name in "abc"}
    return make_frame(15 + 6 * np.sin(hours * np.pi / 12) + anomalies, **covariates)


def fit_pipeline(frames, **settings):
    """Return the job, the fitted pipeline and the first owner's dataset."""
    job = skerry.Job.of(**{"target": "y", "model": "linear", **settings})
    tables = job_resolution.read_job_dataset(job, dict(zip("pqr", frames, strict=False))).tables
    job = job_resolution.resolve_job(job, {name: t.get_schema() for name, t in tables.items()})
    datasets = {name: job_resolution.create_owner_dataset(job, t) for name, t in tables.items()}
    federation = InProcessFederation(datasets)
    pipeline = fitting.require_fit(job, federation, fitting.prepare_experiment(job, federation), 0)
    return job, pipeline, datasets["p"]


def compute_test_errors(frame, **settings):
    """Return the model's and the naive forecast's RMSE."""
    job, pipeline, dataset = fit_pipeline([frame], **settings)
    examples = dataset.build_examples(pipeline.preprocessor)["test"]
    outputs = pipeline.build_estimator(job).predict(pipeline.model, examples)
    origins, values = examples.windows.origins, dataset.panel.observed_targets[0]
    leads = np.arange(outputs.shape[1])
    observed = values[origins[:, None] + 1 + leads]
    seasonal_repeat = values[origins[:, None] - 23 + leads % 24]
    return [
        np.sqrt(np.mean((predicted - observed) ** 2))
        for predicted in (examples.unscale_predictions(outputs), seasonal_repeat)
    ]


@pytest.mark.parametrize("scaling", ["standard", "minmax"])
def test_short_history_beats_seasonal_repeat_at_a_long_horizon(scaling):
    errors = [
        compute_test_errors(make_weather_frame(seed), horizon=144, scaling=scaling)
        for seed in range(6)
    ]
    model_error, naive_error = np.mean(errors, 0)
    assert model_error < 0.93 * naive_error


def test_independent_validation_errors_override_the_prior_penalty():
    hours, noise = np.arange(1440), np.random.default_rng(0).normal(0, 0.2, 1440)
    frame = make_frame(0.01 * hours + 3 * np.sin(hours * np.pi / 12) + noise)
    model_error, _ = compute_test_errors(frame, horizon=96)
    assert model_error < 0.3


def test_validation_sample_size_accounts_for_correlated_errors():
    noise = np.random.default_rng(0).normal(size=2000)
    independent, correlated = (
        fit_pipeline([make_frame(values)], horizon=48)[1].model.validation_sample_size
        for values in (noise, noise.cumsum())
    )
    assert independent > 100
    assert correlated < 20


def test_residual_trees_get_little_weight_from_a_short_validation_period():
    _, pipeline, _ = fit_pipeline(
        [make_weather_frame(0)], horizon=144, model="linear,trees", trees=5
    )
    assert pipeline.model.weights[0, 1] < 0.25
    assert pipeline.model.weights.sum() == pytest.approx(1)
    assert not pipeline.model.members["trees"].base_margin.any()


@pytest.mark.parametrize("step_minutes", [60, 10])
def test_profile_term_predicts_a_periodic_series_for_each_target(step_minutes):
    season = 24 * 60 // step_minutes
    angles = np.arange(30 * season) * 2 * np.pi / season
    frame = make_frame(10 + np.sin(angles), step_minutes, z=500 + 80 * np.cos(angles))
    job, pipeline, dataset = fit_pipeline([frame], target="y,z", horizon=season + 5, stride=17)
    examples = dataset.build_examples(pipeline.preprocessor)["test"]
    profile_weights = _build_term_weights(pipeline.build_estimator(job).shape)[0]
    predicted = apply_linear_weights(profile_weights, examples)
    # At 10 minutes, a profile value is the mean of 3 steps.
    np.testing.assert_allclose(predicted, examples.get_targets(), atol=0.06)


def test_forecast_weights_with_gaps_equal_the_pooled_weights():
    is_observed = pl.int_range(pl.len()) % 50 > 6
    frames = [
        make_weather_frame(seed, 20).with_columns(pl.when(is_observed).then("y"))
        for seed in range(3)
    ]
    _, pipeline, _ = fit_pipeline(frames, horizon=30)
    sites = pl.concat(frame.with_columns(site=pl.lit(f"s{i}")) for i, frame in enumerate(frames))
    _, pooled, _ = fit_pipeline([sites], horizon=30, site="site")
    np.testing.assert_allclose(pipeline.model.weights, pooled.model.weights, atol=1e-3)
