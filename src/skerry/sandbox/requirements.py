"""Installation of a job's requirements, from wheels only so that no package code runs."""

import hashlib
import json
import logging
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from skerry.errors import SkerryError
from skerry.sandbox import UserCodeError, ensure_cache_entry

log = logging.getLogger(__name__)

_VERSION_PATTERN = r"(?:[<>]=?|[=!~]=) *[\w.*+!]+"
_REQUIREMENT_PATTERN = re.compile(
    rf"([A-Za-z0-9][\w.-]*) *(\[[\w, -]+\])? *({_VERSION_PATTERN}( *, *{_VERSION_PATTERN})*)?", re.A
)
# Pip takes a name with one of these endings for a file.
_ARCHIVE_SUFFIX_PATTERN = re.compile(r"\.(whl|zip|tar|gz|tgz|bz2|tbz|xz|txz|tlz|lz|lzma)\b", re.I)
_PIP_TIMEOUT_SECONDS = 1800


def parse_requirements(text: str) -> list[str]:
    """Parse `text`, allowing only names and versions.

    A URL, a path or an option could make pip build or fetch arbitrary code.
    """
    lines = [stripped for line in text.splitlines() if (stripped := line.partition("#")[0].strip())]
    for line in lines:
        if not _REQUIREMENT_PATTERN.fullmatch(line) or _ARCHIVE_SUFFIX_PATTERN.search(line):
            raise SkerryError(
                f"The requirement {line!r} is not a name with versions, such as einops>=0.8. "
                "Links, paths, markers and options are not allowed."
            )
    return lines


def install_requirements(text: str) -> Path | None:
    """Install the requirements in `text` that are missing, and return their directory."""
    if not (requirements := parse_requirements(text)):
        return None
    # The directory names contain the versions, and are much faster to read than the metadata.
    installed = sorted(
        p.name for directory in sys.path for p in Path(directory).glob("*.dist-info")
    )
    key = json.dumps([requirements, sys.version, installed])
    return ensure_cache_entry(
        "packages",
        hashlib.sha256(key.encode()).hexdigest(),
        partial(_install_missing_packages, requirements),
    )


def _install_missing_packages(requirements: list[str], directory: Path) -> None:
    log.info("Installing the job's requirements: %s", ", ".join(requirements))
    report = json.loads(_run_pip_install("--dry-run", "--report", "-", *requirements))
    missing = ["{name}=={version}".format(**package["metadata"]) for package in report["install"]]
    if missing:
        _run_pip_install("--no-deps", "--target", str(directory), *missing)


def _run_pip_install(*arguments: str) -> bytes:
    command = [
        sys.executable,
        "-Pm",
        "pip",
        "install",
        "--quiet",
        "--only-binary=:all:",
        *arguments,
    ]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_PIP_TIMEOUT_SECONDS,
        ).stdout
    except subprocess.SubprocessError as error:
        # Pip's output may contain the address of a private index.
        log.warning("%s", (getattr(error, "stderr", None) or b"").decode(errors="replace"))
        raise UserCodeError("has requirements that pip could not install from wheels") from None
