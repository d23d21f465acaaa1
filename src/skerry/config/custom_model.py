"""Settings for custom model code and its sandbox."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from skerry.config.settings import Settings

MAX_CODE_BYTES = 2**17
"""The size limit of a job's source code, which owners are expected to review."""
REQUIREMENTS_FILENAME = "requirements.txt"


def _validate_code_files(files: dict[str, str]) -> dict[str, str]:
    if not all(
        re.fullmatch(r"(\w+/)*\w[\w-]*\.py", n) or n == REQUIREMENTS_FILENAME for n in files
    ):
        raise ValueError(f"it holds only .py files with plain names, and {REQUIREMENTS_FILENAME}")
    if sum(len(name) + len(text.encode()) for name, text in files.items()) > MAX_CODE_BYTES:
        raise ValueError(f"it is over {MAX_CODE_BYTES} bytes. Move libraries into the requirements")
    return files


class CustomModelSettings(Settings):
    code: Annotated[dict[str, str], AfterValidator(_validate_code_files)] = Field(
        default={}, repr=False
    )
    """The model's source code by file name. Set by Skerry."""

    sandbox: bool = False
    """Run a custom model in the sandbox, as a node would."""

    sandbox_memory_gb: Annotated[float, Field(ge=0.1, le=256)] = 4
    """The sandbox's memory limit, in GB."""

    sandbox_scratch_gb: Annotated[float, Field(ge=0.001, le=64)] = 1
    """The size limit of /tmp, the sandbox's only writable directory, in GB."""

    sandbox_output_gb: Annotated[float, Field(ge=0.001, le=2)] = 0.25
    """The size limit of the model that the sandbox returns, in GB."""

    sandbox_cores: Annotated[int, Field(ge=1, le=256)] = 1
    """The number of CPU cores that the sandbox may use."""

    sandbox_processes: Annotated[int, Field(ge=16, le=1024)] = 64
    """The maximum number of concurrent processes and threads in the sandbox."""

    sandbox_seconds: Annotated[float, Field(ge=1, le=86_400)] = 600
    """The timeout of one sandbox call, such as a training round, in seconds."""
