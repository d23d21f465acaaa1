"""Settings for network size. None selects the model's default."""

from typing import Annotated, Literal

from pydantic import Field

from skerry.config.settings import Settings


class ArchitectureSettings(Settings):
    size: Literal["tiny", "small", "medium", "published"] | None = None
    """The size preset of a series or grid network: small suits two cores, published needs a GPU."""

    layers: Annotated[int, Field(ge=1, le=96)] | None = None
    """The number of layers in a series or grid network. Overrides the size preset."""

    width: Annotated[int, Field(ge=4, le=4096)] | None = None
    """The hidden width of a series or grid network. Overrides the size preset."""
