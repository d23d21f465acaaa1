"""Quantiles and exceedance probabilities: their values, scores, report and interfaces."""

from copy import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from report.pages import ParsedReport, simulate_deployment
from scipy.signal import lfilter
from scipy.stats import norm
from serving.hubs import start_model_server

import skerry
from skerry.cli import app
from skerry.datasets.examples import ArrayExamples, PredictionLevels
from skerry.errors import SkerryError
from skerry.evaluation.calibration import Calibration
from skerry.evaluation.calibration_fitting import calibrate_from_totals, compute_error_statistics
from skerry.evaluation.probabilistic_scores import compute_quantile_losses

SETTINGS = {"model": "linear", "refit": False, "predictions": True}
FORECAST_SETTINGS = SETTINGS | {"target": "rain", "horizon": 3, "lookback": 24}
PERCENTILES = np.arange(1, 100) / 100


class LevelExamples(ArrayExamples):
    def get_prediction_levels(self, predicted):
        return PredictionLevels(predicted, np.ones(1))


def make_series(**columns):
    row_count = len(next(iter(columns.values())))
    times = np.datetime64("2024-01-01T00", "ms") + np.arange(row_count).astype("m8[h]")
    return pl.DataFrame({"time": times, **columns})


def make_rain(seed, row_count=4000):
    """Rain falls about a fifth of the time, when a persistent moisture index is high."""
    moisture = lfilter([0.44], [1, -0.9], np.random.default_rng(seed).normal(size=row_count))
    return make_series(rain=(4 * (moisture - 0.8).clip(0)).round(1), moisture=moisture)


def make_censored_table(seed, row_count=4000):
    rng = np.random.default_rng(seed)
    wind = rng.uniform(0, 1, row_count)
    return make_series(
        wind=wind, power=(1.4 * wind - 0.2 + rng.normal(0, 0.15, row_count)).clip(0, 1)
    )


def get_score(run, metric):
    scores = run.scores.filter(pl.col("lead").is_null(), setting="federated", metric=metric)
    return scores.filter(owner="a")["value"].item()


@pytest.fixture(scope="module")
def rain_run():
    frames = {owner: make_rain(seed) for seed, owner in enumerate("abc")}
    return skerry.run(frames, **FORECAST_SETTINGS, quantiles="0.9,0.1,0.5", exceedance=[0, 1.5])


def test_table_distribution_matches_a_censored_normal():
    frames = {owner: make_censored_table(seed) for seed, owner in enumerate("abc")}
    run = skerry.run(
        frames, **SETTINGS, task="regress", target="power", inputs="wind", split="time"
    )
    rows = make_censored_table(9, 500).drop("power")
    means = 1.4 * rows["wind"].to_numpy() - 0.2
    for owner in ("a", "unknown"):
        predicted = run.predict({owner: rows}, quantiles=PERCENTILES, exceedance=[-1, 0, 0.5, 1])
        quantiles = predicted.select("^q0.*$").to_numpy()
        assert (np.diff(quantiles) >= 0).all() and (quantiles.min(), quantiles.max()) == (0, 1)
        expected = norm.ppf(PERCENTILES, means[:, None], 0.15).clip(0, 1)
        assert abs(quantiles - expected).mean() < 0.025
        for threshold in (0, 0.5):
            errors = predicted[f"p_above_{threshold}"].to_numpy() - norm.sf(threshold, means, 0.15)
            assert abs(errors).mean() < 0.04
        assert (predicted["p_above_-1"] == 1).all() and (predicted["p_above_1"] == 0).all()
        fractions_above = (quantiles > 0.5).mean(1)
        assert fractions_above == pytest.approx(predicted["p_above_0.5"].to_numpy(), abs=0.011)
        assert predicted["q0.1"].equals(predicted["lower_80"])


def test_rain_has_a_point_mass_at_zero_and_reliable_probabilities(rain_run):
    rows, probability = rain_run.predictions, pl.col("p_above_0")
    assert (rows.filter(probability < 0.5)["q0.5"] == 0).all()
    assert (rows.filter(probability > 0.51)["q0.5"] > 0).all()
    bins = rows.group_by((probability * 4).floor().alias("bin")).agg(
        error=((pl.col("observed") > 0) - probability).mean()
    )
    assert bins.height == 4 and bins["error"].abs().max() < 0.15
    for threshold in ("0", "1.5"):
        climatology = get_score(rain_run, f"climatology_brier_above_{threshold}")
        assert get_score(rain_run, f"brier_above_{threshold}") < 0.7 * climatology


def test_scores_equal_those_of_the_written_predictions(rain_run):
    rows, observed = rain_run.predictions.filter(owner="a"), pl.col("observed")
    errors = {level: observed - pl.col(f"q{level}") for level in (0.1, 0.5, 0.9)}
    expected = rows.select(
        pinball=pl.mean_horizontal(
            pl.max_horizontal(level * error, (level - 1) * error) for level, error in errors.items()
        ),
        bias=pl.col("federated") - observed,
        brier_above_0=(pl.col("p_above_0") - (observed > 0)) ** 2,
    ).mean()
    for metric, value in expected.row(0, named=True).items():
        assert get_score(rain_run, metric) == pytest.approx(value, abs=1e-5)


def test_crps_of_normal_errors_matches_the_closed_form():
    observed = np.random.default_rng(0).normal(0, 2, (20_000, 1))
    examples, predicted = ArrayExamples(observed, observed), np.zeros_like(observed)
    totals = compute_error_statistics(Calibration(), examples, predicted)
    distribution = calibrate_from_totals(Calibration(), totals).predict_distribution(
        examples, predicted
    )
    crps = compute_quantile_losses(distribution, observed, ())["crps"].mean()
    assert crps == pytest.approx(2 / np.sqrt(np.pi), rel=0.015)


def test_histogram_does_not_separate_owners_by_magnitude():
    predicted = np.random.default_rng(0).uniform(1, 2, (1000, 1))
    small, large = (
        compute_error_statistics(Calibration(), LevelExamples(values, values), values)["errors"]
        for values in (predicted, 100 * predicted)
    )
    assert small.sum(2).all() and abs(small - large).max() <= 1


def test_knots_without_values_take_the_errors_of_their_neighbors():
    observed = np.random.default_rng(0).normal(10, 1, (1000, 1))
    examples, predicted = LevelExamples(observed, observed), np.full_like(observed, 10)
    totals = compute_error_statistics(Calibration(), examples, predicted)
    calibration = calibrate_from_totals(Calibration(), totals)
    intervals = calibration.predict_distribution(examples, predicted + 5).compute_intervals()
    assert intervals["upper_95"] - intervals["lower_95"] == pytest.approx(3.92, rel=0.1)


def test_dry_lookback_keeps_a_nonzero_amount_under_a_square_root_transform(rain_run):
    pipeline = rain_run.predictor.pipeline
    normalization = replace(pipeline.preprocessor.normalization, transforms=("sqrt",))
    preprocessor = replace(pipeline.preprocessor, normalization=normalization)
    predictor = replace(
        rain_run.predictor, shared_pipeline=replace(pipeline, preprocessor=preprocessor)
    )
    dry = make_rain(0, 100).with_columns(rain=0.0)
    assert predictor.predict({"unknown": dry}, quantiles=0.9999)["q0.9999"].min() > 0.1


def test_report_shows_reliability_and_alerts(rain_run):
    page, rows = ParsedReport(rain_run.findings), rain_run.predictions
    assert "Reliability diagram for rain above 1.5" in page.list_chart_labels()
    is_event, is_alert = rows["observed"] > 0, rows["p_above_0"] >= 0.5
    counts = is_event & is_alert, is_event & ~is_alert, ~is_event & is_alert
    assert page.find_row("probabilities", "50% or more")[:3] == [f"{c.sum():,}" for c in counts]
    assert get_score(rain_run, "coverage_80") > 0.85 and "too wide" not in page.text["intervals"]
    assert page.find_row("scores", "pinball loss") and page.find_row("scores", "CRPS")


def test_hub_report_has_brier_scores_without_reliability_counts():
    frames = {owner: make_rain(seed, 600) for seed, owner in enumerate("abc")}
    hub, _ = simulate_deployment(frames, target="rain", exceedance=0)
    page = ParsedReport(hub)
    assert page.find_row("probabilities", "rain above 0")
    assert not any(label.startswith("Reliability") for label in page.list_chart_labels())


def test_every_interface_selects_the_same_columns(rain_run, tmp_path):
    directory, rows = tmp_path / "model", make_rain(0, 100)
    rain_run.predictor.save(directory)
    assert {"q0.5", "p_above_1.5"} < {*rain_run.predict({"a": rows}).columns}
    expected = rain_run.predict({"a": rows}, quantiles=0.25, exceedance="-2.5,3")
    assert expected.columns[-4:] == ["q0.25", "p_above_-2.5", "p_above_3", "model"]

    rows.write_csv(tmp_path / "a.csv")
    arguments = ["predict", directory, tmp_path / "a.csv", "--out", tmp_path / "out.parquet"]
    arguments += ["--quantiles", "0.25", "--exceedance", "-2.5,3"]
    app(list(map(str, arguments)), result_action="return_value")
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), expected)

    with start_model_server(directory, max_rows=100) as http:
        served = skerry.ServedModel.at(http.origin, "m", key=http.key)
        assert_frame_equal(
            served.predict({"a": rows}, quantiles=0.25, exceedance=[3, -2.5]), expected
        )
        assert_frame_equal(served.predict({"a": rows}), rain_run.predict({"a": rows}))
        request = {"content": rows.write_csv(), "headers": {"Content-Type": "text/csv"}}
        response = http.post("/predict?owner=a&quantiles=0.25", **request).json()
        assert [row["q0.25"] for row in response["predictions"]] == expected["q0.25"].to_list()
        response = http.post("/predict?quantiles=90", **request)
        assert response.status_code == 422 and "less than 1" in response.text


def test_format_1_model_interpolates_its_stored_bounds():
    directory = Path(__file__).parent / "stored" / "forecast-1"
    predicted = skerry.load(directory / "run").predict(
        {"odd": pl.read_csv(directory / "new.csv")}, quantiles=[0.001, 0.1, 0.5]
    )
    assert (np.diff(predicted["q0.001", "lower_95", "q0.1", "q0.5", "upper_80"]) > 0).all()


def test_too_few_validation_values_give_empty_columns_and_a_caution():
    run = skerry.run({"a": make_rain(0, 200)}, **FORECAST_SETTINGS, quantiles=0.5, exceedance=0)
    for frame in (run.predictions, run.predict(make_rain(0, 200))):
        assert frame["q0.5"].is_null().all() and frame["p_above_0"].is_null().all()
    assert "too few validation values" in ParsedReport(run.findings).text["verdict"]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"horizon": 1, "quantiles": "10,90"}, "Bad quantiles .* less than 1"),
        ({"horizon": 1, "exceedance": "nan"}, "Bad exceedance .* finite"),
        ({"horizon": 1, "quantiles": np.arange(1, 500) / 500}, "at most 199"),
        ({"task": "classify", "exceedance": 1}, "Leave out --exceedance"),
        ({"task": "impute", "quantiles": 0.5}, "Leave out --quantiles"),
    ],
)
def test_invalid_settings_are_rejected(settings, expected_message):
    with pytest.raises(SkerryError, match=expected_message):
        skerry.run({"a": make_rain(0, 50)}, target="rain", **settings)
