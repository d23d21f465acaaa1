"""Infer each column's type: number, direction or text."""

import numpy as np
import polars as pl

from skerry.data import names, sentinels, units
from skerry.data.numbers import TextColumnParser
from skerry.data.table import RawTable, sample_column
from skerry.errors import format_list

# In a column of text only these are missing: None may be a treatment, and M a flag.
NULL_TOKENS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]

_COMPASS_POINTS = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW"
DEGREES_BY_COMPASS_POINT = {point: 22.5 * i for i, point in enumerate(_COMPASS_POINTS.split())}
# Keyed by sorted letters, because north-east is east-north in Chinese.
_DEGREES_BY_SORTED_LETTERS = {
    "".join(sorted(point)): degrees for point, degrees in DEGREES_BY_COMPASS_POINT.items()
}
_COMPASS_REPLACEMENTS = {"NORTH": "N", "SOUTH": "S", "EAST": "E", "WEST": "W", "-": "", " ": ""}
_COMPASS_REPLACEMENTS |= dict(zip("北南東东西ZVLØÖ", "NSEEWSWEEE", strict=True))
_CALM_WIND_TOKENS = {"C", "CV", "CALM", "CALMA", "CALME", "VAR", "VRB", "VARIABLE", "静穏", "静风"}
_DIRECTION_COLUMN_PATTERN = (
    r"wd\d*|wdir|w dir|winddir\w*|drct|\w*richt(ung|ing)|\w*retning|\w*riktning|\w*[风風]向\w*"
    r"|direction|direcao|direccion|direzione|bearing|(wind|gust|vento|viento|wave) ?dir|dir wind"
)
_NON_DIRECTION_PATTERN = (
    r"std|sd|sigma|flag|source|uncert|qc|code|lon\w*|lng|lat\w*|zenith|elev\w*|temp\w*|spread"
)
_DIRECTION_SAMPLE_SIZE = 2000


def parse_value_columns(raw_table: RawTable, columns: list[str]) -> None:
    """Convert `columns` to numbers or normalized text, and record their types in `raw_table`."""
    missing_tokens, parsers, converted_columns = _list_configured_missing_tokens(raw_table), [], []
    text_columns = set(names.find_existing_columns(raw_table.options.text_columns, columns))
    raw_table.column_types |= dict.fromkeys(columns, "number")
    expected_types = {name: c.kind for name, c in raw_table.options.expected_columns.items()}
    for column in raw_table.frame.select(columns):
        name, is_text = column.name, column.name in text_columns
        if is_text:  # 3.0 and 3 are one label.
            column = column.cast(pl.String).str.replace(r"^\s*(-?\d+)\.0+\s*$", "$1")
        elif column.dtype.is_numeric() or column.dtype == pl.Boolean or not column.count():
            column = column.cast(pl.Float64, strict=False)
        else:
            column, is_expected = column.cast(pl.String), expected_types.get(name, "text") != "text"
            # Classify a long column from a sample, because all its cells may be distinct.
            sample = column if len(column) < 50_000 else sample_column(column, 5000)
            parser = TextColumnParser(sample, missing_tokens, is_expected)
            degrees = _parse_compass_points(parser, expected_types.get(name) == "direction")
            is_text = degrees is None and not parser.is_numeric()
            if not is_text and sample is not column:
                parser = TextColumnParser(column, missing_tokens, True)
                degrees = _parse_compass_points(parser, expected_types.get(name) == "direction")
            if degrees is not None:
                column, raw_table.column_types[name] = degrees, "direction"
            elif not is_text:
                parsers.append(parser)
        if is_text:
            column, raw_table.column_types[name] = _normalize_text(column, missing_tokens), "text"
        converted_columns.append(column)
    frame = raw_table.frame = raw_table.frame.with_columns(converted_columns)

    decimal_marks = {mark for parser in parsers for mark in parser.detect_decimal_marks()}
    numeric_columns = (frame[name] for name in columns if raw_table.column_types[name] == "number")
    float_samples = (column[:400] for column in numeric_columns if column.dtype.is_float())
    if parsers and any((column % 1 > 0).any() for column in float_samples):
        decimal_marks.add("point")
    if "separator" in raw_table.inferred_settings:
        mark = raw_table.options.decimal or ("comma" if decimal_marks == {"comma"} else "point")
        raw_table.inferred_settings.setdefault("decimal", mark)
    for parser in parsers:
        raw_table.frame = raw_table.frame.with_columns(
            parser.parse_numbers(raw_table, decimal_marks)
        )


def clean_numeric_columns(raw_table: RawTable) -> None:
    """Mask sentinels in the numeric columns of `raw_table`, and detect units and directions."""
    columns = [name for name, type_ in raw_table.column_types.items() if type_ == "number"]
    sentinels.mask_sentinels(raw_table, columns, _list_configured_missing_tokens(raw_table))
    for column in raw_table.frame.select(columns):
        name, expected = column.name, raw_table.options.expected_columns.get(column.name)
        if name not in raw_table.units and (unit := units.extract_unit_from_name(name)):
            raw_table.units[name] = unit
        unit = raw_table.units.get(name, "")
        if expected.kind == "direction" if expected else _is_direction_column(column, unit):
            raw_table.column_types[name] = "direction"
            is_invalid = (column.abs() > 360).fill_null(False)  # such as 990, for a variable wind
            if len(invalid_values := column.filter(is_invalid).unique().sort()):
                listing = format_list((f"{value:g}" for value in invalid_values), 3)
                raw_table.notes.append(f"Took {listing} as missing in the direction {name}.")
                raw_table.frame = raw_table.frame.with_columns(column.set(is_invalid, None))


def _list_configured_missing_tokens(raw_table: RawTable) -> list[str]:
    configured_tokens = raw_table.options.missing
    return [token.strip() for item in configured_tokens for token in (item, *item.split(","))]


def _normalize_text(column: pl.Series, missing_tokens: list[str]) -> pl.Series:
    cell = pl.first().str.normalize("NFC").str.strip_chars()
    normalized = pl.when(~cell.is_in(NULL_TOKENS + missing_tokens)).then(cell)
    return column.to_frame().lazy().select(normalized).collect().to_series()


def _parse_compass_points(parser: TextColumnParser, is_expected: bool) -> pl.Series | None:
    """Convert `parser`'s column from compass points to degrees, or return None if it has others."""
    if not 0 < parser.cells.height < 100:
        return None
    words = parser.cells["cell"].str.to_uppercase()
    points = words.str.replace_many(_COMPASS_REPLACEMENTS)
    # O is east in German and Dutch, and west in French, Spanish, Italian and Portuguese.
    letters = "".join(points.filter(points.str.contains("^[NSEWO]{1,3}$")))
    letter_o_meaning = "E" if "W" in letters else "W" if "E" in letters else "O"
    angles = [
        _DEGREES_BY_SORTED_LETTERS.get("".join(sorted(point.replace("O", letter_o_meaning))))
        for point in points
    ]
    degrees, counts = pl.Series(angles, dtype=pl.Float64), parser.cells["count"]
    invalid_count = counts.filter(degrees.is_null() & ~words.is_in(_CALM_WIND_TOKENS)).sum()
    has_direction_name = names.contains_pattern(parser.name, _DIRECTION_COLUMN_PATTERN + "|wind|dd")
    is_likely = is_expected or (letters and (has_direction_name or degrees.n_unique() > 6))
    is_valid = 50 * invalid_count <= counts.sum()
    return parser.map_values(parser.cells["raw"], degrees) if is_likely and is_valid else None


def _is_direction_column(column: pl.Series, unit: str) -> bool:
    """Return whether `column` has angles in degrees, by its name, its `unit` or its values."""
    name = column.name
    if names.contains_pattern(name, _NON_DIRECTION_PATTERN) or "10s" in name:
        return False
    if names.contains_pattern(name, _DIRECTION_COLUMN_PATTERN + "|^dd$"):
        return (column.abs() > 360).sum() <= column.count() / 2
    values = column[:_DIRECTION_SAMPLE_SIZE].drop_nulls().to_numpy()
    is_in_degrees = units.get_canonical_unit_name(unit) == "deg"
    is_in_range = len(values) and values.min() >= 0 and 180 < values.max() <= 360
    if not is_in_range or (units.parse_unit(unit) and not is_in_degrees):
        return False
    if is_in_degrees or names.contains_pattern(name, r"\w*dir(\d+m?)?|[mt]?wd\d*m?|heading|dd"):
        return bool(values.min() < 150)  # Temperatures in kelvin are higher.
    # Only an angle jumps across north, in both senses, more often than by half of its range.
    changes = np.diff(values)
    wrap_counts = (changes > 300).sum(), (changes < -300).sum()
    is_circular = min(wrap_counts) >= 3 and sum(wrap_counts) > (abs(abs(changes) - 180) < 30).sum()
    return bool(is_circular and np.histogram(values, 4, (0, 360))[0].min() > len(values) / 100)
