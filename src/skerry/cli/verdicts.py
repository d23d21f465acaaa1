"""The summary tables that a run prints when it finishes."""

from math import ceil
from pathlib import Path

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from skerry.data.resampling import Frequency
from skerry.evaluation.verdict import BETTER, WORSE
from skerry.pipeline.run import Run
from skerry.report import headline, skill_warnings
from skerry.report.findings import ALL_OWNERS, Findings
from skerry.report.view import ReportView
from skerry.tasks import get_task_capabilities

_MAX_OWNER_COUNT = 40
_MAX_NOTE_COUNT = 8
_MAX_LEAD_COUNT = 5
_VERDICT_STYLES = {BETTER: "green", WORSE: "red"}


def create_console() -> Console:
    """Return a console that prints text verbatim, and is wide enough for tables if redirected."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_run_summary(run: Run, directory: Path | None) -> None:
    findings, capabilities = run.findings, get_task_capabilities(run.job)
    console, view = create_console(), ReportView(findings, max_target_count=None)
    notes = [*findings.notes, *findings.run_result.statistics.notes]
    for note in notes[:_MAX_NOTE_COUNT]:
        console.print(sanitize_text(note), style="dim", soft_wrap=True)
    if len(notes) > _MAX_NOTE_COUNT:
        console.print(
            f"The report has {len(notes) - _MAX_NOTE_COUNT} more such notes.", style="dim"
        )
    for target in run.job.target:
        console.print()
        if capabilities.is_gridded:
            console.print(_build_lead_table(findings, target), "")
        console.print(_build_verdict_table(findings, target))
        if len(view.owners) > 1:
            console.print(
                f"{sanitize_text(headline.format_headline(view, [target]))}.",
                *headline.describe_other_verdicts(view, [target]),
                soft_wrap=True,
            )
        for sentence in skill_warnings.list_warnings(view, target):
            # The encoding of stdout may lack the report's minus sign.
            text = sanitize_text(sentence).replace("\N{MINUS SIGN}", "-")
            console.print(text, style="yellow", soft_wrap=True)
    if capabilities.is_gridded and len(findings.verdicts):
        console.print("Gains compare federated-own with alone: both start from the same fields.")
    if capabilities.loss_metric == "brier" and len(findings.verdicts):
        console.print("Gains judge the probabilities (root Brier score); AUC only their order.")
    if directory:
        console.print(f"\nReport: {directory / 'report.html'}", soft_wrap=True)


def _build_verdict_table(findings: Findings, target: str) -> Table:
    metric = get_task_capabilities(findings.job).metric
    scores = findings.scores.filter(pl.col("lead").is_null(), target=target, metric=metric)
    values = {
        (owner, setting): value
        for owner, setting, value in scores.select("owner", "setting", "value").rows()
    }
    settings = [name for name in findings.settings if name != "shared"]
    title = f"{sanitize_text(target)}: {metric.upper()} on the test rows"
    table = _create_table(title, "owner", [*settings, "gain"])
    table.add_column("verdict")

    def add_owner_row(owner: str, *extra_cells: str | Text) -> None:
        cells = (_format_number(values.get((owner, setting))) for setting in settings)
        table.add_row(Text(sanitize_text(owner)), *cells, *extra_cells)

    verdicts = findings.verdicts.filter(target=target)
    for owner, verdict, gain in verdicts.head(_MAX_OWNER_COUNT)["owner", "verdict", "gain"].rows():
        gain_text = "" if gain is None else "< -100%" if gain < -1 else f"{gain:+.1%}"
        add_owner_row(owner, gain_text, Text(verdict, _VERDICT_STYLES.get(verdict, "")))
    if len(verdicts) > _MAX_OWNER_COUNT:
        table.add_row(f"and {len(verdicts) - _MAX_OWNER_COUNT} more")
    table.add_section()
    add_owner_row(ALL_OWNERS)
    return table


def _build_lead_table(findings: Findings, target: str) -> Table:
    scores = findings.scores.drop_nulls("lead").filter(
        owner=ALL_OWNERS, target=target, metric="rmse"
    )
    values = {
        (lead, setting): value
        for lead, setting, value in scores.select("lead", "setting", "value").rows()
    }
    settings = [name for name in findings.settings if name != "shared"]
    table = _create_table(f"{sanitize_text(target)}: RMSE over the whole domain", "lead", settings)
    leads = sorted({lead for lead, _ in values})
    step = Frequency.parse(findings.job.every or "")
    for lead in leads[::-1][:: max(1, ceil(len(leads) / _MAX_LEAD_COUNT))][::-1]:
        table.add_row(
            str(Frequency(lead * step.months, lead * step.fixed)),
            *(_format_number(values.get((lead, setting))) for setting in settings),
        )
    return table


def _create_table(title: str, label_column: str, numeric_columns: list[str]) -> Table:
    table = Table(
        title=Text(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
    )
    table.add_column(label_column, overflow="fold")
    for name in numeric_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def sanitize_text(text: str) -> str:
    """Replace unprintable characters in `text`, which could inject terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)
