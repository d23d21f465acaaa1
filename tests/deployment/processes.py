"""A hub and nodes as processes on loopback, started as users start them."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from deployment.rig import wait_until

from skerry.client.connection import HubUnavailableError
from skerry.client.hub_client import Client

CLI_COMMAND = [sys.executable, "-c", "from skerry.cli import main; main()"]
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")


def run_cli(*args, check=True, **options):
    command = [*CLI_COMMAND, *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not (check and process.returncode), process.stderr
    return process


class ProcessDeployment:
    def __init__(self, directory, command=CLI_COMMAND):
        self.directory, self.running, self._command = directory, {}, command
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        self.start_process("hub")
        try:
            wait_until((self.directory / "hub" / "profile.json").exists, 120)
        except BaseException:
            self.kill_process("hub")
            raise
        self.client = Client(self.directory / "hub")
        return self

    def __exit__(self, exception_type, *_):
        for name in list(self.running):
            self.kill_process(name)
        for log_path in sorted(self.directory.glob("*.log")) if exception_type else []:
            print(f"--- {log_path.name}\n{log_path.read_text()[-3000:]}", file=sys.stderr)

    def start_process(self, name, *flags):
        role = ["hub", "--port", self.port] if name == "hub" else ["node"]
        args = [*map(str, [*role, self.directory / name, *flags])]
        self.running[name] = self.spawn_process(args, self.directory / f"{name}.log")

    def spawn_process(self, args, log_path):
        with log_path.open("a") as file:
            command = [*self._command, *args]
            return subprocess.Popen(
                command, stdout=file, stderr=file, env=os.environ | SINGLE_THREAD_ENVIRONMENT
            )

    def add_nodes(self, data, *flags):
        """Start a node for each owner in `data`, and wait until all are online."""
        for name, path in data.items():
            self.start_process(name, "--invite", self.client.invite(name), "--data", path, *flags)
        wait_until(lambda: self.get_online_members() >= set(data), 120)

    def get_online_members(self):
        with suppress(HubUnavailableError):
            return {member.name for member in self.client.members() if member.online}
        return set()

    def kill_process(self, name):
        process = self.running.pop(name)
        process.kill()
        process.wait()
