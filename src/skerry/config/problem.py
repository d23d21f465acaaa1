"""Settings for the prediction task and its train, validation and test splits."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from skerry.config.settings import Names, Settings

_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MONTHS_PER_UNIT = {"mo": 1, "y": 12}
_UNIT_ALIASES = {
    spelling: unit
    for unit, spellings in {
        "s": "s sec second",
        "min": "min minute",
        "h": "h hr hour",
        "d": "d day",
        "w": "w wk week",
        "mo": "mo month",
        "y": "y yr year",
    }.items()
    for word in spellings.split()
    for spelling in (word, word + "s")
}


def parse_duration(text: str) -> tuple[int, int]:
    """Parse a duration such as '24h' or '3 months' into (months, seconds), one of which is 0."""
    match = re.fullmatch(r"(\d{1,9}) ?([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNIT_ALIASES or not int(match[1]):
        raise ValueError("write a whole number above 0 and a unit: 30min, 24h, 7d, 2w, 3mo or 1y")
    count, unit = int(match[1]), _UNIT_ALIASES[match[2]]
    return count * _MONTHS_PER_UNIT.get(unit, 0), count * _SECONDS_PER_UNIT.get(unit, 0)


def _validate_duration_or_steps(value: Any) -> str:
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():.0f}s"
    text = str(value).strip()
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text):
        try:
            parse_duration(text)
        except ValueError as error:
            raise ValueError(f"{error}; or a count of steps") from None
    return text


def _validate_lookback(value: Any) -> str:
    is_zero = value == timedelta(0) or re.fullmatch(r"0+ ?(min|h|d|w)?", str(value).strip())
    return "0" if is_zero else _validate_duration_or_steps(value)


def _parse_timestamp(value: Any) -> Any:
    # Left to pydantic, a bare number such as 2016 would be read as seconds since 1970.
    try:
        return value if isinstance(value, date) else datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError("write a date or time as 2024-03-01 or 2024-03-01T12:00") from None


DurationOrSteps = Annotated[str, BeforeValidator(_validate_duration_or_steps)]
UtcDatetime = Annotated[
    datetime,
    BeforeValidator(_parse_timestamp),
    AfterValidator(lambda t: t.astimezone(UTC).replace(tzinfo=None) if t.tzinfo else t),
]


class TaskSettings(Settings):
    task: Literal["forecast", "impute", "regress", "classify", "grid"] | None = None
    """The task type. By default forecast, when a horizon is given."""

    target: Names = ()
    """The column, or columns, to predict."""

    inputs: Names | None = None
    """The input columns (features, covariates). By default, all usable columns."""

    horizon: DurationOrSteps | None = None
    """The forecast horizon: a duration (24h, 7d) or a count of steps."""

    lookback: Annotated[str, BeforeValidator(_validate_lookback)] | None = None
    """The length of a forecast's input window. By default a week of hourly data, 28 days of daily.
    With 0, a forecast reads no observation, but only inputs that are known ahead, such as NWP.
    """

    loss: Literal["squared", "absolute", "poisson", "tweedie"] = "squared"
    """The training loss of a forecast or regression: absolute predicts the median, poisson suits
    counts, and tweedie non-negative amounts with many zeros.
    """

    valid_from: UtcDatetime | None = None
    """The start of the validation split. By default at 70% of the overall time range."""

    test_from: UtcDatetime | None = None
    """The start of the test split. By default at 80% of the overall time range."""

    folds: Annotated[int, Field(ge=2, le=36)] | None = None
    """For a forecast, backtest in this many windows of the test period, retraining before each.
    For a table, cross-validate with this many folds.
    """

    stride: PositiveInt | None = None
    """Steps between forecast origins in the backtest. By default 1, and more for horizons over 48
    steps.
    """

    @model_validator(mode="after")
    def _validate_split_order(self) -> Self:
        if self.valid_from and self.test_from and self.valid_from > self.test_from:
            raise ValueError("valid_from must not be later than test_from")
        return self
