"""Convert a raw table to the units of the job, or of a saved model's training data."""

from collections import Counter

import polars as pl

from skerry.config.reader_options import parse_column_pairs
from skerry.data import names, units
from skerry.data.table import RawTable, describe_unit
from skerry.errors import SkerryError

# A file that states no unit is unlikely to be in one of these.
_UNUSUAL_UNITS = {
    units.parse_unit(text)
    for text in ("degF", "K", "inHg", "mmHg", "mph", "kt", "in", "ft", "mi", "lb")
}


def match_names_across_units(raw_table: RawTable) -> dict[str, str]:
    """Map columns such as 'T (°F)' to the model's 'T (°C)' or 'T', and record their units."""
    expected_columns, columns = raw_table.options.expected_columns, raw_table.frame.columns
    missing = [
        name for name, column in expected_columns.items() if column.unit and name not in columns
    ]
    if not missing:
        return {}
    stated_units = {
        name: unit
        for name in columns
        if name not in expected_columns
        if (unit := raw_table.units.get(name) or units.extract_unit_from_name(name))
    }
    keys = {name: names.compute_unitless_key(name) for name in (*missing, *stated_units)}
    key_counts = Counter(keys.values())
    missing_by_key = {keys[name]: name for name in missing}
    renames = {
        name: missing_by_key[keys[name]]
        for name in stated_units
        if keys[name] in missing_by_key and key_counts[keys[name]] == 2
    }
    raw_table.units |= {name: stated_units[name] for name in renames}
    return renames


def convert_columns(raw_table: RawTable) -> dict[str, str]:
    """Convert the numeric columns of `raw_table`, and return the renames that this requires."""
    options, types = raw_table.options, raw_table.column_types
    index = names.NameIndex(name for name in types if types[name] != "text")
    target_units, new_names = {}, {}
    for name, unit in parse_column_pairs(options.units).items():
        if column := index.find_column(name):
            target_units[column] = unit
            # The unit in a name such as 'Temp (K)' will be wrong.
            if names.compute_name_key(column) != names.compute_name_key(name):
                new_names[column] = name
    model_units = {
        name: column.unit
        for name, column in options.expected_columns.items()
        if column.unit is not None and name in index.columns and name not in target_units
    }
    renames = parse_column_pairs(options.rename)
    for name, unit in parse_column_pairs(options.file_units).items():
        if column := index.find_column(name) or index.find_column(renames.get(name, name)):
            raw_table.units[column] = unit
            if not options.standard and column not in target_units | model_units:
                raw_table.notes.append(
                    f"{column} stays in {unit}, as the job has no --units for it."
                )
    for name, model_unit in model_units.items():
        if not (unit := raw_table.units.get(name, "")):
            continue
        if not model_unit:
            _validate_unconvertible_unit(raw_table, name, unit)
        elif units.parse_unit(unit):
            target_units[name] = model_unit
        else:
            raw_table.notes.append(
                f"The unit {unit!r} of {name} is not known, so its values are taken as "
                f"{model_unit}, the model's unit."
            )
    conversions = []
    for name, unit in target_units.items():
        source, raw_table.units[name] = raw_table.units.get(name, unit), unit
        if units.get_canonical_unit_name(source) != units.get_canonical_unit_name(unit):
            conversions.append(units.convert_units(pl.col(name), name, source, unit).alias(name))
            raw_table.notes.append(f"Converted {name} from {source} to {unit}.")
    if conversions:  # Applied together, as each change to a frame costs a pass over its columns.
        raw_table.frame = raw_table.frame.with_columns(conversions)
    return new_names


def _validate_unconvertible_unit(raw_table: RawTable, name: str, unit: str) -> None:
    """Handle a stated `unit` for a column whose training data stated none."""
    if not describe_unit(unit):  # The training data may have stated the same text.
        return
    problem = f"{name} is in {unit}, but the model's training data stated no unit for it"
    is_declared = names.find_existing_columns(
        parse_column_pairs(raw_table.options.file_units), [name]
    )
    if is_declared or units.parse_unit(unit) in _UNUSUAL_UNITS:
        raise SkerryError(
            f"{problem}, so it cannot be converted. Give values like the training data's and "
            f"state no unit, or train again with --units '{name}=UNIT'."
        )
    raw_table.notes.append(f"{problem}. The values are used as they are.")
