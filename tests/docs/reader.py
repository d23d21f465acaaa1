"""Runs a documentation page's code blocks in order, with all parties in one process."""

import io
import re
import shlex
import socket
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import uvicorn
from deployment.rig import wait_until
from docs.samples import OWNERS, make_sample_frames

import skerry
from skerry.cli import app
from skerry.config.reader_options import ReaderOptions
from skerry.node import agent, approvals
from skerry.protocol.messages import TERMINAL_STATUSES

_CODE_FENCE_PATTERN = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_PER_OWNER_PATTERN = re.compile(r"#.*\b(each|every)\b.*\bowner", re.IGNORECASE)
_DISPLAY_ONLY_LANGUAGES = ("text", "json", "ini", "nginx")


def iter_code_blocks(text):
    for indent, language, body in _CODE_FENCE_PATTERN.findall(text):
        assert language in ("sh", "python", "toml", *_DISPLAY_ONLY_LANGUAGES), (
            f"Tag this block:\n{body}"
        )
        yield language, re.sub(f"(?m)^{indent}", "", body)


def iter_shell_commands(script):
    """Yield each command in `script`, and whether its comment says that each owner runs it."""
    is_per_owner = False
    for line in script.replace("\\\n", " ").splitlines():
        if not line.strip() or line.startswith("#"):
            is_per_owner = bool(_PER_OWNER_PATTERN.search(line))
        else:
            yield (
                re.sub(r"\s+# .*", "", line),
                is_per_owner or bool(_PER_OWNER_PATTERN.search(line)),
            )


class DocumentationRunner(ExitStack):
    """In a page, DIR, ID and INVITE are the hub's directory, latest run and latest invite."""

    def __init__(self, capsys, should_skip):
        super().__init__()
        self._capsys, self._should_skip = capsys, should_skip
        self.namespace = {
            "skerry": skerry,
            "np": np,
            "pl": pl,
            "__name__": "page",
            **make_sample_frames(),
        }
        self._threads, self._stop = ThreadPoolExecutor(16), threading.Event()
        self._servers, self._nodes, self._invites, self._submitted = [], [], {}, None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = str(probe.getsockname()[1])
        serve = uvicorn.Server.run

        def record_and_run_server(server, sockets):
            self._servers.append(server)
            serve(server, sockets)

        self.enter_context(patch.object(uvicorn.Server, "run", record_and_run_server))
        self.enter_context(
            patch("skerry.cli.node.run_node_agent", partial(agent.run_node_agent, stop=self._stop))
        )
        self.callback(self._stop_servers)

    def run_page(self, text):
        for language, body in iter_code_blocks(text):
            if file_name_match := re.match(r"# ([\w./-]+\.(?:py|toml))\b", body):
                Path(file_name_match[1]).write_text(body)
            if language == "sh":
                for line, is_per_owner in iter_shell_commands(body):
                    for owner in OWNERS if is_per_owner else [None]:
                        self._run_shell_command(line, owner)
                self._wait_for_submission()
            elif language == "python":
                code = compile(body.replace(":8000", f":{self._port}"), "<page>", "exec")
                if not self._should_skip(body):
                    self._submitted = self._threads.submit(exec, code, self.namespace)
                    self._wait_for_submission()
            elif language == "toml":
                self._run_toml_block(body, file_name_match)

    def _run_toml_block(self, body, file_name_match):
        settings = tomllib.loads(body)
        if file_name_match and file_name_match[1].endswith("skerry.toml"):
            ReaderOptions.of(**settings)
            Path(file_name_match[1]).unlink()
        elif (
            (job := skerry.Job.of(**settings))
            and not file_name_match
            and not self._should_skip(body)
        ):
            skerry.run(None if job.data else "stations", job)

    def _run_shell_command(self, line, owner):
        arguments = shlex.split(line)
        if self._should_skip(line):
            if arguments[0] == "skerry":
                app.parse_args(arguments[1:], exit_on_error=False)
        elif arguments[0] == "skerry":
            self._run_cli_command(
                [
                    self._substitute_placeholder(argument, arguments, owner)
                    for argument in arguments[1:]
                ],
                owner,
            )
        else:
            line = line.replace(":8000", f":{self._port}")
            line = line.replace("curl ", "curl --fail-with-body --noproxy 127.0.0.1 ")
            subprocess.run(["sh", "-c", line], check=True)

    def _substitute_placeholder(self, argument, arguments, owner):
        if argument == "INVITE" or argument.startswith("skerry1_"):
            return self._invites[owner] if owner else list(self._invites.values())[-1]
        if "ID" in argument.split("/"):
            argument = argument.replace("ID", skerry.Client("hub").runs()[0].id)
        if not owner:
            return "hub" if argument == "DIR" else argument
        # The first owner keeps the page's own names.
        node_directory = "node" if owner == OWNERS[0] else f"node-{owner}"
        if arguments[arguments.index(argument) - 1] == "--data":
            return f"{argument.rstrip('/')}/{owner}.csv"
        return {OWNERS[0]: owner, "DIR": node_directory, "node/": node_directory}.get(
            argument, argument
        )

    def _run_cli_command(self, arguments, owner):
        command = partial(app, exit_on_error=False, result_action="return_value")
        if arguments[0] in ("hub", "serve"):
            app.parse_args(arguments, exit_on_error=False)
            # Whatever a page says, servers listen on loopback.
            for flag in {"--host", "--port", "--url"} & set(arguments):
                del arguments[arguments.index(flag) : arguments.index(flag) + 2]
            count, port = len(self._servers), self._port if arguments[0] == "serve" else "0"
            server = self._threads.submit(command, [*arguments, "--port", port])
            self._wait_for_future(
                server, lambda: self._servers[count:] and self._servers[-1].started
            )
        elif arguments[0] == "node":
            self._nodes.append(Path(arguments[1]))
            self._wait_for_future(
                self._threads.submit(command, arguments), lambda: self._is_owner_online(owner)
            )
        elif arguments[0] == "submit" and "--no-wait" not in arguments:
            self._wait_for_submission()
            self._submitted = self._threads.submit(command, arguments)
        elif arguments[0] == "approve":
            wait_until(lambda: approvals.list_pending_requests(Path(arguments[1])))
            with patch("sys.stdin", io.StringIO("y\n")):
                command(arguments)
        else:
            self._wait_for_submission()
            command(arguments)
            if arguments[0] == "invite":
                self._invites[arguments[1]] = re.findall(
                    r"skerry1_\S+", self._capsys.readouterr().out
                )[0]

    def _wait_for_submission(self):
        """Wait for the submitted job, approving it at every node even if the page does not."""

        def approve_pending_requests():
            for node in self._nodes:
                for request in approvals.list_pending_requests(node):
                    request.record_decision(node, True)

        if submitted := self._submitted:
            self._submitted = None
            self._wait_for_future(submitted, approve_pending_requests)

    def _is_owner_online(self, owner):
        return any(
            member.online and member.name == owner for member in skerry.Client("hub").members()
        )

    def _wait_for_future(self, future, condition):
        wait_until(lambda: future.done() or condition(), 600)
        if future.done():
            future.result()

    def _stop_servers(self):
        self._stop.set()
        if self._submitted and self._nodes:
            with skerry.Client("hub") as hub:
                for run in (
                    summary for summary in hub.runs() if summary.status not in TERMINAL_STATUSES
                ):
                    hub.cancel(run.id)
        for server in self._servers:
            server.should_exit = True
        self._threads.shutdown()
