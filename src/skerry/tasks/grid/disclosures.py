"""What a grid job discloses, for an owner to read before approving it."""

from collections.abc import Iterator

from skerry.config import Job
from skerry.datasets.grid.feature_spec import GridSpec
from skerry.datasets.grid.regions import Region

GRID_DISCLOSURE = "the cells and times that you hold, and each cell's mean at each time of day"


def describe_privacy_risks(job: Job, region: Region) -> Iterator[str]:
    spec = GridSpec(job)
    box_counts = spec.count_boxes_per_cell()[spec.get_box_index(region.grid)]
    is_sole_owner = box_counts[region.get_valid_mask()] <= 1
    if is_sole_owner.any():
        overlap = (
            f"You are the single owner of {max(0.01, is_sole_owner.mean()):.0%} of your cells."
        )
    else:
        overlap = (
            "Others' boxes cover yours, but you may be the single owner with values in a cell."
        )
    means = "" if job.public_fields else ", and the mean fields there are your own too"
    yield (
        f"{overlap} For the network's parameters that are tied to such places, the sum is your own "
        f"update{means}. Masks do not hide that from the hub or the other owners."
    )
