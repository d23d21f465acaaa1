"""Settings for gridded weather."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from skerry.config.reader_options import resolve_data_path
from skerry.config.settings import Names, Settings
from skerry.errors import SkerryError

PUBLIC_DATA_ENV_VAR = "SKERRY_PUBLIC"
"""The environment variable for the directory of public data, which jobs refer to by name."""


def _resolve_pretraining_source(source: str | Path) -> str | Path:
    is_public_name = isinstance(source, str) and re.fullmatch(
        r"public:\w[\w.-]{0,99}", source, re.ASCII
    )
    return source if is_public_name else resolve_data_path(Path(source))


class GridVariable(Settings):
    name: str
    variable: str
    level: float | None = None
    units: str = ""
    aggregation: Literal["last", "accumulation", "sum", "increase", "mean", "min", "max"] = "last"


class GridDomain(Settings):
    """The union of the owners' grids. It is derived from the data, not set by the user."""

    latitudes: tuple[float, ...]
    longitudes: tuple[float, ...]
    channels: tuple[GridVariable, ...]
    """The predicted channels, with the targets first."""
    statics: tuple[GridVariable, ...]
    boxes: dict[str, tuple[int, int, int, int]]
    """Each owner's southernmost row, westernmost column, height and width."""


class GridSettings(Settings):
    regions: Names = ()
    """A grid's owners: bands (the default), scorecard, one such as europe, or NAME=S:N:W:E."""

    region_mask: Annotated[Path, AfterValidator(resolve_data_path)] | None = None
    """A mask file with each cell's owner as an integer code. Replaces regions."""

    public_fields: bool = False
    """Treat the whole grid's fields as public inputs. Only an owner's targets stay private."""

    rollout: Annotated[int, Field(ge=1, le=40)] | None = None
    """The autoregressive rollout length of a grid network in training, in steps. By default 2."""

    pretrain: Annotated[str | Path, AfterValidator(_resolve_pretraining_source)] | None = None
    """Public grids for centralised pretraining: a path or, as on a hub, public:NAME."""

    pretrain_rounds: PositiveInt | None = None
    """The number of pretraining rounds. By default the number of federated rounds."""

    swap: Annotated[float, Field(ge=0, le=1)] | None = None
    """Robustness test: replace this fraction of a grid's inputs with the next season's. By default
    0.3, given two seasons.
    """

    domain: GridDomain | None = Field(default=None, repr=False)
    """The grid, variables and owners' bounding boxes, derived from the data."""

    def resolve_pretraining_path(self) -> Path:
        if isinstance(self.pretrain, Path):
            return self.pretrain
        public_directory, name = (
            os.environ.get(PUBLIC_DATA_ENV_VAR),
            str(self.pretrain).removeprefix("public:"),
        )
        if not public_directory or not Path(public_directory, name).exists():
            raise SkerryError(
                f"There is no public data named {name}. Where the run is coordinated, it must be "
                f"in the directory that {PUBLIC_DATA_ENV_VAR} names."
            )
        return Path(public_directory, name)
