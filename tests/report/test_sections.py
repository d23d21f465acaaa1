from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.pages import (
    FORECAST_SETTINGS,
    ParsedReport,
    make_stations,
    replace_owner_results,
    replace_run_result,
    run_forecast,
    simulate_deployment,
)
from sklearn.metrics import roc_auc_score

import skerry
from skerry.report import tables
from skerry.report.templating import format_signed_percent


def make_farms():
    rng = np.random.default_rng(0)
    frames = {}
    for name in ("<b>a", "b", "c"):
        x = rng.normal(size=(2, 200))
        loss = 5 + x[0] + 0.3 * rng.normal(size=200)
        frames[name] = pl.DataFrame({"lice": x[0], "feed": x[1], "loss": loss})
    return frames


def test_a_forecast_report_has_all_sections(simulated_findings):
    page = ParsedReport(simulated_findings)
    assert {f"Forecast and observed temp at {owner}" for owner in ("north", "late")} <= set(
        page.list_chart_labels()
    )
    assert "Forecast and observed temp at early" not in page.list_chart_labels()
    assert "hours ahead" in page.text["leads"]
    assert "training 2024-01-01 00:00 to 2024-01-18 11:00" in page.text["data"]
    assert "test 2024-01-21 00:00 to 2024-01-25 23:00" in page.text["data"]
    assert page.find_row("data", "late")[1:3] == ["none", "none"]
    assert page.find_row("data", "early has no wind")[3] == "none"
    assert "late: It has no rows in the training period." in page.text["notes"]
    assert page.find_row("contribution", "north")[1] == format_signed_percent(
        simulated_findings.run_result.contributions["north"]
    )
    byte_counts = [page.find_row("traffic", owner)[0] for owner in simulated_findings.owner_results]
    assert (
        sum(int(text.replace(",", "")) for text in byte_counts)
        == simulated_findings.summary["bytes_up"]
    )


def test_other_methods_and_learning_curves_are_shown():
    findings = run_forecast(make_stations("north", "south", "east"), beside="ensemble")
    curves = {"federated": [3.0, 2.0, 1.5, 1.4], "pooled": [2.0, 1.0], "ensemble": []}
    page = ParsedReport(replace_run_result(findings, loss_curves=curves))
    assert page.find_row("verdict", "Owner")[-1] == "ensemble" and "ensemble" in page.text["leads"]
    assert "Validation loss after each round" in page.list_chart_labels()


def test_aqi_alerts_are_counted_and_categories_are_drawn():
    frames = make_stations("north", "south", columns=["pm"], end=300, step=timedelta(days=1))
    frames = {
        owner: frame.select("time", (pl.col("pm") * 1.7).alias("PM2.5"))
        for owner, frame in frames.items()
    }
    settings = {"target": "AQI", "standard": "us", "predictions": True}
    run = skerry.run(frames, **FORECAST_SETTINGS | settings)
    findings = run.findings
    page = ParsedReport(findings)
    alerts = [result.report_data.alerts["federated"] for result in findings.owner_results.values()]
    hits, misses, false_alarms = (
        sum(getattr(counts, field) for counts in alerts)
        for field in ("hits", "misses", "false_alarms")
    )
    assert hits and misses
    rows = run.predictions
    assert hits == ((rows["p_above_100"] >= 0.5) & (rows["observed"] > 100)).sum()
    rates = [f"{hits / (hits + misses):.0%}", f"{false_alarms / (hits + false_alarms):.0%}"]
    assert page.find_row("alerts", "federated") == [
        str(hits),
        str(misses),
        str(false_alarms),
        *rates,
    ]
    assert "Unhealthy for Sensitive Groups" in page.text["forecasts"]
    assert "fill: #ff7e00" in page.html


def test_a_regression_is_plotted_against_what_was_observed():
    findings = skerry.run(make_farms(), task="regress", target="loss", model="linear").findings
    page = ParsedReport(findings)
    assert {"Predicted against observed loss", "Distributions of loss"} <= set(
        page.list_chart_labels()
    )
    alone_index = findings.run_result.settings.index("alone")
    expected = findings.owner_results["b"].scores["rmse"][alone_index, 0, 0]
    assert float(page.find_row("transfer", "b")[1]) == pytest.approx(expected, rel=1e-3)


def test_a_classifier_must_beat_naive_on_auc_and_on_its_probabilities():
    job = {"task": "classify", "target": "loss", "threshold": "median", "model": "linear"}
    findings = skerry.run(make_farms(), **job).findings
    page = ParsedReport(findings)
    assert "Higher is better" in page.text["verdict"] and "not beat" not in page.text["verdict"]
    assert "ROC curve for loss" in page.list_chart_labels()
    counts = sum(result.report_data.confusion_matrix for result in findings.owner_results.values())
    for name, row in zip(findings.run_result.statistics.classes, counts, strict=True):
        assert page.find_row("predictions", name) == list(map(str, row))

    scores = findings.owner_results["b"].scores
    worse_scores = scores | {"brier": np.ones_like(scores["brier"])}
    page = ParsedReport(replace_owner_results(findings, b={"scores": worse_scores}))
    assert "does not beat the naive guess at b," in page.text["verdict"]


def test_several_classes_get_a_confusion_matrix():
    label = pl.when(pl.col("loss") > 5.5).then(pl.lit("<high>")).when(pl.col("loss") > 4.5)
    label = label.then(pl.lit("$mid$")).otherwise(pl.lit("_low"))
    frames = {owner: frame.with_columns(loss=label) for owner, frame in make_farms().items()}
    page = ParsedReport(skerry.run(frames, task="classify", target="loss", model="linear").findings)
    assert sorted(page.rows["predictions"][0][1:]) == ["$mid$", "<high>", "_low"]


def test_tabnet_shows_its_masks():
    pytest.importorskip("torch")
    page = ParsedReport(
        skerry.run(make_farms(), task="regress", target="loss", model="tabnet", rounds=1).findings
    )
    lice, feed = (
        [int(cell[:-1]) for cell in page.find_row("masks", name)] for name in ("lice", "feed")
    )
    assert np.add(lice, feed) == pytest.approx(100, abs=1)


@given(st.integers(0, 2**32), st.integers(1, 300))
def test_the_area_under_a_drawn_roc_curve_is_the_auc(seed, level_count):
    rng = np.random.default_rng(seed)
    observed = np.arange(300) % 3 == 0
    probabilities = (level_count * (rng.random(300) + 0.3 * observed) / 1.3).round() / level_count
    area = np.trapezoid(tables.compute_true_positive_rates(observed, probabilities), dx=0.01)
    assert area == pytest.approx(roc_auc_score(observed, probabilities), abs=0.01)


@pytest.mark.parametrize("task", [{"task": "regress"}, {"task": "classify", "threshold": "5"}])
def test_a_hub_and_a_node_can_report_on_tables(task):
    hub, nodes = simulate_deployment(
        make_farms(), target="loss", horizon=None, lookback=None, folds=2, **task
    )
    page = ParsedReport(hub)
    assert page.headline.startswith("Joining") and "predictions" not in page.text
    page = ParsedReport(nodes["b"])
    assert "predictions" in page.text and "transfer" not in page.text
    assert "last of 2 folds" in page.text["data"]


def test_a_monthly_constant_series_is_labeled_in_months_and_plotted():
    frames = make_stations("north", "south", end=120)
    months = pl.date_range(date(2010, 1, 1), date(2019, 12, 1), "1mo", eager=True)
    frames = {owner: frame.with_columns(time=months, temp=0.0) for owner, frame in frames.items()}
    page = ParsedReport(run_forecast(frames))
    assert "Forecast up to 3 months ahead" in page.text["verdict"]
    assert "does not beat the naive guess on average" in page.text["verdict"]
    assert "Forecast and observed temp at north" in page.list_chart_labels()
