"""Parse delimited or fixed-width text. Well-formed files are passed directly to Polars."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, islice, zip_longest
from pathlib import Path
from typing import IO

import charset_normalizer
import polars as pl

from skerry.data import fixed_width, header_detection, names, site_detection
from skerry.data.header_detection import CellRows, TableLayout, is_value_cell
from skerry.data.numbers import is_missing_token
from skerry.data.table import NoTableError, RawTable, sample_column
from skerry.errors import SkerryError

SAMPLE_BYTE_COUNT, SAMPLE_ROW_COUNT, MAX_COLUMN_COUNT = 1 << 20, 400, 20_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251", "cp932", "gb18030", "cp949", "cp950"]
_SEPARATORS = {"\t": "tab", ";": ";", "|": "|", ",": ",", " ": "space"}
_CANONICAL_NUMBER_PATTERN = re.compile(r"(?:-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]?\d+)?)?")
_NUMBER_OR_TIMESTAMP_PATTERN = re.compile(
    r"[-+]?(?:\d*[.,])?\d+|(?:\d+[-/.]\d+[-/.]\d+[T ]?)?(?:\d+(?::\d+)+Z?)?"
)
_SEVERAL_NUMBERS_PATTERN = r"^{0}(?:[\s;|]+{0})+$".format(r"(?:[-+]?[\d.,]*\d[*#A-Z]?|-{2,})")
_SEVERAL_NUMBERS_PATTERN += r"|^\d\d?:\d\d(?::\d\d)?\s+-?\d+[.,]\d"  # a time of day and a value
_SPACE_GROUPED_PATTERN = r"[-+]?\d{1,3}(?:\s\d{3})+(?:[.,]\d+)?"
_COORDINATES_PATTERN = r"coord\w*|geo\w*|position|lat\w*"


def open_binary_stream(source: Path | bytes) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def read_text_table(source: Path | bytes, raw_table: RawTable) -> None:
    """Parse the text file `source` into `raw_table`."""
    if not raw_table.options.encoding:
        with suppress(UnicodeError, pl.exceptions.PolarsError, _IrregularCsvError):
            return _read_regular_csv(source, raw_table)
    text = _decode_text(source.read_bytes() if isinstance(source, Path) else source, raw_table)
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").replace("\x1a", "")
    lines, separator = _sniff_separator(text[:SAMPLE_BYTE_COUNT], raw_table)
    if separator == " ":
        rows = fixed_width.split_fixed_width_rows(text.split("\n"), len(lines), raw_table.notes)
        layout = header_detection.detect_layout(rows[: len(lines)], raw_table.options.header, True)
        frame = _build_string_frame(rows[layout.data_start_index :])
    else:
        layout, _, skipped_line_count = _sniff_layout(lines, separator, raw_table)
        body = text.split("\n", skipped_line_count)[-1]
        frame = _read_irregular_csv(body, separator, len(layout.names))
    populate_raw_table(frame, layout, raw_table)


def populate_raw_table(frame: pl.DataFrame, layout: TableLayout, raw_table: RawTable) -> None:
    """Store `frame` in `raw_table`, with the names and units of `layout`.

    `frame` must start at the first data row.
    """
    column_count = len(layout.names)
    for extra_column in frame[:, column_count:]:
        nonempty_indices = (extra_column.cast(pl.String).str.strip_chars() != "").arg_true()
        if len(nonempty_indices):
            cells = [str(cell) for cell in frame.row(nonempty_indices[0]) if cell]
            if sum(map(is_value_cell, cells)) > 1:
                raise SkerryError(
                    f"Data row {nonempty_indices[0] + 1} has more cells than the {column_count} "
                    f"columns: {' | '.join(cells)[:200]}. Put quotes around a value that holds the "
                    "separator, or name the right row of names with --header."
                )
    frame = frame[:, :column_count].rename(dict(zip(frame.columns, layout.names, strict=False)))
    empty_columns = (pl.lit(None, pl.String).alias(name) for name in layout.names[frame.width :])
    raw_table.frame, raw_table.units = frame.with_columns(empty_columns), dict(layout.units)
    header_number = 0 if layout.header_index is None else layout.header_index + 1
    raw_table.inferred_settings["header"] = str(header_number)
    if not header_number:
        raw_table.notes.append("No row of names was found, so the columns are numbered.")


class _IrregularCsvError(Exception):
    pass


def _read_regular_csv(source: Path | bytes, raw_table: RawTable) -> None:
    with open_binary_stream(source) as file:
        head = (file.read(SAMPLE_BYTE_COUNT) + file.readline(SAMPLE_BYTE_COUNT)).decode("utf-8-sig")
    head = head.replace("\r\n", "\n")
    if "\r" in head or "\0" in head:
        raise _IrregularCsvError
    lines, separator = _sniff_separator(head, raw_table)
    if separator == " " or f'{separator} "' in head:
        raise _IrregularCsvError
    layout, rows, start = _sniff_layout(lines, separator, raw_table)
    columns = [set(cells) for cells in zip_longest(*rows[layout.data_start_index :], fillvalue="")]
    options, null_values = raw_table.options, {}
    text_columns = names.find_existing_columns(options.text_columns, layout.names)
    # If commas may be decimal marks, a point is ambiguous until the whole file is read.
    comma_cells = (cell for cells in columns if "," in "".join(cells) for cell in cells)
    has_decimal_commas = any(re.fullmatch(r"-?[\d.]*,\d+", cell) for cell in comma_cells)
    if options.decimal != "comma" and not has_decimal_commas:
        for name, cells in zip(layout.names, columns, strict=False):
            words = list(filterfalse(_CANONICAL_NUMBER_PATTERN.fullmatch, cells))
            is_label = site_detection.is_label_column(name, options) or name in text_columns
            if any(cells) and len(words) < 2 and all(map(is_missing_token, words)) and not is_label:
                null_values[name] = "".join(words)
    schema = {name: pl.Float64 if name in null_values else pl.String for name in layout.names}
    read_csv = partial(
        pl.read_csv, has_header=False, separator=separator, schema=schema, glob=False
    )
    try:  # Null values add a fifth to the time, so only those of the sample are tried at first.
        sample_values = {name: word for name, word in null_values.items() if word}
        frame = read_csv(source, skip_lines=start, null_values=sample_values or None)
    except pl.exceptions.ComputeError:
        null_values = {name: word or "NA" for name, word in null_values.items()}
        frame = read_csv(source, skip_lines=start, null_values=null_values or None)
    raw_table.inferred_settings["encoding"] = "utf-8"
    populate_raw_table(frame, layout, raw_table)


def _decode_text(data: bytes, raw_table: RawTable) -> str:
    configured_encoding = raw_table.options.encoding
    encodings = [configured_encoding] if configured_encoding else _ENCODINGS
    matches = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=10)
    # Digits look the same in all of them, so Unicode wins a tie, and then Windows-1252.
    best_match = min(matches, key=_rank_encoding, default=None)
    if best_match is None:
        raise SkerryError(
            f"It is not text in {configured_encoding or 'a known encoding'}. "
            "Name its encoding with --encoding."
        )
    encoding = min(best_match.could_be_from_charset, key=lambda name: name not in _ENCODINGS[:3])
    raw_table.inferred_settings["encoding"] = encoding.replace("_", "-")
    return str(best_match).removeprefix("\ufeff")


def _rank_encoding(match: charset_normalizer.CharsetMatch) -> tuple[bool, bool]:
    is_western = "cp1252" in match.could_be_from_charset and match.chaos < 0.15
    return not match.encoding.startswith("utf"), not is_western


def _sniff_separator(head: str, raw_table: RawTable) -> tuple[list[str], str]:
    """Return the sample lines of `head`, with one more for each comment, and the separator."""
    lines = head.split("\n", 10 * SAMPLE_ROW_COUNT)[: 10 * SAMPLE_ROW_COUNT]
    lines = lines[: SAMPLE_ROW_COUNT + sum(line[:1] in "#*%" or "=" in line for line in lines)]
    if not "".join(lines).strip():
        raise NoTableError("It is empty.")
    if re.match(r'\s*(<[?!h]|\[?\s*\{\s*")', head):
        raise NoTableError("It is JSON, XML or a web page, not delimited text.")
    separator = raw_table.options.separator or _detect_separator(lines)
    raw_table.inferred_settings["separator"] = _SEPARATORS.get(separator, separator)
    if max(len(line.split(separator.strip(" ") or None)) for line in lines) > MAX_COLUMN_COUNT:
        raise SkerryError(f"It has more than {MAX_COLUMN_COUNT:,} columns.")
    return lines, separator


def _sniff_layout(
    lines: list[str], separator: str, raw_table: RawTable
) -> tuple[TableLayout, CellRows, int]:
    """Return the layout, the rows of `lines` and the number of lines before the data."""
    rows, end_line_numbers = _split_rows(lines, separator)
    if not any(map(any, rows)):
        raise NoTableError("It is empty.")
    layout = header_detection.detect_layout(rows, raw_table.options.header)
    _validate_header_width(rows, layout, raw_table.options.header)
    raw_table.leading_lines = lines[: [0, *end_line_numbers][layout.data_start_index]]
    return layout, rows, len(raw_table.leading_lines)


def _validate_header_width(rows: CellRows, layout: TableLayout, header: int | None) -> None:
    """Reject a detected header whose names may stand above the wrong columns."""
    if header or layout.header_index is None:
        return
    name_count, data_rows = len(rows[layout.header_index]), rows[layout.data_start_index :]
    cell_count = max(map(len, data_rows), default=name_count)
    if cell_count > name_count and names.is_unnamed_column(layout.names[-1]):
        is_shifted = (any(map(is_value_cell, row[name_count:])) for row in data_rows)
    elif cell_count < name_count:  # 'Date,Time' above one timestamp puts values under Time.
        indices = [i for i, x in enumerate(layout.names) if i and x.lower() in ("date", "time")]
        cells = ("".join(row[i] for i in indices[-1:] if i < len(row)) for row in data_rows)
        is_shifted = (bool(re.fullmatch(r"-?\d+[.,]\d+", cell)) for cell in cells)
    else:
        return
    if sum(is_shifted) > len(data_rows) / 2:
        raise SkerryError(
            f"Its header has {name_count} names, but its rows have {cell_count} cells. Correct the "
            f"header or, if the names match from the left, give --header {layout.header_index + 1}."
        )


def validate_single_numbers(raw_table: RawTable, columns: list[str]) -> None:
    """Reject a text file in which one of `columns` has several numbers in its cells."""
    if not (separator := raw_table.inferred_settings.get("separator")):
        return
    for name in columns:
        column = raw_table.frame[name]
        if column.dtype != pl.String or names.contains_pattern(name, _COORDINATES_PATTERN):
            continue
        cells = sample_column(column, 50).str.strip_chars()
        merged_cells = [
            cell
            for cell in cells.filter(cells.str.contains(_SEVERAL_NUMBERS_PATTERN))
            if not re.fullmatch(_SPACE_GROUPED_PATTERN, cell)
            # Between separators, whole numbers may be a code or a list.
            if separator == "space" or re.search(r"\d[.,]\d", cell)
        ]
        if len(set(merged_cells)) > 1 and len(merged_cells) > len(cells) / 5:
            raise SkerryError(
                f"The cells of {name} hold several numbers, such as {merged_cells[0][:60]!r}. "
                f"Name the right --separator, or leave the column out with --ignore '{name}'."
            )


def _iter_stripped_rows(reader: Iterable[list[str]]) -> Iterator[list[str]]:
    try:
        for row in reader:
            yield list(map(str.strip, row))
    except csv.Error as error:
        raise SkerryError(f"It is not a table ({error}). Look for an unclosed quote.") from None


def _split_rows(lines: list[str], separator: str) -> tuple[CellRows, list[int]]:
    """Return rows of stripped cells, and the line number on which each row ends."""
    if separator == " ":
        return [line.lstrip("# ").split() for line in lines], list(range(1, len(lines) + 1))
    # A quote in a comment does not start a field.
    lines = [
        line.replace('"', "") if line[:1] == "#" and line.count('"') % 2 else line for line in lines
    ]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    pairs = [(row, reader.line_num) for row in _iter_stripped_rows(reader)]
    return [row for row, _ in pairs], [end for _, end in pairs]


def _detect_separator(lines: list[str]) -> str:
    """Return the first separator that splits both the header and the data.

    If none does, return the one that leaves the most digits in well-formed cells.
    """
    lines = [line for line in lines if line.strip()]
    scores = {}
    for separator in _SEPARATORS:
        if separator != " " and not any(separator in line for line in lines):
            continue
        rows = _split_rows(lines, separator)[0]
        body_rows = header_detection.select_body_rows(rows)
        numeric_cells = filter(_NUMBER_OR_TIMESTAMP_PATTERN.fullmatch, chain(*body_rows[-20:]))
        scores[separator] = sum(map(str.isdigit, "".join(numeric_cells)))
        column_count, body_fraction = len(body_rows[0]), len(body_rows) / len(rows)
        has_header = any(
            max(2, column_count - 1) <= len(row) <= column_count + 2 and _is_header_candidate(row)
            for row in rows
        )
        has_body = column_count > 1 and body_fraction > (0.1 if scores[separator] else 0.5)
        if separator != " " and has_header and has_body:
            return separator
    return max(scores, key=scores.__getitem__)


def _is_header_candidate(row: list[str]) -> bool:
    """Return whether `row` may be a header rather than data split at the wrong separator."""
    has_separator = any(re.search(r"\d[,;|\t]|[,;|\t]-?\d", cell) for cell in row)
    return not has_separator and any(cell[:1].isalpha() for cell in row)


def _read_irregular_csv(body: str, separator: str, column_count: int) -> pl.DataFrame:
    """Read every cell of `body` as a string, with extra columns for overlong rows."""
    if f'{separator} "' not in body:
        schema = {f"column_{i}": pl.String for i in range(column_count + 2)}
        read_csv = partial(pl.read_csv, has_header=False, separator=separator, schema=schema)
        with suppress(pl.exceptions.PolarsError):  # It refuses stray quotes, such as 5" of rain.
            return read_csv(body.encode(), missing_columns="insert")
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True)
    rows = _iter_stripped_rows(reader)
    chunks = []
    while chunk := list(islice(rows, 50_000)):
        for row in chunk:
            if row and row[-1].count(separator) >= column_count - 1 and "\n" in row[-1]:
                raise SkerryError(f"A quote is never closed, before {row[-1][:40]!r}.")
        chunks.append(_build_string_frame(chunk))
    return pl.concat(chunks, how="diagonal") if chunks else pl.DataFrame()


def _build_string_frame(rows: CellRows) -> pl.DataFrame:
    columns = enumerate(zip_longest(*rows))
    return pl.DataFrame([pl.Series(f"column_{i}", cells, pl.String) for i, cells in columns])
