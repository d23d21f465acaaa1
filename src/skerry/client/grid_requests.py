"""Calling a served grid model."""

import io
from typing import Any

from skerry.client.connection import HubConnection
from skerry.config import Job
from skerry.data.grids import writer
from skerry.errors import warn_user
from skerry.inference import grid_inference
from skerry.protocol.models import ModelSchema, decode_notes_header


def request_grid_forecast(
    connection: HubConnection, path: str, schema: ModelSchema, job: Job, source: Any
) -> Any:
    """Return the served forecast. Only the newest steps of the model's channels are sent."""
    grid = grid_inference.read_initial_conditions(job, source, job.data_until)
    fields = writer.build_cf_dataset(grid, grid.read_frames(slice(None)), grid.read_static_fields())
    owner = grid_inference.infer_grid_owner(grid)
    response = connection.send_request(
        "POST",
        f"{path}/predict",
        params={
            "version": schema.version,
            **({"owner": owner} if owner in schema.personal else {}),
        },
        headers={"Content-Type": writer.NETCDF_MEDIA_TYPE},
        content=writer.to_netcdf_bytes(fields),
    )
    for note in decode_notes_header(response.headers):
        warn_user(note)
    import xarray  # `read_initial_conditions` has already checked that it is installed.

    return xarray.load_dataset(io.BytesIO(response.content), engine="scipy")
