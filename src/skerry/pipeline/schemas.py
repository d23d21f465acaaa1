"""Reconciling owners' schemas. Nodes read their files separately, so no reader has done it."""

from collections.abc import Iterable, Mapping
from copy import replace

from skerry.config import Job
from skerry.config.conventions import DataConventions
from skerry.data import names, units
from skerry.data.clocks import MIXED_FILES_HINT
from skerry.data.resampling import DAILY, Frequency
from skerry.data.table import TableSchema
from skerry.errors import SkerryError, format_list

_READABLE_UNITS = {
    units.parse_unit(text): text for text in ("degC", "degF", "K", "Pa", "hPa", "kPa", "inHg")
}


def normalize_column_names(schemas: Mapping[str, TableSchema]) -> dict[str, TableSchema]:
    """Return the schemas sorted by owner, with each column under its most common spelling."""
    schemas = dict(sorted(schemas.items()))
    spellings = names.find_canonical_spellings(schema.column_types for schema in schemas.values())

    def rename_columns(schema: TableSchema) -> TableSchema:
        renames = names.build_spelling_renames(schema.column_types, spellings)
        return replace(
            schema,
            column_types={renames.get(k, k): v for k, v in schema.column_types.items()},
            units={renames.get(k, k): v for k, v in schema.units.items()},
            calendars={renames.get(k, k): v for k, v in schema.calendars.items()},
            empty_columns=tuple(renames.get(name, name) for name in schema.empty_columns),
        )

    return {owner: rename_columns(schema) for owner, schema in schemas.items()}


def validate_units(columns: Iterable[str], schemas: Mapping[str, TableSchema]) -> None:
    """Raise SkerryError if two owners state different units for one of `columns`."""
    for column in columns:
        owner_by_unit = {
            schema.units[column]: owner
            for owner, schema in schemas.items()
            if column in schema.units
        }
        if len(owner_by_unit) > 1:
            locations = (f"{unit} at {owner}" for unit, owner in owner_by_unit.items())
            raise units.create_mixed_units_error(column, locations, next(iter(owner_by_unit)))


def resolve_conventions(job: Job, schemas: Mapping[str, TableSchema]) -> DataConventions:
    """Return the units and clock of a resolved job. Raise SkerryError if owners' clocks differ."""
    stated = {name: unit for schema in schemas.values() for name, unit in schema.units.items()}
    column_units = {
        name: _READABLE_UNITS.get(units.parse_unit(unit), unit)
        for name in (*job.target, *(job.inputs or ()))
        if name not in job.categories
        for unit in [stated.get(name, "")]
    }
    uses_time_of_day = (
        Frequency.parse(job.every).seconds < DAILY.seconds
        if job.every
        else "hour" in (job.calendar or ())
    )
    timed = {owner: s for owner, s in schemas.items() if uses_time_of_day and s.has_time_of_day}
    _validate_clocks(timed)
    offsets = {schema.utc_offset for schema in schemas.values()}
    return DataConventions(
        units=column_units,
        is_utc=all(schema.is_utc for schema in (timed or schemas).values()),
        has_time_of_day=bool(timed),
        utc_offset=offsets.pop() if len(offsets) == 1 else None,
    )


def _validate_clocks(schemas: Mapping[str, TableSchema]) -> None:
    if mixed := [owner for owner, schema in schemas.items() if schema.has_mixed_clocks]:
        raise SkerryError(
            f"Only some files of {format_list(mixed, 5)} name a UTC offset, so their times of day "
            f"cannot be aligned. {MIXED_FILES_HINT}"
        )
    naive = [owner for owner, schema in schemas.items() if not schema.is_utc]
    if 0 < len(naive) < len(schemas):
        zoned = [owner for owner in schemas if owner not in naive]
        raise SkerryError(
            f"The times of {format_list(zoned, 5)} name a UTC offset and those of "
            f"{format_list(naive, 5)} do not, so their times of day cannot be aligned. "
            f"{MIXED_FILES_HINT}"
        )
