"""`skerry run` and `skerry demo`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from skerry.cli.options import add_setting_options
from skerry.config import Job

BooleanFlag = Annotated[bool, Parameter(negative=(), show_default=False)]


@add_setting_options(Job, omit={"data", "code"})
def run_job(*paths: Path, overwrite: BooleanFlag = False, **settings: Any) -> None:
    """Train across owners on this machine, and tell each whether joining beat training alone.

    After Ctrl-C, the same command goes on from the last finished round.

    Args:
        paths: Files or folders of data, after a job.toml if there is one.
        overwrite: Replace the run that is already in the --out folder.
    """
    from skerry.cli.verdicts import print_run_summary
    from skerry.pipeline.simulation import build_job_and_source, execute_simulation

    job, source = build_job_and_source(paths, None, settings)
    print_run_summary(*execute_simulation(job, source, overwrite=overwrite, always_save=True))


def run_demo(*, out: Path | None = None, overwrite: BooleanFlag = False) -> None:
    """Forecast the temperature at New York's three airports a day ahead, from real data of 2013.

    Args:
        out: The folder to write the run to. By default a new one under runs/.
        overwrite: Replace the run that is already in that folder.
    """
    weather = Path(str(files("skerry") / "demo" / "nyc-weather"))
    run_job(weather, target="temp", horizon="24h", out=out, overwrite=overwrite)
