"""Parse locale-specific numbers, with their detection limits, units and flag letters."""

import re
from functools import lru_cache

import polars as pl

from skerry.data import units
from skerry.data.table import RawTable, format_count
from skerry.errors import SkerryError, format_list

_MISSING_PATTERN = re.compile(
    r"(?i)^(?:[-\u2013\u2014_.?*/x ]*|[-+]?(?:nan|inf|infinity)|n[./]?[adr]\.?|\(?null\)?|none|nil"
    r"|mm?|missing|no ?data|no value|not available|invalid|s/?d|k\.?a\.?|#[a-z/0]+[!?]?)$"
)
_NUMBER_PATTERN = (
    r"^(?<bound>[<>≤≥]?)=? ?(?<prefix>[Ee]? ?)(?<digits>[-+]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?) ?"
    r"(?<suffix>.*?)[*#!]*$"
)
# K may be a factor of 1000, and x marks an invalid value.
_FLAG_PATTERN = r"(?i)^(?:[(\[]?[a-jl-wyz]{1,2}(?:[ ,:][a-z])?[)\]]?|[)\]])$"
_TRACE_PATTERN = r"(?i)^(?:t|tr|trace|ip|b[dq]l|non?[ -]?detect(?:ed)?|< ?(?:lo[dqr]|m?[drq]l))\.?$"
# Dates, versions and coded groups such as +0012,1 start with digits too.
_NON_NUMBER_PATTERN = r"[.,]\d{0,2}[.,]| \d{1,2}\b|^[-+]0\d+,"
_BRACKETED_NUMBER_PATTERN = r"^\([\d.,]+\)$"
_GROUPED_DIGITS_PATTERN = r"^[-+]?[1-9]\d{{0,2}}(?:[{0}' ]\d{{3}})+(?:[{1}]\d*)?$"
_AMBIGUOUS_SEPARATOR_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_DECIMAL_MARK_PATTERNS = {
    "point": r"^[^.]*\.\d+(?:[eE].*)?$|,.*,",
    "comma": r"^[^,]*,\d+(?:[eE].*)?$|\..*\.",
}


@lru_cache(1 << 14)
def is_missing_token(cell: str) -> bool:
    return bool(_MISSING_PATTERN.match(cell))


@lru_cache(1 << 14)
def is_trace_token(cell: str) -> bool:
    return bool(re.match(_TRACE_PATTERN, cell))


class TextColumnParser:
    """A number parser for a string column that processes each distinct value once."""

    def __init__(self, column: pl.Series, missing_tokens: list[str], is_expected: bool) -> None:
        """`is_expected` is whether a saved model takes numbers in `column`, however few it has."""
        self.column, self.name, self._is_expected = column, column.name, is_expected
        cell, digits = pl.col("cell"), pl.col("digits").str.strip_chars()
        normalized = pl.col("raw").str.normalize("NFKC").str.strip_chars()
        unquoted = normalized.str.replace(r"""^=?["'](.*)["']$""", "$1")
        signed = unquoted.str.replace("\u2212", "-").str.replace(r"^([\d.,]+)-$", "-$1")
        cells = column.drop_nulls().alias("raw").value_counts().with_columns(cell=signed)
        cells = cells.filter(
            ~cell.str.contains(_MISSING_PATTERN.pattern) & ~cell.is_in(missing_tokens)
        )
        cells = cells.with_columns(cell.str.extract_groups(_NUMBER_PATTERN).struct.unnest())
        cells = cells.with_columns(
            digits=pl.when(~digits.str.contains(_NON_NUMBER_PATTERN)).then(digits)
        )
        self.cells = self._classify_suffixes(cells)
        """One row per distinct non-missing value. `digits` is null if it is not a number."""

    def _classify_suffixes(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Add each cell's `unit` and `is_flagged`, and clear the `digits` of text such as 12B."""
        suffix, numbers = pl.col("suffix"), cells.drop_nulls("digits")
        suffixes = numbers["suffix"].value_counts(sort=True)["suffix"][:100].to_list()
        known_units = [text for text in suffixes if text and units.parse_unit(text)]
        # Letters such as C and F are flags, unless other cells show that they are units.
        has_units = known_units and (known_units == suffixes or max(map(len, known_units)) > 1)
        is_plain = (pl.col("prefix") == "") & suffix.is_in(
            ["", *(known_units if has_units else [])]
        )
        plain = numbers.filter(is_plain)
        # 1, 2 and 2B are classes, and 59.9N and 33.9S are coordinates.
        has_decimals = numbers["digits"].str.contains("[.,]").any() and not {*suffixes} <= {*"NSEW"}
        is_mostly_plain = 2 * plain["count"].sum() >= numbers["count"].sum()
        is_measured = (
            self._is_expected or has_decimals or (_is_continuous(plain) and is_mostly_plain)
        )
        has_flag = (suffix == "") | suffix.str.contains(_FLAG_PATTERN)
        is_flagged = ~is_plain & has_flag & (is_measured and not has_units)
        is_trace = pl.col("cell").str.contains(_TRACE_PATTERN) & is_measured
        return cells.with_columns(
            digits=pl.when(is_trace).then(pl.lit("0")).when(is_plain | is_flagged).then("digits"),
            unit=pl.when(is_plain & (suffix != "")).then(suffix),
            is_flagged=is_flagged,
            is_trace=is_trace,
        )

    def is_numeric(self) -> bool:
        if self.cells.is_empty():
            # Between blanks, M or X is a flag and None a category.
            return not self.column.null_count() or not self.column.is_in(["M", "X", "None"]).any()
        numbers = self.cells.drop_nulls("digits")
        is_bracketed = pl.col("cell").str.contains(_BRACKETED_NUMBER_PATTERN)
        text_cells = self.cells.filter(pl.col("digits").is_null() & ~is_bracketed)
        text_fraction = int(text_cells["count"].sum()) / int(self.cells["count"].sum())
        if self._is_expected and numbers.height:
            return True
        if not _is_continuous(numbers.filter(pl.col("bound") == "")):
            return text_fraction <= 0.03  # 1, 2 and Brood are classes
        return text_fraction <= (0.8 if text_cells.height <= 2 else 0.2)

    def detect_decimal_marks(self) -> set[str]:
        """Return the decimal marks (point, comma) that the cells use unambiguously."""
        digits = self.cells["digits"]
        digits = digits.filter(~digits.str.contains(_AMBIGUOUS_SEPARATOR_PATTERN))
        patterns = _DECIMAL_MARK_PATTERNS.items()
        return {mark for mark, pattern in patterns if digits.str.contains(pattern).any()}

    def parse_numbers(self, raw_table: RawTable, file_marks: set[str]) -> pl.Series:
        digits, bound = pl.col("digits"), pl.col("bound")
        mark = raw_table.options.decimal or self._resolve_decimal_mark(file_marks)
        separator, decimal = ".," if mark == "comma" else ",."
        is_grouped = digits.str.contains(_GROUPED_DIGITS_PATTERN.format(separator, decimal))
        ungrouped = digits.str.replace_all(f"[{separator}' ]", "")
        text = pl.when(is_grouped).then(ungrouped).otherwise(digits)
        number = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        is_below_limit = bound.is_in(["<", "≤"]) & (number > 0)
        cells = self.cells.with_columns(
            number=pl.when(is_below_limit).then(number / 2).otherwise(number)
        )
        cells = self._convert_to_common_unit(cells.sort("count", "raw", descending=True), raw_table)

        if len(bracketed := cells["cell"].str.extract(_BRACKETED_NUMBER_PATTERN, 0).drop_nulls()):
            raise SkerryError(
                f"In {self.name}, {bracketed[0]} could be a negative number or an estimate. "
                "Write it with a minus or plainly, or --ignore the column."
            )
        for reading, is_selected in {
            "with no number as missing": number.is_null(),
            "below a detection limit as half of it": is_below_limit,
            "beyond a limit as the limit": (bound != "") & ~is_below_limit,
            "with a trace as 0": pl.col("is_trace"),
            "without the flag letter": pl.col("is_flagged"),
        }.items():
            if (selected := cells.filter(is_selected)).height:
                count = format_count(int(selected["count"].sum()), "cell")
                examples = format_list((repr(cell[:30]) for cell in selected["cell"]), 3)
                raw_table.notes.append(f"In {self.name}, took {count} {reading}: {examples}.")
        return self.map_values(cells["raw"], cells["number"])

    def map_values(self, raw: pl.Series, numbers: pl.Series) -> pl.Series:
        if raw.is_empty():
            return pl.Series(self.name, dtype=pl.Float64).clear(len(self.column))
        return self.column.replace_strict(raw, numbers, default=None, return_dtype=pl.Float64)

    def _convert_to_common_unit(self, cells: pl.DataFrame, raw_table: RawTable) -> pl.DataFrame:
        cell_units = cells.drop_nulls(["digits", "unit"])["unit"]
        for unit in cell_units.unique(maintain_order=True):
            converted = units.convert_units(pl.col("number"), self.name, unit, cell_units[0])
            number = pl.when(pl.col("unit") == unit).then(converted).otherwise("number")
            cells, raw_table.units[self.name] = cells.with_columns(number=number), cell_units[0]
        return cells

    def _resolve_decimal_mark(self, file_marks: set[str]) -> str:
        column_marks = self.detect_decimal_marks()
        if len(column_marks) == 1:
            return column_marks.pop()
        digits = self.cells["digits"]
        ambiguous_values = digits.filter(digits.str.contains(_AMBIGUOUS_SEPARATOR_PATTERN)).sort()
        has_commas, has_points = (ambiguous_values.str.contains(f"[{m}]").any() for m in ",.")
        if not has_commas and not (has_points and "comma" in file_marks):
            return "point"
        if not column_marks and not has_points and len(file_marks) == 1:
            return next(iter(file_marks))
        raise SkerryError(
            f"In {self.name}, {ambiguous_values[0]!r} could have a decimal mark or a thousands "
            "separator. Say which with --decimal point or --decimal comma."
        )


def _is_continuous(numbers: pl.DataFrame) -> bool:
    """Return whether the cells `numbers` look like measurements rather than class labels."""
    return numbers.height > 5 or numbers["digits"].str.contains("[.,]|^0").any()
