"""Writing tables as CSV that a spreadsheet opens as text."""

from pathlib import Path
from typing import IO

import polars as pl


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Put a quote before any text that a spreadsheet would evaluate as a formula."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1"))


def write_csv(frame: pl.DataFrame, destination: Path | IO[bytes]) -> None:
    """Write `frame` with ISO 8601 times, and with formulas escaped in its cells and header."""
    header = escape_formulas(pl.DataFrame({"name": frame.columns}))["name"]
    frame = escape_formulas(frame).rename(dict(zip(frame.columns, header, strict=True)))
    is_utc = any(getattr(dtype, "time_zone", None) for dtype in frame.dtypes)
    frame.write_csv(destination, datetime_format="%Y-%m-%dT%H:%M:%S" + "Z" * is_utc)
