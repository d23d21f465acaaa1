"""Encoding unscaled rows as the named frame that an estimator expects."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel
from sklearn.base import clone
from sklearn.compose import make_column_selector

from skerry.errors import SkerryError, format_list, format_suggestion
from skerry.guest import estimator_inspection as inspection
from skerry.guest.estimator_inspection import MissingSupport
from skerry.guest.exchange import UnscaledColumn

MISSING_LABEL = "missing"
_MAX_ONE_HOT_CATEGORIES, _MAX_Z_SCORE = 64, 10
_MIN_RELATIVE_LOG_OFFSET = 0.01
_TEXT_DTYPES = (object, str, "O", "object", "str", "string", "category")
_RESTRICTED_CHARACTERS = re.compile(r'[\s\[\]{}<:,"]+')


class ColumnEncoder(BaseModel):
    """How one column of the unscaled rows becomes frame columns. It is stored with the model."""

    index: int
    names: list[str]
    """For a number, a second name is that of its missing-value indicator."""
    encoding: Literal["number", "angle", "one-hot", "label"]
    log_offset: float | None = None
    """If set, a number first becomes the logarithm of its sum with this."""
    fill_value: float | None = None
    """What replaces a missing number. If None, it stays null."""
    scaling: tuple[float, float] | None = None
    """The center and scale of a standardized number."""
    labels: list[str] = []
    """By category code."""

    def encode_values(self, values: np.ndarray) -> list[pl.Series]:
        is_missing = np.isnan(values)
        if self.encoding == "label":
            codes = np.where(is_missing, len(self.labels), values).astype(np.int64)
            return [pl.Series(self.names[0], [*self.labels, MISSING_LABEL]).gather(codes)]
        if self.encoding == "one-hot":
            outputs = [values == code for code in range(len(self.names))]
        elif self.encoding == "angle":
            outputs = [np.nan_to_num(f(np.radians(values))) for f in (np.sin, np.cos)]
        else:
            if self.log_offset:
                values = np.log(values.clip(0) + self.log_offset)
            if self.fill_value is not None:
                values = np.where(is_missing, self.fill_value, values)
            if self.scaling:
                center, scale = self.scaling
                values = ((values - center) / scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
            outputs = [values, is_missing]
        return [
            pl.Series(name, output.astype(np.float64), nan_to_null=True)
            for name, output in zip(self.names, outputs, strict=False)
        ]


class FrameEncoder(BaseModel):
    columns: list[ColumnEncoder]
    is_array: bool = False
    """Whether the estimator gets a NumPy array instead of the frame."""

    def encode_rows(self, x: np.ndarray) -> Any:
        frame = pl.DataFrame(
            [
                series
                for column in self.columns
                for series in column.encode_values(x[:, column.index].astype(np.float64))
            ]
        )
        return frame.to_numpy(order="c").astype(np.float32) if self.is_array else frame


def iter_encodings(
    estimator: Any, columns: Sequence[UnscaledColumn], x: np.ndarray, unscale_all: bool
) -> Iterator[tuple[Any, FrameEncoder]]:
    """Yield encoders of the training rows `x` by preference, each with a clone of `estimator`.

    A column that `estimator` selects keeps its units or labels, and any other is standardized or
    one-hot encoded. Nothing declares whether a step accepts labels or a frame, so later encoders
    do without them.
    """
    by_name = {column["name"]: column for column in columns}
    estimator = _map_selectors(estimator, lambda item: _resolve_selector(item, columns, x))
    referenced = set(inspection.list_column_references(estimator))
    for transformer in inspection.iter_input_column_transformers(estimator):
        for *_, selector in transformer.transformers:
            referenced.update([selector] if isinstance(selector, str) else selector)
    data_columns = {name for name, column in by_name.items() if column["source"] != "calendar"}
    if inspection.needs_unscaled_inputs(estimator):
        referenced |= data_columns
    selected = referenced & by_name.keys() | (data_columns if unscale_all else set())

    builder = _EncoderBuilder(estimator, columns, x, referenced, selected)
    yield builder.build_encoding()
    if any(by_name[name]["type"] == "category" for name in builder.selected):
        yield replace(builder, use_labels=False).build_encoding()
    has_selectors = any(inspection.iter_input_column_transformers(estimator))
    if inspection.has_custom_components(estimator) and not (has_selectors or unscale_all):
        estimator, encoder = replace(builder, selected=set()).build_encoding()
        yield estimator, FrameEncoder(columns=encoder.columns, is_array=True)


@dataclass(frozen=True)
class _EncoderBuilder:
    estimator: Any
    """Its input column transformers select by name."""
    columns: Sequence[UnscaledColumn]
    x: np.ndarray
    referenced: set[str]
    """The columns that `estimator` may read by name, which cannot be renamed."""
    selected: set[str]
    """The columns that keep their units or labels."""
    use_labels: bool = True

    def build_encoding(self) -> tuple[Any, FrameEncoder]:
        encoders = {
            column["name"]: self._build_column_encoder(index)
            for index, column in enumerate(self.columns)
            if column["is_used"] or column["name"] in self.selected
        }
        is_restricted = inspection.restricts_column_names(self.estimator)
        used_names = set(self.referenced)
        for column_name, encoder in encoders.items():
            for index, name in enumerate(encoder.names):
                if name == column_name and name in self.referenced:
                    continue
                name = _RESTRICTED_CHARACTERS.sub("_", name) if is_restricted else name
                while name in used_names:
                    name += "_"
                used_names.add(name)
                encoder.names[index] = name

        def expand_selector(selector: str | list[str]) -> str | list[str]:
            if isinstance(selector, str):
                return (
                    selector if encoders[selector].names == [selector] else encoders[selector].names
                )
            return [name for selected in selector for name in encoders[selected].names]

        estimator = _map_selectors(self.estimator, expand_selector)
        return estimator, FrameEncoder(columns=list(encoders.values()))

    def _build_column_encoder(self, index: int) -> ColumnEncoder:
        column = self.columns[index]
        name, is_selected = column["name"], column["name"] in self.selected
        if column["type"] == "category":
            if is_selected and self.use_labels:
                labels = [label or MISSING_LABEL for label in column["labels"]]
                return ColumnEncoder(index=index, names=[name], encoding="label", labels=labels)
            width = np.clip(len(column["labels"]), 1, _MAX_ONE_HOT_CATEGORIES)
            names = [f"{name}: category {code}" for code in range(width)]
            return ColumnEncoder(index=index, names=names, encoding="one-hot")
        if column["type"] == "direction" and not is_selected:
            names = [f"{name}: sin", f"{name}: cos"]
            return ColumnEncoder(index=index, names=names, encoding="angle")

        values = self.x[:, index]
        observed = values[~np.isnan(values)].astype(np.float64)
        keeps_units = is_selected or inspection.is_tree_model(self.estimator)
        log_offset = None
        # Under a log link, a forecast would grow exponentially with an untransformed lag.
        is_log_linked = column.get("is_target_history") and inspection.has_log_link(self.estimator)
        # A rolling mean of non-negative values may be slightly negative from rounding.
        is_nonnegative = observed.any() and observed.min() >= -1e-6 * observed.max()
        if is_log_linked and is_nonnegative and not keeps_units:
            log_offset = observed.mean() * (_MIN_RELATIVE_LOG_OFFSET + np.mean(observed == 0))
            observed = np.log(observed + log_offset)
        local_scaling = (observed.mean(), observed.std() or 1) if len(observed) else (0, 1)
        center, scale = column["scaling"] or local_scaling
        support = inspection.infer_missing_support(self.estimator, name)
        # A tree that saw no missing value in training would route one arbitrarily.
        keeps_missing = len(observed) > 0 and (
            support == MissingSupport.REMOVES
            or (support == MissingSupport.ACCEPTS and len(observed) < len(values))
        )
        has_indicator = column["has_missing_indicator"] and not is_selected
        return ColumnEncoder(
            index=index,
            names=[name, f"{name}: missing"] if has_indicator else [name],
            encoding="number",
            log_offset=log_offset,
            fill_value=None if keeps_missing else center,
            scaling=None if keeps_units else (center, scale),
        )


def _map_selectors(estimator: Any, convert: Callable[[Any], str | list[str]]) -> Any:
    """Return a clone of `estimator` whose input column transformers have converted selectors."""
    estimator = clone(estimator)
    for transformer in inspection.iter_input_column_transformers(estimator):
        transformer.transformers = [
            (name, step, convert(selector)) for name, step, selector in transformer.transformers
        ]
    return estimator


def _resolve_selector(
    selector: Any, columns: Sequence[UnscaledColumn], x: np.ndarray
) -> str | list[str]:
    """Return the names that a `ColumnTransformer` selector picks. A scalar stays a scalar."""
    names = [column["name"] for column in columns]
    if isinstance(selector, make_column_selector):  # scikit-learn applies it only to pandas
        return [column["name"] for column in columns if _matches_selector(column, selector)]
    if callable(selector):
        schema = {c["name"]: pl.String if c["type"] == "category" else pl.Float64 for c in columns}
        selector = selector(pl.DataFrame(x, names, orient="row").cast(pl.Schema(schema)))
    if isinstance(selector, slice):
        start, stop = selector.start, selector.stop
        if isinstance(start, str):
            start = names.index(_find_columns(start, columns)[0])
        if isinstance(stop, str):  # A slice of names includes its end.
            stop = names.index(_find_columns(stop, columns)[-1]) + 1
        return names[start : stop : selector.step]
    keys = np.atleast_1d(selector)
    if not keys.size or keys.dtype.kind in "UO":
        resolved = [name for key in keys.tolist() for name in _find_columns(key, columns)]
    else:
        try:
            resolved = np.array(names)[keys].tolist()
        except IndexError:
            raise SkerryError(
                f"The ColumnTransformer selects {selector}, but there are {len(names)} columns: "
                f"{format_list(names)}. Select them by name."
            ) from None
    return resolved[0] if np.ndim(selector) == 0 and len(resolved) == 1 else resolved


def _find_columns(key: str, columns: Sequence[UnscaledColumn]) -> list[str]:
    """Return the column named `key`, or else the features that are derived from that source."""
    names = [column["name"] for column in columns]
    matches = [key] if key in names else [c["name"] for c in columns if c["source"] == key]
    if not matches:
        sources = list(dict.fromkeys(column["source"] for column in columns))
        raise SkerryError(
            f"The ColumnTransformer selects {key!r}, which is not an input."
            f"{format_suggestion(key, [*sources, *names])} The inputs are {format_list(sources)}. "
            "Correct the name, or add the column to inputs."
        )
    return matches


def _matches_selector(column: UnscaledColumn, selector: make_column_selector) -> bool:
    def matches_dtypes(dtypes: Any) -> bool:
        dtypes = dtypes if isinstance(dtypes, list | tuple | set) else [dtypes]
        if column["type"] == "category":
            return any(dtype in _TEXT_DTYPES for dtype in dtypes)
        return any(dtype not in (*_TEXT_DTYPES, bool, "bool") for dtype in dtypes)

    return (
        (column["is_used"] or column["source"] != "calendar")
        and re.search(selector.pattern or "", column["name"]) is not None
        and (selector.dtype_include is None or matches_dtypes(selector.dtype_include))
        and (selector.dtype_exclude is None or not matches_dtypes(selector.dtype_exclude))
    )
