"""Joining several owners' forecasts, so that a site with too little history fails no other."""

from collections.abc import Mapping, Sequence

import polars as pl

from skerry.data.table import SITE_COLUMN, Table
from skerry.errors import InsufficientHistoryError
from skerry.tasks.base import OwnerPredictFunction

INSUFFICIENT_HISTORY_LABEL = "too little history"
"""The `model` value of the placeholder row for a site and target that has no forecast."""


def gather_forecasts(
    targets: Sequence[str], tables: Mapping[str, Table], predict: OwnerPredictFunction
) -> pl.DataFrame:
    """Return all owners' forecasts. Raise InsufficientHistoryError only if no site has any."""
    frames, errors, placeholders = [], [], []
    for owner, table in tables.items():
        forecast_keys = set()
        try:
            frames.append(frame := predict(owner, table))
            forecast_keys = set(
                zip(frame["site"].to_list(), frame["target"].to_list(), strict=True)
            )
        except InsufficientHistoryError as error:
            errors.append(error)
        for site in table.frame[SITE_COLUMN].rle().struct["value"].to_list():
            placeholders += [
                (owner, site, target, INSUFFICIENT_HISTORY_LABEL)
                for target in targets
                if (site, target) not in forecast_keys
            ]
    if not frames:
        raise errors[0]
    if not placeholders:
        return pl.concat(frames)
    frames.append(pl.DataFrame(placeholders, ["owner", "site", "target", "model"], orient="row"))
    owner_order = pl.col("owner").cast(pl.Enum(list(tables)))
    return pl.concat(frames, how="diagonal").sort(owner_order, maintain_order=True)
