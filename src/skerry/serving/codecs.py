"""Decoding request bodies and encoding predictions. A body is never treated as a path."""

import io
from collections.abc import Collection, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import polars as pl
from fastapi import HTTPException
from pydantic_core import from_json, to_json

from skerry.config import Job
from skerry.config.nwp import AUXILIARY_PATH_SETTINGS
from skerry.data import csv_reader, files, names, numbers, site_detection
from skerry.data.table import RawTable
from skerry.errors import SkerryError, format_list
from skerry.pipeline.csv_export import write_csv
from skerry.protocol.models import ARROW_MEDIA_TYPE
from skerry.serving.limits import (
    MAX_CELL_BYTES,
    MAX_CELLS_PER_ROW,
    MAX_COLUMN_COUNT,
    MAX_DECOMPRESSION_RATIO,
    ServingLimits,
    enforce_size_limit,
)

JSON_MEDIA_TYPE, CSV_MEDIA_TYPE = "application/json", "text/csv"
NETCDF_SIGNATURES = (b"CDF", b"\x89HDF")
"""The magic bytes of classic NetCDF and of NetCDF-4."""

ColumnTypes = Mapping[str, str]


def decode_rows(
    body: bytes, media_type: str, job: Job, column_types: ColumnTypes, limits: ServingLimits
) -> pl.DataFrame | RawTable:
    """Decode `body` to a DataFrame, or to a RawTable if it is delimited text.

    Sizes are checked against `limits` before memory is allocated.
    """
    media_type = media_type.partition(";")[0].strip().lower()
    if not body or body.isspace():
        raise SkerryError("The body is empty. Send rows as JSON, CSV or Arrow.")
    decoded: pl.DataFrame | RawTable
    if media_type == JSON_MEDIA_TYPE:
        decoded = frame = _convert_json_table(_parse_json(body, limits), limits)
    elif media_type in (CSV_MEDIA_TYPE, "text/plain", "text/tab-separated-values"):
        decoded = _decode_text(body, job, column_types, limits)
        frame = decoded.frame
    elif media_type.startswith("application/vnd.apache.arrow"):
        decoded = frame = _decode_arrow(body, limits)
    else:
        raise HTTPException(
            415, f"Set Content-Type to {JSON_MEDIA_TYPE}, {CSV_MEDIA_TYPE} or {ARROW_MEDIA_TYPE}."
        )
    if frame.is_empty():
        raise SkerryError("The body has no rows.")
    _validate_table_size(*frame.shape, limits)
    _validate_cell_sizes(frame)
    return decoded


def split_json_tables(
    body: bytes, media_type: str, limits: ServingLimits
) -> tuple[bytes, dict[str, pl.DataFrame]]:
    """Return the `rows` of a JSON object as a body, and its `nwp` and `site_metadata` tables."""
    has_key = any(b'"%s"' % name.encode() in body for name in AUXILIARY_PATH_SETTINGS)
    if not (has_key and media_type.lower().startswith(JSON_MEDIA_TYPE)):
        return body, {}
    payload = _parse_json(body, limits)
    if not isinstance(payload, dict) or "rows" not in payload:
        return body, {}
    if unknown := payload.keys() - {"rows", *AUXILIARY_PATH_SETTINGS}:
        raise SkerryError(
            f"Beside rows, the body takes nwp and site_metadata, not {format_list(sorted(unknown))}."
        )
    rows, tables = to_json(payload.pop("rows")), {}
    for name, value in payload.items():
        if value:
            with files.prefix_errors(name):
                tables[name] = _convert_json_table(value, limits)
                _validate_cell_sizes(tables[name])
    return rows, tables


def _validate_cell_sizes(frame: pl.DataFrame) -> None:
    for column in frame:
        if column.dtype == pl.String and int(column.str.len_bytes().max() or 0) > MAX_CELL_BYTES:  # type: ignore[arg-type]
            raise SkerryError(
                f"Column {column.name!r} has a cell of over {MAX_CELL_BYTES:,} bytes."
            )


def validate_numeric_columns(frame: pl.DataFrame, columns: Collection[str], job: Job) -> None:
    """Reject text in the numeric `columns`, which the file reader would treat as missing."""
    for column in frame:
        if column.name in columns and column.dtype == pl.String:
            for token in (
                column.filter(~column.str.contains(r"(?i)\d|^t(r|race)?$")).unique().sort()
            ):
                if not numbers.is_missing_token(token.strip()) and token not in job.missing:
                    raise SkerryError(
                        f"Column {column.name!r} holds text such as {token[:40]!r}, but the model "
                        "needs numbers there. Send null for a missing value."
                    )


def encode_predictions(frame: pl.DataFrame, accept: str) -> tuple[bytes, str]:
    """Return `frame` in the first supported format in `accept` (or JSON), and its media type."""
    buffer = io.BytesIO()
    media_type = min(
        (JSON_MEDIA_TYPE, CSV_MEDIA_TYPE, ARROW_MEDIA_TYPE),
        key=lambda candidate: (candidate not in accept, accept.find(candidate)),
    )
    if media_type == ARROW_MEDIA_TYPE:
        frame.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
    elif media_type == CSV_MEDIA_TYPE:
        write_csv(frame, buffer)
    else:
        columns = (
            column.dt.to_string("iso:strict") if column.dtype == pl.Datetime else column
            for column in frame
        )
        pl.DataFrame(list(columns)).write_json(buffer)
    return buffer.getvalue(), media_type


def _validate_table_size(row_count: int, column_count: int, limits: ServingLimits) -> None:
    enforce_size_limit("rows", row_count, limits.max_rows)
    enforce_size_limit("columns", column_count, MAX_COLUMN_COUNT)
    enforce_size_limit(
        "cells",
        row_count * column_count,
        max(MAX_COLUMN_COUNT, MAX_CELLS_PER_ROW * limits.max_rows),
    )


def _parse_json(body: bytes, limits: ServingLimits) -> Any:
    # Parsed JSON takes many times the body's memory, so estimate its size first.
    enforce_size_limit(
        "rows", body.count(b"{") + body.count(b"[") - MAX_COLUMN_COUNT, limits.max_rows
    )
    enforce_size_limit(
        "cells", body.count(b",") - MAX_COLUMN_COUNT, MAX_CELLS_PER_ROW * limits.max_rows
    )
    try:
        return from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise SkerryError(f"The body is not valid JSON: {error}.") from None


def _convert_json_table(payload: Any, limits: ServingLimits) -> pl.DataFrame:
    if isinstance(payload, dict) and list(payload) == ["rows"]:
        payload = payload["rows"]
    if isinstance(payload, dict) and not all(isinstance(value, list) for value in payload.values()):
        payload = [payload]
    if isinstance(payload, list) and all(isinstance(row, dict) for row in payload):
        column_names: dict[str, Any] = {}
        for row in payload:
            column_names |= row
        _validate_table_size(len(payload), len(column_names), limits)
        has_all_columns = len(column_names) > 1 and min(map(len, payload)) == len(column_names)
        cells = (
            map(itemgetter(*column_names), payload)
            if has_all_columns
            else (map(row.get, column_names) for row in payload)
        )
        payload = dict(zip(column_names, map(list, zip(*cells, strict=True)), strict=False))
    if not isinstance(payload, dict):
        raise SkerryError("Send a list of rows, each an object, or an object of columns.")
    if len(lengths := {len(cells) for cells in payload.values()}) > 1:
        raise SkerryError(f"The columns differ in length, from {min(lengths)} to {max(lengths)}.")
    _validate_table_size(max(lengths, default=0), len(payload), limits)
    return pl.DataFrame(
        [_build_series(name or "column_1", cells) for name, cells in payload.items()]
    )


def _build_series(name: str, cells: list[Any]) -> pl.Series:
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types & {list, dict}:
        raise SkerryError(f"Column {name!r} holds lists or objects, but cells must be scalars.")
    if cell_types == {bool}:
        return pl.Series(name, cells, pl.Boolean)
    if cell_types <= {float}:
        return pl.Series(name, cells, pl.Float64)
    if cell_types <= {int, float}:
        is_integer = cell_types == {int}
        series = pl.Series(name, cells, pl.Int64 if is_integer else pl.Float64, strict=False)
        if series.null_count() == cells.count(None):
            return series
    if cell_types != {str}:
        cells = [None if cell is None else str(cell) for cell in cells]
    return pl.Series(name, cells, pl.String)


def _decode_text(
    body: bytes, job: Job, column_types: ColumnTypes, limits: ServingLimits
) -> RawTable:
    row_count = max(body.count(b"\n"), body.count(b"\r"))
    enforce_size_limit("rows", row_count - csv_reader.SAMPLE_ROW_COUNT, limits.max_rows)
    # Short rows are padded to the longest, so the byte count does not bound the cell count.
    lines = body.splitlines()
    separators = {b",", b";", b"\t", b"|", b" ", (job.separator or ",").encode()}
    longest = max(lines, key=len)
    if len(longest) * row_count > MAX_CELLS_PER_ROW * limits.max_rows:
        long_lines = [
            line for line in lines if len(line) * row_count > MAX_CELLS_PER_ROW * limits.max_rows
        ]
        column_count = max(line.count(separator) for line in long_lines for separator in separators)
        _validate_table_size(min(row_count, limits.max_rows), column_count, limits)
    raw_table = RawTable("data", job)
    if (frame := _decode_simple_csv(body, lines[0], job, column_types)) is not None:
        raw_table.frame, raw_table.inferred_settings = frame, {"header": "1", "separator": ","}
        return raw_table
    with files.prefix_errors("The body"):
        csv_reader.read_text_table(body, raw_table)
    return raw_table


def _decode_simple_csv(
    body: bytes, first_line: bytes, job: Job, column_types: ColumnTypes
) -> pl.DataFrame | None:
    """Parse `body` without layout detection, or return None if that is not possible.

    `first_line` must be a comma-separated header with all the model's columns.
    """
    column_names = first_line.decode(errors="replace").split(",")
    has_reader_options = job.header is not None or job.separator or job.decimal or job.encoding
    if (
        has_reader_options
        or b'"' in body
        or not column_types.keys() <= {*column_names}
        or column_names != names.deduplicate_names(column_names)
    ):
        return None
    text_columns = [
        name
        for name in column_names
        if column_types.get(name) == "text" or site_detection.is_label_column(name, job)
    ]
    dtypes = {
        name: pl.Float64 for name in column_names if column_types.get(name) == "number"
    } | dict.fromkeys(text_columns, pl.String)
    null_values = {name: "NA" for name in column_names if name not in text_columns}
    try:
        return pl.read_csv(body, schema_overrides=dtypes, null_values=null_values or None)
    except pl.exceptions.PolarsError:
        return None


def _decode_arrow(body: bytes, limits: ServingLimits) -> pl.DataFrame:
    from skerry.serving import arrow

    max_bytes = int(MAX_DECOMPRESSION_RATIO * 1e6 * limits.max_body_mb)
    return arrow.read_arrow_table(body, max_bytes, partial(_validate_table_size, limits=limits))
