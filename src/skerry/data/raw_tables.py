"""Parse a raw table's times, values and sites, and apply the job's column names and units."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import polars as pl

from skerry.config.reader_options import parse_column_pairs
from skerry.data import (
    csv_reader,
    long_to_wide,
    names,
    row_cleaning,
    sentinels,
    site_detection,
    times,
    type_inference,
    unit_conversion,
    units,
    wide_to_long,
)
from skerry.data.table import ROW_COLUMN, TIME_COLUMN, NoTableError, RawTable, sample_column
from skerry.errors import SkerryError, format_list

_ROW_COUNTER_PATTERN = (
    r"no|nr|n|num|index|idx|id|row|(row|entry) ?(id|names?|number)|record|rec|sr? no|"
)


def prepare_raw_table(raw_table: RawTable) -> None:
    """Drop blank and footer rows from `raw_table`, rename its columns and add the row index."""
    if "header" in raw_table.inferred_settings and raw_table.frame.width:
        row_cleaning.drop_blank_rows(raw_table)
        row_cleaning.drop_footer_rows(raw_table)
    if raw_table.frame.is_empty():
        raise NoTableError("It has no rows of data.")
    _apply_configured_renames(raw_table)
    raw_table.frame = raw_table.frame.with_row_index(ROW_COLUMN)


def parse_raw_table(raw_table: RawTable, targets: Sequence[str], timed: bool) -> None:
    """Parse the times and values of `raw_table`, and detect its owner and site columns."""
    options, columns = raw_table.options, raw_table.frame.columns[1:]
    target_columns = names.find_existing_columns(targets, columns)
    expected_types = {name: column.kind for name, column in options.expected_columns.items()}
    expected_names = expected_types.keys() - options.required_columns
    expected_columns = [name for name in columns if name in expected_names]
    raw_table.owner_column = names.match_column(options.owner, columns) if options.owner else None
    raw_table.sites = names.find_existing_columns([options.site], columns) if options.site else []
    key_columns = list(dict.fromkeys(filter(None, [raw_table.owner_column, *raw_table.sites])))
    time_columns = names.find_existing_columns(options.time, columns)
    required_columns = names.find_existing_columns(options.required_columns, columns)
    ignored_columns = names.find_existing_columns(options.ignore, columns)
    kept_columns = {*target_columns, *expected_columns, *key_columns, *required_columns}
    raw_table.drop_columns({*ignored_columns} - {*kept_columns, *time_columns})

    non_time_columns = {*target_columns, *expected_columns, *key_columns} - {*time_columns}
    roles = times.parse_time_columns(raw_table, timed, non_time_columns, required_columns)
    if raw_table.frame.is_empty():
        raise NoTableError("It has no rows of data.")
    raw_table.row_count = raw_table.frame.height
    others = [raw_table.frame[x] for x in raw_table.list_data_columns() if x not in kept_columns]
    raw_table.drop_columns([c.name for c in others if _is_empty_or_index_column(c, columns[0])])
    if timed and not target_columns:
        wide_to_long.unpivot_time_columns(raw_table, roles)

    # Inference input may lack the target, so the other expected columns decide wide or long form.
    missing_columns = [name for name in options.expected_columns if name not in columns]
    is_wide = options.expected_columns and not missing_columns and not options.long_form
    long_form_columns = []
    if not is_wide:
        long_form_columns = long_to_wide.detect_long_form_columns(
            raw_table, targets or missing_columns
        )
    columns, keys = raw_table.list_data_columns(), key_columns + long_form_columns[:1]
    label_columns = {name for name in columns if site_detection.is_label_column(name, options)}
    label_columns -= {x for x in label_columns if site_detection.is_measurement(raw_table.frame[x])}
    label_columns = (label_columns | {*keys}) - {*target_columns}
    # A column that already has a saved model's type needs no inference.
    typed_columns = _cast_expected_columns(raw_table, {*columns} - label_columns, timed)
    labels = {x: site_detection.normalize_labels(raw_table.frame[x]) for x in label_columns}
    converted = typed_columns | labels
    raw_table.frame = pl.DataFrame([converted.get(c.name, c) for c in raw_table.frame])
    raw_table.column_types = dict.fromkeys(columns, "text")
    value_columns = [name for name in columns if name not in converted]
    if value_columns:
        csv_reader.validate_single_numbers(raw_table, value_columns)
        type_inference.parse_value_columns(raw_table, value_columns)
    if not raw_table.sites:
        unit_column = long_to_wide.find_unit_column(raw_table)
        reserved_columns = {*target_columns, *expected_columns, *key_columns, *long_form_columns}
        reserved_columns |= {unit_column or "", wide_to_long.VALUE_COLUMN}
        candidates = [name for name in columns if name not in reserved_columns]
        raw_table.sites = site_detection.detect_site_columns(raw_table, candidates, keys, timed)
        is_undecided = not (long_form_columns or is_wide or target_columns or options.long_form)
        if timed and is_undecided and TIME_COLUMN in raw_table.frame:
            long_form_columns = long_to_wide.detect_variable_key(raw_table, key_columns)
    if raw_table.sites:
        raw_table.inferred_settings["site"] = ",".join(raw_table.sites)
    if long_form_columns:
        keys = list(dict.fromkeys(key_columns + raw_table.sites))
        variable_column, value_column = long_form_columns
        new_columns = long_to_wide.pivot_to_wide(raw_table, variable_column, value_column, keys)
        for name in names.find_existing_columns(options.ignore, new_columns):
            del raw_table.column_types[name]
        _apply_configured_renames(
            raw_table, [name for name in new_columns if name in raw_table.column_types]
        )
    if value_columns:
        type_inference.clean_numeric_columns(raw_table)
    for name in typed_columns:
        raw_table.column_types[name] = expected_types.get(name, "number")
        if unit := units.extract_unit_from_name(name):
            raw_table.units.setdefault(name, unit)
    _read_adjacent_unit_columns(raw_table)
    rename_columns(raw_table, unit_conversion.convert_columns(raw_table))


def _cast_expected_columns(
    raw_table: RawTable, columns: set[str], timed: bool
) -> dict[str, pl.Series]:
    """Return as floats those of `columns` that hold only valid values of their expected type."""
    options, typed_columns = raw_table.options, {}
    if options.missing or not set() < options.expected_columns.keys() <= columns:
        return {}
    for name in columns:
        column, degrees = raw_table.frame[name], type_inference.DEGREES_BY_COMPASS_POINT
        # Another column's type matters only to the resampling of timed rows.
        expected = options.expected_columns.get(name)
        kind = expected.kind if expected else "text" if timed else "number"
        is_direction = kind == "direction"
        if is_direction and len(column) < 5000 and {*(cells := column.to_list())} <= {*degrees}:
            typed_columns[name] = pl.Series(name, [degrees[cell] for cell in cells], pl.Float64)
        elif kind != "text" and column.dtype.is_numeric():
            column = column if column.dtype == pl.Float64 else column.cast(pl.Float64)
            values = column.to_numpy()
            is_valid = (abs(values) <= (360 if is_direction else 1e19)).sum() == column.count()
            if is_valid and not sentinels.has_sentinel(values):
                typed_columns[name] = column
    return typed_columns


def rename_columns(raw_table: RawTable, renames: dict[str, str]) -> None:
    if not renames:
        return
    name_counts = Counter(renames.get(name, name) for name in raw_table.frame.columns)
    if duplicate_names := [name for name in renames.values() if name_counts[name] > 1]:
        raise SkerryError(f"Two columns would be named {duplicate_names[0]!r}. Check --rename.")
    for name in renames:  # A new name may lack the old one's unit.
        if unit := units.extract_unit_from_name(name):
            raw_table.units.setdefault(name, unit)
    raw_table.frame = raw_table.frame.rename(renames)
    raw_table.column_types = {renames.get(k, k): v for k, v in raw_table.column_types.items()}
    raw_table.units = {renames.get(k, k): v for k, v in raw_table.units.items()}


def _apply_configured_renames(raw_table: RawTable, columns: list[str] | None = None) -> None:
    renames, index = {}, names.NameIndex(raw_table.frame.columns if columns is None else columns)
    for old_name, new_name in parse_column_pairs(raw_table.options.rename).items():
        if column := index.find_column(old_name):
            renames[column] = new_name
    rename_columns(raw_table, renames)
    # New data for a trained model may spell its columns differently.
    columns, expected_columns = raw_table.list_data_columns(), raw_table.options.expected_columns
    rename_columns(raw_table, names.build_spelling_renames(columns, expected_columns))
    rename_columns(raw_table, unit_conversion.match_names_across_units(raw_table))


def _is_empty_or_index_column(column: pl.Series, first_name: str) -> bool:
    """Return whether `column` is unnamed and empty, or is a row counter."""
    is_unnamed = names.is_unnamed_column(column.name)
    if is_unnamed and (column.cast(pl.String).str.strip_chars().fill_null("") == "").all():
        return True
    has_counter_name = names.matches_pattern(column.name, _ROW_COUNTER_PATTERN)
    if not (has_counter_name or (is_unnamed and column.name == first_name)):
        return False
    counter = column[:10_000].cast(pl.String).cast(pl.Float64, strict=False)
    if len(counter) < 3 or not 0 <= (counter[0] or 0) < 10_000_000:  # 20240131 is a date
        return False
    # An index keeps its gaps when a frame is filtered before it is saved.
    steps = counter.diff()
    increment_mask = (steps > 0) & (counter % 1 == 0) if is_unnamed else steps.abs() == 1
    return increment_mask.sum() >= 0.9 * (len(counter) - 1)


def _read_adjacent_unit_columns(raw_table: RawTable) -> None:
    """Set each numeric column's unit from a unit or status column directly to its right."""
    for (name, column_type), (next_name, next_type) in pairwise(raw_table.column_types.items()):
        has_unit_name = next_type == "text" and names.contains_pattern(next_name, "units?|status")
        if column_type == "text" or not has_unit_name:
            continue
        cells = sample_column(raw_table.frame[next_name]).unique().sort()
        texts = (text for cell in cells for text in (cell, cell.partition(" ")[2]))
        unit_texts = map(names.strip_bracketed_text, texts)
        texts_by_unit = {
            unit: text for text in unit_texts if len(text) > 1 and (unit := units.parse_unit(text))
        }
        if len(texts_by_unit) > 1:
            raise SkerryError(
                f"{name} is in more than one unit ({format_list(texts_by_unit.values())}). Put "
                "each unit's rows in a file of their own, and choose one unit with --units."
            )
        for text in texts_by_unit.values():
            raw_table.units.setdefault(name, text)
