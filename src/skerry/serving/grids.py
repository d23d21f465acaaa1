"""NetCDF requests and responses for grid models."""

import os
import subprocess
import sys
from typing import Any

from fastapi import HTTPException

from skerry.data.grids import writer
from skerry.data.grids.fields import wrap_read_errors
from skerry.errors import SkerryError, require_dependency
from skerry.inference import grid_inference
from skerry.inference.predictor import Predictor
from skerry.serving.codecs import NETCDF_SIGNATURES
from skerry.serving.limits import MAX_DECOMPRESSION_RATIO, ServingLimits, enforce_size_limit
from skerry.storage.serialization import unpack_state

_WORKER_TIMEOUT_SECONDS = 120
# Python on Windows needs the last three to load sockets and to find the user's packages.
_INHERITED_PREFIXES = ("PYTHON", "LD_", "HOME", "SYSTEMROOT", "APPDATA", "USERPROFILE")


def predict_from_netcdf(
    predictor: Predictor, body: bytes, media_type: str, owner: str | None, limits: ServingLimits
) -> tuple[bytes, int]:
    """Return the forecast for `body` as NetCDF, and the number of input time steps."""
    require_dependency("xarray", "grid", "Serving a grid model")
    if not body.startswith(NETCDF_SIGNATURES):
        if "netcdf" in media_type.lower():
            raise SkerryError("The body is not NetCDF. Send one file, neither zipped nor GRIB.")
        raise HTTPException(
            415, f"This model takes NetCDF, with Content-Type {writer.NETCDF_MEDIA_TYPE}."
        )
    grid = grid_inference.read_initial_conditions(predictor.job, _decode_dataset(body, limits))
    forecast = predictor.forecast_grid(grid, owner)
    return writer.to_netcdf_bytes(forecast), len(grid.times)


def _decode_dataset(body: bytes, limits: ServingLimits) -> Any:
    import xarray

    max_bytes = int(MAX_DECOMPRESSION_RATIO * 1e6 * limits.max_body_mb)
    command = [sys.executable, "-P", "-m", "skerry.serving.netcdf_worker", str(max_bytes)]
    # The worker must find Python's packages, but must not inherit the server's secrets.
    environment = {
        key: value for key, value in os.environ.items() if key.startswith(_INHERITED_PREFIXES)
    }
    try:
        process = subprocess.run(
            command,
            input=body,
            capture_output=True,
            timeout=_WORKER_TIMEOUT_SECONDS,
            check=True,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        )
    except subprocess.SubprocessError:
        raise SkerryError(
            "The body cannot be read as NetCDF: it is damaged, cut short, or refers to other files."
        ) from None
    reply = unpack_state(process.stdout)
    if "classic only" in reply:
        raise HTTPException(
            415,
            "A server on Windows cannot isolate the NetCDF-4 parser. Send classic NetCDF, "
            'as from xarray\'s to_netcdf(format="NETCDF3_64BIT").',
        )
    if "too large" in reply:
        enforce_size_limit(*reply["too large"])
    with wrap_read_errors("The body"):
        for variable in reply["variables"].values():
            attrs = variable["attrs"].items()
            variable["attrs"] = {
                key: value if isinstance(value, str) else value[()] for key, value in attrs
            }
        variables = {
            name: (variable["dims"], variable["data"], variable["attrs"])
            for name, variable in reply["variables"].items()
        }
        return xarray.decode_cf(xarray.Dataset(variables))
