"""Parameter grids, and the variants of a job that they expand to."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod

from skerry.config import Job
from skerry.config.deployment import DeploymentSettings
from skerry.config.values import SettingValues
from skerry.errors import SkerryError, format_suggestion

DEFAULT_KEYWORD = "default"
"""The grid value that stands for a setting's default."""
MAX_TRIAL_COUNT = 10_000
_FIXED_SETTINGS = {"data", "out", "cluster", "workers", "shares", "refit", "predictions", "beside"}
_FIXED_SETTINGS |= {"contribution", *DeploymentSettings.model_fields}

ParameterGrid = Mapping[str, object]
"""By setting, one value or an iterable of values to try."""


def parse_parameter_grid(texts: Iterable[str]) -> ParameterGrid:
    """Parse `texts` of the form NAME=A,B. If a value contains a comma, the separator is `;`."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        name, _, value_list = text.partition("=")
        values = [value.strip() for value in value_list.split(";" if ";" in value_list else ",")]
        if not all(values):
            raise SkerryError(f"Bad --vary {text!r}: write it as method=fedavg,scaffold.")
        grid.setdefault(name.strip().lstrip("-").replace("-", "_"), []).extend(values)
    return grid


def expand_parameter_grids(
    vary: ParameterGrid | Sequence[ParameterGrid], seed_count: int
) -> dict[str, SettingValues]:
    """Return the settings of each combination in each grid of `vary`, by variant name."""
    grids = [vary] if isinstance(vary, Mapping) else vary
    if not all(isinstance(grid, Mapping) for grid in grids) or not any(grids):
        raise SkerryError("Name the settings to compare, as in --vary method=fedavg,scaffold.")
    if not isinstance(seed_count, int) or seed_count < 1:
        raise SkerryError(f"Bad seeds {seed_count!r}: write how many to try, such as 3.")
    value_grids = [
        {name: _validate_grid_values(name, values) for name, values in grid.items()}
        for grid in grids
    ]
    trial_count = seed_count * sum(prod(map(len, grid.values())) for grid in value_grids)
    if trial_count > MAX_TRIAL_COUNT:
        raise SkerryError(
            f"That makes {trial_count:,} trials; the most is {MAX_TRIAL_COUNT:,}. Vary less."
        )
    combinations = [
        dict(zip(grid, values, strict=True))
        for grid in value_grids
        for values in product(*grid.values())
    ]
    return {format_variant_name(settings): settings for settings in combinations}


def substitute_defaults(settings: SettingValues) -> SettingValues:
    """Return `settings` with each DEFAULT_KEYWORD or None replaced by the setting's default."""
    fields = Job.model_fields
    return {
        name: fields[name].get_default()
        if format_setting_value(value) == DEFAULT_KEYWORD
        else value
        for name, value in settings.items()
    }


def format_variant_name(settings: SettingValues) -> str:
    return (
        " ".join(f"{name}={format_setting_value(value)}" for name, value in settings.items())
        or "as given"
    )


def format_setting_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return DEFAULT_KEYWORD if value is None else str(value)


def _validate_grid_values(name: str, entry: object) -> list[object]:
    """Return the values in the grid `entry` of setting `name`, as a list."""
    if name not in Job.model_fields:
        raise SkerryError(
            f"There is no setting {name!r}.{format_suggestion(name, Job.model_fields)}"
        )
    if name in _FIXED_SETTINGS:
        raise SkerryError(f"{name} changes no score in a comparison, so it cannot be varied.")
    values = [entry] if isinstance(entry, str) or not isinstance(entry, Iterable) else list(entry)
    if not values:
        raise SkerryError(f"Give some values to try for {name}.")
    return values
