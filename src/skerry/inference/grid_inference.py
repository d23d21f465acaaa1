"""Reading the initial conditions of a grid forecast, and formatting it as a CF dataset."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.data import files
from skerry.data.grids import Grid, reader, writer
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.errors import SkerryError


def read_initial_conditions(job: Job, source: Any, until: datetime | None = None) -> Grid:
    """Return the newest steps before `until`, with only the model's channels and cells."""
    spec, notes = GridSpec(job), list[str]()
    # The job's span and levels selected the training data; here the model's needs apply.
    job = job.replace(data_from=None, data_until=until, levels=(), ignore=())
    variables = {"z", *(channel.variable for channel in (*spec.channels, *spec.statics))}
    fields = reader.open_fields(source, job, notes)
    fields = [field for field in fields if field.channels[0].variable in variables] or fields
    try:
        grid = reader.merge_fields(fields, job, notes)
        grid = spec.align_grid(grid.require_channels(spec.channels, spec.statics))
    except SkerryError as error:
        raise SkerryError(" ".join([f"Cannot predict: {error}", *notes[:3]])) from None
    return replace(grid, times=grid.times[-spec.history_steps :])


def build_forecast_dataset(grid: Grid, forecast: Any) -> Any:
    """Return an xarray dataset for the `forecast` that a grid task made from `grid`."""
    if np.isnan(forecast.values[:, 0]).all():
        raise SkerryError(
            f"Cannot predict: {grid.channel_names[0]} has no values at {forecast.origin}, the "
            "newest time. Start earlier with --data-until."
        )
    dataset = writer.build_cf_dataset(replace(grid, times=forecast.times), forecast.values)
    lead_hours = (forecast.times - forecast.origin) / np.timedelta64(1, "h")
    origin = np.datetime64(forecast.origin, "s")
    return dataset.assign_coords(
        forecast_reference_time=((), origin, {"standard_name": "forecast_reference_time"}),
        lead=("time", lead_hours, {"standard_name": "forecast_period", "units": "hour"}),
    )


def infer_grid_owner(grid: Grid) -> str:
    """Return the owner of all of the grid's files, or an empty string if they disagree."""
    timed_fields = (field for field in grid.fields if field.times is not None)
    owners = {field.owner or files.get_file_stem(Path(field.source)) for field in timed_fields}
    return owners.pop() if len(owners) == 1 else ""
