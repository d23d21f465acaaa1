"""Open files, archives and data frames as raw tables."""

import gzip
import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from skerry.config.documents import read_toml
from skerry.config.reader_options import ReaderOptions
from skerry.data import csv_reader, header_detection, json_reader, names
from skerry.data.csv_reader import open_binary_stream
from skerry.data.table import NoTableError, RawTable
from skerry.errors import SkerryError, format_list

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".tab", ".psv", ".parquet", ".pq", ".gz", ".zip"}
TABLE_SUFFIXES |= {".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".ndjson", ".epw", ".rdb"}
ARRAY_SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf", ".grib", ".grb", ".grib1", ".grib2", ".grb2"}
SETTINGS_FILENAME = "skerry.toml"
MAX_ARCHIVE_MEMBER_COUNT, MAX_CELL_COUNT = 50_000, 100_000_000
MAX_COMPRESSION_RATIO, DECOMPRESSION_ALLOWANCE_BYTES = 200, 50_000_000

# These settings define the job, so an owner's sidecar file cannot override them.
JOB_ONLY_SETTINGS = {"every", "aggregate", "coverage", "standard", "units", "levels", "coarsen"}

_NON_DATA_FILENAME_PATTERN = re.compile(r"(?i)readme|licen[cs]e|metadat")
_FORMATS_BY_MAGIC_BYTES = {b"\x89HDF": "netcdf", b"GRIB": "grib", b"PK\x03\x04": "zip"}
_FORMATS_BY_MAGIC_BYTES |= {b"CDF%c" % version: "netcdf" for version in (1, 2, 5)}


@contextmanager
def prefix_errors(name: str, skip_messages: list[str] | None = None) -> Iterator[None]:
    """Prefix errors with the file's `name`.

    If `skip_messages` is given, append NoTableError messages to it instead of raising.
    """
    try:
        yield
    except SkerryError as error:
        if skip_messages is None or not isinstance(error, NoTableError):
            raise SkerryError(f"{name}: {error}") from None
        skip_messages.append(f"{name}: {error}")
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, pl.exceptions.PolarsError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise SkerryError(f"{name}: It cannot be read: {reason}.") from None


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not _NON_DATA_FILENAME_PATTERN.match(path.name)


def is_xarray(source: Any) -> bool:
    return type(source).__module__.startswith("xarray.")


def detect_array_format(path: Path) -> str | None:
    """Return netcdf, grib, zarr, zip or None for `path`.

    Content takes precedence over the suffix: the CDS names zip files data.nc, and some loggers
    name comma-delimited files .cdf.
    """
    if path.is_dir():
        return "zarr"
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(4096)
    detected_format, suffix = _FORMATS_BY_MAGIC_BYTES.get(head[:4]), path.suffix.lower()
    if detected_format == "zip" and suffix not in {*ARRAY_SUFFIXES, ".zip", ""}:
        return None
    if detected_format or suffix not in ARRAY_SUFFIXES:
        return detected_format
    # A bulletin's heading may precede GRIB, and a failed download is a damaged file, not a table.
    if b"\0" not in head and len(re.findall(rb"\d[,;\t ]+-?\d.*\n", head)) > 1:
        return None
    return "grib" if "gr" in suffix else "netcdf"


def get_file_stem(path: Path) -> str:
    name = path.name
    while Path(name).suffix.lower() in {*TABLE_SUFFIXES, *ARRAY_SUFFIXES, ".zarr"}:
        name = Path(name).stem
    return names.normalize_name(name)


def apply_sidecar_settings(path: Path, options: ReaderOptions) -> ReaderOptions:
    """Return `options` overridden by skerry.toml and <stem>.skerry.toml in `path`'s directory."""
    for file in (
        path.with_name(SETTINGS_FILENAME),
        path.with_name(f"{get_file_stem(path)}.{SETTINGS_FILENAME}"),
    ):
        if file.is_file():
            with prefix_errors(str(file)):
                try:
                    overrides = ReaderOptions.of(**read_toml(file))
                except ValueError as error:
                    raise SkerryError(f"It is not valid TOML: {error}") from None
                if forbidden_settings := overrides.model_fields_set & JOB_ONLY_SETTINGS:
                    raise SkerryError(
                        f"Only the job can set {format_list(sorted(forbidden_settings))}."
                    )
            changes = {name: getattr(overrides, name) for name in overrides.model_fields_set}
            for name in changes.keys() & {"ignore", "missing", "rename", "file_units"}:
                changes[name] = getattr(options, name) + changes[name]
            options = options.model_copy(update=changes)
    return options


def open_archive(source: Path | bytes, options: ReaderOptions) -> zipfile.ZipFile:
    """Open the zip file `source` after validating its member count and uncompressed size."""
    archive = zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source))
    members = archive.infolist()
    if len(members) > MAX_ARCHIVE_MEMBER_COUNT:
        raise SkerryError(f"The archive has more than {MAX_ARCHIVE_MEMBER_COUNT:,} members.")
    if any(member.flag_bits & 1 for member in members):
        raise SkerryError("The archive is password-protected. Extract it first.")
    size = sum(member.file_size for member in members)
    _validate_uncompressed_size(size, sum(member.compress_size for member in members), options)
    return archive


def read_archive_member(
    path: Path, info: zipfile.ZipInfo, name: str, options: ReaderOptions
) -> dict[str, RawTable]:
    """Read the tables in member `info` of a zip file that `open_archive` has validated."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(info) as file:
            data = file.read(info.file_size)  # Ignore data beyond the declared size.
    except NotImplementedError as error:
        raise SkerryError(f"{error}. Unpack it first.") from None
    return read_raw_tables(data, name, options)


def _validate_uncompressed_size(
    uncompressed_size: int, compressed_size: int, options: ReaderOptions
) -> None:
    if uncompressed_size > options.max_unpacked_gb * 1e9:
        raise SkerryError(
            f"It unpacks to more than {options.max_unpacked_gb:g} GB. "
            "Unpack it first, or raise --max-unpacked-gb."
        )
    if uncompressed_size > DECOMPRESSION_ALLOWANCE_BYTES + MAX_COMPRESSION_RATIO * compressed_size:
        raise SkerryError(
            f"It unpacks to more than {MAX_COMPRESSION_RATIO} times its size, "
            "which is unusual for measurements. "
            "If it is what you meant, unpack it first."
        )


def _decompress_gzip(source: Path | bytes, options: ReaderOptions) -> bytes:
    with open_binary_stream(source) as compressed_stream, gzip.open(compressed_stream) as file:
        # The first pass discards the data, so an oversized file is rejected in constant memory.
        while file.read(1 << 22):
            _validate_uncompressed_size(file.tell(), compressed_stream.tell(), options)
        size = file.tell()
        file.seek(0)
        return file.read(size)


def read_raw_tables(source: Path | bytes, name: str, options: ReaderOptions) -> dict[str, RawTable]:
    """Return the tables in `source` by worksheet title. Other formats use the key ''."""
    with open_binary_stream(source) as file:
        head = file.read(256)
    if head[:2] == b"\x1f\x8b":
        source = _decompress_gzip(source, options)
        head = source[:256]
    if json_reader.JSON_START_PATTERN.match(head):
        with open_binary_stream(source) as file:
            frame = json_reader.read_json_frame(file.read())
        return {"": convert_frame_to_raw_table(frame, name, options)}
    magic = head[:4]
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _read_workbook(source, name, options, is_zipped=magic[:2] == b"PK")
    if magic == b"PAR1":
        return {"": convert_frame_to_raw_table(pl.read_parquet(source, glob=False), name, options)}
    if magic == b"GRIB":
        raise NoTableError("It is a grid, not a table. Use --task grid.")
    if _FORMATS_BY_MAGIC_BYTES.get(magic) == "netcdf":
        raise NoTableError("It is a compressed NetCDF file. Decompress it first.")
    if magic[:3] in (b"%PD", b"\x89PN", b"BZh", b"\xfd7z", b"(\xb5/"):
        raise NoTableError(
            "It is not a table. Skerry reads CSV, text, JSON, xlsx, Parquet, zip and gzip."
        )
    raw_table = RawTable(name, options)
    csv_reader.read_text_table(source, raw_table)
    return {"": raw_table}


def _read_workbook(
    source: Path | bytes, name: str, options: ReaderOptions, is_zipped: bool
) -> dict[str, RawTable]:
    import fastexcel

    logging.getLogger("fastexcel").setLevel(logging.ERROR)  # It warns of every empty column.

    if is_zipped:
        with open_archive(source, options) as archive:
            _validate_worksheet_dimensions(archive)
    raw_tables = {}
    try:
        workbook = fastexcel.read_excel(source)
        titles = workbook.sheet_names
        if options.sheet and not (titles := names.find_existing_columns([options.sheet], titles)):
            raise SkerryError(
                f"It has no sheet {options.sheet!r}, only {format_list(workbook.sheet_names)}."
            )
        for title in titles:
            sheet = workbook.load_sheet(title, header_row=None, skip_rows=0, dtypes="string")
            if sheet.visible != "visible" and not options.sheet:
                continue
            cells = sheet.to_polars()
            head = cells[: csv_reader.SAMPLE_ROW_COUNT].rows()
            rows = [[(cell or "").strip() for cell in row] for row in head]
            if any(map(any, rows)):
                label = f"{name} [{title}]" if len(titles) > 1 else name
                raw_tables[title] = RawTable(label, options, inferred_settings={"sheet": title})
                layout = header_detection.detect_layout(rows, options.header)
                # Reading as strings truncates numbers to nine decimals.
                start = layout.data_start_index
                sheet = workbook.load_sheet(
                    title, header_row=None, skip_rows=start, schema_sample_rows=None
                )
                floats = (column for column in sheet.to_polars() if column.dtype.is_float())
                csv_reader.populate_raw_table(
                    cells[start:].with_columns(floats), layout, raw_tables[title]
                )
    except fastexcel.FastExcelError as error:
        raise SkerryError(f"It is not a workbook: {str(error).splitlines()[0]}.") from None
    if not raw_tables:
        raise NoTableError("It is empty.")
    return raw_tables


def _validate_worksheet_dimensions(workbook: zipfile.ZipFile) -> None:
    """Reject worksheets whose range exceeds MAX_CELL_COUNT, as empty cells also use memory."""
    for name in workbook.namelist():
        with workbook.open(name) as file:
            last_cell = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
        letters = last_cell[1][::-1] if last_cell else b""
        column_count = sum((letter - 64) * 26**i for i, letter in enumerate(letters))
        if last_cell and column_count * int(last_cell[2]) > MAX_CELL_COUNT:
            raise SkerryError(
                f"A sheet reaches to cell {(last_cell[1] + last_cell[2]).decode()}, more than "
                f"{MAX_CELL_COUNT:,} cells. Clear what lies beyond the table, or save it as CSV."
            )


def convert_frame_to_raw_table(frame: Any, name: str, options: ReaderOptions) -> RawTable:
    """Convert a pandas or Polars `frame` to a RawTable, dropping nested and binary columns."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, pl.DataFrame):
        frame = _convert_pandas_frame(frame)
    raw_table = RawTable(name, options)
    raw_table.frame = frame = frame.clone()
    if (column_names := names.deduplicate_names(frame.columns)) != frame.columns:
        frame.columns = column_names
    unsupported_columns = [
        name
        for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
        if dtype.is_nested() or dtype in (pl.Object, pl.Binary)
    ]
    if unsupported_columns:
        column_list = format_list(unsupported_columns)
        raw_table.notes.append(
            f"Left out columns that hold neither numbers nor text: {column_list}."
        )
    raw_table.drop_columns(unsupported_columns)
    return raw_table


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Convert `frame` column by column, which supports mixed types and avoids PyArrow."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    columns = []
    column_names = names.deduplicate_names(map(str, frame))
    for name, (_, column) in zip(column_names, frame.items(), strict=True):
        if zone := getattr(column.dtype, "tz", None):
            utc = pl.Series(name, column.dt.tz_convert(None).to_numpy("datetime64[us]"))
            columns.append(utc.dt.convert_time_zone(getattr(zone, "key", "UTC")))
        elif column.dtype.kind == "M":
            columns.append(pl.Series(name, column.to_numpy("datetime64[us]")))
        elif column.dtype.kind in "fiub":
            columns.append(pl.Series(name, column.to_numpy(float, na_value=float("nan"))))
        else:
            pairs = zip(column, column.isna(), strict=True)
            cells = [None if is_missing else str(cell) for cell, is_missing in pairs]
            columns.append(pl.Series(name, cells, pl.String))
    return pl.DataFrame(columns)
