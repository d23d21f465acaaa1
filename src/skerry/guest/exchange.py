"""The sandbox's message format: a JSON header line, then the array bytes that it describes."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal, NotRequired, TypedDict

import numpy as np

from skerry.storage.serialization import Arrays, JsonObject

SUPPORTED_DTYPES = ("float32", "float64", "int32", "int64", "uint8", "bool")
ArrayLayout = Mapping[str, tuple[str, Sequence[int]]]
UnscaledScope = Literal["never", "tables", "always"]
"""When a model takes rows in the data's units: `always` means for tables and for forecasts."""


class UnscaledColumn(TypedDict):
    """A column of inputs in the data's units, which is NaN where missing."""

    name: str
    source: str
    """The table column that it is derived from, or `calendar`."""
    type: Literal["number", "direction", "category"]
    """A direction is in degrees, and a category is its code."""
    is_used: bool
    """Whether the built-in models use it."""
    is_target_history: NotRequired[bool]
    """Whether it is a lag or a summary of a forecast's target."""
    scaling: tuple[float, float] | None
    """Its center and scale over all owners, if known."""
    has_missing_indicator: bool
    labels: list[str | None]
    """By category code, the label at this owner, or None if it has no such row."""


class ModelCall(TypedDict):
    """A request header. Which keys it has depends on `call`; see docs/sandbox.md."""

    call: str
    model: str
    code: dict[str, str]
    rows: str
    forget: list[str]
    inputs: int
    outputs: int
    loss: str
    seed: int
    settings: dict[str, Any]
    counts: list[int]
    history: list[JsonObject]
    unscaled: NotRequired[bool]
    columns: list[UnscaledColumn]


def get_array_layout(arrays: Arrays) -> ArrayLayout:
    return {name: (values.dtype.name, values.shape) for name, values in arrays.items()}


def count_layout_bytes(layout: ArrayLayout) -> int:
    return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout.values())


def write_message(stream: IO[bytes], header: JsonObject, arrays: Arrays) -> None:
    layout = get_array_layout(arrays)
    line = json.dumps({**header, "bytes": count_layout_bytes(layout), "arrays": layout})
    stream.write(line.encode() + b"\n")
    for values in arrays.values():
        stream.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    stream.flush()


def read_arrays(stream: IO[bytes], layout: ArrayLayout) -> Arrays:
    arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}
    for values in arrays.values():
        if stream.readinto(values.reshape(-1).view(np.uint8)) < values.nbytes:  # type: ignore[attr-defined]
            raise EOFError
    return arrays


def is_serialized_model(layout: ArrayLayout) -> bool:
    """Return whether `layout` is a whole model as one byte array, whose length may vary."""
    return [(name, dtype, len(shape)) for name, (dtype, shape) in layout.items()] == [
        ("model", "uint8", 1)
    ]
