"""Frozen, typed values that can be stored and sent."""

from annotationlib import Format, get_annotations
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, dataclass_transform

from skerry.storage.registry import Registry

_RECORD_TYPES = Registry[type["Record"]]()


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Record:
    """A frozen, keyword-only dataclass that `pack_state` serializes under a stable `id`.

    Declare one as `class LinearModel(Record, id="linear.model")`; an abstract base has no id.
    Fields hold JSON values, arrays, records, and tuples, lists and str-keyed dicts of those.
    The id and the field names are part of the stored formats. Use `copy.replace` for a change.
    """

    record_id: ClassVar[str] = ""

    def __init_subclass__(cls, id: str = "") -> None:
        super().__init_subclass__()
        # Arrays have no truth value, so records compare by identity.
        dataclass(frozen=True, kw_only=True, eq=False)(cls)
        cls.record_id = id
        if id:
            _RECORD_TYPES.register(id, cls)


def get_field_values(record: Record) -> dict[str, Any]:
    record_type: type = type(record)
    return {name: getattr(record, name) for name in _list_field_names(record_type)}


def create_record(id: str, values: Mapping[str, Any]) -> Any:
    """Return the record of type `id`. Raise ValueError or TypeError for invalid arguments."""
    record_type: type | None = _RECORD_TYPES.find_entry(id)
    if record_type is None:
        raise ValueError(f"no record type {id!r:.80} is installed")
    tuple_fields = _list_tuple_fields(record_type)
    return record_type(
        **{name: _to_tuples(v) if name in tuple_fields else v for name, v in values.items()}
    )


@cache
def _list_field_names(record_type: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(record_type))


@cache
def _list_tuple_fields(record_type: type) -> frozenset[str]:
    """JSON has only lists, so a field's annotation says whether its lists were tuples."""
    annotations: dict[str, str] = {}
    for base in reversed(record_type.__mro__):
        annotations |= get_annotations(base, format=Format.STRING)
    return frozenset(name for name, text in annotations.items() if text.startswith("tuple["))


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
