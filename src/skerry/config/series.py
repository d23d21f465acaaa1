"""Settings for time series preprocessing and feature engineering."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from skerry.config.problem import DurationOrSteps
from skerry.config.settings import CommaSeparated, Names, Settings


class SeriesSettings(Settings):
    directions: Names = ()
    """Columns that are directions in degrees, besides those recognised by name or by value."""

    fill: NonNegativeInt | None = None
    """The forward-fill limit for missing inputs, in steps. By default the lookback."""

    outliers: Annotated[float, Field(ge=1)] | None = None
    """Exclude from training the values over this many standard deviations from the training mean.
    """

    scaling: Literal["standard", "minmax"] = "standard"
    """Scale inputs by the training mean and standard deviation, or by the training range."""

    rolling: Annotated[tuple[DurationOrSteps, ...], CommaSeparated] = ()
    """Rolling-mean features of each variable, over these durations or counts of steps."""

    calendar: Annotated[tuple[Literal["hour", "weekday", "season"], ...], CommaSeparated] | None = (
        None
    )
    """Calendar features: any of hour, weekday and season, or none. A cycle is used only if the
    training split covers it twice.
    """

    train_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Train on only this initial fraction of the training split, to simulate scarce data."""

    standardised: bool = False
    """Also report errors in each site's training standard deviations, as papers do: z_mae, z_rmse
    and z_mse.
    """

    split_by_owner: bool = False
    """Split each owner's own time range at 70% and 80%, as papers do. This can leak data between
    neighbouring owners.
    """

    same_units: bool = False
    """Declare that owners use the same units, even where one's values are far from the rest."""
