"""Progress bars for the phases of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from skerry.federation import ProgressCallback, ProgressEvent

_PHASE_LABELS = {
    "split": "Agreeing on the split",
    "comparison": "Comparing with earlier runs",
    "statistics": "Checking the data",
    "pretraining": "Training on public data",
    "federated": "Training together",
    "personalization": "Personalising",
    "pooled": "Training on pooled data",
    "alone": "Training each owner alone",
    "scoring": "Scoring",
    "contribution": "Leaving out each owner",
    "memorization": "Checking what the model gives away",
    "refit": "Fitting on all rows",
}
_FOLD_PHASE_PREFIX = "Fold "


def format_fold_phase(fold: int, fold_count: int) -> str:
    return f"{_FOLD_PHASE_PREFIX}{fold + 1} of {fold_count}"


def describe_phase(phase: str) -> str:
    """Return the label of `phase`. Any other phase is named after the method or variant in it."""
    if phase.startswith(_FOLD_PHASE_PREFIX):
        return phase
    return _PHASE_LABELS.get(phase, f"Training: {phase}")


@contextmanager
def show_progress(console: Console | None = None) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar for each phase, in a terminal or a notebook."""
    console = console or Console(stderr=True)
    columns = (
        SpinnerColumn(finished_text="✓"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    is_visible = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not is_visible) as bars:

        def update_progress(event: ProgressEvent) -> None:
            if event.phase is None:
                return
            label, completed, total = (
                describe_phase(event.phase),
                event.completed_rounds,
                event.max_rounds,
            )
            if not bars.tasks or bars.tasks[-1].description != label:
                if label.startswith(_FOLD_PHASE_PREFIX):  # Show only the current fold's bars.
                    for task_id in bars.task_ids:
                        bars.remove_task(task_id)
                if bars.tasks:
                    bars.update(bars.task_ids[-1], completed=1, total=1, detail="")
                bars.add_task(label, total=None, detail="")
            if completed < total:
                detail = (event.owner or "") + f" round {completed + 1}" * (total > 1)
                bars.update(
                    bars.task_ids[-1], completed=completed, total=total, detail=detail.strip()
                )

        yield update_progress
