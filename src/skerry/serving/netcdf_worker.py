"""A subprocess that decodes one request's NetCDF to arrays, and cannot open files or sockets.

NetCDF-4 is HDF5, which follows links to other files, unpacks chunks of any size and is a large
parser in C. So a body is parsed only here, with RLIMIT_NOFILE at 0 and bounded memory.
Windows has no such limits, so there it is given only the classic formats, which have no links.
"""

import sys
from typing import Any

import netCDF4
import numpy as np

from skerry.storage.serialization import State, pack_state

MAX_VARIABLE_COUNT, MAX_DIMENSION_LENGTH = 200, 20_000
_CLASSIC_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_MAX_CPU_SECONDS = 30
_MEMORY_OVERHEAD_BYTES = 1 << 30  # for the interpreter and its libraries


def decode_netcdf(body: bytes, max_bytes: int) -> State:
    dataset = netCDF4.Dataset("body", memory=body)
    dataset.set_auto_maskandscale(False)
    # Text, such as expver, is of no use to a model.
    variables = {
        name: variable
        for name, variable in dataset.variables.items()
        if np.dtype(variable.dtype).kind in "fiu"
    }
    sizes = {
        "variables": (len(variables), MAX_VARIABLE_COUNT),
        "elements along a dimension": (
            max(map(len, dataset.dimensions.values()), default=0),
            MAX_DIMENSION_LENGTH,
        ),
        "bytes once unpacked": (
            sum(_compute_variable_size(variable) for variable in variables.values()),
            max_bytes,
        ),
    }
    for unit, (size, limit) in sizes.items():
        if size > limit:
            return {"too large": [unit, size, limit]}
    return {"variables": {name: _read_variable(variable) for name, variable in variables.items()}}


def _compute_variable_size(variable: Any) -> int:
    return int(np.prod(variable.shape, dtype=float)) * max(4, variable.dtype.itemsize)


def _read_variable(variable: Any) -> State:
    attrs = {key: variable.getncattr(key) for key in variable.ncattrs()}
    values = np.asarray(variable[...])
    return {
        "dims": list(variable.dimensions),
        "data": values.astype(values.dtype.newbyteorder("=")),
        "attrs": {
            key: value if isinstance(value, str) else np.asarray(value)
            for key, value in attrs.items()
            if isinstance(value, str) or np.asarray(value).dtype.kind in "fiu"
        },
    }


def _set_resource_limits(max_bytes: int) -> None:
    import resource

    limits = {
        "NOFILE": 0,
        "CORE": 0,
        "CPU": _MAX_CPU_SECONDS,
        "DATA": _MEMORY_OVERHEAD_BYTES + 4 * max_bytes,
    }
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))


def main() -> None:
    body, max_bytes = sys.stdin.buffer.read(), int(sys.argv[1])
    pack_state({"": np.zeros(1)})  # Trigger lazy imports while files can still be opened.
    try:
        _set_resource_limits(max_bytes)
    except ImportError:
        if not body.startswith(_CLASSIC_SIGNATURES):
            sys.stdout.buffer.write(pack_state({"classic only": True}))
            return
    sys.stdout.buffer.write(pack_state(decode_netcdf(body, max_bytes)))


if __name__ == "__main__":
    main()
