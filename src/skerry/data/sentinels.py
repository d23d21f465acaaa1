"""Detect and mask numbers that stand for a missing value, such as -999 and 99.9."""

from collections import Counter

import numpy as np
import polars as pl

from skerry.config.reader_options import ExpectedColumn
from skerry.data import names, units
from skerry.data.table import RawTable
from skerry.errors import format_list

_ALL_NINES_CODES = {99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9}
_ALL_NINES_CODES |= {99.999, 999.999, 9999.999, 99999.99, 999999.9, 99999999}
_POSITIVE_CODES = _ALL_NINES_CODES | {999999, 9999999, 6999, 7999, 8888, 32766, 32767, 32768, 65535}
_POSITIVE_CODES |= {10.0**power - offset for power in range(9, 20) for offset in (0, 1)}
_POSITIVE_CODES |= {2**31 - 1, 2**31, 2**32 - 1}
_NEGATIVE_CODES = {-code for code in _POSITIVE_CODES} | {-9, -9.9, -9.99, -200, -888, -9900, -9990}
_NEGATIVE_CODES |= {-999.25, -7777, -9998}
_CODES = _POSITIVE_CODES | _NEGATIVE_CODES
_SORTED_CODES = np.array(sorted(_CODES), float)
_MIN_FILL_VALUE_MAGNITUDE, _SAMPLE_SIZE = 1e20, 1000
# These repeat one value for each site, so a frequent value is no evidence of a code.
_SITE_ATTRIBUTE_PATTERN = r"lat\w*|lon\w*|lng|elev\w*|alt|altitude|id|code|no|nr|number"


def has_sentinel(values: np.ndarray) -> bool:
    """Return whether any of `values` could be a missing-value code."""
    extreme_values = values[(values > 98) | (values <= -9)]
    return bool(len(extreme_values) and _build_candidate_mask(extreme_values).any())


def _round_values(values: np.ndarray) -> np.ndarray:
    """Round away the error of float32, in which 99999.9 is 99999.898."""
    return np.where(abs(values) < 10_000, values.round(3), values.round(2))


def _build_candidate_mask(values: np.ndarray) -> np.ndarray:
    rounded = _round_values(values)
    is_code = _SORTED_CODES.take(_SORTED_CODES.searchsorted(rounded), mode="clip") == rounded
    return is_code | (abs(values) >= _MIN_FILL_VALUE_MAGNITUDE)


def mask_sentinels(raw_table: RawTable, columns: list[str], missing_tokens: list[str]) -> None:
    """Replace NaN, infinity, `missing_tokens` and detected codes in `columns` with null."""
    options, frame = raw_table.options, raw_table.frame.select(columns)
    if not frame.width:
        return
    configured_codes = (
        pl.Series(missing_tokens, dtype=pl.String).cast(float, strict=False).drop_nulls()
    )
    ranges = pl.concat([frame.min(), frame.max(), frame.sum()])
    columns_by_code: dict[float, list[str]] = {}
    constant_codes, masked_columns = {}, {}
    for column, (low, high, total) in zip(frame, ranges.iter_columns(), strict=True):
        name, expected = column.name, options.expected_columns.get(column.name)
        if len(configured_codes) or not abs(total) < float("inf"):
            is_missing = ~column.is_finite() | column.is_in(configured_codes.implode())
            column = masked_columns[name] = column.set(is_missing.fill_null(False), None)
            low, high = column.min(), column.max()
        if not (options.sentinels and column.count() and (low <= -9 or high > 98)):
            continue
        is_suspect = expected or low <= -99 or has_sentinel(np.array([low, high]))
        if not (is_suspect or _has_frequent_code(column)):
            continue
        if codes := _detect_codes(column, expected):
            is_code = np.isin(_round_values(column.to_numpy()), codes)
            masked_columns[name] = column.set(pl.Series(is_code), None)
        elif low == high in _ALL_NINES_CODES and not expected:
            constant_codes[name] = high
        for code in codes:
            columns_by_code.setdefault(code, []).append(name)
    # A constant column of 99 is missing if other columns use all-nines codes.
    for name, code in constant_codes.items() if columns_by_code.keys() & _ALL_NINES_CODES else ():
        masked_columns[name] = frame[name].clear(frame.height)
        columns_by_code.setdefault(code, []).append(name)
    raw_table.frame = raw_table.frame.with_columns(masked_columns.values())
    for code, column_names in columns_by_code.items():
        # A schema may name a standard code, but not an arbitrary value.
        keys = map(names.compute_unitless_key, column_names if code in _CODES else ())
        raw_table.missing_codes += [(key, code) for key in keys]
        raw_table.notes.append(
            f"Took {code:.10g} as missing in {format_list(column_names, 5)} (see --sentinels)."
        )


def _has_frequent_code(column: pl.Series) -> bool:
    """Return whether samples show a code inside the range of `column`, which spares a full scan."""
    sample = column[:: len(column) // _SAMPLE_SIZE | 1].to_numpy()
    counts = Counter(sample[_build_candidate_mask(sample)].tolist())
    if max(counts.values(), default=0) < 3 + len(sample) // 200:
        return False
    return bool(_detect_codes(column[:: len(column) // (10 * _SAMPLE_SIZE) | 1], None))


def _detect_codes(column: pl.Series, expected: ExpectedColumn | None) -> list[float]:
    """Return the candidates in `column` that are codes. A true pressure or smog of 999 is not."""
    values = column.drop_nulls().to_numpy()
    values, is_candidate = _round_values(values), _build_candidate_mask(values)
    others, codes = values[~is_candidate], []
    for code, count in zip(*np.unique(values[is_candidate], return_counts=True), strict=True):
        if expected:
            is_code = _is_code_for_model(code, count, others, column.name, expected)
        else:
            is_code = _is_outlier(code, count, others, column.name) or (
                not names.contains_pattern(column.name, _SITE_ATTRIBUTE_PATTERN)
                and _is_frequent_and_isolated(code, values, others)
            )
        codes += [float(code)] if is_code else []
    return codes


def _is_code_for_model(
    code: float, count: int, others: np.ndarray, name: str, expected: ExpectedColumn
) -> bool:
    """Return whether `code` is missing in a model's input, which is too short for statistics."""
    if code in (expected.missing_codes or ()):
        return True
    if expected.usual:  # Makes the result independent of the other rows.
        count, others = 2, np.array(expected.usual)
    if expected.missing_codes is None or not 0 < code < 1000:
        return _is_outlier(code, count, others, name)
    # Training kept this value or never saw it, so it takes the margin of a single peak.
    is_plausible = units.detect_pollutant(name) or (
        code < 100 and len(others) and others.max() <= 0
    )
    return not is_plausible and _is_outlier(code, 1, others, name)


def _is_outlier(code: float, count: int, others: np.ndarray, name: str) -> bool:
    """Return whether `code` is far outside the range of `others`, however rare it is."""
    if -10 < code < 0:  # An ordinary temperature, but no concentration or amount.
        is_amount = units.detect_pollutant(name) or names.is_precipitation_name(name)
        return bool(is_amount and (others < code / 2).sum() <= count / 10)
    if not len(others):
        is_pressure = code < 1000 and names.contains_pattern(name, r"pres\w*")
        return not 0 < code < 999 and not is_pressure
    if code <= -999:
        return (abs(others - code) < -0.2 * code).sum() <= count / 10
    # A single high value may be a true peak.
    margin = 2.5 if count > 1 or code < 0 else 4 if code > 1000 else 10
    return abs(code) > margin * (others * np.sign(code)).max()


def _is_frequent_and_isolated(code: float, values: np.ndarray, others: np.ndarray) -> bool:
    """Return whether `code` is much more frequent than similar values, and is no sensor's cap."""
    is_code, ratios = values == code, others / code
    nearby_ratios, count = ratios[abs(ratios - 1) < 0.25], is_code.sum()
    if count < 3 + 10 * len(nearby_ratios) or (code < 100 and count >= len(values) / 2):
        if count < 10:
            return False
        distinct_ratios, counts = np.unique(nearby_ratios, return_counts=True)
        # Values such as a humidity of 99 are frequent because the range ends there.
        is_cap = (distinct_ratios > 1).sum() < 3 and (abs(distinct_ratios - 1) < 0.1).any()
        if is_cap or count < 10 * counts.max(initial=1):
            return False
    if len(np.unique(ratios)) <= 5:
        return False
    # A true peak, or a saturated sensor, is entered and left through other extreme values.
    edges = np.flatnonzero(np.diff(is_code))
    adjacent_ratio = np.median(values[edges + is_code[edges]] / code)
    return bool(adjacent_ratio <= max(0.5, np.quantile(ratios, 0.75)))
