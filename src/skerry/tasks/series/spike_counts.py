"""The run's note on spikes, from counts that name no owner, time or value."""

from typing import Any

import numpy as np

from skerry.data.table import format_count
from skerry.errors import format_list
from skerry.federation import Federation, OwnerContext, step
from skerry.storage.serialization import Arrays
from skerry.tasks.series.dataset import SeriesDataset
from skerry.tasks.series.spec import SeriesSpec
from skerry.tasks.series.spikes import get_spike_mask


def summarize_spikes(federation: Federation, spec: SeriesSpec) -> tuple[str, ...]:
    """Return a note with the number of values that `remove_spikes` removed, if there are any."""
    counts = federation.sum(count_spikes)["counts"].tolist()
    columns = [column for column, count in zip(spec.columns, counts, strict=True) if count]
    if not columns:
        return ()
    return (
        f"Took {format_count(sum(counts), 'isolated extreme value')} in {format_list(columns, 5)} "
        "as missing, for training and scoring. The owner's report lists such values, and "
        "--no-sentinels keeps them.",
    )


@step(id="forecast.count_spikes", discloses="column statistics")
def count_spikes(owner: OwnerContext[SeriesDataset[Any, Any]]) -> Arrays:
    return {"counts": np.sum([get_spike_mask(site).sum(0) for site in owner.data.panel.sites], 0)}
