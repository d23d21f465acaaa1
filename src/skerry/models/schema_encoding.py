"""An `ExampleSchema` as JSON, for steps that rebuild an estimator at an owner."""

from dataclasses import asdict
from functools import cache

from pydantic import TypeAdapter

from skerry.datasets.example_schema import ExampleSchema
from skerry.storage.serialization import JsonObject


def encode_schema(schema: ExampleSchema) -> JsonObject:
    return asdict(schema)


def decode_schema(encoded: JsonObject) -> ExampleSchema:
    return _get_schema_adapter().validate_python(encoded)


@cache
def _get_schema_adapter() -> TypeAdapter[ExampleSchema]:
    return TypeAdapter(ExampleSchema)
