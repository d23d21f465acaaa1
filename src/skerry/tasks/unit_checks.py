"""Detecting an owner whose units differ from the others', such as kelvin among Celsius."""

import numpy as np
import polars as pl

from skerry.datasets.base import Split
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks.base import AnyOwnerDataset

# Owners disclose only which of these bins, each about 9% wide, their statistics fall in.
_BIN_EDGES = 1e-12 * np.sinh(np.linspace(-60, 60, 1401))
_MIN_VALUE_COUNT = 24
_MIN_SITE_ROW_COUNT, _MIN_CLOCK_CORRELATION = 4, 0.999


def validate_units(federation: Federation, split: Split, sizes: bool = False) -> np.ndarray:
    """Have each owner compare its values before the test period with the median owner's.

    With `sizes`, columns may be magnitudes, and one owner's can rightly be a thousandth of
    another's. Such owners are then not rejected, and their count is returned for each column.
    """
    counts = federation.sum(bin_robust_statistics, {"split": split})["owners"].cumsum(-1)
    medians = _BIN_EDGES[(2 * counts < counts[..., -1:]).sum(-1)]
    reference = np.where(counts[..., -1] > 1, medians, 0)
    args = {"split": split, "reference": reference, "sizes": sizes}
    return federation.sum(compare_units, args)["owners"]


@step(id="units.bin_robust_statistics", discloses="counts of typical values")
def bin_robust_statistics(owner: OwnerContext[AnyOwnerDataset], split: Split) -> Arrays:
    columns = owner.data.get_unit_check_values(split, include_test=False)
    statistics = _compute_robust_statistics(columns)[..., None]
    bin_indices = _BIN_EDGES.searchsorted(statistics).clip(max=len(_BIN_EDGES) - 1)
    return {"owners": (bin_indices == np.arange(len(_BIN_EDGES))) & ~np.isnan(statistics)}


@step(id="units.compare_units", discloses="counts of typical values")
def compare_units(
    owner: OwnerContext[AnyOwnerDataset], split: Split, reference: np.ndarray, sizes: bool
) -> Arrays:
    columns = owner.data.get_unit_check_values(split, include_test=False)
    statistics = _compute_robust_statistics(columns)
    # An owner with only test rows does not contribute to `reference`, but must still match it.
    fallback = _compute_robust_statistics(
        owner.data.get_unit_check_values(split, include_test=True)
    )
    statistics = np.where(np.isnan(statistics), fallback, statistics)
    is_scaled = np.zeros(len(columns), bool)
    for index, (column, own, typical) in enumerate(
        zip(columns, statistics, reference, strict=True)
    ):
        if column in owner.data.job.directions:
            continue
        is_shifted, is_scaled[index] = _detect_unit_mismatch(own, typical)
        if is_shifted or (is_scaled[index] and not sizes):
            raise SkerryError(
                f"{owner.name} has {column} around {own[0]:.3g}, but other owners around "
                f"{typical[0]:.2g}, so their units seem to differ. Convert it, leave it out with "
                "--ignore, or add --same-units if the difference is real."
            )
    return {"owners": is_scaled}


def is_linear_in_time(sites: pl.Series, times: pl.Series, values: pl.Series) -> bool:
    """Return whether `values` count elapsed time, so that their level depends only on the dates."""
    frame = pl.DataFrame({"site": sites, "time": times, "value": values}).drop_nulls()
    by_site = frame.group_by("site").agg(correlation=pl.corr("time", "value"))
    correlations = by_site["correlation"].drop_nans().drop_nulls()
    # Any two points are collinear.
    is_testable = len(correlations) > 0 and frame.height >= _MIN_SITE_ROW_COUNT * by_site.height
    return is_testable and (correlations > _MIN_CLOCK_CORRELATION).all()


def _compute_robust_statistics(columns: Arrays) -> np.ndarray:
    """Return each column's median and spread. Zeros are excluded, since rain is mostly zero."""
    statistics = np.full((len(columns), 2), np.nan)
    for index, values in enumerate(columns.values()):
        values = values[~np.isnan(values) & (values != 0)]
        if len(values) >= _MIN_VALUE_COUNT:
            low, median, high = np.quantile(values, [0.16, 0.5, 0.84])
            statistics[index] = median, (high - low) / 2
    return statistics


def _detect_unit_mismatch(own: np.ndarray, typical: np.ndarray) -> tuple[bool, bool]:
    """Return whether two (median, spread) pairs differ by an offset, and by a factor over 300."""
    # A constant column, such as a site's elevation, may have any value.
    if not (own[1] > 1e-9 * abs(own[0]) and typical[1] > max(1e-9 * abs(typical[0]), 1e-12)):
        return False, False
    small, large = sorted([own, typical], key=lambda pair: abs(pair[0]))
    ratio = abs(large[0]) / max(abs(small[0]), 1e-300)
    is_shifted = ratio > 2 and abs(own[0] - typical[0]) > 8 * max(own[1], typical[1])
    return is_shifted, min(ratio, large[1] / small[1]) > 300
