"""Settings that apply only to runs on a hub and nodes."""

from typing import Annotated

from pydantic import AfterValidator, Field

from skerry.config.problem import parse_duration
from skerry.config.settings import Names, Settings


def _validate_fixed_duration(text: str) -> str:
    if parse_duration(text)[0]:
        raise ValueError("write it in seconds, minutes, hours, days or weeks: 30s, 10min, 1h, 2d")
    return text


_FixedDuration = Annotated[str, AfterValidator(_validate_fixed_duration)]


MODEL_NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,63}$"


class DeploymentSettings(Settings):
    name: Annotated[str, Field(pattern=MODEL_NAME_PATTERN)] | None = None
    """The name under which the model is served. By default, one such as pm25-forecast."""

    download: bool = False
    """On a hub, request the owners' permission for the job's author to download the weights."""

    nodes: Names = ()
    """On a hub, the participating owners. By default, all that have joined it."""

    deadline: _FixedDuration = "1h"
    """On a hub, the timeout for an owner's reply, after which the run pauses."""

    reference: _FixedDuration | None = None
    """On a hub, repeat this forecast at this interval, such as 1d, and flag owners with data drift.
    """

    quorum: Annotated[int, Field(ge=3)] | None = None
    """On a hub, the minimum number of owners for a network's training round. By default, all."""

    grace: _FixedDuration = "30s"
    """With a quorum, how long a round waits for the remaining owners (stragglers)."""
