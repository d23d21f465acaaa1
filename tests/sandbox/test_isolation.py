"""The sandbox isolates model code and enforces its resource limits."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from deployment.rig import wait_until
from sandbox import mischief
from sandbox.common import make_custom_model_settings

from skerry.config import Job
from skerry.models.custom.runner import ModelRunner
from skerry.sandbox import UserCodeError

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]


def build_unprivileged_prefix():
    """Return a command prefix that drops root. It mounts Python, which may be in root's home."""
    arguments = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    roots = [Path(root) for root in (sys.base_prefix, sys.prefix, TESTS_DIRECTORY.parent)]
    needed = sorted({*roots, *(path.resolve() for path in roots)})
    inaccessible = {
        parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1
    }
    for directory in sorted(inaccessible):
        arguments += ["--tmpfs", directory]
    for path in needed:
        arguments += ["--dir", path.parent, "--ro-bind", path, path]
    return [*arguments, "setpriv", "--reuid", "4242", "--regid", "4242", "--clear-groups"]


@pytest.mark.parametrize("user", ["root", "ordinary"])
def test_each_kind_of_misbehaviour_is_stopped_with_its_cause(user):
    if user == "root" and os.geteuid():
        pytest.skip("the tests do not run as root")
    prefix = build_unprivileged_prefix() if user == "ordinary" and not os.geteuid() else []
    with (
        tempfile.TemporaryDirectory() as name,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX) as unix_listener,
    ):
        # World-writable, so that only the sandbox prevents access.
        directory, port = Path(name), listener.getsockname()[1]
        directory.chmod(0o777)
        (directory / "profile.json").write_text(mischief.SECRET)
        unix_listener.bind(f"\0skerry-test-{port}")
        unix_listener.listen()
        command = [*prefix, sys.executable, "-m", "sandbox.mischief", directory, str(port)]
        environment = {**os.environ, "SKERRY_TEST_SECRET": mischief.SECRET}
        result = subprocess.run(
            command, cwd=TESTS_DIRECTORY, env=environment, capture_output=True, text=True
        )
        assert not result.returncode, result.stderr
        causes = json.loads(result.stdout)

        assert (causes["user"] == 0) == (user == "root")
        assert causes["well behaved"] == "", result.stderr
        for case, (_, cause) in mischief.build_violation_cases(directory, port).items():
            assert cause in causes[case], (case, causes[case])
        assert mischief.SECRET not in result.stdout
        assert mischief.SECRET in result.stderr, "the owner's log has the code's stderr"
        assert not (directory / "planted").exists()
        for server in listener, unix_listener:
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()


def test_a_first_model_that_is_too_large_is_not_read():
    runner = ModelRunner(Job.of(**make_custom_model_settings(), sandbox_output_gb=0.001))
    with pytest.raises(UserCodeError, match="sandbox_output_gb"):
        runner.call_model("start", {"inputs": 1000, "outputs": 1000}, {}, None)


def test_a_sandbox_ends_with_the_process_that_started_it():
    script = "from sandbox.mischief import run_model_code as run; run('os.system(\"sleep 60\")')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=TESTS_DIRECTORY) as node:
        list_children = psutil.Process(node.pid).children
        wait_until(
            lambda: any(child.name() == "sleep" for child in list_children(recursive=True)), 120
        )
        descendants = list_children(recursive=True)
        node.kill()
    wait_until(
        lambda: not any(child.is_running() and child.status() != "zombie" for child in descendants),
        20,
    )
