"""Detect the column names, units and first data row in a file's leading rows."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile, zip_longest
from statistics import median

from skerry.data import names, units
from skerry.data.numbers import is_missing_token, is_trace_token
from skerry.data.time_columns import is_time_column_name
from skerry.errors import SkerryError

CellRows = list[list[str]]

_VALUE_PATTERN = re.compile(
    # A number, date or time, with a unit or a month's name at most.
    r"'?[<>~+\-\u2212(]? ?[.,]?\d[\d.,:/'+\-TZe ]*(?:[^\d;|\t]{1,12}[\d.,:/+\- ]*){0,4}"
    # A date that starts with the name of its month or day.
    r"|(?:[^\W\d]{3,9}[.,]?[ -]){1,2}\d\d(?:\d\d)?|(?:[^\W\d]{3,9}[.,]?[ -]){1,2}\d.{1,14}\d\d.*"
)
_DIGITS_PATTERN = re.compile(r"\d+")
_UNIT_LABEL_PATTERN = r"(yr|mo|dy|hr|mn|ts|rn|utc|units?|avg|smp|tot|y{2,4}.*|dd.*|hh.*)?"
# This many data rows in sequence are the table, not a part of its preamble.
_MIN_DATA_RUN_LENGTH = 10


@dataclass(frozen=True)
class TableLayout:
    header_index: int | None
    """The index of the header row, or None if there is no header."""
    data_start_index: int
    names: list[str]
    units: dict[str, str]


@lru_cache(1 << 14)
def is_value_cell(cell: str) -> bool:
    return len(cell) < 64 and bool(_VALUE_PATTERN.fullmatch(cell))


def is_divider_row(row: list[str]) -> bool:
    return not "".join(row).strip("-=_:+*# ")


def select_body_rows(rows: CellRows) -> CellRows:
    """Return the `rows` whose length has the most numeric cells, excluding titles and footers."""
    rows = [row for row in rows if not "".join(row[:1]).startswith("#")] or rows
    if len(set(map(len, rows))) == 1:
        return rows
    weights: Counter[int] = Counter()
    for row in rows:
        weights[len(row)] += 1 + 10 * sum(cell[-1:].isdigit() for cell in row)
    width = weights.most_common(1)[0][0]
    return [row for row in rows if len(row) == width]


class BodyProfile:
    """The structure of the data rows, against which each candidate header row is checked."""

    def __init__(self, rows: CellRows) -> None:
        self.rows, self.body = rows, select_body_rows([row for row in rows if any(row)])
        sample = self.body[:: len(self.body) // 60 + 1]
        self.width = len(sample[0])
        self.filled_count = median(sum(map(bool, row)) for row in sample)
        self.value_indices = [
            i for i, cells in enumerate(zip(*sample, strict=True)) if _is_value_column(cells)
        ]
        self.signature_counts = Counter(map(self._compute_signature, self.body))

    def find_data_start(self) -> int | None:
        """Return the index of the first row with values, skipping small tables in the preamble."""
        signatures = self.signature_counts.elements()
        key_counts = Counter(signature[1:2] for signature in signatures if any(signature[1:2]))
        key_patterns = {key for key, count in key_counts.items() if count > (len(self.body) > 2)}
        run_lengths, start, text_row_count, has_typical_row = Counter[int](), None, 0, False
        for i, row in enumerate(self.rows):
            value_count, word_count, starts_with_word = self._count_cells(row)
            signature = self._compute_signature(row)
            is_typical = self.signature_counts[signature] > max(1, len(self.body) / 5)
            is_wide = len(row) > 0.6 * self.width and signature[1:2] in key_patterns
            if value_count and not starts_with_word and (is_typical or is_wide):
                start, text_row_count = i if start is None else start, 0
                has_typical_row |= is_typical
                run_lengths[start] += 1
                if run_lengths[start] >= _MIN_DATA_RUN_LENGTH:
                    break
            elif start is not None and (word_count or len(row) != self.width) and any(row):
                text_row_count += row not in self.rows[:start]
                # Directly after a data row, it may be a data row with text values.
                follows_data = any(self.rows[i - 1]) and len(self.rows[i - 1]) == self.width
                is_header = self._is_header_candidate(row) and row not in self.rows[:start]
                is_header = is_header and bool(self._rank_names(row)[0] or not follows_data)
                is_preamble = text_row_count > 2 and (not follows_data or _is_metadata_row(row))
                if is_preamble or (is_header and not has_typical_row):
                    start, has_typical_row = None, False
        return max(reversed(run_lengths), key=run_lengths.__getitem__, default=None)

    def find_header_index(self) -> int | None:
        """Return the index of the row of names, or None if no row is consistent with the data."""
        start, ranks, narrow_count = self.find_data_start(), dict[int, tuple[int, ...]](), 0
        if start is None:
            wide_rows = (row for row in self.rows if sum(map(bool, row)) > self.filled_count / 2)
            return self.rows.index(next(wide_rows))
        for i in reversed(range(start)):
            row = self.rows[i]
            if self._is_header_candidate(row):
                if narrow_count and i and not self._rank_names(row)[0]:
                    break  # One of several comments that happens to have the data's width.
                ranks[i] = self._rank_names(row)
            elif is_divider_row(row):
                if any(rank[1] for rank in ranks.values()):
                    break  # Titles precede the divider.
            elif len(row) == self.width and not ranks and not self._count_cells(row)[2]:
                continue  # A data row with unusual cells.
            elif _is_metadata_row(row):
                break
            elif len(row) != self.width or self._count_cells(row)[0]:
                narrow_count += 1
                if ranks or narrow_count > 3 or self._count_cells(row)[0] > 1:
                    break
        # Titles and groups precede the names, so prefer the last row of names.
        return max(ranks, key=lambda i: (ranks[i], i if ranks[i][2] else -i), default=None)

    def is_subheader_row(self, row: list[str]) -> bool:
        """Return whether `row`, which follows the header, holds units, labels or field widths."""
        if is_divider_row(row) or all(re.fullmatch(r"\d+[sdn]", cell) for cell in row):
            return True
        value_count, word_count, _ = self._count_cells(
            [re.sub(r"^0\.0*1 (?=\D)", "", cell) for cell in row]
        )
        if value_count:
            return word_count > value_count and not is_value_cell(row[self.value_indices[0]])
        has_unit = any(units.parse_unit(cell) for cell in row if cell.islower())
        return (word_count > 0 or has_unit) and not self._has_body_label(row)

    def _get_value_cells(self, row: list[str]) -> list[str]:
        """Return the cells of the value columns, with 0 for the traces of a data row."""
        cells = [row[i] for i in self.value_indices if i < len(row)]
        words = [cell for cell in cells if not (is_value_cell(cell) or is_missing_token(cell))]
        if words and all(map(is_trace_token, words)):
            # With no complete row before it, T is a column's name.
            preceding_rows = takewhile(lambda other: other != row, self.rows)
            if any(len(other) == self.width and other[-1] for other in preceding_rows):
                return ["0" if cell in words else cell for cell in cells]
        return cells

    def _count_cells(self, row: list[str]) -> tuple[int, int, bool]:
        """Count the values and words in the value columns, and tell if the first is a word."""
        is_value = [is_value_cell(c) for c in self._get_value_cells(row) if not is_missing_token(c)]
        return sum(is_value), is_value.count(False), is_value[:1] == [False]

    def _compute_signature(self, row: list[str]) -> tuple[int | str, ...]:
        """Return the length of `row` and the digit patterns of its first values, such as 9-9-9."""
        cells = (row[i] for i in self.value_indices[:3] if i < len(row))
        return len(row), *(_DIGITS_PATTERN.sub("9", cell) for cell in cells)

    def _has_body_label(self, row: list[str]) -> bool:
        """Return whether the first text column has the same cell in `row` as in many data rows."""
        i = next((i for i, cell in enumerate(row[: self.width]) if i not in self.value_indices), -1)
        count = sum(other[i] == row[i] for other in self.body) if i >= 0 and row[i] else 0
        return count > max(2, len(self.body) / 5)

    def _is_header_candidate(self, row: list[str]) -> bool:
        value_count, word_count, _ = self._count_cells(row)
        has_width = len(row) == self.width
        return (
            sum(map(bool, row)) + (len(row) == 2 and not row[0]) > self.filled_count / 2
            and any(re.search(r"[^\W\d]", cell) for cell in self._get_value_cells(row))
            and (has_width or word_count >= value_count or self._rank_names(row)[0] > 0)
            and not _is_metadata_row(row)
            and (self._rank_names(row)[0] > 0 or not self._has_body_label(row))
        )

    def _rank_names(self, row: list[str]) -> tuple[int, ...]:
        """Return whether `row` names the time, names the first value column and is mostly names."""
        cells = self._get_value_cells(row)
        column_names = list(filter(_is_column_name, cells))
        has_names = len(column_names) > sum(map(bool, cells)) / 2
        has_time = any(map(is_time_column_name, column_names))
        return has_time, has_time or (has_names and bool(cells[0])), has_time or has_names


def detect_layout(rows: CellRows, header: int | None, is_aligned: bool = False) -> TableLayout:
    """Detect the layout of `rows`, whose cells must be stripped.

    `header` is the 1-based header row, 0 for no header, or None to detect it.
    """
    if header and header > len(rows):
        raise SkerryError(
            f"--header is {header}, but only {len(rows)} rows were read for header detection."
        )
    profile = BodyProfile(rows)
    index = header - 1 if header else profile.find_header_index()
    if index is None or header == 0:
        start = (profile.find_data_start() or 0) if index is None else index
        return TableLayout(None, start, names.deduplicate_names([""] * profile.width), {})
    start = index + 1
    while start < len(rows) and profile.is_subheader_row(rows[start]):
        start += 1
    cells = [re.sub(r"^[#%]\s*(?=\w)", "", cell) for cell in rows[index][:1]] + rows[index][1:]
    if len(cells) == profile.width - 1 and is_row_name_column(rows[index], rows[start:]):
        cells.insert(0, "")
    cells += [""] * (profile.width - len(cells))
    lower_rows = [row for row in rows[index + 1 : start] if not is_divider_row(row)]
    upper_rows = [
        row
        for row in takewhile(any, rows[max(0, index - 3) : index][::-1])
        if len(cells) <= len(row) + 1
        and sum(map(_is_column_name, row)) > 1
        and not _is_metadata_row(row)
    ]
    columns = names.deduplicate_names(_merge_header_rows(cells, upper_rows, lower_rows, is_aligned))
    column_units = {
        name: cell.strip("()[]")
        for row in lower_rows
        for name, cell in zip(columns, row, strict=False)
        if units.parse_unit(cell) and cell != "f"  # It marks the position of a flag.
    }
    return TableLayout(index, start, columns, column_units)


def is_row_name_column(header_cells: list[str], rows: CellRows) -> bool:
    """Return whether `rows` start with a counter that has no header cell, as R writes them."""
    return [row[:1] for row in rows[:2]] == [["1"], ["2"]] and all(rows[0][len(header_cells) :])


def _is_value_column(cells: tuple[str, ...]) -> bool:
    present_cells = [cell for cell in cells if not is_missing_token(cell)]
    value_count = sum(map(is_value_cell, present_cells))
    return value_count > 0 and value_count >= (len(present_cells) - 2) / 2


def _is_metadata_row(row: list[str]) -> bool:
    """Return whether `row` has the form 'key:, value' or 'key, date'."""
    date_count = sum(bool(re.fullmatch(r"\d+[-/.]\d+[-/.]\d+[\d :TZ]*", cell)) for cell in row)
    return date_count in (1, 2) or (row[0].endswith(":") and not is_time_column_name(row[0]))


def _is_column_name(cell: str) -> bool:
    is_unit = units.parse_unit(cell) or names.matches_pattern(cell, _UNIT_LABEL_PATTERN)
    return not (is_unit or is_value_cell(cell) or is_missing_token(cell) or cell[0] in "([")


def _merge_header_rows(
    cells: list[str], upper_rows: CellRows, lower_rows: CellRows, is_aligned: bool
) -> list[str]:
    """Complete the names in `cells` from the other header rows, nearest first."""

    def pair_with_cells(row: list[str]) -> list[tuple[str, str]]:
        return list(zip_longest(cells, row[: len(cells)], fillvalue=""))

    def fill_forward(row: list[str]) -> list[str]:  # A merged cell is stored in its first column.
        previous = ""
        return [previous := cell or previous for cell in [*row, ""]]

    def complete_duplicates(row: list[str], template: str) -> list[str]:
        pairs = pair_with_cells(row)
        variant_counts = Counter(name for name, _ in set(pairs))
        return [
            template.format(name, label) if name and variant_counts[name] > 1 else name
            for name, label in pairs
        ]

    for row in upper_rows[:1]:
        is_split = not row[0] and sum(map(bool, row)) > len(cells) / 2 and len(set(row)) > 3
        if is_split and (is_aligned or len(set(cells) - {""}) < sum(map(bool, cells))):
            cells = [f"{label} {name}".strip() for name, label in pair_with_cells(row)]
        cells = [name or label * _is_column_name(label) for name, label in pair_with_cells(row)]
    for row in lower_rows:
        row = ["" if units.parse_unit(cell) else cell for cell in row]
        groups = zip(pair_with_cells(row), fill_forward(cells), strict=False)
        cells = [name or (label and (group or label)) for (name, label), group in groups]
        cells = [name.strip() for name in complete_duplicates(row, "{0} {1}")]
    for row in upper_rows:
        cells = complete_duplicates(fill_forward(row), "{1} {0}")
    return cells
