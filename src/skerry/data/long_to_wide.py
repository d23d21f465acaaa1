"""Pivot long-form tables (one row per variable) to one column per variable."""

from collections.abc import Sequence

import polars as pl

from skerry.data import names, units
from skerry.data.table import ROW_COLUMN, TIME_COLUMN, RawTable
from skerry.errors import SkerryError

_VARIABLE_COLUMN_PATTERN = (
    r"(air |observed |result )?(param(eter|etre|etro)?|variable|variavel|var|pollutant|polluant"
    r"|poluente|contaminante|inquinante|schadstoff|element|component|komponente|species?|metric"
    r"|measurand|item|measure|indicator|datatype|data type|determinand|characteristic|magnitud"
    r"|quantity|analyte|sensor type|grootheid omschrijving|測項)( (name|id|code|label))?"
)
_VALUE_COLUMN_PATTERN = (
    r"(data |sample |result measure |measured |obs )?(value|val|valor|valeur|valore|wert|messwert"
    r"|(numerieke)?waarde|verdi|varde|arvo|hodnota|concentration|measurement|result(at|ado)?"
    r"|result measure|reading|arithmetic mean)"
)
_UNIT_COLUMN_PATTERN = (
    r"units?( of measure(ment)?)?|unit (name|code)|unite|unidad|unidade|einheit|enhet|uom"
)
_LABEL_PATTERN = (
    r"\w*temp\w*|t(max|min|avg|obs)|prcp|snow|snwd|precip\w*|rain\w*|humid\w*|rh|wind\w*|ws|wd|ph"
    r"|pres(s|sure)?|dew\w*|aqi|nox?|salinity|conductivity|turbidity|oxygen|nitrate|discharge"
)
MAX_VARIABLE_COUNT = 2000


def detect_long_form_columns(raw_table: RawTable, targets: Sequence[str]) -> list[str]:
    """Return the variable and value columns of a long-form `raw_table`, or an empty list."""
    frame, configured_columns = raw_table.frame, raw_table.options.long_form
    if configured_columns is not None:
        matched_columns = names.find_existing_columns(configured_columns, frame.columns)
        count = len(names.split_column_names(configured_columns, matched_columns))
        if count != 2 and [word.lower() for word in configured_columns] != ["no"]:
            raise SkerryError(
                "long_form takes two columns, as in parameter,value, or 'no'. "
                f"Got {','.join(configured_columns)!r}."
            )
        return matched_columns if len(matched_columns) == 2 else []
    value_columns = _filter_names(frame.columns, _VALUE_COLUMN_PATTERN)
    if not value_columns or names.find_existing_columns(targets, frame.columns):
        return []
    text_columns = [c.name for c in frame if c.dtype == pl.String and c.name != value_columns[0]]
    variable_columns = sorted(
        _filter_names(frame.columns, _VARIABLE_COLUMN_PATTERN),
        key=lambda name: name not in text_columns or names.contains_pattern(name, "code|id"),
    ) or [
        name
        for name in (text_columns if targets else ())
        if names.find_existing_columns(targets, frame[name][:10_000].drop_nulls().unique())
    ]
    return [variable_columns[0], value_columns[0]] if variable_columns else []


def detect_variable_key(raw_table: RawTable, key_columns: list[str]) -> list[str]:
    """Return the variable and value columns, if one of the detected sites names variables.

    If several columns hold values, they are stacked first: `max` of `pm25` becomes `pm25 max`.
    """
    frame, unit_column = raw_table.frame, find_unit_column(raw_table)

    def holds_variables(name: str) -> bool:
        labels = frame[name][:100_000].drop_nulls().unique().cast(pl.String).sort()[:200]
        if sum(map(_is_variable_label, labels)) >= max(2, len(labels) / 2):
            return True
        pairs = frame[[name, unit_column]].unique() if unit_column else None
        return pairs is not None and pairs[:, 0].is_unique().all() and pairs[:, 1].n_unique() > 1

    if not (variable := next(filter(holds_variables, raw_table.sites[::-1]), None)):
        return []
    keys = [name for name in {TIME_COLUMN, *key_columns, *raw_table.sites} if name != variable]
    columns = [
        name
        for name, column_type in raw_table.column_types.items()
        if column_type == "number" and name not in (*keys, variable)
        if frame[[*keys, name]].n_unique() > frame[keys].n_unique()
    ]
    if not (columns := _filter_names(columns, _VALUE_COLUMN_PATTERN) or columns):
        return []
    raw_table.sites.remove(variable)
    if columns[1:] and not names.is_unnamed_column(columns[0]):
        stacks = ([pl.col(variable) + f" {x}", frame[x].alias(columns[0])] for x in columns)
        raw_table.frame = pl.concat(map(frame.drop(columns).with_columns, stacks))
        for name in columns[1:]:
            del raw_table.column_types[name]
    return [variable, columns[0]]


def _is_variable_label(label: str) -> bool:
    return bool(units.detect_pollutant(label)) or names.contains_pattern(label, _LABEL_PATTERN)


def _filter_names(columns: list[str], pattern: str) -> list[str]:
    return [name for name in columns if names.matches_pattern(name, pattern)]


def find_unit_column(raw_table: RawTable) -> str | None:
    return next(iter(_filter_names(raw_table.frame.columns, _UNIT_COLUMN_PATTERN)), None)


def pivot_to_wide(
    raw_table: RawTable, variable_column: str, value_column: str, keys: list[str]
) -> list[str]:
    """Pivot `value_column` to one column per variable, and return the new columns' names.

    The result has one row per combination of `keys` and time.
    """
    if raw_table.column_types[value_column] == "text":
        raise SkerryError(f"The values in {value_column} are not numbers. Check --long-form.")
    frame, unit_column = raw_table.frame, find_unit_column(raw_table)
    if null_count := frame[variable_column].null_count():
        raw_table.note_dropped_rows(null_count, f"with no {variable_column}")
        frame = frame.drop_nulls(variable_column)
    if frame[variable_column].n_unique() > MAX_VARIABLE_COUNT:
        raise SkerryError(
            f"{variable_column} names over {MAX_VARIABLE_COUNT:,} variables. Check --long-form."
        )
    variable_units: dict[str, str] = {}
    if unit_column:
        pairs = frame.drop_nulls([unit_column, value_column]).group_by(variable_column, unit_column)
        for name, unit, _ in pairs.len("__n__").sort("__n__", unit_column, descending=True).rows():
            if unit != (common_unit := variable_units.setdefault(name, str(unit))):
                converted = units.convert_units(pl.col(value_column), name, str(unit), common_unit)
                row_mask = (pl.col(variable_column) == name) & (pl.col(unit_column) == unit)
                values = pl.when(row_mask).then(converted).otherwise(value_column)
                frame = frame.with_columns(values.alias(value_column))
                raw_table.notes.append(f"Converted some of {name} from {unit} to {common_unit}.")
    keys = [*keys, TIME_COLUMN] if TIME_COLUMN in frame else keys
    pivot_columns = (variable_column, value_column, unit_column, *keys)
    other_columns = [name for name in raw_table.column_types if name not in pivot_columns]
    # Duplicate measurements keep separate rows and are merged later with other duplicates.
    frame = frame.with_columns(__occurrence__=pl.int_range(pl.len()).over(*keys, variable_column))
    index = [*keys, "__occurrence__"]
    groups = frame.group_by(index, maintain_order=True)
    varies = groups.agg(pl.col(other_columns).n_unique()).select((pl.col(other_columns) > 1).any())
    shared_columns = [name for name in other_columns if not varies[name][0]]
    wide = frame.pivot(variable_column, index=index, values=value_column)
    new_columns = [name for name in wide.columns if name not in index]
    shared_columns = [name for name in shared_columns if name not in new_columns]
    first_rows = groups.agg(pl.col(ROW_COLUMN, *shared_columns).first())
    raw_table.frame = first_rows.join(wide, index, nulls_equal=True, maintain_order="left")
    raw_table.drop_columns(["__occurrence__"])
    if dropped_columns := [name for name in other_columns if name not in shared_columns]:
        raw_table.notes.append(
            f"Left out {', '.join(dropped_columns)}, which differ from variable to variable."
        )
    for name in raw_table.column_types.keys() - raw_table.frame.columns:
        del raw_table.column_types[name]
    raw_table.units |= variable_units
    raw_table.inferred_settings["long_form"] = f"{variable_column},{value_column}"
    raw_table.column_types |= dict.fromkeys(new_columns, "number")
    return new_columns
