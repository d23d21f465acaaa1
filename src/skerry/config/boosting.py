"""Settings for boosted trees."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from skerry.config.settings import Settings

_Fraction = Annotated[float, Field(gt=0, le=1)]


class BoostingSettings(Settings):
    trees: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The maximum number of trees. By default 1000, or 100 where early stopping is not possible."""

    tree_patience: NonNegativeInt = 30
    """Early stopping: stop after this many trees with no gain on validation. 0 keeps every tree."""

    tree_depth: Annotated[int, Field(ge=1, le=12)] = 6
    """The maximum tree depth."""

    tree_lr: _Fraction | None = None
    """The boosting learning rate (shrinkage). By default 0.1, or 0.05 for round-robin."""

    tree_l2: NonNegativeFloat | None = None
    """L2 regularisation of leaf values, in rows with zero error. By default 5, or 200 in a
    forecast.
    """

    tree_min_weight: NonNegativeFloat | None = None
    """The minimum leaf weight: its row count or, for classes, its sum of p(1 - p). By default 2, or
    50 in a forecast.
    """

    tree_bins: Annotated[int, Field(ge=2, le=255)] | None = None
    """The maximum histogram bins per numeric column. By default 255, or 32 in a forecast."""

    tree_columns: _Fraction | None = None
    """The fraction of columns subsampled per tree. By default all, or 0.2 in a forecast."""

    tree_rows: _Fraction | None = None
    """The fraction of rows subsampled per tree. By default all, or 40,000 rows in a forecast."""
