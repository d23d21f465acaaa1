"""Settings for tabular regression and classification."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from skerry.config.reader_options import StringTuple
from skerry.config.settings import Names, Settings


class RowCondition(NamedTuple):
    column: str
    test: str
    """The comparison operator. Empty means 'has a non-zero value'."""
    value: str

    @property
    def timestamp(self) -> datetime | None:
        """The value as a timestamp, or None if this is not a time comparison."""
        try:
            is_temporal = "-" in self.value and self.test.startswith(("<", ">"))
            return datetime.fromisoformat(self.value).replace(tzinfo=None) if is_temporal else None
        except ValueError:
            return None

    @classmethod
    def from_text(cls, text: str) -> RowCondition:
        # A unit in brackets may hold a sign, as in 'Lice (>1 mm)'.
        match = re.fullmatch(
            r"((?:[^(<>=!]|\([^()]*\)|!(?!=)|\()*+)([<>=!]=|[<>=])?(.*)", text, re.S
        )
        assert match
        column, operator, value = (part.strip() for part in match.groups(""))
        if not column or (operator and not value):
            raise ValueError("write a column, one of = != < <= > >=, and a value, as in area=3")
        is_quoted = len(value) > 1 and value[0] == value[-1] in "'\""
        return cls(column, operator.replace("==", "="), value[1:-1] if is_quoted else value)


def _validate_conditions(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        RowCondition.from_text(text)
    return texts


def _parse_threshold(value: Any) -> Any:
    try:
        return value if value == "median" else float(value)
    except TypeError, ValueError:
        raise ValueError("write median or a number") from None


def _split_class_labels(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for name in texts[0].split(",")) if len(texts) == 1 else texts


_Conditions = Annotated[StringTuple, AfterValidator(_validate_conditions)]


class TabularSettings(Settings):
    threshold: Annotated[float | str, BeforeValidator(_parse_threshold)] | None = None
    """To classify a numeric target: median, or a value. Rows above it are the higher class."""

    classes: Annotated[StringTuple, AfterValidator(_split_class_labels)] = ()
    """The class labels, lowest first. By default those in the data, sorted."""

    categories: Names = ()
    """Numeric inputs to treat as categorical. Text inputs always are."""

    where: _Conditions = ()
    """Row filters, such as area=3, area=3,4 or 'weight>=2.5'."""

    split: Literal["time", "site", "row"] | None = None
    """How the test set is held out. By default the first that the data allows."""

    event: _Conditions = ()
    """Read the data as event logs, with one example per matching row, as in treatment!=none."""

    outcome: Literal["mean", "sum", "min", "max", "last"] = "mean"
    """How the target is aggregated over the horizon after an event."""

    has_default_inputs: bool = Field(default=False, repr=False)
    """Whether resolving the job filled in `inputs`, so that the user has not named them."""

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Columns that the reader keeps as text, without type inference."""
        job: Any = self
        has_class_labels = job.task == "classify" and self.threshold is None
        return (*self.categories, *(job.target if has_class_labels else ()))

    @property
    def required_columns(self) -> tuple[str, ...]:
        """Columns that the reader keeps for `where` and `event`, even if they are ignored."""
        conditions = map(RowCondition.from_text, (*self.where, *self.event))
        return tuple(condition.column for condition in conditions if not condition.timestamp)
