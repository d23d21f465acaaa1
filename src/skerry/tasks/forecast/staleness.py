"""Withholding forecasts from sites whose target stopped before the rest of the input."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import polars as pl

from skerry.data.table import TIME_COLUMN, Table
from skerry.errors import SkerryError, format_list, warn_user
from skerry.tasks.forecast.feature_spec import FeatureSpec

STALE_LABEL = "no recent data"
"""The `model` value of the placeholder row for a site and target whose forecast is withheld."""

_KEY_COLUMNS = ("owner", "site", "target")
_MAX_REPORTING_DELAY = timedelta(days=1)


def withhold_stale_forecasts(
    forecasts: pl.DataFrame, tables: Mapping[str, Table], spec: FeatureSpec
) -> pl.DataFrame:
    """Replace the forecasts that end before the input's latest value, and note those that overlap.

    Raise SkerryError if no forecast remains.
    """
    first_time = forecasts["time"].min()
    if not (isinstance(first_time, datetime) and spec.lookback):
        return forecasts
    observed_columns = [name for name in spec.columns if name not in spec.job.future_covariates]
    latest = _find_latest_time(tables, observed_columns)
    if first_time.replace(tzinfo=None) >= latest:
        return forecasts
    time, origin = (pl.col(name).dt.replace_time_zone(None) for name in ("time", "origin"))
    is_stale = (time.max() < latest) & (latest - origin.first() > _MAX_REPORTING_DELAY)
    series = (
        forecasts.drop_nulls("time")
        .group_by(_KEY_COLUMNS, maintain_order=True)
        .agg(origin.first(), is_late=time.min() < latest, is_stale=is_stale)
        # A model that recorded no conventions predates this check, and keeps its output.
        .with_columns(pl.col("is_stale") & bool(spec.job.conventions))
    )
    stale, late = series.filter("is_stale"), series.filter("is_late", ~pl.col("is_stale"))
    if late.height:
        warn_user(f"{_describe_last_values(late, latest)}, so some forecast times are past.")
    if stale.is_empty():
        return forecasts
    message = (
        f"{_describe_last_values(stale, latest)}, so a forecast would be of the past, and none is "
        "given. Add the newer values, or leave out all later rows to forecast from that time."
    )
    if stale.height == series.height:
        raise SkerryError(message)
    warn_user(message)
    is_withheld = pl.struct(_KEY_COLUMNS).is_in(stale.select(_KEY_COLUMNS).to_struct().implode())
    return forecasts.filter(
        ~is_withheld | pl.struct(_KEY_COLUMNS).is_first_distinct()
    ).with_columns(
        pl.when(~is_withheld).then(pl.exclude(*_KEY_COLUMNS, "origin", "model")).name.keep(),
        model=pl.when(is_withheld).then(pl.lit(STALE_LABEL)).otherwise("model"),
    )


def _find_latest_time(tables: Mapping[str, Table], columns: list[str]) -> datetime:
    """Return the last time at which any of `columns` has a value, or now if that is earlier."""
    latest = datetime.min
    for table in tables.values():
        frame = table.frame
        present = [name for name in columns if name in table.column_types]
        times = frame[TIME_COLUMN]
        if all(frame[name].has_nulls() for name in present):
            has_value = pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in present))
            times = frame.filter(has_value)[TIME_COLUMN]
        if isinstance(last_time := times.max(), datetime):
            latest = max(latest, last_time)
    # An input may be a forecast itself, with values for the coming days.
    return min(latest, datetime.now(UTC).replace(tzinfo=None))


def _describe_last_values(series: pl.DataFrame, latest: datetime) -> str:
    descriptions = (
        f"{target} at {site if site == owner else f'{owner}/{site}'} ends on {origin:%F %R}"
        for owner, site, target, origin in series.select(*_KEY_COLUMNS, "origin").rows()
    )
    return f"The input runs to {latest:%F %R}, but {format_list(descriptions, 5)}"
