"""Flatten JSON and JSON Lines, as records or as columns, to one table."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import polars as pl

from skerry.data.table import NoTableError

_Row = dict[tuple[str, ...], Any]
"""A row's scalars by key path. The path of a parent object's scalar starts with 'parent'."""

JSON_START_PATTERN = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*[\[{]|\{\s*")')


def read_json_frame(data: bytes) -> pl.DataFrame:
    """Return the table in `data` that has the most rows, with every cell as a string."""
    try:
        is_json_lines = re.search(rb"\}[ \r]*\n\{", data)
        document = json.loads(
            b"[%b]" % b",".join(data.strip().splitlines()) if is_json_lines else data
        )
        rows = _extract_rows(document)
    except (ValueError, RecursionError) as error:
        raise NoTableError(f"It is not valid JSON: {error}.") from None
    if not rows:
        raise NoTableError("It is JSON with no list of records and no columns of equal length.")
    paths = dict.fromkeys(path for row in rows for path in row)
    leaf_counts = Counter(path[-1] for path in paths)
    columns = {
        path[-1] if leaf_counts[path[-1]] == 1 else ".".join(path): [
            None if (cell := row.get(path)) is None else str(cell) for row in rows
        ]
        for path in paths
    }
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))


def _extract_rows(node: Any) -> list[_Row]:
    if isinstance(node, dict):
        return max(_iterate_tables(node), key=len, default=[])
    if _is_matrix(node):
        has_names = all(isinstance(cell, str) and cell[:1].isalpha() for cell in node[0])
        return _build_rows(node[0] if has_names else [], node[has_names:])
    objects = [item for item in node if isinstance(item, dict)] if isinstance(node, list) else []
    child_tables = list(map(_extract_rows, objects))
    if sum(map(len, child_tables)) < 1.5 * len(objects):
        return [dict(_iterate_scalars(item)) for item in objects]
    # With several series, the scalars of each one identify its rows.
    parents = (dict(_iterate_scalars(x, "parent")) if objects[1:] else {} for x in objects)
    return [x | row for x, rows in zip(parents, child_tables, strict=True) for row in rows]


def _iterate_tables(node: dict[str, Any]) -> Iterator[list[_Row]]:
    """Yield each table that the object `node` could hold, the most specific structure first."""
    vectors = {key: value for key, value in node.items() if _is_vector(value)}
    name_keys = [key for key in vectors if re.search("(?i)col|name|field|head", key)]
    for matrix in filter(_is_matrix, node.values() if name_keys else ()):
        index = node.get("index", count())
        rows = ([i, *row] for i, row in zip(index, matrix, strict=False))
        yield _build_rows(["index", *vectors[name_keys[0]]], rows)
    if node and all(map(_is_indexed, node.values())):  # {"temp": {"2024-01-31": 1.5}}
        index = dict.fromkeys(key for cells in node.values() for key in cells)
        rows = ([key, *(cells.get(key) for cells in node.values())] for key in index)
        yield _build_rows(["index" if "0" in index else "time", *node], rows)
    if _is_indexed(node):  # {"2024-01-31": {"temp": 1.5}}
        yield [{("time",): key, **dict(_iterate_scalars(value))} for key, value in node.items()]
    for length in set(map(len, vectors.values())):
        columns = {key: vector for key, vector in vectors.items() if len(vector) == length}
        if len(columns) > 1:
            yield _build_rows(list(columns), zip(*columns.values(), strict=True))
    yield from map(_extract_rows, node.values())


def _iterate_scalars(node: Any, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _iterate_scalars(value, *path, key)
    elif not isinstance(node, list):
        yield path or ("value",), node
    elif len(node) == 1:
        yield from _iterate_scalars(node[0], *path)


def _build_rows(column_names: Sequence[Any], rows: Iterable[Sequence[Any]]) -> list[_Row]:
    paths = {i: (str(name),) for i, name in enumerate(column_names)}
    return [{paths.get(i, (f"column_{i + 1}",)): x for i, x in enumerate(row)} for row in rows]


def _is_vector(node: Any) -> bool:
    return isinstance(node, list) and not any(isinstance(item, list | dict) for item in node)


def _is_matrix(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and all(map(_is_vector, node))


def _is_indexed(node: Any) -> bool:
    """Return whether `node` is an object whose keys are row numbers or timestamps."""
    keys = node if isinstance(node, dict) else ()
    return len(keys) > 1 and all(re.fullmatch(r"\d[\d\-:.+TZ ]*", key) for key in keys)
