"""Settings for imputation."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from skerry.config.problem import DurationOrSteps
from skerry.config.settings import Settings

MAX_MASKED_FRACTION = 0.9


def _parse_masked_fraction(value: Any) -> float:
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%"))
    except ValueError:
        fraction = -1
    fraction /= 100 if text.endswith("%") or fraction > 1 else 1
    if not 0 <= fraction <= MAX_MASKED_FRACTION:
        raise ValueError(f"give a share of up to {MAX_MASKED_FRACTION:.0%}, as 0.5 or 50%")
    return fraction


class ImputationSettings(Settings):
    hide: Annotated[float, BeforeValidator(_parse_masked_fraction)] | None = None
    """Evaluate an imputer on this fraction of cells, masked at random: 0.25, 0.35 or 50%. With
    neither this nor outages, it is evaluated on 25% and on outages.
    """

    outages: DurationOrSteps | None = None
    """Evaluate an imputer on simulated outages of all columns, each up to this long: 24h, or a
    count of steps. They mask about a quarter of the time steps.
    """

    longest_gap: DurationOrSteps | None = None
    """The maximum gap length that an imputer is trained on and fills. Longer gaps stay empty. By
    default the length of outages.
    """
