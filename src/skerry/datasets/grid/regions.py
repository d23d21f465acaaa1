"""Dividing a grid into its owners' regions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.config.settings import split_comma_separated
from skerry.data import grids
from skerry.data.grids import Grid, cells
from skerry.data.table import Dataset
from skerry.datasets.grid.schema import GridSchema
from skerry.errors import SkerryError, format_list, format_suggestion

BoundingBox = tuple[float, ...]
"""Inclusive bounds: south and north, then west and east unless it spans all longitudes."""

_MIN_EXTRATROPICAL_LATITUDE = 20 + 2 * cells.COORDINATE_TOLERANCE
LATITUDE_BANDS: dict[str, BoundingBox] = {
    "north": (_MIN_EXTRATROPICAL_LATITUDE, 90),
    "tropics": (-20, 20),
    "south": (-90, -_MIN_EXTRATROPICAL_LATITUDE),
}
SCORECARD_REGIONS: dict[str, BoundingBox] = {
    "northern-hemisphere": (20, 90),
    "tropics": (-20, 20),
    "southern-hemisphere": (-90, -20),
    "arctic": (60, 90),
    "antarctic": (-90, -60),
    "europe": (35, 75, -12.5, 42.5),
    "north-america": (25, 60, -120, -75),
    "north-atlantic": (25, 65, -70, -10),
    "north-pacific": (25, 60, 145, 230),
    "east-asia": (25, 60, 102.5, 150),
    "australia-nz": (-45, -12.5, 120, 175),
}
"""WeatherBench 2's regions."""
MAX_OWNER_COUNT = 500
_MAX_SAMPLED_FRAMES = 32


@dataclass(eq=False)
class Region:
    """One owner's fields."""

    grid: Grid
    name: str = ""
    public: Grid | None = None
    """With `public_fields`, the input fields over the whole domain."""
    simulated_domain: SimulatedDomain | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    def get_schema(self) -> GridSchema:
        own, inputs = self.grid, self.public or self.grid
        return GridSchema(
            column_types={channel.name: "field" for channel in (*inputs.channels, *inputs.statics)},
            units={},
            frequency=own.frequency,
            channels=tuple(inputs.channels),
            statics=tuple(inputs.statics),
            own_axes=(tuple(own.latitudes.tolist()), tuple(own.longitudes.tolist())),
            input_axes=(tuple(inputs.latitudes.tolist()), tuple(inputs.longitudes.tolist())),
        )

    def compute_digest(self, owner: str) -> bytes:
        digests = [grid.compute_digest() for grid in (self.grid, self.public) if grid]
        return repr([owner, *digests]).encode()

    def select_columns(self, is_allowed: Callable[[str], bool]) -> Region:
        """Return a copy with only the variables whose names satisfy `is_allowed`."""

        def filter_grid(grid: Grid) -> Grid:
            return grid.require_channels(
                [channel for channel in grid.channels if is_allowed(channel.name)],
                [channel for channel in grid.statics if is_allowed(channel.name)],
            )

        return Region(filter_grid(self.grid), self.name, self.public and filter_grid(self.public))

    def get_valid_mask(self) -> np.ndarray:
        """Return which cells of `grid` have values. An ocean field has none over land."""
        if "valid mask" not in self.cache:
            self.cache["valid mask"] = _compute_valid_mask(self.grid)
        return self.cache["valid mask"]


@dataclass(eq=False)
class SimulatedDomain:
    """The union of all owners' regions, which only a simulation has."""

    grid: Grid
    regions: list[Region]
    cache: dict[Any, Any] = field(default_factory=dict)


def parse_regions(texts: tuple[str, ...]) -> dict[str, BoundingBox]:
    """Return the bounding boxes, by owner, for the `regions` setting."""
    presets = {"bands": LATITUDE_BANDS, "scorecard": SCORECARD_REGIONS}
    presets |= {name: {name: box} for name, box in (SCORECARD_REGIONS | LATITUDE_BANDS).items()}
    boxes: dict[str, BoundingBox] = {}
    for text in split_comma_separated(texts):
        name, _, bounds = (part.strip() for part in text.partition("="))
        if not bounds and name not in presets:
            raise SkerryError(
                f"There is no region {name!r}.{format_suggestion(name, presets)} Choose from "
                f"{format_list(presets)}, or give a box as NAME=SOUTH:NORTH:WEST:EAST."
            )
        parsed = {name: _parse_bounding_box(name, bounds)} if bounds else presets[name]
        for owner, box in parsed.items():
            if boxes.setdefault(owner, box) != box:
                raise SkerryError(f"Two regions are named {owner!r}. Rename one.")
    return boxes


def _parse_bounding_box(name: str, bounds: str) -> BoundingBox:
    try:
        box = tuple(map(float, bounds.split(":")))
    except ValueError:
        box = ()
    if name and len(box) in (2, 4) and -90 <= box[0] <= box[1] <= 90 and np.isfinite(box).all():
        return box
    raise SkerryError(
        f"Bad region {name}={bounds}: write NAME=SOUTH:NORTH or NAME=SOUTH:NORTH:WEST:EAST, in "
        "degrees, such as alps=43:49:5:17."
    )


def read_regions(job: Job, source: Any) -> Dataset[Region]:
    """Read `source`, and assign its cells to owners by file, by `region_mask` or by `regions`."""
    full_grid = grids.read_grid(source, job, targets=job.target, inputs=job.inputs)
    notes, owner_grids = list(full_grid.notes), grids.split_grid_by_owner(full_grid)
    public_grids: dict[str, Grid] = {}
    if job.public_fields:
        owner_grids, public_grids = _separate_public_grids(full_grid, owner_grids)
    masks = _build_region_masks(job, full_grid, bool(owner_grids), notes)
    if owner_grids and masks and (unmatched := owner_grids.keys() - masks.keys()):
        raise SkerryError(
            f"The files are those of {format_list(sorted(unmatched))}, but the regions are "
            f"{format_list(masks)}. Give each region its owner's name, or leave the regions out."
        )
    owners = sorted(owner_grids or masks)
    if len(owners) > MAX_OWNER_COUNT:
        raise SkerryError(f"That makes {len(owners):,} regions; the most is {MAX_OWNER_COUNT}.")
    regions = {}
    for name in owners:
        grid = owner_grids.get(name, full_grid)
        grid = grid.reindex_axes(full_grid.latitudes, full_grid.longitudes)
        public = public_grids.get(name, full_grid) if job.public_fields else None
        regions[name] = Region(
            _crop_grid(name, grid, masks.get(name, np.array(True))), name, public
        )
    if len(regions) > 1:
        _attach_simulated_domain(full_grid, list(regions.values()))
    return Dataset(regions, tuple(notes))


def _build_region_masks(
    job: Job, full_grid: Grid, has_owner_files: bool, notes: list[str]
) -> dict[str, np.ndarray]:
    if job.region_mask:
        return grids.read_region_masks(job.region_mask, full_grid)
    if has_owner_files and not job.regions:
        return {}
    boxes = parse_regions(job.regions or ("bands",))
    masks = {name: full_grid.build_box_mask(*box) for name, box in boxes.items()}
    requested = {text.partition("=")[0].strip() for text in split_comma_separated(job.regions)}
    masks = {name: mask for name, mask in masks.items() if mask.any() or name in requested}
    row_count = full_grid.shape[0]
    if len(masks) == 1 and not job.regions and row_count >= 3:
        notes.append("The grid lies in one band, so it was cut into three strips. See --regions.")
        strip_by_row = (np.arange(row_count) * 3 // row_count)[:, None]
        return {name: strip_by_row == i for i, name in enumerate(["south", "middle", "north"])}
    return masks


def _separate_public_grids(
    full_grid: Grid, owner_grids: dict[str, Grid]
) -> tuple[dict[str, Grid], dict[str, Grid]]:
    """Return the private and the public grids, by owner.

    Files that cover all of `full_grid` are public, whether they are stored with an owner's own
    files or as if they were another owner.
    """
    public, private = {}, dict(owner_grids)
    for name, grid in owner_grids.items():
        public[name], *smaller = grids.split_grid_by_extent(grid)
        private[name] = smaller[0] if smaller else grid
    full_size_owners = [name for name in owner_grids if private[name].shape == full_grid.shape]
    if len(owner_grids) > 1 and full_size_owners:
        common = private.pop(full_size_owners[0]) if len(full_size_owners) == 1 else None
        return private, dict.fromkeys(private, common) if common else public
    return private, {name: grid for name, grid in public.items() if grid.shape == full_grid.shape}


def _crop_grid(owner: str, grid: Grid, mask: np.ndarray) -> Grid:
    """Crop `grid` to the smallest bounding box and time span with all its values in `mask`."""
    time_axes = [source.times for source in grid.fields if source.times is not None]
    first, last = min(map(np.min, time_axes)), max(map(np.max, time_axes))
    try:
        grid = replace(grid, times=grid.times[(first <= grid.times) & (grid.times <= last)])
        grid = grid.crop_to_mask(mask)
        valid_mask = _compute_valid_mask(grid)
        if not valid_mask.any():
            raise SkerryError(f"It has no values of {grid.channel_names[0]}.")
    except SkerryError as error:
        raise SkerryError(f"Region {owner}: {error}") from None
    return grid.crop_to_mask(np.outer(valid_mask.any(1), valid_mask.any(0)))


def _compute_valid_mask(grid: Grid) -> np.ndarray:
    valid_mask = np.zeros(grid.shape, bool)
    for step in np.unique(np.linspace(0, len(grid.times) - 1, _MAX_SAMPLED_FRAMES).astype(int)):
        valid_mask |= np.isfinite(grid.read_frames([step])[0]).any(0)
        if valid_mask.all(where=True if grid.mask is None else grid.mask):
            break
    return valid_mask


def _attach_simulated_domain(full_grid: Grid, regions: list[Region]) -> None:
    axes = full_grid.latitudes, full_grid.longitudes
    aligned = [region.grid.reindex_axes(*axes) for region in regions]
    masks = [np.ones(full_grid.shape, bool) if grid.mask is None else grid.mask for grid in aligned]
    fields = {id(source): source for grid in aligned for source in grid.fields}
    union = replace(full_grid, fields=tuple(fields.values())).crop_to_mask(np.any(masks, 0))
    domain = SimulatedDomain(union, regions)
    for region in regions:
        region.simulated_domain = domain
