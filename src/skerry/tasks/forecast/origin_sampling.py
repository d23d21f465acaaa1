"""A sample of an owner's origins, for the statistics that do not need all of them."""

from copy import replace

import numpy as np

from skerry.datasets.examples import SplitName
from skerry.datasets.time_splits import TimeSplit
from skerry.federation import OwnerContext
from skerry.tasks.forecast.dataset import ForecastDataset
from skerry.tasks.forecast.feature_spec import find_coprime_stride
from skerry.tasks.forecast.windows import ForecastWindows

_ORIGINS_PER_SITE, _ORIGINS_PER_OWNER = 1000, 30_000


def sample_windows(
    owner: OwnerContext[ForecastDataset],
    split: TimeSplit,
    outlier_limits: np.ndarray | None,
    split_name: SplitName,
) -> ForecastWindows:
    """Return windows at evenly spaced origins of each site, which visit every seasonal phase."""
    panel = owner.data.panel
    windows = owner.get_or_compute(
        f"forecast/windows/{split!r}",
        lambda: owner.data.split_windows(
            panel.get_site_boundaries(split), None, is_per_target=False
        ),
    )[split_name]
    site_indices = panel.get_site_indices(windows.origins)
    counts = np.bincount(site_indices)
    min_strides = np.maximum(counts // _ORIGINS_PER_SITE, len(windows) // _ORIGINS_PER_OWNER)
    strides = [find_coprime_stride(n, panel.spec.season_length) for n in min_strides.tolist()]
    ranks = np.arange(len(windows)) - (counts.cumsum() - counts)[site_indices]
    origins = windows.origins[ranks % np.array(strides, int)[site_indices] == 0]
    return replace(windows, origins=origins, outlier_limits=outlier_limits)
