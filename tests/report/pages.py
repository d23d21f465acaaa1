"""Small synthetic runs, and a parser for their reports."""

from copy import replace
from datetime import datetime, timedelta
from html.parser import HTMLParser

import numpy as np
import polars as pl

import skerry
from skerry.federation import InProcessFederation
from skerry.pipeline import experiment, job_resolution
from skerry.pipeline.owner_evaluation import get_owner_output
from skerry.pipeline.run import Run
from skerry.report.page import render_report

FORECAST_SETTINGS = {"target": "temp", "horizon": 3, "lookback": 12, "model": "linear"}


def make_station(seed, columns=("temp", "wind"), start=0, end=600, step=timedelta(hours=1)):
    rng, ticks = np.random.default_rng(seed), np.arange(start, end)
    values = {name: 20 + 5 * np.sin(ticks / 3.82) + rng.normal(size=len(ticks)) for name in columns}
    return pl.DataFrame(
        {"time": [datetime(2024, 1, 1) + int(tick) * step for tick in ticks], **values}
    )


def make_stations(*names, **options):
    return {name: make_station(seed, **options) for seed, name in enumerate(names)}


def run_forecast(frames, **settings):
    return skerry.run(frames, **FORECAST_SETTINGS | settings).findings


def simulate_deployment(frames, absences=None, **settings):
    """Return the hub's findings and each node's, from an experiment without pooled training."""
    job = skerry.Job.of(**FORECAST_SETTINGS | settings)
    tables = job_resolution.read_job_dataset(job, frames).tables
    job = job_resolution.resolve_job(
        job, {name: table.get_schema() for name, table in tables.items()}
    )
    federation = InProcessFederation(
        {name: job_resolution.create_owner_dataset(job, table) for name, table in tables.items()}
    )
    result = experiment.run_experiment(job, federation)
    result = replace(result, run_result=replace(result.run_result, absences=absences or {}))
    nodes = {
        name: Run.from_results(job, result, {name: get_owner_output(owner)}).findings
        for name, owner in federation.members.items()
    }
    return Run.from_results(job, result, {}).findings, nodes


def replace_run_result(findings, **fields):
    return replace(findings, run_result=replace(findings.run_result, **fields))


def replace_owner_results(findings, **fields_by_owner):
    owner_results = {
        owner: replace(result, **fields_by_owner.get(owner, {}))
        for owner, result in findings.owner_results.items()
    }
    return replace(findings, owner_results=owner_results)


class ParsedReport(HTMLParser):
    """A rendered report: `text` and table `rows` by section id, and every element in `tags`."""

    def __init__(self, findings):
        super().__init__()
        self.html, self.text, self.rows, self.tags = render_report(findings), {}, {}, []
        self.headline, self._section, self._open_tags = "", None, []
        self.feed(self.html)
        assert not self._open_tags
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def find_row(self, section, name):
        """Return the remaining cells of the first row in `section` whose header cell is `name`."""
        rows = ([" ".join(cell.split()) for cell in row] for row in self.rows[section])
        return next(cells for first, *cells in rows if first == name)

    def list_chart_labels(self):
        return [attributes["aria-label"] for _, attributes in self.tags if "role" in attributes]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag not in ("meta", "link"):
            self._open_tags.append(tag)
        if tag == "section":
            self._section = dict(attrs)["id"]
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
        elif tag == "small":
            self.handle_data(" ")

    def handle_endtag(self, tag):
        assert self._open_tags.pop() == tag

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if "td" in self._open_tags or "th" in self._open_tags:
            self.rows[self._section][-1][-1] += data
        if "h1" in self._open_tags:
            self.headline += data
