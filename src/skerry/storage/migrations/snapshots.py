"""A node's copy of its table for an unfinished run, as release 0.1.0 stored it."""

from skerry.storage.serialization import State

_FIELD_NAMES_BY_OLD_NAME = {"kinds": "column_types", "ending": "is_period_end"}


def migrate_table_snapshot(state: State) -> State:
    """Return `state` with the current field names of `Table`."""
    return {_FIELD_NAMES_BY_OLD_NAME.get(name, name): value for name, value in state.items()}
