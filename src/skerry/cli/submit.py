"""skerry submit, runs, watch, cancel and resume."""

import sys
from pathlib import Path
from typing import Annotated, cast

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from skerry.cli import verdicts
from skerry.cli.members import HubOption
from skerry.client.hub_client import Client
from skerry.config import Job
from skerry.errors import format_list
from skerry.pipeline.progress import describe_phase
from skerry.pipeline.run import validate_run_directory
from skerry.protocol.messages import RunProgress, sanitize_text

OutputDirectoryOption = Annotated[
    Path | None, Parameter(help="The folder to write the run to. By default runs/ID.")
]
OverwriteOption = Annotated[
    bool, Parameter(negative=(), help="Replace a run that is in that folder.")
]

_STATUS_LABELS = {"checking": "Checking the owners' columns", "approving": "Asking for approval"}


def submit_job(
    job: Path,
    /,
    *,
    hub: HubOption,
    out: OutputDirectoryOption = None,
    overwrite: OverwriteOption = False,
    wait: bool = True,
) -> None:
    """Run a job across a hub's nodes.

    Parameters
    ----------
    job
        A job.toml, such as the one that `skerry run` wrote. Its data and out stay here.
    wait
        Wait for the result. Else print the run's id, for `skerry watch`.
    """
    settings = Job.read(job)
    if out := out or settings.out:
        validate_run_directory(out, overwrite)
    run_id = Client(hub).submit(settings)
    if wait:
        print(f"Submitted. If you leave: skerry watch {run_id} --hub {hub}", file=sys.stderr)
        watch_run(run_id, hub=hub, out=out, overwrite=overwrite)
    else:
        print(run_id)


def watch_run(
    run: str,
    /,
    *,
    hub: HubOption,
    out: OutputDirectoryOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Follow a run to its end, and save its shared model and summed scores."""
    out = out or Path("runs", run)
    validate_run_directory(out, overwrite)
    client, console, last_message = Client(hub), Console(stderr=True), ""
    with console.status("") as spinner:

        def print_progress(progress: RunProgress) -> None:
            nonlocal last_message
            spinner.update(Text(_format_progress(progress)))
            message = _format_progress(progress, brief=progress.status != "approving")
            if not console.is_terminal and message != last_message:
                last_message = message
                print(message, file=sys.stderr)

        client.watch(run, print_progress)
    result = client.result(run)
    verdicts.print_run_summary(result, result.save(out, overwrite=overwrite))
    print("Each owner's own verdict and model are on its node.")
    print(f"To find the shared model, which the hub serves: skerry models --hub {hub}")


def list_runs(*, hub: HubOption) -> None:
    """List your runs on a hub, the newest first."""
    for progress in Client(hub).runs():
        targets = cast(list[str], progress.job["target"])
        description = f"{progress.job.get('model', Job().model)} for {format_list(targets)}"
        timestamp = f"{progress.submitted.astimezone():%Y-%m-%d %H:%M}"
        line = f"{progress.id}  {timestamp}  {progress.author}: {description}."
        print(sanitize_text(f"{line} {_format_progress(progress)}"))


def cancel_run(run: str, /, *, hub: HubOption) -> None:
    """End a run for good."""
    Client(hub).cancel(run)
    print(f"Run {run} is cancelled.")


def resume_run(run: str, /, *, hub: HubOption) -> None:
    """Put a paused run back in the queue. It goes on from its last round."""
    Client(hub).resume(run)
    print(f"Run {run} goes on. To follow it: skerry watch {run} --hub {hub}")


def _format_progress(progress: RunProgress, *, brief: bool = False) -> str:
    text = _STATUS_LABELS.get(progress.status, progress.status.capitalize())
    if progress.status == "running" and progress.stage not in ("", "census"):
        text = describe_phase(progress.stage)
        if progress.rounds > 1 and not brief:
            text += f", round {progress.round} of at most {progress.rounds}"
    if progress.waiting_for and progress.waited > (10 if brief else 1):
        text += f", waiting for {format_list(progress.waiting_for)}"
    return sanitize_text(f"{text}. {progress.reason}".strip())
