import html
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import replace

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.pages import ParsedReport, make_stations, replace_run_result, run_forecast

from skerry.evaluation.verdict import Verdict
from skerry.report import charts
from skerry.report.page import render_report


def test_names_are_escaped(special_name_findings):
    page = ParsedReport(replace(special_name_findings, notes=("<script>note</script>",)))
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert page.find_row("verdict", "<script>alert(1)</script>")
    for owner in special_name_findings.owner_results:
        for target in special_name_findings.job.target:
            assert f"{owner}: {target}" in page.text["forecasts"]
            assert f"Forecast and observed {target} at {owner}" in page.list_chart_labels()
    assert page.find_row("inputs", "{{ 7 * 7 }} 温度 %s")
    assert "<script>note</script>" in page.text["notes"]


def test_the_page_has_no_external_references(simulated_findings):
    page = ParsedReport(simulated_findings)
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    links = re.findall(r'(?:href="|src="|url\()([^")]*)', page.html)
    assert links and set(links) <= {"data:,", *(f"#{element_id}" for element_id in ids)}


def test_the_page_is_the_same_from_any_thread_and_any_matplotlib_style(
    simulated_findings, special_name_findings
):
    expected = render_report(simulated_findings)
    with mpl.rc_context({"text.usetex": True, "lines.linewidth": 9}), ThreadPoolExecutor() as pool:
        first, _, second = pool.map(
            render_report, [simulated_findings, special_name_findings, simulated_findings]
        )
        assert mpl.rcParams["lines.linewidth"] == 9
    assert first == second == expected


def test_very_many_owners_make_a_bounded_page_that_keeps_the_worst(simulated_findings):
    result = simulated_findings.owner_results["north"]
    verdict = Verdict(verdict="worse", low=-1.0, high=-0.0001)
    owner_results = {
        f"o{index}": replace(result, verdicts=(replace(verdict, gain=-index / 1e4),))
        for index in range(1500)
    }
    findings = replace_run_result(simulated_findings, owners=tuple(owner_results))
    page = ParsedReport(replace(findings, owner_results=owner_results, notes=("note",) * 5000))
    assert len(page.html) < 2e6 and len(page.list_chart_labels()) < 40
    assert page.find_row("verdict", "o1499") and "1000 of 1,500 owners" in page.text["verdict"]


@pytest.mark.parametrize(("target_count", "horizon"), [(17, 2), (1, 720)])
def test_many_targets_and_long_horizons_make_a_bounded_page(target_count, horizon):
    targets = [f"t{i}" for i in range(target_count)]
    frames = make_stations("north", "south", columns=targets, end=200 + 6 * horizon)
    page = ParsedReport(
        run_forecast(frames, target=targets, horizon=horizon, lookback=2, refit=False)
    )
    assert len(page.html) < 1e6
    assert all(
        f"Forecast and observed {target} at north" in page.list_chart_labels() for target in targets
    )


@pytest.mark.filterwarnings("error")
@given(st.floats(-4, 4.5))
def test_any_time_range_gets_one_to_seven_ticks(exponent):
    days = 19_700 + np.array([0, 10**exponent])
    svg = charts.render_chart(lambda axes: axes.plot(days, [0, 1]), "a chart", "time")
    assert 1 <= svg.count("text-anchor: middle") <= 7


@given(st.lists(st.floats(width=32), min_size=1, max_size=8), st.integers(1, 400), st.booleans())
def test_any_numbers_can_be_drawn(values, repeats, from_zero):
    y = np.repeat(values, repeats)
    svg = charts.render_line_chart(
        np.arange(len(y)), {"federated": y}, "a chart", from_zero=from_zero
    )
    assert svg.endswith("</svg>") and "nan" not in svg and len(svg) < 40_000


@pytest.mark.parametrize("width", [360, 1100])
def test_the_page_has_no_horizontal_overflow(special_name_findings, tmp_path, width):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    page = html.escape(render_report(special_name_findings).replace("<details", "<details open"))
    script = (
        "const e = this.contentDocument.documentElement; out.append(e.scrollWidth-e.clientWidth)"
    )
    frame = f'<p id="out"></p><iframe width="{width}" onload="{script}" srcdoc="{page}"></iframe>'
    (tmp_path / "frame.html").write_text(f'<meta charset="utf-8">{frame}', encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    process = subprocess.run([*command, tmp_path / "frame.html"], capture_output=True, timeout=120)
    assert b'<p id="out">0</p>' in process.stdout
