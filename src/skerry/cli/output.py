"""Writing a command's table or fields to a file or to standard output."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl

from skerry.data.grids import writer
from skerry.errors import SkerryError
from skerry.pipeline.csv_export import write_csv
from skerry.pipeline.output_file import OutputFile


def validate_destination(
    out: Path | None,
    paths: Sequence[Path],
    grid: bool = False,
    *,
    command: str,
    overwrite: bool = False,
    other_suffixes: Sequence[str] = (),
) -> OutputFile | None:
    """Check, before any work is done, that `out` can be written and may be replaced.

    Return the destination for `write_output`, which is None for standard output.
    """
    suffixes = writer.GRID_OUTPUT_SUFFIXES if grid else (".csv", ".parquet", *other_suffixes)
    destination = OutputFile(out, command, overwrite, paths) if out else None
    if destination and _is_stream(destination.path) and destination.suffix != ".zarr":
        return destination
    if (destination.suffix not in suffixes) if destination else grid and sys.stdout.isatty():
        raise SkerryError(
            f"Cannot write {out or 'fields to a terminal'}: give --out a name that ends in "
            f"{' or '.join(suffixes)}."
        )
    if destination:
        with _translate_errors(destination):
            destination.validate_path()
    return destination


def write_output(data: Any, destination: OutputFile | None) -> None:
    """Write a Polars frame, an xarray dataset or bytes to `destination`, or else to stdout."""
    with _translate_errors(destination):
        if destination is None:
            _write_stream(data, "", sys.stdout.buffer)
        elif _is_stream(destination.path):
            with destination.path.open("ab") as stream:
                _write_stream(data, destination.suffix, stream)
        else:
            destination.write_atomically(partial(_write_file, data, destination.suffix))


def _write_file(data: Any, suffix: str, path: Path) -> None:
    if isinstance(data, pl.DataFrame | bytes):
        with path.open("wb") as file:
            _write_stream(data, suffix, file)
    else:
        writer.write_dataset(data, path, suffix)


def _write_stream(data: Any, suffix: str, stream: IO[bytes]) -> None:
    if isinstance(data, bytes):
        stream.write(data)
    elif not isinstance(data, pl.DataFrame):
        stream.write(writer.to_netcdf_bytes(data))
    elif suffix == ".parquet":
        data.write_parquet(stream)
    else:
        write_csv(data, stream)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or stdout, which a rename must not replace."""
    try:
        is_standard_output = os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        is_standard_output = False
    return is_standard_output or path.is_fifo() or path.is_char_device()


@contextmanager
def _translate_errors(destination: OutputFile | None) -> Iterator[None]:
    try:
        yield
    # Polars and netCDF4 report a full disk with their own exception types.
    except (OSError, pl.exceptions.ComputeError, RuntimeError) as error:
        name = destination.path if destination else "to standard output"
        reason = getattr(error, "strerror", None) or error
        raise SkerryError(f"Cannot write {name}: {reason}.") from None
