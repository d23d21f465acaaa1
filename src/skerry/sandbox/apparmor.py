"""Recognising AppArmor's restriction on user namespaces, the default on Ubuntu 24.04."""

import re
import shutil
from pathlib import Path

from skerry.errors import SkerryError

RESTRICTION_SYSCTL_PATH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# AppArmor denies either the namespace itself, or every capability inside it.
_DENIAL_PATTERN = re.compile(
    r"^bwrap: .*(Permission denied|Operation not permitted|No permissions to creat)", re.MULTILINE
)


def raise_if_blocked(stderr: str) -> None:
    """Raise an error with the remedy if AppArmor explains the `stderr` of a failed start."""
    try:
        is_restricted = RESTRICTION_SYSCTL_PATH.read_text().strip() == "1"
    except OSError:
        return
    if is_restricted and _DENIAL_PATTERN.search(stderr):
        bwrap = Path(shutil.which("bwrap") or "/usr/bin/bwrap").resolve()
        profile = f"abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}"
        raise SkerryError(
            "The sandbox cannot start: AppArmor denies user namespaces to bubblewrap, as it does "
            "by default on Ubuntu 24.04. Allow them for bubblewrap alone:\n"
            f"  echo '{profile}' | sudo tee /etc/apparmor.d/bwrap\n"
            "  sudo apparmor_parser --replace /etc/apparmor.d/bwrap"
        )
