import copy
import re
from collections import Counter

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.pages import (
    ParsedReport,
    make_station,
    make_stations,
    replace_owner_results,
    replace_run_result,
    run_forecast,
    simulate_deployment,
)

from skerry.evaluation.verdict import COMPARED_VERDICTS, Verdict
from skerry.report import headline, verdicts
from skerry.report.templating import format_number
from skerry.report.view import ReportView

VERDICT_BY_CODE = {
    "b": Verdict(verdict="better", gain=0.1, low=0.05, high=0.15),
    "w": Verdict(verdict="worse", gain=-3.0, low=-5.0, high=-1.0),
    "u": Verdict(verdict="no clear difference", gain=0.01, low=-0.0001, high=0.02),
    "f": Verdict(verdict="no clear difference", gain=0.2),
    "n": Verdict(verdict="not tested"),
    "c": Verdict(verdict="not compared"),
}


def replace_verdicts(findings, codes):
    """Return `findings` with each owner's verdict set by its character in `codes`."""
    fields_by_owner = {
        owner: {"verdicts": (VERDICT_BY_CODE[code],)}
        for owner, code in zip(findings.owner_results, codes, strict=True)
    }
    return replace_owner_results(findings, **fields_by_owner)


def get_rmse(findings, owner, setting):
    rows = findings.scores.filter(pl.col("lead").is_null(), owner=owner, setting=setting)
    return rows.filter(metric="rmse")["value"].item()


def test_each_owner_has_its_verdict_and_the_scores_of_the_run(simulated_findings):
    page = ParsedReport(simulated_findings)
    for owner, verdict in simulated_findings.verdicts.select("owner", "verdict").rows():
        verdict_text, _, _, *scores = page.find_row("verdict", owner)
        assert verdict_text.startswith(verdict)
        if owner not in ("early", "late"):
            expected = [
                get_rmse(simulated_findings, owner, setting)
                for setting in simulated_findings.settings
            ]
            assert list(map(float, scores)) == pytest.approx(expected, rel=1e-3)
    assert page.find_row("verdict", "early")[0] == "not tested"
    verdict_text, _, _, *scores = page.find_row("verdict", "late")
    assert verdict_text == "not compared"
    assert scores[simulated_findings.settings.index("alone")] == format_number(None)


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("bbbbb", "Joining: better for 5 owners, worse for 0, no clear difference for 0"),
        ("bbwun", "Joining: better for 2 owners, worse for 1, no clear difference for 1"),
        ("uuwwc", "Joining: better for 0 owners, worse for 2, no clear difference for 2"),
        ("uuffn", "Joining made no clear difference for 4 owners"),
        ("ccccn", "Each tested owner had too few rows to train alone, so joining is not compared"),
        ("nnnnn", "There were no rows to test on"),
    ],
)
def test_the_headline_counts_the_verdicts(simulated_findings, codes, expected):
    assert ParsedReport(replace_verdicts(simulated_findings, codes)).headline == expected


@given(st.text("bwufnc", min_size=5, max_size=5))
def test_the_summary_counts_every_verdict(simulated_findings, codes):
    context = verdicts.build_context(ReportView(replace_verdicts(simulated_findings, codes)))
    summary = " ".join([context["headline"], *context["summary_sentences"]])
    for prefix, code in {
        "better for": "b",
        "worse for": "w",
        "Not compared:": "c",
        "Not tested:": "n",
    }.items():
        match = re.search(rf"{prefix} (\d)", summary)
        assert (int(match[1]) if match else 0) == codes.count(code)


def test_an_interval_that_just_crosses_zero_shows_that_it_does(simulated_findings):
    page = ParsedReport(replace_verdicts(simulated_findings, "ufuuu"))
    first, second, *_ = simulated_findings.owner_results
    assert page.find_row("verdict", first)[2] == "+1.0% \N{MINUS SIGN}0.0% to +2.0%"
    assert page.find_row("verdict", second)[2] == "+20.0% too few tests to tell"


def test_a_model_that_loses_to_naive_is_named_even_where_joining_helped(simulated_findings):
    assert "does not beat" not in ParsedReport(simulated_findings).find_row("verdict", "north")[0]
    scores = copy.deepcopy(simulated_findings.owner_results["north"].scores)
    scores["rmse"][simulated_findings.run_result.settings.index("naive")] = 0.01
    page = ParsedReport(
        replace_owner_results(
            replace_verdicts(simulated_findings, "bbbbb"), north={"scores": scores}
        )
    )
    assert re.search(r"does not beat the naive guess at [^.]*north", page.text["verdict"])
    assert page.find_row("verdict", "north")[0] == "better does not beat naive"


@pytest.mark.parametrize(
    ("coverage", "miscalibration"),
    [(0.74, "too narrow"), (0.75, None), (0.85, None), (0.86, "too wide")],
)
def test_coverage_outside_75_to_85_percent_adds_a_warning(
    simulated_findings, coverage, miscalibration
):
    means = simulated_findings.run_result.scores
    means = means | {"coverage_80": means["coverage_80"] * 0 + coverage}
    page = ParsedReport(replace_run_result(simulated_findings, scores=means))
    coverage_text, _, calibration = page.find_row("intervals", "temp")
    assert coverage_text == f"{coverage:.1%}" and calibration.startswith(
        miscalibration or "about right"
    )
    assert (f"interval for temp is {miscalibration}" in page.text["verdict"]) == bool(
        miscalibration
    )


def test_one_owner_gets_no_verdict():
    page = ParsedReport(run_forecast(make_stations("solo"), horizon=1))
    assert page.headline == "There is one owner, so nobody to join"
    assert "verdict" not in page.rows and "leads" not in page.text


def test_a_hub_shows_the_mean_and_a_node_its_own_owner():
    hub, nodes = simulate_deployment(make_stations("north", "south", "east"), absences={"south": 4})
    page = ParsedReport(hub)
    counts = Counter(node.verdicts["verdict"].item() for node in nodes.values())
    assert +headline.count_verdicts(ReportView(hub), ["temp"]) == counts
    assert page.headline.startswith("Joining") and "its own node" in page.text["verdict"]
    assert format_number(get_rmse(hub, "all", "federated")) in page.text["verdict"]
    assert "pooled" not in page.text["verdict"] and "forecasts" not in page.text
    assert (
        page.find_row("traffic", "south")[1] == "4"
        and page.find_row("traffic", "north")[1] == "none"
    )
    assert "went on without south" in page.text["verdict"]

    page = ParsedReport(nodes["east"])
    assert "east" in page.headline
    assert format_number(get_rmse(nodes["east"], "east", "federated")) in page.find_row(
        "verdict", "east"
    )
    assert format_number(get_rmse(hub, "all", "federated")) in page.find_row(
        "verdict", "Mean over all owners"
    )
    assert page.text["traffic"].startswith("What left east")


def test_a_hub_claims_no_gain_from_a_lower_mean_error():
    hub, nodes = simulate_deployment(make_stations("north", "south", "east", end=120))
    assert {node.verdicts["verdict"].item() for node in nodes.values()} == {"no clear difference"}
    scores = copy.deepcopy(hub.run_result.scores)
    scores["rmse"][hub.run_result.settings.index("federated")] *= 0.5
    context = verdicts.build_context(ReportView(replace_run_result(hub, scores=scores)))
    assert context["headline"] == "Joining made no clear difference for 3 owners"
    assert any(
        "too short to tell" in text and "at 3 owners" in text for text in context["cautions"]
    )


def test_a_hub_gets_no_verdicts_or_mean_of_alone_from_too_few_owners():
    frames = make_stations("north", "south") | {"late": make_station(3, start=490)}
    hub, nodes = simulate_deployment(frames)
    assert not any(hub.run_result.verdict_counts[name].any() for name in COMPARED_VERDICTS)
    assert "alone" not in hub.scores["setting"]
    own_scores = [get_rmse(node, owner, "federated") for owner, node in nodes.items()]
    assert get_rmse(hub, "all", "federated") == pytest.approx(sum(own_scores) / 3)
    assert ParsedReport(hub).headline == "The verdicts stay with the owners"
    assert ParsedReport(nodes["late"]).headline.startswith("late had too few rows to train alone")


def test_a_private_job_states_its_budget_and_its_hub_has_no_scores():
    pytest.importorskip("torch")
    privacy_settings = {"privacy": "example", "epsilon": 3, "rounds": 2, "bounds": ["temp=0:40"]}
    split_dates = {"valid_from": "2024-01-18", "test_from": "2024-01-21"}
    hub, nodes = simulate_deployment(
        make_stations("north", "south", "east"), model="mlp", **privacy_settings, **split_dates
    )
    page = ParsedReport(hub)
    assert page.headline == "The scores stay with the owners"
    assert "each single example, with ε = 2.9" in page.text["verdict"]
    assert "scores" not in page.text and "test from 2024-01-21" in page.text["data"]
    page = ParsedReport(nodes["east"])
    assert "not covered" in page.text["verdict"] and "Mean over" not in page.text["verdict"]
