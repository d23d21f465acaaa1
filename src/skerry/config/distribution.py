"""Settings for the quantiles and exceedance probabilities that a prediction includes."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from skerry.config.settings import Settings, split_comma_separated

MAX_QUANTILE_COUNT, MAX_THRESHOLD_COUNT = 199, 50

type Numbers = float | str | Iterable[float | str]
"""One number, several, or a comma-separated string of them."""


def _parse_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [part for part in split_comma_separated(map(str, items)) if part != "none"]


def _sort_numbers(values: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(sorted({value + 0.0 for value in values}))  # The sum turns -0.0 into 0.0.


def _validate_probabilities(values: tuple[float, ...]) -> tuple[float, ...]:
    if not all(0 < value < 1 for value in values):
        raise ValueError("each must be greater than 0 and less than 1, as in 0.1,0.5,0.9")
    return values


_NumberSet = Annotated[
    tuple[float, ...], BeforeValidator(_parse_numbers), AfterValidator(_sort_numbers)
]


class DistributionSettings(Settings):
    quantiles: Annotated[
        _NumberSet, Field(max_length=MAX_QUANTILE_COUNT), AfterValidator(_validate_probabilities)
    ] = ()
    """Quantiles to predict, such as 0.1,0.5,0.9. Each is a column, such as q0.1. The pinball loss
    is over these, or else over the deciles.
    """

    exceedance: Annotated[_NumberSet, Field(max_length=MAX_THRESHOLD_COUNT)] = ()
    """Thresholds in the target's units, such as 75. The probability of a value above each is a
    column, such as p_above_75.
    """

    @property
    def quantile_columns(self) -> dict[str, float]:
        return {f"q{format_decimal(value)}": value for value in self.quantiles}

    @property
    def exceedance_columns(self) -> dict[str, float]:
        return {format_exceedance_column(value): value for value in self.exceedance}

    def override_distribution(self, quantiles: Numbers | None, exceedance: Numbers | None) -> Self:
        """Return a copy with the arguments that are not None. Only those are validated."""
        arguments = {"quantiles": quantiles, "exceedance": exceedance}
        if not (changes := {name: v for name, v in arguments.items() if v is not None}):
            return self
        return self.model_copy(
            update=DistributionSettings.of(**changes).model_dump(include={*changes})
        )


def format_decimal(value: float) -> str:
    """Return the shortest text that identifies `value`, without an exponent."""
    return format(Decimal(repr(float(value))).normalize(), "f")


def format_exceedance_column(threshold: float) -> str:
    return f"p_above_{format_decimal(threshold)}"
