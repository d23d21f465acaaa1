"""Split fixed-width and space-separated text into cells."""

import re
from itertools import dropwhile, takewhile

import numpy as np

from skerry.data.header_detection import (
    BodyProfile,
    CellRows,
    is_divider_row,
    is_row_name_column,
    is_value_cell,
)
from skerry.data.table import NoTableError
from skerry.errors import format_list

_CELL_PATTERNS = (
    r'"[^"]*"|\S+',
    r'"[^"]*"|\S+(?: ?[(\[][^)\]]*[)\]])?',  # a name and its unit as one cell
    # A date and a time as one cell.
    r'"[^"]*"|\d+[-/.]\d+[-/.]\d+ +\d+:[\d:.]+(?: [AP]M)?|\S+(?: [(\[][^)\]]*[)\]])?',
    r"\S+(?: \S+)*",  # two spaces or more between cells
)


def split_fixed_width_rows(lines: list[str], sample_count: int, notes: list[str]) -> CellRows:
    """Split `lines` with the first cell pattern that fits the header and the data, or by position.

    The data must start within the first `sample_count` lines.
    """
    start = BodyProfile([line.split() for line in lines[:sample_count]]).find_data_start() or 0
    lines = [re.sub("^[#%](?=.*[^#%])", " ", line).expandtabs() for line in lines]
    preceding_lines = dropwhile(lambda line: is_divider_row([line]), lines[:start][::-1])
    header_lines = list(takewhile(lambda line: not is_divider_row([line]), preceding_lines))[:4]
    max_word_count = max((len(line.split()) for line in lines[start:sample_count]), default=0)
    # Adjacent decimals in a line with more words than the data are metadata, such as a position.
    header_lines = [
        line
        for line in header_lines
        if len(line.split()) <= max_word_count or not re.search(r"\d\.\d+ +-?\d+\.\d", line)
    ]
    aligned_lines = [line for line in header_lines if "  " in line.strip()]
    # A sentence in the preamble has more words than the header, but fewer wide gaps.
    header_line = max(aligned_lines, key=_count_gaps_and_words, default="")
    lines[start:] = _remove_remarks(lines[start:], header_line, notes)
    data_lines = [line for line in lines[start:] if _is_data_row(line.split())] or lines[:1]
    word_count = max(len(line.split()) for line in data_lines)
    data_lines = [line for line in data_lines if len(line.split()) > min(1, word_count - 2)]

    def split_line(line: str, pattern: str) -> list[str]:
        return [cell.strip('"') for cell in re.findall(pattern, line)]

    widths = {}
    for pattern in _CELL_PATTERNS:
        width = len(re.findall(pattern, data_lines[0]))
        if width > min(word_count - 1, max(1, word_count / 3)) and all(
            len(re.findall(pattern, x)) == width for x in data_lines
        ):
            widths[pattern] = width
    first_rows = [split_line(line, _CELL_PATTERNS[0]) for line in data_lines[:2]]

    def fits_data(line: str, pattern: str) -> bool:
        cells = split_line(line, pattern)
        return len(cells) == widths[pattern] or (
            len(cells) == widths[pattern] - 1 and is_row_name_column(cells, first_rows)
        )

    spans = _find_column_spans(header_line or data_lines[0], data_lines)
    cell_pattern = next((p for p in widths for line in header_lines if fits_data(line, p)), None)
    if not cell_pattern and widths and (not aligned_lines or len(spans) < min(widths.values())):
        cell_pattern = next(iter(widths))
    # With no header to align with, fewer columns than words would merge adjacent values.
    is_merged = not aligned_lines and len(spans) < min(len(line.split()) for line in data_lines)
    # A text cell, such as a station name, may have any number of words.
    value_count = max(sum(map(is_value_cell, line.split())) for line in data_lines[:sample_count])
    if not cell_pattern and (is_merged or len(spans) <= max(1, value_count / 2)):
        raise NoTableError(
            "Its rows have different numbers of cells, and are not lined up in columns."
        )
    starts = [first for first, _ in spans[1:]]
    slices = list(map(slice, [0, *starts], [*starts, None], strict=True))
    rows = [
        split_line(line, cell_pattern) if cell_pattern else [line[s].strip() for s in slices]
        for line in lines
    ]
    width = widths[cell_pattern] if cell_pattern else len(spans)
    for i, line in enumerate(lines[:start]):
        if not (cell_pattern and fits_data(line, cell_pattern)):
            is_aligned = line in header_lines and "  " in line and len(spans) == width
            rows[i] = _assign_words(line, spans) if is_aligned else [line.strip()]
    return rows


def _count_gaps_and_words(line: str) -> tuple[int, int]:
    return len(re.findall(r"\S  ", line.strip())), len(line.split())


def _remove_remarks(lines: list[str], header: str, notes: list[str]) -> list[str]:
    """Remove the text that some `lines` have after the last column that `header` names."""
    width = len(header.split())
    if not width or not any(len(line.split()) == width for line in lines):
        return lines
    pattern = re.compile(rf"\s*(?:\S+\s+){{{width}}}(?<=[\d*#-]\s)\s*([^\W\d]{{2}}.*)")
    result, remarks = [], dict[str, None]()
    for line in lines:
        match = pattern.fullmatch(line)
        if match and match.start(1) >= len(header.rstrip()):
            line, remarks[repr(match[1].strip()[:30])] = line[: match.start(1)], None
        result.append(line)
    if remarks:
        notes.append(f"Left out remarks after the last column: {format_list(remarks, 3)}.")
    return result


def _is_data_row(cells: list[str]) -> bool:
    return 2 * sum(map(is_value_cell, cells)) >= min(len(cells), 4) > 0


def _assign_words(line: str, spans: list[tuple[int, int]]) -> list[str]:
    """Return a cell for each of `spans`, with the words of `line` that are nearest to it."""
    cells = [""] * len(spans)
    for word in re.finditer(r"\S+", line):
        i = np.argmin([max(start, word.start()) - min(end, word.end()) for start, end in spans])
        cells[i] = f"{cells[i]} {word[0]}".strip()
    return cells


def _compute_nonblank_mask(lines: list[str], width: int) -> np.ndarray:
    """Return a mask of the positions at which any of `lines` has a non-space character."""
    mask = np.zeros(width, bool)
    for line in lines:
        mask[: len(line)] |= np.frombuffer(line.encode("utf-32-le"), np.uint32) != ord(" ")
    return mask


def _find_column_spans(header: str, data_lines: list[str]) -> list[tuple[int, int]]:
    width = max(map(len, [header, *data_lines])) + 1
    masks = [_compute_nonblank_mask(lines, width) for lines in ([header], data_lines)]
    spans: list[tuple[int, int]] = []
    for start, end in np.flatnonzero(np.diff(masks[0] | masks[1], prepend=False)).reshape(-1, 2):
        # A single space is a boundary only if both sides have a header and data.
        has_both = (mask[slice(*spans[-1])].any() and mask[start:end].any() for mask in masks)
        if spans and start - spans[-1][1] == 1 and not all(has_both):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans
