"""The base class and field types of all settings groups."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    field_validator,
    model_validator,
)

from skerry.config.limits import validate_sizes
from skerry.errors import SkerryError, format_suggestion, shorten_text

_MAX_REPORTED_ERRORS = 10

# One name or several. Commas are split later, against real columns, as a name may hold one.
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


def split_comma_separated(texts: Iterable[str]) -> list[str]:
    """Split `texts` at commas. Use only for settings whose items cannot contain a comma."""
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


def _parse_choices(value: Any) -> list[str]:
    texts = value if isinstance(value, list | tuple) else [value]
    return [part for part in split_comma_separated(map(str, texts)) if part != "none"]


CommaSeparated = BeforeValidator(_parse_choices)
"""Accepts a list, one comma-separated string, or `none`."""


class Settings(BaseModel):
    """Each field is a flag, a key in job.toml and a Python keyword. Its docstring is its help."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """Validate `values`. Raise one SkerryError that names each invalid setting."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise SkerryError(cls.format_validation_error(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _validate_sizes(cls, settings: Any) -> Any:
        return validate_sizes(settings) if isinstance(settings, Mapping) else settings

    @field_validator("*", mode="wrap")
    @classmethod
    def _convert_validator_errors(cls, value: Any, handler: Callable[[Any], Any]) -> Any:
        """Convert TypeError and OverflowError to ValueError, which Pydantic reports per field."""
        try:
            return handler(value)
        except TypeError, OverflowError:
            raise ValueError("it is out of range, or of the wrong kind") from None

    def replace(self, /, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.of(**{**self.model_dump(exclude_unset=True), **changes})

    def select_group[S: Settings](self, group: type[S]) -> S:
        """Return only the settings of `group`, a base class, without validating them again."""
        values = {name: getattr(self, name) for name in group.model_fields}
        return cast(S, group.model_construct(self.model_fields_set & values.keys(), **values))

    @classmethod
    def format_validation_error(cls, error: ValidationError) -> str:
        problems: dict[str, str] = {}
        for problem in error.errors():
            name = shorten_text(str(problem["loc"][0])) if problem["loc"] else ""
            if name in problems:
                continue
            if len(problems) == _MAX_REPORTED_ERRORS:
                return " ".join([*problems.values(), "More settings are bad too."])
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            if problem["type"] == "extra_forbidden":
                text = f"There is no setting {name!r}.{format_suggestion(name, cls.model_fields)}"
            elif name:
                value, reason = shorten_text(repr(problem["input"])), shorten_text(reason)
                text = f"Bad {name} {value}: {reason[0].lower()}{reason[1:]}."
            else:
                text = f"{reason}."
            problems[name] = text
        return " ".join(problems.values())
