"""`skerry compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich import box
from rich.table import Table
from rich.text import Text

from skerry.cli.options import add_setting_options
from skerry.cli.run import BooleanFlag
from skerry.config import Job
from skerry.config.deployment import DeploymentSettings

if TYPE_CHECKING:
    from skerry.report.ranking import Ranking, RankingRow

_RUN_ONLY_SETTINGS = {
    "data",
    "code",
    "beside",
    "contribution",
    "predictions",
    *DeploymentSettings.model_fields,
}
_MAX_ROW_COUNT = 40


@add_setting_options(Job, omit=_RUN_ONLY_SETTINGS)
def compare_variants(
    *paths: Path,
    vary: Annotated[list[str], Parameter(negative=(), json_list=False)],
    seeds: int = 1,
    baselines: bool = True,
    overwrite: BooleanFlag = False,
    **settings: Any,
) -> None:
    """Train every combination of some settings on the same data, and rank them on validation.

    After Ctrl-C, the same command goes on from the last finished round.

    Args:
        paths: Files or folders of data, after a job.toml if there is one.
        vary: A setting and its values, as in method=fedavg,scaffold. Repeat it for more settings.
        seeds: How many seeds to train each variant with.
        baselines: Also train the best variant alone and pooled.
        overwrite: Replace the comparison that is already in the --out folder.
    """
    from skerry.pipeline.compare import execute_comparison
    from skerry.pipeline.variants import parse_parameter_grid

    grid = parse_parameter_grid(vary)
    comparison, directory = execute_comparison(
        paths, None, settings, grid, seeds, baselines, overwrite, always_save=True
    )
    assert directory
    _print_ranking(comparison.ranking, directory)


def _print_ranking(ranking: Ranking, directory: Path) -> None:
    from skerry.cli.verdicts import create_console, sanitize_text
    from skerry.report.ranking import build_ranking_rows

    console = create_console()
    if len(ranking.groups) > 1:
        console.print("Not all were scored on the same values, so compare only within a table.")
    for group in ranking.groups:
        metric = group[0].ranking_metric.upper()
        for target_index, target in enumerate(group[0].job.target):
            console.print()
            console.print(f"{sanitize_text(target)}: {metric}, ranked on validation")
            console.print(_build_ranking_table(build_ranking_rows(group, target_index)))
    for variant in ranking.failed_variants:
        message = sanitize_text(f"{variant.name} failed. {variant.failure_message}")
        console.print(message, style="red")
    console.print(f"\nReport: {directory / 'report.html'}", soft_wrap=True)
    console.print(f"To train the best: skerry run {directory / 'job.toml'}", soft_wrap=True)


def _build_ranking_table(rows: list[RankingRow]) -> Table:
    from skerry.cli.verdicts import sanitize_text
    from skerry.report.templating import format_number

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("variant", overflow="fold")
    for name in ("validation", "test", "rounds", "MB", "seconds"):
        table.add_column(name, justify="right", no_wrap=True)

    def format_scores(row: RankingRow) -> list[str]:
        return [
            format_number(summary.mean)
            + (f" ±{summary.standard_deviation:.2g}" if summary.standard_deviation else "")
            for summary in map(row.summarize_ranking_metric, ("valid", "test"))
        ]

    ranked_rows = [row for row in rows if row.rank]
    for row in ranked_rows[:_MAX_ROW_COUNT]:
        costs = row.variant.mean_costs
        cost_cells = f"{costs.rounds:.0f}", format_number(costs.bytes / 1e6), f"{costs.seconds:.1f}"
        table.add_row(Text(sanitize_text(row.variant.name)), *format_scores(row), *cost_cells)
    if len(ranked_rows) > _MAX_ROW_COUNT:
        table.add_row(f"and {len(ranked_rows) - _MAX_ROW_COUNT} more")
    table.add_section()
    for row in rows[len(ranked_rows) :]:
        table.add_row("the best, " * (row.setting != "naive") + row.setting, *format_scores(row))
    return table
