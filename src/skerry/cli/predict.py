"""`skerry predict`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from skerry.cli.options import add_setting_options
from skerry.cli.run import BooleanFlag
from skerry.config.reader_options import ReaderOptions
from skerry.data.files import JOB_ONLY_SETTINGS
from skerry.errors import SkerryError, collect_notes

_PathsOption = Annotated[list[Path] | None, Parameter(negative=())]
_NumbersOption = Annotated[list[str] | None, Parameter(negative=(), allow_leading_hyphen=True)]


@add_setting_options(ReaderOptions, omit={*JOB_ONLY_SETTINGS, "data_from"})
def write_predictions(
    run: Path,
    /,
    *paths: Path,
    out: Path | None = None,
    overwrite: BooleanFlag = False,
    hub: Path | None = None,
    model: str | None = None,
    nwp: _PathsOption = None,
    site_metadata: _PathsOption = None,
    quantiles: _NumbersOption = None,
    exceedance: _NumbersOption = None,
    as_of: str | None = None,
    **settings: Any,
) -> None:
    """Predict with a finished run. An owner gets its own model, anyone else the shared one.

    Args:
        run: The folder that `skerry run` wrote or, with --hub, the name of a model there.
        paths: Files or folders of data. A forecast starts from each site's latest value; an
            imputer fills their gaps.
        out: A .csv or .parquet file to write. A forecast may also be a briefing, as .html or
            .png, or CF NetCDF, as .nc. For grids, .nc or .zarr. Without it, CSV or NetCDF goes
            to standard output.
        overwrite: Replace --out even if it is not an unmodified output of this command.
        hub: The folder of any member's profile. The model's columns are sent to its hub.
        model: Your own copy of the run's code, as FILE.py:CLASS, to use without the sandbox.
        nwp: Files or directories with the newest NWP runs, for a model that was trained with NWP.
        site_metadata: The positions and attributes of sites that the model was not trained on.
        quantiles: Quantiles to predict in place of the run's, such as 0.1,0.5,0.9.
        exceedance: Thresholds in place of the run's. Each gets the probability of a higher value.
        as_of: Give what would have been issued at this time, such as 2024-03-01T06:00. No later
            observation or NWP run is read.
    """
    from skerry.cli import forecast_formats, output
    from skerry.cli.verdicts import sanitize_text
    from skerry.data.auxiliary_inputs import InputSources
    from skerry.inference.distribution_request import apply_distribution_request
    from skerry.inference.predictor import Predictor

    if not paths:
        raise SkerryError(f"Name the data to predict from, as in: skerry predict {run} new.csv")
    if hub:
        from skerry.client.hub_client import Client

        predictor: Any = Client(hub).model(str(run), **settings)
    else:
        predictor = Predictor.load(run, model)
        predictor = replace(predictor, job=predictor.job.replace(**settings))
    job = apply_distribution_request(predictor.job, quantiles, exceedance)
    command = f"predict ({job.task})"
    destination = output.validate_destination(
        out,
        (*paths, *(nwp or ()), *(site_metadata or ())),
        job.task == "grid",
        command=command,
        overwrite=overwrite,
        other_suffixes=forecast_formats.SUFFIXES if job.task == "forecast" else (),
    )
    suffix = destination.suffix if destination else ""
    predictions: Any
    with collect_notes() as notes:
        try:
            if job.task == "forecast" and suffix in forecast_formats.SUFFIXES:
                sources = InputSources(paths, nwp, site_metadata)
                predictions = forecast_formats.encode_forecasts(
                    predictor, job, sources, as_of, suffix, notes
                )
            elif job.task == "grid" and not (hub or nwp or site_metadata or as_of):
                from skerry.inference.grid_inference import read_initial_conditions

                until = job.data_until if settings.get("data_until") else None
                predictions = predictor.forecast_grid(read_initial_conditions(job, paths, until))
            else:
                predictions = predictor.predict(
                    paths,
                    nwp=nwp,
                    site_metadata=site_metadata,
                    quantiles=quantiles,
                    exceedance=exceedance,
                    as_of=as_of,
                )
        finally:  # A note, such as one on skipped rows, may explain an error.
            for note in notes:
                print(f"Note: {sanitize_text(note)}", file=sys.stderr)
    output.write_output(predictions, destination)
    if job.task == "impute":
        from skerry.tasks.impute.filling import summarize_imputation

        print(*map(sanitize_text, summarize_imputation(predictions)), sep="\n", file=sys.stderr)
