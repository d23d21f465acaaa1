"""Recognising, by their content, outputs with no provenance record, as 0.1.0 wrote them.

The layouts here are those of that release, which later outputs extend with a table's `time`.
"""

import warnings
from pathlib import Path
from typing import Any

import polars as pl

_AQI_COLUMNS = ["AQI", "AQI_category", "AQI_pollutant"]
_USAGE_COLUMNS = ["month", "model", "member", "calls", "rows", "price", "amount"]
_INTERVAL_BOUNDS = ("lower_80", "upper_80", "lower_95", "upper_95")
_MODEL_LABELS = ["shared", "personal", "naive", "too little history", "no recent data"]
_GRID_COMMAND, _IMPUTE_COMMAND = "predict (grid)", "predict (impute)"
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, RuntimeError, pl.exceptions.PolarsError)


def matches_layout(path: Path, suffix: str, command: str) -> bool:
    """Whether `path` has the layout of a single output of `command`."""
    try:
        if command == _GRID_COMMAND:
            return _is_grid_forecast(path, suffix)
        is_table = suffix in (".csv", ".parquet")
        return is_table and _matches_table_layout(_scan_table(path, suffix), command)
    except _READ_ERRORS:
        return False


def is_superseded(old_path: Path, new_path: Path, suffix: str, command: str) -> bool:
    """Whether the new output has every column or variable, and every measurement, of the old."""
    try:
        if command == _GRID_COMMAND:
            return _list_variables(old_path, suffix) <= _list_variables(new_path, suffix)
        old, new = (_scan_table(path, suffix) for path in (old_path, new_path))
        if not set(old.collect_schema()) <= set(new.collect_schema()):
            return False
        if command not in ("aqi", _IMPUTE_COMMAND):
            return True
        # These outputs carry the input's rows, and may be the only copy of them.
        old, new = (_select_measurements(table, command) for table in (old, new))
        columns = old.collect_schema().names()
        return old.join(new, on=columns, how="anti", nulls_equal=True).head(1).collect().is_empty()
    except _READ_ERRORS:
        return False


def _scan_table(path: Path, suffix: str) -> pl.LazyFrame:
    if suffix == ".parquet":
        return pl.scan_parquet(path, glob=False)
    return pl.scan_csv(path, infer_schema=False, glob=False)


def _matches_table_layout(table: pl.LazyFrame, command: str) -> bool:
    columns = table.collect_schema().names()
    if command == "aqi":
        return columns[-3:] == _AQI_COLUMNS
    if command == "models usage":
        return columns == _USAGE_COLUMNS
    if columns[:2] != ["owner", "site"] or columns[-1] != "model":
        return False
    if command == _IMPUTE_COMMAND:
        return columns[2] == "time" and any(name.endswith("_filled") for name in columns)
    # Several outputs concatenated into an archive repeat a key, or have several origins.
    if command == "predict (forecast)":
        expected = ["origin", "time", "target", "predicted"]
        is_single = pl.col("origin").n_unique().over("owner", "site", "target") == 1
    else:
        expected = ["row", *["time"] * ("time" in columns), "target", "predicted"]
        is_single = pl.struct("owner", "site", "row", "target").is_unique()
    if columns[2 : 2 + len(expected)] != expected:
        return False
    return table.select((is_single & pl.col("model").is_in(_MODEL_LABELS)).all()).collect().item()


def _select_measurements(table: pl.LazyFrame, command: str) -> pl.LazyFrame:
    """Drop computed values, and normalise numbers so that 9 equals 9.0."""
    table = table.cast(pl.String)
    if command == "aqi":
        table = table.drop(_AQI_COLUMNS)
    else:
        columns = table.collect_schema().names()
        for target in (name for name in columns if f"{name}_filled" in columns):
            is_measured = pl.col(f"{target}_filled") != "true"
            table = table.with_columns(pl.when(is_measured).then(pl.col(target)).alias(target))
            table = table.drop(
                (f"{target}_{x}" for x in ("filled", *_INTERVAL_BOUNDS)), strict=False
            )
        table = table.drop("model")
    return table.select(pl.all().str.replace(r"^(-?\d+)\.0$", "$1"))


def _open_dataset(path: Path, suffix: str) -> Any:
    import xarray

    with warnings.catch_warnings(action="ignore"):
        return xarray.open_dataset(path, engine="zarr" if suffix == ".zarr" else "netcdf4")


def _is_grid_forecast(path: Path, suffix: str) -> bool:
    with _open_dataset(path, suffix) as dataset:
        return (
            str(dataset.attrs.get("source")).startswith("Skerry ")
            and "lead" in dataset.coords
            and dataset["forecast_reference_time"].ndim == 0
        )


def _list_variables(path: Path, suffix: str) -> set[str]:
    if path.is_dir():  # This also finds groups and other files that were added to a store.
        return {child.name for child in path.iterdir()}
    with _open_dataset(path, suffix) as dataset:
        return set(dataset.variables)
