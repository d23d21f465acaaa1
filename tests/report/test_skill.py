"""A model without skill gets no favourable verdict, and the terminal and the report say so."""

import re
import runpy
from copy import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from report.pages import (
    FORECAST_SETTINGS,
    ParsedReport,
    make_station,
    make_stations,
    replace_owner_results,
)

import skerry
from skerry.cli.verdicts import print_run_summary
from skerry.hub.registry import RegistryEntry, _compute_mean_scores
from skerry.pipeline.experiment import ExperimentResult
from skerry.protocol.jobs import serialize_job
from skerry.report import sites, verdicts
from skerry.report.view import ReportView
from skerry.tasks.series.records import SiteErrors

NULL_TRIALS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "null_trials.py"))


@pytest.mark.parametrize("seed", range(4))
def test_independent_random_walks_get_no_claim_of_a_gain(seed):
    headline = NULL_TRIALS["run_trial"]("random-walks", seed)
    assert headline.startswith("Joining") and not NULL_TRIALS["count_claims"](headline, "better")


def test_the_terminal_warns_of_no_skill_and_of_a_short_test(capsys):
    frames = make_stations("north", "south", end=120)
    frames["south"] = frames["south"].with_columns(temp=20.0)
    print_run_summary(skerry.run(frames, **FORECAST_SETTINGS, refit=False), None)
    output = capsys.readouterr().out
    assert "Joining made no clear difference for 2 owners." in output
    assert "does not beat the naive guess" in output and "at south." in output
    assert "too short to tell whether any model is better at north, south" in output


def test_a_classifier_that_finds_no_event_is_not_better():
    rng, frames = np.random.default_rng(0), {}
    for owner in "abc":
        inputs = rng.normal(size=(2000, 2))
        # The risk differs between rows, but never reaches 0.5, and events are not so rare that
        # the cut-off moves.
        is_event = rng.random(2000) < np.where(inputs[:, 0] > 0, 0.42, 0.06)
        frames[owner] = pl.DataFrame(
            {"is_exposed": 1.0 * (inputs[:, 0] > 0), "noise": inputs[:, 1], "event": 1 * is_event}
        )
    run = skerry.run(frames, task="classify", target="event", model="linear", refit=False)
    for result in run.findings.owner_results.values():
        (verdict,) = result.naive_verdicts
        assert verdict.low > 0 and verdict.verdict == "no clear difference"
    cautions = verdicts.build_context(ReportView(run.findings))["cautions"]
    assert any("finds none of the" in text and text.endswith("at a, b, c.") for text in cautions)


def test_a_test_set_without_events_gets_no_interval():
    rng, frames = np.random.default_rng(0), {}
    for owner, rate in {"a": 0.3, "b": 0.3, "c": 0.3, "quiet": 0}.items():
        frames[owner] = pl.DataFrame({"x": rng.normal(size=300), "y": 1 * (rng.random(300) < rate)})
    run = skerry.run(frames, task="classify", target="y", model="linear", refit=False)
    assert run.verdicts.filter(owner="quiet")["verdict", "low"].row(0) == (
        "no clear difference",
        None,
    )


@pytest.mark.parametrize("settings", [FORECAST_SETTINGS, {"task": "impute", "target": "temp"}])
def test_site_scores_match_the_predictions(settings):
    frame = pl.concat(
        make_station(seed, end=300).with_columns(place=pl.lit(f"s{seed}")) for seed in range(3)
    )
    run = skerry.run({"one": frame}, **settings, site="place", predictions=True, refit=False)
    errors = ((pl.col("naive", "federated") - pl.col("observed")) ** 2).mean().sqrt()
    expected = run.predictions.group_by("site").agg(errors).sort("site")
    assert run.site_scores["site"].to_list() == ["s0", "s1", "s2"]
    np.testing.assert_allclose(run.site_scores["naive", "federated"], expected.drop("site"), 1e-5)


def test_the_report_lists_the_worst_sites_and_warns_of_them(simulated_findings):
    federated = np.linspace(0.5, 0.9, 400)[:, None]
    federated[7] = 30
    errors = SiteErrors(
        sites=tuple(f"s{index}" for index in range(400)),
        federated=federated,
        naive=np.ones((400, 1)),
    )
    data = replace(simulated_findings.owner_results["north"].report_data, site_errors=errors)
    page = ParsedReport(replace_owner_results(simulated_findings, north={"report_data": data}))
    assert re.search(
        r"worse than the naive guess at [12] of 403 sites: s7 of north", page.text["verdict"]
    )
    assert page.rows["sites"][1][0] == "north, s7" and len(page.rows["sites"]) == 51
    assert not sites.build_site_tables(ReportView(simulated_findings))


def test_the_hubs_score_of_several_targets_does_not_depend_on_their_units():
    run = skerry.run(
        make_stations("a", "b", end=200), **FORECAST_SETTINGS | {"target": ["temp", "wind"]}
    )

    def compute_registry_scores(factors):
        run_result = run.findings.run_result
        scores = {"rmse": run_result.scores["rmse"] * np.array(factors)[:, None]}
        experiment = ExperimentResult(
            run_result=replace(run_result, scores=scores),
            pipeline=None,
            parameter_count=0,
            shared_parameter_count=0,
        )
        row = SimpleNamespace(scores=_compute_mean_scores(run.job, experiment))
        entry = RegistryEntry(row, SimpleNamespace(job=serialize_job(run.job, defaults=True)))
        assert entry.metric == "relative_rmse"
        return entry.scores

    scores = compute_registry_scores([1, 1])
    assert scores["naive"] == 1 > scores["federated"]
    assert compute_registry_scores([1, 100]) == pytest.approx(scores)
