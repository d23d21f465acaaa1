"""A mock bubblewrap fails as the real one does under Ubuntu's AppArmor policy."""

import os
import sys

import pytest

from skerry.config.custom_model import CustomModelSettings
from skerry.errors import SkerryError
from skerry.sandbox import apparmor, runtimes
from skerry.sandbox.process import Sandbox

DENIALS = [
    "bwrap: setting up uid map: Permission denied",
    "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted",
]
REPORT_PID = """
os.write(int(sys.argv[sys.argv.index("--info-fd") + 1]), b'{"child-pid": %d\\n}\\n' % os.getpid())
os.read(int(sys.argv[sys.argv.index("--block-fd") + 1]), 1)
"""


@pytest.mark.parametrize("is_restricted", [True, False])
@pytest.mark.parametrize("reports_pid", [True, False])
@pytest.mark.parametrize("denial", DENIALS)
def test_a_denial_names_apparmor(denial, reports_pid, is_restricted, tmp_path, monkeypatch):
    bwrap = tmp_path / "bwrap"
    body = f"import os, sys\n{REPORT_PID * reports_pid}\nsys.exit({denial!r})"
    bwrap.write_text(f"#!{sys.executable}\n{body}")
    bwrap.chmod(0o755)
    (tmp_path / "sysctl").write_text(f"{is_restricted:d}\n")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(apparmor, "RESTRICTION_SYSCTL_PATH", tmp_path / "sysctl")
    monkeypatch.setattr(Sandbox, "_apply_resource_limits", lambda _: None)
    with pytest.raises(SkerryError) as caught:
        Sandbox(runtimes.create_python_runtime(None), CustomModelSettings()).send_request(
            {}, {}, lambda _: None
        )
    message = str(caught.value)
    assert ("AppArmor" in message) == is_restricted
    assert (f"profile bwrap {bwrap} flags=(unconfined)" in message) == is_restricted
