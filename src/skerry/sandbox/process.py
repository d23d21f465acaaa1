"""A running sandbox process: its requests and the monitoring of its resource limits."""

import ctypes
import json
import logging
import os
import random
import re
import select
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import takewhile
from math import inf
from pathlib import Path
from time import monotonic, sleep
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from skerry.config.custom_model import CustomModelSettings
from skerry.errors import SkerryError
from skerry.guest import exchange
from skerry.guest.exchange import ArrayLayout
from skerry.sandbox import UserCodeError, apparmor, runtimes, seccomp
from skerry.storage.serialization import Arrays, JsonObject

log = logging.getLogger(__name__)

_MAX_HEADER_BYTES, _MAX_FILE_COUNT, _MAX_LOG_BYTES = 2**20, 100_000, 8000
_POLL_INTERVAL_SECONDS = 0.05  # between resource usage checks
# Libraries and stacks reserve address space without using memory.
_EXTRA_ADDRESS_SPACE_BYTES = 8e9
_UNMONITORED_MESSAGE = "cannot be held to its limits, as /proc does not show it"
_MAX_UNMONITORED_SECONDS = 2
_BWRAP_PROCESS_COUNT = 1
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on every architecture

_DtypeName = Annotated[str, Field(pattern=f"^({'|'.join(exchange.SUPPORTED_DTYPES)})$")]
_ArrayShape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**32)], ...], Field(max_length=16)]


class _ReplyHeader(BaseModel):
    model_config = ConfigDict(extra="forbid")

    arrays: dict[
        Annotated[str, Field(pattern=r"^[ -~]{1,200}$")], tuple[_DtypeName, _ArrayShape]
    ] = {}
    value: Any = None
    error: Literal["error", "memory"] | None = None
    bytes: int = 0


class Sandbox:
    def __init__(self, runtime: runtimes.Runtime, limits: CustomModelSettings) -> None:
        runtimes.require_sandbox_support()
        self._limits, self._deadline, self._failure_cause, self._log = limits, inf, "", b""
        self._seen = inf
        """The monotonic time of the last successful resource check; inf before the first."""
        started: Future[None] = Future()
        # A sandbox is killed when its parent thread exits, so the monitor thread starts it.
        self._monitor_thread = threading.Thread(
            target=self._run_monitor, args=[runtime, started], daemon=True
        )
        self._monitor_thread.start()
        started.result()

    def send_request(
        self, header: JsonObject, arrays: Arrays, validate_layout: Callable[[ArrayLayout], None]
    ) -> tuple[Any, Arrays]:
        """Send `header` and `arrays`, and return the reply's value and arrays.

        `validate_layout` checks the reply's array layout before any array is read.
        """
        request_stream, reply_stream = self._process.stdin, self._process.stdout
        assert request_stream and reply_stream
        self._deadline = monotonic() + self._limits.sandbox_seconds
        try:
            exchange.write_message(request_stream, header, arrays)
            if not (line := reply_stream.readline(_MAX_HEADER_BYTES)):
                raise EOFError
            reply = _ReplyHeader.model_validate_json(line)
            if self._seen == inf:
                self._verify_monitoring()
            if reply.error:
                raise self._handle_failure(
                    self._memory_limit_message if reply.error == "memory" else "raised an error"
                )
            validate_layout(reply.arrays)
            reply_arrays = exchange.read_arrays(reply_stream, reply.arrays)
            if self._has_unread_output():
                raise UserCodeError("sent more than it was asked for")
        except OSError, EOFError:
            raise self._handle_failure("ended without an answer") from None
        except ValueError:
            raise self._handle_failure("sent something that is not a reply") from None
        finally:
            self._deadline = inf
        return reply.value, reply_arrays

    def close(self) -> None:
        self._kill_processes("was closed")
        self._monitor_thread.join()
        for stream in self._process.stdin, self._process.stdout:
            with suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    @property
    def _memory_limit_message(self) -> str:
        return f"needed more than {self._limits.sandbox_memory_gb:g} GB (sandbox_memory_gb)"

    def _verify_monitoring(self) -> None:
        """Require a successful resource check. The sandbox is fully set up once it replies."""
        if (cause := self._find_limit_violation()) or self._seen == inf:
            raise UserCodeError(cause or _UNMONITORED_MESSAGE)

    def _has_unread_output(self) -> bool:
        reply_stream: Any = self._process.stdout
        os.set_blocking(reply_stream.fileno(), False)
        unread = reply_stream.peek(1)
        os.set_blocking(reply_stream.fileno(), True)
        return bool(unread)

    def _handle_failure(self, cause: str) -> UserCodeError:
        """Kill the sandbox and return its error. Its stderr may hold data, so is only logged."""
        self._kill_processes(self._find_limit_violation() or cause)
        self._monitor_thread.join()
        if self._seen == inf:  # Bubblewrap can fail after it has reported its first process.
            apparmor.raise_if_blocked(self._log.decode(errors="replace"))
        lines = self._log.decode(errors="replace").splitlines()
        log_lines = ["  | " + "".join(filter(str.isprintable, line)) for line in lines]
        if log_lines:
            log.warning("The last words from the sandbox:\n%s", "\n".join(log_lines))
        return UserCodeError(
            self._failure_cause + ". Its own words are in the log where it ran" * bool(log_lines)
        )

    def _kill_processes(self, cause: str) -> None:
        self._failure_cause = self._failure_cause or cause
        with suppress(OSError):
            # Killing PID 1 of the PID namespace kills every process in it.
            _invoke_syscall(_PIDFD_SEND_SIGNAL, self._init_pidfd.fileno(), signal.SIGKILL, 0, 0)

    def _run_monitor(self, runtime: runtimes.Runtime, started: Future[None]) -> None:
        try:
            self._start_process(runtime)
        except Exception as error:
            return started.set_exception(error)
        started.set_result(None)
        stderr: Any = self._process.stderr
        with stderr:
            while True:
                ready = select.select([stderr, self._init_pidfd], [], [], _POLL_INTERVAL_SECONDS)[0]
                if stderr in ready:
                    chunk = os.read(stderr.fileno(), 2**16)
                    self._log = (self._log + chunk)[-_MAX_LOG_BYTES:]
                    if not chunk:
                        break
                    # Throttle, so that heavy output cannot keep this process busy.
                    sleep(_POLL_INTERVAL_SECONDS / 10)
                elif ready:
                    break
                if cause := self._find_limit_violation():
                    self._kill_processes(cause)
        self._kill_processes("ended without an answer")
        self._process.wait()

    def _start_process(self, runtime: runtimes.Runtime) -> None:
        with ExitStack() as parent_fds:
            with ExitStack() as child_fds:
                (
                    (info_read, info_write),
                    (block_read, block_write),
                    (seccomp_read, seccomp_write),
                ) = os.pipe(), os.pipe(), os.pipe()
                for fd in info_write, block_read, seccomp_read, seccomp_write:
                    child_fds.callback(os.close, fd)
                parent_fds.callback(os.close, block_write)
                info_stream = parent_fds.enter_context(os.fdopen(info_read, "rb"))
                os.write(seccomp_write, seccomp.build_seccomp_filter())
                # For this thread only, from which the sandbox inherits it.
                cores = sorted(os.sched_getaffinity(0))
                core_count = min(len(cores), self._limits.sandbox_cores)
                os.sched_setaffinity(0, random.SystemRandom().sample(cores, core_count))
                self._process = subprocess.Popen(
                    runtimes.build_bwrap_command(
                        runtime, self._limits, info_write, block_read, seccomp_read
                    ),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=(info_write, block_read, seccomp_read),
                    env={},
                    start_new_session=True,
                )
            os.sched_setaffinity(0, cores)
            try:
                info_lines = takewhile(lambda line: b"}" not in line, info_stream)
                self._pid = json.loads(b"".join(info_lines) + b"}")["child-pid"]
                self._init_pidfd = os.fdopen(_invoke_syscall(_PIDFD_OPEN, self._pid, 0), "rb", 0)
                self._apply_resource_limits()
            except Exception as error:  # The sandbox must never continue without its limits.
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                stderr = self._process.communicate()[1].decode(errors="replace").strip()
                apparmor.raise_if_blocked(stderr)
                raise SkerryError(
                    f"The sandbox cannot start: {stderr or error}. It needs bubblewrap 0.8 or "
                    "later (sudo apt install bubblewrap) and permission to make user namespaces."
                ) from None

    def _apply_resource_limits(self) -> None:
        """Set rlimits. With the user namespace in place, nproc counts only sandbox processes."""
        limits = self._limits
        rlimits = {
            "as": int(limits.sandbox_memory_gb * 1e9 + _EXTRA_ADDRESS_SPACE_BYTES),
            "nproc": limits.sandbox_processes + _BWRAP_PROCESS_COUNT + 1,
            "nofile": 512,
            "core": 0,
        }
        arguments = [f"--{name}={limit}" for name, limit in rlimits.items()]
        # Only a process of the same user is always permitted to set them.
        user = runtimes.NOBODY_UID if os.geteuid() == 0 else None
        command = [
            runtimes.find_executable("prlimit", "util-linux"),
            f"--pid={self._pid}",
            *arguments,
        ]
        subprocess.run(command, user=user, group=user, check=True)

    def _find_limit_violation(self) -> str:
        """Describe the limit that the sandbox has exceeded, or return '' if there is none."""
        limits, root = self._limits, Path(f"/proc/{self._pid}/root")
        if monotonic() > self._deadline:
            return f"took more than {limits.sandbox_seconds:g} s for one call (sandbox_seconds)"
        task_count, bytes_by_process = 0, dict[str, int]()
        try:
            # Until bubblewrap has built the sandbox, these are the host's own directories.
            if not (root / "proc/1/ns/pid").samefile(f"/proc/{self._pid}/ns/pid"):
                return ""
            scratch, task_paths = os.statvfs(root / "tmp"), list(root.glob("proc/[0-9]*/task/*"))
        except OSError:
            return (
                _UNMONITORED_MESSAGE if monotonic() > self._seen + _MAX_UNMONITORED_SECONDS else ""
            )
        self._seen = monotonic()
        for task_path in task_paths:
            with suppress(OSError):
                rss_kib = re.findall(
                    rb"\nRss(?:Anon|Shmem):\s*(\d+)", (task_path / "status").read_bytes()
                )
                process, task_count = task_path.parent.parent.name, task_count + 1
                bytes_by_process[process] = max(
                    bytes_by_process.get(process, 0), 1024 * sum(map(int, rss_kib))
                )
        if task_count - _BWRAP_PROCESS_COUNT > limits.sandbox_processes:
            return f"started more than {limits.sandbox_processes} processes (sandbox_processes)"
        if not scratch.f_bavail or scratch.f_files - scratch.f_ffree > _MAX_FILE_COUNT:
            return f"filled its {limits.sandbox_scratch_gb:g} GB of scratch (sandbox_scratch_gb)"
        return (
            self._memory_limit_message
            if sum(bytes_by_process.values()) > limits.sandbox_memory_gb * 1e9
            else ""
        )


def _invoke_syscall(*arguments: int) -> int:
    """Make a raw system call. Portable Python builds, such as uv's, lack `os.pidfd_open`."""
    result = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
