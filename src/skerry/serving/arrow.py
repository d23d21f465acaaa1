"""Reading a table in Arrow's IPC format from an untrusted client.

PyArrow validates its input and Polars does not, but neither limits the decompressed size, so the
buffer lengths in each message's FlatBuffer are summed first.
"""

import re
import struct
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from skerry.errors import SkerryError
from skerry.serving.limits import MAX_CELL_BYTES, enforce_size_limit

_SUPPORTED_TYPE_PATTERN = r"u?int|float|double|bool|null|date|time|decimal128|(large_)?string"
_FILE_SIGNATURE = b"ARROW1"
# Field indices in Arrow's Message.fbs and File.fbs.
_HEADER_FIELD = 2
_DICTIONARY_DATA_FIELD = 1
_BUFFERS_FIELD = 2
_COMPRESSION_FIELD = 3
_FOOTER_BLOCK_FIELDS = (2, 3)


def read_arrow_table(
    body: bytes, max_bytes: int, validate_size: Callable[[int, int], None]
) -> pl.DataFrame:
    """Decode `body`, which may decompress to at most `max_bytes`.

    `validate_size` is called with the row and column counts.
    """
    try:
        total_bytes = 0
        for message in _iterate_messages(body):
            enforce_size_limit(
                "bytes once unpacked",
                total_bytes := total_bytes + _compute_decompressed_size(message),
                max_bytes,
            )
        table = (pa.ipc.open_file if body.startswith(_FILE_SIGNATURE) else pa.ipc.open_stream)(
            body
        ).read_all()
        validate_size(table.num_rows, table.num_columns)
        table.validate()
        for name, column in zip(table.column_names, table.columns, strict=True):
            _validate_column(name, column)
        table.validate(full=True)
        # Without the fields' metadata, which Polars would act on.
        frame = pl.DataFrame(pa.table(table.columns, table.column_names))
        return frame.with_columns(pl.col(pl.Categorical).cast(pl.String))
    except (pa.ArrowException, OSError, EOFError, ValueError, struct.error) as error:
        raise SkerryError(f"The body is not a table in Arrow's IPC format: {error}.") from None


def _validate_column(name: str, column: pa.ChunkedArray) -> None:
    """Check the type and cell sizes of `column`.

    This must precede copying or full validation: many cells may refer to one long string.
    """
    is_dictionary = pa.types.is_dictionary(column.type)
    value_type = column.type.value_type if is_dictionary else column.type
    if not re.match(_SUPPORTED_TYPE_PATTERN, str(value_type)):
        raise SkerryError(f"Column {name!r} is of type {value_type}, which no model takes.")
    for cells in column.chunks if "string" in str(value_type) else ():
        if len(cells := cells.dictionary if is_dictionary else cells):
            if value_type == pa.string_view():
                lengths = np.frombuffer(cells.buffers()[1], "<i4", 4 * len(cells))[::4]
            else:
                offset_dtype = "<i8" if value_type == pa.large_string() else "<i4"
                lengths = np.diff(np.frombuffer(cells.buffers()[1], offset_dtype, len(cells) + 1))
            if lengths.max() > MAX_CELL_BYTES:
                raise SkerryError(f"Column {name!r} has a cell of over {MAX_CELL_BYTES:,} bytes.")


def _iterate_messages(body: bytes) -> Iterator[pa.ipc.Message]:
    source = pa.BufferReader(body)
    if not body.startswith(_FILE_SIGNATURE):
        yield from pa.ipc.MessageReader.open_stream(source)
        return
    footer = body[-10 - struct.unpack("<I", body[-10:-6])[0] : -10]
    for field in _FOOTER_BLOCK_FIELDS:
        for start, metadata_length, _ in _iterate_structs(
            footer, _get_field_offset(footer, _get_root_offset(footer), field), "<qi4xq"
        ):
            source.seek(start)
            message = pa.ipc.read_message(source)
            if source.tell() - len(message.body or b"") != start + metadata_length:
                raise ValueError("its footer disagrees with a message")
            yield message


def _compute_decompressed_size(message: pa.ipc.Message) -> int:
    metadata, body = message.metadata.to_pybytes(), memoryview(message.body or b"")
    if message.type not in ("record batch", "dictionary"):
        return len(metadata)
    batch = _get_field_offset(metadata, _get_root_offset(metadata), _HEADER_FIELD)
    if message.type == "dictionary":
        batch = _get_field_offset(metadata, batch, _DICTIONARY_DATA_FIELD)
    is_compressed = (
        _get_field_offset(metadata, batch, _COMPRESSION_FIELD)
        or b"ARROW:experimental_compression" in metadata
    )
    # A compressed buffer starts with its full length. Several may share the same bytes.
    return len(metadata) + sum(
        max(0, length, struct.unpack_from("<q", body, start)[0] if is_compressed and length else 0)
        for start, length in _iterate_structs(
            metadata, _get_field_offset(metadata, batch, _BUFFERS_FIELD), "<qq"
        )
    )


def _get_root_offset(buffer: bytes) -> int:
    return struct.unpack_from("<I", buffer)[0]


def _get_field_offset(buffer: bytes, table: int, field: int) -> int:
    """Return the offset of the table or vector in `field` of `table`, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", buffer, table)[0]
    if 4 + 2 * field >= struct.unpack_from("<H", buffer, vtable)[0]:
        return 0
    field_offset = struct.unpack_from("<H", buffer, vtable + 4 + 2 * field)[0]
    return (
        field_offset
        and table + field_offset + struct.unpack_from("<I", buffer, table + field_offset)[0]
    )


def _iterate_structs(buffer: bytes, start: int, struct_format: str) -> Iterator[tuple[int, ...]]:
    count = struct.unpack_from("<I", buffer, start)[0] if start else 0
    return struct.iter_unpack(
        struct_format, buffer[start + 4 : start + 4 + count * struct.calcsize(struct_format)]
    )
