"""Settings for models built on a language model."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from skerry.config.settings import CommaSeparated, Settings
from skerry.errors import SkerryError

DEFAULT_BACKBONE = "openai-community/gpt2"
BACKBONES_ENV_VAR = "SKERRY_BACKBONES"
"""The environment variable for the directory of local backbones, one subdirectory per name."""


def _resolve_backbone_source(source: str | Path) -> str | Path:
    is_model_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    return source if is_model_id else Path(source).absolute()


class LanguageModelSettings(Settings):
    backbone: Annotated[str | Path, AfterValidator(_resolve_backbone_source)] | None = None
    """The pretrained GPT-2 of lm-weather and gpt4ts: a directory, or a name
    (openai-community/gpt2).
    """

    backbone_hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """The required SHA-256 of the backbone's weights on every machine. Set by the run."""

    backbone_bits: Annotated[Literal[16, 32], BeforeValidator(int)] | None = None
    """The precision of the backbone's matrices. By default 16 where the processor has bfloat16."""

    rank: Annotated[int, Field(ge=1, le=256)] = 8
    """The rank of lm-weather's LoRA adapters on the query and value projections."""

    components: Annotated[tuple[Literal["trend", "seasonal", "residual"], ...], CommaSeparated] = (
        "trend",
        "seasonal",
        "residual",
    )
    """The components of lm-weather's series decomposition. With none, it is not decomposed."""

    generators: Annotated[tuple[Literal["token", "position", "calendar"], ...], CommaSeparated] = (
        "token",
        "position",
        "calendar",
    )
    """The embeddings that build lm-weather's prompt from each component. With none, the component
    is used unchanged.
    """

    shortcut: bool = True
    """Initialise the head of lm-weather or gpt4ts from a linear map, fitted in closed form."""


def find_local_backbone(backbone: str | Path) -> Path | None:
    """Return the directory of the local copy of `backbone`, or None if there is none."""
    backbones_directory = os.environ.get(BACKBONES_ENV_VAR)
    name = backbone.name if isinstance(backbone, Path) else backbone
    if not backbones_directory:
        return None
    path = Path(backbones_directory, name)
    return path if os.path.isdir(path) else None  # noqa: PTH112


def validate_backbone_allowed(job: LanguageModelSettings) -> None:
    """Reject a non-default `job.backbone` that has no local copy.

    A remote job must not choose what a hub or a node downloads or reads.
    """
    if job.backbone and job.backbone != DEFAULT_BACKBONE and not find_local_backbone(job.backbone):
        raise SkerryError(
            f"Hubs and nodes download only {DEFAULT_BACKBONE}. For the backbone {job.backbone}, "
            "each needs its own copy under that name, in the directory that "
            f"{BACKBONES_ENV_VAR} names."
        )
